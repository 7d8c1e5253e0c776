"""How a running job tells where it is. The default tells no one."""

from typing import NamedTuple

from dsio.pipeline.task import Task
from dsio.store.records import Entry


class Pulse(NamedTuple):
    rows: int = 0
    bytes: int = 0
    rejected: int = 0


class Progress:
    def phase(self, name: str, noun: str = "") -> None:
        """A new phase begins. `tick` counts its `noun`s."""

    def tick(self, count: int) -> None: ...

    def update(self, done: Pulse, fraction: float) -> None:
        """While units run: what they have stored so far, and about how much of the work that is."""

    def warn(self, message: str) -> None: ...


class Meter:
    """Adds up the units of one phase."""

    def __init__(self, progress: Progress, total: int) -> None:
        self._progress, self.total = progress, total
        self._done, self._weight = Pulse(), 0

    def finish(self, task: Task, entry: Entry) -> None:
        self._done = _sum(
            [self._done, Pulse(entry.counts.written, sum(shard.size for shard in entry.shards), entry.counts.rejected)]
        )
        self._weight += task.weight
        self._progress.update(self._done, self._weight / self.total)

    def watch(self, running: list[tuple[Task, Pulse]]) -> None:
        weight = self._weight + sum(min(0.9 * task.weight, pulse.bytes) for task, pulse in running if task.weight > 1)
        self._progress.update(_sum([self._done, *(pulse for _, pulse in running)]), weight / self.total)


def _sum(pulses: list[Pulse]) -> Pulse:
    return Pulse(*map(sum, zip(*pulses, strict=True)))
