"""What a run of 100,000 steps, 300 layers and batch 1,024 adds to the logs, and how soon the tab opens it.

Training such a run is not the point, so one real step is repeated with random norms, losses and ids, through the real
tracking and logging. python -m benchmarks.dashboard [STEPS]
"""

import dataclasses
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from lightning_pergrad import Monitor
from tests.dashboard.browser import Tab, chromium, tensorboard

BATCH, SAMPLES = 1024, 1_281_167


def write(folder, steps):
    def block():
        return nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)))

    model, random = nn.Sequential(*(block() for _ in range(50))), np.random.default_rng(0)
    batch = x, y, _ = torch.randn(BATCH, 4), torch.randint(4, (BATCH,)), torch.arange(BATCH)
    with Monitor(model, folder, strict=True, sample_id=2) as monitor:
        with monitor.capture(batch):
            for layers in model:
                x = x + layers(x)
            monitor.watch(nn.functional.cross_entropy(x, y)).backward()
        monitor.step()
        reports = monitor._run.reports
        real = reports.digest().backlog[0][0]
        queued = []
        reports.steps.drain = lambda timeout=None: [queued.pop(0) for _ in range(len(queued))]
        for step in range(1, steps):
            # Log-normal norms, of which about 3 in 10,000 are flagged.
            norms, ids = random.lognormal(size=BATCH) / (1 + step / 5000) ** 0.5, random.integers(SAMPLES, size=BATCH)
            drawn = {"norms": norms * real.norms.mean(), "losses": norms, "ids": ids, "all_ids": ids, "own": None}
            for name in ("layer_sq_norms", "layer_variances", "layer_signals", "variance", "signal"):
                drawn[name] = getattr(real, name) * random.uniform(0.5, 1.5, np.shape(getattr(real, name)))
            queued.append(dataclasses.replace(real, serial=step << 16, step=step, **drawn))
            if step % 50 == 49:
                reports.report()


def time_the_tab(folder):
    with tensorboard(folder) as address, chromium() as browser:
        time.sleep(10)  # TensorBoard itself reads the event file first.
        tab = Tab(browser, address)
        tab.page.locator("iframe[src*=pergrad]").wait_for()
        for name, act, drawn in [
            ("Overview", lambda: None, ".chart canvas"),
            ("Layers", lambda: tab.show("Layers"), ".map canvas"),
            ("Step", lambda: tab.show("Step"), ".detail"),
            ("Samples", lambda: tab.show("Samples"), ".tile"),
            ("The first search", lambda: tab.field("Search samples").fill("12"), "td.sample"),
        ]:
            start = time.perf_counter()
            act()
            tab(drawn).first.wait_for()
            print(f"{name}: {time.perf_counter() - start:.1f} s")


def main(steps=100_000):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "long"), int(steps))
        sizes = {path.name: path.stat().st_size / 1e6 for path in Path(folder).rglob("*") if path.is_file()}
        print(f"{sum(sizes.values()):.0f} MB:", ", ".join(f"{name[:12]} {size:.1f}" for name, size in sizes.items()))
        time_the_tab(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
