"""Loads the `--from` table of an update or a delete, and aligns its names, types and nulls with the dataset's."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.api.keyed_tables.column_types import check_class_cells, types_to_read, with_integers
from dsio.api.keyed_tables.reading import LoadedTable, format_of, in_memory, is_data_frame, is_file, read_table
from dsio.errors import BadSampleError, OptionError, SourceError, did_you_mean
from dsio.ops.edit.keys import ExplicitNulls, KeyedTable, find_key
from dsio.options import Options
from dsio.schema import columnar, types
from dsio.schema.columnar import Mask
from dsio.schema.types import Columns
from dsio.sizes import counted
from dsio.sources.tabular.explicit_nulls import NULLS, UNCLEAR
from dsio.storage import Folder, urls
from dsio.table.opening import open_dataset
from dsio.table.scans.memory import MemoryShards
from dsio.table.scans.rows import Rows


def _match_names(names: Iterable[str], paths: Collection[str], origin: str) -> dict[str, str]:
    """Map each name that is not in `paths` to the path that it matches ignoring case and outer spaces, if any."""
    names, similar, name_of = dict.fromkeys(names), defaultdict(list), dict[str, str]()
    for path in paths:
        if path not in names:
            similar[path.strip().casefold()].append(path)
    for name in names:
        if name in paths or not (matches := similar.get(name.strip().casefold())):
            continue
        path, *others = matches
        if others:
            raise OptionError(f"{name!r} of {origin} may mean {path!r} or {others[0]!r}; say which with --rename")
        if (rival := name_of.setdefault(path, name)) != name:
            raise OptionError(f"both {rival!r} and {name!r} of {origin} may mean {path!r}; say which with --rename")
    return {name: path for path, name in name_of.items()}


def _key_names(on: Any, paths: Collection[str]) -> tuple[str, ...]:
    """Return the columns that --on names, as the dataset spells them."""
    if isinstance(on, str):
        on = [on] if on in paths else [name.strip() for name in on.split(",")]
    names = list(on) if isinstance(on, Iterable) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise OptionError("a table needs --on, the name of the column of keys that it shares with the dataset")
    spellings = _match_names(names, paths, "--on")
    return tuple(dict.fromkeys(spellings.get(name, name) for name in names))


def _renamed(path: str, names: Mapping[str, str]) -> str:
    """Rename the longest prefix of a dotted path that is in `names`: `a.x` becomes `b.x` for `{"a": "b"}`."""
    column = path
    while column and column not in names:
        column = column.rpartition(".")[0]
    return names[column] + path[len(column) :] if column else path


def _explicit_nulls(
    loaded: LoadedTable, renames: list[Mapping[str, str]], paths: Collection[str], table_name: str
) -> ExplicitNulls:
    """Find the cells that set null, as opposed to changing nothing. Refuse a word like NA in an existing column."""
    if NULLS not in loaded.features:
        return ExplicitNulls(np.ones(len(loaded.values), bool))
    lists = columnar.one_array(loaded.values[NULLS]).cast(pa.list_(pa.string()))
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
                f"{table_name} has {word!r} in the column {path!r}, which may mean null or no change. "
                f"To set null there, give --null {word}. To leave the value as it is, leave the cell empty"
            )
    return ExplicitNulls(columnar.to_mask(lists.is_null()), by_path)


def _check_has_keys(table: KeyedTable, options: Options, rejected: int) -> None:
    """Raise `BadSampleError` if the rows that have values but no key exceed the limit on rejected rows."""
    rows = table.rows_without_key()
    if len(rows) and not options.max_rejected.allows(rejected + len(rows), rejected + len(table.rows)):
        raise BadSampleError(
            f"{counted(len(rows), 'row')} of {table.name} had values but no {','.join(table.on)!r}; the first is row "
            f"{rows[0] + 1}. Give each its key, or pass over such rows with --max-rejected N or P%"
        )


class _TableReader:
    """Reads one table repeatedly: first to infer its names and types, then with the types that the dataset needs."""

    def __init__(self, table: Any, options: Options, gives_values: bool, null: str | None) -> None:
        self.name = urls.public(os.fspath(table)) if is_file(table) else "the table"
        if null and (format_of(table) or ("csv" if is_file(table) else "")) != "csv":
            raise OptionError(f"--null spells null in a CSV, and {self.name} has nulls of its own")
        # Explicit nulls are not tracked for a delete, nor with `--null ""`, where every missing value sets null.
        self._options, self._null_text = options, (null or "") if gives_values and null != "" else None
        self._table, self._has_nulls = table, False
        if not is_file(table):
            self._table, self._has_nulls = in_memory(table, lists_nulls=self._null_text is not None)

    def read(self, key: Iterable[str] | None, declared: Columns) -> LoadedTable:
        """Read the `key` columns and those in --columns. Read all if `key` is None or --columns is not given."""
        columns = None
        if self._options.columns and key is not None:
            columns = list(dict.fromkeys([*key, *self._options.columns, *[NULLS] * self._has_nulls]))
        return read_table(self._table, self._options, columns, declared, self._null_text)

    def read_inferred(self, on: tuple[str, ...]) -> tuple[LoadedTable, list[str]]:
        """Return the table with inferred types, and the table's spelling of the key columns."""
        try:
            loaded = self.read(on, {})
        except OptionError:  # --columns selects the key by name, and the table may spell that name differently.
            if not self._options.columns:
                raise
            loaded = self.read(self._key_in_table(on, self.read(None, {})), {})
        return loaded, self._key_in_table(on, loaded)

    def _key_in_table(self, on: tuple[str, ...], loaded: LoadedTable) -> list[str]:
        name_of = {path: name for name, path in _match_names(loaded.features, on, self.name).items()}
        return [name_of.get(path, path) for path in on]


