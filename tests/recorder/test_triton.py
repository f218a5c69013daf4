"""The fused CUDA kernels, without a GPU: under Triton's interpreter, and through its compiler."""

import json
import os
import sys

import pytest
import torch
from test_device import assert_same_numbers

from harness import PROGRAMS, ROOT, Trace, python
from traintape._measure import fused, trial
from traintape._measure.meter import Meter

triton = pytest.importorskip("triton", reason="PyTorch ships Triton for Linux only")
INTERPRETED = os.environ | {
    "TRITON_INTERPRET": "1",
    "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(ROOT / "tests" / "recorder")]),
}


def test_the_kernels_are_right_for_every_dtype_and_magnitude():
    python(PROGRAMS / "triton_statistics.py", env=INTERPRETED)


def test_a_step_takes_a_launch_for_each_activation_and_three_for_all_parameters(tmp_path):
    paths = tmp_path / "host.parquet", tmp_path / "fused.parquet"
    launches = json.loads(python(PROGRAMS / "triton_kernels.py", *paths, env=INTERPRETED).stdout)
    # Gradients after the backward pass and at the step, weights with updates, and buffers.
    assert (launches["reduce_many"], launches["fingerprint"]) == (4, 2)
    assert launches["reduce_one"] <= len(Trace(paths[0]).of("output", step=1)) * 2 + 8
    assert_same_numbers(Trace(paths[1]), Trace(paths[0]), 1e-5)


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile_for_real_gpus(capability, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    from traintape._measure import kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    variants = [(kernels.merge, ["*i64", "*fp32"], {})]
    for dtype in ("*fp32", "*bf16", "*fp16"):
        variants.append((kernels.reduce_one, [dtype, "i32", "*fp32"], {}))
        variants += [
            (kernels.reduce_many, ["*i64", "i32", "i32", dtype, "*fp32"], {"WITH_UPDATES": own})
            for own in (False, True)
        ]
    for dtype, mask in (("*u8", 0xFF), ("*i32", 0xFFFF_FFFF), ("*i64", -1)):
        variants.append((kernels.fingerprint, [dtype, "i32", "i32", "*i64"], {"MASK": mask}))
    for kernel, types, constants in variants:
        source = triton.compiler.ASTSource(
            kernel, dict(zip(kernel.arg_names, [*types, "constexpr"], strict=False)), constants
        )
        assert (
            triton.compile(source, GPUTarget("cuda", capability, 32), fused._OPTIONS)
            .asm["cubin"]
            .startswith(b"\x7fELF")
        )


@pytest.mark.parametrize("problem", ["ModuleNotFoundError", "results differ"])
def test_kernels_that_are_missing_or_wrong_give_way_to_torch_ops_with_one_warning(problem, monkeypatch):
    if problem == "results differ":
        monkeypatch.setattr(
            trial.Outbox,
            "fused_moments",
            lambda self, *parts: [self.moments(2 * own, of=own) for part in parts for own in part],
        )
        monkeypatch.setattr(trial.Outbox, "fused_samples", trial.Outbox.samples)
    else:
        monkeypatch.setitem(sys.modules, "triton", None)
        monkeypatch.delitem(sys.modules, "traintape._measure.kernels", raising=False)
        fused._kernels.cache_clear()
    meter = Meter()
    meter.fused_on = ("cpu",)
    with pytest.warns(RuntimeWarning, match=problem) as caught:
        readings = [meter._reduce(torch.full((4,), 3, dtype=dtype)) for dtype in fused.DTYPES]
    assert len(caught) == 1
    assert [dict(reading.statistics())["l2"] for reading in readings] == [6] * 3
