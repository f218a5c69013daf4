"""The quick part of the suite of runs that real libraries drive."""

import dataclasses

import pytest

from harness import ROOT
from libraries.__main__ import failures
from libraries.cases import CASES
from libraries.logs import Logs, disagreements
from libraries.measure import Outcome, record


def measured(name, folder):
    record(CASES[name], folder / name)
    return Outcome.of(CASES[name], folder / name)


@pytest.mark.parametrize(
    "name",
    [
        "dpo.lora",
        "experts.mixtral.huge-balancing-loss",
        "graphs.gin.sorted-by-class",
        "grpo.defaults.greedy-sampling",
        "lightning_classifier.decay.stepped-by-batch",
    ],
)
def test_the_verdict_is_right_and_the_numbers_are_the_librarys(name, tmp_path):
    assert list(failures([measured(own, tmp_path) for own in (CASES[name].twin, name) if own])) == []


def test_the_suite_fails_on_each_shortfall():
    healthy, faulty = (CASES[name] for name in ("nodes.gcn", "nodes.gcn.rate-of-ten"))
    alarm = {"rule": faulty.expects, "message": "a headline"}
    good, bad = Outcome(healthy, 1.0, [], []), Outcome(faulty, 2.0, [alarm], [])
    assert list(failures([good, bad])) == []
    for outcomes, words in [
        ([dataclasses.replace(good, alarms=[alarm]), bad], "false alarm"),
        ([dataclasses.replace(good, disagreements=["loss"]), bad], "other number"),
        ([good, dataclasses.replace(bad, error=1.0)], "no harm"),
        ([good, dataclasses.replace(bad, alarms=[])], "less than 90%"),
    ]:
        [line] = failures(outcomes)
        assert words in line


def test_a_number_that_is_not_in_the_trace_is_noticed():
    logs = Logs([(0, 9.0)], [(0, 9.0)], [(0, 9.0)], [9.0], [9.0])
    lines = disagreements(logs, ROOT / "samples/traces/healthy.parquet", {"evaluations": [], "rewards": []})
    assert len(list(lines)) == 5
