"""The names that models, optimizers and terms get in a trace."""

from collections.abc import Mapping
from typing import Any

from torch.nn import Module

from traintape._inspect.wrappers import inner_optimizer, unwrapped


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def unique(wanted: str, taken: set[str]) -> str:
    numbered = (f"{wanted}#{number}" for number in range(2, len(taken) + 3))
    return wanted if wanted not in taken else next(name for name in numbered if name not in taken)


def named(given: Any, argument: str, kind: type, kind_name: str) -> list[tuple[str | None, Any]]:
    """One object, a list of them, or a dict of them by name."""
    items: list[tuple[str | None, Any]]
    if issubclass(type(given), Mapping):
        items = [(str(name), item) for name, item in given.items()]
    else:
        items = [(None, item) for item in (given if issubclass(type(given), list | tuple) else [given])]
    for _, item in items:
        if not issubclass(type(item), kind) and not isinstance(inner_optimizer(item), kind):
            raise TypeError(
                f"{argument} is of type {type(item).__name__}; give a {kind_name}, or a list or dict of them"
            )
    return items


def prefixed(given: Any) -> list[tuple[str, Module]]:
    """A lone model's names carry no prefix; several go by their class, numbered where it repeats."""
    models = named(given, "model", Module, "torch.nn.Module")
    if not models:
        raise ValueError("there is no model to record; give a torch.nn.Module, or a list with at least one")
    classes = [type(unwrapped(model)).__name__ for _, model in models]
    prefixes = [
        "" if len(models) == 1 else kind if classes.count(kind) == 1 else f"{kind}{at}"
        for at, kind in enumerate(classes)
    ]
    return [(prefix if name is None else name, model) for prefix, (name, model) in zip(prefixes, models, strict=True)]
