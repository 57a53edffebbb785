"""The few lines with which a fit ends."""

import math
import shlex
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from lightning_pergrad.dashboard.link import link
from lightning_pergrad.reporting.reporter import Outputs
from lightning_pergrad.reporting.verdict import counted, verdict
from lightning_pergrad.tracking.state import RunState


def summary(lines: Mapping[int, Mapping[str, Any]], state: RunState, outputs: Outputs, said: Collection[str]) -> str:
    """From each optimizer's last history line. A reason that has been `said` is not given again."""
    rows = []
    for optimizer, line in sorted(lines.items()):
        found, whose = verdict([line]), f" (optimizer {optimizer})" if outputs.optimizers > 1 else ""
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
    yield from ()


def _link(outputs: Outputs) -> Iterator[str]:
    if outputs.folder is not None and outputs.writer is not None:
        yield f"To see more, run: tensorboard --logdir {shlex.quote(str(outputs.folder.log_dir))}"
        yield f"and open {link(outputs.folder.path)}"
