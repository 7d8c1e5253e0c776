"""Defines the stages that find duplicates among the hashes of all rows. Later stages drop those rows."""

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

from dsio.ops.exchange import hashes
from dsio.ops.exchange.drops import DROPS
from dsio.ops.exchange.sorted_files import KEYS, Sizing, SortedReader, SortedWriter, equal_spans
from dsio.runtime.stage import Attempt, Stage, Task, WriteResult
from dsio.schema import columnar, schema
from dsio.schema.columnar import Ints
from dsio.sources.splits import split_of_folder
from dsio.storage import Folder
from dsio.storage.checksums import HashingUpload, digest, uploading
from dsio.table import layout
from dsio.table.records import Duplicate, Fragment, SortedFile, StoredFile
from dsio.table.scans.rows import row_count
from dsio.table.scans.scan import rows_of
from dsio.table.writer import WriteTarget
from dsio.values import hashing
from dsio.values.conform import conform_leniently
from dsio.values.decode import MediaAccess

# Among rows with the same hash, the lowest rank is kept: deleted, then test, then validation, then the others.
DELETED_RANK, OTHER_RANK = -1, 2
_RANKS: dict[str | None, int] = {"test": 0, "validation": 1}

DELETED_ROW = "a deleted row"
STORED_ROW = "the stored split "  # the prefix of the name of a row whose source is unknown
_LINES_PER_WRITE = 2**14


def rank_of(split: str) -> int:
    """Return a split's dedupe priority: 0 for test (or `test.clean`), 1 for validation, else 2. The lowest wins."""
    words = filter(None, map(split_of_folder, re.findall("[a-z]+", split.lower())))
    return _RANKS.get(next(words, None), OTHER_RANK)


class HashResult(WriteResult, frozen=True, gc=False):
    files_of_hashes: list[SortedFile] = msgspec.field(default_factory=list)

    def other_files(self) -> list[StoredFile]:
        return [hashes.file for hashes in self.files_of_hashes]


@dataclass
class HashStored(Stage[tuple[Fragment, str, int], HashResult]):
    """Hashes the dedupe column of stored rows. A task has a fragment, its split and the number of its first row."""

    phase = "hashing the stored rows"
    checkpoint_type = HashResult

    target: WriteTarget
    features: str
    column: str
    sizing: Sizing
    version: int
    final_features: str  # the schema that the rows are about to get, in which they are hashed

    def task(self, fragment: Fragment, split: str, first: int) -> Task[tuple[Fragment, str, int]]:
        # All of the fragment's files count, since an update may keep the shard.
        name = digest([self.phase, fragment.files(), self.features, self.final_features, split, first])
        return Task(name, fragment.shard.size, (fragment, split, first))

    def __call__(self, task: Task[tuple[Fragment, str, int]], attempt: Attempt) -> HashResult:
        (fragment, split, first), output = task.work, attempt.env.output
        rows = rows_of(output, [fragment], schema.loads(self.features))
        rows = rows.with_columns(name for name in rows.names if f"{self.column}.".startswith(f"{name}."))
        media = MediaAccess(attempt.env.source, output)
        checksum_of = lru_cache(4096)(lambda path: hashes.file_checksum(media.storage, media.located(path)))
        writer = SortedWriter(output, f"{layout.RUNS}/{self.target.run}/{self.target.new_attempt()}", self.sizing)
        final = hashing.type_at(schema.loads(self.final_features), self.column)
        for chunk in rows.chunks() if rows.names else ():
            attempt.check_stop()
            if found := columnar.find_field(chunk, rows.features, self.column):
                numbers = range(first, first + row_count(chunk))
                names = [f"{STORED_ROW}{split}, row {number} of version {self.version}" for number in numbers]
                if not hashing.keeps_hashes(found[1], final):
                    found = conform_leniently(*found, final)[0], final  # the rewrite reports what does not fit
                writer.add(hashes.records(hashing.plain_values(*found, checksum_of), names))
            first += row_count(chunk)
        writer.flush()
        return HashResult([], [], writer.files)


