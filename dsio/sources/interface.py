"""What a source provides, and what it is given. docs/extending.md shows a whole one."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, ClassVar

import msgspec
import numpy as np

from dsio.errors import SourceError
from dsio.features.media.kinds import KINDS
from dsio.features.schema import Features
from dsio.features.types import Columns
from dsio.sources.batch import Batch, Origin
from dsio.sources.columns import ColumnBuilder
from dsio.sources.cutting import UnitSplitter
from dsio.sources.files import SourceFile, SourceFiles, suffix
from dsio.sources.python_rows import row_batches
from dsio.sources.scratch import Scratch, ScratchFiles
from dsio.storage.file_index import FileIndex
from dsio.table.media_rule import Action, MediaRule
from dsio.table.records import Counts
from dsio.table.rows import Rows

Tick = Callable[[int], None]

PATH_BYTES = 100  # what a row weighs for each file that it names
_MOST_WARNINGS = 20


class SourceOptions(msgspec.Struct, frozen=True, omit_defaults=True):
    """The options that say how to read files."""

    kind: str = "auto"
    split: str | None = None
    drop_labels: bool = False
    key_at: str | None = None  # by default the first dot, with a check that this makes sense
    file_column: str | tuple[str, ...] | None = None
    encoding: str | None = None
    metadata: tuple[tuple[str, str], ...] = ()  # each table's split, or "", and its location
    media_root: tuple[tuple[str, str], ...] = ()  # each prefix to replace, or "", and its folder
    delimiter: str | None = None
    header: tuple[str, ...] | None = None
    quotes: str | None = None
    pair: tuple[tuple[str, str], ...] = ()  # each column and its folder
    label_depth: int | None = None
    config: str | None = None

    @property
    def file_columns(self) -> tuple[str, ...]:
        return (self.file_column,) if isinstance(self.file_column, str) else self.file_column or ()


@dataclass
class ReadNotes:
    """What a source tells beside its rows, and asks of whoever runs it."""

    check_stop: Callable[[], None] = lambda: None  # long loops call it
    tolerates_bad_samples: Callable[[], bool] = lambda: True
    ignored: int = 0  # files that are no sample
    skipped: int = 0  # samples that the filter ruled out without reading them
    bytes_read: int = 0  # that the rows so far came from, where a source can tell
    warnings: dict[str, str] = field(default_factory=dict)
    claims: list[bytes] = field(default_factory=list)  # hashes of 8 bytes; if two units have one, a cut was wrong
    must_start_over: bool = False  # the rows so far are void, and the unit is to be read with `ReadContext.careful`

    def warn(self, topic: str, message: str) -> None:
        """One warning a topic is kept, here and over the whole job."""
        if len(self.warnings) < _MOST_WARNINGS:
            self.warnings.setdefault(topic, message)


@dataclass(frozen=True)
class ReadContext:
    """What a unit is read with."""

    options: SourceOptions
    files: SourceFiles
    columns: ColumnBuilder
    notes: ReadNotes
    shared: Mapping[str, Any] = field(default_factory=dict)  # the plan's
    streaming: bool = False  # nothing may be spooled or read twice
    careful: bool = False
    checks_shards: bool = False  # the rows are stored anew, which would give damage a fresh checksum

    def refuse_unless_kind(self, topic: str, problem: str, advice: str) -> None:
        """Refuse a file that seems to be misread, or only warn if the user has said with --kind what it is."""
        if self.options.kind == "auto":
            raise SourceError(f"{problem}. {advice}")
        self.notes.warn(topic, f"{problem}. {advice}")

    def rows(
        self, items: Iterable[Any], file: SourceFile | list[SourceFile], features: Any = None, is_whole: bool = False
    ) -> Iterator[Batch]:
        """What was parsed from one file, as batches. An item is a dict, an Arrow table, or a `Fault` for a bad sample.

        Where each row has a file of its own, give the list of those. `features` states the types of some columns.
        `is_whole` says that these are all rows of the file, so that a shuffle can go by their numbers in it.
        """
        files = file if isinstance(file, list) else [file]
        self.files.add(files)
        self.columns.fixed |= Features(features or {})
        if isinstance(file, list):
            origin = Origin.of_files(file)
        else:
            origin = replace(Origin.within(file.place, "row", file.input_url), may_repeat=not is_whole)
        return row_batches(self.columns, items, origin, self.notes.check_stop)


class Unit(msgspec.Struct, frozen=True, gc=False):
    """One task's share of a source. Its fields are its identity, so they include its `SourceFile`s."""

    is_repeatable: ClassVar[bool] = False  # it gives the same rows in the same order each time, so can resume midway

    split: str
    weight: int  # about the bytes that it reads

    def read(self, reading: ReadContext) -> Iterator[Batch]:
        """Runs on a worker."""
        raise NotImplementedError

    def sample_count(self) -> int | None:
        """For the progress bar, where it is known."""
        return None


