import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from lightning_pergrad.samples import neighbours, sample_table
from lightning_pergrad.samples.index import SampleIndex, as_array
from lightning_pergrad.samples.sample_table import SampleTable
from tests.statistics.steps import step_table

IDS = st.sampled_from([0, 3, 700, 9_000_000, -1, 2**62])


@pytest.fixture
def random():
    return np.random.default_rng(0)


def visit(table, losses, ids=None, flagged=(), norms=None, **known):
    """One step, by default of the samples from zero on."""
    ids = np.arange(len(losses)) if ids is None else ids
    table.add(
        step_table(np.ones(len(ids)) if norms is None else norms, ids=ids, losses=losses, **known), flagged, [False]
    )
    return table


def by_id(table):
    ranking = table.rank(len(table), compare=True)
    return {name: column[np.argsort(ranking.ids)] for name, column in ranking.columns.items()}


def having(cause, table):
    return set(np.flatnonzero(by_id(table)["cause"] == cause).tolist())


def votes(labels, probs):
    """What a step tells of these predictions."""
    rows, others = np.arange(len(labels)), np.where(np.arange(probs.shape[1]) == labels[:, None], 0, probs)
    known = {"labels": labels, "label_probs": probs[rows, labels], "rivals": others.argmax(1)}
    return {"losses": -np.log(probs[rows, labels]), "rival_probs": others.max(1), **known}


@given(st.lists(st.lists(IDS | st.sampled_from(["7", "é"]))))
def test_slots_are_dense_and_lead_back_to_their_ids(steps):
    slots = SampleIndex()
    taken = [slots.take(as_array(ids)) for ids in steps]
    assert [slots.ids[each].tolist() for each in taken] == steps
    assert sorted({slot for each in taken for slot in each}) == list(range(len({x for ids in steps for x in ids})))
    assert slots.find(as_array([1, "other"])).tolist() == [-1, -1]


@settings(max_examples=40, deadline=None)
@given(st.lists(st.lists(st.tuples(IDS, st.floats(0.5, 10)), min_size=1), min_size=1, max_size=8))
def test_the_score_of_an_ordinary_input_is_its_mean_loss_over_the_mean_at_the_time(steps):
    table, relative, seen, usual = SampleTable(), {}, [], 0
    for step in steps:
        ids, losses = map(np.array, zip(*step, strict=True))
        table = SampleTable.restore(visit(table, losses, ids).state())
        seen += list(losses)
        usual += (losses.mean() - usual) * min(1, len(losses) / min(max(len(seen) / 16, 16), len(seen)))
        for key, loss in step:
            relative.setdefault(key, []).append(loss / min(usual, 1.5 * np.mean(seen)))
    ranking = table.rank(10)
    assert sorted(ranking.ids) == sorted(relative)
    assert list(ranking.scores) == sorted(ranking.scores, reverse=True)
    want = np.array([np.mean(relative[key]) for key in ranking.ids])
    np.testing.assert_allclose(ranking.scores[ranking.causes == ""], want[ranking.causes == ""], 1e-5)
    assert table.watched_among(np.array([*ranking.ids[::-1], 5])) == ranking.ids


def test_negative_losses_keep_their_order():
    assert visit(SampleTable(), [-5, -1, -9, -4]).rank(4).ids == [1, 3, 0, 2]


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 1000), st.floats(0, 0.09), st.floats(0.01, 0.1), st.floats(0, 2))
def test_odd_inputs_that_are_no_fault_cost_the_score_almost_nothing(seed, odd, faulty, coupling):
    """Series with heavy-tailed amplitudes that raise their losses, some of them rough, and some flagged."""
    random = np.random.default_rng(seed)
    levels, is_bad = random.lognormal(0, 1, 2000), random.random(2000) < faulty
    roughness = np.where(random.random(2000) < odd, 2, 0.1) * random.normal(1, 0.1, 2000)
    losses = random.exponential(1, 2000) * levels**coupling + 4 * is_bad
    table = visit(SampleTable(), losses, levels=levels, roughness=roughness, flagged=np.flatnonzero(levels > 8))
    found = by_id(table)
    # A named sample is raised as far as the top tenth, which can pass only the faults that are below that.
    by_naming = np.mean(found["cause"] == "input") * np.mean(losses[is_bad] < np.quantile(losses, 0.9))
    assert roc_auc_score(is_bad, found["score"]) > roc_auc_score(is_bad, losses) - 0.005 - by_naming


