"""Reads Hive partitions: folders such as `lang=en`, which give a column's value for all rows below them."""

import re
from collections.abc import Collection
from dataclasses import replace
from urllib.parse import unquote

import pyarrow as pa

from dsio.batch import Batch
from dsio.schema.foreign import with_evidence
from dsio.schema.types import STRING, Value
from dsio.sources.columns import ColumnBuilder
from dsio.sources.files import SourceFile
from dsio.sources.parsing.text_values import as_declared, as_integers
from dsio.sources.splits import split_of_folder, split_of_path

_PARTITION = re.compile(r"(?:^|(?<=/))([^/=]+)=([^/]*)/")
_NULL = "__HIVE_DEFAULT_PARTITION__"
_SPLIT = "split"


def _key_values(file: SourceFile) -> dict[str, str]:
    return {unquote(key): unquote(value) for key, value in _PARTITION.findall(file.name)}


def partition_values(file: SourceFile) -> dict[str, str | None]:
    """Return the column values in the file's folder names, except `split=…`, which sets the split instead."""
    return {key: None if value == _NULL else value for key, value in _key_values(file).items() if key != _SPLIT}


def without_partitions(file: SourceFile) -> str:
    """Return the file's name without its `key=value` folders, where `split=test` becomes `test`."""
    return _PARTITION.sub(lambda match: f"{match[2]}/" if match[1] == _SPLIT else "", file.name)


def split_of_table(file: SourceFile) -> str | None:
    """Return the split that a table's path names. A partition value, as in `env=dev`, does not name one."""
    if value := _key_values(file).get(_SPLIT):
        return split_of_folder(value) or re.sub(r"\W+", "_", value)
    return split_of_path(_PARTITION.sub("", file.name))


def partition_types(files: Collection[SourceFile]) -> dict[str, bool]:
    """Return for each partition column whether all of its values are plain integers."""
    values: dict[str, set[str | None]] = {}
    for file in files:
        for key, value in partition_values(file).items():
            values.setdefault(key, set()).add(value)
    return {key: as_integers(pa.array(list(texts), pa.string())) is not None for key, texts in values.items()}


def with_partitions(builder: ColumnBuilder, batch: Batch, file: SourceFile, is_integer: dict[str, bool]) -> Batch:
    """Add the file's Hive partition values as columns, except where the batch has non-null values of its own."""
    columns, faults = dict(batch.columns), dict(batch.faults)
    for name, value in partition_values(file).items():
        if not builder.wants(name) or (name in columns and columns[name].null_count < len(batch)):
            continue
        text = pa.repeat(pa.scalar(value, pa.string()), len(batch))
        if declared := builder.declared(name):
            columns[name] = as_declared(builder, name, text, declared, faults)
        elif is_integer[name] and builder.current(name) != STRING:
            numbers = text.cast(pa.int64())
            found = with_evidence(numbers, Value("int64", from_text=True))
            columns[name] = builder.from_arrow(name, numbers, found, faults)
        else:
            columns[name] = builder.from_arrow(name, text, STRING, faults)
    features = {name: builder.features[name] for name in columns}
    return replace(batch, columns=columns, features=features, faults=faults)
