"""What a GPU needs, held without one where that is possible."""

import threading
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

from lightning_pergrad import Monitor, PerGradCallback, capture
from tests import oracle
from tests.integration.test_no_harm import Plain
from tests.rules.test_layers import ANY_PATH, CASES
from tests.training import Task, assert_steps_match, fit, trainer


def language_model():
    def forward(m, tokens):
        hidden = m.block(m.table(tokens) + m.places(torch.arange(tokens.shape[1], device=tokens.device)))
        return F.linear(m.norm(m.mix(hidden.mT)).mT, m.table.weight).mT

    parts = {"table": nn.Embedding(50, 8), "places": nn.Embedding(20, 8), "mix": nn.Conv1d(8, 8, 3, padding=1)}
    return oracle.Net(
        forward, block=nn.TransformerEncoderLayer(8, 2, 64, batch_first=True), norm=nn.GroupNorm(2, 8), **parts
    )


def text():
    return DataLoader(TensorDataset(torch.randint(50, (80, 20)), torch.randint(50, (80, 20))), 4, shuffle=True)


def between_logging_steps(switch):
    """Calls `switch(True)` after the first step and `switch(False)` before the first that logs."""
    return LambdaCallback(on_train_batch_end=lambda t, *_: t.global_step in (1, 9) and switch(t.global_step == 1))


def test_a_step_that_does_not_log_never_reads_a_value():
    """Tensors on the meta device have no values, so any wait or copy to the host raises."""
    model = language_model().to("meta")
    monitor = Monitor(model, log_every_n_steps=100, sample_id=2, strict=True)
    monitor._run.by_optimizer[0] = None  # As if the first step, which may wait, were behind it.
    for _ in range(20):
        for size in (4, 3):
            batch = [torch.zeros(shape, dtype=torch.long, device="meta") for shape in [(size, 20), (size, 20), (size,)]]
            with monitor.capture(batch):
                (monitor.watch(F.cross_entropy(model(batch[0]), batch[1])) / 2).backward()
        monitor.step()
        model.zero_grad()
    assert (monitor.last.norms.shape, monitor.last.norms.device.type, monitor.last.uncovered) == ((7,), "meta", {})


def test_the_callback_adds_no_read_of_a_value_between_logging_steps():
    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            reads = func.__name__ in ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__")
            # Sample ids come from the loader, and are on the host.
            self.count += reads and (args[0].is_floating_point() or args[0].ndim != 1)
            return func(*args, **(kwargs or {}))

    def count(callbacks):
        reads = Reads()
        switch = between_logging_steps(lambda on: reads.__enter__() if on else reads.__exit__(None, None, None))
        trainer([*callbacks, switch], log_every_n_steps=10).fit(Plain(language_model()), text())
        return reads.count

    assert count([PerGradCallback(strict=True)]) == count([])


def test_backward_may_run_on_another_thread():
    model, tokens = language_model(), torch.randint(50, (4, 20))
    want = oracle.per_example(model, (tokens,))
    torch.manual_seed(1)
    with capture(model, tokens) as step:
        thread = threading.Thread(target=step.watch(oracle.squares(model, tokens).mean()).backward)
        thread.start()
        thread.join()
    oracle.assert_close(step.param_norms, {name: grads.flatten(1).norm(dim=1) for name, grads in want.items()})


@pytest.mark.parametrize(
    ("layer", "shape", "most"),
    [
        (lambda: nn.Linear(16, 16), (16,), 12),
        (lambda: nn.Linear(16, 16), (4, 16), 14),
        (lambda: nn.Linear(16, 16), (64, 16), 14),
        (lambda: nn.LayerNorm(16), (4, 16), 14),
        (lambda: nn.Conv2d(4, 4, 3, padding=1), (4, 16, 16), 16),
    ],
    ids=["row norms", "Gram matrices", "fused", "norm", "convolution"],
)
def test_kernel_launches_per_layer_are_few_whatever_the_batch(layer, shape, most):
    class Launches(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            launches[func] += not func.is_view and "empty" not in func.name() and "_unsafe_view" not in func.name()
            return func(*args, **(kwargs or {}))

    def added(depth, size):
        model, x = nn.Sequential(*(layer() for _ in range(depth))), torch.randn(size, *shape)
        launches.clear()
        with Launches():
            oracle.gradients(model, lambda: oracle.squares(model, x).mean())
            plain = launches.total()
            oracle.measure(model, (x,))
        return launches.total() - 2 * plain

    launches = Counter()
    assert added(3, 4) - added(2, 4) == added(3, 32) - added(2, 32) <= most


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES | ANY_PATH)
def test_layers_on_a_gpu(name):
    model, x = (CASES | ANY_PATH)[name]()
    oracle.assert_exact(model.cuda(), (x.cuda(),), slow=None, rtol=5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "rtol"), [("32-true", 1e-3), ("bf16-mixed", 3e-2)])
def test_the_callback_on_a_gpu(precision, rtol):
    task = Task()
    assert_steps_match(task, fit(task, accelerator="cuda", devices=1, precision=precision), rtol)


@pytest.mark.gpu
def test_no_synchronisation_on_a_gpu():
    model, tokens = language_model().cuda(), torch.randint(50, (4, 20), device="cuda")
    monitor = Monitor(model, strict=True)
    try:
        for step in range(20):
            torch.cuda.set_sync_debug_mode("error" if step else "default")
            with monitor.capture(tokens):
                with torch.autocast("cuda", torch.bfloat16):
                    loss = F.cross_entropy(model(tokens), tokens)
                monitor.watch(loss).backward()
            monitor.step()
            model.zero_grad()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert monitor.last.variance > 0


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_triton_kernel_on_a_gpu(dtype):
    pytest.importorskip("triton")
    from lightning_pergrad.factors.triton_outer import reduce

    left, right = (torch.randn(5, 300, width, device="cuda", dtype=dtype) for width in (130, 70))
    want = (left.double().mT @ right.double()).flatten(1)
    sq_norms, total = reduce(left, right)
    oracle.assert_close(sq_norms, want.square().sum(1))
    oracle.assert_close(total, want.sum(0))