def test_noise_that_is_hard_to_fit_is_lifted_and_called_input(random):
    losses, roughness = random.exponential(1, 5000), random.normal(0.5, 0.05, 5000)
    losses[:100], roughness[:100] = random.uniform(1.5, 3, 100), 2
    table = visit(SampleTable(), losses, roughness=roughness)
    assert roc_auc_score(np.arange(5000) < 100, by_id(table)["score"]) > 0.985
    assert having("input", table) >= set(range(100))


def test_an_input_is_odd_for_its_class_but_not_for_a_wrong_label(random):
    true = np.arange(2000) % 2
    levels, labels = np.exp(true * 2 + random.normal(0, 0.1, 2000)), true.copy()
    levels[4], labels[6] = levels[5], 1
    table = visit(SampleTable(), levels=levels, **votes(labels, np.abs(np.eye(2)[true] - 0.01)))
    assert (having("input", table), having("label", table)) == ({4}, {6})


def test_a_flagged_sample_is_lifted_and_one_that_is_not_finite_leads(random):
    losses, levels, norms = random.exponential(1, 1000), np.ones(1000), np.ones(1000)
    losses[3], levels[9], norms[9] = 2.5, np.inf, np.nan
    ranking = visit(SampleTable(), losses, flagged=[3, 9], levels=levels, norms=norms).rank(1000)
    assert (ranking.ids[0], ranking.causes[0]) == (9, "input")
    assert ranking.ids.index(3) < 12 < (losses > 2.5).sum()


def test_missing_values_that_are_common_and_spoil_no_gradient_are_no_fault(random):
    losses, levels, norms = random.uniform(0.5, 1.5, 1000), np.ones(1000), np.ones(1000)
    levels[:300], norms[9] = np.inf, np.nan
    assert having("input", visit(SampleTable(), losses, flagged=[9], levels=levels, norms=norms)) == {9}


def test_the_suggestion_is_the_class_that_was_favoured_most_over_the_visits():
    table, labels = SampleTable(), np.array([0, 1])
    for rival, prob in [(3, 0.3), (2, 0.9), (4, 0.6), (2, 0.7), (1, 0.25)]:
        probs = np.array([np.where(np.arange(5) == rival, prob, (1 - prob) / 4), [0.05, 0.8, 0.05, 0.05, 0.05]])
        table = SampleTable.restore(visit(table, **votes(labels, probs)).state())
    found = by_id(table)
    assert (found["label"].tolist(), found["suggested_label"].tolist()) == ([0, 1], [2, 1])
    assert 0.3 < found["confidence"][0] < (0.9 + 0.7) / 4
    assert found["confidence"][1] == pytest.approx(0.8, 2e-3)


def test_a_wrong_label_is_still_blamed_long_after_it_was_learnt_by_heart():
    table, true = SampleTable(), np.arange(2048) % 2
    labels, sums = np.where(np.arange(2048) == 4, 1, true), np.zeros(2048)
    for epoch in range(40):
        probs = np.abs(np.eye(2)[true] - 0.03) if epoch < 8 else np.abs(np.eye(2)[labels] - 1e-3)
        for ids in np.arange(2048).reshape(-1, 256):
            visit(table, ids=ids, **(step := votes(labels[ids], probs[ids])))
            sums[ids] += step["losses"]
    assert (having("label", table), by_id(table)["suggested_label"][4]) == ({4}, 0)
    scores = by_id(table)["score"]
    assert scores[4] / scores[0] == pytest.approx(sums[4] / sums[0], 0.01)


def test_a_label_that_changes_between_visits_is_none():
    table, probs = SampleTable(), np.array([[0.9, 0.1], [0.9, 0.1]])
    for labels in ([0, 1], [0, 0], [0, 0]):
        visit(table, **votes(np.array(labels), probs))
    assert by_id(table)["label"].tolist() == by_id(table)["suggested_label"].tolist() == [0, -1]


def test_a_small_class_is_not_blamed_for_its_high_losses(random):
    """The predictions are Bayes' own for 3% of positives."""
    true = np.arange(8000) < 240
    positive = 1 / (1 + np.exp(-(random.normal(np.where(true, 2.5, -2.5), 5**0.5) + np.log(0.03))))
    labels = (np.arange(8000) < 280).astype(int)
    blamed = having("label", visit(SampleTable(), **votes(labels, np.stack([1 - positive, positive], 1))))
    assert len(blamed & set(range(240, 280))) >= 20
    assert len(blamed & set(range(240))) <= 48
    assert len(blamed - set(range(280))) <= 40


