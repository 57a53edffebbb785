"""How long each way to a factor's norms should take, so that shapes choose the method and a clock never does.

A kernel takes as long as the slowest of its arithmetic, its memory traffic and its launch. `benchmarks.modelled`
times whole steps by the same formula.
"""

import enum
import functools
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, eq=False)
class Rates:
    """What one kind of device can do."""

    #: Multiply-adds a second in half precision. Wider numbers are slower in proportion.
    products: float
    #: Bytes a second to or from memory, and the seconds that even the smallest kernel takes.
    bandwidth: float
    launch: float
    #: The most elements that a temporary may have, and the most bytes that may wait to be joined.
    chunk: int
    waiting: int
    #: With more positions than this, a method that adds over a tenth to a layer's arithmetic is the last resort.
    long: float

    def seconds(self, multiply_adds: float, nbytes: float, itemsize: int = 2) -> float:
        return max(multiply_adds * itemsize / 2 / self.products, nbytes / self.bandwidth, self.launch)

    def is_small(self, multiply_adds: float, nbytes: float, itemsize: int) -> bool:
        """Whether this work and a copy of its tensors take less time than the few launches that a copy can save."""
        return self.seconds(multiply_adds, 2 * nbytes, itemsize) <= 2.5 * self.launch


#: One core, roughly. Its chunks stay in the cache.
CPU = Rates(products=1e11, bandwidth=5e9, launch=20e-6, chunk=1 << 20, waiting=4 << 20, long=math.inf)
#: The first two are NVIDIA's figures for an H100 SXM. They stand for every accelerator.
H100 = Rates(products=989e12 / 2, bandwidth=3.35e12, launch=4e-6, chunk=1 << 25, waiting=128 << 20, long=200)
#: An H100's multiprocessors, and how many multiply-adds its tensor cores do for each one of its ordinary cores.
_PROCESSORS, _TENSOR_SPEED = 132, 989 / 67
GRAM_TILE = 64


class Method(enum.Enum):
    #: `‖LᵀR‖² = ⟨LLᵀ, RRᵀ⟩`, which never forms a gradient.
    GRAM = enum.auto()
    #: Form each example's gradient, and take its norm.
    FORMED = enum.auto()
    #: The same, and their sum takes the place of the library's weight gradient.
    FUSED = enum.auto()


class Choice(NamedTuple):
    method: Method
    #: What it adds to a step.
    seconds: float
    multiply_adds: float
    #: Gram matrices are symmetric, so each of this many bands of rows goes only as far as the diagonal.
    bands: int = 1


class Tiling(NamedTuple):
    """A program of our kernel forms `rows × columns` of the gradients of `run` examples, `step` positions at a time."""

    rows: int
    columns: int
    step: int
    run: int

    def work(self, programs: int, positions: int, summed: bool) -> float:
        """The multiply-adds that the tensor cores could do in the time that this many programs take."""
        forming = math.ceil(positions / self.step) * self.step * tile_cost(self.rows, self.columns)
        squaring = (1 + summed) * self.rows * self.columns * _TENSOR_SPEED
        return in_waves(programs) * self.run * (forming + squaring)


