"""Telling a step whose weights are ruined from one whose examples are bad, and remembering where the ruin began.

Once an update has ruined the weights, every example has an extreme gradient. So when most of a step is unusually high
and the loss has risen, the weights are to blame if an outlier came just before, if steps went by unmeasured, or if the
norms keep growing. They also grow while a model begins to learn, but then its loss falls.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_pergrad.base.aliases import Array, Json, SampleId

#: An outlier may be the cause of what begins within this many steps, as momentum takes a few to show.
_REACH = 5
#: A step with fewer examples cannot show that all are affected. A blow-up takes twice as many extreme ones.
_MANY = 4
#: An episode ends after this many ordinary steps, or after this many at a new, higher level.
_CALM, _SETTLED = 3, 64
#: A loss has risen if it is above that of recent calm steps by this part. Without losses, norms must grow this much.
_RISEN, _GROWN = 0.5, 30.0


class Lead(NamedTuple):
    """An example that stood out from its step."""

    step: int
    position: int
    sample: SampleId | None
    extremity: float


@dataclass
class _Episode:
    """A stretch of steps with unusually high norms."""

    #: Its first step, and that step's median norm and threshold.
    step: int
    median: float
    threshold: float
    lead: Lead | None = None
    is_ruined: bool = False
    is_recorded: bool = False
    #: The examples past `threshold` that were not flagged, and the ordinary steps since the last unusual one.
    extreme: float = 0
    calm: int = 0


class BlowUpWatch:
    """For each measured step: `blames_weights`, and then `conclude`."""

    def __init__(self, last_step: int | None = -1, latest: Json | None = None) -> None:
        self.last_step = last_step
        #: The latest blow-up: the `step`, `position` and `sample` of its culprit, and the range of `unmeasured` steps
        #: before it. Without a culprit, `step` is the first that was unusual.
        self.latest = latest
        self._lead: Lead | None = None
        self._episode: _Episode | None = None
        self._gap: list[int] | None = None
        self._usual_loss = math.nan

    @property
    def is_disturbed(self) -> bool:
        """Whether most of the latest step was unusually high."""
        return self._episode is not None and not self._episode.calm

    def blames_weights(self, step: int, norms: Array, loss: float, usual: float, threshold: float) -> bool:
        """Nine in ten recent norms were below `usual`, and those above `threshold` are extreme. `loss` may be NaN."""
        last, self.last_step = self.last_step, step
        self._gap = [last + 1, step - 1] if last is not None and step > last + 1 else None
        if self._lead is not None and self._lead.step != last and step - self._lead.step > _REACH:
            self._lead = None
        is_large = len(norms) >= _MANY
        is_ordinary = np.isfinite(norms) & (norms <= (usual if is_large else threshold))
        is_learning = loss <= self._usual_loss + _RISEN * abs(self._usual_loss) and np.isfinite(norms).all()
        if is_learning or 2 * np.count_nonzero(is_ordinary) >= len(norms):
            if math.isfinite(loss) and (is_learning or math.isnan(self._usual_loss) or norms.max() <= threshold):
                self._usual_loss = loss if math.isnan(self._usual_loss) else 0.9 * self._usual_loss + 0.1 * loss
            if self._episode is not None:
                self._calm_down(self._episode, _median(norms))
            return False
        median = _median(norms)
        if self._episode is None:
            self._episode, has_grown = _Episode(step, median, threshold), False
        else:
            has_grown = median >= (_GROWN if math.isnan(self._usual_loss) else 2) * self._episode.median
        episode = self._episode
        episode.lead, episode.calm = self._lead or episode.lead, 0
        follows_gap = self._gap is not None and (is_large or math.isinf(median))
        episode.is_ruined |= has_grown or follows_gap or episode.lead is not None
        return episode.is_ruined

    def _calm_down(self, episode: _Episode, median: float) -> None:
        episode.calm += 1
        if episode.calm > (_CALM if median < episode.threshold else _SETTLED):
            self._episode = None

    def conclude(self, unflagged: Array, lead: Lead | None) -> None:
        """Take the norms of the step's examples that were not flagged, and the one that stood out if any did."""
        if lead is not None and (self._lead is None or lead.extremity > self._lead.extremity):
            self._lead = lead
        episode = self._episode
        if episode is None or episode.calm or episode.is_recorded or not episode.is_ruined:
            return
        episode.extreme += np.count_nonzero(unflagged > episode.threshold)
        if episode.extreme >= 2 * _MANY or not np.isfinite(unflagged).all():
            episode.is_recorded, lead = True, episode.lead or self._lead
            self.latest = {"step": episode.step, "position": None, "sample": None, "unmeasured": self._gap}
            if lead is not None:
                self.latest |= {"step": lead.step, "position": lead.position, "sample": lead.sample}

    def skipped(self, step: int) -> None:
        """This step did not reach the weights."""
        if self._lead is not None and self._lead.step == step:
            self._lead = None

    def culprits(self) -> set[tuple[int, int]]:
        """The step and position of the example that began the latest blow-up, and of one that may begin the next."""
        leads = [self._lead, None if self._episode is None else self._episode.lead]
        found = {(lead.step, lead.position) for lead in leads if lead is not None}
        if self.latest is not None:
            found.add((self.latest["step"], self.latest["position"]))
        return found


def _median(norms: Array) -> float:
    return float(np.median(np.where(np.isnan(norms), np.inf, norms)))
