"""The user's own functions: finding them, and telling when one has changed."""

import functools
import importlib
import inspect
import os
import pickle
import secrets
import sys
import sysconfig
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

from dsio.errors import OptionError
from dsio.store.records import checksum, digest


def load_function(given: Any) -> Callable[..., Any]:
    """A callable, or `package.module:function`, looked for in the working directory too."""
    if isinstance(given, str):
        module, _, name = given.partition(":")
        if not (module and name):
            raise OptionError(f"--map takes package.module:function, not {given!r}")
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        try:
            given = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        except (ImportError, AttributeError, SyntaxError) as error:
            raise OptionError(f"cannot load the function {given}: {error}") from None
    if not callable(given):
        raise OptionError(f"{given!r} is not a function")
    function: Callable[..., Any] = given
    return function


def module_of(function: Any) -> ModuleType | None:
    while isinstance(function, functools.partial):
        function = function.func
    return sys.modules.get(getattr(function, "__module__", None) or type(function).__module__)


def value_identity(value: Any, depth: int = 0) -> Any:
    """Equal for equal code and settings, in any process. Random for what cannot be told, which then never resumes."""
    if depth > 8:
        return None

    def each(values: Any) -> list[Any]:
        return [value_identity(item, depth + 1) for item in values]

    match value:
        case functools.partial():
            return each([value.func, value.args, value.keywords])
        case list() | tuple():
            return each(value)
        case dict():
            return each(value.items())
        case set() | frozenset():
            return sorted(map(digest, each(value)))
        case ModuleType():
            return value.__name__
        case CodeType():
            return [value.co_code, value.co_names, each(value.co_consts)]
        case _ if inspect.ismethod(value):
            return each([value.__func__, value.__self__])
        case _ if inspect.isfunction(value):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return [
                value.__qualname__,
                _source(value),
                each([value.__code__, value.__defaults__, value.__kwdefaults__, cells]),
            ]
        case _ if callable(value) and hasattr(value, "__dict__") and inspect.isfunction(type(value).__call__):
            return each([type(value).__call__, vars(value)])
    try:
        return checksum(pickle.dumps(value, 5))
    except Exception:  # objects refuse to be pickled in all kinds of ways
        return secrets.token_hex()


def _source(function: Any) -> Any:
    """A function counts by its module's source. A notebook has none, so there the globals that it names count."""
    try:
        with open(module_of(function).__file__, "rb") as file:  # type: ignore[union-attr, arg-type]
            return checksum(file.read())
    except (OSError, TypeError, AttributeError):
        named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
        return [value_identity(value.__code__ if inspect.isfunction(value) else value) for value in named.values()]


def own_package(function: Any) -> str | None:
    """The top package of a function that is the user's own code: not installed, so other machines lack it."""
    module = module_of(function)
    path = getattr(module, "__file__", None)
    if module is None or path is None or module.__name__ == "__main__":
        return None
    if "site-packages" in path or "dist-packages" in path or path.startswith(sysconfig.get_path("stdlib")):
        return None
    top = module.__name__.partition(".")[0]
    return top if top in sys.modules else module.__name__
