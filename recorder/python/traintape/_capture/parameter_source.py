"""Where a recording gets the parameters from. A library that shards them has a source of its own."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from traintape import _native
from traintape._capture.models import NamedTensors
from traintape._capture.optimizers import groups_of, held_by
from traintape._measure.tensors import shard_of, whole_shape_of

if TYPE_CHECKING:
    from traintape._runtime.context import Context

_gradient, _members = operator.attrgetter("grad"), operator.itemgetter("params")


class ParameterSource:
    """Reads parameters where plain PyTorch keeps them: in the modules, in `.grad` and in the optimizers' groups.

    An integration derives from it, and names its class in a `ModuleWrapper`. A recording that meets that wrapper
    switches to that source. A source runs no code of the user's and no collective, and holds modules only weakly.
    """

    #: Whether the library always steps an optimizer. If so, changed weights are never taken for a step.
    has_own_optimizer: ClassVar[bool] = False
    #: False if gradients can be read only while the optimizer steps.
    shows_backward_gradients = True

    def __init__(self, context: Context) -> None:
        self.context = context

    def note_wrapper(self, wrapper: Module) -> None:
        """Called with the library's wrapper each time that the recording meets one."""

    def outline(self, optimizers: list[Optimizer | None]) -> tuple[int, list[Tensor]] | None:
        """A hash that changes whenever `scan` or `groups` would, and all their tensors in a fixed order.

        It is called at each step, and the other two only when the hash changes. If it is None, they always are.
        """
        return _native.outline(self.context.models.roots(), optimizers)

    def scan(self) -> NamedTensors:
        """This rank's part of each parameter and buffer, by the name that an unsharded run would give it.

        A parameter must be the same object at each call. Another object counts as a new parameter.
        """
        found = self.context.models.scan()
        found.parameters = {name: tensor for name, tensor in found.parameters.items() if tensor.is_leaf}
        return found

    def groups(self, optimizer: Optimizer) -> list[list[Tensor]]:
        """The parameters that each of an optimizer's groups updates, as the objects that `scan` gives."""
        return list(map(_members, groups_of(optimizer)))

    def gradients(self, parameters: list[Tensor]) -> list[Tensor | None]:
        """This rank's part of each parameter's gradient."""
        return list(map(_gradient, parameters))

    def shard(self, parameter: Tensor) -> int | None:
        """Which part of a parameter this rank holds. None if it holds all of it."""
        return shard_of(parameter)

    def whole_shape(self, parameter: Tensor) -> tuple[int, ...] | None:
        """The shape of a parameter that is sharded, or whose gradient a library collects in a buffer; else None."""
        return whole_shape_of(parameter)

    def is_stepped_by(self, optimizer: Optimizer) -> bool:
        """Whether an optimizer that the recording does not know yet updates the recorded parameters."""
        return not self.context.models.parameter_ids().isdisjoint(map(id, held_by(optimizer)))
