"""Running a module on two ranks over gloo, and hearing how it went."""

import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments.lightning import find_free_network_port

RANK = int(os.environ.get("LOCAL_RANK", 0))


def start_ranks(module, folder=None):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port()), "WORLD_SIZE": "2"}
    shared |= {"PYTHONPATH": str(Path(__file__).parents[1]), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", module]
    return [subprocess.Popen(command, cwd=folder, env=os.environ | shared | {"LOCAL_RANK": str(r)}) for r in (0, 1)]


def assert_ranks_succeed(module, seconds):
    ranks = start_ranks(module)
    try:
        assert [rank.wait(seconds) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def run_scenarios(run, names, rank):
    """On a rank: `run` each name in a folder of its own, and write down what failed."""
    dist.init_process_group("gloo", rank=rank)
    root, results = Path.cwd(), {}
    for name in names:
        (root / name).mkdir(exist_ok=True)
        os.chdir(root / name)
        torch.manual_seed(0)
        try:
            run(name)
            results[name] = None
        except (Exception, pytest.fail.Exception):
            results[name] = traceback.format_exc()
        (root / f"rank{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


def assert_scenario_passed(name, folder):
    for rank in (0, 1):
        if failure := json.loads((folder / f"rank{rank}.json").read_text()).get(name, "it hung, or never ran"):
            pytest.fail(f"rank {rank}: {failure}", pytrace=False)
