"""Defines the update stage, which gives one fragment its new values. It writes only a column file if it can."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from dsio.batch import Batch, Fault, Faults, Origin
from dsio.errors import SchemaError
from dsio.media.encoded import DISK
from dsio.ops.convert.pipeline import may_be_slow, request_resources
from dsio.ops.edit.annotations import AnnotationKeeper
from dsio.ops.edit.assigning.values import SetValues, large_chunks
from dsio.ops.edit.new_values import FragmentContext, MapValues, NewValues, TableValues
from dsio.ops.edit.patch import Patch, differing
from dsio.ops.edit.patch_writer import PatchWriter
from dsio.ops.edit.read_guard import EarlierResults, ReadGuard
from dsio.ops.edit.selection import FragmentRows
from dsio.ops.edit.typing_rules import check_keeps_meaning, check_stays_typed, fitted
from dsio.options.write import Budget
from dsio.runtime.costs import step_name
from dsio.runtime.engines.threads import core_count
from dsio.runtime.ledger import Ledger
from dsio.runtime.progress import Heartbeat
from dsio.runtime.slow_tasks import Samples, are_large, journaled, range_heartbeat, slow_call
from dsio.runtime.stage import MIN_GIL_BOUND_BYTES_FOR_PROCESSES, Attempt, Stage, Task, WriteResult
from dsio.schema import columnar, schema, types
from dsio.schema.columnar import Ints, Mask
from dsio.schema.merge import merge
from dsio.schema.types import NULL, Audio, Columns, Feature, File, Video
from dsio.sources.columns import note_mismatches
from dsio.sources.files import SourceFile, SourceFiles
from dsio.steps.interface import Step, StepContext, set_journal
from dsio.steps.journal import Journal
from dsio.steps.map_results import RAISED
from dsio.steps.media import MediaStore
from dsio.steps.probe import SUFFIX, Probe, is_probe_column
from dsio.storage.parallel import read_ahead
from dsio.storage.storage import SMALL_REQUESTS_AT_ONCE
from dsio.table import files
from dsio.table.media import linked_paths
from dsio.table.provenance.row_sets import RowSet
from dsio.table.records import Counts, Rejection
from dsio.table.scans.rows import Arrays, Rows, row_count, take_rows
from dsio.table.scans.scan import rows_of
from dsio.table.writer import WriteTarget
from dsio.values.conform import concatenate, conform_leniently
from dsio.values.decode import MediaAccess
from dsio.values.lazy_set import LazySet

REJECTIONS_KEPT = 1000
_THREADS_PER_CORE_FOR_OBJECT_STORE = 4
_LIGHT_ROW_BYTES = 128
_PATH_ADVICE = "Use --from with --file-column, or let a map return a local path that you trust as a pathlib.Path"
_STEP_NAMES = {MapValues: "map", TableValues: "join", SetValues: "set"}


class UpdateWork(NamedTuple):
    part: FragmentRows
    earlier: list[EarlierResults]
    untried: int = 0  # further rows that a dry run skips, and assumes to behave like these


class UpdateResult(WriteResult, frozen=True, gc=False):
    """Describes an updated fragment. `fragments` has its replacement, a new column file, or nothing."""

    is_column_file: bool
    features: str  # the fragment's new types for the columns that were given values
    changed: list[str]
    changed_rows: int
    counts: Counts
    rejections: list[Rejection]
    failed: bytes  # the rows that keep their old values because of a fault, as an encoded `RowSet`
    warnings: dict[str, str]

    def is_final(self) -> bool:
        return not any(rejection.cause.startswith(RAISED) for rejection in self.rejections)

    def heartbeat(self) -> Heartbeat:
        return WriteResult.heartbeat(self)._replace(rows=self.counts.read, rejected=self.counts.rejected)


@dataclass
class UpdateFragments(Stage[UpdateWork, UpdateResult]):
    """Updates fragments. `media_steps` transcode and store new media. Without a `checkpoint_type`, it is a dry run."""

    phase = "updating"
    own_step = "write"

    target: WriteTarget
    features: Columns
    values: MapValues | TableValues | SetValues
    reads: list[str]
    declared: Columns
    media_steps: list[Step]
    budget: Budget
    checkpoint_type: type[WriteResult] | None

    def __post_init__(self) -> None:
        if isinstance(self.values, MapValues):
            request_resources(self, [self.values.step])
        self.has_slow_steps = isinstance(self.values, MapValues) or any(map(may_be_slow, self.media_steps))
        if any(types.contains(self.features[name], File) for name in self.reads):
            self.min_bytes_for_processes = MIN_GIL_BOUND_BYTES_FOR_PROCESSES
        elif not (self.target.folder.is_local or self.uses_actors):
            self.threads_per_core = _THREADS_PER_CORE_FOR_OBJECT_STORE

    def adapted_to(self, tasks: list[Task[UpdateWork]]) -> list[Task[UpdateWork]]:
        """Prepare for tasks that only wait for a few small requests, if all are such. Return the tasks to run."""
        values, fragments = self.values, (task.work.part.fragment for task in tasks)
        if not (isinstance(values, SetValues) and all(values.is_light(found, self.features) for found in fragments)):
            return tasks
        if not self.target.folder.is_local:
            self.threads_per_core = max(self.threads_per_core, SMALL_REQUESTS_AT_ONCE // core_count())
            self.is_quick = len(tasks) <= 2 * SMALL_REQUESTS_AT_ONCE
        # By the size of their shards, the tasks would seem worth starting Ray for.
        return [msgspec.structs.replace(task, weight=_LIGHT_ROW_BYTES * len(task.work.part.rows)) for task in tasks]

    def setup(self) -> None:
        if isinstance(self.values, MapValues):
            self.values.step.setup()

    def __call__(self, task: Task[UpdateWork], attempt: Attempt) -> UpdateResult:
        samples = range(len(task.work.part.rows))
        with journaled(task, attempt, lambda: Samples(np.arange(len(samples)), self._batch_size)) as journal:
            updater = _FragmentUpdater(self, task.work, attempt, journal, samples)
            updater.collect()
            return updater.write()

    def precompute(self, task: Task[UpdateWork], attempt: Attempt, samples: range) -> Heartbeat:
        with journaled(task, attempt) as journal:
            updater = _FragmentUpdater(self, task.work, attempt, journal, samples)
            attempt.heartbeat = partial(range_heartbeat, samples, updater.context)
            updater.collect()
            return attempt.heartbeat()

    @property
    def _batch_size(self) -> int:
        return (self.values.step.batch_size or 1) if isinstance(self.values, MapValues) else 1

    def large_samples(self, task: Task[UpdateWork], at_most: int) -> int:
        fragment, count = task.work.part.fragment, len(task.work.part.rows)
        read = {name: self.features[name] for name in self.reads}
        if count > at_most or self._batch_size > 1 or not types.contains(read, File):
            return 0
        links_recordings = (fragment.referenced or fragment.copied) and types.contains(read, Audio | Video)
        return count if links_recordings or are_large(fragment.rows, fragment.size) else 0


def _merge_probed(given: Batch | None, probed: list[Batch], name: str) -> Batch:
    """Combine a column's probe results and `given` values into one batch, sorted by id. A probe result wins."""
    batches = list(probed)
    if given is not None:
        batches.append(given.filter(~np.isin(given.ids, np.concatenate([batch.ids for batch in probed]))))
    values, feature = concatenate([(batch.columns[name], batch.features[name]) for batch in batches], name)
    ids = np.concatenate([batch.ids for batch in batches])
    order = np.argsort(ids)
    return Batch({name: values.take(order)}, {name: feature}, ids[order], probed[0].origin)


