"""Whether the advice comes true: the steps that each batch size needs on Fashion-MNIST, at its best learning rate.

python -m benchmarks.batch_sweep
"""

import contextlib
import io
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.images import load, print_table
from lightning_pergrad import Monitor
from lightning_pergrad.output.verdict import advised_batch, steps_needed

BATCHES, SEEDS = [8, 16, 32, 64, 128, 256, 512, 1024, 2048], (0, 1, 2)
OPTIMIZERS = {"SGD": (torch.optim.SGD, 0.05), "Adam": (torch.optim.Adam, 0.003)}
_LONGEST = 20_000


class Workload(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor
    network: Callable[[], nn.Module]
    #: The loss at which training ends.
    goal: float


def images():
    def network():
        return nn.Sequential(nn.Linear(196, 64), nn.ReLU(), nn.Linear(64, 10))

    x, labels = load("fashion", 60_000)
    pixels = F.avg_pool2d(x, 2).flatten(1)
    return Workload((pixels - pixels.mean(0)) / pixels.std(), labels, network, 0.45)


def training(workload, name, batch, rate, seed):
    """Yields the model, its optimizer and a batch, for ever."""
    torch.manual_seed(seed)
    x, y, model = workload.x, workload.y, workload.network()
    optimizer = OPTIMIZERS[name][0](model.parameters(), rate, fused=True)
    while True:
        rows = torch.randint(len(y), (batch,))
        yield model, optimizer, (x[rows], y[rows])


def steps_to_goal(workload, name, batch, rate, seed, limit):
    """When the loss on 4,000 training samples first falls to the goal, looking after every 4% more steps."""
    due = 10
    for step, (model, optimizer, (inputs, labels)) in enumerate(training(workload, name, batch, rate, seed), 1):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        if step >= due:
            with torch.no_grad():
                loss, due = float(F.cross_entropy(model(workload.x[:4000]), workload.y[:4000])), 1.04 * step
            if loss <= workload.goal:
                return step
            if step > limit or not loss < 10:
                return math.inf


def tune(workload, name, batch, rate):
    """The best rate on a grid of √2 and its mean steps. The search goes each way until two in a row are no better."""
    found = {}

    def attempt(power):
        limit, steps = min(_LONGEST, 1.5 * min(found.values(), default=math.inf)), []
        for seed in SEEDS:
            steps.append(steps_to_goal(workload, name, batch, rate * 2 ** (power / 2), seed, limit))
            if math.isinf(steps[-1]):
                break
        found[power] = sum(steps) / len(steps)

    attempt(0)
    for direction in (1, -1):
        for power in itertools.count(direction, direction):
            if direction * (power - min(found, key=found.get)) > 2:
                break
            attempt(power)
    best = min(found, key=found.get)
    return rate * 2 ** (best / 2), found[best]


def sweep(workload, name, batches):
    """For each batch size, the best rate and its steps."""
    results, rate = {}, OPTIMIZERS[name][1]
    for batch in batches:
        rate, _ = results[batch] = tune(workload, name, batch, rate)
    return results


def noise_scale(workload, name, batch, rate, steps):
    """What a run at the best rate reads when it ends, or else its lower bound."""
    run = training(workload, name, batch, rate, seed=0)
    with contextlib.redirect_stdout(io.StringIO()), Monitor(next(run)[0], strict=True) as monitor:
        for model, optimizer, (inputs, labels) in itertools.islice(run, round(steps)):
            optimizer.zero_grad()
            with monitor.capture((inputs, labels)):
                monitor.watch(F.cross_entropy(model(inputs), labels)).backward()
            optimizer.step()
            monitor.step()
        scale, lower, _ = monitor.noise_scales()[""]
    return lower if math.isnan(scale) else scale


def critical_batch(steps):
    """The `c` for which `1 + c / batch` fits the steps best, up to a factor and on a log scale."""
    return min(np.geomspace(1, 1e4, 2000), key=lambda c: np.var([math.log(n / (1 + c / b)) for b, n in steps.items()]))


def main():
    torch.set_num_threads(1)
    workload, rows = images(), []
    for name in OPTIMIZERS:
        results = sweep(workload, name, BATCHES)
        steps, errors = {batch: results[batch][1] for batch in BATCHES}, []
        for batch in BATCHES:
            rate = results[batch][0]
            scale = noise_scale(workload, name, batch, rate, steps[batch])
            advised = advised_batch(scale, batch)
            other = 2 * batch if advised == batch else advised
            predicted, real = steps_needed(scale, batch, other), steps[other] / steps[batch]
            errors.append(max(predicted / real, real / predicted) - 1)
            advice = f"keep; at {other}" if advised == batch else advised
            figures = f"{rate:.2g}", f"{steps[batch]:.0f}", f"{scale:.0f}", advice, f"{predicted:.2f}", f"{real:.2f}"
            rows.append([name, batch, *figures])
        off = f"{np.median(errors):.0%} at the median and {max(errors):.0%} at most"
        print(f"{name}: the critical batch is {critical_batch(steps):.0f}, and predictions are off by {off}.")
    ratios = "steps there, predicted", "real"
    print_table(["optimizer", "batch", "best rate", "steps", "noise scale", "advice", *ratios], rows)


if __name__ == "__main__":
    main()
