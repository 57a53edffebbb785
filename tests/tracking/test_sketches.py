import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_pergrad import Monitor
from lightning_pergrad.backward.sketches import count_pairs, project, signs
from lightning_pergrad.monitor.measurement import on_host
from tests import oracle

COLUMNS, ROWS = signs(torch.device("cpu"))


def sketches(model, batch, loss):
    """Those of a step that is replayed."""
    monitor = Monitor(model, sample_id=lambda _: torch.arange(len(batch[0])), strict=True)
    for _ in range(3):
        with monitor.capture(batch):
            monitor.watch(loss()).backward()
        monitor.step()
        model.zero_grad()
    return on_host(monitor.last).sketches


@given(st.integers(1, 70), st.integers(1, 70))
def test_a_projection_is_one_sum_whichever_axis_is_longer_and_ignores_padding(rows, columns):
    values = torch.randn(3, rows, columns)
    want = torch.einsum("brc,rk,ck->bk", values, ROWS[:rows, :32], COLUMNS[:columns, :32])
    torch.testing.assert_close(project(values, 32), want, atol=1e-3, rtol=0)
    torch.testing.assert_close(project(F.pad(values, (0, 9, 0, 40)), 32), want, atol=1e-3, rtol=0)


@pytest.mark.parametrize("shape", [(50_000,), (20_000, 2), (9000, 40), (90, 90)])
def test_a_projection_keeps_lengths(shape):
    values = torch.randn(16, *shape)
    ratio = project(values, 64).square().mean() / values[0].square().sum()
    assert 0.8 < ratio < 1.25


def test_pairs_of_tokens_ignore_padding_but_not_the_position_of_a_flag():
    def counts(*values):
        return count_pairs(torch.tensor([[values]]))

    assert torch.equal(counts(700, 900, 700, 0), counts(700, 900, 700, 0, 0, 0))
    assert torch.equal(counts(0, 700, 900), counts(0, 0, 0, 700, 900))
    assert not torch.equal(counts(0, 1, 0, 0), counts(0, 0, 1, 0))


@pytest.mark.parametrize("kind", ["linear", "convolution"])
def test_features_are_the_projected_input_of_the_last_layer(kind):
    head = [nn.Flatten(), nn.Linear(100, 3)] if kind == "linear" else [nn.Conv2d(4, 3, 1)]
    model, x = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), *head), torch.randn(6, 1, 5, 5)
    seen = model[:-1](x).detach()
    seen = seen if kind == "linear" else seen.mean((2, 3))
    found = sketches(model, (x,), lambda: model(x).square().mean())
    np.testing.assert_allclose(found["features"], seen @ COLUMNS[: seen.shape[1]], atol=1e-4)


def test_features_of_tokens_leave_out_the_positions_without_a_target():
    model = oracle.Net(lambda m, x: m.head(m.table(x.T)), table=nn.Embedding(50, 8), head=nn.Linear(8, 50))
    tokens, kept = torch.randint(50, (4, 7)), torch.arange(7) < torch.tensor([[7], [2], [5], [1]])
    labels = tokens.masked_fill(~kept, -100)
    found = sketches(model, (tokens, labels), lambda: F.cross_entropy(model(tokens).flatten(0, 1), labels.T.flatten()))
    want = torch.stack([model.table.weight.detach()[row[own]].mean(0) for row, own in zip(tokens, kept, strict=True)])
    np.testing.assert_allclose(found["features"], want @ COLUMNS[:8], atol=1e-4)


def test_the_sketch_of_an_input_leaves_out_its_label():
    model, x, y = nn.Linear(5, 3), torch.randn(1, 5).repeat(3, 1), torch.arange(3)
    found = sketches(model, (x, y), lambda: F.cross_entropy(model(x), y))
    np.testing.assert_allclose(found["input"], x @ COLUMNS[:5, :32], atol=1e-5)
