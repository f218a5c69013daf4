"""The cart and pole of A. Barto, R. Sutton and C. Anderson (1983), several at a time."""

import torch
from torch import Tensor

GRAVITY, MASS, POLE_MASS, HALF_LENGTH, FORCE, TICK = 9.8, 1.1, 0.1, 0.5, 10.0, 0.02
TYPICAL_STATE = torch.tensor([1.0, 0.5, 0.1, 0.7])  # Position, speed, angle and spin.


class CartPoles:
    def __init__(self, count: int) -> None:
        self.state = 0.1 * torch.rand(count, 4) - 0.05
        self.failures = 0

    def step(self, actions: Tensor) -> Tensor:
        """Pushes each cart left (0) or right (1). Returns which have failed, and starts those again."""
        _, speed, angle, spin = self.state.T
        push = (FORCE * (2 * actions - 1) + POLE_MASS * HALF_LENGTH * spin**2 * angle.sin()) / MASS
        inertia = HALF_LENGTH * (4 / 3 - POLE_MASS * angle.cos() ** 2 / MASS)
        turning = (GRAVITY * angle.sin() - angle.cos() * push) / inertia
        moving = push - POLE_MASS * HALF_LENGTH * turning * angle.cos() / MASS
        state = self.state + TICK * torch.stack([speed, moving, spin, turning], 1)
        failed = (state[:, 0].abs() > 2.4) | (state[:, 2].abs() > 0.21)
        self.state = torch.where(failed[:, None], 0.1 * torch.rand_like(state) - 0.05, state)
        self.failures += int(failed.sum())
        return failed
