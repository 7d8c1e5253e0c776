"""pyarrow imports pandas wherever it is installed, which takes longer than many a conversion."""

import sys
from typing import Any


class _Refuser:
    def find_spec(self, name: str, *_: Any) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name, name=name)


def hide_pandas() -> None:
    """Only for a process of dsio's own that converts files, and only if no code of the user's will run in it."""
    if "pandas" not in sys.modules:
        sys.meta_path.insert(0, _Refuser())
