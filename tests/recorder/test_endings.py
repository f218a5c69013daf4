"""However a real process ends, its trace survives, and its exit status is its own."""

import itertools
import os
import random
import re
import signal
import subprocess
import sys

import pytest

from harness import PROGRAMS, ROOT, Trace, analyze, first_line, report, with_private
from puppets import PIPES, wait_for_output


@pytest.mark.parametrize(("how", "status"), [(signal.SIGKILL, -9), ("segfault", -11)], ids=["kill", "segfault"])
def test_a_run_that_hangs_and_dies_keeps_all_and_is_read_while_it_lives(puppet, how, status):
    puppet.record()
    puppet.tell("train 20", "backward")
    puppet.wait_for_steps(21)
    assert puppet.end(how) == status
    assert (puppet.run["steps"], puppet.run["complete"]) == (21, False)
    assert "did not finish" in analyze(puppet.path, "--no-plots").stdout
    trace = puppet.recovered()
    assert (len(trace.values("loss")), len(trace.of("grad_output", "head"))) == (20, 21)


def test_a_kill_in_any_operation_of_closing_leaves_a_trace(start, tmp_path):
    for operation, front_end in enumerate(itertools.cycle(["pytorch", "tch", "tch"]), 1):
        puppet = start(front_end, tmp_path / str(operation))
        puppet.record()
        puppet.tell("train 5")
        puppet.wait_for_steps(5)
        puppet.tell("train 1")
        puppet.fault("kill", operation)
        if puppet.end("return") == 0:
            break
        assert puppet.status == -signal.SIGKILL
        assert (puppet.run["steps"], puppet.run["complete"]) in [(5, False), (6, False), (6, True)]
    assert operation > 5
    assert (Trace(puppet.path).steps, sorted(os.listdir(puppet.disk))) == (6, with_private("trace.parquet"))


def test_a_journal_that_is_cut_anywhere_is_recovered_up_to_its_last_whole_write(start):
    puppet, chance, writes = start("tch"), random.Random(7), []
    puppet.record()
    for steps in itertools.accumulate(parts := [chance.randint(1, 30) for _ in range(4)]):
        puppet.tell(f"train {parts[len(writes)]}")
        puppet.wait_for_steps(steps)
        writes.append((puppet.path.stat().st_size, steps))
    journal = puppet.path.read_bytes()
    puppet.end("return")
    whole = Trace(puppet.path).rows
    for number, (size, steps) in enumerate(writes):
        for length in (size, *(chance.randrange(size, later) for later, _ in writes[number + 1 :])):
            cut, recovered = puppet.folder / "cut.parquet", puppet.folder / f"{number}-{length}.parquet"
            cut.write_bytes(journal[:length])
            analyze("recover", cut, "-o", recovered)
            trace = Trace(recovered)
            assert trace.steps >= max(steps for size, steps in writes if size <= length)
            assert trace.of("grad").equals(whole.filter(kind="grad").head(4 * trace.steps))
            assert (cut.read_bytes(), report(recovered)["run"]["complete"]) == (journal[:length], False)


ENDINGS = [
    ("pytorch", "return", 0, {"reason": "finished"}),
    ("pytorch", "exit 3", 3, {"reason": "exit", "status": 3}),
    ("pytorch", "raise_exit 3", 3, {"reason": "exit", "status": 3}),
    ("pytorch", "fail_and_exit", 4, {"reason": "exception", "exception": "RuntimeError", "module": "hidden"}),
    ("pytorch", "fail", 1, {"reason": "exception", "exception": "RuntimeError", "module": "hidden"}),
    ("pytorch", signal.SIGINT, -2, {"reason": "exception", "exception": "KeyboardInterrupt"}),
    ("pytorch", signal.SIGTERM, -15, {"reason": "signal", "signal": "SIGTERM"}),
    ("tch", "return", 0, {"reason": "finished"}),
    ("tch", "exit 3", 3, {"reason": "exit", "status": 3}),
    ("tch", "fail", 101, {"reason": "exception", "exception": "panic", "module": "hidden"}),
    ("tch", signal.SIGINT, -2, {"reason": "signal", "signal": "SIGINT"}),
    ("tch", signal.SIGTERM, -15, {"reason": "signal", "signal": "SIGTERM"}),
]


