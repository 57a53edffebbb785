"""A quick backend that counts, and steps that hold a compiled function against the eager oracle."""

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from lightning_pergrad import capture
from tests.oracle import assert_close, gradients, norms_of, per_example, squares


class Backend:
    """Keeps the graphs that AOTAutograd makes, and counts the calls of the backward ones."""

    def __init__(self):
        self.forwards, self.backwards, self.runs = [], [], 0

    def __call__(self, module, inputs):
        partition = min_cut_rematerialization_partition
        return aot_autograd(fw_compiler=self.forward, bw_compiler=self.backward, partition_fn=partition)(module, inputs)

    def forward(self, module, _):
        self.forwards.append(module)
        return make_boxed_func(module.forward)

    def backward(self, module, _):
        self.backwards.append(module)

        def run(*inputs):
            self.runs += 1
            return module(*inputs)

        return make_boxed_func(run)


def step_of(model, batch, compiled, **options):
    model.zero_grad()
    torch.manual_seed(1)  # As the oracle does, for the same dropout.
    with capture(model, batch, **options) as step:
        step.backward(compiled(model, *batch).mean())
    return step


def refusal(step):
    return step._session._history.graphs.refusal


def assert_inside(model, batch, compiled, losses=squares, rtol=1e-4, inside=True, **options):
    """`compiled` gives what `losses` gives. Every parameter is exact, and no graph has run eagerly."""
    want, plain = per_example(model, batch, losses), gradients(model, lambda: losses(model, *batch).mean())
    step = step_of(model, batch, compiled, **options)
    assert not step._session.take_errors()
    assert (refusal(step) is None) == inside, str(refusal(step))
    assert step.uncovered == {}
    assert_close(step.param_norms, norms_of(want), rtol)
    assert_close({name: p.grad for name, p in model.named_parameters() if name in plain}, plain, rtol)
    if options.get("grads"):
        assert_close(step.grads, want, rtol)
    return step
