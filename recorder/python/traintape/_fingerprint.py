"""Finds a reported sample in a data set."""

from typing import Any

import torch

from traintape._measure.meter import Meter
from traintape._nested import tensors_in


def fingerprint(sample: Any) -> str:
    """A sample's fingerprint, as a report prints it: 16 hex digits, the bytes of the trace's `samples` column.

    Args:
        sample: One sample, with the values and the dtype that it has in a batch: a tensor, an array, or
            a data set's item, whose first tensor counts.
    """
    try:
        tensor = next(iter(tensors_in(sample)), None)
        if tensor is None:
            is_item = isinstance(sample, tuple) and hasattr(sample[0], "shape")
            tensor = torch.as_tensor(sample[0] if is_item else sample)
    except (TypeError, ValueError, RuntimeError, IndexError):
        raise TypeError(f"found no tensor in a {type(sample).__name__}; give the sample as the model gets it") from None
    samples = Meter().samples(tensor.detach().cpu()[None])
    [word] = (samples and samples.fingerprints()) or [0]
    return word.to_bytes(8, "little").hex()
