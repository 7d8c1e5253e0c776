"""The stages that find duplicates among all rows' hashes. Later stages leave those rows out."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from dsio.features import columnar, hashing, schema
from dsio.features.columnar import Ints
from dsio.features.conform import conform_leniently
from dsio.features.decode import MediaAccess
from dsio.run.exchange import hashes
from dsio.run.exchange.drops import DROPS, Drops
from dsio.run.exchange.sorted_files import KEYS, Sizing, SortedReader, SortedWriter, equal_spans
from dsio.run.stage import Attempt, Stage, Task, WriteResult
from dsio.sources.splits import split_of_folder
from dsio.storage import Folder
from dsio.storage.checksums import HashingUpload, digest, uploading
from dsio.table import layout
from dsio.table.records import Duplicate, Fragment, SortedFile, StoredFile
from dsio.table.rows import row_count
from dsio.table.scan import rows_of
from dsio.table.writer import WriteTarget

# A row's rank says which copy of a value stays: the one with the lowest.
DELETED_RANK, OTHER_RANK = -1, 2
_RANKS: dict[str | None, int] = {"test": 0, "validation": 1}

DELETED_ROW = "a deleted row"
STORED_ROW = "the stored split "  # begins the name of a row whose source is not known
_LINES_AT_ONCE = 2**14


def rank_of(split: str) -> int:
    """Return the rank of a split's rows. The first word that names a split counts, as in `test.clean`."""
    words = filter(None, map(split_of_folder, re.findall("[a-z]+", split.lower())))
    return _RANKS.get(next(words, None), OTHER_RANK)


class Hashed(WriteResult, frozen=True, gc=False):
    """Of stored rows."""

    files_of_hashes: list[SortedFile] = msgspec.field(default_factory=list)

    def other_files(self) -> list[StoredFile]:
        return [it.file for it in self.files_of_hashes]


@dataclass
class HashStored(Stage[tuple[Fragment, str, int], Hashed]):
    """For rows that went in without being deduped by this column. A task has a fragment, its split and first row."""

    phase = "hashing the stored rows"
    checkpoint_type = Hashed

    target: WriteTarget
    features: str
    column: str
    sizing: Sizing
    version: int
    final_features: str  # which the rows are about to get, and are hashed in

    def task(self, fragment: Fragment, split: str, first: int) -> Task[tuple[Fragment, str, int]]:
        # All of the fragment's files count, since an update may keep the shard.
        name = digest([self.phase, fragment.files(), self.features, self.final_features, split, first])
        return Task(name, fragment.shard.size, (fragment, split, first))

    def __call__(self, task: Task[tuple[Fragment, str, int]], attempt: Attempt) -> Hashed:
        (fragment, split, first), output = task.work, attempt.env.output
        rows = rows_of(output, [fragment], schema.loads(self.features))
        rows = rows.with_columns(name for name in rows.names if f"{self.column}.".startswith(f"{name}."))
        media = MediaAccess(attempt.env.source, output)
        of_file = lru_cache(4096)(lambda path: hashes.file_checksum(media.storage, media.located(path)))
        writer = SortedWriter(output, f"{layout.RUNS}/{self.target.run}/{self.target.new_attempt()}", self.sizing)
        final = hashing.type_at(schema.loads(self.final_features), self.column)
        for chunk in rows.chunks() if rows.names else ():
            attempt.check_stop()
            if found := columnar.find_field(chunk, rows.features, self.column):
                names = [
                    f"{STORED_ROW}{split}, row {first + row} of version {self.version}"
                    for row in range(row_count(chunk))
                ]
                if not hashing.keeps_hashes(found[1], final):
                    found = conform_leniently(*found, final)[0], final  # the rewrite reports what does not fit
                writer.add(hashes.records(hashing.plain_values(*found, of_file), names))
            first += row_count(chunk)
        writer.flush()
        return Hashed([], [], writer.files)


