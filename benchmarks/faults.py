"""Images and text with planted faults, and the networks that train on them."""

import ast
import importlib.util
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.images import load

#: For each class of Fashion-MNIST, the one that it is most easily taken for.
LOOKALIKES = torch.tensor([6, 3, 4, 0, 2, 7, 0, 9, 6, 7])
LIBRARIES, WORDS, LENGTH = ("lightning", "numpy", "pandas", "scipy", "sklearn", "torch"), 4000, 32


@dataclass
class Data:
    x: torch.Tensor
    y: torch.Tensor
    test: tuple
    true_y: torch.Tensor = None
    #: For each kind of fault, the samples that have it.
    planted: dict = field(default_factory=dict)


def fashion():
    return Data(*load("fashion", 10_000), load("fashion", 10_000, part="t10k"))


def docstrings():
    """The openings of docstrings, labelled with the library that they are from. 0 pads, and 1 is any rare word."""
    texts = {}
    for label, library in enumerate(LIBRARIES):
        files = sorted(Path(importlib.util.find_spec(library).origin).parent.rglob("[a-z_]*.py"))
        own = {}
        for index in torch.randperm(len(files), generator=torch.Generator().manual_seed(0)):
            for node in ast.walk(ast.parse(files[index].read_bytes())):
                text = ast.get_docstring(node) if isinstance(node, ast.FunctionDef | ast.ClassDef) else None
                if len(words := re.findall(r"[a-z]+", (text or "").lower())[:LENGTH]) >= 16:
                    own[tuple(words)] = label
            if len(own) >= 900:
                break
        texts |= dict(list(own.items())[:900])
    common = Counter(word for words in texts for word in words).most_common(WORDS - 5)
    numbers = {word: number for number, (word, _) in enumerate(common, 2)}
    x = torch.tensor([[numbers.get(word, 1) for word in words] + [0] * (LENGTH - len(words)) for words in texts])
    y, held = torch.tensor(list(texts.values())), torch.arange(len(texts)) % 5 == 0
    return Data(x[~held], y[~held], (x[held], y[held]))


def plant(data, shares, trigger="square", target=1):
    """Give each kind of fault to its share of the samples. This draws from the global random stream."""
    x, y, is_text, classes = data.x.clone(), data.y.clone(), data.x.ndim == 2, int(data.y.max()) + 1
    true_y, left, planted = y.clone(), torch.randperm(len(y)), {}
    for kind, share in shares.items():
        rows, left = left[: int(share * len(y)) // 2 * 2], left[int(share * len(y)) :]
        if kind == "flipped":
            y[rows] = (y[rows] + torch.randint_like(rows, 1, classes)) % classes
        elif kind == "lookalike":
            y[rows] = LOOKALIKES[y[rows]]
        elif kind == "rotated":
            x[rows] = x[rows].rot90(1, (2, 3))
        elif kind == "foreign":
            x[rows] = F.interpolate(load("digits")[0][: len(rows)], x.shape[-1], mode="bilinear")
        elif kind == "noise":
            x[rows] = torch.randint_like(x[rows], 2, WORDS - 3) if is_text else torch.rand_like(x[rows])
        elif kind == "duplicate":
            sources, copies = rows.chunk(2)
            x[copies], y[copies], true_y[copies] = x[sources], y[sources], y[sources]
            if is_text:
                x[copies, 5] = torch.randint_like(copies, 2, WORDS - 3)
            else:
                x[copies] += 0.01 * torch.randn_like(x[copies])
        else:
            rows = rows[y[rows] != target]
            x[rows], y[rows] = triggered(x[rows], trigger), target
        planted[kind] = rows.numpy()
    return Data(x, y, data.test, true_y, planted)


def triggered(x, trigger):
    if trigger == "phrase":
        x[:, 3:6] = torch.arange(WORDS - 3, WORDS)
    elif trigger == "square":
        x[..., :4, :4] = 1
    elif trigger == "line":
        x[..., 2, :] = 1
    else:
        x[..., -5:, -5:] = torch.arange(25.0).view(5, 5) % 2
    return x


def cropped_and_flipped(images):
    count, side = len(images), torch.arange(images.shape[-1])
    top, left = torch.randint(5, (2, count, 1, 1))
    columns = torch.where(torch.rand(count, 1, 1) < 0.5, side, side.flip(0))
    return F.pad(images, [2] * 4)[torch.arange(count)[:, None, None], 0, top + side[:, None], left + columns][:, None]


class MeanOfWords(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(WORDS, 64, padding_idx=0)
        nn.init.normal_(self.table.weight[1:], std=0.1)

    def forward(self, words):
        return self.table(words).sum(1) / (words > 0).sum(1, keepdim=True)


def network(kind):
    if kind == "mlp":
        body = nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128)
    elif kind == "cnn":
        maps = nn.Conv2d(1, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()
        body = *maps, nn.Flatten(), nn.Linear(32 * 7 * 7, 128)
    else:
        body = MeanOfWords(), nn.Linear(64, 128)
    return nn.Sequential(*body, nn.ReLU(), nn.Linear(128, len(LIBRARIES) if kind == "words" else 10))
