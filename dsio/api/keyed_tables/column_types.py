"""Chooses the types in which an update's table is read, so that `1.50` keeps its zero in a string column."""

from collections.abc import Collection
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from dsio.errors import SourceError
from dsio.schema import types
from dsio.schema.merge import family, is_number
from dsio.schema.types import NULL, STRING, ClassLabel, Columns, Feature, File, Json, Value
from dsio.sources.tabular.csv_types import NO_VALUE


def _is_integer(feature: Feature) -> bool:
    return isinstance(feature, Value) and "int" in feature.dtype


def _csv_type(inferred: Feature, stored: Feature) -> Feature:
    """Return the type in which to read a CSV column, given its inferred type and the dataset's type."""
    if isinstance(stored, ClassLabel):
        return STRING if inferred == Value("bool") or any(name.isdigit() for name in stored.names) else inferred
    if isinstance(stored, Json) and not stored.only_empty:
        return stored
    may_widen = isinstance(inferred, Value) and is_number(inferred.dtype) and _is_integer(stored)
    return inferred if may_widen or stored == NULL or types.contains(stored, File | Json) else stored


def _json_type(inferred: Feature, stored: Feature) -> Feature:
    """Return the type in which to read a JSON column: the inferred one, except for dates, decimals and uint64."""
    if isinstance(inferred, Json) and stored == Value("uint64"):  # Integers of 2**63 or more are inferred as JSON.
        return stored
    is_time = isinstance(stored, Value) and family(stored.dtype) in ("date", "timestamp", "decimal")
    return stored if is_time and inferred == STRING else inferred


def types_to_read(inferred: Columns, wanted: Columns, key: Collection[str], format: str | None) -> Columns:
    """Return the CSV or JSON columns whose inferred type must be overridden, with new types, by the table's names."""
    declared: Columns = {}
    for name in inferred.keys() & wanted.keys() if format in ("csv", "json") else ():
        if format == "csv" and name in key and _is_integer(wanted[name]):
            continue  # A key that is not an integer matches nothing, and must not make its row a bad one.
        rule = _json_type if format == "json" else _csv_type
        if (feature := rule(inferred[name], wanted[name])) != inferred[name]:
            declared[name] = feature
    return declared


def with_integers(values: pa.Table, features: Columns, wanted: Columns) -> tuple[pa.Table, Columns]:
    """Cast whole floats to integers where the dataset has integers. pandas stores integers with nulls as floats."""
    columns, features = dict(zip(values.column_names, values.columns, strict=True)), dict(features)
    for name, column in columns.items():
        takes_integers = _is_integer(old := wanted.get(name, NULL)) or isinstance(old, ClassLabel)
        if takes_integers and pa.types.is_float64(column.type) and (pc.max(pc.abs(column)).as_py() or 0) < 2**53:
            with suppress(pa.ArrowInvalid):  # The column has fractions.
                columns[name], features[name] = column.cast(pa.int64()), Value("int64")
    return pa.table(columns), features


def check_class_cells(values: pa.Table, wanted: Columns, table_name: str) -> None:
    """Refuse a CSV label that is not a known class and looks like a null marker (such as NA) or a class id."""
    for name, column in zip(values.column_names, values.columns, strict=True):
        if isinstance(label := wanted.get(name), ClassLabel) and pa.types.is_string(column.type):
            are_numbered = any(map(str.isdigit, label.names))
            for cell in sorted(set(column.drop_null().unique().to_pylist()).difference(label.names)):
                if cell in NO_VALUE or (cell.isdigit() and not are_numbered):
                    other = f"To set null, give --null {cell}" if cell in NO_VALUE else "Give all classes by name"
                    raise SourceError(
                        f"{table_name} has {cell!r} in the column {name!r}, which has no class of that name. {other}. "
                        "To add it as a class, list it with --features"
                    )
