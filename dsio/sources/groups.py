"""Finds the runs of adjacent rows with equal values, which `--keep-together` keeps in one shard."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.errors import OptionError, did_you_mean
from dsio.schema import nanoseconds
from dsio.schema.columnar import Ints, Mask, to_mask


class GroupNumbers:
    """Numbers the runs of equal values in a column, continuing from batch to batch."""

    def __init__(self) -> None:
        self._last: list[object] = []
        self._count = 0

    def starts(self, column: pa.Array) -> Mask:
        if pa.types.is_nested(column.type):
            raise OptionError("--keep-together needs a column of plain values, such as an episode's number")
        starts = np.zeros(len(column), bool)
        if len(column):
            starts[0] = self._last != nanoseconds.to_python(column[:1])
            if column.null_count < len(column):
                before, after = column[:-1], column[1:]
                starts[1:] = to_mask(pc.not_equal(before, after)) | to_mask(pc.xor(before.is_null(), after.is_null()))
            self._last = nanoseconds.to_python(column[-1:])
        return starts

    def number(self, column: pa.Array) -> Ints:
        starts = self.starts(column)
        numbers = self._count + np.cumsum(starts)
        self._count += int(starts.sum())
        return numbers


def group_column(columns: Mapping[str, pa.Array], name: str) -> pa.Array:
    """Return the column that `--keep-together` names, or raise `OptionError`."""
    if name not in columns:
        raise OptionError(f"--keep-together names {name!r}, which is no column{did_you_mean(name, columns)}")
    return columns[name]
