"""Where tasks run. An engine maps one function over tasks, and knows nothing else."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

from dsio.run.engines import ray_session
from dsio.run.engines.threads import Results, ThreadEngine, Watch, cores
from dsio.run.progress import Progress
from dsio.run.stage import BoundStage, Stage, Task

# An embedded Ray takes about 8 s to start and end. Up to this size, a job is done before that has paid.
_BYTES_WORTH_RAY = 8 * 10**9


class Engine(Protocol):
    """Threads of this process, or Ray."""

    name: str
    nodes: set[str]  # that finished a task

    def run(self, assignment: BoundStage, tasks: Iterator[Task[Any]], watch: Watch) -> Results:
        """In any order. `tasks` is drawn from only as there is room, and `watch` is shown those that run."""


@dataclass(frozen=True)
class EngineChoice:
    """What the user has asked for."""

    engine: str = "auto"
    address: str | None = None
    workers: int | None = None

    @property
    def _cluster(self) -> str | None:
        """Inside a Ray job, RAY_ADDRESS is set."""
        return self.address or os.environ.get("RAY_ADDRESS") or None

    @property
    def is_surely_ray(self) -> bool:
        """Whatever the job turns out to be."""
        return self.engine == "ray" or (self.engine == "auto" and self._cluster is not None)

    def name_for(self, stage: Stage[Any, Any], weight: int, tasks: int) -> str:
        """The engine for a stage with this much to do."""
        if self.engine == "local":
            return "local"
        is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        if self.is_surely_ray or stage.insists or is_connected:
            return "ray"
        return "ray" if tasks > 1 and self.workers != 1 and weight > _BYTES_WORTH_RAY else "local"

    def process_count(self, stage: Stage[Any, Any], weight: int, tasks: int) -> int:
        """For a stage on the local engine: how many processes take the place of its threads. Under 2 is none."""
        is_worth_it = self.engine == "auto" and weight > stage.bytes_worth_processes and not stage.is_one_pass
        return min(tasks, self.workers or cores()) if is_worth_it else 0

    def start(self, name: str, stack: ExitStack, progress: Progress) -> Engine:
        """It ends with the `stack`."""
        if name == "local":
            return ThreadEngine(self.workers)
        progress.phase("starting Ray")
        is_embedded = ray_session.connect(stack, self._cluster, self.workers, for_one_job=True)
        from dsio.run.engines.ray_tasks import RayEngine  # Ray reads its settings when it is imported

        return RayEngine(self.workers, is_embedded, progress)
