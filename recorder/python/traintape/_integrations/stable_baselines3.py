"""Stable-Baselines3, whose logger has the episodes' mean reward."""

from traintape._integrations import Integration, LogMethod, register

register(Integration(log_methods=[LogMethod("stable_baselines3.common.logger", "Logger.record", ("key", "value"))]))
