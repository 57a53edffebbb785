"""N-HiTS, on windows that the step draws."""

import numpy as np
import pandas as pd
import torch
from neuralforecast import NeuralForecast
from neuralforecast.models import NHITS

from benchmarks.ecosystem.inputs import BATCH, COUNT, FAULTY, QUIET, checksums, waves

VALUES = waves(COUNT, 40)
VALUES[FAULTY] = np.random.default_rng(0).permuted(VALUES[FAULTY], axis=1)
PLANTED = set(checksums(VALUES[FAULTY]))
#: The last value of each window that the model was last given.
last_values = []


class Remembering(NHITS):
    def forward(self, windows_batch):
        last_values[:] = windows_batch["insample_y"][:, -1]
        return super().forward(windows_batch)


def train(callbacks):
    series, time = np.indices(VALUES.shape).reshape(2, -1)
    frame = pd.DataFrame({"unique_id": series, "ds": time, "y": VALUES.flatten()})
    sizes = {"h": 4, "input_size": 16, "mlp_units": 3 * [[32, 32]], "batch_size": BATCH, "windows_batch_size": 64}
    model = Remembering(max_steps=120, learning_rate=0.01, callbacks=callbacks, **sizes, **QUIET)
    NeuralForecast(models=[model], freq=1).fit(frame)


def keys(batch):
    return checksums(batch["temporal"][:, 0])


def owners(output, batch):
    """A window is of the series that has its last value."""
    series = batch["temporal"][:, 0]
    return torch.tensor([[int((series == value).any(1).nonzero())] for value in last_values])
