"""What each sample's visits have shown over the whole run, in bounded host memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from lightning_pergrad.base.aliases import Array, SampleId
from lightning_pergrad.samples.causes import CAUSES, SPOILED, Means, Verdicts
from lightning_pergrad.samples.index import SampleIndex, as_array, grown
from lightning_pergrad.samples.judges import Judges
from lightning_pergrad.samples.neighbours import Neighbours
from lightning_pergrad.samples.ranking import OF_EACH_CAUSE, WATCHED, WATCHED_OF_EACH, Ranking, choose
from lightning_pergrad.samples.texts import TextReader, TextTraits
from lightning_pergrad.samples.usual import Usual, relative
from lightning_pergrad.statistics.group_names import GroupName
from lightning_pergrad.statistics.step_table import StepTable

#: Sums over a sample's visits, which a checkpoint holds as one matrix. `loss` is relative to the usual one.
_SUMS = ("visits", "flags", "loss", "norm", "level", "roughness")
#: The visits without targets, those whose loss could not be read, the relative norms of those, and by how much the
#: weights in `loss` are below 1.
_MORE_SUMS = ("empty", "unread", "stand_in", "discount")
#: Each column's type, and what it holds until it is written. One that is never written takes no memory.
_COLUMNS: dict[str, tuple[type, float]] = {
    **dict.fromkeys((*_SUMS, *_MORE_SUMS, "weight"), (np.float32, 0)),
    # Means over the visits, those of predictions by `weight`. A rival counts where it is the likeliest.
    **dict.fromkeys(("cross_roughness", "preference", "rarity", "label_prob"), (np.float16, np.nan)),
    **dict.fromkeys(TextTraits._fields, (np.float16, np.nan)),
    **dict.fromkeys(("rival_prob", "second_prob"), (np.float16, 0)),
    **dict.fromkeys(("label", "rival", "second"), (np.int32, -1)),
    "group": (np.int16, -1),
}
#: A label that differs between visits, such as a place in the batch, is not the sample's.
_CHANGING = -2
#: After this many visits a sample's predictions weigh less and less, as the model is learning its label by heart.
_FRESH = 10
#: On this many pairs, what a model prefers is still chance.
_FIRST_PAIRS = 24
#: At this many samples with integer ids, or with text, the table drops its less suspect half.
_MOST_NUMBERED, _MOST_NAMED = 1 << 24, 1 << 20
#: Cut-offs come from about this many samples, and samples are judged this many at a time.
_CHUNK = 1 << 16
#: The cut-offs by which samples are chosen for previews come from this many.
_FEW = 1 << 12


class SampleTable:
    def __init__(self) -> None:
        self._index, self._neighbours = SampleIndex(), Neighbours()
        self._texts = TextReader()
        self._columns: dict[str, Array] = {}
        self._usual: dict[int, Usual] = defaultdict(Usual)
        self._supervised, self._reads_losses = False, True
        #: The cut-offs as they last were, and the number of visits since.
        self._judges: Judges | None = None
        self._unjudged = 0
        self._group_names: tuple[GroupName, ...] = ()
        #: Each group's number of suspects as it last was, and the number of visits since.
        self._suspects, self._uncounted = np.zeros(0, int), 0
        #: Each slot's copy, if no sketch has changed since they were sought.
        self._copies: Array | None = None
        #: Under a `Subset`, each id's index in the dataset beneath.
        self.base_indices: Array | None = None
        #: The number of samples that have been dropped to make room.
        self.forgotten = 0

    def __len__(self) -> int:
        return len(self._index)

    def __contains__(self, sample: SampleId) -> bool:
        return bool(self._index.find(as_array([sample]))[0] >= 0)

    @np.errstate(all="ignore")
    def add(self, table: StepTable, flagged: Iterable[int], is_ruined: Array) -> None:
        """Count a visit to each sample of these steps.

        The examples in the rows `flagged` were outliers. A step whose weights are ruined is compared only with itself.
        """
        is_usable = table.is_measured & ~table.overflows & [facts.has_ids for facts in table.facts]
        if not is_usable.any():
            return
        if len(self) >= (_MOST_NAMED if self._index.has_text else _MOST_NUMBERED):
            self._drop_half()
        self._supervised |= any(facts.is_supervised for facts in table.facts)
        visits, examples = self._visits(table, is_usable, flagged, is_ruined), table.examples
        is_counted = visits.pop("counted")
        rows = slice(None) if is_counted.all() else is_counted
        visits, features = _at(visits, rows), examples.features[rows]
        slots = visits["slot"] = self._index.take(visits.pop("id"))
        visits["rarity"] = self._usual[table.optimizer].features.rarity(features)
        sketches = examples.input_sketches[rows], examples.input_keys[rows], examples.view_sketches[rows]
        self._neighbours.put(slots, *sketches, features)
        self._copies, self._unjudged = None, self._unjudged + len(slots)
        self._note_groups(table.group_names, slots, visits.pop("group"))
        if any(examples.texts.tolist()):
            self._note_texts(self._texts.read(slots, examples.texts[rows]))
        for rows in _in_rounds(visits["slot"]):
            own = _at(visits, rows)
            slots = own["slot"]
            # A visit on which the input was not described again leaves its mean roughness as it is.
            roughness = self._read("roughness", slots) / self._read("visits", slots)
            own["roughness"] = np.where(np.isnan(own["roughness"]), roughness, own["roughness"])
            for name in (*_SUMS, *_MORE_SUMS):
                if name in _SUMS or own[name].any():
                    self._column(name)[slots] += own[name]
            rates = 1 / self._columns["visits"][slots]
            for name in ("rarity", "cross_roughness", "preference"):
                self._average(name, slots, rates, own[name])
            if (own["label"] >= 0).any():
                self._add_votes(own)

    def _note_texts(self, traits: dict[int, TextTraits]) -> None:
        for name, values in zip(TextTraits._fields, zip(*traits.values(), strict=True), strict=False):
            self._column(name)[list(traits)] = values

    def _note_groups(self, names: tuple[GroupName, ...], slots: Array, groups: Array) -> None:
        self._group_names, self._uncounted = names, self._uncounted + len(slots)
        if names:
            self._column("group")[slots[groups >= 0]] = groups[groups >= 0]
        else:  # There may have been some, until they became too many.
            self._columns.pop("group", None)

    def _visits(self, table: StepTable, is_usable: Array, flagged: Iterable[int], is_ruined: Array) -> dict[str, Array]:
        """What each example adds to its sample's columns."""
        examples, steps, usual = table.examples, table.steps, self._usual[table.optimizer]
        reads = ~steps.all(np.isnan(examples.losses))
        for step in np.flatnonzero(is_usable).tolist():
            # One example alone always has a loss, also where larger batches show that it is no term of theirs.
            reads[step] = self._reads_losses = bool(reads[step] and (self._reads_losses or steps.sizes[step] > 1))
        reads, is_usable, is_empty = steps.spread(reads), steps.spread(is_usable), examples.targets == 0
        is_flagged = np.zeros(len(reads), bool)
        is_flagged[list(flagged)] = True
        errors = np.where(reads, examples.losses, examples.norms)
        is_sound = np.isfinite(examples.norms + errors) & ~is_empty
        is_ordinary = is_sound & is_usable & ~is_flagged
        of_losses = usual.loss.follow(errors, is_ordinary & reads, steps, is_ruined)
        of_norms = usual.norm.follow(errors, is_ordinary & ~reads, steps, is_ruined)
        doubt, _ = usual.doubt.follow(
            1 - examples.label_probs, is_usable & (examples.label_probs >= 0), steps, is_ruined
        )
        is_pair = np.isfinite(examples.preferences)
        has_learnt = usual.preference.seen + is_pair.cumsum() > _FIRST_PAIRS
        _, firmness = usual.preference.follow(examples.preferences, is_pair, steps, is_ruined)
        errors = np.where(is_sound, relative(errors, *np.where(reads, of_losses, of_norms)), SPOILED)
        errors, is_unread = errors.clip(-SPOILED, SPOILED) * ~is_empty, ~reads & ~is_empty
        # A classifier's losses count at their own size, as in their plain mean, so late ones count less. Other losses
        # may fall by orders of magnitude, and the first epoch would then decide alone.
        discount = (1 - of_losses[1].clip(1e-3, 10)) * (is_sound & reads & (examples.labels >= 0))
        return {
            "id": examples.ids,
            "group": examples.groups,
            # Once the weights are spoiled no gradient is finite, and that is not these examples' fault.
            "counted": is_usable & (is_sound | is_flagged | is_empty),
            "visits": np.ones(len(errors)),
            "flags": is_flagged,
            "empty": is_empty,
            "unread": is_unread,
            "loss": errors * (~is_unread - discount),
            "stand_in": errors * is_unread,
            "discount": discount,
            "norm": examples.norms,
            "level": examples.levels,
            "roughness": examples.roughness,
            "cross_roughness": examples.cross_roughness,
            "preference": np.where(has_learnt, examples.preferences / firmness, np.nan),
            "label": examples.labels,
            "label_prob": examples.label_probs,
            "rival": examples.rivals,
            "rival_prob": examples.rival_probs,
            # Predictions say little about wrong labels before the model has learnt, and once it knows all by heart.
            "weight": doubt * (1 - doubt) ** 3 + 1e-9,
        }

    def _column(self, name: str) -> Array:
        """For writing."""
        kind, fill = _COLUMNS[name]
        column = self._columns.get(name)
        column = self._columns[name] = grown(np.empty(0, kind) if column is None else column, len(self), fill)
        return column

    def _read(self, name: str, slots: Array) -> Array:
        if name not in self._columns:
            return np.full(len(slots), _COLUMNS[name][1], np.result_type(_COLUMNS[name][0], np.int16))
        values = self._column(name)[slots]
        return values.astype(np.float32) if values.dtype == np.float16 else values

    def _average(self, name: str, slots: Array, rates: Array, values: Array) -> None:
        if not (unknown := np.isnan(values)).all():
            old, values = self._read(name, slots), values.clip(-SPOILED, SPOILED)
            self._column(name)[slots] = np.where(
                np.isnan(old), values, np.where(unknown, old, old + rates * (values - old))
            )

    def _add_votes(self, visits: dict[str, Array]) -> None:
        """Two rivals are followed. A third takes the place of the second if it is stronger."""
        slots, labels = visits["slot"], np.fmax(visits["label"], -1)
        before = self._read("label", slots)
        is_same = (before == labels) | (before == -1)
        self._column("label")[slots] = np.where(labels < 0, before, np.where(is_same, labels, _CHANGING))
        if not (known := np.isfinite(visits["label_prob"] + visits["rival_prob"])).any():
            return
        names = "slot", "weight", "label_prob", "rival", "rival_prob"
        slots, weights, probs, rivals, votes = (visits[name][known] for name in names)
        weights = weights * np.minimum(1, _FRESH / self._read("visits", slots)) ** 2
        self._column("weight")[slots] += weights
        rates = weights / self._read("weight", slots)
        self._average("label_prob", slots, rates, probs)
        first, second, votes = self._read("rival", slots), self._read("second", slots), votes * rates
        of_first = self._read("rival_prob", slots) * (1 - rates) + votes * (rivals == first)
        of_second = self._read("second_prob", slots) * (1 - rates) + votes * (rivals == second)
        enters = (rivals != first) & (votes >= of_second)
        second, of_second = np.where(enters, rivals, second), np.where(enters, votes, of_second)
        classes, means = np.array([first, second]), np.array([of_first, of_second])
        leads = (of_second > of_first) | (first < 0)
        self._column("rival")[slots], self._column("second")[slots] = np.where(leads, classes[::-1], classes)
        self._column("rival_prob")[slots], self._column("second_prob")[slots] = np.where(leads, means[::-1], means)

    def _drop_half(self) -> None:
        self._fit(_CHUNK)
        scores = np.concatenate([self._verdicts(slots).scores for slots in _chunks(np.arange(len(self)))])
        kept = np.sort(np.argsort(-scores)[: len(self) // 2])
        columns, ids = {name: self._read(name, kept) for name in self._columns}, self._index.ids[kept]
        self.forgotten += len(self) - len(kept)
        self._index, self._columns = SampleIndex(), {}
        self._insert(ids, columns)
        self._neighbours.keep(kept)
        self._texts = TextReader()

    def rename(self, renamed: Callable[[Array], Array]) -> None:
        """Give the samples the ids that this function makes of theirs, which must stay distinct."""
        ids, self._index = renamed(self._index.ids), SampleIndex()
        self._index.take(ids)

    def _insert(self, ids: Array, columns: dict[str, Array]) -> None:
        slots = self._index.take(ids)
        for name, values in columns.items():
            self._column(name)[slots] = values

    def _is_unread(self, slots: Array) -> Array:
        """Losses and norms are never mixed in one mean: a sample goes by the kind that it has had more often."""
        return np.asarray(2 * self._read("unread", slots) > self._read("visits", slots) - self._read("empty", slots))

    @np.errstate(all="ignore")
    def _means(self, slots: Array) -> Means:
        def read(name: str) -> Array:
            return self._read(name, slots)

        visits, labels = read("visits"), read("label").clip(-1)
        read_visits = (visits - read("empty") - read("unread") - read("discount")).clip(1e-4)
        inputs = read("level") / visits, read("roughness") / visits, read("cross_roughness")
        return Means(
            errors=np.where(self._is_unread(slots), read("stand_in") / read("unread"), read("loss") / read_visits),
            is_empty=read("empty") == visits,
            flags=read("flags"),
            inputs=np.stack(inputs, 1),
            texts=np.stack(list(map(read, TextTraits._fields)), 1),
            preferences=read("preference"),
            rarity=read("rarity"),
            labels=labels,
            label_probs=np.where(labels < 0, np.nan, read("label_prob")),
            rivals=read("rival"),
            rival_probs=read("rival_prob"),
        )

    def _fit(self, count: int) -> None:
        """Take the cut-offs from about `count` samples."""
        groups = self._column("group")[: len(self)] if self._group_names else np.zeros(0, int)
        self._judges, self._unjudged = Judges(self._means, len(self), groups, count, self._supervised), 0

    def _verdicts(self, slots: Array, copies: Array | None = None) -> Verdicts:
        assert self._judges is not None
        has_copy = np.zeros(len(slots), bool) if copies is None else copies[slots] >= 0
        return self._judges(self._means, slots, self._read("group", slots), has_copy)

    def rank(self, count: int, compare: bool = False) -> Ranking:
        """The `count` most suspect samples, and the most telling of each cause. Duplicates are sought on `compare`."""
        if compare and self._copies is None:
            self._note_texts(self._texts.so_far())
            self._copies = grown(self._neighbours.copies(), len(self), -1)
        self._fit(_CHUNK)
        return self._rank(np.arange(len(self)), count, OF_EACH_CAUSE, self._copies if compare else None)

    def suspects_by_group(self, exact: bool) -> Array:
        """Unless `exact`, they are counted again only after half as many visits as there are samples."""
        if exact:
            return self.rank(0, compare=True).by_group
        if 2 * self._uncounted >= len(self) or not len(self._suspects):
            self._suspects, self._uncounted = self.rank(0).by_group, 0
        return self._suspects

    def watched_among(self, ids: Array) -> list[SampleId]:
        """Those of these samples that should have previews. The time that this takes does not grow with the table."""
        if self._judges is None or 2 * self._unjudged >= len(self):
            self._fit(_FEW)
        slots = self._index.find(ids)
        return self._rank(np.unique(slots[slots >= 0]), WATCHED, WATCHED_OF_EACH, None).ids

    def _rank(self, among: Array, count: int, of_each_cause: int, copies: Array | None) -> Ranking:
        tally, unread, by_group = np.zeros(len(CAUSES), int), 0, np.zeros(len(self._group_names) + 1, int)
        best = [np.empty(0, int), np.empty(0), np.empty(0, np.int8), np.empty(0)]
        for slots in _chunks(among):
            verdicts = self._verdicts(slots, copies)
            tally += np.bincount(verdicts.codes, minlength=len(CAUSES))
            by_group += np.bincount(self._read("group", slots[verdicts.codes > 0]) + 1, minlength=len(by_group))
            unread += int(self._is_unread(slots).sum())
            new = slots, verdicts.scores, verdicts.codes, self._priorities(slots, verdicts, copies)
            best = [np.append(*pair) for pair in zip(best, new, strict=True)]
            chosen = choose(best[1], best[2], best[3], count, of_each_cause)
            best = [values[chosen] for values in best]
        slots = best[0] if copies is None else np.setdiff1d(np.append(best[0], copies[best[0]]), -1)
        parts = [self._rows(part, copies) for part in _chunks(slots)]
        ties = slots if self._index.has_text else self._index.ids[slots]
        order = np.lexsort((ties, -np.concatenate([part["score"] for part in parts])))
        columns = {name: np.concatenate([part.pop(name) for part in parts])[order] for name in list(parts[0])}
        counts = dict(zip(CAUSES[1:], tally[1:].tolist(), strict=True))
        basis = "mixed" if unread + counts["empty"] < len(among) else "gradient_norm"
        compared = 0 if copies is None else len(self._neighbours.searchable())
        basis = basis if unread else "loss"
        return Ranking(columns, columns.pop("priority"), len(among), counts, by_group[1:], basis, compared)

    def _priorities(self, slots: Array, verdicts: Verdicts, copies: Array | None) -> Array:
        """Rare samples go by their rarity, and copies side by side."""
        pairs = slots if copies is None else np.minimum(slots, copies[slots])
        kinds = [verdicts.codes == CAUSES.index(cause) for cause in ("rare", "duplicate")]
        return np.select(kinds, [self._read("rarity", slots), -pairs], verdicts.scores)

    def _rows(self, slots: Array, copies: Array | None) -> dict[str, Array]:
        means, verdicts, is_unread = self._means(slots), self._verdicts(slots, copies), self._is_unread(slots)
        visits, partners = self._read("visits", slots), np.full(len(slots), None, object)
        if copies is not None:
            partners[copies[slots] >= 0] = self._index.ids[copies[slots][copies[slots] >= 0]]
        groups = np.array([*self._group_names, None], object)[self._read("group", slots)]
        favoured = np.where(means.rival_probs > means.label_probs, means.rivals, means.labels)
        return {
            "sample": self._index.ids[slots].astype(object),
            **(
                {}
                if self.base_indices is None
                else {"base_index": _looked_up(self.base_indices, self._index.ids[slots])}
            ),
            "score": verdicts.scores,
            "cause": np.array(CAUSES, object)[verdicts.codes],
            **({"group": groups} if self._group_names else {}),
            "relative_loss": np.where(is_unread, np.nan, means.errors),
            "input_oddness": verdicts.oddness,
            "mean_norm": self._read("norm", slots) / visits,
            "visits": visits.astype(int),
            "flags": means.flags.astype(int),
            "rarity": means.rarity,
            "duplicate_of": partners,
            "label": means.labels,
            "suggested_label": np.where(np.isnan(means.label_probs), -1, favoured),
            "confidence": np.maximum(means.label_probs, means.rival_probs),
            "basis": np.array(["loss", "gradient_norm"], object)[is_unread.astype(int)],
            "priority": self._priorities(slots, verdicts, copies),
        }

    def rows(self, samples: Sequence[SampleId]) -> dict[str, Array]:
        """The columns of these samples, which the table has. Duplicates are not sought for this."""
        self._fit(_CHUNK)
        return self._rows(self._index.find(as_array(samples)), self._copies)

    def similar(self, samples: Sequence[SampleId], count: int) -> list[list[tuple[SampleId, float]]]:
        """For each sample, its nearest and their distances. One that has no sketch has none."""
        found, ids = self._neighbours.similar(self._index.find(as_array(samples)), count), self._index.ids
        return [[(ids.item(slot), distance) for slot, distance in each] for each in found]

    def state(self) -> dict[str, Any]:
        """Without the sketches. Samples are `indexed` if all ids are integers, and otherwise `keyed`."""
        self._note_texts(self._texts.so_far())
        order, more = np.arange(len(self)), [name for name in self._columns if name not in _SUMS]
        direct, keyed = np.split(order, [0 if self._index.has_text else len(self)])
        return {
            "indices": torch.from_numpy(self._index.ids[direct].astype(np.int64)),
            "indexed": torch.from_numpy(np.stack([self._read(name, direct) for name in _SUMS], 1)),
            "keys": self._index.ids[keyed].tolist(),
            "keyed": torch.from_numpy(np.stack([self._read(name, keyed) for name in _SUMS], 1)),
            "more": {name: torch.from_numpy(self._column(name)[order]) for name in more},
            "usual": {index: usual.state() for index, usual in self._usual.items()},
            "group_names": list(self._group_names),
            "supervised": self._supervised,
            "reads_losses": self._reads_losses,
        }

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "SampleTable":
        table, count = cls(), len(state["indices"])
        more = {name: values.numpy(force=True) for name, values in state["more"].items()}
        if "variety" in more:  # Version 2 had the share of the pairs that are new.
            more["repeats"] = 1 - more.pop("variety")
        for ids, sums, rows in (
            (state["indices"].numpy(force=True), state["indexed"], slice(count)),
            (as_array(state["keys"]), state["keyed"], slice(count, None)),
        ):
            columns = dict(zip(_SUMS, sums.numpy(force=True).T, strict=True))
            table._insert(ids, columns | {name: values[rows] for name, values in more.items()})
        table._usual.update({index: Usual.restore(usual) for index, usual in state["usual"].items()})
        table._group_names = tuple(state.get("group_names", ()))
        table._supervised, table._reads_losses = state["supervised"], state["reads_losses"]
        return table


def _chunks(slots: Array) -> list[Array]:
    return np.split(slots, range(_CHUNK, len(slots), _CHUNK))


def _looked_up(base_indices: Array, ids: Array) -> Array:
    """-1 for an id that is no index."""
    size = len(base_indices)
    places = np.array([key if isinstance(key, int) and 0 <= key < size else -1 for key in ids.tolist()], int)
    return np.where(places < 0, -1, base_indices[places])


def _at(columns: dict[str, Array], rows: Array | slice) -> dict[str, Array]:
    return {name: values[rows] for name, values in columns.items()}


def _in_rounds(slots: Array) -> list[Array]:
    """The places of each slot's first visit, then those of its second, and so on."""
    order = np.argsort(slots, kind="stable")
    earlier = np.arange(len(slots)) - np.searchsorted(slots[order], slots[order])
    return np.split(order[np.argsort(earlier, kind="stable")], np.bincount(earlier).cumsum()[:-1])
