"""Skips fragments and Parquet row groups whose minimum and maximum statistics rule out a match."""

import json
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dsio.filters import comparing
from dsio.filters.constants import Constant
from dsio.filters.tree import And, Column, Comparison, Literal, Membership, Node, Not, Or, Ranges, Translation

_OPPOSITE = {"=": "!=", "==": "!=", "!=": "=", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_FLOAT32_ERROR, _FLOAT32_SMALLEST = 1e-6, 1e-44
_PARQUET_UNITS = {"milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"}


def may_hold(node: Node, ranges: Ranges, may_have_nan: Callable[[str], bool], negated: bool = False) -> bool:
    """Return False only if the min/max ranges prove that no row meets the condition, or its negation if `negated`.

    Ranges exclude NaN, which is greater than all numbers. `may_have_nan` is called only if its answer decides.
    """
    match node:
        case Translation():
            return may_hold(node.meaning, ranges, may_have_nan, negated)
        case Not():
            return may_hold(node.condition, ranges, may_have_nan, not negated)
        case And() | Or():
            combine = all if isinstance(node, And) != negated else any
            return combine(may_hold(inner, ranges, may_have_nan, negated) for inner in node.conditions)
        case Membership(operand=Column() as column) if node.negated == negated and column.name in ranges:
            return _may_be_listed(node, *ranges[column.name])
        case Comparison():
            node = node.with_literal_last()
            if isinstance(node.left, Column) and isinstance(node.right, Literal) and node.left.name in ranges:
                sign, (lowest, highest) = _OPPOSITE[node.sign] if negated else node.sign, ranges[node.left.name]
                return _may_compare(lowest, highest, sign, node.right.constant) or (
                    sign[0] == ">" and isinstance(lowest, float) and may_have_nan(node.left.name)
                )
    return True


def _are_alike(bound: Any, value: Constant) -> bool:
    """Return whether a bound and a constant can be compared. A label's index and its name cannot, for example."""
    if isinstance(value, str):
        return isinstance(bound, str)
    is_number = isinstance(value, int | Decimal) and not isinstance(value, bool) and value == value
    return is_number and isinstance(bound, int | float | Decimal)


def _margin(bound: float) -> float:
    return abs(bound) * _FLOAT32_ERROR + _FLOAT32_SMALLEST if math.isfinite(bound) else 0


def _widened(lowest: Any, highest: Any, is_integer: bool) -> tuple[Any, Any]:
    """Widen min/max bounds by float32's rounding error, unless they are strings, decimals, or ints against an int."""
    if isinstance(lowest, str | Decimal) or (isinstance(lowest, int) and is_integer):
        return lowest, highest
    return Decimal(lowest - _margin(lowest)), Decimal(highest + _margin(highest))


def _may_compare(lowest: Any, highest: Any, sign: str, value: Constant) -> bool:
    if sign == "!=":
        return True
    if isinstance(lowest, pa.Scalar):  # a date or a timestamp
        try:
            from_below = comparing.compare_with_constant(pa.repeat(lowest, 1), "<=", value)[0].as_py()
            from_above = comparing.compare_with_constant(pa.repeat(highest, 1), ">=", value)[0].as_py()
        except comparing.Incomparable:
            return True
    elif _are_alike(lowest, value):
        lowest, highest = _widened(lowest, highest, isinstance(value, int))
        from_below, from_above = lowest <= value, value <= highest
    else:
        return True
    return bool((sign[0] == ">" or from_below) and (sign[0] == "<" or from_above))


def _may_be_listed(node: Membership, lowest: Any, highest: Any) -> bool:
    values = node.sorted_values
    if not values or not _are_alike(lowest, values[0]):
        return True
    lowest, highest = _widened(lowest, highest, node.has_only_integers)
    index = bisect_left(values, lowest)
    return index < len(values) and bool(values[index] <= highest)


class RowGroups:
    """Tests lazily which row groups of a `ParquetFile` may match, from the statistics of the columns in `names`."""

    def __init__(self, condition: Node, parquet: Any, names: Collection[str]) -> None:
        self._condition, self._parquet = condition, parquet
        leaves = list(parquet.schema)
        uses = Counter(leaf.path for leaf in leaves)  # A column `a.b` and the field `b` of `a` share a path.
        self._leaves = {
            number: leaf for number, leaf in enumerate(leaves) if leaf.path in names and uses[leaf.path] == 1
        }
        self._cached: dict[int, bool] = {}

    def __contains__(self, number: int) -> bool:
        """Return whether to read a row group. If none can match, the first is read to give the result its columns."""
        all_groups = range(self._parquet.num_row_groups)
        return self._may_match(number) or (number == 0 and not any(map(self._may_match, all_groups)))

    def _may_match(self, number: int) -> bool:
        if number not in self._cached:
            group = self._parquet.metadata.row_group(number)
            found = {leaf.path: _bounds(leaf, group.column(index).statistics) for index, leaf in self._leaves.items()}
            ranges = {path: bounds for path, bounds in found.items() if bounds}
            self._cached[number] = may_hold(self._condition, ranges, lambda path: self._has_nan(number, path))
        return self._cached[number]

    def _has_nan(self, number: int, path: str) -> bool:
        """Return whether a column of a row group contains NaN. It must be read, since statistics do not record that."""
        table = self._parquet.read_row_group(number, [path], use_threads=False)
        while any(pa.types.is_struct(kind) for kind in table.schema.types):
            table = table.flatten()
        return path not in table.column_names or bool(pc.any(pc.is_nan(table[path])).as_py())


def _bounds(leaf: Any, statistics: Any) -> tuple[Any, Any] | None:
    """Return the minimum and maximum of a Parquet column in one row group, or None if unknown or unusable."""
    if statistics is None or not statistics.has_min_max:
        return None
    logical, ends = json.loads(leaf.logical_type.to_json()), (statistics.min_raw, statistics.max_raw)
    match leaf.logical_type.type:
        case "DATE":
            return pa.scalar(ends[0], pa.date32()), pa.scalar(ends[1], pa.date32())
        case "TIMESTAMP":
            kind = pa.timestamp(_PARQUET_UNITS[logical["timeUnit"]], "UTC" if logical["isAdjustedToUTC"] else None)
            return pa.scalar(ends[0], kind), pa.scalar(ends[1], kind)
        case "STRING":
            try:
                return ends[0].decode(), ends[1].decode()
            except UnicodeDecodeError:  # A writer may truncate a long string in the middle of a character.
                return None
        case "INT" | "DECIMAL":
            return statistics.min, statistics.max
        case "NONE" if leaf.physical_type in ("INT32", "INT64", "FLOAT", "DOUBLE"):
            return None if any(map(math.isnan, ends)) else ends
    return None
