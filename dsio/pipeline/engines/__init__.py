"""Where units run. Engines know nothing of sources or formats."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from dsio.options import Options
from dsio.pipeline.engines.threads import Results, ThreadEngine, Watch
from dsio.pipeline.job import Job
from dsio.pipeline.progress import Progress
from dsio.pipeline.task import Task
from dsio.sources.plan import Source

# An embedded Ray takes about 8 s to start and end. Up to these sizes, threads are done before it has paid for that.
_COPIED_BYTES_WORTH_RAY = 8 * 10**9
_DECODED_BYTES_WORTH_RAY = 200 * 10**6


class Engine(Protocol):
    name: str
    nodes: set[str]  # that finished a unit

    def run(self, job: Job, tasks: Iterator[Task], watch: Watch) -> Results:
        """In any order. `tasks` is drawn from only as there is room, and `watch` is shown those that run."""


def cluster_address(options: Options) -> str | None:
    """Inside a Ray job, RAY_ADDRESS is set."""
    return options.address or os.environ.get("RAY_ADDRESS") or None


def choose(source: Source, options: Options, weight: int, units: int) -> str:
    if source.one_pass or options.engine == "local":
        return "local"
    is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    if options.engine == "ray" or is_connected or cluster_address(options):
        return "ray"
    worth = _DECODED_BYTES_WORTH_RAY if options.map or options.check_media else _COPIED_BYTES_WORTH_RAY
    return "ray" if units > 1 and options.workers != 1 and (source.functions or weight > worth) else "local"


def start(name: str, source: Source, options: Options, progress: Progress) -> AbstractContextManager[Engine]:
    if name == "local":
        return nullcontext(ThreadEngine(options.workers, source.one_pass))
    progress.phase("starting Ray")
    from dsio.pipeline.engines.ray_session import ray_engine

    return ray_engine(cluster_address(options), source, options, progress)
