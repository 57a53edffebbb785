"""Figures by source: how true the cosines are, what they cost, and how often the example names its conflicting source.

python -m benchmarks.sources [cosines] [cost] [conflict]
"""

import contextlib
import copy
import io
import logging
import sys
import tempfile
import time
import warnings
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import faults
from benchmarks.contenders import loss
from benchmarks.images import load, print_table
from benchmarks.published import NARROW
from lightning_pergrad import Monitor
from lightning_pergrad.run.sketching import SketchSchedule
from lightning_pergrad.run.trails import TrailMaker


def cosines():
    """Two clean sources, one of rotated images and one with other labels, under a partly trained MLP."""
    rows = []
    for seed in range(3):
        torch.manual_seed(seed)
        (x, y), model = load("fashion", 8000), faults.network("mlp")
        x, y, source = x.clone(), y.clone(), torch.multinomial(torch.tensor([0.4, 0.3, 0.2, 0.1]), len(y), True)
        x[source == 2], y[source == 3] = x[source == 2].rot90(1, (2, 3)), faults.LOOKALIKES[y[source == 3]]
        optimizer = torch.optim.Adam(model.parameters())
        for at in torch.randint(len(y), (100, 64)):
            F.cross_entropy(model(x[at]), y[at]).backward()
            optimizer.step(), optimizer.zero_grad()
        losses = (F.cross_entropy(model(x[source == k]), y[source == k]) for k in range(4))
        grads = [nn.utils.parameters_to_vector(torch.autograd.grad(each, model.parameters())) for each in losses]
        units = F.normalize(torch.stack(grads))
        with Monitor(model, group=2, strict=True) as monitor:
            for at in torch.randint(len(y), (250, 64)):
                with monitor.capture(batch := (x[at], y[at], source[at])):
                    monitor.watch(F.cross_entropy(model(batch[0]), batch[1])).backward()
                monitor.step(), model.zero_grad()
            errors = np.abs(monitor.group_cosines().to_numpy() - (units @ units.T).numpy())[np.triu_indices(4, 1)]
        rows.append(
            [seed, f"{np.isfinite(errors).sum()} of 6", f"{np.nanmean(errors):.2f}", f"{np.nanmax(errors):.2f}"]
        )
    return ["seed", "cosines given", "mean error", "largest"], rows


def nothing(*_):
    return None


def stepper(model, x, y, patch=None, **settings):
    model = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-8, fused=True)
    monitor, batch = Monitor(model, strict=True, **settings), (x, y, torch.arange(len(x)) % 2)

    def step(is_measured=True):
        with patch or contextlib.nullcontext():
            start = time.perf_counter()
            with monitor.capture(batch) if is_measured else contextlib.nullcontext():
                (monitor.watch if is_measured else torch.clone)(loss(model(x), y)).backward()
            optimizer.step(), is_measured and monitor.step(), optimizer.zero_grad()
            return time.perf_counter() - start

    return step


def cost():
    """What each adds, in plain steps of the host-bound models. Five ways take turns."""
    rows = []
    for name in ("GPT-2", "BERT", "ResNet-50"):
        model, x, y = NARROW[name]()
        plain = stepper(model, x, y)
        ways = [
            lambda plain=plain: plain(False),
            stepper(model, x, y, mock.patch.object(TrailMaker, "sample", nothing)),
            stepper(model, x, y),
            stepper(model, x, y, mock.patch.object(SketchSchedule, "projection", nothing), group=2),
            stepper(model, x, y, group=2),
        ]
        base, *others = np.median([[way() for way in ways] for _ in range(160)][10:], 0)
        trail, figures, sketches = np.diff(others) / base
        rows.append([name, f"{trail:.2f}" if name == "ResNet-50" else "", f"{figures:.2f}", f"{sketches:.2f}"])
    return ["model", "successive steps", "figures by source", "a step that sketches"], rows


def conflict():
    from examples import mixture

    rows = []
    for seed in range(10):
        said = io.StringIO()
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(said):
            losses = mixture.main(seed=seed).groups().set_index("group")["loss"]
        is_named = any("'scraped'" in line and "pulls against" in line for line in said.getvalue().splitlines())
        rows.append([seed, is_named, f"{losses['scraped'] / losses.drop('scraped').mean():.2f}"])
        print(*rows[-1], file=sys.stderr)
    return ["seed", "named as pulling against the rest", "its loss over the others'"], rows


def main():
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    for name in sys.argv[1:] or ("cosines", "cost", "conflict"):
        with contextlib.redirect_stdout(io.StringIO()):
            table = {"cosines": cosines, "cost": cost, "conflict": conflict}[name]()
        print_table(*table)


if __name__ == "__main__":
    main()
