"""A model and a dataset for each form of batch. The oracle trains on each sample alone, and never sees a batch."""

from collections.abc import Callable
from dataclasses import dataclass, field

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader

from lightning_pergrad import PerGradCallback
from tests.training import fit


class Frozen(L.LightningModule):
    """Its weights never change, so that the oracle holds for every step."""

    def __init__(self, net, loss):
        super().__init__()
        self.net, self.loss = net, loss

    def training_step(self, batch):
        return self.loss(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def norm(net, loss):
    weights = [p for p in net.parameters() if p.requires_grad]
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, weights, materialize_grads=True)]).norm()


def listed(ids):
    return ids.tolist() if isinstance(ids, torch.Tensor) else ids


@dataclass
class Case:
    net: nn.Module
    data: list
    collate: Callable
    loss: Callable
    options: dict = field(default_factory=dict)

    def norms(self, ids):
        return torch.stack([norm(self.net, self.loss(self.net, self.collate([self.data[i]]))) for i in listed(ids)])

    def fit(self, size=4, task=Frozen, **options):
        loader = DataLoader(self.data, size, shuffle=True, collate_fn=self.collate)
        callback = PerGradCallback(strict=True, **self.options)
        return fit(task(self.net, self.loss), loader, callback, **{"max_epochs": 2} | options)


def columns(items):
    return tuple(zip(*items, strict=True))


def detection():
    def loss(net, batch):
        z = net(torch.stack([F.pad(x, (0, 0, 0, 10 - x.shape[1])) for x in batch[0]])).mean((2, 3))
        return torch.stack([(row - t["boxes"]).square().mean() for row, t in zip(z, batch[1], strict=True)]).mean()

    data = [(torch.rand(3, 8 + i % 3, 9), {"boxes": torch.rand(1 + i % 2, 4), "n": torch.tensor(i)}) for i in range(11)]
    return Case(nn.Conv2d(3, 4, 3), data, columns, loss)


def sequences(lengths=(6, 3, 4, 4, 5, 2, 4, 7, 4, 3)):
    def loss(net, batch):
        return torch.stack([net(x).square().mean() for x in batch]).mean()

    return Case(nn.Linear(5, 3), [torch.randn(n, 5) for n in lengths], list, loss)


def as_long_as_the_batch():
    return sequences([4] * 10)


def pairs():
    def loss(net, batch):
        return sum((net(x).mean(0) - y.mean(0)).square().sum() for x, y in batch) / len(batch)

    return Case(nn.Linear(5, 3), [(torch.randn(2 + i % 3, 5), torch.randn(2, 3)) for i in range(10)], list, loss)


def slices_beside_labels():
    def collate(items):
        return {"x": [x for x, _ in items], "y": torch.tensor([y for _, y in items])}

    def loss(net, batch):
        return F.cross_entropy(net(pad_sequence(batch["x"], True)).sum(1), batch["y"])

    data = [(x, i % 3) for i, x in enumerate(torch.randn(45, 5).split(list(range(1, 10))))]
    return Case(nn.Linear(5, 3, bias=False), data, collate, loss)


def packed_sequence():
    def collate(items):
        return pack_sequence([x for x, _ in items], enforce_sorted=False), torch.tensor([y for _, y in items])

    def loss(net, batch):
        return F.cross_entropy(net.head(net.lstm(batch[0])[1][0][0]), batch[1])

    data = [(torch.randn(2 + i * 3 % 5, 4), i % 2) for i in range(10)]
    return Case(nn.ModuleDict({"lstm": nn.LSTM(4, 5), "head": nn.Linear(5, 2)}), data, collate, loss)


def bags(closed=False):
    def collate(items):
        ends = torch.tensor([0, *(len(x) for x, _ in items)]).cumsum(0)
        return torch.tensor([y for _, y in items]), torch.cat([x for x, _ in items]), ends if closed else ends[:-1]

    def loss(net, batch):
        return F.cross_entropy(net.head(net.bag(*batch[1:])), batch[0])

    net = nn.ModuleDict({"bag": nn.EmbeddingBag(9, 4, include_last_offset=closed), "head": nn.Linear(4, 2)})
    return Case(net, [(torch.randint(9, (2 + i % 4,)), i // 6) for i in range(10)], collate, loss)


def closed_bags():
    return bags(closed=True)


WORDS = "pear fig banana apple kiwi plum cherry lime date melon".split()


def tokenise(words):
    return pad_sequence([torch.tensor([ord(letter) - 96 for letter in word]) for word in words], True)


def text_and_labels():
    def collate(items):
        return [word for word, _ in items], torch.tensor([y for _, y in items])

    def loss(net, batch):
        tokens = tokenise(batch[0])
        return F.cross_entropy(net.head(net.mix(net.words(tokens), src_key_padding_mask=tokens == 0)[:, 0]), batch[1])

    mix = nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True)
    net = nn.ModuleDict({"words": nn.Embedding(27, 8), "mix": mix, "head": nn.Linear(8, 2)})
    return Case(net, [(word, i % 2) for i, word in enumerate(WORDS)], collate, loss)


def text_alone():
    return Case(nn.Embedding(27, 3, 0), WORDS, list, lambda net, words: net(tokenise(words)).sum(1).square().mean())


def point_clouds():
    def collate(items):
        cloud = torch.cat([torch.full((len(x),), k) for k, (x, _) in enumerate(items)])
        return {"points": torch.cat([x for x, _ in items]), "cloud": cloud, "y": torch.stack([y for _, y in items])}

    def loss(net, batch):
        return F.mse_loss(torch.zeros_like(batch["y"]).index_add(0, batch["cloud"], net(batch["points"])), batch["y"])

    data = [(torch.randn(1 + i * 2 % 5, 3), torch.randn(2)) for i in range(10)]
    return Case(nn.Linear(3, 2), data, collate, loss, {"examples": lambda batch: {batch["points"]: batch["cloud"]}})


FORMS = [
    *(detection, sequences, as_long_as_the_batch, pairs, slices_beside_labels, packed_sequence, bags, closed_bags),
    *(text_and_labels, text_alone, point_clouds),
]
