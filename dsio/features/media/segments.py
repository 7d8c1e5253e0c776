"""A stretch of a sound or a video. Its path ends in `#t=START,END`, in seconds, as in the W3C's Media Fragments."""

import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.features import columnar

_FRAGMENT = r"#t=[0-9][0-9.e-]*(?:,[0-9][0-9.e-]*)?$"
_PARTS = re.compile(r"#t=([0-9][0-9.e-]*)(?:,([0-9][0-9.e-]*))?$")
_DIGITS = 6
_LONGEST = 10**9  # seconds


class Segment(NamedTuple):
    """`end` is None for the rest of the file."""

    start: float
    end: float | None


def split(path: str) -> tuple[str, Segment | None]:
    """The file, and the stretch of it."""
    if "#t=" in path and (match := _PARTS.search(path)):
        try:
            return path[: match.start()], Segment(float(match[1]), float(match[2]) if match[2] else None)
        except ValueError:
            pass
    return path, None


def join(file: str, segment: Segment | None) -> str:
    """The reverse of `split`."""
    if segment is None:
        return file
    return f"{file}#t=" + ",".join(str(round(time, _DIGITS)) for time in segment if time is not None)


def any_in(paths: pa.Array) -> bool:
    return bool(pc.any(pc.match_substring(paths, "#t=")).as_py())


def split_all(paths: pa.Array) -> tuple[pa.Array, pa.Array | None]:
    """The files, and the ends of the paths, which are "" for whole files. None where all are whole."""
    if not any_in(paths):
        return paths, None
    parts = pc.extract_regex(paths, rf"(?s)^(?P<file>.*)(?P<end>{_FRAGMENT})")
    files, ends = parts.flatten()
    return pc.coalesce(files, paths), ends.fill_null("")


def join_all(files: pa.Array, ends: pa.Array) -> pa.Array:
    """The reverse of `split_all`."""
    return pc.binary_join_element_wise(files, ends, "")


def bounds(ends: pa.Array) -> tuple[columnar.Ints, columnar.Ints]:
    """The starts and the ends in seconds, from `split_all`. NaN where there is none."""
    parts = pc.extract_regex(ends, r"^#t=(?P<start>[^,]+),?(?P<end>.*)$").flatten()
    start, end = (pc.if_else(pc.equal(text, ""), None, text).cast(pa.float64()) for text in parts)
    return columnar.to_numpy(start), columnar.to_numpy(end)


def _seconds(values: Any, count: int) -> tuple[columnar.Ints, columnar.Mask]:
    """As floats with NaN for a null, and where a value is no number."""
    if values is None:
        return np.full(count, np.nan), np.zeros(count, bool)
    column = values if isinstance(values, pa.Array) else pa.array(values)
    if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)):
        if pa.types.is_string(column.type):  # the other cells of a text table are still good
            is_number = pc.match_substring_regex(column, r"^ *-?[0-9]+(\.[0-9]*)? *$")
            numbers = pc.utf8_trim_whitespace(pc.if_else(is_number, column, None)).cast(pa.float64())
            return columnar.to_numpy(numbers), columnar.to_mask(pc.invert(is_number))
        return np.full(count, np.nan), columnar.to_mask(column.is_valid())
    return columnar.to_numpy(column.cast(pa.float64(), safe=False)), np.zeros(count, bool)


def with_segments(column: pa.Array, starts: Any, durations: Any) -> tuple[pa.Array, dict[int, str]]:
    """A media column whose values are these stretches of what they were, and why some cannot be."""
    data, paths = column.flatten()
    (start, is_bad_start), (duration, is_bad_duration) = (_seconds(it, len(column)) for it in (starts, durations))
    is_cut = columnar.to_mask(column.is_valid()) & ~(np.isnan(start) & np.isnan(duration))
    start = np.where(np.isnan(start), 0, start)
    is_bad = is_cut & ((start < 0) | (duration < 10**-_DIGITS) | (np.fmax(start, duration) > _LONGEST))
    is_bad |= is_bad_start | is_bad_duration
    failures = {
        row: f"its start is {_shown(starts, row)} and its duration {_shown(durations, row)}; they must be seconds, "
        "from 0 on and above 0"
        for row in np.flatnonzero(is_bad).tolist()
    }
    files, ends = split_all(paths.fill_null(""))
    end = start + duration
    if ends is not None:  # a stretch of a stretch
        outer_start, outer_end = bounds(ends)
        shift = np.nan_to_num(outer_start)
        start, end = start + shift, np.fmin(end + shift, outer_end)
    is_cut &= ~is_bad
    start_text, end_text = (
        pa.array(it.round(_DIGITS) + 0.0, mask=np.isnan(it)).cast(pa.string()) for it in (start, end)
    )
    times = pc.coalesce(pc.binary_join_element_wise(start_text, end_text, ","), start_text)
    cut = pc.binary_join_element_wise(files, times, "#t=")
    return columnar.make_media(data, pc.if_else(pa.array(is_cut), cut, paths)), failures


def _shown(values: Any, row: int) -> str:
    value = None if values is None else values[row]
    return repr(value.as_py() if isinstance(value, pa.Scalar) else value)
