"""Steps between a parameter and the batch, through which a factor passes without losing its form.

A transpose, a cast or a slice of a weight involves no example. Each function here takes the factor of such a step's
output to the factor of its input, or returns `None` to have the step's own backward applied to dense gradients.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lightning_pergrad.base import deepspeed_internals
from lightning_pergrad.factors import Dense, Factor, Placed, Scaled, Scattered, Summed, permute
from lightning_pergrad.factors.factor import wide_dtype
from lightning_pergrad.rules.embedding import without_padding
from lightning_pergrad.rules.use import saved_value


@dataclass(frozen=True)
class Link:
    """One path through a batch-free node, from one of its outputs back to one of its inputs."""

    node: Any
    output: int
    output_shape: tuple[int, ...]
    index: int
    shape: tuple[int, ...]

    def saved(self, name: str) -> Any:
        return saved_value(self.node, name)

    @property
    def broadcasts(self) -> bool:
        return math.prod(self.shape) != math.prod(self.output_shape)


Chain = Callable[[Link, Factor], Factor | None]
CHAINS: dict[str, Chain] = {}


def chain(names: str) -> Callable[[Chain], Chain]:
    """Register a function for the nodes in a space-separated list."""

    def register(function: Chain) -> Chain:
        CHAINS.update(dict.fromkeys(names.split(), function))
        return function

    return register


#: These leave a flat gradient as it is, and the first few also its shape. A plan routes factors past them.
SAME_SHAPE = frozenset({"ToCopyBackward0", "AliasBackward0", "CloneBackward0", "AddBackward1", "SubBackward1"})
SAME_SHAPE |= deepspeed_internals.MARKERS
RESHAPES = frozenset(
    {"ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0", "UnsqueezeBackward0"}
    | {"SqueezeBackward0", "SqueezeBackward1", "SqueezeBackward2"}
)


@chain(" ".join(SAME_SHAPE | RESHAPES | {"ExpandBackward0", "RepeatBackward0"}))
def _unchanged(link: Link, factor: Factor) -> Factor | None:
    return None if link.broadcasts else factor


@chain("torch::autograd::CopyBackwards")
def _copied(link: Link, factor: Factor) -> Factor | None:
    return _unchanged(link, factor) if link.index else None


@chain("AddBackward0 SubBackward0")
def _added(link: Link, factor: Factor) -> Factor | None:
    if link.broadcasts:
        return None
    scale = (-1 if link.node.name() == "SubBackward0" else 1) * link.saved("alpha") if link.index else 1
    return factor if scale == 1 else Scaled(factor, scale)


@chain("MulBackward0 MulBackward1 DivBackward0 DivBackward1")
def _scaled(link: Link, factor: Factor) -> Factor | None:
    divides = link.node.name().startswith("Div")
    if link.broadcasts or (divides and link.index):
        return None
    scale = link.saved("self" if link.index else "other")
    if isinstance(scale, torch.Tensor):
        if scale.numel() > 1:
            return None
        # A Python number is saved as a tensor that only arithmetic takes for one.
        scale = (torch.ones((), dtype=wide_dtype(scale), device=factor.device) * scale).reshape(())
    return Scaled(factor, 1 / scale if divides else scale)


@chain("TBackward0")
def _transposed_matrix(link: Link, factor: Factor) -> Factor:
    return permute(factor, link.output_shape, range(len(link.shape))[::-1])


@chain("TransposeBackward0")
def _transposed(link: Link, factor: Factor) -> Factor:
    order, a, b = list(range(len(link.shape))), link.saved("dim0"), link.saved("dim1")
    if order:
        order[a], order[b] = order[b], order[a]
    return permute(factor, link.output_shape, order)


@chain("PermuteBackward0")
def _permuted(link: Link, factor: Factor) -> Factor:
    dims = [dim % len(link.shape) for dim in link.saved("dims")]
    return permute(factor, link.output_shape, sorted(range(len(dims)), key=dims.__getitem__))


def _placed(link: Link, factor: Factor, start: int | None, length: int | None = None, step: int = 1) -> Factor:
    """A symbolic length stays one, even if it is the whole at present."""
    dim = link.saved("dim") % len(link.shape)
    length, whole = link.output_shape[dim] if length is None else length, link.shape[dim]
    if type(length) is type(whole) is int and length == whole:
        return factor
    start = 0 if start is None else start if start >= 0 else max(0, start + whole)
    return Placed(factor, link.shape, dim, slice(start, start + length * step, step))


@chain("SliceBackward0")
def _sliced(link: Link, factor: Factor) -> Factor:
    return _placed(link, factor, link.saved("start"), step=link.saved("step"))


@chain("SelectBackward0 UnbindBackward0")
def _selected(link: Link, factor: Factor) -> Factor:
    return _placed(link, factor, link.saved("index") if link.node.name() == "SelectBackward0" else link.output, 1)


@chain("SplitBackward0 SplitWithSizesBackward0")
def _split(link: Link, factor: Factor) -> Factor:
    even = link.node.name() == "SplitBackward0"
    sizes = itertools.repeat(link.saved("split_size")) if even else link.saved("split_sizes")
    start = sum(itertools.islice(sizes, link.output))
    return _placed(link, factor, start)


@chain("EmbeddingBackward0")
def _looked_up(link: Link, factor: Factor) -> Factor | None:
    """Every example reads the same rows, as of a table of positions."""
    if link.saved("scale_grad_by_freq") or not isinstance(factor, Dense | Summed):
        return None
    rows = link.saved("indices").reshape(1, -1).expand(factor.size, -1)
    values = factor.dense(slice(None)).unflatten(1, (-1, link.shape[1]))
    return Scattered(rows, without_padding(rows, values, link.saved("padding_idx")), link.shape[0])