class Judged(WriteResult, frozen=True, gc=False):
    """Of one span of hashes."""

    kept: list[SortedFile] = msgspec.field(default_factory=list)
    drops: list[SortedFile] = msgspec.field(default_factory=list)
    record: StoredFile | None = None
    by_stretch: dict[int, int] = msgspec.field(default_factory=dict)  # how many rows each loses
    recorded: list[SortedFile] = msgspec.field(default_factory=list)  # of stored rows that had none on record
    leaks: int = 0  # new rows of a split for evaluation whose copy is stored in a split of a higher rank
    first_leak: tuple[Duplicate, int] | None = None  # with the new row's position

    def other_files(self) -> list[StoredFile]:
        return [it.file for it in (*self.kept, *self.drops, *self.recorded)] + ([self.record] if self.record else [])


class NewHashes(NamedTuple):
    """A unit's file, and for each split that its rows may go to, the position of the first."""

    file: SortedFile
    firsts: list[int]
    rank: int  # of its split in the source; ranking by a holdout would draw repeated values into test more often
    must_stay: bool  # its rows may give way only to stored rows whose rank is no higher


class StoredHashes(NamedTuple):
    """A file of the hashes of stored or deleted rows. Where their splits are not known, it has `OTHER_RANK`."""

    file: SortedFile
    rank: int
    is_to_be_recorded: bool = False


def total_size(stored: list[StoredHashes], new: list[NewHashes]) -> int:
    """Return the bytes of all these files of hashes."""
    return sum(source.file.file.size for source in stored) + sum(source.file.file.size for source in new)


