"""Gradients of gradients, several backward calls, checkpoints, and examples that interact."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_pergrad import capture
from tests import oracle
from tests.oracle import Net, assert_close, assert_exact, measure


@pytest.mark.parametrize("wrap", [lambda y: y, lambda y: y.exp().log()], ids=["plain", "log of exp"])
def test_the_gradient_of_a_squared_slope(wrap):
    w, x = torch.tensor(2.0, requires_grad=True), torch.tensor([2.0, 1.0], requires_grad=True)
    with capture({"w": w}, x, reduction="sum", grads=True) as step:
        (slope,) = torch.autograd.grad(wrap(w * x).sum(), x, create_graph=True)
        step.backward(slope.square().sum())
    assert_close(step.grads["w"], torch.tensor([4.0, 4.0]))
    assert float(w.grad) == pytest.approx(8)


def test_a_penalty_through_convolution_and_layer_norm():
    def losses(model, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad((out := model(x)).sum(), x, create_graph=True)
        return out[:, 0] + (slope.flatten(1).norm(dim=1) - 1).square()

    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.Tanh(), nn.LayerNorm(4), nn.Flatten(), nn.Linear(12, 1))
    assert_exact(model, (torch.randn(4, 2, 6),), losses, slow=None)


def test_an_inner_grad_for_the_parameters_is_not_a_training_pass():
    def losses(model, x):
        torch.autograd.grad((each := oracle.squares(model, x)).sum(), list(model.parameters()), retain_graph=True)
        return each

    assert_exact(nn.Linear(3, 2), (torch.randn(4, 3),), losses)


@pytest.mark.parametrize("width", [4, 1100])
def test_several_backward_calls_add_up_with_cross_terms_or_are_uncovered(width):
    model, x = nn.Linear(width, width), torch.randn(3, 400, width)
    want = oracle.per_example(model, (x,), lambda m, x: (m(x).square() + m(x).sin()).sum((1, 2)))
    for several in (False, True):
        with capture(model, x, reduction="sum", several_backwards=several) as step:
            step.backward(model(x).square().sum())
            step.backward(model(x).sin().sum())
        assert several or all("several_backwards=True" in reason for reason in step.uncovered.values())
        assert not (several and step.uncovered)
        covered = {name: g for name, g in want.items() if name not in step.uncovered}
        assert step.param_norms.keys() == covered.keys()
        assert_close(step.param_norms, {name: g.flatten(1).double().norm(dim=1) for name, g in covered.items()})
    assert_close(step.variance, oracle.flat(want).var(0).sum(), 1e-3)


def test_a_backward_pass_split_by_hand_reports_each_layer_as_it_is_done():
    model, x = nn.Sequential(*(nn.Linear(10, 10) for _ in range(4))), torch.randn(4, 10)
    want, log = oracle.per_example(model, (x,), lambda m, x: m(x).sum(1)), []
    with capture(
        model, x, reduction="sum", grads=True, on_layer=lambda name, result: log.append((name, result))
    ) as step:
        inputs, outputs = [], [x]
        for layer in model:
            inputs.append(outputs[-1].detach().requires_grad_())
            outputs.append(layer(inputs[-1]))
        gradient = torch.ones(4, 10)
        for index in reversed(range(4)):
            step.backward(outputs[index + 1], gradient)
            gradient = inputs[index].grad
            assert [name for name, _ in log] == [str(done) for done in range(3, index - 1, -1)]
    assert_close(step.grads, want)
    assert_close({name: g for _, result in log for name, g in result.grads.items()}, want)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_with_dropout_and_a_weight_used_inside_and_outside(reentrant):
    def forward(m, x):
        def block(h):
            return m.b(F.dropout(m.norm(m.a(h)).tanh(), 0.3))

        return checkpoint(block, checkpoint(block, m.a(x), use_reentrant=reentrant), use_reentrant=reentrant)

    assert_exact(Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4), norm=nn.LayerNorm(4)), (torch.randn(4, 4, 4),))


def test_saved_tensors_that_may_unpack_only_once_are_left_alone():
    def forward(m, x):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: [tensor], list.pop):
            hidden = m.a(x)
        with torch.autograd.graph.save_on_cpu():
            return m.b(hidden)

    step = assert_exact(Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4)), (torch.randn(4, 4),), partly=True)
    assert list(step.uncovered) == ["a.weight", "a.bias"]


def test_a_penalty_on_the_weights_counts_equally_for_every_example():
    model, x = nn.Linear(3, 2), torch.randn(5, 3)
    want = oracle.per_example(model, (x,), lambda m, x: oracle.squares(m, x) + 0.1 * m.weight.square().sum())
    with capture(model, x, grads=True) as step:
        step.backward(oracle.squares(model, x).mean() + 0.1 * model.weight.square().sum())
    assert_close(step.grads, want)
    assert not step.coupled


def shares_by_copy(model, x, loss):
    """Give each example its own copy of the weights."""
    copies = [copy.deepcopy(model) for _ in x]
    loss(
        lambda name, h: torch.cat([getattr(own, name)(row[None]) for own, row in zip(copies, h, strict=True)]), x
    ).backward()
    return {name: torch.stack([own.get_parameter(name).grad for own in copies]) for name, _ in model.named_parameters()}


def batch_normalised(apply, x):
    return apply("b", F.batch_norm(apply("a", x), None, None, training=True).tanh()).square().mean()


def contrastive(apply, x):
    return F.cross_entropy(apply("a", x) @ apply("b", x.sin()).T, torch.arange(len(x)))


@pytest.mark.parametrize(("loss", "why"), [(batch_normalised, "batch normalisation"), (contrastive, "examples")])
def test_coupled_examples_get_exact_shares_and_the_reason(loss, why):
    model, x = Net(None, a=nn.Linear(5, 5), b=nn.Linear(5, 5)), torch.randn(5, 5)
    want = shares_by_copy(model, x, loss)
    with capture(model, x, reduction="sum", grads=True) as step:
        step.backward(loss(lambda name, h: getattr(model, name)(h), x))
    assert_close(step.grads, want)
    assert why in step.coupled[0]


def test_the_scale_and_shift_of_batch_norm_in_training_mode():
    model, x = nn.BatchNorm1d(3), torch.randn(6, 3, 4)
    weight, bias = torch.ones(6, 3, 1, requires_grad=True), torch.zeros(6, 3, 1, requires_grad=True)
    (F.batch_norm(x, None, None, training=True) * weight + bias - 0.3).square().sum().backward()
    assert_close(measure(model, (x,), grads=True).grads, {"weight": weight.grad[..., 0], "bias": bias.grad[..., 0]})
