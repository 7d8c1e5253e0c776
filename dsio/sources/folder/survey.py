"""One pass over the metadata, which types its columns, finds the files that it names, and cuts it into units."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import msgspec
import numpy as np

from dsio.features import schema
from dsio.features.columnar import Ints, Mask
from dsio.features.types import File, Video
from dsio.sizes import format_bytes
from dsio.sources.context import Context
from dsio.sources.files import SourceFile
from dsio.sources.folder.chunk import Chunk
from dsio.sources.folder.described import (
    ANY_COLUMN,
    MetadataUnit,
    Named,
    Span,
    check_has_file_column,
    named_in,
    row_splits,
)
from dsio.sources.folder.file_columns import FileColumns, kinds_among, one_kind
from dsio.sources.folder.layout import Layout, split_of
from dsio.sources.folder.paths import FileIndex
from dsio.sources.folder.readers import open_metadata
from dsio.sources.folder.weights import PATH_BYTES, is_read, is_stored
from dsio.sources.groups import GroupNumbers
from dsio.sources.plan import Packer, Plan, Tick, unit_target
from dsio.sources.splits import DEFAULT, in_usual_order

_MANY_TIMES = 8

Run = tuple[Span, list[SourceFile]]


class Survey:
    def __init__(self, context: Context, layout: Layout, skip: set[str], local_output: bool) -> None:
        self._context, self._layout, self._local_output = context, layout, local_output
        self._options = options = context.options
        self._metadata = [file for file in layout.metadata if file.input[0] not in skip]
        self._skip = skip
        context.files.add(layout.files)
        self._index, self._file_columns = FileIndex(context.files.known), FileColumns(context)
        media = (file for file in layout.media if file.input[0] not in skip) if skip else layout.media
        total = sum(file.size for file in media if is_read(file, options, local_output)) + sum(
            file.size for file in self._metadata
        )
        self._packers: defaultdict[str, Packer[Run]] = defaultdict(
            lambda: Packer(unit_target(total, options.shard_size))
        )
        self._groups: defaultdict[str, GroupNumbers] = defaultdict(GroupNumbers)
        self._kinds: defaultdict[str, set[File]] = defaultdict(set)
        self._is_copied: dict[str, bool] = {}
        self._named: dict[str, SourceFile] = {}
        self._embedded: Counter[str] = Counter()

    def _split_of(self, file: SourceFile) -> str | None:
        """None where each row has its own."""
        if self._options.split or not self._layout.has_splits:
            return self._options.split or DEFAULT
        return split_of(file.name) if "/" in file.name else None

    def _kinds_as_text(self) -> str:
        default = self._layout.kinds[0] if self._layout.kinds else File()
        kinds = {path: one_kind(kinds, default) for path, kinds in self._kinds.items()}
        return schema.dumps({ANY_COLUMN: default, **kinds})

    def unread_plan(self) -> Plan:
        """For a stream, which must give its first row at once: each unit is a whole file."""
        of_media = {split_of(file.name) for file in self._layout.media}
        units = [
            MetadataUnit(
                split, file.size, [Span(file, self._split_of(file) is None)], self._layout.files, self._kinds_as_text()
            )
            for file in self._metadata
            for split in in_usual_order({str(self._split_of(file))} if self._split_of(file) else of_media)
        ]
        return Plan(in_usual_order(unit.split for unit in units), [*units])

    def plan(self, tick: Tick) -> tuple[Plan, list[SourceFile]]:
        """Also returns the files that no row names."""
        readers = [open_metadata(self._context, file, self._file_columns) for file in self._metadata]
        for file, reader in zip(self._metadata, readers, strict=True):
            for chunk in reader.chunks(names_only=True):
                check_has_file_column(chunk, self._file_columns, file)
                self._add(file, chunk)
                tick(len(chunk.batch))
        for reader in readers:
            reader.settle()
        splits = in_usual_order([*self._packers, *filter(None, map(self._split_of, self._metadata))])
        inputs = list(dict.fromkeys(file.input for file in (*self._metadata, *self._named.values())))
        plan = Plan(
            splits or [DEFAULT] * bool(readers),
            [unit for split in splits for unit in self._units(split)],
            inputs,
            self._context.features,
        )
        kinds = schema.loads(self._kinds_as_text())
        plan.copied = frozenset(
            name
            for path, is_copied in self._is_copied.items()
            if is_copied
            for name in self._file_columns.may_become(path, kinds[path])
        )
        plan.counts.read = plan.counts.filtered = sum(reader.skipped_rows for reader in readers)
        plan.warnings += self._warnings()
        used = self._named.keys() | {file.url for file in self._layout.metadata}
        could_be_named = (
            self._layout.others if plan.counts.filtered else self._layout.files
        )  # skipped rows were not read
        return plan, [file for file in could_be_named if file.url not in used and file.input[0] not in self._skip]

    def _warnings(self) -> Iterator[str]:
        for path, kinds in self._kinds.items():
            if len(kinds - {File()}) > 1:
                yield f"column {path!r} names files of several kinds, so they are stored as plain files"
        if self._embedded["all"] > 1.5 * self._embedded["distinct"]:
            yield (
                f"rows share files, so embedding them stores up to {format_bytes(self._embedded['all'])} where "
                f"--media copy would store {format_bytes(self._embedded['distinct'])}"
            )

    def _media_weights(self, named: Named) -> Ints:
        """For each cell of a file column. A file that is not embedded is read once, however many rows name it."""
        options = self._options
        self._kinds[named.path] |= kinds_among({cell[cell.rfind(".") :] for cell in named.cells})
        if named.path not in self._is_copied:
            is_shared = len(named.which) >= _MANY_TIMES * len(named.cells)
            self._is_copied[named.path] = options.media == "copy" or (options.media == "auto" and is_shared)
        may_embed = not self._is_copied[named.path] and not (
            options.media == "auto" and Video() in self._kinds[named.path]
        )
        every_time, first_time = np.zeros((2, len(named.cells)), np.int64)
        for cell, files in enumerate(named.candidates):
            for file in files:
                is_new = file.url not in self._named
                self._named[file.url] = file
                if may_embed and is_stored(file, options, self._local_output):
                    every_time[cell] = file.size
                    self._embedded["distinct"] += file.size * is_new
                elif is_new and is_read(file, options, self._local_output):
                    first_time[cell] = file.size
        weights: Ints = every_time.clip(0)[named.which]
        self._embedded["all"] += int(weights.sum())
        weights[np.unique(named.which, return_index=True)[1]] += first_time
        return PATH_BYTES + weights

    def _group_starts(self, split: str, chunk: Chunk, rows: Ints) -> Mask | None:
        if not self._options.keep_together:
            return None
        is_good = ~np.isin(rows, list(chunk.faults))
        starts = np.zeros(len(rows), bool)
        if is_good.any():
            starts[is_good] = self._groups[split].starts(self._context.group_column(chunk.batch).take(rows[is_good]))
        return starts

    def _add(self, file: SourceFile, chunk: Chunk) -> None:
        count = len(chunk.batch)
        columns = [named for named in named_in(chunk.batch, self._file_columns, self._index, file) if named.cells]
        weights = np.full(count, int(chunk.row_bytes) + 1)
        for named in columns:
            weights += np.bincount(named.rows, self._media_weights(named), count).astype(np.int64)
        if own := self._split_of(file):
            rows_by_split = {own: np.arange(count)}
        else:
            splits = row_splits(columns, file, count)
            rows_by_split = {str(split): np.flatnonzero(splits == split) for split in np.unique(splits)}
        for split, rows in rows_by_split.items():

            def run(start: int, stop: int, rows: Ints = rows) -> Run:
                first, last = int(rows[start]), int(rows[stop - 1]) + 1
                span = Span(file, own is None, chunk.position, chunk.first_row + first, chunk.first_row + last)
                return span, [found for named in columns for found in _files_of(named, rows[start:stop])]

            self._packers[split].add(weights[rows], run, self._group_starts(split, chunk, rows))

    def _units(self, split: str) -> Iterator[MetadataUnit]:
        kinds = self._kinds_as_text()
        for runs, weight in self._packers[split]:
            spans: list[Span] = []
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