@dataclass
class FindDuplicates(Stage[tuple[int, int], Judged]):
    """Keeps one row of each hash: a `stored` one, else the first of the `new` ones with the lowest rank.

    A task has a span of keys. The `stored` files are in the order of their ranks.

    `stretches` are the positions that begin the runs of rows for which the losses are counted.
    """

    phase = "finding duplicates"
    checkpoint_type = Judged

    target: WriteTarget
    stored: list[StoredHashes]
    new: list[NewHashes]
    stretches: list[int]
    drops: Drops
    is_shuffled: bool

    def tasks(self) -> list[Task[tuple[int, int]]]:
        size = total_size(self.stored, self.new)
        spans = equal_spans(range(KEYS), 1 + size // self.drops.sizing.piece)
        inputs = digest([self.stored, self.new, self.stretches])
        return [Task(digest([inputs, it.start, it.stop]), size // len(spans), (it.start, it.stop)) for it in spans]

    def __call__(self, task: Task[tuple[int, int]], attempt: Attempt) -> Judged:
        with ExitStack() as stack:
            judge = _Judge(self, replace(self.target, folder=attempt.env.output), stack)
            folder, span = attempt.env.output, range(*task.work)
            held, size = [], 0  # one value may have far more rows than fit in memory
            for records in chain(self._stored_records(folder, span, judge), self._new_records(folder, span)):
                attempt.check_stop()
                held.append(records)
                size += records.nbytes
                if size > self.drops.sizing.piece // 2:
                    judge.take(held)
                    held, size = [], 0
            judge.take(held)
            return judge.result()

    def _stored_records(self, folder: Folder, span: range, judge: "_Judge") -> Iterator[pa.RecordBatch]:
        files = [source.file for source in self.stored]
        reader = SortedReader(folder, files, span, lambda file: hashes.KEPT, self.drops.sizing.piece)
        for file, records, _ in reader.read(span):
            if self.stored[file].is_to_be_recorded:
                judge.recorded.add(records)
            absent, ranks = np.full(len(records), -1), np.full(len(records), self.stored[file].rank, np.int8)
            yield pa.record_batch([*records.columns, absent, absent, ranks], _JUDGED)

    def _new_records(self, folder: Folder, span: range) -> Iterator[pa.RecordBatch]:
        """Yield the hashes rank after rank, and within one in their rows' order."""
        for rank in sorted({source.rank for source in self.new}):
            sources = [source for source in self.new if source.rank == rank]
            files = [source.file for source in sources]
            reader = SortedReader(folder, files, span, lambda file: hashes.NEW, self.drops.sizing.piece)
            for file, records, _ in reader.read(span):
                source = sources[file]
                firsts = np.array(source.firsts)[columnar.to_numpy(records["target"])]
                positions = firsts + columnar.to_numpy(records["place"])
                keys = columnar.to_numpy(records["shuffle_key"]) if self.is_shuffled else positions * self.drops.scale
                ranks = np.full(len(records), rank if source.must_stay else OTHER_RANK, np.int8)
                yield pa.record_batch([*records.columns[:3], keys, positions, ranks], _JUDGED)


# A stored row has -1 as its key for dropping and as its position.
_JUDGED = pa.schema([*hashes.KEPT, ("drop_key", pa.int64()), ("position", pa.int64()), ("rank", pa.int8())])


class _Judge:
    """Holds the first row of each hash so far, and writes down the later ones."""

    def __init__(self, stage: FindDuplicates, target: WriteTarget, stack: ExitStack) -> None:
        self._stage, self._folder, self._stack, self._attempt = stage, target.folder, stack, target.new_attempt()
        self._firsts = pa.RecordBatch.from_pylist([], _JUDGED)
        self._drops = SortedWriter(target.folder, f"{layout.RUNS}/{target.run}/{self._attempt}", stage.drops.sizing)
        self._record_name = f"{layout.DEDUPE}/{self._attempt}-0.jsonl"
        self._record: HashingUpload | None = None
        self._by_stretch: Counter[int] = Counter()
        self._leaks = 0
        self._first_leak: tuple[Duplicate, int] | None = None
        self.recorded = SortedWriter(target.folder, f"{layout.DEDUPE}/{target.new_attempt()}", stage.drops.sizing)

    def take(self, later: list[pa.RecordBatch]) -> None:
        records = pa.concat_batches([self._firsts, *later])
        keys, rest, positions = (columnar.to_numpy(records[name]) for name in ("key", "rest", "position"))
        order = np.lexsort((rest, keys))  # which is stable
        is_first = np.ones(len(order), bool)
        is_first[1:] = (np.diff(keys[order]) != 0) | (np.diff(rest[order]) != 0)
        goes = ~is_first & (positions[order] >= 0)
        rows, kept = order[goes], order[is_first][np.cumsum(is_first)[goes] - 1]
        self._drop(records, rows, kept)
        ranks = columnar.to_numpy(records["rank"])
        (leaks,) = ((positions[kept] < 0) & (ranks[rows] < ranks[kept])).nonzero()
        if len(leaks):
            names = records["sample"].take([rows[leaks[0]], kept[leaks[0]]]).to_pylist()
            self._first_leak = self._first_leak or (Duplicate(*names), int(positions[rows[leaks[0]]]))
            self._leaks += len(leaks)
        self._firsts = records.take(order[is_first])

    def _drop(self, records: pa.RecordBatch, rows: Ints, kept: Ints) -> None:
        drops = records.select(["drop_key", "position"]).take(rows).rename_columns(DROPS.names)
        self._drops.add(drops)
        self._by_stretch.update((np.searchsorted(self._stage.stretches, drops["position"], "right") - 1).tolist())
        for start in range(0, len(rows), _LINES_AT_ONCE):
            if self._record is None:
                self._record = self._stack.enter_context(
                    uploading(self._folder.storage, self._folder / self._record_name)
                )
            names = (records["sample"].take(it[start : start + _LINES_AT_ONCE]).to_pylist() for it in (rows, kept))
            self._record.write(msgspec.json.Encoder().encode_lines(map(_duplicate, *names)))

    def result(self) -> Judged:
        kept = SortedWriter(self._folder, f"{layout.DEDUPE}/{self._attempt}", self._stage.drops.sizing)
        kept.add(self._firsts.select(hashes.KEPT.names).filter(columnar.to_numpy(self._firsts["position"]) >= 0))
        kept.flush()
        self._drops.flush()
        self.recorded.flush()
        record = StoredFile(self._record_name, self._record.size, self._record.checksum) if self._record else None
        return Judged(
            [],
            [],
            kept=kept.files,
            drops=self._drops.files,
            record=record,
            by_stretch=dict(self._by_stretch),
            recorded=self.recorded.files,
            leaks=self._leaks,
            first_leak=self._first_leak,
        )


def _duplicate(sample: str, kept: str) -> Duplicate:
    """Return the line about a dropped sample. A copy of a deleted row may have that row's name, which is not stored."""
    return Duplicate(f"a copy of {DELETED_ROW}" if kept == DELETED_ROW else sample, kept)
