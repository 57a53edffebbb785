"""The time that a million samples' sketches take when a fit ends, and the copies found among them.

python -m benchmarks.million
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.images import load
from lightning_pergrad.backward.sketches import FEATURES, INPUTS, project
from lightning_pergrad.output import sample_frames
from lightning_pergrad.samples.sample_table import SampleTable
from tests.statistics.steps import step_table

COUNT, PAIRS, STEP = 1_000_000, 5000, 5000


def main():
    """Inputs are blends of three Fashion-MNIST images. The last few are noisy copies of the first."""
    random, table = np.random.default_rng(0), SampleTable()
    images = project(load("fashion", 60_000)[0][:, 0], INPUTS).numpy()
    for ids in np.arange(COUNT).reshape(-1, STEP):
        inputs = images[random.integers(len(images), size=(3, STEP))].mean(0)
        if ids[0] == 0:
            originals = inputs[:PAIRS]
        elif ids[-1] == COUNT - 1:
            inputs[-PAIRS:] = originals + project(0.01 * torch.randn(PAIRS, 28, 28), INPUTS).numpy()
        columns = {"input_sketches": inputs, "features": random.standard_normal((STEP, FEATURES), np.float32)}
        table.add(step_table(np.ones(STEP), ids=ids, losses=random.exponential(1, STEP), **columns), [], [False])
    times = [time.process_time()]
    ranking = table.rank(COUNT, compare=True)
    table.similar(ranking.watched(), 6)
    times.append(time.process_time())
    with tempfile.TemporaryDirectory() as folder:
        sample_frames.write_table(Path(folder, "samples.csv"), sample_frames.frame(ranking.columns))
    times.append(time.process_time())
    named = [
        (key, copy) for key, copy in zip(ranking.ids, ranking.columns["duplicate_of"], strict=True) if copy is not None
    ]
    right = sum(abs(key - copy) == COUNT - PAIRS for key, copy in named)
    print("Analysed in {:.0f} and written in {:.0f} CPU-seconds.".format(*np.diff(times)))
    print(f"Copies found: {right / (2 * PAIRS):.1%}. Of those named, {right / len(named):.1%} are planted.")


if __name__ == "__main__":
    main()
