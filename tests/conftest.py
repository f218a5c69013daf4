import functools
import os

import pytest
import torch

pytest.register_assert_rewrite("browser", "harness")
pytest_plugins = ["puppets"]

from browser import CHROMIUM, Browser  # noqa: E402
from harness import record_and_compare  # noqa: E402

# The models are tiny, and further threads would only wait for each other.
torch.set_num_threads(1)
# The programs that tests start keep their threads, but idle ones must not spin on a core that another test needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.parquet"


@pytest.fixture
def recorded(path):
    return functools.partial(record_and_compare, path)


@pytest.fixture
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    if CHROMIUM is None:
        pytest.skip("there is no Chromium; install it, or name it in $CHROMIUM")
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()
