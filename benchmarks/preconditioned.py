"""Under Adam, whether the noise scale of the preconditioned gradient would advise better than the plain one.

python -m benchmarks.preconditioned

That scale is equation 5 of Pollux (Qiao et al., 2021). Both are taken here from pairs of batches at equal weights, over
the later half of a run at the best learning rate, so neither has the error of an estimate from training's own batches.
"""

import inspect
import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import batch_sweep
from benchmarks.batch_sweep import Workload, critical_batch, sweep, training
from benchmarks.images import load, print_table
from lightning_pergrad.output.verdict import advised_batch, steps_needed

BATCHES, PROBE, PROBES, CONTEXT = [16, 32, 64, 128, 256, 512, 1024], 512, 40, 6


def convolutional():
    def network():
        layers = nn.Conv2d(1, 8, 4, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 3), nn.ReLU()
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 10))

    images, labels = load("fashion", 60_000)
    return Workload((F.avg_pool2d(images, 2) - 0.3) / 0.3, labels, network, 0.6)


def language():
    """Each byte of some modules of Python's standard library, from those before it."""

    def network():
        layers = nn.Embedding(128, 12), nn.Flatten(), nn.Linear(12 * CONTEXT, 96), nn.ReLU()
        return nn.Sequential(*layers, nn.Linear(96, 128))

    text = "".join(inspect.getsource(__import__(name)) for name in ("argparse", "inspect", "pydoc", "difflib"))
    windows = torch.tensor(list(" ".join(text.split()).encode("ascii", "ignore"))).unfold(0, CONTEXT + 1, 1)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    return Workload(windows[:, :-1], windows[:, -1], network, 2.3)


def scales(workload, batch, rate, steps):
    """The plain noise scale, and that of the gradient over the root of Adam's second moment."""

    def gradient(model):
        rows = torch.randint(len(workload.y), (PROBE,))
        loss = F.cross_entropy(model(workload.x[rows]), workload.y[rows])
        return nn.utils.parameters_to_vector(torch.autograd.grad(loss, model.parameters()))

    sums, due = torch.zeros(2, 2), set(np.linspace(steps / 2, steps - 1, PROBES).astype(int))
    for step, (model, optimizer, (x, y)) in enumerate(
        itertools.islice(training(workload, "Adam", batch, rate, 0), steps)
    ):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        if step in due:
            moments = nn.utils.parameters_to_vector(optimizer.state[each]["exp_avg_sq"] for each in model.parameters())
            # An element that training has not yet met would be divided by nothing.
            factors = torch.stack([torch.ones_like(moments), 1 / (moments.sqrt() + 1e-2 * moments.mean().sqrt())])
            first, second = factors * gradient(model), factors * gradient(model)
            sums += torch.stack([(first - second).square().sum(1) * PROBE / 2, (first * second).sum(1)])
    return (sums[0] / sums[1]).tolist()


def error(scale, batch, steps):
    """Of the steps that the advice predicts, as a factor. Advice past the sweep is held to its end."""
    other = advised_batch(scale, batch)
    other = min(max(2 * batch if other == batch else other, BATCHES[0]), BATCHES[-1])
    other = other if other != batch else BATCHES[1] if batch == BATCHES[0] else BATCHES[-2]
    return abs(math.log(steps_needed(scale, batch, other) * steps[batch] / steps[other]))


def main():
    torch.set_num_threads(1)
    rows = []
    for title, workload in {"MLP": batch_sweep.images(), "CNN": convolutional(), "language model": language()}.items():
        tuned = sweep(workload, "Adam", BATCHES)
        steps = {batch: count for batch, (_, count) in tuned.items()}
        found = np.array([scales(workload, batch, rate, round(count)) for batch, (rate, count) in tuned.items()])
        cells = []
        for own in found.T:
            errors = np.expm1([error(scale, batch, steps) for scale, batch in zip(own, BATCHES, strict=True)])
            cells += [f"{own.min():.0f} to {own.max():.0f}", f"{np.median(errors):.0%}, {errors.max():.0%}"]
        rows.append([title, f"{critical_batch(steps):.0f}", *cells])
    print_table(["workload", "the `b` that fits", "plain scale", "its error", "preconditioned", "its error"], rows)


if __name__ == "__main__":
    main()
