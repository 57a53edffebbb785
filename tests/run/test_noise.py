"""The noise scale where examples are not independent draws. The truth is the scatter of whole steps' gradients."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_pergrad import Monitor


def train(net, loss, steps, **options):
    """With the weights left as they are. Returns the estimate, and the truth if these steps are random draws."""
    grads = []
    with Monitor(net, strict=True, **options) as monitor:
        for batches in steps:
            for batch in batches:
                with monitor.capture(batch):
                    (monitor.watch(loss(net, *batch)) / len(batches)).backward()
            monitor.step()
            grads.append(torch.cat([p.grad.flatten() for p in net.parameters()]))
            net.zero_grad()
        estimate = monitor.noise_scales()[""]
    grads, size = torch.stack(grads), sum(len(batch[0]) for batch in batches)
    variance = grads.var(0).sum()
    return estimate, float(size * variance / (grads.mean(0).square().sum() - variance / len(grads)))


def classes(size):
    x = torch.randn(size, 6)
    return x + 2, (x[:, :3] + torch.randn(size, 3)).argmax(1)


def classify(net, x, y):
    return F.cross_entropy(net(x), y)


def batch_norm():
    return nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 3)), classify, classes


def contrastive():
    def views(size):
        x = torch.randn(size, 6)
        return x, x + torch.randn(size, 6)

    return nn.Linear(6, 4), lambda net, a, b: F.cross_entropy(net(a) @ net(b).T, torch.arange(len(a))), views


def tokens(dependent=False):
    """Most sequences are short. If `dependent`, the long ones have other targets."""

    def sequences(size):
        x, lengths = torch.randint(4, (size, 40)), torch.where(torch.rand(size, 1) < 0.3, 40, 4)
        y = (x + (lengths > 4) * dependent + (torch.rand(size, 40) < 0.5)) % 4
        return x, y.masked_fill(torch.arange(40) >= lengths, -100)

    net = nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 4))
    return net, lambda net, x, y: F.cross_entropy(net(x).flatten(0, 1), y.flatten()), sequences


@pytest.mark.parametrize("make", [batch_norm, contrastive, tokens])
def test_coupled_examples_are_measured_by_whole_micro_batches(make):
    net, loss, draw = make()
    (scale, lower, upper), truth = train(net, loss, ([draw(8), draw(8)] for _ in range(250)))
    assert scale == pytest.approx(truth, rel=0.2)
    assert lower / 1.1 < truth < upper / 0.9


@pytest.mark.parametrize("make", [batch_norm, contrastive])
def test_one_coupled_batch_without_an_optimizer_has_no_noise_scale_and_the_reason_is_given_once(make, capsys):
    net, loss, draw = make()
    estimate, _ = train(net, loss, ([draw(8)] for _ in range(12)), log_every_n_steps=3)
    assert all(map(math.isnan, estimate))
    said = capsys.readouterr().out
    assert said.count("no optimizer of torch has been seen") == 1
    assert "No noise scale: examples are coupled" in said


@pytest.mark.parametrize("dependent", [False, True])
def test_one_batch_with_unequal_numbers_of_tokens(dependent, capsys):
    net, loss, draw = tokens(dependent)
    (scale, lower, upper), truth = train(net, loss, ([draw(16)] for _ in range(300)))
    assert lower < truth < upper
    assert dependent or scale == pytest.approx(truth, rel=0.15)
    assert "In tokens" in capsys.readouterr().out


def test_a_mean_over_the_tokens_of_the_whole_step():
    net, _, draw = tokens()

    def loss(net, x, y, total):
        return 2 * F.cross_entropy(net(x).flatten(0, 1), y.flatten(), reduction="sum") / total

    whole = (draw(16) for _ in range(250))
    steps = ([(x[rows], y[rows], int((y >= 0).sum())) for rows in (slice(8), slice(8, 16))] for x, y in whole)
    (scale, lower, upper), truth = train(net, loss, steps, reduction="step_mean")
    assert lower < truth < upper
    assert scale == pytest.approx(truth, rel=0.15)


def test_a_short_last_step_of_one_micro_batch_does_not_withhold_it():
    net, loss, draw = batch_norm()
    (_, lower, _), _ = train(net, loss, ([draw(8) for _ in range(2 - step % 2)] for step in range(20)))
    assert lower >= 0


def series(order):
    time = torch.arange(1000.0)
    values = torch.sin(time / 100) + 0.05 * torch.randn(1000)
    x, y = values.unfold(0, 8, 1)[:960], values[8:968, None]
    return nn.Linear(8, 1), lambda net, x, y: F.mse_loss(net(x), y), [[(x[rows], y[rows])] for rows in order]


IN_ORDER = torch.arange(960).view(30, 32)


@pytest.mark.parametrize("order", [IN_ORDER, IN_ORDER[:, torch.randperm(32)], IN_ORDER[:1].expand(30, 32)])
def test_batches_that_are_no_random_draws_are_named(order, capsys):
    estimate, _ = train(*series(order))
    assert all(map(math.isnan, estimate))
    assert capsys.readouterr().out.count("not random draws from the data") == 1


def test_shuffled_batches_pass_even_if_each_is_then_sorted():
    net, loss, steps = series(torch.randint(960, (150, 32)).sort().values)
    (scale, _, _), truth = train(net, loss, steps)
    assert scale == pytest.approx(truth, rel=0.3)


def test_text_in_the_order_of_its_documents_is_named(capsys):
    net, loss, _ = tokens()
    topics = torch.randint(4, (80, 1)).repeat_interleave(6, 0)
    x = torch.where(torch.rand(480, 20) < 0.7, topics, torch.randint(4, (480, 20)))
    estimate, _ = train(net, loss, ([(rows, rows)] for rows in x.split(16)))
    assert all(map(math.isnan, estimate))
    assert "follow each other" in capsys.readouterr().out


@pytest.mark.parametrize("spiked", [[1], [60], range(50, 60)], ids=["in the warm-up", "later", "ten steps long"])
def test_spikes_leave_the_noise_scale_alone_and_are_said_to_dominate(spiked, capsys):
    net, steps = nn.Linear(6, 3), [[classes(16)] for _ in range(100)]
    (clean, *_), _ = train(net, classify, steps)
    assert "dominate" not in capsys.readouterr().out
    for step in spiked:
        steps[step][0][0][:8] *= 1000
    (scale, lower, upper), _ = train(net, classify, steps)
    assert scale == pytest.approx(clean, rel=0.1)
    assert upper < 2 * lower
    assert "Outliers dominate the noise" in capsys.readouterr().out


def test_a_batch_of_one_gets_its_reason(capsys):
    train(nn.Linear(6, 3), classify, ([classes(1)] for _ in range(3)))
    assert "No noise scale: a batch of one" in capsys.readouterr().out
