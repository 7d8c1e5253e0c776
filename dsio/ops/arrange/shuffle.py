"""Defines the second half of a shuffle: each task gathers one range of keys from all units' files into a shard."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from dsio.batch import BATCH_BYTES, spans
from dsio.ops.exchange.drops import Drops, dropped_positions
from dsio.ops.exchange.partitioning import exchange_schema
from dsio.ops.exchange.sorted_files import KEYS, Cell, SortedReader, equal_spans, keys_of
from dsio.ops.rewrite import conformed
from dsio.runtime.progress import Heartbeat
from dsio.runtime.stage import Attempt, Stage, Task, WriteResult
from dsio.runtime.task_writer import TaskWriter
from dsio.schema import columnar, schema
from dsio.schema.columnar import Ints
from dsio.schema.types import Columns
from dsio.storage.checksums import digest
from dsio.table.records import SortedFile
from dsio.table.writer import WriteTarget

_LARGE_ROW_BYTES = 2**18
_MAX_JOINED_BYTES = 2**30


class ExchangeFile(NamedTuple):
    """Describes a unit's file of one split's rows. A row's position in the job is `first` plus its `place`."""

    file: SortedFile
    features: str
    first: int


class KeyRange(NamedTuple):
    """Describes one shuffle task: the range of shuffle keys that it gathers for one split."""

    split: str
    keys: range
    number: int  # for the shard's name


@dataclass
class Gather(Stage[KeyRange, WriteResult]):
    """Writes the exchange's rows to shards in key order. If `is_grouped`, rows with the same key share a shard."""

    phase = "shuffling"
    checkpoint_type = WriteResult

    target: WriteTarget
    features: str
    files: dict[str, list[ExchangeFile]]  # by split
    drops: Drops
    is_grouped: bool

    def tasks(self, split: str, size: int, shards: int, first_number: int) -> list[Task[KeyRange]]:
        inputs = digest([self.files[split], self.drops.files, self.features, self.target.shard_folder(split)])
        return [
            Task(digest([inputs, span.start, span.stop]), size // shards, KeyRange(split, span, number))
            for number, span in enumerate(equal_spans(range(KEYS), shards), first_number)
        ]

    def __call__(self, task: Task[KeyRange], attempt: Attempt) -> WriteResult:
        output, span, buffer_bytes = attempt.env.output, task.work.keys, self.drops.sizing.buffer_bytes
        files, features_of = self.files[task.work.split], cache(schema.loads)
        schema_of = cache(lambda text: exchange_schema(features_of(text)))
        sorted_files = [source.file for source in files]
        reader = SortedReader(output, sorted_files, span, lambda file: schema_of(files[file].features), buffer_bytes)
        drops, wanted = self.drops.reader(output, span), schema.loads(self.features)
        windows, done = equal_spans(span, 1 + reader.size // buffer_bytes), 0
        with TaskWriter(attempt, self.target, task.work.split, task.work.number) as writer:
            attempt.heartbeat = lambda: Heartbeat(share=done / len(windows))
            for window in windows:
                attempt.check_stop()
                parts, positions = [], []
                for cell in reader.read(window):
                    _, stored, first = files[cell.file]
                    is_final = stored == self.features
                    parts.append(cell.records if is_final else _widened(cell, features_of(stored), wanted))
                    positions.append(first + columnar.to_numpy(cell.records["place"]))
                    writer.sizes |= msgspec.json.decode(cell.note or b"{}")
                if parts:
                    self._write(writer, parts, np.concatenate(positions), dropped_positions(drops, window), wanted)
                done += 1
        return writer.result()

    def _write(
        self, writer: TaskWriter, parts: list[pa.RecordBatch], positions: Ints, dropped: Ints, features: Columns
    ) -> None:
        keys = np.concatenate(list(map(keys_of, parts)))
        order = np.lexsort((positions, keys))
        order = order[~np.isin(positions[order], dropped)]
        starts, done = np.diff(keys[order], prepend=-1) != 0, 0
        for records in _take_rows(parts, order):
            columns = dict(zip(features, records.columns[2:], strict=True))
            writer.write(columns, features, starts[done : done + len(records)] if self.is_grouped else None)
            done += len(records)


def _widened(cell: Cell, stored: Columns, wanted: Columns) -> pa.RecordBatch:
    columns = conformed(dict(zip(stored, cell.records.columns[2:], strict=True)), stored, wanted, "the rows")
    return pa.RecordBatch.from_arrays([*cell.records.columns[:2], *columns.values()], schema=exchange_schema(wanted))


def _take_rows(parts: list[pa.RecordBatch], order: Ints) -> Iterator[pa.RecordBatch]:
    """Yield the rows of the concatenated `parts` at the indices `order`. It may empty `parts` to free their memory.

    Parts with large rows are not concatenated, because an Arrow array is limited to 2 GB.
    """
    firsts = columnar.offsets_of(list(map(len, parts)))
    size = sum(part.nbytes for part in parts)
    if size < min(_MAX_JOINED_BYTES, _LARGE_ROW_BYTES * firsts[-1]):
        joined = pa.concat_batches(parts)
        parts.clear()
        for start, stop in spans(np.full(len(order), size // len(joined)), BATCH_BYTES * 0.9):
            yield joined.take(order[start:stop])
        return
    part_numbers = np.searchsorted(firsts, order, "right") - 1
    breaks = np.flatnonzero((np.diff(order, prepend=-2) != 1) | (np.diff(part_numbers, prepend=-1) != 0))
    for start, stop in pairwise([*breaks.tolist(), len(order)]):
        yield parts[part_numbers[start]].slice(order[start] - firsts[part_numbers[start]], stop - start)
