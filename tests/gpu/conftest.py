import pytest
import torch


@pytest.fixture(autouse=True)
def on_the_first_gpu():
    """A Trainer leaves its device as the current one."""
    yield
    if torch.cuda.is_initialized():
        torch.cuda.set_device(0)


@pytest.fixture
def triton_launches(monkeypatch):
    """The names of the Triton kernels that run. None may fail, although the package would go on without it."""
    interface = pytest.importorskip("triton.runtime.jit").KernelInterface
    with_grid, launched, failures = interface.__getitem__, [], []

    def watched(kernel, grid):
        def launch(*args, **kwargs):
            launched.append(kernel.__name__)
            try:
                return with_grid(kernel, grid)(*args, **kwargs)
            except Exception as failure:
                failures.append(failure)
                raise

        return launch

    monkeypatch.setattr(interface, "__getitem__", watched)
    yield launched
    assert not failures
