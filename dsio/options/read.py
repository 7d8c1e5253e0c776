"""Declares the options that say how the files of a source are read."""

import codecs
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypedDict

from dsio.errors import OptionError
from dsio.options.declaration import OptionGroup, Trait, dashed, option
from dsio.options.parsers import ANYTHING, COUNT, SWITCH, TEXT, Parser, as_list, column_names, one_of, resolve_path

Pairs = tuple[tuple[str, str], ...]
_Location = str | os.PathLike[str]
_Locations = _Location | Sequence[_Location] | Mapping[Any, _Location | Sequence[_Location]]

DEFAULT_SPLIT = "train"
# A split is a folder at the top of a dataset or an export, beside these files. Some disks ignore letter case.
_RESERVED_NAMES = ("readme.md", "state.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "media")
_PAIR_FORMS = {"metadata": "[SPLIT=]FILE", "media_root": "DIR or OLD=NEW", "pair": "COLUMN=FOLDER,COLUMN=FOLDER"}


def check_split_name(name: object) -> str:
    """Return a split's name as text. Raise `OptionError` if Hugging Face forbids it or a dataset's files reserve it."""
    if not re.fullmatch(r"\w+(\.\w+)*", str(name)):
        raise OptionError(f"{name!r} cannot name a split: use letters, digits, underscores and dots")
    if str(name).casefold() in _RESERVED_NAMES:
        raise OptionError(
            f"{name!r} cannot name a split, since a dataset keeps a file or folder of that name; give another --split"
        )
    return str(name)


def _split_pair(name: str, text: str) -> tuple[str, str]:
    """Split a value of the option `name` at its first `=`. Return `("", text)` if it is a plain path or URL."""
    left, equals, right = text.partition("=")
    is_one_path = not re.fullmatch(r"[\w.]+", left) if name == "metadata" else "?" in left
    return ("", text) if not equals or is_one_path or (name != "pair" and os.path.exists(text)) else (left, right)


def _pairs(name: str, value: Any) -> Pairs:
    """Parse the `LEFT=RIGHT` texts, or the dict, that the option `name` was given."""
    given = value.split(",") if name == "pair" and isinstance(value, str) else value
    try:
        if isinstance(given, Mapping):
            pairs = [(os.fspath(left), os.fspath(path)) for left, right in given.items() for path in as_list(right)]
        else:
            pairs = [_split_pair(name, os.fspath(item).strip()) for item in as_list(given)]
    except TypeError:
        pairs = [("", "")]
    columns = {left for left, _ in pairs if left}
    if not all(right for _, right in pairs) or (name == "pair" and len(columns) < len(pairs)):
        raise OptionError(f"{dashed(name)} takes {_PAIR_FORMS[name]}, not {value!r}")
    return tuple(pairs)


def pairs_as_text(pairs: Sequence[tuple[str, str]]) -> list[str]:
    return [f"{left}={right}" if left else right for left, right in pairs]


def _metadata(value: Any) -> Pairs:
    return tuple((split and check_split_name(split), file) for split, file in _pairs("metadata", value))


def _resolve_metadata(value: Any, folder: Path) -> list[str]:
    """Make the `metadata` paths that exist under the job file's folder absolute. The others may be in the source."""
    pairs = _pairs("metadata", value)
    resolved = [(split, resolve_path(file, folder) if (folder / file).exists() else file) for split, file in pairs]
    return pairs_as_text(resolved)


def _media_roots(value: Any) -> Pairs:
    from dsio.storage import urls

    return tuple((old, urls.absolute(new)) for old, new in _pairs("media_root", value))


def _resolve_media_roots(value: Any, folder: Path) -> list[str]:
    return pairs_as_text([(old, resolve_path(new, folder)) for old, new in _pairs("media_root", value)])


def _file_columns(value: Any) -> str | tuple[str, ...] | None:
    names = column_names(as_list(value))
    return names[0] if names and len(names) == 1 else names


def _delimiter(value: Any) -> str | None:
    character = {"\\t": "\t", "tab": "\t"}.get(str(value), value)
    is_one_character = isinstance(character, str) and len(character) == 1 and character.isascii()
    return character if is_one_character and character not in '"\r\n' else None


def _encoding(value: Any) -> str | None:
    try:
        "".encode(value)
    except (LookupError, TypeError):
        return None
    return codecs.lookup(value).name


@dataclass(frozen=True, kw_only=True)
class ReadOptions(OptionGroup):
    """Tells a source how to read its files. Job ids depend on the order of the fields, so add new ones last."""

    topic = "Reading the source"
    traits = Trait.READING

    # The API checks `kind`, because the registry of sources is in a higher layer.
    kind: str = option(ANYTHING, "KIND", "Read the source as this kind. By default, dsio detects it.", default="auto")
    split: str | None = option(Parser(check_split_name), "NAME", "Put all rows in this split.", Trait.IN_RECIPE)
    drop_labels: bool = option(SWITCH, None, "Do not make labels from folder names.")
    key_at: str | None = option(
        one_of(["first-dot", "last-dot"]),
        "first-dot|last-dot",
        "End a tar member's sample key at this dot in its name. By default, dsio uses the first and checks the result.",
    )
    file_column: str | tuple[str, ...] | None = option(
        Parser(_file_columns, "column names", merge_flags=list, to_recipe=as_list),
        "NAME",
        "Read the paths of media files from this column of the table. The default is file_name.",
    )
    encoding: str | None = option(
        Parser(_encoding, "a text encoding such as utf-8 or cp1252"),
        "NAME",
        "Decode text tables and captions with this encoding. By default, dsio detects UTF-8, UTF-16 and cp1252.",
    )
    metadata: Pairs = option(
        Parser(_metadata, merge_flags=list, to_recipe=pairs_as_text, resolve_paths=_resolve_metadata),
        "[SPLIT=]FILE",
        "Take the rows from this table, which names and describes the media files.",
        default=(),
    )
    media_root: Pairs = option(
        Parser(_media_roots, merge_flags=list, to_recipe=pairs_as_text, resolve_paths=_resolve_media_roots),
        "DIR|OLD=NEW",
        "Resolve a table's media paths against DIR, or replace their prefix OLD with NEW.",
        default=(),
    )
    delimiter: str | None = option(
        Parser(_delimiter, "one character, or tab"),
        "CHARACTER",
        "Split a text table at this character. By default, dsio detects a comma, semicolon, tab or |.",
    )
    header: tuple[str, ...] | None = option(
        Parser(column_names, "column names", merge_flags=",".join),
        "A,B",
        "Use these column names for a text table that has no header row.",
    )
    quotes: str | None = option(
        one_of(["csv", "none"]), "csv|none", "Read a text table's quotes as CSV quoting, or as plain text."
    )
    pair: Pairs = option(
        Parser(partial(_pairs, "pair"), merge_flags=",".join, to_recipe=pairs_as_text),
        "COLUMN=FOLDER,…",
        "Join the files with the same name in these folders into one row, as in image=images,mask=masks.",
        default=(),
    )
    label_depth: int | None = option(COUNT, "N", "Take the label from the Nth folder below the split.")
    config: str | None = option(TEXT, "NAME", "Read this configuration of a Hugging Face repository.")

    @property
    def file_columns(self) -> tuple[str, ...]:
        return (self.file_column,) if isinstance(self.file_column, str) else self.file_column or ()

    def non_default(self) -> dict[str, Any]:
        """Return the non-default options by name. Using `!=` instead of `is not` could change stored job ids."""
        defaults = ReadOptions()
        values = {field.name: getattr(self, field.name) for field in fields(defaults)}
        return {name: value for name, value in values.items() if value is not getattr(defaults, name)}


class TableArguments(TypedDict, total=False):
    """Declares the keyword arguments for reading a table, which `update` and `delete` take too."""

    file_column: str | Sequence[str] | None
    encoding: str | None
    media_root: _Locations | None
    delimiter: str | None
    header: str | Sequence[str] | None
    quotes: Literal["csv", "none"] | None


class ReadArguments(TableArguments, total=False):
    """Declares the keyword arguments of `ReadOptions`, except `split`, whose meaning depends on the function."""

    kind: str | None
    drop_labels: bool | None
    key_at: Literal["first-dot", "last-dot"] | None
    metadata: _Locations | None
    pair: _Locations | None
    label_depth: int | None
    config: str | None
