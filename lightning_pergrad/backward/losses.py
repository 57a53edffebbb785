"""Each example's term of the loss, its label and its prediction, read from the same backward pass as its gradient."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_pergrad.backward.fallback import Peek
from lightning_pergrad.backward.saved import peeking
from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.reasons import Cause, Reason, Unmeasurable, in_words
from lightning_pergrad.base.torch_internals import node_number
from lightning_pergrad.factors import widen
from lightning_pergrad.factors.devices import on_device
from lightning_pergrad.plan.pooling import NO_POOLING, Pooling
from lightning_pergrad.plan.terms import (
    AVERAGED,
    CLASS_LOSSES,
    FUSED,
    UNREDUCED,
    Fused,
    LossKind,
    Remainder,
    Tap,
    TermPlan,
    plan_terms,
)
from lightning_pergrad.plan.topology import Root
from lightning_pergrad.rules.heads import HEADS
from lightning_pergrad.rules.rows import Striped, row_owners, sort_rows
from lightning_pergrad.rules.use import saved_value
from lightning_pergrad.tracing.addends import Addends
from lightning_pergrad.tracing.counts import Count
from lightning_pergrad.tracing.owners import Owners

Grads = Sequence[Tensor | None]
Blame = Callable[[Exception, str], Reason]
#: In `position_labels`: a position that is no target, and one that only pads the example to the longest.
IGNORED, ABSENT = -1, -2
#: A batch with more targets than this keeps nothing by position.
_POSITIONS = 1 << 18
_ADDITIVE = ("terms", "weights", "targets", "total")


@dataclass(frozen=True)
class ExampleLosses:
    """Tensors have the examples along their first dimension, and are `None` where the graph does not tell."""

    #: The example's term, the total weight that its targets have in the loss, and their number. The first two are
    #: multiplied by the gradient that reached the loss, and so is `total`, which is the loss itself.
    terms: Tensor | None = None
    weights: Tensor | None = None
    targets: Tensor | None = None
    total: Tensor | None = None
    #: With one class target for each example: that class, minus its log-probability, and the two likeliest classes.
    labels: Tensor | None = None
    label_losses: Tensor | None = None
    top_classes: Tensor | None = None
    top_log_probs: Tensor | None = None
    #: With one for each position, `[B, T]`: the classes and their losses. The gradient's norms are at their logits, or
    #: without such targets at the embeddings of the input's tokens.
    position_labels: Tensor | None = None
    position_losses: Tensor | None = None
    position_norms: Tensor | None = None

    remainder: Remainder = Remainder.NOTHING
    pooling: Pooling = NO_POOLING
    unreadable: Reason | None = None
    #: If the targets are a sequence's tokens, the number of classes that they are among.
    classes: int = 0
    kind: LossKind = LossKind.PLAIN

    def merged(self, other: "ExampleLosses") -> "ExampleLosses":
        """The losses of two backward passes, or of two parts of one. What cannot be added up is the first's."""
        if self is NO_LOSSES:
            return other
        fields = {name: value for name, value in vars(other).items() if value is not None}
        for name, value in vars(self).items():
            if value is not None:
                fields[name] = _added(value, fields[name]) if name in _ADDITIVE and name in fields else value
        fields["remainder"] = max(self.remainder, other.remainder)
        fields["pooling"] = self.pooling.merged(other.pooling)
        fields["classes"] = self.classes or other.classes
        fields["kind"] = max(self.kind, other.kind)
        return ExampleLosses(**fields)

    @property
    def positions(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        return self.position_labels, self.position_losses, self.position_norms

    @property
    def has_positions(self) -> bool:
        return self.position_labels is not None or self.position_norms is not None


NO_LOSSES = ExampleLosses()


class LossReader:
    """Reads one backward pass by a `plan`, with ordinary operators and without asking for any value.

    Args:
        blame: Told of an error of our own, for which it gives a reason.
        by_token: Whether an example with one target is a token of a sequence.
    """

    def __init__(
        self, plan: TermPlan, size: int, addends: Addends | None, peeking: Peek, blame: Blame, by_token: bool = False
    ) -> None:
        self._by_token = by_token
        self._plan, self._size, self._peeking, self._blame = plan, size, peeking, blame
        self._values, self._label_owners = ({}, {}) if addends is None else (addends.values, addends.label_owners)
        self._found: dict[str, Any] = {"remainder": plan.remainder, "unreadable": plan.unreadable, "kind": plan.kind}
        self._classifiers = sum(site.operation in CLASS_LOSSES for site in plan.fused) + len(plan.heads)
        #: For each loss over classes that reads its rows' own labels, what it tells of them.
        self._classes: list[dict[str, Tensor]] = []
        #: For each chunk of a loss over tokens, by its node's number: its labels, its losses and then its norms.
        self._chunks: dict[int, list[Tensor]] = {}
        self._awaited: dict[int, tuple[list[Tensor], Callable[[Tensor], Tensor]]] = {}
        self._handles: list[Any] = []

    @classmethod
    def of_one_example(cls, roots: Sequence[Root], running: Any, grads: Grads, blame: Blame) -> "LossReader":
        """A started reader for a batch of one, which is neither traced nor planned."""
        nodes = [root.node for root in roots]
        plan = plan_terms(nodes, [(place, root.output) for place, root in enumerate(roots)], None)
        reader = cls(plan, 1, None, peeking, blame)
        reader.start(nodes, running, grads)
        return reader

    def read_pooling(self, nodes: Sequence[Any]) -> Pooling:
        """This takes no hook."""
        pooling = self._plan.pooling
        for site in self._plan.fused:
            if site.is_term:
                is_mean = site.pools and saved_value(nodes[site.place], "reduction") == AVERAGED
                pooling = pooling.merged(Pooling(averaged=is_mean, summed=not is_mean))
        self._found["pooling"] = pooling
        return pooling

    def start(self, nodes: Sequence[Any], running: Any, grads: Grads) -> None:
        """Put the hooks in place. The node that is `running` has had its pre-hooks, with these `grads`."""
        plan, hook = self._plan, self._hook
        self.read_pooling(nodes)
        after = [(tap.place, hook(self._read_sum, tap, node_number(nodes[tap.place]))) for tap in plan.sums]
        after += [(tap.place, hook(self._read_targets, tap)) for tap in plan.targets]
        before = [(site.place, hook(self._read_fused, site, nodes[site.place])) for site in plan.fused]
        before += [(place, hook(self._read_head, place, nodes[place], is_term)) for place, is_term in plan.heads]
        for place, function in before:
            if nodes[place] is running:
                function(grads)
            else:
                self._handles.append(nodes[place].register_prehook(function))
        softmaxes = {site.softmax for site in plan.fused if site.softmax is not None}
        after += [(at, hook(self._read_logits, at, saved_value(nodes[at], "dim"))) for at in softmaxes]
        after += [(place, hook(self._read_logits, place, -1)) for place, _ in plan.heads]
        self._handles += [nodes[place].register_hook(function) for place, function in after]
        if plan.embedding is not None and not self._chunks:
            place, owners = plan.embedding
            self._handles.append(nodes[place].register_prehook(hook(self._read_embedding, owners)))

    def so_far(self) -> ExampleLosses:
        """While the pass is running."""
        return ExampleLosses(**self._found)

    def close(self) -> ExampleLosses:
        """Remove the hooks, and give what was read."""
        while self._handles:
            self._handles.pop().remove()
        found = self._found
        if len(self._classes) == 1:
            found |= self._classes[0]
        if self._chunks:
            chunks = (self._chunks[number] for number in sorted(self._chunks))
            for name, parts in zip(("labels", "losses", "norms"), zip(*chunks, strict=False), strict=False):
                found[f"position_{name}"] = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        return ExampleLosses(**found)

    def _hook(self, read: Callable[..., None], *arguments: Any) -> Callable[..., None]:
        return functools.partial(self._attempt, read, *arguments)

    def _attempt(self, read: Callable[..., None], *arguments: Any) -> None:
        try:
            with torch_internals.measuring():
                read(*arguments)
        except Unmeasurable as error:
            is_ours = error.reason.cause is Cause.LOSS_UNREAD
            self._found["unreadable"] = error.reason if is_ours else _unread("its inputs cannot be unpacked twice")
        except Exception as error:
            self._found["unreadable"] = self._blame(error, "the loss")

    def _add(self, name: str, values: Tensor) -> None:
        self._found[name] = _added(self._found[name], values) if name in self._found else values

    def _read_sum(self, tap: Tap, number: int, grads: Grads, _: Grads) -> None:
        if (grad := grads[tap.input]) is None:
            return
        if (values := self._values.get(number)) is None:
            raise Unmeasurable(Cause.LOSS_UNREAD, "it is summed where that could not be followed")
        # The gradient is the same along the dimensions that have been added up already.
        factors = grad[tuple(slice(None) if dim in tap.owners.dims else slice(n) for dim, n in enumerate(values.shape))]
        self._add("terms", by_example(values * factors, tap.owners, self._size))

    def _read_targets(self, tap: Tap, grads: Grads, _: Grads) -> None:
        if (grad := grads[tap.input]) is None:
            return
        within = [dim for dim in range(grad.ndim) if dim not in tap.owners.dims]
        wide = torch.promote_types(grad.dtype, torch.float32)
        for name, order in [("weights", 1), ("targets", 0)][: 1 if self._classifiers else 2]:
            if within:
                sizes = torch.linalg.vector_norm(grad, order, within, keepdim=True, dtype=wide)
            else:
                sizes = widen(grad).abs() if order else grad != 0
            self._add(name, by_example(sizes, tap.owners, self._size))

    def _read_fused(self, site: Fused, node: Any, grads: Grads) -> None:
        if (grad := grads[0]) is None:
            return
        kind = node.__class__
        names = *torch_internals.saved_tensor_names(kind), *torch_internals.saved_argument_names(kind)
        with self._peeking(node):
            saved = {name: saved_value(node, name) for name in names}
        values, weights, counted = _elements(site.operation, saved)
        dims = (0, *range(2, saved["self"].ndim)) if values.ndim < saved["self"].ndim else tuple(range(values.ndim))
        rows = row_owners(site.owners, dims[: values.ndim])
        labels = self._label_owners.get(node_number(node), rows)
        blamed = labels if labels is not None and labels.complete and labels.ids.ndim == values.ndim else rows
        add_up: Callable[[Tensor], Tensor]
        if rows is not None and blamed is not None:
            add_up = functools.partial(by_example, owners=blamed, size=self._size)
        elif site.operation == "NllLoss" and site.is_term and site.owners.dims == (1,) and site.owners.complete:
            # In the second half of a contrastive loss the examples are the classes, and each row is its target's.
            classes = on_device(site.owners.expanded(saved["self"].shape)[0], values.device)
            add_up = functools.partial(_by_number, numbers=classes[saved["target"] * counted], size=self._size)
        else:
            raise Unmeasurable(
                Cause.LOSS_UNREAD, f"the rows that {in_words(site.operation)} reads belong to no one example"
            )

        terms = values if weights is None else values * weights
        if saved["reduction"] == UNREDUCED:
            counted = grad != 0 if counted is None else counted & (grad != 0)
            terms, targets = torch.where(counted, terms * grad, 0), add_up(counted)
            self._add("weights", add_up(widen(grad).abs() * (counted if weights is None else weights)))
            if site.is_term:
                self._add("terms", add_up(terms))
            elif rows is not None and blamed is not rows:  # A sum has given them to their rows, so they change hands.
                self._add("terms", add_up(terms) - by_example(terms, rows, self._size))
        else:
            factor = widen(grad) / saved.get("total_weight", values.numel()) if saved["reduction"] == AVERAGED else grad
            targets = add_up(torch.ones_like(values) if counted is None else counted)
            self._add("weights", (targets if weights is None else add_up(weights)) * factor)
            if site.is_term:
                self._add("terms", add_up(terms) * factor)
        if site.operation in CLASS_LOSSES or not self._classifiers:
            self._add("targets", targets)
        if rows is not None and labels is rows and values.ndim:
            self._read_labels(site, node_number(node), saved, values, counted, rows)

    def _read_labels(
        self, site: Fused, number: int, saved: dict[str, Any], values: Tensor, counted: Tensor | None, rows: Owners
    ) -> None:
        size, target, predictions = self._size, saved["target"], saved["self"]
        is_in_order = values.numel() == size and (size == 1 or rows.in_order == size)
        # Rows that were picked, such as those that have a label, are still one to an example.
        is_one_each = is_in_order or (not rows.in_order and len(np.unique(rows.ids)) == values.numel() <= size)
        is_one_each &= not self._by_token
        is_mixed = any(owners.complete for owners in self._label_owners.values())  # Then a row is no one sample's.
        known = {}
        if site.operation.startswith("BinaryCrossEntropy") and is_one_each and not self._classifiers:
            known["labels"] = target.flatten().clone()
            if not is_mixed:  # A smoothed target still stands for a class.
                loss = F.binary_cross_entropy_with_logits if "Logits" in site.operation else F.binary_cross_entropy
                known["label_losses"] = loss(widen(predictions), widen(target).round(), reduction="none").flatten()
        elif site.operation not in CLASS_LOSSES or counted is None or (values.ndim == 3 and values.shape[1] > 1):
            return
        elif is_one_each and predictions.ndim == 2:
            known["labels"] = torch.where(counted, target.long(), IGNORED)
            if site.softmax is not None and not is_mixed and predictions.shape[1] > 1:
                known["top_log_probs"], known["top_classes"] = predictions.topk(2)
                known["label_losses"] = values
        if known and not is_in_order:
            order = sort_rows(Owners(rows.ids.ravel()), (values.numel(),), size)
            known["labels"] -= IGNORED  # An example without a row gets zeros.
            known = {name: order.arrange(each, 1)[:, 0] for name, each in known.items()}
            known["labels"] += IGNORED
        if known or counted is None:
            self._classes.append(known)
            return
        self._found["classes"] = predictions.shape[1]
        self._read_positions(number, torch.where(counted, target.long(), IGNORED), values, rows, site.softmax)

    def _read_head(self, place: int, node: Any, is_term: bool, grads: Grads) -> None:
        if (grad := grads[0]) is None:
            return
        if (head := HEADS.get(node)) is None or head.owners.free or head.owners.pooled:
            raise Unmeasurable(Cause.LOSS_UNREAD, "the rows that its fused head reads could not be followed")
        add_up = functools.partial(by_example, owners=head.owners, size=self._size)
        grad = head.at_rows(grad)
        weights, counted = grad * head.target_weights, head.counted if is_term else head.counted & (grad != 0)
        self._add("weights", add_up(weights if is_term else weights.abs()))
        self._add("targets", add_up(counted))
        if is_term:
            self._add("terms", add_up(weights * head.losses))
        self._found["classes"] = head.classes
        labels = torch.where(counted, head.targets, IGNORED)
        self._read_positions(node_number(node), labels, head.losses * counted, head.owners, place)

    def _read_positions(self, number: int, labels: Tensor, losses: Tensor, rows: Owners, logits: int | None) -> None:
        """The gradient's norms will follow from the node at the place `logits`."""
        if losses.numel() > _POSITIONS:
            return
        order, shape = sort_rows(rows, tuple(losses.shape), self._size), losses.shape

        def arrange(tensor: Tensor) -> Tensor:
            return order.arrange(tensor.reshape(shape), len(shape))

        labels = arrange(labels) if isinstance(order, Striped) else arrange(labels - ABSENT) + ABSENT
        self._chunks[number] = chunk = [labels, arrange(losses)]
        if logits is not None:
            self._awaited[logits] = chunk, arrange

    def _read_logits(self, place: int, dim: int, grads: Grads, _: Grads) -> None:
        if place in self._awaited and (grad := grads[0]) is not None:
            chunk, arrange = self._awaited.pop(place)
            chunk.append(arrange(torch.linalg.vector_norm(grad, dim=dim)))

    def _read_embedding(self, owners: Owners, grads: Grads) -> None:
        grad, rows = grads[0], row_owners(owners, (0, 1))
        if grad is not None and rows is not None and not self._chunks and grad[..., 0].numel() <= _POSITIONS:
            norms = torch.linalg.vector_norm(grad, dim=-1)
            self._found["position_norms"] = sort_rows(rows, tuple(norms.shape), self._size).arrange(norms, 2)


def _added(first: Tensor, second: Tensor) -> Tensor:
    return (first.int() if first.dtype == torch.bool else first) + second


def _unread(why: str) -> Reason:
    return Reason(Cause.LOSS_UNREAD, why)


def _elements(operation: str, saved: dict[str, Any]) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A fused loss's elements, the weights that it gives them if any, and those that count if not all."""
    predictions, target, weight = saved["self"], saved["target"], saved.get("weight")
    if operation in CLASS_LOSSES:
        values = widen(F.nll_loss(predictions, target, ignore_index=saved["ignore_index"], reduction="none"))
        counted = target != saved["ignore_index"]
        return values, None if weight is None else widen(weight)[target.long() * counted] * counted, counted
    function = FUSED[operation]
    names = [each.name for each in torch_internals.schema(function).arguments]
    arguments = [UNREDUCED if name == "reduction" else saved[name] for name in names]
    values = widen(function(*arguments))
    if not operation.startswith("BinaryCrossEntropy") or (weight is None and saved.get("pos_weight") is None):
        return values, None, None
    weights = torch.ones_like(values) if weight is None else weight.expand_as(values)
    if saved.get("pos_weight") is not None:
        weights = weights * (1 + (saved["pos_weight"] - 1) * target)
    return torch.where(weights != 0, values / weights, 0), weights, weights != 0


def by_example(values: Tensor, owners: Owners, size: int) -> Tensor:
    """The sum of each example's elements."""
    if values.shape == (size,) and (size == 1 or owners.in_order == size):
        return values
    if owners.in_order == size or size == 1:
        return values.reshape(size, -1).sum(1)
    if within := [dim for dim in range(values.ndim) if dim not in owners.dims]:
        values = values.sum(within, keepdim=True)
    return sort_rows(owners, tuple(values.shape), size).arrange(values, values.ndim).sum(1)


def _by_number(values: Tensor, numbers: Tensor, size: int) -> Tensor:
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    return values.new_zeros(size).index_add_(0, numbers, values)


def counted_by_example(count: Count, size: int) -> Tensor:
    """What each example adds to a count, on the device."""
    terms, owners = count.terms, count.owners
    if count.ignored is not None:
        counted, weights = terms != count.ignored, count.class_weights
        terms = counted if weights is None else weights[terms * counted] * counted
    if terms.ndim == 1 and owners.in_order == size and terms.shape[0] == size:
        return terms
    return sort_rows(owners, tuple(terms.shape), size).arrange(terms, terms.ndim).sum(1, dtype=torch.float32)


def count_parts(count: Count, size: int) -> Tensor:
    """The examples' parts of a count, as far as it has them. If these differ, dividing by it couples the examples."""
    parts, owners = counted_by_example(count, size), count.owners
    rows = np.bincount(owners.ids[owners.ids >= 0], minlength=torch_internals.hint(size))
    if rows.all() or not rows.any():
        return parts
    # A chunk of the loss holds some examples in part, and others not at all.
    present = np.flatnonzero(rows)
    return parts[on_device(present, parts.device)] / on_device(rows[present].astype(np.float32), parts.device)
