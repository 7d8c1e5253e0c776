"""The second half of a shuffle: each task gathers one span of keys from all units' files, into one shard."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from dsio.features import columnar, schema
from dsio.features.columnar import Ints
from dsio.features.types import Columns
from dsio.run.exchange.drops import Drops
from dsio.run.exchange.sorted_files import KEYS, Cell, SortedReader, equal_spans, keys_of
from dsio.run.exchange.spreading import exchanged_schema
from dsio.run.progress import Heartbeat
from dsio.run.rewrite import conformed
from dsio.run.stage import Attempt, Stage, Task, WriteResult
from dsio.run.task_writer import TaskWriter
from dsio.sources.batch import BATCH_BYTES, spans
from dsio.storage.checksums import digest
from dsio.table.records import SortedFile
from dsio.table.writer import WriteTarget

_LARGE_ROW_BYTES = 2**18
_MOST_JOINED_BYTES = 2**30


class Exchanged(NamedTuple):
    """A unit's file of one split's rows. A row's position in the job is `first` and its place."""

    file: SortedFile
    features: str
    first: int


class KeyRange(msgspec.Struct, frozen=True, gc=False):
    """Of one split's keys."""

    split: str
    start: int
    stop: int
    number: int  # for its shard's name


@dataclass
class Gather(Stage[KeyRange, WriteResult]):
    """Rows with one key are a group if `is_grouped`, and keep their order."""

    phase = "shuffling"
    checkpoint_type = WriteResult

    target: WriteTarget
    features: str
    files: dict[str, list[Exchanged]]  # by split
    drops: Drops
    is_grouped: bool

    def tasks(self, split: str, size: int, shards: int, first_number: int) -> list[Task[KeyRange]]:
        inputs = digest([self.files[split], self.drops.files, self.features, self.target.shard_folder(split)])
        return [
            Task(digest([inputs, it.start, it.stop]), size // shards, KeyRange(split, it.start, it.stop, number))
            for number, it in enumerate(equal_spans(range(KEYS), shards), first_number)
        ]

    def __call__(self, task: Task[KeyRange], attempt: Attempt) -> WriteResult:
        output, span, piece = attempt.env.output, range(task.work.start, task.work.stop), self.drops.sizing.piece
        files, features_of = self.files[task.work.split], cache(schema.loads)
        schema_of = cache(lambda text: exchanged_schema(features_of(text)))
        reader = SortedReader(output, [it.file for it in files], span, lambda n: schema_of(files[n].features), piece)
        drops, wanted = self.drops.reader(output, span), schema.loads(self.features)
        windows, done = equal_spans(span, 1 + reader.size // piece), 0
        with TaskWriter(attempt, self.target, task.work.split, task.work.number) as writer:
            attempt.heartbeat = lambda: Heartbeat(share=done / len(windows))
            for window in windows:
                attempt.check_stop()
                parts, positions = [], []
                for cell in reader.read(window):
                    _, stored, first = files[cell.file]
                    parts.append(
                        cell.records if stored == self.features else _widened(cell, features_of(stored), wanted)
                    )
                    positions.append(first + columnar.to_numpy(cell.records["place"]))
                    writer.sizes |= msgspec.json.decode(cell.note or b"{}")
                if parts:
                    self._write(writer, parts, np.concatenate(positions), Drops.within(drops, window), wanted)
                done += 1
        return writer.result()

    def _write(
        self, writer: TaskWriter, parts: list[pa.RecordBatch], positions: Ints, dropped: Ints, features: Columns
    ) -> None:
        keys = np.concatenate(list(map(keys_of, parts)))
        order = np.lexsort((positions, keys))
        order = order[~np.isin(positions[order], dropped)]
        starts, done = np.diff(keys[order], prepend=-1) != 0, 0
        for records in _taken(parts, order):
            columns = dict(zip(features, records.columns[2:], strict=True))
            writer.write(columns, features, starts[done : done + len(records)] if self.is_grouped else None)
            done += len(records)


def _widened(cell: Cell, stored: Columns, wanted: Columns) -> pa.RecordBatch:
    columns = conformed(dict(zip(stored, cell.records.columns[2:], strict=True)), stored, wanted, "the rows")
    return pa.RecordBatch.from_arrays([*cell.records.columns[:2], *columns.values()], schema=exchanged_schema(wanted))


def _taken(parts: list[pa.RecordBatch], order: Ints) -> Iterator[pa.RecordBatch]:
    """These rows of all parts together. It empties `parts`. Large rows are not joined: an array holds only 2 GB."""
    firsts = columnar.offsets_of(list(map(len, parts)))
    size = sum(part.nbytes for part in parts)
    if size < min(_MOST_JOINED_BYTES, _LARGE_ROW_BYTES * firsts[-1]):
        joined = pa.concat_batches(parts)
        parts.clear()
        for start, stop in spans(np.full(len(order), size // len(joined)), BATCH_BYTES * 0.9):
            yield joined.take(order[start:stop])
        return
    which = np.searchsorted(firsts, order, "right") - 1
    breaks = np.flatnonzero((np.diff(order, prepend=-2) != 1) | (np.diff(which, prepend=-1) != 0))
    for start, stop in pairwise([*breaks.tolist(), len(order)]):
        yield parts[which[start]].slice(order[start] - firsts[which[start]], stop - start)
