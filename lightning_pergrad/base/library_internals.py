"""The private names of Lightning, `DataLoader`, the model wrappers and the other libraries that a run relies on.

Those of autograd, the dispatcher and the compiler are in `torch_internals`. Nothing here imports Lightning.
"""

import inspect
import itertools
import operator
from collections.abc import Iterable
from importlib.metadata import version
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_pergrad.base.deepspeed_internals import is_engine

_OF_A_TRAINER = (
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop._should_accumulate",
    "fit_loop._combined_loader",
)
_OF_DDP = ("_comm_hooks", "_join_config")
#: The methods of a `DataLoader` that decide how it is iterated.
ITERATION_METHODS = ("__iter__", "_get_iterator")

#: How often a tensor has been written to in place.
version_of = operator.attrgetter("_version")
#: The tensor that a view is of, or `None`.
base_of = operator.attrgetter("_base")


def has_hooks_on_grad(tensors: Iterable[Tensor]) -> bool:
    """Whether a hook works on some `.grad` during the backward pass, as an optimizer that steps there does."""
    return any(map(getattr, tensors, itertools.repeat("_post_accumulate_grad_hooks"), itertools.repeat(None)))


def lack_in_trainer(trainer: Any) -> str | None:
    """If this version of Lightning lacks a private name, a clause that follows "under"."""
    return _lack("Lightning", trainer, _OF_A_TRAINER)


def _lack(library: str, holder: Any, paths: Iterable[str]) -> str | None:
    for path in paths:
        try:
            operator.attrgetter(path)(holder)
        except AttributeError:
            advice = f"Upgrade lightning-pergrad, or use an earlier {library}."
            return f"{library} {version(library.lower())}, which lacks {type(holder).__name__}.{path}. {advice}"
    return None


def logging_step(trainer: Any) -> int:
    """The step under which `self.log` files this batch. Unlike `global_step`, it counts two optimizers as one."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def accumulates(trainer: Any) -> bool:
    """Whether more batches will come before the Trainer's optimizer steps."""
    return bool(trainer.fit_loop._should_accumulate())


def combined_loader(trainer: Any) -> Any:
    """The `CombinedLoader` of the Trainer's training loaders, once there is one."""
    return trainer.fit_loop._combined_loader


def is_stock_board(logger: Any) -> bool:
    """Whether this `TensorBoardLogger` would write each scalar as it is given."""
    return type(logger).log_metrics.__qualname__ == "TensorBoardLogger.log_metrics" and not logger._prefix


def add_summary(writer: Any, summary: Any, step: int) -> None:
    """Have a `SummaryWriter` write any number of values as one event."""
    writer._get_file_writer().add_summary(summary, step)


def new_iterator(loader: Any) -> Any:
    """A new iterator over a `DataLoader`, whether or not its workers are persistent."""
    return loader._get_iterator()


def persistent_iterator(loader: Any) -> Any:
    """The iterator that a loader with persistent workers keeps, or `None`."""
    return loader._iterator


def is_batching(loader: Any) -> bool:
    """Whether a loader gives its `collate_fn` a list of items, and not one."""
    return bool(loader._auto_collation)


def indices_in(fetcher: FrameType | None) -> Any:
    """The indices that a loader's fetcher has just read, from the frame that calls the `collate_fn`."""
    return None if fetcher is None else fetcher.f_locals.get("possibly_batched_index")


def unwrapped(model: nn.Module) -> nn.Module:
    """The user's own module, from inside the wrappers of Fabric, DDP, DeepSpeed and `torch.compile`."""
    is_distributed = isinstance(model, DistributedDataParallel) or is_engine(model)
    for name in ("module",) if is_distributed else ("_forward_module", "_orig_mod"):
        if (inner := model._modules.get(name)) is not None:
            return unwrapped(inner)
    return model


def is_compiled(model: nn.Module) -> bool:
    """Whether the model, or a module or method in it, went through `torch.compile`."""

    def is_compiled_function(value: Any) -> bool:
        marks = vars(value) if inspect.isfunction(value) else {}
        return "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")

    members = (value for layer in model.modules() for holder in (layer, type(layer)) for value in vars(holder).values())
    return any("_orig_mod" in layer._modules for layer in model.modules()) or any(map(is_compiled_function, members))


def is_fully_sharded(layer: nn.Module) -> bool:
    """Whether `fully_shard` has been applied to this module."""
    return hasattr(layer, "_get_fsdp_state")


def lack_in_ddp(wrapper: DistributedDataParallel) -> str | None:
    return _lack("torch", wrapper, _OF_DDP)


def has_communication_hook(wrapper: DistributedDataParallel) -> bool:
    return bool(wrapper._comm_hooks)


def is_under_join(wrapper: DistributedDataParallel) -> bool:
    return bool(wrapper._join_config.enable)


#: The function of `datasets.combine` that joins datasets, and the method of TRL's trainers that samples completions.
CONCATENATE, GENERATE = "_concatenate_map_style_datasets", "_generate_and_score_completions"


def table_rows(dataset: Any) -> Any:
    """Where a `datasets.Dataset` has its rows in its table, if it has been filtered or shuffled. Otherwise `None`."""
    return None if dataset._indices is None else dataset._indices.column(0).to_numpy().astype(int)


def prepares_its_dataset(trainer: Any) -> bool:
    """Whether this is one of TRL's trainers, which train on a copy of the dataset that they are given."""
    return hasattr(trainer, "_prepare_dataset")


def prepared_dataset(trainer: Any, dataset: Any) -> Any:
    """A dataset as one of TRL's trainers prepares its own, but never packed."""
    known = {"dataset": dataset, "processing_class": trainer.processing_class, "args": trainer.args}
    known |= {"packing": False, "formatting_func": None, "dataset_name": "queries"}
    return trainer._prepare_dataset(*[known[name] for name in inspect.signature(trainer._prepare_dataset).parameters])


def trainer_of(module: Any) -> Any:
    """The Trainer that a LightningModule has been given to, or `None`."""
    return module._trainer


def validation_source(trainer: Any) -> Any:
    """What gives a fit its validation loaders: it has `instance`, `is_defined` and `dataloader`."""
    return trainer.fit_loop.epoch_loop.val_loop._data_source


def prepared_inputs(trainer: Any, batch: Any) -> Any:
    """A batch as a Trainer of transformers hands it to its model."""
    return trainer._prepare_inputs(batch)
