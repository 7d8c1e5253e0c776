"""Finds the bounds of the group around a window's row. A group is a run of rows with equal values in a column."""

from collections.abc import Callable

import numpy as np

from dsio.schema.columnar import Ints

_FIRST_STEP, _ROWS_AT_ONCE = 256, 2**16


def bounds_among(rows: Ints, codes: Ints, centers: Ints) -> tuple[Ints, Ints]:
    """Return the first and last row of each center's group, among the ascending `rows` whose values are `codes`."""
    begins_group = (np.diff(rows) > 1) | (np.diff(codes) != 0)
    starts = np.array([0, *(np.flatnonzero(begins_group) + 1), len(rows)])
    following = starts.searchsorted(rows.searchsorted(centers), "right")
    return rows[starts[following - 1]], rows[starts[following] - 1]


def _last_rows(codes_of: Callable[[Ints], Ints], centers: Ints, limits: Ints) -> Ints:
    """Return the last row of each center's group, or its limit if that comes first. The centers ascend strictly."""
    # A scan stops at the next center, whose own scan continues from there, so no row is read for two centers.
    stops = np.minimum(limits, np.append(centers[1:], limits[-1]))
    reached, has_ended, step = centers.copy(), np.zeros(len(centers), bool), _FIRST_STEP
    while len(scanning := np.flatnonzero(~has_ended & (reached < stops))):
        step = min(2 * step, max(1, _ROWS_AT_ONCE // len(scanning)))
        rows = np.minimum(reached[scanning, None] + np.arange(step + 1), stops[scanning, None])
        distinct = np.unique(rows)
        codes = codes_of(distinct)[distinct.searchsorted(rows)]
        is_same = np.logical_and.accumulate(codes == codes[:, :1], axis=1)
        reached[scanning] = rows[np.arange(len(rows)), is_same.sum(axis=1) - 1]
        has_ended[scanning] = ~is_same[:, -1]
    ends = np.minimum.accumulate(np.where(has_ended, reached, limits[-1])[::-1])[::-1]
    last: Ints = np.minimum(ends, limits)
    return last


def bounds_by_scanning(codes_of: Callable[[Ints], Ints], centers: Ints, first: Ints, last: Ints) -> tuple[Ints, Ints]:
    """Narrow each center's `first` and `last` row to its group, reading a bounded number of rows at a time.

    `codes_of` takes ascending rows, and returns equal numbers for rows that have equal values in the group column.
    """
    distinct, index, inverse = np.unique(centers, return_index=True, return_inverse=True)
    # With the row numbers negated, the scan for the last row finds the first.
    backwards = _last_rows(lambda rows: codes_of(-rows[::-1])[::-1], -distinct[::-1], -first[index][::-1])
    return -backwards[::-1][inverse], _last_rows(codes_of, distinct, last[index])[inverse]
