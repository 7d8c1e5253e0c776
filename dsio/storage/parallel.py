"""Overlapping blocking calls, in order and in bounded memory.

The threads are daemons, unlike those of `concurrent.futures`: a call that waits for a store must not keep a stopped
program alive.
"""

import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def batched(items: Iterable[T], count: int) -> Iterator[list[T]]:
    """Yield lists of `count` consecutive items. The last list may be shorter."""
    remaining = iter(items)
    while batch := list(islice(remaining, count)):
        yield batch


def _settle(future: Future[R], call: Callable[..., R], *arguments: Any) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call(*arguments))
        except BaseException as error:
            future.set_exception(error)


def run_in_background(future: Future[R], call: Callable[..., R], *arguments: Any) -> None:
    """Gives the future the call's result or error, from a new thread."""
    threading.Thread(target=_settle, args=(future, call, *arguments), daemon=True).start()


class Background(Future[R]):
    """One call, on a thread of its own."""

    def __init__(self, call: Callable[..., R], *arguments: Any) -> None:
        super().__init__()
        run_in_background(self, call, *arguments)


def in_threads(call: Callable[[T], R], items: Iterable[T], threads: int = 8) -> Iterator[R]:
    """Like `map`, with up to `threads` calls running ahead of the consumer."""

    def work() -> None:
        while job := jobs.get():
            _settle(job[0], call, job[1])

    jobs: queue.SimpleQueue[tuple[Future[R], T] | None] = queue.SimpleQueue()
    workers: list[threading.Thread] = []
    running: deque[Future[R]] = deque()
    has_failed = False
    try:
        for item in items:
            running.append(Future())
            jobs.put((running[-1], item))
            if len(workers) < threads:
                workers.append(threading.Thread(target=work, daemon=True))
                workers[-1].start()
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    except Exception:
        has_failed = True
        raise
    finally:
        for future in running:
            future.cancel()
        for _ in workers:
            jobs.put(None)
        for worker in workers if has_failed else ():  # so that nothing is still written while the caller tidies up
            worker.join()


def read_ahead(items: Iterator[T]) -> Iterator[T]:
    """The same items, each made on another thread while the consumer works on the one before."""

    def following() -> list[T]:
        return list(itertools.islice(items, 1))

    coming = Background(following)
    while found := coming.result():
        coming = Background(following)
        yield found.pop()
