"""The stage of an update: one fragment gets its new values, in a column file where that is enough."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import numpy as np
import pyarrow as pa

from dsio.errors import SchemaError, TypeMismatch
from dsio.features import columnar, schema, types
from dsio.features.columnar import Ints
from dsio.features.conform import conform, conform_leniently
from dsio.features.decode import MediaAccess
from dsio.features.media.encoded import DISK
from dsio.features.merge import merge
from dsio.features.types import NULL, Columns, Feature, File
from dsio.options.write import Budget
from dsio.run.editing.descriptions import description_in, is_description, with_descriptions
from dsio.run.editing.new_values import FragmentContext, Joined, Mapped, NewValues
from dsio.run.editing.patch import Patch, differing
from dsio.run.editing.read_guard import EarlierResults, ReadGuard
from dsio.run.editing.typing_rules import check_keeps_meaning, check_stays_typed, fitted
from dsio.run.ledger import Ledger
from dsio.run.pipeline import request_resources
from dsio.run.progress import Heartbeat, SlowCall
from dsio.run.stage import MIN_GIL_BOUND_BYTES_FOR_PROCESSES, Attempt, Stage, Task, WriteResult
from dsio.run.task_writer import TaskWriter
from dsio.sources.batch import BATCH_BYTES, Batch, Fault, Faults, Origin
from dsio.sources.columns import note_mismatches
from dsio.sources.files import SourceFile, SourceFiles
from dsio.steps.interface import Step, StepContext
from dsio.steps.map import RAISED
from dsio.steps.media import MediaStore
from dsio.steps.probe import SUFFIX, Probe
from dsio.storage.parallel import read_ahead
from dsio.table import files
from dsio.table.records import Counts, Fragment, Rejection
from dsio.table.row_sets import RowSet
from dsio.table.rows import Arrays, Rows, row_count, taken
from dsio.table.scan import rows_of
from dsio.table.writer import WriteTarget

REJECTIONS_KEPT = 1000
_THREADS_PER_CORE_FOR_OBJECT_STORE = 4


class UpdateWork(msgspec.Struct, frozen=True, gc=False):
    """The rows of one fragment that get values. `first` is the number of its first row in the split."""

    split: str
    fragment: Fragment
    first: int
    rows: bytes  # an encoded `RowSet`
    earlier: list[EarlierResults]
    untried: int = 0  # further rows that a dry run leaves out, and takes to turn out like these


class Patched(WriteResult, frozen=True, gc=False):
    """Its one fragment, if it has one, takes the old one's place, or is a column file."""

    is_column_file: bool
    features: str  # of the columns that were given values, as the fragment now has them
    changed: list[str]
    changed_rows: int
    counts: Counts
    rejections: list[Rejection]
    failed: bytes  # the rows that keep their old values because of a fault, as an encoded `RowSet`
    warnings: dict[str, str]

    def is_final(self) -> bool:
        return not any(it.cause.startswith(RAISED) for it in self.rejections)


@dataclass
class PatchFragments(Stage[UpdateWork, Patched]):
    """`media_steps` transcode and place new media. Without a `checkpoint_type` nothing is written."""

    phase = "updating"

    target: WriteTarget
    features: str
    values: Mapped | Joined
    reads: list[str]
    declared: Columns
    media_steps: list[Step]
    budget: Budget
    checkpoint_type: type[WriteResult] | None

    def __post_init__(self) -> None:
        features = schema.loads(self.features)
        reads_media = any(types.holds(features[name], File) for name in self.reads)
        if isinstance(self.values, Mapped):
            request_resources(self, [self.values.step])
        if reads_media:
            self.min_bytes_for_processes = MIN_GIL_BOUND_BYTES_FOR_PROCESSES
        elif not (self.target.folder.is_local or self.uses_actors):
            self.threads_per_core = _THREADS_PER_CORE_FOR_OBJECT_STORE

    def __call__(self, task: Task[UpdateWork], attempt: Attempt) -> Patched:
        return _Patching(self, task.work, attempt).run()


def _only(batch: Batch, name: str) -> Batch:
    return replace(batch, columns={name: batch.columns[name]}, features={name: batch.features[name]})


def _without_faults(batches: Iterator[Batch], faults: Faults) -> Iterator[Batch]:
    """Yield the good rows, and add the faults of the others to `faults`, by their ids."""
    for batch in batches:
        for row, fault in batch.faults.items():
            faults.setdefault(int(batch.ids[row]), fault)
        yield batch.filter(~np.isin(np.arange(len(batch)), list(batch.faults))) if batch.faults else batch


