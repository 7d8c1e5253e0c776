"""Where an update's values come from: the user's map, or a table that is joined by key."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from dsio.errors import OptionError, SchemaError, did_you_mean
from dsio.features import columnar, types
from dsio.features.columnar import Ints, Mask
from dsio.features.types import Columns, Feature
from dsio.run.editing.keys import KeyedTable, columns_holding, find_key
from dsio.run.editing.merging import IsGiven, Typed, column_set_by, merged, merged_fields
from dsio.run.editing.read_guard import ReadGuard
from dsio.run.ledger import Ledger
from dsio.sources.batch import Batch
from dsio.steps.fetch import Fetch
from dsio.steps.interface import StepContext
from dsio.steps.map import INSIDE, RETURNED, Map
from dsio.table.rows import Arrays, row_count

StoredValues: TypeAlias = Callable[[Iterable[str], Ints], Arrays]  # gives these columns of these rows, if they exist


class NewValues(NamedTuple):
    """New values for some rows. Each column counts only in the rows that `given` marks."""

    batch: Batch
    given: dict[str, Mask]
    old: Arrays  # of the same rows, for the columns that the dataset has


class FragmentContext(NamedTuple):
    """What a source of values works with on one fragment."""

    stored: Columns
    old: StoredValues
    step_context: StepContext
    ledger: Ledger
    guard: ReadGuard | None


@dataclass(frozen=True)
class Mapped:
    """The values that a function returns. `reads` are the columns that it is given; None is all."""

    step: Map
    reads: list[str] | None

    @property
    def identity(self) -> Any:
        """The batch size is no part of it, so rows that have had the map in other batches are left alone."""
        return [self.step.fingerprint()["map"], self.reads]

    def columns(self, features: Columns, whose: str) -> list[str]:
        """Return the columns that it needs of the dataset."""
        paths = dict(types.fields(features))
        for name in self.reads or ():
            if name not in paths:
                raise OptionError(
                    f"--reads names {name!r}, which is no column of {whose}{did_you_mean(name, features)}"
                )
        return _columns_holding(self.reads or features, features)

    def values(self, batches: Iterator[Batch], context: FragmentContext) -> Iterator[NewValues]:
        """Yield what the function returns for these rows."""
        step_context, call = context.step_context, context.guard.call if context.guard else None
        for batch in filter(
            len, context.ledger.without_bad(self.step.run(Fetch().run(batches, step_context), step_context, call))
        ):
            was_returned = _was_returned(batch.columns[RETURNED])
            given = {name: was_returned(name) for name in batch.columns if name != RETURNED}
            old = context.old(given, batch.ids)
            for name, values in old.items():
                if name not in self.step.declared:
                    _check_keeps_fields(values, context.stored[name], name, was_returned)
            yield NewValues(batch, given, old)


def _was_returned(keys: pa.Array) -> Callable[[str], Mask]:
    """Return a function that tells which rows have a key, from the map's column `RETURNED`."""
    encoded = keys.dictionary_encode()
    key_sets, numbers = [set(text.split("\0")) for text in encoded.dictionary.to_pylist()], encoded.indices.to_numpy()
    return lambda key: np.array([key in key_set for key_set in key_sets])[numbers]


def _check_keeps_fields(old: pa.Array, feature: Feature, key: str, was_returned: Callable[[str], Mask]) -> None:
    """Refuse a returned dict that lacks a field with a value: the map may mean to drop that, or to leave it."""
    if not isinstance(feature, dict) or not (is_dict := was_returned(key + INSIDE)).any():
        return
    for name, values in columnar.fields_of(old).items():
        inner = f"{key}{INSIDE}{name}"
        if (is_dict & ~was_returned(inner) & columnar.to_mask(values.is_valid())).any():
            raise SchemaError(
                f"the map returns {key.replace(INSIDE, '.')!r} without its field {name!r}, whose values would be lost. "
                "Return all of its fields, with None for a value to erase. To drop the field, give the column's new "
                "type with --features"
            )
        _check_keeps_fields(values, feature[name], inner, was_returned)


@dataclass(frozen=True)
class Joined:
    """The values in every column of a table but its key."""

    table: KeyedTable

    def check(self) -> None:
        if not self.names:
            key = ",".join(self.table.on)
            raise OptionError(f"{self.table.name} has only the key {key!r}, and no column to update")
        self.table.check_is_unambiguous()

    @property
    def identity(self) -> Any:
        return self.table.checksum

    @property
    def names(self) -> list[str]:
        """The names of the columns that it gives."""
        return [name for name in self.table.rows.names if name not in self.table.on]

    def columns(self, features: Columns, whose: str) -> list[str]:
        """Return the columns that it needs of the dataset to find its rows."""
        find_key(features, self.table.on, whose)
        return self.table.key_columns(features)

    def _by_column(self, stored: Columns) -> dict[str, list[str]]:
        """Return, for each column that it sets, the table's columns that are that one or are named as its fields."""
        found = defaultdict[str, list[str]](list)
        for path in self.names:
            found[column_set_by(path, stored)].append(path)
        return found

    def values(self, batches: Iterator[Batch], context: FragmentContext) -> Iterator[NewValues]:
        """Yield the table's values for these rows, each of which has a key of the table."""
        by_column = self._by_column(context.stored)
        for batch in batches:
            found = self.table.match(batch.columns, batch.features)
            rows, start = self.table.rows.with_columns(self.names).select(found), 0
            for chunk in rows.chunks():
                stop = start + row_count(chunk)
                some, is_given = batch.slice(start, stop), partial(self.table.is_given, found[start:stop])
                old, features = context.old(by_column, some.ids), rows.features
                columns, given = {}, {}
                for name, paths in by_column.items():
                    before = Typed(old[name], context.stored[name]) if name in old else None
                    new = {path: Typed(chunk[path], features[path]) for path in paths}
                    columns[name], given[name] = _joined_column(name, before, new, is_given)
                arrays = {name: column.values for name, column in columns.items()}
                typed = {name: column.feature for name, column in columns.items()}
                yield NewValues(replace(some, columns=arrays, features=typed), given, old)
                start = stop


def _joined_column(name: str, old: Typed | None, new: dict[str, Typed], is_given: IsGiven) -> tuple[Typed, Mask]:
    """Return a column's values, and the rows that are given one, from the table's columns for it and for its fields."""
    if old is None or not isinstance(old.feature, dict | types.Json):
        return new[name], is_given(name, new[name].values)
    column, given = old, np.zeros(len(old.values), bool)
    if name in new:
        given = is_given(name, new[name].values)
        column = merged(column, new[name], given, name, is_given)
    for depth in sorted({path.count(".") for path in new if path != name}):  # a field comes before those inside it
        fields = {path: values for path, values in new.items() if path.count(".") == depth}
        column, has_field = merged_fields(column, fields, name, is_given)
        given = given | has_field
    return column, given


def _columns_holding(paths: Iterable[str], features: Columns) -> list[str]:
    return list(dict.fromkeys(name for path in paths for name in columns_holding(path, features)))
