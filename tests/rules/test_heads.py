"""TRL's chunked head, against the logits in plain torch. Liger's and Cut Cross-Entropy's are in `interpreted.py`."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lightning_pergrad import Monitor
from lightning_pergrad.factors import costs
from lightning_pergrad.rules.heads import HEADS
from lightning_pergrad.statistics.measurement import table_of
from tests import oracle

Chunked = pytest.importorskip("trl.kernels").ChunkedLogProbFunction


class Language(nn.Module):
    def __init__(self, tied=True, bias=False, vocabulary=300):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(vocabulary, 8), nn.Linear(8, 8), nn.Linear(8, vocabulary, bias)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.mix(self.embed(tokens)).tanh()


@dataclasses.dataclass
class Loss:
    temperature: float = 1.0
    softcap: float | None = None
    scale: float = 1.0
    classes: int | None = None
    entropy: float = 0.0
    #: On a GPU, TRL hands the head only the positions that count.
    compact: bool = False

    def plain(self, model, tokens, labels):
        logits = model.head(model(tokens))[..., : self.classes].float() * self.scale
        logits = logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap
        log_probs = (logits / self.temperature).log_softmax(2)
        entropy = -(log_probs.exp() * log_probs).sum(2) * (labels >= 0)
        return (F.nll_loss(log_probs.mT, labels, reduction="none") - self.entropy * entropy).sum(1)

    def fused(self, model, tokens, labels, support=None):
        mask, hidden = labels >= 0, model(tokens)
        rows, targets = hidden.flatten(0, 1), labels.clamp(min=0).flatten()
        if self.compact:
            rows, targets = hidden[mask], labels[mask]
        options = self.temperature, 128, self.softcap, self.scale, ("entropy",), support, None, self.classes
        log_probs, entropy, *_ = Chunked.apply(rows, model.head.weight, model.head.bias, targets, *options)
        terms = log_probs + self.entropy * entropy if self.entropy else log_probs
        if self.compact:
            return -terms.new_zeros(mask.shape).masked_scatter(mask, terms).sum(1)
        return -terms.view(mask.shape).masked_fill(~mask, 0).sum(1)


def batch(size=4, length=12):
    tokens, labels = torch.randint(300, (size, length)), torch.randint(280, (size, length))
    labels[:, ::2] = tokens[:, ::2] % 280  # A token that is its own target has the largest cross term.
    return tokens, labels.masked_fill(torch.arange(length) < 3 * torch.arange(1, size + 1)[:, None] % 11, -100)


@pytest.fixture(autouse=True)
def narrow_bands(monkeypatch):
    monkeypatch.setattr(costs, "CPU", dataclasses.replace(costs.CPU, chunk=256))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "loss", [Loss(), Loss(compact=True), Loss(0.7, 3.0, 1.5, classes=280), Loss(2.0, entropy=0.3)], ids=str
)
def test_a_chunked_head_is_exact_without_the_slow_path(tied, loss):
    model = Language(tied, bias=not tied)
    for grads in (True, False, False, False):
        data = batch()
        want = oracle.per_example(model, data, loss.plain)
        step = oracle.measure(model, data, loss.fused, grads=grads)
        assert (step.uncovered, step.slow, step.coupled) == ({}, {}, [])
        oracle.assert_close(step.param_norms, oracle.norms_of(want))
        if grads:
            oracle.assert_close(step.grads, want)
    assert not HEADS


def test_examples_of_very_unequal_lengths(monkeypatch):
    monkeypatch.setattr("lightning_pergrad.rules.rows._SPARE", 0)
    model, loss, (tokens, labels) = Language(), Loss(compact=True), batch(6, 40)
    labels[1:, 12:], labels[5] = -100, -100

    def without_padding(model, tokens, labels):
        mask = labels >= 0
        log_probs = Chunked.apply(model(tokens[mask]), model.head.weight, None, labels[mask], 1.0, 128)[0]
        return -log_probs.new_zeros(mask.shape).masked_scatter(mask, log_probs).sum(1)

    want = oracle.norms_of(oracle.per_example(model, (tokens, labels), loss.plain))
    for losses in (loss.fused, without_padding):
        oracle.assert_close(oracle.measure(model, (tokens, labels), losses).param_norms, want)


def test_under_autocast():
    model, data, loss = Language(), batch(), Loss()
    want = oracle.per_example(model, data, torch.autocast("cpu")(loss.fused))
    step = oracle.measure(model, data, torch.autocast("cpu")(loss.fused))
    assert not step.uncovered
    oracle.assert_close(step.param_norms, oracle.norms_of(want), 2e-2)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_each_examples_loss_and_tokens_are_read(size, compact, frozen):
    model, loss = Language(), Loss(compact=compact)
    model.head.requires_grad_(not frozen)
    with Monitor(model, strict=True) as monitor:
        for _ in range(3):
            tokens, labels = batch(size)
            counts = (labels >= 0).sum(1)
            with monitor.capture((tokens, labels)):
                monitor.watch(loss.fused(model, tokens, labels).sum() / counts.sum()).backward()
            monitor.step()
            model.zero_grad()
            want = loss.plain(model, tokens, labels).detach()
            oracle.assert_close(monitor.last.losses, want * size / counts.sum())
            table = table_of(monitor.last)
            assert (table.examples.targets.tolist(), table.facts[0].classes) == (counts.tolist(), 300)


def test_the_heads_cost_does_not_grow_with_the_number_of_examples(monkeypatch):
    monkeypatch.undo()
    model, data = Language(vocabulary=2000), batch(32)
    with Monitor(model, strict=True) as monitor:
        for _ in range(3):
            with FlopCounterMode(display=False) as measured, monitor.capture(data):
                monitor.watch(Loss().fused(model, *data).mean()).backward()
            monitor.step()
            model.zero_grad()
    # Training has four products with the whole head: the logits twice, and two gradients. Measuring adds two at most.
    product = 2 * data[0].numel() * model.head.weight.numel()
    assert measured.get_total_flops() < 6.2 * product


def test_a_truncated_softmax_is_named_and_the_rest_is_measured():
    model, (tokens, labels) = Language(tied=False), batch()

    def losses(model, tokens, labels):
        support = torch.stack([labels.clamp(min=0), tokens * 0 + 299], 2).flatten(0, 1)
        return Loss().fused(model, tokens, labels, support)

    step = oracle.assert_norms(model, (tokens, labels), losses, partly=True)
    assert (list(step.uncovered), step.slow) == (["head.weight"], {})
    assert "support_ids" in step.uncovered["head.weight"]
