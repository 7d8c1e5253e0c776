"""Loads the table of an update or a delete into memory, by converting it like any source in a temporary folder."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dsio.api import jobs
from dsio.api.converting import feed_of
from dsio.api.datasets.adapters import libraries_of
from dsio.api.datasets.dataset import Dataset, load_from_disk
from dsio.api.datasets.iterable import IterableDataset
from dsio.api.datasets.saving import save_to_disk
from dsio.options import Options
from dsio.options.commands import options_of
from dsio.options.read import TableArguments
from dsio.runtime.progress import Progress
from dsio.runtime.report import Report
from dsio.schema.types import Columns, Feature, File
from dsio.sizes import counted
from dsio.sources.tabular.explicit_nulls import NULLS, null_paths
from dsio.sources.tabular.formats import table_format
from dsio.storage import Folder, urls


class LoadedTable(NamedTuple):
    """Contains a table's values and types. An optional column `NULLS` lists each row's explicitly null fields."""

    values: pa.Table
    features: Columns
    warnings: list[str]
    rejected: int


def is_file(table: Any) -> bool:
    return isinstance(table, str | os.PathLike)


def format_of(table: Any) -> str | None:
    """Return `csv` (also for `.txt`), `json`, `parquet` or `arrow` by extension, or None for other files and data."""
    name = urls.public(os.fspath(table)) if is_file(table) else ""
    return "csv" if name.endswith(".txt") else table_format(name)


def is_data_frame(table: Any) -> bool:
    """Return whether the table is a pandas DataFrame, without importing pandas."""
    return type(table).__name__ == "DataFrame" and hasattr(table, "iloc")


def _is_plain_rows(table: Any) -> bool:
    is_typed = isinstance(table, Dataset | IterableDataset | bytes) or "datasets" in libraries_of(table)
    return isinstance(table, Iterable) and not (is_typed or hasattr(table, "__arrow_c_stream__"))


def _null_paths_by_row(columns: Mapping[Any, list[Any]], count: int) -> pa.Array:
    paths: list[list[str]] = [[] for _ in range(count)]
    for name, values in columns.items():
        for row, value in zip(paths, values, strict=False):
            if value is None or isinstance(value, Mapping):
                row += null_paths({name: value})
    return pa.array(paths, pa.list_(pa.string()))


def _from_columns(table: Mapping[str, Any]) -> tuple[Dataset, bool]:
    """Build a dataset from a dict of columns, and return whether `NULLS` was added, which only dict values need."""
    lists = {name: values for name, values in table.items() if isinstance(values, list | tuple)}
    if not any(isinstance(value, Mapping) for values in lists.values() for value in values):
        return Dataset.from_dict(table), False
    arrays = {name: values for name, values in table.items() if isinstance(values, pa.Array | pa.ChunkedArray)}
    columns = {name: list(values) for name, values in lists.items()} | pa.table(arrays).to_pydict()
    return Dataset.from_dict({**table, NULLS: _null_paths_by_row(columns, max(map(len, lists.values())))}), True


def in_memory(table: Any, lists_nulls: bool) -> tuple[Any, bool]:
    """Make Python data re-readable. `lists_nulls` adds the column `NULLS` where needed; the flag says if it did."""
    if isinstance(table, Mapping):
        return _from_columns(table) if lists_nulls else (Dataset.from_dict(table), False)
    if is_data_frame(table):
        values = pa.Table.from_pandas(table, preserve_index=any(table.index.names))
        if not lists_nulls:
            return values, False
        # pandas marks a missing value with NaN, NA or NaT, so only None is an explicit null.
        objects = {name: list(column) for name, column in table.items() if column.dtype == np.dtype(object)}
        return values.append_column(NULLS, _null_paths_by_row(objects, len(table))), True
    if isinstance(table, pa.RecordBatchReader):
        return table.read_all(), False
    if not _is_plain_rows(table):
        return table, False
    rows = [
        {**row, **({NULLS: null_paths(row)} if lists_nulls else {})} if isinstance(row, Mapping) else row
        for row in table
    ]
    return rows, lists_nulls and any(isinstance(row, Mapping) for row in rows)


def _convert(table: Any, path: str, options: Options, given: dict[str, Any], null_text: str | None) -> Report:
    reading = {name: getattr(options, name) for name in options_of(TableArguments)}
    reading["source_options"] = options.source_options or options.storage_options
    reading["max_rejected"] = options.max_rejected
    kind = {"kind": "table"} if format_of(table) else {}
    columns = given["columns"]
    parsed = replace(Options.parse(given | kind | {"columns": columns and [*columns, NULLS]}), **reading)
    job = jobs.make_job(feed_of(table, parsed), parsed, path)
    # `NULLS` is selected but not required, since only the readers of text formats add it.
    pushdown = replace(
        job.pipeline.pushdown, columns=columns, lists_nulls=null_text is not None, null_text=null_text or ""
    )
    job = replace(job, pipeline=replace(job.pipeline, pushdown=pushdown))
    return jobs.run_job(job, Folder.at(path), parsed, Progress())


def _is_named_by_kind(name: str, feature: Feature) -> bool:
    return isinstance(feature, File) and name == type(feature).__name__.lower()


def read_table(
    table: Any, options: Options, columns: list[str] | None, declared: Columns, null_text: str | None
) -> LoadedTable:
    """Load a file, or data from `in_memory`, as Arrow. Unless `null_text` is None, CSV and JSON files gain `NULLS`."""
    given: dict[str, Any] = {"rename": options.rename, "columns": columns, "features": declared}
    given |= {"engine": "local", "media": "embed", "split": "all"}
    with tempfile.TemporaryDirectory(prefix="dsio") as path:
        if is_file(table):
            report = _convert(table, path, options, given, null_text)
        else:
            report = save_to_disk(table, path, **given)
        stored = load_from_disk(path)["all"]
        values, features = stored.to_arrow(), dict(stored.features)  # The memory map outlives the files.
    if isinstance(options.file_column, str):  # A conversion names a single file column by its kind, as in `image`.
        names = [options.file_column if _is_named_by_kind(*column) else column[0] for column in features.items()]
        values, features = values.rename_columns(names), dict(zip(names, features.values(), strict=True))
    warnings, rejected = report.warnings, report.samples["rejected"]
    if rejected:
        warnings = [*warnings, f"the table has {counted(rejected, 'bad row')}, which changed nothing"]
    return LoadedTable(values, features, warnings, rejected)
