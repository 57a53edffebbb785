"""What one batch shows of its order when its values are not its items', for `order_evidence` to add up."""

import itertools
from typing import Any

import numpy as np

from lightning_pergrad.base.aliases import Array
from lightning_pergrad.batch.matching import Column, are_arrays, weight
from lightning_pergrad.batch.order_evidence import Clues

#: Clues are taken from this many of a batch's items, and from this many values of each.
_BETTORS, _CONTENT = 64, 1024


def clues_of(fields: list[Column], outputs: list[Column]) -> Clues:
    count, texts = min(len(fields[0]), _BETTORS), [column for column in fields if isinstance(column[0], str | tuple)]
    bulk = max(fields, key=weight)
    if texts and not (are_arrays(bulk) and bulk[0].ndim):
        words = [" ".join(_text(column[k]) for column in texts) for k in range(count)]
        contents = [np.frombuffer(f" {text} ".encode(errors="replace"), np.uint8) for text in words]
        lengths = [list(map(len, words)), [len(text.split()) for text in words]]
    else:
        texts, contents = [], [_tokens(value) for value in bulk[:count]]
        lengths = [[value.size if isinstance(value, np.ndarray) else 0 for value in bulk[:count]]] * 2
    sequences = [column[:count] for column in outputs if are_arrays(column) and column[0].ndim]
    tokens = [column for column in sequences if column[0].dtype.kind in "iu" and _are_tokens(column)]
    # Columns whose lengths go together, as an input's and its shifted labels', count once.
    unpadded = map(_unpadded_lengths, tokens or sorted(sequences, key=weight)[-1:])
    example_lengths = sum({(each - each[0]).tobytes(): each for each in unpadded}.values(), np.zeros(count, int))
    if texts and sequences and not tokens:
        sums = np.nan_to_num([np.abs(row.astype(float)).sum() for row in max(sequences, key=weight)], posinf=0)
        if (sums == sums.round()).all() or not np.ptp(example_lengths):  # A bag of words adds up to the length.
            example_lengths = sums.clip(max=2**31).round().astype(int)
    example_contents = [np.concatenate([_tokens(None), *(_tokens(each[k]) for each in tokens)]) for k in range(count)]
    survivors, labels = _survivors(fields, outputs, counts_ids=not texts)
    contents = [content[:_CONTENT] for content in contents]
    return Clues(np.array(lengths), example_lengths, contents, example_contents, survivors, labels[:count])


def _survivors(
    fields: list[Column], outputs: list[Column], counts_ids: bool
) -> tuple[dict[tuple[int, int], bool], Array]:
    """See `Clues`. Beside text, ids in order say nothing about the tokens, while labels have to go with them."""
    survivors: dict[tuple[int, int], bool] = {}
    labels = [np.zeros(len(fields[0]))]
    for (first, field), (second, output) in itertools.product(_scalars(fields), _scalars(outputs)):
        if np.array_equal(np.sort(field), np.sort(output)):
            is_kept = survivors[first, second] = bool((field == output).all())
            is_id = len(set(field.tolist())) == len(field) and (field == field.round()).all()
            if is_kept and (counts_ids or not is_id):
                labels.append(field)
    # Of two fields with the same values, each is the other out of order.
    placed = {part for pair, is_kept in survivors.items() if is_kept for part in enumerate(pair)}
    survivors = {pair: x for pair, x in survivors.items() if x or placed.isdisjoint(enumerate(pair))}
    return survivors, np.unique(labels, axis=1, return_inverse=True)[1].ravel()


def _scalars(columns: list[Column]) -> list[tuple[int, Array]]:
    """The columns that have one number for each item, by their places."""
    single = ((at, column) for at, column in enumerate(columns) if are_arrays(column) and weight(column) == len(column))
    return [
        (at, np.array([value.item() for value in column], np.float32)) for at, column in single if column[0].size == 1
    ]


def _text(value: Any) -> str:
    return " ".join(value) if isinstance(value, tuple) else str(value)


def _tokens(value: Any) -> Array:
    is_tokens = isinstance(value, np.ndarray) and value.dtype.kind in "iu"
    return value.ravel()[:_CONTENT].astype(int) if is_tokens else np.empty(0, int)


def _are_tokens(column: Column) -> bool:
    """Not a mask, and not labels of which some are ignored."""
    values = np.concatenate([row.ravel() for row in column])
    return bool(values.size and values.min() >= 0 and values.max() > 1)


def _unpadded_lengths(column: Column) -> Array:
    """Padding is the value, and the end of the rows, that has the most repeats in all of them together."""
    sizes = np.array([row.size for row in column])
    if np.ptp(sizes) or not sizes[0]:
        return sizes
    rows = np.stack([row.ravel() for row in column])
    ends = np.stack([rows[:, ::-1], rows])
    runs = np.logical_and.accumulate(ends == ends[..., :1], 2).sum(2)
    if runs.max() < 2:
        return sizes
    outermost = ends[..., 0]
    repeats = ((outermost[:, :, None] == outermost[:, None]) * (runs[:, None] - 1)).sum(2)
    side = repeats.max(1).argmax()
    padding = outermost[side, repeats[side] == repeats.max()].min()
    return np.asarray(sizes - np.where(outermost[side] == padding, runs[side], 0))