class DedupeResult(WriteResult, frozen=True, gc=False):
    """Describes the duplicates in one range of hashes."""

    kept: list[SortedFile]  # hashes of the new rows that are kept
    drops: list[SortedFile]  # positions of the new rows that are dropped
    record: StoredFile | None  # the list of duplicates, for the user
    dropped_by_fragment: dict[int, int] = msgspec.field(name="by_stretch")  # by index in `fragment_starts`
    recorded: list[SortedFile]  # hashes of stored rows that had none recorded
    leaks: int  # new test or validation rows with a copy in a stored split of lower priority, such as train
    first_leak: tuple[Duplicate, int] | None  # with the new row's position

    def other_files(self) -> list[StoredFile]:
        files = [sorted_file.file for sorted_file in self.kept + self.drops + self.recorded]
        return [*files, self.record] if self.record else files


class NewHashes(NamedTuple):
    """Describes a unit's file of hashes. `firsts` has the position of its first row in each split that it may write."""

    file: SortedFile
    firsts: list[int]
    rank: int  # of its split in the source; ranking after a holdout would bias repeated values towards test
    must_stay: bool  # if set, a copy in a stored split of lower priority is reported as a leak


class StoredHashes(NamedTuple):
    """Describes a file of the hashes of stored or deleted rows. If their splits are unknown, it has `OTHER_RANK`."""

    file: SortedFile
    rank: int
    is_to_be_recorded: bool = False


