"""Whatever way a factor takes, its sketch is that of the oracle's gradient."""

import contextlib
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn, randn

from lightning_pergrad.backward import gradient_sketches
from lightning_pergrad.backward.gradient_sketches import Projection, Sketcher
from lightning_pergrad.backward.options import Options
from lightning_pergrad.batch.description import describe
from lightning_pergrad.compiled import collector
from lightning_pergrad.engine.history import ModelHistory
from lightning_pergrad.engine.model import MeasuredModel
from lightning_pergrad.engine.parameters import contents
from lightning_pergrad.engine.session import Session
from lightning_pergrad.factors import Dense, costs
from tests import oracle
from tests.compiled.graphs import Backend
from tests.oracle import Net
from tests.rules.test_layers import ANY_PATH, CASES, tied


def fail(error, _):
    raise error


def sketches_of(gradients, projection):
    sketcher = Sketcher(projection, fail)
    for name, rows in gradients.items():
        sketcher.add((name,), Dense(rows))
    return sketcher.total(list(gradients))


def assert_sketched(model, batches, losses=oracle.squares, trained=None):
    """Each batch has another projection. Later ones take the quick ways."""
    (tensors, own), history = contents(model), ModelHistory()
    wanted = [oracle.per_example(model, batch, losses) for batch in batches]
    with contextlib.closing(MeasuredModel(model, tensors)) as measured:
        for number, (batch, want) in enumerate(zip(batches, wanted, strict=True)):
            size, projection = len(batch[0]), Projection(number, tensors)
            session = Session(measured, history, size, Options(projection=projection))
            model.zero_grad()
            torch.manual_seed(1)
            session.open(describe(batch, size, 0), own)
            with contextlib.closing(session):
                session.backward((trained or losses)(model, *batch).sum(), None)
            assert session.take_errors() == []
            oracle.assert_close(session.result().sketches, sketches_of(want, projection), 1e-3)
    return history


MORE = {
    "experts": lambda: (Net(lambda m, x: torch.einsum("bhi,hio->bho", x, m.w), w=randn(3, 4, 32)), randn(4, 3, 4)),
    "frames": lambda: (Net(lambda m, x: m.a(x.flatten(0, 1)), a=nn.Conv2d(2, 3, 2, dilation=2)), randn(4, 3, 2, 4, 4)),
}


@pytest.mark.parametrize("name", CASES | ANY_PATH | MORE)
def test_every_kind_of_use(name):
    model, x = (CASES | ANY_PATH | MORE)[name]()
    assert_sketched(model, [(x,)] * 3)


@pytest.mark.parametrize("name", ["like layers", "like convolutions", "tied head", "sparse embedding"])
def test_a_batch_of_one(name):
    model, x = CASES[name]()
    assert_sketched(model, [(x[:1],), (x[1:2],)])


def test_an_axis_that_is_longer_than_the_table(monkeypatch):
    gradient_sketches._pool(torch.device("cpu"))
    monkeypatch.setattr(gradient_sketches, "_LONGEST", 16)
    assert_sketched(tied(), [(torch.randint(40, (4, 5)),)] * 2)


def test_a_chunked_head_is_not_formed(monkeypatch):
    heads = pytest.importorskip("tests.rules.test_heads")
    monkeypatch.setattr(costs, "CPU", dataclasses.replace(costs.CPU, chunk=256))
    monkeypatch.delattr(gradient_sketches.HeadGradients, "dense")
    assert_sketched(heads.Language(), [heads.batch()], heads.Loss().plain, heads.Loss().fused)


@pytest.mark.parametrize("name", ["like convolutions", "tied head"])
def test_inside_a_compiled_graph(name, monkeypatch):
    monkeypatch.setattr(collector, "_SPARE_BYTES", 0)
    torch.compiler.reset()
    (model, x), backend = CASES[name](), Backend()
    history = assert_sketched(model, [(x,)] * 4, trained=torch.compile(oracle.squares, backend=backend))
    assert history.graphs.refusal is None
    assert backend.runs == 4


def test_dot_products_are_kept_on_average():
    shapes = {"a.weight": (40, 70), "b.weight": (40, 70), "b.bias": (48,), "c": (8, 3, 3, 3)}
    common = {shape: randn(1, *shape) for shape in shapes.values()}  # Like layers' gradients must not be confused.
    gradients = {name: common[shape] + randn(3, *shape) for name, shape in shapes.items()}
    tensors, rows = {name: each[0] for name, each in gradients.items()}, oracle.flat(gradients)
    sketches = [sketches_of(gradients, Projection(number, tensors)) for number in range(100)]
    found = np.mean([(each @ each.T).numpy() for each in sketches], 0)
    np.testing.assert_allclose(found, rows @ rows.T, rtol=0.05)
