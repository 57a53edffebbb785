"""What the callbacks and `Monitor` all answer, during a fit and after it."""

import operator
import warnings
from abc import ABC, abstractmethod
from typing import Any

import pandas as pd

from lightning_pergrad.backward.options import check_count
from lightning_pergrad.base.aliases import Json
from lightning_pergrad.output.group_frames import NO_GROUPS, cosine_frame, table_of_groups
from lightning_pergrad.output.sample_frames import frame, with_preview_column
from lightning_pergrad.run.state import RunState
from lightning_pergrad.samples.neighbours import LIMIT
from lightning_pergrad.statistics.group_names import MOST_GROUPS, TOO_MANY

_NO_TABLE = (
    "pergrad has no samples in this process. Only rank 0 keeps them, once it has trained on samples whose ids are "
    "known: from a map-style dataset, or from sample_id=. Any process can call read_samples(log_dir)."
)
_NO_GROUPS = (
    "pergrad has seen no groups. They come from group=, from several loaders, or from a ConcatDataset of up to "
    f"{MOST_GROUPS} parts whose samples are known."
)


class Queries(ABC):
    @abstractmethod
    def _current_state(self) -> RunState:
        """With every step so far. This waits for the device."""

    def noise_scales(self, optimizer: int = 0) -> dict[str, tuple[float, float, float]]:
        """The running noise scale and the ends of its 95% interval, for the model as `""` and for each layer."""
        return self._current_state().noise_scales(optimizer)

    def groups(self, optimizer: int = 0) -> pd.DataFrame:
        """A row for each source: its examples, loss, norm, shares of noise and signal, noise scale and suspects.

        ```python
        callback = PerGradCallback(group="source")
        Trainer(callbacks=[callback]).fit(model, loader)
        print(callback.groups().sort_values("noise_share"))
        ```
        """
        return table_of_groups(self._groups(optimizer))

    def group_cosines(self, optimizer: int = 0) -> pd.DataFrame:
        """The cosines between the groups' mean gradients, without the bias from noise. NaN where it is too early.

        ```python
        agreement = callback.group_cosines().loc["web", "code"]
        ```
        """
        return cosine_frame(self._groups(optimizer))

    def _groups(self, optimizer: int) -> Json:
        state = self._current_state()
        if state.groups.is_refused:
            raise ValueError(f"{TOO_MANY}.")
        if (report := state.group_reports(exact=True).get(optimizer)) is None:
            warnings.warn(_NO_GROUPS, stacklevel=3)
            return NO_GROUPS
        return report.stored()

    def samples(self) -> pd.DataFrame:
        """The sample table so far, most suspect first, with each sample's cause and preview. Rank 0 has it.

        ```python
        samples = callback.samples()
        wrong = samples[samples.cause == "label"]
        ```
        """
        state = self._current_state()
        if not len(state.samples):
            warnings.warn(_NO_TABLE, stacklevel=2)
        ranking = state.samples.rank(len(state.samples), compare=True)
        return with_preview_column(frame(ranking.columns), state.details.stored(), state.album)

    def similar(self, sample: Any, count: int = 10) -> pd.DataFrame:
        """The rows of the `count` samples that are most like this one, nearest first, with their `distance`."""
        check_count("count", count, 1)
        state, sample = self._current_state(), sample if isinstance(sample, str) else operator.index(sample)
        if sample not in state.samples:
            raise KeyError(f"No sample {sample!r} has been trained on." if len(state.samples) else _NO_TABLE)
        if not (nearest := state.samples.similar([sample], count)[0]):
            raise ValueError(
                f"Sample {sample!r} has no sketch to compare with others. Sketches are kept of the first {LIMIT:,} "
                "samples, and not in checkpoints: after resuming, a sample has one once it has been trained on again."
            )
        ids, distances = zip(*nearest, strict=True)
        rows = with_preview_column(frame(state.samples.rows(ids)), state.details.stored(), state.album)
        rows.insert(1, "distance", distances)
        return rows
