"""Each way to install runs the main job, outside the checkout and in a clean environment.

`make install-check` runs this, on a clone of the last commit. It is no part of `make test`, since it
makes release builds. They share cargo's target folder, so that polars is compiled once.
"""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
CLEAN = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV", "PYO3_PYTHON")}

TRAINING = """
import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(30):
    inputs = torch.randn(32, 8) * (torch.nan if step == 20 else 1)
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(inputs), (inputs[:, 0] > 0).long()).backward()
    optimizer.step()
"""


def run(*command, status=0, env=CLEAN, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, env=env, **options)
    assert done.returncode == status, f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone") / "traintape"
    run("git", "clone", "-q", ROOT, folder)
    return folder


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lend(name, site):
    """Links a package and all that it requires into an environment, to spare gigabytes of downloads."""
    package = importlib.metadata.distribution(name)
    for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(package.locate_file(top))
    for needed in map(Requirement, package.requires or ()):
        if needed.marker is None or needed.marker.evaluate({"extra": ""}):
            lend(needed.name, site)


def assert_names_the_fault(analyze, trace, rule):
    """With an empty environment, so with no Python, libtorch or font."""
    assert run(analyze, trace, status=1, env={}).startswith(f"error[{rule}]")
    assert list(Path(trace).with_suffix(".plots").glob("*.png"))


def assert_records_and_analyzes(requirement):
    run(sys.executable, "-m", "venv", "env")
    python, analyze = Path("env/bin/python").absolute(), Path("env/bin/analyze").absolute()
    run(python, "-m", "pip", "install", requirement)
    lend("torch", next(Path("env").glob("lib/python*/site-packages")))
    Path("train.py").write_text(TRAINING)
    run(python, "-m", "traintape", "--strict", "train.py", env={})
    assert_names_the_fault(analyze, "trace.parquet", "non-finite")
    from_python = "import traintape; print(traintape.__file__, traintape.analyze('trace.parquet')[0]['rule'])"
    assert re.fullmatch(rf"{re.escape(os.getcwd())}/env/.* non-finite\n", run(python, "-c", from_python, env={}))
    return python


def test_pip_installs_the_wheel_with_its_types(clone):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", clone)
    (wheel,) = Path("dist").glob("traintape-*-cp310-abi3-*.whl")
    python = assert_records_and_analyzes(wheel)
    Path("mypy.ini").write_text("[mypy]\nstrict = True\n[mypy-torch.*]\nfollow_imports = skip\n")
    Path("typed.py").write_text("import traintape\nreveal_type(traintape.record([], every='each').run_id)\n")
    said = run(sys.executable, "-m", "mypy", "--python-executable", python, "typed.py", status=1)
    assert re.search(r'"every".*expected "int"', said) and re.search(r'Revealed type is "(builtins.)?str"', said), said
    assert "Found 1 error" in said


def test_pip_installs_from_git(clone):
    assert_records_and_analyzes(f"git+{clone.as_uri()}")


def test_cargo_installs_the_analyzer_alone(clone):
    without_torch = {name: value for name, value in CLEAN.items() if not name.startswith("LIBTORCH")}
    run("cargo", "install", "--locked", "--git", clone.as_uri(), "traintape-analyzer", "--root=.", env=without_torch)
    assert os.listdir("bin") == ["analyze"]
    trace = shutil.copy(clone / "samples" / "traces" / "vanishing-gradient.parquet", ".")
    assert_names_the_fault("bin/analyze", trace, "vanishing-gradient")


PROGRAM = """
use tch::nn::{self, Module};
use tch::{Device, Kind, Tensor};

fn main() -> Result<(), traintape::Error> {
    let batches = (0..30).map(|step| {
        let images = Tensor::randn([32, 64], (Kind::Float, Device::Cpu));
        let labels = images.narrow(1, 0, 10).argmax(1, false);
        if step == 20 {
            _ = images.get(3).get(20).fill_(f64::NAN);
        }
        (images, labels)
    });
    EXAMPLE
    assert!(std::fs::read_to_string("/proc/self/maps").unwrap().contains("/libtorch.so"), "CUDA is not linked");
    Ok(())
}
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the link arguments are Linux's")
def test_a_new_crate_depends_on_the_recorder_by_git(clone):
    """The crate is made of the blocks in the docs."""
    docs = "".join((clone / "docs" / page).read_text() for page in ("installing.md", "tch.md"))
    blocks = re.findall(r"```\w+\n(.*?)```", docs, re.DOTALL)
    dependencies, script, example = (
        next(block for block in blocks if sign in block) for sign in ("[dependencies]", "build.rs", "Recorder::new")
    )
    Path("src").mkdir()
    Path("src/main.rs").write_text(PROGRAM.replace("EXAMPLE", example.replace("cuda_if_available()", "Cpu")))
    Path("build.rs").write_text(script)
    package = '[package]\nname = "dependent"\nedition = "2024"\n[profile.release]\nstrip = true\n'
    Path("Cargo.toml").write_text(package + dependencies.replace("URL", clone.as_uri()))
    shutil.copy(clone / "Cargo.lock", ".")  # The same versions, so that what is built already serves.
    run("cargo", "build", "--release", env=CLEAN | {"LIBTORCH_USE_PYTORCH": "1"})
    program = Path(os.environ.get("CARGO_TARGET_DIR", "target")) / "release" / "dependent"
    run(program, env={})
    assert_names_the_fault(shutil.which("analyze"), "trace.parquet", "non-finite")
