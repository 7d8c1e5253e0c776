"""Tasks in processes of this machine, for work that holds the interpreter's lock. They start far sooner than Ray.

They are not forks, since the caller may have threads or a GPU. They outlast nothing: after a crash or a silence they
stop, and leave the rest to Ray, which can find the sample.
"""

import os
import pickle
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle

from dsio import user_code
from dsio.run.engines.threads import SECONDS_TO_TIDY_UP, WATCH_SECONDS, Results, Watch
from dsio.run.progress import Heartbeat, stall_seconds
from dsio.run.stage import BoundStage, Task

_START = "import sys; sys.path[:] = sys.argv[2:]; from dsio.run.engines.process_worker import serve; serve()"
_STANDARD_ERROR = 2


@dataclass
class _Worker:
    process: subprocess.Popen[bytes]
    line: Connection
    task: Task[Any] | None = None
    heartbeat: Heartbeat | None = None  # until it has begun a task
    heard: float = 0

    @staticmethod
    def start() -> "_Worker":
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR,  # what a map prints is no result
                env={"OMP_NUM_THREADS": "1"} | dict(os.environ),
                start_new_session=True,  # Ctrl-C is for the driver, which stops them in order
            )
        return _Worker(process, Connection(ours.detach()))

    def send(self, data: bytes) -> None:
        with suppress(OSError):  # that it has ended shows when it is listened to
            self.line.send_bytes(data)


class Processes:
    """For one stage. `unfinished` are the tasks that it drew and did not finish."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._workers: list[_Worker] = []
        self.unfinished: list[Task[Any]] = []
        self.has_lost_one = False

    def run(self, assignment: BoundStage, tasks: Iterator[Task[Any]], watch: Watch) -> Results:
        """Like an engine's. It does nothing with a stage that cannot be sent to another process."""
        try:
            self._workers = [_Worker.start() for _ in range(self._count)]
            packed = _packed(assignment)
            for worker in self._workers if packed else ():
                worker.send(packed)
            if packed:
                yield from self._serve(tasks, watch)
        finally:
            self.unfinished = [worker.task for worker in self._workers if worker.task]
            self._end()

    def _give_task(self, worker: _Worker, tasks: Iterator[Task[Any]]) -> None:
        worker.task, worker.heard = next(tasks, None), time.monotonic()
        if worker.task:
            worker.heartbeat = Heartbeat()
            worker.send(cloudpickle.dumps(worker.task))

    def _serve(self, tasks: Iterator[Task[Any]], watch: Watch) -> Results:
        active = {worker.line: worker for worker in self._workers}
        while active and not self.has_lost_one:
            for worker in [active[line] for line in wait(active, WATCH_SECONDS) if isinstance(line, Connection)]:
                try:
                    message, worker.heard = pickle.loads(worker.line.recv_bytes()), time.monotonic()
                except (EOFError, OSError):
                    self.has_lost_one = worker.task is not None  # else it could not load the stage
                    return
                if isinstance(message, BaseException):
                    raise message
                if isinstance(message, Heartbeat):
                    worker.heartbeat = message
                    continue
                done = worker.task
                self._give_task(worker, tasks)
                if not worker.task:
                    active.pop(worker.line).line.close()
                if done:
                    yield done, message
            running = [worker for worker in active.values() if worker.task and worker.heartbeat]
            watch([(it.task.weight, it.heartbeat) for it in running if it.task and it.heartbeat])
            self.has_lost_one = any(
                time.monotonic() - it.heard > stall_seconds() and not it.line.poll() for it in running
            )

    def _end(self) -> None:
        deadline = time.monotonic() + SECONDS_TO_TIDY_UP + 1
        for worker in self._workers:
            worker.line.close()
        for worker in self._workers:
            with suppress(subprocess.TimeoutExpired):
                worker.process.wait(max(0, deadline - time.monotonic()) if worker.heartbeat else 0)
            worker.process.kill()
            worker.process.wait()


def _packed(assignment: BoundStage) -> bytes:
    """Empty where it cannot be pickled."""
    with suppress(TypeError, pickle.PicklingError):
        return bytes(user_code.packed(cloudpickle, cloudpickle.dumps, assignment, assignment.env.functions))
    return b""
