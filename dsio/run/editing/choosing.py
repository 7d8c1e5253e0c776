"""Finding the rows that an update is about, by its filter and its table's keys, before anything is written."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np

from dsio.errors import SourceError
from dsio.features import schema
from dsio.filters import RowFilter
from dsio.run.editing.edit import EditContext
from dsio.run.editing.keys import Key, KeyedTable, find_key, without_padding
from dsio.run.stage import Attempt, Stage, Task
from dsio.storage.checksums import digest
from dsio.table.records import Fragment
from dsio.table.row_sets import RowSet
from dsio.table.rows import row_count
from dsio.table.scan import rows_of
from dsio.table.statistics import ranges_of

R = TypeVar("R")


class FragmentRows(NamedTuple):
    """Some rows of a fragment, by their numbers in it. `first` is the number of its first row in the split."""

    split: str
    fragment: Fragment
    first: int
    rows: RowSet


class ChosenRows(NamedTuple):
    """The rows to update. For each row of the dataset that has a key of the table, it lists the table's row."""

    parts: list[FragmentRows]
    matched: list[int]
    filtered_out: list[int]  # like `matched`, for the rows that fail the filter


def whole_fragments(context: EditContext, split: str | None) -> Iterator[FragmentRows]:
    """Yield all rows of one split, or of all splits."""
    for name in context.splits(split):
        first = 0
        for fragment in context.fragments[name]:
            yield FragmentRows(name, fragment, first, RowSet([0, fragment.rows]))
            first += fragment.rows


class _Chosen(msgspec.Struct, frozen=True, gc=False):
    rows: bytes  # an encoded `RowSet`
    matched: list[int]
    filtered_out: list[int]


@dataclass
class _ChooseRows(Stage[Fragment, _Chosen]):
    phase = "finding the rows"

    features: str
    where: RowFilter | None
    table: KeyedTable | None

    def __call__(self, task: Task[Fragment], attempt: Attempt) -> _Chosen:
        features, where, table = schema.loads(self.features), self.where, self.table
        rows = rows_of(attempt.env.output, [task.work], features)
        names = [*(where.columns_among(features) if where else ()), *(table.key_columns(features) if table else ())]
        masks, matched, filtered_out = [], [], []
        for chunk in rows.with_columns(dict.fromkeys(names or rows.names[:1])).chunks():
            attempt.check_stop()
            count = row_count(chunk)
            is_chosen = where.mask(chunk, features, count, set()) if where else np.ones(count, bool)
            if table:
                found = table.match(chunk, features)
                filtered_out += found[~is_chosen & (found >= 0)].tolist()
                is_chosen = is_chosen & (found >= 0)
                matched += found[is_chosen].tolist()
            masks.append(is_chosen)
        return _Chosen(RowSet.of_mask(np.concatenate(masks)).encode(), matched, filtered_out)


@dataclass
class _FindPaddedKeys(Stage[Fragment, tuple[Key, Key] | None]):
    """Finds a key of the table that differs from one of a fragment only in its padding."""

    phase = "checking the keys that matched nothing"

    features: str
    table: KeyedTable
    unmatched: dict[Key, Key]  # by their forms without padding

    def __call__(self, task: Task[Fragment], attempt: Attempt) -> tuple[Key, Key] | None:
        features = schema.loads(self.features)
        rows = rows_of(attempt.env.output, [task.work], features)
        for chunk in rows.with_columns(self.table.key_columns(features)).chunks():
            attempt.check_stop()
            for key in self.table.keys_of(chunk, features):
                if key is not None and without_padding(key) in self.unmatched and not self.table.has(key):
                    return self.unmatched[without_padding(key)], key
        return None


def _look_at(context: EditContext, stage: Stage[Fragment, R], parts: list[FragmentRows]) -> list[R]:
    """Run a stage that only reads. Its tasks do not count among those that the report calls converted."""
    tasks = [Task(digest([stage.phase, part.fragment.files()]), part.fragment.size, part.fragment) for part in parts]
    executed = context.runner.executed
    results = context.runner.complete(stage, tasks)
    context.runner.executed = executed
    return results


def choose(
    context: EditContext, parts: list[FragmentRows], where: RowFilter | None, table: KeyedTable | None
) -> ChosenRows:
    """Return those of these rows that pass the filter and have a key of the table."""
    features = schema.loads(context.metadata.features)
    parts = [part for part in parts if part.rows]
    if where:
        bound = where.for_stored(features)
        if not table:  # a table's keys are counted as matched also where the filter leaves their rows out
            parts = [part for part in parts if bound.may_hold(ranges_of(part.fragment))]
    if table:
        key = find_key(features, table.on, str(context.base.folder))
        parts = [part for part in parts if table.may_match(ranges_of(part.fragment), key)]
    if not (where or table):
        return ChosenRows(parts, [], [])
    results = _look_at(context, _ChooseRows(context.metadata.features, where, table), parts)
    narrowed = (
        part._replace(rows=part.rows & RowSet.decode(result.rows)) for part, result in zip(parts, results, strict=True)
    )
    return ChosenRows(
        [part for part in narrowed if part.rows],
        [row for result in results for row in result.matched],
        [row for result in results for row in result.filtered_out],
    )


def check_unmatched_keys(context: EditContext, split: str | None, table: KeyedTable, matched: list[int]) -> None:
    """Refuse a key that misses its row only by leading zeros or spaces, as after a spreadsheet has saved it."""
    if unmatched := {without_padding(key): key for key in table.unmatched(matched)}:
        stage = _FindPaddedKeys(context.metadata.features, table, unmatched)
        for given, stored in filter(None, _look_at(context, stage, list(whole_fragments(context, split)))):
            raise SourceError(
                f"the key {given!r:.80} of {table.name} matches no row, but the dataset has {stored!r:.80}, so nothing "
                "is changed. Write the keys as the dataset has them, or take that row out of the table"
            )
