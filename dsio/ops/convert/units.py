"""Converts the units of a plan that have no result yet, and brings all results to one schema."""

import itertools
from collections import deque
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from dsio.errors import DatasetError, SchemaError, WrongBoundaryError
from dsio.ops.convert.convert_stage import Convert
from dsio.ops.convert.source_checksums import files_in
from dsio.ops.convert.unit_results import UnitResult, UnitWork
from dsio.ops.reconcile import Reconciler, Redo, distinct_schemas, final_features
from dsio.ops.rewrite import Rewrite, RewriteWork
from dsio.runtime.ledger import over_budget
from dsio.runtime.result_store import SavedResult
from dsio.runtime.runner import Runner
from dsio.runtime.stage import Task
from dsio.schema import annotations, schema
from dsio.schema.types import NULL, ClassLabel, Columns
from dsio.sources.interface import Plan, Unit
from dsio.storage.checksums import checksum, digest
from dsio.storage.file_index import FileIndex
from dsio.table import layout
from dsio.table.files import read_record
from dsio.table.records import Counts, Fragment, RejectionFile, UnitRecord

FragmentsBySplit = dict[str, FileIndex[Fragment]]

_MAX_ROUNDS = 3


class PlannedUnit(msgspec.Struct, gc=False):
    """Contains all that the driver keeps in memory for a unit. The unit itself and its result may be on disk."""

    id: str
    split: str
    position: int | None  # in the plan's units, or None if the unit is known only from the dataset's records
    result: SavedResult[UnitResult] | None = None  # set once it is converted or reused

    def load_result(self) -> UnitResult:
        assert self.result
        return self.result.load()


def summaries(units: Sequence[PlannedUnit]) -> Iterator[UnitResult]:
    """Yield the result, without its fragments, of each unit that has one."""
    return (unit.result.summary() for unit in units if unit.result)


def total_counts(units: Sequence[PlannedUnit]) -> Counts:
    return Counts.total(result.counts for result in summaries(units))


def fragments_of(units: Iterable[PlannedUnit]) -> FileIndex[Fragment]:
    return FileIndex.on_disk((fragment for unit in units for fragment in unit.load_result().fragments), Fragment)


def unit_records(units: Sequence[PlannedUnit], schemas: Iterable[str]) -> Iterator[UnitRecord]:
    """Yield what the dataset records about each finished unit. `schemas` lists the schemas that they need."""
    numbers = {checksum(text.encode()): number for number, text in enumerate(schemas)}
    for unit, done in zip(units, summaries(units), strict=True):
        number = numbers[checksum(done.features.encode())]
        yield UnitRecord(unit.id, unit.split, done.counts, number, done.rejected, done.warnings, done.unseen)


def unit_ids(job: str, plan: Plan) -> list[str]:
    """Return each unit's id: a hash of the job, the planned schema, and its files' names, sizes and ETags.

    Label names are left out, because stored label numbers can be remapped by name.
    """
    features = {
        name: ClassLabel(["label"]) if isinstance(feature, ClassLabel) else feature
        for name, feature in plan.features.items()
    }
    skipped_rows = [dict(plan.first_new_rows)] if plan.first_new_rows else []
    annotated = [schema.dumps(plan.annotations)] if plan.annotations else []
    shared = digest([job, schema.dumps(features), sorted(plan.copied), *skipped_rows, *annotated]).encode()
    return [checksum(shared + msgspec.msgpack.encode(unit, enc_hook=_as_list))[:20] for unit in plan.units]


def _as_list(value: Any) -> list[Any]:
    if not isinstance(value, FileIndex):
        raise TypeError(f"a unit cannot hold a {type(value).__name__}")
    return list(value)


def unseen_by_all(units: list[PlannedUnit]) -> dict[str, str]:
    """Return the columns that the options name or the dataset has, and that no unit saw, each with a hint."""
    unseen = (result.unseen for result in summaries(units) if result.counts.read)
    common = next(unseen, {})
    while common and (other := next(unseen, None)) is not None:
        common = {name: hint for name, hint in common.items() if name in other}
    return dict(sorted(common.items()))