@pytest.mark.parametrize(("supervised", "cause"), [(True, "label"), (False, "hard")])
def test_a_loss_far_out_is_the_label_s_fault_only_if_there_is_one(random, supervised, cause):
    residuals = random.normal(0, 1, 1000)
    residuals[:10] = 8
    table = visit(SampleTable(), residuals**2, is_supervised=supervised)
    assert having(cause, table) >= set(range(10))
    assert len(having("", table)) > 970
    assert supervised or not having("label", table)


def test_a_sample_without_targets_is_empty_and_leaves_the_usual_loss_alone():
    found = by_id(visit(SampleTable(), [2, 0, 2], targets=np.array([5, 0, 3]), norms=np.array([1, np.nan, 1])))
    assert (found["cause"].tolist(), found["relative_loss"].tolist()) == (["", "empty", ""], [1, 0, 1])
    assert found["score"].argmax() == 1


def test_the_norm_stands_in_for_a_loss_that_cannot_be_read_and_not_under_its_name():
    table = visit(SampleTable(), [np.nan] * 3, norms=np.array([1, 4, 1]))
    ranking = visit(table, [7], np.array([3]), norms=np.array([2])).rank(4)
    assert (ranking.ids, ranking.scores.tolist()) == ([1, 3, 0, 2], [2, 1, 0.5, 0.5])
    assert ranking.basis == "gradient_norm" == ranking.columns["basis"][1]
    assert np.isnan(ranking.columns["relative_loss"]).all()
    assert visit(table, [1, 2], np.array([4, 5])).rank(1).basis == "mixed"


def test_a_small_group_is_rare_although_all_features_drift(random):
    table, features = SampleTable(), random.normal(0, 1, (4000, 64)) * np.geomspace(1, 0.01, 64)
    group = set(range(1000, 4000, 75))
    features[list(group), -1] += 1.5
    for step, ids in enumerate(np.arange(4000).reshape(-1, 50)):
        visit(table, np.ones(50), ids, features=features[ids] * (1 + step / 80) + step / 200)
    assert having("rare", table) == group
    assert np.nanmedian(by_id(table)["rarity"]) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("logged_together", [16, 800])
def test_no_sample_is_rare_for_coming_while_young_features_move_fast(random, logged_together):
    table, times = SampleTable(), np.arange(1600)[:, None]
    features = random.normal(0, 1, (1600, 64)) * np.exp(-5 * np.exp(-times / 400))
    for ids in np.arange(1600).reshape(-1, logged_together):
        visit(table, np.ones(len(ids)), ids, features=features[ids])
    assert np.nanmax(by_id(table)["rarity"]) < 2.5


@pytest.mark.parametrize("count", [100, 5000])
def test_near_copies_name_each_other(random, count):
    inputs = random.normal(0, 1, (count, 32))
    inputs[-10:] = inputs[:10] + random.normal(0, 0.05, (10, 32))
    found = by_id(visit(SampleTable(), np.ones(count), input_sketches=inputs))["duplicate_of"].tolist()
    assert found == [*range(count - 10, count), *[None] * (count - 20), *range(10)]


@pytest.mark.parametrize("noise", [0, 0.01])
def test_each_of_many_copies_is_found(random, noise):
    inputs = random.normal(0, 1, (2000, 32))
    inputs[:30] = inputs[0] + random.normal(0, noise, (30, 32))
    assert having("duplicate", visit(SampleTable(), np.ones(2000), input_sketches=inputs)) == set(range(30))


@pytest.mark.parametrize("scales", [[1, 1], [1, 1, 1, 1], [1e4, *[1] * 20]], ids=["plane", "four", "one dominates"])
def test_neighbours_by_chance_are_not_copies(random, scales):
    inputs = (random.normal(0, 1, (3000, len(scales))) * scales) @ random.choice([-1, 1], (len(scales), 32))
    inputs[1] = inputs[0]
    found = having("duplicate", visit(SampleTable(), np.ones(3000), input_sketches=inputs))
    assert found >= {0, 1}
    assert len(found) <= 8


def test_inputs_that_are_merely_small_are_not_copies(random):
    inputs = random.normal(0, 1, (500, 32))
    inputs[:4] *= 0.05
    assert not having("duplicate", visit(SampleTable(), np.ones(500), input_sketches=inputs))


