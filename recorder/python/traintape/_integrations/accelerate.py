"""Hugging Face Accelerate, whose wrapper of an optimizer runs no step hooks."""

from traintape._integrations import Integration, register

register(Integration(optimizer_wrappers={"accelerate.*.AcceleratedOptimizer": "optimizer"}))
