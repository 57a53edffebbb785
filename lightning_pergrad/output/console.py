"""What a run says, each thing once."""

import math
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from lightning_pergrad.base.aliases import Json
from lightning_pergrad.base.containment import WRITE, Safeguard
from lightning_pergrad.base.reasons import Cause
from lightning_pergrad.output import formats, messages
from lightning_pergrad.output.folder import Folder
from lightning_pergrad.output.group_reports import GroupReport
from lightning_pergrad.output.interval import Interval
from lightning_pergrad.output.link import link
from lightning_pergrad.output.reporter import Destinations
from lightning_pergrad.output.verdict import counted, verdict
from lightning_pergrad.samples.causes import BASES, MEANINGS
from lightning_pergrad.samples.ranking import Ranking
from lightning_pergrad.statistics.coverage import Coverage
from lightning_pergrad.statistics.outliers import Outlier
from lightning_pergrad.statistics.step_table import StepTable
from lightning_pergrad.statistics.tracker import Tracker

#: The number of samples that are named for each cause.
_NAMED = 3


class Console:
    """Only rank 0 `speaks`. Its first line ends with the `notice`."""

    def __init__(self, to: Destinations, safeguard: Safeguard, speaks: bool, notice: Callable[[], str]) -> None:
        self._to, self._safeguard, self._speaks = to, safeguard, speaks
        self._notice: Callable[[], str] | None = notice
        self._said: set[str] = set()
        self._named: set[str] = set()
        #: The optimizers whose first step has been described.
        self.introduced: set[int] = set()
        #: Each optimizer's latest history line, and by cause the reasons that were given for a lack of a noise scale.
        self._lines: dict[int, Json] = {}
        self._withheld: dict[str, str] = {}

    def say(self, message: str, topic: str | None = None) -> None:
        """With a `topic`, only the first message on it is said."""
        if not self._speaks or topic in self._said:
            return
        if topic is not None:
            self._said.add(topic)
        with self._safeguard(WRITE):
            notice, self._notice = self._notice, None
            self._to.say(message if notice is None else f"{message} {notice()}".rstrip())

    def introduce(self, optimizer: int, coverage: Coverage, identified: bool, why_not: str | None = None) -> None:
        """Say what an optimizer's numbers include."""
        self.introduced.add(optimizer)
        self._named.update(coverage.uncovered)
        self.say(messages.coverage_line(coverage, optimizer if self._to.optimizers > 1 else None, identified, why_not))

    def comment(self, table: StepTable, outliers: Sequence[Outlier]) -> None:
        """Warn of what is new about these steps."""
        is_spoiled = table.is_measured & ~table.overflows & ~table.steps.all(np.isfinite(table.examples.norms))
        for facts, is_not_finite in zip(table.facts, is_spoiled.tolist(), strict=True):
            if table.optimizer not in self.introduced:
                self.introduce(table.optimizer, facts.coverage, facts.has_ids)
            news = {name: why for name, (why, _) in facts.coverage.uncovered.items() if name not in self._named}
            self._named.update(news)
            # An error of ours has had its warning.
            if news := {name: why for name, why in news.items() if why.cause is not Cause.FAILED}:
                self._safeguard.warn(f"at step {facts.step}: {messages.not_measured(news)}")
            if facts.no_losses is not None and facts.has_ids:
                ranked = "samples are ranked by their gradient's norm, not by their loss"
                self.say(f"pergrad: {ranked}: {facts.no_losses}.", topic="basis")
            if (why := facts.no_variance) is not None:
                self._safeguard.warn(f"step {facts.step} has no variance: {why}.", why.cause.name)
            if is_not_finite:
                culprits = [o for o in outliers if o.step == facts.step and not math.isfinite(o.norm)]
                self._safeguard.warn(messages.not_finite(facts.step, culprits), "not finite")

    def follow(self, interval: Interval) -> None:
        """Say why the noise scale is withheld. A step without a variance has had its warning."""
        line = self._lines[interval.table.optimizer] = interval.line
        cause = None if "not_finite" in line else line.get("withheld", {}).get("cause")
        if cause in ("coupled", "ranks_coupled", "no_lags", "not_random"):
            self._withheld.setdefault(cause, verdict([line]).detail)
            self.say(f"pergrad: there is no noise scale. {self._withheld[cause]}", topic=cause)

    def conclude(
        self,
        trackers: Mapping[int, Tracker],
        groups: Mapping[int, GroupReport],
        outliers: Sequence[Json],
        ranking: Ranking,
        folder: Folder | None,
    ) -> None:
        """Say what the fit has found. A reason that has been given is not given again."""
        rows = []
        for optimizer, line in sorted(self._lines.items()):
            # Steps that were not measured may have been skipped since that line.
            found = verdict([{**line, "skipped_total": trackers[optimizer].incidents.skipped}])
            whose = f" (optimizer {optimizer})" if self._to.optimizers > 1 else ""
            detail = "" if found.detail in self._withheld.values() else f" {found.detail}"
            rows.append(f"{formats.label(self._to.name)}{whose}: {found.headline}.{detail}")
            standout = groups[optimizer].sentence if optimizer in groups else None
            rows += [f"  {sentence}" for sentence in (found.advice, *found.notes, standout) if sentence]
        flagged = sum(tracker.incidents.flagged for tracker in trackers.values())
        spikes = sum(line.get("spikes", 0) for line in self._lines.values())
        rows += [f"  {row}" for row in (_outliers(max(flagged, len(outliers)), outliers, spikes), *_suspects(ranking))]
        if folder is not None:
            rows.append(f"  To see more, run: tensorboard --logdir {shlex.quote(str(folder.log_dir))}")
            rows.append(f"  and open {link(folder.path)}")
        if self._lines:
            self.say("\n".join(rows))


def _outliers(count: int, kept: Sequence[Json], spikes: int) -> str:
    if spikes and not count:
        return f"Outliers: {counted(spikes, 'step')} as a whole, and no single example."
    if not kept:
        return f"Outliers: {counted(count, 'example') if count else 'none'}."
    worst = kept[0]
    who = f"position {worst['position']}" if worst["sample"] is None else f"sample {worst['sample']!r}"
    norm = "a norm that is not finite"
    if math.isfinite(worst["norm"]):
        norm = f"a norm of {worst['norm']:.3g} where {worst['threshold']:.3g} would have passed"
    return f"Outliers: {counted(count, 'example')}. The worst is {who} at step {worst['step']:,}, with {norm}."


def _suspects(ranking: Ranking) -> Iterator[str]:
    if not ranking.total:
        return
    basis = "" if ranking.basis == "loss" else f" {BASES[ranking.basis]}"
    count = sum(ranking.counts.values())
    yield f"Suspects: {f'{count:,}' if count else 'none'} of {counted(ranking.total, 'sample')}.{basis}"
    for cause, ids in ranking.by_cause(_NAMED).items():
        if ids:
            some = ", ".join(map(repr, ids)) + (", ..." if ranking.counts[cause] > len(ids) else "")
            yield f"  {cause}: {ranking.counts[cause]:,} ({some}). {MEANINGS[cause]}"
