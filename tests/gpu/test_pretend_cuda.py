"""The pretend device is as strict as a GPU, and its kernels give what the CPU's do."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests import oracle, pretend_cuda
from tests.gpu.waits import counting_waits
from tests.rules.test_layers import ANY_PATH, CASES

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not pretend_cuda.is_installed(), reason="tests the pretend device")]


def test_devices_do_not_mix():
    x = torch.ones(3, device="cuda")
    assert (x * torch.tensor(2.0)).tolist() == [2, 2, 2]
    for other in (torch.ones(3), torch.ones(3, device="cuda:1")):
        for combine in (torch.add, torch.dot, lambda *both: torch.cat(both)):
            with pytest.raises(RuntimeError, match="same device"):
                combine(x, other)
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(3, device="cuda", generator=torch.Generator())


def test_backward_runs_on_the_thread_of_the_device():
    x, threads = torch.ones(3, device="cuda", requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.sum().backward()
    assert threads[0] != threading.get_ident()


def test_a_copy_to_the_host_lands_late():
    copied, event = torch.ones(3, device="cuda").to("cpu", non_blocking=True), torch.Event("cuda")
    event.record()
    assert copied.isnan().all()
    event.synchronize()
    assert copied.tolist() == [1, 1, 1]


def test_pinned_memory_may_not_change_before_it_is_read():
    pinned = torch.ones(3).pin_memory()
    pinned.to("cuda", non_blocking=True)
    pinned.zero_()
    with pytest.raises(RuntimeError, match="before the device had read it"):
        torch.cuda.synchronize()


@pytest.mark.parametrize(
    ("code", "count"),
    [
        ("x.sum().item()", 1),
        ("x.cpu()", 1),
        ("x[x > 0]", 1),
        ("x[[0, 1]]", 1),
        ("x.unique()", 1),
        ("torch.tensor([1.0], device='cuda')", 1),
        ("x[x.argsort()] * 2", 0),
        ("x[x > 0] = 0", 0),
        ("torch.ones(3).to('cuda', non_blocking=True).to('cpu', non_blocking=True)", 0),
    ],
)
def test_waits_are_counted(code, count):
    names = {"torch": torch, "x": randn(3, device="cuda")}
    with counting_waits() as waits:
        exec(code, names)
    assert waits.total() == count


def test_the_peak_of_memory():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.ones(1 << 20, device="cuda").exp()
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (before, before + (8 << 20))


def test_the_device_has_its_own_random_stream():
    host, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = F.dropout(torch.ones(64, device="cuda"))
    assert torch.equal(torch.get_rng_state(), host)
    assert not torch.equal(F.dropout(torch.ones(64, device="cuda")), first)
    torch.cuda.set_rng_state(state)
    assert torch.equal(F.dropout(torch.ones(64, device="cuda")), first)


def assert_gradients_are_the_cpus(model, x, rtol=1e-4):
    on_device = copy.deepcopy(model).cuda()
    got = oracle.gradients(on_device, lambda: oracle.squares(on_device, x.cuda()).sum())
    oracle.assert_close(got, oracle.gradients(model, lambda: oracle.squares(model, x).sum()), rtol)


@pytest.mark.parametrize("name", [name for name in CASES | ANY_PATH if any(map(name.count, ("norm", "lstm", "gru")))])
def test_layers_give_the_gradients_of_the_cpu(name):
    assert_gradients_are_the_cpus(*(CASES | ANY_PATH)[name]())


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_attention_gives_the_gradients_of_the_cpu(backend):
    def forward(m, x):
        with sdpa_kernel(getattr(SDPBackend, backend) if x.is_cuda else SDPBackend.MATH):
            return F.scaled_dot_product_attention(*m.a(x).half().chunk(3, -1), is_causal=True).float()

    assert_gradients_are_the_cpus(oracle.Net(forward, a=nn.Linear(8, 24)), randn(4, 2, 5, 8), rtol=1e-2)
