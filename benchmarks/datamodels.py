"""The linear datamodeling score (Park et al., 2023): how well scores predict what training on half the data does.

An MLP is trained on 5,000 images of Fashion-MNIST. The truth is from 100 more, two for each of 50 random halves.
"""

import itertools

import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from torch import nn

from benchmarks.images import load

SAMPLES, QUERIES, HALVES, EPOCHS, BATCH = 5000, 200, 50, 15, 64
WIDTHS = 784, 128, 64, 10


def data(seed, times=1):
    """The samples and the queries, `times` as many as usual. Each seed has other ones."""
    for part, count in (("train", times * SAMPLES), ("t10k", times * QUERIES)):
        images, labels = load("fashion", (seed + 1) * count, part)
        yield images[-count:].flatten(1), labels[-count:]


def layers():
    return [nn.Linear(*pair) for pair in itertools.pairwise(WIDTHS)]


def trained(seed):
    torch.manual_seed(seed)
    first, second, third = layers()
    model = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third)
    (x, y), _ = data(seed)
    _fit(model.parameters(), SAMPLES, lambda rows: F.cross_entropy(model(x[rows]), y[rows]))
    return model


def score(scores, seed, cache):
    """For each query, the rank correlation of the halves' summed `scores` with their models' margins. Their mean."""
    path = cache / f"datamodels-{seed}.pt"
    if not path.exists():
        torch.manual_seed(seed + 1000)
        halves = torch.stack([torch.randperm(SAMPLES)[: SAMPLES // 2] for _ in range(HALVES)])
        torch.save((halves, (_margins(halves, seed) + _margins(halves, seed)) / 2), path)
    halves, margins = torch.load(path)
    pairs = zip(scores.double()[:, halves].sum(2), margins.T, strict=True)
    return sum(spearmanr(predicted, true).statistic for predicted, true in pairs) / QUERIES


def _fit(parameters, count, loss):
    optimizer = torch.optim.Adam(parameters, 1e-3, fused=True)
    batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(count).split(BATCH)]
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
    for rows in batches:
        optimizer.zero_grad()
        loss(rows).backward()
        optimizer.step()
        schedule.step()


def _margins(halves, seed):
    """The log-odds of each query's label, under a model for each half. These are trained side by side."""
    (x, y), (queries, answers) = data(seed)
    by_depth = list(zip(*(layers() for _ in halves), strict=True))
    weights = [nn.Parameter(torch.stack([layer.weight.T for layer in same])) for same in by_depth]
    biases = [nn.Parameter(torch.stack([layer.bias[None] for layer in same])) for same in by_depth]

    def forward(inputs):
        for weight, bias in zip(weights, biases, strict=True):
            outputs = torch.baddbmm(bias, inputs, weight)
            inputs = outputs if weight is weights[-1] else outputs.relu()
        return outputs

    def loss(rows):
        return HALVES * F.cross_entropy(forward(x[halves[:, rows]]).mT, y[halves[:, rows]])

    _fit(weights + biases, halves.shape[1], loss)
    logits, is_right = forward(queries.expand(HALVES, -1, -1)).detach(), F.one_hot(answers, WIDTHS[-1]).bool()
    return logits[:, is_right] - logits.masked_fill(is_right, -torch.inf).logsumexp(2)
