"""Random training programs, through every entry point: each result is exact or named, and training is unchanged."""

import contextlib
import copy
import warnings
from dataclasses import dataclass

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

from lightning_pergrad import Monitor, PerGradCallback, capture
from tests import oracle
from tests.functions import InnerBackward, Product, Recompute, Rounded
from tests.training import fit

#: Every size is the same, so that none can be told from the number of examples. Later steps are replayed.
N, STEPS = 3, 6
EXAMPLES = 16


def with_hook(register):
    """Applies a layer to a weight that is derived from its own, with a hook that `register` puts somewhere."""

    def apply(layer, x):
        weight = layer.weight * 1.5
        output = x @ weight.T
        if torch.is_grad_enabled():
            register(weight, output)
        return output + layer.bias

    return apply


def doubled(grads, *_):
    return tuple(grad if grad is None else 2 * grad for grad in grads)


#: Ways to apply a layer that must be measured.
EXACT = {
    "plain": lambda layer, x: layer(x),
    "scaled": lambda layer, x: F.linear(x, layer.weight * 0.5, layer.bias),
    "normalised": lambda layer, x: F.linear(x, F.normalize(layer.weight), layer.bias),
    "flipped": lambda layer, x: layer(x.flip(0)).flip(0),
    "difference": lambda layer, x: (layer(x + 1e-3).sin() - layer(x - 1e-3).sin()) * 500,
    "function": lambda layer, x: Product.apply(x, layer.weight) + layer.bias,
    "rounded": lambda layer, x: F.linear(x, Rounded.apply(layer.weight), layer.bias),
    "checkpoint": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "hook on an output": with_hook(lambda _, output: output.register_hook(lambda grad: -2 * grad)),
    "hook before a node": with_hook(lambda _, output: output.grad_fn.register_prehook(doubled)),
    "hook that looks on": with_hook(lambda weight, _: weight.register_hook(lambda grad: None)),
}
#: Ways that may be named instead.
AWKWARD = {
    "reentrant": lambda layer, x: checkpoint(layer, x, use_reentrant=True),
    "recomputed": lambda layer, x: Recompute.apply(layer, x, *layer.parameters()),
    "inner backward": lambda layer, x: InnerBackward.apply(layer, x),
    "not linear": lambda layer, x: Product.apply(x, layer.weight, torch.sign) + layer.bias,
    "hook on a derived weight": with_hook(lambda weight, _: weight.register_hook(lambda grad: 3 * grad)),
    "hook on its node": with_hook(lambda weight, _: weight.grad_fn.register_hook(doubled)),
    "hook before its node": with_hook(lambda weight, _: weight.grad_fn.register_prehook(doubled)),
    "hook after a use": with_hook(lambda _, output: output.grad_fn.next_functions[0][0].register_hook(doubled)),
}


def step_in_backward(weight):
    own = torch.optim.SGD([weight], 0.05)
    return weight.register_post_accumulate_grad_hook(lambda _: (own.step(), own.zero_grad())[0])


def on_accumulator(weight):
    node = get_gradient_edge(weight).node
    return node, node.register_prehook(doubled)


#: Hooks that stay on one weight from some step on.
LASTING = {
    "none": lambda weight: None,
    "scales": lambda weight: weight.register_hook(lambda grad: 0.5 * grad),
    "masks": lambda weight: weight.register_hook(lambda grad: grad.tril()),
    "in place": lambda weight: weight.register_hook(lambda grad: grad.mul_(2)),
    "on its accumulator": on_accumulator,
    "steps": step_in_backward,
}
LOSSES = {
    "entropy": lambda model, z, y: F.cross_entropy(z.mT, y, reduction="none", label_smoothing=0.1).mean(1),
    "squares": lambda model, z, y: (z - y[..., None]).square().mean((1, 2)),
    "with a penalty": lambda model, z, y: z.sin().sum((1, 2)) + 0.1 * model.head.weight.square().sum(),
}
OPTIMIZERS = {
    "sgd": lambda tensors: torch.optim.SGD(tensors, 0.05, momentum=0.9, weight_decay=0.1),
    "adam": lambda tensors: torch.optim.AdamW(tensors, 0.02),
}


