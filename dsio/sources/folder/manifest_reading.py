"""Reading manifests: their rows, with the files that those name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.features import columnar, schema
from dsio.features.columnar import Ints
from dsio.features.decode import UNDECODED, RowDecoder
from dsio.features.types import Feature, File
from dsio.sources.batch import Batch, Faults
from dsio.sources.files import SourceFile
from dsio.sources.folder.manifest import MANIFESTS, Manifest, file_columns_of, open_manifest
from dsio.sources.folder.media_kinds import MEDIA_KINDS, MediaKinds
from dsio.sources.folder.paths import PathResolver, name_in_source
from dsio.sources.interface import ReadContext, Unit
from dsio.sources.listing.incomplete import fault_of_file
from dsio.sources.splits import DEFAULT
from dsio.sources.table.file_columns import ColumnKinds, FileColumns, kinds_among, no_file_column
from dsio.sources.table.reader import Chunk, Position
from dsio.storage import urls

TOP = "top folder"  # in a plan's `shared`: the source's own URL
ANY_COLUMN = ""  # in `kinds`: the kind of a file column that names no file


class MetadataRows(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Rows of one metadata file."""

    file: SourceFile
    splits_by_file: bool  # each row goes to its file's split, so only some of these rows are the unit's
    position: Position | None = None
    start: int = 0
    stop: int | None = None


@dataclass(frozen=True)
class Named:
    """The cells of one file column in one batch, each distinct one looked up once."""

    path: str
    rows: Ints  # of the cells that are not empty
    which: Ints  # of the distinct cells each of those is
    cells: list[str]
    candidates: list[list[SourceFile]]
    indices: pa.Array  # like `which`, with a null for each empty cell

    @classmethod
    def look_up(cls, index: PathResolver, manifest: Manifest, path: str, names: pa.Array, rows: Ints) -> "Named":
        is_empty = pc.equal(pc.utf8_trim_whitespace(names), "")
        distinct = pc.dictionary_encode(pc.if_else(is_empty, pa.scalar(None, pa.string()), names))
        cells = distinct.dictionary.to_pylist()
        present, which = columnar.to_mask(distinct.is_valid()), columnar.to_numpy(distinct.indices.drop_null())
        return cls(
            path, rows[present], which, cells, [index.candidates(manifest, cell) for cell in cells], distinct.indices
        )

    def kinds(self, media_kinds: MediaKinds) -> ColumnKinds:
        """Of the files that the cells name."""
        names = [files[0].name if files else cell for cell, files in zip(self.cells, self.candidates, strict=True)]
        by_name = kinds_among({name[name.rfind(".") :] for name in names})
        if media_kinds.go_by_name:
            return ColumnKinds(by_name, by_name)
        return ColumnKinds(by_name, {media_kinds.of(file) or File() for files in self.candidates for file in files})


def named_in(batch: Batch, file_columns: FileColumns, index: PathResolver, manifest: Manifest) -> list[Named]:
    found = []

    def note(path: str, names: pa.Array, rows: Ints) -> tuple[pa.Array, File]:
        found.append(Named.look_up(index, manifest, path, names, rows))
        return names, File()

    file_columns.to_media(batch, note)
    return found


def row_splits(named: list[Named], manifest: Manifest, count: int) -> columnar.Ints:
    """Each row's split, which is that of the first file that it names."""
    splits = np.full(count, DEFAULT, object)
    for column in reversed(named):
        names = [
            files[0].name if files else name_in_source(manifest, cell)
            for cell, files in zip(column.cells, column.candidates, strict=True)
        ]
        splits[column.rows[::-1]] = np.array([*map(manifest.split_of_file, names)], object)[column.which[::-1]]
    return splits


def prepared(manifest: Manifest, chunk: Chunk) -> Chunk:
    return replace(chunk, batch=manifest.prepare(chunk.batch))


