"""Turns the declared options into flags, and groups the flags by topic in `--help`."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from dsio.errors import OptionError
from dsio.options import GROUPS, OPTIONS
from dsio.options.declaration import Option
from dsio.sources.registry import KINDS

Command = Callable[..., None]


def flag(help: str, *names: str, metavar: str | None = None, topic: str | None = None) -> Any:
    """Declare a flag of one command. The help text must name the default, which is not shown otherwise."""
    return typer.Option(*names, help=help, metavar=metavar, show_default=False, rich_help_panel=topic)


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


DatasetPath = Annotated[str, argument("PATH", "The dataset's folder or URL.")]
Version = Annotated[
    str | None, flag("Use the version with this number or tag. The default is the newest.", "--version", metavar="V")
]
Json = Annotated[bool, flag("Print the result as JSON, and nothing else on stdout.", "--json")]
Quiet = Annotated[bool, flag("Print only warnings and errors.", "--quiet", "-q")]


def only(name: str, values: list[str] | None) -> str | None:
    """Return a flag's only value, or None. Raise if it was repeated, where typer would silently keep the last value."""
    if values and len(values) > 1:
        raise OptionError(f"{name} can be given only once")
    return values[0] if values else None


def _parameter(option: Option, own_help: str | None) -> inspect.Parameter:
    """Return the function parameter from which typer makes the option's flag."""
    value_type: Any = list[str] if option.parser.merge_flags else option.parser.flag_type
    help = own_help or option.help
    if option.name == "kind":
        help += f" The built-in kinds are {', '.join(KINDS[1:])}."
    if option.parser.merge_flags is list:
        help += " You can repeat this flag."
    declared = flag(help, option.flag, metavar=option.metavar, topic=None if own_help else option.topic)
    annotation = Annotated[value_type | None, declared]
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _value(option: Option, given: Any) -> Any:
    """Convert typer's value for a flag to the option's keyword argument, or to None if the flag was not given."""
    if option.parser.flag_type is bool:
        return not option.flag.startswith("--no-") if given else None
    if option.parser.merge_flags:
        return option.parser.merge_flags(list(given)) if given else None
    return given


def with_options(names: Collection[str] = (), /, **own_help: str) -> Callable[[Command], Command]:
    """Add the flags of declared options to a command, which receives those that were given as `**options`.

    Args:
        names: The options. `mode` gets no flag, since each command has its own `--append` or `--overwrite`.
        **own_help: Options with a help text for this command. `--help` lists them first, under no topic.
    """
    options = [option for name, option in OPTIONS.items() if name in {*names, *own_help} and name != "mode"]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            given = {option.name: _value(option, values.pop(option.name)) for option in options}
            command(**values, **{name: value for name, value in given.items() if value is not None})

        *own, _ = inspect.signature(command).parameters.values()
        added = [_parameter(option, own_help.get(option.name)) for option in options]
        run.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        return run

    return decorate


class GroupedCommand(TyperCommand):
    """Lists a command's flags by topic in `--help`. typer does that only through rich, which is slow to import."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        titles = ["Arguments", "Options", *(group.topic for group in GROUPS)]
        sections: dict[str, list[Any]] = {title: [] for title in titles}
        for parameter in self.get_params(ctx):
            title = getattr(parameter, "rich_help_panel", None) or f"{parameter.param_type_name.title()}s"
            sections[title].append(parameter.get_help_record(ctx))
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)
