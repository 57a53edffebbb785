import logging
import os

import pytest
import torch
from hypothesis import settings
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from tests import pretend_cuda

pytest.register_assert_rewrite("tests.oracle", "tests.ranks", "tests.training")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
# Tests run side by side, and so do the processes that they start. Waiting threads would spin against each other.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Each of TRL's trainers would report that it was made.


def pytest_addoption(parser):
    parser.addoption("--full-size", action="store_true", help="use real models and whole datasets, where a test can")


def pytest_configure(config):
    # In pyproject.toml this would import torch before the pretend device could be installed.
    config.addinivalue_line("filterwarnings", "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip(f"there is no GPU, and {pretend_cuda.obstacle() or '`-p tests.pretend_cuda` was not given'}")


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    """Each test starts seeded in a folder of its own, and must leave no dispatch mode behind."""
    monkeypatch.chdir(tmp_path)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.manual_seed(0)
    yield
    torch.use_deterministic_algorithms(False)
    assert not _get_current_dispatch_mode_stack()


@pytest.fixture
def full_size(request):
    return request.config.getoption("--full-size")


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    """Offline, with its error reports off and its files in the test's folder."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_SILENT", "true")
    monkeypatch.setenv("WANDB_CONSOLE", "off")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


@pytest.fixture
def mlflow(monkeypatch):
    """On local files, with its telemetry off."""
    for name in ("MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"file:{os.getcwd()}/store")
    module = pytest.importorskip("mlflow")
    yield module
    module.set_tracking_uri(None)
