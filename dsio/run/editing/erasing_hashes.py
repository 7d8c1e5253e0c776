"""Taking deleted rows out of the records of `--dedupe`, so that only their hashes stay, without a name."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from dsio.features import columnar
from dsio.features.hashing import Hashes
from dsio.run.arranging.dedupe import DELETED_ROW, STORED_ROW
from dsio.run.arranging.recorded_hashes import hashed_columns, recorded_hashes, without_hashes
from dsio.run.editing.edit import EditContext
from dsio.run.editing.traces import Traces
from dsio.run.exchange.hashes import KEPT
from dsio.run.exchange.sorted_files import KEYS, Sizing, SortedReader, SortedWriter
from dsio.run.stage import Attempt, Stage, Task, WriteResult
from dsio.storage import Folder
from dsio.storage.checksums import checksum, digest, uploading
from dsio.table import layout
from dsio.table.files import damaged_files
from dsio.table.records import DedupeRecord, Duplicate, IngestRecord, SortedFile, StoredFile
from dsio.table.writer import WriteTarget

_SIZING = Sizing.of(0, 1)


def _decoded(parts: list[bytes]) -> Hashes:
    """Return the distinct hashes, sorted, and with their first halves as the files of hashes have them."""
    hashes = np.frombuffer(b"".join(parts), "<u8").reshape(-1, 2).astype(np.uint64)
    hashes[:, 0] %= KEYS
    return np.unique(hashes, axis=0)


class Removed(WriteResult, frozen=True, gc=False):
    """What is left of one file of hashes or of duplicates, and what went."""

    hash_files: list[SortedFile] = msgspec.field(default_factory=list)
    duplicate_files: list[StoredFile] = msgspec.field(default_factory=list)
    samples: list[str] = msgspec.field(default_factory=list)
    hashes: bytes = b""
    is_changed: bool = False

    def other_files(self) -> list[StoredFile]:
        return [hashes.file for hashes in self.hash_files] + self.duplicate_files


@dataclass
class RemoveHashes(Stage[SortedFile, Removed]):
    """Writes a file of hashes again without the `deleted` ones, and without the samples of the `unreadable` files."""

    phase = "removing the rows from the records"
    checkpoint_type = Removed

    target: WriteTarget
    deleted: Hashes
    unreadable: list[str]

    def tasks(self, files: list[SortedFile]) -> list[Task[SortedFile]]:
        """Return a task for each file whose range of keys allows a match."""
        keys, chosen = self.deleted[:, 0].astype(np.int64), digest([checksum(self.deleted.tobytes()), self.unreadable])
        return [
            Task(digest([self.phase, hashes, chosen]), hashes.file.size, hashes)
            for hashes in files
            if self.unreadable or keys.searchsorted(hashes.lowest) < keys.searchsorted(hashes.highest, "right")
        ]

    def __call__(self, task: Task[SortedFile], attempt: Attempt) -> Removed:
        folder, span = attempt.env.output, range(KEYS)
        reader = SortedReader(folder, [task.work], span, lambda file: KEPT, _SIZING.piece)
        records = pa.concat_batches([cell.records for cell in reader.read(span)])
        hashes = np.stack([columnar.to_numpy(records[name]).astype(np.uint64) for name in ("key", "rest")], axis=1)
        goes = np.isin(hashes[:, 0], self.deleted[:, 0]) & np.isin(hashes[:, 1], self.deleted[:, 1])
        if prefixes := tuple(f"{url}, " for url in self.unreadable):
            goes |= np.array([name.startswith(prefixes) for name in records["sample"].to_pylist()], bool)
        if not goes.any():
            return Removed([], [])
        stem = f"{layout.DEDUPE}/{self.target.new_attempt()}"
        writer = SortedWriter(folder, stem, Sizing(_SIZING.piece, task.work.cells))
        writer.add(records.filter(~goes))
        writer.flush()
        samples, found = records["sample"].filter(goes).to_pylist(), hashes[goes].astype("<u8").tobytes()
        return Removed([], [], hash_files=writer.files, samples=samples, hashes=found, is_changed=True)


@dataclass
class RemoveDuplicates(Stage[StoredFile, Removed]):
    """Writes a list of duplicates again without the lines about the `deleted` samples and their copies.

    A line that knows the kept row only by its number may be about a deleted row, so it goes too.
    """

    phase = "removing the rows from the records"
    checkpoint_type = Removed

    target: WriteTarget
    deleted: set[str]

    def tasks(self, files: list[StoredFile]) -> list[Task[StoredFile]]:
        """Return a task for each list."""
        chosen = digest(sorted(self.deleted))
        return [Task(digest([self.phase, file, chosen]), file.size, file) for file in files]

    def _lines(self, folder: Folder, file: StoredFile) -> Iterator[tuple[bytes, Duplicate, bool]]:
        """Yield each line, what it says, and whether it goes."""
        decoder = msgspec.json.Decoder(Duplicate)
        with folder.storage.open(folder / file.name, file.size, sequential=True) as lines:
            for line in lines:
                duplicate = decoder.decode(line)
                is_named = duplicate.kept in self.deleted or duplicate.sample in self.deleted
                yield line, duplicate, is_named or duplicate.kept.startswith(STORED_ROW)

    def __call__(self, task: Task[StoredFile], attempt: Attempt) -> Removed:
        folder, name = attempt.env.output, f"{layout.DEDUPE}/{self.target.new_attempt()}-0.jsonl"
        if not any(goes for _, _, goes in self._lines(folder, task.work)):
            return Removed([], [])
        upload, copies = None, []
        with ExitStack() as stack:
            for line, duplicate, goes in self._lines(folder, task.work):
                if not goes:
                    upload = upload or stack.enter_context(uploading(folder.storage, folder / name, task.work.size))
                    upload.write(line)
                elif duplicate.kept in self.deleted:
                    copies.append(duplicate.sample)
        files = [StoredFile(name, upload.size, upload.checksum)] if upload else []
        return Removed([], [], duplicate_files=files, samples=copies, is_changed=True)


class Erased(NamedTuple):
    """The new intakes, and the names of the deleted samples and their copies, as far as the records had them."""

    ingests: list[IngestRecord]
    samples: set[str]


def _write_deleted(context: EditContext, hashes: Hashes) -> list[SortedFile]:
    writer = SortedWriter(context.base.folder, f"{layout.DEDUPE}/{context.target.new_attempt()}", _SIZING)
    for part in np.array_split(hashes, 1 + len(hashes) // 2**16):
        names = pa.repeat(DELETED_ROW, len(part))
        writer.add(pa.record_batch([part[:, 0].astype(np.int64), np.ascontiguousarray(part[:, 1]), names], KEPT))
    writer.flush()
    return writer.files


def erase_hashes(context: EditContext, ingests: list[IngestRecord], traces: list[Traces]) -> Erased:
    """Move the hashes of the deleted rows to files of their own, and drop every line that names those rows.

    Only a hash leads from a row to its name. So the duplicates of an intake whose hashes no longer hold all go.
    """
    folder, runner = context.base.folder, context.runner
    faulty = [
        column
        for column in hashed_columns(ingests)
        if not recorded_hashes(folder, ingests, column, context.metadata.features, trusts_text=True).is_intact
    ]
    ingests = without_hashes(ingests, faulty)
    records = [ingest.deduped for ingest in ingests if ingest.deduped]
    unreadable = sorted({path for found in traces for path in found.unreadable})
    results: dict[str, Removed] = {}  # by the name of the file that each replaces
    deleted: dict[str, list[SortedFile]] = {}
    for column in traces[0].hashes:
        parts = [found.hashes[column] for found in traces]
        stage = RemoveHashes(context.target, _decoded(parts), unreadable)
        own = [record for record in records if record.column == column]
        tasks = stage.tasks([hashes for record in own for hashes in record.hashes + record.other_hashes])
        for task, result in zip(tasks, runner.complete(stage, tasks), strict=True):
            results[task.work.file.name] = result
            parts.append(result.hashes)
        deleted[column] = _write_deleted(context, _decoded(parts))
    lists = [file for record in records if record.column for file in record.dropped]
    lists = sorted(set(lists) - {file for file in lists if damaged_files(folder, [file])}, key=lambda file: file.name)
    list_stage = RemoveDuplicates(context.target, {name for result in results.values() for name in result.samples})
    results |= zip((file.name for file in lists), runner.complete(list_stage, list_stage.tasks(lists)), strict=True)

    def hash_files(files: list[SortedFile]) -> Iterator[SortedFile]:
        for hashes in files:
            result = results.get(hashes.file.name)
            yield from result.hash_files if result and result.is_changed else [hashes]

    def duplicate_files(files: list[StoredFile]) -> Iterator[StoredFile]:
        for file in files:
            if result := results.get(file.name):
                yield from result.duplicate_files if result.is_changed else [file]

    def erased(record: DedupeRecord) -> DedupeRecord:
        return replace(
            record,
            hashes=list(hash_files(record.hashes)),
            other_hashes=list(hash_files(record.other_hashes)),
            dropped=list(duplicate_files(record.dropped)),
        )

    ingests = [replace(ingest, deduped=erased(ingest.deduped)) if ingest.deduped else ingest for ingest in ingests]
    if deleted:  # any intake can hold them, since none is made again after an edit
        record = ingests[-1].deduped or DedupeRecord("", [], [])
        joined = record.deleted | {column: record.deleted.get(column, []) + files for column, files in deleted.items()}
        ingests[-1] = replace(ingests[-1], deduped=replace(record, deleted=joined))
    return Erased(ingests, {name for result in results.values() for name in result.samples})
