"""Stores sets of row numbers as runs, so that a set's size depends on its number of gaps rather than rows."""

import zlib
from collections.abc import Iterable

import numpy as np

from dsio.schema.columnar import Ints, Mask, offsets_of


class RowSet:
    """Represents a set of row numbers by ascending `edges`: the first run is `range(edges[0], edges[1])`, and so on."""

    def __init__(self, edges: Ints | list[int] | None = None) -> None:
        # An edge that comes twice bounds an empty run or an empty gap, so the pair cancels out.
        values, counts = np.unique(np.asarray([] if edges is None else edges, np.int64), return_counts=True)
        self.edges: Ints = values[counts % 2 == 1]

    @staticmethod
    def of_mask(mask: Mask) -> "RowSet":
        return RowSet(np.flatnonzero(np.diff(mask, prepend=False, append=False)))

    @staticmethod
    def of_numbers(numbers: Ints) -> "RowSet":
        """Return the set of these rows, which must differ from each other."""
        return RowSet(np.concatenate([numbers, numbers + 1]))

    @staticmethod
    def joined(parts: Iterable[tuple[int, "RowSet"]]) -> "RowSet":
        """Return the union of disjoint sets, each shifted by the offset that is paired with it."""
        return RowSet(np.concatenate([np.zeros(0, np.int64), *(rows.edges + first for first, rows in parts)]))

    @staticmethod
    def decode(data: bytes) -> "RowSet":
        return RowSet(np.frombuffer(zlib.decompress(data), "<i8").cumsum())

    def encode(self) -> bytes:
        """Return the distances between the edges as little-endian int64, compressed with zlib."""
        return zlib.compress(np.diff(self.edges, prepend=0).astype("<i8").tobytes(), 1)

    def __len__(self) -> int:
        return int((self.edges[1::2] - self.edges[::2]).sum())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RowSet) and np.array_equal(self.edges, other.edges)

    def __or__(self, other: "RowSet") -> "RowSet":
        return self._combined(other, np.logical_or)

    def __and__(self, other: "RowSet") -> "RowSet":
        return self._combined(other, np.logical_and)

    def __sub__(self, other: "RowSet") -> "RowSet":
        return self._combined(other, np.greater)

    def _combined(self, other: "RowSet", operation: np.ufunc) -> "RowSet":
        edges = np.union1d(self.edges, other.edges)
        return RowSet(edges[np.diff(operation(self.contains(edges), other.contains(edges)), prepend=False)])

    @property
    def leading(self) -> int:
        """Gives the number of consecutive rows in the set, starting at row 0."""
        return int(self.edges[1]) if len(self.edges) and self.edges[0] == 0 else 0

    def contains(self, numbers: Ints) -> Mask:
        """Return a boolean mask of which of these row numbers are in the set."""
        is_inside: Mask = self.edges.searchsorted(numbers, "right") % 2 == 1
        return is_inside

    def numbers(self) -> Ints:
        """Return the rows in ascending order."""
        starts, lengths = self.edges[::2], self.edges[1::2] - self.edges[::2]
        numbers: Ints = np.arange(lengths.sum()) + np.repeat(starts - offsets_of(lengths)[:-1], lengths)
        return numbers

    def window(self, first: int, count: int) -> "RowSet":
        """Return the part of the set in `range(first, first + count)`, renumbered from 0."""
        low, high = self.edges.searchsorted([first, first + count], "right")
        return RowSet(self.edges[low - low % 2 : high + high % 2].clip(first, first + count) - first)

    def after_deleting(self, deleted: "RowSet") -> "RowSet":
        """Remove the `deleted` rows, and renumber the rest as if those rows had never existed."""
        starts, stops = deleted.edges[::2], deleted.edges[1::2]
        begun = starts.searchsorted(self.edges)  # the deleted runs that begin below each edge
        overhang = (np.append(0, stops)[begun] - self.edges).clip(0)
        return RowSet(self.edges - offsets_of(stops - starts)[begun] + overhang)
