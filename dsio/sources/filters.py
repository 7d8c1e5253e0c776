"""Choosing rows by a pyarrow expression, however the user wrote it."""

import functools
import itertools
import operator
import re
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.errors import OptionError
from dsio.features import columnar
from dsio.features.columnar import Mask
from dsio.features.types import ClassLabel, Feature, Json
from dsio.sources import filter_text
from dsio.sources.batch import Batch
from dsio.store.records import checksum

_Respell = Callable[[pa.Array, Feature | None], pa.Array]

_ROW = "\0row"
_OPERATORS: dict[str, Any] = {
    "=": operator.eq, "==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt,
    ">=": operator.ge, "in": lambda field, values: field.isin(list(values)),
    "not in": lambda field, values: ~field.isin(list(values)),
}  # fmt: skip
_STAND_INS = (pa.null(), pa.string(), pa.int64(), pa.bool_())


def _condition(column: str, comparison: str, value: Any) -> pc.Expression:
    if value is None and comparison in ("=", "==", "!="):
        return pc.field(column).is_valid() if comparison == "!=" else pc.field(column).is_null()
    return _OPERATORS[comparison](pc.field(column), value)


def _expression(given: Any) -> pc.Expression:
    if isinstance(given, pc.Expression):
        return given
    if isinstance(given, str):
        return _expression(filter_text.parse(given))
    if len(given) == 3 and isinstance(given[1], str) and given[1] in _OPERATORS:
        return _condition(*given)
    are_alternatives = all(isinstance(item, list | tuple) and isinstance(item[0], list | tuple) for item in given)
    return functools.reduce(operator.or_ if are_alternatives else operator.and_, map(_expression, given))


def _as_stored(column: pa.Array, feature: Feature | None) -> pa.Array:
    return column


def _as_floats(column: pa.Array, feature: Feature | None) -> pa.Array:
    """Arrow would compare integers with 0.5 as float32, and fail on large ones."""
    return column.cast(pa.float64()) if pa.types.is_integer(column.type) else column


def _as_label_names(column: pa.Array, feature: Feature | None) -> pa.Array:
    if isinstance(feature, ClassLabel):
        return pa.array(feature.names, pa.string()).take(pc.if_else(pc.less(column, 0), None, column))
    return column


class RowFilter:
    def __init__(self, given: Any) -> None:
        try:
            self._expression = _expression(given)
            self.identity = checksum(self._expression.__reduce__()[1][0])  # its text leaves out parts of long lists
        except OptionError:
            raise
        except (TypeError, ValueError, LookupError, OverflowError, pa.ArrowException) as error:
            raise OptionError(f"cannot use the filters {given!r} ({error}); one is like ('score', '>', 0.5)") from None
        self._text = str(self._expression)
        self.paths: frozenset[tuple[str, ...]] = frozenset()  # learnt from pyarrow's errors: it has no way to list them

    def may_use(self, column: str) -> bool:
        return all(part in self._text for part in column.split("."))

    def row_groups(self, file: BinaryIO) -> set[int] | None:
        """Those of a Parquet file whose statistics allow a match; None where they cannot tell."""
        import pyarrow.dataset as ds

        try:
            fragment = ds.ParquetFileFormat().make_fragment(file)
            leaves = fragment.metadata.schema
            uses_floats = any(leaf.physical_type in ("FLOAT", "DOUBLE") and self.may_use(leaf.path) for leaf in leaves)
            if uses_floats and re.search("!=|invert|nan|finite", self._text):  # statistics leave NaN out
                return None
            # Where none can match, one is read all the same: the empty result still needs its columns.
            return {group.id for group in fragment.subset(self._expression).row_groups} or {0}
        except pa.ArrowException:
            return None

    def mask(self, batch: Batch, seen: set[str]) -> Mask:
        """A column that this batch lacks is null. The names that it has are added to `seen`."""
        cause = ""
        for stand_in, respell in itertools.product(_STAND_INS, (_as_stored, _as_floats, _as_label_names)):
            try:
                kept = self._matching_rows(batch, seen, stand_in, respell)
            except pa.ArrowException as error:
                cause = cause or str(error).partition("\n")[0]
                continue
            mask = np.zeros(len(batch), bool)
            mask[kept] = True
            return mask
        raise OptionError(f"the filter {self._text} does not suit the columns' types: {cause}")

    def _matching_rows(self, batch: Batch, seen: set[str], stand_in: pa.DataType, respell: _Respell) -> columnar.Ints:
        while True:
            tree: dict[str, Any] = {_ROW: pa.array(np.arange(len(batch)))}
            paths = self.paths
            for path in sorted(paths, key=len, reverse=True):
                column, feature = _find(batch, path)
                if column is not None:
                    seen.add(".".join(path))
                if column is None or pa.types.is_null(column.type):
                    column = pa.nulls(len(batch), stand_in)
                else:
                    column = respell(column, feature)
                functools.reduce(lambda branch, name: branch.setdefault(name, {}), path[:-1], tree)[path[-1]] = column
            try:
                table = pa.table({name: _assembled(branch) for name, branch in tree.items()})
                return columnar.to_numpy(columnar.one_array(table.filter(self._expression).column(_ROW)))
            except pa.ArrowInvalid as error:
                missing = re.match(r"No match for (FieldRef.*?\)) in ", str(error), re.DOTALL)
                path = _path(missing[1]) if missing else ()
                if not path or path in paths:
                    raise
                self.paths |= {path}


def _path(reference: str) -> tuple[str, ...]:
    names = reference.removeprefix("FieldRef.Nested(")[:-1] if reference.startswith("FieldRef.Nested") else reference
    return tuple(names.removeprefix("FieldRef.Name(")[:-1].split(") FieldRef.Name("))


def _assembled(branch: Any) -> pa.Array:
    if isinstance(branch, dict):
        return columnar.make_structs({name: _assembled(inner) for name, inner in branch.items()})
    return branch


def _find(batch: Batch, path: tuple[str, ...]) -> tuple[pa.Array | None, Feature | None]:
    """A name is a column exactly, or else a path into a struct."""
    columns, features, rest = batch.columns, batch.features, ".".join(path)
    while True:
        name = max((name for name in columns if rest == name or rest.startswith(f"{name}.")), key=len, default=None)
        if name is None:
            return None, None
        feature = features[name]
        if isinstance(feature, Json) and not feature.only_empty:
            raise OptionError(
                f"cannot filter on {'.'.join(path)!r}: {name!r} holds values of mixed types. "
                "Give it one type with --features"
            )
        if rest == name:
            return columns[name], feature
        if not isinstance(feature, dict):
            return None, None
        columns, features, rest = columnar.fields_of(columns[name]), feature, rest[len(name) + 1 :]
