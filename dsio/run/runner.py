"""Running a run's stages: each gets an engine, checkpoints and progress from here."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any, TypeVar, cast

import msgspec

from dsio.run.checkpoints import Checkpoints
from dsio.run.engines import Engine, EngineChoice
from dsio.run.engines.threads import Results, Watch
from dsio.run.progress import Heartbeat, Meter, Progress
from dsio.run.stage import BoundStage, Stage, Task, WorkerEnv, WriteResult
from dsio.storage import Folder
from dsio.table.files import whole_groups
from dsio.table.records import StoredFile

W = TypeVar("W")
R = TypeVar("R")


class Runner:
    """It writes nothing, and starts no engine, until a stage has a task or `start` is called.

    Leaving `stack` ends the engine.
    """

    def __init__(
        self,
        checkpoints: Checkpoints,
        env: Callable[[], WorkerEnv],
        choice: EngineChoice,
        stack: ExitStack,
        progress: Progress,
    ) -> None:
        self.checkpoints, self.progress = checkpoints, progress
        self._make_env, self._choice, self._stack = env, choice, stack
        self._env: WorkerEnv | None = None
        self._results: dict[str, Any] = {}  # of this run, in case another writer commits first
        self._trusts_earlier_runs = True
        self.engine: Engine | None = None
        self.was_retried = False
        self.executed = 0  # tasks

    def start(self) -> WorkerEnv:
        """Claim the output, and begin the run's folder."""
        env = self.env()
        self.checkpoints.start()
        return env

    def env(self) -> WorkerEnv:
        self._env = self._env or self._make_env()
        return self._env

    @property
    def result_count(self) -> int:
        """Of the tasks that wrote files."""
        return len(self._results)

    def written_files(self) -> set[StoredFile]:
        """Of all results, whether or not they came to be used."""
        return {file for result in self._results.values() for file in result.files()}

    def forget(self, removed: set[str], folder: Folder) -> None:
        """No result that has one of these files counts as finished, and no earlier run is trusted any more."""
        if not removed:
            return
        self._trusts_earlier_runs = False
        results = {key: it for key, it in self._results.items() if removed.isdisjoint(f.name for f in it.files())}
        are_whole = whole_groups(folder, [(it.fragments, it.other_files()) for it in results.values()])
        self._results = {key: it for (key, it), is_whole in zip(results.items(), are_whole, strict=True) if is_whole}

    def forget_missing(self, folder: Folder) -> None:
        """Forget the results whose files are gone, as they are after another writer's delete."""
        names = {file.name for file in self.written_files()}
        self.forget(names - folder.stat_all(names).keys(), folder)

    def earlier_partial(self, key: str) -> str | None:
        """The note of how far an earlier run came with this task."""
        return self.checkpoints.earlier_partial(key) if self._trusts_earlier_runs else None

    def finished(self, stage: Stage[W, R], keys: list[str]) -> dict[str, R]:
        """The results that this run, or an earlier one of its job, has for these tasks."""
        found = {key: self._results[key] for key in keys if key in self._results}
        if stage.checkpoint_type and self._trusts_earlier_runs:
            self.progress.phase("checking finished work")
            earlier = self.checkpoints.earlier_results([key for key in keys if key not in found], stage.checkpoint_type)
            self._results |= earlier
            found |= earlier
        return found

    def execute(
        self, stage: Stage[W, R], tasks: Iterable[Task[W]], weights: list[int]
    ) -> Generator[tuple[Task[W], R], None, None]:
        """In any order. `tasks` is drawn from only as there is room; `weights` are theirs."""
        if not weights:
            return
        assignment = BoundStage(stage, self.start() if stage.checkpoint_type else self.env())
        meter = Meter(self.progress, sum(max(1, weight) for weight in weights))
        name = self._choice.name_for(stage, sum(weights), len(weights))
        if self.engine is None or (name, self.engine.name) == ("ray", "local"):
            self.engine = self._choice.start(name, self._stack, self.progress)
        if stage.checkpoint_type:
            tasks = (msgspec.structs.replace(task, checkpoint=self.checkpoints.new_name(task.key)) for task in tasks)
        self.progress.phase(stage.phase)
        with closing(self._run(self.engine, assignment, iter(tasks), meter.watch, weights)) as results:
            for task, (result, was_retried) in results:
                self.was_retried |= was_retried
                self.executed += 1
                if isinstance(result, WriteResult):
                    result = self._results[task.key] = result.shared()
                meter.finish(
                    task.weight, result.heartbeat() if isinstance(result, WriteResult) else Heartbeat(bytes=task.weight)
                )
                yield task, cast(R, result)

    def _run(
        self, engine: Engine, assignment: BoundStage, tasks: Iterator[Task[W]], watch: Watch, weights: list[int]
    ) -> Results:
        count = self._choice.process_count(assignment.stage, sum(weights), len(weights))
        if engine.name == "local" and count > 1:
            from dsio.run.engines.processes import Processes

            processes = Processes(count)
            yield from processes.run(assignment, tasks, watch)
            tasks = itertools.chain(processes.unfinished, tasks)
            self.was_retried |= bool(processes.unfinished)
            if processes.has_lost_one:
                self.progress.warn(
                    "a worker has crashed or fallen silent; the job goes on with Ray, which finds out why"
                )
                self.engine = engine = self._choice.start("ray", self._stack, self.progress)
                self.progress.phase(assignment.stage.phase)
        yield from engine.run(assignment, tasks, watch)

    def complete(self, stage: Stage[W, R], tasks: list[Task[W]]) -> list[R]:
        """The results of all these tasks, in their order. Only those that are not finished are run."""
        results = self.finished(stage, [task.key for task in tasks])
        left = [task for task in tasks if task.key not in results]
        for task, result in self.execute(stage, left, [task.weight for task in left]):
            results[task.key] = result
        return [results[task.key] for task in tasks]
