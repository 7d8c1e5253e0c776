"""One request for all the threads that need its answer."""

import os
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

from dsio.storage.memory_cache import LruCache
from dsio.storage.parallel import settle_in_background

T = TypeVar("T")


class SharedCalls(Generic[T]):
    """A bounded cache of calls that run or have ended. One that failed is made again."""

    def __init__(self, capacity: int) -> None:
        self._calls: LruCache[Future[T]] = LruCache(capacity)

    def begin(self, key: Hashable, call: Callable[[], T], cost: int) -> Future[T]:
        """The call that this key already has, or else this one, on a thread of its own."""
        key = os.getpid(), key  # a fork has not the thread that would finish it
        if known := self._calls.get(key):
            if not (known.done() and known.exception()):
                return known
            self._calls.forget(key)
        # It is entered before it starts, since starting a thread lets the others run.
        first = self._calls.setdefault(key, own := Future[T](), cost)
        if first is own:
            settle_in_background(own, call)
        return first
