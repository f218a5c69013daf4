"""Real training processes of both front ends, which a test steers a line at a time."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import time

import pytest

from harness import BUILT, PROGRAMS, Trace, analyze, report, run

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}


def wait_until(is_so):
    for _ in range(1200):
        if is_so():
            return
        time.sleep(0.1)
    pytest.fail("it never came about")


def wait_for_output(text, path, *arguments):
    """Until `analyze` prints this. It is asked whenever the trace has grown."""
    output_at = functools.cache(lambda size: analyze(*arguments).stdout)
    wait_until(lambda: text in output_at(path.stat().st_size))


class Puppet:
    """Its trace is in `disk`, a folder that `fault` makes go wrong."""

    def __init__(self, process, folder, is_forked):
        self._process, self._is_forked, self.folder = process, is_forked, folder
        self.disk, self.path = folder / "disk", folder / "disk" / "trace.parquet"
        self.pid, self.status = int(self.hear()), None

    def hear(self):
        return self._process.stdout.readline().strip()

    def tell(self, *commands):
        """Returns the last answer."""
        for command in commands:
            self.begin(command)
            answer = self.hear()
            if answer.startswith("status"):
                self.status = int(answer.split()[1])
            assert answer and self.status is None, self.stderr
        return answer

    def record(self, options=""):
        return self.tell(f"record disk/trace.parquet {options}".strip())

    def end(self, how):
        """Ends it by a command or a signal, and returns its exit status."""
        os.kill(self.pid, how) if isinstance(how, int) else self.begin(how)
        return self.wait()

    def wait(self):
        if self._is_forked:
            while not (line := self.hear()).startswith("status"):
                assert self._process.poll() is None
            self.status = int(line.split()[1])
        else:
            self.status = self._process.wait(120)
        return self.status

    def begin(self, command):
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{command}\n")

    def fault(self, word=None, number=0):
        if word is None:
            return (self.folder / "fault").unlink()
        (self.folder / "next").write_text(f"{word} {number}")
        (self.folder / "next").rename(self.folder / "fault")

    def wait_for_steps(self, steps):
        wait_for_output(f'"steps": {steps},', self.path, self.path, "--format=json", "--no-plots")

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()

    @property
    def run(self):
        return report(self.path)["run"]

    @property
    def ending(self):
        (end,) = Trace(self.path).details("run", "end")
        assert abs(end.pop("time") - time.time()) < 86_400
        return end

    def recovered(self):
        analyze("recover", self.path, "-o", self.folder / "recovered.parquet", status=0)
        return Trace(self.folder / "recovered.parquet")


@pytest.fixture(scope="session")
def faulty_environment(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    library = tmp_path_factory.mktemp("faulty") / "faulty_disk.so"
    run("cc", "-shared", "-fPIC", PROGRAMS / "faulty_disk.c", "-o", library, "-ldl")
    return os.environ | {"LD_PRELOAD": str(library)}


@pytest.fixture(scope="session")
def python_parent(faulty_environment):
    with subprocess.Popen([sys.executable, PROGRAMS / "puppet.py"], env=faulty_environment, **PIPES) as process:
        yield process


@pytest.fixture
def start(request, faulty_environment, tmp_path):
    """Starts a process of a front end. Of PyTorch's, one at a time."""
    started = []

    def start(front_end, folder=tmp_path):
        (folder / "disk").mkdir(parents=True, exist_ok=True)
        if front_end == "pytorch":
            process = request.getfixturevalue("python_parent")
            process.stdin.write(f"{folder}\n")
        else:
            with (folder / "stderr").open("a") as stderr:
                options = {"cwd": folder, "env": faulty_environment, "stderr": stderr}
                process = subprocess.Popen([BUILT / "examples" / "puppet"], **options, **PIPES)
        started.append(Puppet(process, folder, front_end == "pytorch"))
        return started[-1]

    yield start
    for puppet in started:
        if puppet.status is None:
            puppet.end(signal.SIGKILL)


@pytest.fixture(params=["pytorch", "tch"])
def front_end(request):
    return request.param


@pytest.fixture
def puppet(start, front_end):
    return start(front_end)
