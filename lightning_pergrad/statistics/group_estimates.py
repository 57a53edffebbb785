"""Each group's figures, the cosines between the groups, and which group stands out.

The product of two different examples' gradients has the mean `⟨Gₐ, Gᵦ⟩`, with no term for their noise. A group's signal
comes from pairs within one step, which met the same weights, as the run's own noise scale does. The cosines need more
pairs than that, and take all those of a window. Every error is a jackknife over the windows.
"""

import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from lightning_pergrad.base.aliases import Array
from lightning_pergrad.statistics.group_book import KEPT_WINDOWS, GroupWindows, Tallies

#: An error is known from this many windows on, and a cosine is given if its own is at most this.
_FEWEST_WINDOWS, _COSINE_ERROR = 6, 0.15
#: The confidence of an interval, and of a finding, which is sought among many groups.
_INTERVAL, _FINDING = 0.975, 0.999
#: Any `n` samples have a mean gradient of about `√(variance / n)`. A group's is its own at this many times the square.
_ABOVE_CHANCE = 4
#: A conflict is named from this cosine down, and noise from this many times that of the other examples.
_CONFLICT, _NOISIER = -0.2, 3
#: A loss is not falling if it has surely lost less than this part of what the others' has, and that at least this much.
_STALLED, _FALLING = 0.25, 0.05


class Estimate(NamedTuple):
    value: Array
    error: Array
    #: The number of windows that have something to say of it.
    windows: Array

    def bound(self, confidence: float) -> Array:
        """The upper end at a high `confidence`, and the lower at a low one. NaN from too few windows."""
        quantile = stdtrit(np.where(self.windows < _FEWEST_WINDOWS, np.nan, self.windows - 1), confidence)
        return np.asarray(self.value + quantile * self.error)


def jackknife(statistic: Callable[..., Array], windows: Array, *columns: Array) -> Estimate:
    """A `statistic` of the sums of `columns` over their first axis. It gets them with such an axis too."""
    totals, count = [column.sum(0, keepdims=True) for column in columns], len(columns[0])
    without_one = statistic(*(total - column for total, column in zip(totals, columns, strict=True)))
    scatter = np.square(without_one - without_one.sum(0) / count).sum(0)
    return Estimate(statistic(*totals)[0], np.sqrt(scatter * (count - 1) / count), windows)


class Trait(enum.Enum):
    CONFLICT = enum.auto()
    NOISE = enum.auto()
    STALLED = enum.auto()


class Standout(NamedTuple):
    group: int
    #: With its cosine to the rest or NaN, with its share of the noise, and with the part of their loss the others lost.
    traits: dict[Trait, float]


