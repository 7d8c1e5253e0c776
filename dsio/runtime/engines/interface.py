"""Defines the interface that the thread, process and Ray engines share."""

from collections.abc import Callable, Generator, Iterator
from typing import Any, Protocol

from dsio.runtime.progress import Heartbeat
from dsio.runtime.stage import BoundStage, Task, TaskOutcome

Watch = Callable[[list[tuple[int, Heartbeat]]], None]  # takes the weight and the heartbeat of each running task
Results = Generator[tuple[Task[Any], TaskOutcome], None, None]


class Engine(Protocol):
    """Runs the tasks of a stage in parallel."""

    def run(self, bound: BoundStage, tasks: Iterator[Task[Any]], watch: Watch) -> Results:
        """Yield each task with its outcome, in any order. Draw from `tasks` lazily, and call `watch` periodically."""


class EngineGaveUp(Exception):
    """Asks for another engine to finish the stage. `unfinished` are the tasks that were drawn and have no result."""

    def __init__(self, unfinished: list[Task[Any]], lost_worker: bool) -> None:
        self.unfinished, self.lost_worker = unfinished, lost_worker
