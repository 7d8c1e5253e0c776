"""What runs on a Ray worker."""

import os
import queue
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray

from dsio.errors import ClusterError, DsioError, StorageError
from dsio.run.crashes import CrashSearch, CrashTrace, SampleRange
from dsio.run.engines.ray_session import REAL_HOME
from dsio.run.engines.threads import Finished, Running
from dsio.run.progress import Heartbeat
from dsio.run.stage import BoundStage, Task
from dsio.run.without_pandas import hide_pandas
from dsio.table import versions

_HEARTBEAT_SECONDS = 1
_SHARE = "Use an object store, or a path that every node mounts"
_assignments: dict[str, BoundStage] = {}


def _where() -> str:
    return f"node {ray.util.get_node_ip_address()} ({ray.get_runtime_context().get_node_id()[:8]})"


def _assignment(reference: Any) -> BoundStage:
    """Loaded once a worker, so that a map function keeps what it has cached. Nodes that join late are checked here."""
    if reference.hex() not in _assignments:
        if home := os.environ.get(REAL_HOME):
            os.environ["HOME"] = home
        try:
            assignment: BoundStage = ray.get(reference)
        except ray.exceptions.RaySystemError as error:
            cause = str(error).partition("\n")[0]
            raise ClusterError(
                f"{_where()} cannot load the job: {cause}. Install what it lacks, or use dsio submit"
            ) from None
        if home and not assignment.stage.needs_pandas:
            hide_pandas()
        output = assignment.env.output
        try:
            if versions.marker_id(output) != assignment.env.marker:
                raise StorageError("it holds nothing or something else there")
        except StorageError as error:
            advice = f". {_SHARE}" if output.is_local else ""
            raise ClusterError(
                f"{_where()} does not see the output {output} that the driver sees: {error}{advice}"
            ) from None
        _assignments.clear()
        _assignments[reference.hex()] = assignment
    return _assignments[reference.hex()]


def probe(references: list[Any]) -> DsioError | None:
    """What keeps this node from working, if anything."""
    try:
        env = _assignment(references[0]).env
        for file in env.landmarks:
            found = env.source.stat(file.url)
            if found is None or (found.size, found.stamp) != (file.size, file.stamp):
                return ClusterError(f"{_where()} does not see the source {file.url} that the driver sees. {_SHARE}")
    except DsioError as error:
        return error
    return None


def ping() -> None:
    """Only a node that is not frozen answers."""


class CrashTracker:
    """An actor beside the driver. What a worker has told it outlives that worker's crash."""

    def __init__(self) -> None:
        self._pieces: dict[int, SampleRange | None] = {}

    def tell(self, flight: int, piece: SampleRange | None) -> None:
        self._pieces[flight] = piece

    def last_told(self, flight: int) -> SampleRange | None:
        return self._pieces.pop(flight, None)


@dataclass(frozen=True)
class Tracing:
    """For a task that has lost a worker before."""

    search: CrashSearch
    crash_tracker: Any
    flight: int

    def tell(self, piece: SampleRange | None) -> None:
        with suppress(ray.exceptions.RayActorError):  # the work goes on without it
            ray.get(self.crash_tracker.tell.remote(self.flight, piece))


def perform(
    references: list[Any], task: Task[Any], is_retry: bool, tracing: Tracing | None
) -> Iterator[tuple[str, Any]]:
    """Yields a pulse every second, by which the driver tells a frozen worker, and last the result or the error."""
    node = ray.get_runtime_context().get_node_id()
    finished: Finished = queue.SimpleQueue()
    trace = CrashTrace(tracing.search, tracing.tell) if tracing else None
    try:
        assignment = _assignment(references[0])
    except DsioError as error:
        yield node, error
        return
    yield node, Heartbeat()  # before any of the user's code can hold the interpreter's lock
    running = Running(assignment, task, finished, is_retry, trace)
    try:
        while True:
            try:
                _, result = finished.get(timeout=_HEARTBEAT_SECONDS)
                break
            except queue.Empty:
                yield node, running.attempt.heartbeat()
    finally:
        Running.stop({running})
    if isinstance(result, BaseException) and not isinstance(result, DsioError):
        raise result
    yield node, result


class Actor:
    """A worker that only one stage uses."""

    def is_up(self) -> None: ...

    def perform(self, *arguments: Any) -> Iterator[tuple[str, Any]]:
        yield from perform(*arguments)
