"""Gives `torch.cuda` the functions that it finds in `torch._C` in a CUDA build, so that its own code runs."""

import functools
import types

import torch

from tests.pretend_cuda.library import native

PROPERTIES = types.SimpleNamespace(
    name="Pretend GPU",
    major=8,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=108,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    shared_memory_per_block_optin=163 << 10,
    L2_cache_size=40 << 20,
    memory_clock_rate=1_215_000,
    memory_bus_width=5120,
    warp_size=32,
    gcnArchName="",
)


def set_device(device):
    if not 0 <= device < native.device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    torch.cuda.init()
    native.move_to_device(device, True)


def exchange_device(device, opens_context=True):
    if device < 0:
        return -1
    before = native.get_device()
    native.move_to_device(device, opens_context and device != before)
    return before


def initialise():
    torch.cuda.default_generators = GENERATORS


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing, blocking=blocking, interprocess=interprocess)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda" if device is None else device), priority=priority)


def new_storage(cls, *args, device=None, **kwargs):
    """Copying and loading tensors make these, and a CPU build does not know the device."""
    if device is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, device=device, **kwargs)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()


def stream_identity(device):
    stream = torch.accelerator.current_stream(device)
    return stream.stream_id, stream.device_index, stream.device_type


for name, function in {
    "init": initialise,
    "getDeviceCount": native.device_count,
    "getDevice": native.get_device,
    "setDevice": set_device,
    "hasPrimaryContext": lambda device: bool(native.context_is_open(device)),
    "getArchFlags": lambda: "sm_80",
    "getCurrentStream": stream_identity,
    "getDefaultStream": stream_identity,
    "setStream": lambda **_: None,
    "getCurrentRawStream": lambda device: 0,
    "synchronize": torch.accelerator.synchronize,
    "get_sync_debug_mode": native.get_sync_debug_mode,
    "set_sync_debug_mode": native.set_sync_debug_mode,
    "get_cudnn_benchmark_limit": lambda: 10,
    "set_cudnn_benchmark_limit": lambda limit: None,
    "emptyCache": lambda: None,
    "memoryStats": torch._C._accelerator_getDeviceStats,
    "resetPeakMemoryStats": torch._C._accelerator_resetPeakStats,
}.items():
    setattr(torch._C, f"_cuda_{name}", functools.partial(function))  # Dynamo hashes these, which ctypes refuses.

# These were looked up when torch was imported.
torch.cuda._cudart = types.SimpleNamespace()
torch.cuda._is_in_bad_fork = lambda: bool(native.in_bad_fork())
torch.cuda._exchange_device = exchange_device
torch.cuda._maybe_exchange_device = lambda device: exchange_device(device, opens_context=False)
torch.cuda._get_device_properties = lambda device: PROPERTIES
torch.cuda._device_count_nvml = torch._C._cuda_getDeviceCount
torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
torch.cuda.Event, torch.cuda.Stream = Event, Stream
torch.UntypedStorage.__new__ = new_storage
torch.distributed.Backend.default_device_backend_map["cuda"] = "gloo"
torch.distributed.Logger.set_runtime_stats_and_log = lambda logger: None  # DDP has no timer for CUDA here.

GENERATORS = tuple(torch.Generator(f"cuda:{device}") for device in range(native.device_count()))
