"""Defines the base class of export formats."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import msgspec
import numpy as np

from dsio.batch import Batch, Origin
from dsio.errors import DatasetError, TypeMismatch
from dsio.media.encoded import DISK
from dsio.runtime.ledger import Ledger
from dsio.runtime.progress import Heartbeat, Progress
from dsio.runtime.runner import Runner
from dsio.runtime.stage import Stage, WriteResult
from dsio.sources.files import SourceFiles
from dsio.sources.splits import DEFAULT_SPLIT
from dsio.steps.interface import StepContext
from dsio.steps.media import MediaStore
from dsio.steps.place_media import PlaceMedia
from dsio.storage import Folder, Storage, urls
from dsio.table.media_rule import MediaRule
from dsio.table.opening import Split
from dsio.table.records import Fragment, StoredFile
from dsio.table.scans.rows import Rows, even_share, row_count
from dsio.table.scans.scan import checked_chunks
from dsio.values.decode import UNDECODED, MediaAccess, RowDecoder

Warn = Callable[[list[str]], None]  # shows warnings, and keeps them for the report

_FILL = 0.9  # the share of the shard size to aim for, since sizes are estimates
_PATH_ADVICE = "Convert the source with --media embed first, and give the folder of the file with --media-root"


def _origin(split: Split) -> Origin:
    return Origin.within(f"{split.folder or 'the dataset in memory'}, {split.name or DEFAULT_SPLIT}", "row", "")


def media_context(split: Split, source: Storage) -> StepContext:
    """Return the context in which to open the files that a split's rows reference.

    It trusts no web URL. As in a conversion, a dataset that Hugging Face saved may refer only to files in its folder.
    """
    trusted = [part.folder / "" for part in split.stored() if part.folder]
    if not any(part.folder and part.version is None for part in split.stored()):
        trusted += ["/", *urls.OBJECT_STORES]
    media = MediaStore(trusted=tuple(trusted), advice=_PATH_ADVICE)
    return StepContext(SourceFiles(source.options, {}, DISK), media=media)


def row_error(split: Split, number: int, reason: str) -> DatasetError:
    """Return the error that refuses an export because of one row."""
    return DatasetError(f"{_origin(split).name(number)} cannot be exported: {reason}")


def listed(names: Iterable[str]) -> str:
    """Return names in quotes, for a message."""
    return ", ".join(map(repr, names))


class ExportWork(msgspec.Struct, frozen=True, gc=False):
    """Describes one task: a range of a split's rows, and the file to write them to."""

    split: str
    start: int
    stop: int
    name: str  # relative to the output
    size: int  # estimated, in bytes


class ExportResult(WriteResult, frozen=True, gc=False, kw_only=True):
    """Lists the files that one task wrote. A subclass adds the fields that `Exporter.finish` needs."""

    written: list[StoredFile]  # a resumed export repeats the task unless these are intact
    rows: int = 0
    fragments: list[Fragment] = msgspec.field(default_factory=list)
    stored_features: list[str] = msgspec.field(default_factory=list)

    @property
    def size(self) -> int:
        """Gives the number of bytes that the report shows for this task."""
        return sum(file.size for file in self.written)

    def other_files(self) -> list[StoredFile]:
        return self.written

    def heartbeat(self) -> Heartbeat:
        return Heartbeat(self.rows, self.size)


@dataclass(frozen=True)
class ExportSummary:
    """Lists the files that `Exporter.finish` wrote, and the notes and warnings for the report."""

    files: list[str] = field(default_factory=list)  # with the tasks' files, these are what `--overwrite` deletes
    record: dict[str, Any] = field(default_factory=dict)  # further keys for the export's JSON record
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ExportRequest:
    """Gives `Exporter.check` the user's choices, and the means to examine the rows."""

    runner: Runner  # for stages that only read; it also takes warnings and progress
    all_splits: dict[str, Split]  # including those that `--split` leaves out
    task: str | None = None  # the value of `--task`
    repeats_media: bool = False  # whether `--repeat-media` was given
    output: Folder | None = None  # the folder that will have the finished export
    published_as_is: tuple[str, ...] = ()  # the columns that `--publish-as-is` names


W = TypeVar("W", bound=ExportWork)
R = TypeVar("R", bound=ExportResult)


