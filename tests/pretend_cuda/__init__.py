"""Two pretend CUDA devices for the CPU build of torch, so that the GPU path is tested where there is no GPU.

    pytest -p tests.pretend_cuda -m gpu
    python -m tests.pretend_cuda -m lightning_pergrad demo --trainer.devices=1

Tensors on them are `is_cuda`, so torch itself takes its CUDA branches: backward runs on a thread for each device,
autocast has CUDA's lists, and layers call cuDNN's operators and the fused attentions. The memory is the host's and the
arithmetic the CPU's, so nothing here says how fast a GPU is, or how it rounds. There are no CUDA graphs, no kernels
from Inductor, and one stream. Gloo stands in for NCCL.

| file | its job |
| --- | --- |
| `native/contexts.h` | each thread's device, and the contexts that have been opened |
| `native/memory.h` | device memory and its peak, and pinned memory |
| `native/queue.h` | how far the device is behind the host: waits, events, and copies that land late |
| `native/random.h` | the devices' own random streams |
| `native/operators.h` | runs any operator by the CPU's kernel, or by one from Python |
| `native/choices.h` | which attention and which RNN torch picks |
| `native/library.cpp` | hands all that to torch and to Python |
| `library.py` | compiles and loads that |
| `runtime.py` | what `torch.cuda` calls in a CUDA build |
| `kernels.py`, `attention.py`, `recurrent.py` | the operators that only CUDA has, or that differ there |
| `interpreter.py` | Triton's kernels, in its interpreter |

`torch.cuda.set_sync_debug_mode` shows the waits, `torch.cuda.max_memory_allocated` the peak and
`torch._C._cuda_hasPrimaryContext` the contexts, as on a GPU. So a test runs unchanged on both.
"""

import importlib
import importlib.metadata
import importlib.util
import shutil
import sys
from pathlib import Path

from packaging.version import Version

#: Found without importing torch, which looks for a GPU once, as it is imported.
TORCH = Path(importlib.util.find_spec("torch").origin).parent
TORCH_VERSION = importlib.metadata.version("torch")


def obstacle():
    """Why there can be no pretend device in this Python, if so."""
    if sys.platform != "linux" or not shutil.which("g++"):
        return "the pretend device needs Linux and g++"
    if any((TORCH / "lib" / f"libtorch_{kind}.so").exists() for kind in ("cuda", "hip", "xpu")):
        return f"the pretend device needs a CPU build of torch, and this {TORCH_VERSION} is built for GPUs"
    if Version(TORCH_VERSION) < Version("2.13"):
        return "the pretend device needs torch 2.13 or later"
    return None


def install():
    """Add the devices to this process for good."""
    if is_installed():
        return
    if obstacle():
        raise RuntimeError(obstacle())
    if "torch" in sys.modules:
        raise RuntimeError("the pretend device must be installed before torch is imported")
    for module in ("library", "runtime", "kernels", "attention", "recurrent"):
        importlib.import_module(f"{__name__}.{module}")
    if importlib.util.find_spec("triton"):
        importlib.import_module(f"{__name__}.interpreter")


def is_installed():
    return f"{__name__}.library" in sys.modules


def pytest_load_initial_conftests():
    """As a plugin of pytest. A build for GPUs is left as it is, and without a GPU the tests skip."""
    if not obstacle():
        install()
