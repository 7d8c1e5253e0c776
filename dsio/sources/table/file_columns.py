"""The metadata columns that name files, and the media columns that they become."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from dsio.errors import SourceError
from dsio.features import columnar
from dsio.features.columnar import Ints
from dsio.features.decode import UNDECODED, decoder
from dsio.features.media.kinds import column_name, kind_of
from dsio.features.types import NULL, STRING, Columns, Feature, File, List, Video
from dsio.sources.batch import Batch
from dsio.sources.columns import ColumnBuilder

_FILE_COLUMN = re.compile(r"(?:(.+)[_ ])?file[_ ]name(s)?", re.IGNORECASE)
_QUOTED = re.compile("'([^']*)'|\"([^\"]*)\"")  # pandas writes a list as Python prints it

# Takes a file column's path in the metadata, its names, and the row of each. Gives the media values and their kind.
Locate = Callable[[str, pa.Array, Ints], tuple[pa.Array, File]]


def no_file_column(url: str, what_it_has: str, file_columns: "FileColumns") -> SourceError:
    wanted = " or ".join(file_columns.own) or "file_name, file_names or *_file_name(s)"
    return SourceError(
        f"{url} has no column {wanted}: {what_it_has}. Name the column of paths with --file-column; "
        "if there is no header, name all columns with --header"
    )


def kinds_among(names: Iterable[str]) -> set[File]:
    return {kind_of(name.strip()) or File() for name in names}


@dataclass(frozen=True)
class ColumnKinds:
    """The kinds of the files that one column names."""

    by_name: set[File] = field(default_factory=set)
    by_content: set[File] = field(default_factory=set)

    def __or__(self, other: "ColumnKinds") -> "ColumnKinds":
        return ColumnKinds(self.by_name | other.by_name, self.by_content | other.by_content)

    @property
    def known(self) -> set[File]:
        """A few files without a picture leave a column of videos as it is."""
        return (self.by_name if Video() in self.by_content or not self.by_content else self.by_content) - {File()}

    def one(self, default: File) -> File:
        """Names without a known extension go with the others. Files of several kinds are just files."""
        if len(self.known) == 1:
            return next(iter(self.known))
        return File() if self.by_name else default


def _as_list(value: Any) -> list[str | None] | None:
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError):
            return _as_list(list(json.loads(value)))
        return [single or double for single, double in _QUOTED.findall(value)] or [value]
    items = value if isinstance(value, list) else [value]
    return None if value is None else [None if item is None else str(item) for item in items]


def _as_names(column: pa.Array, feature: Feature, is_plural: bool) -> pa.Array:
    """Text or lists of text, whatever the metadata held."""
    is_list = is_plural or isinstance(feature, List)
    wanted = pa.list_(pa.string()) if is_list else pa.string()
    if feature in ((NULL, List(NULL), List(STRING)) if is_list else (NULL, STRING)):
        return column.cast(wanted)
    values = decoder(feature, UNDECODED)(column)
    return pa.array([_as_list(value) if is_list else None if value is None else str(value) for value in values], wanted)


class FileColumns:
    """`own` has the columns that are named as such, each with its new name, or "" for that of its kind of media.

    With `by_name`, those that are called like `file_name` count too.
    """

    def __init__(self, builder: ColumnBuilder, own: Mapping[str, str], by_name: bool = True) -> None:
        self._builder, self.own, self._by_name = builder, own, by_name
        self._own_folded = {name.strip().lower(): new for name, new in own.items()}
        self.are_expected = by_name or bool(own)

    @staticmethod
    def none(builder: ColumnBuilder) -> "FileColumns":
        return FileColumns(builder, {}, by_name=False)

    def _parts(self, name: str) -> tuple[str | None, bool] | None:
        """The name that a file column gets, unless its kind gives that, and whether it is plural."""
        if name.strip().lower() in self._own_folded:
            return self._own_folded[name.strip().lower()] or None, False
        match = _FILE_COLUMN.fullmatch(name.strip()) if self._by_name else None
        if not match or (self.own and not match[1]) or self._builder.declared(name) in (STRING, List(STRING)):
            return None
        if match[1] and " " in name.strip()[match.end(1) :]:  # "Original File Name" is a text in words
            return None
        return match[1], bool(match[2])

    def names_files(self, name: str) -> bool:
        return self._parts(name) is not None

    def spelling(self, name: str) -> str:
        """`File_Name` is `file_name`, so that files which spell it differently agree."""
        match = (
            _FILE_COLUMN.fullmatch(name) if self.names_files(name) and name.lower() not in self._own_folded else None
        )
        kept = max(0, match.end(1)) if match else len(name)
        return name[:kept] + name[kept:].lower().replace(" ", "_")

    def wanted(self, name: str) -> bool:
        """A bare file column is always read: it may give rows their splits."""
        parts = self._parts(name)
        return self._builder.wants(name) or (parts is not None and (not parts[0] or self._builder.wants(parts[0])))

    def among(self, features: Columns) -> list[str]:
        """The columns that name files, or have fields that do."""

        def has_files(feature: Feature) -> bool:
            if isinstance(feature, List):
                return has_files(feature.feature)
            return isinstance(feature, dict) and bool(self.among(feature))

        return [name for name, feature in features.items() if self.names_files(name) or has_files(feature)]

    def exist(self, features: Columns) -> bool:
        """As far as can be told: `--columns` may have left them unread."""
        return bool(self.among(features) or self._builder.pushdown.columns)

    def may_become(self, path: str, kind: Any) -> set[str]:
        """The names that the column with this file column in it can get."""
        prefix, _ = self._parts(path) or (None, False)
        return {path, path.partition(".")[0], *([prefix] if prefix else [column_name(kind), column_name(kind) + "s"])}

    def to_media(self, batch: Batch, locate: Locate) -> Batch:
        columns, features = self._fields(batch.columns, batch.features, np.arange(len(batch)), "", locate)
        return replace(batch, columns=columns, features=features)

    def _fields(
        self, columns: dict[str, pa.Array], features: Columns, rows: Ints, prefix: str, locate: Locate
    ) -> tuple[dict[str, pa.Array], Columns]:
        new_columns: dict[str, pa.Array] = {}
        new_features: Columns = {}
        having_files = self.among(features)
        for name, column in columns.items():
            feature = features[name]
            if parts := self._parts(name):
                column, feature = self._located(_as_names(column, feature, parts[1]), rows, prefix + name, locate)
                kind = feature.feature if isinstance(feature, List) else feature
                assert isinstance(kind, File)
                new_name = parts[0] or column_name(kind) + ("s" if isinstance(feature, List) else "")
                is_asked_for = not prefix and name in (
                    *self._builder.pushdown.rename,
                    *(self._builder.pushdown.columns or ()),
                )
                if not is_asked_for and new_name not in features and new_name not in new_features:
                    name = new_name  # else it keeps its own, and no column is lost
            elif name in having_files:
                column, feature = self._nested(column, feature, rows, f"{prefix}{name}.", locate)
            new_columns[name], new_features[name] = column, feature
        return new_columns, new_features

    def _nested(
        self, column: pa.Array, feature: Feature, rows: Ints, prefix: str, locate: Locate
    ) -> tuple[pa.Array, Feature]:
        if isinstance(feature, List):
            items, inner = self._nested(
                column.flatten(), feature.feature, rows.repeat(columnar.list_lengths(column)), prefix, locate
            )
            return columnar.with_items(column, items), List(inner, feature.length)
        assert isinstance(feature, dict)
        fields, features = self._fields(columnar.fields_of(column), feature, rows, prefix, locate)
        return columnar.make_structs(fields, columnar.null_mask(column)), features

    def _located(self, names: pa.Array, rows: Ints, path: str, locate: Locate) -> tuple[pa.Array, Feature]:
        if not pa.types.is_list(names.type):
            return locate(path, names, rows)
        items, kind = locate(path, names.flatten(), rows.repeat(columnar.list_lengths(names)))
        return columnar.with_items(names, items), List(kind)