class GroupEstimates:
    """From the sums as they are now. Arrays have an entry for each group, and NaN for what cannot be told."""

    @np.errstate(all="ignore")
    def __init__(self, windows: GroupWindows) -> None:
        self._windows, self._all = windows, windows.tallies
        sketched = self._all[_by_name(self._all).sketches.any(1)][-KEPT_WINDOWS:]
        kept = _by_name(sketched)
        recent = _by_name(sketched[len(sketched) - _steady(kept.own.sum(1), kept.own_pairs.sum(1)) :])
        unit = _or_zero(recent.sketches.sum(1) / recent.sq_sketches.sum(1))[:, None]
        #: The latest sketched windows over which the signal was steady, each in units of its own mean square.
        self._recent = recent._replace(
            sq_sketches=recent.sq_sketches * unit, step_own=recent.step_own * unit, step_rest=recent.step_rest * unit
        )
        self._sketches = recent.sketches.sum(0)
        self._shares = self._sketches / self._sketches.sum()
        self._mean_squares = self._recent.sq_sketches.sum(0) / self._sketches
        #: Each group's mean gradient's squared norm.
        self._signals = recent.own.sum(0) / recent.own_pairs.sum(0)
        self._later = _by_name(self._all[len(self._all) // 2 * (len(self._all) >= 2 * _FEWEST_WINDOWS) :])

    @np.errstate(all="ignore")
    def figures(self) -> dict[str, Array]:
        """By the names of their columns."""
        total, latest = Tallies(*self._all.sum(0)), Tallies(*self._quarter(-1).sum(0))
        low, high = self._alignment.bound(1 - _INTERVAL), self._alignment.bound(_INTERVAL)
        return {
            "examples": total.examples,
            "tokens": total.tokens if total.tokens.any() else total.tokens * np.nan,
            "loss": total.losses / total.targets,
            "recent_loss": latest.losses / latest.targets,
            "norm": np.exp(self._later.log_norms.sum(0) / self._later.with_log.sum(0)),
            "noise_share": self._noise_shares.value,
            "signal_share": self._signal_shares(),
            "noise_scale": np.where(low > 0, 1 / self._alignment.value.clip(max=1) - 1, np.nan),
            "noise_scale_low": np.where(high > 0, 1 / high.clip(max=1) - 1, np.nan),
            "noise_scale_high": np.where(high > 0, 1 / low.clip(0, 1) - 1, np.nan),
        }

    def _quarter(self, which: int) -> Array:
        """The first or the last quarter of all windows."""
        count = -(-len(self._all) // 4)
        return self._all[:count] if which == 0 else self._all[-count:]

    @functools.cached_property
    def _alignment(self) -> Estimate:
        """The signal over the mean squared norm, which is `1 / (1 + noise scale)`."""

        def ratio(own: Array, pairs: Array, squares: Array, count: Array) -> Array:
            return np.asarray(own / pairs / (squares / count))

        recent = self._recent
        columns = recent.step_own, recent.step_own_pairs, recent.sq_sketches, recent.sketches
        return jackknife(ratio, np.count_nonzero(recent.step_own_pairs, 0), *columns)

    @functools.cached_property
    def _noise_shares(self) -> Estimate:
        """Of the variance within the groups. The norms are exact, and only the part that is signal is sketched."""
        alignment = np.where(np.isnan(self._alignment.value), self._signals / self._mean_squares, self._alignment.value)
        noise = self._later.sq_norms * (1 - _or_zero(alignment).clip(0, 1))
        shares = jackknife(lambda sums: sums / sums.sum(1, keepdims=True), np.count_nonzero(noise, 0), noise)
        return shares._replace(value=np.where(self._later.with_norm.any(0), shares.value, np.nan))

    def _signal_shares(self) -> Array:
        """How much of the mean gradient's length each group gives. One that pulls against it gives less than none."""
        recent, shares = self._recent, self._shares
        columns = recent.step_own, recent.step_own_pairs, recent.step_rest, recent.step_rest_pairs
        if not (recent.step_own_pairs.any() and recent.step_rest_pairs.any()):  # Steps do not mix the groups.
            columns = recent.own, recent.own_pairs, recent.rest, recent.rest_pairs

        def parts(own: Array, own_pairs: Array, rest: Array, rest_pairs: Array) -> Array:
            with_all = shares * _or_zero(own / own_pairs) + (1 - shares) * _or_zero(rest / rest_pairs)
            return np.asarray(shares * with_all)

        windows = np.array(np.count_nonzero((columns[1] + columns[3]).sum(1)))
        whole = jackknife(lambda *sums: parts(*sums).sum(1), windows, *columns)
        found = parts(*(column.sum(0) for column in columns)) / whole.value
        is_known = (whole.bound(1 - _INTERVAL) > 0) & (columns[3].any(0) | (shares == 1))
        return np.where(is_known, found, np.nan)

    @functools.cached_property
    def _is_real(self) -> Array:
        """Whether a group's mean gradient is more than as many samples of any kind would have.

        At a minimum the samples' gradients add up to zero, so any two halves of them have a cosine of -1.
        """
        return np.asarray(self._signals * self._windows.samples() > _ABOVE_CHANCE * self._mean_squares)

    @np.errstate(all="ignore")
    def cosines(self) -> Array:
        """`[groups, groups]`."""
        both = self._windows.products()
        products, pairs = both[len(both) - len(self._recent.own) :].swapaxes(0, 1)
        found = jackknife(_cosines, np.count_nonzero(pairs, 0), products, pairs)
        signals = jackknife(np.divide, found.windows.diagonal(), self._recent.own, self._recent.own_pairs)
        has_length = signals.bound(1 - _INTERVAL) > 0
        is_known = (found.error <= _COSINE_ERROR) & (found.windows >= _FEWEST_WINDOWS)
        is_known &= has_length[:, None] & has_length & ((found.value >= 0) | self._is_real[:, None] | self._is_real)
        return np.where(is_known, found.value.clip(-1, 1), np.nan)

    @np.errstate(all="ignore")
    def standout(self) -> Standout | None:
        """The group that has the first of the traits that any has, with all of its own."""
        found = {Trait.CONFLICT: self._conflicting(), Trait.NOISE: self._noisy(), Trait.STALLED: self._stalled()}
        for groups in found.values():
            for group in groups:
                return Standout(group, {trait: own[group] for trait, own in found.items() if group in own})
        return None

    def _conflicting(self) -> dict[int, float]:
        """A group that pulls against the rest, which do not pull against each other. Of two such, the smaller."""
        recent = self._recent
        products, pairs = _as_two(recent.own, recent.rest), _as_two(recent.own_pairs, recent.rest_pairs)
        dots = jackknife(np.divide, np.count_nonzero(pairs, 0), products, pairs)
        own, across, rest = dots.value[:, 0, 0], dots.value[:, 0, 1], dots.value[:, 1, 1]
        # The optimizer undoes a step's noise in the next ones, which can take this much off each product of a window.
        undone = np.divide(len(recent.sketches), self._sketches.sum())
        is_against = (dots.bound(_FINDING)[:, 0, 1] < -undone) & (dots.bound(1 - _FINDING)[:, 0, 0] > 0) & self._is_real
        is_against &= across < _CONFLICT * np.sqrt(own * rest.clip(0))
        if np.count_nonzero(self._sketches) > 2:
            is_against &= _between_others(recent.rest.sum(0)) / _between_others(recent.rest_pairs.sum(0)) > across / 4
        if not is_against.any():
            return {}
        group = int(np.where(is_against, self._shares, np.inf).argmin())
        cosine = jackknife(_cosines, dots.windows[group], products[:, group], pairs[:, group])
        return {group: max(cosine.value[0, 1], -1) if cosine.error[0, 1] <= _COSINE_ERROR else np.nan}

    def _noisy(self) -> dict[int, float]:
        least, counts = self._noise_shares.bound(1 - _INTERVAL), self._later.with_norm.sum(0)
        examples = counts / counts.sum()
        is_noisy = (least > 0.5) & (least * (1 - examples) > _NOISIER * examples * (1 - least)) & (examples < 1)
        return {group: self._noise_shares.value[group] for group in np.flatnonzero(is_noisy).tolist()}

    def _stalled(self) -> dict[int, float]:
        """A loss that is lower than the others' may have nothing left to lose."""
        first, last = self._quarter(0).sum(0), self._quarter(-1).sum(0)
        least, most = _fall(first, last)
        others_first, others_last = (sums.sum(1, keepdims=True) - sums for sums in (first, last))
        others_least, others_most = _fall(others_first, others_last)
        is_stalled = (others_least > _FALLING) & (most < _STALLED * others_least) & (least < _FALLING)
        is_stalled &= _mean_loss(last)[0] >= _mean_loss(others_last)[0]
        groups = np.flatnonzero(is_stalled).tolist() if len(self._all) >= _FEWEST_WINDOWS else []
        return {group: (others_least[group] + others_most[group]) / 2 for group in groups}


def _by_name(windows: Array) -> Tallies:
    """Each as `[windows, groups]`."""
    return Tallies(*windows.swapaxes(0, 1))


def _or_zero(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)


def _steady(products: Array, pairs: Array) -> int:
    """The number of the latest windows over which the signal has not been seen to change."""
    count = len(products)
    while count >= 2 * _FEWEST_WINDOWS:
        half = count // 2
        newer = jackknife(np.divide, np.array(half), products[-half:], pairs[-half:])
        if not abs(products[-count:].sum() / pairs[-count:].sum() - newer.value) > 3 * newer.error:
            break
        count = count * 3 // 4
    return count


def _cosines(products: Array, pairs: Array) -> Array:
    means = products / pairs
    lengths = np.sqrt(means.diagonal(0, -2, -1))
    return np.asarray(means / lengths[..., None] / lengths[..., None, :])


def _as_two(own: Array, across: Array) -> Array:
    """For each window and group, the sums as a matrix of two rows: the group, and all others as one."""
    rest = (own + across).sum(1, keepdims=True) - 2 * across - own
    return np.stack([own, across, across, rest], -1).reshape(*own.shape, 2, 2)


def _between_others(across: Array) -> Array:
    """For each group, the sum over the pairs of two different others."""
    return np.asarray(across.sum() - 2 * across)


def _mean_loss(sums: Array) -> tuple[Array, Array]:
    """With its squared error, which a handful of examples do not tell."""
    tallies = Tallies(*sums)
    mean = tallies.losses / tallies.targets
    count = np.where(tallies.with_loss < 16, np.nan, tallies.with_loss)
    return mean, (tallies.sq_losses / tallies.targets - mean**2).clip(0) / count


def _fall(first: Array, last: Array) -> tuple[Array, Array]:
    """The least and the most that the loss has lost, as a part of the first."""
    (before, before_error), (after, after_error) = _mean_loss(first), _mean_loss(last)
    margin = 2 * np.sqrt(before_error + after_error)
    return (before - after - margin) / np.abs(before), (before - after + margin) / np.abs(before)
