"""Reading the values of an update's table in the types that the dataset's columns have."""

from collections.abc import Collection
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from dsio.errors import SourceError
from dsio.features import types
from dsio.features.merge import family, is_number
from dsio.features.types import NULL, STRING, ClassLabel, Columns, Feature, File, Json, Value
from dsio.sources.table.csv_types import NO_VALUE


def _is_number(feature: Feature) -> bool:
    return isinstance(feature, Value) and is_number(feature.dtype)


def _is_integer(feature: Feature) -> bool:
    return isinstance(feature, Value) and "int" in feature.dtype


def _type_of_cells(found: Feature, stored: Feature) -> Feature:
    """Return the type to read CSV cells as that look like `found`, and go into a column of the type `stored`."""
    if isinstance(stored, ClassLabel):
        return STRING if found == Value("bool") or any(name.isdigit() for name in stored.names) else found
    if isinstance(stored, Json) and not stored.only_empty:
        return stored
    may_widen = _is_number(found) and _is_integer(stored)
    return found if may_widen or stored == NULL or types.holds(stored, File | Json) else stored


def _type_of_key_cells(found: Feature, stored: Feature) -> Feature:
    """Like `_type_of_cells`, for a key. One that cannot be a whole number is no bad row: it just matches nothing."""
    return found if _is_integer(stored) else _type_of_cells(found, stored)


def _type_of_json_values(found: Feature, stored: Feature) -> Feature:
    """Return the type to read JSON values as. JSON has no times, so it writes them as text."""
    if isinstance(found, Json) and stored == Value("uint64"):  # integers from 2**63 on are inferred as JSON
        return stored
    is_time = isinstance(stored, Value) and family(stored.dtype) in ("date", "timestamp", "decimal")
    return stored if is_time and found == STRING else found


def types_to_read(found: Columns, wanted: Columns, key: Collection[str], format: str | None) -> Columns:
    """Return the types of those columns of a text file that must be read again. All go by the table's own names."""
    declared: Columns = {}
    for name in found.keys() & wanted.keys() if format in ("csv", "json") else ():
        rule = _type_of_json_values if format == "json" else _type_of_key_cells if name in key else _type_of_cells
        if (feature := rule(found[name], wanted[name])) != found[name]:
            declared[name] = feature
    return declared


def with_integers(values: pa.Table, features: Columns, wanted: Columns) -> tuple[pa.Table, Columns]:
    """Make whole floats into the integers that their columns hold. pandas turns a column with gaps into floats."""
    columns, features = dict(zip(values.column_names, values.columns, strict=True)), dict(features)
    for name, column in columns.items():
        takes_integers = _is_integer(old := wanted.get(name, NULL)) or isinstance(old, ClassLabel)
        if takes_integers and pa.types.is_float64(column.type) and (pc.max(pc.abs(column)).as_py() or 0) < 2**53:
            with suppress(pa.ArrowInvalid):  # it has fractions
                columns[name], features[name] = column.cast(pa.int64()), Value("int64")
    return pa.table(columns), features


def check_class_cells(values: pa.Table, wanted: Columns, whose: str) -> None:
    """Refuse a CSV cell that would become a new class, but looks like null or like the number of a class."""
    for name, column in zip(values.column_names, values.columns, strict=True):
        if isinstance(label := wanted.get(name), ClassLabel) and pa.types.is_string(column.type):
            are_numbered = any(map(str.isdigit, label.names))
            for cell in sorted(set(column.drop_null().unique().to_pylist()).difference(label.names)):
                if cell in NO_VALUE or (cell.isdigit() and not are_numbered):
                    other = f"To set null, give --null {cell}" if cell in NO_VALUE else "Give all classes by name"
                    raise SourceError(
                        f"{whose} has {cell!r} in the column {name!r}, which has no class of that name. {other}. "
                        "To add it as a class, list it with --features"
                    )
