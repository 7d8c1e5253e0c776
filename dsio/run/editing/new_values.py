"""Where an update's values come from: the user's map, or a table that is joined by key."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio import user_code
from dsio.errors import OptionError, did_you_mean
from dsio.features import columnar, types
from dsio.features.types import Columns, Feature
from dsio.run.editing.keys import KeyedTable, columns_holding, find_key
from dsio.run.editing.patch import fitted
from dsio.run.ledger import Ledger
from dsio.sources.batch import Batch
from dsio.steps.fetch import Fetch
from dsio.steps.interface import Scope
from dsio.steps.map import RETURNED, Map
from dsio.table.rows import row_count


@dataclass(frozen=True)
class Mapped:
    """`reads` are the columns that the function is given; None is all."""

    step: Map
    reads: list[str] | None

    @property
    def identity(self) -> Any:
        """The batch size is no part of it, so rows that have had the map in other batches are left alone."""
        return [self.step.fingerprint()["map"], self.reads]

    @property
    def signature(self) -> str:
        """Unlike the identity, it survives an edit to the function's module."""
        return user_code.identify(self.step.function).signature

    def columns(self, features: Columns, whose: str) -> list[str]:
        """That it needs of the dataset."""
        for name in self.reads or ():
            if name not in dict(types.fields(features)):
                raise OptionError(
                    f"--reads names {name!r}, which is no column of {whose}{did_you_mean(name, features)}"
                )
        return _columns_holding(self.reads or features, features)

    def values(self, batches: Iterator[Batch], scope: Scope, ledger: Ledger, matched: list[int]) -> Iterator[Batch]:
        """Each has one column, and the rows that were given a value for it."""
        for batch in ledger.without_bad(self.step.run(Fetch().run(batches, scope), scope)):
            if len(batch):
                returned = batch.columns[RETURNED].dictionary_encode()
                keys = [set(it.split("\0")) for it in returned.dictionary.to_pylist()]
                for name in (name for name in batch.columns if name != RETURNED):
                    has_it = np.array([name in its for its in keys])[columnar.to_numpy(returned.indices)]
                    yield _only(batch, name).filter(has_it)


@dataclass(frozen=True)
class Joined:
    """Every column of the table but its key."""

    table: KeyedTable

    def check(self) -> None:
        if not self.names:
            raise OptionError(f"{self.table.name} has only the key {self.table.on!r}, and no column to update")
        self.table.check_is_unambiguous()

    @property
    def identity(self) -> Any:
        return self.table.checksum

    @property
    def names(self) -> list[str]:
        """Of the columns that it gives."""
        return [name for name in self.table.rows.names if name != self.table.on]

    def columns(self, features: Columns, whose: str) -> list[str]:
        """That it needs of the dataset."""
        find_key(features, self.table.on, whose)
        return _columns_holding([self.table.on, *self._fields(features)], features)

    def _fields(self, features: Columns) -> list[str]:
        """Those of its columns whose names are paths into the dataset's structs."""
        return [path for path, _ in types.fields(features) if path in self.names and path not in features]

    def values(self, batches: Iterator[Batch], scope: Scope, ledger: Ledger, matched: list[int]) -> Iterator[Batch]:
        """Like `Mapped.values`. The table's row for each that matches is added to `matched`."""
        for batch in batches:
            found = self.table.match(batch.columns, batch.features)
            batch, found = batch.filter(found >= 0), found[found >= 0]
            matched += found.tolist()
            rows, start = self.table.rows.with_columns(self.names).select(found), 0
            for chunk in rows.chunks():
                some = batch.slice(start, start := start + row_count(chunk))
                columns, features = dict(chunk), rows.features
                for path in self._fields(batch.features):
                    (name,) = columns_holding(path, batch.features)
                    whole = columns.get(name, some.columns[name]), features.get(name, batch.features[name])
                    new = _with_field(*whole, path[len(name) + 1 :], columns.pop(path), features.pop(path))
                    columns[name], features[name] = new
                for name, feature in features.items():
                    yield replace(some, columns={name: columns[name]}, features={name: feature})


def _columns_holding(paths: Iterable[str], features: Columns) -> list[str]:
    return list(dict.fromkeys(name for path in paths for name in columns_holding(path, features)))


def _with_field(
    structs: pa.Array, feature: Feature, path: str, values: pa.Array, found: Feature
) -> tuple[pa.Array, Feature]:
    assert isinstance(feature, dict)
    fields, (name,) = columnar.fields_of(structs), columns_holding(path, feature)
    if name == path:
        fields[name], inner = fitted(values, found, feature[name])
    else:
        fields[name], inner = _with_field(fields[name], feature[name], path[len(name) + 1 :], values, found)
    stays_null = pc.and_(structs.is_null(), values.is_null())
    return columnar.make_structs(fields, stays_null), feature | {name: inner}


def _only(batch: Batch, name: str) -> Batch:
    return replace(batch, columns={name: batch.columns[name]}, features={name: batch.features[name]})
