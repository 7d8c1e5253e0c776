"""Defines `Parser`, and the parsers that several groups of options share."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsio.errors import OptionError


@dataclass(frozen=True)
class Parser:
    """Says how an option's value is validated, given as a flag, stored in a recipe and resolved in a job file."""

    parse: Callable[[Any], Any]  # Returns None for a wrong value, or raises an OptionError of its own.
    expected: str = ""  # Completes the error message "--flag takes ...".
    flag_type: type = str
    merge_flags: Callable[[list[str]], Any] | None = None  # Makes the flag repeatable, and combines its values.
    to_recipe: Callable[[Any], Any] = lambda value: list(value) if isinstance(value, tuple) else value
    resolve_paths: Callable[[Any, Path], Any] = lambda value, folder: value  # Makes a job file's paths absolute.


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def column_names(value: Any) -> tuple[str, ...] | None:
    """Return the names in a list or in comma-separated text, or None if any is empty or not text."""
    names = [part.strip() for part in value.split(",")] if isinstance(value, str) else as_list(value)
    return tuple(names) if names and all(isinstance(name, str) and name for name in names) else None


def name_value_pairs(flag: str, texts: list[str]) -> dict[str, str]:
    """Return `NAME=VALUE` texts as a dict. The error does not quote the text, which may be a secret."""
    if not all(text.find("=") > 0 for text in texts):
        raise OptionError(f"{flag} takes NAME=VALUE")
    return dict(text.split("=", 1) for text in texts)


def resolve_path(location: str, folder: Path) -> str:
    """Make a path from a job file absolute, relative to the file's `folder`. A URL is not resolved against it."""
    from dsio.storage import urls

    return urls.absolute(location if "://" in location else folder / os.path.expanduser(location))


def accepting(is_valid: Callable[[Any], bool], expected: str, flag_type: type = str) -> Parser:
    """Return a parser that accepts a value unchanged if `is_valid`. `expected` describes valid values in the error."""
    return Parser(lambda value: value if is_valid(value) else None, expected, flag_type)


def one_of(choices: Collection[str]) -> Parser:
    return accepting(lambda value: isinstance(value, str) and value in choices, " or ".join(choices))


def is_number(value: Any) -> bool:
    """Return whether the value is a finite int or float that is not negative."""
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < float("inf")


ANYTHING = Parser(lambda value: value)
SWITCH = accepting(lambda value: isinstance(value, bool), "true or false", bool)
TEXT = accepting(lambda value: isinstance(value, str), "text")
COUNT = accepting(lambda value: isinstance(value, int) and value > 0, "a positive number", int)
POSITIVE = accepting(lambda value: is_number(value) and value > 0, "a positive number", float)
