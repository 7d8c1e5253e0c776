"""Reads whole source files, such as the small YAML and JSON files that describe a dataset. They are untrusted."""

import json
from typing import Any

from dsio.errors import SourceError
from dsio.media.encoded import StoredMedia
from dsio.media.video_reader import VideoReader
from dsio.schema.types import Video
from dsio.sources.files import SourceFile
from dsio.sources.interface import ReadContext

_MOST_VALUES = 10**6


def _check_size(value: Any) -> None:
    """Raise `ValueError` if parsed YAML has over a million values once its aliases are expanded, or has a cycle."""
    pending, count = [value], 0
    while pending:
        item = pending.pop()
        inner = list(item.values()) if isinstance(item, dict) else item if isinstance(item, list) else []
        count += len(inner)
        if count > _MOST_VALUES:
            raise ValueError(f"it stands for more than {_MOST_VALUES:,} values")
        pending += inner


def parse_yaml(data: bytes, file: SourceFile) -> dict[str, Any]:
    """Parse a YAML mapping, or return `{}` for another value. `no` and `on` stay text, since they may name classes."""
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_yaml_bool(self, node: Any) -> Any:
            return {"true": True, "false": False}.get(node.value.lower(), node.value)

    Loader.add_constructor("tag:yaml.org,2002:bool", Loader.construct_yaml_bool)
    try:
        value = yaml.load(data, Loader)
        _check_size(value)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise SourceError(f"{file.name} is not valid YAML: {error}") from None
    return value if isinstance(value, dict) else {}


def read_bytes(reading: ReadContext, file: SourceFile) -> bytes:
    """Return the content of `file`, which may be a member of an archive."""
    reading.files.add([file])
    return reading.files.read(file.url)


def read_yaml(reading: ReadContext, file: SourceFile) -> dict[str, Any]:
    """Return the YAML mapping in `file`, or `{}` for another value. Raises `SourceError` if it is invalid."""
    return parse_yaml(read_bytes(reading, file), file)


def open_video(reading: ReadContext, file: SourceFile) -> VideoReader:
    """Open the video `file`, to read its frames or its metadata."""
    reading.files.add([file])
    return VideoReader(StoredMedia(Video(), None, file.url, reading.files))


def read_json(reading: ReadContext, file: SourceFile) -> dict[str, Any]:
    """Return the JSON object in `file`, or `{}` for another value. Raises `SourceError` if it is invalid."""
    try:
        value = json.loads(read_bytes(reading, file))
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{file.name} is not valid JSON: {error}") from None
    return value if isinstance(value, dict) else {}
