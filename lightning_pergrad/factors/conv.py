"""The factor of a convolution's weight, reduced without unfolding the input into patches."""

import itertools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_pergrad.factors.base import Fusable, join, spans, widen
from lightning_pergrad.factors.outer import product


@dataclass(frozen=True)
class ConvGeometry:
    """The weight's shape and the arguments of an ordinary, not transposed, convolution."""

    weight: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


class Conv(Fusable):
    """`inputs` is `[B, F, C_in, *space]` and `grads` is `[B, F, C_out, *space]`, for `F` frames an example."""

    def __init__(self, inputs: Tensor, grads: Tensor, geometry: ConvGeometry) -> None:
        self.inputs, self.grads, self.geometry = inputs, grads, geometry
        self.size, self.frames = inputs.shape[:2]
        self.numel, self.device = math.prod(geometry.weight), inputs.device

    def tensors(self) -> tuple[Tensor, ...]:
        return self.inputs, self.grads

    def dense(self, examples: slice) -> Tensor:
        """Give each example its own groups of channels, and the library's kernel keeps their gradients apart."""
        count = len(self.inputs[examples])
        inputs, grads = (widen(side[examples]).transpose(0, 1).flatten(1, 2) for side in self.tensors())
        return self._weight_gradient(inputs, grads, count).reshape(count, self.numel)

    def total(self) -> Tensor:
        inputs, grads = (widen(side).flatten(0, 1) for side in self.tensors())
        return self._weight_gradient(inputs, grads, 1).flatten()

    def _weight_gradient(self, inputs: Tensor, grads: Tensor, copies: int) -> Tensor:
        conv = self.geometry
        weight = inputs.new_empty((copies * conv.weight[0], *conv.weight[1:]))
        arguments = conv.stride, conv.padding, conv.dilation, False, [0] * len(conv.stride), copies * conv.groups
        wanted = [False, True, False]
        gradient: Tensor = torch.ops.aten.convolution_backward(grads, inputs, weight, None, *arguments, wanted)[1]
        return gradient

    def costs(self) -> tuple[int, int]:
        pixels, positions = (self.frames * math.prod(side.shape[3:]) for side in self.tensors())
        c_in, c_out = self.inputs.shape[2], self.grads.shape[2]
        # Adding a shifted Gram matrix is bound by memory, and costs about as much as 32 multiply-adds an element.
        shifts = 32 * self.geometry.groups * math.prod(self.geometry.weight[2:])
        return pixels**2 * c_in + positions**2 * (c_out + shifts), positions * self.numel

    def implicit_sq_norms(self) -> Tensor:
        """The patches' Gram matrix is the sum of the pixels' Gram matrix shifted by each offset in the kernel."""
        conv, pieces = self.geometry, []
        margins = [side for margin in reversed(conv.padding) for side in (margin, margin)]
        padded = math.prod(n + 2 * margin for n, margin in zip(self.inputs.shape[3:], conv.padding, strict=True))
        for examples in spans(self.size, conv.groups * (self.frames * padded) ** 2, self.device):
            patches = F.pad(self._position_gram(self.inputs[examples]), [*margins, 0, 0, *margins])
            for axis in range(len(conv.stride)):
                patches = self._sum_shifts(patches, axis)
            pieces.append((patches * self._position_gram(self.grads[examples])).flatten(1).sum(1))
        return join(pieces).clamp_(min=0)

    def _position_gram(self, maps: Tensor) -> Tensor:
        """Dot products over each group's channels, `[n, G, F, *space, F, *space]`."""
        count, frames, _, *space = maps.shape
        columns = maps.unflatten(2, (self.geometry.groups, -1)).movedim(1, 3).flatten(3)
        return product(columns.mT, columns).view(count, -1, frames, *space, frames, *space)

    def _sum_shifts(self, gram: Tensor, axis: int) -> Tensor:
        """Slide both of the Gram matrix's copies of one spatial axis over the kernel, together."""
        conv = self.geometry
        reach = (self.grads.shape[3 + axis] - 1) * conv.stride[axis] + 1
        index, shifted = [slice(None)] * gram.ndim, []
        for start in itertools.islice(itertools.count(0, conv.dilation[axis]), conv.weight[2 + axis]):
            index[3 + axis] = index[4 + len(conv.stride) + axis] = slice(start, start + reach, conv.stride[axis])
            shifted.append(gram[tuple(index)])
        return sum(shifted[1:], shifted[0])
