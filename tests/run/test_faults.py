"""A fault in any call of ours leaves training as it was, and no wrong number."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_pergrad import Monitor, keeps_examples_apart
from lightning_pergrad.base.containment import surround
from tests import oracle
from tests.faults import Faults, modes
from tests.training import hooks_on


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum(0)


softened = keeps_examples_apart(lambda x: x.tanh())


def forward(m, ids):
    m.calls.add_(1)  # An operation that ran twice would show here, and in the dropout.
    first, second = m.table(ids).chunk(2, 1)
    hidden = checkpoint(m.inner, F.dropout(torch.cat([second, first], 1), 0.2)[:, 1:], use_reentrant=True)
    return F.linear(Scale.apply(softened(m.norm(hidden).mean(1)), m.scale), m.table.weight)


def losses(model, ids, labels):
    return F.cross_entropy(model(ids), labels, reduction="none")


def compiled():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Flatten(), nn.Dropout(0.2), nn.Linear(16, 5))
    graph = torch.compile(model, backend="aot_eager")
    return oracle.Net(lambda m, ids: (m.calls.add_(1), graph(ids))[1], inner=model)


def eager():
    parts = {"table": nn.Embedding(5, 4), "inner": nn.Linear(4, 4), "norm": nn.LayerNorm(4), "scale": torch.randn(4)}
    return oracle.Net(forward, **parts)


#: Where calls fail. Faults deeper down come out at one of these calls. With `[""]`, all fail, which takes a minute.
EAGER = ["backward", "engine", "base/containment.py", "run/run.py", "api/monitor.py"]
EAGER += [f"tracing/{name}.py" for name in ("guard", "tracer", "declared")]
COMPILED = ["compiled", "backward/handover.py", "tracing/followers.py"]


@pytest.mark.parametrize(("build", "places", "calls"), [(eager, EAGER, 300), (compiled, COMPILED, 20)])
def test_a_fault_in_any_call_leaves_training_as_it_was_and_every_norm_exact_or_named(build, places, calls):
    model, batch = build(), (torch.randint(5, (3, 4)), torch.randint(5, (3,)))
    model.register_buffer("calls", torch.zeros(()))
    norms = oracle.norms_of(oracle.per_example(model, batch, losses))
    want = copy.deepcopy(oracle.gradients(model, lambda: losses(model, *batch).mean())), torch.get_rng_state()
    faults, count, exact = Faults(places), -1, 0

    def step(monitor, is_armed=True):
        model.zero_grad()
        model.calls.zero_()
        torch.default_generator.manual_seed(1)
        before = monitor.last
        with faults:
            faults.arm() if is_armed else None
            with monitor.capture(batch):
                monitor.watch(losses(model, *batch).mean()).backward()
            monitor.step()
        assert all(torch.equal(tensor.grad, want[0][name]) for name, tensor in model.named_parameters())
        assert (model.calls, torch.equal(torch.get_rng_state(), want[1]), modes()) == (1, True, [])
        if (last := monitor.last) not in (None, before) and (covered := norms.keys() - last.uncovered.keys()):
            oracle.assert_close(last.norms, torch.stack([norms[name] for name in covered]).norm(dim=0))
            return len(covered) == len(norms)
        return False

    if build is compiled:  # Compiling would be slow under the faults' trace function.
        with Monitor(model) as monitor:
            assert all(step(monitor, is_armed=False) for _ in range(4))
    while count < (count := len(faults.failed)):
        with warnings.catch_warnings(), contextlib.redirect_stdout(None):
            warnings.simplefilter("ignore")
            with Monitor(model, every_n_steps=1, log_every_n_steps=6, sample_id=lambda _: range(3)) as monitor:
                counts = [-1] * 4
                while counts[-4] < len(faults.failed):
                    counts.append(len(faults.failed))
                    try:
                        exact += step(monitor)
                    except Exception as error:
                        raise AssertionError(f"after {faults.failed[-3:]}") from error
        assert not hooks_on(model), faults.failed[count:]
    assert count > calls
    assert exact >= 4


@pytest.mark.parametrize("when", ["before", "after", "never"])
def test_the_users_code_runs_once_whenever_ours_fails(when):
    calls, errors = [], []

    def ours(run, value):
        assert when != "before"
        result = run(value)
        assert when != "after"
        return result

    assert surround(errors.append, lambda value: calls.append(value) or 2 * value, ours, 3) == 6
    assert (calls, len(errors)) == ([3], when != "never")
    with pytest.raises(ZeroDivisionError):
        surround(errors.append, lambda value: 1 / value, ours, 0)
