"""Blocks that run without the guard are exact, or named for the one step on which they change."""

import copy
import functools
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_pergrad import capture
from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.reasons import Cause, Reason
from tests import oracle
from tests.oracle import assert_norms
from tests.plan.test_replay import MOVES, N

SETTLED = 8
#: Each takes the rows and the mask, and gives what is multiplied with the rows.
MASKINGS = {
    "as it came": lambda x, mask: mask[..., None],
    "along the features": lambda x, mask: mask[:, None],
    "flipped": lambda x, mask: mask.flip(0)[..., None],
    "transposed": lambda x, mask: mask.T[..., None],
    "over the examples": lambda x, mask: mask[None],
    "dropped": lambda x, mask: torch.ones(N, N, 1),
    "detached rows": lambda x, mask: x.detach().flip(0),
}
MIXINGS = {
    "softmax 1": lambda x: x.softmax(1),
    "softmax 0": lambda x: x.softmax(0),
    "sum 2": lambda x: x + x.sum(2, keepdim=True),
    "sum 0": lambda x: x + x.sum(0, keepdim=True),
    "folded rows": lambda x: x.reshape(N, -1).softmax(1).view_as(x),
    "folded examples": lambda x: x.reshape(1, -1).softmax(1).view_as(x),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(N, N), nn.Linear(N, N)
        self.move, self.masking, self.mixing, self.guarded = "none", "as it came", "softmax 1", None

    def forward(self, x, mask):
        self.guarded = bool(torch_internals.count_function_modes())
        there, back = MOVES[self.move]
        self.hidden = back(self.first(there(x))).tanh()
        return x + self.second(MIXINGS[self.mixing](self.hidden) * MASKINGS[self.masking](x, mask))


class Stack(nn.Module):
    def __init__(self, call=lambda block, *inputs: block(*inputs)):
        super().__init__()
        self.stem, self.blocks, self.call = nn.Linear(N, N), nn.ModuleList([Block(), Block()]), call
        self.move, self.mask_move, self.reads_inside = "none", lambda mask: mask, False

    def forward(self, x, mask):
        there, back = MOVES[self.move]
        x = there(self.stem(x))
        for block in self.blocks:
            x = self.call(block, x, self.mask_move(mask))
        return back(x) + self.stem(self.blocks[0].hidden) if self.reads_inside else back(x)


class WithPositions(Stack):
    """All examples share the positions' embeddings, as in GPT-2. That call is traced at each new length."""

    def __init__(self):
        super().__init__()
        self.positions = nn.Embedding(16, N)

    def forward(self, x, mask):
        return super().forward(x + self.positions(torch.arange(x.shape[1])[None]), mask)


def batch(length=N):
    return torch.randn(N, length, N).double(), torch.rand(N, length).double()


def settled(model):
    for _ in range(SETTLED):
        oracle.measure(model.double(), batch())
    return model


def setting(owner, name):
    return lambda value: lambda model: setattr(owner(model), name, value)


def inner(model):
    return model.blocks[1]


CHANGES = st.one_of(
    st.sampled_from(list(MOVES)).map(setting(inner, "move")),
    st.sampled_from(list(MASKINGS)[:-1]).map(setting(inner, "masking")),
    st.sampled_from(list(MIXINGS)).map(setting(inner, "mixing")),
    st.sampled_from(list(MOVES)).map(setting(lambda model: model, "move")),
    st.sampled_from([lambda m: m.flip(0), lambda m: m.T, torch.ones_like]).map(
        setting(lambda model: model, "mask_move")
    ),
    st.sampled_from(
        [
            lambda model: setattr(inner(model), "masking", "detached rows"),
            lambda model: setattr(model, "reads_inside", True),
            lambda model: inner(model).first.weight.requires_grad_(False),
            lambda model: inner(model).first.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(0)),
            lambda model: setattr(inner(model), "second", model.blocks[0].second),
        ]
    ),
)


@settings(max_examples=50)
@given(st.sampled_from(list(MOVES)), CHANGES)
def test_a_change_in_a_block_at_its_input_or_in_its_mask_gives_what_tracing_gives_or_is_named_once(move, change):
    torch.manual_seed(0)
    model = Stack()
    inner(model).move = move
    change(settled(model))
    for step in range(2):
        data = batch()
        replayed = oracle.measure(model, data)
        if step == 0 and any("blocks did something else" in why for why in replayed.uncovered.values()):
            assert not replayed.param_norms
            continue
        for block in model.blocks:
            del block.hidden
        traced = oracle.measure(copy.deepcopy(model), data)
        # A call that this model has never had traced is named without its line.
        found, wanted = ([re.sub(r" in \S+ \(\S+\)", "", why) for why in each.coupled] for each in (replayed, traced))
        assert (sorted(found), replayed.uncovered) == (sorted(wanted), traced.uncovered)
        oracle.assert_close(replayed.param_norms, traced.param_norms, 1e-9)
        if not traced.coupled:
            assert_norms(model, data, rtol=1e-7)


