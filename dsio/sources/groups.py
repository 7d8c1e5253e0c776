"""Runs of adjacent rows with one value, which `keep_together` keeps in one shard."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.errors import OptionError, did_you_mean
from dsio.features import nanoseconds
from dsio.features.columnar import Ints, Mask, to_mask


class GroupNumbers:
    """Follows the runs across batches."""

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
    """The column that `keep_together` names."""
    if name not in columns:
        raise OptionError(f"--keep-together names {name!r}, which is no column{did_you_mean(name, columns)}")
    return columns[name]
