"""Adding and replacing columns: which fragments get values, and bringing all of them to one schema afterwards."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from dsio.errors import SourceError
from dsio.features import schema, types
from dsio.features.merge import same_storage
from dsio.features.types import NULL, ClassLabel, Columns
from dsio.run.editing.edit import Bench, Change, Edit
from dsio.run.editing.keys import find_key
from dsio.run.editing.new_values import Joined, Mapped
from dsio.run.editing.patch import check_stays_typed
from dsio.run.editing.patching import REJECTIONS_KEPT, Patched, PatchFragments, UpdateWork
from dsio.run.ledger import Budget, over_budget
from dsio.run.losses import AutoTag
from dsio.run.reconcile import Reconciler, Redo, final_features
from dsio.run.report import about_json_columns
from dsio.run.rewrite import Rewrite
from dsio.run.stage import Task, Written
from dsio.sizes import counted
from dsio.steps.interface import Step
from dsio.storage.checksums import digest
from dsio.table.records import ColumnFile, Counts, Fragment
from dsio.table.statistics import ranges_of

_ROWS_TRIED = 32
_CLASSES_NAMED = 10


class _Typed(NamedTuple):
    """A fragment, and the types in which it has its columns. One that it has no values of is null."""

    fragment: Fragment
    features: Columns


def _as_stored(fragment: Fragment, features: Columns) -> _Typed:
    empty = set(fragment.lacks).difference(*(it.names for it in fragment.columns))
    return _Typed(fragment, features | dict.fromkeys(empty, NULL))


def _after(old: Fragment, features: Columns, result: Patched) -> _Typed:
    if not result.fragments:
        return _as_stored(old, features)
    (new,), written = result.fragments, schema.loads(result.stored_features[0])
    if not result.is_column_file:
        return _as_stored(new, written)
    others = [it for it in old.columns if written.keys().isdisjoint(it.names)]
    columns, lacks = [*others, ColumnFile(list(written), new)], list(dict.fromkeys([*old.lacks, *written]))
    return _as_stored(msgspec.structs.replace(old, columns=columns, lacks=lacks), features | written)


class Update(Edit):
    """`media_steps` transcode and place the media among the new values."""

    operation = "update"

    def __init__(
        self, values: Mapped | Joined, declared: Columns, media_steps: list[Step], budget: Budget, split: str | None
    ) -> None:
        self._values, self._declared, self._media_steps, self._budget = values, declared, media_steps, budget
        self._split = split
        self.identity = [values.identity, schema.dumps(declared), [step.fingerprint() for step in media_steps]]
        self.functions = (values.step.function,) if isinstance(values, Mapped) else ()
        self._in_any_form = digest([values.signature]) if isinstance(values, Mapped) else ""

    def _tasks(self, bench: Bench) -> Iterator[Task[UpdateWork]]:
        """For the rows that have not had this map, or that may have a key of the table."""
        values, shape = self._values, bench.shape
        done = {} if bench.writing.mode == "overwrite" else shape.updated.get(digest(self.identity), {})
        settings = digest([shape.features, shape.apart, shape.is_dict])
        key = find_key(schema.loads(shape.features), values.table.on, "") if isinstance(values, Joined) else NULL
        for split in bench.splits(self._split):
            first = 0
            for fragment in bench.fragments[split]:
                start = max(0, done.get(split, 0) - first)
                may_match = isinstance(values, Mapped) or values.table.may_match(ranges_of(fragment), key)
                if start < fragment.rows and may_match:
                    work = UpdateWork(split, fragment, first, (start, fragment.rows))
                    yield Task(digest([fragment.files(), start, settings]), fragment.size, work)
                first += fragment.rows

    def change(self, bench: Bench) -> Change:
        shape, stored, is_dry = bench.shape, schema.loads(bench.shape.features), bench.writing.dry_run
        reads = self._values.columns(stored, str(bench.base.folder))
        stage = PatchFragments(
            bench.target,
            shape.features,
            self._values,
            reads,
            self._declared,
            self._media_steps,
            self._budget,
            None if is_dry else Patched,
        )
        tasks = list(self._tasks(bench))
        is_tried = is_dry and isinstance(self._values, Mapped)
        results = bench.runner.complete(stage, list(map(_first_rows, tasks[:1])) if is_tried else tasks)
        counts = Counts.total(result.counts for result in results)
        if not self._budget.allows(counts.rejected, counts.read):
            raise over_budget(next(it for result in results for it in result.rejections), self._budget)
        changed = list(dict.fromkeys(name for result in results for name in result.changed))
        told, warnings = self._account(bench, tasks, results, changed, is_tried)
        if twice := self._mapped_twice(bench, tasks, results, reads):
            warnings.append(
                f"rows have had this map before its code or options changed, and it replaces {twice[0]!r} there again. "
                f"If it builds on the old values, those are mapped twice. {AutoTag(bench.base).advice()}"
            )
        if is_dry:
            return Change(bench.fragments, shape, counts, len(tasks), told, warnings=warnings)
        by_shard = {task.work.fragment.shard.name: result for task, result in zip(tasks, results, strict=True)}
        typed = {
            split: [
                _after(it, stored, by_shard[it.shard.name]) if it.shard.name in by_shard else _as_stored(it, stored)
                for it in listed
            ]
            for split, listed in bench.fragments.items()
        }
        final = self._final_features(stored, typed, results)
        apart = shape.apart + [name for name in final if name not in stored]
        updated = dict(shape.updated)
        if isinstance(self._values, Mapped) and any(schema.loads(result.features) for result in results):
            rows = {split: bench.base.version.splits[split].rows for split in bench.splits(self._split)}
            updated |= {key: updated.get(key, {}) | rows for key in (digest(self.identity), self._in_any_form)}
        shape = msgspec.structs.replace(shape, features=schema.dumps(final), apart=apart, updated=updated)
        warnings += about_json_columns({name: final[name] for name in changed if final[name] != stored.get(name)})
        warnings += _about_types(stored, final)
        fragments = self._reconciled(bench, typed, final, apart)
        if twice:
            AutoTag(bench.base).create()
        return Change(fragments, shape, counts, len(tasks), told, changed, warnings)

    def _mapped_twice(
        self, bench: Bench, tasks: list[Task[UpdateWork]], results: list[Patched], reads: list[str]
    ) -> list[str]:
        """The columns that the map reads and has changed, in rows that an earlier form of it has had."""
        had = {} if bench.writing.mode == "overwrite" else bench.shape.updated.get(self._in_any_form, {})
        works = (task.work for task in tasks)
        again = (
            result
            for work, result in zip(works, results, strict=False)  # a dry run tries only the first
            if work.first + work.rows[0] < had.get(work.split, 0)
        )
        return [name for result in again for name in result.changed if name in reads]

    def _account(
        self, bench: Bench, tasks: list[Task[UpdateWork]], results: list[Patched], changed: list[str], is_tried: bool
    ) -> tuple[dict[str, Any], list[str]]:
        rewritten = sum(1 for result in results if not result.is_column_file)
        told: dict[str, Any] = {
            "rows": sum(it.changed_rows for it in results),
            "fragments": rewritten,
            "columns": changed,
        }
        if is_tried:  # so all that is known is how many it would be run on
            rows = sum(task.work.rows[1] - task.work.rows[0] for task in tasks)
            told |= {"rows": rows, "fragments": len(tasks) if rewritten else 0}
        warnings = list({topic: text for result in results for topic, text in result.warnings.items()}.values())
        if rejections := [it for result in results for it in result.rejections]:
            count = counted(sum(result.counts.rejected for result in results), "row")
            told["rejected"] = list(map(str, rejections[:REJECTIONS_KEPT]))
            warnings.append(
                f"{count} kept their old values, and only --overwrite tries them again; one is {rejections[0]}"
            )
        if isinstance(self._values, Joined):
            matched = (row for result in results for row in result.matched)
            counts, about_keys = self._values.table.account(matched, bench.example_rows())
            if not counts["matched"]:
                why = "; ".join(about_keys) or f"{self._values.table.name} has no rows"
                raise SourceError(f"{why}. With no match at all, nothing is changed")
            return told | counts, warnings + about_keys
        if not tasks:
            warnings.append("all rows have had this map already; --overwrite runs it on them again")
        elif not changed:
            warnings.append("the map changed no value")
        return told, warnings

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
            if any(it.features[name] == stored[name] for listed in typed.values() for it in listed):
                check_stays_typed(name, stored[name], merged[name])
        return {name: stored.get(name, NULL) if it == NULL else it for name, it in merged.items()}

    def _reconciled(
        self, bench: Bench, typed: dict[str, list[_Typed]], final: Columns, apart: list[str]
    ) -> dict[str, list[Fragment]]:
        """A shard is written again only if one of its own columns has another type now."""
        target, text = replace(bench.target.unlimited(), apart=apart), schema.dumps(final)
        reconciler, rewrite = Reconciler(text, self._declared), Rewrite(target, text)
        wholes, parts = {}, defaultdict[tuple[str, ...], dict[str, Task[Any]]](dict)
        for split, (fragment, features) in ((split, it) for split, listed in typed.items() for it in listed):
            differ = {name for name, it in features.items() if not same_storage(it, final[name])}
            if differ and reconciler.needed([schema.dumps(features)]) is Redo.FROM_SOURCE:
                raise reconciler.refusal([schema.dumps(features)], "not all of its values are replaced")
            if differ - set(fragment.lacks):
                wholes[fragment.shard.name] = rewrite.task(split, Written([fragment], [schema.dumps(features)]))
                continue
            for file in fragment.columns:
                names = tuple(name for name in final if name in file.names)
                if differ.intersection(names):
                    written = Written([file.part], [schema.dumps({name: features[name] for name in file.names})])
                    parts[names][file.part.shard.name] = rewrite.task("", written)
        new = dict(zip(wholes, bench.runner.complete(rewrite, list(wholes.values())), strict=True))
        new_files = {}
        for names, tasks in parts.items():
            stage = Rewrite(target.for_column_files(), schema.dumps({name: final[name] for name in names}))
            for name, written in zip(tasks, bench.runner.complete(stage, list(tasks.values())), strict=True):
                new_files[name] = ColumnFile(list(names), written.fragments[0])

        def finished(fragment: Fragment) -> Fragment:
            if fragment.shard.name in new:
                return new[fragment.shard.name].fragments[0]
            columns = [new_files.get(it.part.shard.name, it) for it in fragment.columns]
            return msgspec.structs.replace(fragment, columns=columns, lacks=apart)

        return {split: [finished(it.fragment) for it in listed] for split, listed in typed.items()}


def _about_types(stored: Columns, final: Columns) -> Iterator[str]:
    """Warnings of what a slip in the new values may have caused."""
    after = dict(types.fields(final))
    for path, old in types.fields(stored):
        new = after.get(path)
        if new is None:
            yield f"the field {path!r} is gone: a new struct replaces the old one whole"
        elif isinstance(old, ClassLabel) and not isinstance(new, ClassLabel):
            yield f"{path!r} has lost the names of its classes, and is now {types.describe(new)}"
        elif isinstance(old, ClassLabel) and isinstance(new, ClassLabel) and len(new.names) > len(old.names):
            yield f"{path!r} has new classes: {', '.join(new.names[len(old.names) :][:_CLASSES_NAMED])}"


def _first_rows(task: Task[UpdateWork]) -> Task[UpdateWork]:
    start, stop = task.work.rows
    return msgspec.structs.replace(
        task, work=msgspec.structs.replace(task.work, rows=(start, min(stop, start + _ROWS_TRIED)))
    )
