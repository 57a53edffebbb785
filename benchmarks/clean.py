"""How many samples get a cause where no fault was planted, for each kind of task.

python -m benchmarks.clean
"""

import argparse
import contextlib
import functools
import io
import itertools
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from sklearn import datasets
from sklearn.feature_extraction.text import CountVectorizer
from torch import nn

from benchmarks import faults
from benchmarks.images import classifier, load, print_table
from lightning_pergrad import Monitor

BATCH, EPOCHS, COUNT = 64, 6, 3000


def mlp(inputs, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs))


def supervised(net, loss, x, y):
    return net, lambda x, y: loss(net(x), y), x, y


def standardised(values):
    values = torch.tensor(values, dtype=torch.float32)
    return (values - values.mean(0)) / values.std(0)


@functools.cache
def texts():
    """The docstrings, but for those that share over half their pairs of words with an earlier one."""
    data = faults.docstrings()
    words = CountVectorizer(analyzer=lambda row: {pair for pair in itertools.pairwise(row) if pair[1]})
    pairs = words.fit_transform(data.x.tolist())
    shared = np.tril((pairs @ pairs.T).toarray(), -1) / np.asarray(pairs.sum(1))
    return data.x[shared.max(1) <= 0.5], data.y[shared.max(1) <= 0.5]


def digits():
    return supervised(classifier("cnn", 8), F.cross_entropy, *load("digits"))


def fashion():
    return supervised(faults.network("mlp"), F.cross_entropy, *load("fashion", 10_000))


def breast_cancer():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return supervised(mlp(30, 2), F.cross_entropy, standardised(x), torch.tensor(y))


def rare_class_smoothed():
    x, y = load("fashion", 9000)
    kept = torch.nonzero((y != 6) | (torch.rand(len(y)) < 0.3))[:COUNT, 0]
    return supervised(mlp(784, 1), F.binary_cross_entropy_with_logits, x[kept], 0.05 + 0.9 * (y[kept, None] == 6))


def focal_loss():
    def loss(logits, y):
        losses = -logits.log_softmax(1).gather(1, y[:, None])
        return ((1 - (-losses).exp()) ** 2 * losses).mean()

    return supervised(mlp(784, 10), loss, *load("fashion", COUNT))


def margin_softmax():
    net = nn.ModuleList([mlp(784, 32), nn.Linear(32, 10, bias=False)])

    def loss(x, y):
        cosines = F.linear(F.normalize(net[0](x)), F.normalize(net[1].weight))
        return F.cross_entropy(30 * (cosines - 0.35 * F.one_hot(y, 10)), y)

    return net, loss, *load("fashion", COUNT)


def overlapping_classes():
    x, y = datasets.make_classification(COUNT, 20, n_informative=10, n_classes=6, flip_y=0, random_state=0)
    return supervised(mlp(20, 6), F.cross_entropy, standardised(x), torch.tensor(y))


def several_labels():
    x, y = datasets.make_multilabel_classification(COUNT, 30, n_classes=8, random_state=0)
    return supervised(mlp(30, 8), F.binary_cross_entropy_with_logits, standardised(x), torch.tensor(y).float())


def diabetes():
    x, y = datasets.load_diabetes(return_X_y=True)
    return supervised(mlp(10, 1), F.mse_loss, standardised(x), standardised(y[:, None]))


def skewed_regression():
    x = torch.randn(COUNT, 8)
    return supervised(mlp(8, 1), F.mse_loss, x.exp(), (0.7 * x[:, :1] + 0.5 * torch.randn(COUNT, 1)).exp())


def forecasting():
    waves = (torch.arange(56) / torch.empty(COUNT, 1).uniform_(2, 8) + 7 * torch.rand(COUNT, 1)).sin()
    series = (waves + 0.2 * torch.randn(COUNT, 56)) * (0.7 * torch.randn(COUNT, 1)).exp()
    return supervised(mlp(48, 8), F.l1_loss, series[:, :48], series[:, 48:])


def ratings():
    pairs, net = torch.randperm(300 * 200)[:COUNT], nn.ModuleList([nn.Embedding(300, 4), nn.Linear(20, 4)])
    users, items = pairs // 200, torch.randn(200, 20)[pairs % 200]
    stars = (3.8 + items[:, 0] + 0.7 * torch.randn(COUNT)).round().clamp(1, 5)
    return net, lambda u, i, y: F.mse_loss(3 + (net[0](u) * net[1](i)).sum(1), y), users, items, stars


def segmentation():
    x, net = load("fashion", COUNT // 3)[0], nn.Sequential(nn.Conv2d(1, 8, 3, 1, 1), nn.ReLU(), nn.Conv2d(8, 2, 1))
    return supervised(net, F.cross_entropy, x + 0.2 * torch.randn_like(x), (x[:, 0] > 0.1).long())


def autoencoder():
    net = mlp(784, 784)
    return net, lambda x: F.mse_loss(net(x), x.flatten(1)), load("fashion", COUNT)[0]


def contrastive():
    net = mlp(784, 32)

    def loss(*views):
        first, second = (F.normalize(net(view)) for view in views)
        return F.cross_entropy(10 * first @ second.T, torch.arange(len(first)))

    return net, loss, *(faults.cropped_and_flipped(load("fashion", COUNT)[0]) for _ in range(2))


def text_classifier():
    return supervised(faults.network("words"), F.cross_entropy, *texts())


def language_model():
    x, net = texts()[0][: COUNT // 3], nn.Sequential(nn.Embedding(faults.WORDS, 16), nn.Linear(16, faults.WORDS))
    return net, lambda x: F.cross_entropy(net(x[:, :-1]).flatten(0, 1), x[:, 1:].flatten(), ignore_index=0), x


TASKS = (
    *(digits, fashion, breast_cancer, rare_class_smoothed, focal_loss, margin_softmax, overlapping_classes),
    *(several_labels, diabetes, skewed_regression, forecasting, ratings, segmentation, autoencoder, contrastive),
    *(text_classifier, language_model),
)


def audit(net, loss, *fields):
    optimizer = torch.optim.Adam(net.parameters(), 3e-3, fused=True)
    with contextlib.redirect_stdout(io.StringIO()), Monitor(net, sample_id=0, preview=False, strict=True) as monitor:
        for _ in range(EPOCHS):
            for ids in torch.randperm(len(fields[0])).split(BATCH):
                with monitor.capture(batch := (ids, *(field[ids] for field in fields))):
                    monitor.watch(loss(*batch[1:])).backward()
                optimizer.step()
                monitor.step()
                optimizer.zero_grad()
        return monitor.samples()


def main():
    tasks = {task.__name__: task for task in TASKS}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", nargs="+", default=list(tasks), choices=list(tasks))
    parser.add_argument("--seed", type=int, default=0)
    options, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")
    for name in options.tasks:
        torch.manual_seed(options.seed)
        causes = audit(*tasks[name]())["cause"]
        blamed = causes[~causes.isin(["", "hard"])]
        counts = ", ".join(f"{cause} {count}" for cause, count in blamed.value_counts().items())
        shares = f"{len(blamed) / len(causes):.1%}", counts, f"{(causes == 'hard').mean():.1%}"
        rows.append([name.replace("_", " "), f"{len(causes):,}", *shares])
    print_table(["task", "samples", "any cause but hard", "which", "hard"], rows)


if __name__ == "__main__":
    main()
