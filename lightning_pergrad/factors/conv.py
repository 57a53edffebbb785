"""The factor of a convolution's weight."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_pergrad.factors.devices import HALF, with_triton
from lightning_pergrad.factors.factor import Fusable, add_up, join, row_sq_norms, spans, widen
from lightning_pergrad.factors.outer import Outer, product


class ConvGeometry(NamedTuple):
    """The weight's shape and the arguments of an ordinary, not transposed, convolution."""

    weight: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


class Conv(Fusable):
    """`inputs` is `[B · F, C_in, *space]` and `grads` is `[B · F, C_out, *space]`, for `F` frames an example."""

    def __init__(self, inputs: Tensor, grads: Tensor, geometry: ConvGeometry, size: int) -> None:
        self.inputs, self.grads, self.geometry = inputs, grads, geometry
        self.size, self.frames = size, inputs.shape[0] // size
        self.numel, self.device = math.prod(geometry.weight), inputs.device

    def tensors(self) -> tuple[Tensor, ...]:
        return self.inputs, self.grads

    def _of(self, examples: slice) -> list[Tensor]:
        """The inputs and gradients of some examples, as `[n, F, C, *space]`."""
        return [side.unflatten(0, (self.size, self.frames))[examples] for side in self.tensors()]

    @property
    def _by_patches(self) -> bool:
        """The library's kernels for many groups are slow on a GPU and in half precision, unless they are depthwise."""
        return self.geometry.weight[1] > 1 and (not self.inputs.is_cpu or self.inputs.dtype in HALF)

    def _patches(self, examples: slice) -> Outer:
        """The convolution as a product with its unfolded input, whose columns are in the order of the weight's."""
        (inputs, grads), conv, rank = self._of(examples), self.geometry, len(self.geometry.stride)
        if any(conv.padding):
            inputs = F.pad(inputs.flatten(0, 1), _margins(conv.padding)).unflatten(0, inputs.shape[:2])
        for axis, (size, stride, gap) in enumerate(zip(conv.weight[2:], conv.stride, conv.dilation, strict=True)):
            inputs = inputs.unfold(3 + axis, (size - 1) * gap + 1, stride)[..., ::gap]
        count, groups = inputs.shape[0], conv.groups
        # From [n, F, G, C, *space, *kernel] to [n, G, F, *space, C, *kernel].
        patches = inputs.unflatten(2, (groups, -1)).movedim(3, 3 + rank).transpose(1, 2)
        grads = grads.unflatten(2, (groups, -1)).movedim(3, -1).transpose(1, 2).flatten(2, -2)
        return Outer(grads, patches.reshape(count, groups, grads.shape[2], -1))

    def _patch_chunks(self) -> list[slice]:
        patches = self.grads[: self.frames, :1].numel() * self.geometry.groups * math.prod(self.geometry.weight[1:])
        return spans(self.size, max(patches, self.numel), self.device)

    def chunks(self) -> list[slice]:
        return self._patch_chunks() if self._by_patches else super().chunks()

    def dense(self, examples: slice) -> Tensor:
        if self._by_patches:
            return self._patches(examples).dense(slice(None))
        # Give each example its own groups of channels, and the library's kernel keeps their gradients apart.
        sides = self._of(examples)
        inputs, grads = (side.transpose(0, 1).flatten(1, 2) for side in sides)
        gradient = self._weight_gradient(inputs, grads, len(sides[0]))
        return gradient.reshape(-1, self.numel)

    def total(self) -> Tensor:
        return self._weight_gradient(self.inputs, self.grads, 1).flatten()

    def _weight_gradient(self, inputs: Tensor, grads: Tensor, copies: int) -> Tensor:
        conv = self.geometry
        if inputs.dtype == torch.float16:  # One example's gradient may overflow where their sum does not.
            inputs, grads = inputs.float(), grads.float()
        weight = inputs.new_empty((copies * conv.weight[0], *conv.weight[1:]))
        arguments = conv.stride, conv.padding, conv.dilation, False, [0] * len(conv.stride), copies * conv.groups
        wanted = [False, True, False]
        return widen(torch.ops.aten.convolution_backward(grads, inputs, weight, None, *arguments, wanted)[1])

    def sq_norms(self) -> Tensor:
        if self.known is not None or not self._by_patches:
            return super().sq_norms()
        if self.inputs.dtype in HALF and self.frames == 1:
            norms = with_triton("conv_sq_norms", self.inputs, self.grads, self.geometry)
            if norms is not None:
                return norms
        return join([self._patches(examples).sq_norms() for examples in self.chunks()])

    def careful_sq_norms(self) -> Tensor | None:
        return self.formed(summed=False)[0] if self._by_patches and self.known is None else super().careful_sq_norms()

    def formed(self, summed: bool) -> tuple[Tensor, ...]:
        norms: list[Tensor] = []
        totals: list[Tensor] = []
        for examples in self.chunks():
            block = self.dense(examples)
            norms.append(row_sq_norms(block))
            if summed:
                part = block[0] if len(block) == 1 else block.sum(0)
                totals = [totals[0].add_(part) if totals else part]
        return join(norms), *totals

    def costs(self) -> tuple[int, int]:
        pixels, positions = (self.frames * math.prod(side.shape[2:]) for side in self.tensors())
        c_in, c_out = self.inputs.shape[1], self.grads.shape[1]
        # Adding a shifted Gram matrix is bound by memory, and costs about as much as 32 multiply-adds an element.
        shifts = 32 * self.geometry.groups * math.prod(self.geometry.weight[2:])
        return pixels**2 * c_in + positions**2 * (c_out + shifts), positions * self.numel

    def implicit_sq_norms(self) -> Tensor:
        """The patches' Gram matrix is the sum of the pixels' Gram matrix shifted by each offset in the kernel."""
        conv, margins, pieces = self.geometry, _margins(self.geometry.padding), []
        padded = math.prod([n + 2 * margin for n, margin in zip(self.inputs.shape[2:], conv.padding, strict=True)])
        for examples in spans(self.size, conv.groups * (self.frames * padded) ** 2, self.device):
            inputs, grads = map(self._position_gram, self._of(examples))
            patches = F.pad(inputs, [*margins, 0, 0, *margins])
            for axis in range(len(conv.stride)):
                patches = self._sum_shifts(patches, axis)
            pieces.append((patches * grads).flatten(1).sum(1))
        return join(pieces).clamp_(min=0)

    def _position_gram(self, maps: Tensor) -> Tensor:
        """Dot products over each group's channels, `[n, G, F, *space, F, *space]`."""
        count, frames, _, *space = maps.shape
        columns = maps.unflatten(2, (self.geometry.groups, -1)).movedim(1, 3).flatten(3).flatten(0, 1)
        return widen(product(columns.mT, columns)).view(count, -1, frames, *space, frames, *space)

    def _sum_shifts(self, gram: Tensor, axis: int) -> Tensor:
        """Slide both of the Gram matrix's copies of one spatial axis over the kernel, together."""
        conv = self.geometry
        reach = (self.grads.shape[2 + axis] - 1) * conv.stride[axis] + 1
        index, shifted = [slice(None)] * gram.ndim, []
        for start in itertools.islice(itertools.count(0, conv.dilation[axis]), conv.weight[2 + axis]):
            index[3 + axis] = index[4 + len(conv.stride) + axis] = slice(start, start + reach, conv.stride[axis])
            shifted.append(gram[tuple(index)])
        return add_up(shifted)


def _margins(padding: Sequence[int]) -> list[int]:
    return [side for margin in reversed(padding) for side in (margin, margin)]
