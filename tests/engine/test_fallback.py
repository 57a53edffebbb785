import ctypes

import pytest
import torch
from PIL import _imaging
from torch import nn

from lightning_pergrad import Outer, register_rule
from lightning_pergrad.rules import RULES
from tests import oracle
from tests.oracle import Net, assert_exact, measure


def product(backward):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x.clone(), w)
            return x @ w

        @staticmethod
        def backward(ctx, grad):
            x, w = ctx.saved_tensors
            return grad @ w.T, backward(x, grad)

    return Product, Net(lambda m, x: Product.apply(m.a(x), m.w), a=nn.Linear(3, 3), w=torch.randn(3, 2))


def batch():
    return (torch.randn(4, 3),)


def test_an_operation_without_a_rule_is_exact_and_called_slow():
    assert list(assert_exact(product(lambda x, grad: x.T @ grad)[1], batch(), slow=True).slow) == ["w"]


def test_the_fallback_can_be_turned_off():
    step = assert_exact(product(lambda x, grad: x.T @ grad)[1], batch(), partly=True, fallback=False)
    assert list(step.uncovered) == ["w"]
    assert "the fallback is off" in step.uncovered["w"]


def test_a_backward_that_overwrites_what_it_saved():
    def overwriting(x, grad):
        result = x.T @ grad
        x.zero_()
        return result

    assert_exact(product(overwriting)[1], batch(), slow=True)


def test_a_backward_that_draws_random_numbers():
    model, data = product(lambda x, grad: x.T @ (grad * torch.rand_like(grad)))[1], batch()
    assert_exact(model, data, slow=True)
    measured = torch.get_rng_state()
    oracle.gradients(model, lambda: oracle.squares(model, *data).mean())
    assert torch.equal(measured, torch.get_rng_state())


def test_a_backward_that_cannot_be_replayed_safely_is_uncovered():
    calls = torch.zeros(())

    def counting(x, grad):
        calls.add_(1)
        return x.T @ grad

    assert "writes to a tensor outside" in measure(product(counting)[1], batch()).uncovered["w"]
    assert calls == 1


@pytest.mark.parametrize("kernel", ["numpy", "pointer", "extension", "operator"])
def test_a_backward_that_may_reach_memory_out_of_sight_runs_once(kernel):
    calls = torch.zeros(())
    same_memory = calls.numpy()

    def counting(x, grad):
        if kernel == "numpy":
            calls.numpy()[...] += 1
        elif kernel == "pointer":
            ctypes.c_float.from_address(calls.data_ptr()).value += 1
        elif kernel == "extension":
            _imaging.get_alignment()  # Any compiled function that is not torch's, NumPy's or Python's.
            same_memory[...] += 1
        else:
            torch.ops.pergrad_test.count(calls)
        return x.T @ grad

    with torch.library._scoped_library("pergrad_test", "FRAGMENT") as library:
        library.define("count(Tensor calls) -> ()")
        library.impl("count", lambda calls: calls.numpy().fill(calls.item() + 1), "CPU")
        assert "a kernel that PyTorch does not see" in measure(product(counting)[1], batch()).uncovered["w"]
    assert calls == 1


def test_a_backward_that_is_not_linear_is_uncovered():
    assert "not linear" in measure(product(lambda x, grad: (x.T @ grad).clamp(-0.01, 0.01))[1], batch()).uncovered["w"]


def test_a_parameter_used_after_pooling_is_uncovered():
    model = Net(lambda m, x: m.a(x) + m.b(x.mean(0)), a=nn.Linear(3, 3), b=nn.Linear(3, 3))
    assert list(measure(model, batch()).uncovered) == ["b.weight", "b.bias"]


def test_a_registered_rule_takes_the_place_of_the_fallback():
    function, model = product(lambda x, grad: x.T @ grad)

    @register_rule(function)
    def rule(use):
        return Outer(use.by_example(use.node.saved_tensors[0]), use.by_example(use.grad_output))

    try:
        assert_exact(model, batch(), slow=False)
        RULES[function] = lambda use: use.grad_output
        assert "its rule gave 4 gradients of 2 elements" in measure(model, batch()).uncovered["w"]
    finally:
        del RULES[function]


def test_register_rule_refuses_a_module_class():
    with pytest.raises(TypeError, match="Function classes or node names"):
        register_rule(nn.Linear)


def test_a_function_that_wants_none_for_an_output_without_a_gradient():
    class Two(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(x, None)
            return x * weight, x.sum(1)

        @staticmethod
        def backward(ctx, grad, other):
            x, unused = ctx.saved_tensors
            return None, (grad * x).sum(0) if other is None else other * unused

    assert_exact(Net(lambda m, x: Two.apply(x, m.w)[0], w=torch.randn(3)), (torch.randn(4, 3),), slow=True)
