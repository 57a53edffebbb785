"""What is logged, stored and said of one optimizer's groups."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from lightning_pergrad.base.aliases import Array, Json
from lightning_pergrad.output import formats
from lightning_pergrad.output.group_frames import CURVES, tag_names
from lightning_pergrad.statistics.group_book import GroupWindows, Tallies, tally
from lightning_pergrad.statistics.group_estimates import GroupEstimates, Standout, Trait
from lightning_pergrad.statistics.group_names import GroupName
from lightning_pergrad.statistics.step_table import StepTable


class GroupReport:
    """Of the groups as they are now.

    Args:
        suspects: Each group's number of them, unless there is no sample table.
    """

    def __init__(self, names: Sequence[GroupName], windows: GroupWindows, suspects: Array | None) -> None:
        self.names, self.estimates = tuple(names), GroupEstimates(windows)
        counts = np.full(len(names), np.nan if suspects is None else 0.0)
        if suspects is not None:
            counts[: len(suspects)] = suspects
        self.figures = self.estimates.figures() | {"suspects": counts}

    @np.errstate(all="ignore")
    def curves(self, tables: Sequence[StepTable]) -> Array | None:
        """A row for each of `CURVES`, with the loss and the norm of these steps, unless they had no groups."""
        sums = Tallies(*np.sum([tally(table, 0, (1, len(self.names)))[0] for table in tables], 0))
        if not sums.examples.any():
            return None
        figures = self.figures | {"loss": sums.losses / sums.targets, "norm": np.exp(sums.log_norms / sums.with_log)}
        return np.array([figures[name] for name in CURVES])

    def stored(self) -> Json:
        """Its entry in groups.json."""
        figures = {name: values.tolist() for name, values in self.figures.items()}
        cosines = formats.pack(self.estimates.cosines())
        standout = None if self._standout is None else self._standout.group
        said = {"standout": standout, "sentence": self.sentence}
        return {"names": list(self.names), "figures": figures, "cosines": cosines, **said}

    @functools.cached_property
    def _standout(self) -> Standout | None:
        return self.estimates.standout()

    @property
    def sentence(self) -> str | None:
        """On the group that stands out, if one does."""
        if (standout := self._standout) is None:
            return None
        share = self.figures["examples"][standout.group] / self.figures["examples"].sum()
        *first, last = (_clause(trait, value) for trait, value in standout.traits.items())
        clauses = f"{', '.join(first)}, and {last}" if first else last
        return f"The source {self.names[standout.group]!r}, with {_percent(share)} of the examples, {clauses}."


def group_tags(names: tuple[GroupName, ...], curves: Array) -> dict[str, float]:
    """Without the callback's prefix."""
    return {
        f"per_group/{tag}/{curve}": value
        for tag, values in zip(tag_names(names), curves.T.tolist(), strict=False)
        for curve, value in zip(CURVES, values, strict=True)
    }


def _clause(trait: Trait, value: float) -> str:
    if trait is Trait.NOISE:
        return f"holds {_percent(value)} of the noise"
    if trait is Trait.STALLED:
        return f"has a loss that is not falling, while that of the rest fell by {_percent(value)}"
    return "pulls against the rest" if math.isnan(value) else f"pulls against the rest at a cosine of {value:.2f}"


def _percent(share: float) -> str:
    return "under 1%" if share < 0.005 else f"{share:.0%}"
