"""The few lines with which a fit ends."""

import math
import shlex
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from lightning_pergrad.dashboard.link import link
from lightning_pergrad.reporting.reporter import Outputs
from lightning_pergrad.reporting.verdict import counted, verdict
from lightning_pergrad.tracking.causes import BASES, MEANINGS
from lightning_pergrad.tracking.state import RunState

#: The number of samples that are named for each cause.
_NAMED = 3


def summary(lines: Mapping[int, Mapping[str, Any]], state: RunState, outputs: Outputs, said: Collection[str]) -> str:
    """From each optimizer's last history line. A reason that has been `said` is not given again."""
    rows = []
    for optimizer, line in sorted(lines.items()):
        # Steps that were not measured may have been skipped since that line.
        found = verdict([{**line, "skipped_total": state.trackers[optimizer].incidents.skipped}])
        whose = f" (optimizer {optimizer})" if outputs.optimizers > 1 else ""
        detail = "" if found.detail in said else f" {found.detail}"
        rows.append(f"{outputs.prefix(0).partition('/')[0]}{whose}: {found.headline}.{detail}")
        rows += [f"  {sentence}" for sentence in (found.advice, *found.notes) if sentence]
    rows += [f"  {row}" for row in (_outliers(state), *_suspects(state), *_link(outputs))]
    return "\n".join(rows)


def _outliers(state: RunState) -> str:
    kept = state.details.outliers
    if not (count := max(len(kept), sum(tracker.incidents.flagged for tracker in state.trackers.values()))):
        return "Outliers: none."
    if not kept:
        return f"Outliers: {counted(count, 'example')}."
    worst = kept[0]
    who = f"position {worst['position']}" if worst["sample"] is None else f"sample {worst['sample']!r}"
    norm = f"a norm of {worst['norm']:.3g} where {worst['threshold']:.3g} would have passed"
    norm = norm if math.isfinite(worst["norm"]) else "a norm that is not finite"
    return f"Outliers: {counted(count, 'example')}. The worst is {who} at step {worst['step']:,}, with {norm}."


def _suspects(state: RunState) -> Iterator[str]:
    ranking = state.samples.rank(0, compare=True)
    if not ranking.total:
        return
    found = {cause: ids for cause, ids in ranking.by_cause(_NAMED).items() if ids}
    basis = "" if ranking.basis == "loss" else f" {BASES[ranking.basis]}"
    count = sum(ranking.counts.values())
    yield f"Suspects: {f'{count:,}' if count else 'none'} of {counted(ranking.total, 'sample')}.{basis}"
    for cause, ids in found.items():
        some = ", ".join(map(repr, ids)) + (", ..." if ranking.counts[cause] > len(ids) else "")
        yield f"  {cause}: {ranking.counts[cause]:,} ({some}). {MEANINGS[cause]}"


def _link(outputs: Outputs) -> Iterator[str]:
    if outputs.folder is not None and outputs.writer is not None:
        yield f"To see more, run: tensorboard --logdir {shlex.quote(str(outputs.folder.log_dir))}"
        yield f"and open {link(outputs.folder.path)}"