def test_a_dataset_that_is_repeated_many_times_is_all_duplicates(random):
    inputs = random.normal(0, 1, (60, 32))[np.arange(600) % 60]
    assert (
        by_id(visit(SampleTable(), np.ones(600), input_sketches=inputs))["duplicate_of"] % 60 == np.arange(600) % 60
    ).all()


def test_inputs_that_do_not_tell_samples_apart_give_no_duplicates():
    assert not having("duplicate", visit(SampleTable(), np.ones(300), input_sketches=np.eye(32)[np.arange(300) % 3]))


@pytest.mark.parametrize(("columns", "is_crowded"), [(5, True), (6, True), (16, False)])
def test_rows_of_categories_are_copies_only_where_chance_would_not_make_them_equal(random, columns, is_crowded):
    rows = random.integers(4, size=(2000, columns))
    rows[:40] = rows[40:80]
    inputs = np.eye(4)[rows].reshape(2000, -1) @ random.normal(0, 1, (4 * columns, 32))
    found = having("duplicate", visit(SampleTable(), np.ones(2000), input_sketches=inputs))
    assert found == (set() if is_crowded else set(range(80)))


def test_similar_samples_are_the_nearest_by_both_sketches(random, monkeypatch):
    monkeypatch.setattr(neighbours, "_CHUNK", 301)
    inputs, features = random.normal(0, 50, (300, 32)), random.normal(0, 1, (300, 64)).astype(np.float16)
    table = visit(SampleTable(), np.ones(300), np.arange(300) * 7, input_sketches=inputs, features=features)
    squares = [np.square(x - x[5]).sum(1) / (2 * x.var(0).sum()) for x in (inputs, features.astype(float))]
    distances = np.sqrt(np.mean(squares, 0))
    (found, none), want = table.similar([35, 1], 4), np.argsort(distances)[1:5]
    assert ([key for key, _ in found], none) == ((7 * want).tolist(), [])
    np.testing.assert_allclose([distance for _, distance in found], distances[want], 1e-3)


def test_past_the_limit_samples_have_scores_and_rarities_but_no_sketch(random, monkeypatch):
    monkeypatch.setattr(neighbours, "LIMIT", 1024)
    inputs, features = random.normal(0, 1, (1500, 32)), random.normal(0, 1, (1500, 64))
    inputs[1], inputs[1401] = inputs[0], inputs[1400]
    table = visit(SampleTable(), np.ones(1500), input_sketches=inputs, features=features)
    assert (having("duplicate", table), table.rank(1, compare=True).compared) == ({0, 1}, 1024)
    assert np.isfinite(by_id(table)["rarity"][1024:]).all()


def test_sketches_stay_out_of_the_state(random):
    table = visit(
        SampleTable(), np.ones(9), input_sketches=random.normal(0, 1, (9, 32)), features=random.normal(0, 1, (9, 64))
    )
    assert table.similar([0], 1) != [[]] == SampleTable.restore(table.state()).similar([0], 1)


def test_a_short_ranking_has_the_most_telling_of_each_cause_from_every_chunk(random, monkeypatch):
    monkeypatch.setattr(sample_table, "_CHUNK", 100)
    losses, inputs, targets = random.uniform(1, 2, 1000), random.normal(0, 1, (1000, 32)), np.ones(1000)
    losses[[50, 950]], inputs[950], targets[500] = (30, 40), inputs[10], 0
    ranking = visit(SampleTable(), losses, input_sketches=inputs, targets=targets, is_supervised=True).rank(
        1, compare=True
    )
    want = {"label": [950, 50], "duplicate": [10], "empty": [500]}
    assert {cause: ids for cause, ids in ranking.by_cause().items() if ids} == want
    assert (ranking.watched(), ranking.total, sum(ranking.counts.values())) == ([950, 50, 500, 10], 1000, 4)


def peak_megabytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def test_a_sample_s_sums_take_under_40_bytes_and_ranking_reads_them_in_chunks():
    table = SampleTable()

    def fill():
        for ids in np.arange(1_000_000, dtype=np.int32).reshape(-1, 1000):
            visit(table, 1 + (ids == 654_321), ids)

    assert peak_megabytes(fill) < 40 + 4 + 4  # With these ids, and one column while it grows.
    assert peak_megabytes(lambda: table.rank(1)) < 30
    assert table.rows([654_321])["score"][0] == pytest.approx(2, 1e-3)


