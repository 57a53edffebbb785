"""Ordinary recipes are neither left out nor called coupled, on the first step or on replayed ones."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randint, randn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests import oracle
from tests.oracle import Net


def assert_whole(model, make_batch, loss, losses):
    """`loss` is what is trained, and `losses` has the examples' terms, of which it is the mean."""
    for _ in range(5):
        batch = make_batch()
        want = oracle.per_example(model, batch, lambda model, *batch: losses(model, *map(torch.clone, batch)))
        step = oracle.measure(model, batch, loss)
        assert (step.uncovered, step.coupled) == ({}, [])
        oracle.assert_close(step.param_norms, oracle.norms_of(want))


def tokens():
    return randn(4, 4, 4), randint(1, 4, (4, 4))


@pytest.mark.parametrize("soft", [False, True])
def test_label_smoothing(soft):
    def entropy(model, x, y, reduction="mean"):
        targets = F.one_hot(y.flatten(), 4).float() if soft else y.flatten()
        return F.cross_entropy(model(x).flatten(0, 1), targets, label_smoothing=0.1, reduction=reduction)

    assert_whole(nn.Linear(4, 4), tokens, entropy, lambda *args: entropy(*args, "none").view(4, 4).mean(1))


@pytest.mark.parametrize("concatenated", [False, True])
def test_ctc(concatenated):
    def batch():
        return randn(4, 8, 4), randint(1, 4, (4, 3)), randint(6, 9, (4,)), randint(1, 4, (4,))

    def ctc(model, x, y, frames, letters, reduction="mean"):
        targets = y[torch.arange(3) < letters[:, None]] if concatenated else y
        return F.ctc_loss(model(x).log_softmax(2).transpose(0, 1), targets, frames, letters, reduction=reduction)

    assert_whole(nn.Linear(4, 4), batch, ctc, lambda *args: ctc(*args, "none") / args[-1])


@pytest.mark.parametrize("rows", [4, 3, 6])
@pytest.mark.parametrize("counted", [False, True])
def test_a_loss_in_chunks_of_tokens(rows, counted):
    def chunked(model, x, y):
        chunks = zip(x.flatten(0, 1).split(rows), y.flatten().split(rows), strict=True)
        total = sum(F.cross_entropy(model(hidden), targets, reduction="sum") for hidden, targets in chunks)
        return total / ((y != -100).sum() if counted else y.numel())

    assert_whole(
        nn.Linear(4, 4), tokens, chunked, lambda m, x, y: F.cross_entropy(m(x).mT, y, reduction="none").mean(1)
    )


def test_cutmix_is_measured_by_row():
    def losses(model, x, y):
        other = torch.randperm(len(x))
        x[:, :, :2, :2] = x[other, :, :2, :2]
        entropies = (F.cross_entropy(model(x), labels, reduction="none") for labels in (y, y[other]))
        return 0.75 * next(entropies) + 0.25 * next(entropies)

    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(16, 4))
    for _ in range(5):
        x, y = randn(4, 4, 4, 4), randint(4, (4,))
        want = oracle.per_example(model, (x, y), lambda model, x, y: losses(model, x.clone(), y))
        oracle.assert_close(oracle.measure(model, (x, y), losses).param_norms, oracle.norms_of(want))


def test_a_backbone_under_inference_mode():
    def forward(m, x):
        with torch.inference_mode():
            features = m.backbone(x)
        return m.head(features.clone())

    backbone = nn.Sequential(nn.Conv1d(4, 4, 1), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.GELU())
    model = Net(forward, backbone=backbone.eval().requires_grad_(False), head=nn.Linear(4, 4))
    assert_whole(model, lambda: (randn(4, 4, 4),), oracle.squares, oracle.squares)


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM, nn.RNN])
def test_packed_bidirectional_layers(layer):
    def forward(m, x, lengths):
        return pad_packed_sequence(m.rnn(pack_padded_sequence(x, lengths, True, enforce_sorted=False))[0], True)[0]

    model = Net(forward, rnn=layer(4, 4, bidirectional=True))
    assert_whole(model, lambda: (randn(4, 4, 4), randint(1, 5, (4,))), oracle.squares, oracle.squares)


TRANSFORMED = {
    "vmap": lambda model, x: torch.vmap(model)(x),
    "jacrev": lambda model, x: torch.vmap(torch.func.jacrev(model))(x),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x,))[1],
}


@pytest.mark.parametrize("transform", TRANSFORMED)
def test_a_model_under_torch_func(transform):
    def losses(model, x):
        return TRANSFORMED[transform](model, x.flip(0)).flip(0).flatten(1).square().sum(1)

    assert_whole(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), lambda: (randn(4, 4),), losses, losses)
