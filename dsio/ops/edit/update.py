"""Adds and replaces columns: plans which fragments get new values, and then gives all fragments one schema."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import msgspec

from dsio.errors import BadSampleError, OptionError, SchemaError, SourceError
from dsio.filters import RowFilter, assignments
from dsio.ops.edit.assigning.history import SetProgress
from dsio.ops.edit.assigning.target_types import types_from_casts
from dsio.ops.edit.assigning.values import Assignments, SetValues
from dsio.ops.edit.edit import Change, Edit, EditContext
from dsio.ops.edit.keys import KeyedTable
from dsio.ops.edit.map_history import MapIdentity, MapProgress
from dsio.ops.edit.new_values import MapValues, TableValues
from dsio.ops.edit.read_guard import own_results_error
from dsio.ops.edit.selection import FragmentRows, check_unmatched_keys, rows_by_split, select_rows, whole_fragments
from dsio.ops.edit.typing_rules import check_keeps_meaning, check_stays_typed
from dsio.ops.edit.update_stage import REJECTIONS_KEPT, UpdateFragments, UpdateResult, UpdateWork
from dsio.ops.reconcile import Reconciler, Redo, final_features
from dsio.ops.rewrite import Rewrite, RewriteWork
from dsio.options.write import Budget
from dsio.runtime.ledger import over_budget
from dsio.runtime.report import about_json_columns
from dsio.runtime.stage import Task
from dsio.schema import schema, types
from dsio.schema.merge import same_storage
from dsio.schema.types import NULL, ClassLabel, Columns
from dsio.sizes import counted
from dsio.steps.interface import Step
from dsio.storage.checksums import digest
from dsio.table.provenance.row_sets import RowSet
from dsio.table.records import ColumnFile, Counts, Fragment

_TRIAL_ROWS = 32
_MAX_CLASSES_SHOWN = 10


_TypedFragment: TypeAlias = tuple[Fragment, Columns]  # a column for which the fragment has no values has the null type


def _as_stored(fragment: Fragment, features: Columns) -> _TypedFragment:
    empty = set(fragment.lacks).difference(*(file.names for file in fragment.columns))
    return fragment, features | dict.fromkeys(empty, NULL)


def _updated(old: Fragment, features: Columns, result: UpdateResult | None) -> _TypedFragment:
    """Apply a task's result to its fragment, and return it with its column types. None means that it had no task."""
    if result is None or not result.changed:
        return _as_stored(old, features)
    if not result.fragments:  # a dry run
        given, (_, before) = schema.loads(result.features), _as_stored(old, features)
        return old, before | {name: given[name] for name in result.changed}
    (new,), written = result.fragments, schema.loads(result.stored_features[0])
    if not result.is_column_file:
        return _as_stored(new, written)
    others = [file for file in old.columns if written.keys().isdisjoint(file.names)]
    columns, lacks = [*others, ColumnFile(list(written), new)], list(dict.fromkeys([*old.lacks, *written]))
    return _as_stored(msgspec.structs.replace(old, columns=columns, lacks=lacks), features | written)


class _Plan(NamedTuple):
    tasks: list[Task[UpdateWork]]
    report: dict[str, Any]
    warnings: list[str]
    skipped: int = 0  # the number of rows that are mapped already


