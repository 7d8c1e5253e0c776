"""Turns raw media into Arrow or Parquet datasets. Only `__all__`, `dsio.torch` and `dsio.plugins` are public."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from dsio.version import __version__ as __version__

if TYPE_CHECKING:
    from dsio.api.public import *  # noqa: F403


def __dir__() -> list[str]:
    public = importlib.import_module("dsio.api.public")
    return sorted(["__version__", *(name for name in vars(public) if not name.startswith("_"))])


def __getattr__(name: str) -> Any:
    """Import a public name when it is first used, so that `dsio --help` does not wait for numpy and pyarrow."""
    if name in ("torch", "plugins"):  # Only users of dsio.torch need PyTorch.
        return importlib.import_module(f"dsio.{name}")
    if name == "__all__":
        return __dir__()
    # `from dsio import submodule` asks for the attribute first, and that must not import the whole library.
    is_private = name.startswith("_") or not name.isidentifier() or importlib.util.find_spec(f"dsio.{name}")
    if is_private or name not in __dir__():
        raise AttributeError(f"module 'dsio' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module("dsio.api.public"), name)
    return globals()[name]