@pytest.mark.parametrize(("front_end", "how", "status", "ending"), ENDINGS)
def test_the_file_is_plain_parquet_with_every_step_and_says_how_the_run_ended(puppet, how, status, ending):
    puppet.record()
    puppet.tell("train 20", "backward")
    assert puppet.end(how) == status
    assert puppet.ending == ending | {"dropped_rows": 0}
    assert len(Trace(puppet.path).values("loss")) == 21
    assert sorted(os.listdir(puppet.disk)) == with_private("trace.parquet")
    line = r"recorded 21 steps to disk/trace.parquet( \(recording added [^)]*\))?; next: analyze disk/trace.parquet\n\Z"
    assert re.search(line, puppet.stderr)
    if ending.get("status"):
        assert analyze(puppet.path, "--no-plots", status=1).stdout.startswith("error[crashed]")
    if cause := ending.get("signal") or ending.get("exception"):
        assert f"ended by {cause}" in analyze(puppet.path, "--no-plots").stdout


@pytest.mark.parametrize(
    ("how", "steps", "line"),
    [
        (signal.SIGTERM, 40, "no fault found in 40 steps, but the run was ended by SIGTERM"),
        ("exit 3", 40, "error[crashed]: the run crashed after step 39: a call to exit with status 3"),
        ("exit 0", 40, "no fault found in 40 steps, and it is learning: the loss falls from 0.711 to 0.43"),
        (
            signal.SIGKILL,
            0,
            "nothing to analyze: the trace has no training steps, and the run was killed or is still running",
        ),
    ],
)
def test_the_first_line_tells_a_run_that_was_cut_short(start, how, steps, line):
    puppet = start("pytorch")
    puppet.record()
    puppet.tell(f"train {steps}")
    puppet.wait_for_steps(steps)
    puppet.end(how)
    assert first_line(puppet.path, status=int(how == "exit 3")) == line


def test_sigterm_in_the_midst_of_training_closes_the_file(start, front_end, tmp_path):
    for attempt in range(4):
        puppet = start(front_end, tmp_path / str(attempt))
        puppet.record()
        puppet.tell(f"train {10 + attempt}", "spin")
        assert puppet.end(signal.SIGTERM) == -signal.SIGTERM
        steps = Trace(puppet.path).of("update", "head.bias")["step"].to_list()
        assert steps == list(range(max(len(steps), 10 + attempt)))


@pytest.mark.parametrize("is_first", [True, False])
def test_the_programs_own_handler_stays(puppet, is_first):
    puppet.tell(*["handle", "record disk/trace.parquet"][:: 1 if is_first else -1], "train 2")
    for command in ("train 2", "close"):
        puppet.tell(command)
        os.kill(puppet.pid, signal.SIGTERM)
        assert puppet.hear() == "handled"
    assert (puppet.end("return"), puppet.ending["reason"], Trace(puppet.path).steps) == (0, "finished", 4)


def test_a_signal_that_is_ignored_stays_so(puppet):
    puppet.tell("ignore", "record disk/trace.parquet")
    os.kill(puppet.pid, signal.SIGTERM)
    puppet.tell("train 2")
    assert (puppet.end("return"), Trace(puppet.path).steps) == (0, 2)


def caught_signals(puppet):
    with open(f"/proc/{puppet.pid}/status") as status:
        mask = next(int(line.split()[1], 16) for line in status if line.startswith("SigCgt"))
    return {number for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP) if mask >> (number - 1) & 1}


def test_signals_are_given_back_at_the_end(puppet):
    before = caught_signals(puppet)
    puppet.record()
    assert signal.SIGTERM in caught_signals(puppet) - before
    puppet.tell("close")
    assert caught_signals(puppet) == before


def test_a_rust_program_keeps_its_signals_unless_it_asks(start):
    puppet = start("tch")
    puppet.record("close_on_signals=0")
    assert caught_signals(puppet) == set()


