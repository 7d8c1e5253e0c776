"""Fitting the table of an update or a delete to the dataset: its column names, its key and its nulls."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.api.table_reading import ReadTable, format_of, in_memory, is_data_frame, is_file, read_table
from dsio.api.table_types import check_class_cells, types_to_read, with_integers
from dsio.errors import BadSampleError, OptionError, SourceError, did_you_mean
from dsio.features import columnar, types
from dsio.features.columnar import Mask
from dsio.features.types import Columns
from dsio.options import Options
from dsio.run.editing.keys import ExplicitNulls, KeyedTable, find_key
from dsio.sizes import counted
from dsio.sources.table.explicit_nulls import NULLS, UNCLEAR
from dsio.storage import Folder, urls
from dsio.table.memory import MemoryShards
from dsio.table.opening import open_dataset
from dsio.table.rows import Rows


def _spellings(names: Iterable[str], paths: Collection[str], whose: str) -> dict[str, str]:
    """Return the dataset's spelling of those of these names that differ from it only in case or surrounding space."""
    names, alike, found = dict.fromkeys(names), defaultdict(list), dict[str, str]()
    for path in paths:
        if path not in names:
            alike[path.strip().casefold()].append(path)
    for name in names:
        meant = [] if name in paths else alike.get(name.strip().casefold(), [])
        if len(meant) > 1:
            raise OptionError(f"{name!r} of {whose} may mean {meant[0]!r} or {meant[1]!r}; say which with --rename")
        if meant and meant[0] in found:
            raise OptionError(
                f"both {found[meant[0]]!r} and {name!r} of {whose} may mean {meant[0]!r}; say which with --rename"
            )
        found |= dict.fromkeys(meant, name)
    return {name: path for path, name in found.items()}


def _key_names(on: Any, paths: Collection[str]) -> tuple[str, ...]:
    """Return the columns that --on names, as the dataset spells them."""
    if isinstance(on, str):
        on = [on] if on in paths else [name.strip() for name in on.split(",")]
    names = list(on) if isinstance(on, Iterable) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise OptionError("a table needs --on, the name of the column of keys that it shares with the dataset")
    spellings = _spellings(names, paths, "--on")
    return tuple(dict.fromkeys(spellings.get(name, name) for name in names))


def _renamed(path: str, names: Mapping[str, str]) -> str:
    """Return a dotted path with the new name of the column that it is or leads into."""
    column = path
    while column and column not in names:
        column = column.rpartition(".")[0]
    return names[column] + path[len(column) :] if column else path


def _explicit_nulls(
    read: ReadTable, renames: list[Mapping[str, str]], paths: Collection[str], whose: str
) -> ExplicitNulls:
    """Return which nulls the table spells out. Refuse a word such as NA in a column that the dataset has."""
    if NULLS not in read.features:
        return ExplicitNulls(np.ones(len(read.values), bool))
    lists = columnar.one_array(read.values[NULLS]).cast(pa.list_(pa.string()))
    entries, rows = lists.flatten().dictionary_encode(), columnar.to_numpy(pc.list_parent_indices(lists))
    order = np.argsort(numbers := columnar.to_numpy(entries.indices), kind="stable")
    groups = np.split(rows[order], numbers[order].searchsorted(np.arange(1, len(entries.dictionary))))
    by_path: dict[str, Mask] = {}
    for entry, group in zip(entries.dictionary.to_pylist(), groups, strict=False):
        path, _, word = entry.partition(UNCLEAR)
        for names in renames:
            path = _renamed(path, names)
        if not word:
            by_path.setdefault(path, np.zeros(len(lists), bool))[group] = True
        elif path in paths:
            raise SourceError(
                f"{whose} has {word!r} in the column {path!r}, which may mean null or no change. "
                f"To set null there, give --null {word}. To leave the value as it is, leave the cell empty"
            )
    return ExplicitNulls(columnar.to_mask(lists.is_null()), by_path)


def _check_has_keys(table: KeyedTable, options: Options, rejected: int) -> None:
    """Count the rows that have values and no key as bad rows, since those values can go nowhere."""
    rows = table.rows_without_key()
    if len(rows) and not options.max_rejected.allows(rejected + len(rows), rejected + len(table.rows)):
        raise BadSampleError(
            f"{counted(len(rows), 'row')} of {table.name} had values but no {','.join(table.on)!r}; the first is row "
            f"{rows[0] + 1}. Give each its key, or pass over such rows with --max-rejected N or P%"
        )


