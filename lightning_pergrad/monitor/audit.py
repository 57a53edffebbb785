"""What `samples` and `similar` give, on the callback and on a `Monitor`."""

import operator
import warnings
from typing import TYPE_CHECKING, Any

from lightning_pergrad.backward.options import check_count
from lightning_pergrad.reporting import sample_table
from lightning_pergrad.reporting.files import Folder
from lightning_pergrad.tracking.neighbours import LIMIT
from lightning_pergrad.tracking.state import RunState

if TYPE_CHECKING:
    from pandas import DataFrame

_NO_TABLE = (
    "pergrad has no samples in this process. Only rank 0 keeps them, once it has trained on samples whose ids are "
    "known: from a map-style dataset, or from sample_id=. Any process can call read_samples(log_dir)."
)


def samples(state: RunState, folder: Folder | None) -> "DataFrame":
    if not len(state.samples):
        warnings.warn(_NO_TABLE, stacklevel=3)
    ranking = state.samples.rank(len(state.samples), compare=True)
    return sample_table.frame_of(ranking, folder.base_indices if folder else None, state.details.stored())


def similar(state: RunState, sample: Any, count: int) -> "DataFrame":
    check_count("count", count, 1)
    sample = sample if isinstance(sample, str) else operator.index(sample)
    if sample not in state.samples:
        raise KeyError(f"No sample {sample!r} has been trained on." if len(state.samples) else _NO_TABLE)
    if not (nearest := state.samples.similar([sample], count)[0]):
        raise ValueError(
            f"Sample {sample!r} has no sketch to compare with others. Sketches are kept of the first {LIMIT:,} "
            "samples, and not in checkpoints: after resuming, a sample has one once it has been trained on again."
        )
    ids, distances = zip(*nearest, strict=True)
    rows = sample_table.frame(state.samples.rows(ids), state.details.stored())
    rows.insert(1, "distance", distances)
    return rows
