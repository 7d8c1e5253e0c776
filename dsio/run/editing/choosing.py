"""Finding the rows that an update is about, by its filter and its table's keys, before anything is written."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np

from dsio.errors import SourceError
from dsio.features import schema
from dsio.filters import RowFilter
from dsio.run.editing.edit import Bench
from dsio.run.editing.keys import Key, KeyedTable, find_key, without_padding
from dsio.run.stage import Attempt, Stage, Task
from dsio.storage.checksums import digest
from dsio.table.records import Fragment
from dsio.table.row_sets import RowSet
from dsio.table.rows import row_count
from dsio.table.scan import rows_of
from dsio.table.statistics import ranges_of

R = TypeVar("R")


class Part(NamedTuple):
    """Some rows of a fragment, by their numbers in it. `first` is the number of its first row in the split."""

    split: str
    fragment: Fragment
    first: int
    rows: RowSet


class Choice(NamedTuple):
    """The rows to update. For each row of the dataset that has a key of the table, it lists the table's row."""

    parts: list[Part]
    matched: list[int]
    filtered_out: list[int]  # like `matched`, for the rows that fail the filter


def whole_fragments(bench: Bench, split: str | None) -> Iterator[Part]:
    """Yield all rows of one split, or of all splits."""
    for name in bench.splits(split):
        first = 0
        for fragment in bench.fragments[name]:
            yield Part(name, fragment, first, RowSet([0, fragment.rows]))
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
        rows = rows_of(attempt.site.output, [task.work], features)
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
        rows = rows_of(attempt.site.output, [task.work], features)
        for chunk in rows.with_columns(self.table.key_columns(features)).chunks():
            attempt.check_stop()
            for key in self.table.keys_of(chunk, features):
                if key is not None and without_padding(key) in self.unmatched and not self.table.has(key):
                    return self.unmatched[without_padding(key)], key
        return None


def _look_at(bench: Bench, stage: Stage[Fragment, R], parts: list[Part]) -> list[R]:
    """Run a stage that only reads. Its tasks do not count among those that the report calls converted."""
    tasks = [Task(digest([stage.phase, part.fragment.files()]), part.fragment.size, part.fragment) for part in parts]
    executed = bench.runner.executed
    results = bench.runner.complete(stage, tasks)
    bench.runner.executed = executed
    return results


def choose(bench: Bench, parts: list[Part], where: RowFilter | None, table: KeyedTable | None) -> Choice:
    """Return those of these rows that pass the filter and have a key of the table."""
    features = schema.loads(bench.shape.features)
    parts = [part for part in parts if part.rows]
    if where:
        bound = where.for_stored(features)
        if not table:  # a table's keys are counted as matched also where the filter leaves their rows out
            parts = [part for part in parts if bound.may_hold(ranges_of(part.fragment))]
    if table:
        key = find_key(features, table.on, str(bench.base.folder))
        parts = [part for part in parts if table.may_match(ranges_of(part.fragment), key)]
    if not (where or table):
        return Choice(parts, [], [])
    results = _look_at(bench, _ChooseRows(bench.shape.features, where, table), parts)
    narrowed = (
        part._replace(rows=part.rows & RowSet.decode(result.rows)) for part, result in zip(parts, results, strict=True)
    )
    return Choice(
        [part for part in narrowed if part.rows],
        [row for result in results for row in result.matched],
        [row for result in results for row in result.filtered_out],
    )


def check_unmatched_keys(bench: Bench, split: str | None, table: KeyedTable, matched: list[int]) -> None:
    """Refuse a key that misses its row only by leading zeros or spaces, as after a spreadsheet has saved it."""
    if unmatched := {without_padding(key): key for key in table.unmatched(matched)}:
        stage = _FindPaddedKeys(bench.shape.features, table, unmatched)
        for given, stored in filter(None, _look_at(bench, stage, list(whole_fragments(bench, split)))):
            raise SourceError(
                f"the key {given!r:.80} of {table.name} matches no row, but the dataset has {stored!r:.80}, so nothing "
                "is changed. Write the keys as the dataset has them, or take that row out of the table"
            )
