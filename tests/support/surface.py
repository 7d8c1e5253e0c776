"""Describes dsio's public names, signatures, options and flags as text.

`python -m tests.support.surface` writes the description to tests/public_surface.txt. Annotations and help texts are
left out, because rewording them breaks no program.
"""

import importlib
import importlib.util
import inspect
from pathlib import Path

import typer

from dsio.cli.main import app
from dsio.options import OPTIONS, Options

SNAPSHOT = Path(__file__).parents[1] / "public_surface.txt"
REGENERATE = "python -m tests.support.surface"
MODULES = ("dsio", "dsio.torch", "dsio.plugins")
# Only dsio constructs these classes, so their constructors are private.
RETURNED_ONLY = {f"dsio.{name}" for name in ("Dataset", "IterableDataset", "Mix", "Report", "VideoReader", "Windows")}
PROTOCOL_METHODS = {"__call__", "__contains__", "__enter__", "__getitem__", "__iter__", "__len__"}


class _Literal(str):
    """Prints without quotes inside a signature."""

    __repr__ = str.__str__


def _literal(value):
    """Return a default as it is written in Python, or `...` if its repr would show a private name or an address."""
    is_plain = type(value) in (type(None), bool, int, float, str, bytes, tuple, list, dict)
    return _Literal(repr(value) if is_plain else "...")


def _signature(function):
    """Return the parameters without annotations. Keyword-only parameters are sorted and get a line each."""
    try:
        parameters = [
            parameter.replace(
                annotation=parameter.empty,
                default=parameter.empty if parameter.default is parameter.empty else _literal(parameter.default),
            )
            for parameter in inspect.signature(function).parameters.values()
            if parameter.name != "self"
        ]
    except ValueError:  # the constructor is inherited from a built-in class
        return "(...)"
    keywords = sorted(str(parameter) for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY)
    others = inspect.Signature([parameter for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY])
    return "\n    *, ".join([str(others), *keywords])


def _describe_class(path, cls):
    bases = [base.__name__ for base in cls.__mro__[1:] if base in (dict, Exception) or base.__name__ == "DsioError"]
    yield f"class {path}{'' if path in RETURNED_ONLY else _signature(cls)}"
    if bases:
        yield f"    inherits {', '.join(bases)}"
    own_classes = [base for base in cls.__mro__ if base.__module__.startswith("dsio.")]
    names = {name for base in own_classes for name in [*vars(base), *inspect.get_annotations(base)]}
    for name in sorted(name for name in names if not name.startswith("_") or name in PROTOCOL_METHODS):
        member = getattr(cls, name, None)
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        yield f"{path}.{name}{_signature(member) if is_method else ''}"


def _describe_module(module):
    for name in sorted(module.__all__):
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        if inspect.isclass(value):
            yield from ["", *_describe_class(path, value), ""]
        else:
            yield f"{path}{_signature(value) if inspect.isfunction(value) else ''}"


def _describe_convert_options():
    defaults = Options.parse({})
    return [f"{name}={_literal(getattr(defaults, name))}" for name in sorted(OPTIONS)]


def _describe_flag(flag):
    names = " ".join([*flag.opts, *flag.secondary_opts])
    traits = {"repeatable": flag.multiple, "required": flag.required, f"default {flag.default}": flag.default}
    value = "" if flag.is_flag else " VALUE"
    return ", ".join([f"    {names}{value}", *(trait for trait, applies in traits.items() if applies)])


def _describe_command(path, command):
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    usage = [("ARG" if argument.required else "[ARG]") + "..." * (argument.nargs == -1) for argument in arguments]
    yield " ".join([path, *usage])
    yield from sorted(_describe_flag(parameter) for parameter in command.params if parameter not in arguments)
    for name, subcommand in sorted(getattr(command, "commands", {}).items()):
        yield from ["", *_describe_command(f"{path} {name}", subcommand)]


def describe():
    """Return the text that the snapshot must contain."""
    sections = {
        f"Names in {name}": _describe_module(importlib.import_module(name))
        for name in MODULES
        if importlib.util.find_spec(name)
    }
    sections["Keyword options of dsio.convert"] = _describe_convert_options()
    sections["Commands"] = _describe_command("dsio", typer.main.get_command(app))
    lines = [f"The public surface of dsio. After an intended change, regenerate this file: {REGENERATE}"]
    for title, body in sections.items():
        lines += ["", f"# {title}", "", "\n".join(body).strip().replace("\n\n\n", "\n\n")]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    SNAPSHOT.write_text(describe(), encoding="utf-8")
