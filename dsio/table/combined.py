"""Presents several datasets as one, or one dataset with another schema, without reading any rows in advance."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import accumulate

import numpy as np

from dsio.errors import SchemaError, TypeMismatch
from dsio.media.encoded import DISK
from dsio.schema import annotations, schema
from dsio.schema.columnar import Ints
from dsio.schema.types import ClassLabel, Columns
from dsio.shapes.fields import Table
from dsio.shapes.pictures import Pictures, converted
from dsio.storage import Folder
from dsio.storage.checksums import digest
from dsio.table.opening import Split
from dsio.table.scans.rows import Arrays, OpenBatch, Rows, row_count, take_rows
from dsio.values.conform import conform_columns
from dsio.values.decode import MediaAccess

_MAX_ROWS_OPENED = 4096  # Conforming a longer batch would cost too much if only one of its rows is needed.
_CONFORMED_ROW_BYTES = 128  # the estimated size of the labels and the paths that conforming a row copies

Adjust = Callable[[Arrays], Arrays]  # changes some of a part's values, but no type and no row's place


class CombinedShards:
    """Concatenates several splits' shards under one schema. Shard `n` belongs to split `n % len(parts)`."""

    def __init__(self, parts: list[Split], features: Columns, adjustments: Mapping[int, Adjust]) -> None:
        self._parts, self.features, self._adjustments = parts, features, adjustments
        self._shapes = annotations.shapes_in(features)
        self.firsts = [0, *accumulate(part.rows.shards.count for part in parts)]
        self.count, self.size = self.firsts[-1], sum(part.rows.shards.size for part in parts)
        self.is_mapped = all(part.rows.shards.is_mapped for part in parts)
        self.has_random_access = all(part.rows.shards.has_random_access for part in parts)

    def locate(self, position: int) -> tuple[int, int, int]:
        part = bisect_right(self.firsts, position) - 1
        shard, first, stop = self._parts[part].rows.shards.locate(position - self.firsts[part])
        return shard * len(self._parts) + part, first + self.firsts[part], stop + self.firsts[part]

    def batch_starts(self, shard: int) -> list[int]:
        own, part = divmod(shard, len(self._parts))
        return self._parts[part].rows.shards.batch_starts(own)

    def _part(self, shard: int, names: tuple[str, ...]) -> tuple[Split, int, tuple[str, ...]]:
        """Return the shard's part, the shard's number within that part, and the columns to read from it."""
        own, number = divmod(shard, len(self._parts))
        part = self._parts[number]
        present = tuple(name for name in names if name in part.rows.names) or part.rows.names[:1]
        return part, own, (*present, *self._pictures_needed(part, present)) if self._shapes else present

    def _pictures_needed(self, part: Split, names: tuple[str, ...]) -> list[str]:
        """Return the other columns whose pictures are needed to convert these between pixels and normalized numbers."""
        stored = part.rows.shards.features
        shapes = annotations.shapes_in({name: stored[name] for name in names})
        needed = [own.of for path, own in shapes.items() if self._shapes.get(path, own).normalized != own.normalized]
        others = (name for name in stored if name not in names)
        return [name for name in others if any(f"{of}.".startswith(f"{name}.") for of in needed)]

    def _with_shapes_converted(self, part: Split, table: Table) -> Table:
        table, problems = converted(table, self._shapes, Pictures(part.folder.storage if part.folder else DISK))
        for reason in problems.values():
            raise TypeMismatch(reason)
        return Table(
            {name: column for name, column in table.columns.items() if name in part.rows.names}, table.features
        )

    def read(self, shard: int, batch: int, names: tuple[str, ...], keep: bool = True) -> Arrays:
        part, own, part_names = self._part(shard, names)
        return self._conformed(shard, part.rows.shards.read(own, batch, part_names, keep), names)

    def read_some(self, shard: int, batch: int, names: tuple[str, ...], rows: Ints, keep: bool) -> Arrays | None:
        part, own, part_names = self._part(shard, names)
        shards = part.rows.shards
        arrays = shards.read_some(own, batch, part_names, rows, keep)
        arrays = arrays or take_rows(shards.read(own, batch, part_names, keep), rows)
        return self._conformed(shard, arrays, names)

    def open_batch(self, position: int, names: tuple[str, ...], may_fetch: bool) -> OpenBatch | None:
        number = bisect_right(self.firsts, position) - 1
        part, _, part_names = self._part(number, names)
        stored, first = part.rows.shards.features, self.firsts[number]
        cast = [name for name in part_names if name in names and stored[name] != self.features[name]]
        if not all(isinstance(stored[name], ClassLabel) for name in cast):
            return None
        batch = part.rows.shards.open_batch(position - first, part_names, may_fetch=False)
        if batch is None or len(batch.positions) > _MAX_ROWS_OPENED:
            return None
        try:
            arrays = self._conformed(number, batch.arrays, names)
        except SchemaError:  # The rows that do not fit may be outside the selection.
            return None
        memory = _CONFORMED_ROW_BYTES * len(batch.positions)
        positions = range(first + batch.positions.start, first + batch.positions.stop)
        return OpenBatch(positions, arrays, batch.large, batch.memory + memory)

    def prefetch_index(self, positions: list[int], names: tuple[str, ...]) -> bool:
        return False

    def with_folders(self, change: Callable[[Folder], Folder]) -> "CombinedShards":
        return CombinedShards([part.with_folders(change) for part in self._parts], self.features, self._adjustments)

    def _conformed(self, shard: int, arrays: Arrays, names: tuple[str, ...]) -> Arrays:
        part, adjust = self._parts[shard % len(self._parts)], self._adjustments.get(shard % len(self._parts))
        media, stored = MediaAccess(DISK, part.folder), part.rows.shards.features
        located = {name: media.locate(column, stored[name]) for name, column in arrays.items()}
        try:
            if self._shapes:
                table = Table(located, {name: stored[name] for name in located})
                located, stored = self._with_shapes_converted(part, table)
            result = conform_columns(located, stored, {name: self.features[name] for name in names}, row_count(arrays))
        except TypeMismatch as error:
            raise SchemaError(f"the stored values do not fit the type that they were cast to: {error}") from None
        return adjust(result) if adjust else result


def _selects_all(rows: Rows) -> bool:
    return isinstance(rows.positions, range) and rows.positions == range(rows.shards.count)


def combined(parts: list[Split], features: Columns, adjustments: Mapping[int, Adjust] | None = None) -> Split:
    """Concatenate splits lazily, and cast them to `features`. A column that a split lacks is null in its rows.

    `adjustments` are applied to the parts with those numbers. They must follow from the parts, which alone are hashed.
    """
    unselected = [replace(part, rows=replace(part.rows, positions=range(0))) for part in parts]
    shards = CombinedShards(unselected, features, adjustments or {})
    rows = Rows.all(shards)
    if len(parts) == 1:
        rows = replace(rows, positions=parts[0].rows.positions)
    elif not all(_selects_all(part.rows) for part in parts):
        offset_parts = zip(parts, shards.firsts, strict=False)
        shifted = [np.asarray(part.rows.positions, np.int64) + first for part, first in offset_parts]
        rows = replace(rows, positions=np.concatenate(shifted))
    stamps = [part.stamp for part in parts]
    fingerprint = digest([stamps, schema.dumps(features)]) if all(stamps) else None
    folders = [part.folder for part in parts if part.folder]
    # A remote folder is preferred, because it carries the credentials.
    folder = next((folder for folder in folders if not folder.is_local), folders[0] if folders else None)
    return Split(rows, fingerprint, parts[0].info, folder, bases=[base for part in parts for base in part.stored()])
