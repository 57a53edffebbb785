"""The callback on every step of a model that Inductor has compiled, as ratios to the same Trainer without it.

python -m benchmarks.compiled
"""

import argparse
import copy
import functools
import logging
import statistics
import time
import warnings

import torch
from torch._inductor.utils import fresh_cache

from benchmarks import published, trial
from benchmarks.images import print_table
from benchmarks.workloads import WORKLOADS

_CPU, _INTERVAL, _WARM_UP = torch.device("cpu"), 50, 4
HOST_BOUND = {name: functools.partial(published.NARROW[name], depth=4) for name in ("GPT-2", "Llama", "BERT")}
MODELS = HOST_BOUND | {name: WORKLOADS[name] for name in ("finetune", "pretrain")}


def first_step(contender, model, x, y, cold):
    """A function that takes a step, and the seconds of the first."""
    step = trial.in_a_trainer(contender, model, x, y, "32-true", _INTERVAL, compiled=True, fused=True)
    start = time.perf_counter()
    with fresh_cache(delete=False) if cold else torch.enable_grad():
        trial.check(step, model, x, y, "32-true") if contender else step()
    return step, time.perf_counter() - start


def row(name, cold):
    torch.manual_seed(0)
    torch.set_num_threads(1 if name in HOST_BOUND else 2)
    model, x, y = MODELS[name]()
    model.twin = [copy.deepcopy(model)]
    models = copy.deepcopy(model), model
    steps, firsts = zip(
        *(first_step(c, m, x, y, cold) for c, m in zip((None, "compiled"), models, strict=True)), strict=True
    )
    rounds = 4 * _INTERVAL if name in HOST_BOUND else 10
    pairs = [[trial.seconds(step, _CPU) for step in steps] for _ in range(_WARM_UP + rounds)][_WARM_UP:]
    peaks = [trial.peak_bytes(step, model, _CPU, 1) for step in steps]
    ratios = trial.ratios(pairs, in_total=name in HOST_BOUND)[0], peaks[1] / peaks[0]
    compiling = f"{firsts[0]:.0f} s, {firsts[1] / firsts[0]:.2f}" if cold else ""
    return [name, f"{1000 * statistics.median(a for a, _ in pairs):.1f} ms", *(f"{r:.2f}" for r in ratios), compiling]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--warm", action="store_true", help="use the compiler's caches, and do not time it")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.compile(torch.sin)(torch.ones(64))  # The compiler's own start is in neither time.
    rows = [row(name, not options.warm) for name in options.models]
    print(f"\ntorch {torch.__version__}, Inductor on a CPU.\n")
    print_table(["model", "compiled step", "time", "peak memory", "first step: plain, ratio"], rows)
    trial.leave()


if __name__ == "__main__":
    main()
