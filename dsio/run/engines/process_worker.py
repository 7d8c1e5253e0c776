"""What runs in one of `Processes`. It ends when its line to the driver does, so it never outlives a killed job."""

import faulthandler
import os
import pickle
import queue
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from dsio.errors import DsioError
from dsio.run.engines.threads import WATCH_SECONDS, Finished, Running
from dsio.run.stage import BoundStage, Task
from dsio.run.without_pandas import hide_pandas


def _sendable(error: BaseException) -> BaseException:
    """A bug keeps its traceback, as text."""
    if isinstance(error, DsioError):
        return error
    where = "".join(traceback.format_exception(error))
    with suppress(Exception):
        copy: BaseException = pickle.loads(cloudpickle.dumps(error))
        copy.add_note(f"In a worker:\n{where}")
        return copy
    return RuntimeError(f"a worker failed:\n{where}")


def _perform(assignment: BoundStage, task: Task[Any], line: Connection) -> Any:
    finished: Finished = queue.SimpleQueue()
    running = Running(assignment, task, finished)
    try:
        while True:
            with suppress(queue.Empty):
                result = finished.get(timeout=WATCH_SECONDS)[1]
                return _sendable(result) if isinstance(result, BaseException) else result
            line.send(running.attempt.heartbeat())
    finally:
        Running.stop({running})


def serve() -> None:
    """It says when it has loaded the stage, and then answers each task with pulses and a result."""
    faulthandler.enable()
    line = Connection(int(sys.argv[1]))
    os.set_inheritable(line.fileno(), False)
    with suppress(Exception):  # the driver sees that this has ended, and goes on in another way
        assignment: BoundStage = pickle.loads(line.recv_bytes())
        if not assignment.stage.needs_pandas:
            hide_pandas()
        line.send(None)
        while True:
            line.send_bytes(cloudpickle.dumps(_perform(assignment, pickle.loads(line.recv_bytes()), line)))
