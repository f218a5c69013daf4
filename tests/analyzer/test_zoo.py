"""The zoo's quick part: each rule fires on a real run, and stays quiet on its nearest healthy look-alike."""

import pytest

from harness import analyze, report
from zoo import CASES, RULES, Outcome, record_case

QUICK = [case for case in CASES if case.quick and case.family == "tuning"]


def test_the_quick_part_covers_every_rule_from_both_sides():
    known = {line.split()[0] for line in analyze("explain").stdout.splitlines()[:-1] if line[:1].isalpha()}
    assert len(known) == 38
    assert known == set(RULES)
    assert known == {rule for case in QUICK for rule in case.expects}
    assert known == {rule for case in QUICK if not case.expects for rule in case.resembles}


@pytest.mark.parametrize("case", QUICK, ids=lambda case: case.name)
def test_the_cause_comes_first_and_alone_with_a_plot(case, tmp_path):
    record_case(case, 0, tmp_path)
    found = report(tmp_path)
    outcome = Outcome(case, 0, found["findings"])
    assert outcome.passed and not outcome.extras, outcome.describe(outcome.alarms)
    assert case.onset is None or outcome.on_time
    for finding in outcome.leading:
        assert finding["hint"] and finding["first_step"] <= finding["last_step"]
    if case.expects:
        [plot] = [line.split(": ")[1] for line in analyze(tmp_path).stdout.splitlines() if line.startswith("  plot: ")][
            :1
        ]
        assert (tmp_path / plot).stat().st_size > 10_000
    else:
        assert set(case.resembles) - {rule["rule"] for rule in found["not_checked"]}, "quiet only for lack of evidence"
