"""What a step costs the host, which on a GPU is what it costs: time and kernels, as ratios to the plain step's.

python -m benchmarks.host
"""

import argparse
import contextlib
import copy
import dataclasses
import logging
import math
import random
import re
import statistics
import warnings
from unittest import mock

import torch

from benchmarks import trial
from benchmarks.images import print_table
from benchmarks.published import NARROW, REAL_SHAPES
from lightning_pergrad.backward import accumulator, fusion
from lightning_pergrad.factors import Outer, costs

_CPU = torch.device("cpu")
_ROUNDS, _WARM_UP = 200, 8
#: Operators that launch nothing have one of these in their names.
_NO_KERNEL = re.compile(
    "view|reshape|transpose|permute|expand|slice|select|squeeze|detach|alias|empty|as_strided|split|unbind|narrow|"
    "flatten|resolve|lift|item|result_type|movedim|mT|unfold|chunk|contiguous|numpy_T|::t$|::to$"
)


def kernels(step):
    """Counts the operators that compute or copy, unless another such encloses them. Each is a launch or more."""

    def launches(event):
        return event.name.startswith("aten::") and not _NO_KERNEL.search(event.name)

    def count(event):
        return 1 if launches(event) else sum(map(count, event.cpu_children))

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    return sum(count(event) for event in profile.events() if event.cpu_parent is None)


@contextlib.contextmanager
def as_at_real_width(name, x):
    """Choose methods, groups and fusion as a GPU without Triton would for the real size, in half precision."""
    size, positions, width = REAL_SHAPES[name]
    shrunk = len(x) * (x.shape[1] if x.ndim == 2 else 10) * 16 * 4 / (size * positions * width * 2)
    rates, sizes = dataclasses.replace(costs.H100, waiting=int(costs.H100.waiting * shrunk)), Outer.sizes
    is_worth_joining = fusion.is_worth_joining

    def real_sizes(factor):
        height, columns = (side * width // 16 for side in (factor.height, factor.width))
        count = sizes(factor).size * size // len(x)
        return costs.Product(rates, 2, count, positions, height, columns, height + columns)

    def is_worth_joining_at_real_width(layout, count, weight):
        shape, _, device = layout
        rows = size if math.prod(shape[:-1]) == count else size * positions
        real = rows, shape[-1] * width // 16
        return is_worth_joining((real, torch.bfloat16, device), size, weight * (width // 16) ** 2)

    with (
        mock.patch.object(costs, "CPU", rates),
        mock.patch.object(accumulator, "_SPARE_BYTES", accumulator._SPARE_BYTES * shrunk),
        mock.patch.object(Outer, "sizes", real_sizes),
        mock.patch.object(fusion, "is_worth_joining", is_worth_joining_at_real_width),
    ):
        yield


def batches_of_new_lengths(x, y):
    lengths = random.Random(0).sample(range(4, 44), 40)
    for length in lengths:
        tokens = torch.randint(1, int(x.max()), (len(x), length))
        yield tokens, tokens if y.ndim > 1 else y


def race(name, contender, new_lengths=False):
    """The plain step's seconds, and the contender's time and kernels over the plain step's."""
    torch.manual_seed(0)
    model, x, y = NARROW[name]()
    if contender in trial.TRAINERS:
        compiled = trial.TRAINERS[contender][1]
        steps = [
            trial.in_a_trainer(c, copy.deepcopy(model), x, y, "32-true", 50, compiled, fused=True)
            for c in (None, contender)
        ]
    else:
        steps = [trial.in_a_loop(c, copy.deepcopy(model), x, y, "32-true", None, fused=True) for c in (None, contender)]
    batches = list(batches_of_new_lengths(x, y)) if new_lengths else [()] * (_WARM_UP + _ROUNDS)
    pairs = [[trial.seconds(lambda s=s, b=b: s(*b), _CPU) for s in steps] for b in batches]
    time = trial.ratios(pairs[_WARM_UP:], in_total=contender in trial.TRAINERS)[0]
    return statistics.median(plain for plain, _ in pairs), time, kernels(steps[1]) / kernels(steps[0])


def cell(name, column):
    if (column == "new lengths" and name not in ("GPT-2", "Llama", "BERT")) or (
        column == "real widths" and name not in REAL_SHAPES
    ):
        return None, ""
    try:
        with as_at_real_width(name, NARROW[name]()[1]) if column == "real widths" else contextlib.nullcontext():
            contender = "capture" if column in ("new lengths", "real widths") else column
            seconds, time, launches = race(name, contender, new_lengths=column == "new lengths")
    except Exception as error:
        return None, f"failed ({type(error).__name__})"
    return seconds, f"{time:.2f}" if column == "new lengths" else f"{time:.2f}, {launches:.2f}"


def main():
    columns = ["capture", "callback", "new lengths", "real widths", "opacus-ghost"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", default=list(NARROW), choices=list(NARROW))
    parser.add_argument("--columns", nargs="+", default=columns, choices=[*columns, *trial.TRAINERS])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    rows = []
    for name in options.models:
        seconds, cells = zip(*(cell(name, column) for column in options.columns), strict=True)
        rows.append([name, f"{1000 * seconds[0]:.0f} ms" if seconds[0] else "", *cells])
    print(f"\ntorch {torch.__version__}, one CPU thread. Time, kernels.\n")
    print_table(["model", "plain step", *options.columns], rows)
    trial.leave()


if __name__ == "__main__":
    main()
