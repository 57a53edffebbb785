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
from lightning_pergrad.statistics.step_table import build_table
from tests.dashboard.browser import Tab, chromium, tensorboard

BATCH, INTERVAL, SAMPLES = 1024, 50, 1_281_167


def write(folder, steps):
    def block():
        return nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)))

    def jittered(values):
        return values * random.uniform(0.5, 1.5, values.shape)

    model, random = nn.Sequential(*(block() for _ in range(50))), np.random.default_rng(0)
    batch = x, y, _ = torch.randn(BATCH, 4), torch.randint(4, (BATCH,)), torch.arange(BATCH)
    with Monitor(model, folder, strict=True, sample_id=2) as monitor:
        with monitor.capture(batch):
            for layers in model:
                x = x + layers(x)
            monitor.watch(nn.functional.cross_entropy(x, y)).backward()
        monitor.step()
        run, queued = monitor._run, []
        real = build_table([monitor.last._joined] * INTERVAL)
        run.steps.drain = lambda timeout=None: [queued.pop()] if queued else []
        for start in range(0, steps, INTERVAL):
            # Log-normal norms, of which about 3 in 10,000 are flagged.
            norms = random.lognormal(size=INTERVAL * BATCH) / (1 + start / 5000) ** 0.5
            ids = random.integers(SAMPLES, size=len(norms))
            examples = dataclasses.replace(
                real.examples, norms=norms * real.examples.norms.mean(), losses=norms, ids=ids
            )
            facts = [each._replace(step=start + k, own=None) for k, each in enumerate(real.facts)]
            noise = real.noise._replace(variances=jittered(real.noise.variances), signals=jittered(real.noise.signals))
            layers = {"sq_norms": jittered(real.sq_norms), "variances": jittered(real.variances)}
            queued.append(dataclasses.replace(real, facts=facts, examples=examples, noise=noise, **layers))
            run.report()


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
