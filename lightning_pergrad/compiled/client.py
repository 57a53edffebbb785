"""What a batch asks of the compiled graphs that it goes through."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_pergrad.backward.options import Options
from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.reasons import Reason
from lightning_pergrad.base.torch_internals import grad_hooks

#: A model counts as compiled while no more than this share of its graphs' operations runs eagerly.
_EAGER_SHARE = 0.1


@dataclass
class GraphHistory:
    """What earlier batches have shown about a model's compiled graphs."""

    #: The parameters whose factors are needed outside: they have other uses, or hooks, or their terms cancel.
    exported: set[str] = field(default_factory=set)
    knows_ties: bool = False
    met_compiled_code: bool = False
    #: What `wrappers_made` was at the last batch.
    wrappers_seen: int = -1
    #: Why a graph has run eagerly, if one has, and whether such graphs were much of a batch's work.
    refusal: Reason | None = None
    is_eager: bool = False


class GraphRequirements(NamedTuple):
    """The positions of the inputs to measure, and of those whose factors must come out."""

    measured: Collection[int]
    exported: Collection[int]
    options: Options


class GraphClient:
    """One batch's requirements. `name_inputs` gives the name of each input that is one of the parameters to measure."""

    def __init__(
        self,
        history: GraphHistory,
        options: Options,
        model: Any,
        name_inputs: Callable[[Sequence[Any]], list[str | None]],
    ) -> None:
        self._history, self.options, self._model, self._name_inputs = history, options, model, name_inputs
        self._seen: set[str] = set()
        self._work = self._eager_work = 0

    def requirements(self, args: Sequence[Any]) -> GraphRequirements:
        history, options = self._history, self.options
        if not torch.is_grad_enabled():
            return GraphRequirements((), (), options)
        names = {
            k: name for k, name in enumerate(self._name_inputs(args)) if name is not None and args[k].requires_grad
        }
        if not history.knows_ties:
            history.knows_ties = True
            history.exported.update(filter(None, self._name_inputs(_tied(self._model))))
        # A checkpoint repeats whichever variant ran last, so within one batch they must not differ.
        again = self._seen if torch_internals.saved_tensor_hooks(False) is None else ()
        is_all = options.details or options.several_backwards
        exported = [
            k for k, name in names.items() if is_all or name in history.exported or name in again or grad_hooks(args[k])
        ]
        self._seen.update(names.values())
        return GraphRequirements(names.keys(), exported, options)

    def count(self, operations: int, refusal: Reason | None) -> None:
        """A graph has run: with our reductions, or for this reason eagerly."""
        self._work += operations
        if refusal is not None:
            self._eager_work += operations
            self._history.refusal = self._history.refusal or refusal

    def close(self) -> None:
        self._history.is_eager |= self._eager_work > _EAGER_SHARE * self._work


def _tied(model: Any) -> list[Tensor]:
    """The parameters that several layers hold."""
    layers = model.modules() if isinstance(model, nn.Module) else ()
    held = [tensor for layer in layers for tensor in layer.parameters(recurse=False)]
    counts = Counter(map(id, held))
    return [tensor for tensor in held if counts[id(tensor)] > 1]
