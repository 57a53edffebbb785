"""Reading a batch's examples, sample ids and input as the settings say."""

import dataclasses
import functools
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_pergrad.base.containers import field_of, is_graph, is_plain_list, nodes_in, tensors_in
from lightning_pergrad.base.containment import IDENTIFY, Safeguard
from lightning_pergrad.batch import graphs, sequences
from lightning_pergrad.batch.description import LISTED, Batch, Form
from lightning_pergrad.batch.entering import StepOrder
from lightning_pergrad.batch.origin import HostValues, Origin, UnknownIds, for_documents
from lightning_pergrad.batch.reading import read_batch
from lightning_pergrad.run.settings import Settings
from lightning_pergrad.samples.admission import on_rank

GivenIds = Tensor | list[str] | None
_NO_LOADER = Origin()
#: The types whose every value is a valid id.
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint32, torch.uint16, torch.uint8)
#: The characters in an id of text. A spreadsheet's cell holds little more.
_LONGEST = 32_000
_TEXT_ALONE = (
    "pergrad: the step reads text alone. Its samples are named once it shows that the rows that enter the model are "
    "in the order of the texts."
)
#: The number of batches after which a `collate_fn` whose order is still in doubt is named.
_PATIENCE = 16
_UNCONFIRMED_LOADER = (
    "pergrad: samples are unknown, because nothing shows that the collate_fn keeps the order of its items. "
    "Have it put their ids in the batch, and name those with sample_id=."
)
_UNCONFIRMED_STEP = (
    "pergrad: samples are unknown, because the step makes its own tensors, and nothing shows that they are in the "
    "order of the batch. Make them in the collate_fn."
)
Confirmation = Callable[[], bool] | None


class Identity(NamedTuple):
    """The samples of a batch's examples, as in `BatchNotes`."""

    ids: GivenIds = None
    is_confirmed: Confirmation = None
    #: The fingerprints, if the ids are a loader's indices.
    prints: Tensor | None = None


class BatchReader:
    """Reads each batch of a run in the light of those before it, and has things to `say` about them, each once."""

    def __init__(self, settings: Settings, safeguard: Safeguard, say: Callable[..., None] = lambda *_: None) -> None:
        self._settings, self._safeguard, self._say = settings, safeguard, say
        self._format = settings.format
        if settings.examples is not None:
            examples = functools.partial(safeguard.call_user, settings.examples)
            self._format = dataclasses.replace(self._format, examples=examples)
        self._telling: int | None = None
        self._form: Form | None = None
        self._counts_itself = self._reads_text_alone = self._has_text = self._had_ids = False
        self._step_order = StepOrder()
        #: For the latest batch, tells whether its step kept its order, if the step makes its own tensors.
        self._is_step_in_order: Confirmation = None
        #: For the latest batch, what its ids are in doubt of, by the message that says so.
        self._doubts: dict[str, Callable[[], bool]] = {}
        self._doubted = 0
        #: Why the first batch that had no ids had none.
        self.why_unknown: str | None = None

    def read(self, batch: Any, origin: Origin | None = None) -> Batch:
        has_ids = origin is not None or self._settings.sample_id is not None or self._settings.group is not None
        origin = origin or _NO_LOADER
        if origin.form is None and self._form in LISTED:  # A list's items may happen to be of one shape this time.
            origin = dataclasses.replace(origin, form=self._form)
        described = read_batch(batch, self._format, self._given_size(batch, origin), origin)
        if self._form is None:
            self._first_look(described, origin)
        self._form = described.form
        self._is_step_in_order = None
        if self._reads_text_alone:
            described = dataclasses.replace(described, fields=())
        if has_ids and described.size > 1 and not described.fields:
            self._is_step_in_order = lambda: False
            with self._safeguard(IDENTIFY):
                on_entry, self._is_step_in_order = self._step_order.follow(described) or (None, None)
                described = dataclasses.replace(described, on_entry=on_entry)
        return described

    def note_unread(self) -> None:
        """The loss was found not to depend on the batch's tensors. If it has text, that is what the step reads."""
        if self._has_text and not self._reads_text_alone:
            self._reads_text_alone = True
            self._say(_TEXT_ALONE)

    def _given_size(self, batch: Any, origin: Origin) -> int | None:
        given, dim = self._settings.batch_size, self._settings.batch_dim
        if given is None or callable(given):
            return given and int(self._safeguard.call_user(given, batch))
        if self._counts_itself or self._form in LISTED:
            return None
        # The last batch of an epoch may be short, so the number serves to find the tensor that tells the size.
        sizes = [tensor.shape[dim] if tensor.ndim > dim else 0 for tensor in tensors_in(batch)]
        if self._telling is None and given in sizes:
            self._telling = sizes.index(given)
        if self._telling is None or self._telling >= len(sizes):
            return min(given, origin.count or given)
        return sizes[self._telling]

    def _first_look(self, batch: Batch, origin: Origin) -> None:
        nodes, source = [node for _, node in nodes_in(batch.data)], self._settings.sample_id
        self._counts_itself = not batch.is_stacked and any(is_graph(n) or isinstance(n, PackedSequence) for n in nodes)
        words = (node[0] if is_plain_list(node) and node else node for node in nodes)
        self._has_text = any(isinstance(word, str) for word in words)
        ids = None if source is None or callable(source) else field_of(batch.data, source)
        if batch.size > 1 and all(field.tensor is ids for field in batch.fields):
            self.note_unread()
        if batch.is_stacked and sequences.looks_packed(batch.data, HostValues(batch.data, origin.host)):
            self._say("pergrad: a row holds several documents, and counts as one example. packed=True measures each.")
        elif batch.size == 1 and is_graph(batch.data):
            self._say(f"pergrad: {graphs.ONE_EXAMPLE}")

    def identify(self, batch: Batch, origin: Origin | None, rank: int | None = None) -> Identity:
        """The ids that `sample_id` names, or without that setting those of the `origin`, which may need the `rank`."""
        origin, source, found = origin or _NO_LOADER, self._settings.sample_id, Identity()
        if batch.data is None:
            return found
        with self._safeguard("read sample_id"):
            if source is None:
                found = self._from_loader(batch, origin)
                if rank is not None and found.ids is not None:
                    keys = found.ids.tolist() if isinstance(found.ids, Tensor) else found.ids
                    found = found._replace(ids=[on_rank(key, rank) for key in keys])
            elif isinstance(source, str) and source in origin.columns:
                values = origin.columns[source]
                ids = None if values is None else _as_ids(values, len(values))
                named = dataclasses.replace(origin, ids=ids.tolist() if isinstance(ids, Tensor) else ids, prints=None)
                found = self._from_loader(batch, named)
            else:
                found = Identity(_named_ids(self._from_batch("sample_id", source, batch), batch))
        checks = {_UNCONFIRMED_LOADER: found.is_confirmed, _UNCONFIRMED_STEP: self._is_step_in_order}
        doubts = self._doubts = {why: check for why, check in checks.items() if check is not None}
        if not doubts:
            return found
        self._doubted += 1
        return found._replace(is_confirmed=lambda: all(check() for check in doubts.values()))

    def column(self, setting: str, source: Any, batch: Batch, origin: Origin | None) -> tuple[Any, Confirmation]:
        """The values that a `setting` names: by a function of the batch, a key of it, or a key of the loader's items.

        Beside them is what tells whether their order is certain by now, if that is in doubt.
        """
        if origin is None or not isinstance(source, str) or source not in origin.columns:
            return self._from_batch(setting, source, batch), None
        try:
            return origin.by_example(batch).columns[source], origin.is_confirmed
        except UnknownIds as why:
            raise ValueError(f"{setting} is {source!r}, which only the loader's items have, and {why}") from None

    def if_in_order(self, is_confirmed: Confirmation) -> Confirmation:
        """What tells, besides that, whether the step has kept the order of the latest batch."""
        checks = [check for check in (is_confirmed, self._is_step_in_order) if check is not None]
        return (lambda: all(check() for check in checks)) if checks else None

    def say_if_unconfirmed(self, final: bool) -> None:
        if final or self._doubted >= _PATIENCE:
            for why, is_confirmed in self._doubts.items():
                if not is_confirmed():
                    self._say(why, "unconfirmed")

    def _from_batch(self, setting: str, source: Any, batch: Batch) -> Any:
        if callable(source):
            return self._safeguard.call_user(source, batch.data)
        if (values := field_of(batch.data, source)) is None:
            data = batch.data
            holds = f"the keys {list(data)}" if isinstance(data, Mapping) else f"type {type(data).__name__}"
            raise ValueError(f"{setting} is {source!r}, but the batch has {holds}")
        return values

    def _from_loader(self, batch: Batch, origin: Origin) -> Identity:
        try:
            found = origin.by_example(batch)
        except UnknownIds as why:
            if self.why_unknown is None and self._had_ids:
                self._say(f"pergrad: a batch's samples are unknown, because {why}. sample_id= names them.")
            self.why_unknown = self.why_unknown or str(why)
            return Identity()
        self._had_ids, keys = True, found.ids or ()
        ids = torch.from_numpy(np.array(keys, np.int64)) if set(map(type, keys)) == {int} else list(map(str, keys))
        has_prints = found.prints is not None and len(found.prints) == batch.size
        return Identity(ids, found.is_confirmed, torch.as_tensor(found.prints) if has_prints else None)


