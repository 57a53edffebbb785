"""Storing the batches that had outliers, so that they can be run again."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from lightning_pergrad.base.containers import map_batch
from lightning_pergrad.monitor.assembly import Commit
from lightning_pergrad.monitor.guard import WRITE
from lightning_pergrad.monitor.reports import Reports
from lightning_pergrad.reporting.files import pack_batch


def save_batches(commit: Commit, reports: Reports) -> None:
    """Wait for the commit's outliers, and store the micro-batches that have any. Collective."""
    state, own = reports.digest(), []
    with reports.guard("save a batch"):
        own = list(_packed(commit, reports))
    outliers = {stats.serial: flagged for stats, flagged in state.backlog}
    for serial, step, places, data in (
        item for told in reports.ranks.exchange("batches", own).values() for item in told
    ):
        if state.saved_batches >= reports.settings.save_batches:
            break
        number = state.count_saved_batch()
        with reports.guard(WRITE):
            if reports.ranks.rank == 0 and (folder := reports.folder()) is not None:
                path: Any = folder.save_batch(number, step, data)
                flagged = outliers[serial]
                flagged[:] = [dataclasses.replace(o, batch_path=path) if o.position in places else o for o in flagged]


def _packed(commit: Commit, reports: Reports) -> Iterable[tuple[int, int, range, bytes]]:
    """As bytes, so that a batch that cannot be pickled fails here and not between the ranks."""
    steps = {commit.serial(key): step for key, step in commit.steps.items()}
    for stats, outliers in reports.state.backlog:
        if stats.serial not in steps or stats.own is None:
            continue
        start = stats.own[0]
        for part in steps[stats.serial].parts:
            places, start = range(start, start + part.result.size), start + part.result.size
            if inside := [outlier for outlier in outliers if outlier.position in places]:
                batch = map_batch(lambda value: value.cpu() if hasattr(value, "cpu") else value, part.copy)
                rows, ids = [o.position - places.start for o in inside], [o.sample_id for o in inside]
                yield stats.serial, stats.step, places, pack_batch(stats.step, batch, rows, ids)
