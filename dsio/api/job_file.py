"""A conversion kept in a TOML file. Its keys are the options' names, and its relative paths start beside it."""

import json
import os
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsio.errors import OptionError, did_you_mean
from dsio.options import Options, given_pairs
from dsio.storage import urls

_FLAG_NAMES = {
    "sources": "source",
    "output": "out",
    "filter": "filters",
    "step": "steps",
    "source_option": "source_options",
    "storage_option": "storage_options",
}
_MODES = ("append", "overwrite")


@dataclass(frozen=True)
class JobFile:
    sources: list[str]
    out: str
    options: dict[str, Any]
    folder: Path

    def to_json(self) -> str:
        """The same job, for a machine that has none of the files beside it."""
        options = {name: value for name, value in self.options.items() if name != "address"}
        if "features" in options:
            options["features"] = Options.parse(self.options).features.to_dict()
        return json.dumps(options | {"source": self.sources, "out": self.out})


def read_job(path: Path) -> JobFile:
    try:
        text = path.read_text("utf-8-sig")
        given = json.loads(text) if path.suffix == ".json" else tomllib.loads(text)
    except (OSError, ValueError) as error:
        raise OptionError(f"cannot read the job file {path}: {getattr(error, 'strerror', None) or error}") from None
    try:
        return _job(dict(given), path.absolute().parent)
    except OptionError as error:
        raise OptionError(f"{path}: {error}") from None


def _job(given: dict[str, Any], folder: Path) -> JobFile:
    known = [*Options.names(), "source", "out", *_MODES, "no_recipe"]
    options: dict[str, Any] = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        name = _FLAG_NAMES.get(name, name)
        if name not in known:
            raise OptionError(f"unknown key {key!r}{did_you_mean(name, known)}")
        if name in _MODES:
            if value is False:
                continue
            name, value = "mode", name if value is True else value
        if name == "no_recipe":
            name, value = "recipe", not value if isinstance(value, bool) else value
        if name in options:
            raise OptionError(f"{key!r} says again what another key has said")
        options[name] = value

    def located(location: Any) -> str:
        if not isinstance(location, str) or not location:
            raise OptionError("a job needs `source` (a path or URL, or a list of them) and `out`")
        return urls.absolute(folder / os.path.expanduser(location) if "://" not in location else location)

    sources = options.pop("source", None)
    job = JobFile(
        [*map(located, sources if isinstance(sources, list) else [sources])],
        located(options.pop("out", None)),
        options,
        folder,
    )
    if isinstance(options.get("features"), str):
        options["features"] = located(options["features"])
    if "media_root" in options:
        options["media_root"] = [
            f"{old}={located(new)}" if old else located(new)
            for old, new in given_pairs("media_root", options["media_root"])
        ]
    if "metadata" in options:  # one that does not lie beside the job file may lie in the source
        tables = [
            (split, located(it) if (folder / it).exists() else it)
            for split, it in given_pairs("metadata", options["metadata"])
        ]
        options["metadata"] = [f"{split}={table}" if split else table for split, table in tables]
    Options.parse(options)
    return job
