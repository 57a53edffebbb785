"""Talking to the other ranks, without stalling the device or leaving a rank waiting for one that has failed."""

import contextlib
import datetime
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch.distributed as dist

from lightning_pergrad.base.reasons import first_line

T = TypeVar("T")
#: Ranks that train together are never this far apart.
_TIMEOUT = datetime.timedelta(minutes=5)


class Ranks:
    """All processes of the default group, or this one `alone`.

    Exchanges run in order on a thread of their own, over a gloo group of our own. A rank on which anything goes wrong
    closes that group, which ends the others' waiting at once, and from then on each measures by itself.
    """

    def __init__(self, alone: bool) -> None:
        together = not alone and dist.is_available() and dist.is_initialized()
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if together else (0, 1)
        #: Why the ranks no longer talk, if they did at first.
        self.parted: str | None = None
        self._group = _connect() if self.count > 1 else None
        self.has_thread = self._group is not None
        self._thread = ThreadPoolExecutor(1, "pergrad") if self.has_thread else None

    @property
    def together(self) -> bool:
        return self.count > 1 and self.parted is None

    def submit(self, job: Callable[[], T]) -> "Future[T]":
        """Run `job`, which may call `all_gather_object`, after those before it. All ranks must submit the same."""
        if self._thread is not None:
            return self._thread.submit(self._run, job)
        future: Future[T] = Future()
        try:
            future.set_result(self._run(job))
        except Exception as error:
            future.set_exception(error)
        return future

    def _run(self, job: Callable[[], T]) -> T:
        try:
            return job()
        except Exception as error:
            self._disconnect(first_line(error))
            raise

    def exchange(self, topic: str, message: T) -> dict[int, T]:
        """Every rank's message, once all earlier jobs are done."""
        return self.submit(lambda: self.all_gather_object(topic, message)).result()

    def all_gather_object(self, topic: str, message: T) -> dict[int, T]:
        """Within a job, each rank's message on `topic`. Once the ranks have parted, only this one's."""
        if self.together:
            try:
                received: list[Any] = [None] * self.count
                dist.all_gather_object(received, (topic, message), group=self._group)
                if all(theirs == topic for theirs, _ in received):
                    return {rank: theirs for rank, (_, theirs) in enumerate(received)}
                why = "they are at different steps"
            except Exception as error:
                why = first_line(error)
            self._disconnect(why)
        return {self.rank: message}

    def part(self, why: str) -> None:
        """Stop talking, after the jobs that were submitted."""
        if self.together:
            self.submit(lambda: self._disconnect(why))

    def close(self, wait: bool) -> None:
        """Disconnect permanently. Only `wait` for the jobs if the other ranks have submitted them too."""
        self.part("the run has ended")
        thread, self._thread = self._thread, None
        if thread is not None:
            thread.shutdown(wait)

    def _disconnect(self, why: str) -> None:
        group, self._group = self._group, None
        if self.count > 1:
            self.parted = self.parted or why
        if group is not None:
            with contextlib.suppress(Exception):  # It is gone already if the default group is.
                dist.destroy_process_group(group)


def _connect() -> Any:
    """A new gloo group, or `None` on every rank if any cannot have one. The default group then serves, and waits."""

    def on_all_ranks(make: Callable[[], Any]) -> Any:
        made, outcomes = None, [False] * dist.get_world_size()
        with contextlib.suppress(Exception):
            made = make()
        dist.all_gather_object(outcomes, made is not None)
        return made if all(outcomes) else None

    # A rank that fails to open a socket does so at once, and the others would wait for it until the timeout.
    if not on_all_ranks(lambda: dist.ProcessGroupGloo(dist.HashStore(), 0, 1, _TIMEOUT)):  # type: ignore[attr-defined]
        return None
    return on_all_ranks(lambda: dist.new_group(backend="gloo", timeout=_TIMEOUT))
