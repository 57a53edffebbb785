"""What the checks are for: gradients that are no plain sum of the uses that were seen, and uses that cancel."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from lightning_pergrad import Monitor, Outer, capture, register_rule
from lightning_pergrad.rules import RULES
from tests import oracle
from tests.functions import InnerBackward, Product, Recompute
from tests.oracle import Net, assert_norms
from tests.training import Task, fit, loader

RECOMPUTING = {
    "weights as inputs": lambda block, x: Recompute.apply(block, x, *block.parameters()),
    "a pass of its own": InnerBackward.apply,
}


def around_a_block(call):
    """As in a diffusion model, the head starts at zero, and so do the gradients below it."""
    block, head = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)), nn.Linear(6, 3)
    nn.init.zeros_(head.weight)
    return Net(lambda m, x: m.head(call(m.block, m.stem(x))), stem=nn.Linear(6, 6), block=block, head=head)


@pytest.mark.parametrize("kind", RECOMPUTING)
def test_a_recomputed_block_is_exact_or_named_under_capture(kind):
    model = around_a_block(RECOMPUTING[kind])
    for _ in range(6):
        step = assert_norms(model, (randn(4, 6),), partly=True)
        assert all(name.startswith("block") and kind == "a pass of its own" for name in step.uncovered)
        torch.optim.SGD(model.parameters(), 0.1).step()


@pytest.mark.filterwarnings("ignore:pergrad")
@pytest.mark.parametrize("kind", RECOMPUTING)
def test_a_recomputed_block_is_exact_or_named_under_the_callback(kind):
    task = Task(around_a_block(RECOMPUTING[kind]))
    for step, got in fit(task, loader(48)).items():
        covered = dict(task.net.named_parameters()).keys() - {name.removeprefix("net.") for name in got.uncovered}
        assert covered >= {"stem.weight", "head.weight"}
        oracle.assert_close(got.norms, task.expected(step, names=covered)[0])


def test_the_adjoint_of_torchdiffeq():
    torchdiffeq = pytest.importorskip("torchdiffeq")

    def forward(m, x):
        return m.head(torchdiffeq.odeint_adjoint(m.field, m.stem(x), torch.tensor([0.0, 1.0]), method="rk4")[-1])

    field = Net(lambda m, _, x: m.layer(x).tanh(), layer=nn.Linear(4, 4))
    model = Net(forward, stem=nn.Linear(4, 4), field=field, head=nn.Linear(4, 4))
    for _ in range(4):
        assert_norms(model, (randn(4, 4),))


@pytest.fixture
def fickle_rule():
    """A rule that is right until `factor[0]` is changed."""

    class Fickle(Product):
        pass

    factor, rules = [1.0], dict(RULES)
    register_rule(Fickle)(
        lambda use: Outer(use.by_example(use.grad_output) * factor[0], use.by_example(use.node.saved_tensors[0]))
    )
    yield Fickle, factor
    RULES.clear()
    RULES.update(rules)


def test_a_rule_that_goes_wrong_late_is_caught_on_that_step(fickle_rule):
    function, factor = fickle_rule
    model = Net(lambda m, x: m.head(function.apply(x, m.weight)), weight=randn(4, 4), head=nn.Linear(4, 4))
    for _ in range(6):
        assert_norms(model, (randn(4, 4),))
    factor[0] = 1.1
    assert "do not sum" in assert_norms(model, (randn(4, 4),), partly=True).uncovered["weight"]


def test_a_fault_in_a_built_in_rule_is_caught_by_the_next_periodic_check(monkeypatch):
    model, named = nn.Linear(4, 4, bias=False), []
    for step in range(1, 20):
        if step == 6:
            rule = RULES["MmBackward0"]
            monkeypatch.setitem(RULES, "MmBackward0", lambda use, rule=rule: 2 * rule(use).dense(slice(None)))
        named += [step] if oracle.measure(model, (randn(4, 4),)).uncovered else []
    assert named[-4:] == [16, 17, 18, 19]


def second_difference(model, x, h=1e-2):
    return ((model(x + h) + model(x - h) - 2 * model(x)) / h**2 - 1).square()[:, 0]


def close_pair(model, x):
    return (1e3 * (model(x + 1e-3) - model(x)) - 1).square()[:, 0]


@pytest.mark.parametrize("losses", [second_difference, close_pair])
def test_uses_that_nearly_cancel(losses):
    """A backward pass per example in single precision is itself good to a few parts in a thousand here."""
    model = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1, bias=False))
    with Monitor(twin := copy.deepcopy(model), strict=True) as monitor:
        for _ in range(6):
            want = oracle.flat(oracle.per_example(model, (x := randn(8, 3),), losses)).norm(dim=1)
            with capture(model, x) as step:
                step.backward(losses(model, x).mean())
            with monitor.capture(x):
                monitor.watch(losses(twin, x).mean()).backward()
            monitor.step()
            twin.zero_grad()
            for got in (step, monitor.last):
                assert not got.uncovered
                torch.testing.assert_close(got.norms.double(), want, rtol=1e-2, atol=0)


def test_a_weight_times_a_number_under_a_monitor():
    model = Net(lambda m, x: F.linear(x, m.weight * 0.5) / m.gain.exp(), weight=randn(4, 4), gain=randn(4))
    with Monitor(model, strict=True) as monitor:
        for _ in range(5):
            rows = oracle.flat(oracle.per_example(model, (x := randn(4, 4),)))
            model.zero_grad()
            with monitor.capture(x):
                monitor.watch(oracle.squares(model, x).mean()).backward()
            monitor.step()
            oracle.assert_close(monitor.last.norms, rows.norm(dim=1))
