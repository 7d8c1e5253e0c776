"""One pass over manifests, which types their columns, finds the files that they name, and cuts them into units."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from dsio.errors import OptionError
from dsio.features import schema
from dsio.features.columnar import Ints, Mask
from dsio.features.types import File, Video
from dsio.sizes import format_bytes
from dsio.sources.cutting import Packer
from dsio.sources.files import SourceFile
from dsio.sources.folder.manifest import MANIFESTS, Manifest, file_columns_of, open_manifest, seekable
from dsio.sources.folder.manifest_reading import (
    ANY_COLUMN,
    TOP,
    MetadataRows,
    MetadataUnit,
    Named,
    check_has_file_column,
    named_in,
    prepared,
    row_splits,
)
from dsio.sources.folder.media_kinds import MEDIA_KINDS
from dsio.sources.folder.paths import PathResolver, source_root
from dsio.sources.folder.structure import FolderStructure
from dsio.sources.groups import GroupNumbers, group_column
from dsio.sources.interface import PATH_BYTES, Plan, PlanRequest
from dsio.sources.splits import DEFAULT, in_usual_order
from dsio.sources.table.file_columns import ColumnKinds, FileColumns
from dsio.sources.table.reader import Chunk, TableReader
from dsio.table.media_rule import Action

Run = tuple[MetadataRows, list[SourceFile]]


def plan_manifests(request: PlanRequest, manifests: Iterable[Manifest], known: Iterable[SourceFile] = ()) -> Plan:
    """Return the whole plan for tables whose rows name media files.

    Args:
        request: The request, whose files include the media.
        manifests: The tables, and how to read each.
        known: Files that are left out without a warning.
    """
    manifests = list(manifests)
    if split := request.reading.options.split:
        manifests = [replace(manifest, split=split) for manifest in manifests]
    return plan_described(request, FolderStructure(request.reachable_files, request.reading.files), manifests, known)


def plan_described(
    request: PlanRequest, layout: FolderStructure, manifests: list[Manifest], known: Iterable[SourceFile]
) -> Plan:
    """`plan_manifests`, for files that are sorted out already."""
    new = [seekable(request, manifest) for manifest in manifests if request.is_new(manifest.file)]
    survey = _Survey(request, layout, new)
    plan = survey.unread_plan() if request.reading.streaming else survey.plan([it.file for it in manifests], known)
    plan.shared |= {MANIFESTS: {manifest.file.url: manifest for manifest in new}, TOP: survey.top}
    plan.shared[MEDIA_KINDS] = layout.media_kinds
    return plan


class _Survey:
    def __init__(self, request: PlanRequest, layout: FolderStructure, manifests: list[Manifest]) -> None:
        self._request, self._reading, self._layout, self._manifests = request, request.reading, layout, manifests
        self._metadata = [manifest.file for manifest in manifests]
        self._reading.files.add(layout.files)
        self.top = source_root(request.files[0]) if request.files else ""
        self._index = PathResolver(self._reading.files.known, self._reading.options.media_root, self.top)
        read = [*self._metadata, *(file for file in layout.media if request.is_new(file) and request.is_read(file))]
        target = request.splitter.aim(sum(file.size for file in read))
        self._packers: defaultdict[str, Packer[Run]] = defaultdict(lambda: Packer(target))
        self._last_file: dict[str, SourceFile] = {}  # that gave rows to each split
        self._groups: defaultdict[str, GroupNumbers] = defaultdict(GroupNumbers)
        self._kinds: defaultdict[str, ColumnKinds] = defaultdict(ColumnKinds)
        self._is_copied: dict[str, bool] = {}
        self._named: dict[str, SourceFile] = {}
        self._embedded: Counter[str] = Counter()

    def _kinds_as_text(self) -> str:
        default = self._layout.kinds[0] if self._layout.kinds else File()
        kinds = {path: kinds.one(default) for path, kinds in self._kinds.items()}
        return schema.dumps({ANY_COLUMN: default, **kinds})

    def unread_plan(self) -> Plan:
        """For a stream, which must give its first row at once: each unit is a whole file."""
        units = [
            MetadataUnit(
                split,
                it.file.size,
                [MetadataRows(it.file, it.split is None)],
                self._layout.files,
                self._kinds_as_text(),
            )
            for it in self._manifests
            for split in (
                [it.split]
                if it.split
                else in_usual_order(it.split_of_file(f"{folder}/") for folder in self._layout.folders)
            )
        ]
        inputs = [file.input_url for file in self._metadata]
        return Plan(units, inputs, splits=in_usual_order(unit.split for unit in units), ignored=[])

    def _read(self, manifest: Manifest) -> tuple[TableReader, FileColumns]:
        file_columns = file_columns_of(self._reading, manifest)
        reader = open_manifest(self._reading, manifest, file_columns)
        for chunk in map(partial(prepared, manifest), reader.chunks(names_only=True)):
            check_has_file_column(chunk, file_columns, manifest)
            self._add(manifest, file_columns, chunk)
            self._request.tick(len(chunk.batch))
        return reader, file_columns

    def plan(self, tables: list[SourceFile], known: Iterable[SourceFile]) -> Plan:
        """`tables` are all the manifests' files, also those that the dataset has already."""
        read = list(map(self._read, self._manifests))
        for reader, _ in read:
            reader.settle()
        seen, named = {name.strip().lower() for name in self._reading.columns.seen}, self._reading.options.file_columns
        if seen and (absent := [name for name in named if name.strip().lower() not in seen]):
            raise OptionError(f"--file-column names {absent[0]!r}, which no table has")
        splits = in_usual_order([*self._packers, *(it.split for it in self._manifests if it.split)])
        skipped = sum(reader.skipped_rows for reader, _ in read)
        unread = self._layout.media if skipped else []  # rows that were skipped unread may name any media file
        plan = self._request.plan_of(
            [unit for split in splits for unit in self._units(split)],
            used=[*self._metadata, *tables, *self._named.values(), *unread],
            known=known,
        )
        plan.inputs = list(dict.fromkeys(file.input_url for file in (*self._metadata, *self._named.values())))
        plan.splits = [DEFAULT] if read and not splits else splits
        plan.features = self._reading.columns.features
        plan.why_media_is_ignored = "that no metadata row names"
        kinds = schema.loads(self._kinds_as_text())
        plan.copied = frozenset(
            name
            for path, is_copied in self._is_copied.items()
            if is_copied
            for name in read[0][1].may_become(path, kinds[path])
        )
        plan.counts.read = plan.counts.filtered = skipped
        plan.warnings += self._warnings()
        return plan

    def _warnings(self) -> Iterator[str]:
        if searched := self._index.searched_for:
            yield (
                "a path that leads nowhere from its table means the one file whose path ends so: "
                f"{searched[0]} is {searched[1].name}"
            )
        for path, kinds in self._kinds.items():
            if len(kinds.known) > 1:
                yield f"column {path!r} names files of several kinds, so they are stored as plain files"
        if self._embedded["all"] > 1.5 * self._embedded["distinct"]:
            yield (
                f"rows share files, so embedding them stores up to {format_bytes(self._embedded['all'])} where "
                f"--media copy would store {format_bytes(self._embedded['distinct'])}"
            )

    def _media_weights(self, named: Named, has_segments: bool) -> Ints:
        """For each cell of a file column. A file that is not embedded is read once, however many rows name it."""
        rule = self._request.media
        self._kinds[named.path] |= named.kinds(self._layout.media_kinds)
        if named.path not in self._is_copied:
            self._is_copied[named.path] = rule.copies_column(len(named.which), len(named.cells))
        is_shared, is_video = self._is_copied[named.path], Video() in self._kinds[named.path].known
        every_time, first_time = np.zeros((2, len(named.cells)), np.int64)
        for cell, files in enumerate(named.candidates):
            for file in files:
                is_new = file.url not in self._named
                self._named[file.url] = file
                action = rule.action(
                    file.url, in_archive=file.archive is not None, is_video=is_video, is_shared=is_shared
                )
                if has_segments and action is Action.EMBED:  # the stretches of a file come to about the file
                    first_time[cell] = file.size if is_new else 0
                elif action is Action.EMBED:
                    every_time[cell] = file.size
                    self._embedded["distinct"] += file.size if is_new else 0
                elif is_new and (action is Action.COPY or self._request.opens_media):
                    first_time[cell] = file.size
        weights: Ints = every_time.clip(0)[named.which]
        self._embedded["all"] += int(weights.sum())
        weights[np.unique(named.which, return_index=True)[1]] += first_time
        return PATH_BYTES + weights

    def _group_starts(self, split: str, chunk: Chunk, rows: Ints) -> Mask | None:
        name = self._reading.columns.pushdown.keep_together
        if not name:
            return None
        is_good = ~np.isin(rows, list(chunk.batch.faults))
        starts = np.zeros(len(rows), bool)
        if is_good.any():
            starts[is_good] = self._groups[split].starts(group_column(chunk.batch.columns, name).take(rows[is_good]))
        return starts

    def _add(self, manifest: Manifest, file_columns: FileColumns, chunk: Chunk) -> None:
        file, count = manifest.file, len(chunk.batch)
        has_segments = manifest.has_segments or bool(self._reading.columns.pushdown.segment)
        columns = [named for named in named_in(chunk.batch, file_columns, self._index, manifest) if named.cells]
        weights = np.full(count, int(chunk.row_bytes) + 1)
        for named in columns:
            weights += np.bincount(named.rows, self._media_weights(named, has_segments), count).astype(np.int64)
        if own := manifest.split:
            rows_by_split = {own: np.arange(count)}
        else:
            splits = row_splits(columns, manifest, count)
            rows_by_split = {str(split): np.flatnonzero(splits == split) for split in np.unique(splits)}
        for split, rows in rows_by_split.items():

            def run(start: int, stop: int, rows: Ints = rows) -> Run:
                first, last = int(rows[start]), int(rows[stop - 1]) + 1
                span = MetadataRows(file, own is None, chunk.position, chunk.first_row + first, chunk.first_row + last)
                return span, [found for named in columns for found in _files_of(named, rows[start:stop])]

            apart = self._last_file.get(split) != file
            self._packers[split].add(weights[rows], run, self._group_starts(split, chunk, rows), apart)
            self._last_file[split] = file

    def _units(self, split: str) -> Iterator[MetadataUnit]:
        """Each metadata file was packed apart, so that a change to one moves no cut in the next. Small ones join."""
        kinds, packer = self._kinds_as_text(), self._packers[split]
        names = [runs[0][0].file.name for runs in packer.groups]
        for start, stop in self._request.splitter.partition(np.array(packer.weights, np.int64), names.__getitem__):
            runs, weight = (
                [run for group in packer.groups[start:stop] for run in group],
                sum(packer.weights[start:stop]),
            )
            spans: list[MetadataRows] = []
            for span, _ in runs:
                goes_on = spans and spans[-1].file == span.file
                spans.append(msgspec.structs.replace(spans.pop(), stop=span.stop) if goes_on else span)
            yield MetadataUnit(
                split, weight, spans, list({file.url: file for _, files in runs for file in files}.values()), kinds
            )


def _files_of(named: Named, rows: Ints) -> Iterator[SourceFile]:
    """All candidates, so that a cell which is ambiguous in the whole source is so in its unit too."""
    start, stop = np.searchsorted(named.rows, [rows[0], rows[-1] + 1])
    for cell in np.unique(named.which[start:stop][np.isin(named.rows[start:stop], rows)]).tolist():
        yield from named.candidates[cell]
