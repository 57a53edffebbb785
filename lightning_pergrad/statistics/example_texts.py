"""Each example's tokens, without padding and without the positions that are no target."""

from typing import NamedTuple

import numpy as np

from lightning_pergrad.base.aliases import Array
from lightning_pergrad.statistics.entries import BatchEntry

#: A text is known by this many of its last tokens, and by the losses of this many.
WINDOW, LAST = 512, 4


class Text(NamedTuple):
    """What a language model is to say, or what any other model reads."""

    tokens: Array
    #: For a language model: the place of its last target in the row, and the losses of the last few.
    end: int = -1
    last_losses: Array = np.empty(0)


def texts_of(batch: BatchEntry) -> list[Text] | None:
    if "answers" in batch.spans:
        return _answers(batch.spans["answers"].array(), batch.spans["answer_losses"].array())
    if "tokens" in batch.spans:
        return _unpadded(batch.spans["tokens"].array())
    return None


def _answers(labels: Array, losses: Array) -> list[Text]:
    texts = []
    for own_labels, own_losses, is_target in zip(labels, losses, labels >= 0, strict=True):
        places = is_target.nonzero()[0][-WINDOW:]
        end = places.item(-1) if len(places) else -1
        texts.append(Text(own_labels[places], end, own_losses[places[-LAST:]]))
    return texts


def _unpadded(tokens: Array) -> list[Text]:
    """Padding is a run of equal tokens at either end, of which one is left."""
    changes = tokens[:, 1:] != tokens[:, :-1]
    starts = changes.argmax(1)
    stops = np.where(changes.any(1), tokens.shape[1] - changes[:, ::-1].argmax(1), 1)
    spans = zip(tokens, np.maximum(starts, stops - WINDOW).tolist(), stops.tolist(), strict=True)
    return [Text(row[start:stop].copy()) for row, start, stop in spans]
