"""The statistics of each parameter's gradient, as the step uses it."""

from traintape._runtime.events import GradientsReady
from traintape._runtime.observers import Subscriber, on


class Gradients(Subscriber):
    @on(GradientsReady)
    def _record(self, event: GradientsReady) -> None:
        step, selection, gradients, loss_scale = event
        step.gradients(selection.listing.table, gradients, self.meter.tensors(gradients), loss_scale)
