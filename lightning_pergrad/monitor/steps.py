"""The measured steps, from their commit until the running statistics have taken them in."""

import dataclasses
from collections import deque
from concurrent.futures import Future

import torch

from lightning_pergrad.backward.options import Reduction
from lightning_pergrad.monitor.assembly import Assembler, Commit
from lightning_pergrad.monitor.guard import MEASURE, Guard
from lightning_pergrad.monitor.measurement import LocalMeasurement, Measurement, on_host
from lightning_pergrad.monitor.ranks import Ranks
from lightning_pergrad.tracking.host_stats import SKETCHES, HostStats

#: However rarely the Trainer logs, a report is due once this many bytes or steps wait for one.
_WAITING_BYTES, _WAITING_STEPS = 64 << 20, 1024


class StepQueue:
    """Adding a step waits neither for the device nor for the other ranks. Reading one may wait for both."""

    def __init__(self, ranks: Ranks, guard: Guard, reduction: Reduction) -> None:
        self._ranks, self._guard, self._assembler = ranks, guard, Assembler(ranks, reduction)
        self._futures: deque[Future[list[Measurement]]] = deque()
        self._unread: list[Measurement] = []
        self._last: Measurement | None = None
        self._by_optimizer: dict[int, Measurement] = {}
        self._waiting_bytes = self._waiting_steps = 0

    @property
    def last(self) -> Measurement | None:
        self._receive()
        return self._last

    @property
    def by_optimizer(self) -> dict[int, Measurement]:
        self._receive()
        return dict(self._by_optimizer)

    @property
    def overdue(self) -> bool:
        """Ranks must agree on this, so with several only the steps count."""
        return self._waiting_steps >= _WAITING_STEPS or (
            self._ranks.count == 1 and self._waiting_bytes > _WAITING_BYTES
        )

    def add(self, commit: Commit) -> None:
        """Collective."""
        steps = {key: step.without_batches() for key, step in commit.steps.items()}
        results = [part.result for step in steps.values() for part in step.parts]
        self._waiting_bytes += sum(result.sq_norms.nbytes + result.size * SKETCHES.itemsize for result in results)
        self._waiting_steps += 1
        first = next(iter(commit.index.tensors.values()))
        dtype = torch.float64 if any(result.sq_norms.dtype == torch.float64 for result in results) else torch.float32
        if self._ranks.count == 1:
            self._last = None if commit.no_variance is not None and not results else self._last
            for key, step in steps.items():
                if step.parts:
                    own = dataclasses.replace(commit, steps={key: step})
                    self._keep(key[0], LocalMeasurement(own, self._assembler, first.device, dtype))
            return
        sent = {key: step.sent_to_host() for key, step in steps.items()}

        def job() -> list[Measurement]:
            for device, event in (item for _, events in sent.values() for item in events.items()):
                torch.accelerator.set_device_index(device)  # A new thread is on GPU 0, and would open a context there.
                event.synchronize()
            copy = dataclasses.replace(commit, steps={key: step for key, (step, _) in sent.items()})
            return [Measurement(stats, first.device, dtype) for stats in self._assembler.assemble(copy)]

        self._futures.append(self._ranks.submit(job))

    def _keep(self, optimizer: int, measurement: Measurement) -> None:
        self._last = self._by_optimizer[optimizer] = measurement
        self._unread.append(measurement)

    def _receive(self, timeout: float | None = None) -> None:
        while self._futures:
            with self._guard(MEASURE, self._futures.clear if timeout else None):
                for measurement in self._futures.popleft().result(timeout):
                    self._keep(on_host(measurement).optimizer, measurement)

    def drain(self, timeout: float | None = None) -> list[HostStats]:
        """The steps since the last call. A rank that must stop alone gives the others a `timeout`."""
        self._receive(timeout)
        unread, self._unread, found = self._unread, [], []
        for measurement in unread:
            with self._guard(MEASURE):
                found.append(on_host(measurement))
        return [stats for stats in found if len(stats.positions)]

    def reported(self) -> None:
        self._waiting_bytes = self._waiting_steps = 0
