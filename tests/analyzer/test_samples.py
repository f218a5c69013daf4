"""The main job: a real run is recorded, and the analyzer names its fault first."""

import pytest

import digits
from harness import BUILT, ROOT, Trace, alarms, analyze, bits, first_line, run


def train_with_pytorch(fault, path):
    digits.train(fault, str(path))


def train_with_tch(fault, path):
    run(BUILT / "digits", "-o", path, *(["--fault", fault] if fault else []))


front_ends = pytest.mark.parametrize("train", [train_with_pytorch, train_with_tch])


@front_ends
@pytest.mark.parametrize("fault", digits.FAULTS)
def test_the_fault_is_the_only_cause(train, fault, path):
    train(fault, path)
    assert [finding["rule"] for finding in alarms(path) if finding["caused_by"] is None] == [fault]
    assert f"[{fault}]" in first_line(path, status=1)


@front_ends
def test_a_healthy_run_has_every_kind_of_row_and_no_finding(train, path):
    train(None, path)
    assert analyze(path, "--no-plots", status=0).stdout.startswith("no fault found in 300 steps")
    trace = Trace(path)
    for kind in ("input", "output", "grad_input", "grad_output", "weight", "grad", "update", "batch"):
        assert trace.of(kind)["step"].n_unique() == 300, kind
    assert trace.names("scalar", role="component") == {"class", "pixels"}
    terms = [first + second for first, second in zip(trace.values("class"), trace.values("pixels"), strict=True)]
    assert trace.values("loss") == pytest.approx(terms, rel=1e-6)
    assert trace.values("lr") == [2e-3] * 300


@pytest.mark.parametrize("fault", [None, "non-finite"])
def test_the_sample_ends_on_the_same_weights_without_the_recorder(fault, path):
    assert bits(digits.train(fault, str(path), steps=70)) == bits(digits.train(fault, None, steps=70))


@pytest.mark.parametrize(
    ("name", "causes"),
    [("healthy", []), ("vanishing-gradient", ["vanishing-gradient"]), ("tch-non-finite", ["non-finite"])],
)
def test_the_kept_traces_show_what_their_names_say(name, causes):
    found = alarms(ROOT / "samples" / "traces" / f"{name}.parquet")
    assert [finding["rule"] for finding in found if finding["caused_by"] is None] == causes


@pytest.mark.parametrize("sample", ["cnn", "transformer"])
def test_the_larger_tch_samples_are_healthy_and_keep_their_bits(sample, path):
    assert run(BUILT / sample, "--steps=100", "-o", path).stdout == run(BUILT / sample, "--steps=100", "--bare").stdout
    assert alarms(path) == []
    trace = Trace(path)
    assert trace.names("grad_output") == trace.names("output") == trace.names("module")
    assert trace.values("clip_norm", "signal") == [1] * 100
    if sample == "cnn":
        assert len(trace.of("backward")) == 200
        assert trace.of("criterion", phase="eval")["step"].to_list() == [24, 49, 74, 99]
        assert trace.details("mode", "eval") == [{"modules": ["norm"]}] * 4
        assert [result["passed"] for result in trace.probed()] == [True] * 3
        assert trace.names("units") == {"second", "head"}
