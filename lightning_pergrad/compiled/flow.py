"""Where a graph's inputs go, for a listener to the tracer that cannot hear the graph's operators."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_pergrad.tracing.tracer import base_id


class Flow(NamedTuple):
    """Inputs go by their position."""

    #: The data that meets a weight, and one such weight.
    meeting: tuple[int, ...]
    #: For each output, the data that it derives from.
    sources: tuple[tuple[int, ...], ...]

    def tell(
        self, listener: Callable[[str, list[Tensor], list[Any]], None], args: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        listener("graph", [args[position] for position in self.meeting], [])
        for output, positions in zip(outputs, self.sources, strict=True):
            listener("graph", [args[position] for position in positions], [output])


class FlowFinder:
    """Listens to the operators of a graph. Its `inputs` are weights, but for those at the positions of `data`."""

    def __init__(self, inputs: Sequence[Any], data: Collection[int]) -> None:
        self._data, self._meeting = frozenset(data), set[int]()
        # Each tensor is held, so that its memory's id is not used again.
        self._sources = {base_id(x): (frozenset([k]), x) for k, x in enumerate(inputs) if isinstance(x, Tensor)}

    def _of(self, value: Any) -> frozenset[int]:
        return self._sources.get(base_id(value), (frozenset[int](),))[0] if isinstance(value, Tensor) else frozenset()

    def __call__(self, _: str, inputs: list[Tensor], results: list[Any]) -> None:
        sources = frozenset[int]().union(*map(self._of, inputs))
        if (data := sources & self._data) and (weights := sources - data):
            self._meeting |= data if self._meeting else data | {min(weights)}
        self._sources |= {base_id(each): (data or sources, each) for each in results if isinstance(each, Tensor)}

    def flow(self, outputs: Sequence[Any]) -> Flow:
        return Flow(tuple(sorted(self._meeting)), tuple(tuple(sorted(self._of(each))) for each in outputs))
