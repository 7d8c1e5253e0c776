"""Runs tasks in local processes, for work that is bound by the GIL. They start much faster than Ray.

The workers are not forks, because the caller may have threads or a GPU. They retry nothing: when one crashes or
stalls, the engine gives up, and Ray finishes the stage and finds the sample that caused it.
"""

import faulthandler
import os
import pickle
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import closing, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle

from dsio import user_code
from dsio.errors import DsioError
from dsio.runtime.engines.interface import EngineGaveUp, Results, Watch
from dsio.runtime.engines.threads import CLEANUP_SECONDS, STDERR_FD, WATCH_SECONDS, run_with_heartbeats
from dsio.runtime.pandas_import import skip_pandas_import
from dsio.runtime.progress import Heartbeat, stall_seconds
from dsio.runtime.stage import Attempt, BoundStage, Task

_WORKER_MAIN = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve()"


def serve() -> None:
    """Load the stage in a worker process, and answer each task with heartbeats and an outcome.

    The worker exits when its connection closes, so it never outlives a killed driver.
    """
    faulthandler.enable()
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    with suppress(Exception):  # the driver sees the connection close, and falls back to another engine
        bound: BoundStage = pickle.loads(connection.recv_bytes())
        if not bound.env.functions:
            skip_pandas_import()
        connection.send(None)  # ready for the first task
        while True:
            task = pickle.loads(connection.recv_bytes())
            with closing(run_with_heartbeats(bound, task, Attempt(bound.env), WATCH_SECONDS)) as messages:
                for message in messages:
                    reply = _picklable(message) if isinstance(message, BaseException) else message
                    connection.send_bytes(cloudpickle.dumps(reply))


def _picklable(error: BaseException) -> BaseException:
    """Return the error in a form that reaches the driver. An unexpected error keeps its traceback as text."""
    if isinstance(error, DsioError):
        return error
    where = "".join(traceback.format_exception(error))
    with suppress(Exception):
        copy: BaseException = pickle.loads(cloudpickle.dumps(error))
        copy.add_note(f"In a worker:\n{where}")
        return copy
    return RuntimeError(f"a worker failed:\n{where}")


class _Worker:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _WORKER_MAIN, str(theirs.fileno()), *sys.path],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=STDERR_FD,  # what a map prints must not mix with the command's output
                env={"OMP_NUM_THREADS": "1"} | dict(os.environ),
                start_new_session=True,  # Ctrl-C reaches only the driver, which then stops the workers cleanly
            )
        self.connection = Connection(ours.detach())
        self.task: Task[Any] | None = None
        self.heartbeat: Heartbeat | None = None  # None until it gets its first task
        self.heard_at = 0.0

    def send(self, data: bytes) -> None:
        with suppress(OSError):  # a dead worker is noticed at the next read
            self.connection.send_bytes(data)

    def assign(self, task: Task[Any] | None) -> None:
        self.task, self.heard_at = task, time.monotonic()
        if task:
            self.heartbeat = Heartbeat()
            self.send(cloudpickle.dumps(task))

    def is_stalled(self) -> bool:
        return bool(self.task) and time.monotonic() - self.heard_at > stall_seconds() and not self.connection.poll()


def run_in_processes(bound: BoundStage, tasks: Iterator[Task[Any]], watch: Watch, count: int) -> Results:
    """Run tasks in `count` new processes. Raise `EngineGaveUp` if the stage cannot be sent, or a worker is lost."""
    workers = [_Worker() for _ in range(count)]
    try:
        try:
            pickled = user_code.packed(cloudpickle, cloudpickle.dumps, bound, bound.env.functions)
        except (TypeError, pickle.PicklingError):
            raise _give_up(workers, lost_worker=False) from None
        for worker in workers:
            worker.send(pickled)
        yield from _dispatch(workers, tasks, watch)
    finally:
        _shut_down(workers)


def _give_up(workers: list[_Worker], lost_worker: bool) -> EngineGaveUp:
    return EngineGaveUp([worker.task for worker in workers if worker.task], lost_worker)


def _dispatch(workers: list[_Worker], tasks: Iterator[Task[Any]], watch: Watch) -> Results:
    active: dict[Any, _Worker] = {worker.connection: worker for worker in workers}
    while active:
        for worker in [active[connection] for connection in wait(active, WATCH_SECONDS)]:
            try:
                message, worker.heard_at = pickle.loads(worker.connection.recv_bytes()), time.monotonic()
            except (EOFError, OSError):  # a worker that dies before its first task could not load the stage
                raise _give_up(workers, lost_worker=worker.task is not None) from None
            if isinstance(message, BaseException):
                raise message
            if isinstance(message, Heartbeat):
                worker.heartbeat = message
                continue
            done = worker.task
            worker.assign(next(tasks, None))
            if not worker.task:
                active.pop(worker.connection).connection.close()
            if done:
                yield done, message
        watch([(busy.task.weight, busy.heartbeat) for busy in active.values() if busy.task and busy.heartbeat])
        if any(worker.is_stalled() for worker in active.values()):
            raise _give_up(workers, lost_worker=True)


def _shut_down(workers: list[_Worker]) -> None:
    deadline = time.monotonic() + CLEANUP_SECONDS + 1
    for worker in workers:
        worker.connection.close()
    for worker in workers:
        with suppress(subprocess.TimeoutExpired):
            worker.process.wait(max(0, deadline - time.monotonic()) if worker.heartbeat else 0)
        worker.process.kill()
        worker.process.wait()
