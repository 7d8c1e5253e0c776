"""Finds the rows that an update or a delete applies to, by its filter and by the keys of its table."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from dsio.errors import SourceError
from dsio.filters import RowFilter
from dsio.ops.edit.edit import EditContext
from dsio.ops.edit.keys import Key, KeyedTable, find_key, without_padding
from dsio.runtime.stage import Attempt, Stage, Task
from dsio.schema.types import Columns
from dsio.storage.checksums import digest
from dsio.table.provenance.row_sets import RowSet
from dsio.table.records import Fragment
from dsio.table.scans.rows import row_count
from dsio.table.scans.scan import rows_of
from dsio.table.statistics import ranges_of

R = TypeVar("R")


class FragmentRows(NamedTuple):
    """Names some rows of a fragment by their numbers in it. `first` is the number of its first row in the split."""

    split: str
    fragment: Fragment
    first: int
    rows: RowSet


class Matches(NamedTuple):
    """Lists the rows that pass the filter and have a key of the table."""

    parts: list[FragmentRows]
    matched: list[int]  # for each of these rows, the table's row with its key
    filtered_out: list[int]  # like `matched`, for the rows that have a key but fail the filter


def whole_fragments(context: EditContext, split: str | None) -> Iterator[FragmentRows]:
    """Yield a `FragmentRows` that selects every row, for each fragment of `split`, or of all splits if it is None."""
    for name in context.splits(split):
        first = 0
        for fragment in context.fragments[name]:
            yield FragmentRows(name, fragment, first, RowSet([0, fragment.rows]))
            first += fragment.rows


def rows_by_split(parts: Iterable[tuple[FragmentRows, RowSet]]) -> dict[str, RowSet]:
    """Join sets of rows that are numbered within their fragments into one set for each split."""
    by_split = defaultdict(list)
    for part, rows in parts:
        by_split[part.split].append((part.first, rows))
    return {split: RowSet.joined(listed) for split, listed in by_split.items()}


class FindRows(Stage[FragmentRows, Matches]):
    """Narrows a fragment's rows to the matching ones. It reads only the columns of the filter and the key."""

    phase = "finding the rows"

    def __init__(self, context: EditContext, where: RowFilter | None, table: KeyedTable | None) -> None:
        self._features, self._table = context.features, table
        self._where = where and where.for_stored(self._features)
        self._key = find_key(self._features, table.on, str(context.base.folder)) if table else {}

    def may_match(self, part: FragmentRows) -> bool:
        if self._table:  # the filter cannot prune, because a key counts as matched even if its row is filtered out
            return self._table.may_match(ranges_of(part.fragment), self._key)
        return not self._where or self._where.may_hold(ranges_of(part.fragment))

    def __call__(self, task: Task[FragmentRows], attempt: Attempt) -> Matches:
        part, features, where, table = task.work, self._features, self._where, self._table
        rows = rows_of(attempt.env.output, [part.fragment], features)
        names = [*(where.columns_among(features) if where else ()), *(table.key_columns(features) if table else ())]
        masks, matched, filtered_out = [], [], []
        for chunk in rows.with_columns(dict.fromkeys(names or rows.names[:1])).chunks():
            attempt.check_stop()
            count = row_count(chunk)
            is_match = where.mask(chunk, features, count, set()) if where else np.ones(count, bool)
            if table:
                table_rows = table.match(chunk, features)
                filtered_out += table_rows[~is_match & (table_rows >= 0)].tolist()
                is_match = is_match & (table_rows >= 0)
                matched += table_rows[is_match].tolist()
            masks.append(is_match)
        return Matches([part._replace(rows=part.rows & RowSet.of_mask(np.concatenate(masks)))], matched, filtered_out)


@dataclass
class _FindPaddedKeys(Stage[FragmentRows, tuple[Key, Key] | None]):
    """Finds a table key and a stored key that differ only by spaces, leading zeros or `.0`. None means no such pair."""

    phase = "checking the keys that matched nothing"

    features: Columns
    table: KeyedTable
    unmatched: dict[Key, Key]  # by their forms without padding

    def __call__(self, task: Task[FragmentRows], attempt: Attempt) -> tuple[Key, Key] | None:
        rows = rows_of(attempt.env.output, [task.work.fragment], self.features)
        for chunk in rows.with_columns(self.table.key_columns(self.features)).chunks():
            attempt.check_stop()
            for key in self.table.keys_of(chunk, self.features):
                if key is not None and without_padding(key) in self.unmatched and key not in self.table.first_rows:
                    return self.unmatched[without_padding(key)], key
        return None


def _scan(context: EditContext, stage: Stage[FragmentRows, R], parts: Iterable[FragmentRows]) -> list[R]:
    """Run a read-only stage, without counting its tasks as converted units in the report."""
    tasks = [Task(digest([stage.phase, part.fragment.files()]), part.fragment.size, part) for part in parts]
    executed = context.runner.executed
    results = context.runner.complete(stage, tasks)
    context.runner.executed = executed
    return results


def select_rows(
    context: EditContext, parts: list[FragmentRows], where: RowFilter | None, table: KeyedTable | None
) -> Matches:
    """Narrow `parts` to the rows that pass the filter and have a key of the table."""
    stage = FindRows(context, where, table)
    parts = [part for part in parts if part.rows and stage.may_match(part)]
    if not (where or table):
        return Matches(parts, [], [])
    results = _scan(context, stage, parts)
    return Matches(
        [part for result in results for part in result.parts if part.rows],
        [row for result in results for row in result.matched],
        [row for result in results for row in result.filtered_out],
    )


def check_unmatched_keys(context: EditContext, split: str | None, table: KeyedTable, matched: list[int]) -> None:
    """Raise if an unmatched key differs from a stored key only by spaces or zeros, as after saving a spreadsheet."""
    if unmatched := {without_padding(key): key for key in table.unmatched(matched)}:
        stage = _FindPaddedKeys(context.features, table, unmatched)
        for given, stored in filter(None, _scan(context, stage, whole_fragments(context, split))):
            raise SourceError(
                f"the key {given!r:.80} of {table.name} matches no row, but the dataset has {stored!r:.80}, so nothing "
                "is changed. Write the keys as the dataset has them, or take that row out of the table"
            )
