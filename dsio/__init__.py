"""Turns raw media into Arrow or Parquet datasets. Only `__all__`, `dsio.torch` and `dsio.plugins` are public."""

# ruff: noqa: F405
import importlib
from typing import TYPE_CHECKING, Any

from dsio.version import __version__

if TYPE_CHECKING:
    from dsio.api.public import *  # noqa: F403

__all__ = [
    "Array1D",
    "Array2D",
    "Array3D",
    "Array4D",
    "Array5D",
    "Audio",
    "BadSampleError",
    "Batch",
    "ClassLabel",
    "Dataset",
    "DatasetDict",
    "DsioError",
    "Fault",
    "Features",
    "File",
    "Image",
    "IterableDataset",
    "IterableDatasetDict",
    "Json",
    "List",
    "Manifest",
    "Mix",
    "Plan",
    "Report",
    "Sequence",
    "Source",
    "SourceFile",
    "Step",
    "Tensor",
    "Unit",
    "Value",
    "Video",
    "VideoReader",
    "Windows",
    "__version__",
    "compact",
    "concatenate_datasets",
    "convert",
    "delete",
    "export",
    "gc",
    "generate",
    "load_dataset",
    "load_from_disk",
    "mix",
    "plan_manifests",
    "read_records",
    "read_table",
    "restore",
    "save_to_disk",
    "stats",
    "tag",
    "update",
    "verify",
    "versions",
    "write_table",
]


def __getattr__(name: str) -> Any:
    """The library is loaded at its first use, so that the command's help need not wait for numpy and pyarrow."""
    if name in ("torch", "plugins"):  # only those who use dsio.torch need torch
        return importlib.import_module(f"dsio.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'dsio' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module("dsio.api.public"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
