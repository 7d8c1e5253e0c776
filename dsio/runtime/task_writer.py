"""Writes the fragments of one task, from new rows or from a stored fragment."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

import numpy as np

from dsio.errors import DsioError
from dsio.runtime.stage import Attempt, WriteResult
from dsio.schema.columnar import Mask
from dsio.schema.types import Columns
from dsio.table import files, layout
from dsio.table.migrations import format1
from dsio.table.records import Fragment
from dsio.table.scans.rows import Arrays, Rows, row_count
from dsio.table.scans.scan import checked_rows
from dsio.table.writer import FragmentWriter, WriteTarget

Transform = Callable[[Rows], Iterable[Arrays]]  # from a fragment's stored rows to the chunks to write


class TaskWriter(AbstractContextManager["TaskWriter"]):
    """Writes shards inside a `with` block, and removes them all if the block fails.

    `place` is the number in the shards' names, or a fragment that they replace, whose number they reuse.
    `rows_per_shard` caps a shard's rows, except with `--keep-together`. With 0, only the shard size limits them.
    """

    def __init__(
        self, attempt: Attempt, target: WriteTarget, split: str, place: Fragment | int, rows_per_shard: int = 0
    ) -> None:
        self._attempt, self._folder = attempt, attempt.env.output
        self._rows_per_shard, self._rows_in_shard = rows_per_shard, 0
        self.sizes: dict[str, int] = {}  # the bytes of each media file that the rows reference
        target = replace(target, folder=self._folder)  # the worker's folder has the credentials
        if isinstance(place, int):
            self._writer = FragmentWriter(target, split, place, sizes=self.sizes)
        else:
            number, part = layout.shard_number(place.shard.name), layout.shard_part(place.shard.name)
            self._writer = FragmentWriter(target, split, number, unit=place.unit, sizes=self.sizes, first_part=part)
        attempt.heartbeat = lambda: self.result().heartbeat()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        is_stored = False
        try:
            if error_type is None:
                self._writer.close()
                is_stored = True
        finally:
            if not is_stored:
                with suppress(DsioError):  # a rerun or `gc` removes what is left
                    self._writer.abandon()
                    self._folder.delete_all(file.name for file in self.result().files())

    def result(self) -> WriteResult:
        return WriteResult(self._writer.fragments, self._writer.stored_features)

    def end_shard(self) -> None:
        self._writer.close()

    def write(self, columns: Arrays, features: Columns, group_starts: Mask | None = None) -> None:
        """Write rows. With `group_starts`, a shard may begin only at the marked rows."""
        if group_starts is not None or not self._rows_per_shard:
            self._writer.write(columns, features, group_starts)
            return
        while count := min(row_count(columns), self._rows_per_shard - self._rows_in_shard):
            self._writer.write({name: column[:count] for name, column in columns.items()}, features)
            columns = {name: column[count:] for name, column in columns.items()}
            self._rows_in_shard = (self._rows_in_shard + count) % self._rows_per_shard
            if not self._rows_in_shard:
                self.end_shard()

    def is_grouped(self, fragment: Fragment) -> bool:
        """Return whether the fragment was written with `--keep-together`."""
        return format1.with_receipt(self._folder, fragment).grouped

    def rewrite_fragment(self, fragment: Fragment, stored: Columns, wanted: Columns, transform: Transform) -> None:
        """Verify a fragment, read it with the `stored` schema, and write `transform(rows)` with the `wanted` schema.

        A `--keep-together` fragment stays in one shard, because its groups are not recorded. Not even its first row is
        marked as a group's start: the writer would then buffer all that follows, to see whether it fits.
        """
        self.sizes |= files.read_links(self._folder, fragment).sizes()
        is_grouped = self.is_grouped(fragment)
        with checked_rows(self._folder, fragment, stored) as rows:
            for chunk in transform(rows):
                self._attempt.check_stop()
                self.write(chunk, wanted, np.zeros(row_count(chunk), bool) if is_grouped else None)
