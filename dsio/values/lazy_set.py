"""Defines a set of strings that is computed only if something is looked up in it."""

from collections.abc import Callable, Iterable
from threading import Lock


class LazySet:
    """Contains the strings that `find` gives. It calls `find` once, at the first lookup from any thread."""

    def __init__(self, find: Callable[[], Iterable[str]]) -> None:
        self._find, self._lock = find, Lock()
        self._strings: frozenset[str] | None = None

    def __contains__(self, string: object) -> bool:
        with self._lock:
            if self._strings is None:
                self._strings = frozenset(self._find())
        return string in self._strings
