"""The scores against dense matrices, for each form that a gradient takes."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import lightning_pergrad
from lightning_pergrad.influence import curvature, matrices
from tests import oracle
from tests.influence import dense
from tests.oracle import Net

explain = functools.partial(lightning_pergrad.explain, progress=False)


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def data(count, *shape, tokens=0):
    x = torch.randint(tokens, (count, *shape)) if tokens else torch.randn(count, *shape)
    return x, torch.randint(3, (count,))


def loader(samples, batch_size=4, **options):
    return DataLoader(TensorDataset(*samples), batch_size, **options)


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 3))


def cnn():
    maps = (
        nn.Conv2d(2, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.Tanh(),
        nn.Conv2d(4, 4, 3, 2, groups=2),
        nn.Conv2d(4, 5, 1),
    )
    return nn.Sequential(*maps, nn.Flatten(), nn.Linear(20, 3))


def lora():
    parts = {
        "base": nn.Linear(12, 12).requires_grad_(False),
        "a": nn.Linear(12, 2, False),
        "b": nn.Linear(2, 12, False),
    }
    return Net(lambda m, x: (m.base(x) + 2 * m.b(m.a(x))).tanh().mean(1)[:, :3], **parts)


def attention():
    parts = {"table": nn.Embedding(20, 8), "layer": nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)}
    return Net(lambda m, x: m.layer(m.table(x) + m.places)[:, 0, :3], places=torch.randn(1, 2, 8), **parts)


def recurrent():
    return Net(lambda m, x: m.rnn(x)[0][:, -1, :3], rnn=nn.GRU(4, 4, 2, batch_first=True, dropout=0.5))


def without_a_rule():
    return Net(lambda m, x: torch.atan2(x, m.w)[:, :3], w=torch.rand(6) + 1)


def bags():
    return nn.Sequential(nn.EmbeddingBag(20, 8), nn.Linear(8, 3))


MODELS = {
    mlp: lambda count: data(count, 6),
    cnn: lambda count: data(count, 2, 5, 5),
    lora: lambda count: data(count, 3, 12),
    attention: lambda count: data(count, 2, tokens=20),
    recurrent: lambda count: data(count, 3, 4),
    without_a_rule: lambda count: data(count, 6),
    bags: lambda count: data(count, 3, tokens=20),
}


@pytest.mark.parametrize("make", MODELS)
@pytest.mark.parametrize(("widest", "count"), [(4096, 3), (7, 1)])
def test_scores_match_dense_matrices(make, widest, count, monkeypatch):
    """The last batch has one sample, and the loader shuffles."""
    monkeypatch.setattr(curvature, "_WIDEST", widest)
    model, samples, queries = make(), MODELS[make](9), MODELS[make](count)
    found = explain(model, loader(samples, shuffle=True), queries, loss=classify)
    assert found.sample_ids == list(range(9))
    assert not found.uncovered
    dense.assert_scores(found, dense.expected(model, classify, samples, queries, widest=widest))


def tied():
    parts = {"table": nn.Embedding(24, 10), "mix": nn.Linear(10, 10)}
    return Net(lambda m, x: 0.2 * F.linear(m.mix(m.table(x).cumsum(1)).tanh(), m.table.weight), **parts)


def next_tokens(model, x, y, reduction="mean"):
    return F.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction=reduction)


def sequences(count, length):
    x, y = torch.randint(24, (2, count, length))
    return x, y.masked_fill(torch.arange(length) > torch.randint(length, (count, 1)), -100)


@settings(max_examples=12)
@given(
    st.sampled_from([1, 2, 3, 7]), st.sampled_from([1, 3, 14]), st.sampled_from([2, 14]), st.booleans(), st.booleans()
)
def test_a_token_mean_gives_the_same_scores_in_any_batches(batch_size, length, asked, is_wide, is_cramped):
    """A sample counts with the sum over its targets, and a query with its mean. The embedding is tied to the head."""
    torch.manual_seed(0)
    model, samples, queries, widest = tied(), sequences(7, length), sequences(3, asked), 20 if is_wide else 4096
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(curvature, "_WIDEST", widest)
        patch.setattr(matrices, "_TEMPORARY", 700 if is_cramped else 1 << 24)
        found = explain(model, loader(samples, batch_size), queries, loss=next_tokens)
    summed = dense.gradients(model, dense.alone(functools.partial(next_tokens, reduction="sum"), model, samples))
    dense.assert_scores(
        found, dense.scores(summed, dense.gradients(model, dense.alone(next_tokens, model, queries)), widest)
    )


def test_class_weights_weigh_the_samples():
    model, samples, queries, weights = mlp().eval(), data(9, 6), data(2, 6), torch.tensor([1.0, 5.0, 0.2])
    found = explain(model, loader(samples), queries, loss=lambda m, x, y: F.cross_entropy(m(x), y, weights))
    weighted = dense.alone(lambda m, x, y: weights[y[0]] * classify(m, x, y), model, samples)
    asked = dense.gradients(model, dense.alone(classify, model, queries))
    dense.assert_scores(found, dense.scores(dense.gradients(model, weighted), asked))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_sum_a_mean_and_a_loss_for_each_example_agree(reduction):
    model, samples, queries = mlp(), (torch.randn(9, 6), torch.randn(9, 3)), (torch.randn(2, 6), torch.randn(2, 3))

    def loss(model, x, y):
        each = (model(x) - y).square().sum(1)
        return each if reduction == "none" else getattr(each, reduction)()

    found = explain(model, loader(samples), queries, loss=loss)
    dense.assert_scores(found, dense.expected(model, lambda *a: loss(*a).sum(), samples, queries))


def test_examples_of_very_unequal_length():
    lengths = [1, 1, 2, 1, 60, 1, 1, 2]
    items = [(torch.randint(40, (length,)), torch.tensor(length % 3), k) for k, length in enumerate(lengths)]
    model = Net(lambda m, x: m.head(m.table(x).tanh()), table=nn.Embedding(40, 16), head=nn.Linear(16, 3))

    def collate(items):
        x, y, ids = zip(*items, strict=True)
        owners = torch.arange(len(x)).repeat_interleave(torch.tensor(list(map(len, x))))
        return {"x": torch.cat(x), "owners": owners, "y": torch.stack(y), "id": torch.tensor(ids)}

    def loss(model, batch):
        rows = model(batch["x"])
        return F.cross_entropy(rows.new_zeros(len(batch["y"]), 3).index_add(0, batch["owners"], rows), batch["y"])

    options = {"loss": loss, "sample_id": "id", "examples": lambda batch: {batch["x"]: batch["owners"]}}
    found = explain(model, DataLoader(items, 8, collate_fn=collate), collate(items[3:6]), **options)
    model.double()  # The long example is predicted with certainty.
    each = [lambda item=item: loss(model, collate([item])) for item in items]
    dense.assert_scores(found, dense.scores(dense.gradients(model, each), dense.gradients(model, each[3:6])))


@pytest.mark.parametrize("how", [torch.bfloat16, torch.float16, "autocast"])
def test_half_precision(how):
    model, samples, queries = mlp(), data(12, 6), data(3, 6)
    want = dense.expected(model, classify, samples, queries)
    with torch.autocast("cpu", enabled=how == "autocast"):
        found = explain(model if how == "autocast" else model.to(how), loader(samples), queries, loss=classify)
    assert found.influence.dtype == torch.float32
    dense.assert_scores(found, want, 0.05)


@pytest.mark.parametrize("size", [1e-6, 100])
def test_float16_neither_loses_small_gradients_nor_overflows(size):
    model, samples, queries = mlp(), data(12, 6), data(3, 6)
    want = dense.expected(model, classify, samples, queries)

    def loss(model, x, y):
        return size * classify(model, x.div_(2), y)

    with torch.autocast("cpu", torch.float16):
        found = explain(model, loader((2 * samples[0], samples[1])), (2 * queries[0], queries[1]), loss=loss)
    dense.assert_scores(found, want, 0.05)


def log_of_softmax(logits, y):
    return F.nll_loss(logits.softmax(1).log(), y)


def several_labels(logits, y):
    weights = torch.tensor([1, 2, 0.5]).to(logits)
    return F.binary_cross_entropy_with_logits(logits, F.one_hot(y, 3).to(logits), weights, pos_weight=weights.flip(0))


@pytest.mark.parametrize("criterion", [F.cross_entropy, log_of_softmax, several_labels])
@pytest.mark.parametrize(("dtype", "logit", "rtol"), [(torch.float32, 20, 1e-3), (torch.bfloat16, 8, 0.1)])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_certain_prediction_keeps_the_direction_of_its_gradient(criterion, dtype, logit, rtol, is_checkpointed):
    """The label's probability rounds to 1 here, and not in the oracle's double precision."""
    model, samples, queries = mlp().to(dtype), data(9, 6), data(3, 6)
    samples, queries = ((x.to(dtype), y) for x, y in (samples, queries))

    def certain(model, x, y):
        signs = 2 * F.one_hot(y, 3) - 1 if criterion is several_labels else F.one_hot(y, 3)
        return criterion(model(x) + logit * signs, y)

    loss = functools.partial(checkpoint, certain, use_reentrant=False) if is_checkpointed else certain
    found = explain(model, loader(samples), queries, loss=loss)
    want = dense.expected(model.double(), certain, *((x.double(), y) for x, y in (samples, queries)))
    dense.assert_scores(found, want, rtol)


def test_a_query_without_a_gradient_is_named():
    def loss(model, x, y):
        return F.cross_entropy(model(x) + 200 * F.one_hot(y, 3) * (x[:, :1] == 7), y)

    queries = data(3, 6)
    queries[0][1, 0] = 7
    with pytest.warns(UserWarning, match="1 queries, such as query 1, have no gradient"):
        found = explain(mlp(), loader(data(9, 6)), queries, loss=loss)
    assert found.similarity.any(1).tolist() == [True, False, True]


def test_queries_go_in_chunks_that_fit():
    model, samples, queries, passes = mlp(), data(9, 6), data(7, 6), []

    def loss(model, x, y):
        passes.append(torch.equal(x, samples[0][:4]))
        return classify(model, x, y)

    # One query's factors are 52 numbers.
    found = explain(model, loader(samples), loader(queries, 5), loss=loss, max_bytes=3 * 52 * 4 + 10)
    assert sum(passes) == 1 + 3
    dense.assert_scores(found, dense.expected(model, classify, samples, queries))


def test_a_result_that_is_too_large_keeps_each_querys_ends():
    model, samples, queries = mlp(), data(200, 6), data(4, 6)
    influence, similarity = dense.expected(model, classify, samples, queries)
    found = explain(model, loader(samples, 16), queries, loss=classify, max_bytes=600)
    assert found.kept == 12
    for kept, whole, by in [(found.influence, influence, "influence"), (found.similarity, similarity, "similarity")]:
        assert kept.shape == (4, 200)
        oracle.assert_close(kept.values(), whole[tuple(kept.indices())], 1e-3)
        for query in range(4):
            assert found.top(query, 12, by)["sample"].tolist() == whole[query].topk(12).indices.tolist()
            assert found.bottom(query, 12, by)["sample"].tolist() == (-whole[query]).topk(12).indices.tolist()
    oracle.assert_close(found.samples().sort_values("sample")["influence"].to_numpy().copy(), influence.sum(0), 1e-3)
    with pytest.raises(ValueError, match="Only 12 samples were kept"):
        found.top(k=13)


def test_what_cannot_be_measured_is_named_and_left_out():
    model, samples, queries = Net(lambda m, x: m.a(x), a=nn.Linear(6, 3), late=torch.ones(3)), data(8, 6), data(2, 6)

    def loss(model, x, y):
        return classify(model, x, y) + 0 * (x.mean(0)[:3] * model.late).sum()

    with pytest.warns(UserWarning, match="late is left out of the scores"):
        found = explain(model, loader(samples), queries, loss=loss)
    assert list(found.uncovered) == ["late"]
    dense.assert_scores(found, dense.expected(model, classify, samples, queries))


def test_a_sample_that_is_not_finite_spoils_no_other():
    model, (x, y), queries = mlp(), data(9, 6), data(2, 6)
    x[8, 0] = torch.nan
    with pytest.warns(UserWarning, match="1 samples, such as 8, have no finite gradient"):
        found = explain(model, loader((x, y), 3), queries, loss=classify)
    influence, similarity = dense.expected(model, classify, (x[:8], y[:8]), queries)
    oracle.assert_close(found.similarity[:, :8], similarity, 1e-3)
    oracle.assert_close(found.influence[:, :8], influence * 8 / 9, 1e-3)
    assert found.influence[:, 8].isnan().all()
    assert 8 not in found.top(k=9)["sample"].tolist()


def test_coupled_examples_are_named():
    with pytest.warns(UserWarning, match="depend on the others in its batch"):
        explain(mlp(), loader(data(8, 6)), data(2, 6), loss=lambda m, x, y: classify(m, x - x.mean(0), y))


def test_wide_sides_give_way_first_when_a_model_has_too_many():
    tensors = {str(k): torch.empty(8, 4096, device="meta") for k in range(40)} | {"small": torch.empty(64, 1024)}
    shapes = curvature.matrix_shapes(tensors)
    assert (shapes["0"][2:], shapes["small"][2:]) == ((True, False), (True, True))
