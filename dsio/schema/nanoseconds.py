"""Represents timestamps, times and durations that are finer than a microsecond as Python values.

pyarrow needs pandas for these, and truncates a time of day even then. The classes here extend Python's own with a
`nanosecond` attribute, which they keep when they are compared, printed, pickled or stored. Arithmetic drops it.
"""

import datetime
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pyarrow as pa

from dsio.schema import columnar

TIMES = (datetime.datetime, datetime.time, datetime.timedelta)


def split(value: Any) -> tuple[Any, int]:
    """Split a dsio or pandas time into a standard `datetime` value and nanoseconds. Other values give (value, 0)."""
    if type(value) in TIMES or not isinstance(value, TIMES):
        return value, 0
    rest = getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0)
    if isinstance(value, datetime.timedelta):
        return datetime.timedelta(value.days, value.seconds, value.microseconds), rest
    clock = datetime.time(value.hour, value.minute, value.second, value.microsecond, value.tzinfo, fold=value.fold)
    return (datetime.datetime.combine(value.date(), clock) if isinstance(value, datetime.datetime) else clock), rest


def join(value: Any, rest: int) -> Any:
    """Add `rest` nanoseconds (0 to 999) to a datetime, time or timedelta. This reverses `split`."""
    if not rest:
        return value
    if isinstance(value, datetime.timedelta):
        joined: _WithNanoseconds = Timedelta(value.days, value.seconds, value.microseconds)
    elif isinstance(value, datetime.datetime):
        joined = Datetime.combine(value.date(), value.timetz())
    else:
        joined = Time(value.hour, value.minute, value.second, value.microsecond, value.tzinfo, fold=value.fold)
    joined.nanosecond = rest
    return joined


def _comparison(compare: Callable[[Any, Any], bool]) -> Any:
    return lambda self, other: compare(split(self), split(other)) if isinstance(other, TIMES) else NotImplemented


class _WithNanoseconds:
    nanosecond = 0

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __hash__(self) -> int:
        return hash(split(self)[0])

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return join, split(self)

    def __repr__(self) -> str:
        return "{!r} + {} ns".format(*split(self))

    def __str__(self) -> str:
        value, rest = split(self)
        if isinstance(value, datetime.timedelta):
            return f"{str(value).partition('.')[0]}.{value.microseconds:06}{rest:03}"
        whole, _, fraction_and_zone = value.isoformat(timespec="microseconds").replace("T", " ").partition(".")
        return f"{whole}.{fraction_and_zone[:6]}{rest:03}{fraction_and_zone[6:]}"


class Datetime(_WithNanoseconds, datetime.datetime):
    """Adds nanoseconds to a timestamp."""


class Time(_WithNanoseconds, datetime.time):
    """Adds nanoseconds to a time of day."""


class Timedelta(_WithNanoseconds, datetime.timedelta):
    """Adds nanoseconds to a duration."""


def with_unit(kind: pa.DataType, unit: str) -> pa.DataType:
    """Return a timestamp, time or duration type with its unit changed to `us` or `ns`."""
    if pa.types.is_timestamp(kind):
        return pa.timestamp(unit, kind.tz)
    return pa.duration(unit) if pa.types.is_duration(kind) else pa.time64(unit)


def to_python(column: pa.Array, use_pandas: bool = True) -> list[Any]:
    """Convert a flat column to a list without losing nanoseconds. `use_pandas` prefers pandas' time classes."""
    if getattr(column.type, "unit", None) != "ns":
        return list(column.to_pylist())
    if use_pandas and not pa.types.is_time(column.type):
        with suppress(ValueError):  # pyarrow raises this if pandas is missing.
            return list(column.to_pylist())
    microseconds, rests = divmod(columnar.to_numpy(column.view(pa.int64()).fill_null(0)), 1000)
    coarse = pa.array(microseconds, mask=columnar.to_mask(column.is_null())).view(with_unit(column.type, "us"))
    return list(map(join, coarse.to_pylist(), rests.tolist()))