@dataclass
class Update(Edit):
    """Sets columns from a map, a table or expressions, in the rows of `split` that pass `where`."""

    operation = "update"

    values: MapValues | TableValues | Assignments
    declared: Columns
    media_steps: list[Step]  # transcode the media among the new values, and then store it
    budget: Budget
    split: str | None
    where: RowFilter | None
    all_matches: bool  # whether a key of the table may match several rows

    def __post_init__(self) -> None:
        values, steps = self.values, [step.fingerprint() for step in self.media_steps]
        self.identity = [values.identity, schema.dumps(self.declared), steps]
        self.selection = [self.split, self.where and self.where.identity]
        self.functions = (values.step.function,) if isinstance(values, MapValues) else ()
        self._map = MapIdentity.of(values.step.function) if isinstance(values, MapValues) else None

    def warm_up(self) -> None:
        if isinstance(self.values, Assignments):
            assignments.warm_up()

    def _tasks(
        self, context: EditContext, parts: list[FragmentRows], history: MapProgress | None, meaning: str | None = None
    ) -> Iterator[Task[UpdateWork]]:
        """Yield a task for each part. `meaning` is a digest of the expressions, as this version reads them."""
        metadata = context.metadata
        dependencies = self._map.dependencies if self._map else meaning
        settings = digest([metadata.features, metadata.sidecar_columns, metadata.is_dict, dependencies])
        for part in parts:
            earlier = history.earlier_results(part.split, part.first, part.rows) if history else []
            key = digest([part.fragment.files(), part.rows.encode(), earlier, settings])
            yield Task(key, part.fragment.size, UpdateWork(part, earlier))

    def _plan_map(self, context: EditContext, history: MapProgress, reads: list[str] | None) -> _Plan:
        """Plan tasks for the rows that are not mapped yet, or all with --overwrite. `reads` is --reads, or None."""
        overwrites, parts = context.writing.mode == "overwrite", list(whole_fragments(context, self.split))
        total = sum(len(part.rows) for part in parts)
        if not overwrites:
            done = {split: history.done(split) for split in context.fragments}
            parts = [
                part._replace(rows=part.rows - done[part.split].window(part.first, part.fragment.rows))
                for part in parts
            ]
        skipped = total - sum(len(part.rows) for part in parts)
        chosen = select_rows(context, parts, self.where, None).parts
        tasks = list(self._tasks(context, chosen, None if overwrites else history))
        own = {name for task in tasks for found in task.work.earlier if found.is_own for name in found.wrote or ()}
        for name in (name for name in reads or () if name in own):
            raise own_results_error(name)
        if tasks:
            return _Plan(tasks, {}, [], skipped)
        if self.where and not skipped:
            return _Plan([], {}, ["no row matches --where, so nothing is changed"])
        rows = "rows that match --where" if self.where else "rows"
        return _Plan([], {}, [f"all {rows} have had this map already; --overwrite runs it on them again"])

    def _plan_join(self, context: EditContext, table: KeyedTable) -> _Plan:
        """Plan tasks for the rows that have a key of the table."""
        matches = select_rows(context, list(whole_fragments(context, self.split)), self.where, table)
        matched = matches.matched + matches.filtered_out
        counts, warnings = table.summarize(matched, context.example_rows(), expects_several=True)
        if not matched:
            why = "; ".join(warnings) or f"{table.name} has no rows"
            raise SourceError(f"{why}. With no match at all, nothing is changed")
        check_unmatched_keys(context, self.split, table, matched)
        if not self.all_matches:
            table.check_matches_once(matches.matched)
        if not matches.matched:
            warnings.append("no row with a key of the table matches --where, so nothing is changed")
        return _Plan(list(self._tasks(context, matches.parts, None)), counts, warnings)

    def _plan_set(self, context: EditContext, history: SetProgress, declared: Columns) -> _Plan:
        """Plan tasks for the chosen rows, except those to which the assignments would be applied a second time."""
        chosen = select_rows(context, list(whole_fragments(context, self.split)), self.where, None).parts
        left, skipped = (chosen, 0) if context.writing.mode == "overwrite" else history.rows_to_set(chosen)
        warnings = []
        if not chosen:
            warnings.append(f"{'no row matches --where' if self.where else 'there are no rows'}, so nothing is changed")
        if skipped:
            rows = counted(skipped, "row")
            warnings.append(f"left out {rows} that this --set has changed already; --overwrite applies it again")
        meaning = digest([history.command, schema.dumps(declared)])
        return _Plan(list(self._tasks(context, left, None, meaning)), {}, warnings, skipped)

    def change(self, context: EditContext) -> Change:
        # An expression that fails will be corrected, and so nothing would ever resume its files.
        failures = [BadSampleError] if isinstance(self.values, Assignments) and str(self.budget) == "0" else []
        with context.runner.discarding_on(OptionError, SchemaError, *failures):
            return self._change(context)

    def _change(self, context: EditContext) -> Change:
        metadata, stored, is_dry = context.metadata, context.features, context.writing.dry_run
        values: MapValues | TableValues | SetValues
        history: MapProgress | SetProgress | None = None
        declared = self.declared
        if isinstance(self.values, Assignments):
            history = SetProgress(context.base, self.values.texts)
            if not (self.where or self.split):
                declared = declared | types_from_casts(history.assignments, stored, declared)
            values = SetValues.of(history.assignments, stored, declared)
            reads, plan = values.columns(stored), self._plan_set(context, history, declared)
        else:
            values, reads = self.values, self.values.columns(stored, str(context.base.folder))
            if isinstance(values, MapValues):
                assert self._map
                history = MapProgress(context.base, digest(self.identity), self._map)
                plan = self._plan_map(context, history, reads if values.reads else None)
            else:
                plan = self._plan_join(context, values.table)
        tasks, is_trial = plan.tasks, is_dry and isinstance(values, MapValues)
        settings = (values, reads, declared, self.media_steps, self.budget)
        stage = UpdateFragments(context.target, stored, *settings, None if is_dry else UpdateResult)
        results = context.runner.complete(stage, _trial_tasks(tasks) if is_trial else stage.adapted_to(tasks))
        counts = Counts.total(result.counts for result in results)
        # Skipped rows count too, or else a rerun in which only the failed rows are left would always be at 100%.
        if not self.budget.allows(counts.rejected, counts.read + plan.skipped):
            raise over_budget(next(found for result in results for found in result.rejections), self.budget)
        changed = list(dict.fromkeys(name for result in results for name in result.changed))
        report, warnings = self._summarize(plan, results, changed, is_trial)
        if is_trial:
            return Change(context.fragments, metadata, counts, len(tasks), report, warnings=warnings)
        finished = [(task.work.part, result) for task, result in zip(tasks, results, strict=True)]
        by_shard = {part.fragment.shard.name: result for part, result in finished}
        typed = {
            split: [_updated(fragment, stored, by_shard.get(fragment.shard.name)) for fragment in listed]
            for split, listed in context.fragments.items()
        }
        final = _final_features(stored, declared, list(chain.from_iterable(typed.values())), results)
        if isinstance(values, SetValues):
            final |= {name: values.features[name] for name in final if name not in stored and final[name] == NULL}
            empty = [name for name in final if name not in stored and name not in changed]
            warnings += [f"the new column {name!r} is null in every row" for name in empty]
        warnings += about_json_columns({name: final[name] for name in changed if final[name] != stored.get(name)})
        warnings += _new_class_warnings(stored, final)
        if is_dry:
            return Change(context.fragments, metadata, counts, len(tasks), report, warnings=warnings)
        added = [name for name in final if name not in stored]
        metadata = msgspec.structs.replace(
            metadata, features=schema.dumps(final), sidecar_columns=metadata.sidecar_columns + added
        )
        if history and tasks:
            tried = rows_by_split((part, part.rows) for part, _ in finished)
            failed = rows_by_split((part, RowSet.decode(result.failed)) for part, result in finished)
            if isinstance(history, SetProgress):
                metadata = history.recorded(metadata, {split: rows - failed[split] for split, rows in tried.items()})
            elif history.has_run or any(schema.loads(result.features) for result in results):
                metadata = history.recorded(metadata, tried, failed, changed, added)
        fragments = self._reconciled(context, typed, final, metadata.sidecar_columns)
        return Change(fragments, metadata, counts, len(tasks), report, changed, warnings)

    def _summarize(
        self, plan: _Plan, results: list[UpdateResult], changed: list[str], is_trial: bool
    ) -> tuple[dict[str, Any], list[str]]:
        rewritten = sum(1 for result in results if not result.is_column_file)
        rows = sum(result.changed_rows for result in results)
        if is_trial:  # only the number of rows that the map would run on is known
            rows = sum(len(task.work.part.rows) for task in plan.tasks)
            rewritten = len(plan.tasks) if rewritten else 0
        report: dict[str, Any] = {"rows": rows, "fragments": rewritten, "columns": changed}
        warnings = list({topic: text for result in results for topic, text in result.warnings.items()}.values())
        if rejections := [found for result in results for found in result.rejections]:
            count = counted(sum(result.counts.rejected for result in results), "row")
            report["rejected"] = list(map(str, rejections[:REJECTIONS_KEPT]))
            warnings.append(
                f"{count} failed and kept the old values, and the same command tries again; one is {rejections[0]}"
            )
        if isinstance(self.values, MapValues) and plan.tasks and not changed:
            warnings.append("the map changed no value")
        return report | plan.report, warnings + plan.warnings

    def _reconciled(
        self, context: EditContext, typed: dict[str, list[_TypedFragment]], final: Columns, sidecar_columns: list[str]
    ) -> dict[str, list[Fragment]]:
        """Rewrite each shard or column file that stores a column in another type than `final`."""
        target = replace(context.target.unlimited(), sidecar_columns=sidecar_columns)
        order = {name: number for number, name in enumerate(final)}
        shard_works, file_works = [], defaultdict[tuple[str, ...], list[RewriteWork]](list)
        for split, (fragment, features) in ((split, pair) for split, listed in typed.items() for pair in listed):
            mistyped = {name for name, feature in features.items() if not same_storage(feature, final[name])}
            if mistyped - set(fragment.lacks):
                shard_works.append(RewriteWork(split, [fragment], [schema.dumps(features)]))
                continue
            for file in fragment.columns:
                names = tuple(sorted(file.names, key=order.__getitem__))
                if mistyped.intersection(names):
                    stored = schema.dumps({name: features[name] for name in file.names})
                    file_works[names].append(RewriteWork("", [file.part], [stored]))
        new_shards = Rewrite(target, schema.dumps(final)).run(context.runner, shard_works)
        new_files = {}
        for names, works in file_works.items():
            stage = Rewrite(target.for_column_files(), schema.dumps({name: final[name] for name in names}))
            for name, parts in stage.run(context.runner, works).items():
                new_files[name] = ColumnFile(list(names), parts[0])

        def reconciled(fragment: Fragment) -> Fragment:
            if fragment.shard.name in new_shards:
                return new_shards[fragment.shard.name][0]
            columns = [new_files.get(file.part.shard.name, file) for file in fragment.columns]
            return msgspec.structs.replace(fragment, columns=columns, lacks=sidecar_columns)

        return {split: [reconciled(fragment) for fragment, _ in listed] for split, listed in typed.items()}


