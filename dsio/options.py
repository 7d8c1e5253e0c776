"""The options of a conversion or a save: one record, checked once."""

import codecs
import dataclasses
import json
import math
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dsio.errors import DsioError, OptionError, did_you_mean
from dsio.features.media.requests import TranscodeSettings
from dsio.features.schema import Features
from dsio.run.exchange.arrangement import Shares, parse_holdout
from dsio.run.ledger import Budget
from dsio.sizes import parse_bytes
from dsio.sources.choosing import BUILT_IN, plug_in
from dsio.sources.splits import check_split_name
from dsio.storage import urls

CHOICES = {
    "format": ("arrow", "parquet"),
    "media": ("auto", "embed", "copy", "reference"),
    "key_at": ("first-dot", "last-dot"),
    "quotes": ("csv", "none"),
    "mode": ("create", "append", "overwrite"),
    "if_changed": ("refuse", "replace", "add", "skip"),
    "engine": ("auto", "ray", "local"),
}
_SWITCHES = ("drop_labels", "probe", "check_media", "recipe", "discard_edits", "keep_old", "fsync", "dry_run")


@dataclass(frozen=True, kw_only=True)
class Options:
    """docs/options.md explains each. Only the API and the command line read this; `make_job` hands out its parts."""

    format: str | None = None  # the dataset's own, or Arrow for a new one
    media: str = "auto"
    shard_size: int = 500_000_000
    filters: Any = None
    columns: list[str] | None = None
    rename: dict[str, str] = field(default_factory=dict)
    features: Features = field(default_factory=Features)
    kind: str = "auto"
    drop_labels: bool = False
    split: str | None = None
    key_at: str | None = None  # the first dot, and a check that this makes sense
    file_column: str | tuple[str, ...] | None = None
    encoding: str | None = None
    metadata: tuple[tuple[str, str], ...] = ()
    media_root: tuple[tuple[str, str], ...] = ()
    delimiter: str | None = None
    header: tuple[str, ...] | None = None
    quotes: str | None = None
    pair: tuple[tuple[str, str], ...] = ()
    label_depth: int | None = None
    config: str | None = None
    segment: tuple[str, ...] = ()
    keep_together: str | None = None
    map: Any = None
    batch_size: int | None = None
    map_timeout: float | None = None
    cpus: float | None = None
    gpus: float | None = None
    image: TranscodeSettings | None = None
    audio: TranscodeSettings | None = None
    video: TranscodeSettings | None = None
    probe: bool = False
    dedupe: str | None = None
    holdout: Shares = ()
    holdout_by: str | None = None
    shuffle: int | None = None
    steps: list[Any] = field(default_factory=list)
    check_media: bool = False
    max_rejected: Budget = field(default_factory=Budget)
    max_removed: Budget | None = None
    mode: str = "create"
    recipe: bool = True
    discard_edits: bool = False
    if_changed: str = "refuse"
    keep_old: bool = False
    fsync: bool = False
    dry_run: bool = False
    engine: str = "auto"
    address: str | None = None
    workers: int | None = None
    source_options: dict[str, Any] = field(default_factory=dict, repr=False)
    storage_options: dict[str, Any] = field(default_factory=dict, repr=False)
    given: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)  # what `parse` was called with

    @classmethod
    def names(cls) -> list[str]:
        return [option.name for option in dataclasses.fields(cls) if option.name != "given"]

    @classmethod
    def parse_among(cls, given: Mapping[str, Any], names: Collection[str], command: str) -> "Options":
        """For a command that takes these, and those of the engine and the store."""
        known = [*names, "engine", "address", "workers", "source_options", "storage_options"]
        for name in given.keys() - known:
            raise OptionError(f"{command} has no option {name!r}{did_you_mean(name, known)}")
        return cls.parse(given)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        """From keyword arguments, flags or a job file. None stands for the default."""
        for name in given.keys() - cls.names():
            raise OptionError(f"unknown option {name!r}{did_you_mean(name, cls.names())}")
        given = {name: value for name, value in given.items() if value is not None}
        options = cls(**{name: _parsed(name, value) for name, value in given.items()}, given=given)
        if options.address and options.engine == "local":
            raise OptionError("--address names a Ray cluster, which --engine local does not use; leave one out")
        for name in ("batch_size", "map_timeout", "cpus", "gpus"):
            if getattr(options, name) and options.map is None:
                raise OptionError(f"--{name.replace('_', '-')} is about the map, and there is no --map")
        if options.holdout_by and not options.holdout:
            raise OptionError("--holdout-by needs --holdout, such as --holdout validation=1%")
        if options.discard_edits and options.mode != "overwrite":
            raise OptionError("--discard-edits goes only with --overwrite")
        if options.gpus and options.engine == "local":
            raise OptionError("only Ray hands out GPUs, so --gpus does not go with --engine local")
        old_names = options.rename.keys() - options.rename.values()  # features may use a column's old name or its new
        declared = {options.rename[name] if name in old_names else name: it for name, it in options.features.items()}
        return dataclasses.replace(options, features=Features(declared))


