"""What `explain` takes, what it leaves alone, what it refuses, and the tables that it gives."""

import base64
import copy
import gc
import io
import pickle
import random
import weakref

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from PIL import Image
from torch import nn
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from lightning_pergrad.influence import exhibits
from tests import oracle
from tests.influence import dense
from tests.influence.test_scores import classify, data, explain, loader, mlp


class Module(L.LightningModule):
    """Its step does what steps do besides giving a loss."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 3))
        self.accuracy, self.outputs, self.steps = torchmetrics.Accuracy("multiclass", num_classes=3), [], 0
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(logits := self(x), y)
        self.log("loss", loss)
        self.log_dict({"accuracy": self.accuracy(logits, y)})
        self.outputs.append(random.random() + np.random.rand() + torch.rand(()))
        self.steps += 1
        self.seen += len(x)
        return {"loss": loss}

    def validation_step(self, batch, batch_idx):
        self.log("val", classify(self, *batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.fixture
def case():
    module, samples, queries = Module(), data(9, 6), data(2, 6)
    return module, samples, queries, dense.expected(module, classify, samples, queries)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_lightning_module_needs_no_trainer_and_is_left_as_it_was(case):
    module, samples, queries, want = case
    module.net[3].eval()
    module.net[0].weight.grad = grad = torch.ones(8, 6)
    module.net[0].weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "data", 0 * weight.data))
    generator = torch.Generator().manual_seed(1)
    train = loader(samples, shuffle=True, generator=generator)

    def state():
        streams = torch.get_rng_state(), generator.get_state(), random.getstate(), np.random.get_state()[1:3]
        modes = [(each.training, sorted(vars(each))) for each in module.modules()]
        own = module.outputs, module.steps, module.accuracy.metric_state, module.accuracy.update_count
        return repr([[each.tolist() for each in streams[:2]], streams[2:], modes, own, module.state_dict()])

    before = state()
    with torch.inference_mode():
        found = explain(module, train, queries)
    dense.assert_scores(found, want)
    assert state() == before
    assert [each.grad for each in module.parameters()] == [grad, *[None] * 5]
    assert (grad == 1).all()
    module(samples[0]).sum().backward()
    assert not module.net[0].weight.any()


def test_batch_hooks_run_and_are_followed(case):
    module, samples, queries, want = case
    module.on_after_batch_transfer = lambda batch, _: [(batch[0] / 2).flip(0), batch[1].flip(0)]
    found = explain(module, loader((2 * samples[0], samples[1])), [(2 * queries[0]).flip(0), queries[1].flip(0)])
    dense.assert_scores(found, want)
    module.on_after_batch_transfer = lambda batch, _: [batch[0] + batch[0].roll(1, 0), batch[1]]
    with pytest.raises(ValueError, match="no ids, because a batch hook mixes"):
        explain(module, loader(samples), queries)


def test_a_step_may_write_to_its_batch(case):
    module, samples, (x, y), want = case
    queries = 2 * x, y
    found = explain(
        module, loader((2 * samples[0], samples[1])), queries, loss=lambda m, x, y: classify(m, x.div_(2), y)
    )
    dense.assert_scores(found, want)
    assert torch.equal(queries[0], 2 * x)


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "drop_last": True},
        {"sampler": WeightedRandomSampler(torch.arange(1.0, 10), 20)},
        {"batch_size": 1, "batch_sampler": [[8, 0, 3], [3, 1], [2, 4, 5, 6, 7]]},
        {"num_workers": 1, "persistent_workers": True},
    ],
)
def test_each_sample_counts_once_however_it_is_drawn(case, options):
    module, samples, queries, want = case
    next(iter(train := loader(samples, **options)))
    dense.assert_scores(explain(module, train, queries), want)


def test_only_the_samplers_samples_count(case):
    module, samples, queries, _ = case
    found = explain(module, loader(samples, sampler=SubsetRandomSampler([7, 2, 4, 1, 5])), queries)
    assert found.sample_ids == [1, 2, 4, 5, 7]
    dense.assert_scores(found, dense.expected(module, classify, [part[found.sample_ids] for part in samples], queries))


class Stream(IterableDataset):
    def __init__(self, samples, noise=0.0):
        self.samples, self.noise = samples, noise

    def __iter__(self):
        for k in torch.randperm(9).tolist():
            yield self.samples[0][k] + self.noise * torch.randn(6), self.samples[1][k], f"row {k}"


def test_a_stream_goes_by_its_ids(case):
    module, samples, queries, want = case
    options = {"loss": lambda model, batch: classify(model, *batch[:2])}
    found = explain(module, DataLoader(Stream(samples), 4), queries, sample_id=2, **options)
    assert found.sample_ids == [f"row {k}" for k in range(9)]
    dense.assert_scores(found, want)
    with pytest.raises(ValueError, match="other samples the second time"):
        explain(module, DataLoader(Stream(samples, 0.1), 4), queries, **options)


def test_the_worst_queries_come_in_order(case):
    module, samples, _, _ = case
    x, y = data(11, 6)
    y[4] = -100
    losses = F.cross_entropy(module.eval()(x), y, reduction="none").detach()
    worst = losses.topk(5).indices
    found = explain(module, loader(samples), loader((x, y), shuffle=True), worst=5)
    assert found.queries["sample"].tolist() == worst.tolist()
    assert found.queries["loss"].tolist() == pytest.approx(losses[worst].tolist(), rel=1e-4)
    assert found.queries["predicted"].tolist() == module(x[worst]).argmax(1).tolist()
    dense.assert_scores(found, dense.expected(module, classify, samples, (x[worst], y[worst])))


def test_tables(case):
    module, samples, queries, (influence, similarity) = case
    found = explain(module, loader(samples), queries)
    top, order = found.top(query=1, k=3), similarity[1].argsort(descending=True)
    assert list(top) == ["sample", "similarity", "influence", "label", "preview"]
    assert (top["sample"].tolist(), top["label"].tolist()) == (order[:3].tolist(), samples[1][order[:3]].tolist())
    assert found.bottom(1, 2, by="influence")["sample"].tolist() == influence[1].argsort()[:2].tolist()
    assert found.samples()["sample"].tolist() == influence.sum(0).argsort(descending=True).tolist()
    by_label = found.groups().set_index("group")
    for label in samples[1].unique().tolist():
        assert by_label["influence"][label] == oracle.approx(influence[:, samples[1] == label].sum(), 1e-3)
    halves = found.groups(["=a"] * 4 + ["b"] * 5).set_index("group")
    assert halves["samples"].to_dict() == {"=a": 4, "b": 5}
    assert halves["similarity"]["b"] == oracle.approx(similarity[:, 4:].mean(), 1e-3)
    with pytest.raises(ValueError, match="has none for 2"):
        found.groups(["a", "b"])
    with pytest.raises(IndexError, match="numbered from 0 to 1"):
        found.top(2)
    assert copy.deepcopy(found).top().equals(found.top())


def test_the_leaders_keep_their_own_previews_when_not_all_fit(monkeypatch):
    monkeypatch.setattr(exhibits, "_MAX_BYTES", 5000)
    monkeypatch.setattr(exhibits, "_LARGE", 100)
    images, labels = torch.rand(150, 1, 8, 8) / 4, torch.randint(3, (150,))
    images.view(150, 64)[range(150), torch.arange(150) % 64] = 1
    model, train = nn.Sequential(nn.Flatten(), nn.Linear(64, 3)), loader((images, labels), 16, shuffle=True)
    found = explain(model, train, (images[:1], labels[:1]), loss=classify)
    assert found.top(k=150)["preview"].isna().sum() > 50
    for table in (found.top(k=12), found.bottom(k=12, by="influence")):
        for sample, preview in zip(table["sample"], table["preview"], strict=True):
            picture = Image.open(io.BytesIO(base64.b64decode(preview.partition(",")[2])))
            assert np.array(picture.convert("L").resize((8, 8))).argmax() == sample % 64
    assert explain(model, train, (images[:1], labels[:1]), loss=classify, preview=False).top()["preview"].isna().all()


X, Y = torch.ones(2, 6), torch.tensor([0, 1])


def test_the_results_let_go_of_the_model_and_can_be_pickled():
    module = Module()
    found, weight = explain(module, loader(data(8, 6)), (X, Y)), weakref.ref(module.net[0].weight)
    del module
    gc.collect()
    assert weight() is None
    assert pickle.loads(pickle.dumps(found)).top(0).equals(found.top(0))


def test_a_step_that_needs_its_trainer_is_not_blamed_on_the_queries():
    class Logging(Module):
        def training_step(self, batch, batch_idx):
            self.log("rate", self.optimizers().param_groups[0]["lr"])
            return super().training_step(batch, batch_idx)

    with pytest.raises(ValueError, match=r"even of a training batch .*not attached to a `Trainer`.* loss="):
        explain(Logging(), loader((X, Y)), (X, Y))


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        (None, "There are no queries"),
        ([], "There are no queries"),
        ((X[:0], Y[:0]), "There are no queries"),
        (loader((X[:0], Y[:0])), "There are no queries"),
        (X, "a single tensor, and so have no target"),
        ((X,), "could not be computed .* as its target"),
        (DataLoader(TensorDataset(X), 2), "could not be computed .* as its target"),
        ((X, torch.tensor([0, -100])), "Query 1 has no target"),
        ((X[:1], torch.tensor([-100])), "Query 0 has no target"),
        ((X * torch.nan, Y), "query 0 is not finite"),
    ],
)
def test_bad_queries_are_refused(queries, message):
    module = Module()
    with pytest.raises(ValueError, match=message):
        explain(module, loader(data(4, 6)), queries)
    assert module.training
    assert "log" not in vars(module)


@pytest.mark.parametrize(
    ("module", "train", "options", "message"),
    [
        (Module, [(X, Y)], {}, "no ids, because the batches come from a list.*sample_id="),
        (Module, DataLoader([(X, Y)], None), {}, "no ids, because the loader has batch_size=None"),
        (Module, iter([(X, Y)]), {}, "can be read twice"),
        (Module, [loader((X, Y))] * 2, {}, "one training loader"),
        (Module, loader((X[:0], Y[:0])), {}, "gave no samples"),
        (Module, loader((X, Y)), {"damping": 1}, "no argument 'damping'"),
        (Module, loader((X, Y)), {"worst": 0}, "worst must be at least 1"),
        (mlp, loader((X, Y)), {}, "has no training_step. Pass its loss"),
        (lambda: Module().requires_grad_(False), loader((X, Y)), {}, "No parameter requires a gradient"),
    ],
)
def test_other_bad_arguments_are_refused(module, train, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        explain(module(), train, (X, Y), **options)


def test_manual_optimization_needs_a_loss(case):
    module, samples, queries, want = case
    module.automatic_optimization = False
    with pytest.raises(ValueError, match="Pass loss="):
        explain(module, loader(samples), queries)
    dense.assert_scores(explain(module, loader(samples), queries, loss=classify), want)
