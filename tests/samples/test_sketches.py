import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_pergrad import Monitor
from lightning_pergrad.backward.sketches import pair_buckets, project, project_buckets, signs
from lightning_pergrad.statistics.measurement import table_of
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
    return table_of(monitor.last).examples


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
        return project_buckets(pair_buckets(torch.tensor([[values]])))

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
    np.testing.assert_allclose(found.features, seen @ COLUMNS[: seen.shape[1]], atol=1e-4)


def test_features_of_tokens_leave_out_the_positions_without_a_target():
    model = oracle.Net(lambda m, x: m.head(m.table(x.T)), table=nn.Embedding(50, 8), head=nn.Linear(8, 50))
    tokens, kept = torch.randint(50, (4, 7)), torch.arange(7) < torch.tensor([[7], [2], [5], [1]])
    labels = tokens.masked_fill(~kept, -100)
    found = sketches(model, (tokens, labels), lambda: F.cross_entropy(model(tokens).flatten(0, 1), labels.T.flatten()))
    want = torch.stack([model.table.weight.detach()[row[own]].mean(0) for row, own in zip(tokens, kept, strict=True)])
    np.testing.assert_allclose(found.features, want @ COLUMNS[:8], atol=1e-4)


def test_the_sketch_of_an_input_leaves_out_its_label():
    model, x, y = nn.Linear(5, 3), torch.randn(1, 5).repeat(3, 1), torch.arange(3)
    found = sketches(model, (x, y), lambda: F.cross_entropy(model(x), y))
    np.testing.assert_allclose(found.input_sketches, x @ COLUMNS[:5, :32], atol=1e-5)


def test_an_input_is_described_in_full_on_its_first_visit_and_seldom_after():
    monitor, described = Monitor(model := nn.Linear(5, 3), sample_id=1, log_every_n_steps=8, strict=True), []
    for step in range(104):
        x = torch.randn(4, 5)
        x[0] *= torch.inf if step == 102 else 1
        with monitor.capture((x, torch.tensor([0, 1, 2, 3 + (step == 100)]))):
            monitor.watch(model(x).square().mean()).backward()
        monitor.step()
        model.zero_grad()
        examples = table_of(monitor.last).examples
        described += [step] * bool(np.isfinite(examples.input_sketches[1:]).all())
        np.testing.assert_allclose(examples.levels, x.square().mean(1).sqrt(), 1e-5)
    assert described[64:] == [71, 79, 87, 95, 100, 103]