@dataclass(frozen=True)
class Program:
    #: Each block's way and its layer, before and from the step of the `change`.
    blocks: tuple[list[tuple[str, int]], list[tuple[str, int]]]
    change: int
    lasting: str
    #: The kind and the weight of each term of the loss.
    terms: list[tuple[str, float]]
    #: Whether each term has a backward call of its own.
    apart: bool
    sizes: list[int]
    optimizer: str
    zero_head: bool
    sets_to_none: bool

    @property
    def must_be_whole(self):
        ways = {way for blocks in self.blocks for way, _ in blocks}
        return ways <= EXACT.keys() and self.lasting == "none"


@st.composite
def programs(draw):
    lasting = draw(st.sampled_from(["none"] * 4 + list(LASTING)))
    # A weight that steps in backward has moved by the time of a second pass, even of one inside the first.
    is_once = lasting == "steps"
    ways = st.sampled_from(list(EXACT | AWKWARD if not is_once and draw(st.booleans()) else EXACT))
    blocks = st.lists(st.tuples(ways, st.integers(0, 1)), min_size=1, max_size=3)
    first = draw(blocks)
    second = [(draw(ways), first[0][1]), *first[1:]]
    terms = st.lists(
        st.tuples(st.sampled_from(list(LOSSES)), st.sampled_from([1.0, 0.25, 3.0])), min_size=1, max_size=2
    )
    return Program(
        blocks=(first, second),
        change=draw(st.sampled_from([4, 0])),
        lasting=lasting,
        terms=draw(terms),
        apart=not is_once and draw(st.booleans()),
        sizes=[N] if is_once else draw(st.sampled_from([[N], [N, 2], [1, N]])),
        optimizer=draw(st.sampled_from(list(OPTIMIZERS))),
        zero_head=draw(st.booleans()),
        sets_to_none=draw(st.booleans()),
    )


class Model(L.LightningModule):
    def __init__(self, program):
        super().__init__()
        torch.default_generator.manual_seed(0)
        self.program, self.step, self.hook, self.history = program, -1, None, []
        self.stem, self.head = nn.Linear(N, N), nn.Linear(N, N)
        self.layers = nn.ModuleList(nn.Linear(N, N) for _ in range(2))
        if program.zero_head:  # The first step's gradients then say nothing about the layers below.
            nn.init.zeros_(self.head.weight)
        self.batches = [[(torch.randn(n, N, N), torch.randint(N, (n, N))) for n in program.sizes] for _ in range(STEPS)]

    def begin_step(self):
        self.step += 1
        self.history.append(copy.deepcopy(self.state_dict()))
        if self.step == self.program.change:
            self.hook = LASTING[self.program.lasting](self.layers[0].weight)

    def terms(self, x, y):
        """Each term's weight, and its value for each example."""
        hidden = self.stem(x)
        for way, layer in self.program.blocks[self.step >= self.program.change]:
            hidden = hidden + (EXACT | AWKWARD)[way](self.layers[layer], hidden).tanh()
        return [(weight, LOSSES[kind](self, self.head(hidden), y)) for kind, weight in self.program.terms]

    def backpropagate(self, batch, watch, backward=torch.Tensor.backward):
        terms = [weight / len(self.program.sizes) * watch(values.mean()) for weight, values in self.terms(*batch)]
        for left, loss in reversed(list(enumerate(terms if self.program.apart else [sum(terms)]))):
            backward(loss, retain_graph=left > 0)

    def training_step(self, batch, batch_idx):
        place = batch_idx % len(self.program.sizes)
        if place == 0:
            self.begin_step()
        if self.automatic_optimization:
            return sum(weight * values.mean() for weight, values in self.terms(*batch))
        self.backpropagate(batch, lambda loss: loss, self.manual_backward)
        for optimizer in self.optimizers() if place == len(self.program.sizes) - 1 else ():
            optimizer.step()
            optimizer.zero_grad(self.program.sets_to_none)
        return None

    def groups(self):
        """The parameters' names, for each optimizer."""
        names = [name for name, _ in self.named_parameters()]
        return [names] if self.automatic_optimization else [names[:4], names[4:]]

    def configure_optimizers(self):
        return [OPTIMIZERS[self.program.optimizer](map(self.get_parameter, names)) for names in self.groups()]


