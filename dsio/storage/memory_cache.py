"""A bounded cache that threads can share and that survives a fork."""

from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")


class LruCache(Generic[T]):
    """Drops what was used longest ago. It has no lock, which a fork could inherit while it is held."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._used = 0

    def get(self, key: Hashable) -> T | None:
        try:
            self._items.move_to_end(key)
            return self._items[key][0]
        except KeyError:
            return None

    def put(self, key: Hashable, value: T, cost: int = 1) -> T:
        self.setdefault(key, value, cost)
        return value

    def setdefault(self, key: Hashable, value: T, cost: int = 1) -> T:
        """Like `put`, but where the key has a value already, that is the result."""
        item = value, cost
        if (first := self._items.setdefault(key, item)) is item:
            self._used += cost
        with suppress(KeyError):
            while self._used > self._capacity and len(self._items) > 1:
                freed = self._items.popitem(last=False)[1][1]
                self._used -= freed
        return first[0]

    def forget(self, key: Hashable) -> T | None:
        """Returns what it had."""
        if item := self._items.pop(key, None):
            self._used -= item[1]
        return item[0] if item else None

    def clear(self) -> None:
        self._items, self._used = OrderedDict(), 0
