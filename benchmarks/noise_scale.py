"""Whether the noise scale and its interval are right, and how many steps it needs beside the two-batch estimate.

python -m benchmarks.noise_scale
"""

import contextlib
import io

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.images import classifier, load, print_table
from lightning_pergrad import Monitor, NoiseScale

BATCH, STEPS, RUNS = 64, 4000, 400
CHECKPOINTS = [round(10 * 1.1**power) for power in range(63)]


class Regression:
    """With `x ~ N(0, I)`, noise of variance 1 and weights off by `δ`: `G = δ` and `tr Σ = (d + 1)‖δ‖² + d`."""

    name, width = "linear regression", 20

    def __init__(self):
        self.model = nn.Linear(self.width, 1, bias=False)
        self.offset = self.model.weight.detach()[0]
        signal = float(self.offset.square().sum())
        self.truth = ((self.width + 1) * signal + self.width) / signal

    def batch(self):
        return torch.randn(BATCH, self.width), torch.randn(BATCH)

    def loss(self, x, y):
        return (self.model(x)[:, 0] - y).square().mean() / 2

    def grams(self, count):
        x = torch.randn(count, BATCH, self.width)
        grads = x * (x @ self.offset - torch.randn(count, BATCH))[..., None]
        return grads @ grads.mT


class Digits:
    """Frozen weights. The truth comes from a backward pass for each sample, and batches are drawn with replacement."""

    def __init__(self, epochs):
        self.name, self.model = f"digits after {epochs} epochs", classifier("mlp", 8)
        self.images, self.labels = load("digits")
        optimizer = torch.optim.Adam(self.model.parameters())
        for index in (part for _ in range(epochs) for part in torch.randperm(len(self.labels)).split(BATCH)):
            self.loss(self.images[index], self.labels[index]).backward()
            optimizer.step()
            optimizer.zero_grad()
        losses = (self.loss(x[None], y[None]) for x, y in zip(self.images, self.labels, strict=True))
        parameters = list(self.model.parameters())
        grads = torch.stack([nn.utils.parameters_to_vector(torch.autograd.grad(loss, parameters)) for loss in losses])
        self.truth = float(grads.var(0, correction=0).sum() / grads.mean(0).square().sum())
        self.gram = grads @ grads.T

    def batch(self):
        index = torch.randint(len(self.labels), (BATCH,))
        return self.images[index], self.labels[index]

    def loss(self, x, y):
        return F.cross_entropy(self.model(x), y)

    def grams(self, count):
        index = torch.randint(len(self.labels), (count, BATCH))
        return self.gram[index[:, :, None], index[:, None]]


def end_to_end(problem):
    with contextlib.redirect_stdout(io.StringIO()), Monitor(problem.model, strict=True) as monitor:
        for _ in range(STEPS):
            with monitor.capture(batch := problem.batch()):
                monitor.watch(problem.loss(*batch)).backward()
            monitor.step()
            problem.model.zero_grad()
        return monitor.noise_scales()[""]


def estimates(grams, small):
    """Variance and signal from the norms of the batch and of its parts of size `small` (McCandlish et al., A.1)."""
    parts = grams.unflatten(1, (-1, small)).unflatten(3, (-1, small)).diagonal(0, 1, 3).mean((1, 2, 3))
    whole = grams.mean((1, 2))
    return torch.stack([(parts - whole) / (1 / small - 1 / BATCH), (BATCH * whole - small * parts) / (BATCH - small)])


def simulate(problem):
    """Many runs side by side, on the oracle's gradients. Parts of size 1 are what the callback has."""
    series = {small: [] for small in (1, 8, 32)}
    for _ in range(STEPS):
        grams = problem.grams(RUNS)
        for small, steps in series.items():
            steps.append(estimates(grams, small))
    needed, covered = [], []
    for steps in series.values():
        variance, signal = torch.stack(steps, 1).double().cumsum(1)
        within = ((variance / signal / problem.truth - 1).abs() < 0.1).double().mean(1)
        needed.append(next((count for count in CHECKPOINTS if within[count - 1] >= 0.68), f"over {CHECKPOINTS[-1]}"))
    for count in (20, 200, STEPS):
        metric = NoiseScale(RUNS)
        metric.update(*torch.stack(series[1][:count], 1))
        _, lower, upper = metric.estimate()
        covered.append(f"{((lower <= problem.truth) & (problem.truth <= upper)).double().mean():.0%}")
    return ", ".join(covered), *needed


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rows = []
    for problem in (Regression(), Digits(0), Digits(5)):
        scale, lower, upper = end_to_end(problem)
        rows.append(
            [problem.name, f"{problem.truth:.1f}", f"{scale:.1f} ({lower:.1f} to {upper:.1f})", *simulate(problem)]
        )
    measured = f"measured over {STEPS} steps", f"interval covers, after 20, 200, {STEPS} steps"
    print_table(["problem", "true", *measured, "steps to 10%", "with batches 8 and 64", "with 32 and 64"], rows)


if __name__ == "__main__":
    main()