@dataclass
class FindDuplicates(Stage[range, DedupeResult]):
    """Keeps one row per hash: a `stored` row, or else the first `new` row of the lowest rank (see `rank_of`).

    Each task handles one range of keys. The `stored` files must be sorted by rank.
    """

    phase = "finding duplicates"
    checkpoint_type = DedupeResult

    target: WriteTarget
    stored: list[StoredHashes]
    new: list[NewHashes]
    fragment_starts: list[int]  # the position of each new fragment's first row
    sizing: Sizing
    key_scale: int | None  # turns a position into its key in `Drops`; None if the shuffle keys are used

    def __post_init__(self) -> None:
        self._size = sum(source.file.file.size for source in self.stored + self.new)
        self.sizing = replace(self.sizing, buffer_bytes=Sizing.of(self._size, self._size + 1).buffer_bytes)

    def tasks(self) -> list[Task[range]]:
        spans = equal_spans(range(KEYS), 1 + self._size // self.sizing.buffer_bytes)
        inputs = digest([self.stored, self.new, self.fragment_starts])
        return [Task(digest([inputs, span.start, span.stop]), self._size // len(spans), span) for span in spans]

    def __call__(self, task: Task[range], attempt: Attempt) -> DedupeResult:
        with ExitStack() as stack:
            deduplicator = _Deduplicator(self, replace(self.target, folder=attempt.env.output), stack)
            folder, span = attempt.env.output, task.work
            pending, size = [], 0  # one value may have far more rows than fit in memory
            stored = self._stored_records(folder, span, deduplicator.recorded)
            for records in chain(stored, self._new_records(folder, span)):
                attempt.check_stop()
                pending.append(records)
                size += records.nbytes
                if size > self.sizing.buffer_bytes // 2:
                    deduplicator.add(pending)
                    pending, size = [], 0
            deduplicator.add(pending)
            return deduplicator.result()

    def _stored_records(self, folder: Folder, span: range, recorded: SortedWriter) -> Iterator[pa.RecordBatch]:
        files = [source.file for source in self.stored]
        reader = SortedReader(folder, files, span, lambda file: hashes.KEPT, self.sizing.buffer_bytes)
        for file, records, _ in reader.read(span):
            if self.stored[file].is_to_be_recorded:
                recorded.add(records)
            absent, ranks = np.full(len(records), -1), np.full(len(records), self.stored[file].rank, np.int8)
            yield pa.record_batch([*records.columns, absent, absent, ranks], _CANDIDATES)

    def _new_records(self, folder: Folder, span: range) -> Iterator[pa.RecordBatch]:
        """Yield the new hashes by ascending rank, and within a rank in row order."""
        for rank in sorted({source.rank for source in self.new}):
            sources = [source for source in self.new if source.rank == rank]
            files = [source.file for source in sources]
            reader = SortedReader(folder, files, span, lambda file: hashes.NEW, self.sizing.buffer_bytes)
            for file, records, _ in reader.read(span):
                source = sources[file]
                firsts = np.array(source.firsts)[columnar.to_numpy(records["target"])]
                positions = firsts + columnar.to_numpy(records["place"])
                keys = positions * self.key_scale if self.key_scale else columnar.to_numpy(records["shuffle_key"])
                ranks = np.full(len(records), rank if source.must_stay else OTHER_RANK, np.int8)
                yield pa.record_batch([*records.columns[:3], keys, positions, ranks], _CANDIDATES)


# A stored row has -1 as its drop key and as its position.
_CANDIDATES = pa.schema([*hashes.KEPT, ("drop_key", pa.int64()), ("position", pa.int64()), ("rank", pa.int8())])


class _Deduplicator:
    """Remembers the first row with each hash, and records the later rows as duplicates."""

    def __init__(self, stage: FindDuplicates, target: WriteTarget, stack: ExitStack) -> None:
        self._stage, self._folder, self._stack, self._attempt = stage, target.folder, stack, target.new_attempt()
        self._firsts = pa.RecordBatch.from_pylist([], _CANDIDATES)
        self._drops = SortedWriter(target.folder, f"{layout.RUNS}/{target.run}/{self._attempt}", stage.sizing)
        self._record_name = f"{layout.DEDUPE}/{self._attempt}-0.jsonl"
        self._record: HashingUpload | None = None
        self._dropped_by_fragment: Counter[int] = Counter()
        self._leaks = 0
        self._first_leak: tuple[Duplicate, int] | None = None
        self.recorded = SortedWriter(target.folder, f"{layout.DEDUPE}/{target.new_attempt()}", stage.sizing)

    def add(self, later: list[pa.RecordBatch]) -> None:
        records = pa.concat_batches([self._firsts, *later])
        keys, rest, positions = (columnar.to_numpy(records[name]) for name in ("key", "rest", "position"))
        order = np.lexsort((rest, keys))  # the sort is stable, so the first row of each hash stays first
        is_first = np.ones(len(order), bool)
        is_first[1:] = (np.diff(keys[order]) != 0) | (np.diff(rest[order]) != 0)
        is_dropped = ~is_first & (positions[order] >= 0)
        rows, kept = order[is_dropped], order[is_first][np.cumsum(is_first)[is_dropped] - 1]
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
        fragments = np.searchsorted(self._stage.fragment_starts, drops["position"], "right") - 1
        self._dropped_by_fragment.update(fragments.tolist())
        for start in range(0, len(rows), _LINES_PER_WRITE):
            if self._record is None:
                url = self._folder / self._record_name
                self._record = self._stack.enter_context(uploading(self._folder.storage, url))
            names = (records["sample"].take(side[start:][:_LINES_PER_WRITE]).to_pylist() for side in (rows, kept))
            self._record.write(msgspec.json.Encoder().encode_lines(map(_duplicate, *names)))

    def result(self) -> DedupeResult:
        kept = SortedWriter(self._folder, f"{layout.DEDUPE}/{self._attempt}", self._stage.sizing)
        kept.add(self._firsts.select(hashes.KEPT.names).filter(columnar.to_numpy(self._firsts["position"]) >= 0))
        kept.flush()
        self._drops.flush()
        self.recorded.flush()
        record = StoredFile(self._record_name, self._record.size, self._record.checksum) if self._record else None
        return DedupeResult(
            [],
            [],
            kept=kept.files,
            drops=self._drops.files,
            record=record,
            dropped_by_fragment=dict(self._dropped_by_fragment),
            recorded=self.recorded.files,
            leaks=self._leaks,
            first_leak=self._first_leak,
        )


def _duplicate(sample: str, kept: str) -> Duplicate:
    """Return the log entry for a duplicate. A deleted row's copy stays anonymous, as it may share that row's name."""
    return Duplicate(f"a copy of {DELETED_ROW}" if kept == DELETED_ROW else sample, kept)
