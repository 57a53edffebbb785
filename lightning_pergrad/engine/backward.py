"""One backward pass: hooks on the nodes that use parameters, and the flow of factors from there to the leaves."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from lightning_pergrad.engine.fit import Fit, class_loss_site
from lightning_pergrad.engine.fusion import Substitute
from lightning_pergrad.engine.held import Failure, Held
from lightning_pergrad.engine.ledger import Ledger
from lightning_pergrad.engine.plan import Edge, Kind, Root, Site, plan
from lightning_pergrad.engine.saved import Unmeasurable
from lightning_pergrad.engine.uses import Outcome, meet_batch, pass_through, shared_equally
from lightning_pergrad.factors import Factor, combine
from lightning_pergrad.ownership.owners import NOBODY, uniform
from lightning_pergrad.ownership.tracer import Tracer

Grads = Sequence[Tensor | None]
_AS_IS = contextlib.nullcontext()
_APART = "it is used apart from every example"


@dataclass(frozen=True)
class Context:
    """What every pass of a step shares."""

    tracer: Tracer
    ledger: Ledger
    #: Follows a forward pass that runs during backward.
    tracing: Callable[[], contextlib.AbstractContextManager[None]]
    fallback: bool
    #: Where to note how well each example is fitted, if that is wanted.
    fit: Fit | None


def measuring() -> contextlib.AbstractContextManager[None]:
    """Our arithmetic joins no graph and keeps its precision, whatever the caller of backward has switched on."""
    return _switched_off() if torch.is_grad_enabled() or torch._C._is_any_autocast_enabled() else _AS_IS


@contextlib.contextmanager
def _switched_off() -> Iterator[None]:
    with torch.no_grad(), torch._C._DisableAutocast():
        yield


class BackwardPass:
    """Measures the parameters under `roots`. A reentrant checkpoint is a pass of its own, inside another.

    Args:
        runs: Whether the pass will accumulate into a leaf's node.
        ports: For an inner pass, the leaves that stand for the outer graph's edges, by `id`.
    """

    def __init__(
        self,
        context: Context,
        roots: Sequence[Root],
        runs: Callable[[Any], bool],
        ports: dict[int, Edge] | None = None,
    ) -> None:
        self.context, self.ledger, self.size = context, context.ledger, context.tracer.size
        self.ports, self.exported = ports, Outcome()
        self._handles: list[Any] = []
        self._inner: dict[Site, BackwardPass] = {}
        self._touched: set[Site] = set()
        self._hooks: dict[Any, Callable[[Grads], None]] = {}

        def measures(site: Site) -> bool:
            return id(site.leaf) in (ports or ()) or (self.ledger.measures(site.leaf) and runs(site.node))

        self.sites = plan(roots, context.tracer, self.ledger.parameters.nodes, measures)
        leaves, checkpointed = [], ports is not None
        for site in self.sites:
            seeded = site.wanted and any(None in readers for readers in site.readers.values())
            if seeded and site.kind is Kind.LEAF:
                site.inbox[0] = [Failure(_APART)]
                self._record(site, Failure(_APART), None)
            elif seeded:
                site.waiting += 1
                self._hooks[site.node] = functools.partial(self._seed, site)
            if site.kind is Kind.LEAF:
                leaves += [site.leaf] if site.wanted and id(site.leaf) not in (ports or ()) else []
            elif site.kind is Kind.FREE:
                continue
            elif getattr(site.node, "_forward_cls", None) is CheckpointFunction:
                checkpointed = True
                self._hooks[site.node] = functools.partial(self._enter_checkpoint, site)
            elif site.targets:
                self._hooks[site.node] = functools.partial(self._visit, site)
        if context.fit is not None and (loss := class_loss_site(self.sites)) and loss.node not in self._hooks:
            self._hooks[loss.node] = functools.partial(self._read_loss, context.fit, loss)
        self.ledger.met_batch |= any(site.kind is Kind.OWNED for site in self.sites)
        for leaf in leaves:
            # Each checkpoint that reads a leaf accumulates into it separately.
            other_reads = context.tracer.hidden_reads.get(id(leaf), 0) - (ports is not None)
            self.ledger.expect(leaf, again=checkpointed and other_reads > 0)

    def start(self, running: Any = None, grads: Grads = ()) -> None:
        """Put the hooks in place. Those of the node that is `running` have been called already, so call ours here."""
        hook = self._hooks.pop(running, None)
        self._handles += [node.register_prehook(hook) for node, hook in self._hooks.items()]
        self._hooks.clear()
        if hook is not None:
            hook(grads)

    def close(self) -> None:
        """Remove the hooks and let go of the graph."""
        for inner in self._inner.values():
            inner.close()
        for handle in self._handles:
            handle.remove()
        for site in self.sites:
            site.readers.clear()
            site.inbox.clear()
        self.sites, self._handles, self._inner = [], [], {}

    def _visit(self, site: Site, grads: Grads) -> None:
        given = {output: grad for output in site.owners if (grad := grads[output]) is not None}
        # A fused gradient is summed in another order, and has no graph of its own.
        may_fuse = not torch.is_grad_enabled() and not torch.are_deterministic_algorithms_enabled()
        with measuring():
            outcome = self._attempt(site, lambda: self._meet(site, given, may_fuse)) if given else Outcome()
            self._flow(site, outcome)
        if outcome.substitute is not None:
            self._substitute(site.node, outcome.substitute)

    def _meet(self, site: Site, grads: dict[int, Tensor], may_fuse: bool) -> Outcome:
        if self.context.tracer.shared_noise and not all(
            value and value.label.sampled for value in site.values.values()
        ):
            raise Unmeasurable("it is applied to noise whose rows belong to no one example")
        self.ledger.dtypes.update([grad.dtype for grad in grads.values() if grad.is_floating_point()])
        if (fit := self.context.fit) is not None and site.kind is Kind.OWNED and 0 in grads:
            fit.read_error(site.owners[0], grads[0], self.size)
        return meet_batch(site, grads, self.size, self.context.fallback, may_fuse)

    def _read_loss(self, fit: Fit, site: Site, _: Grads) -> None:
        try:
            with measuring():
                fit.read_loss(site, self.size)
        except Exception as error:
            self.ledger.blame(error, "the loss")

    def _substitute(self, node: Any, substitute: Substitute) -> None:
        def finished(*_: Grads) -> None:
            substitute.stop()

        self._handles.append(node.register_hook(finished))
        substitute.start()

    def _seed(self, site: Site, grads: Grads) -> None:
        """The loss itself depends on no example."""
        with measuring():
            alone = self.ports is None and not any(any(readers) for readers in site.readers.values())
            for output in site.readers:
                if (grad := grads[output]) is not None:
                    share = shared_equally(site, output, grad, self.size) if alone else None
                    site.inbox.setdefault(output, []).append(share or Failure(_APART))
            site.waiting -= 1
            if not site.waiting:
                self._flow(site, self._settle(site))

    def _attempt(self, site: Site, work: Callable[[], Outcome]) -> Outcome:
        try:
            if self.context.tracer.hidden_writes and site.node.name().endswith("CopySlices"):
                raise Unmeasurable(
                    "an in-place write to a view, in a checkpoint or custom function, cannot be replayed"
                )
            return work()
        except Unmeasurable as reason:
            failure = Failure(f"{site.node.name()}: {reason}")
        except Exception as error:
            failure = self.ledger.blame(error, site.node.name())
        return Outcome(dict.fromkeys(site.targets, failure))

    def _flow(self, start: Site, outcome: Outcome) -> None:
        """Send factors towards the leaves, as far as nothing else is awaited. None of those nodes has run yet."""
        ready: list[tuple[Site, Outcome | None]] = [(start, outcome)]
        while ready:
            site, known = ready.pop()
            outcome = self._settle(site) if known is None else known
            for edge in site.targets:
                target = edge.site
                if (result := outcome.results.get(edge)) is not None:
                    target.inbox.setdefault(edge.output, []).append(result)
                    target.slow |= site.slow | {site.node.name()} if edge in outcome.replayed else site.slow
                    self._touched.add(target)
                target.waiting -= 1
                if not target.waiting:
                    ready.append((target, None))
        while self._touched:
            self._hold(self._touched.pop())

    def _hold(self, site: Site) -> None:
        """Factors that must wait for another use outlive the nodes that made them."""
        for results in site.inbox.values():
            results[:] = [self.ledger.hold(item) if isinstance(item, Factor) else item for item in results]

    def _settle(self, site: Site) -> Outcome:
        """Every use of a leaf or of a batch-free node has reported: add them up, and record or pass on the sum."""
        inbox, site.inbox = site.inbox, {}
        factors, failure = {}, None
        for output, items in inbox.items():
            results = [item.take() if isinstance(item, Held) else item for item in items]
            failure = failure or next((result for result in results if isinstance(result, Failure)), None)
            factors[output] = [result for result in results if isinstance(result, Factor)]
        if site.kind is Kind.LEAF:
            self._record(site, failure, factors.get(0))
            return Outcome()
        if failure is not None or not factors:
            return Outcome(dict.fromkeys(site.targets, failure) if failure else {})
        fallback = self.context.fallback
        return self._attempt(site, lambda: pass_through(site, {k: combine(v) for k, v in factors.items()}, fallback))

    def _record(self, site: Site, failure: Failure | None, factors: list[Factor] | None) -> None:
        leaf = site.leaf
        port = (self.ports or {}).get(id(leaf))
        try:
            result = failure or (combine(factors) if factors else None)
            if isinstance(result, Factor) and port is None:
                self.ledger.add(leaf, result, site.slow)
                return
            result = self.ledger.lasting(result) if isinstance(result, Factor) else result
        except Unmeasurable as reason:
            result = Failure(str(reason))
        except Exception as error:
            result = self.ledger.blame(error, "the reduction of its factors")
        if port is not None and result is not None:
            self.exported.results[port] = result
        elif isinstance(result, Failure):
            self.ledger.decline(leaf, result.reason)

    def _enter_checkpoint(self, site: Site, _: Grads) -> None:
        """A reentrant checkpoint builds its graph now. Follow that forward pass, and measure it on its own."""
        node, run = site.node, site.node.run_function

        def traced(*args: Any) -> Any:
            node.run_function = run
            with self.context.tracing():
                outputs = run(*args)
            try:
                self._plan_inner(site, args, [outputs] if isinstance(outputs, Tensor) else outputs)
            except Exception as error:
                self.ledger.blame(error, "a checkpoint")
            return outputs

        def finished(*_: Grads) -> None:
            failed = Outcome(dict.fromkeys(site.targets, Failure("the checkpoint that uses it could not be followed")))
            if (inner := self._inner.pop(site, None)) is not None:
                inner.close()
            with measuring():
                self._flow(site, inner.exported if inner else failed)

        node.run_function = traced
        self._handles.append(node.register_hook(finished))

    def _plan_inner(self, site: Site, args: Sequence[Any], outputs: Sequence[Any]) -> None:
        if self.context.tracer.error is not None:
            raise self.context.tracer.error
        roots = []
        for index, output in enumerate(outputs):
            if isinstance(output, Tensor) and output.requires_grad:
                self.context.tracer.bind(output)
                node = torch.autograd.graph.get_gradient_edge(output).node
                unread = uniform(NOBODY, output.ndim)
                roots.append(Root(node, output.output_nr, site.owners.get(index, unread)))
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        ports = {id(tensors[edge.index]): edge for edge in site.targets}
        inner = self._inner[site] = BackwardPass(self.context, roots, lambda _: True, ports)
        inner.start()
