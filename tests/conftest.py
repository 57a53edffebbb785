import logging
import os

import pytest
import torch
from hypothesis import settings
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

pytest.register_assert_rewrite("tests.oracle", "tests.training")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
# Tests run side by side, and so do the processes that they start. Waiting threads would spin against each other.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    """Each test starts seeded in a folder of its own, and must leave no dispatch mode behind."""
    monkeypatch.chdir(tmp_path)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.manual_seed(0)
    yield
    torch.use_deterministic_algorithms(False)
    assert not _get_current_dispatch_mode_stack()
