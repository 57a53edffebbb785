import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from lightning.fabric.plugins.environments.lightning import find_free_network_port

pytest.importorskip("accelerate")
from tests.integration.sharded import HAS_DEEPSPEED, SCENARIOS
from tests.ranks import assert_scenario_passed


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One pair of processes runs every scenario."""
    folder = tmp_path_factory.mktemp("sharded")
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port()), "CUDA_VISIBLE_DEVICES": ""}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE", "LOCAL_WORLD_SIZE"), "2") | {"DS_ACCELERATOR": "cpu"}
    shared["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "tests.integration.sharded"]
    ranks = subprocess.Popen(command, cwd=folder, env=os.environ | shared, start_new_session=True)
    try:
        ranks.wait(900)
    except subprocess.TimeoutExpired:
        os.killpg(ranks.pid, signal.SIGKILL)
    return folder


@pytest.mark.parametrize("name", SCENARIOS)
def test_sharded(name, folder):
    if name.startswith("deepspeed") and not HAS_DEEPSPEED:
        pytest.skip("needs deepspeed, which `make test-deepspeed` installs")
    assert_scenario_passed(name, folder)
