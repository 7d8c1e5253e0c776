"""Matches the rows of a user's table to a dataset's rows by key. Each worker keeps the whole table in memory."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.errors import OptionError, SourceError, did_you_mean
from dsio.filters.tree import Ranges
from dsio.ops.edit.patch import differing
from dsio.schema import columnar, types
from dsio.schema.columnar import Ints, Mask
from dsio.schema.types import ClassLabel, Columns, Feature, File, Value
from dsio.sizes import counted
from dsio.storage.checksums import HashingUpload, digest
from dsio.table.scans.rows import Arrays, Rows
from dsio.values import hashing

Key: TypeAlias = str | tuple[str, ...]  # a compound key has one text for each of its columns

_EXAMPLES = 3
_PADDED_NUMBER = re.compile(r"0*(\d+)(?:\.0+)?")


def _as_texts(column: pa.Array, feature: Feature) -> list[str | None]:
    """Return the values as text, so that 7 in a CSV file matches the key "7". Media is represented by its path."""
    if isinstance(feature, File):
        column, feature = column.flatten()[1], types.STRING
    values = hashing.plain_values(column, feature, str)
    return [value if isinstance(value, str | None) else str(hashing.comparable(value)) for value in values]


def _examples(keys: Iterable[Any]) -> str:
    return ", ".join(f"{key!r:.80}" for key in islice(keys, _EXAMPLES))


def without_padding(key: Key) -> Key:
    """Return the key without the spaces around it, and a whole number without its leading zeros and its `.0`."""
    if isinstance(key, tuple):
        return tuple(str(without_padding(part)) for part in key)
    number = _PADDED_NUMBER.fullmatch(key := key.strip())
    return number[1] if number else key


def columns_containing(paths: Iterable[str], names: Collection[str]) -> list[str]:
    """Return the columns among `names` that the dotted `paths` refer to: `a.b` itself if it exists, or else `a`."""
    found = []
    for path in paths:
        found += [path] if path in names else [path[: dot.start()] for dot in re.finditer(r"\.", path)]
    return [name for name in dict.fromkeys(found) if name in names]


def find_key(features: Columns, on: Sequence[str], whose: str, otherwise: str = "") -> Columns:
    """Return the type of each key column or dotted field in `on`. Raise if one is missing or is not a scalar."""
    paths = dict(types.fields(features)) | features
    for name in on:
        if name not in paths:
            advice = did_you_mean(name, paths) or f"; it has {', '.join(list(features)[:10])}{otherwise}"
            raise OptionError(f"--on names {name!r}, which is no column of {whose}{advice}")
        if not isinstance(paths[name], Value | ClassLabel | File | types.Json):
            found = types.describe(paths[name])
            raise OptionError(f"--on needs a column of plain values, and {name!r} of {whose} is {found}")
    return {name: paths[name] for name in on}


@dataclass(frozen=True)
class ExplicitNulls:
    """Marks the nulls of a table that mean "set to null" rather than "not given". Each mask covers all its rows."""

    everywhere: Mask  # rows from a format that cannot omit a value, such as Parquet
    by_path: dict[str, Mask] = field(default_factory=dict)


@dataclass(frozen=True)
class KeyedTable:
    """Indexes the user's table for an update or delete by key. `on` names the key columns, here and in the dataset."""

    name: str
    rows: Rows
    on: tuple[str, ...]
    nulls: ExplicitNulls
    warnings: list[str]  # from reading the table

    def __post_init__(self) -> None:
        advice = ". --rename OLD=NEW or --header A,B gives its columns other names"
        find_key(self.rows.features, self.on, self.name, advice)

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self.name, "rows": self.rows, "on": self.on, "nulls": self.nulls, "warnings": []}

    def key_columns(self, names: Collection[str]) -> list[str]:
        return columns_containing(self.on, names)

    def keys_of(self, chunk: Arrays, features: Columns) -> Sequence[Key | None]:
        """Return each row's key as text, or as a tuple of texts for a compound key. It is None if any part is null."""
        parts = []
        for path in self.on:
            found = columnar.find_field(chunk, features, path)
            assert found
            parts.append(_as_texts(*found))
        return parts[0] if len(parts) == 1 else [None if None in key else key for key in zip(*parts, strict=True)]

    @cached_property
    def _keys(self) -> list[Key | None]:
        rows = self.rows.with_columns(self.key_columns(self.rows.names))
        return [key for chunk in rows.chunks() for key in self.keys_of(chunk, rows.features)]

    @cached_property
    def first_rows(self) -> dict[Key | None, int]:
        numbers = range(len(self._keys))
        return {key: row for key, row in zip(reversed(self._keys), reversed(numbers), strict=True) if key is not None}

    @cached_property
    def checksum(self) -> str:
        sink = HashingUpload(None)
        for chunk in self.rows.chunks():
            sink.write(memoryview(pa.record_batch(chunk).serialize()))
        for path, mask in self.nulls.by_path.items():
            sink.write(memoryview(path.encode() + mask.tobytes()))
        if self.nulls.everywhere.any():
            sink.write(memoryview(self.nulls.everywhere.tobytes()))
        return digest([sink.checksum, ",".join(self.on), self.rows.names])

    def match(self, chunk: Arrays, features: Columns) -> Ints:
        """Return, for each of the dataset's rows, the first row of the table with its key; -1 where there is none."""
        return np.array([self.first_rows.get(key, -1) for key in self.keys_of(chunk, features)], np.int64)

    def is_given(self, rows: Ints, path: str, values: pa.Array) -> Mask:
        """Mark which `values` of the field `path` in `rows` to write: non-null or explicitly null, and never a key."""
        if path in self.on:
            return np.zeros(len(rows), bool)
        is_set: Mask = columnar.to_mask(values.is_valid()) | self.nulls.everywhere[rows]
        return is_set | self.nulls.by_path[path][rows] if path in self.nulls.by_path else is_set

    @cached_property
    def _sorted_keys(self) -> dict[tuple[str, type], Any]:
        found: dict[tuple[str, type], Any] = {}
        for number, path in enumerate(self.on):
            texts = sorted(key[number] if isinstance(key, tuple) else str(key) for key in self.first_rows)
            whole = pa.array(texts, pa.string())
            integers = whole.filter(pc.match_substring_regex(whole, r"^-?\d+$")).to_pylist()
            found |= {(path, str): texts, (path, int): sorted(map(int, integers))}
        return found

    def may_match(self, ranges: Ranges, key_features: Columns) -> bool:
        """Return whether a fragment with these min/max statistics may contain any key of the table."""
        for path in self.on:
            if path in ranges and not isinstance(key_features[path], ClassLabel):
                lowest, highest = ranges[path]
                keys = self._sorted_keys.get((path, type(lowest)))
                if keys is not None and bisect_left(keys, lowest) >= bisect_right(keys, highest):
                    return False
        return True

    def _repeats(self) -> list[int]:
        return [row for row, key in enumerate(self._keys) if key is not None and self.first_rows[key] != row]

    def check_is_unambiguous(self) -> None:
        """Refuse a key that occurs twice with different values. An exact repeat of a row is harmless."""
        if not (repeats := self._repeats()):
            return
        again = np.array(repeats, np.int64)
        firsts = np.array([self.first_rows[self._keys[row]] for row in repeats], np.int64)
        differs = np.zeros(len(repeats), bool)
        later, earlier = (self.rows.select(rows).table() for rows in (again, firsts))
        for name, feature in self.rows.features.items():
            differs |= differing(columnar.one_array(later[name]), feature, columnar.one_array(earlier[name]), feature)
        for mask in self.nulls.by_path.values():
            differs |= mask[again] != mask[firsts]
        if keys := dict.fromkeys(self._keys[row] for row in again[differs]):
            raise SourceError(
                f"{self.name} has {counted(len(keys), 'key')} more than once with other values, such as "
                f"{_examples(keys)}. Keep one row for each, or name more columns in --on"
            )

    def rows_without_key(self) -> Ints:
        """Return the numbers of the rows whose key is null, except for completely empty rows."""
        rows = np.array([row for row, key in enumerate(self._keys) if key is None], np.int64)
        has_value = np.zeros(len(rows), bool)
        for column in self.rows.select(rows).table().columns if len(rows) else ():
            has_value |= columnar.to_mask(column.is_valid())
        with_values: Ints = rows[has_value]
        return with_values

    def _match_counts(self, matched: Iterable[int]) -> Ints:
        return np.bincount(np.fromiter(matched, np.int64), minlength=len(self._keys))

    def unmatched(self, matched: Iterable[int]) -> list[Key]:
        """Return the keys that matched no dataset row. `matched` has the numbers of the table rows that did match."""
        match_counts = self._match_counts(matched)
        return [key for key, row in self.first_rows.items() if key is not None and not match_counts[row]][::-1]

    def check_matches_once(self, matched: Iterable[int]) -> None:
        """Raise if a key matched several dataset rows, that is, if a table row occurs twice in `matched`."""
        if shared := [self._keys[row] for row in np.flatnonzero(self._match_counts(matched) > 1).tolist()]:
            raise SourceError(
                f"{counted(len(shared), 'key')} of {self.name} matched several rows each, such as {_examples(shared)}, "
                "so nothing is changed. To update all of those rows, give --all-matches. To tell them apart, name more "
                "columns in --on, or give --where or --split"
            )

    def summarize(
        self, matched: list[int], examples: Rows, expects_several: bool = False
    ) -> tuple[dict[str, int], list[str]]:
        """Return the report's counts and warnings about the keys. `examples` are some rows of the dataset."""
        match_counts, unmatched = self._match_counts(matched), self.unmatched(matched)
        shared = [] if expects_several else [self._keys[row] for row in np.flatnonzero(match_counts > 1).tolist()]
        problems: dict[str, Collection[Key | None]] = {
            "matched no row": unmatched,
            "came more than once in the table": {self._keys[row]: None for row in self._repeats()},
            "matched several rows each": shared,
        }
        warnings = [
            f"{counted(len(keys), 'key')} of {self.name} {problem}, such as {_examples(keys)}"
            for problem, keys in problems.items()
            if keys
        ]
        if len(examples) and not matched:
            first = examples.with_columns(self.key_columns(examples.names)).row(0)
            warnings.append(f"the dataset's keys are like {_examples(self.keys_of(first, examples.features))}")
        if empty := self._keys.count(None):
            warnings.append(f"{counted(empty, 'row')} of {self.name} had no key")
        counts = {"keys": len(self.first_rows), "matched": len(set(matched)), "unmatched": len(unmatched)}
        return counts, warnings + self.warnings
