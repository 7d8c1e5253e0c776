"""Removing rows and their bytes, by writing anew only the fragments that hold them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from dsio.errors import SourceError
from dsio.features import schema
from dsio.features.columnar import Mask
from dsio.features.decode import MediaAccess
from dsio.features.types import Columns
from dsio.filters import RowFilter
from dsio.run.editing.choosing import check_unmatched_keys
from dsio.run.editing.edit import Change, Edit, EditContext
from dsio.run.editing.erasing import Eraser
from dsio.run.editing.keys import KeyedTable, find_key
from dsio.run.editing.traces import TraceCollector, Traces, Wanted
from dsio.run.rewrite import Rewrite
from dsio.run.stage import Attempt, Stage, Task, WriteResult
from dsio.run.task_writer import TaskWriter
from dsio.sizes import counted
from dsio.storage import Folder
from dsio.storage.checksums import digest
from dsio.table import files, mapped_rows, removal, tags, versions
from dsio.table.padding import padded_neighbours
from dsio.table.records import Counts, Fragment
from dsio.table.row_sets import RowSet
from dsio.table.rows import Arrays, Rows, row_count
from dsio.table.scan import rows_of
from dsio.table.statistics import ranges_of
from dsio.table.writer import WriteTarget


class DeleteWork(msgspec.Struct, frozen=True, gc=False):
    """One fragment to delete from. `first` is the number of its first row in the split."""

    split: str
    fragment: Fragment
    first: int


class Deleted(WriteResult, frozen=True, gc=False):
    """It has a fragment only where some rows went and some stayed."""

    count: int = 0
    rows: bytes = b""  # those of the fragment that went, as an encoded `RowSet`
    matched: list[int] = msgspec.field(default_factory=list)  # rows of the table
    traces: Traces = msgspec.field(default_factory=Traces)


@dataclass
class DeleteRows(Stage[DeleteWork, Deleted]):
    """Writes a fragment again without the chosen rows. Without a `checkpoint_type` it only counts them."""

    phase = "deleting"

    target: WriteTarget
    features: str
    chosen: RowFilter | KeyedTable
    wanted: Wanted
    checkpoint_type: type[WriteResult] | None

    def _find(self, fragment: Fragment, features: Columns, attempt: Attempt) -> tuple[Mask, list[int]]:
        chosen, rows = self.chosen, rows_of(attempt.env.output, [fragment], features)
        names = chosen.columns_among(features) if isinstance(chosen, RowFilter) else chosen.key_columns(features)
        masks, matched = [], []
        for chunk in rows.with_columns(names or rows.names[:1]).chunks():
            attempt.check_stop()
            if isinstance(chosen, RowFilter):
                masks.append(chosen.mask(chunk, features, row_count(chunk), set()))
            else:
                found = chosen.match(chunk, features)
                masks.append(found >= 0)
                matched += found[found >= 0].tolist()
        return np.concatenate(masks), matched

    def __call__(self, task: Task[DeleteWork], attempt: Attempt) -> Deleted:
        output, fragment, features = attempt.env.output, task.work.fragment, schema.loads(self.features)
        goes, matched = self._find(fragment, features, attempt)
        found = Deleted([], [], int(goes.sum()), RowSet.of_mask(goes).encode(), matched)
        if not (self.checkpoint_type and found.count):
            return found
        sizes = files.read_links(output, fragment).sizes()
        collector = TraceCollector(self.wanted, features, MediaAccess(attempt.env.source, output), sizes)
        if found.count == fragment.rows:  # only the columns with traces are read, and only if there are any
            names = collector.columns()
            for chunk in rows_of(output, [fragment], features).with_columns(names).chunks() if names else ():
                attempt.check_stop()
                collector.add(chunk, np.ones(row_count(chunk), bool))
            return msgspec.structs.replace(found, traces=collector.result())

        def remaining(rows: Rows) -> Iterator[Arrays]:
            start = 0
            for chunk in rows.chunks():
                deleted = goes[start : (start := start + row_count(chunk))]
                collector.add(chunk, deleted)
                if not deleted.all():
                    yield {name: column.filter(~deleted) for name, column in chunk.items()}

        with TaskWriter(attempt, self.target.unlimited(), task.work.split, fragment) as writer:
            writer.rewrite_fragment(fragment, features, features, remaining)
        written = writer.result()
        return msgspec.structs.replace(
            found, fragments=written.fragments, stored_features=written.stored_features, traces=collector.result()
        )


class Delete(Edit):
    """Removes the rows that match a filter, or whose keys a table has, with every trace of them."""

    operation = "delete"
    is_delete = True

    def __init__(self, chosen: RowFilter | KeyedTable, split: str | None) -> None:
        self._chosen, self._split = chosen, split
        self.identity = [chosen.identity if isinstance(chosen, RowFilter) else chosen.checksum, split]
        self._deleted_shard: str | None = None  # one of them, to ask the store about

    def _search(self, context: EditContext, wanted: Wanted) -> list[tuple[DeleteWork, Deleted]]:
        """Run `DeleteRows` on the fragments whose ranges allow a match."""
        chosen, metadata, features = self._chosen, context.metadata, schema.loads(context.metadata.features)
        if isinstance(chosen, RowFilter):
            chosen = chosen.for_stored(features)
            may_match = chosen.may_hold
        else:
            may_match = partial(chosen.may_match, feature=find_key(features, chosen.on, str(context.base.folder)))
        tasks, settings = [], digest([metadata.features, metadata.sidecar_columns, metadata.is_dict, wanted])
        for split in context.splits(self._split):
            first = 0
            for fragment in context.fragments[split]:
                if may_match(ranges_of(fragment)):
                    key = digest([fragment.files(), settings])
                    tasks.append(Task(key, fragment.size, DeleteWork(split, fragment, first)))
                first += fragment.rows
        stage = DeleteRows(
            context.target, metadata.features, chosen, wanted, None if context.writing.dry_run else Deleted
        )
        return list(zip((task.work for task in tasks), context.runner.complete(stage, tasks), strict=True))

    def change(self, context: EditContext) -> Change:
        folder, eraser = context.base.folder, Eraser(context)
        removal.tagged_files(folder, but=context.base.number)  # while a tag cannot be read, no file can be removed
        searched = self._search(context, eraser.wanted())
        touched = [(work, result) for work, result in searched if result.count]
        deleted = sum(result.count for _, result in touched)
        matched = [row for _, result in searched for row in result.matched]
        with context.runner.discarding_on(SourceError):  # refuse a delete that is probably a mistake
            _check_count(context, deleted)
            if isinstance(self._chosen, KeyedTable):
                check_unmatched_keys(context, self._split, self._chosen, matched)
        told: dict[str, Any] = {"rows": deleted, "fragments": len(touched)}
        told |= _tags_that_hold(context, [work.fragment for work, _ in touched])
        warnings = [] if deleted else ["no row matches, so nothing is deleted"]
        if isinstance(self._chosen, KeyedTable):
            counts, about_keys = self._chosen.account(matched, context.example_rows())
            told, warnings = told | counts, warnings + about_keys
        read = sum(context.base.version.splits[split].rows for split in context.splits(self._split))
        counts_of_rows = Counts(read=read, written=read - deleted, filtered=deleted)
        warnings += _about_tags(folder, told)
        change = Change(context.fragments, context.metadata, counts_of_rows, len(searched), told, warnings=warnings)
        self._deleted_shard = touched[0][0].fragment.shard.name if touched else None
        if self._deleted_shard:
            folder.keeps_deleted_files(self._deleted_shard)  # the store can tell only while the file is there
        return change if context.writing.dry_run or not touched else _without_rows(context, change, touched, eraser)

    def after_commit(self, context: EditContext, change: Change) -> Change:
        """Add to the report whether the store keeps the deleted bytes."""
        folder = context.base.folder
        is_kept = folder.keeps_deleted_files(self._deleted_shard) if self._deleted_shard else False
        warnings = []
        if is_kept:
            warnings.append(
                f"{folder} is in a versioned bucket, which keeps the deleted rows in noncurrent versions of its files. "
                "To remove those, delete the old versions under this prefix, or set a lifecycle rule with "
                "NoncurrentVersionExpiration"
            )
        elif is_kept is None:
            warnings.append(
                f"the store of {folder} does not tell whether it keeps deleted files. If it has versioning or soft "
                "delete, the deleted rows stay in it until you remove the old versions under this prefix"
            )
        return replace(change, told=change.told | {"store_keeps_bytes": is_kept}, warnings=change.warnings + warnings)


def _check_count(context: EditContext, deleted: int) -> None:
    """Refuse to delete more rows than `--max-removed` allows. Without it, only deleting every row is refused."""
    folder, total, limit = context.base.folder, context.base.version.rows, context.writing.max_removed
    if limit and not limit.allows(deleted, total):
        what = f"{deleted:,} of the {counted(total, 'row')} in {folder}. That is more than --max-removed {limit} allows"
        advice = ""
    elif not limit and 0 < deleted == total:
        what = f"every row of {folder} ({total:,}). That is usually a slip"
        advice = "; if you mean it, give --max-removed 100%"
    else:
        return
    raise SourceError(f"this would remove {what}, so the dataset is unchanged{advice}")


def _without_padding(context: EditContext, changed: Collection[str]) -> dict[str, list[Fragment]]:
    """Write again the other fragments that hold bytes of the `changed` ones. Return them by their old shards' names."""
    features = context.metadata.features
    stage = Rewrite(context.target.unlimited(), features, phase="deleting")
    tasks = {
        fragment.shard.name: stage.task(split, WriteResult([fragment], [features]))
        for split, listed in context.fragments.items()
        for fragment in padded_neighbours(context.base.folder, listed, changed, schema.loads(features))
    }
    results = context.runner.complete(stage, list(tasks.values()))
    return {name: written.fragments for name, written in zip(tasks, results, strict=True)}


