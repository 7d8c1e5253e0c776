"""Defines how an option is declared."""

import dataclasses
import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from dsio.errors import OptionError
from dsio.options.parsers import SWITCH, Parser


class Trait(enum.Flag):
    """Says how recipes and commit records treat an option."""

    NONE = 0
    IN_RECIPE = enum.auto()  # It shapes the output, so the dataset's recipe stores it.
    INHERITED = enum.auto()  # An append takes it from the recipe. Implies IN_RECIPE.
    READING = enum.auto()  # An append takes it from the recipe only for the same source. Implies IN_RECIPE.
    PERMANENT = enum.auto()  # If an append gives it and the recipe lacks it, the recipe gains it.
    SET_BY_SAVE = enum.auto()  # Giving it when a dataset is saved onto its own path updates the recipe.
    SECRET = enum.auto()  # It may contain credentials, so it is never stored or shown.


@dataclass(frozen=True)
class Option:
    """Describes one option. Its name and topic come from the field and the group that declare it."""

    name: str
    topic: str
    parser: Parser
    metavar: str | None
    help: str
    traits: Trait
    flag: str
    step: str | None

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
    declared = {"parser": parser, "metavar": metavar, "help": help, "traits": traits, "flag": flag, "step": step}
    factory = default if callable(default) else lambda: default
    return dataclasses.field(default_factory=factory, repr=not (traits and Trait.SECRET in traits), metadata=declared)


@dataclass(frozen=True, kw_only=True)
class OptionGroup:
    """Is the base of the dataclasses that declare related options as fields. An instance has their parsed values."""

    topic: ClassVar[str]  # the heading in `--help`
    traits: ClassVar[Trait] = Trait.NONE  # for the options that declare none of their own

    @classmethod
    def declarations(cls) -> Iterator[Option]:
        """Yield the group's options in the order of their fields."""
        for field in dataclasses.fields(cls):
            traits = cls.traits if field.metadata["traits"] is None else field.metadata["traits"]
            traits |= Trait.IN_RECIPE if traits & (Trait.INHERITED | Trait.READING) else Trait.NONE
            flag = field.metadata["flag"] or dashed(field.name)
            yield Option(field.name, cls.topic, **{**field.metadata, "traits": traits, "flag": flag})

    def check(self) -> None:
        """Raise `OptionError` if options of this group contradict each other."""


def dashed(name: str) -> str:
    return f"--{name.replace('_', '-')}"
