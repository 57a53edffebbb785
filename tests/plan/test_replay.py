"""A replay is never wrong: sequences of steps in which one thing changes, in models where every size is the same."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_pergrad import capture
from lightning_pergrad.plan.cache import PLANS
from lightning_pergrad.tracing.tracer import Tracer
from tests import oracle
from tests.oracle import Net, assert_norms

N = 3
SETTLED = 5


@torch.jit.script
def scripted_flip(x):
    return x.flip(0)


def indexed(order):
    """The same calls with other values in their indices."""
    return lambda x: x[torch.tensor(order)], lambda x: x.index_select(0, torch.tensor(order).argsort())


#: Each is a rearrangement, and its inverse.
MOVES = {
    "none": (lambda x: x, lambda x: x),
    "flip 0": (lambda x: x.flip(0),) * 2,
    "flip 1": (lambda x: x.flip(1),) * 2,
    "roll 1": (lambda x: x.roll(1, 0), lambda x: x.roll(-1, 0)),
    "roll 2": (lambda x: x.roll(2, 0), lambda x: x.roll(-2, 0)),
    "transpose 0 1": (lambda x: x.transpose(0, 1),) * 2,
    "transpose 1 2": (lambda x: x.transpose(1, 2),) * 2,
    "copied transpose": (lambda x: x.transpose(0, 1).contiguous(), lambda x: x.transpose(0, 1)),
    "index 0 1 2": indexed([0, 1, 2]),
    "index 2 0 1": indexed([2, 0, 1]),
    "index 1 0 2": indexed([1, 0, 2]),
    "list index": (lambda x: x[[1, 2, 0]], lambda x: x[[2, 0, 1]]),
    "slices": (lambda x: torch.cat([x[1:], x[:1]]), lambda x: torch.cat([x[2:], x[:2]])),
    "other slices": (lambda x: torch.cat([x[2:], x[:2]]), lambda x: torch.cat([x[1:], x[:1]])),
    "in place": (lambda x: x.clone().copy_(x.flip(0)), lambda x: x.flip(0)),
}


class Changing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(N, N) for _ in range(3))
        self.norm = nn.LayerNorm(N)
        self.moves, self.order, self.constant = ["none"] * 3, [0, 1, 2], 1.0

    def forward(self, x):
        for move, layer in zip(self.moves, self.order, strict=False):
            there, back = MOVES[move]
            x = back(self.layers[layer](there(x))).tanh() * self.constant
        return self.norm(x)


def set_move(place, move):
    return lambda model: model.moves.__setitem__(place, move)


CHANGES = st.builds(set_move, st.integers(0, 2), st.sampled_from(list(MOVES))) | st.sampled_from(
    [
        lambda model: setattr(model, "order", [0, 2]),
        lambda model: setattr(model, "order", [2, 1, 0]),
        lambda model: setattr(model, "order", [0, 0, 2]),
        lambda model: setattr(model, "constant", -2.0),
        lambda model: model.layers[1].requires_grad_(False),
        lambda model: model.layers[0].weight.requires_grad_(False),
        lambda model: model.layers.__setitem__(1, nn.Linear(N, N).double()),
        lambda model: model.layers[1].register_forward_hook(lambda _, __, output: output * 3),
        lambda model: model.layers[1].register_forward_pre_hook(lambda _, inputs: inputs[0].mT),
        lambda model: model.layers[1].register_full_backward_pre_hook(lambda _, grads: (2 * grads[0],)),
    ]
)


@given(st.lists(st.sampled_from(list(MOVES)), min_size=3, max_size=3), CHANGES, st.integers(1, SETTLED))
def test_a_step_that_differs_from_the_plan_is_exact(moves, change, when):
    torch.manual_seed(0)
    model = Changing().double()
    model.moves = moves
    for step, x in enumerate(torch.randn(when + 3, N, N, N).double()):
        if step == when:
            change(model)
        assert_norms(model, (x,), rtol=1e-7)


def settled(model, losses=oracle.squares):
    for x in torch.randn(SETTLED, N, N, N):
        oracle.measure(model, (x,), losses)
    return model


@pytest.mark.parametrize("where", ["parameter", "derived weight", "node"])
def test_a_new_hook_that_changes_a_gradient_is_named(where):
    def forward(m, x):
        weight = m.w.tanh()
        if m.hooked and where == "derived weight":
            weight.register_hook(torch.sign)
        out = x @ weight
        if m.hooked and where == "node":
            weight.grad_fn.register_hook(lambda grads, _: (grads[0].sign(),))
        return m.a(out)

    model = settled(Net(forward, w=torch.randn(N, N), a=nn.Linear(N, N), hooked=False))
    model.hooked = True
    if where == "parameter":
        model.w.register_hook(torch.sign)
    for x in torch.randn(3, N, N, N):
        assert list(assert_norms(model, (x,), partly=True).uncovered) == ["w"]


def test_rows_that_torchscript_starts_to_move_are_exact_or_named():
    model = settled(Net(lambda m, x: m.move(m.a(m.move(x))), a=nn.Linear(N, N), move=lambda x: x))
    model.move = scripted_flip
    steps = [assert_norms(model, (x,), partly=True) for x in torch.randn(3, N, N, N)]
    assert not steps[-1].uncovered


def language_model():
    def forward(m, tokens):
        hidden = m.table(tokens) + m.places(torch.arange(tokens.shape[1]))
        return F.linear(m.block(hidden), m.table.weight)

    block = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    return Net(forward, table=nn.Embedding(20, 8), places=nn.Embedding(20, 8), block=block)


def test_one_plan_serves_every_length_and_a_short_batch():
    model = language_model()
    assert_norms(model, (torch.randint(20, (4, 5)),))
    plans = PLANS.plans_made
    for shape in [(4, 5), (4, 6), (4, 4), (4, 8), (4, 2), (3, 8), (2, 2), (4, 16), (4, 5)]:
        assert_norms(model, (torch.randint(20, shape),))
    assert PLANS.plans_made == plans
    assert_norms(model, (torch.randint(20, (4, 1)),))


def test_a_settled_step_traces_no_operator_and_assigns_no_role(monkeypatch):
    model = language_model()
    for tokens in torch.randint(20, (SETTLED, 4, 5)):
        oracle.measure(model, (tokens,))
    roles = PLANS.roles_assigned
    monkeypatch.setattr(Tracer, "__torch_dispatch__", None)
    assert_norms(model, (torch.randint(20, (4, 5)),))
    assert PLANS.roles_assigned == roles


def test_two_models_of_one_shape_keep_their_own_names():
    first = settled(Net(lambda m, x: m.b(m.a(x)), a=nn.Linear(N, N), b=nn.Linear(N, N)))
    second = Net(lambda m, x: m.a(m.b(x)), a=first.a, b=first.b)
    for x in torch.randn(SETTLED, N, N, N):
        assert_norms(second, (x,))
        assert_norms(first, (x,))


def test_a_batch_with_its_examples_along_another_dimension_is_not_replayed_as_before():
    model, x = settled(nn.Linear(N, N)), torch.randn(N, N, N)
    with capture(model, x, batch_dim=1) as step:
        step.backward(oracle.squares(lambda x: model(x).transpose(0, 1), x).mean())
    oracle.assert_close(step.param_norms, oracle.norms_of(oracle.per_example(model, (x.transpose(0, 1),))))
