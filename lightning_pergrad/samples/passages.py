"""An example's tokens as text, each with its loss and the size of its gradient."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightning_pergrad.backward.losses import ABSENT
from lightning_pergrad.samples import conversations
from lightning_pergrad.samples.conversations import ChatTemplate, Exchange, Message, SharedOpening

#: A long text keeps its first tokens, those around its first target, and the stretch with the highest loss.
_HEAD, _BEFORE, _AFTER, _WORST = 64, 64, 124, 256
_CUT, _ARROW, _BROKEN = " … ", " → ", "\ufffd"


class ByPosition(NamedTuple):
    """What training showed of one example. A label is negative where there is no target."""

    labels: Sequence[int] | None = None
    losses: Sequence[float] | None = None
    norms: Sequence[float] | None = None
    #: How many classes the labels are among.
    classes: int = 0


@dataclass
class _Token:
    #: A token's id, or words of our own.
    id: int | str
    is_target: bool = False
    loss: float | None = None
    norm: float | None = None
    #: Its target, where that is neither this token nor the next.
    note: str = ""


class Passage(NamedTuple):
    text: str
    #: The same in one line, with the question and the start of the answer, if those can be told apart.
    brief: str | None = None
    #: If anything is known by position, the stored form of that.
    tokens: dict[str, Any] | None = None


class Decoder:
    """Without a tokenizer, tokens are shown as numbers."""

    def __init__(self, tokenizer: Any = None) -> None:
        self.tokenizer = tokenizer
        self.opening = SharedOpening()
        self._pieces: dict[int, str] = {}

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def unpadded(self, ids: list[int]) -> list[bool]:
        """Padding is at either end. Between those, the same token may end a turn."""
        padding = getattr(self.tokenizer, "pad_token_id", None)
        real = [at for at, token in enumerate(ids) if token >= 0 and token != padding] or [-1]
        return [token >= 0 and real[0] <= at <= real[-1] for at, token in enumerate(ids)]

    def text(self, ids: list[int]) -> str:
        return " ".join(map(str, ids)) if self.tokenizer is None else str(self.tokenizer.decode(ids))

    def pieces(self, ids: list[int]) -> list[str]:
        """What each token adds to the text. A character that takes several tokens goes to the last of them."""
        pieces, start = [self._piece(token) for token in ids], 0
        while start < len(ids):
            stops = range(start + 2, min(start + 4, len(ids)) + 1) if _BROKEN in pieces[start] else ()
            stop = next((stop for stop in stops if _BROKEN not in self.text(ids[start:stop])), start + 1)
            if stop > start + 1:
                pieces[start:stop] = [*[""] * (stop - start - 1), self.text(ids[start:stop])]
            start = stop
        return pieces

    def _piece(self, token: int) -> str:
        if token not in self._pieces:
            # Alone, a word loses the space before it, and a suffix keeps its marker.
            once, twice = self.text([token]), self.text([token, token])
            self._pieces[token] = twice[len(once) :] if twice.startswith(once) else once
        return self._pieces[token]


def passage(
    ids: list[int], real: Sequence[bool], seen: ByPosition, decoder: Decoder, name: Callable[[int], str]
) -> Passage:
    """The text of the `real` tokens and their targets, without the opening that other rows share.

    Args:
        name: Names a label that is a class, and not a token.
    """
    tokens = [_Token(token) for token in ids]
    if seen.labels is not None:
        _lay_over(tokens, seen, decoder, name)
    elif seen.norms is not None and not any(seen.norms[len(ids) :]) and len(seen.norms) >= len(ids):
        for token, norm in zip(tokens, seen.norms, strict=False):
            token.norm = norm
    tokens = [token for at, token in enumerate(tokens) if token.is_target or at >= len(real) or real[at]]
    hidden = _shared(tokens, decoder)
    tokens, parts, pieces = _shortened(tokens[len(hidden) :]), list[str](), list[str]()
    for is_id, group in itertools.groupby(tokens, lambda token: isinstance(token.id, int)):
        run: list[Any] = [token.id for token in group]
        parts += [decoder.text(run).strip(" ")] if is_id else run
        pieces += decoder.pieces(run) if is_id else run
    pieces = [piece + token.note for piece, token in zip(pieces, tokens, strict=True)]
    text = "".join(pieces if any(token.note for token in tokens) else parts).strip(" ")
    losses, norms = ([_rounded(getattr(token, key)) for token in tokens] for key in ("loss", "norm"))
    known = {
        key: values if any(x is not None for x in values) else None
        for key, values in [("loss", losses), ("gradient", norms)]
    }
    stored = {"text": pieces, **known} if any(known.values()) else None
    opening, answer = "".join(hidden), _first_target(tokens)
    turns = decoder.template.turns(opening + text, len(opening))
    if any(role for role, _ in turns):
        return Passage(conversations.as_text(turns), conversations.in_brief(turns), stored)
    halves = [Message("", "".join(half).strip(_ARROW)) for half in (pieces[:answer], pieces[answer:])]
    return Passage(conversations.as_text(turns), conversations.in_brief(halves) if answer else None, stored)


def exchange_passage(exchange: Exchange, decoder: Decoder) -> Passage:
    prompt = decoder.pieces(exchange.prompt)
    answers = {name: decoder.pieces(ids) for name, ids in exchange.answers.items()}
    if not prompt:  # An encoder's texts are each between the same special tokens.
        special = set(getattr(decoder.tokenizer, "all_special_ids", ())) - {
            getattr(decoder.tokenizer, "unk_token_id", 0)
        }
        answers = {name: decoder.pieces([n for n in ids if n not in special]) for name, ids in exchange.answers.items()}
    hidden = decoder.opening.length(exchange.prompt, prompt)
    turns = conversations.exchange_turns(decoder.template, prompt, answers, hidden)
    return Passage(conversations.as_text(turns), conversations.in_brief(turns, len(answers)))


def _first_target(tokens: list[_Token]) -> int:
    """Where the answer begins, or 0 if the whole text is to be learnt or none of it."""
    first = next((at for at, token in enumerate(tokens) if token.is_target and not token.note), 0)
    return first if first > 1 else 0


def _shared(tokens: list[_Token], decoder: Decoder) -> list[str]:
    """The text of each of the first tokens that other rows begin with too. An answer is never among them."""
    ids: list[Any] = [token.id for token in itertools.takewhile(lambda token: isinstance(token.id, int), tokens)]
    if decoder.tokenizer is None:
        return []
    pieces = decoder.pieces(ids[: _first_target(tokens) or len(ids)])
    return pieces[: decoder.opening.length(ids, pieces)]


def _lay_over(tokens: list[_Token], seen: ByPosition, decoder: Decoder, name: Callable[[int], str]) -> None:
    """Give each target to the token that it is, or else to the token that it is about, or else add it after them."""
    places = [at for at, label in enumerate(seen.labels or ()) if label != ABSENT]
    labels = [(seen.labels or ())[at] for at in places]
    counted, spare = [at for at, label in enumerate(labels) if label >= 0], len(tokens) - len(labels)
    if not counted:
        return
    vocabulary = getattr(decoder.tokenizer, "vocab_size", None)
    highest = vocabulary if isinstance(vocabulary, int) else max(int(token.id) for token in tokens)
    are_tokens = not seen.classes or 2 * seen.classes > highest

    def fits(shift: int) -> bool:
        inside = [at for at in counted if at + shift < len(tokens)]
        is_checked = bool(inside) or (shift == 1 and not spare)
        return (
            is_checked
            and counted[-1] + shift <= len(tokens)
            and all(tokens[at + shift].id == labels[at] for at in inside)
        )

    shifts = dict.fromkeys(shift for shift in (1, 0, spare + 1, spare) if shift >= 0 and are_tokens)
    shift, is_inline = next(filter(fits, shifts), None), False
    if shift is not None:
        tokens += [_Token(labels[counted[-1]])] if counted[-1] + shift == len(tokens) else []
        targets = [tokens[at + shift] for at in counted]
    elif is_inline := not spare and (not are_tokens or counted[-1] - counted[0] >= len(counted) or len(counted) == 1):
        targets = [tokens[at] for at in counted]
    else:
        targets = [_Token(labels[at] if are_tokens else f" {name(labels[at])}") for at in counted]
        tokens += [_Token(_ARROW), *targets]
    for token, at in zip(targets, counted, strict=True):
        token.is_target = True
        token.loss, token.norm = (values and values[places[at]] for values in (seen.losses, seen.norms))  # type: ignore[assignment]
        if is_inline:
            token.note = f"[{decoder.text([labels[at]]).strip() if are_tokens else name(labels[at])}]"


def _shortened(tokens: list[_Token]) -> list[_Token]:
    count = len(tokens)
    if count <= _HEAD + _BEFORE + _AFTER + _WORST:
        return tokens
    kept = np.arange(count) < _HEAD
    first = next((at for at, token in enumerate(tokens) if token.is_target), count - _AFTER)
    kept[max(0, first - _BEFORE) : first + _AFTER] = True
    sizes = np.nan_to_num([token.loss or token.norm or 0.0 for token in tokens], nan=1e9, posinf=1e9)
    width = _HEAD + _BEFORE + _AFTER + _WORST - int(kept.sum())
    # A tapered window puts the worst tokens in its middle. Of equal stretches, the last is taken.
    start = count - width - int(np.convolve(sizes, 1 + np.bartlett(width), "valid")[::-1].argmax())
    kept[start : start + width] = True
    return [token if kept[at] else _Token(_CUT) for at, token in enumerate(tokens) if kept[at] or kept[at - 1]]


def _rounded(value: float | None) -> float | None:
    """JSON has no infinity, so what is not finite is the largest that there is."""
    return None if value is None else float(f"{value:.3g}") if math.isfinite(value) else 3e38
