"""The noise scale where examples are coupled, and whether batches that are not random draws are found.

python -m benchmarks.noise_cases
"""

import contextlib
import io
import math
import random
import re

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from benchmarks.images import load, print_table
from examples.finetune_gpt2 import paragraphs
from lightning_pergrad import Monitor

SIZE = 16


class Images:
    """Fashion-MNIST at half its width, and a classifier."""

    #: The number of micro-batches that a run measures. The truth takes three times as many.
    budget = 2000

    def __init__(self, *layers):
        images, self.labels = load("fashion", 10_000)
        self.images, self.count = F.avg_pool2d(images, 2), len(images)
        self.net = nn.Sequential(*(layers or (nn.Flatten(), nn.Linear(196, 32), nn.ReLU(), nn.Linear(32, 10))))

    def batch(self, rows):
        return self.images[rows], self.labels[rows]

    def loss(self, x, y):
        return F.cross_entropy(self.net(x), y)


class Halves(Images):
    """The top half of an image must find its bottom half among those of the batch."""

    def loss(self, x, _):
        top, bottom = (F.normalize(self.net(half)) for half in x.chunk(2, 2))
        return F.cross_entropy(top @ bottom.T / 0.2, torch.arange(len(x)))


class Text:
    """The next byte of Python's reference manual, from the two before it, in sentences or in pieces of one length."""

    budget = 300

    def __init__(self, packed=False):
        text = " ".join(paragraphs()).encode()
        pieces = [text[at : at + 128] for at in range(0, len(text) - 128, 128)] if packed else re.split(rb"\. ", text)
        self.rows = [torch.tensor(list(piece[:256])) for piece in pieces if len(piece) > 3]
        self.count, self.net = len(self.rows), nn.Sequential(nn.Embedding(256, 16), nn.Linear(32, 256))

    def batch(self, rows):
        padded = pad_sequence([self.rows[row] for row in rows], batch_first=True, padding_value=-100)
        return padded[:, :-1].clamp(min=0), padded[:, 2:]

    def loss(self, x, y):
        embedded = self.net[0](x)
        logits = self.net[1](torch.cat([embedded[:, 1:], embedded[:, :-1]], 2))
        return F.cross_entropy(logits.flatten(0, 1), y.flatten())


def draws(problem, steps, parts=1):
    return torch.randint(problem.count, (steps, parts, SIZE))


def train(problem, steps, rate):
    """The noise scale with its interval, and what was said."""
    optimizer = torch.optim.Adam(problem.net.parameters(), rate)
    monitor = Monitor(problem.net, sample_id=-1, strict=True)
    with contextlib.redirect_stdout(said := io.StringIO()), monitor:
        for parts in steps:
            optimizer.zero_grad()
            for rows in parts:
                with monitor.capture((*(batch := problem.batch(rows)), rows)):
                    (monitor.watch(problem.loss(*batch)) / len(parts)).backward()
            optimizer.step()
            monitor.step()
    return monitor.noise_scales()[""], said.getvalue()


def truth(problem):
    """From the gradients of many batches, each by an ordinary backward pass."""
    parameters = list(problem.net.parameters())
    losses = (problem.loss(*problem.batch(rows)) for (rows,) in draws(problem, 3 * problem.budget))
    grads = torch.stack([nn.utils.parameters_to_vector(torch.autograd.grad(loss, parameters)) for loss in losses])
    variance = grads.var(0).sum()
    return float(SIZE * variance / (grads.mean(0).square().sum() - variance / len(grads)))


def shown(scale, lower, upper):
    if math.isnan(scale):
        return "withheld" if math.isnan(lower) else f"at least {lower:.3g}"
    return f"{scale:.3g} ({lower:.3g} to {upper:.3g})"


def coupled():
    dense = nn.Flatten(), nn.Linear(196, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10)
    convolutional = nn.Conv2d(1, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10)
    problems = {
        "MLP with batch norm": Images(*dense),
        "CNN with batch norm": Images(*convolutional),
        "contrastive loss": Halves(nn.Flatten(), nn.Linear(98, 32), nn.ReLU(), nn.Linear(32, 16)),
        "mean over the bytes of sentences": Text(),
    }
    for name, problem in problems.items():
        train(problem, draws(problem, 100), 3e-3)
        found = (shown(*train(problem, draws(problem, problem.budget // parts, parts), 0)[0]) for parts in (1, 2, 4))
        yield name, f"{truth(problem):.3g}", *found


def buffered(rows, size):
    """As a stream is shuffled."""
    held = rows[:size]
    for row in rows[size:]:
        at = random.randrange(size)
        yield held[at]
        held[at] = row


def orders():
    images, sentences, packed = Images(), Text(), Text(packed=True)
    by_class = images.labels.argsort(stable=True)
    in_turn = torch.stack([torch.where(images.labels == label)[0][:900] for label in range(10)], 1).flatten()
    by_length = torch.tensor([len(row) for row in sentences.rows]).argsort()[: sentences.count // 32 * 32].view(-1, 32)
    cases = {
        "images, shuffled": (Images, torch.randperm(images.count)),
        "images in the file's order, which is random": (Images, torch.arange(images.count)),
        "images sorted by class": (Images, by_class),
        "those through a buffer of 1,000": (Images, torch.tensor(list(buffered(by_class.tolist(), 1000)))),
        "images with the classes in turn": (Images, in_turn),
        "sentences, shuffled": (Text, torch.randperm(sentences.count)),
        "sentences in buckets by length": (Text, by_length[torch.randperm(len(by_length))].flatten()),
        "packed text, shuffled": (lambda: Text(packed=True), torch.randperm(packed.count)),
        "packed text in its order": (lambda: Text(packed=True), torch.arange(packed.count)),
    }
    for name, (make, order) in cases.items():
        estimate, said = train(make(), order[: len(order) // 32 * 32].view(-1, 1, 32), 3e-3)
        why = re.search(r"draws from the data: ([^.]*)", said)
        yield name, shown(*estimate), why[1] if why else ""


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    print_table(["model", "true", "one batch a step", "2 micro-batches", "4 micro-batches"], coupled())
    print()
    print_table(["order", "noise scale", "reason given"], orders())


if __name__ == "__main__":
    main()
