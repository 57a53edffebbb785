"""`explain=` on the callbacks, and `pergrad explain`: the worst validation samples, from a Trainer's own loaders."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lightning_pergrad.base.containment import Safeguard
from lightning_pergrad.base.library_internals import validation_source
from lightning_pergrad.engine.parameters import is_sharded
from lightning_pergrad.influence.explanation import Explanation
from lightning_pergrad.integration import libraries
from lightning_pergrad.integration.explaining import ExplainOptions, explain_subject, is_several, save
from lightning_pergrad.integration.pulls import takes_iterator
from lightning_pergrad.integration.subjects import subject_of
from lightning_pergrad.output import explanations
from lightning_pergrad.output.formats import Location
from lightning_pergrad.output.link import link
from lightning_pergrad.output.loggers import class_names
from lightning_pergrad.output.reporter import Destinations
from lightning_pergrad.run.settings import Settings

EXPLAIN = "explain the worst validation samples"
_SHARDED = "the parameters are sharded. Call explain on a checkpoint of the whole model."
_NO_VALIDATION = "there is no validation data. Give the Trainer some, or call explain with queries of your own."


class ExplainRequest(NamedTuple):
    #: How many of the worst.
    worst: int
    settings: Settings
    #: Gives the folder for the results, if there is one. It is asked only once they are ready.
    folder: Callable[[], Location | None]
    say: Callable[[str], None]

    @classmethod
    def of_run(cls, count: int, settings: Settings, run: str, to: Destinations, is_first: bool) -> "ExplainRequest":
        """Only the rank that `is_first` speaks and writes."""
        if not is_first:
            return cls(count, settings, lambda: None, lambda _: None)
        return cls(count, settings, lambda: to.log_dir and explanations.folder_of(run, to.log_dir), to.say)


def is_possible(why_not: str | None, safeguard: Safeguard, speaks: bool) -> bool:
    """This is asked when training begins, so that nobody waits for what will not come."""
    if why_not is not None and safeguard.strict:
        raise ValueError(f"pergrad: nothing can be explained: {why_not}")
    if why_not is not None and speaks:
        safeguard.warn(f"nothing will be explained: {why_not}")
    return why_not is None


def why_not_under_lightning(trainer: Any) -> str | None:
    """What is known to be in the way, once the Trainer has its training loader."""
    module, source = trainer.lightning_module, validation_source(trainer)
    if not (source.is_defined() and source.instance is not None and trainer.limit_val_batches):
        return _NO_VALIDATION
    if not module.automatic_optimization or takes_iterator(module):
        return "training_step does more than give one batch's loss. Call explain with loss= after the fit."
    if is_several(trainer.train_dataloader):
        return "there are several training loaders. Call explain after the fit, with one of them."
    return _why_not_whole(trainer.strategy.model, trainer.strategy)


def why_not_under_transformers(trainer: Any) -> str | None:
    if trainer.eval_dataset is None:
        return _NO_VALIDATION
    if libraries.generates(trainer):
        return "the Trainer samples its own completions, so its rows have no fixed loss."
    return _why_not_whole(trainer.model_wrapped)


def _why_not_whole(model: Any, strategy: Any = None) -> str | None:
    names = {*class_names(model), *class_names(strategy)}
    is_wrapped = names & {"FullyShardedDataParallel", "FSDPStrategy", "DeepSpeedStrategy", "DeepSpeedEngine"}
    return _SHARDED if is_wrapped or any(map(is_sharded, model.parameters())) else None


def explain_lightning(trainer: Any, step: int, request: ExplainRequest) -> Explanation:
    """Collective. `step` is how many the weights have taken, which tells how far into its data training has come."""
    queries = trainer.val_dataloaders
    if queries is None:  # The Trainer asks for them only if the module has a validation_step.
        queries = validation_source(trainer).dataloader()
    if is_several(queries):
        queries = _first_of(getattr(queries, "iterables", queries), request)
    batches = min(trainer.num_training_batches, step * trainer.accumulate_grad_batches or float("inf"))
    limits = _finite(batches), _finite(next(iter(trainer.num_val_batches), float("inf")))
    options = ExplainOptions(request.worst, progress=trainer.progress_bar_callback is not None, limits=limits)
    return _explain(trainer.lightning_module, trainer.train_dataloader, queries, step, options, request)


def explain_transformers(trainer: Any, request: ExplainRequest) -> Explanation:
    """Collective."""
    queries, step = trainer.eval_dataset, trainer.state.global_step
    if isinstance(queries, Mapping):
        queries = _first_of(queries, request)
    limits = step * trainer.args.gradient_accumulation_steps or None, None
    options = ExplainOptions(request.worst, progress=not trainer.args.disable_tqdm, limits=limits)
    return _explain(trainer, None, queries, step, options, request)


def _first_of(sets: Any, request: ExplainRequest) -> Any:
    first, *others = sets.values() if isinstance(sets, Mapping) else sets
    if others:
        request.say("pergrad: of the validation sets, only the first is explained.")
    return first


def _finite(count: float) -> int | None:
    return None if count == float("inf") else int(count)


def _explain(
    module: Any, samples: Any, queries: Any, step: int, options: ExplainOptions, request: ExplainRequest
) -> Explanation:
    found = explain_subject(subject_of(module, None), samples, queries, request.settings, options)
    lines = [
        f"pergrad: explained the worst {len(found.queries):,} of the validation samples "
        f"by {len(found.sample_ids):,} training samples.",
        *found.describe(0),
    ]
    if (folder := request.folder()) is not None:
        save(found, folder, step)
        lines.append(f"To see them, open {link(folder, 'explain')}")
    request.say("\n  ".join(lines))
    return found
