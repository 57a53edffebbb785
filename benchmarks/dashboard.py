"""What a run of 100,000 steps, 300 layers and batch 1,024 adds to the logs, and how soon the tab opens it.

Training such a run is not the point, so its measurements are drawn at random and go through the real tracking and
logging. python -m benchmarks.dashboard
"""

import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from lightning_pergrad import Monitor
from lightning_pergrad.monitor.measurement import ByExample, ByLayer, Facts, Measurement
from lightning_pergrad.tracking.candidates import Excerpt
from lightning_pergrad.tracking.host_stats import Coverage
from tests.dashboard.browser import chromium, open_tab, tensorboard

STEPS, BATCH, SAMPLES = 100_000, 1024, 1_281_167


def write(folder):
    def block():
        return nn.ModuleDict({name: nn.Linear(1, 1) for name in ("norm1", "qkv", "out", "norm2", "up", "down")})

    model = nn.ModuleDict({"blocks": nn.ModuleList(block() for _ in range(50))})
    images, shares = torch.rand(BATCH, 3, 64, 64), torch.rand(300).mul(4).exp().softmax(0).pow(0.05)
    with Monitor(model, folder, strict=True) as monitor:
        books, layers = monitor._run.books, monitor._run.roster.layers
        for step in range(STEPS):
            # Log-normal norms, of which about 3 in 10,000 are flagged.
            sq_norms = torch.randn(BATCH).mul(2).exp() / (1 + step / 5000)
            examples, sums = torch.rand(len(ByExample), BATCH), torch.zeros(1, len(ByLayer), 300)
            examples[ByExample.SQ_SHARE], examples[ByExample.MASS], examples[ByExample.TARGETS] = sq_norms, 1, 1
            sums[0, ByLayer.MOMENT] = sq_norms.sum() * shares / shares.sum()
            sums[0, ByLayer.WHOLE] = sums[0, ByLayer.MOMENT] * (1 + 2 * torch.rand(300))
            facts = Facts(step, step, 0, layers, Coverage(600, {}, {}, ()), torch.float32, None)
            books.add(Measurement(facts, examples, sums, torch.randint(SAMPLES, (BATCH,))))
            excerpt = Excerpt.of(images, sq_norms.topk(2).indices, BATCH, 0)
            books.candidates.add(step, 0, excerpt, shares[:, None].expand(-1, BATCH), sq_norms, range(300))
            if step % 50 == 49:
                books.report()


def main():
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "long"))
        sizes = {path.name: path.stat().st_size / 1e6 for path in Path(folder).rglob("*") if path.is_file()}
        print(f"{sum(sizes.values()):.0f} MB:", ", ".join(f"{name[:12]} {size:.1f}" for name, size in sizes.items()))
        time_the_tab(folder)


def time_the_tab(folder):
    with tensorboard(folder) as address, chromium() as browser:
        time.sleep(10)  # TensorBoard itself reads the event file first.
        page, tab, _ = open_tab(browser, address)
        page.locator("iframe[src*=pergrad]").wait_for()
        for view, drawn in [
            (None, ".chart canvas"),
            ("Layers", ".map canvas"),
            ("Samples", "td.sample"),
            ("Step", ".spikes"),
        ]:
            start = time.perf_counter()
            if view:
                tab.locator("nav").get_by_role("button", name=view).click()
            tab.locator(drawn).first.wait_for()
            print(f"{view or 'Overview'}: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