@pytest.mark.parametrize(
    "build",
    [Stack, lambda: Stack(lambda *inputs: checkpoint(*inputs, use_reentrant=False)), WithPositions],
    ids=["plain", "checkpointed", "with positions"],
)
def test_settled_blocks_run_without_the_guard_at_lengths_that_were_never_seen(build):
    model, guarded = build().double(), []
    inner(model).register_forward_hook(lambda block, *_: guarded.append(block.guarded))
    for length in range(2, 15):
        data = batch(length)
        want = oracle.norms_of(oracle.per_example(model, data))
        guarded.clear()
        oracle.assert_close(oracle.measure(model, data).param_norms, want, 1e-9)
    assert not guarded[0]


def checkpoints_add_a_node():
    """They do in the oldest torch. Then a block that begins to use one has changed, and stays under the guard."""
    first = torch.ones(1, requires_grad=True).sin()
    last = checkpoint(torch.sin, first, use_reentrant=False)
    return torch_internals.node_number(last.grad_fn) > torch_internals.node_number(first.grad_fn) + 1


@pytest.mark.parametrize("first_step", [0, SETTLED])
def test_a_block_that_checkpoints_itself_as_those_of_transformers_do(first_step):
    model, guarded = Stack().double(), []
    for block in model.blocks:
        block.masking = "dropped"  # The guard would hear of the checkpoint through a mask.
    for step in range(SETTLED + 2):
        for block in model.blocks if step == first_step else ():
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        handle = inner(model).first.register_forward_hook(lambda *_: guarded.append(inner(model).guarded))
        guarded.clear()
        found = oracle.measure(model, data := batch())
        handle.remove()
        if step == first_step == SETTLED and checkpoints_add_a_node():
            assert set(found.uncovered.values()) == {str(Reason(Cause.CHANGED_BLOCK))}
        else:
            oracle.assert_close(found.param_norms, oracle.norms_of(oracle.per_example(model, data)), 1e-9)
    assert guarded[0] == checkpoints_add_a_node()


@pytest.mark.parametrize(("name", "value"), [("move", "index 2 0 1"), ("masking", "detached rows")])
def test_a_block_whose_graph_does_not_tell_all_stays_under_the_guard(name, value):
    model = Stack()
    setattr(inner(model), name, value)
    assert [block.guarded for block in settled(model).blocks] == [False, True]


def test_freezing_and_eval_mode_cost_no_step():
    model = nn.Sequential(nn.Linear(N, 4), nn.TransformerEncoderLayer(4, 2, 8, 0.1, batch_first=True)).double()
    changes = [lambda: model[1].linear1.requires_grad_(False), model[1].dropout.eval, model.train]
    for change in [lambda: None, *changes]:
        change()
        for _ in range(SETTLED):
            assert_norms(model, batch()[:1], rtol=1e-7)


def test_nothing_of_ours_is_on_a_copy_made_in_a_batch_nor_on_the_model_or_its_mask_afterwards():
    model = nn.Sequential(nn.Linear(N, N), nn.Sequential(*[nn.Linear(N, N) for _ in range(3)]))
    before = pickle.dumps(model), set(vars(model[1]))
    for x in torch.randn(SETTLED, N, N):
        with capture(model, x) as step:
            assert pickle.dumps(model) == before[0]
            step.backward(model(x).square().mean())
        model.zero_grad()
    assert set(vars(model[1])) == before[1]

    stack, data = settled(Stack()), batch()
    inner(stack).mixing = "no such key"
    with pytest.raises(KeyError), capture(stack, data):
        stack(*data)
    assert (type(data[1]), torch_internals.function_modes()) == (torch.Tensor, [])


def test_a_hook_on_a_weight_that_a_block_derives_is_named():
    def forward(m, x):
        weight = m.w.tanh()
        if m.hooked:
            weight.register_hook(torch.sign)
        return F.gelu(m.a(x @ weight)).square()

    block = oracle.Net(forward, w=torch.randn(N, N), a=nn.Linear(N, N), hooked=False)
    model = nn.Sequential(nn.Linear(N, N), block)
    for _ in range(SETTLED):
        oracle.measure(model, (torch.randn(N, N, N),))
    block.hooked = True
    steps = [assert_norms(model, (x,), partly=True) for x in torch.randn(2, N, N, N)]
    assert "1.w" in steps[0].uncovered
    assert list(steps[1].uncovered) == ["1.w"]
