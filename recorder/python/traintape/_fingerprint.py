"""Finds a reported sample in a data set."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from traintape._inspect.nested import TARGET_KEYS, tensors_in
from traintape._measure.meter import Meter
from traintape._measure.padding import unpadded


def _first_input(sample: Any) -> Tensor:
    """An item may hold lists and arrays, which a loader turns into tensors."""
    if isinstance(sample, Mapping):
        # A tokenizer's output may follow a data set's own columns, which the model never gets.
        inputs = [item for key, item in sample.items() if str(key).lower() not in TARGET_KEYS]
        sample = sample.get("input_ids", tuple(item for item in inputs if not isinstance(item, str)))
    if isinstance(sample, tuple) and isinstance(sample[0], Mapping):
        return _first_input(sample[0])
    is_item = isinstance(sample, tuple) and (isinstance(sample[0], list) or hasattr(sample[0], "shape"))
    first = sample[0] if is_item else sample
    return tensors[0] if (tensors := tensors_in(first)) else torch.as_tensor(first)


def fingerprint(sample: Any) -> str:
    """Computes a sample's fingerprint, so that you can find the sample that a report names.

    Args:
        sample: One sample, with the values and the dtype that it has in a batch. It may be a tensor, an array,
            or an item of a data set. Of an item, the first input is used. Token ids need no padding.

    Returns:
        Sixteen hexadecimal digits, as a report prints them.

    Raises:
        TypeError: The sample holds no tensor or array.

    Example:
        >>> [index for index, item in enumerate(dataset) if traintape.fingerprint(item) == "3f9c01d2a47be815"]
        [50]
    """
    try:
        tensor = _first_input(sample).detach().cpu()
        tensor = (tensor if tensor.layout == torch.strided else tensor.to_sparse_coo()).unsqueeze(0)
        mask = sample.get("attention_mask") if isinstance(sample, Mapping) else None
        tensor = unpadded(tensor, None if mask is None else torch.as_tensor(mask).cpu()[None])
    except (TypeError, ValueError, RuntimeError, IndexError):
        raise TypeError(f"found no tensor in a {type(sample).__name__}; give the sample as the model gets it") from None
    samples = Meter().samples(tensor)
    [word] = (samples and samples.fingerprints()) or [0]
    return word.to_bytes(8, "little").hex()
