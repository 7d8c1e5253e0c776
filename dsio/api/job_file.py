"""Reads job files. Their keys are the names of options or flags, and their relative paths start at their folder."""

import json
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsio.api.converting import check_kind
from dsio.errors import OptionError, did_you_mean
from dsio.options import OPTIONS, Options
from dsio.options.parsers import resolve_path

_FLAGS = {option.flag.removeprefix("--").replace("-", "_"): name for name, option in OPTIONS.items()}
_OTHER_SPELLINGS = {"sources": "source", "output": "out"} | _FLAGS
_MODES = ("append", "overwrite")


@dataclass(frozen=True)
class JobFile:
    """Contains a job file's sources, output and unparsed options, with paths resolved against its `folder`."""

    sources: list[str]
    out: str
    options: dict[str, Any]
    folder: Path

    def to_json(self) -> str:
        """Serialize the job for a cluster, with the features file inlined and without `address`."""
        options = {name: value for name, value in self.options.items() if name != "address"}
        if "features" in options:
            options["features"] = Options.parse(self.options).features.to_dict()
        return json.dumps(options | {"source": self.sources, "out": self.out})


def read_job(path: Path) -> JobFile:
    """Read and validate a job file, which is JSON if its name ends in `.json` and otherwise TOML."""
    try:
        text = path.read_text("utf-8-sig")
        given = json.loads(text) if path.suffix == ".json" else tomllib.loads(text)
    except (OSError, ValueError) as error:
        raise OptionError(f"cannot read the job file {path}: {getattr(error, 'strerror', None) or error}") from None
    try:
        return _parse_job(dict(given), path.absolute().parent)
    except OptionError as error:
        raise OptionError(f"{path}: {error}") from None


def _by_option_name(given: dict[str, Any]) -> dict[str, Any]:
    """Rename a job file's keys to the options' Python names. For example, `append = true` gives `mode="append"`."""
    known = [*OPTIONS, "source", "out", *_MODES, "no_recipe"]
    options: dict[str, Any] = {}
    for key, value in given.items():
        spelling = key.replace("-", "_")
        name = _OTHER_SPELLINGS.get(spelling, spelling)
        if name not in known:
            raise OptionError(f"unknown key {key!r}{did_you_mean(name, known)}")
        if name in _MODES:
            if value is False:
                continue
            name, value = "mode", name if value is True else value
        if spelling == f"no_{name}" and isinstance(value, bool):
            value = not value
        if name in options:
            raise OptionError(f"{key!r} says again what another key has said")
        options[name] = value
    return options


def _parse_job(given: dict[str, Any], folder: Path) -> JobFile:
    options = _by_option_name(given)
    source = options.pop("source", None)
    locations = [*(source if isinstance(source, list) else [source]), options.pop("out", None)]
    if not all(isinstance(location, str) and location for location in locations):
        raise OptionError("a job needs `source` (a path or URL, or a list of them) and `out`")
    *sources, out = (resolve_path(location, folder) for location in locations)
    options = {name: OPTIONS[name].parser.resolve_paths(value, folder) for name, value in options.items()}
    check_kind(Options.parse(options))
    return JobFile(sources, out, options, folder)
