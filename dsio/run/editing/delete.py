"""Removing rows and their bytes, by writing anew only the fragments that hold them."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from dsio.errors import OptionError
from dsio.features import schema
from dsio.features.columnar import Mask
from dsio.features.types import Columns
from dsio.filters import RowFilter
from dsio.run.editing.edit import Bench, Change, Edit
from dsio.run.editing.keys import KeyedTable, find_key
from dsio.run.losses import Losses
from dsio.run.rewrite import group_starts, writer_in_place_of, writing
from dsio.run.stage import Attempt, Stage, Task, Written
from dsio.storage import Folder
from dsio.storage.checksums import digest
from dsio.table import files, layout, mapped_rows, tags, versions
from dsio.table.records import Counts, Fragment
from dsio.table.row_sets import RowSet
from dsio.table.rows import row_count
from dsio.table.scan import checked_rows, rows_of
from dsio.table.statistics import ranges_of
from dsio.table.writer import Target


class DeleteWork(msgspec.Struct, frozen=True, gc=False):
    """One fragment to delete from. `first` is the number of its first row in the split."""

    split: str
    fragment: Fragment
    first: int


class Deleted(Written, frozen=True, gc=False):
    """It has a fragment only where some rows went and some stayed."""

    count: int = 0
    rows: bytes = b""  # those of the fragment that went, as an encoded `RowSet`
    matched: list[int] = msgspec.field(default_factory=list)  # rows of the table


@dataclass
class DeleteRows(Stage[DeleteWork, Deleted]):
    """Without a `checkpoint_type` it only counts."""

    phase = "deleting"

    target: Target
    features: str
    chosen: RowFilter | KeyedTable
    checkpoint_type: type[Written] | None

    def _find(self, fragment: Fragment, features: Columns, attempt: Attempt) -> tuple[Mask, list[int]]:
        chosen, rows = self.chosen, rows_of(attempt.site.output, [fragment], features)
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
        output, fragment, features = attempt.site.output, task.work.fragment, schema.loads(self.features)
        goes, matched = self._find(fragment, features, attempt)
        found = Deleted([], [], int(goes.sum()), RowSet.of_mask(goes).encode(), matched)
        if not self.checkpoint_type or found.count in (0, fragment.rows):
            return found
        sizes, starts = files.read_links(output, fragment).sizes(), group_starts(fragment, output)
        writer = writer_in_place_of(fragment, replace(self.target.unlimited(), folder=output), task.work.split, sizes)
        with writing(writer, attempt), checked_rows(output, fragment, features) as rows:
            for chunk in rows.chunks():
                attempt.check_stop()
                stays, goes = ~goes[: row_count(chunk)], goes[row_count(chunk) :]
                if count := int(stays.sum()):
                    writer.write(
                        {name: column.filter(stays) for name, column in chunk.items()}, features, starts(count)
                    )
        return msgspec.structs.replace(found, fragments=writer.fragments, stored_features=writer.stored_features)


class Delete(Edit):
    """Of the rows that match a filter, or whose keys a table has."""

    operation = "delete"

    def __init__(self, chosen: RowFilter | KeyedTable, split: str | None) -> None:
        self._chosen, self._split = chosen, split
        self.identity = [chosen.identity if isinstance(chosen, RowFilter) else chosen.checksum, split]

    def _tasks(self, bench: Bench) -> list[Task[DeleteWork]]:
        """For the fragments whose ranges allow a match."""
        chosen, shape, features = self._chosen, bench.shape, schema.loads(bench.shape.features)
        if isinstance(chosen, RowFilter):
            may_match = chosen.for_stored(features).may_hold
            for doubt in chosen.about_near_names(features):  # with `!=`, a misspelt column would match every row
                raise OptionError(doubt)
        else:
            may_match = partial(chosen.may_match, feature=find_key(features, chosen.on, str(bench.base.folder)))
        tasks, settings = [], digest([shape.features, shape.apart, shape.is_dict])
        for split in bench.splits(self._split):
            first = 0
            for fragment in bench.fragments[split]:
                if may_match(ranges_of(fragment)):
                    key = digest([fragment.files(), settings])
                    tasks.append(Task(key, fragment.size, DeleteWork(split, fragment, first)))
                first += fragment.rows
        return tasks

    def change(self, bench: Bench) -> Change:
        tasks = self._tasks(bench)
        stage = DeleteRows(bench.target, bench.shape.features, self._chosen, None if bench.writing.dry_run else Deleted)
        results = bench.runner.complete(stage, tasks)
        touched = [(task.work, result) for task, result in zip(tasks, results, strict=True) if result.count]
        gone = {
            split: RowSet.joined(
                (work.first, RowSet.decode(result.rows)) for work, result in touched if work.split == split
            )
            for split in bench.fragments
        }
        new = {work.fragment.shard.name: result.fragments for work, result in touched}
        deleted = sum(result.count for result in results)
        read = sum(bench.base.version.splits[split].rows for split in bench.splits(self._split))
        Losses(bench.base, bench.writing.max_removed).check(deleted)
        told: dict[str, Any] = {"rows": deleted, "fragments": len(touched)}
        told |= _tags_that_hold(bench, [work.fragment for work, _ in touched])
        warnings = [] if deleted else ["no row matches, so nothing is deleted"]
        if isinstance(self._chosen, KeyedTable):
            counts, about_keys = self._chosen.account(
                (row for it in results for row in it.matched), bench.example_rows()
            )
            told, warnings = told | counts, warnings + about_keys
        return Change(
            {
                split: [it for old in listed for it in new.get(old.shard.name, [old])]
                for split, listed in bench.fragments.items()
            },
            mapped_rows.after_deleting(bench.base.folder, bench.shape, gone),
            Counts(read=read, written=read - deleted, filtered=deleted),
            len(tasks),
            told,
            changed_columns=None,
            warnings=warnings + _about_copies(bench.base.folder, told),
        )


def _tags_that_hold(bench: Bench, touched: list[Fragment]) -> dict[str, list[str]]:
    """A tag whose version has shards that the newest has not may have the rows in those."""
    present = {it.shard.checksum for listed in bench.fragments.values() for it in listed}
    holding: dict[str, list[str]] = {"tags": [], "tags_that_may": []}
    for name, number in tags.read_all(bench.base.folder).items() if touched else ():
        tagged = versions.read(bench.base.folder, number)
        splits = tagged.version.splits if tagged else {}
        shards = (
            {it.shard.checksum for split in splits for it in tagged.fragments(split) if it.rows} if tagged else None
        )
        if shards and any(it.shard.checksum in shards for it in touched):
            holding["tags"].append(name)
        elif shards is None or shards - present:
            holding["tags_that_may"].append(name)
    return holding


def _about_copies(folder: Folder, told: dict[str, Any]) -> list[str]:
    warnings = [
        f"the tag {name} {verb} deleted rows; to free them: {versions.command('tag', folder, name, '--delete')}"
        for key, verb in (("tags", "still holds"), ("tags_that_may", "has older shards, which may still hold"))
        for name in told[key]
    ]
    if told["rows"] and folder.files(layout.SUPERSEDED):
        remove = versions.command("gc", folder)
        warnings.append(f"shards that --keep-old has left may still hold deleted rows; to remove them: {remove}")
    return warnings
