"""Small data for the quick starts. Nothing is downloaded."""

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

#: No layer has this size, so the oracle can tell the examples' dimension by it.
BATCH = 11
COUNT = 30 * BATCH
FAULTY = list(range(7, COUNT, 55))
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


def digits(side):
    """Images `[COUNT, 1, side, side]` from 0 to 1, and their labels."""
    data = load_digits()
    images = torch.tensor(data.images[:COUNT, None] / 16, dtype=torch.float32)
    return F.interpolate(images, side, mode="bilinear"), torch.tensor(data.target[:COUNT])


def digits_and_noise(side):
    """The faulty images are noise."""
    images = digits(side)[0]
    images[FAULTY] = torch.rand(len(FAULTY), 1, side, side, generator=torch.Generator().manual_seed(0))
    return images


def waves(count, length):
    """Noisy series with a period of 8."""
    random = np.random.default_rng(0)
    phases = random.uniform(0, 2 * np.pi, (count, 1))
    values = 3 + np.sin(phases + np.arange(length) * np.pi / 4) + random.normal(0, 0.05, (count, length))
    return values.astype("float32")


def waves_and_jumps():
    """Each series has 11 windows of 16 and 4 values. The last value of every fifth is far off."""
    values = waves(30, 30)
    values[::5, -1] += 6
    return values


def checksums(rows):
    """A number for each row, which tells it from any other."""
    rows = torch.as_tensor(rows).flatten(1).double()
    return [round(float(row @ torch.arange(1, len(row) + 1).double().sqrt()), 4) for row in rows]
