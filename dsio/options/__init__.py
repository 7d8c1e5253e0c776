"""Declares every option once, in one group for each topic.

Flags, job files, recipes, inheritance on append and the reference all follow from these declarations. `dsio --help`
imports this package, so a parser that needs numpy, pyarrow or fsspec imports them inside its function.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from dsio.errors import OptionError, did_you_mean
from dsio.options.arrange import ArrangeOptions
from dsio.options.declaration import OptionGroup, Trait
from dsio.options.engine import EngineOptions
from dsio.options.map import MapOptions
from dsio.options.media import MediaOptions
from dsio.options.read import ReadOptions
from dsio.options.select import SelectOptions
from dsio.options.write import WriteOptions

Group = TypeVar("Group", bound=OptionGroup)


@dataclass(frozen=True, kw_only=True)
class Options(ReadOptions, SelectOptions, MediaOptions, ArrangeOptions, WriteOptions, MapOptions, EngineOptions):
    """Contains the parsed options of all groups. `--help` lists the groups in the order of the base classes."""

    given: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)  # the values before parsing

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        """Check and convert keyword arguments, flags or the keys of a job file. None stands for the default."""
        for name in given.keys() - OPTIONS.keys():
            raise OptionError(f"unknown option {name!r}{did_you_mean(name, OPTIONS)}")
        given = {name: value for name, value in given.items() if value is not None}
        options = cls(**{name: OPTIONS[name].parse(value) for name, value in given.items()}, given=given)
        for group in GROUPS:
            group.check(options)
        if options.gpus and options.engine == "local":
            raise OptionError("only Ray hands out GPUs, so --gpus does not go with --engine local")
        # `features` may use a column's old name or its new one.
        new_names = {old: new for old, new in options.rename.items() if old not in options.rename.values()}
        declared = {new_names.get(name, name): feature for name, feature in options.features.items()}
        return replace(options, features=OPTIONS["features"].parse(declared))

    @classmethod
    def parse_for(cls, command: str, known: Collection[str], given: Mapping[str, Any]) -> "Options":
        """Parse the options of a command that takes only the `known` ones."""
        for name in given.keys() - known:
            raise OptionError(f"{command} has no option {name!r}{did_you_mean(name, known)}")
        return cls.parse(given)

    def group(self, group: type[Group]) -> Group:
        """Return the options of one group, for code that should not see the others."""
        return group(**{field.name: getattr(self, field.name) for field in fields(group) if field.name in OPTIONS})

    def step_classes(self) -> list[str]:
        """Return the `module:Class` of each built-in step that a non-default option turns on, without duplicates."""
        defaults = Options()
        steps = [
            option.step
            for name, option in OPTIONS.items()
            if option.step and getattr(self, name) != getattr(defaults, name)
        ]
        return list(dict.fromkeys(steps))


GROUPS: tuple[type[OptionGroup], ...] = Options.__bases__
OPTIONS = {option.name: option for group in GROUPS for option in group.declarations()}


def options_with(trait: Trait) -> list[str]:
    return [name for name, option in OPTIONS.items() if trait in option.traits]