@dataclass(frozen=True)
class PlanRequest:
    """What a source plans with."""

    files: FileIndex[SourceFile]  # all that were listed, in order
    skip: FileIndex[str]  # the inputs that the dataset has already
    reading: ReadContext
    splitter: UnitSplitter
    media: MediaRule
    opens_media: bool  # a step reads the media files, whether or not they are stored
    tick: Tick
    scratch: Scratch
    beside: list[SourceFile]  # outside the source: the tables of `--metadata`, and what lies in media roots
    stored_rows: Callable[[], list[Rows]] = list  # opens the dataset's rows that the new ones are added to
    later_rows: Callable[[], list[Rows]] = list  # on a rerun, opens the rows that were appended after the job's own
    first_new_rows: Mapping[str, int] = field(default_factory=dict)  # for inputs that have grown since they went in
    is_plain: bool = False  # the user gave --kind or named the files, and so asked for what a plain reading gives

    def refuse_unless_plain(self, problem: str, advice: str) -> None:
        """Refuse a source that would lose or merge something, or only warn if the user asked for the plain reading."""
        if not self.is_plain:
            raise SourceError(f"{problem}. {advice}")
        self.reading.notes.warn(problem, f"{problem}. {advice}")

    @cached_property
    def without_media(self) -> FileIndex[SourceFile]:
        """The files that are not named as media. They are seldom many, so the marks of a layout are sought here."""
        return self.files.where(lambda file: suffix(file) not in KINDS)

    @property
    def within_reach(self) -> FileIndex[SourceFile]:
        """The files, and those beside them."""
        return FileIndex.concat([self.files, self.files.derive(self.beside)])

    def with_files(self, files: FileIndex[SourceFile]) -> "PlanRequest":
        """The same request for other files."""
        return self if files is self.files else replace(self, files=files)

    def in_memory(self) -> "PlanRequest":
        """For a source that keeps something of each file, and would otherwise keep a copy from each pass."""
        return self.with_files(self.files.materialize())

    def is_new(self, file: SourceFile) -> bool:
        """False for a file that the dataset has already, which must be in no unit."""
        return not self.skip or file.input_url not in self.skip.as_set

    def only_new(self, files: FileIndex[SourceFile]) -> FileIndex[SourceFile]:
        """Those that `is_new` would pass, found without holding what the dataset has."""
        return files.without(self.skip, attrgetter("input_url"))

    def is_read(self, file: SourceFile) -> bool:
        """Whether a row that names this media file costs its content, and not only its path."""
        return self.opens_media or self.media.action(file.url, in_archive=file.archive is not None) is not Action.KEEP

    def pack(self, files: list[SourceFile]) -> Iterator[tuple[list[SourceFile], int]]:
        """Runs of these files that make a unit each, with their weights."""
        weights = np.array([PATH_BYTES + max(0, file.size) for file in files], np.int64)
        self.splitter.aim(int(weights.sum()))
        for start, stop in self.splitter.cut(weights, lambda item: files[item].name):
            yield files[start:stop], int(weights[start:stop].sum())

    def pack_groups(self, groups: Sequence[Sequence[SourceFile]]) -> Iterator[tuple[slice, int]]:
        """Like `pack`, for groups of files that stay together. Media weighs only where its content is read."""

        def weight(file: SourceFile) -> int:
            return PATH_BYTES + (max(0, file.size) if suffix(file) not in KINDS or self.is_read(file) else 0)

        weights = np.array([sum(map(weight, group)) for group in groups], np.int64)
        if not self.splitter.target:
            self.splitter.aim(sum(map(weight, self.files)))
        for start, stop in self.splitter.cut(weights, lambda item: groups[item][0].name):
            yield slice(start, stop), int(weights[start:stop].sum())

    def plan_of(self, units: Iterable[Unit], used: Iterable[SourceFile], known: Iterable[SourceFile] = ()) -> "Plan":
        """The rows come from the `used` files. Of the others, all but the `known` are warned of."""
        by_url, known_urls = {file.url: file for file in used}, {file.url for file in known}
        unused = [file for file in self.files if file.url not in by_url and self.is_new(file)]
        return Plan(
            units=list(units),
            inputs=list(dict.fromkeys(file.input_url for file in by_url.values() if self.is_new(file))),
            ignored=[file for file in unused if file.url not in known_urls],
            counts=Counts(ignored=sum(file.url in known_urls for file in unused)),
        )


@dataclass
class Plan:
    """A source's units, in the order of their rows, and the URLs of the files that those rows come from."""

    units: Iterable[Unit]
    inputs: Sequence[str]
    splits: list[str] = field(default_factory=list)  # in order; those of the units are added
    features: Columns = field(default_factory=dict)  # of the source's columns, as far as planning saw them
    copied: frozenset[str] = frozenset()  # columns whose files are shared by many rows
    shared: dict[str, Any] = field(default_factory=dict)  # reaches each worker once, so that units can be small
    counts: Counts = field(default_factory=Counts)  # of what planning settles without any unit
    warnings: list[str] = field(default_factory=list)
    ignored: Sequence[SourceFile] | None = None  # by default, the new files that are no input
    why_media_is_ignored: str = "that no row names"
    made: ScratchFiles = field(default_factory=dict)  # in scratch
    notes: list[str] = field(default_factory=list)  # for the summary
    trusted: tuple[str, ...] = ()  # rows may name any file whose URL starts with one of these
    first_new_rows: Mapping[str, int] = field(default_factory=dict)  # dsio leaves out these tables' earlier rows


class Source:
    """A kind of input. The entry point group `dsio.sources` gives a subclass its name for `--kind`."""

    title = ""  # for the summary, where it was chosen without --kind
    opens_archives = False  # it is given the members of zips and tars, in place of those
    uses: Collection[str] | None = None  # the `SourceOptions` that it follows; any other is warned of

    def recognises(self, request: PlanRequest) -> bool:
        """Whether the files have marks that nothing else has. Only dsio's own layouts are asked."""
        return False

    def plan(self, request: PlanRequest) -> Plan:
        """Runs on the driver. It must depend on the files and the options alone, so that any run finds the same."""
        raise NotImplementedError
