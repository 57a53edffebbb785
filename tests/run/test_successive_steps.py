"""The noise scale from one coupled batch a step, in live training. The truth is from a second batch at each step."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lightning_pergrad import Monitor, PerGradCallback
from tests.batch.forms import Frozen
from tests.run.test_noise import batch_norm, classes, classify
from tests.training import trainer


def live(make, steps, monitor_first=False, **options):
    """The estimate, and the truth over the last two thirds."""
    net, loss, draw = batch_norm()
    twin, optimizer, products = copy.deepcopy(net), make(net.parameters()), []
    with Monitor(net, strict=True, **options) as monitor:
        for _ in range(steps):
            twin.load_state_dict(net.state_dict())
            other = parameters_to_vector(torch.autograd.grad(loss(twin, *draw(32)), twin.parameters()))
            with monitor.capture(batch := draw(32)):
                monitor.watch(loss(net, *batch)).backward()
            own = parameters_to_vector(each.grad for each in net.parameters())
            products.append(torch.stack([own @ own, own @ other]))
            for call in (monitor.step, optimizer.step)[:: 1 if monitor_first else -1]:
                call()
            optimizer.zero_grad()
        estimate = monitor.noise_scales()[""]
    power, signal = torch.stack(products[steps // 3 :]).mean(0)
    return estimate, float(32 * (power - signal) / signal)


@pytest.mark.parametrize(
    ("make", "monitor_first"),
    [
        (lambda weights: torch.optim.Adam(weights, 0.05), True),
        (lambda weights: torch.optim.SGD(weights, 0.2, 0.9), False),
        (lambda weights: torch.optim.SGD(weights, 1.0), False),
    ],
    ids=["Adam", "momentum", "SGD"],
)
def test_the_interval_holds_the_truth(make, monitor_first):
    (_, lower, upper), truth = live(make, 900, monitor_first)
    assert lower < truth < upper < 6 * lower


class Homemade(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})

    def step(self):
        pass


def two_momenta(weights):
    first, *others = weights
    return torch.optim.SGD([{"params": [first], "momentum": 0.9}, {"params": others}], 0.1)


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (Homemade, {}, "how Homemade carries a gradient"),
        (two_momenta, {}, "different kinds of momentum"),
        (torch.optim.Adam, {"every_n_steps": 2}, "only one in 2 is measured"),
    ],
)
def test_what_keeps_successive_steps_from_serving_is_said_once(make, options, reason, capsys):
    estimate, _ = live(make, 24, log_every_n_steps=6, **options)
    assert all(map(math.isnan, estimate))
    said = capsys.readouterr().out
    assert said.count(reason) == 1
    assert "No noise scale: examples are coupled" in said


@pytest.mark.parametrize("automatic", [True, False])
def test_a_default_fit_with_batch_norm_ends_with_advice_that_its_loop_can_follow(automatic, capsys):
    class Task(Frozen):
        def training_step(self, batch):
            loss = classify(self.net, *batch)
            if automatic:
                return loss
            self.manual_backward(loss)
            self.optimizers().step()
            self.zero_grad()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.02)

    task = Task(batch_norm()[0], None)
    task.automatic_optimization = automatic
    trainer([PerGradCallback(strict=True)], log_every_n_steps=50).fit(
        task, DataLoader(TensorDataset(*classes(3200)), 8)
    )
    said = capsys.readouterr().out
    assert "Mostly noise" in said
    assert ("Try accumulate_grad_batches=" in said, "of these batches a step" in said) == (automatic, not automatic)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_crops_of_one_scan_are_not_independent(accumulation):
    """A scan's four crops have one target, so they are worth one example."""
    x, y = torch.ones(1500, 4, 1) + 0.01 * torch.randn(1500, 4, 1), 1 + 2 * torch.randn(1500, 1, 6).expand(-1, 4, -1)
    scans = [list(zip(*pair, strict=True)) for pair in zip(x, y, strict=True)]
    loader = DataLoader(scans, 4, shuffle=True, collate_fn=lambda items: default_collate([c for s in items for c in s]))
    net, callback = nn.Linear(1, 6), PerGradCallback(strict=True)
    nn.init.zeros_(net.weight), nn.init.zeros_(net.bias)
    task = Frozen(net, lambda net, batch: F.mse_loss(net(batch[0]), batch[1]))
    trainer([callback], accumulate_grad_batches=accumulation, log_every_n_steps=50).fit(task, loader)
    assert callback.noise_scales()[""][0] == pytest.approx(4 * 2**2, rel=0.25)


def test_the_estimate_follows_a_signal_that_falls_fast():
    """The mean of the targets is learnt within 60 steps, and only their noise is left."""
    net = nn.Linear(1, 8, bias=False)
    optimizer = torch.optim.SGD(net.parameters(), 0.4)
    with Monitor(net, log_every_n_steps=10, strict=True) as monitor:
        for _ in range(90):
            with monitor.capture(batch := (torch.ones(32, 1), 8 + torch.randn(32, 8))):
                monitor.watch(F.mse_loss(net(batch[0]), batch[1])).backward()
            monitor.step()
            optimizer.step(), optimizer.zero_grad()
        _, _, upper = monitor.noise_scales()[""]
    assert upper > 8 / (net.weight - 8).square().sum().item() / 3 > 32
