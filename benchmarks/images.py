"""The image datasets and the two classifiers that the experiments share."""

import gzip
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

#: Where Debian's dataset-fashion-mnist installs Zalando Research's images.
FASHION = Path("/usr/share/datasets/fashion-mnist")
EPOCHS = {"digits": 30, "fashion": 15}


def load(name, count=20_000, part="train"):
    """Images `[N, 1, H, W]` from 0 to 1, and labels."""
    if name == "digits":
        digits = load_digits()
        return torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target)
    if not FASHION.exists():
        raise SystemExit("Fashion-MNIST is missing: apt-get install dataset-fashion-mnist")
    pixels = np.frombuffer(
        gzip.decompress((FASHION / f"{part}-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16
    )
    labels = np.frombuffer(gzip.decompress((FASHION / f"{part}-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    return torch.tensor(pixels.reshape(-1, 1, 28, 28)[:count]) / 255, torch.tensor(labels[:count]).long()


def classifier(kind, side):
    if kind == "mlp":
        hidden = nn.Linear(side**2, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()
        return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))
    stride = 2 if side > 8 else 1
    features = nn.Conv2d(1, 16, 3, stride, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(32 * (side // stride // 2) ** 2, 64), nn.ReLU(), nn.Linear(64, 10))


def print_table(header, rows):
    """In Markdown."""
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
