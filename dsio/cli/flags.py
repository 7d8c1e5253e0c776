"""Flags that several commands share, and the parsing of NAME=VALUE pairs."""

import json
import re
from typing import Annotated, Any

import typer

from dsio.errors import OptionError

DatasetPath = Annotated[str, typer.Argument(metavar="PATH", help="A dataset's folder or URL.", show_default=False)]
Version = Annotated[
    str | None,
    typer.Option("--version", metavar="V", help="A number or a tag. Default: the newest.", show_default=False),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, alone on stdout.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="No progress and no summary; warnings and errors stay.")]
StorageOptions = Annotated[
    list[str] | None, typer.Option("--storage-option", metavar="K=V", help="An fsspec option for the dataset's store.")
]
SourceOptions = Annotated[
    list[str] | None, typer.Option("--source-option", metavar="K=V", help="An fsspec option for the source's store.")
]


def pairs(flag: str, given: list[str]) -> dict[str, str]:
    if not all(re.match("[^=]+=", item) for item in given):
        raise OptionError(f"{flag} takes NAME=VALUE")  # without the text, which may be a secret
    return dict(item.split("=", 1) for item in given)


def store_options(given: list[str] | None) -> dict[str, Any]:
    """`anon=true` is a boolean and `client_kwargs={…}` JSON. Numbers stay text under names that hold credentials."""
    options: dict[str, Any] = {}
    for name, text in pairs("a store's option", given or []).items():
        is_credential = re.search("key|secret|token|password|user|profile|account", name)
        if text.lower() in ("true", "false"):
            options[name] = text.lower() == "true"
        elif text.startswith("{") or (text.isdigit() and not is_credential):
            try:
                options[name] = json.loads(text)
            except ValueError:
                raise OptionError(f"the value of {name} is not valid JSON") from None
        else:
            options[name] = text
    return options