def _final_features(
    stored: Columns, declared: Columns, fragments: list[_TypedFragment], results: list[UpdateResult]
) -> Columns:
    """Return the schema after the update: the dataset's columns in their order, and then the new columns."""
    given = [name for result in results for name in schema.loads(result.features)]
    names: Columns = dict.fromkeys([*stored, *given], NULL)
    texts = [schema.dumps(names), *(schema.dumps(features) for _, features in fragments)]
    labels: Columns = {name: feature for name, feature in stored.items() if isinstance(feature, ClassLabel)}
    declared = {name: feature for name, feature in declared.items() if name in names}
    merged = schema.loads(final_features(texts, declared, labels))
    for name in stored.keys() - declared.keys():
        check_keeps_meaning(name, stored[name], merged[name])
        if any(features[name] == stored[name] for _, features in fragments):
            check_stays_typed(name, stored[name], merged[name])
    final = {name: stored.get(name, NULL) if feature == NULL else feature for name, feature in merged.items()}
    reconciler = Reconciler(schema.dumps(final), declared)
    for text in dict.fromkeys(texts[1:]):
        if reconciler.needed([text]) is Redo.FROM_SOURCE:
            raise reconciler.refusal([text], "not all of its values are replaced")
    return final


def _new_class_warnings(stored: Columns, final: Columns) -> Iterator[str]:
    after = dict(types.leaves(final))
    for path, old in types.leaves(stored):
        new = after.get(path)
        if isinstance(old, ClassLabel) and isinstance(new, ClassLabel) and len(new.names) > len(old.names):
            yield f"{path!r} has new classes: {', '.join(new.names[len(old.names) :][:_MAX_CLASSES_SHOWN])}"


def _trial_tasks(tasks: list[Task[UpdateWork]]) -> list[Task[UpdateWork]]:
    """Return a dry run's task of a few rows. Rows with earlier results come first, to catch a map applied twice."""
    if not tasks:
        return []
    task = next((task for task in tasks if task.work.earlier), tasks[0])
    part, earlier, _ = task.work
    candidates = RowSet.decode(earlier[0].rows) if earlier else part.rows
    tried = RowSet.of_numbers(candidates.numbers()[:_TRIAL_ROWS])
    work = UpdateWork(part._replace(rows=tried), earlier, untried=len(part.rows) - len(tried))
    return [msgspec.structs.replace(task, work=work)]