def _parsed(name: str, value: Any) -> Any:
    def wrong(wanted: str) -> OptionError:
        shown = "" if name.endswith("_options") else f", not {value!r}"
        return OptionError(f"--{name.replace('_', '-')} takes {wanted}{shown}")

    match name:
        case _ if name in CHOICES and value not in CHOICES[name]:
            raise wrong(" or ".join(CHOICES[name]))
        case _ if name in _SWITCHES and not isinstance(value, bool):
            raise wrong("true or false")
        case "config" | "keep_together" | "address" | "dedupe" | "holdout_by" if not isinstance(value, str):
            raise wrong("text")
        case "workers" | "label_depth" | "batch_size" if not (isinstance(value, int) and value > 0):
            raise wrong("a positive number")
        case "rename" | "source_options" | "storage_options":
            if not isinstance(value, Mapping) or (
                name == "rename" and not all(isinstance(new, str) and new for new in value.values())
            ):
                raise wrong("pairs of a name and a value")
            return dict(value)
        case "shard_size":
            if size := parse_bytes(value):
                return size
            raise wrong("a size such as 500MB")
        case "columns" | "header" | "segment":
            names = [part.strip() for part in value.split(",")] if isinstance(value, str) else value
            if not _are_texts(names) or (name == "segment" and len(names) > 2):
                raise wrong("START or START,DURATION, as column names" if name == "segment" else "column names")
            return list(names) if name == "columns" else tuple(names)
        case "map_timeout" | "cpus" | "gpus":
            is_number = isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
            if not (is_number and (value > 0 or (name == "gpus" and value == 0))) or (
                name == "gpus" and value > 1 and value % 1
            ):
                raise wrong("a positive number" if name != "gpus" else "a whole number, or a share of one")
        case "image" | "audio" | "video":
            return TranscodeSettings.parse(name, value)
        case "holdout":
            return parse_holdout(value)
        case "shuffle":
            if isinstance(value, bool) or not re.fullmatch(r"\d+", str(value)):
                raise wrong("a seed, which is a whole number such as 0")
            return int(value)
        case "file_column":
            if not _are_texts(names := _listed(value)):
                raise wrong("column names")
            return names[0] if len(names) == 1 else tuple(names)
        case "delimiter":
            character = {"\\t": "\t", "tab": "\t"}.get(str(value), value)
            if not (isinstance(character, str) and len(character) == 1 and character.isascii()) or character in '"\r\n':
                raise wrong("one character, or tab")
            return character
        case "metadata":
            return tuple((split and check_split_name(split), file) for split, file in given_pairs(name, value))
        case "media_root":
            return tuple((old, urls.absolute(new)) for old, new in given_pairs(name, value))
        case "pair":
            return tuple(given_pairs(name, value))
        case "encoding":
            try:
                "".encode(value)
            except (LookupError, TypeError):
                raise wrong("a text encoding such as utf-8 or cp1252") from None
            return codecs.lookup(value).name
        case "features":
            return _features(value)
        case "split":
            return check_split_name(value)
        case "max_rejected" | "max_removed":
            return Budget.parse(value, f"--{name.replace('_', '-')}")
        case "kind" if not (isinstance(value, str) and value in BUILT_IN):
            plug_in(value)
        case "steps":
            return _listed(value)
    return value


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _are_texts(names: Any) -> bool:
    return isinstance(names, list | tuple) and bool(names) and all(isinstance(name, str) and name for name in names)


def _split_pair(name: str, text: str) -> tuple[str, str]:
    """`LEFT=RIGHT`, where LEFT may be absent and a path may hold `=` too."""
    left, equals, right = text.partition("=")
    is_one_path = not re.fullmatch(r"[\w.]+", left) if name == "metadata" else "?" in left
    return ("", text) if not equals or is_one_path or (name != "pair" and os.path.exists(text)) else (left, right)


def given_pairs(name: str, value: Any) -> list[tuple[str, str]]:
    """Of an option that takes texts such as `LEFT=RIGHT`, or a dict."""
    given = value.split(",") if name == "pair" and isinstance(value, str) else value
    try:
        if isinstance(given, Mapping):
            pairs = [(os.fspath(left), os.fspath(it)) for left, right in given.items() for it in _listed(right)]
        else:
            pairs = [_split_pair(name, os.fspath(item).strip()) for item in _listed(given)]
    except TypeError:
        pairs = [("", "")]
    wanted = {"metadata": "[SPLIT=]FILE", "media_root": "DIR or OLD=NEW", "pair": "COLUMN=FOLDER,COLUMN=FOLDER"}[name]
    columns = {left for left, _ in pairs if left}
    if not all(right for _, right in pairs) or (name == "pair" and len(columns) < len(pairs)):
        raise OptionError(f"--{name.replace('_', '-')} takes {wanted}, not {value!r}")
    return pairs


def _features(given: Any) -> Features:
    is_file = isinstance(given, str | os.PathLike)
    try:
        described = json.loads(Path(given).read_bytes()) if is_file else given
        if is_file and {"features", "description"} <= set(described):  # a whole dataset_info.json
            described = described["features"]
        return Features(described)
    except (OSError, ValueError, TypeError, DsioError) as error:
        raise OptionError(f"cannot read the features{f' in {given}' if is_file else ''}: {error}") from None
