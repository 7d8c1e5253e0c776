"""How a running job tells where it is. The default tells no one."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from dsio.storage.parallel import Background

T = TypeVar("T")

_COUNT_OF_LONG_WORK = 10_000


def stall_seconds() -> float:
    """How long a worker or a call may be silent before it is thought stuck."""
    return float(os.environ.get("DSIO_STALL_SECONDS", 30))


class SlowCall(NamedTuple):
    """For the map function to return."""

    seconds: float
    sample: str


class Heartbeat(NamedTuple):
    """What has been stored so far."""

    rows: int = 0
    bytes: int = 0
    rejected: int = 0
    waiting: SlowCall | None = None
    share: float | None = None  # of its task that is done, where that is known better than from `bytes`


class Progress:
    """Is told of phases, counts and warnings."""

    def phase(self, name: str, noun: str = "") -> None:
        """A new phase begins. `tick` counts its `noun`s."""

    def tick(self, count: int) -> None: ...

    def update(self, done: Heartbeat, fraction: float) -> None:
        """While tasks run: what they have stored so far, and about how much of the work that is."""

    def warn(self, message: str) -> None: ...


class Meter:
    """Adds up the tasks of one stage. Each weighs at least 1."""

    def __init__(self, progress: Progress, total: int) -> None:
        self._progress, self._total = progress, total
        self._done, self._weight = Heartbeat(), 0
        self._patience = stall_seconds()

    def finish(self, weight: int, stored: Heartbeat) -> None:
        self._done = _sum([self._done, stored])
        self._weight += max(1, weight)
        self._progress.update(self._done, self._weight / self._total)

    def watch(self, running: list[tuple[int, Heartbeat]]) -> None:
        """Is shown the weight and the pulse of each task that runs."""
        longest = max((heartbeat.waiting for _, heartbeat in running if heartbeat.waiting), default=None)
        if longest and longest.seconds >= self._patience:
            self._progress.warn(f"the map function has not returned for {longest.seconds:.0f} s on {longest.sample}")
            self._patience = 2 * longest.seconds  # or a function that is merely slow would fill the log
        begun = sum(
            min(0.9 * weight, it.bytes) if it.share is None else min(0.99, it.share) * weight for weight, it in running
        )
        self._progress.update(
            _sum([self._done, *(heartbeat for _, heartbeat in running)]), (self._weight + begun) / self._total
        )


def _sum(heartbeats: list[Heartbeat]) -> Heartbeat:
    return Heartbeat(
        sum(it.rows for it in heartbeats), sum(it.bytes for it in heartbeats), sum(it.rejected for it in heartbeats)
    )


@contextmanager
def during(work: Callable[[Callable[[int], None]], T], tick: Callable[[int], None]) -> Iterator[Future[T]]:
    """Runs `work` on a thread. The block is entered once that is done, or has ticked enough to be long; and ends it."""
    is_known, has_left, total = threading.Event(), threading.Event(), 0

    def counted(count: int) -> None:
        nonlocal total
        if has_left.is_set():
            raise CancelledError
        tick(count)
        total += count
        if total >= _COUNT_OF_LONG_WORK:
            is_known.set()

    running = Background(work, counted)
    running.add_done_callback(lambda _: is_known.set())
    try:
        is_known.wait()
        yield running
    finally:
        has_left.set()