class _Patching:
    def __init__(self, stage: PatchFragments, work: UpdateWork, attempt: Attempt) -> None:
        self._stage, self._work, self._attempt, self._folder = stage, work, attempt, attempt.env.output
        self._stored = schema.loads(stage.features)
        self._rows = rows_of(self._folder, [work.fragment], self._stored)
        self._ledger, self._patch = Ledger(stage.budget.left(0), stage.budget), Patch(work.fragment.rows)
        self._chosen = RowSet.decode(work.rows).numbers()
        self._guard = ReadGuard(work.earlier) if work.earlier else None
        self._paths = dict(types.fields(self._stored))
        self._warnings: dict[str, str] = {}
        self._context = StepContext(
            files=SourceFiles(attempt.env.source.options, {}, DISK),
            check_stop=attempt.check_stop,
            warn=self._warn,
            media=MediaStore(
                self._folder if stage.checkpoint_type else None, trusts_all=isinstance(stage.values, Mapped)
            ),
            is_traced=attempt.trace is not None,
        )
        self._media = MediaAccess(self._context.files, self._folder)
        self._at_hand: list[Batch] = []  # the last batches that were read
        attempt.heartbeat = self._heartbeat

    def _warn(self, topic: str, message: str) -> None:
        self._warnings.setdefault(topic, message)

    def _heartbeat(self) -> Heartbeat:
        call = self._context.progress.call
        waiting = call and SlowCall(time.monotonic() - call.began, call.origin.name(call.id))
        done = self._context.progress.done
        return Heartbeat(
            done, self._patch.size, self._ledger.counts.rejected, waiting, done / max(1, len(self._chosen))
        )

    def _located(self, chunk: Arrays) -> Arrays:
        return {name: self._media.locate(column, self._stored[name]) for name, column in chunk.items()}

    def _read(self, names: Iterable[str], rows: Ints) -> Rows:
        """Return these columns of these ascending rows. A run of rows is read in order, and ahead."""
        is_run = rows[-1] - rows[0] == len(rows) - 1
        return self._rows.with_columns(names).select(slice(int(rows[0]), int(rows[-1]) + 1) if is_run else rows)

    def _batches(self) -> Iterator[Batch]:
        work, start = self._work, 0
        rows = self._read(self._stage.reads, self._chosen)
        if types.holds(rows.features, File) and not self._folder.is_local:  # so that they are fetched ahead
            copies = files.read_links(self._folder, work.fragment).media
            self._context.files.add(SourceFile(self._folder / it.name, it.size, "", it.name) for it in copies)
        origin = Origin(lambda row: (f"{self._folder}, {work.split}", f"row {work.first + row}"), lambda ids: {})
        for chunk in rows.chunks():
            self._attempt.check_stop()
            ids = self._chosen[start : (start := start + row_count(chunk))]
            batch = self._ledger.numbered(Batch(self._located(chunk), rows.features, ids, origin))
            self._at_hand = [*self._at_hand[-2:], batch]
            yield batch

    def _old(self, names: Iterable[str], rows: Ints) -> Arrays:
        """Return the stored values of these rows, in those of these columns that the dataset has."""
        names, found = [name for name in names if name in self._stored], {}
        for batch in self._at_hand:
            if batch.ids[0] <= rows[0] and rows[-1] <= batch.ids[-1]:
                places = batch.ids.searchsorted(rows)
                found = taken({name: batch.columns[name] for name in names if name in batch.columns}, places)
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

    def _take(self, new: NewValues) -> None:
        """Add the values that differ to the patch. A row with a fault in any column keeps all its old values."""
        batch, faults, descriptions = new.batch, dict[int, Fault](), dict[str, list[Batch]]()
        for name in sorted(new.given, key=lambda name: is_description(name, self._stored)):
            if name not in self._stored and name in self._paths:
                raise SchemaError(f"a new column {name!r} would hide the field of that name; return the whole struct")
            old = new.old[name] if name in new.old else pa.nulls(len(batch))
            given = self._typed(_only(batch, name).filter(new.given[name]), name)
            if name in descriptions:
                given = with_descriptions(given, descriptions.pop(name), name)
            self._take_column(given, old.take(batch.ids.searchsorted(given.ids)), faults, descriptions)
        for name, pieces in descriptions.items():
            described = self._typed(with_descriptions(None, pieces, name), name)
            self._take_column(described, self._old([name], described.ids)[name], faults, {})
        failed = np.array(sorted(faults), np.int64)
        by_place = dict(zip(batch.ids.searchsorted(failed).tolist(), map(faults.__getitem__, failed), strict=True))
        list(self._ledger.without_bad(iter([replace(batch, columns={}, features={}, faults=by_place)])))
        self._patch.settle(failed)

    def _take_column(self, given: Batch, old: pa.Array, faults: Faults, descriptions: dict[str, list[Batch]]) -> None:
        """Add one column's values. `faults` gains the bad rows by their ids, and `descriptions` those of new media."""
        if not len(given):
            return
        (name,) = given.columns
        column, feature = given.columns[name], given.features[name]
        differs = differing(column, feature, old, self._stored.get(name, NULL))
        if self._guard:
            self._guard.check_change(name, given.ids[differs])
        self._patch.note_replaced(name, given.ids[differs | columnar.to_mask(column.is_null())])
        pieces = _without_faults(iter([given.filter(differs)]), faults)
        is_described = is_description(name + SUFFIX, self._stored)
        if types.holds(feature, File) and differs.any():
            *transcoding, placing = self._stage.media_steps
            for step in (*transcoding, *([Probe()] if is_described else []), placing):
                pieces = _without_faults(step.run(pieces, self._context), faults)
        for piece in pieces:
            self._patch.add(name, piece.ids, piece.columns[name], feature)
            if is_described and len(piece):
                descriptions.setdefault(name + SUFFIX, []).append(description_in(piece, name + SUFFIX))

    def _feature_of(self, name: str, with_values: set[str]) -> Feature:
        """Return the column's type from now on. One whose values are all replaced takes the new type."""
        if declared := self._stage.declared.get(name):
            return declared
        is_replaced = self._patch.replaced[name] + self._work.untried >= self._work.fragment.rows
        keeps_values = name in with_values and not (is_replaced and self._patch.changes(name))
        stored = self._stored.get(name, NULL)
        kept = stored if keeps_values else NULL
        check_keeps_meaning(name, stored, self._patch.features[name])
        merged = merge(kept, self._patch.features[name], name)
        check_stays_typed(name, kept, merged)
        return merged

    def run(self) -> Patched:
        batches, trace, fragment = self._batches(), self._attempt.trace, self._work.fragment
        if trace:
            batches = self._ledger.without_bad(trace.follow(batches))
        elif self._stage.uses_actors:
            batches = read_ahead(batches)
        context = FragmentContext(self._stored, self._old, self._context, self._ledger, self._guard)
        for new in self._stage.values.values(batches, context):
            self._take(new)
        patch, counts, in_shard = self._patch, self._ledger.counts, self._stored.keys() - set(fragment.lacks)
        with_values = in_shard.union(*(file.names for file in fragment.columns))
        given, changed = {name: self._feature_of(name, with_values) for name in patch.features}, patch.changed
        is_column_file = in_shard.isdisjoint(changed)
        written = WriteResult([], [])
        if changed and self._stage.checkpoint_type:
            wanted = self._stored | {name: given[name] for name in changed}
            written = self._write_column_file(wanted, changed) if is_column_file else self._write_fragment(wanted)
        counts.written = counts.read - counts.rejected
        failed = self._chosen[[position for position, _ in self._ledger.rejections]]
        return Patched(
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

    def _write_column_file(self, features: Columns, changed: list[str]) -> WriteResult:
        """A file that holds a changed column is replaced whole, so that the old values are gone."""
        replaced = [it for it in self._work.fragment.columns if not set(it.names).isdisjoint(changed)]
        old = [name for it in replaced for name in it.names]
        for it in replaced:
            files.check_shard(self._folder, it.part.shard)
            self._context.media.sizes |= files.read_links(self._folder, it.part).sizes()
        wanted = {name: feature for name, feature in features.items() if name in old or name in changed}
        with TaskWriter(self._attempt, self._stage.target.for_column_files(), "", 0) as writer:
            writer.sizes |= self._context.media.sizes
            for columns in self._patched(self._rows.with_columns(old), wanted):
                writer.write(columns, wanted)
        return writer.result()

    def _write_fragment(self, features: Columns) -> WriteResult:
        fragment, target = self._work.fragment, self._stage.target.unlimited()
        sidecar_columns = target.sidecar_columns + [name for name in features if name not in self._stored]
        target = replace(target, sidecar_columns=sidecar_columns)
        with TaskWriter(self._attempt, target, self._work.split, fragment) as writer:
            writer.sizes |= self._context.media.sizes
            writer.rewrite_fragment(fragment, self._stored, features, lambda rows: self._patched(rows, features))
        return writer.result()

    def _patched(self, old: Rows, wanted: Columns) -> Iterator[Arrays]:
        """The `wanted` columns of all rows, in pieces of bounded size."""
        step, first = max(1, BATCH_BYTES * len(old) // max(1, self._patch.size)), 0
        for chunk in old.chunks() if old.names else [{}]:
            count = row_count(chunk) if chunk else len(old)
            for start in range(0, count, step):
                self._attempt.check_stop()
                rows = range(first + start, first + min(count, start + step))
                some = {name: column[start : start + step] for name, column in chunk.items()}
                yield {
                    name: self._patch.over(name, rows, partial(self._kept, some, name, feature), feature)
                    if self._patch.changes(name)
                    else some[name]
                    for name, feature in wanted.items()
                }
            first += count

    def _kept(self, old: Arrays, name: str, wanted: Feature, places: Ints) -> pa.Array:
        if name not in old:
            return pa.nulls(len(places), types.arrow_type(wanted))
        try:
            return conform(old[name].take(places), self._stored[name], wanted)
        except TypeMismatch as error:
            raise SchemaError(f"the values that column {name!r} keeps do not fit its new type: {error}") from None
