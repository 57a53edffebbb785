"""Loads the native part, which is compiled once for each version of its source and of torch."""

import ctypes
import fcntl
import hashlib
import subprocess
from pathlib import Path

from tests.pretend_cuda import TORCH, TORCH_VERSION

SOURCE = Path(__file__).parent / "native"
CACHE = Path(__file__).parents[2] / "build" / "pretend_cuda"


def compile_to(target):
    flags = ["-std=c++20", "-shared", "-fPIC", "-Wall", "-Werror", "-isystem", TORCH / "include"]
    libraries = [f"-L{TORCH / 'lib'}", "-ltorch_cpu", "-lc10"]
    unfinished = target.with_suffix(".part")
    subprocess.run(["g++", *flags, SOURCE / "library.cpp", *libraries, "-o", unfinished], check=True)
    unfinished.rename(target)


def built():
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCE.iterdir())))
    target = CACHE / f"{TORCH_VERSION}-{digest.hexdigest()[:16]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Tests start side by side.
        if not target.exists():
            compile_to(target)
    return target


ctypes.CDLL(str(TORCH / "lib" / "libtorch_cpu.so"))
native = ctypes.CDLL(str(built()))
native.start()