def test_a_handler_that_raises_the_signal_again_dies_of_it_with_a_whole_trace(start):
    puppet = start("pytorch")
    puppet.tell("handle_and_raise_again", "record disk/trace.parquet", "train 3")
    assert (puppet.end(signal.SIGTERM), Trace(puppet.path).steps) == (-signal.SIGTERM, 3)


def test_lightning_handles_sigterm_while_it_fits_and_the_recorder_afterwards(start):
    puppet = start("pytorch")
    puppet.record()
    assert puppet.tell("train 2", "lightning") == "stopped by Lightning"
    assert Trace(puppet.disk / "lightning.parquet").details("run", "end")[0]["signal"] == "SIGTERM"
    puppet.tell("train 2")
    assert (puppet.end(signal.SIGTERM), puppet.ending["signal"]) == (-signal.SIGTERM, "SIGTERM")
    assert len(Trace(puppet.path).of("update", "head.bias")) == 4


def test_a_forked_child_neither_writes_nor_closes(puppet):
    puppet.record()
    assert (puppet.tell("train 2", "fork exit"), puppet.tell("fork signal")) == ("0", "-15")
    assert (puppet.path.read_bytes()[:8], puppet.stderr) == (b"TTJOURN1", "")
    puppet.tell("train 2")
    assert (puppet.end("return"), puppet.ending["reason"]) == (0, "finished")
    assert Trace(puppet.path).of("step")["step"].to_list() == [0, 1, 2, 3]


def test_two_runs_on_one_path_get_a_file_each(start):
    first, second = start("pytorch"), start("tch")
    assert (first.record(), second.record()) == ("disk/trace.parquet", "disk/trace.1.parquet")
    first.tell("train 3"), second.tell("train 5")
    assert (first.end("return"), second.end("return")) == (0, 0)
    assert [Trace(file).steps for file in sorted(first.disk.glob("*.parquet"))] == [5, 3]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
def test_a_run_that_resumes_on_its_path_continues_as_one_run(start, front_end, how):
    first = start(front_end)
    first.record()
    run_id = first.tell("train 12", "id")
    first.wait_for_steps(12)
    first.end(how)
    second = start(front_end)
    second.record("start_step=10")
    assert second.tell("train 10", "id") == run_id
    second.end("return")
    assert second.stderr.endswith("next: analyze disk\n")
    assert sorted(os.listdir(second.disk)) == with_private("trace.1.parquet", "trace.parquet")
    run = report(second.disk)["run"]
    assert (run["first_step"], run["steps"], run["complete"]) == (0, 20, True)
    anew = start(front_end)
    anew.record()
    assert anew.tell("id") != run_id


def on_device(fault, path):
    folders = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, PROGRAMS / "simulated_device.py", fault, path]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": folders}, stderr=subprocess.PIPE, **PIPES)


def assert_holds_three_whole_steps(path, exception):
    trace = Trace(path)
    assert trace.of("update", "0.weight")["step"].to_list() == [0, 1, 2]
    (end,) = trace.details("run", "end")
    assert (end["exception"], end["dropped_rows"] > 0) == (exception, True)


def test_after_a_device_error_the_rows_that_reached_the_host_are_kept(path):
    with on_device("fail", path) as process:
        assert process.communicate()[1].endswith("RuntimeError: device-side assert triggered\n")
    assert_holds_three_whole_steps(path, "RuntimeError")


def test_a_device_that_hangs_keeps_back_neither_the_last_step_nor_the_exit(path):
    with on_device("hang", path) as process:
        assert process.stdout.readline() == "hanging\n"
        wait_for_output("update", path, "show", path, "--step=2", "--format=csv")
        process.communicate(timeout=120)
    assert_holds_three_whole_steps(path, "KeyboardInterrupt")


def test_a_kill_in_a_long_step_on_a_device_keeps_the_steps_tensors_so_far(path):
    with on_device("long", path) as process:
        assert process.stdout.readline() == "hanging\n"
        wait_for_output("criterion", path, "show", path, "--step=3", "--format=csv")
        process.kill()
    analyze("recover", path, "-o", recovered := path.with_name("recovered.parquet"), status=0)
    assert Trace(recovered).of("output", "0")["step"].to_list() == [0, 1, 2, 3]
