"""Reading a batch's examples, sample ids and input as the settings say."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_pergrad.base.containers import is_graph, is_plain_list, nodes_in, tensors_in
from lightning_pergrad.batch import graphs, sequences
from lightning_pergrad.batch.description import LISTED, Batch, Form
from lightning_pergrad.batch.origin import HostValues, Origin, UnknownIds, for_documents
from lightning_pergrad.batch.reading import read_batch
from lightning_pergrad.monitor.guard import Guard
from lightning_pergrad.monitor.settings import Settings

Ids = Tensor | list[str] | None
_NO_LOADER = Origin()
_TEXT_ALONE = (
    "pergrad: the step reads text alone, so the rows that enter the model are taken to be in the order of the texts. "
    "If it sorts them, the ids are wrong: sort in the collate_fn, and name them with sample_id=."
)


class BatchReader:
    """Reads each batch of a run in the light of those before it, and has things to `say` about them, each once."""

    def __init__(self, settings: Settings, guard: Guard, say: Callable[[str], None] = lambda _: None) -> None:
        self.settings, self.guard, self._say = settings, guard, say
        self._format = settings.format
        if settings.examples is not None:
            examples = functools.partial(guard.call_user, settings.examples)
            self._format = dataclasses.replace(self._format, examples=examples)
        self._telling: int | None = None
        self._form: Form | None = None
        self._counts_itself = self._reads_text_alone = self._has_text = self._had_ids = False
        #: Why the first batch that had no ids had none.
        self.why_unknown: str | None = None

    def read(self, batch: Any, origin: Origin | None = None) -> Batch:
        origin = origin or _NO_LOADER
        if origin.form is None and self._form in LISTED:  # A list's items may happen to be of one shape this time.
            origin = dataclasses.replace(origin, form=self._form)
        described = read_batch(batch, self._format, self._given_size(batch, origin), origin)
        if self._form is None:
            self._first_look(described, origin)
        self._form = described.form
        return dataclasses.replace(described, fields=()) if self._reads_text_alone else described

    def note_unread(self) -> None:
        """The loss was found not to depend on the batch's tensors. If it has text, that is what the step reads."""
        if self._has_text and not self._reads_text_alone:
            self._reads_text_alone = True
            self._say(_TEXT_ALONE)

    def _given_size(self, batch: Any, origin: Origin) -> int | None:
        given, dim = self.settings.batch_size, self.settings.batch_dim
        if given is None or callable(given):
            return given and int(self.guard.call_user(given, batch))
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
        nodes, source = [node for _, node in nodes_in(batch.data)], self.settings.sample_id
        self._counts_itself = not batch.is_stacked and any(is_graph(n) or isinstance(n, PackedSequence) for n in nodes)
        words = (node[0] if is_plain_list(node) and node else node for node in nodes)
        self._has_text = any(isinstance(word, str) for word in words)
        with contextlib.suppress(ValueError):
            ids = None if source is None or callable(source) else _field(batch.data, source)
            if batch.size > 1 and all(field.tensor is ids for field in batch.fields):
                self.note_unread()
        if batch.is_stacked and sequences.looks_packed(batch.data, HostValues(batch.data, origin.host)):
            self._say("pergrad: a row holds several documents, and counts as one example. packed=True measures each.")
        elif batch.size == 1 and is_graph(batch.data):
            self._say(f"pergrad: {graphs.ONE_EXAMPLE}")

    def ids(self, batch: Batch, origin: Origin | None) -> Ids:
        """The ids that `sample_id` names, or without that setting those of the `origin`."""
        if batch.data is None:
            return None
        if (source := self.settings.sample_id) is not None:
            with self.guard("read sample_id"):
                data = batch.data
                return _named_ids(
                    self.guard.call_user(source, data) if callable(source) else _field(data, source), batch
                )
            return None
        try:
            ids = (origin or _NO_LOADER).ids_of(batch)
        except UnknownIds as why:
            if self.why_unknown is None and self._had_ids:
                self._say(f"pergrad: a batch's samples are unknown, because {why}. sample_id= names them.")
            self.why_unknown = self.why_unknown or str(why)
            return None
        self._had_ids = True
        return torch.from_numpy(np.array(ids)) if set(map(type, ids)) == {int} else list(map(str, ids))


def _named_ids(values: Any, batch: Batch) -> Ids:
    """Packed rows may have an id each."""
    if batch.rows is None or values is None or np.shape(values) != (rows := int(batch.rows[-1]) + 1,):
        return _as_ids(values, batch.size)
    ids: Any = _as_ids(values, rows)
    return list(map(str, for_documents(ids.tolist() if isinstance(ids, Tensor) else ids, batch)))


def _field(batch: Any, key: str | int) -> Any:
    try:
        return batch[key] if isinstance(batch, Mapping) or isinstance(key, int) else getattr(batch, key)
    except (LookupError, AttributeError, TypeError):
        holds = f"the keys {list(batch)}" if isinstance(batch, Mapping) else f"type {type(batch).__name__}"
        raise ValueError(f"sample_id is {key!r}, but the batch has {holds}") from None


def _as_ids(values: Any, size: int) -> Ids:
    if values is None:
        return None
    if not isinstance(values, Tensor | np.ndarray | Sequence) or isinstance(values, str) or np.shape(values) != (size,):
        raise ValueError(f"sample_id must give one id for each of the {size} examples, not {values!r:.80}")
    if not isinstance(values, Tensor) and all(isinstance(value, str) for value in values):
        return [str(value) for value in values]
    ids = torch.as_tensor(values)
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise ValueError(f"sample_id must give integers or strings, not {ids.dtype}")
    return ids.to(torch.int64, copy=True)