class _Reader:
    """Reads one table as often as it takes to learn its names and types."""

    def __init__(self, table: Any, options: Options, gives_values: bool, null: str | None) -> None:
        self.name = urls.public(os.fspath(table)) if is_file(table) else "the table"
        if null and (format_of(table) or ("csv" if is_file(table) else "")) != "csv":
            raise OptionError(f"--null spells null in a CSV, and {self.name} has nulls of its own")
        self._options, self._null_text = options, (null or "") if gives_values and null != "" else None
        self._table, self._has_nulls = table, False
        if not is_file(table):
            self._table, self._has_nulls = in_memory(table, lists_nulls=self._null_text is not None)

    def read(self, key: Iterable[str] | None, declared: Columns) -> ReadTable:
        """Read the columns that --columns names, and those of `key`. With no `key`, read all."""
        columns = None
        if self._options.columns and key is not None:
            columns = list(dict.fromkeys([*key, *self._options.columns, *[NULLS] * self._has_nulls]))
        return read_table(self._table, self._options, columns, declared, self._null_text)

    def first(self, on: tuple[str, ...]) -> tuple[ReadTable, list[str]]:
        """Return the table with its inferred types, and its own spelling of the key's columns."""
        try:
            read = self.read(on, {})
        except OptionError:  # --columns needs the key by its name, which the table may spell in another way
            if not self._options.columns:
                raise
            read = self.read(self._own_names(on, self.read(None, {})), {})
        return read, self._own_names(on, read)

    def _own_names(self, on: tuple[str, ...], read: ReadTable) -> list[str]:
        own = {path: name for name, path in _spellings(read.features, on, self.name).items()}
        return [own.get(path, path) for path in on]


def _respelled(read: ReadTable, paths: Columns, options: Options, whose: str) -> dict[str, str]:
    """Return the dataset's spelling of the table's names, leaving out those that the user has asked for."""
    chosen = {*options.rename.values(), *options.features} - paths.keys()
    return _spellings((name for name in read.features if name not in chosen), paths, whose)


def keyed_table(
    table: Any, on: Any, folder: Folder, options: Options, gives_values: bool, null: str | None = None
) -> KeyedTable:
    """Read a table in the types of this dataset's columns, so that `1.50` stays as it is in a column of text."""
    stored = next((split.rows.features for split in open_dataset(folder).splits.values()), {})
    paths = dict(types.fields(stored))
    key = find_key(stored, on := _key_names(on, paths), str(folder))
    reader, format = _Reader(table, options, gives_values, null), format_of(table)
    read, own_key = reader.first(on)
    for old, new in options.rename.items() if not options.columns else ():
        if new not in read.features:
            hint = did_you_mean(old, read.features)
            raise OptionError(f"--rename names {old!r}, which is no column of {reader.name}{hint}")
    # A CSV's header is often typed by hand. Other tables have exact names, unless their key shows that they do not.
    is_loose = gives_values and (format == "csv" or own_key != list(on))
    spellings = _respelled(read, paths if is_loose else key, options, reader.name)
    names = {name: spellings.get(name, name) for name in read.features if name != NULLS}
    wanted = paths | options.features if gives_values else key
    by_own_name = {name: wanted[path] for name, path in names.items() if path in wanted}
    if declared := types_to_read(read.features, by_own_name, own_key, format):
        read = reader.read(own_key, declared)
    names = {name: spellings.get(name, name) for name in read.features if name != NULLS}
    values = read.values.select(list(names)).rename_columns(list(names.values()))
    features = {path: read.features[name] for name, path in names.items()}
    if format in ("csv", "json") or is_data_frame(table):
        values, features = with_integers(values, features, wanted)
    nulls = ExplicitNulls(np.zeros(len(values), bool))
    if gives_values:
        nulls = _explicit_nulls(read, [options.rename, spellings], paths.keys() - set(on), reader.name)
    keyed = KeyedTable(reader.name, Rows.all(MemoryShards(values, features)), on, nulls, read.warnings)
    if gives_values:
        _check_has_keys(keyed, options, read.rejected)
        if format == "csv":
            check_class_cells(values.drop_columns(keyed.key_columns(features)), wanted, reader.name)
    return keyed