def plain_loop(model, around, step=lambda: None):
    """`around(batch)` gives a block for each batch, and in it a function that watches a loss."""
    (optimizer,) = model.configure_optimizers()
    for batches in model.batches:
        model.begin_step()
        for batch in batches:
            with around(batch) as watch:
                model.backpropagate(batch, watch)
        optimizer.step()
        step()
        optimizer.zero_grad(model.program.sets_to_none)


def gradients(model, step):
    """For each parameter, each example's gradient of the weighted terms, by a backward pass for each example."""
    twin, rows = Model(model.program), []
    twin.load_state_dict(model.history[step])
    twin.step = step
    # An optimizer that steps in backward takes the gradient as it is.
    if step >= model.program.change and model.program.lasting != "steps":
        twin.hook = LASTING[model.program.lasting](twin.layers[0].weight)
    for batch in model.batches[step]:
        for example in range(len(batch[0])):
            twin.zero_grad()
            sum(weight * values[example] for weight, values in twin.terms(*batch)).backward()
            rows.append({n: p.grad for n, p in twin.named_parameters() if p.grad is not None})
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def assert_exact_or_named(program, got, grads, sizes):
    assert not (program.must_be_whole and (got.uncovered or got.coupled))
    if not (covered := {name: rows for name, rows in grads.items() if name not in got.uncovered}):
        return
    rows, weights = oracle.flat(covered), torch.cat([torch.full((size,), 1 / size) for size in sizes])
    oracle.assert_close(got.norms, rows.norm(dim=1), 2e-3)
    if got.variance is not None:
        oracle.assert_close(got.variance, oracle.weighted_variance(rows, weights), 5e-3)
    else:
        assert not program.must_be_whole or len(rows) == 1 or not rows.any()


def assert_unharmed(model):
    twin = Model(model.program)
    plain_loop(twin, lambda _: contextlib.nullcontext(lambda loss: loss))
    assert all(map(torch.equal, model.parameters(), twin.parameters()))


def watched(program, grads):
    """Of several watched losses, the largest weight is undone."""
    return {name: rows / max(weight for _, weight in program.terms) for name, rows in grads.items()}


@pytest.fixture(autouse=True)
def quiet():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "pergrad")
        yield


@given(programs())
@settings(max_examples=EXAMPLES)
def test_a_monitor(program):
    model, seen = Model(program), []

    @contextlib.contextmanager
    def around(batch):
        with monitor.capture(batch):
            yield monitor.watch

    with Monitor(model, strict=True) as monitor:
        plain_loop(model, around, lambda: (monitor.step(), seen.append(monitor.last)))
    for step, got in enumerate(seen):
        assert got.step == step
        assert_exact_or_named(program, got, watched(program, gradients(model, step)), program.sizes)
    assert_unharmed(model)


@given(programs())
@settings(max_examples=EXAMPLES)
def test_capture(program):
    model, seen = Model(program), []

    @contextlib.contextmanager
    def around(batch):
        with capture(model, batch) as step:
            yield step.watch
        seen.append(step)

    plain_loop(model, around)
    for step in range(STEPS):
        grads, start = watched(program, gradients(model, step)), 0
        for size in program.sizes:
            own, start = {name: rows[start : start + size] for name, rows in grads.items()}, start + size
            assert_exact_or_named(program, got := seen.pop(0), own, [size])
            oracle.assert_close(got.param_norms, oracle.norms_of({name: own[name] for name in got.param_norms}), 2e-3)
    assert_unharmed(model)


@given(programs(), st.booleans())
@settings(max_examples=EXAMPLES // 2)
def test_the_callback(program, automatic):
    model, callback, seen, count = Model(program), PerGradCallback(strict=True), [], len(program.sizes)
    model.automatic_optimization = automatic
    note = LambdaCallback(on_train_batch_end=lambda *_: seen.append(callback.by_optimizer))
    options = {"accumulate_grad_batches": count if automatic else 1, "logger": False, "log_every_n_steps": 50}
    fit(model, [batch for batches in model.batches for batch in batches], callback, [note], **options)
    for step, by_optimizer in enumerate(seen[count - 1 :: count]):
        grads = gradients(model, step)
        for index, names in enumerate(model.groups()):
            own = {name: grads[name] / (1 if automatic else count) for name in names if name in grads}
            assert_exact_or_named(program, by_optimizer[index], own, program.sizes)