def keyed_table(
    table: Any, on: Any, folder: Folder, options: Options, gives_values: bool, null: str | None = None
) -> KeyedTable:
    """Load a table keyed by `on`, in the dataset's names and types. `gives_values` is false for a delete's keys."""
    stored = next((split.rows.features for split in open_dataset(folder).splits.values()), {})
    paths = dict(types.fields(stored))
    key = find_key(stored, on := _key_names(on, paths), str(folder))
    reader, format = _TableReader(table, options, gives_values, null), format_of(table)
    loaded, table_key = reader.read_inferred(on)
    for old, new in options.rename.items() if not options.columns else ():
        if new not in loaded.features:
            hint = did_you_mean(old, loaded.features)
            raise OptionError(f"--rename names {old!r}, which is no column of {reader.name}{hint}")
    # A CSV's header is often typed by hand. Other tables have exact names, unless their key shows that they do not.
    is_loose = gives_values and (format == "csv" or table_key != list(on))
    targets = paths if is_loose else key
    chosen = {*options.rename.values(), *options.features} - targets.keys()  # The user asked for these new names.
    spellings = _match_names((name for name in loaded.features if name not in chosen), targets, reader.name)
    names = {name: spellings.get(name, name) for name in loaded.features if name != NULLS}
    wanted = paths | options.features if gives_values else key
    by_table_name = {name: wanted[path] for name, path in names.items() if path in wanted}
    if declared := types_to_read(loaded.features, by_table_name, table_key, format):
        loaded = reader.read(table_key, declared)
    names = {name: spellings.get(name, name) for name in loaded.features if name != NULLS}
    values = loaded.values.select(list(names)).rename_columns(list(names.values()))
    features = {path: loaded.features[name] for name, path in names.items()}
    if format in ("csv", "json") or is_data_frame(table):
        values, features = with_integers(values, features, wanted)
    nulls = ExplicitNulls(np.zeros(len(values), bool))
    if gives_values:
        nulls = _explicit_nulls(loaded, [options.rename, spellings], paths.keys() - set(on), reader.name)
    keyed = KeyedTable(reader.name, Rows.all(MemoryShards(values, features)), on, nulls, loaded.warnings)
    if gives_values:
        _check_has_keys(keyed, options, loaded.rejected)
        if format == "csv":
            check_class_cells(values.drop_columns(keyed.key_columns(features)), wanted, reader.name)
    return keyed