def check_has_file_column(chunk: Chunk, file_columns: FileColumns, manifest: Manifest) -> None:
    if len(chunk.batch.faults) < len(chunk.batch) and not file_columns.exist(chunk.batch.features):
        raise no_file_column(
            urls.public(manifest.file.url),
            f"its columns are {', '.join(list(chunk.batch.features)[:20])}",
            file_columns,
        )


class MetadataUnit(Unit, frozen=True, gc=False):
    """Rows of metadata files."""

    is_repeatable = True

    spans: list[MetadataRows]
    files: Sequence[SourceFile]  # that its rows name
    kinds: str  # of each file column, as features

    def sample_count(self) -> int:
        return sum((span.stop or 0) - span.start for span in self.spans)

    def read(self, reading: ReadContext) -> Iterator[Batch]:
        reading.files.add([*self.files, *(span.file for span in self.spans)])
        index = PathResolver(reading.files.known, reading.options.media_root, reading.shared[TOP])
        kinds = schema.loads(self.kinds)
        for span in self.spans:
            manifest: Manifest = reading.shared[MANIFESTS][span.file.url]
            file_columns = file_columns_of(reading, manifest)
            resolve = partial(_with_media, file_columns, index, manifest, kinds, reading.shared[MEDIA_KINDS])
            for chunk in open_manifest(reading, manifest, file_columns).chunks(span.position):
                chunk = prepared(manifest, chunk)
                if reading.streaming:
                    check_has_file_column(chunk, file_columns, manifest)
                numbers = chunk.first_row + np.arange(len(chunk.batch))
                is_own = (numbers >= span.start) & (numbers < (np.inf if span.stop is None else span.stop))
                if span.splits_by_file and is_own.any():
                    named = named_in(chunk.batch, file_columns, index, manifest)
                    is_own &= row_splits(named, manifest, len(is_own)) == self.split
                if is_own.any():
                    batch = replace(chunk.batch.filter(is_own), resolve=resolve)
                    yield _without_skipped_rows(reading, batch, manifest.skip_column)
                if span.stop is not None and chunk.first_row + len(numbers) >= span.stop:
                    break


def _without_skipped_rows(reading: ReadContext, batch: Batch, column: str | None) -> Batch:
    """Drop and count the rows whose value in `column` is truthy in Python, such as 1, true or any text."""
    if column is None or column not in batch.columns:
        return batch
    row_at = RowDecoder({column: batch.features[column]}, UNDECODED).by_row({column: batch.columns[column]})
    is_skipped = np.array([bool(row_at(row)[column]) for row in range(len(batch))], bool)
    reading.notes.skipped += int(is_skipped.sum())
    return batch.filter(~is_skipped)


def _with_media(
    file_columns: FileColumns,
    index: PathResolver,
    manifest: Manifest,
    kinds: dict[str, Feature],
    media_kinds: MediaKinds,
    batch: Batch,
) -> Batch:
    """This waits for the filter, so a row that it drops may name a file that is missing."""
    faults: Faults = {}

    def locate(path: str, names: pa.Array, rows: Ints) -> tuple[pa.Array, File]:
        named = Named.look_up(index, manifest, path, names, rows)
        found = [
            files[0].url if len(files) == 1 and not fault_of_file(files[0]) else None for files in named.candidates
        ]
        if None in found:
            is_lost = np.array([url is None for url in found])[named.which]
            for row, cell in zip(named.rows[is_lost].tolist(), named.which[is_lost].tolist(), strict=True):
                faults.setdefault(row, index.why_not_found(manifest, named.cells[cell], named.candidates[cell]))
        if path not in kinds and named.cells:  # only a stream meets a column that planning did not
            kinds[path] = named.kinds(media_kinds).one(File())
        kind = kinds.get(path, kinds[ANY_COLUMN])
        assert isinstance(kind, File)
        return columnar.make_media(None, pa.array(found, pa.string()).take(named.indices)), kind

    return manifest.finish(file_columns.to_media(batch, locate).with_faults(faults))
