"""Runs a unit's batches through the steps, for conversions, saves, dry runs and streams alike."""

from collections import deque
from collections.abc import Collection, Generator, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dsio.batch import Batch, Fault
from dsio.errors import OptionError, SourceError, SplitEpisodesError, did_you_mean
from dsio.formats import DEFAULT_FORMAT, shard_format
from dsio.formats.interface import RowLimit
from dsio.media.encoded import DISK
from dsio.media.transcode.settings import LANCZOS
from dsio.ops.exchange.arrangement import Arrangement
from dsio.options.read import ReadOptions
from dsio.runtime.costs import StepTimer, step_name
from dsio.runtime.ledger import Ledger
from dsio.runtime.stage import Resources, Stage
from dsio.schema import types
from dsio.shapes.moving import STATED_SIZE_COLUMNS
from dsio.sources.columns import ColumnBuilder, Pushdown
from dsio.sources.files import SourceFiles
from dsio.sources.interface import Plan, ReadContext, ReadNotes, Unit
from dsio.steps.annotations.annotate import KnownTypes
from dsio.steps.clip import MAX_CLIPS, RECORDING
from dsio.steps.filter import Filter
from dsio.steps.interface import Step, StepContext, journal_of
from dsio.steps.map import Map
from dsio.steps.media import MediaStore
from dsio.steps.own_paths import with_data_strings, with_own_paths
from dsio.steps.place_media import PlaceMedia
from dsio.steps.probe import SUFFIX as PROBE_SUFFIX
from dsio.steps.sliced_apply import SlicedApply
from dsio.steps.transcode import Transcode
from dsio.storage import Storage
from dsio.table.media import linked_paths
from dsio.table.writer import WriteTarget

_NESTED = "; only a shape or a mask takes a type by its path, so give the type of its whole column"
_RENAMED = "; a filter sees the source's own column names, before any is renamed or becomes media"


@dataclass(frozen=True)
class Pipeline:
    """Says how a source is read, and which steps its rows go through."""

    options: ReadOptions
    pushdown: Pushdown
    steps: list[Step]
    is_python_data: bool = False  # the rows are the user's own, so they may refer to any file
    arrangement: Arrangement = field(default_factory=Arrangement)
    episode_column: str | None = None  # if the source has this column, the arrangement would split up episodes
    custom_steps: list[Step] = field(default_factory=list)  # those of `steps` that are the user's code
    plan: Plan = field(default_factory=lambda: Plan(units=(), inputs=()))

    def with_plan(self, plan: Plan) -> "Pipeline":
        """Return a copy with `plan` attached, without its lists of units and files, since every worker receives it."""
        return replace(self, plan=replace(plan, units=(), inputs=(), ignored=None))

    @property
    def cuts_clips(self) -> bool:
        return any(isinstance(step, Filter) and step.clip for step in self.steps[:1])

    @property
    def positions_per_sample(self) -> int:
        """Returns the factor by which the first step multiplies positions, to make room for those of clips."""
        return MAX_CLIPS if self.cuts_clips else 1

    def fingerprint(self) -> Any:
        """Return the pipeline's part of the job id. Unset settings are left out, so that adding one changes no id."""
        settings = []
        for step in self.steps:
            own = step.fingerprint()
            settings.append({name: value for name, value in own.items() if value} if isinstance(own, dict) else own)
        settings.append(self.arrangement.fingerprint())
        return [self.options.non_default(), [setting for setting in settings if setting != {}]]

    def setup(self) -> None:
        for step in self.steps:
            step.setup()

    def reading(
        self, source: Storage, notes: ReadNotes, scratch: Storage = DISK, files_type: type[SourceFiles] = SourceFiles
    ) -> ReadContext:
        columns = ColumnBuilder(self.pushdown, dict(self.plan.features))
        if self.plan.annotations or self.pushdown.annotations:  # They tell whether annotations precede EXIF rotation.
            columns.needed |= STATED_SIZE_COLUMNS
        files = files_type(source.options, self.plan.made, scratch)
        return ReadContext(self.options, files, columns, notes, self.plan.shared)

    def check_keeps_episodes(self, columns: Collection[str]) -> None:
        """Raise `SplitEpisodesError` if `columns` include `episode_column`. The job then restarts with rows grouped."""
        if self.episode_column in columns:
            raise SplitEpisodesError(
                f"the rows have a column {self.episode_column!r}, so they are frames of episodes, which a holdout or a "
                f"shuffle must keep whole. Give --keep-together {self.episode_column}"
            )

    def check_unseen(self, unseen: dict[str, str]) -> list[str]:
        """Raise if an option names a column that no sample had. For `--rename` and `--features`, return warnings.

        `unseen` maps each name to a hint. A hint that suggests another column indicates a typo, which always raises.
        """
        pushdown, warnings = self.pushdown, []
        named = {*pushdown.rename, *pushdown.rename.values(), *pushdown.declared, *pushdown.annotations}
        for name, hint in unseen.items():
            if name == RECORDING:
                raise OptionError(
                    "--clip needs a column of audio or video, which no sample has. It cuts before a map runs, and "
                    "--features can give a column of paths or bytes its type"
                )
            if pushdown.filter and pushdown.filter.may_use(name):
                if original := _before_renaming(name, pushdown.rename):
                    hint = f"{_RENAMED}, so write {original!r}"
                hint = hint or ("; --probe adds that" if "_info." in name and not pushdown.probes else "")
                raise OptionError(f"the filter names {name!r}, which no sample has{hint}")
            if flag := self.arrangement.flag_naming(name):
                raise OptionError(f"{flag} names {name!r}, which no row has{hint}")
            if name in pushdown.segment:
                raise OptionError(f"--segment names {name!r}, which no sample has{hint}")
            if name in (pushdown.columns or ()):
                raise OptionError(f"--columns names {name!r}, which no sample has{hint}")
            if name not in named:
                raise OptionError(f"a step needs the column {name!r}, which no sample has{hint}")
            if hint == _NESTED:
                raise OptionError(f"--features names the field {name!r}{hint}")
            flag = "--rename" if name in pushdown.rename else "--features"
            if hint.startswith("; did you mean") and not any(repr(other) in hint for other in named):
                raise OptionError(f"{flag} names {name!r}, which no sample has{hint}")
            warnings.append(f"{flag} names {name!r}, which no sample has")
        return warnings


