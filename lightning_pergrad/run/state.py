"""Everything that a run remembers, and its form in a checkpoint."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from lightning_pergrad.base.aliases import Json, SampleId
from lightning_pergrad.output import formats
from lightning_pergrad.output.folder import Claimant
from lightning_pergrad.output.group_reports import GroupReport
from lightning_pergrad.output.stored import History, find_previews
from lightning_pergrad.samples.admission import Admission, HeldSteps, IdChange, on_rank
from lightning_pergrad.samples.details import SampleDetails
from lightning_pergrad.samples.index import as_array
from lightning_pergrad.samples.preview_data import Album, with_previews, without_previews
from lightning_pergrad.samples.revisits import Conclusion
from lightning_pergrad.samples.sample_table import SampleTable
from lightning_pergrad.samples.usual import Usual, UsualError
from lightning_pergrad.statistics.group_book import GroupBook
from lightning_pergrad.statistics.outliers import Flagged, Outlier
from lightning_pergrad.statistics.step_table import StepTable
from lightning_pergrad.statistics.tracker import Tracker


def _unique_name() -> str:
    return uuid.uuid4().hex[:12]  # This draws on no stream that training uses.


@dataclass
class RunState:
    """Every rank keeps the same trackers and groups. The rest is rank 0's alone."""

    trackers: dict[int, Tracker] = field(default_factory=dict)
    groups: GroupBook = field(default_factory=GroupBook)
    samples: SampleTable = field(default_factory=SampleTable)
    details: SampleDetails = field(default_factory=SampleDetails)
    album: Album = field(default_factory=dict)
    admission: Admission = field(default_factory=Admission)
    #: Whether each rank has samples of its own under the same indices, so that ids name the rank.
    by_rank: bool = False
    #: The changes that have not been dealt with yet, each with the table of the samples that it ended.
    changes: list[tuple[IdChange, SampleTable | None]] = field(default_factory=list)
    #: The steps that have not been reported yet, with their outliers.
    backlog: list[tuple[StepTable, Flagged]] = field(default_factory=list)
    #: The outliers that were in the backlog when the checkpoint was saved.
    carried: list[Outlier] = field(default_factory=list)
    saved_batches: int = 0
    #: See `Claimant`.
    run: str = field(default_factory=_unique_name)
    revision: str = ""
    #: The folder that has the previews. A checkpoint says only that, as people share checkpoints.
    previews_folder: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A pickled model may take its callback along, so this has no training data either."""
        self.admit(now=True)
        details = SampleDetails(without_previews(self.details.stored()))
        return vars(self) | {"backlog": [], "details": details, "album": {}}

    def add(self, table: StepTable, keeps_samples: bool) -> None:
        if table.optimizer not in self.trackers:
            self.trackers[table.optimizer] = Tracker(table.layers.names)
        if self.by_rank and not np.isnan(table.examples.prints).all():
            table, _ = IdChange(0, by_rank=True).applied(table, {})
        table = self.groups.add(table)
        flagged = self.trackers[table.optimizer].add(table)
        self.backlog.append((table, flagged))
        self.revision = _unique_name()
        if keeps_samples:
            self.admission.hold(HeldSteps(table, flagged, self.trackers[table.optimizer].detector.is_ruined))
            self.admit(now=False)

    def admit(self, now: bool) -> None:
        """Let the waiting steps into the sample table, unless more are needed to tell whose they are and may come."""
        while isinstance(found := self.admission.judge(now), IdChange):
            self.keep_apart(found)
        if found is Conclusion.SAME:
            for steps in self.admission.release():
                self.samples.add(*steps)

    def keep_apart(self, change: IdChange) -> None:
        """Give the samples so far the names that tell them from those to come, or else begin a new table."""

        def name(sample: SampleId, step: int) -> SampleId:
            return change.name(sample, step, self.admission.first_ranks(as_array([sample])).item())

        self.details.rename(name)
        self.album.clear()
        self.changes.append((change, None if change.by_rank else self.samples))
        if change.by_rank:
            self.samples.rename(lambda ids: as_array(list(map(on_rank, ids, self.admission.first_ranks(ids)))))
        else:
            base_indices, self.samples = self.samples.base_indices, SampleTable()
            self.samples.base_indices = base_indices
        self.admission.start_again(change)
        self.rename_backlog(change)

    def rename_backlog(self, change: IdChange) -> None:
        """Every rank does this, as each looks for previews in its own backlog."""
        self.by_rank |= change.by_rank
        self.backlog = [change.applied(*steps) for steps in self.backlog]

    def clear_backlog(self) -> None:
        """Its steps have been reported."""
        for table, _ in self.backlog:
            self.trackers[table.optimizer].incidents.unreported.clear()
        self.backlog, self.carried = [], []

    def claimant(self) -> Claimant:
        """The state as it is now, for the folder in which it is to be continued."""
        norms = np.concatenate([[], *(tracker.detector.norms for tracker in self.trackers.values())])

        def recognises(history: History) -> bool:
            # A line's quantiles are norms of its steps, to the last bit.
            quantiles = [line["quantiles"] for lines in history.lines.values() for line in lines]
            return bool(np.isin(quantiles, norms).any())

        return Claimant(self.run, self.revision, recognises)

    def recover_previews(self, folders: Sequence[formats.Location] = ()) -> None:
        """Read them from where the checkpoint says, or else from one of these `folders`, where the logs may be now."""
        if self.previews_folder is None:
            return
        # A checkpoint may be a stranger's, and is no reason to connect to a store that the run does not use.
        stores = {urlsplit(folder)[:2] for folder in folders if isinstance(folder, str)}
        place = formats.locate(self.previews_folder)
        recorded = [place] if not isinstance(place, str) or urlsplit(place)[:2] in stores else []
        if previews := find_previews(self.run, [*recorded, *folders]):
            self.add_previews(previews)

    def add_previews(self, previews: Json) -> None:
        self.details = SampleDetails(with_previews(self.details.stored(), previews))
        self.album = previews["album"] | self.album

    def noise_scales(self, optimizer: int) -> dict[str, tuple[float, float, float]]:
        """The noise scale and the ends of its interval, for the model as `""` and for each layer that was measured."""
        if (tracker := self.trackers.get(optimizer)) is None:
            return {}
        named = zip(("", *tracker.layers), (1, *tracker.usual), tracker.noise_scales()[0].T.tolist(), strict=True)
        return {name: tuple(row) for name, usual, row in named if usual > 0}

    def group_reports(self, exact: bool) -> dict[int, GroupReport]:
        """For each optimizer that has groups. Unless `exact`, their suspects are counted only now and then."""
        names, windows = self.groups.names, self.groups.by_optimizer
        suspects = self.samples.suspects_by_group(exact) if windows and len(self.samples) else None
        return {optimizer: GroupReport(names, each, suspects) for optimizer, each in windows.items()}

    def state(self) -> dict[str, Any]:
        """Tensors and plain values only, so that it loads with `weights_only=True`."""
        unreported = [*self.carried, *(outlier for _, flagged in self.backlog for outlier in flagged.values())]
        return {
            "version": formats.VERSION,
            "trackers": {index: tracker.state() for index, tracker in self.trackers.items()},
            "groups": self.groups.state(),
            "samples": self.samples.state(),
            "admission": self.admission.state(),
            "by_rank": self.by_rank,
            "details": json.dumps(without_previews(self.details.stored())),
            "outliers": [[o.step, o.optimizer, o.position, o.sample_id, o.norm, o.threshold] for o in unreported],
            **{name: getattr(self, name) for name in ("saved_batches", "run", "revision", "previews_folder")},
        }

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "RunState":
        for version, migrate in enumerate((_from_version_1, _from_version_2), 1):
            if state.get("version") == version:
                state = migrate(state)
        if state.get("version") != formats.VERSION:
            raise ValueError(
                f"The saved statistics have format {state.get('version')!r}, and this release reads formats up to "
                f"{formats.VERSION}. Upgrade lightning-pergrad to continue them."
            )
        restored = cls(
            trackers={index: Tracker.restore(tracker) for index, tracker in state["trackers"].items()},
            groups=GroupBook.restore(state.get("groups")),
            samples=SampleTable.restore(state["samples"]),
            admission=Admission.restore(state.get("admission")),
            by_rank=state.get("by_rank", False),
            details=SampleDetails(json.loads(state["details"])),
            carried=[Outlier(*fields) for fields in state["outliers"]],
            **{name: state[name] for name in ("saved_batches", "run", "revision", "previews_folder")},
        )
        restored.recover_previews()
        return restored


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """It had no labels or rarities, and kept the usual loss with each tracker."""
    usual = {
        index: Usual(UsualError(tracker["usual_error"], tracker["usual_error"], tracker["examples"])).state()
        for index, tracker in state["trackers"].items()
    }
    samples = state["samples"] | {"more": {}, "usual": usual, "supervised": False, "reads_losses": True}
    return state | {"version": 2, "samples": samples}


def _from_version_2(state: dict[str, Any]) -> dict[str, Any]:
    """Its runs had no names, and its details held the previews, which go to the folder from here on."""
    names = {"run": _unique_name(), "revision": "", "previews_folder": None}
    return state | names | {"version": 3, "details": state["dossiers"]}
