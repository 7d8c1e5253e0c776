"""Hashes any Python value in a way that is stable across processes, and finds the user code inside it."""

import functools
import inspect
import os
import pickle
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from dsio.code_tracking.modules import is_own
from dsio.storage.checksums import HashingUpload, checksum, digest

OnCode = Callable[[FunctionType | type | ModuleType], None]

_ATOMS = {int, float, bool, bytes, tuple, type(None)}
_MAX_DEPTH = 8


def without_address(value: Any) -> Any:
    """Replace a torch tensor, whose pickle contains an address, by its dtype, shape and checksum. Keep other values."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        return str(value.dtype), tuple(value.shape), checksum(data)
    return value


def closure_values(function: Any) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable is not assigned yet.
            values.append(cell.cell_contents)
    return values


def is_own_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return module is not None and is_own(vars(module))


def value_digest(value: Any, on_code: OnCode, folder: str | None = None, depth: int = 0) -> str:
    """Return a digest of a value, and call `on_code` with each function, class and module in it.

    Absolute paths are hashed relative to `folder`, if that is given. A library object that cannot be pickled, such as
    a connection, is hashed only by its type.
    """
    sink = HashingUpload(None)
    with suppress(Exception):  # Pickling can raise any exception.
        _StablePickler(sink, on_code, folder).dump(value)
        return sink.checksum
    parts = _parts(value) if depth < _MAX_DEPTH else []
    return digest([type(value).__qualname__, [value_digest(part, on_code, folder, depth + 1) for part in parts]])


def _parts(value: Any) -> list[Any]:
    """Split an unpicklable container, function or user object into parts to hash separately. Other values give []."""
    match value:
        case list() | tuple():
            return list(value)
        case dict():
            return [*value.keys(), *value.values()]
        case functools.partial():
            return [value.func, *value.args, value.keywords]
        case FunctionType():
            return _bound_values(value)
        case _ if inspect.ismethod(value):
            return [value.__func__, value.__self__]
    return [type(value), *getattr(value, "__dict__", {}).values()] if is_own_class(type(value)) else []


def _bound_values(function: FunctionType) -> list[Any]:
    """Return a user function's defaults and closure, or for a library function only the functions in its closure."""
    if is_own(function.__globals__):
        return [function.__defaults__, function.__kwdefaults__, *closure_values(function)]
    return [value for value in closure_values(function) if isinstance(value, FunctionType)]


class _StablePickler(pickle.Pickler):
    """Pickles for hashing only, and replaces every value whose pickle differs between processes."""

    def __init__(self, sink: HashingUpload, on_code: OnCode, folder: str | None) -> None:
        super().__init__(sink, 5)
        self.fast = True  # With the memo, the output would depend on whether equal strings are one object.
        self._on_code, self._folder = on_code, folder
        self._seen: dict[int, tuple[int, Any]] = {}  # Keeping the value alive prevents reuse of its id.

    def persistent_id(self, value: Any) -> Any:
        if type(value) in _ATOMS:
            return None
        if isinstance(value, str | PurePath):
            return os.path.relpath(value, self._folder) if self._folder and os.path.isabs(value) else None
        if type(value) in (set, frozenset):
            return "set", *sorted(item if type(item) is str else value_digest(item, self._on_code) for item in value)
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        return self._replacement(value)

    def _replacement(self, value: Any) -> Any:
        match value:
            case FunctionType():
                self._on_code(value)
                return value.__qualname__, *_bound_values(value)
            case type() | ModuleType():
                self._on_code(value)
                return value.__name__
            case dict() if type(value) is dict and all(type(key) is str for key in value):
                return "dict", *sorted(value.items())  # A dict that was filled from a set has no fixed order.
            case random.Random() | np.random.Generator() | np.random.RandomState():
                return "random"  # Most generators get a new seed in each process.
            case np.memmap(filename=str() | PurePath() as path):
                return os.path.basename(path), value.shape, os.path.getmtime(path)
            case _ if callable(value) and (wrapped := getattr(value, "__dict__", {}).get("__wrapped__")):
                return "wrapper", wrapped  # such as `functools.cache`
        replacement = without_address(value)
        return None if replacement is value else replacement
