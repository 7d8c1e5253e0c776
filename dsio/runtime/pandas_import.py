"""Keeps pyarrow from importing pandas, which takes 0.2 s: up to a fifth of a short conversion."""

import sys

from dsio.sources.registry import installed_plugins


class _PandasBlocker:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name, name=name)


def skip_pandas_import() -> None:
    """Make pandas look uninstalled, unless a plug-in may need it. Call this only in a process without user code."""
    if "pandas" not in sys.modules and not installed_plugins():
        sys.meta_path.insert(0, _PandasBlocker())
