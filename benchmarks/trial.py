"""One contender against the plain step on one workload, taking turns in this process."""

import contextlib
import copy
import functools
import itertools
import os
import statistics
import sys
import tempfile
import time

import lightning as L
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader, Subset, TensorDataset

from benchmarks import contenders
from benchmarks.workloads import loss
from lightning_pergrad import PerGradCallback

#: For each way of running the callback: its arguments, and whether the model is compiled.
TRAINERS = {
    "callback": ({}, False),
    "unmeasured": ({"every_n_steps": 10**9}, False),
    "compiled": ({}, True),
    "compiled-every-step": ({"every_n_steps": 1}, True),
}
DTYPES = {"32-true": None, "bf16-mixed": torch.bfloat16}
# Training on one batch would fit it, and denormal gradients would then slow a CPU down.
LR = 1e-8
WARM_UP = 2
#: The fewest steps over which the callback is timed, unless they are slow.
STEPS = 100
QUIET = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class WrongNorms(Exception):
    pass


def in_a_loop(contender, model, x, y, precision, _, fused=None):
    """A function that takes one whole step and returns its norms."""
    dtype = DTYPES[precision]
    autocast = functools.partial(torch.autocast, x.device.type, dtype) if dtype else contextlib.nullcontext
    gradients = contenders.LOOPS.get(contender, contenders.plain)(model, autocast)
    optimizer = torch.optim.AdamW(contenders.trained(model).values(), LR, fused=fused)

    def step(x=x, y=y):
        norms = gradients(x, y)
        optimizer.step()
        optimizer.zero_grad()
        return norms

    return step


class Task(L.LightningModule):
    def __init__(self, model, fused=None):
        super().__init__()
        self.model, self.fused = model, fused

    def training_step(self, batch):
        value = loss(self.model(batch[0]), batch[1])
        self.log("loss", value)
        return value

    def configure_optimizers(self):
        return torch.optim.AdamW(contenders.trained(self).values(), LR, fused=self.fused)


def in_a_trainer(contender, model, x, y, precision, interval, compiled=False, fused=None):
    """The same for a real Trainer, which runs as a coroutine so that it can take turns with another."""
    from greenlet import getcurrent, greenlet

    # An option without effect gives each Trainer graphs of its own, so that each pays for compiling them.
    options = {"comment_origin": bool(contender)}
    caller, folder = getcurrent(), tempfile.TemporaryDirectory()
    ours = [PerGradCallback(strict=True, **TRAINERS[contender][0])] if contender else []

    def hand_back(trainer, *_):
        trainer.optimizers[0].zero_grad()
        caller.switch()

    trainer = L.Trainer(
        accelerator=x.device.type,
        devices=1,
        precision=precision,
        max_epochs=-1,
        log_every_n_steps=interval,
        default_root_dir=folder.name,
        callbacks=[*ours, LambdaCallback(on_train_batch_end=hand_back)],
        **QUIET,
    )
    loader = DataLoader(Subset(TensorDataset(x.cpu(), y.cpu()), list(range(len(x))) * 200), len(x))
    fit = greenlet(
        lambda: (
            folder and trainer.fit(Task(torch.compile(model, options=options) if compiled else model, fused), loader)
        )
    )

    def step():
        fit.switch()
        return ours[0].last.norms if ours and ours[0].last and trainer.global_step == 1 else None

    return step


def check(step, model, x, y, precision):
    """Take the first step without dropout, and hold some of its norms against a backward pass for each."""
    rates = {layer: layer.p for layer in model.modules() if isinstance(layer, torch.nn.Dropout)}
    for layer in rates:
        layer.p = 0.0
    chosen, twin = [0, 1, len(x) - 1], model.twin[0].eval()
    grads = (torch.autograd.grad(loss(twin(x[[i]]), y[[i]]), list(contenders.trained(twin).values())) for i in chosen)
    want = torch.stack([sum(part.double().square().sum() for part in grad).sqrt() for grad in grads])
    twin.train()
    if (norms := step()) is not None:
        error = float((norms[chosen] / want - 1).abs().max()) if len(norms) == len(x) else torch.inf
        if not error < (5e-2 if DTYPES[precision] else 5e-3):
            raise WrongNorms(f"{error:.0%} off")
    for layer, rate in rates.items():
        layer.p = rate


def seconds(step, device):
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    step()
    synchronize()
    return time.perf_counter() - start


def peak_bytes(step, model, device, steps):
    """The weights and AdamW's state, plus the most that the allocator hands out on top during some steps."""
    resident = sum(p.nbytes * (3 if p.requires_grad else 1) for p in model.parameters())
    with torch.profiler.profile(profile_memory=True) as profile:
        for _ in range(steps):
            step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events = sorted((e for e in events if e.device_type().name.lower() == device.type), key=lambda e: e.start_ns())
    return resident + max(itertools.accumulate(event.nbytes() for event in events))


def ratios(pairs, in_total):
    """The second times over the first, and the quartiles of that.

    A median would hide the callback's logging steps and checks, so its ratio is that of the times `in_total`.
    """
    low, median, high = statistics.quantiles(b / a for a, b in pairs)
    plain, measured = map(sum, zip(*pairs, strict=True))
    return [measured / plain if in_total else median, low, high]


def leave():
    """End the process, whose Trainers are in the middle of a fit."""
    sys.stdout.flush()
    os._exit(0)


def run(build, contender, device, precision, budget):
    """Time for about `budget` seconds. Returns the plain step's cost, and the contender's as ratios to it."""
    torch.manual_seed(0)
    model, x, y = (item.to(device) for item in build())
    model.twin = [copy.deepcopy(model)]
    reference = in_a_loop(None, copy.deepcopy(model.twin[0]), x, y, precision, None)
    quick = (first := seconds(reference, x.device)) < 1 and min(first, seconds(reference, x.device)) < 0.1
    del reference
    # Slow steps log five times as often as the default, to have some logging steps in the time that there is.
    interval = (50 if quick else 10) if contender in TRAINERS else 1
    start = functools.partial(in_a_trainer, compiled=TRAINERS[contender][1]) if contender in TRAINERS else in_a_loop
    steps = start(None, model.twin[0], x, y, precision, interval), start(contender, model, x, y, precision, interval)
    check(steps[1], model, x, y, precision)
    steps[0]()

    pairs, deadline = [], time.monotonic() + budget
    least = (STEPS if quick else interval) if contender in TRAINERS else 9
    # Whole intervals are timed, so that each has its logging step.
    while time.monotonic() < deadline or len(pairs) < WARM_UP + least or (len(pairs) - WARM_UP) % interval:
        order = 1 if len(pairs) % 4 in (0, 3) else -1
        pairs.append([seconds(step, x.device) for step in steps[::order]][::order])
    peaks = [peak_bytes(step, model, x.device, max(20, interval) if quick else 1) for step in steps]
    plain = statistics.median(a for a, _ in pairs[WARM_UP:])
    return {
        "seconds": plain,
        "bytes": peaks[0],
        "time": ratios(pairs[WARM_UP:], in_total=contender in TRAINERS),
        "memory": peaks[1] / peaks[0],
    }