def test_a_million_sketches_take_under_300_mb():
    def fill():
        store, sketches = neighbours.Neighbours(), np.ones((1 << 12, 96), np.float32)
        unknown = np.full((1 << 12, 32), np.nan, np.float32)
        for slots in np.arange(neighbours.LIMIT + (1 << 12), dtype=np.int32).reshape(-1, 1 << 12):
            store.put(slots, sketches[:, :32], unknown[:, 0], unknown, sketches[:, 32:])

    assert 260 < peak_megabytes(fill) < 310


def test_widely_spaced_ids_take_next_to_no_memory():
    ids = np.arange(128) * 117_000
    assert peak_megabytes(lambda: visit(SampleTable(), np.ones(128), ids, input_sketches=1, features=1).rank(9)) < 3


def test_a_stream_of_unseen_ids_keeps_the_top_ones_with_their_sketches(random, monkeypatch):
    monkeypatch.setattr(sample_table, "_MOST_NAMED", 100)
    table, inputs = SampleTable(), random.normal(0, 1, (2000, 32))
    losses, inputs[1700] = np.where(np.arange(2000) % 100, 1, 9), inputs[200]
    for index in np.arange(2000).reshape(-1, 10):
        visit(table, losses[index], np.array([f"doc-{i}" for i in index], object), input_sketches=inputs[index])
    ranking = table.rank(20, compare=True).top(20)
    assert len(table) <= 110
    assert set(ranking.ids) == {f"doc-{i}" for i in range(0, 2000, 100)}
    assert ranking.columns["duplicate_of"][ranking.ids.index("doc-200")] == "doc-1700"


def test_a_model_that_has_hardly_learnt_disputes_few_labels(random):
    labels = np.arange(2000) % 10
    logits = random.normal(0, 1.5, (2000, 10)) + 1.5 * np.eye(10)[labels]
    probs = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    assert len(having("label", visit(SampleTable(), **votes(labels, probs)))) <= 20


def overlapping(random, classes, distance, count=3000):
    """Normal clouds around the corners of a simplex, and the probabilities that Bayes's rule gives their points."""
    labels = np.arange(count) % classes
    odds = np.exp(distance * (random.normal(0, 1, (count, classes)) + distance * np.eye(classes)[labels]))
    return labels, odds / odds.sum(1, keepdims=True)


@pytest.mark.parametrize(("classes", "distance"), [(5, 1.5), (5, 2), (10, 2)])
def test_right_labels_are_not_blamed_where_classes_overlap(random, classes, distance):
    labels, probs = overlapping(random, classes, distance)
    assert np.mean(probs.max(1) > 4.5 * probs[np.arange(3000), labels]) > 0.04
    assert len(having("label", visit(SampleTable(), **votes(labels, probs)))) <= 0.01 * 3000


@pytest.mark.parametrize(("classes", "distance"), [(5, 2), (10, 2.5), (20, 3)])
def test_wrong_labels_are_found_where_classes_overlap(random, classes, distance):
    labels, probs = overlapping(random, classes, distance)
    labels[:300] = (labels[:300] + random.integers(1, classes, 300)) % classes
    named = np.array(list(having("label", visit(SampleTable(), **votes(labels, 0.9 * probs + 0.1 / classes)))))
    assert np.count_nonzero(named < 300) > max(200, len(named) / 2)


def test_the_clearest_labels_are_named_however_long_the_odds_against_the_others(random):
    labels, logits = np.arange(2000) % 10, random.normal(0, 2.5, (2000, 10))
    probs = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    assert np.mean(probs.max(1) > 1000 * probs[np.arange(2000), labels]) > 0.05
    assert 0 < len(having("label", visit(SampleTable(), **votes(labels, probs)))) <= 20


@pytest.mark.parametrize("count", [100, 2000])
def test_a_model_that_guesses_confidently_between_two_classes_disputes_few_labels(random, count):
    labels = np.arange(count) % 2
    right = 1 / (1 + np.exp(-random.permutation(np.linspace(-5, 6, count))))
    probs = np.where(np.eye(2)[labels] > 0, right[:, None], 1 - right[:, None])
    assert 0.4 < np.mean(right < 0.5) < 0.5
    assert len(having("label", visit(SampleTable(), **votes(labels, probs)))) <= count / 100
