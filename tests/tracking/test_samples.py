import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lightning_pergrad.tracking import samples
from lightning_pergrad.tracking.samples import SampleTable
from tests.tracking.steps import host_stats


def visit(table, ids, errors, **known):
    table.add(host_stats(np.ones(len(ids)), ids=ids, **known), np.asarray(errors, float), np.ones(len(ids)), [])


@given(st.lists(st.lists(st.tuples(st.sampled_from([0, 3, 700, -1, 2**62]), st.floats(0, 10)), min_size=1), min_size=1))
def test_the_score_of_an_ordinary_input_is_its_mean_error(steps):
    table, errors = SampleTable(), {}
    for step in steps:
        visit(table, np.array([key for key, _ in step]), [error for _, error in step])
        for key, error in step:
            errors.setdefault(key, []).append(error)
    ranking = SampleTable.restore(table.state()).rank(10)
    assert sorted(ranking.ids) == sorted(errors)
    assert list(ranking.scores) == sorted(ranking.scores, reverse=True)
    np.testing.assert_allclose(ranking.scores, [np.mean(errors[key]) for key in ranking.ids], 1e-5, 1e-6)


def test_an_odd_input_is_suspect_and_called_so():
    table, errors, roughness = SampleTable(), np.ones(200), np.random.default_rng(0).normal(0.5, 0.05, 200)
    errors[5], roughness[9] = 4, 2
    visit(table, np.arange(200), errors, roughness=roughness)
    ranking = table.rank(2)
    assert (ranking.ids, ranking.causes) == ([9, 5], ["input", "label"])


def test_ten_million_samples_take_under_400_mb():
    table = SampleTable()
    tracemalloc.start()
    try:
        for start in range(0, 10_000_000, 100_000):
            ids = np.arange(start, start + 100_000)
            visit(table, ids, ids == 7_654_321)
        assert table.rank(1).ids == [7_654_321]
        assert tracemalloc.get_traced_memory()[1] < 400e6
    finally:
        tracemalloc.stop()


def test_a_stream_of_unseen_ids_keeps_the_top_ones(monkeypatch):
    monkeypatch.setattr(samples, "_KEYED", 100)
    table, errors = SampleTable(), np.random.default_rng(0).random(5000)
    for index in np.arange(5000).reshape(-1, 10):
        visit(table, np.array([f"doc-{i}" for i in index], object), errors[index])
    assert len(table) <= 110
    assert table.rank(50).ids == [f"doc-{i}" for i in np.argsort(-errors)[:50]]
