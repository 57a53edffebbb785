"""Which samples the tab lists in its galleries, and beside them as similar."""

from typing import NamedTuple

from lightning_pergrad.base.aliases import SampleId
from lightning_pergrad.samples.ranking import Ranking
from lightning_pergrad.samples.sample_table import SampleTable

#: The final table has this many samples, and the details this many of the highest scores.
FINAL, SHOWN = 1_000_000, 1000
#: Each listed sample gets this many similar ones, as far as that takes no more than this many comparisons.
_SIMILAR, _COMPARISONS, _AT_ONCE = 6, 10**8, 1024


class Audit(NamedTuple):
    """What the sample table shows when a fit has ended."""

    ranking: Ranking
    #: The nearest to each listed sample, with their distances.
    similar: dict[SampleId, list[tuple[SampleId, float]]]


def suspects(ranking: Ranking) -> list[SampleId]:
    """Those with a cause and their copies. The first of every cause lead, and the rest go by score."""
    has_cause = ranking.causes != ""
    copies = [key for key in ranking.columns["duplicate_of"][has_cause].tolist() if key is not None]
    first = [key for keys in ranking.by_cause().values() for key in keys]
    return list(dict.fromkeys([*first, *ranking.columns["sample"][has_cause].tolist(), *copies]))


def listed(ranking: Ranking) -> list[SampleId]:
    """The suspects and the highest scores, in the order in which a reviewer meets them."""
    return list(dict.fromkeys([*ranking.watched(), *suspects(ranking), *ranking.ids[:SHOWN]]))


def audit(samples: SampleTable) -> Audit:
    """Rank the samples with their copies, and find those that are similar to the listed ones."""
    ranking = samples.rank(FINAL, compare=True)
    keys = listed(ranking)[: max(len(ranking.watched()), _COMPARISONS // max(1, len(samples)))]
    found = {}
    for start in range(0, len(keys), _AT_ONCE):
        part = keys[start : start + _AT_ONCE]
        for key, nearest in zip(part, samples.similar(part, _SIMILAR), strict=True):
            found[key] = [(other, round(distance, 4)) for other, distance in nearest]
    return Audit(ranking, found)
