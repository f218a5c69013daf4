"""What every source of forward passes does as one begins."""

from traintape._capture.models import Layer
from traintape._native import Pass
from traintape._runtime.context import Context
from traintape._runtime.events import PassBegan

COMPILED = (
    "inside a compiled graph, at most the linear layers, convolutions and attention modules are recorded; "
    "to record all modules, use --eager or do not compile the model"
)


def enter_pass(
    context: Context, layer: Layer | None, is_differentiable: bool, is_training: bool, is_chained: bool
) -> tuple[Pass, bool]:
    """The pass that an outermost call belongs to, and whether the call begins it.

    A call `is_chained` if an earlier call computed one of its inputs.
    """
    pass_, begins = context.core.enter(layer.name if layer else "", is_differentiable, is_training, is_chained)
    if begins:
        context.threads.note_pass()
        context.events.emit(PassBegan, pass_, layer)
    return pass_, begins
