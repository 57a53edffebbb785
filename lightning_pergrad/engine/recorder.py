"""The life of one measured step: trace the forward pass, plan each backward pass as it starts, leave nothing behind."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Set
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from lightning_pergrad.engine.backward import BackwardPass, Context, Grads, measuring
from lightning_pergrad.engine.fit import Fit
from lightning_pergrad.engine.layers import LayerHooks
from lightning_pergrad.engine.ledger import Ledger
from lightning_pergrad.engine.options import Options
from lightning_pergrad.engine.parameters import Model, Parameters, is_sharded
from lightning_pergrad.engine.plan import Root
from lightning_pergrad.engine.saved import Unmeasurable
from lightning_pergrad.factors import Dense
from lightning_pergrad.ownership.batch import tensors_in
from lightning_pergrad.ownership.tracer import Tracer, eagerly


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends, after DDP and FSDP have reduced the gradients."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def _will_run(node: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # Under `autograd.grad`, which accumulates into nothing.
        return False


class Recorder:
    """Measures `tensors`, the parameters of `model`, over one batch."""

    def __init__(
        self,
        model: Model,
        tensors: dict[str, Tensor],
        batch: Any,
        options: Options,
        on_layer: Callable[[str], None] | None = None,
    ) -> None:
        self.model, self.batch, self.options = model, batch, options
        self.tracer = Tracer(options.size)
        self.parameters = Parameters(tensors, self._arrived, on_layer)
        self.ledger = Ledger(self.parameters, options)
        #: The gradient that reached the first watched loss: a factor on every share, such as a loss scale.
        self.seed: Tensor | None = None
        self.wants_seed = True
        #: Whether the latest watched loss depends on the batch's data, and not on noise alone.
        self.read_batch = True
        self.passes = 0
        self.fit = Fit() if options.fit else None
        #: Called as each measured backward pass begins, and when it has ended.
        self.on_pass: tuple[Callable[[], None], Callable[[], None]] | None = None
        self.is_open = False
        self._coupled: set[str] = set()
        self._cleanup = contextlib.ExitStack()
        self._watched: list[Root] = []
        self._task: int | None = None
        self._pass: BackwardPass | None = None

    def open(self) -> None:
        """Start following the forward pass."""
        self.is_open = True
        self._cleanup.callback(self.parameters.close)
        try:
            for leaf in self.parameters.tensors.values():
                self.parameters.watch(leaf)
            # One example's share is the whole gradient, and needs no tracing.
            if self.options.size > 1:
                self._start_tracing()
            by_contract = self.batch is None and self.options.size > 1
            if isinstance(self.model, nn.Module) and (
                by_contract or any(map(is_sharded, self.parameters.tensors.values()))
            ):
                dim = self.options.batch_dim if by_contract else None
                self._cleanup.callback(LayerHooks(self.model, self.tracer, self.parameters, dim).close)
            self.resume()
        except BaseException:
            self.close()
            raise

    def _start_tracing(self) -> None:
        tracer, dim = self.tracer, self.options.batch_dim
        self._cleanup.enter_context(eagerly())
        if isinstance(self.model, nn.Module):
            tracer.declare(buffer for buffer in self.model.buffers() if not nn.parameter.is_lazy(buffer))
        else:
            tracer.declare(self.model.values())
            tracer.anchors_foreign = dim if self.batch is None else None
        for tensor in tensors_in(self.batch):
            if tensor.ndim > dim and tensor.shape[dim] == tracer.size:
                tracer.anchor(tensor, dim)

    def close(self) -> None:
        """Remove every hook and mode. Results stay readable."""
        self.is_open = False
        self.tracer.close()
        self._end_pass()
        self._cleanup.close()
        self._watched.clear()
        self.ledger.release()
        self.batch, self.on_pass = None, None

    def pause(self) -> None:
        self.tracer.stop()

    def resume(self) -> None:
        if self.is_open and self.options.size > 1:
            self.tracer.start()

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        was_paused, was_on = self.tracer.paused, self.tracer in _get_current_dispatch_mode_stack()
        self.tracer.paused = False
        self.resume()
        try:
            yield
        finally:
            self.tracer.paused = was_paused
            if not was_on:
                self.pause()

    def watch(self, loss: Tensor) -> None:
        """Measure the backward passes that go through `loss`, whoever starts them."""
        if loss.grad_fn is not None and Root(loss.grad_fn, loss.output_nr) not in self._watched:
            self._cleanup.callback(self._hook(loss, own_call=False).remove)

    def backward(self, loss: Tensor, gradient: Tensor | None, **options: Any) -> None:
        """Run and measure `loss.backward`. Here `gradient` is part of the loss, and is not undone."""
        watched, self._watched = self._watched, []
        handle = self._hook(loss, own_call=True) if loss.grad_fn is not None else None
        self.pause()
        try:
            loss.backward(gradient, **options)
        finally:
            if handle is not None:
                handle.remove()
            self._watched = watched
            self._end_pass()
            self.resume()

    def _hook(self, loss: Tensor, own_call: bool) -> Any:
        if self.options.size > 1:
            self.tracer.bind(loss)
            known = self.tracer.label_of(loss)
            self._coupled |= known.coupled
            self.read_batch, self.tracer.joined = known.sampled, None if own_call else False
        root = Root(loss.grad_fn, loss.output_nr)
        self._watched.append(root)
        return root.node.register_prehook(functools.partial(self._begin_pass, root, own_call))

    def coupled(self, wait: bool = True, assumed: Set[str] = frozenset()) -> list[str]:
        """How the examples influenced each other. What takes a `wait` for the device to tell is else as `assumed`."""
        return sorted({*self.tracer.confirmed(self._coupled, wait), *(() if wait else self._coupled & assumed)})

    def _begin_pass(self, first: Root, own_call: bool, grads: Grads) -> None:
        task = torch._C._current_graph_task_id()
        if task == self._task or not any(root is first for root in self._watched):
            return
        try:
            if not self._accumulates():
                return
            self._end_pass()
            roots = [root for root in self._watched if root.node is first.node or _will_run(root.node)]
            self._task, self.tracer.paused = task, True
            after_backward(self._end_pass)
            if self.on_pass is not None:
                self.on_pass[0]()
                after_backward(self.on_pass[1])
            self.ledger.retained = torch._C._autograd._get_current_graph_task_keep_graph()
            seed = grads[first.output]
            if self.wants_seed:
                scaled = not own_call and seed is not None and seed.numel() == 1
                self.seed = seed.detach().reshape(()).clone() if scaled and seed is not None else None
                self.wants_seed = False
            self.passes += 1
            if self.options.size > 1:
                # Another term may have joined the watched loss, and use parameters in ways that are not seen here.
                self.ledger.checking = self.options.check or (not own_call and bool(self.tracer.joined))
                self._plan(roots)
        except Exception as error:
            self._end_pass()
            self.ledger.unwatched = self.ledger.blame(error, "following the graph").reason
        if self._pass is not None:
            self._pass.start(first.node, grads)

    def _accumulates(self) -> bool:
        """An inner `autograd.grad` runs through the same nodes, but into no `.grad`."""
        return any(map(_will_run, self.parameters.nodes)) or torch.autograd._is_checkpoint_valid()

    def _plan(self, roots: list[Root]) -> None:
        if self.tracer.error is not None:
            raise self.tracer.error
        context = Context(self.tracer, self.ledger, self._tracing, self.options.fallback, self.fit)
        self._pass = BackwardPass(context, roots, _will_run)

    def _end_pass(self) -> None:
        if self._pass is not None:
            self._pass.close()
        self._pass, self._task, self.tracer.paused = None, None, False

    def _arrived(self, leaf: Tensor, gradient: Tensor) -> None:
        with measuring():
            try:
                if self.options.size == 1 and self._task is not None:
                    self._whole(leaf, gradient)
                self.ledger.arrived(leaf, gradient)
            except Unmeasurable as reason:
                self.ledger.decline(leaf, str(reason))
            except Exception as error:
                self.ledger.decline(leaf, self.ledger.blame(error, "the check of its gradient").reason)

    def _whole(self, leaf: Tensor, gradient: Tensor) -> None:
        if gradient.is_complex():
            raise Unmeasurable("it is complex")
        self.ledger.add(leaf, Dense(gradient.to_dense()[None]), set())
