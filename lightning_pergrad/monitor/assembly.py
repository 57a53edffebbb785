"""Joining the ranks' shares into one measurement, in a way that leaves no rank waiting for another that failed."""

import itertools
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_pergrad.engine.parameters import is_sharded
from lightning_pergrad.monitor.guard import Guard
from lightning_pergrad.monitor.measurement import ByExample, ByLayer, Facts, Measurement
from lightning_pergrad.monitor.ranks import Ranks
from lightning_pergrad.monitor.roster import Roster
from lightning_pergrad.monitor.tables import tabulate
from lightning_pergrad.monitor.window import Share
from lightning_pergrad.tracking.candidates import Candidates
from lightning_pergrad.tracking.reading import Coverage

MEASURE = "measure a step"
_PROBES = 4


@dataclass(frozen=True)
class Header:
    """What a rank tells the others about its share before any tensor moves."""

    size: int = 0
    #: `True` if integer ids travel with the tables.
    ids: list[str] | bool = True
    uncovered: dict[str, str] = field(default_factory=dict)
    slow: dict[str, str] = field(default_factory=dict)
    coupled: frozenset[str] = frozenset()
    dtypes: frozenset[torch.dtype] = frozenset()
    #: The number of elements in the parameters that have a gradient.
    elements: int = 0
    #: On a step that is checked, for a few small parameters: this rank's own gradient, and its count of `‖.grad‖²`.
    probes: dict[str, tuple[Tensor, float]] = field(default_factory=dict)

    @classmethod
    def of(cls, share: Share, roster: Roster, wait: bool, coupled: set[str]) -> "Header":
        """What it would take a `wait` for the device to rule out still counts if the run was `coupled` by it before."""
        entries = [item for part in share.parts for item in part.entries.items()]
        ids = [part.ids for part in share.parts]
        texts = [text for part in ids if isinstance(part, list) for text in part]
        return cls(
            size=(size := sum(part.size for part in share.parts)),
            ids=texts if size and len(texts) == size else all(isinstance(part, Tensor) for part in ids),
            uncovered=share.uncovered,
            slow={name: ", ".join(sorted(entry.slow)) for name, entry in entries if entry.slow},
            coupled=frozenset(why for part in share.parts for why in part.source.recorder.coupled(wait, coupled)),
            dtypes=frozenset(entry.dtype for _, entry in entries),
            elements=sum(roster.tensors[name].numel() for name in share.totals.keys() | share.uncovered.keys()),
            probes=_probes(share),
        )


def _probes(share: Share) -> dict[str, tuple[Tensor, float]]:
    names = [name for name in share.totals if name not in share.uncovered] if share.parts else []
    probes = {}
    for name in names if names and share.parts[0].source.recorder.options.check else ():
        pieces = [part.entries[name].total for part in share.parts if name in part.entries]
        if (known := [piece for piece in pieces if piece is not None]) and len(known) == len(pieces):
            probes[name] = torch.stack(known).sum(0).cpu(), float(share.totals[name])
        if len(probes) == _PROBES:
            break
    return probes


def averaged(headers: list[Header], roster: Roster) -> bool:
    """Whether `.grad` is the mean of the ranks' gradients, as far as the probes tell. It could also be their sum."""
    want, got = 0.0, 0.0
    for name in set(headers[0].probes).intersection(*(header.probes for header in headers)):
        gradients, counts = zip(*(header.probes[name] for header in headers), strict=True)
        want += float(torch.stack(gradients).double().mean(0).square().sum())
        got += sum(counts) if is_sharded(roster.tensors[name]) else counts[0]
    return not abs(got - want) > 0.25 * want


class Assembler:
    """Every rank must call `assemble` with the same headers."""

    def __init__(self, ranks: Ranks, guard: Guard, candidates: Candidates) -> None:
        self.ranks, self.guard, self.candidates = ranks, guard, candidates
        self.serial = 0

    def assemble(
        self, share: Share, headers: list[Header], roster: Roster, step: int, index: int, no_variance: str | None
    ) -> Measurement | None:
        """The measurement of optimizer `index`, or `None` if no rank has any examples."""
        sizes = [header.size for header in headers]
        if not any(sizes):
            return None
        self.serial += 1
        dtypes = frozenset().union(*(header.dtypes for header in headers)) or {torch.float32}
        device = next(iter(roster.tensors.values())).device
        blank = torch.zeros(len(roster.layers), dtype=torch.float32, device=device)
        blank = blank.double() if torch.float64 in dtypes else blank
        dropped = {name: reason for header in headers for name, reason in header.uncovered.items()}
        numbered = all(header.ids is True for header in headers)

        tables, ids = None, None
        with self.guard(MEASURE):
            if numbered and share.parts:
                parts = [part.ids for part in share.parts if isinstance(part.ids, Tensor)]
                ids = parts[0] if len(parts) == 1 else torch.cat([x.to(parts[0].device) for x in parts])
            start = sum(sizes[: self.ranks.rank])
            tables = tabulate(share, roster, dropped, blank, self.candidates, self.serial, start)
        if self.ranks.count > 1:
            examples, layers, ids = self._gather(tables, ids, sizes, blank)
        elif tables is None:
            return None
        else:
            examples, layers = tables[0], tables[1][None]

        uncovered = {name: (dropped[name], t.numel()) for name, t in roster.tensors.items() if name in dropped}
        coverage = Coverage(
            max(0, max(header.elements for header in headers) - sum(count for _, count in uncovered.values())),
            uncovered,
            {name: operations for header in headers for name, operations in header.slow.items()},
            tuple(sorted(frozenset().union(*(header.coupled for header in headers)))),
        )
        coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
        facts = Facts(self.serial, step, index, roster.layers, coverage, coarsest, no_variance)
        texts = list(itertools.chain.from_iterable(h.ids for h in headers if isinstance(h.ids, list)))
        return Measurement(facts, examples, layers, ids if numbered else texts if len(texts) == sum(sizes) else None)

    def _gather(
        self, tables: tuple[Tensor, Tensor] | None, ids: Tensor | None, sizes: list[int], blank: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One collective for both tables and the ids. Floats travel as the bits of doubles, so that ids stay exact."""
        longest, own, rows = max(sizes), sizes[self.ranks.rank], len(ByExample)
        vector = blank.new_full(((rows + 1) * longest + len(ByLayer) * len(blank),), torch.nan, dtype=torch.float64)

        def pieces(vector: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
            examples, ids, layers = vector.split([rows * longest, longest, len(ByLayer) * len(blank)])
            return examples.view(rows, -1)[:, :size], layers.view(len(ByLayer), -1), ids.view(torch.int64)[:size]

        for target, source in zip(pieces(vector, own), (*(tables or (None, None)), ids), strict=True):
            if source is not None:
                target.copy_(source, non_blocking=not target.is_cpu)
        gathered = (received.view(torch.float64) for received in self.ranks.gather(vector.view(torch.int64)))
        examples, layers, numbers = zip(*map(pieces, gathered, sizes), strict=True)
        return torch.cat(examples, 1).to(blank.dtype), torch.stack(layers), torch.cat(numbers)
