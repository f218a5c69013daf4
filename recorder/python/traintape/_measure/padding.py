"""Turns the padding of token ids into zeros at the end of each row, which fingerprints leave out."""

from typing import Any

import torch
from torch import Tensor

from traintape import _torch
from traintape._inspect.nested import children
from traintape._measure.reduce import is_token_ids

# A text seldom ends in the same token three times.
_LEAST_PADDING = 3


def mask_in(batch: Any) -> Tensor | None:
    """The attention mask of a batch or a sample, by its customary name."""
    masks = (item for key, item in children(batch) if type(key) is str and key == "attention_mask")
    return next((mask for mask in masks if type(mask) is Tensor), None)


def pad_token_in(ids: Tensor) -> int | None:
    """The token that a batch is padded with, if it shows. It never waits for a device."""
    if not is_token_ids(ids) or not ids.is_cpu or ids.shape[1] <= _LEAST_PADDING:
        return None
    with _torch.unobserved():
        ends: list[list[int]] = ids[:, -_LEAST_PADDING:].tolist()
    return next((end[0] for end in ends if len(set(end)) == 1), None)


def unpadded(tensor: Tensor, mask: Tensor | None, pad_token: int | None = None) -> Tensor:
    """It goes by the mask if that fits, and else by the token. Anything but token ids and their mask stays as it is."""
    if type(tensor) is not Tensor or (mask is None and not pad_token):
        return tensor
    with _torch.unobserved():
        ids = tensor.detach().long() if tensor is mask and tensor.layout == torch.strided else tensor
        if not is_token_ids(ids):
            return tensor
        if mask is not None and (mask.shape, mask.device, mask.layout) == (ids.shape, ids.device, ids.layout):
            is_padding = mask == 0
            return ids.masked_fill(is_padding, 0).gather(1, is_padding.byte().argsort(dim=1, stable=True))
        if not pad_token:
            return tensor
        return ids.masked_fill((ids == pad_token).flip(1).cumprod(1).flip(1).bool(), 0)
