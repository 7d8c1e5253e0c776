"""Tasks on threads of this process."""

import os
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator
from itertools import islice
from typing import Any

from dsio.run.progress import Pulse
from dsio.run.stage import Assignment, Attempt, Done, Stopped, Task

_SECONDS_TO_TIDY_UP = 3

Finished = queue.SimpleQueue[tuple["Running", Done | BaseException]]
Watch = Callable[[list[tuple[int, Pulse]]], None]
Results = Generator[tuple[Task[Any], Done], None, None]


class Running:
    """A task on a daemon thread: one that is stuck in a request must not keep a stopped job alive."""

    def __init__(self, assignment: Assignment, task: Task[Any], finished: Finished, is_retry: bool = False) -> None:
        self._assignment, self.task, self._finished = assignment, task, finished
        self._must_stop = False
        self.attempt = Attempt(assignment.site, self._check_stop, is_retry)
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
        deadline = time.monotonic() + _SECONDS_TO_TIDY_UP
        for task in tasks:
            task._must_stop = True
        for task in tasks:
            task._thread.join(max(0, deadline - time.monotonic()))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class ThreadEngine:
    """By default a thread for each core."""

    name = "local"

    def __init__(self, workers: int | None) -> None:
        self._workers = workers or _cores()
        self.nodes: set[str] = set()

    def run(self, assignment: Assignment, tasks: Iterator[Task[Any]], watch: Watch) -> Results:
        self.nodes.add("this machine")
        if assignment.stage.is_one_pass:  # an iterator may be bound to the caller's thread, as a database cursor is
            yield from ((task, _run_here(assignment, task, watch)) for task in tasks)
            return
        finished: Finished = queue.SimpleQueue()
        running: set[Running] = set()
        try:
            while True:
                for task in islice(tasks, self._workers - len(running)):
                    running.add(Running(assignment, task, finished))
                if not running:
                    return
                try:
                    done, result = finished.get(timeout=0.2)
                except queue.Empty:
                    watch([(it.task.weight, it.attempt.pulse()) for it in running])
                    continue
                running.remove(done)
                if isinstance(result, BaseException):
                    raise result
                yield done.task, result
        finally:
            Running.stop(running)


def _run_here(assignment: Assignment, task: Task[Any], watch: Watch) -> Done:
    attempt: Attempt = Attempt(assignment.site, lambda: watch([(task.weight, attempt.pulse())]))
    return assignment.perform(task, attempt)
