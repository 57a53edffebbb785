"""A few numbers that describe each example's data, and that a corrupt one seldom shares with the rest.

The *inputs* are the fields that the model reads, or all fields where that is not known. These become columns of the
table of steps:

- `levels`: the root mean square of the largest input if that holds measurements, and infinite if they are not finite.
- `roughness`, `cross_roughness`: its mean squared step between neighbouring values over their variance (von Neumann
  1941), along its last axis and across it. That is 2 for white noise, and far less for an image or a sound.
- `input_sketches`: a projection of the inputs, and `input_keys`: a hash of those that are a single number.
- `view_sketches`: under random augmentation, a projection that shifts and flips of an image hardly change.
- `given`: the batch's own target as one number.
- `tokens`: the text that the model reads. For a language model, the `answers` that it is to give, with their losses.
"""

from collections import defaultdict
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.backward import sketches
from lightning_pergrad.backward.losses import ExampleLosses
from lightning_pergrad.base.aliases import Array
from lightning_pergrad.base.containers import Path
from lightning_pergrad.batch.description import Batch, Field
from lightning_pergrad.factors.factor import row_sq_norms, widen
from lightning_pergrad.rules.rows import sort_rows
from lightning_pergrad.samples.field_roles import FieldRoles, paths_of
from lightning_pergrad.samples.index import SampleIndex, grown
from lightning_pergrad.samples.neighbours import LIMIT
from lightning_pergrad.statistics.step_table import StepTable

#: The test of random draws needs whole batches described: this many at first, and then one in this many.
_FIRST, _THEN_EVERY = 64, 8
#: Inputs are augmented if this share of them differs from its first visit. This many views of each are then sketched.
_VARYING, _VIEWS = 0.2, 16
#: A shorter row of integers is not taken for a text, nor is any under a model with fewer embeddings.
_SHORTEST_TEXT, _FEWEST_WORDS = 16, 256


class InputDescriber:
    """A sample is described in full once. Later visits have only its level, which shows if it is finite.

    Args:
        id_key: The key of the batch that has the ids.
        vocabularies: The sizes of the model's embedding tables.
    """

    def __init__(self, id_key: str | int | None, vocabularies: Collection[int]) -> None:
        self._id_path, self._vocabularies = (id_key,), vocabularies
        #: They are looked for once, in the first batch that can be followed.
        self.roles: FieldRoles | None = None
        self.awaits_roles = True
        #: Whether the loss's labels have been seen to be other than the batch's, or not to come from it.
        self.has_other_labels = False
        self._has_words, self._has_answers = max(vocabularies, default=0) >= _FEWEST_WORDS, False
        self.forget()

    def forget(self) -> None:
        """Every sample is new again."""
        self._described, self._batches = SampleIndex(), 0
        #: For each sample, a number of its first sketch. Then the views so far, once inputs are seen to vary.
        self._firsts: Array = np.empty(0, np.float32)
        self._views: int | None = None

    def remember(self, table: StepTable) -> None:
        """Note the samples that have been described, on any rank."""
        examples = table.examples
        is_sound = ~table.steps.spread(table.overflows)
        is_described = (examples.is_described > 0) & is_sound
        has_label = is_described & (examples.labels >= 0)
        self.has_other_labels |= bool((examples.given[has_label].round() != examples.labels[has_label]).any())
        is_described &= table.is_identified()
        if len(self._described) >= LIMIT or not is_described.any():
            return
        slots, numbers = self._described.take(examples.ids[is_described]), examples.input_sketches[is_described, 0]
        self._firsts = grown(self._firsts, len(self._described), np.nan)
        firsts = self._firsts[slots]
        self._firsts[slots] = np.where(np.isnan(firsts), numbers, firsts)
        differs = np.abs(numbers - firsts) > 1e-3 * (np.abs(numbers) + np.abs(firsts))
        if self._views is None and differs.sum() > max(4, _VARYING * np.isfinite(firsts).sum()):
            self._views = 0

    def fields_of(self, batch: Batch) -> dict[Path, Tensor]:
        """Those of the batch's tensors in which every example has rows, as `[B, ...]`. The ids are left out."""
        paths, found = paths_of(batch), dict[Path, Tensor]()
        for field, flat in zip(batch.fields, batch.flat_fields(), strict=True):
            path = paths.get(id(field.tensor), (None, len(found)))
            if path != self._id_path and (tensor := _by_example(flat, batch.size)) is not None:
                found[path] = tensor
        return found

    def is_due(self, ids: Tensor | list[str] | None) -> bool:
        """Whether the next batch, which has these ids, is to be described in full."""
        self._batches += 1
        if self._batches <= _FIRST or not self._batches % _THEN_EVERY or (isinstance(ids, Tensor) and not ids.is_cpu):
            return True
        if ids is None:
            return False
        known: Array = ids.numpy() if isinstance(ids, Tensor) else np.array(ids, object)
        return bool(self._described.find(known).min() < 0)

    def reads_tokens(self, fields: dict[Path, Tensor]) -> bool:
        """Where the roles are not known, the model may, unless the batch's `fields` show that it has none."""
        if self.roles is None:
            return not fields or any(map(_is_text, fields.values()))
        return self.roles.reads_integers

    def describe(self, batch: Batch, fields: dict[Path, Tensor], is_full: bool) -> dict[str, Tensor]:
        """What can be told before the step, from the batch's `fields`."""
        paths = fields if self.roles is None else self.roles.inputs
        inputs = [fields[path] for path in paths if path in fields]
        columns = self._given(fields) if is_full else {}
        if not inputs:
            return columns
        largest = max(inputs, key=Tensor.numel)
        if not (batch.is_stacked or batch.rows is not None):
            # These tensors are only a part of a graph or a list's item, and are padded to the batch's largest.
            return columns | {name: x.where(x.isinf(), torch.nan) for name, x in _measure(largest, False).items()}
        if self.roles is not None or largest.numel() > batch.size:  # A lone number may well be a target.
            columns |= _measure(largest, is_full)
        inputs = [tensor for tensor in inputs if tensor.device == largest.device]
        arrays = [tensor for tensor in inputs if tensor.numel() > batch.size]
        if arrays and self._views is not None and self._views < _VIEWS * len(self._described):
            self._views += batch.size
            columns["view_sketches"] = _sketch(list(map(sketches.spectrum, arrays)))
        if arrays and is_full:
            columns["input_sketches"] = _sketch(arrays)
            if numbers := [tensor for tensor in inputs if tensor.numel() == batch.size]:
                columns["input_keys"] = sketches.key(numbers)
            text = next(filter(_is_text, arrays), None)
            if text is not None and text.shape[1] >= _SHORTEST_TEXT and self._has_words and not self._has_answers:
                columns["tokens"] = text.clone()
        return columns

    def describe_answers(self, losses: ExampleLosses) -> dict[str, Tensor]:
        """What the backward pass adds to a full description, if its targets are words of the model's vocabulary."""
        if losses.position_labels is None or losses.position_losses is None or losses.classes not in self._vocabularies:
            return {}
        self._has_answers = True
        return {"answers": losses.position_labels, "answer_losses": losses.position_losses}

    def _given(self, fields: dict[Path, Tensor]) -> dict[str, Tensor]:
        """A number as it is, and a vector as the sum of its places by their values, which for one hot is its class."""
        paths = fields if self.roles is None else self.roles.targets
        targets = [fields[path] for path in paths if path in fields]
        for target in targets:
            if target.numel() == len(target):
                return {"given": target.flatten().clone()}
        if self.roles is not None and targets and targets[0].ndim == 2:
            return {"given": (targets[0] * torch.arange(targets[0].shape[1], device=targets[0].device)).sum(1)}
        return {}


