"""What is done to Dynamo, when, and that it is undone."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo import eval_frame, trace_rules
from torch._dynamo.backends.common import aot_autograd

from lightning_pergrad import Monitor, capture
from lightning_pergrad.base import torch_internals
from lightning_pergrad.compiled import dynamo, trial_compile
from tests import oracle
from tests.compiled.graphs import Backend, assert_inside, step_of


def dynamos_state():
    return eval_frame.set_eval_frame, eval_frame._maybe_set_eval_frame, list(trace_rules.SKIP_DIRS)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def test_an_eager_run_leaves_dynamo_alone_even_beside_compiled_code():
    backend, model = Backend(), network()
    unrelated = torch.compile(lambda x: x.sin(), backend=backend)
    unrelated(torch.ones(3))
    before = dynamos_state()
    with Monitor(model) as monitor:
        for x in torch.randn(3, 5, 4):
            with monitor.capture(x):
                monitor.watch(model(x).square().mean()).backward()
                assert dynamos_state() == before
            monitor.step()
            unrelated(torch.ones(3))
    assert len(backend.forwards) == 1


def test_the_last_one_to_close_undoes_the_patch_and_no_batch_stays_alive():
    model, before, batches = network(), dynamos_state(), []
    compiled = torch.compile(oracle.squares, backend=Backend())
    with Monitor(model) as monitor:
        for _ in range(8):
            batches.append(weakref.ref(x := torch.randn(5, 4)))
            with monitor.capture(x):
                monitor.watch(compiled(model, x).mean()).backward()
            monitor.step()
            assert not monitor.last.uncovered
            assert_inside(model, (torch.randn(5, 4),), compiled)
            assert dynamos_state() != before
    del x
    gc.collect()
    assert dynamos_state() == before
    assert not any(batch() is not None for batch in batches)


def test_warm_code_is_measured_where_it_must_not_compile_and_keeps_its_own_graphs():
    model, backend, x = network(), Backend(), torch.randn(5, 4)
    compiled = torch.compile(oracle.squares, backend=backend, fullgraph=True)
    compiled(model, x).sum().backward()
    strict = torch._dynamo.config.patch(recompile_limit=1, error_on_recompile=True)
    with strict, torch.compiler.set_stance("fail_on_recompile"):
        assert_inside(model, (x,), compiled)
        compilations = len(backend.forwards)
        compiled(model, x).sum().backward()
    assert len(backend.forwards) == compilations


def test_a_recompilation_of_the_users_own_still_fails_where_they_forbid_it():
    model, compiled = network(), torch.compile(oracle.squares, backend=Backend())
    assert_inside(model, (torch.randn(5, 4),), compiled)
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="Detected recompile"):
        step_of(model, (torch.randn(6, 4),), compiled)


def test_compiled_code_that_first_runs_late_costs_one_named_step():
    model, batch = network(), (torch.randn(5, 4),)
    compiled = torch.compile(oracle.squares, backend=Backend(), fullgraph=True)
    for _ in range(4):
        step_of(model, batch, oracle.squares)
    assert "compiled code ran" in step_of(model, batch, compiled).uncovered["0.bias"]
    assert_inside(model, batch, compiled)


def test_a_compiler_that_behaves_otherwise_is_named_and_left_alone(monkeypatch):
    monkeypatch.setattr(dynamo, "show_guards", lambda: None)  # As if leaving no longer set the callback.
    trial_compile.compiler_fault.cache_clear()
    model, backend, x, before = network(), Backend(), torch.randn(5, 4), dynamos_state()
    compiled, want = (
        torch.compile(oracle.squares, backend=backend),
        oracle.gradients(model, lambda: oracle.squares(model, x).mean()),
    )
    try:
        for _ in range(3):
            step = step_of(model, (x,), compiled)
            assert "does not show when it is entered" in step.uncovered["0.weight"]
            oracle.assert_close({name: p.grad for name, p in model.named_parameters()}, want)
    finally:
        trial_compile.compiler_fault.cache_clear()
    assert (len(backend.forwards), dynamos_state(), torch_internals.function_modes()) == (1, before, [])


def test_our_trial_does_not_make_the_users_sizes_dynamic():
    def backend(graph, inputs):
        kinds.extend(map(type, inputs))
        return graph

    trial_compile.compiler_fault.cache_clear()
    kinds, model = [], torch.compile(torch.nn.Sequential(torch.nn.Linear(4, 3)), backend=backend)
    assert not step_of(model, (torch.randn(5, 4),), oracle.squares).uncovered
    assert kinds
    assert torch.SymInt not in kinds


def reusing(graph, _):
    """Each call writes its results into the memory of the call before, as the replay of a CUDA graph does."""
    buffers = {}

    def run(*inputs):
        given = {x.untyped_storage().data_ptr() for x in inputs if isinstance(x, torch.Tensor)}
        outputs = list(graph(*inputs))
        for k, output in enumerate(outputs):
            if isinstance(output, torch.Tensor) and output.untyped_storage().data_ptr() not in given:
                outputs[k] = buffers.setdefault(k, torch.empty_like(output)).data.copy_(output)
        return outputs

    return make_boxed_func(run)


def test_results_outlast_a_graph_that_reuses_its_buffers():
    def losses(model, x, y):
        return F.cross_entropy(model(x), y, reduction="none")

    backend = aot_autograd(fw_compiler=reusing, bw_compiler=reusing)
    model, compiled = network(), torch.compile(lambda *inputs: losses(*inputs).mean(), backend=backend)
    batches, steps = [(torch.randn(5, 4), torch.randint(3, (5,))) for _ in range(3)], []
    for batch in batches:
        model.zero_grad()
        with capture(model, batch, grads=True) as step:
            step.backward(compiled(model, *batch))
        steps.append(step)
    for batch, step in zip(batches, steps, strict=True):
        oracle.assert_close(step.grads, oracle.per_example(model, batch, losses))
    with Monitor(model, sample_id=lambda batch: [id(batch[0]) + k for k in range(5)]) as monitor:
        measurements = []
        for batch in batches:
            model.zero_grad()
            with monitor.capture(batch):
                monitor.watch(compiled(model, *batch)).backward()
            monitor.step()
            measurements.append(monitor.last)
    for batch, measurement in zip(batches, measurements, strict=True):
        oracle.assert_close(measurement.losses, losses(model, *batch).detach())
