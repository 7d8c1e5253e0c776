"""Plans tables that name media files. One pass infers column types, resolves paths and packs the rows into units."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import msgspec
import numpy as np

from dsio.batch import Batch
from dsio.errors import OptionError
from dsio.schema import schema
from dsio.schema.columnar import Ints, Mask
from dsio.schema.types import File, Video
from dsio.sizes import format_bytes
from dsio.sources.archive_members import unpacked_to_scratch
from dsio.sources.files import SourceFile
from dsio.sources.folder.manifest import Manifest
from dsio.sources.folder.manifest_reading import (
    DEFAULT_KIND,
    MANIFESTS,
    SOURCE_ROOT,
    ManifestReader,
    ManifestUnit,
    ResolvedColumn,
    RowRange,
)
from dsio.sources.folder.media_kinds import MEDIA_KINDS, ColumnKinds
from dsio.sources.folder.paths import PathResolver, source_root
from dsio.sources.folder.structure import FolderStructure
from dsio.sources.groups import GroupNumbers, group_column
from dsio.sources.interface import PATH_BYTES, Plan, PlanRequest
from dsio.sources.partitioning import Packer
from dsio.sources.splits import DEFAULT_SPLIT, in_usual_order
from dsio.sources.tabular.json_readers import JsonLinesReader
from dsio.sources.tabular.reader import Chunk
from dsio.sources.tabular.text import compression_of
from dsio.storage import urls
from dsio.table.media_rule import Action

_MIN_BYTES_TO_UNPACK = 2**20  # A smaller table is decompressed again by each unit.

RowsAndFiles = tuple[RowRange, list[SourceFile]]


def plan_manifests(request: PlanRequest, manifests: Iterable[Manifest], known: Iterable[SourceFile] = ()) -> Plan:
    """Read tables whose rows name media files, and return a plan that packs their rows into units by media size.

    Args:
        request: The request, whose files include the media.
        manifests: The tables, and how to read each.
        known: Files that are left out without a warning.
    """
    structure = FolderStructure(request.reachable_files, request.reading.files)
    return ManifestPlanner(request, structure, list(manifests)).plan(known)


def _seekable(request: PlanRequest, manifest: Manifest) -> Manifest:
    """Return the manifest, with a large compressed table unpacked to a scratch file so that units can seek in it."""
    file = manifest.file
    if not compression_of(file) or file.size < _MIN_BYTES_TO_UNPACK or request.reading.streaming:
        return manifest
    unpacked = unpacked_to_scratch(request, file, compression_of(file))
    return replace(manifest, file=unpacked, root=manifest.root or urls.parent(file.url))


class ManifestPlanner:
    """Reads the new manifests once, and packs their rows into units by the size of the media that they name."""

    def __init__(self, request: PlanRequest, structure: FolderStructure, manifests: list[Manifest]) -> None:
        self._request, self._reading, self._structure = request, request.reading, structure
        if split := request.reading.options.split:
            manifests = [replace(manifest, split=split) for manifest in manifests]
        self._all_tables = [manifest.file for manifest in manifests]
        self._manifests = [_seekable(request, manifest) for manifest in manifests if request.is_new(manifest.file)]
        self._new_tables = [manifest.file for manifest in self._manifests]
        self._reading.files.add(structure.files)
        self._root = source_root(request.files[0]) if request.files else ""
        self._paths = PathResolver(self._reading.files.known, self._reading.options.media_root, self._root)
        loads = any(manifest.loads_media for manifest in self._manifests)
        media = (file for file in structure.media if request.is_new(file) and (loads or request.is_read(file)))
        target = request.splitter.set_target(sum(file.size for file in chain(self._new_tables, media)))
        self._packers: defaultdict[str, Packer[RowsAndFiles]] = defaultdict(lambda: Packer(target))
        self._last_table: dict[str, SourceFile] = {}  # the table that last added rows to each split
        self._groups: defaultdict[str, GroupNumbers] = defaultdict(GroupNumbers)
        self._kinds: defaultdict[str, ColumnKinds] = defaultdict(ColumnKinds)
        self._is_copied: dict[str, bool] = {}
        self._named_files: dict[str, SourceFile] = {}
        self._embedded_bytes = self._distinct_bytes = 0

    def plan(self, known: Iterable[SourceFile] = ()) -> Plan:
        """Return the plan. The `known` files are left out without a warning."""
        plan = self._streaming_plan() if self._reading.streaming else self._scanned_plan(known)
        manifests = {manifest.file.url: manifest for manifest in self._manifests}
        plan.shared |= {MANIFESTS: manifests, SOURCE_ROOT: self._root, MEDIA_KINDS: self._structure.media_kinds}
        plan.trusted = tuple(urls.join(root, "") for _, root in self._reading.options.media_root)
        return plan

    def _serialized_kinds(self) -> str:
        default = self._structure.kinds[0] if self._structure.kinds else File()
        kinds = {column: kinds.common(default) for column, kinds in self._kinds.items()}
        return schema.dumps({DEFAULT_KIND: default, **kinds})

    def _streaming_plan(self) -> Plan:
        """Plan one unit for each table and split without reading, because a stream must yield its first row at once."""
        units, kinds = [], self._serialized_kinds()
        for manifest in self._manifests:
            rows = RowRange(manifest.file, splits_by_file=manifest.split is None)
            media_splits = (manifest.split_of_file(f"{folder}/") for folder in self._structure.folders)
            for split in [manifest.split] if manifest.split else in_usual_order(media_splits):
                units.append(ManifestUnit(split, manifest.file.size, [rows], self._structure.files, kinds))
        inputs = [file.input_url for file in self._new_tables]
        return Plan(units, inputs, splits=in_usual_order(unit.split for unit in units), ignored=[])

    def _scanned_plan(self, known: Iterable[SourceFile]) -> Plan:
        readers = list(map(self._scan, self._manifests))
        for reader in readers:
            reader.table.finalize_types()
        seen, given = {name.strip().lower() for name in self._reading.columns.seen}, self._reading.options.file_columns
        seen |= {name.lower() for path in self._kinds for name in (path, path.rpartition(".")[2])}  # nested fields
        if seen and (absent := [name for name in given if name.strip().lower() not in seen]):
            raise OptionError(f"--file-column names {absent[0]!r}, which no table has")
        splits = in_usual_order([*self._packers, *(manifest.split for manifest in self._manifests if manifest.split)])
        skipped = sum(reader.table.skipped_rows for reader in readers)
        unread = self._structure.media if skipped else []  # Rows that were skipped unread may name any media file.
        inputs = [*self._new_tables, *self._named_files.values()]
        units = [unit for split in splits for unit in self._units(split)]
        plan = self._request.plan_of(units, [*inputs, *self._all_tables, *unread], known)
        plan.inputs = list(dict.fromkeys(file.input_url for file in inputs))
        plan.splits = [DEFAULT_SPLIT] if readers and not splits else splits
        plan.features = self._reading.columns.features
        plan.why_media_is_ignored = "that no metadata row names"
        kinds = schema.loads(self._serialized_kinds())
        plan.copied = frozenset(
            name
            for column, is_copied in self._is_copied.items()
            if is_copied
            for name in readers[0].file_columns.possible_names(column, kinds[column])
        )
        plan.counts.read = plan.counts.filtered = skipped
        plan.warnings += self._warnings()
        return plan

    def _scan(self, manifest: Manifest) -> ManifestReader:
        reader = ManifestReader(self._reading, manifest, self._paths)
        # A subclass may derive its paths from any field of a JSON row, so it must get them all.
        needs_all = isinstance(reader.table, JsonLinesReader) and type(manifest).prepare is not Manifest.prepare
        for chunk in reader.table.chunks(names_only=not needs_all):
            chunk = replace(chunk, batch=manifest.prepare(chunk.batch))
            reader.check_has_file_column(chunk.batch)
            self._pack(reader, chunk)
            self._request.tick(len(chunk.batch))
        return reader

    def _warnings(self) -> Iterator[str]:
        if match := self._paths.first_suffix_match:
            yield (
                "a path that leads nowhere from its table means the one file whose path ends so: "
                f"{match[0]} is {match[1].name}"
            )
        for column, kinds in self._kinds.items():
            if len(kinds.known) > 1:
                yield f"column {column!r} names files of several kinds, so they are stored as plain files"
        if self._embedded_bytes > 1.5 * self._distinct_bytes:
            yield (
                f"rows share files, so embedding them stores up to {format_bytes(self._embedded_bytes)} where "
                f"--media copy would store {format_bytes(self._distinct_bytes)}"
            )

    def _media_weights(self, column: ResolvedColumn, has_segments: bool, is_loaded: bool) -> Ints:
        """Estimate the bytes that each path adds, and record its file. A file that is not embedded counts once."""
        rule = self._request.media
        self._kinds[column.name] |= column.kinds(self._structure.media_kinds)
        if column.name not in self._is_copied:
            self._is_copied[column.name] = rule.copies_column(len(column.indices), len(column.cells))
        is_shared, is_video = self._is_copied[column.name], Video() in self._kinds[column.name].known
        every_time, first_time = np.zeros((2, len(column.cells)), np.int64)
        for cell, files in enumerate(column.candidates):
            for file in files:
                is_new = file.url not in self._named_files
                self._named_files[file.url] = file
                action = rule.action(file.url, in_archive=bool(file.archive), is_video=is_video, is_shared=is_shared)
                if is_loaded or (has_segments and action is Action.EMBED):  # A file's parts add up to about the whole.
                    first_time[cell] = file.size if is_new else 0
                elif action is Action.EMBED:
                    every_time[cell] = file.size
                    self._distinct_bytes += file.size if is_new else 0
                elif is_new and (action is Action.COPY or self._request.opens_media):
                    first_time[cell] = file.size
        weights: Ints = every_time.clip(0)[column.indices]
        self._embedded_bytes += int(weights.sum())
        weights[np.unique(column.indices, return_index=True)[1]] += first_time
        return PATH_BYTES + weights

    def _group_starts(self, split: str, batch: Batch, rows: Ints) -> Mask | None:
        """Return which of the rows begin a group of `--keep-together`, or None without that option."""
        name = self._reading.columns.pushdown.keep_together
        if not name:
            return None
        is_good = ~np.isin(rows, list(batch.faults))
        starts = np.zeros(len(rows), bool)
        if is_good.any():
            starts[is_good] = self._groups[split].starts(group_column(batch.columns, name).take(rows[is_good]))
        return starts

    def _pack(self, reader: ManifestReader, chunk: Chunk) -> None:
        """Estimate each row's bytes, including its media, and append the rows to their split's groups by size."""
        table, own_split, count = reader.manifest.file, reader.manifest.split, len(chunk.batch)
        has_segments = reader.manifest.has_segments or bool(self._reading.columns.pushdown.segment)
        columns = [column for column in reader.resolve_columns(chunk.batch) if column.cells]
        weights = np.full(count, int(chunk.row_bytes) + 1)
        for column in columns:
            of_paths = self._media_weights(column, has_segments, reader.manifest.loads_media)
            weights += np.bincount(column.rows, of_paths, count).astype(np.int64)
        if own_split:
            rows_by_split = {own_split: np.arange(count)}
        else:
            splits = reader.row_splits(columns, count)
            rows_by_split = {str(split): np.flatnonzero(splits == split) for split in np.unique(splits)}
        for split, rows in rows_by_split.items():

            def entry(start: int, stop: int, rows: Ints = rows) -> RowsAndFiles:
                first, last = chunk.first_row + int(rows[start]), chunk.first_row + int(rows[stop - 1])
                span = RowRange(table, own_split is None, chunk.position, first, last + 1)
                return span, [file for column in columns for file in column.files_of(rows[start:stop])]

            is_new_table = self._last_table.get(split) != table
            self._packers[split].add(weights[rows], entry, self._group_starts(split, chunk.batch, rows), is_new_table)
            self._last_table[split] = table

    def _units(self, split: str) -> Iterator[ManifestUnit]:
        """Merge a split's row groups into units. Tables are grouped separately, so editing one affects no other."""
        kinds, packer = self._serialized_kinds(), self._packers[split]
        names = [entries[0][0].file.name for entries in packer.groups]
        for start, stop in self._request.splitter.partition(np.array(packer.weights, np.int64), names.__getitem__):
            spans: list[RowRange] = []
            files: dict[str, SourceFile] = {}
            for span, named in chain.from_iterable(packer.groups[start:stop]):
                continues = spans and spans[-1].file == span.file
                spans.append(msgspec.structs.replace(spans.pop(), stop=span.stop) if continues else span)
                files |= {file.url: file for file in named}
            yield ManifestUnit(split, sum(packer.weights[start:stop]), spans, list(files.values()), kinds)
