import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from lightning_pergrad import PerGradCallback
from tests.integration.two_ranks import SCENARIOS
from tests.training import Task, fit, loader


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Starting processes is slow, so one pair runs every scenario."""
    folder = tmp_path_factory.mktemp("ranks")
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port()), "WORLD_SIZE": "2"}
    shared |= {"PYTHONPATH": str(Path(__file__).parents[2]), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.integration.two_ranks"]
    ranks = [subprocess.Popen(command, cwd=folder, env=os.environ | shared | {"LOCAL_RANK": str(r)}) for r in (0, 1)]
    try:
        for rank in ranks:
            rank.wait(900)
    except subprocess.TimeoutExpired:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_ranks(name, folder):
    for rank in (0, 1):
        if failure := json.loads((folder / f"rank{rank}.json").read_text()).get(name, "it hung, or never ran"):
            pytest.fail(f"rank {rank}: {failure}", pytrace=False)


def test_statistics_continue_on_another_number_of_ranks(folder):
    callback = PerGradCallback(strict=True)
    fit(Task(), loader(48), callback, ckpt_path=folder / "two_ranks.ckpt", max_epochs=2)
    state = callback.state_dict()
    assert state["samples"]["indexed"][:, 0].tolist() == [2] * 48
    assert len(state["trackers"][0]["recent_norms"]) == 96
