"""Agents whose losses say little about whether they are getting better."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Categorical

from zoo.case import program
from zoo.layers import Apply
from zoo.loop import Record
from zoo.programs.cartpole import TYPICAL_STATE, CartPoles
from zoo.programs.common import descend, mlp


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = mlp(4, 32, 32, 2, act=nn.Tanh), mlp(4, 32, 32, 1, act=nn.Tanh)

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        return self.actor(states), self.critic(states)[:, 0]


@torch.no_grad()
def roll_out(agent: Agent, carts: CartPoles) -> list[Tensor]:
    """Returns states, actions, their log-probabilities, advantages and returns."""
    moments = []
    for _ in range(32):
        states = carts.state
        logits, values = agent(states)
        policy = Categorical(logits=logits)
        actions = policy.sample()
        moments.append((states, actions, policy.log_prob(actions), values, ~carts.step(actions)))
    rows, following, advantages = [], agent(carts.state)[1], torch.zeros(len(carts.state))
    for states, actions, likelihood, values, alive in reversed(moments):
        advantages = 0.1 + 0.97 * alive * (following + 0.95 * advantages) - values
        rows.append((states, actions, likelihood, advantages, advantages + values))
        following = values
    return [torch.cat(column) for column in zip(*rows, strict=True)]


def train_with_ppo(record: Record, sign: float, logs_reward: bool) -> None:
    agent, carts = Agent(), CartPoles(16)
    optimizer = torch.optim.Adam(agent.parameters(), 2e-3, eps=1e-5)
    with record(agent, optimizer) as tape:
        for _ in range(14):
            failures = carts.failures
            experience = roll_out(agent, carts)
            if logs_reward:
                tape.log(episodic_return=512 / max(1, carts.failures - failures))
            for index in (index for _ in range(4) for index in torch.randperm(512).split(128)):
                states, actions, before, advantages, returns = (column[index] for column in experience)
                logits, values = agent(states)
                policy = Categorical(logits=logits)
                ratio = (policy.log_prob(actions) - before).exp()
                advantages = (advantages - advantages.mean()) / advantages.std()
                gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
                optimizer.zero_grad()
                (sign * gain + 0.5 * F.mse_loss(values, returns) - 0.01 * policy.entropy().mean()).backward()
                nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
                optimizer.step()


@program("flat-loss rising-loss loss-imbalance duplicate-batch label-conflict over-clipping")
def ppo(record: Record) -> None:
    train_with_ppo(record, -1, logs_reward=False)


@program("falling-reward", quick=True)
def ppo_that_logs_its_return(record: Record) -> None:
    train_with_ppo(record, -1, logs_reward=True)


@program(expects="falling-reward", quick=True)
def ppo_without_the_minus_sign(record: Record) -> None:
    train_with_ppo(record, 1, logs_reward=True)


def train_with_grpo(record: Record, answers_from: int) -> None:
    """Each prompt has one right answer among ten, and a group is four tries."""
    policy = mlp(8, 32, 10, act=nn.Tanh)
    optimizer = torch.optim.Adam(policy.parameters(), 1e-2)
    with record(policy, optimizer) as tape:
        for prompts in torch.randn(80, 16, 8):
            choices = Categorical(logits=policy(prompts))
            tries = choices.sample((4,))
            rewards = (tries == prompts[:, :4].argmax(1) + answers_from).float()
            advantages = (rewards - rewards.mean(0)) / (rewards.std(0) + 1e-4)
            descend(optimizer, -(choices.log_prob(tries) * advantages).mean())
            tape.log(reward=rewards.mean(), frac_reward_zero_std=(rewards.std(0) == 0).float().mean())


@program("no-advantage falling-reward", quick=True)
def grpo(record: Record) -> None:
    train_with_grpo(record, 0)


@program(expects="no-advantage", quick=True)
def grpo_whose_reward_never_fires(record: Record) -> None:
    """The answers are numbered as the tokens are, and not as the choices."""
    train_with_grpo(record, 48)


@program("rising-loss flat-loss label-conflict loss-spike not-in-optimizer")
def dqn(record: Record) -> None:
    """The loss jumps whenever the target network is renewed, and climbs as the values grow."""
    values = nn.Sequential(Apply(lambda states: states / TYPICAL_STATE), mlp(4, 64, 64, 2))
    carts, steps = CartPoles(8), 800
    target = copy.deepcopy(values)
    optimizer = torch.optim.Adam(values.parameters(), 1e-3)
    memory = torch.empty(0, 10)  # state, action, alive, next state
    with record(values, optimizer):
        for step in range(-20, steps):
            states, exploring = carts.state, torch.rand(8) < max(0.1, 1 - step / steps)
            with torch.no_grad():
                actions = torch.where(exploring, torch.randint(2, (8,)), values(states).argmax(1))
            alive = ~carts.step(actions)
            memory = torch.cat([memory, torch.column_stack([states, actions, alive, carts.state])])
            if step < 0:
                continue
            states, actions, alive, following = memory[torch.randint(len(memory), (64,))].split([4, 1, 1, 4], 1)
            with torch.no_grad():
                wanted = 0.1 + 0.98 * alive * target(following).amax(1, keepdim=True)
            descend(optimizer, F.smooth_l1_loss(values(states).gather(1, actions.long()), wanted))
            if step % 25 == 24:
                target.load_state_dict(values.state_dict())
