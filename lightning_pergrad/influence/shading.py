"""Which words of a sample count: the part of `qᵀ H⁻¹ g` that arises at each position of the sequence."""

from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from lightning_pergrad.influence.asking import QueryChunk
from lightning_pergrad.influence.explanation import SHOWN
from lightning_pergrad.influence.gradients import Gradients
from lightning_pergrad.influence.matrices import MatrixShape, dots_by_position, one_of, scaled, terms_of
from lightning_pergrad.influence.scores import ENDS, Pairs


class Shades:
    """Worked out for a pair when it comes among its query's leaders, while the sample's factors are at hand."""

    def __init__(self, shapes: Mapping[str, MatrixShape]) -> None:
        self._shapes = shapes
        #: By the query's row and the sample's column.
        self.values: dict[tuple[int, int], Tensor] = {}

    def add(
        self, chunk: QueryChunk, shown: list[int], leaders: Pairs, gradients: Gradients, columns: dict[int, int]
    ) -> None:
        """`leaders` are those of the chunk's queries that are `shown`, and `columns` those of the batch's positions."""
        positions = {column: position for position, column in columns.items()}
        ends = [leaders.at(leaders.ranked(by, sign, SHOWN)).columns.tolist() for by, sign in ENDS]
        wanted = {}
        for query, *own in zip(shown, *ends, strict=True):
            if entering := sorted(positions[column] for column in positions.keys() & set().union(*own)):
                wanted[query] = entering
        for query, parts in self._parts(chunk, gradients, wanted).items():
            for position, row in zip(wanted[query], parts.float().cpu(), strict=True):
                self.values[chunk.rows[query], columns[position]] = row

    def _parts(self, chunk: QueryChunk, gradients: Gradients, wanted: dict[int, list[int]]) -> dict[int, Tensor]:
        """From the matrices that are used once at each token. A model may drop the last before its loss."""
        labels, _, norms = gradients.losses.positions
        length = next(each for each in (labels, norms) if each is not None).shape[1]
        device = gradients.as_sample.device
        parts: dict[int, Tensor] = defaultdict(lambda: gradients.as_sample.new_zeros(()))
        for name in filter(gradients.factors.__contains__, chunk.gradients if wanted else ()):
            for term in terms_of(gradients.factors[name], self._shapes[name]):
                if term.positions not in (length, length + (labels is not None)):
                    continue
                term = scaled(term, gradients.as_sample.to(term.right.device))
                for start, queries in chunk.gradients[name]:
                    for query in wanted.keys() & range(start, start + len(queries)):
                        own = dots_by_position(one_of(queries, query - start), term.take(wanted[query]))
                        parts[query] = parts[query] + own[0, :, :length].to(device)
        return parts
