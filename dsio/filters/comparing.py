"""Comparing a column with a constant, with a list of them, or with another column, by the rules of SQL.

A constant is first brought into the column's own type. Null gives null. NaN equals itself, and is above all numbers.
"""

import math
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.features import columnar
from dsio.filters.constants import NUMBER, Constant, Time, parse_bytes, parse_time, tick_length, time_kind
from dsio.filters.tree import COMPARISONS

_FUNCTIONS = {
    "=": "equal",
    "==": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
_UTC = ("UTC", "Etc/UTC", "utc", "Z", "+00:00")
_TIME_EXAMPLES = {
    "timestamp": "'2024-01-31' or '2024-01-31 12:00:00'",
    "time": "'12:00:00'",
    "duration": "'90 seconds'",
}
_FAR = 200  # no column holds an exact number with this many digits before or after its point
_SHORT_LIST = 256


class Unsuited(Exception):
    """The two sides cannot be compared. The message says what to write instead."""


def _unlike() -> Unsuited:
    return Unsuited("Compare numbers with numbers, and put quotes around text that looks like one")


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def is_bytes(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def as_floats(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Return numbers as the nearest floats. Arrow's own cast of a decimal can miss the nearest, and its text cannot."""
    return (column.cast(pa.string()) if pa.types.is_decimal(column.type) else column).cast(kind, safe=False)


def as_decimals(column: pa.Array) -> pa.Array:
    """Return integers or decimals in the widest decimal type, which leaves room to calculate."""
    return column.cast(pa.decimal256(getattr(column.type, "precision", 20), getattr(column.type, "scale", 0)))


def common_float(*kinds: pa.DataType) -> pa.DataType | None:
    """Return the float type in which numbers of these types meet, or None if they are all exact."""
    widths = [kind.bit_width for kind in kinds if pa.types.is_floating(kind)]
    return None if not widths else pa.float64() if max(widths) == 64 else pa.float32()


def _plain(column: pa.Array) -> pa.Array:
    """Return the column in a type that Arrow can compare and look up: times as their integers, and no float16."""
    kind = column.type
    if time_kind(kind):
        return column.view(pa.int32() if kind.bit_width == 32 else pa.int64())
    if pa.types.is_decimal(kind):
        return as_decimals(column)
    return column.cast(pa.float32()) if pa.types.is_float16(kind) else column


def _number(value: Constant, is_ordered: bool) -> int | Decimal:
    """Text counts as the number that it spells. In `x < '10'` it might also mean the order of texts."""
    if isinstance(value, str) and (
        value.lower() in ("nan", "inf", "-inf", "infinity", "-infinity") or (NUMBER.fullmatch(value) and not is_ordered)
    ):
        return Decimal(value)
    if isinstance(value, bool) or not isinstance(value, int | Decimal):
        raise _unlike()
    return value


def _rounded(number: int | Decimal, kind: pa.DataType) -> float:
    """Return the nearest value of a float type, or the number itself where the type would make it zero or infinite."""
    wide = float(Decimal(number))
    with np.errstate(over="ignore", under="ignore"):
        narrow = float(np.dtype(f"float{kind.bit_width}").type(wide))
    return narrow if narrow and math.isfinite(narrow) else wide


def _nanoseconds(value: Constant, kind: pa.DataType) -> int:
    name = time_kind(kind)
    assert name
    time = parse_time(value, name) if isinstance(value, str) else value
    if not isinstance(time, Time) or time.kind != name:
        raise Unsuited(f"Write the value like {_TIME_EXAMPLES[name]}")
    zone = getattr(kind, "tz", None)
    if time.has_zone and not zone:
        raise Unsuited("The column has no time zone, so give the value none")
    if zone and zone not in _UTC and not time.has_zone:
        raise Unsuited("Give the value's time zone, as in '2024-01-31 00:00+01:00', or '2024-01-31 00:00Z' for UTC")
    if isinstance(value, str) and name == "timestamp" and time.nanoseconds % tick_length(kind):
        raise Unsuited(f"'{value}' is finer than the column. Round it, or write timestamp '{value}' to compare exactly")
    return time.nanoseconds


def _steps(value: Constant, kind: pa.DataType, is_ordered: bool) -> int | Fraction | float:
    """Return a constant in the steps that an integer, decimal or time type counts. A float is beyond all of them."""
    if time_kind(kind):
        return Fraction(_nanoseconds(value, kind), tick_length(kind))
    number, scale = _number(value, is_ordered), getattr(kind, "scale", 0)
    if isinstance(number, int) and not scale:
        return number
    number = Decimal(number)
    if number.is_nan() or number.is_infinite() or (number and number.adjusted() > _FAR):
        return math.inf if number.is_nan() or number > 0 else -math.inf
    if number and number.adjusted() < -_FAR:
        number = Decimal(f"1e-{_FAR}").copy_sign(number)
    steps = Fraction(number) * Fraction(10) ** scale
    if isinstance(value, str) and steps.denominator > 1:
        raise _unlike()
    return steps


def _limits(plain: pa.DataType) -> tuple[int, int]:
    if pa.types.is_decimal(plain):
        return 1 - 10**plain.precision, 10**plain.precision - 1
    lowest = -(2 ** (plain.bit_width - 1)) if pa.types.is_signed_integer(plain) else 0
    return lowest, lowest + 2**plain.bit_width - 1


def _of_steps(steps: int, plain: pa.DataType) -> int | Decimal:
    return Decimal(f"{steps}e{-plain.scale}") if pa.types.is_decimal(plain) else steps


def _like_the_column(value: Constant, kind: pa.DataType) -> Any:
    """Return a constant as a value of a column of text, bytes or booleans."""
    if is_text(kind) and isinstance(value, str):
        return value
    if is_bytes(kind) and isinstance(value, str | bytes):
        data = parse_bytes(value) if isinstance(value, str) else value
        if data is None:
            raise Unsuited("In a value for bytes, a backslash begins a byte such as \\x5c")
        return data
    if pa.types.is_boolean(kind):
        meant = {True: True, False: False, "true": True, "false": False}
        if (truth := meant.get(value.lower() if isinstance(value, str) else value)) is not None:
            return truth
        raise Unsuited("Compare it with true or false")
    raise _unlike()


def _all(column: pa.Array, result: bool) -> pa.Array:
    return pc.if_else(column.is_valid(), result, pa.scalar(None, pa.bool_()))


def compare_with_constant(column: pa.Array, sign: str, value: Constant) -> pa.Array:
    """Return `column sign value` for each row."""
    kind, plain, is_ordered = column.type, _plain(column), sign[0] in "<>"
    if pa.types.is_floating(kind):
        number = pa.scalar(_rounded(_number(value, is_ordered), kind), pa.float64())
        return _compare_floats(plain.cast(pa.float64()), sign, number)
    if not (is_numeric(kind) or time_kind(kind)):
        return pc.call_function(_FUNCTIONS[sign], [plain, pa.scalar(_like_the_column(value, kind), kind)])
    steps, (lowest, highest) = _steps(value, kind, is_ordered), _limits(plain.type)
    if not lowest <= steps <= highest:
        return _all(column, COMPARISONS[sign](0, steps))
    if steps != math.floor(steps):
        if not is_ordered:
            return _all(column, sign == "!=")
        sign = "<=" if sign[0] == "<" else ">"
    return pc.call_function(_FUNCTIONS[sign], [plain, pa.scalar(_of_steps(math.floor(steps), plain.type), plain.type)])


def _compare_floats(left: pa.Array, sign: str, right: pa.Array | pa.Scalar) -> pa.Array:
    left_is_nan, right_is_nan = pc.is_nan(left), pc.is_nan(right)
    of_nans = pc.call_function(_FUNCTIONS[sign], [left_is_nan, right_is_nan])
    return pc.if_else(pc.or_(left_is_nan, right_is_nan), of_nans, pc.call_function(_FUNCTIONS[sign], [left, right]))


def compare_columns(left: pa.Array, sign: str, right: pa.Array) -> pa.Array:
    """Return `left sign right` for each row."""
    kinds = left.type, right.type
    if all(map(is_numeric, kinds)):
        if common := common_float(*kinds):
            return _compare_floats(as_floats(left, common), sign, as_floats(right, common))
        if any(map(pa.types.is_decimal, kinds)) or (pa.uint64() in kinds and left.type != right.type):
            left, right = as_decimals(left), as_decimals(right)
    elif time_kind(left.type) and time_kind(left.type) == time_kind(right.type):
        if len({bool(getattr(kind, "tz", None)) for kind in kinds}) > 1:
            raise Unsuited("Only one of them has a time zone")
        if tick_length(left.type) == tick_length(right.type):
            left, right = _plain(left), _plain(right)
        else:
            left, right = _in_nanoseconds(left), _in_nanoseconds(right)
    elif not any(all(map(is_alike, kinds)) for is_alike in (is_text, is_bytes, pa.types.is_boolean)):
        raise Unsuited("Compare columns of one kind")
    return pc.call_function(_FUNCTIONS[sign], [left, right])


def _in_nanoseconds(times: pa.Array) -> pa.Array:
    """Return decimals, since int64 holds only the years from 1678 to 2262."""
    return pc.multiply(as_decimals(_plain(times)), pa.scalar(tick_length(times.type), pa.decimal256(14)))


@dataclass
class ValueSet:
    """The values of an `in` list that a column of one type can hold."""

    values: pa.Array

    @staticmethod
    def of(constants: list[Constant], kind: pa.DataType) -> "ValueSet":
        plain = _plain(pa.nulls(0, kind)).type
        if pa.types.is_floating(kind):
            numbers = [_rounded(_number(value, is_ordered=False), kind) for value in constants]
            return ValueSet(_float_keys(pa.array(numbers, pa.float64())))
        if not (is_numeric(kind) or time_kind(kind)):
            return ValueSet(pa.array([_like_the_column(value, kind) for value in constants], kind))
        lowest, highest = _limits(plain)
        counted = (_steps(value, kind, is_ordered=False) for value in constants)
        held = [int(steps) for steps in counted if lowest <= steps <= highest and steps == int(steps)]
        return ValueSet(pa.array([_of_steps(steps, plain) for steps in held], plain))

    @cached_property
    def _in_python(self) -> frozenset[Any]:
        return frozenset(self.values.to_pylist())

    def holds(self, column: pa.Array) -> pa.Array:
        """Return whether each row's value is in the set, at a cost that grows only with the rows."""
        keys = _float_keys(column) if pa.types.is_floating(column.type) else _plain(column)
        if len(self.values) <= max(len(keys), _SHORT_LIST):
            found = pc.is_in(keys, self.values)
        else:  # Arrow would build a hash table of the whole list for each batch
            found = pa.array(np.fromiter(map(self._in_python.__contains__, keys.to_pylist()), bool, len(keys)))
        return pc.and_(found, _all(column, True))


def _float_keys(floats: pa.Array) -> pa.Array:
    """Return integers that are equal where the floats are: one for both zeros, and one for every NaN."""
    numbers = columnar.to_numpy(floats.cast(pa.float64()))
    return pa.array(np.where(np.isnan(numbers), np.nan, numbers + 0.0).view(np.int64))
