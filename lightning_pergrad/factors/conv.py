"""The factor of a convolution's weight."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_pergrad.base.torch_internals import hint
from lightning_pergrad.factors import costs
from lightning_pergrad.factors.devices import HALF, is_for_compiler, rates, with_triton
from lightning_pergrad.factors.factor import Fusable, add_up, join, spans, sq_lengths, widen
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
        #: The number of elements in one example's patches.
        self._unfolded = self.frames * math.prod(grads.shape[2:]) * geometry.groups * math.prod(geometry.weight[1:])
        # The library's kernels for many groups take as long to start as ten others. Unless they are depthwise, they
        # are slow on a GPU and in half precision too.
        speed = rates(self.device)
        is_small = speed.seconds(0, 2 * hint(size * self._unfolded) * inputs.itemsize) <= 10 * speed.launch
        self._by_patches = geometry.weight[1] > 1 and (is_small or not inputs.is_cpu or inputs.dtype in HALF)

    def tensors(self) -> tuple[Tensor, ...]:
        return self.inputs, self.grads

    def _of(self, examples: slice) -> list[Tensor]:
        """The inputs and gradients of some examples, as `[n, F, C, *space]`."""
        return [side.unflatten(0, (self.size, self.frames))[examples] for side in self.tensors()]

    def _patches(self, examples: slice) -> Outer:
        """The convolution as a product with its unfolded input, whose columns are in the order of the weight's."""
        conv, rank = self.geometry, len(self.geometry.stride)
        inputs, grads = self.tensors() if examples.stop is None else (x.flatten(0, 1) for x in self._of(examples))
        if any(conv.padding):
            inputs = F.pad(inputs, _margins(conv.padding))
        for axis, (size, stride, gap) in enumerate(zip(conv.weight[2:], conv.stride, conv.dilation, strict=True)):
            inputs = inputs.unfold(2 + axis, (size - 1) * gap + 1, stride)
            if gap > 1:
                inputs = inputs[..., ::gap]
        front, space = (inputs.shape[0] // self.frames, self.frames, conv.groups, -1), range(4, 4 + rank)
        # From [n, F, G, C, *space, *kernel] to [n, G, F, *space, C, *kernel].
        patches = inputs.view(*front, *inputs.shape[2:]).permute(0, 2, 1, *space, 3, *range(4 + rank, 4 + 2 * rank))
        grads = grads.view(*front, *grads.shape[2:]).permute(0, 2, 1, *space, 3).flatten(2, -2)
        return Outer(grads, patches.reshape(*grads.shape[:3], -1))

    def chunks(self) -> list[slice]:
        return spans(self.size, max(hint(self._unfolded) if self._by_patches else 0, hint(self.numel)), self.device)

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

    def sizes(self) -> costs.Product:
        conv = self.geometry
        pixels, positions = (hint(self.frames * math.prod(side.shape[2:])) for side in self.tensors())
        outputs, channels, *kernel = map(hint, conv.weight)
        height, offsets = outputs // conv.groups, math.prod(kernel)
        if self._by_patches:  # They are written and read once more than a product's side.
            depth = height + 3 * channels * offsets
        else:  # Adding a shifted Gram matrix is bound by memory, and costs about 32 multiply-adds an element.
            depth = height + channels * pixels**2 // positions**2 + 32 * offsets
        shape = hint(self.size) * conv.groups, positions, height, channels * offsets
        return costs.Product(rates(self.device), self.inputs.itemsize, *shape, depth, offsets)

    def kernel_arguments(self) -> tuple[Any, ...] | None:
        """The kernels take plain, square convolutions in two dimensions."""
        conv = self.geometry
        if not self.inputs.is_cuda or self.inputs.dtype not in HALF or conv.dilation != (1, 1) or self.frames > 1:
            return None
        is_square = all(a == b for a, b in (conv.weight[2:], conv.stride, conv.padding))
        return (self.grads, self.inputs, conv) if is_square and conv.groups == 1 and conv.weight[1] >= 16 else None

    def sq_norms(self) -> Tensor:
        if self.known is not None or not self._by_patches:
            return super().sq_norms()
        arguments = self.kernel_arguments()
        if arguments and self.choice(by_kernel=True).method is costs.Method.FORMED:
            norms: Tensor | None = with_triton("conv_sq_norms", *arguments)
            if norms is not None:
                return norms
        return join([self._patches(examples).sq_norms() for examples in self.chunks()])

    def careful_sq_norms(self) -> Tensor | None:
        return sq_lengths(self.formed()[0]) if self._by_patches else super().careful_sq_norms()

    def fuse(self) -> Tensor | None:
        # The library rounds each example's gradient of a depthwise weight to half precision.
        return super().fuse() if self._by_patches or self.inputs.dtype not in HALF else None

    def by_gram(self, bands: int) -> Tensor:
        """The patches' Gram matrix is the sum of the pixels' Gram matrix shifted by each offset in the kernel."""
        conv, margins, pieces, diagonals = self.geometry, _margins(self.geometry.padding), [], []
        padded = math.prod([n + 2 * margin for n, margin in zip(self.inputs.shape[2:], conv.padding, strict=True)])
        for examples in spans(self.size, conv.groups * (self.frames * padded) ** 2, self.device):
            inputs, grads = map(self._position_gram, self._of(examples))
            patches = F.pad(inputs, [*margins, 0, 0, *margins])
            for axis in range(len(conv.stride)):
                patches = self._sum_shifts(patches, axis)
            terms = patches * grads
            pieces.append(terms.flatten(1).sum(1))
            if self.device.type == "cpu" and not is_for_compiler():
                positions = self.frames * self.grads.shape[2:].numel()
                diagonals.append(terms.reshape(len(terms), -1, positions, positions).diagonal(0, 2, 3).sum((1, 2)))
        self.diagonal = join(diagonals) if diagonals else None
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
