"""`python -m traintape`, on scripts that know nothing of it."""

import os
import re

import pytest

from harness import PROGRAMS, ROOT, Trace, first_line, launch_and_compare, python, report, with_private
from traintape._launch.command import _parser

CLASSIFY = PROGRAMS / "classify.py"
NAMES = {"0.weight", "0.bias", "3.weight", "3.bias"}

pytestmark = pytest.mark.usefixtures("in_a_folder_of_its_own")


@pytest.mark.parametrize("command", [["own/script.py"], ["-m", "own.script"]])
def test_the_script_sees_what_it_would_see_alone(command, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "sitecustomize.py").write_text("MINE = True")
    (tmp_path / "own" / "script.py").write_text(
        "import sys, sitecustomize, __main__\n"
        "print(sys.argv, sys.path, sorted(vars(__main__)), __file__, __spec__ and __spec__.name, input())\n"
        "print(sitecustomize.MINE, sys.flags.optimize, 'torch' in sys.modules)\n"
        "sys.exit(7)"
    )
    arguments = [*command, "-o", "x", "--every", "-m", "--", "a b"]
    options = {"status": 7, "input": "typed", "env": os.environ | {"PYTHONPATH": str(tmp_path / "own")}}
    launched = python("-O", "-m", "traintape", "--every", "2", *arguments, **options)
    assert launched.stdout == python("-O", *arguments, **options).stdout
    assert "never trained" in launched.stderr


@pytest.mark.parametrize("workers", ["fork", "spawn"])
def test_one_model_has_no_prefix_and_its_loaders_workers_work(workers):
    done = launch_and_compare(["--probe"], CLASSIFY, "plain", workers)
    assert done.stderr == "traintape: recorded 4 steps to trace.parquet; next: analyze trace.parquet\n"
    assert sorted(os.listdir()) == with_private("trace.parquet")
    trace = Trace("trace.parquet")
    assert trace.names("update") == NAMES
    assert (len(trace.of("batch", "targets")), len(trace.of("output", "0")), len(trace.of("probe"))) == (4, 4, 3)


def test_several_models_go_by_their_variables():
    launch_and_compare([], CLASSIFY, "several")
    trace = Trace("trace.parquet")
    assert trace.names("update") == {"head.weight", "head.bias"} | {f"encoder.{name}" for name in NAMES}
    assert len(trace.of("output", "teacher.0")) == 4


def test_layers_optimizers_and_models_may_be_replaced():
    launch_and_compare([], CLASSIFY, "replaced")
    trace = Trace("trace.parquet")
    assert trace.of("step")["name"].to_list()[3:6] == ["Adam", "SGD", "SGD"]
    assert trace.of("update", "3.weight", step=4)["l2"].item() == pytest.approx(
        0.1 * trace.row("grad", "3.weight", step=4)["l2"], rel=1e-4
    )
    assert trace.of("update", "second.0.weight")["step"].to_list() == [8, 9, 10, 11]


def test_a_model_that_is_only_called_in_parts_is_found_whole():
    launch_and_compare([], CLASSIFY, "in_parts")
    assert Trace("trace.parquet").names("initial_weight") == {"head.weight", "head.bias"} | {
        f"body.{name}" for name in NAMES
    }


@pytest.mark.parametrize(("is_module", "name"), [("yes", "0.weight"), ("no", "slope")])
def test_a_loop_without_an_optimizer_gets_steps(is_module, name):
    launch_and_compare([], CLASSIFY, "by_hand", is_module)
    trace = Trace("trace.parquet")
    assert trace.of("update", name)["step"].to_list() == [0, 1, 2, 3]


@pytest.mark.parametrize(("how", "status", "reason"), [("exit", 3, "exit"), ("raise", 1, "exception")])
def test_the_exit_status_stays_and_the_trace_is_whole(how, status, reason):
    python("-m", "traintape", CLASSIFY, "failing", how, status=status)
    assert (Trace("trace.parquet").steps, Trace("trace.parquet").details("run", "end")[0]["reason"]) == (4, reason)


def test_a_script_that_never_trains_is_told_so_and_costs_no_earlier_trace(path):
    path.write_bytes(earlier := (ROOT / "tests" / "golden" / "whole.parquet").read_bytes())
    said = launch_and_compare([], CLASSIFY, "inference").stderr
    assert "never trained" in said and "trace.parquet is from an earlier run" in said
    assert (os.listdir(), path.read_bytes()) == (["trace.parquet"], earlier)


def test_eager_sees_inside_a_compiled_model():
    launch_and_compare(["-o", "compiled.parquet"], CLASSIFY, "compiled")
    assert Trace("compiled.parquet").names("output") == {""}
    assert "results may differ" in python("-m", "traintape", "--eager", CLASSIFY, "compiled").stderr
    assert (Trace("trace.parquet").names("output"), Trace("trace.parquet").unseen) == ({"", "0", "1", "2", "3"}, set())


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_children_that_train_get_a_file_each(method):
    assert "never trained" not in launch_and_compare([], CLASSIFY, "children", method).stderr
    assert sorted(name for name in os.listdir() if "trace" in name) == with_private(
        "trace.rank0.parquet", "trace.rank1.parquet"
    )
    run = report(".")["run"]
    assert (run["ranks"], run["steps"], run["complete"]) == ([0, 1], 4, True)


@pytest.mark.parametrize(
    ("last_act", "said"),
    [
        ("raise", ": RuntimeError in layer 0 on rank 1"),
        ("exit", ": a call to exit with status 3 on rank 1"),
    ],
)
def test_the_first_line_names_the_rank_that_failed_first(last_act, said):
    python("-m", "traintape", CLASSIFY, "children", "fork", last_act, status=1)
    assert said in first_line(".")


def test_a_worker_that_its_pool_ends_leaves_plain_parquet():
    python("-m", "traintape", CLASSIFY, "pool")
    trace = Trace("trace.parquet")
    assert (trace.steps, trace.details("run", "end")[0]["signal"]) == (4, "SIGTERM")


def test_ranks_that_resume_continue_their_run():
    for step in (0, 4):
        python("-m", "traintape", "--start-step", step, CLASSIFY, "children", "fork")
    run = report(".")["run"]
    assert (run["ranks"], run["first_step"], run["steps"]) == ([0, 1], 0, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the script"),
        (["absent.py"], "absent.py does not exist"),
        (["--every", "0", CLASSIFY], "at least 1"),
        (["-o", "no/such/trace.parquet", CLASSIFY], "create that first"),
        (["-o", ".", CLASSIFY], "it is a folder"),
        (["-o", os.devnull, CLASSIFY], "not a regular file"),
        (["-o", "x" * 250, CLASSIFY], "too long"),
    ],
)
def test_a_bad_command_line_fails_before_the_script_runs(arguments, message):
    assert message in python("-m", "traintape", *arguments, status=2).stderr


def test_each_example_in_the_help_is_a_valid_command():
    examples = re.findall(r"^  \S.* -m traintape (.+)$", python("-m", "traintape", "--help").stdout, re.MULTILINE)
    assert len(examples) == 4
    for example in examples:
        given = vars(_parser().parse_args(example.split()))
        assert (given.pop("module", None) or given["script"])[0] in ("train.py", "package.train")
