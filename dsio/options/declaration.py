"""Defines how an option is declared, and the parsers that several groups share."""

import dataclasses
import enum
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from dsio.errors import OptionError


class Trait(enum.Flag):
    """Says how recipes and commit records treat an option."""

    NONE = 0
    IN_RECIPE = enum.auto()  # It shapes the output, so the dataset's recipe stores it.
    INHERITED = enum.auto()  # An append takes it from the recipe. Implies IN_RECIPE.
    READING = enum.auto()  # An append takes it from the recipe only for the same source. Implies IN_RECIPE.
    PERMANENT = enum.auto()  # An append that first gives it adds it to the recipe.
    SET_BY_SAVE = enum.auto()  # Saving a dataset onto its own path replaces the recipe's value.
    SECRET = enum.auto()  # It may contain credentials, so it is never stored or shown.


@dataclass(frozen=True)
class Parser:
    """Reads one type of value from a keyword argument, a flag or a job file."""

    parse: Callable[[Any], Any]  # Returns None for a wrong value, or raises an OptionError of its own.
    expected: str = ""  # Completes the error message "--flag takes ...".
    flag_type: type = str
    merge_flags: Callable[[list[str]], Any] | None = None  # Makes the flag repeatable, and combines its values.
    to_recipe: Callable[[Any], Any] = lambda value: list(value) if isinstance(value, tuple) else value
    resolve_paths: Callable[[Any, Path], Any] = lambda value, folder: value  # Is given the job file's folder.


@dataclass(frozen=True)
class Option:
    """Describes one option. Its name and topic come from the field and the group that declare it."""

    name: str
    topic: str
    parser: Parser
    metavar: str | None
    help: str
    traits: Trait
    own_flag: str | None
    step: str | None

    @property
    def flag(self) -> str:
        """Return the option's flag on the command line."""
        return self.own_flag or dashed(self.name)

    def parse(self, value: Any) -> Any:
        """Return the checked value in its standard form, or raise `OptionError`."""
        if (parsed := self.parser.parse(value)) is None:
            shown = "" if Trait.SECRET in self.traits else f", not {value!r}"
            raise OptionError(f"{dashed(self.name)} takes {self.parser.expected}{shown}")
        return parsed


def option(
    parser: Parser,
    metavar: str | None,
    help: str,
    traits: Trait | None = None,
    *,
    default: Any = None,
    flag: str | None = None,
    step: str | None = None,
) -> Any:
    """Declare an option as a field of an `OptionGroup`.

    Args:
        parser: Checks and converts the given value.
        metavar: The placeholder for the value in `--help`, or None for a switch.
        help: Whole sentences for `--help` and the reference, which name the default where that is not obvious.
        traits: How recipes and commit records treat the option, if that differs from the rest of its group.
        default: The default value, or a function that returns it. A switch is off unless this is True.
        flag: The flag, if it is not the field's name with dashes.
        step: The built-in step that the option turns on, as `module:Class`.
    """
    default = bool(default) if parser is SWITCH else default
    declared = {"parser": parser, "metavar": metavar, "help": help, "traits": traits, "own_flag": flag, "step": step}
    factory = default if callable(default) else lambda: default
    return dataclasses.field(default_factory=factory, repr=not (traits and Trait.SECRET in traits), metadata=declared)


@dataclass(frozen=True, kw_only=True)
class OptionGroup:
    """Contains the parsed options of one topic."""

    topic: ClassVar[str]  # the heading in `--help`
    traits: ClassVar[Trait] = Trait.NONE  # for the options that declare none of their own

    @classmethod
    def declarations(cls) -> Iterator[Option]:
        """Yield the group's options in the order of their fields."""
        for field in dataclasses.fields(cls):
            traits = cls.traits if field.metadata["traits"] is None else field.metadata["traits"]
            traits |= Trait.IN_RECIPE if traits & (Trait.INHERITED | Trait.READING) else Trait.NONE
            yield Option(field.name, cls.topic, **{**field.metadata, "traits": traits})

    def check(self) -> None:
        """Raise `OptionError` if options of this group contradict each other."""


def dashed(name: str) -> str:
    """Return `--shard-size` for `shard_size`."""
    return f"--{name.replace('_', '-')}"


def as_list(value: Any) -> list[Any]:
    """Return the items of a list or tuple, or any other value as the only item."""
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
    """Return the absolute path or URL of a location that a job file in `folder` names."""
    from dsio.storage import urls

    return urls.absolute(location if "://" in location else folder / os.path.expanduser(location))


def accepting(is_valid: Callable[[Any], bool], expected: str, flag_type: type = str) -> Parser:
    """Return a parser that passes valid values through unchanged."""
    return Parser(lambda value: value if is_valid(value) else None, expected, flag_type)


def one_of(choices: Collection[str]) -> Parser:
    """Return a parser that accepts only these words."""
    return accepting(lambda value: isinstance(value, str) and value in choices, " or ".join(choices))


def is_number(value: Any) -> bool:
    """Return whether the value is a finite int or float that is not negative."""
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < float("inf")


ANYTHING = Parser(lambda value: value)
SWITCH = accepting(lambda value: isinstance(value, bool), "true or false", bool)
TEXT = accepting(lambda value: isinstance(value, str), "text")
COUNT = accepting(lambda value: isinstance(value, int) and value > 0, "a positive number", int)
POSITIVE = accepting(lambda value: is_number(value) and value > 0, "a positive number", float)
