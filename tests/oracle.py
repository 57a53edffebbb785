"""The slow, plain answer: an ordinary backward pass for each example."""

import pytest
import torch

from lightning_pergrad import capture


def squares(model, *batch):
    return (model(*batch).reshape(len(batch[0]), -1) - 0.3).square().sum(1)


def parameters(model):
    return dict(model) if isinstance(model, dict) else dict(model.named_parameters())


def gradients(model, loss):
    """The gradient of `loss()`, from the same random state every time."""
    for tensor in parameters(model).values():
        tensor.grad = None
    torch.manual_seed(1)
    loss().backward()
    return {name: p.grad.to_dense().clone() for name, p in parameters(model).items() if p.grad is not None}


def per_example(model, batch, losses=squares, size=None):
    rows = [gradients(model, lambda i=i: losses(model, *batch)[i]) for i in range(size or len(batch[0]))]
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def flat(grads):
    return torch.cat([g.reshape(len(g), -1) for g in grads.values()], 1).double()


def weighted_variance(rows, weights):
    weights = weights.double() / weights.sum()
    return (weights @ (rows - weights @ rows).square().sum(1)) / (1 - weights.square().sum())


def approx(value, rel=1e-4):
    return pytest.approx(float(value), rel=rel)


def assert_close(got, want, rtol=1e-4):
    """Tensors, or dicts of them. A gradient that cancels is judged on the scale of the largest."""
    got, want = (x if isinstance(x, dict) else {"": x} for x in (got, want))
    assert got.keys() == want.keys()
    floor = 1e-2 * max((float(value.abs().max()) for value in want.values()), default=0)
    for name, value in want.items():
        atol = rtol * max(float(value.abs().max()), floor)
        actual = torch.as_tensor(got[name]).double().cpu()
        torch.testing.assert_close(actual, value.double().cpu(), rtol=0, atol=atol, msg=lambda m, n=name: f"{n}: {m}")


def measure(model, batch, losses=squares, **options):
    for tensor in parameters(model).values():
        tensor.grad = None
    torch.manual_seed(1)
    with capture(model, batch, **options) as step:
        step.backward(losses(model, *batch).mean())
    return step


def assert_exact(model, batch, losses=squares, *, slow=False, partly=False, rtol=1e-4, **options):
    """Norms and full gradients match the oracle, and training's gradient is what it would have been."""
    size = batch[0].shape[options.get("batch_dim", 0)]
    want, plain = per_example(model, batch, losses, size), gradients(model, lambda: losses(model, *batch).mean())
    for grads in (False, True):
        step = measure(model, batch, losses, grads=grads, **options)
        assert partly or not step.uncovered
        assert slow is None or bool(step.slow) == slow, step.slow
        assert_close({name: p.grad.to_dense() for name, p in parameters(model).items() if name in plain}, plain, rtol)
        covered = {name: g for name, g in want.items() if name not in step.uncovered}
        if covered:
            assert_close(step.param_norms, {n: g.reshape(size, -1).norm(dim=1) for n, g in covered.items()}, rtol)
            if grads:
                assert_close(step.grads, covered, rtol)
    return step


def norms_of(grads):
    return {name: g.reshape(len(g), -1).norm(dim=1) for name, g in grads.items()}


def assert_norms(model, batch, losses=squares, *, partly=False, rtol=1e-4, **options):
    """One step's norms match the oracle's."""
    want, step = per_example(model, batch, losses), measure(model, batch, losses, **options)
    assert partly or not step.uncovered
    if covered := {name: g for name, g in want.items() if name not in step.uncovered}:
        assert_close(step.param_norms, norms_of(covered), rtol)
    return step


class Net(torch.nn.Module):
    """A model from a function and its parts: `Net(lambda m, x: m.a(x) * m.w, a=Linear(3, 3), w=randn(3))`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, torch.nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)