def _is_text(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and tensor.dtype in (torch.int64, torch.int32, torch.int16)


def _measure(inputs: Tensor, in_full: bool) -> dict[str, Tensor]:
    if not sketches.is_measured(inputs):
        return {}
    inputs = widen(inputs)
    rows = inputs.flatten(1) if inputs.ndim > 1 else inputs[:, None]
    count, squares = rows.shape[1], row_sq_norms(rows)
    found = {"levels": (squares / count).sqrt_().nan_to_num_(torch.inf, torch.inf)}
    if in_full:
        spread = squares.sub_(rows.sum(1).square_(), alpha=1 / count)
        found["roughness"] = row_sq_norms(torch.diff(rows)).div_(spread)
        if inputs.ndim > 2 and inputs.shape[-2] > 1:
            found["cross_roughness"] = row_sq_norms(torch.diff(inputs, dim=-2).flatten(1)).div_(spread)
    return found


def _sketch(tensors: list[Tensor]) -> Tensor:
    """Each tensor of measurements is a part of the sketch, and all tokens together are one, as a mask says little."""
    parts = []
    tokens: dict[int, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        rows = tensor if tensor.ndim == 2 else tensor.flatten(1, -2)
        if sketches.is_measured(tensor):
            parts.append(sketches.project(rows, sketches.INPUTS))
        else:
            tokens[rows.shape[-1]].append(rows[:, None] if rows.ndim == 2 else rows)
    if tokens:
        buckets = [sketches.pair_buckets(torch.cat(alike, 1)) for alike in tokens.values()]
        parts.append(sketches.project_buckets(buckets[0] if len(buckets) == 1 else torch.cat(buckets, 1)))
    return sketches.side_by_side(parts)


def _by_example(field: Field, size: int) -> Tensor | None:
    """`[B, ...]`, if it is a plain tensor of real numbers in which every example has rows."""
    tensor, rows = field.tensor, field.rows
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_complex() or not tensor.numel():
        return None
    tensor = tensor.movedim(field.dim, 0) if field.dim else tensor
    if tensor.shape[0] == size and size in (1, rows.in_order):
        return tensor
    is_whole = len(set(rows.ids[rows.ids >= 0].tolist())) == size
    return sort_rows(rows, (tensor.shape[0],), size).arrange(tensor, 1) if is_whole else None