def _without_rows(
    context: EditContext, change: Change, touched: list[tuple[DeleteWork, Deleted]], eraser: Eraser
) -> Change:
    """Return the change with the fragments, the metadata and the records that the dataset has without the rows."""
    context.runner.start()
    new = {work.fragment.shard.name: result.fragments for work, result in touched}
    new |= _without_padding(context, new)
    units = {work.fragment.unit for work, _ in touched}
    fragments = {
        split: [eraser.without_receipt(kept, units) for old in listed for kept in new.get(old.shard.name, [old])]
        for split, listed in context.fragments.items()
    }
    gone = {
        split: RowSet.joined(
            (work.first, RowSet.decode(result.rows)) for work, result in touched if work.split == split
        )
        for split in context.fragments
    }
    traces = [(work.fragment.unit, result.traces) for work, result in touched]
    ingests = eraser.ingests(traces, {fragment.unit for listed in fragments.values() for fragment in listed})
    return replace(
        change,
        fragments=fragments,
        metadata=mapped_rows.after_deleting(context.base.folder, context.metadata, gone),
        ingests=ingests,
        warnings=change.warnings + eraser.warnings([found for _, found in traces]),
    )


def _tags_that_hold(context: EditContext, touched: list[Fragment]) -> dict[str, list[str]]:
    """A tag whose version has shards that the newest has not may have the rows in those."""
    present = {it.shard.checksum for listed in context.fragments.values() for it in listed}
    holding: dict[str, list[str]] = {"tags": [], "tags_that_may": []}
    for name, number in tags.read_all(context.base.folder).items() if touched else ():
        tagged = versions.read(context.base.folder, number)
        splits = tagged.version.splits if tagged else {}
        shards = (
            {it.shard.checksum for split in splits for it in tagged.fragments(split) if it.rows} if tagged else None
        )
        if shards and any(it.shard.checksum in shards for it in touched):
            holding["tags"].append(name)
        elif shards is None or shards - present:
            holding["tags_that_may"].append(name)
    return holding


def _about_tags(folder: Folder, told: dict[str, Any]) -> list[str]:
    return [
        f"the tag {name} {verb} deleted rows; to free them: {versions.shell_command('tag', folder, name, '--delete')}"
        for key, verb in (("tags", "still holds"), ("tags_that_may", "has older shards, which may still hold"))
        for name in told[key]
    ]