class Conversion:
    """Runs the stages that convert a job's units.

    Args:
        runner: Executes the stages.
        stage: Converts one unit.
        units: The units, which receive their results.
        sources: The plan's units, to which their positions refer.
        first_shard: The number in the names of the first unit's shards.
        converted: Collects the ids of the units that are read from the source.
    """

    def __init__(
        self,
        runner: Runner,
        stage: Convert,
        units: list[PlannedUnit],
        sources: Sequence[Unit],
        first_shard: int,
        converted: set[str],
    ) -> None:
        self._runner, self._stage, self._units, self._converted = runner, stage, units, converted
        self._sources, self._first_shard = sources, first_shard
        self._folder, self._budget = stage.target.folder, stage.budget

    def convert(self) -> None:
        """Convert the units that have no result yet. Their schemas may differ until `reconcile` runs."""
        self._from_source(self._stage, [unit for unit in self._units if unit.result is None])
        claims = np.sort(np.frombuffer(b"".join(result.claims for result in summaries(self._units)), np.uint64))
        if (claims[1:] == claims[:-1]).any():
            raise WrongBoundaryError(
                "a large tar cannot be spread over workers, since the members of a sample lie apart"
            )

    def check_budget(self, read_in_planning: int = 0) -> None:
        counts = total_counts(self._units)
        if not self._budget.allows(counts.rejected, counts.read + read_in_planning):
            file = next(result.rejected for result in summaries(self._units) if result.rejected)
            raise over_budget(read_record(self._folder, file, RejectionFile).rejections[0], self._budget)

    def discard_units_of(self, changed: Container[str]) -> None:
        """Delete the checkpoints of the units that read these files, which changed while the job ran.

        They may have rows of the new content, and their ids would match again if the old files were put back.
        """
        sources = ((unit.id, self._sources[unit.position]) for unit in self._units if unit.position is not None)
        stale = {name for name, unit in sources if any(file.input_url in changed for file in files_in(unit))}
        self._runner.checkpoints.discard(stale)

    def _declared(self) -> Columns:
        """Return the types of `--features`, with each shape's convention and picture as the steps have left them."""
        declared = self._stage.pipeline.pushdown.declared
        if not annotations.contains_shapes(declared):
            return declared
        schemas = list(map(schema.loads, distinct_schemas(result.features for result in summaries(self._units))))

        def final(name: str) -> Any:
            found = (annotations.with_conventions_of(declared[name], own.get(name, NULL)) for own in schemas)
            return next((feature for feature in found if feature != declared[name]), declared[name])

        return {name: final(name) for name in declared}

    def reconcile(self) -> str:
        """Merge the units' schemas, rewrite or reconvert the units that differ, and return the merged schema."""
        stage, declared = self._stage, self._declared()
        own = (result.features for result in summaries(self._units))
        final = final_features(itertools.chain([stage.features], own), declared, stage.labels)
        for _ in range(_MAX_ROUNDS):
            reconciler = Reconciler(final, declared)
            needs = [self._redo(unit, reconciler) for unit in self._units]
            if not any(needs):
                return final
            from_shards = [unit for unit, redo in zip(self._units, needs, strict=True) if redo is Redo.FROM_SHARDS]
            from_source = [unit for unit, redo in zip(self._units, needs, strict=True) if redo is Redo.FROM_SOURCE]
            self._from_shards(Rewrite(stage.target, final), from_shards)
            self._from_source(replace(stage, features=final), from_source)
            found = (text for result in summaries(from_source) for text in result.stored_features)
            final = final_features(itertools.chain([final], found), declared, stage.labels)
        raise SchemaError("the rows have other types each time they are made; give the types with --features")

    def rewrite(self, fragments: FragmentsBySplit, stored: str, final: str) -> FragmentsBySplit:
        """Rewrite the stored fragments of other ingests from the schema `stored` to `final`. Raise if that is lossy."""
        reconciler = Reconciler(final, self._stage.pipeline.pushdown.declared)
        if any(fragments.values()) and reconciler.needed([stored]) is Redo.FROM_SOURCE:
            raise reconciler.refusal([stored], "an append does not read the earlier sources again")
        rewrite, tasks = Rewrite(self._stage.target, final), []
        for split, listed in fragments.items():
            for _, run in itertools.groupby(listed, lambda old: (old.unit, layout.shard_number(old.shard.name))):
                adjacent = list(run)
                tasks.append(rewrite.task(RewriteWork(split, adjacent, [stored] * len(adjacent))))
        rewritten: dict[str, list[Fragment]] = {split: [] for split in fragments}
        for task, written in zip(tasks, self._runner.complete(rewrite, tasks), strict=True):
            rewritten[task.work.split] += written.fragments
        return {split: FileIndex.on_disk(listed, Fragment) for split, listed in rewritten.items()}

    def _redo(self, unit: PlannedUnit, reconciler: Reconciler) -> Redo:
        stage, result = self._stage, unit.load_result()
        redo, folder = reconciler.needed(result.stored_features), stage.target.shard_folder(unit.split)
        can_read_again = unit.position is not None and not stage.is_one_pass
        if result.partitioned and stage.partitioning and redo is not Redo.FROM_SOURCE:
            key = reconciler.changed_key(result.stored_features, stage.partitioning.arrangement) if redo else None
            if key and not can_read_again:
                raise SchemaError(
                    f"column {key!r} changed its type after some rows were hashed by it, and an iterator cannot be "
                    "read again. Give its type with --features"
                )
            return Redo.FROM_SOURCE if key else Redo.NOTHING  # other columns are widened when the rows are arranged
        are_in_place = (fragment.shard.name.rpartition("data-")[0] == folder for fragment in result.fragments)
        if redo is Redo.NOTHING and all(are_in_place) and all(map(stage.target.has_layout_of, result.fragments)):
            return redo
        if redo is Redo.FROM_SOURCE and not can_read_again:
            raise reconciler.refusal(result.stored_features, "an iterator cannot be read again")
        is_grouped = bool(stage.pipeline.pushdown.keep_together)  # only the source knows where the groups begin
        return Redo.FROM_SOURCE if redo is Redo.FROM_SOURCE or (is_grouped and can_read_again) else Redo.FROM_SHARDS

    def _from_shards(self, rewrite: Rewrite, units: list[PlannedUnit]) -> None:
        def task(unit: PlannedUnit) -> Task[RewriteWork]:
            result = unit.load_result()
            return rewrite.task(RewriteWork(unit.split, result.fragments, result.stored_features))

        runner, tasks = self._runner, FileIndex.on_disk(map(task, units), Task[RewriteWork])
        keys = tasks.map(attrgetter("key"), str)
        is_left = [saved is None for saved in runner.finished(rewrite, keys)]
        weights = [task.weight for task in itertools.compress(tasks, is_left)]
        deque(runner.execute(rewrite, itertools.compress(tasks, is_left), weights), maxlen=0)
        for unit, key in zip(units, keys, strict=True):
            written = runner.result_of(key).load()
            unit.result = runner.save(
                msgspec.structs.replace(
                    unit.load_result(), fragments=written.fragments, stored_features=written.stored_features
                )
            )

    def _from_source(self, stage: Convert, units: list[PlannedUnit]) -> None:
        settings = digest(
            [stage.features, stage.target.is_dict, stage.partitioning and stage.partitioning.root, *stage.variant]
        )[:8]

        def key_of(unit: PlannedUnit) -> str:
            # An iterator's result stays valid even if the dataset has changed meanwhile, because it cannot be redone.
            return unit.id if stage.is_one_pass else f"{unit.id}-{settings}"

        left = []
        for unit, saved in zip(units, self._runner.finished(stage, list(map(key_of, units))), strict=True):
            if saved:
                unit.result = saved
            else:
                left.append(unit)
        if stage.is_one_pass and any(unit.id in self._converted for unit in left):
            raise DatasetError(
                f"the shards written to {self._folder} were removed, and an iterator cannot be read again"
            )
        if self._budget.percent is None:
            self.check_budget()
        rejected = total_counts(self._units).rejected
        running: dict[str, PlannedUnit] = {}

        def task(planned: PlannedUnit) -> Task[UnitWork]:
            assert planned.position is not None
            key, unit = key_of(planned), self._sources[planned.position]
            running[key] = planned
            work = UnitWork(
                unit=unit,
                id=planned.id,
                number=self._first_shard + planned.position,
                allowed=self._budget.left(rejected - _rejected(planned)),
                own_features=planned.result.summary().features if planned.result else None,
                earlier_partial=self._runner.earlier_partial(key),
            )
            return Task(key, unit.weight, work)

        weights = [self._sources[unit.position].weight for unit in left if unit.position is not None]
        with closing(self._runner.execute(stage, map(task, left), weights)) as results:
            for done, result in results:
                planned = running.pop(done.key)
                rejected += result.counts.rejected - _rejected(planned)
                planned.result = self._runner.result_of(done.key)
                is_first_of_many = not self._converted and len(left) > 1
                self._converted.add(planned.id)
                # Warn after the first unit, so that a misspelled column shows now and not hours later.
                if is_first_of_many and (result.counts.written or not stage.partitioning):
                    for name, hint in result.unseen.items():
                        if name not in stage.dataset_columns:
                            self._runner.progress.warn(f"no sample so far has a column {name!r}{hint}")
                if self._budget.percent is None and rejected > self._budget.count:
                    self.check_budget()


def _rejected(unit: PlannedUnit) -> int:
    return unit.result.summary().counts.rejected if unit.result else 0