def _before_renaming(path: str, rename: Mapping[str, str]) -> str | None:
    """Return the source's name for a renamed column, for one of its fields, or for what `--probe` says about it."""
    for old, new in rename.items():
        if f"{path}.".startswith((f"{new}.", f"{new}{PROBE_SUFFIX}.")):
            return old + path.removeprefix(new)
    return None


def may_be_slow(step: Step) -> bool:
    """Return whether a step may take long for few bytes, and can save its results in the task's journal."""
    return isinstance(step, Map | Transcode) or (isinstance(step, PlaceMedia) and step.check) or _is_sliced(step)


def _is_sliced(step: Step) -> bool:
    """Return whether a step does costly work in `apply`, and does not care which rows a batch has."""
    traits = step.traits
    is_costly = traits.opens_media or traits.changes_media or traits.is_gil_bound or traits.needs_actor or step.gpus
    return type(step).run is Step.run and bool(is_costly) and not (traits.is_stateful or traits.may_add_rows)


def request_resources(stage: Stage[Any, Any], steps: list[Step]) -> None:
    """Set a stage's CPU, GPU and actor needs from its steps. A step that mostly waits may ask for under one CPU."""
    cpus = max((step.cpus for step in steps if step.cpus != 1), default=1)
    stage.resources = Resources(cpus, max(step.gpus for step in steps))
    stage.uses_actors = any(step.gpus or step.traits.needs_actor for step in steps)
    stage.requires_resources = any(step.traits.needs_ray for step in steps)
    stage.is_gil_bound = any(step.traits.is_gil_bound for step in steps)


def _within_row_limit(batch: Batch, limit: RowLimit) -> Batch:
    """Mark the rows that are too large for the shard format as bad."""

    def size(rows: Batch) -> int:
        return sum(column.nbytes for column in rows.columns.values())

    if sum(column.get_total_buffer_size() for column in batch.columns.values()) <= limit.bytes:
        return batch
    large = [row for row in range(len(batch)) if size(batch.slice(row, row + 1)) > limit.bytes]
    return batch.with_faults(dict.fromkeys(large, Fault("too large", limit.reason)))


