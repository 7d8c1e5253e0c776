"""Defines a set of strings that is computed only if something is looked up in it."""

from collections.abc import Callable, Iterable
from threading import Lock


class LazySet:
    """Contains the strings that `find` gives. It calls `find` once, at the first lookup from any thread."""

    def __init__(self, find: Callable[[], Iterable[str]]) -> None:
        self._find, self._lock = find, Lock()
        self._strings: frozenset[str] | None = None

    def _found(self) -> frozenset[str]:
        with self._lock:
            if self._strings is None:
                self._strings = frozenset(self._find())
            return self._strings

    def __contains__(self, string: object) -> bool:
        return string in self._found()

    def __reduce__(self) -> tuple[type[frozenset[str]], tuple[frozenset[str]]]:
        """Become an ordinary set when a step copies or pickles its batch, which the lock would not allow."""
        return frozenset, (self._found(),)
