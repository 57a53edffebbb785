"""What a GPU needs, held without one where that is possible."""

import threading

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, TensorDataset

from lightning_pergrad import Monitor, PerGradCallback, capture
from tests import oracle
from tests.integration.test_no_harm import Plain
from tests.training import trainer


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
    ("layer", "shape"),
    [
        (lambda: nn.Linear(16, 16), (16,)),
        (lambda: nn.Linear(16, 16), (4, 16)),
        (lambda: nn.Linear(16, 16), (64, 16)),
        (lambda: nn.LayerNorm(16), (4, 16)),
        (lambda: nn.BatchNorm2d(4), (4, 8, 8)),
        (lambda: nn.Conv2d(4, 4, 3, padding=1), (4, 8, 8)),
    ],
    ids=["row norms", "Gram matrices", "formed", "layer norm", "batch norm", "convolution"],
)
def test_like_layers_share_their_kernel_launches(layer, shape):
    def launches(step):
        with torch.profiler.profile() as profile:
            step()
        return sum(event.name in ("aten::bmm", "aten::sum", "aten::mul", "aten::cat") for event in profile.events())

    def added(depth, size):
        model, x = nn.Sequential(*(layer() for _ in range(depth))), torch.randn(size, *shape)
        for _ in range(3):
            oracle.measure(model, (x,))
        plain = launches(lambda: oracle.gradients(model, lambda: oracle.squares(model, x).mean()))
        return launches(lambda: oracle.measure(model, (x,))) - plain

    assert 0 < added(3, 4) == added(6, 4) == added(6, 8)
