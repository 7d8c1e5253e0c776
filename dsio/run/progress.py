"""How a running job tells where it is. The default tells no one."""

from typing import NamedTuple


class Pulse(NamedTuple):
    """What has been stored so far."""

    rows: int = 0
    bytes: int = 0
    rejected: int = 0


class Progress:
    """Is told of phases, counts and warnings."""

    def phase(self, name: str, noun: str = "") -> None:
        """A new phase begins. `tick` counts its `noun`s."""

    def tick(self, count: int) -> None: ...

    def update(self, done: Pulse, fraction: float) -> None:
        """While tasks run: what they have stored so far, and about how much of the work that is."""

    def warn(self, message: str) -> None: ...


class Meter:
    """Adds up the tasks of one stage. Each weighs at least 1."""

    def __init__(self, progress: Progress, total: int) -> None:
        self._progress, self._total = progress, total
        self._done, self._weight = Pulse(), 0

    def finish(self, weight: int, stored: Pulse) -> None:
        self._done = _sum([self._done, stored])
        self._weight += max(1, weight)
        self._progress.update(self._done, self._weight / self._total)

    def watch(self, running: list[tuple[int, Pulse]]) -> None:
        """Is shown the weight and the pulse of each task that runs."""
        begun = sum(min(0.9 * weight, pulse.bytes) for weight, pulse in running)
        self._progress.update(
            _sum([self._done, *(pulse for _, pulse in running)]), (self._weight + begun) / self._total
        )


def _sum(pulses: list[Pulse]) -> Pulse:
    return Pulse(*map(sum, zip(*pulses, strict=True)))
