"""What runs on a Ray worker."""

import os
import queue
from collections.abc import Iterator
from typing import Any

import ray

from dsio.errors import ClusterError, DsioError, StorageError
from dsio.pipeline.engines.ray_session import REAL_HOME
from dsio.pipeline.engines.threads import Finished, Running
from dsio.pipeline.job import Job
from dsio.pipeline.task import Task
from dsio.pipeline.without_pandas import hide_pandas
from dsio.sources.plan import Input
from dsio.storage import Storage
from dsio.store import layout

_PULSE_SECONDS = 1
_SHARE = "Use an object store, or a path that every node mounts"
_jobs: dict[str, Job] = {}


def _where() -> str:
    return f"node {ray.util.get_node_ip_address()} ({ray.get_runtime_context().get_node_id()[:8]})"


def _job(reference: Any) -> Job:
    """Loaded once a worker, so that a map function keeps what it has cached. Nodes that join late are checked here."""
    if reference.hex() not in _jobs:
        if home := os.environ.get(REAL_HOME):
            os.environ["HOME"] = home
        try:
            job: Job = ray.get(reference)
        except ray.exceptions.RaySystemError as error:
            cause = str(error).partition("\n")[0]
            raise ClusterError(
                f"{_where()} cannot load the job: {cause}. Install what it lacks, or use dsio submit"
            ) from None
        if home and not job.from_python:
            hide_pandas(job.options)
        assert job.output
        try:
            if job.output.read(layout.MARKER) != job.marker:
                raise StorageError("it holds something else there")
        except StorageError as error:
            advice = f". {_SHARE}" if job.output.is_local else ""
            raise ClusterError(
                f"{_where()} does not see the output {job.output} that the driver sees: {error}{advice}"
            ) from None
        _jobs.clear()
        _jobs[reference.hex()] = job
    return _jobs[reference.hex()]


def probe(references: list[Any], inputs: list[Input]) -> DsioError | None:
    try:
        storage = Storage(_job(references[0]).options.source_options)
        for url, size, stamp in inputs:
            found = storage.stat(url)
            if found is None or (found.size, found.stamp) != (size, stamp):
                return ClusterError(f"{_where()} does not see the source {url} that the driver sees. {_SHARE}")
    except DsioError as error:
        return error
    return None


def convert(references: list[Any], task: Task) -> Iterator[tuple[str, Any]]:
    """Yields a pulse every second, by which the driver tells a frozen worker, and last the outcome or the error."""
    node = ray.get_runtime_context().get_node_id()
    finished: Finished = queue.SimpleQueue()
    try:
        unit = Running(_job(references[0]), task, finished)
    except DsioError as error:
        yield node, error
        return
    try:
        while True:
            try:
                _, result = finished.get(timeout=_PULSE_SECONDS)
                break
            except queue.Empty:
                yield node, unit.run.pulse
    finally:
        Running.stop({unit})
    if isinstance(result, BaseException) and not isinstance(result, DsioError):
        raise result
    yield node, result