class Exporter(Stage[W, R]):
    """Writes a dataset in another tool's format. Register a subclass in `dsio.ops.export.EXPORTERS`.

    The driver calls `check` and `plan`, the workers call the exporter once for each task, and the driver then calls
    `finish`. A subclass must set `extension` and define `__call__`. If it returns a subclass of `ExportResult`, it also
    sets `checkpoint_type` to that class. A task may run twice, so it must write the same bytes each time.
    """

    phase = "exporting"
    checkpoint_type: type[ExportResult] = ExportResult
    extension: ClassVar[str]  # the file extension that `partition` gives each task's file
    reads_whole_shards: ClassVar[bool] = True  # if not, remote shards are verified in a stage of their own

    def __init__(self, splits: dict[str, Split], source: Storage, shard_size: int, checks_shards: bool) -> None:
        self.splits, self.shard_size = splits, shard_size
        self.features = next(iter(splits.values())).rows.features
        self._source = source  # reaches the media files that rows reference
        self._checks_shards = checks_shards  # whether `read` verifies each shard as it fetches it

    def check(self, request: ExportRequest) -> None:
        """Raise `DatasetError` if the format cannot represent the dataset, and warn of what it leaves out.

        Nothing has been written or deleted yet. What this stores on the exporter is sent to the workers.
        """

    def plan(self, split: str, progress: Progress) -> list[Any]:
        """Divide a non-empty split into `ExportWork`s, one for each task. The result must be deterministic."""
        return self.partition(split, self.splits[split].rows.row_bytes)

    def finish(self, output: Folder, results: dict[str, list[R]]) -> ExportSummary:
        """Write the files that cover several tasks, such as an index, from each split's results in row order.

        Tasks may leave parts to merge under `layout.STATE`, which is deleted afterwards.
        """
        return ExportSummary()

    def partition(self, split: str, row_bytes: float) -> list[ExportWork]:
        """Divide a split evenly into files of about `shard_size`, given the estimated size of an exported row."""
        rows = len(self.splits[split].rows)
        size = int(rows * row_bytes)
        count = min(rows, math.ceil(size / (_FILL * self.shard_size)))
        shares = (even_share(rows, count, number) for number in range(count))
        return [
            ExportWork(split, share.start, share.stop, f"{split}/{number:06d}.{self.extension}", size // count)
            for number, share in enumerate(shares)
        ]

    def read(self, work: ExportWork) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each row of a task with its number in the split.

        A media value is a dict with `bytes` and `path`. Referenced files are fetched, and audio segments are extracted.
        """
        rows = self.splits[work.split].rows.select(slice(work.start, work.stop))
        return self.decode(work.split, rows, work.start, self._checks_shards)

    def decode(self, split: str, rows: Rows, first: int, checks_shards: bool) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield any selection of a split's rows as `read` does, numbered from `first`."""
        decoder = RowDecoder(rows.features, UNDECODED)
        for batch in self.embedded(split, rows, first, checks_shards):
            row_at = decoder.by_row(batch.columns)
            for position, number in enumerate(batch.ids.tolist()):
                try:
                    yield number, row_at(position)
                except TypeMismatch as error:
                    raise self.row_error(split, number, str(error)) from None

    def embedded(self, split: str, rows: Rows, first: int, checks_shards: bool) -> Iterator[Batch]:
        """Yield some rows of a split as batches that contain the bytes of their media. The ids count from `first`."""
        folder, features = self.splits[split].folder, rows.features
        context = media_context(self.splits[split], self._source)
        media, origin, ledger = MediaAccess(context.files, folder), _origin(self.splits[split]), Ledger(0)

        def batches(start: int) -> Iterator[Batch]:
            for chunk in checked_chunks(rows) if checks_shards else rows.chunks():
                located = {name: media.locate(column, features[name]) for name, column in chunk.items()}
                numbers = np.arange(start, start := start + row_count(chunk))
                yield from self.before_embedding(ledger.numbered(Batch(located, features, numbers, origin)), context)

        def faultless(batches: Iterator[Batch]) -> Iterator[Batch]:
            for batch in batches:
                for position, fault in batch.faults.items():
                    raise self.row_error(split, batch.ids[position], fault.reason)
                yield batch

        rule = MediaRule("embed", folder.url if folder else "/")
        embed = PlaceMedia(rule, check=False, looks_up_beside_bytes=False, rejects_empty_files=False)
        return faultless(embed.run(faultless(batches(first)), context))

    def before_embedding(self, batch: Batch, context: StepContext) -> Iterator[Batch]:
        """Yield the rows of a batch as `embedded` should take them. A subclass may replace some of their media."""
        yield batch

    def row_error(self, split: str, number: int, reason: str) -> DatasetError:
        return row_error(self.splits[split], number, reason)
