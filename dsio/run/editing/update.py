"""Adding and replacing columns: which fragments get values, and bringing all of them to one schema afterwards."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from dsio.errors import OptionError, SchemaError, SourceError
from dsio.features import schema, types
from dsio.features.merge import same_storage
from dsio.features.types import NULL, ClassLabel, Columns
from dsio.filters import RowFilter
from dsio.options.write import Budget
from dsio.run.editing.choosing import FragmentRows, check_unmatched_keys, choose, whole_fragments
from dsio.run.editing.edit import Change, Edit, EditContext
from dsio.run.editing.map_history import MapIdentity, MapProgress
from dsio.run.editing.new_values import Joined, Mapped
from dsio.run.editing.patching import REJECTIONS_KEPT, Patched, PatchFragments, UpdateWork
from dsio.run.editing.read_guard import reads_own_results
from dsio.run.editing.typing_rules import check_keeps_meaning, check_stays_typed
from dsio.run.ledger import over_budget
from dsio.run.reconcile import Reconciler, Redo, final_features
from dsio.run.report import about_json_columns
from dsio.run.rewrite import Rewrite
from dsio.run.stage import Task, WriteResult
from dsio.sizes import counted
from dsio.steps.interface import Step
from dsio.storage.checksums import digest
from dsio.table.records import ColumnFile, Counts, Fragment
from dsio.table.row_sets import RowSet

_ROWS_TRIED = 32
_CLASSES_NAMED = 10


class _Typed(NamedTuple):
    """A fragment, and the types in which it has its columns. One that it has no values of is null."""

    fragment: Fragment
    features: Columns


def _as_stored(fragment: Fragment, features: Columns) -> _Typed:
    empty = set(fragment.lacks).difference(*(it.names for it in fragment.columns))
    return _Typed(fragment, features | dict.fromkeys(empty, NULL))


def _after(old: Fragment, features: Columns, result: Patched | None) -> _Typed:
    if result is None or not result.changed:
        return _as_stored(old, features)
    if not result.fragments:  # a dry run
        given = schema.loads(result.features)
        return _Typed(old, _as_stored(old, features).features | {name: given[name] for name in result.changed})
    (new,), written = result.fragments, schema.loads(result.stored_features[0])
    if not result.is_column_file:
        return _as_stored(new, written)
    others = [it for it in old.columns if written.keys().isdisjoint(it.names)]
    columns, lacks = [*others, ColumnFile(list(written), new)], list(dict.fromkeys([*old.lacks, *written]))
    return _as_stored(msgspec.structs.replace(old, columns=columns, lacks=lacks), features | written)


@dataclass(frozen=True)
class Selection:
    """Which rows an update is limited to. With `all_matches`, a key of its table may match several."""

    split: str | None = None
    where: RowFilter | None = None
    all_matches: bool = False


class _Plan(NamedTuple):
    """The tasks of an update, and what choosing their rows has to tell."""

    tasks: list[Task[UpdateWork]]
    told: dict[str, Any]
    warnings: list[str]
    skipped: int = 0  # the rows that have had the map already


class Update(Edit):
    """Sets columns from a map or a table. `media_steps` transcode the media among the new values, and then place it."""

    operation = "update"

    def __init__(
        self, values: Mapped | Joined, declared: Columns, media_steps: list[Step], budget: Budget, selection: Selection
    ) -> None:
        self._values, self._declared, self._media_steps, self._budget = values, declared, media_steps, budget
        self._selection = selection
        self.identity = [values.identity, schema.dumps(declared), [step.fingerprint() for step in media_steps]]
        self.functions = (values.step.function,) if isinstance(values, Mapped) else ()
        self._map = MapIdentity.of(values.step.function) if isinstance(values, Mapped) else None

    def _tasks(
        self, context: EditContext, parts: list[FragmentRows], history: MapProgress | None
    ) -> Iterator[Task[UpdateWork]]:
        metadata = context.metadata
        settings = digest(
            [metadata.features, metadata.sidecar_columns, metadata.is_dict, self._map and self._map.dependencies]
        )
        for split, fragment, first, rows in parts:
            earlier = history.earlier_results(split, first, rows) if history else []
            work = UpdateWork(split, fragment, first, rows.encode(), earlier)
            yield Task(digest([fragment.files(), work.rows, earlier, settings]), fragment.size, work)

    def _plan_map(self, context: EditContext, history: MapProgress, reads: list[str] | None) -> _Plan:
        """Plan for the rows that have not had the map. `reads` are the columns that --reads names, if it is given."""
        overwrites, parts = context.writing.mode == "overwrite", list(whole_fragments(context, self._selection.split))
        total = sum(len(part.rows) for part in parts)
        if not overwrites:
            done = {split: history.done(split) for split in context.fragments}
            parts = [
                part._replace(rows=part.rows - done[part.split].window(part.first, part.fragment.rows))
                for part in parts
            ]
        skipped = total - sum(len(part.rows) for part in parts)
        chosen = choose(context, parts, self._selection.where, None).parts
        tasks = list(self._tasks(context, chosen, None if overwrites else history))
        own = {name for task in tasks for found in task.work.earlier if found.is_own for name in found.wrote or ()}
        for name in (name for name in reads or () if name in own):
            raise reads_own_results(name)
        if tasks:
            return _Plan(tasks, {}, [], skipped)
        if self._selection.where and not skipped:
            return _Plan([], {}, ["no row matches --where, so nothing is changed"])
        rows = "rows that match --where" if self._selection.where else "rows"
        return _Plan([], {}, [f"all {rows} have had this map already; --overwrite runs it on them again"])

    def _plan_join(self, context: EditContext, values: Joined) -> _Plan:
        """Plan for the rows that have a key of the table."""
        selection, table = self._selection, values.table
        choice = choose(context, list(whole_fragments(context, selection.split)), selection.where, table)
        matched = choice.matched + choice.filtered_out
        counts, warnings = table.account(matched, context.example_rows(), expects_several=True)
        if not matched:
            why = "; ".join(warnings) or f"{table.name} has no rows"
            raise SourceError(f"{why}. With no match at all, nothing is changed")
        check_unmatched_keys(context, selection.split, table, matched)
        if not selection.all_matches:
            table.check_matches_once(choice.matched)
        if not choice.matched:
            warnings.append("no row with a key of the table matches --where, so nothing is changed")
        return _Plan(list(self._tasks(context, choice.parts, None)), counts, warnings)

    def change(self, context: EditContext) -> Change:
        with context.runner.discarding_on(OptionError, SchemaError):
            return self._change(context)

    def _change(self, context: EditContext) -> Change:
        metadata, stored, is_dry = context.metadata, schema.loads(context.metadata.features), context.writing.dry_run
        values, history = self._values, None
        reads = values.columns(stored, str(context.base.folder))
        if isinstance(values, Mapped):
            assert self._map
            history = MapProgress(context.base, digest(self.identity), self._map)
            plan = self._plan_map(context, history, reads if values.reads else None)
        else:
            plan = self._plan_join(context, values)
        tasks, is_trial = plan.tasks, is_dry and isinstance(values, Mapped)
        settings = (values, reads, self._declared, self._media_steps, self._budget)
        stage = PatchFragments(context.target, metadata.features, *settings, None if is_dry else Patched)
        results = context.runner.complete(stage, _trial(tasks) if is_trial else tasks)
        counts = Counts.total(result.counts for result in results)
        # Skipped rows count too, or else a rerun in which only the failed rows are left would always be at 100%.
        if not self._budget.allows(counts.rejected, counts.read + plan.skipped):
            raise over_budget(next(found for result in results for found in result.rejections), self._budget)
        changed = list(dict.fromkeys(name for result in results for name in result.changed))
        told, warnings = self._account(plan, results, changed, is_trial)
        if is_trial:
            return Change(context.fragments, metadata, counts, len(tasks), told, warnings=warnings)
        by_shard = {task.work.fragment.shard.name: result for task, result in zip(tasks, results, strict=True)}
        typed = {
            split: [_after(fragment, stored, by_shard.get(fragment.shard.name)) for fragment in listed]
            for split, listed in context.fragments.items()
        }
        final = self._final_features(stored, typed, results)
        warnings += about_json_columns({name: final[name] for name in changed if final[name] != stored.get(name)})
        warnings += _about_new_classes(stored, final)
        if is_dry:
            return Change(context.fragments, metadata, counts, len(tasks), told, warnings=warnings)
        added = [name for name in final if name not in stored]
        metadata = msgspec.structs.replace(
            metadata, features=schema.dumps(final), sidecar_columns=metadata.sidecar_columns + added
        )
        if history and tasks and (history.has_run or any(schema.loads(result.features) for result in results)):
            works = [task.work for task in tasks]
            tried = _by_split(works, [work.rows for work in works])
            failed = _by_split(works, [result.failed for result in results])
            metadata = history.recorded(metadata, tried, failed, changed, added)
        fragments = self._reconciled(context, typed, final, metadata.sidecar_columns)
        return Change(fragments, metadata, counts, len(tasks), told, changed, warnings)

    def _account(
        self, plan: _Plan, results: list[Patched], changed: list[str], is_trial: bool
    ) -> tuple[dict[str, Any], list[str]]:
        """Return what the report tells of the update, and its warnings."""
        rewritten = sum(1 for result in results if not result.is_column_file)
        told: dict[str, Any] = {
            "rows": sum(result.changed_rows for result in results),
            "fragments": rewritten,
            "columns": changed,
        }
        if is_trial:  # so all that is known is how many it would be run on
            rows = sum(len(RowSet.decode(task.work.rows)) for task in plan.tasks)
            told |= {"rows": rows, "fragments": len(plan.tasks) if rewritten else 0}
        warnings = list({topic: text for result in results for topic, text in result.warnings.items()}.values())
        if rejections := [found for result in results for found in result.rejections]:
            count = counted(sum(result.counts.rejected for result in results), "row")
            told["rejected"] = list(map(str, rejections[:REJECTIONS_KEPT]))
            warnings.append(
                f"{count} failed and kept the old values, and the same command tries again; one is {rejections[0]}"
            )
        if isinstance(self._values, Mapped) and plan.tasks and not changed:
            warnings.append("the map changed no value")
        return told | plan.told, warnings + plan.warnings

    def _final_features(self, stored: Columns, typed: dict[str, list[_Typed]], results: list[Patched]) -> Columns:
        """In the dataset's order, and then the new columns'."""
        names: Columns = dict.fromkeys(
            [*stored, *(name for result in results for name in schema.loads(result.features))], NULL
        )
        texts = [schema.dumps(names), *(schema.dumps(it.features) for listed in typed.values() for it in listed)]
        labels: Columns = {name: it for name, it in stored.items() if isinstance(it, ClassLabel)}
        declared = {name: it for name, it in self._declared.items() if name in names}
        merged = schema.loads(final_features(texts, declared, labels))
        for name in stored.keys() - declared.keys():
            check_keeps_meaning(name, stored[name], merged[name])
            if any(it.features[name] == stored[name] for listed in typed.values() for it in listed):
                check_stays_typed(name, stored[name], merged[name])
        final = {name: stored.get(name, NULL) if feature == NULL else feature for name, feature in merged.items()}
        reconciler = Reconciler(schema.dumps(final), self._declared)
        for text in dict.fromkeys(texts[1:]):
            if reconciler.needed([text]) is Redo.FROM_SOURCE:
                raise reconciler.refusal([text], "not all of its values are replaced")
        return final

    def _reconciled(
        self, context: EditContext, typed: dict[str, list[_Typed]], final: Columns, sidecar_columns: list[str]
    ) -> dict[str, list[Fragment]]:
        """A shard is written again only if one of its own columns has another type now."""
        target, text = replace(context.target.unlimited(), sidecar_columns=sidecar_columns), schema.dumps(final)
        rewrite = Rewrite(target, text)
        order = {name: number for number, name in enumerate(final)}
        wholes, parts = {}, defaultdict[tuple[str, ...], dict[str, Task[Any]]](dict)
        for split, (fragment, features) in ((split, it) for split, listed in typed.items() for it in listed):
            differ = {name for name, it in features.items() if not same_storage(it, final[name])}
            if differ - set(fragment.lacks):
                wholes[fragment.shard.name] = rewrite.task(split, WriteResult([fragment], [schema.dumps(features)]))
                continue
            for file in fragment.columns:
                names = tuple(sorted(file.names, key=order.__getitem__))
                if differ.intersection(names):
                    written = WriteResult([file.part], [schema.dumps({name: features[name] for name in file.names})])
                    parts[names][file.part.shard.name] = rewrite.task("", written)
        new = dict(zip(wholes, context.runner.complete(rewrite, list(wholes.values())), strict=True))
        new_files = {}
        for names, tasks in parts.items():
            stage = Rewrite(target.for_column_files(), schema.dumps({name: final[name] for name in names}))
            for name, written in zip(tasks, context.runner.complete(stage, list(tasks.values())), strict=True):
                new_files[name] = ColumnFile(list(names), written.fragments[0])

        def finished(fragment: Fragment) -> Fragment:
            if fragment.shard.name in new:
                return new[fragment.shard.name].fragments[0]
            columns = [new_files.get(it.part.shard.name, it) for it in fragment.columns]
            return msgspec.structs.replace(fragment, columns=columns, lacks=sidecar_columns)

        return {split: [finished(it.fragment) for it in listed] for split, listed in typed.items()}


def _about_new_classes(stored: Columns, final: Columns) -> Iterator[str]:
    """Yield a warning for each label that has gained classes."""
    after = dict(types.leaves(final))
    for path, old in types.leaves(stored):
        new = after.get(path)
        if isinstance(old, ClassLabel) and isinstance(new, ClassLabel) and len(new.names) > len(old.names):
            yield f"{path!r} has new classes: {', '.join(new.names[len(old.names) :][:_CLASSES_NAMED])}"


def _by_split(works: list[UpdateWork], encoded: list[bytes]) -> dict[str, RowSet]:
    """Return sets of rows that are given for these fragments as one set for each split."""
    parts = defaultdict(list)
    for work, rows in zip(works, encoded, strict=True):
        parts[work.split].append((work.first, RowSet.decode(rows)))
    return {split: RowSet.joined(listed) for split, listed in parts.items()}


def _trial(tasks: list[Task[UpdateWork]]) -> list[Task[UpdateWork]]:
    """Return a task for the few rows that a dry run maps. Rows with earlier results come first, as they may refuse."""
    if not tasks:
        return []
    task = next((task for task in tasks if task.work.earlier), tasks[0])
    chosen = RowSet.decode(task.work.rows)
    first = RowSet.decode(task.work.earlier[0].rows) if task.work.earlier else chosen
    tried = RowSet.of_numbers(first.numbers()[:_ROWS_TRIED])
    work = msgspec.structs.replace(task.work, rows=tried.encode(), untried=len(chosen) - len(tried))
    return [msgspec.structs.replace(task, work=work)]
