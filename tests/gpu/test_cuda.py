"""What only a real GPU can show. `make gpu-check` runs these."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_pergrad import Monitor
from lightning_pergrad.factors import devices
from tests import oracle
from tests.rules.test_layers import ANY_PATH, CASES
from tests.test_device import language_model
from tests.training import Task, assert_steps_match, fit

pytestmark = pytest.mark.gpu
HALF = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("name", CASES | ANY_PATH)
def test_layers(name):
    model, x = (CASES | ANY_PATH)[name]()
    model, batch = model.cuda(), (x.cuda(),)
    assert not oracle.assert_exact(model, batch, slow=False if name in CASES else None, rtol=5e-3).coupled
    for _ in range(3):
        oracle.assert_norms(model, batch, rtol=5e-3)


def convolutions():
    layers = [nn.Conv2d(3, 32, 7, 2, 3), nn.BatchNorm2d(32).eval(), nn.ReLU(), nn.Conv2d(32, 32, 3, 1, 1)]
    layers += [nn.GroupNorm(4, 32)]
    layers += [nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 160, 1), nn.Conv2d(160, 24, 3, 2, 1)]
    return nn.Sequential(*layers), torch.randn(4, 3, 44, 36)


def channels_last():
    return tuple(each.to(memory_format=torch.channels_last) for each in convolutions())


def transformer():
    layer = nn.TransformerEncoderLayer(128, 2, 512, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 2), nn.RMSNorm(128), nn.Linear(128, 9)), torch.randn(4, 150, 128)


def checkpointed():
    block, x = transformer()
    return oracle.Net(lambda m, x: checkpoint(m.block, x, use_reentrant=False), block=block), x[:, :20]


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize("build", [convolutions, channels_last, transformer, checkpointed, CASES["lstm"], CASES["gru"]])
def test_half_precision(build, dtype):
    def losses(model, x):
        with torch.autocast("cuda", dtype):
            return model(x).float().flatten(1).sin().sum(1) / 16

    model, x = (each.cuda() for each in build())
    for _ in range(4):
        assert not oracle.assert_norms(model, (x,), losses, rtol=3e-2).slow
    assert not devices._broken_kernels


@pytest.mark.parametrize("dtype", HALF)
def test_the_triton_kernels(dtype):
    pytest.importorskip("tests.factors.test_triton").check_kernels("cuda", dtype)


@pytest.mark.parametrize(("precision", "rtol"), [("32-true", 1e-3), ("bf16-mixed", 3e-2), ("16-mixed", 1e-2)])
def test_the_callback(precision, rtol):
    task = Task()
    steps = fit(task, accelerator="cuda", devices=1, precision=precision)
    assert_steps_match(task, {step: last for step, last in steps.items() if last.norms.isfinite().all()}, rtol)


@pytest.mark.parametrize("build", [channels_last, transformer])
def test_training_is_the_same_bit_for_bit(build, monkeypatch):
    def train(model, measured):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(5):
            with torch.autocast("cuda", torch.bfloat16), nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
                if measured:
                    oracle.measure(model, (x,), losses)
                else:
                    oracle.gradients(model, lambda: losses(model, x).mean())
            optimizer.step()
        return torch.cat([parameter.flatten() for parameter in model.parameters()])

    def losses(model, x):
        return model(x).float().flatten(1).sin().mean(1)

    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    model, x = (each.cuda() for each in build())
    assert torch.equal(train(copy.deepcopy(model), False), train(model, True))


def test_no_synchronisation():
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


def test_inside_cuda_graphs():
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 8)).cuda()
    compiled, skips = torch.compile(oracle.squares, mode="reduce-overhead"), torch._dynamo.utils.counters["inductor"]
    for _ in range(5):
        batch = (torch.randn(6, 12, 32, device="cuda"),)
        want = oracle.norms_of(oracle.per_example(model, batch))
        oracle.assert_close(oracle.measure(model, batch, compiled).param_norms, want, 1e-3)
    assert not skips["cudagraph_skips"]
