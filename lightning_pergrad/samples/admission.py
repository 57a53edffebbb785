"""Keeping samples apart when the data behind their indices changes, or differs between ranks.

Steps wait here while `Revisits` is in doubt, so that the sample table never has two samples in one row.
"""

import dataclasses
from typing import Any, NamedTuple

from lightning_pergrad.base.aliases import Array, SampleId
from lightning_pergrad.samples.index import as_array
from lightning_pergrad.samples.revisits import Conclusion, Revisits
from lightning_pergrad.statistics.outliers import Flagged
from lightning_pergrad.statistics.step_table import StepTable

#: Steps wait for no more than this many examples, or tables.
_MOST_EXAMPLES, _MOST_TABLES = 1 << 14, 512
_BEFORE = " (before step "


class DatasetOutline(NamedTuple):
    """What can be seen of a loader's datasets without reading an item."""

    #: Their lengths and subsets. With other ones, the indices have other samples.
    extent: list[int]
    #: A hash of the objects that they hold. With another one, the indices may have.
    holdings: int


class HeldSteps(NamedTuple):
    """The arguments of `SampleTable.add`."""

    table: StepTable
    flagged: Flagged
    is_ruined: Array


class IdChange(NamedTuple):
    """From `step` on the indices have other samples, or else each rank has had its own all along."""

    step: int
    by_rank: bool = False

    def name(self, sample: SampleId, step: int, rank: int) -> SampleId:
        """What to call the sample that this index had at that step, on that rank."""
        if self.by_rank:
            return on_rank(sample, rank)
        is_current = step >= self.step or _BEFORE in str(sample)
        return sample if is_current else f"{sample}{_BEFORE}{self.step})"

    def applied(self, table: StepTable, flagged: Flagged) -> tuple[StepTable, Flagged]:
        """These steps and their outliers under the new names."""
        examples, steps = table.examples, table.steps.spread([facts.step for facts in table.facts])
        ids = as_array(list(map(self.name, examples.ids.tolist(), steps.tolist(), examples.ranks.tolist())))
        table = dataclasses.replace(table, examples=dataclasses.replace(examples, ids=ids))
        return table, {row: dataclasses.replace(each, sample_id=table.sample_of(row)) for row, each in flagged.items()}


def on_rank(sample: SampleId, rank: int) -> str:
    return str(sample) if str(sample).startswith(f"rank{rank}:") else f"rank{rank}:{sample}"


class Admission:
    """Rank 0's gate to the sample table."""

    def __init__(self) -> None:
        self._revisits = Revisits()
        self._held: list[HeldSteps] = []
        self._extent: list[int] | None = None
        self._holdings: int | None = None

    @property
    def is_blind(self) -> bool:
        """See `Revisits.is_blind`."""
        return self._revisits.is_blind

    def first_ranks(self, ids: Array) -> Array:
        """The rank that saw each of these samples first."""
        return self._revisits.first_ranks(ids)

    def begin_epoch(self, outline: DatasetOutline, step: int) -> IdChange | None:
        """The change that the datasets' outline shows. No steps may be waiting."""
        has_changed = self._extent not in (None, outline.extent)
        self._revisits.begin_epoch(is_touched=outline.holdings != self._holdings)
        self._extent, self._holdings = outline
        return IdChange(step) if has_changed else None

    def hold(self, steps: HeldSteps) -> None:
        self._held.append(steps)
        self._revisits.add(steps.table)

    def judge(self, now: bool) -> IdChange | Conclusion:
        """The change that the waiting steps show, or whether they may go on. With `now`, they wait no longer."""
        examples = sum(len(steps.table.examples.ids) for steps in self._held)
        conclusion = self._revisits.conclude(now or examples > _MOST_EXAMPLES or len(self._held) > _MOST_TABLES)
        if conclusion in (Conclusion.SAME, Conclusion.OPEN):
            return conclusion
        return IdChange(min(steps.table.facts[0].step for steps in self._held), conclusion is Conclusion.BY_RANK)

    def start_again(self, change: IdChange) -> None:
        """The steps that are waiting are the first under the new names."""
        held, self._held, self._revisits = self._held, [], Revisits()
        for table, flagged, is_ruined in held:
            self.hold(HeldSteps(*change.applied(table, flagged), is_ruined))

    def release(self) -> list[HeldSteps]:
        held, self._held = self._held, []
        return held

    def state(self) -> dict[str, Any]:
        return {"revisits": self._revisits.state(), "extent": self._extent}

    @classmethod
    def restore(cls, state: dict[str, Any] | None) -> "Admission":
        """Formats 1 and 2 have no such `state`."""
        admission = cls()
        if state is not None:
            admission._revisits = Revisits.restore(state["revisits"])
            admission._extent = state["extent"]
        return admission
