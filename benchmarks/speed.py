"""The time and peak memory of a whole step that also yields per-example norms, as ratios to the plain step's.

python -m benchmarks.speed
"""

import argparse
import json
import logging
import os
import resource
import subprocess
import sys
import warnings

import torch

from benchmarks import trial
from benchmarks.contenders import LOOPS
from benchmarks.images import print_table
from benchmarks.workloads import SCALING, WORKLOADS

# The allocator then keeps freed memory, as a GPU's does. Page faults would otherwise swamp the timings.
CACHING = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
DEFAULT = ["capture", "callback", *list(LOOPS)[1:]]


def in_this_process(options):
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    if options.device == "cpu":
        resource.setrlimit(resource.RLIMIT_DATA, (options.cap << 30,) * 2)
    build = (WORKLOADS | SCALING)[options.workloads[0]]
    try:
        result = trial.run(build, options.contenders[0], options.device, options.precision, options.seconds)
    except Exception as error:
        memory = "allocate memory" in str(error) or isinstance(error, MemoryError | torch.OutOfMemoryError)
        result = {"failure": "out of memory" if memory else f"{type(error).__name__}: {str(error).splitlines()[0]:.90}"}
    print(f"\n{json.dumps(result)}")
    trial.leave()


def in_its_own_process(workload, contender):
    command = [
        sys.executable,
        "-m",
        "benchmarks.speed",
        *sys.argv[1:],
        "--workloads",
        workload,
        "--contenders",
        contender,
    ]
    done = subprocess.run([*command, "--here"], env=os.environ | CACHING, capture_output=True, text=True)
    result = (
        {"failure": f"exit status {done.returncode}"} if done.returncode else json.loads(done.stdout.splitlines()[-1])
    )
    print(f"{workload}, {contender}: {cell(result)}", file=sys.stderr, flush=True)
    return result


def cell(result):
    if "failure" in result:
        return f"failed ({result['failure']})"
    return "{:.3f} ({:.2f}–{:.2f}), {:.2f}".format(*result["time"], result["memory"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--precision", default="32-true", choices=list(trial.DTYPES))
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=[*WORKLOADS, *SCALING])
    parser.add_argument("--contenders", nargs="+", default=DEFAULT, choices=[*LOOPS, *trial.TRAINERS])
    parser.add_argument("--seconds", type=float, default=15, help="the least time spent on each trial")
    parser.add_argument("--cap", type=int, default=18, help="the most memory that a trial may take on a CPU, in GiB")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    if options.here:
        in_this_process(options)
    rows = []
    for workload in options.workloads:
        results = [in_its_own_process(workload, contender) for contender in options.contenders]
        costs = (f"{1000 * r['seconds']:.0f} ms, {r['bytes'] / 2**20:.0f} MiB" for r in results if "failure" not in r)
        rows.append([workload, next(costs, ""), *map(cell, results)])
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"torch {torch.__version__}, {hardware}, {options.precision}. Time (quartiles), peak memory.\n")
    print_table(["workload", "plain step", *options.contenders], rows)


if __name__ == "__main__":
    main()