class Product(NamedTuple):
    """The sizes of `size` gradients of `height × width`, each of which is a sum over `positions`."""

    rates: Rates
    itemsize: int
    size: int
    positions: int
    height: int
    width: int
    #: The multiply-adds for one pair of positions in the Gram matrices.
    depth: int
    #: For a convolution, the size of its kernel. Our kernels read each input once for all of these offsets.
    offsets: int = 1

    @property
    def multiply_adds(self) -> int:
        return self.size * self.positions * self.height * self.width

    def _multiplying(self, written: float) -> float:
        read = self.size * self.positions * (self.height + self.width) * self.itemsize
        return self.rates.seconds(self.multiply_adds, read + written, self.itemsize)

    def _in_place_of_library(self, seconds: float) -> Choice:
        library = self._multiplying(self.height * self.width * self.itemsize)
        return Choice(Method.FUSED, seconds - library, 0)

    def torch_choices(self, in_bands: bool) -> list[Choice]:
        """Torch's own products write their results in single precision, and each reduction reads them again."""
        rates, rows = self.rates, self.size * self.positions
        block = 4 * self.size * self.height * self.width
        formed = self._multiplying(block) + rates.seconds(0, block)
        choices = [Choice(Method.FORMED, formed, self.multiply_adds)]
        choices.append(self._in_place_of_library(formed + rates.seconds(0, block) + rates.launch))
        for bands in (1, 2, 4, 8, 16) if in_bands else (1,):
            pairs = rows * self.positions * (bands + 1) / (2 * bands)
            read = rows * self.depth * self.itemsize * (bands + 1) / 2
            steps = 2 * bands  # Each band has two products, and then two passes over their results.
            each = rates.seconds(pairs * self.depth / steps, (read + 8 * pairs) / steps, self.itemsize)
            each += rates.seconds(0, 16 * pairs / steps)
            choices.append(Choice(Method.GRAM, steps * each, pairs * self.depth, bands))
        return choices

    def kernel_choices(self) -> list[Choice]:
        """Our kernels keep their results in registers."""
        return [
            self.by_gram_kernel(),
            Choice(Method.FORMED, self.by_formed_kernel(tiling(self, False), False), self.multiply_adds),
            self._in_place_of_library(self.by_formed_kernel(tiling(self, True), True)),
        ]

    def by_gram_kernel(self) -> Choice:
        bands = math.ceil(self.positions / GRAM_TILE)
        programs = self.size * bands * (bands + 1) // 2
        work = in_waves(programs) * tile_cost(GRAM_TILE, GRAM_TILE) * self.depth
        seconds = self.rates.seconds(work, self.size * self.positions * self.depth * self.itemsize)
        return Choice(Method.GRAM, seconds, programs * GRAM_TILE**2 * self.depth)

    def tiles(self, rows: int, columns: int) -> int:
        return math.ceil(self.height / rows) * math.ceil(self.width / self.offsets / columns) * self.offsets

    def by_formed_kernel(self, tiles: Tiling, summed: bool) -> float:
        """The seconds that it takes, with the sum over its runs of examples."""
        runs = math.ceil(self.size / tiles.run)
        work = tiles.work(self.tiles(tiles.rows, tiles.columns) * runs, self.positions, summed)
        read = self.size * self.positions * (self.height + self.width / self.offsets) * self.itemsize
        sums = summed * self.height * self.width
        if runs == 1 or not summed:
            return self.rates.seconds(work, read + sums * self.itemsize)
        return self.rates.seconds(work, read + 4 * runs * sums) + self.rates.seconds(0, (4 * runs + 10) * sums)


def in_waves(programs: int) -> int:
    """The last programs take as long as if every multiprocessor had one."""
    return math.ceil(programs / _PROCESSORS) * _PROCESSORS


def tile_cost(rows: int, columns: int) -> int:
    """Multiply-adds for one position. A tile below 128 × 128 waits for its operands, and counts as more."""
    return max(rows * columns, 64 * (rows + columns))


def _sides(size: int) -> tuple[int, ...]:
    if size > 64:
        return 128, 64
    return (64,) if size > 16 else (16,)


@functools.lru_cache(maxsize=4096)
def tiling(product: Product, summed: bool) -> Tiling:
    """The quickest configuration of the kernel that forms gradients. Two tiles of 128 × 128 fill the registers."""
    tilings = []
    for rows, columns in itertools.product(_sides(product.height), _sides(product.width // product.offsets)):
        # A small weight has too few tiles for the device, unless the examples are split into runs.
        filling = [max(1, waves * _PROCESSORS // product.tiles(rows, columns)) for waves in (1, 2, 3, 4)]
        runs = {math.ceil(product.size / parts) for parts in (1, 2, 3, 4, *filling)} if summed else {1}
        tilings += [Tiling(rows, columns, step, run) for step in (64, 32) for run in sorted(runs, reverse=True)]
    return min(tilings, key=lambda tiles: product.by_formed_kernel(tiles, summed))


@functools.lru_cache(maxsize=4096)
def choose(product: Product, by_kernel: bool, may_fuse: bool, in_bands: bool = True) -> Choice:
    """The quickest method."""
    choices = product.kernel_choices() if by_kernel else product.torch_choices(in_bands)
    if not may_fuse:
        choices = [each for each in choices if each.method is not Method.FUSED]
    if product.positions > product.rates.long:
        # A layer has three products of this size: forward, and for each of its two gradients.
        choices = [each for each in choices if each.multiply_adds <= 0.1 * 3 * product.multiply_adds] or choices
    return min(choices, key=lambda each: each.seconds)
