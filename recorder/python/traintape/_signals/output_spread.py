"""How much the vectors that a model returns differ between samples."""

from torch.nn.functional import normalize

from traintape import _torch
from traintape._measure.tensors import as_ordinary
from traintape._native import Signal
from traintape._runtime.events import OutputSeen
from traintape._runtime.observers import Subscriber, on
from traintape._runtime.trainers import OfTrainer

OUTPUT_SPREAD = Signal("output_spread")
# Fewer samples would show through the number, and fewer features are no embedding.
_LEAST_SIZE = 8
_MOST_SAMPLES, _MOST_FEATURES = 64, 256
_INTERVAL = 16


class OutputSpread(Subscriber):
    _passes = OfTrainer(int)
    _last_pass = OfTrainer[int | None](lambda: None)

    @on(OutputSeen)
    def _record(self, event: OutputSeen) -> None:
        pass_, output, is_outermost = event
        if not (is_outermost and pass_.is_detailed and pass_.is_differentiable) or pass_.id == self._last_pass:
            return
        count, self._last_pass = self._passes, pass_.id
        self._passes = count + 1
        if count % _INTERVAL or (output := as_ordinary(output)) is None:
            return
        if output.dim() == 2 and min(output.shape) >= _LEAST_SIZE and output.is_floating_point():
            with _torch.unobserved():
                # Embeddings are usually compared by direction, and lengths may go on differing after a collapse.
                directions = normalize(output.detach()[:_MOST_SAMPLES, :_MOST_FEATURES].float())
                spread = directions.var(0, correction=0).sum().sqrt()
            self.record(OUTPUT_SPREAD, event, self.meter.tensor(spread))
