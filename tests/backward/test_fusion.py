"""The weight gradient that is formed example by example, and handed to training in place of the library's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import flop_registry

from lightning_pergrad import capture
from lightning_pergrad.backward import fusion
from lightning_pergrad.factors import Fusable, devices
from tests import oracle
from tests.gpu.waits import counting_waits
from tests.oracle import Net

on_a_gpu = pytest.mark.gpu


class Arithmetic(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.convolution_backward.default:  # Torch's formula overlooks groups.
            grads, inputs, weight = args[:3]
            self.total += 2 * (inputs if args[7] else grads).numel() * weight[0].numel() * sum(args[-1][:2])
        elif formula := flop_registry.get(func.overloadpacket):
            operands = args[:2] if func.overloadpacket is torch.ops.aten.bmm else args
            self.total += formula(*operands, **(kwargs or {}), out_val=result)
        return result


@pytest.fixture(autouse=True)
def nothing_is_known_of_any_shape(monkeypatch):
    fusion._trial_of.cache_clear()
    monkeypatch.setattr(devices, "_broken_kernels", set())
    monkeypatch.setattr(devices, "_working_kernels", set())


def without_triton():
    devices._broken_kernels.update({"condense_and_sum", "outer_sq_norms", "conv_sq_norms", "summed_products"})


def tied(width, length):
    model = Net(lambda m, x: F.linear(m.table(x).tanh(), m.table.weight), table=nn.Embedding(4 * width, width))
    return model, torch.randint(4 * width, (3, length))


def image(width, length, layout=torch.contiguous_format):
    return randn(3, width, length // 16, 16).contiguous(memory_format=layout)


LAYERS = {
    "linear": lambda width, length: (nn.Linear(width, width + 8), randn(3, length, width)),
    "weight on the right": lambda width, length: (
        Net(lambda m, x: x @ m.w, w=randn(width, width) / width),
        randn(3, length, width),
    ),
    "as many rows as columns": lambda width, length: (nn.Linear(3 * length, 16), randn(3, length, 3 * length)),
    "checkpointed": lambda width, length: (
        Net(lambda m, x: checkpoint(m.a, x.sin(), use_reentrant=False), a=nn.Linear(width, width)),
        randn(3, length, width),
    ),
    "tied head": tied,
    "convolution": lambda width, length: (nn.Conv2d(width, width, 3, padding=1), image(width, length)),
    "channels last": lambda width, length: (
        nn.Conv2d(width, width, 3, padding=1).to(memory_format=torch.channels_last),
        image(width, length, torch.channels_last),
    ),
    "1 × 1": lambda width, length: (nn.Conv2d(width, width, 1), image(width, length)),
    "grouped": lambda width, length: (nn.Conv2d(width, width, 3, padding=1, groups=2), image(width, length)),
    "transposed": lambda width, length: (nn.ConvTranspose2d(width, width, 2, 2), image(width, length)),
}


def losses(model, x):
    return model(x).float().flatten(1).sin().sum(1) / 16


def plain_gradients(model, x):
    return oracle.gradients(model, lambda: losses(model, x).mean())


def gradients_of(model):
    return {name: p.grad for name, p in model.named_parameters()}


def on_device(name, dtype):
    model, x = LAYERS[name](16, 208)
    return model.to("cuda", dtype), x.to("cuda", dtype if x.is_floating_point() else x.dtype)


def arithmetic_over_the_plain_steps(model, x):
    with Arithmetic() as plain:
        plain_gradients(model, x)
    with Arithmetic() as measured:
        oracle.measure(model, (x,), losses)
    return measured.total / plain.total


@pytest.mark.parametrize("name", LAYERS)
def test_on_a_cpu_the_work_is_done_once_and_every_gradient_is_right(name):
    model, x = LAYERS[name](64, 512)
    x.requires_grad_(x.is_floating_point())
    want = plain_gradients(model, x)
    of_input, x.grad = x.grad, None
    oracle.measure(model, (x,), losses)
    oracle.assert_close(gradients_of(model), want, 1e-5)
    assert of_input is None or torch.equal(x.grad, of_input)
    for _ in range(2):
        oracle.assert_norms(model, (x,), losses)
    assert arithmetic_over_the_plain_steps(model, x) <= (1.7 if name == "tied head" else 1)


def test_a_reentrant_checkpoint_is_fused_on_replayed_steps_as_on_checked_ones():
    model = Net(lambda m, x: checkpoint(m.a, x, use_reentrant=True), a=nn.Linear(64, 64))
    x, found = randn(3, 512, 64, requires_grad=True), []
    for _ in range(4):
        oracle.assert_norms(model, (x,), losses)
        found.append(model.a.weight.grad)
    assert all(torch.equal(each, found[0]) for each in found)
    assert arithmetic_over_the_plain_steps(model, x) == 1


def test_a_weight_with_two_products_keeps_the_librarys_gradient():
    model, x = Net(lambda m, x: m.a(m.a(x).tanh()), a=nn.Linear(64, 64)), randn(3, 512, 64)
    want = plain_gradients(model, x)
    oracle.assert_norms(model, (x,), losses)
    assert torch.equal(model.a.weight.grad, want["a.weight"])


def test_a_hook_on_a_fused_node_gets_its_own_product():
    layer, x, seen = nn.Linear(64, 64), randn(3, 512, 64), []
    with capture(layer, x) as step:
        output = layer(x.flatten(0, 1))
        output.grad_fn.register_hook(lambda _, grads: seen.append(torch.ones(1, 3 * 512) @ grads[0]))
        step.backward(output.sin().sum())
    oracle.assert_close(seen[0][0], layer.bias.grad)


def test_a_weight_that_is_formed_in_bands_of_rows():
    model, x = nn.Linear(700, 600), randn(3, 400, 700)
    want = plain_gradients(model, x)
    oracle.assert_norms(model, (x,), losses)
    oracle.assert_close(gradients_of(model), want, 1e-5)


@pytest.mark.parametrize(
    ("size", "length", "width", "most"),
    [(8, 1024, 768, 1.01), (4, 2048, 2048, 1.02), (2, 512, 768, 1.1), (16, 256, 768, 1.1), (32, 128, 768, 1.1)],
)
def test_a_gpus_methods_add_a_tenth_to_the_arithmetic_at_most(size, length, width, most):
    with torch.device("meta"):
        layers = [nn.Linear(width, width) for _ in range(4)], nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        body, table = nn.Sequential(*layers[0], *layers[1:]), nn.Embedding(30_000, width)
        model = Net(lambda m, x: F.linear(m.body(m.table(x)), m.table.weight), body=body, table=table).bfloat16()
        x = torch.zeros(size, length, dtype=torch.long)
    for _ in range(2):
        oracle.measure(model, (x,), losses)
    assert arithmetic_over_the_plain_steps(model, x) <= most


def test_under_torchs_own_flop_counter():
    model, x = nn.Linear(512, 512, device="meta").bfloat16(), torch.zeros(4, 1024, 512, device="meta").bfloat16()
    with torch.utils.flop_counter.FlopCounterMode(display=False):
        assert not oracle.measure(model, (x,), losses).uncovered


@on_a_gpu
@pytest.mark.parametrize("has_triton", [True, False], ids=["Triton", "torch"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.bfloat16) for name in LAYERS), ("linear", torch.float16), ("convolution", torch.float32)],
    ids=str,
)
def test_on_a_gpu_the_work_is_done_once_and_the_sum_is_as_exact_as_the_librarys(name, dtype, has_triton):
    model, x = on_device(name, dtype)
    if not has_triton:
        without_triton()
    broken, theirs = set(devices._broken_kernels), plain_gradients(model, x)
    want = oracle.norms_of(oracle.per_example(model, (x,), losses))
    for _ in range(2):
        step = oracle.measure(model, (x,), losses)
        assert not step.uncovered
        oracle.assert_close(step.param_norms, want, 2e-2)
        oracle.assert_close(gradients_of(model), theirs, max(torch.finfo(dtype).eps, 1e-3))
        torch.cuda.synchronize()
    assert devices._broken_kernels == broken
    assert name == "tied head" or arithmetic_over_the_plain_steps(model, x) <= 1


@on_a_gpu
@pytest.mark.parametrize("has_triton", [True, False], ids=["Triton", "torch"])
def test_examples_that_cancel_are_added_in_single_precision(has_triton):
    """Rounded to half precision one by one, the first two would leave an error far larger than the third."""
    layer, x = nn.Linear(16, 16, bias=False).to("cuda", torch.bfloat16), randn(208, 16).to("cuda", torch.bfloat16)
    x, grads = torch.stack([x, x, x]), randn(208, 16).to(x)
    grads = torch.stack([96 * grads, -64 * grads, -31 * grads])
    if not has_triton:
        without_triton()
    for _ in range(3):
        layer.zero_grad()
        with capture(layer, x) as step:
            step.backward(layer(x), grads)
        torch.cuda.synchronize()
    oracle.assert_close(layer.weight.grad, grads.flatten(0, 1).double().T @ x.flatten(0, 1).double(), 4e-3)


def spoil_sums(monkeypatch, change):
    fuse = Fusable.fuse
    monkeypatch.setattr(Fusable, "fuse", lambda factor: None if (total := fuse(factor)) is None else change(total))


def fail(_):
    raise RuntimeError("out of resources")


def one_wrong_element(total):
    total[(0,) * total.ndim] += total.abs().max() / 8
    return total


@on_a_gpu
@pytest.mark.parametrize("name", ["linear", "channels last"])
@pytest.mark.parametrize(
    "change", [lambda total: total * 1.02, lambda total: total * torch.nan, one_wrong_element, fail]
)
def test_training_never_gets_a_sum_that_differs_from_the_librarys(name, change, monkeypatch):
    model, x = on_device(name, torch.bfloat16)
    theirs = plain_gradients(model, x)
    with monkeypatch.context() as patch:
        spoil_sums(patch, change)
        step = oracle.measure(model, (x,), losses)
    assert torch.equal(model.weight.grad, theirs["weight"])
    assert change is fail or "did not agree" in step.uncovered["weight"]
    spoil_sums(monkeypatch, lambda total: pytest.fail("the library's gradient is kept from then on"))
    torch.cuda.synchronize()
    oracle.assert_norms(model, (x,), losses, rtol=2e-2)
    assert torch.equal(model.weight.grad, theirs["weight"])


@on_a_gpu
@pytest.mark.parametrize("first", [0.0, torch.inf])
def test_a_gradient_that_is_zero_or_has_overflowed_proves_nothing(first, monkeypatch):
    model, x = on_device("linear", torch.float16)
    theirs = plain_gradients(model, x)
    spoil_sums(monkeypatch, lambda total: total * 2)
    assert not oracle.measure(model, (x,), lambda model, x: first * losses(model, x)).uncovered
    for _ in range(3):
        torch.cuda.synchronize()
        oracle.measure(model, (x,), losses)
        assert torch.equal(model.weight.grad, theirs["weight"])


@on_a_gpu
def test_the_gradient_does_not_depend_on_when_the_verdict_reaches_the_host(monkeypatch):
    def train(model, has_arrived):
        fusion._trial_of.cache_clear()
        monkeypatch.setattr(devices.HostCopy, "has_arrived", property(lambda _: has_arrived))
        for _ in range(3):
            oracle.measure(model, (x,), losses)
            torch.optim.SGD(model.parameters(), 0.1).step()
            torch.cuda.synchronize()
        return model.weight

    model, x = on_device("linear", torch.float32)
    spoil_sums(monkeypatch, lambda total: total * (1 + 1e-5))  # Close enough, and plain to see in the result.
    late, early = (train(copy.deepcopy(model), has_arrived) for has_arrived in (False, True))
    assert torch.equal(late, early)
    torch.use_deterministic_algorithms(True)
    assert not torch.equal(late, train(model, True))


@on_a_gpu
def test_a_new_shape_is_tried_without_a_wait():
    model, x = on_device("linear", torch.bfloat16)
    oracle.measure(model, (x,), losses)
    with counting_waits() as waits:
        for length in (201, 202, 201, 203):
            oracle.measure(model, (x[:, :length].clone(),), losses)
    assert not waits


@on_a_gpu
def test_a_late_failure_of_a_kernel_is_that_of_its_shapes_alone(monkeypatch):
    kernels = pytest.importorskip("lightning_pergrad.factors.triton_kernels")
    (model, x), launch, lengths = on_device("linear", torch.bfloat16), kernels._launch, []

    def fickle(kernel, grid, left, *arguments, **options):
        lengths.append(left.shape[1])
        return fail(kernel) if left.shape[1] in (7, 201) else launch(kernel, grid, left, *arguments, **options)

    monkeypatch.setattr(kernels, "_launch", fickle)
    for length in (208, 5, 201, 7, 208, 5, 201, 7):
        oracle.assert_norms(model, (x[:, :length].clone(),), losses, rtol=2e-2)
    assert lengths[-2:] == [208, 5]
    assert lengths.count(7) == lengths.count(201) == 1


@on_a_gpu
def test_where_triton_cannot_run_torchs_products_do_the_work_once(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("lightning_pergrad.factors.triton_kernels"), "_launch", None)
    model, x = on_device("linear", torch.bfloat16)
    for _ in range(2):
        oracle.assert_norms(model, (x,), losses, rtol=2e-2)
    assert arithmetic_over_the_plain_steps(model, x) == 1


@on_a_gpu
@pytest.mark.parametrize("setting", ["deterministic", "compiled"])
def test_the_librarys_gradient_is_kept(setting, monkeypatch):
    (model, x), function = on_device("linear", torch.bfloat16), losses
    theirs = plain_gradients(model, x)
    spoil_sums(monkeypatch, lambda total: pytest.fail("nothing is fused"))
    if setting == "compiled":
        function = torch.compile(losses, backend="aot_eager")
    else:
        torch.use_deterministic_algorithms(True)
    oracle.assert_norms(model, (x,), function, rtol=2e-2)
    assert torch.equal(model.weight.grad, theirs["weight"])