class PipelineRun:
    """Runs rows through a pipeline once, and counts them in `ledger`. Without a `target`, it copies no media."""

    def __init__(
        self, pipeline: Pipeline, reading: ReadContext, ledger: Ledger, target: WriteTarget | None = None
    ) -> None:
        self._pipeline, self.reading, self.ledger = pipeline, reading, ledger
        folder, format = (target.folder, target.format) if target else (None, DEFAULT_FORMAT)
        self._row_limit, self._first_new_rows = shard_format(format).row_limit, pipeline.plan.first_new_rows
        self.timer = StepTimer()
        self.used_media: set[str] | None = None  # if set, collects the media paths of the rows that pass the filter
        shared_columns = frozenset(pipeline.pushdown.rename.get(name, name) for name in pipeline.plan.copied)
        jpeg_filter = target.jpeg_filter if target else LANCZOS
        media = MediaStore(folder, shared_columns, pipeline.plan.trusted, pipeline.is_python_data, jpeg_filter)
        media.later_types = pipeline.pushdown.declared, pipeline.pushdown.annotations, reading.columns.output
        if any(isinstance(step, Map) for step in pipeline.steps):
            media.advice += ". If you trust the local paths of a text column, let the map return them as pathlib.Path"
        self.context = StepContext(
            files=reading.files,
            check_stop=reading.notes.check_stop,
            output=reading.columns.output,
            seen=reading.columns.seen,
            warn=reading.notes.warn,
            positions_per_sample=pipeline.positions_per_sample,
            media=media,
        )
        known = self.context.state(KnownTypes)
        known.layout, known.stored = pipeline.plan.annotations, pipeline.plan.stored

    def read(self, unit: Unit) -> Generator[Batch, None, None]:
        """Yield a unit's batches with `positions` set, and count their rows. They end early if it must be reread."""
        for batch in unit.read(self.reading):
            self.context.check_stop()
            if self._pipeline.episode_column:
                self._pipeline.check_keeps_episodes(self.context.seen | batch.columns.keys())
            yield self.ledger.numbered(self._only_new(batch) if self._first_new_rows else batch)

    def _only_new(self, batch: Batch) -> Batch:
        """Drop the rows that a grown table already had when it was last ingested."""
        if batch.origin.table:
            return batch.filter(batch.ids >= self._first_new_rows.get(batch.origin.table, 0))
        for url in self._first_new_rows.keys() & batch.origin.rows_by_input(batch.ids).keys():
            raise SourceError(
                f"{url} has grown since it went in, but this kind of source cannot give only its new rows. "
                "Put those in a file of their own, or convert everything again with --overwrite"
            )
        return batch

    def _recording_media(self, batches: Iterator[Batch], used: set[str]) -> Iterator[Batch]:
        for batch in batches:
            used.update(linked_paths(batch.columns, batch.features))
            yield batch

    def finished(self, batches: Iterator[Batch]) -> Generator[Batch, None, None]:
        """Run batches through all steps, rejecting bad rows. Yield the non-empty results, in the schema so far."""
        batches = self.ledger.without_bad(self.timer.timed("read", batches))
        for step in self._pipeline.steps:
            batches = self.ledger.without_bad(self.timer.timed(step_name(step), self._counted(step, batches)))
            if step is self._pipeline.steps[0] and self.used_media is not None:
                batches = self._recording_media(batches, self.used_media)
        if limit := self._row_limit:
            batches = self.ledger.without_bad(_within_row_limit(batch, limit) for batch in batches)
        for batch in batches:
            if len(batch):
                self.ledger.note_written(batch)
                # The lazy sets would keep the rows of earlier steps in memory.
                yield replace(batch, trusted_paths=(), data_strings=()) if batch.trusted_paths else batch
        counts, added = self.ledger.counts, self.context.progress.added
        counts.filtered += added - counts.added  # `_counted` has subtracted the added rows.
        counts.added = added

    def _counted(self, step: Step, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Run a step, check it against its traits, and count the rows that it leaves out as filtered.

        While the step runs, the context trusts the paths of the batch that it took last.
        """
        name, traits, media = type(step).__name__, step.traits, self.context.media
        is_custom = any(step is custom for custom in self._pipeline.custom_steps)
        latest: Batch | None = None
        rows_in = rows_out = 0

        def resume() -> None:
            """Make the step's latest input the current batch. All steps share the context, and they take turns."""
            if latest is not None:
                media.set_current_batch(latest)

        def count_inputs() -> Iterator[Batch]:
            nonlocal rows_in, latest
            for batch in batches:
                rows_in += len(batch)
                latest = with_data_strings(batch) if is_custom else batch
                resume()
                yield latest
            resume()

        inputs = count_inputs()
        for batch in self._outputs(step, inputs):
            if not isinstance(batch, Batch):
                raise OptionError(f"{name}.run must yield a dsio.Batch, not {type(batch).__name__}")
            rows_out += len(batch)
            if rows_out > rows_in + (self.context.progress.added if traits.may_add_rows else 0):
                raise OptionError(f"the step {name} gave more rows than it took")
            yield with_own_paths(batch, [latest], media) if is_custom and latest is not None else batch
            resume()
        deque(inputs, maxlen=0)  # If the step returned early, the remaining rows must still be read and counted.
        if rows_out < rows_in and not traits.may_drop_rows:
            raise OptionError(f"the step {name} dropped rows, although its traits say may_drop_rows=False")
        self.ledger.counts.filtered += rows_in - rows_out

    def _outputs(self, step: Step, batches: Iterator[Batch]) -> Iterator[Batch]:
        if not (journal_of(self.context).is_active and _is_sliced(step)):
            return step.run(batches, self.context)
        number = next(number for number, other in enumerate(self._pipeline.steps) if other is step)
        follows_map = any(isinstance(other, Map) for other in self._pipeline.steps[:number])
        return SlicedApply(step, f"step{number}", self.context, follows_map).run(batches)

    def unseen_columns(self, expected: Collection[str] = ()) -> dict[str, str]:
        """Map each column that no row had, but that an option names or is `expected`, to a hint for the user."""
        pushdown, seen = self._pipeline.pushdown, self.context.seen
        missing = {*(pushdown.columns or ()), *pushdown.rename, *pushdown.declared, *pushdown.segment, *expected} - seen
        missing.update(*(step.missing_columns(self.context) for step in self._pipeline.steps))
        fields = {path for path, _ in types.leaves(self.reading.columns.features)} if missing else set()
        hints = {name: _RENAMED if name in seen else did_you_mean(name, seen | fields) for name in sorted(missing)}
        nested = fields - seen - self.reading.columns.features.keys()
        return hints | dict.fromkeys(nested.intersection(pushdown.declared), _NESTED)
