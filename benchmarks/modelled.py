"""A step's arithmetic, time and memory at full size, modelled for an H100, as ratios to the plain step's.

python -m benchmarks.modelled

Nothing is measured. The step runs on the meta device, and each operator is given the time that `factors.costs` gives
for its arithmetic and memory traffic. Our Triton kernels also pay for their padding and for idle multiprocessors,
while the library's are taken to be perfect.
"""

import argparse
import contextlib
import dataclasses
import math
import warnings
import weakref
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.flop_counter import flop_registry

from benchmarks import published
from benchmarks.images import print_table
from benchmarks.workloads import loss
from lightning_pergrad import capture
from lightning_pergrad.factors import costs

aten = torch.ops.aten
MODELS = {"GPT-2 small": published.gpt2, "Llama 1B": published.llama} | published.FULL_SIZE
_NO_WORK = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided, aten._unsafe_view}
#: These read only what they pick from their first argument.
_LOOKUPS = {aten.embedding, aten.gather, aten.index, aten.index_select, aten.nll_loss_forward, aten.nll_loss_backward}
#: On a GPU these keep the channels last, which the meta device does not know.
_KEEP_LAYOUT = {aten.convolution, aten.convolution_backward, aten.native_batch_norm, aten.native_batch_norm_backward}
_PUBLISHED = dataclasses.replace(costs.H100, launch=0)


def channels_last(value):
    is_map = isinstance(value, torch.Tensor) and value.ndim == 4
    return value.contiguous(memory_format=torch.channels_last) if is_map else value


def traffic(values):
    """The bytes of the tensors among `values`. A broadcast element is read once."""
    tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


class Ledger(TorchDispatchMode):
    """Adds up what the operators cost, and follows the memory that they allocate."""

    def __init__(self, weights, is_causal):
        super().__init__()
        #: Without and with the time that even the smallest kernel takes.
        self.multiply_adds = self.seconds = self.launched_seconds = 0
        self.live = self.peak = traffic(weights)
        self._is_causal, self._storages = is_causal, {id(weight.untyped_storage()) for weight in weights}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, operator = func(*args, **(kwargs or {})), func.overloadpacket
        if operator in _KEEP_LAYOUT:
            result = tree_map(channels_last, result)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not func.is_view:
                self._allocate(tensor.untyped_storage())
        if not (func.is_view or operator in _NO_WORK):
            work = self._arithmetic(operator, args, kwargs or {}, result)
            self._add(work, work, traffic((args[operator in _LOOKUPS :], result)))
        return result

    def _add(self, multiply_adds, paid_for, nbytes):
        self.multiply_adds += multiply_adds
        self.seconds += _PUBLISHED.seconds(paid_for, nbytes)
        self.launched_seconds += costs.H100.seconds(paid_for, nbytes)

    def _arithmetic(self, operator, args, kwargs, result):
        if operator not in flop_registry:
            return 0
        operands = args[:2] if operator is aten.bmm else args
        work = flop_registry[operator](*operands, **kwargs, out_val=result) / 2
        return work / 2 if self._is_causal and "attention" in str(operator) else work

    def _allocate(self, storage):
        if id(storage) not in self._storages:
            self._storages.add(id(storage))
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._free, id(storage), storage.nbytes())

    def _free(self, storage, nbytes):
        self._storages.remove(storage)
        self.live -= nbytes

    def launch(self, kernel, grid, *arguments, **_):
        """Takes the place of running one of our kernels."""
        given, programs = dict(zip(kernel.arg_names, arguments, strict=True)), math.prod(grid)
        done = work = 0
        if kernel.__name__ == "formed_kernel":
            tiles = costs.Tiling(given["M"], given["N"], given["K"], given["run"])
            work = tiles.work(programs, given["positions"], given["SUMMED"])
            done = given["size"] * given["positions"] * given["height"] * given["width"] * grid[1]
        elif kernel.__name__ == "gram_kernel":
            depth = given["height"] + given["width"]
            work = costs.in_waves(programs) * costs.tile_cost(given["M"], given["M"]) * depth
            done = programs * given["M"] ** 2 * depth
        self._add(done, work, traffic(arguments))


def flash_attention(query, key, value, *_, **__):
    """What a GPU runs. The meta device would write every score to memory, and so flatter our ratios."""
    key, value = (side.repeat_interleave(query.shape[1] // side.shape[1], 1) for side in (key, value))
    return aten._scaled_dot_product_flash_attention(query, key, value)[0]


@contextlib.contextmanager
def with_our_kernels(ledger):
    with (
        mock.patch.object(torch.Tensor, "is_cuda", property(lambda tensor: tensor.is_meta)),
        mock.patch("lightning_pergrad.factors.triton_kernels._launch", ledger.launch),
    ):
        yield


@contextlib.contextmanager
def unfused(ledger):
    torch.use_deterministic_algorithms(True)
    try:
        with with_our_kernels(ledger):
            yield
    finally:
        torch.use_deterministic_algorithms(False)


_FIGURES = "multiply_adds", "seconds", "launched_seconds", "peak"
COLUMNS = {"Triton": with_our_kernels, "torch's products": contextlib.nullcontext, "deterministic": unfused}


def model_step(model, x, y, setting=None):
    """The ledger of one forward and backward pass, which is measured if there is a `setting`."""
    model.zero_grad()
    ledger = Ledger([*model.parameters(), *model.buffers()], is_causal=y.ndim > 1)
    with ledger, mock.patch.object(F, "scaled_dot_product_attention", flash_attention):
        if setting is None:
            loss(model(x), y).backward()
        else:
            with setting(ledger), capture(model, (x, y)) as step:
                step.backward(loss(model(x), y))
            assert not step.uncovered, step.uncovered
    return ledger


def build(name, length=None):
    with torch.device("meta"):
        model, x, y = MODELS[name](full=True)
        if x.ndim == 2:
            x = x.new_zeros(x.numel() // length, length) if length else x
            y = x.clone() if y.ndim > 1 else x[:, 0].clone()
            # A ready mask spares the model from reading values.
            model.options["attention_mask"] = torch.ones(len(x), 1, x.shape[1], x.shape[1], dtype=torch.bool)
    return model.train().bfloat16(), x if x.ndim == 2 else x.bfloat16(), y


def row(name, length):
    model, x, y = build(name, length)
    plain = model_step(model, x, y)
    cells = [f"{name}, {' × '.join(map(str, x.shape[: 2 if x.ndim == 2 else 1]))}", f"{1000 * plain.seconds:.0f} ms"]
    for setting in COLUMNS.values():
        *_, last = [model_step(model, x, y, setting) for _ in range(3)]
        ratios = (getattr(last, name) / getattr(plain, name) for name in _FIGURES)
        cells.append("{:.2f}, {:.2f} ({:.2f}), {:.2f}".format(*ratios))
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--length", type=int, help="cut the language models' tokens into sequences of this length")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = [row(name, options.length) for name in options.models]
    print("\nModelled for an H100 in bf16. Arithmetic, time (with launches), peak memory.\n")
    print_table(["model", "plain step", *COLUMNS], rows)


if __name__ == "__main__":
    main()
