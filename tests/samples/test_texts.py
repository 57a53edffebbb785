"""The causes of texts and of preferences, on made-up conversations."""

import numpy as np
import pytest

from lightning_pergrad.samples.sample_table import SampleTable
from lightning_pergrad.statistics.example_texts import Text
from tests.samples.test_samples import by_id, having, visit

USER, ASSISTANT, CLOSING, LIMIT = [9001, 9002, 9003], [9004, 9001, 9005, 9003], [9004, 9003], 80
FAULTS = {11: "empty", 23: "cut_off", 35: "cut_off", 47: "repetition", 59: "unlike"}


def words(random, count):
    """They follow Zipf's law."""
    shares = 1 / np.arange(1, 1501)
    return random.choice(1500, count, p=shares / shares.sum()).tolist()


def conversation(random, row, with_prompt):
    answer, closing, end_loss = words(random, random.integers(15, 40)), CLOSING, random.exponential(0.5)
    if row == 11:
        answer = []
    elif row == 23:
        end_loss = 14
    elif row == 35:
        answer, closing = words(random, 200), []
    elif row == 47:
        answer = answer[:4] * 8
    elif row == 59:
        answer = random.integers(2000, 8000, 25).tolist()
    prompt = USER + words(random, 10) + ASSISTANT
    tokens = (prompt + answer + closing)[:LIMIT]
    return Text(np.array(tokens[0 if with_prompt else len(prompt) :]), len(tokens) - 1, np.array([3, 3, end_loss, 0]))


def table_of(texts):
    table = SampleTable()
    for ids in np.arange(len(texts)).reshape(-1, 20):
        visit(table, np.ones(20) + ids % 7 / 10, ids, texts=[texts[key] for key in ids])
    return table


@pytest.mark.parametrize("count", [200, 800])
@pytest.mark.parametrize("with_prompt", [False, True], ids=["answers alone", "whole conversations"])
@pytest.mark.parametrize("seed", range(3))
def test_each_fault_gets_its_cause_and_ranks_high_and_few_clean_rows_do(seed, with_prompt, count):
    random = np.random.default_rng(seed)
    table = table_of([conversation(random, row, with_prompt) for row in range(count)])
    found = by_id(SampleTable.restore(table.state()))
    assert {row: found["cause"][row] for row in FAULTS} == FAULTS
    assert np.count_nonzero(found["cause"]) - len(FAULTS) <= 0.02 * count
    assert found["score"][list(FAULTS)].min() >= np.quantile(found["score"], 0.85)


def test_answers_of_one_word_are_not_empty():
    random = np.random.default_rng(0)
    texts = [Text(np.array([int(random.random() < 0.7), *CLOSING]), 20 + row % 9, np.ones(3)) for row in range(200)]
    assert len(having("", table_of(texts))) == 200


def test_blocks_of_running_text_are_not_cut_off():
    random = np.random.default_rng(0)
    texts = [Text(random.choice(4, 64, p=[0.7, 0.1, 0.1, 0.1]), 63, np.ones(4)) for _ in range(200)]
    assert len(having("", table_of(texts))) == 200


@pytest.mark.parametrize(("mean", "swapped", "least", "most"), [(3, 50, 46, 55), (3, 0, 0, 5), (0.3, 50, 0, 0)])
def test_pairs_are_called_swapped_only_where_the_model_agrees_with_most(mean, swapped, least, most):
    random, table = np.random.default_rng(0), SampleTable()
    margins = random.normal(mean, 1, 1000) * np.where(np.arange(1000) < swapped, -1, 1)
    for step, ids in enumerate(random.permutation(1000).reshape(-1, 20)):
        grown = margins[ids] * (1 + step / 10)
        visit(table, np.log1p(np.exp(-grown)), ids, preferences=grown, is_supervised=True)
    named = having("swapped", table)
    assert least <= len(named & set(range(swapped))) <= len(named) <= most
    assert not having("label", table)
