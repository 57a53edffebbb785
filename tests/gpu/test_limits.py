"""What some devices lack, or may be told to do otherwise."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.overrides import TorchFunctionMode

from lightning_pergrad import Monitor, verify
from lightning_pergrad.factors import devices
from tests import oracle


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_half_products_without_a_single_precision_result_as_before_ampere(request):
    def refuse(*_, **__):
        raise RuntimeError("only supported for CUDA devices with compute capability 8.0 or higher")

    devices.has_wide_products.cache_clear()
    request.addfinalizer(devices.has_wide_products.cache_clear)
    model, x = nn.Linear(32, 32).cuda().half(), randn(4, 3, 32, device="cuda").half()
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in ("mm", "bmm", "addmm", "baddbmm"):
            library.impl(f"{name}.dtype", refuse, "CUDA")
            library.impl(f"{name}.dtype_out", refuse, "CUDA")
        oracle.assert_exact(model, (x,), rtol=1e-2)


@pytest.mark.gpu
def test_tensorfloat_32_set_through_fp32_precision():
    flags = torch.backends.cuda.matmul
    before, flags.fp32_precision = flags.fp32_precision, "tf32"
    try:
        oracle.assert_norms(nn.Linear(8, 8).cuda(), (randn(4, 64, 8, device="cuda"),), rtol=5e-3)
    finally:
        flags.fp32_precision = before


def test_no_double_precision_on_the_device_as_on_mps():
    class NoDoubles(TorchFunctionMode):
        """Every tensor counts as on the device, except what comes from `cpu` or from NumPy."""

        def __init__(self):
            super().__init__()
            self.on_host = {}

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result, tensors = func(*args, **(kwargs or {})), [arg for arg in args if isinstance(arg, torch.Tensor)]
            if func is torch.Tensor.cpu:
                result = result.clone()
            if isinstance(result, torch.Tensor):
                is_host = (id(tensor) in self.on_host or tensor.dtype is torch.float64 for tensor in tensors)
                if func is torch.Tensor.cpu or all(is_host):
                    self.on_host[id(result)] = result
                elif result.dtype is torch.float64:
                    raise TypeError(f"{func} made a float64 tensor on the device")
            return result

    model, weights, x, y = nn.Linear(4, 3), torch.tensor([1.0, 2.0, 3.0]), randn(8, 4), torch.randint(3, (8,))
    with NoDoubles():
        with Monitor(model, strict=True) as monitor:
            for _ in range(5):
                with monitor.capture((x, y)):
                    monitor.watch(F.cross_entropy(model(x), y, weights)).backward()
                monitor.step()
                model.zero_grad()
        assert verify(model, lambda m, x, y: F.cross_entropy(m(x), y, reduction="none"), (x, y)).ok
    want = oracle.per_example(model, (x, y), lambda m, x, y: F.cross_entropy(m(x), y, weights, reduction="none"))
    oracle.assert_close(monitor.last.norms, oracle.flat(want).norm(dim=1) / weights[y].mean())
