"""Whether dropout and batch norm ran in training mode, where no call of such a layer shows it."""

from traintape._inspect.objects import is_training, members, modules_in
from traintape._runtime.events import CompiledModuleRan, DropoutCalled
from traintape._runtime.observers import Subscriber, on


class Modes(Subscriber):
    @on(DropoutCalled)
    def _note_function(self, event: DropoutCalled) -> None:
        is_off_in_training = is_training(event.module) and not event.is_training
        event.pass_.note_mode(event.layer.name, event.is_training, is_alone=is_off_in_training)

    @on(CompiledModuleRan)
    def _note_compiled_layers(self, event: CompiledModuleRan) -> None:
        for outer in modules_in(event.module):
            for _, inner in members(outer, "_modules"):
                if (layer := self.models.layers.get(id(inner))) is not None and layer.has_modes:
                    mode = is_training(inner)
                    event.pass_.note_mode(layer.name, mode, is_alone=is_training(outer) != mode)
