"""Tables of steps with made-up numbers."""

import dataclasses

import numpy as np
import torch

from lightning_pergrad.statistics.coverage import Coverage, Layers
from lightning_pergrad.statistics.scatter import NoiseSamples
from lightning_pergrad.statistics.segments import Segments
from lightning_pergrad.statistics.step_rows import VECTORS
from lightning_pergrad.statistics.step_table import ExampleColumns, StepFacts, StepTable

LAYERS = Layers({"all": torch.ones(1)})


def step_table(norms, steps=1, is_supervised=False, **known):
    """Some steps of one size, whose examples have only these norms and whatever other columns are given."""
    count, ones = len(norms), np.ones((steps, 2))
    shapes = {name: (count, width) for name, width in VECTORS.items()}
    columns = {}
    for field in dataclasses.fields(ExampleColumns):
        shape, kind = shapes.get(field.name, count), np.float32 if field.name in shapes else float
        columns[field.name] = np.full(
            shape, np.nan if field.name in ("ids", "texts") else known.get(field.name, np.nan), kind
        )
    columns |= {"norms": np.asarray(norms, float), "positions": np.arange(count) % (count // steps)}
    columns["texts"] = np.fromiter(known.pop("texts", [None] * count), object)
    columns["ids"] = known.get("ids", np.zeros(count, int))
    columns["groups"] = known.get("groups", np.full(count, -1))
    coverage, yes = Coverage(1, {}, {}, frozenset()), np.ones(steps, bool)
    facts = [StepFacts(step, coverage, has_ids="ids" in known, is_supervised=is_supervised) for step in range(steps)]
    sizes = np.full(steps, count // steps)
    noise = NoiseSamples(ones, ones, yes, [None] * steps, ~yes, sizes, np.zeros(steps))
    by_step = yes, ~yes, ones[:, 0], ones, ones[:, 1:], ones[:, 1:] > 0
    return StepTable(0, LAYERS, facts, Segments(sizes), ExampleColumns(**columns), *by_step, noise)
