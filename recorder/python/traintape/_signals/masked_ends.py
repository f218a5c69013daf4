"""Whether the token that ends each sample is masked in the labels together with the padding."""

import torch
from torch import Tensor

from traintape import _torch
from traintape._measure.reduce import is_token_ids
from traintape._measure.tensors import as_ordinary
from traintape._native import Signal
from traintape._runtime.events import InputsSeen
from traintape._runtime.observers import Subscriber, on

MASKED_ENDS = Signal("masked_ends")
_PASSES = 8


def _masked_ends(tokens: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
    is_padding = mask == 0
    padding_token = tokens.masked_fill(~is_padding, -1).max()
    last = torch.arange(tokens.shape[1], device=tokens.device).masked_fill(is_padding, 0).amax(1, keepdim=True)
    is_masked = (labels.gather(1, last) < 0) & (labels.gather(1, (last - 1).clamp(min=0)) >= 0)
    return (is_masked & (tokens.gather(1, last) == padding_token)).float().mean()


class MaskedEnds(Subscriber):
    _passes = 0

    @on(InputsSeen)
    def _record(self, event: InputsSeen) -> None:
        if not event.pass_.is_differentiable:
            return
        self._passes += 1
        self.listen(InputsSeen, self._passes < _PASSES)
        given = [(event.keywords or {}).get(name) for name in ("input_ids", "attention_mask", "labels")]
        tensors = [own for own in map(as_ordinary, given) if own is not None]
        if len(tensors) == 3 and len({(own.shape, own.device) for own in tensors}) == 1 and is_token_ids(tensors[0]):
            with _torch.unobserved():
                fraction = _masked_ends(*tensors)
            self.record(MASKED_ENDS, event, self.meter.tensor(fraction))
