"""`explain`: which training samples taught a prediction, and which hurt it."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import os
import warnings
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from lightning_pergrad.api.monitor import Monitor
from lightning_pergrad.backward.options import DEFAULT_MAX_BYTES, check_count
from lightning_pergrad.base.containers import map_batch, nodes_in
from lightning_pergrad.base.containment import Safeguard
from lightning_pergrad.base.reasons import first_line
from lightning_pergrad.batch.description import BatchFormat
from lightning_pergrad.batch.origin import Origin
from lightning_pergrad.batch.sequences import has_documents
from lightning_pergrad.influence.asking import NEEDS_TARGET, NO_QUERIES
from lightning_pergrad.influence.exhibits import Exhibits
from lightning_pergrad.influence.explanation import Explanation
from lightning_pergrad.influence.gradients import GradientReader, ReadyBatch, left_alone
from lightning_pergrad.influence.peers import Peers
from lightning_pergrad.influence.scoring import Scorer
from lightning_pergrad.integration.batch_hooks import through_hooks
from lightning_pergrad.integration.outlines import base_indices
from lightning_pergrad.integration.rereading import Rereader
from lightning_pergrad.integration.row_names import LOST, RowNames
from lightning_pergrad.integration.subjects import LossFunction, Subject, subject_of
from lightning_pergrad.output import events, explanations, formats
from lightning_pergrad.output.loggers import class_names
from lightning_pergrad.results import folder_for
from lightning_pergrad.run.batch_reader import BatchReader
from lightning_pergrad.run.group_reader import GroupReader
from lightning_pergrad.run.settings import Settings
from lightning_pergrad.samples import vocabulary
from lightning_pergrad.samples.passages import Decoder
from lightning_pergrad.samples.previews import PreviewContext

#: The callback's arguments that say how to read and to show a batch, and which parameters count.
_OWN_LOSS = (
    "Give it as a function of the model and a batch, as in loss=lambda model, x, y: F.cross_entropy(model(x), y). "
    "A training_step that uses its optimizers or its logger works once the module has been through a Trainer."
)
_SETTINGS = "reduction batch_dim batch_size packed examples sample_id group".split()
_SETTINGS += "preview tokenizer class_names include exclude name".split()


@dataclasses.dataclass(frozen=True)
class ExplainOptions:
    """See `explain`."""

    worst: int | None = None
    max_bytes: int = DEFAULT_MAX_BYTES
    progress: bool = True
    distributed: bool = True
    #: Whether to work out which words count, as only the tab shows that.
    shades: bool = True
    #: How many batches of samples and of queries the Trainer takes. A loader in a fixed order is cut off there.
    limits: tuple[int | None, int | None] = (None, None)


def explain(
    module: Any,
    train_loader: Any,
    queries: Any,
    *,
    loss: LossFunction | None = None,
    worst: int | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    max_bytes: int = DEFAULT_MAX_BYTES,
    progress: bool = True,
    distributed: bool = True,
    **settings: Any,
) -> Explanation:
    """Score how each training sample bears on each query. This takes two passes over the training data.

    The model runs in evaluation mode on its own device. It, its gradients and the random streams are left as they were.

    ```python
    found = explain(module, train_loader, (images, wrong_labels))
    found.top(query=0)  # the samples that taught it most
    ```

    Args:
        module: A LightningModule, a transformers Trainer, or any model with a `loss`.
        train_loader: The training data. For a transformers Trainer, `None` stands for its own.
        queries: A batch or a loader in the training data's form, with the answers to be explained as its targets.
        loss: Gives a batch's loss, in place of the module's step. It is called as `loss(model, *batch)` if the batch is
            a tuple or list that fits its signature, and otherwise as `loss(model, batch)`.
        worst: Explain only this many of the queries, those with the highest loss, in that order.
        log_dir: A run's folder, or one above it for the latest run. The results are written there, for the tab.
        max_bytes: The most memory that the queries' gradients may take at once, and also the scores. More queries take
            more passes, and of more scores each query keeps its highest and lowest.
        progress: Whether to show a progress bar.
        distributed: Whether all processes of the default group make this call, and share the samples among them.
        settings: Those of `PerGradCallback` that say how to read and show batches, such as `sample_id` and `tokenizer`,
            and `include`, `exclude` and `name`.
    """
    if unknown := [name for name in settings if name not in _SETTINGS]:
        raise TypeError(f"explain has no argument {unknown[0]!r}. Of the callback's it takes {', '.join(_SETTINGS)}.")
    defaults = {name: parameter.default for name, parameter in inspect.signature(Monitor).parameters.items()}
    subject = subject_of(module, loss)
    chosen = Settings.among(defaults | settings | subject.implied_settings(settings))
    check_count("max_bytes", max_bytes, 1)
    if worst is not None:
        check_count("worst", worst, 1)
    folder = None if log_dir is None else folder_for(log_dir, chosen.name)
    options = ExplainOptions(worst, max_bytes, progress, distributed, shades=folder is not None)
    found = explain_subject(subject, train_loader, queries, chosen, options)
    if folder is not None and Peers(distributed, subject.device).rank == 0:
        save(found, folder, None)
    return found


def save(found: Explanation, folder: formats.Location, step: int | None) -> None:
    """For the tab. `step` is how many the weights had taken, if that is known."""
    scores, previews = found.stored()
    explanations.write(folder, scores | {"step": step}, previews)
    log_dir, _ = formats.split(folder)
    if not any("tfevents" in name for name in formats.entries(log_dir)):  # TensorBoard knows a run by its events.
        events.EventFile(log_dir).add(Summary(), step or 0)


def explain_subject(
    subject: Subject, train_loader: Any, queries: Any, settings: Settings, options: ExplainOptions
) -> Explanation:
    peers = Peers(options.distributed, subject.device)
    with left_alone(subject.model, subject.holders[1:]), torch.autocast(subject.device.type, enabled=False):
        train_loader, queries = subject.loader(train_loader, True), subject.loader(queries, False)
        _check_loader(train_loader)
        names = subject.row_names(train_loader, settings.format)
        if names is not None and names.is_lost and settings.sample_id is None:
            warnings.warn(f"pergrad: {LOST}", stacklevel=3)
        samples = Rereader(
            train_loader, settings.format if names is None else names.format, peers, True, options.limits[0]
        )
        if isinstance(queries, Tensor) and not isinstance(next(iter(samples), (queries,))[0], Tensor):
            raise ValueError(f"The queries are a single tensor, and so have no target. {NEEDS_TARGET}")
        of_queries, batches = settings, _as_batches(queries)
        if settings.packed and not has_documents(
            next(iter(Rereader(batches, BatchFormat(), peers, False)), (None,))[0]
        ):
            of_queries = dataclasses.replace(settings, packed=False)
        asked = Rereader(batches, of_queries.format, peers, False, options.limits[1])
        holders, shows_bar = [*subject.holders, train_loader, queries], options.progress and peers.rank == 0
        context = PreviewContext(
            Decoder(settings.tokenizer or vocabulary.tokenizer_in(holders)),
            settings.class_names or vocabulary.class_names_in(holders)[0],
            id_key=None if callable(settings.sample_id) else settings.sample_id,
            exchange_of=subject.exchange_reader(),
        )
        with contextlib.closing(GradientReader(subject.model, settings)) as reader:
            scorer = Scorer(
                reader,
                _Feed(subject, samples, settings, shows_bar, names).samples,
                _Feed(subject, asked, of_queries, shows_bar).queries,
                (Exhibits(context, settings.preview), Exhibits(context, settings.preview)),
                peers,
                None if settings.sample_id is not None else base_indices(samples.dataset),
            )
            try:
                return scorer.run(options.worst, options.max_bytes, options.shades)
            except _NoLoss as error:
                raise _blamed(error.__cause__ or error, subject, samples) from error.__cause__


def _blamed(error: BaseException, subject: Subject, samples: Rereader) -> ValueError:
    """The loss has failed on the queries. They are at fault only if it works on the training data."""
    try:
        for batch, _ in itertools.islice(samples, 1):
            with torch.enable_grad():
                subject.loss(subject.prepared(batch))
    except Exception as same:
        return ValueError(f"The loss could not be computed, even of a training batch ({first_line(same)}). {_OWN_LOSS}")
    return ValueError(f"The loss of the queries could not be computed ({first_line(error)}). {NEEDS_TARGET}")


class _NoLoss(Exception):
    """Its cause is what the loss raised on some queries."""


def _is_loader(value: Any) -> bool:
    return isinstance(value, DataLoader) or any("Loader" in name for name in class_names(value))


def is_several(loaders: Any) -> bool:
    """Whether this is a collection of loaders."""
    if isinstance(loaders, Mapping):
        loaders = list(loaders.values())
    return "CombinedLoader" in class_names(loaders) or (
        isinstance(loaders, list | tuple) and any(map(_is_loader, loaders))
    )


def _check_loader(loader: Any) -> None:
    if isinstance(loader, Iterator) or not isinstance(loader, Iterable):
        raise TypeError(f"train_loader must be a loader that can be read twice, not {type(loader).__name__}.")
    if is_several(loader):
        raise TypeError("explain takes one training loader, not several. Join their datasets with ConcatDataset.")


def _as_batches(queries: Any) -> Iterable[Any]:
    if is_several(queries):
        raise TypeError("explain takes one loader of queries, not several. Join their datasets with ConcatDataset.")
    if _is_loader(queries):
        return queries  # type: ignore[no-any-return]
    batches = list(queries) if isinstance(queries, Iterator) else [queries]
    leaves = (node for _, node in nodes_in(batches) if isinstance(node, Tensor | str))
    if not any(isinstance(leaf, str) or leaf.numel() for leaf in leaves):
        raise ValueError(NO_QUERIES)
    return _Copies(batches)


class _Copies:
    """The same batches each time, though a step may write to them."""

    def __init__(self, batches: list[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        for batch in self._batches:
            made = map_batch(lambda value: value.detach().clone() if isinstance(value, Tensor) else value, batch)
            yield type(batch)(made) if isinstance(batch, UserDict) else made  # Such as a tokenizer's `BatchEncoding`.


class _Feed:
    """Passes over one loader."""

    def __init__(
        self, subject: Subject, loader: Rereader, settings: Settings, shows_bar: bool, names: RowNames | None = None
    ) -> None:
        self._subject, self._loader, self._settings, self._shows_bar = subject, loader, settings, shows_bar
        self._reader, self._passes = BatchReader(settings, Safeguard(strict=True)), 0
        self._names = names

    def _prepared(self, title: str | None) -> Iterator[tuple[Any, Origin]]:
        subject, is_shown = self._subject, self._shows_bar and title is not None
        for batch, origin in tqdm(self._loader, title, self._loader.length, leave=False, disable=not is_shown):
            if self._names is not None:
                origin = self._names.named(origin, batch)
            if batch is not None and subject.has_hooks:
                yield through_hooks(subject.prepared, batch, origin, self._settings.format)
            elif batch is not None:
                yield subject.prepared(batch), origin

    def samples(self) -> Iterator[ReadyBatch]:
        self._passes += 1
        groups = GroupReader(self._settings.group_source, self._reader, Safeguard(strict=True), lambda *_: None)
        groups.set_dataset(self._loader.dataset if self._names is None else self._names.indexed)
        is_confirmed = None
        for data, origin in self._prepared("pergrad: curvature" if self._passes == 1 else "pergrad: scores"):
            if (batch := self._reader.read(data, origin)).size:
                ids, is_confirmed, _ = self._reader.identify(batch, origin)
                if ids is None:
                    raise ValueError(_no_ids(self._reader.why_unknown or "sample_id gave None"))
                listed = ids.tolist() if isinstance(ids, Tensor) else ids
                yield ReadyBatch(
                    batch, functools.partial(self._subject.loss, data), listed, groups.names_of(batch, origin, ids)
                )
        for batch in self._loader.fillers():
            with torch.enable_grad():
                self._subject.loss(self._subject.prepared(batch))
        if is_confirmed is not None and not is_confirmed():
            raise ValueError(_no_ids("nothing shows that the collate_fn keeps the order of its items"))

    def queries(self) -> Iterator[ReadyBatch]:
        """Those without ids go by their places."""
        self._passes += 1
        has_bar = self._passes == 1 and (self._loader.length or 0) > 1
        for data, origin in self._prepared("pergrad: queries" if has_bar else None):
            if (batch := self._reader.read(data, origin)).size:
                ids = None
                with contextlib.suppress(LookupError, ValueError):
                    ids = self._reader.identify(batch, origin).ids
                loss = functools.partial(_loss_of_queries, self._subject.loss, data)
                yield ReadyBatch(batch, loss, ids.tolist() if isinstance(ids, Tensor) else ids)


def _no_ids(why: str) -> str:
    return (
        f"The training samples have no ids, because {why}. Use a DataLoader over a map-style dataset, or put an id in "
        "each batch and name it with sample_id=."
    )


def _loss_of_queries(loss: Callable[[Any], Tensor], batch: Any) -> Tensor:
    try:
        return loss(batch)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise _NoLoss from error
