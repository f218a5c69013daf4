"""What the code that Inductor generates calls. That code is cached on disk, so it refers to this module by name."""

from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

from torch import Tensor

#: By thread, who wants the layers of the graph that is running. While it is empty, a tap costs one test.
forward: dict[int, Sequence[Callable[..., object]]] = {}
#: The recordings whose backward pass is under way and wants gradients.
backward: list[Callable[[int, Tensor], object]] = []


def product(*arguments: Any) -> None:
    for listener in forward.get(get_ident(), ()):
        listener(*arguments)


def gradient(layer: int, tensor: Tensor) -> None:
    for listener in backward[:]:
        listener(layer, tensor)
