"""Chooses where a stage's tasks run: on threads, in local processes or on Ray."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from dsio.options.engine import EngineOptions
from dsio.runtime.engines import ray_session
from dsio.runtime.engines.interface import Engine, EngineGaveUp, Results, Watch
from dsio.runtime.engines.threads import core_count, run_on_threads
from dsio.runtime.progress import Progress
from dsio.runtime.stage import BoundStage, Stage, Task

if TYPE_CHECKING:
    from dsio.runtime.engines.ray_tasks import RayEngine

_MIN_BYTES_FOR_RAY = 8 * 10**9  # an embedded Ray takes seconds to start, which a smaller job does not win back


class EngineChooser:
    """Runs each stage on the engine that suits it. Once started, Ray runs all later stages, until `stack` closes."""

    def __init__(self, choice: EngineOptions, stack: ExitStack, progress: Progress) -> None:
        self._choice, self._stack, self._progress = choice, stack, progress
        self._address = choice.address or os.environ.get("RAY_ADDRESS") or None  # Ray sets the variable inside a job
        self._ray: RayEngine | None = None
        self._has_run = False

    @property
    def name(self) -> str:
        """Returns the engine's name for the report, where both threads and processes count as "local"."""
        return "ray" if self._ray else "local"

    @property
    def node_count(self) -> int:
        """Returns how many machines have finished a task."""
        return len(self._ray.nodes) if self._ray else int(self._has_run)

    def name_for(self, stage: Stage[Any, Any], weights: list[int]) -> str:
        """Predict whether a stage with these task weights would run on "ray" or "local", without starting anything."""
        return "ray" if self._uses_ray(stage, weights) else "local"

    def _uses_ray(self, stage: Stage[Any, Any], weights: list[int]) -> bool:
        if self._ray or self._choice.engine != "auto":
            return bool(self._ray) or self._choice.engine == "ray"
        if self._address or stage.requires_resources or ray_session.is_connected():
            return True
        return len(weights) > 1 and self._choice.workers != 1 and sum(weights) > _MIN_BYTES_FOR_RAY

    def run(self, bound: BoundStage, tasks: Iterator[Task[Any]], weights: list[int], watch: Watch) -> Results:
        """Run tasks on a suitable engine, and yield each with its outcome. If processes fail, Ray or threads finish."""
        engine, self._has_run = self._choose(bound.stage, weights), True
        self._progress.phase(bound.stage.phase)
        try:
            yield from engine(bound, tasks, watch)
            return
        except EngineGaveUp as failure:
            unfinished, lost_worker = failure.unfinished, failure.lost_worker
        engine = partial(run_on_threads, workers=self._choice.workers)
        if lost_worker:
            self._progress.warn("a worker has crashed or fallen silent; the job goes on with Ray, which finds out why")
            engine = self._start_ray()
            self._progress.phase(bound.stage.phase)
        with closing(engine(bound, chain(unfinished, tasks), watch)) as results:
            for task, outcome in results:
                yield task, outcome._replace(was_retried=True) if unfinished else outcome

    def _choose(self, stage: Stage[Any, Any], weights: list[int]) -> Engine:
        if self._uses_ray(stage, weights):
            return self._ray.run if self._ray else self._start_ray()
        count = min(len(weights), self._choice.workers or core_count())
        may_use_processes = self._choice.engine == "auto" and not stage.is_one_pass
        if may_use_processes and count > 1 and sum(weights) > stage.min_bytes_for_processes:
            from dsio.runtime.engines.processes import run_in_processes

            return partial(run_in_processes, count=count)
        return partial(run_on_threads, workers=self._choice.workers)

    def _start_ray(self) -> Engine:
        self._progress.phase("starting Ray")
        is_embedded = ray_session.connect(self._stack, self._address, self._choice.workers, for_one_job=True)
        from dsio.runtime.engines.ray_tasks import RayEngine  # only now, because Ray reads its settings on import

        self._ray = RayEngine(self._choice.workers, is_embedded, self._progress)
        return self._ray.run
