"""Each kind of use on a CUDA device, where torch calls other operators and the package takes its tuned path."""

import copy

import pytest
import torch
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

from tests import oracle
from tests.rules.test_layers import ANY_PATH, CASES, trained

pytestmark = pytest.mark.gpu
HALF = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


@pytest.mark.parametrize("name", CASES | ANY_PATH)
def test_layers(name):
    model, x = (CASES | ANY_PATH)[name]()
    model, batch = model.cuda(), (x.cuda(),)
    assert not oracle.assert_exact(model, batch, slow=False if name in CASES else None, rtol=5e-3).coupled
    for _ in range(2):
        oracle.assert_norms(model, batch, rtol=5e-3)


def convolutions():
    stem = [nn.Conv2d(3, 32, 7, 2, 3), trained(nn.BatchNorm2d(32)).eval(), nn.ReLU()]
    middle = [nn.Conv2d(32, 32, 3, 1, 1), nn.GroupNorm(4, 32), nn.Conv2d(32, 32, 3, groups=32)]
    return nn.Sequential(*stem, *middle, nn.Conv2d(32, 160, 1), nn.Conv2d(160, 24, 3, 2, 1)), randn(3, 3, 24, 20)


def channels_last():
    return tuple(each.to(memory_format=torch.channels_last) for each in convolutions())


def transformer():
    layer = nn.TransformerEncoderLayer(64, 2, 192, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 2), nn.RMSNorm(64), nn.Linear(64, 9)), randn(3, 70, 64)


def checkpointed():
    block, x = transformer()
    return oracle.Net(lambda m, x: checkpoint(m.block, x, use_reentrant=False), block=block), x[:, :20]


def losses_under_autocast(dtype):
    def losses(model, x):
        with torch.autocast("cuda", dtype):
            return model(x).float().flatten(1).sin().sum(1) / 16

    return losses


def assert_steps_match(model, x, losses, rtol):
    """A traced step, and replayed ones."""
    want = oracle.norms_of(oracle.per_example(model, (x,), losses))
    for _ in range(3):
        step = oracle.measure(model, (x,), losses)
        oracle.assert_close(step.param_norms, want, rtol)
    assert (step.uncovered, step.slow, step.coupled) == ({}, {}, [])


@HALF
@pytest.mark.parametrize("build", [convolutions, channels_last, transformer, checkpointed])
def test_under_autocast(build, dtype, triton_launches):
    model, x = (each.cuda() for each in build())
    assert_steps_match(model, x, losses_under_autocast(dtype), rtol=3e-2)
    assert triton_launches


@HALF
@pytest.mark.parametrize("name", ["like layers", "like convolutions", "rms norm", "group norm", "tied head", "lstm"])
def test_with_weights_in_half_precision(name, dtype, triton_launches):
    model, x = (each.cuda() for each in CASES[name]())
    x = x.to(dtype) if x.is_floating_point() else x
    assert_steps_match(model.to(dtype), x, lambda model, x: model(x).float().flatten(1).sin().sum(1), rtol=3e-2)


@HALF
def test_the_triton_kernels(dtype):
    pytest.importorskip("tests.factors.test_triton").check_kernels("cuda", dtype)


@pytest.mark.parametrize("build", [channels_last, transformer])
def test_under_deterministic_algorithms_training_is_the_same_bit_for_bit(build, monkeypatch):
    def train(model, measured):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(3):
            if measured:
                oracle.measure(model, (x,), losses)
            else:
                oracle.gradients(model, lambda: losses(model, x).mean())
            optimizer.step()
        return torch.cat([parameter.flatten() for parameter in model.parameters()])

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    (model, x), losses = (each.cuda() for each in build()), losses_under_autocast(torch.bfloat16)
    assert torch.equal(train(copy.deepcopy(model), False), train(model, True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_batch_norm_gives_the_shares_that_the_cpu_does(dtype, triton_launches):
    def losses(model, x):
        with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
            return oracle.squares(model, x)

    model, x = nn.Sequential(nn.Conv2d(4, 4, 1), trained(nn.BatchNorm2d(4)), nn.Tanh()), randn(4, 4, 5, 5)
    want = oracle.measure(model, (x,))
    step = oracle.measure(copy.deepcopy(model).cuda(), (x.cuda(),), losses)
    assert step.coupled == want.coupled != []
    oracle.assert_close(step.param_norms, want.param_norms, 1e-2)
