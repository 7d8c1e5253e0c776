"""A table whose rows name media files, and how it is to be read."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dsio.features.schema import Features
from dsio.sources.archive_members import unpacked_to_scratch
from dsio.sources.batch import Batch
from dsio.sources.files import UNPACKED, ArchiveMember, SourceFile, archive_of
from dsio.sources.folder.split_folders import split_in
from dsio.sources.folder.structure import split_of
from dsio.sources.interface import PlanRequest, ReadContext
from dsio.sources.splits import DEFAULT
from dsio.sources.table.file_columns import FileColumns
from dsio.sources.table.formats import open_table
from dsio.sources.table.reader import TableReader
from dsio.sources.table.text import packing_of
from dsio.storage import urls
from dsio.storage.checksums import digest

MANIFESTS = "manifests"  # in a plan's `shared`, by their files' URLs
_PACKED_BYTES_READ_AGAIN = 2**20  # a larger compressed table is unpacked once, so that each unit can seek in it
_WRITTEN_BLOCK = 2**20


@dataclass(frozen=True)
class Manifest:
    """Describes a table whose rows name media files. A subclass can change the rows in `prepare` and `finish`."""

    file: SourceFile
    split: str | None = "train"  # None gives each row the split of its file's top folder
    root: str | None = None
    file_columns: Mapping[str, str] = field(default_factory=dict)
    features: Mapping[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    delimiter: str | None = None
    header: tuple[str, ...] | None = None
    quotes: str | None = None
    has_segments: bool = False
    split_folders: Mapping[str, str] = field(default_factory=dict)  # with no `split`: these stand for the top folders
    skip_column: str | None = None  # a row with a truthy value in this column is dropped, and counts as filtered

    def split_of_file(self, name: str) -> str:
        """Return the split of a row that names this file, for a table that has no split of its own."""
        return (split_in(self.split_folders, name) or DEFAULT) if self.split_folders else split_of(name)

    def prepare(self, batch: Batch) -> Batch:
        """Return the batch as it should be before the filter runs and its files are looked up."""
        return batch

    def finish(self, batch: Batch) -> Batch:
        """Return the batch as it should be after the filter has run and its media has been found."""
        return batch


def file_columns_of(reading: ReadContext, manifest: Manifest) -> FileColumns:
    """One column that the user names is called by its kind of media. Several keep their names."""
    named = reading.options.file_columns
    own = {name: name if len(named) > 1 or manifest.file_columns else "" for name in named}
    return FileColumns(reading.columns, own | dict(manifest.file_columns), by_name=not manifest.file_columns)


def open_manifest(reading: ReadContext, manifest: Manifest, file_columns: FileColumns) -> TableReader:
    """The user's options come before the manifest's."""
    own = {
        name: getattr(reading.options, name) or getattr(manifest, name) for name in ("delimiter", "header", "quotes")
    }
    reading.columns.fixed |= Features(manifest.features)
    reading.columns.needed.update(filter(None, (*manifest.needs, manifest.skip_column)))
    options = replace(reading.options, **own)
    return open_table(replace(reading, options=options), manifest.file, file_columns)


def seekable(request: PlanRequest, manifest: Manifest) -> Manifest:
    """For a compressed table, the manifest of its unpacked content."""
    file = manifest.file
    if not packing_of(file) or file.size < _PACKED_BYTES_READ_AGAIN or request.reading.streaming:
        return manifest
    unpacked = unpacked_to_scratch(request, file, packing_of(file))
    return replace(manifest, file=unpacked, root=manifest.root or urls.parent(file.url))


def write_table(request: PlanRequest, rows: Iterable[Mapping[str, Any]], origin: SourceFile) -> SourceFile:
    """Write rows to a temporary table that any unit can read, and return that table's file.

    Args:
        request: The request that is being planned.
        rows: Dicts of JSON values.
        origin: The source file that the rows were derived from.
    """

    def blocks() -> Iterator[bytes]:
        lines, size = [], 0
        for row in rows:
            lines.append(json.dumps(row, separators=(",", ":")) + "\n")
            size += len(lines[-1])
            if size > _WRITTEN_BLOCK:
                yield "".join(lines).encode()
                lines, size = [], 0
        yield "".join(lines).encode()

    key = digest([origin.url, "rows"])
    size, checksum = request.scratch.put(key, blocks())
    return ArchiveMember(origin.url + UNPACKED, size, checksum, f"{origin.name}.jsonl", archive_of(origin), 0, key)
