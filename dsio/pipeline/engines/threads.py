"""Units on threads of this process."""

import os
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator
from itertools import islice

from dsio.pipeline.job import Job
from dsio.pipeline.progress import Pulse
from dsio.pipeline.task import Outcome, Task
from dsio.pipeline.unit import Stopped, UnitRun

_SECONDS_TO_TIDY_UP = 3

Finished = queue.SimpleQueue[tuple["Running", Outcome | BaseException]]
Watch = Callable[[list[tuple[Task, Pulse]]], None]
Results = Generator[tuple[Task, Outcome], None, None]


class Running:
    """A unit on a daemon thread: one that is stuck in a request must not keep a stopped job alive."""

    def __init__(self, job: Job, task: Task, finished: Finished) -> None:
        self.task, self._finished = task, finished
        self._must_stop = False
        self.run = UnitRun(job, task, self._check_stop)
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def _check_stop(self) -> None:
        if self._must_stop:
            raise Stopped

    def _work(self) -> None:
        try:
            self._finished.put((self, self.run()))
        except BaseException as error:
            self._finished.put((self, error))

    @staticmethod
    def stop(units: "set[Running]") -> None:
        deadline = time.monotonic() + _SECONDS_TO_TIDY_UP
        for unit in units:
            unit._must_stop = True
        for unit in units:
            unit._thread.join(max(0, deadline - time.monotonic()))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class ThreadEngine:
    name = "local"

    def __init__(self, workers: int | None, one_pass: bool) -> None:
        self._workers, self._one_pass = workers or _cores(), one_pass
        self.nodes: set[str] = set()

    def run(self, job: Job, tasks: Iterator[Task], watch: Watch) -> Results:
        self.nodes.add("this machine")
        if self._one_pass:  # an iterator may be bound to the caller's thread, as a database cursor is
            yield from ((task, self._run_here(job, task, watch)) for task in tasks)
            return
        finished: Finished = queue.SimpleQueue()
        running: set[Running] = set()
        try:
            while True:
                running.update(Running(job, task, finished) for task in islice(tasks, self._workers - len(running)))
                if not running:
                    return
                try:
                    unit, result = finished.get(timeout=0.2)
                except queue.Empty:
                    watch([(unit.task, unit.run.pulse) for unit in running])
                    continue
                running.remove(unit)
                if isinstance(result, BaseException):
                    raise result
                yield unit.task, result
        finally:
            Running.stop(running)

    @staticmethod
    def _run_here(job: Job, task: Task, watch: Watch) -> Outcome:
        run: UnitRun = UnitRun(job, task, lambda: watch([(task, run.pulse)]))
        return run(one_pass=True)