def _named_ids(values: Any, batch: Batch) -> GivenIds:
    """Packed rows may have an id each."""
    if batch.rows is None or values is None or np.shape(values) != (rows := int(batch.rows[-1]) + 1,):
        return _as_ids(values, batch.size)
    ids: Any = _as_ids(values, rows)
    return list(map(str, for_documents(ids.tolist() if isinstance(ids, Tensor) else ids, batch)))


def _as_ids(values: Any, size: int) -> GivenIds:
    """Ids that could not come back as they were given are refused."""
    if values is None:
        return None
    is_array = isinstance(values, Tensor | np.ndarray)
    is_list = isinstance(values, Sequence) and not isinstance(values, str)
    if not (is_array and values.shape == (size,)) and not (is_list and len(values) == size):
        raise ValueError(f"sample_id must give one id for each of the {size} examples, not {values!r:.80}")
    if isinstance(values, Tensor) and values.dtype in _INTEGERS:
        return values.to(torch.int64, copy=True)
    if isinstance(values, Tensor) and not values.is_cpu:
        raise ValueError(f"sample_id must give integers or strings, not {values.dtype}. Give a hash as text")
    values = values.tolist() if is_array else values
    if all(isinstance(value, str | os.PathLike) for value in values):
        return [_checked_text(str(os.fspath(value))) for value in values]
    return torch.tensor(list(map(_checked_integer, values)), dtype=torch.int64)


def _checked_text(text: str) -> str:
    if not 0 < len(text) <= _LONGEST:
        raise ValueError(
            f"sample_id gave a text of {len(text):,} characters, and an id must have 1 to {_LONGEST:,}. "
            "Give a name, a number or a hash"
        )
    return text


def _checked_integer(value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ValueError(f"sample_id must give integers or strings, all of one kind, not {value!r:.80}")
    if not -(2**63) <= (number := operator.index(value)) < 2**63:
        raise ValueError(f"sample_id gave {number}, which does not fit a signed 64-bit integer. Give such ids as text")
    return number
