"""The one record that flows from a source, through every step, to a shard."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from dsio.features.columnar import Ints, Mask
from dsio.features.types import Columns

BATCH_BYTES = 4 * 2**20


class Fault(NamedTuple):
    """Why a sample is bad."""

    cause: str
    reason: str
    key: str | None = None  # where it is more exact than the row's own: a tar's member


Faults: TypeAlias = dict[int, Fault]


@dataclass(frozen=True)
class Batch:
    columns: dict[str, pa.Array]
    features: Columns
    ids: Ints  # for each row, what `origin` takes
    origin: Callable[[int], tuple[str, str]]  # the file that a row came from, and its place in it
    groups: Ints | None = None  # rows with one number share a shard

    def __len__(self) -> int:
        return len(self.ids)

    def slice(self, start: int, stop: int) -> "Batch":
        columns = {name: column[start:stop] for name, column in self.columns.items()}
        return self._with_rows(columns, slice(start, stop))

    def filter(self, keep: Mask) -> "Batch":
        if keep.all():
            return self
        mask = pa.array(keep)
        return self._with_rows({name: column.filter(mask) for name, column in self.columns.items()}, keep)

    def _with_rows(self, columns: dict[str, pa.Array], rows: Any) -> "Batch":
        return replace(
            self, columns=columns, ids=self.ids[rows], groups=None if self.groups is None else self.groups[rows]
        )


def spans(weights: Ints, limit: float) -> Iterator[tuple[int, int]]:
    """Runs of rows that weigh at most `limit`, or are one row."""
    ends = np.cumsum(weights)
    start = 0
    while start < len(ends):
        stop = max(start + 1, int(np.searchsorted(ends, ends[start] - weights[start] + limit, "right")))
        yield start, stop
        start = stop
