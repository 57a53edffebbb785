"""What lasts from one batch of a model to the next."""

from collections.abc import Iterable

from lightning_pergrad.backward.checks import CheckSchedule
from lightning_pergrad.base.reasons import Reason
from lightning_pergrad.compiled.client import GraphHistory
from lightning_pergrad.engine.forward import ForwardTrace
from lightning_pergrad.engine.grad_hooks import GradHooks, find_grad_hooks
from lightning_pergrad.engine.hook_count import others_hooks
from lightning_pergrad.engine.model import MeasuredModel
from lightning_pergrad.tracing.blocks import BlockHistory
from lightning_pergrad.tracing.sites import Sites


class ModelHistory:
    """What earlier batches have shown about one model. It holds none of the model's tensors."""

    def __init__(self) -> None:
        self.checks, self.graphs, self.blocks = CheckSchedule(), GraphHistory(), BlockHistory()
        #: The parameters whose nodes had other people's hooks when that was last looked into.
        self.hooked: frozenset[str] = frozenset()
        self.grad_hooks = GradHooks.NONE
        #: The custom functions whose backward has been seen to mix the examples' gradients.
        self.mixing: set[Reason] = set()
        #: The parameters whose factors did not fit between the pieces of a batch.
        self.too_large_to_hold: set[str] = set()
        self._next_hook = -1
        #: Whether others have added hooks of any kind since that was looked into, and whether in this batch.
        self._new_hooks, self.hooks_in_batch = True, False
        self._fused_inference = self._looked_at_inference = False
        self._trace_next, self._is_settled = True, False
        self._writes_to_batch: tuple[int, ...] = ()
        self.sites = Sites()

    @property
    def replays(self) -> bool:
        """Whether this batch's calls may be replayed.

        Under a function mode, torch's transformer layers give up their fused kernels for inference, and a frozen one
        would give other last bits. So the first batch runs without the guard, and all do if it uses those kernels.
        """
        return not (self._trace_next or self._fused_inference)

    @property
    def watches(self) -> bool:
        """Whether the tracer must stay on between calls. It need not after a step whose plan was in the cache."""
        return not self._is_settled or self.checks.rechecks

    def explains_writes(self, trace: ForwardTrace) -> bool:
        """Whether the batch has been written to only by code that was followed, or no more often than before."""
        guard, writes = trace.guard, trace.writes_to_batch()
        if guard is None or guard.watchful or guard.traced or trace.was_new:
            self._writes_to_batch = writes
        self._is_settled = is_explained = not any(writes) or writes == self._writes_to_batch
        return is_explained

    def learn(self, trace: ForwardTrace) -> None:
        guard = trace.guard
        self._is_settled &= guard is not None and not (trace.was_new or guard.saw_loose_operator)
        self._fused_inference |= trace.tracer.saw_fused_inference
        self._trace_next = trace.guard is not None and trace.guard.saw_inference and not self._looked_at_inference
        self._looked_at_inference |= self._trace_next

    def begin_batch(self) -> None:
        self.checks.begin_step()
        self.before_own_hooks()
        self.hooks_in_batch = False

    def look_for_grad_hooks(self, model: MeasuredModel) -> GradHooks:
        """Between batches. The model is searched only if it had some, or if hooks have been added since."""
        self.before_own_hooks()
        if self._new_hooks or self.grad_hooks:
            self.grad_hooks = find_grad_hooks(model)
        self.after_own_hooks()
        return self.grad_hooks

    def before_own_hooks(self) -> None:
        """Note whether others have added hooks since `after_own_hooks`."""
        if others_hooks() != self._next_hook:
            self._new_hooks = self.hooks_in_batch = True

    def after_own_hooks(self) -> None:
        self._next_hook = others_hooks()

    @property
    def may_have_hooks(self) -> bool:
        return self._new_hooks or bool(self.hooked)

    def found_hooks(self, names: Iterable[str]) -> None:
        self.hooked, self._new_hooks = frozenset(names), False
