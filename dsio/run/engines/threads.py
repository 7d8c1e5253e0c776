"""Tasks on threads of this process."""

import faulthandler
import os
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from dsio.run.crashes import CrashTrace
from dsio.run.progress import Heartbeat
from dsio.run.stage import Attempt, BoundStage, Stopped, Task, TaskOutcome

SECONDS_TO_TIDY_UP = 3
WATCH_SECONDS = 0.2
_STANDARD_ERROR = 2

Finished = queue.SimpleQueue[tuple["Running", TaskOutcome | BaseException]]
Watch = Callable[[list[tuple[int, Heartbeat]]], None]
Results = Generator[tuple[Task[Any], TaskOutcome], None, None]


class Running:
    """A task on a daemon thread: one that is stuck in a request must not keep a stopped job alive."""

    def __init__(
        self,
        assignment: BoundStage,
        task: Task[Any],
        finished: Finished,
        is_retry: bool = False,
        trace: CrashTrace | None = None,
    ) -> None:
        self._assignment, self.task, self._finished = assignment, task, finished
        self._must_stop = False
        self.attempt = Attempt(assignment.env, self._check_stop, is_retry, trace=trace)
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def _check_stop(self) -> None:
        if self._must_stop:
            raise Stopped

    def _work(self) -> None:
        try:
            self._finished.put((self, self._assignment.perform(self.task, self.attempt)))
        except BaseException as error:
            self._finished.put((self, error))

    @staticmethod
    def stop(tasks: "set[Running]") -> None:
        deadline = time.monotonic() + SECONDS_TO_TIDY_UP
        for task in tasks:
            task._must_stop = True
        for task in tasks:
            task._thread.join(max(0, deadline - time.monotonic()))


def cores() -> int:
    """That this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class ThreadEngine:
    """By default a thread for each core."""

    name = "local"

    def __init__(self, workers: int | None) -> None:
        self._workers = workers
        self.nodes: set[str] = set()

    def run(self, assignment: BoundStage, tasks: Iterator[Task[Any]], watch: Watch) -> Results:
        self.nodes.add("this machine")
        with _showing_crashes():
            if assignment.stage.is_one_pass:  # an iterator may be bound to the caller's thread, as a database cursor is
                yield from ((task, _run_here(assignment, task, watch)) for task in tasks)
            else:
                yield from self._run_on_threads(assignment, tasks, watch)

    def _run_on_threads(self, assignment: BoundStage, tasks: Iterator[Task[Any]], watch: Watch) -> Results:
        finished: Finished = queue.SimpleQueue()
        running: set[Running] = set()
        workers, watched = self._workers or cores() * assignment.stage.threads_a_core, time.monotonic()
        try:
            while True:
                for task in islice(tasks, workers - len(running)):
                    running.add(Running(assignment, task, finished))
                if not running:
                    return
                if time.monotonic() - watched > WATCH_SECONDS:
                    watch([(it.task.weight, it.attempt.heartbeat()) for it in running])
                    watched = time.monotonic()
                try:
                    done, result = finished.get(timeout=WATCH_SECONDS)
                except queue.Empty:
                    continue
                running.remove(done)
                if isinstance(result, BaseException):
                    raise result
                yield done.task, result
        finally:
            Running.stop(running)


@contextmanager
def _showing_crashes() -> Iterator[None]:
    """A crash in a decoder or a map ends this whole process. It then prints where each thread was."""
    if faulthandler.is_enabled():
        yield
        return
    faulthandler.enable(_STANDARD_ERROR)
    try:
        yield
    finally:
        faulthandler.disable()


def _run_here(assignment: BoundStage, task: Task[Any], watch: Watch) -> TaskOutcome:
    def keep_watch() -> None:
        while not ended.wait(WATCH_SECONDS):
            watch([(task.weight, attempt.heartbeat())])

    attempt, ended = Attempt(assignment.env, lambda: None), threading.Event()
    watcher = threading.Thread(target=keep_watch, daemon=True)
    watcher.start()
    try:
        return assignment.perform(task, attempt)
    finally:
        ended.set()
        watcher.join()
