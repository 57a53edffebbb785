"""Runs the tests that need a GPU, and then times full-size models on it in bf16. It needs no network.

    pip install -e '.[dev,benchmarks]' && make gpu-check

To try this script without a GPU: python -m tests.pretend_cuda -m benchmarks.gpu --rehearse --no-tests --compiled
"""

import argparse
import copy
import functools
import logging
import statistics
import subprocess
import sys
import tempfile
import time
import warnings

import lightning as L
import torch
from torch.utils.data import DataLoader

from benchmarks import contenders, trial
from benchmarks.images import print_table
from benchmarks.published import FULL_SIZE
from benchmarks.workloads import loss
from lightning_pergrad import PerGradCallback
from lightning_pergrad.cli.cost import measure_cost

_STEPS, _TURNS = 8, 3


def error(model, x, y):
    """The largest relative error of three examples' norms, against a backward pass for each in single precision."""
    model.eval()  # Batch norm would couple the examples.
    step = contenders.ours(model, functools.partial(torch.autocast, x.device.type, torch.bfloat16))
    norms, chosen = [step(x, y) for _ in range(3)][-1], [0, 1, len(x) - 1]
    model.zero_grad()
    eager = getattr(model, "_orig_mod", model)
    grads = (torch.autograd.grad(loss(eager(x[[k]]), y[[k]]), list(model.parameters())) for k in chosen)
    want = torch.stack([torch.nn.utils.get_total_norm(grad) for grad in grads])
    model.train()
    return [f"{float((norms[chosen] / want - 1).abs().max()):.1%}"]


def launches(step):
    """The number of kernels in a step, and the seconds for which they keep the device busy."""
    with torch.profiler.profile() as profile:
        trial.seconds(step, torch.accelerator.current_accelerator() or "cpu")
    events = [event for event in profile.events() if event.device_type.name != "CPU" and not event.is_user_annotation]
    return max(1, len(events)), max(1e-9, 1e-6 * sum(event.device_time for event in events))


def in_a_loop(model, x, y):
    """The host runs ahead of the device within a turn, as it does in training."""
    steps = [trial.in_a_loop(name, model, x, y, "bf16-mixed", None, fused=True) for name in (None, "capture")]

    def turn(step):
        return trial.seconds(lambda: [step() for _ in range(_STEPS)], x.device) / _STEPS

    plain, ours = map(statistics.median, zip(*[list(map(turn, steps)) for _ in range(1 + _TURNS)][1:], strict=True))
    (count, busy), (our_count, our_busy) = map(launches, steps)
    return f"{1000 * plain:.1f} ms", *(f"{ratio:.2f}" for ratio in (ours / plain, our_busy / busy, our_count / count))


def in_a_trainer(model, x, y):
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            accelerator=x.device.type,
            devices=1,
            precision="bf16-mixed",
            max_epochs=-1,
            log_every_n_steps=2 * _STEPS,
            default_root_dir=folder,
            callbacks=[PerGradCallback(strict=True)],
            **trial.QUIET,
        )
        batches = DataLoader([(x, y)] * 1000, batch_size=None)
        cost = measure_cost(trainer, trial.Task(model, fused=True), batches)
    return f"{cost.time:.2f}", f"{cost.memory or torch.nan:.2f}"


COLUMNS = {
    error: ["error"],
    in_a_loop: ["plain step", "`capture`", "its device time", "its kernels"],
    in_a_trainer: ["callback", "its memory"],
}


def row(name, device, full, compiled=False):
    torch.manual_seed(0)
    with torch.device(device):
        model, x, y = FULL_SIZE[name](full, depth=4) if compiled else FULL_SIZE[name](full)
    cells, start = [f"{name}, 4 layers, compiled" if compiled else name], time.monotonic()
    for measure, columns in COLUMNS.items():
        if compiled and measure is in_a_loop:
            cells += [""] * len(columns)
            continue
        try:
            cells += measure(torch.compile(copy.deepcopy(model)) if compiled else copy.deepcopy(model), x, y)
        except Exception as failure:
            logging.exception(name)
            cells += [f"failed ({type(failure).__name__})"] * len(columns)
    print(*cells, f"in {time.monotonic() - start:.0f} s", sep=", ", file=sys.stderr, flush=True)
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="*", default=list(FULL_SIZE), choices=list(FULL_SIZE))
    parser.add_argument("--compiled", nargs="*", default=["GPT-2 small"], choices=["GPT-2 small", "BERT-base"])
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--rehearse", action="store_true", help="use narrow models, on a CPU if there is no GPU")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("there is no CUDA device")
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short"]
    failed = not options.no_tests and subprocess.run(tests).returncode
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    place = device, not options.rehearse
    rows = [row(name, *place) for name in options.models]
    rows += [row(name, *place, compiled=True) for name in options.compiled]
    hardware = torch.cuda.get_device_name() if device == "cuda" else "a CPU"
    hardware = f"narrow models on {hardware}" if options.rehearse else hardware
    outcome = "were not run" if options.no_tests else "FAILED" if failed else "passed"
    print(f"\ntorch {torch.__version__}, {hardware}, bf16. The tests {outcome}.\n")
    print_table(["model", *(column for columns in COLUMNS.values() for column in columns)], rows)
    sys.exit(bool(failed) or any("failed" in cell for cells in rows for cell in cells))


if __name__ == "__main__":
    main()
