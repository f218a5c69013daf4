"""Both ways to measure a tensor, against float64."""

import re

import pytest
import torch
from torch import nn

import traintape
from harness import ROOT, Trace
from traintape import _native
from traintape._measure.transfer import Outbox

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64]


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


def spoilt():
    tensor = noise(50, 7)
    tensor[3, :4] = torch.tensor([torch.nan, torch.inf, -torch.inf, 0])
    return tensor


def misaligned(tensor):
    """As a weight may be that is mapped from a safetensors file."""
    memory = torch.frombuffer(bytearray(1 + tensor.nbytes), dtype=tensor.dtype, offset=1)
    return memory.view(tensor.shape).copy_(tensor)


TENSORS = {
    **{str(dtype): (noise(33, 70) * 3).to(dtype) for dtype in FLOATS},
    **{str(dtype): (noise(33, 70).abs() * 20).to(dtype) for dtype in INTEGERS},
    "bool": noise(9, 9) > 0,
    "a mean 100 times the spread": noise(1000, 1000) + 100,
    "1e30": noise(300, 30) * 1e30,
    "1e-30": noise(300, 30) * 1e-30,
    "not finite": spoilt(),
    "misaligned": misaligned(noise(300, 50)),
    "misaligned and sliced": misaligned(noise(40, 50))[::2],
    "transposed": noise(40, 50).T,
    "sliced": noise(40, 50)[3::2, 1::3],
    "expanded": noise(1, 50).expand(7, 50),
    "channels last": noise(4, 3, 8, 8).contiguous(memory_format=torch.channels_last),
    "negated lazily": noise(5, 5)._neg_view(),
    "no axes": torch.tensor(2.5),
}
each_tensor = pytest.mark.parametrize("tensor", TENSORS.values(), ids=TENSORS)


def assert_right(measured, tensor):
    values = tensor.double().flatten()
    finite = values[values.isfinite()]
    counts = {"nan_count": values.isnan(), "inf_count": values.isinf(), "zero_count": values == 0}
    for name, mask in counts.items():
        assert measured[name] == mask.sum(), name
    assert measured["numel"] == tensor.numel()
    floats = {"l2": finite.norm(), "std": finite.std(correction=0), "min": finite.min(), "max": finite.max()}
    for name, expected in floats.items():
        assert measured[name] == pytest.approx(expected.item(), rel=1e-5, abs=0), name
    assert measured["mean"] == pytest.approx(finite.mean().item(), abs=1e-5 * finite.abs().mean().item())


def through_a_module(tensor, path):
    model = nn.Identity()
    with traintape.record(model, None, path, strict=True):
        model(tensor)
    return Trace(path)


@each_tensor
def test_the_trace_holds_a_tensors_statistics(tensor, path):
    [row] = through_a_module(tensor, path).exact("input")
    assert_right(row, tensor)


@each_tensor
def test_the_device_reducer_gives_the_same_statistics_and_fingerprints(tensor):
    tensor, outbox = tensor.resolve_neg(), Outbox(torch.device("cpu"))
    assert_right(dict(outbox.moments(tensor, of=tensor).statistics()), tensor)
    same_bits = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    assert outbox.samples(tensor).fingerprints() == _native.read_samples(same_bits).fingerprints()


def test_a_fingerprint_follows_the_values_and_their_order_but_not_the_strides():
    def fingerprints(tensor):
        return _native.read_samples(tensor).fingerprints()

    tensor = noise(6, 5)
    assert fingerprints(tensor) == fingerprints(tensor.T.contiguous().T)
    assert len(set(fingerprints(torch.tensor([[1, 2, 2], [1, 3, 3], [2, 1, 2]])))) == 3


def test_a_sparse_tensor_counts_its_zeros(path):
    dense = noise(20, 20).relu()
    assert_right(through_a_module(dense.to_sparse(), path).row("input"), dense)


def test_a_tensor_without_finite_elements_has_counts_and_no_statistics(path):
    row = through_a_module(torch.full((4,), torch.nan), path).row("input")
    assert (row["numel"], row["nan_count"], row["l2"], row["max"]) == (4, 4, None, None)


def test_a_norm_beyond_the_range_of_float32_is_kept(path):
    assert through_a_module(torch.full((400,), 3e38), path).row("input")["l2"] == pytest.approx(6e39)


def test_the_documented_fingerprint_is_the_one_in_the_trace(path):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "format.md").read_text(), re.DOTALL)
    exec(code, documented := {})
    tensor = noise(3, 5)
    samples = [documented["fingerprint"](row) for row in tensor.view(torch.uint32).tolist()]
    trace = through_a_module(tensor, path)
    row = trace.private[trace.row("batch")["order"]]
    assert (row["samples"], row["fingerprint"]) == (samples, documented["fingerprint"](samples))