def _only(batch: Batch, name: str) -> Batch:
    """Return the batch with only this column, which is null if the batch lacks it."""
    column = batch.columns[name] if name in batch.columns else pa.nulls(len(batch))
    return replace(batch, columns={name: column}, features={name: batch.features.get(name, NULL)})


def _has_fault(batch: Batch) -> Mask:
    return np.isin(np.arange(len(batch)), list(batch.faults))


def _without_faults(batches: Iterator[Batch], faults: Faults) -> Iterator[Batch]:
    """Yield the good rows, and add the other rows' faults to `faults`, keyed by row id."""
    for batch in batches:
        for row, fault in batch.faults.items():
            faults.setdefault(int(batch.ids[row]), fault)
        yield batch.filter(~_has_fault(batch)) if batch.faults else batch


class _FragmentUpdater:
    """Runs one update task: collects the new values in a `Patch`, and then writes the changed columns.

    `samples` are positions among the task's rows. They are all of them, unless the task only precomputes a range.
    """

    def __init__(
        self, stage: UpdateFragments, work: UpdateWork, attempt: Attempt, journal: Journal, samples: range
    ) -> None:
        self._stage, self._attempt, self._folder = stage, attempt, attempt.env.output
        self._part, self._fragment, self._untried = work.part, work.part.fragment, work.untried
        self._stored, self._selected = stage.features, work.part.rows.numbers()[samples.start : samples.stop]
        self._rows = rows_of(self._folder, [self._fragment], self._stored)
        self._ledger, self._patch = Ledger(stage.budget.left(0), stage.budget), Patch(self._fragment.rows)
        self._ledger.counts.read = samples.start  # The ledger numbers the rows from here.
        self._guard = ReadGuard(work.earlier, journal.columns_read) if work.earlier else None
        self._paths = dict(types.fields(self._stored))
        self._warnings: dict[str, str] = {}
        media_folder = self._folder if stage.checkpoint_type else None
        self.context = StepContext(
            files=SourceFiles(attempt.env.source.options, {}, DISK),
            check_stop=attempt.check_stop,
            warn=self._warn,
            media=MediaStore(
                media_folder, jpeg_filter=stage.target.jpeg_filter, later_types=(stage.features,), advice=_PATH_ADVICE
            ),
            is_traced=attempt.trace is not None,
        )
        set_journal(self.context, journal)
        self._media = MediaAccess(self.context.files, self._folder)
        # An expression gives no new media, so the media in a struct that it changes keeps its stored path.
        self._is_set = isinstance(stage.values, SetValues)
        self._recent: list[Batch] = []  # the last batches that were read
        attempt.heartbeat = self._heartbeat

    def _warn(self, topic: str, message: str) -> None:
        self._warnings.setdefault(topic, message)

    def _heartbeat(self) -> Heartbeat:
        progress = self.context.progress
        share = progress.done / max(1, len(self._selected))
        return Heartbeat(progress.done, self._patch.size, self._ledger.counts.rejected, slow_call(progress), share)

    def _located(self, chunk: Arrays) -> Arrays:
        if self._is_set:
            return chunk
        return {name: self._media.locate(column, self._stored[name]) for name, column in chunk.items()}

    def _read(self, names: Iterable[str], rows: Ints) -> Rows:
        """Return these columns of these ascending rows. Consecutive rows are read as a slice, with read-ahead."""
        is_run = rows[-1] - rows[0] == len(rows) - 1
        return self._rows.with_columns(names).select(slice(int(rows[0]), int(rows[-1]) + 1) if is_run else rows)

    def _batches(self) -> Iterator[Batch]:
        part, start = self._part, 0
        rows = self._read(self._stage.reads, self._selected)
        if types.contains(rows.features, File) and not self._folder.is_local:  # let the copies be prefetched
            copies = files.read_links(self._folder, self._fragment).media
            self.context.files.add(SourceFile(self._folder / copy.name, copy.size, "", copy.name) for copy in copies)
        origin = Origin(lambda row: (f"{self._folder}, {part.split}", f"row {part.first + row}"), lambda ids: {})
        chunks = large_chunks(rows) if self._is_set else ((chunk, row_count(chunk)) for chunk in rows.chunks())
        for chunk, count in chunks:
            self._attempt.check_stop()
            ids = self._selected[start : (start := start + count)]
            batch = self._ledger.numbered(Batch(self._located(chunk), rows.features, ids, origin))
            if isinstance(self._stage.values, MapValues):
                batch = replace(batch, trusted_paths=(LazySet(partial(linked_paths, batch.columns, rows.features)),))
            self._recent = [*self._recent[-2:], batch]
            yield batch

    def _old(self, names: Iterable[str], rows: Ints) -> Arrays:
        """Return the stored values of these rows, skipping any of the columns that the dataset lacks."""
        names, found = [name for name in names if name in self._stored], {}
        for batch in self._recent:
            if batch.ids[0] <= rows[0] and rows[-1] <= batch.ids[-1]:
                positions = batch.ids.searchsorted(rows)
                found = take_rows({name: batch.columns[name] for name in names if name in batch.columns}, positions)
        if others := [name for name in names if name not in found]:
            chunks = list(map(self._located, self._read(others, rows).chunks()))
            found |= {name: columnar.one_array(pa.chunked_array([chunk[name] for chunk in chunks])) for name in others}
        return found

    def _typed(self, batch: Batch, name: str) -> Batch:
        column, found, faults = batch.columns[name], batch.features[name], dict[int, Fault]()
        if wanted := self._stage.declared.get(name):
            column, failures = conform_leniently(column, found, wanted)
            note_mismatches(faults, failures, name)
        else:
            column, wanted = fitted(column, found, self._stored.get(name, NULL))
        return replace(batch, columns={name: column}, features={name: wanted}).with_faults(faults)

    def _add_values(self, new: NewValues) -> None:
        """Add the values that differ to the patch. A row with a fault in any column keeps all its old values."""
        batch, faults, probed = new.batch, dict[int, Fault](), dict[str, list[Batch]]()
        for name in sorted(new.given, key=lambda name: is_probe_column(name, self._stored)):
            if name not in self._stored and name in self._paths:
                raise SchemaError(f"a new column {name!r} would hide the field of that name; return the whole struct")
            old = new.old[name] if name in new.old else pa.nulls(len(batch))
            given = self._typed(_only(batch, name).filter(new.given[name]), name)
            if name in probed:
                given = _merge_probed(given, probed.pop(name), name)
            self._add_column(given, old.take(batch.ids.searchsorted(given.ids)), faults, probed)
        for name, batches in probed.items():
            info = self._typed(_merge_probed(None, batches, name), name)
            self._add_column(info, self._old([name], info.ids)[name], faults, {})
        failed = np.array(sorted(faults), np.int64)
        by_position = dict(zip(batch.ids.searchsorted(failed).tolist(), map(faults.__getitem__, failed), strict=True))
        list(self._ledger.without_bad(iter([replace(batch, columns={}, features={}, faults=by_position)])))
        self._patch.confirm(failed)

    def _add_column(self, given: Batch, old: pa.Array, faults: Faults, probed: dict[str, list[Batch]]) -> None:
        """Add a column's changed values to the patch, and store new media. Fill `faults` (by row id) and `probed`."""
        if not len(given):
            return
        (name,) = given.columns
        column, feature = given.columns[name], given.features[name]
        differs = differing(column, feature, old, self._stored.get(name, NULL))
        if self._guard:
            self._guard.check_change(name, given.ids[differs])
        self._patch.note_replaced(name, given.ids[differs | columnar.to_mask(column.is_null())])
        # A value that does not fit its type has become null. That is a fault even where the old value is null too.
        batches = _without_faults(iter([given.filter(differs | _has_fault(given))]), faults)
        is_probed = is_probe_column(name + SUFFIX, self._stored)
        if (isinstance(feature, File) if self._is_set else types.contains(feature, File)) and differs.any():
            *transcoding, placing = self._stage.media_steps
            for step in (*transcoding, *([Probe()] if is_probed else []), placing):
                stepped = self._attempt.timer.timed(step_name(step), step.run(batches, self.context))
                batches = _without_faults(stepped, faults)
        for batch in batches:
            self._patch.add(name, batch.ids, batch.columns[name], feature)
            if is_probed and len(batch):
                probed.setdefault(name + SUFFIX, []).append(_only(batch, name + SUFFIX))

    def _feature_of(self, name: str, with_values: set[str]) -> Feature:
        """Return the column's type after the update. If all its values are replaced, it takes the new type."""
        if declared := self._stage.declared.get(name):
            return declared
        is_replaced = self._patch.replaced[name] + self._untried >= self._fragment.rows
        keeps_values = name in with_values and not (is_replaced and name in self._patch.changed)
        stored = self._stored.get(name, NULL)
        kept = stored if keeps_values else NULL
        check_keeps_meaning(name, stored, self._patch.features[name])
        merged = merge(kept, self._patch.features[name], name)
        check_stays_typed(name, kept, merged)
        return merged

    def collect(self) -> None:
        """Compute the new values, and add them to the patch."""
        batches, trace = self._batches(), self._attempt.trace
        if trace:
            batches = self._ledger.without_bad(trace.follow(batches))
        elif self._stage.uses_actors:
            batches = read_ahead(batches)
        context = FragmentContext(self._stored, self._old, self.context, self._ledger, self._guard)
        keeper = AnnotationKeeper(self._stored, self._stage.declared, self._stage.media_steps, self._old, self.context)
        values, timer = self._stage.values, self._attempt.timer
        new_values = values.values(timer.timed("read", batches), context)
        for new in timer.timed(_STEP_NAMES[type(values)], new_values):
            self.context.media.set_current_batch(new.batch)
            self._add_values(new if self._is_set else keeper.completed(new))

    def write(self) -> UpdateResult:
        """Write the columns that the patch changes, and return the task's result."""
        fragment = self._fragment
        patch, counts, in_shard = self._patch, self._ledger.counts, self._stored.keys() - set(fragment.lacks)
        with_values = in_shard.union(*(file.names for file in fragment.columns))
        given, changed = {name: self._feature_of(name, with_values) for name in patch.features}, list(patch.changed)
        is_column_file = in_shard.isdisjoint(changed)
        written = WriteResult([], [])
        if changed and self._stage.checkpoint_type:
            wanted = self._stored | {name: given[name] for name in changed}
            sizes = self.context.media.sizes
            writer = PatchWriter(self._attempt, self._stage.target, self._part, self._stored, patch, sizes)
            written = writer.write_column_file(wanted, changed) if is_column_file else writer.write_fragment(wanted)
        counts.written = counts.read - counts.rejected
        failed = self._selected[[position for position, _ in self._ledger.rejections]]
        return UpdateResult(
            written.fragments,
            written.stored_features,
            is_column_file=is_column_file,
            features=schema.dumps(given),
            changed=changed,
            changed_rows=int(patch.is_changed.sum()),
            counts=counts,
            rejections=[rejection for _, rejection in self._ledger.rejections[:REJECTIONS_KEPT]],
            failed=RowSet.of_numbers(np.unique(failed)).encode(),
            warnings=self._warnings,
        )
