"""A few numbers for each text, held against the run's other texts. No tokenizer or template need be known.

What nearly all rows end with is their *closing*, such as an end-of-turn token. What nearly all have elsewhere is their
template. A row's *answer* lies between the last of its template and its closing.
"""

from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_pergrad.base.aliases import Array
from lightning_pergrad.samples.text_faults import RAREST
from lightning_pergrad.statistics.example_texts import Text

#: What is usual is learnt from this many texts, and nothing is said of fewer than this many.
_LEARNT_FROM, _FEWEST = 512, 32
#: A closing ends this share of the rows, and has up to this many tokens. A template is in this share of them.
_CLOSED, _LONGEST_CLOSING, _IN_TEMPLATE = 0.4, 8, 0.9
#: A shorter answer says too little of its words.
_FEWEST_WORDS, _BUCKETS = 6, 1 << 18
#: The surprise at the end of a row that reaches the limit on length without its closing.
_AT_LIMIT = 100.0


class TextTraits(NamedTuple):
    """NaN where a trait does not apply."""

    #: The number of tokens in a language model's answer.
    answer_length: float = np.nan
    #: The loss of its closing, above that of the rows before it.
    end_surprise: float = np.nan
    #: The share of its pairs of tokens that it has had before.
    repeats: float = np.nan
    #: The mean over its tokens of minus the logarithm of the share of other rows that have them.
    strangeness: float = np.nan


class _CommonText:
    def __init__(self, texts: Sequence[Text]) -> None:
        rows = [text.tokens.tolist() for text in texts]
        self.closing: list[int] = []
        for length in range(1, _LONGEST_CLOSING + 1):
            ending, count = Counter(tuple(row[-length:]) for row in rows).most_common(1)[0]
            if count < _CLOSED * len(rows) or len(ending) < length:
                break
            self.closing = list(ending)
        triples = Counter(triple for text in texts for triple in set(_triples(self.body(text.tokens)).tolist()))
        self.template = np.array([triple for triple, count in triples.items() if count >= _IN_TEMPLATE * len(rows)])
        #: Where the longest rows end, if closed rows as a rule end before that.
        closed = [text.end for text in texts if len(self.body(text.tokens)) < len(text.tokens)]
        longest = max(text.end for text in texts)
        self.limit = longest if closed and np.median(closed) < longest else np.inf
        self.rows, self.having = 0, np.zeros(_BUCKETS, np.int32)
        self.end_losses: deque[float] = deque(maxlen=_FEWEST)

    def body(self, tokens: Array) -> Array:
        """Without as much of the closing as it has."""
        end = len(tokens)
        for token in reversed(self.closing):
            if not end or tokens.item(end - 1) != token:
                break
            end -= 1
        return tokens[:end]

    def count(self, text: Text) -> None:
        self.rows += 1
        self.having[text.tokens % _BUCKETS] += 1  # A token that comes twice is counted once.

    def traits(self, text: Text) -> TextTraits:
        """Of a text that has been counted."""
        answer = body = self.body(text.tokens)
        if len(self.template) and len(places := np.flatnonzero(np.isin(_triples(body), self.template))):
            answer = body[places[-1] + 3 :]
        found = TextTraits()
        if text.end >= 0 and self.closing:
            found = TextTraits(len(answer), self._end_surprise(text, len(text.tokens) - len(body)))
        if len(answer) < _FEWEST_WORDS:
            return found
        shares = np.maximum((self.having[answer % _BUCKETS] - 0.5) / self.rows, 1 / RAREST)
        pairs = answer[:-1].astype(np.int64) * _BUCKETS + answer[1:]
        return found._replace(repeats=1 - len(set(pairs.tolist())) / len(pairs), strangeness=-np.log(shares).mean())

    def _end_surprise(self, text: Text, closed_by: int) -> float:
        if not closed_by:
            return _AT_LIMIT if text.end >= self.limit and text.tokens[-1] not in self.closing[-2:] else np.nan
        self.end_losses.append(loss := float(text.last_losses[-closed_by:].max()))
        return loss - sorted(self.end_losses)[len(self.end_losses) // 2]


def _triples(tokens: Array) -> Array:
    tokens = tokens.astype(np.int64)
    return np.asarray((tokens[:-2] * _BUCKETS + tokens[1:-1]) * _BUCKETS + tokens[2:])


class TextReader:
    """The first texts wait until there are enough to tell what is usual. No checkpoint has them, or their words."""

    def __init__(self) -> None:
        self._waiting: dict[int, Text] = {}
        self._usual: _CommonText | None = None

    def read(self, slots: Array, texts: Array) -> dict[int, TextTraits]:
        """By slot, the traits of these texts, and of any that were waiting for them."""
        new = {slot: text for slot, text in zip(slots.tolist(), texts.tolist(), strict=True) if text is not None}
        if self._usual is not None:
            return _read(self._usual, new)
        self._waiting |= new
        if len(self._waiting) < _LEARNT_FROM:
            return {}
        new, self._waiting = self._waiting, {}
        self._usual = _CommonText(list(new.values())[:_LEARNT_FROM])
        return _read(self._usual, new)

    def so_far(self) -> dict[int, TextTraits]:
        """The traits of those that wait, by what they show of each other."""
        if len(self._waiting) < _FEWEST:
            return {}
        return _read(_CommonText(list(self._waiting.values())), self._waiting)


def _read(usual: _CommonText, texts: dict[int, Text]) -> dict[int, TextTraits]:
    for text in texts.values():
        usual.count(text)
    return {slot: usual.traits(text) for slot, text in texts.items()}
