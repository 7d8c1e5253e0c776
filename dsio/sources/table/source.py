"""Tables whose rows are the samples, with no files beside them."""

from collections.abc import Iterator
from dataclasses import replace

import msgspec
import numpy as np

from dsio.errors import SourceError
from dsio.features import schema
from dsio.features.decode import MediaAccess
from dsio.sources.batch import Batch
from dsio.sources.files import SourceFile
from dsio.sources.interface import Plan, PlanRequest, ReadContext, Source, Unit
from dsio.sources.splits import DEFAULT, in_usual_order
from dsio.sources.table.checks import check_tables
from dsio.sources.table.columnar_readers import CARD_FEATURES, ColumnarReader
from dsio.sources.table.formats import open_table, table_format
from dsio.sources.table.hub import NEVER_DATA, Repository, find_repository
from dsio.sources.table.partitions import partition_types, split_of_table, with_partitions
from dsio.sources.table.reader import Position, origin_in
from dsio.sources.table.text import packing_of
from dsio.storage import Folder, urls
from dsio.storage.checksums import digest
from dsio.storage.parallel import in_threads

_ROOT = "root"  # in a plan's `shared`: where the relative paths of media start


class TablePart(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The rows of one file from a position on, up to the row `stop`."""

    file: SourceFile
    position: Position | None = None
    stop: int | None = None


Weighted = list[tuple[TablePart, int]]


class TableUnit(Unit, frozen=True, gc=False):
    """Small tables, or a part of a large one."""

    is_repeatable = True

    parts: list[TablePart]
    card: str  # a digest of the features that the dataset's card gives

    def read(self, reading: ReadContext) -> Iterator[Batch]:
        media = MediaAccess(reading.files, Folder(reading.shared[_ROOT], reading.files))
        for part in self.parts:
            for batch in self._batches(reading, part):
                columns = {name: media.locate(column, batch.features[name]) for name, column in batch.columns.items()}
                yield replace(batch, columns=columns)

    def _batches(self, reading: ReadContext, part: TablePart) -> Iterator[Batch]:
        return _batches(reading, part)


class PartitionedUnit(TableUnit, frozen=True, gc=False):
    """Tables that lie in folders such as `lang=en`, which give their rows further columns."""

    is_integer: dict[str, bool]  # for each of those columns

    def _batches(self, reading: ReadContext, part: TablePart) -> Iterator[Batch]:
        row_filter = reading.columns.pushdown.filter
        filters_folders = bool(row_filter and any(map(row_filter.may_use, self.is_integer)))
        for batch in _batches(reading, part, skips_row_groups=not filters_folders):
            yield with_partitions(reading.columns, batch, part.file, self.is_integer)


def _batches(reading: ReadContext, part: TablePart, skips_row_groups: bool = True) -> Iterator[Batch]:
    reader = open_table(reading, part.file)
    if isinstance(reader, ColumnarReader):
        reader.skips_row_groups = skips_row_groups
        is_empty = True
        for chunk in reader.chunks(part.position, stop=part.stop):
            is_empty = False
            reading.notes.bytes_read += int(chunk.row_bytes * len(chunk.batch))
            yield chunk.batch
        if is_empty:  # its columns still count
            yield reading.columns.batch({}, np.arange(0), origin_in(part.file, "row"), {})
        reading.notes.skipped += reader.skipped_rows
        return
    for chunk in reader.chunks(part.position):
        reading.notes.bytes_read += int(chunk.row_bytes * len(chunk.batch))
        yield chunk.batch
        if part.stop is not None and chunk.first_row + len(chunk.batch) >= part.stop:
            return


def _surveyed(request: PlanRequest, file: SourceFile) -> list[tuple[Position, int]]:
    """Text is read through once, to find where its rows start and to type each column by all of its values."""
    reader, pieces = open_table(request.reading, file), []
    for chunk in reader.chunks():
        if len(chunk.batch):
            pieces.append((chunk.position, int(chunk.row_bytes * len(chunk.batch))))
            request.tick(len(chunk.batch))
    reader.settle()
    return pieces


def _cut(request: PlanRequest, file: SourceFile) -> Weighted:
    """Only a large file is cut, and no compressed one."""
    reading, format = request.reading, table_format(file.name) or "csv"
    keeps_whole = reading.streaming or packing_of(file) or reading.columns.pushdown.keep_together
    is_large = file.size > request.splitter.target and not keeps_whole
    pieces: list[tuple[Position, int]] = []
    if format in ("parquet", "arrow") and is_large:
        reader = open_table(reading, file)
        assert isinstance(reader, ColumnarReader)
        pieces = reader.pieces()
    elif (format == "csv" and not reading.streaming) or is_large:
        pieces = _surveyed(request, file)
    if not is_large or len(pieces) < 2:
        return [(TablePart(file), file.size)]
    stops = [*(position.row for position, _ in pieces[1:]), None]
    return [(TablePart(file, position, stop), weight) for (position, weight), stop in zip(pieces, stops, strict=True)]


def _joined(parts: list[TablePart]) -> list[TablePart]:
    joined: list[TablePart] = []
    for part in parts:
        if joined and joined[-1].file == part.file:
            part = TablePart(part.file, joined.pop().position, part.stop)
        joined.append(part)
    return joined


def _units(request: PlanRequest, split: str, files: list[SourceFile], card: str) -> Iterator[TableUnit]:
    are_columnar = all(table_format(file.name) in ("parquet", "arrow") for file in files)
    cut = (in_threads if are_columnar else map)(lambda file: _cut(request, file), files)
    weighted = [piece for pieces in cut for piece in pieces]
    weights = np.array([weight for _, weight in weighted], np.int64)
    names = [f"{part.file.name} {part.stop}" for part, _ in weighted]
    for start, stop in request.splitter.partition(weights, names.__getitem__):
        yield TableUnit(split, int(weights[start:stop].sum()), _joined([it for it, _ in weighted[start:stop]]), card)


class TableSource(Source):
    """`named` are the URLs that were given one by one. Those are all data, whatever their names."""

    title = "tables"
    opens_archives = True
    uses = ("encoding", "delimiter", "header", "quotes", "config", "media_root")

    def __init__(self, named: list[str] | None = None) -> None:
        self._named = set(named or ())

    def repository(self, request: PlanRequest) -> Repository:
        """Return the tables that are data, with their splits."""
        found = find_repository(request.files, request.reading)
        named = [file for file in request.files if file.url in self._named]
        if left_out := [file for file in named if file not in found.splits]:
            found.splits |= {file: split_of_table(file) or DEFAULT for file in left_out}
            found.splits = {file: found.splits[file] for file in request.files if file in found.splits}
            found.root = found.root or urls.parent(named[0].url)
        return found

    def plan(self, request: PlanRequest) -> Plan:
        reading, found = request.reading, self.repository(request)
        new = {file: reading.options.split or split for file, split in found.splits.items() if request.is_new(file)}
        for file in new:
            if file.size < 0:
                raise SourceError(f"{file.name} is a link that leads nowhere")
        check_tables(request, found, {file: reading.options.split or split for file, split in found.splits.items()})
        request.splitter.aim(sum(file.size for file in new))
        splits = in_usual_order(new.values())
        card, units = digest(schema.dumps(found.features)), list[TableUnit]()
        for split in splits:
            units += _units(request, split, [file for file in new if new[file] == split], card)
        if is_integer := partition_types(found.splits):
            units = [PartitionedUnit(**msgspec.structs.asdict(unit), is_integer=is_integer) for unit in units]
        known = [file for file in request.files if urls.base_name(file.name) in NEVER_DATA] + found.of_other_configs
        plan = request.plan_of(units, new, known)
        plan.splits, plan.notes, plan.features = splits, found.notes, reading.columns.features
        roots = [root for _, root in reading.options.media_root]
        plan.shared = {_ROOT: (roots or [found.root])[0], CARD_FEATURES: found.features}
        plan.trusted = tuple(urls.join(root, "") for root in (found.root, *roots) if root and not urls.is_web(root))
        return plan
