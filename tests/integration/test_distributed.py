import subprocess

import pytest

from lightning_pergrad import PerGradCallback
from tests.integration.two_ranks import SCENARIOS
from tests.ranks import assert_scenario_passed, start_ranks
from tests.training import Task, fit, loader


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Starting processes is slow, so one pair runs every scenario."""
    folder = tmp_path_factory.mktemp("ranks")
    ranks = start_ranks("tests.integration.two_ranks", folder)
    try:
        for rank in ranks:
            rank.wait(900)
    except subprocess.TimeoutExpired:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_ranks(name, folder):
    assert_scenario_passed(name, folder)


def test_statistics_continue_on_another_number_of_ranks(folder):
    callback = PerGradCallback(strict=True)
    fit(Task(), loader(48), callback, ckpt_path=folder / "two_ranks.ckpt", max_epochs=2)
    state = callback.state_dict()
    assert state["samples"]["indexed"][:, 0].tolist() == [2] * 48
    assert len(state["trackers"][0]["recent_norms"]) == 96
