"""Stable-Baselines3: its algorithms balance a pole or swing up a pendulum."""

import math
from typing import Any

import gymnasium
import stable_baselines3
from gymnasium.wrappers import TransformObservation, TransformReward
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.monitor import Monitor

from libraries.logs import Logs

#: No episode earns more.
BEST_RETURNS = {"CartPole-v1": 500.0, "Pendulum-v1": 0.0}


class Writer(KVWriter):
    def __init__(self, logs: Logs, updates_per_count: int) -> None:
        self.logs, self.updates_per_count = logs, updates_per_count

    def write(self, key_values: dict[str, Any], key_excluded: Any, step: int = 0) -> None:
        if "rollout/ep_rew_mean" in key_values:
            self.logs.rewards.append(float(key_values["rollout/ep_rew_mean"]))
        if "train/loss" in key_values and self.updates_per_count:
            last = key_values["train/n_updates"] * self.updates_per_count - 1
            self.logs.loss.append((last, float(key_values["train/loss"])))


def train(
    logs: Logs,
    algorithm: str = "PPO",
    task: str = "CartPole-v1",
    timesteps: int = 10_000,
    observation_scale: float = 1.0,
    reward_scale: float = 1.0,
    failing_sensor: bool = False,
    **settings: Any,
) -> float:
    def observe(state: Any) -> Any:
        return state * (math.nan if failing_sensor and abs(state[0]) > 1.5 else observation_scale)

    def environment() -> Any:
        inner = Monitor(gymnasium.make(task))
        return TransformReward(TransformObservation(inner, observe, None), lambda reward: reward_scale * reward)

    model = getattr(stable_baselines3, algorithm)("MlpPolicy", environment(), seed=0, device="cpu", **settings)
    # PPO counts epochs and logs their last loss. With several gradient steps at a time, DQN logs their mean.
    updates = model.n_steps // model.batch_size if algorithm == "PPO" else int(settings.get("gradient_steps", 1) == 1)
    model.set_logger(Logger(None, [Writer(logs, updates)]))
    model.learn(timesteps)
    trial = environment()
    trial.reset(seed=1)
    return BEST_RETURNS[task] - float(evaluate_policy(model, trial, 5)[0])
