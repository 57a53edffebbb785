"""What each sample's visits have shown over the whole run, in bounded host memory."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from lightning_pergrad.tracking.causes import CAUSES, SPOILED, Judge, Means, Verdicts
from lightning_pergrad.tracking.host_stats import SKETCHES, Array, HostStats, SampleId
from lightning_pergrad.tracking.neighbours import Neighbours
from lightning_pergrad.tracking.outliers import Outlier
from lightning_pergrad.tracking.ranking import Ranking, choose
from lightning_pergrad.tracking.slots import Slots, as_array, grown
from lightning_pergrad.tracking.usual import Usual

#: Sums over a sample's visits, which a checkpoint holds as one matrix. `loss` is relative to the usual one.
_SUMS = ("visits", "flags", "loss", "norm", "level", "roughness")
#: The visits without targets, those whose loss could not be read, the relative norms of those, and by how much the
#: weights in `loss` are below 1.
_MORE_SUMS = ("empty", "unread", "stand_in", "discount")
#: Each column's type, and what it holds until it is written. One that is never written takes no memory.
_COLUMNS: dict[str, tuple[type, float]] = {
    **dict.fromkeys((*_SUMS, *_MORE_SUMS, "weight"), (np.float32, 0)),
    # Means over the visits, those of predictions by `weight`. A rival counts where it is the likeliest.
    **dict.fromkeys(("cross_roughness", "variety", "rarity", "label_prob"), (np.float16, np.nan)),
    **dict.fromkeys(("rival_prob", "second_prob"), (np.float16, 0)),
    **dict.fromkeys(("label", "rival", "second"), (np.int32, -1)),
}
#: A label that differs between visits, such as a place in the batch, is not the sample's.
_CHANGING = -2
#: After this many visits a sample's predictions weigh less and less, as the model is learning its label by heart.
_FRESH = 10
#: The dictionary of ids that are not small integers drops its less suspect half when it holds this many.
_KEYED = 1 << 20
#: Cut-offs come from about this many samples, and samples are judged this many at a time.
_CHUNK = 1 << 16


class SampleTable:
    def __init__(self) -> None:
        self._slots, self._neighbours = Slots(), Neighbours()
        self._columns: dict[str, Array] = {}
        self._usual: dict[int, Usual] = defaultdict(Usual)
        self._supervised, self._reads_losses = False, True
        #: The cut-offs as they last were, and each slot's copy if no sketch has changed since they were sought.
        self._judge: Judge | None = None
        self._copies: Array | None = None

    def __len__(self) -> int:
        return self._slots.count

    @np.errstate(all="ignore")
    def add(self, steps: Iterable[tuple[HostStats, list[Outlier]]]) -> None:
        """Count a visit to each sample of these steps. It is much cheaper to give many at once."""
        for index, alike in itertools.groupby(steps, lambda step: step[0].optimizer):
            found = [
                self._visits(stats, outliers)
                for stats, outliers in alike
                if stats.ids is not None and stats.coverage.measured and not stats.overflow
            ]
            if found:
                visits = {name: np.concatenate([each[name] for each in found]) for name in found[0]}
                self._add(_at(visits, visits.pop("counted")), self._usual[index])

    def _visits(self, stats: HostStats, outliers: list[Outlier]) -> dict[str, Any]:
        count, usual = len(stats.norms), self._usual[stats.optimizer]
        # One example alone always has a loss, also where larger batches show that it is no term of theirs.
        reads = self._reads_losses = not np.isnan(stats.losses).all() and (self._reads_losses or count > 1)
        self._supervised |= stats.supervised
        errors, flags, empty = stats.losses if reads else stats.norms, np.zeros(count, bool), stats.targets == 0
        flags[[stats.index(outlier.position) for outlier in outliers]] = True
        sound = np.isfinite(stats.norms + errors) & ~empty
        (usual_error := usual.loss if reads else usual.norm).add(errors[sound & ~flags])
        usual.doubt.add(1 - stats.label_probs[stats.label_probs >= 0])
        return {
            "id": stats.ids,
            # Once the weights are spoiled no gradient is finite, and that is not these examples' fault.
            "counted": sound | flags | empty,
            "error": np.where(sound, usual_error.relative(errors), SPOILED),
            "unread": np.zeros(count, bool) if reads else ~empty,
            "flags": flags,
            "empty": empty,
            "norm": stats.norms,
            "level": stats.levels,
            "roughness": stats.roughness,
            "targets": stats.targets,
            "label": stats.labels,
            "label_prob": stats.label_probs,
            "rival": stats.rivals,
            "rival_prob": stats.rival_probs,
            # Predictions say little about wrong labels before the model has learnt, and once it knows all by heart.
            "weight": np.full(count, usual.doubt.mean * (1 - usual.doubt.mean) ** 3 + 1e-9),
            # A classifier's losses count at their own size, as in their plain mean, so late ones count less. Other
            # losses may fall by orders of magnitude, and the first epoch would then decide alone.
            "discount": (1 - min(max(usual.loss.size, 1e-3), 10)) * (sound & reads & (stats.labels >= 0)),
            "sketches": np.full(count, np.nan, SKETCHES) if stats.sketches is None else stats.sketches,
        }

    def _add(self, visits: dict[str, Array], usual: Usual) -> None:
        if len(self._slots.keys) >= _KEYED:
            self._drop_keys()
        sketches, errors = visits.pop("sketches"), visits.pop("error").clip(-SPOILED, SPOILED) * ~visits["empty"]
        visits |= {"slot": self._slots.take(visits.pop("id")), "visits": np.ones(len(errors))}
        visits |= {"loss": errors * (~visits["unread"] - visits["discount"]), "stand_in": errors * visits["unread"]}
        visits |= {
            "rarity": usual.features.rarity(sketches["features"]),
            "cross_roughness": sketches["cross_roughness"],
        }
        # Text has about as many different pairs of tokens as it has targets, or more. A repeated phrase has few.
        visits["variety"] = np.minimum(sketches["pairs"] / visits["targets"], 1)
        self._neighbours.put(visits["slot"], sketches)
        self._copies = None
        for rows in _in_rounds(visits["slot"]):
            own = _at(visits, rows)
            slots = own["slot"]
            for name in (*_SUMS, *_MORE_SUMS):
                if name in _SUMS or own[name].any():
                    self._column(name)[slots] += own[name]
            rates = 1 / self._columns["visits"][slots]
            for name in ("rarity", "cross_roughness", "variety"):
                self._average(name, slots, rates, own[name])
            if (own["label"] >= 0).any():
                self._add_votes(own)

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
            old, values = self._read(name, slots), values.clip(max=SPOILED)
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

    def _drop_keys(self) -> None:
        self._fit()
        scores = np.concatenate([self._verdicts(slots).scores for slots in self._chunks()])
        keyed = np.flatnonzero(self._slots.codes[: len(self)] < 0)
        kept = np.delete(np.arange(len(self)), keyed[np.argsort(-scores[keyed])[_KEYED // 2 :]])
        columns, ids = {name: self._read(name, kept) for name in self._columns}, as_array(self._slots.ids(kept))
        self._slots, self._columns = Slots(), {}
        self._neighbours.keep(kept[np.argsort(self._insert(ids, columns))])

    def _insert(self, ids: Array, columns: dict[str, Array]) -> Array:
        slots = self._slots.take(ids)
        for name, values in columns.items():
            self._column(name)[slots] = values
        return slots

    def _chunks(self) -> Iterator[Array]:
        return (np.arange(start, min(start + _CHUNK, len(self))) for start in range(0, max(len(self), 1), _CHUNK))

    def _is_unread(self, slots: Array) -> Array:
        """Losses and norms are never mixed in one mean: a sample goes by the kind that it has had more often."""
        return np.asarray(2 * self._read("unread", slots) > self._read("visits", slots) - self._read("empty", slots))

    @np.errstate(all="ignore")
    def _means(self, slots: Array) -> Means:
        def read(name: str) -> Array:
            return self._read(name, slots)

        visits, labels = read("visits"), read("label").clip(-1)
        read_visits = (visits - read("empty") - read("unread") - read("discount")).clip(1e-4)
        inputs = read("level") / visits, read("roughness") / visits, read("cross_roughness"), read("variety")
        return Means(
            errors=np.where(self._is_unread(slots), read("stand_in") / read("unread"), read("loss") / read_visits),
            is_empty=read("empty") == visits,
            flags=read("flags"),
            inputs=np.stack(inputs, 1),
            rarity=read("rarity"),
            labels=labels,
            label_probs=np.where(labels < 0, np.nan, read("label_prob")),
            rivals=read("rival"),
            rival_probs=read("rival_prob"),
        )

    def _fit(self) -> Judge:
        self._judge = Judge(self._means(np.arange(0, len(self), 1 + len(self) // _CHUNK)), self._supervised)
        return self._judge

    def _verdicts(self, slots: Array, copies: Array | None = None) -> Verdicts:
        has_copy = np.zeros(len(slots), bool) if copies is None else copies[slots] >= 0
        return (self._judge or self._fit())(self._means(slots), has_copy)

    def scores(self, ids: Sequence[SampleId]) -> Array:
        """By the cut-offs of the latest ranking. NaN for a sample that the table lacks."""
        slots, scores = self._slots.find(as_array(ids)), np.full(len(ids), np.nan)
        scores[slots >= 0] = self._verdicts(slots[slots >= 0]).scores
        return scores

    def rank(self, count: int, compare: bool = False) -> Ranking:
        """The `count` most suspect samples, and the most telling of each cause. Duplicates are sought on `compare`."""
        if compare and self._copies is None:
            self._copies = grown(self._neighbours.copies(), len(self), -1)
        copies, tally, unread = self._copies if compare else None, np.zeros(len(CAUSES), int), 0
        self._fit()
        best = [np.empty(0, int), np.empty(0), np.empty(0, np.int8), np.empty(0)]
        for slots in self._chunks():
            verdicts = self._verdicts(slots, copies)
            tally += np.bincount(verdicts.codes, minlength=len(CAUSES))
            unread += int(self._is_unread(slots).sum())
            new = slots, verdicts.scores, verdicts.codes, self._priorities(slots, verdicts, copies)
            best = [np.append(*pair) for pair in zip(best, new, strict=True)]
            chosen = choose(best[1], best[2], best[3], count)
            best = [values[chosen] for values in best]
        slots = best[0] if copies is None else np.setdiff1d(np.append(best[0], copies[best[0]]), -1)
        parts = [self._rows(part, copies) for part in np.split(slots, range(_CHUNK, len(slots), _CHUNK))]
        order = np.lexsort((self._slots.codes[slots], -np.concatenate([part["score"] for part in parts])))
        columns = {name: np.concatenate([part.pop(name) for part in parts])[order] for name in list(parts[0])}
        counts = dict(zip(CAUSES[1:], tally[1:].tolist(), strict=True))
        basis = "loss" if not unread else "gradient_norm" if unread + counts["empty"] == len(self) else "mixed"
        compared = len(self._neighbours.searchable()) if compare else 0
        return Ranking(columns, columns.pop("priority"), len(self), counts, basis, compared)

    def _priorities(self, slots: Array, verdicts: Verdicts, copies: Array | None) -> Array:
        """Rare samples go by their rarity, and copies side by side."""
        pairs = slots if copies is None else np.minimum(slots, copies[slots])
        kinds = [verdicts.codes == CAUSES.index(cause) for cause in ("rare", "duplicate")]
        return np.select(kinds, [self._read("rarity", slots), -pairs], verdicts.scores)

    def _rows(self, slots: Array, copies: Array | None) -> dict[str, Array]:
        means, verdicts, is_unread = self._means(slots), self._verdicts(slots, copies), self._is_unread(slots)
        visits, partners = self._read("visits", slots), np.full(len(slots), None, object)
        if copies is not None:
            partners[copies[slots] >= 0] = self._slots.ids(copies[slots][copies[slots] >= 0])
        favoured = np.where(means.rival_probs > means.label_probs, means.rivals, means.labels)
        return {
            "sample": np.array(self._slots.ids(slots), object),
            "score": verdicts.scores,
            "cause": np.array(CAUSES, object)[verdicts.codes],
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
        self._fit()
        return self._rows(self._slots.find(as_array(samples)), self._copies)

    def __contains__(self, sample: SampleId) -> bool:
        return bool(self._slots.find(as_array([sample]))[0] >= 0)

    def similar(self, samples: Sequence[SampleId], count: int) -> list[list[tuple[SampleId, float]]]:
        """For each sample, its nearest and their distances. One that has no sketch has none."""
        found = self._neighbours.similar(self._slots.find(as_array(samples)), count)
        return [[(self._slots.ids(np.array([slot]))[0], distance) for slot, distance in each] for each in found]

    def state(self) -> dict[str, Any]:
        """Without the sketches. Samples with small integer ids come first, in `more` too."""
        codes = self._slots.codes[: len(self)]
        direct, keyed = np.flatnonzero(codes >= 0), np.flatnonzero(codes < 0)
        order, more = np.append(direct, keyed), [name for name in self._columns if name not in _SUMS]
        return {
            "indices": torch.from_numpy(codes[direct]),
            "indexed": torch.from_numpy(np.stack([self._read(name, direct) for name in _SUMS], 1)),
            "keys": list(self._slots.keys),
            "keyed": torch.from_numpy(np.stack([self._read(name, keyed) for name in _SUMS], 1)),
            "more": {name: torch.from_numpy(self._column(name)[order]) for name in more},
            "usual": {index: usual.state() for index, usual in self._usual.items()},
            "supervised": self._supervised,
            "reads_losses": self._reads_losses,
        }

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "SampleTable":
        table, count = cls(), len(state["indices"])
        more = {name: values.numpy(force=True) for name, values in state["more"].items()}
        for ids, sums, rows in (
            (state["indices"].numpy(force=True), state["indexed"], slice(count)),
            (as_array(state["keys"]), state["keyed"], slice(count, None)),
        ):
            columns = dict(zip(_SUMS, sums.numpy(force=True).T, strict=True))
            table._insert(ids, columns | {name: values[rows] for name, values in more.items()})
        table._usual.update({index: Usual.restore(usual) for index, usual in state["usual"].items()})
        table._supervised, table._reads_losses = state["supervised"], state["reads_losses"]
        return table


def _at(columns: dict[str, Array], rows: Array) -> dict[str, Array]:
    return {name: values[rows] for name, values in columns.items()}


def _in_rounds(slots: Array) -> list[Array]:
    """The places of each slot's first visit, then those of its second, and so on."""
    order = np.argsort(slots, kind="stable")
    earlier = np.arange(len(slots)) - np.searchsorted(slots[order], slots[order])
    return np.split(order[np.argsort(earlier, kind="stable")], np.bincount(earlier).cumsum()[:-1])
