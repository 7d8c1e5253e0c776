"""Reports the progress of a run."""

import os
from typing import NamedTuple


def stall_seconds() -> float:
    """Return how long a worker or a map call may be silent before it counts as stalled."""
    return float(os.environ.get("DSIO_STALL_SECONDS", 30))


class SlowCall(NamedTuple):
    """Says how long the current call of the map function has taken, and on which sample."""

    seconds: float
    sample: str


class Heartbeat(NamedTuple):
    """Says how much a task has stored so far."""

    rows: int = 0
    bytes: int = 0
    rejected: int = 0
    waiting: SlowCall | None = None
    share: float | None = None  # the fraction of the task that is done, if `bytes` is a poor measure of it


class Progress:
    """Receives a run's phases, counts and warnings. This base class ignores them."""

    def phase(self, name: str, noun: str = "") -> None:
        """Begin a new phase, in which `tick` counts things called `noun`."""

    def tick(self, count: int) -> None: ...

    def update(self, done: Heartbeat, fraction: float) -> None:
        """Show what the tasks have stored so far, and roughly which fraction of the work that is."""

    def warn(self, message: str) -> None: ...


class Meter:
    """Sums the progress of a stage's tasks. `total` is the sum of their weights, each counted as at least 1."""

    def __init__(self, progress: Progress, total: int) -> None:
        self._progress, self._total = progress, total
        self._done, self._weight = Heartbeat(), 0
        self._warn_after = stall_seconds()

    def finish(self, weight: int, stored: Heartbeat) -> None:
        self._done = _sum([self._done, stored])
        self._weight += max(1, weight)
        self._progress.update(self._done, self._weight / self._total)

    def watch(self, running: list[tuple[int, Heartbeat]]) -> None:
        """Update the progress from the weight and heartbeat of each running task, and warn of a stalled map call."""
        longest = max((heartbeat.waiting for _, heartbeat in running if heartbeat.waiting), default=None)
        if longest and longest.seconds >= self._warn_after:
            self._progress.warn(f"the map function has not returned for {longest.seconds:.0f} s on {longest.sample}")
            self._warn_after = 2 * longest.seconds  # back off, so that a slow function does not fill the log
        begun = sum(
            min(0.9 * weight, beat.bytes) if beat.share is None else min(0.99, beat.share) * weight
            for weight, beat in running
        )
        stored = _sum([self._done, *(beat for _, beat in running)])
        self._progress.update(stored, (self._weight + begun) / self._total)


def _sum(heartbeats: list[Heartbeat]) -> Heartbeat:
    rows, size, rejected, *_ = zip(*heartbeats, strict=True)
    return Heartbeat(sum(rows), sum(size), sum(rejected))
