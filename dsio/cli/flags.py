"""Flags that several commands share, and the parsing of NAME=VALUE pairs."""

import json
import re
from typing import Annotated, Any

import typer

from dsio.errors import OptionError

Text = str | None
Texts = list[str] | None


def option(help: str, *names: str, metavar: str | None = None) -> Any:
    """Its default is told in its help."""
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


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
Engine = Annotated[
    Text, option("auto (default) is Ray, but for short jobs without a cluster.", metavar="auto|ray|local")
]
Address = Annotated[Text, option("Of a Ray cluster that this machine is a node of.", metavar="HOST:PORT")]
Workers = Annotated[int | None, option("A cap on parallel units.", metavar="N")]
BatchSize = Annotated[int | None, option("The map takes and returns a dict of lists.", metavar="N")]
MapTimeout = Annotated[float | None, option("A longer call is a bad sample.", metavar="SECONDS")]
Cpus = Annotated[float | None, option("That one worker of the map needs of Ray.", metavar="N")]
Gpus = Annotated[float | None, option("That one worker of the map needs of Ray.", metavar="N")]
Image = Annotated[
    Text, option("Transcode: jpeg, png or webp; quality=90, max_side=N, first_frame.", metavar="FORMAT,…")
]
Audio = Annotated[Text, option("Transcode: flac, wav, opus or mp3; rate=N, mono, stereo.", metavar="FORMAT,…")]
Video = Annotated[Text, option("Transcode: h264; crf=23, max_side=N, mono, stereo.", metavar="FORMAT,…")]
Features = Annotated[Text, option("JSON with the types of some or all columns.", metavar="FILE")]
MaxRejected = Annotated[Text, option("Bad samples to record and pass over. Default: 0.", metavar="N|P%")]
KeepOld = Annotated[bool, option("Leave replaced shards for running readers, until gc.", "--keep-old")]
Fsync = Annotated[bool, option("Sync local shards to disk before the commit.", "--fsync")]
FileColumn = Annotated[
    list[str] | None, option("The table's column of paths, if not file_name. Repeatable.", metavar="NAME")
]
MediaRoot = Annotated[
    list[str] | None, option("Where a table's paths start, or a start to replace.", metavar="DIR|OLD=NEW")
]
Delimiter = Annotated[Text, option("Of a text table. Default: found among , ; tab |", metavar="C")]
Header = Annotated[Texts, option("The columns of a text table that has no header.", metavar="A,B")]
Quotes = Annotated[Text, option("none: a quote in a text table is part of its cell.", metavar="csv|none")]
Encoding = Annotated[Text, option("Of text metadata and captions.", metavar="NAME")]
ShardSize = Annotated[Text, option("A ceiling. Default: 500MB.", metavar="SIZE")]
Rename = Annotated[list[str] | None, option("Repeatable. Two columns given one name merge.", metavar="OLD=NEW")]


def joined(given: Texts) -> Text:
    """A list with commas, from a flag that may be repeated."""
    return ",".join(given) if given else None


def only(flag: str, given: Texts) -> Text:
    """The parser would keep the last of several, and say nothing."""
    if given and len(given) > 1:
        raise OptionError(f"{flag} can be given only once")
    return given[0] if given else None


def pairs(flag: str, given: list[str]) -> dict[str, str]:
    if not all(re.match("[^=]+=", item) for item in given):
        raise OptionError(f"{flag} takes NAME=VALUE")  # without the text, which may be a secret
    return dict(item.split("=", 1) for item in given)


def renames(given: list[str] | None) -> dict[str, str]:
    """One flag may hold several, with commas between them."""
    return pairs("--rename", [part for it in given or () for part in (it.split(",") if it.count("=") > 1 else [it])])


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
