"""Programs with loops of their own, whose losses and gradients look odd by nature."""

from zoo.programs import generative, pretrained, reinforcement, supervised

__all__ = ["generative", "pretrained", "reinforcement", "supervised"]
