"""`analyze compare`, on pairs of real runs that differ in one known way."""

import functools
import json
import os

import polars as pl
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image
from torch import nn

from harness import ROOT, analyze
from variants import CHANGE_AT, split_in_two, train
from zoo.case import Case
from zoo.recording import run_case


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return train(tmp_path_factory.mktemp("good") / "good.parquet")


def compare(good, bad, *options):
    """The JSON, and the text's lines."""
    done = analyze("compare", good, bad, "--no-plots", "--format", "json", *options)
    assert done.returncode in (0, 1), done.stderr
    result = json.loads(done.stdout)
    assert done.returncode == (result["first_difference"] is not None)
    return result, analyze("compare", good, bad, "--no-plots", *options, status=done.returncode).stdout.splitlines()


def first(result):
    return tuple(result["first_difference"][key] for key in ("step", "kind", "name", "cause"))


def between(function):
    return lambda model, _: setattr(model, "between", function)


def adamw(rate=3e-3, **settings):
    return lambda parameters: torch.optim.AdamW(parameters, rate, **settings)


def other_hardware(model):
    split_in_two(model.body[0])
    split_in_two(model.body[3])


CHANGES = {
    "data order": ({"data_seed": 1}, (0, "batch", "inputs", "data"), "the data comes in a different order"),
    "labels": (
        {"batch": lambda images, labels: (images, labels.flip(0))},
        (CHANGE_AT, "batch", "targets", "data"),
        "the same targets in a different order",
    ),
    "mirrored, with the same statistics": (
        {"batch": lambda images, labels: (images.flip(1), labels)},
        (CHANGE_AT, "batch", "inputs", "data"),
        "its preprocessing or its augmentation differs",
    ),
    "weight seed": (
        {"weight_seed": 1},
        (0, "initial_weight", "body.0.weight", "initial-weights"),
        "which a different seed would explain",
    ),
    "initial scale": (
        {"prepare": lambda model: model.head.weight.data.mul_(5)},
        (0, "initial_weight", "head.weight", "initial-weights"),
        "more than a different seed explains",
    ),
    "rate": ({"optimizer": adamw(1e-3)}, (0, "scalar", "lr", "rate"), "0.003 in GOOD and 0.001 in BAD"),
    "later rate": (
        {"change": lambda _, optimizer: optimizer.param_groups[0].update(lr=3.001e-3)},
        (CHANGE_AT, "scalar", "lr", "rate"),
        "0.003001",
    ),
    "weight decay": (
        {"optimizer": adamw(weight_decay=0.011)},
        (0, "weight", "body.0.weight", "computation"),
        "optimizer's weight_decay: 0.01 → 0.011",
    ),
    "activation": ({"activation": nn.GELU}, (0, "output", "body.2", "computation"), "ReLU in GOOD and GELU in BAD"),
    "width": ({"width": 64}, (0, "initial_weight", "body.0.weight", "structure"), "[48, 64] → [64, 64]"),
    "added layer": (
        {"prepare": lambda model: model.body.append(nn.LayerNorm(32))},
        (0, "initial_weight", "body.5.weight", "structure"),
        "only BAD has body.5 (LayerNorm)",
    ),
    "code between layers": (
        {"change": between(lambda features: features * 1.0001)},
        (CHANGE_AT, "input", "drop", "computation"),
        "the output of body is still the same",
    ),
    "detach": (
        {"change": between(torch.Tensor.detach)},
        (CHANGE_AT, "grad_output", "drop", "computation"),
        "is missing in BAD",
    ),
    "mode": (
        {"change": lambda model, _: model.drop.eval()},
        (CHANGE_AT, "output", "drop", "computation"),
        "in evaluation mode in BAD",
    ),
    "loss function": (
        {"loss": functools.partial(F.cross_entropy, label_smoothing=0.1)},
        (CHANGE_AT, "criterion", "cross_entropy", "computation"),
        "the model's outputs are the same",
    ),
    "loss weight": (
        {"loss": lambda logits, labels: F.cross_entropy(logits, labels) / 2},
        (CHANGE_AT, "scalar", "loss", "computation"),
        "a relative difference of 50%",
    ),
    "NaN": (
        {"change": between(lambda features: (features - 1).sqrt())},
        (CHANGE_AT, "input", "drop", "computation"),
        "error[non-finite]",
    ),
    "a change on other hardware": (
        {"prepare": other_hardware, "change": between(lambda features: features * 1.02)},
        (CHANGE_AT, "input", "drop", "computation"),
        "at step 0 is within the tolerance of 0.001",
    ),
    "a layer on other hardware": (
        {"prepare": other_hardware, "activation": nn.GELU},
        (0, "output", "body.2", "computation"),
        "at step 0 is within the tolerance of 0.001",
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_first_line_says_where_the_runs_first_differ(change, good, path):
    settings, expected, words = CHANGES[change]
    result, lines = compare(good, train(path, steps=10, **settings))
    assert first(result) == expected
    assert lines[0].startswith(result["first_difference"]["message"].splitlines()[0])
    assert words in "\n".join(lines)


def test_runs_agree_whatever_their_length_and_their_options(good, path):
    result, lines = compare(good, train(path, steps=13, every=3, exclude="head"))
    assert (result["first_difference"], result["most_different"]) == (None, [])
    assert lines[0] == "the runs agree exactly over steps 0 to 12"
    assert {change["what"] for change in result["changes"]} >= {"recorder's every", "recorder's exclude"}


@pytest.mark.parametrize("settings", [{"prepare": other_hardware}, {"optimizer": adamw(fused=True)}])
def test_rounding_is_no_difference_unless_the_tolerance_is_0(settings, good, path):
    result, lines = compare(good, train(path, **settings))
    # Whether the fused optimizer rounds otherwise in its very first step depends on the processor.
    columns = ["step", "kind", "name", "l2", "mean", "std", "min", "max"]
    own, theirs = (pl.read_parquet(trace, columns=columns).filter(pl.col("name") != "memory") for trace in (good, path))
    step = own.join(theirs, on=columns, how="anti", nulls_equal=True)["step"].min()
    assert result["first_difference"] is None and result["first_within_tolerance"]["step"] == step <= 1
    assert lines[0] == "the runs agree except for rounding errors over steps 0 to 23"
    assert first(compare(good, path, "--tolerance", "0")[0])[0] == step


def test_rounding_errors_that_grow_in_a_chaotic_run_are_drift(tmp_path, path):
    chaotic = {"steps": 300, "optimizer": adamw(0.2), "activation": nn.Tanh}
    result, lines = compare(train(tmp_path / "good.parquet", **chaotic), train(path, prepare=other_hardware, **chaotic))
    assert first(result)[1:] == ("scalar", "loss", "drift") and lines[0].startswith(
        "the runs drift apart because of rounding"
    )


def test_a_tolerance_looks_past_what_is_smaller(good, path):
    train(path, steps=CHANGE_AT + 1, change=between(lambda features: features * 1.001))
    assert compare(good, path, "--tolerance", "5e-4")[0]["first_difference"]["distance"] == pytest.approx(1e-3, 0.01)
    assert (
        compare(good, path, "--tolerance", "0.1")[1][0]
        == f"the runs agree within a tolerance of 0.1 over steps 0 to {CHANGE_AT}"
    )
    assert "such as 1e-3" in analyze("compare", good, path, "--tolerance=-1", status=2).stderr


def test_under_other_seeds_the_layer_at_fault_ranks_first(good, path):
    result, lines = compare(good, train(path, weight_seed=1, data_seed=1))
    assert [other["cause"] for other in result["other_differences"]] == ["data"]
    assert "the runs also differ at step 0, in the data: the batch's inputs" in lines
    assert lines[0].endswith("otherwise the runs behave the same, within a factor of 3")

    def damp(model):
        model.body[3].weight.register_hook(lambda gradient: gradient / 50)

    result, lines = compare(good, train(path, weight_seed=1, data_seed=1, prepare=damp))
    most = result["most_different"][0]
    assert (most["kind"], most["name"]) == ("grad", "body.3.weight") and 30 < most["factor"] < 80
    assert "in BAD, the gradient norm of body.3.weight is" in lines[0] and lines[0].endswith("times smaller")


def test_ranks_are_compared_one_by_one(tmp_path):
    def run(folder, spoilt_rank, _):
        def batch(images, labels):
            return (images * 2 if dist.get_rank() == spoilt_rank else images), labels

        wrap = nn.parallel.DistributedDataParallel
        train(folder / "trace.parquet", steps=9, data_seed=int(os.environ["RANK"]), batch=batch, wrap=wrap)

    for name, spoilt_rank in (("good", None), ("bad", 1)):
        (tmp_path / name).mkdir()
        run_case(Case(name, "tuning", functools.partial(run, tmp_path / name, spoilt_rank), ranks=2), 0, None)
    result, lines = compare(tmp_path / "good", tmp_path / "bad")
    assert (first(result), result["first_difference"]["rank"]) == ((CHANGE_AT, "batch", "inputs", "data"), 1)
    assert lines[0].endswith("on rank 1")


def test_a_resumed_run_is_held_against_the_weights_at_its_step(good, path):
    result, lines = compare(good, train(path, steps=3, start_step=10))
    assert first(result) == (10, "initial_weight", "body.0.weight", "initial-weights")
    assert "did not resume with the weights that the other run had" in lines[1]
    train(path, steps=1, start_step=500)
    assert "no steps in common" in analyze("compare", good, path, status=2).stderr


def test_versions_are_listed(good):
    changes = compare(good, ROOT / "samples" / "traces" / "tch-non-finite.parquet")[0]["changes"]
    assert {"topic": "versions", "what": "front end", "where": [], "good": "pytorch", "bad": "tch"} in changes


def test_both_runs_are_drawn_over_each_other(good, path):
    done = analyze("compare", good, train(path, optimizer=adamw(1e-2)), status=1)
    folder = path.with_suffix(".compare.plots")
    assert f"wrote 7 plots to {folder}" in done.stdout
    for name in ("loss", "gradient-norm", "update-ratio", "learning-rate", "gradient-by-depth", "activation-by-depth"):
        beneath_the_legend = Image.open(folder / f"{name}.png").crop((0, 116, 1200, 720))
        assert {(0, 114, 178), (230, 159, 0)} <= {colour for _, colour in beneath_the_legend.getcolors(1 << 20)}, name
