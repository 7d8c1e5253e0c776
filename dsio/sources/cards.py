"""The small YAML and JSON files in which a dataset describes itself. They are untrusted."""

import json
from typing import Any

from dsio.errors import SourceError
from dsio.sources.files import SourceFile
from dsio.sources.interface import ReadContext

_MOST_VALUES = 10**6


def _check_size(value: Any) -> None:
    """A few aliases can stand for billions of values, or for a circle."""
    pending, count = [value], 0
    while pending:
        item = pending.pop()
        inner = list(item.values()) if isinstance(item, dict) else item if isinstance(item, list) else []
        count += len(inner)
        if count > _MOST_VALUES:
            raise ValueError(f"it stands for more than {_MOST_VALUES:,} values")
        pending += inner


def read_yaml(data: bytes, file: SourceFile) -> dict[str, Any]:
    """Empty unless it is a mapping. `no` and `on` stay text, as classes may be called so."""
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


def read_json(reading: ReadContext, file: SourceFile) -> dict[str, Any]:
    """Empty unless it is an object."""
    reading.files.add([file])
    try:
        value = json.loads(reading.files.read(file.url))
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{file.name} is not valid JSON: {error}") from None
    return value if isinstance(value, dict) else {}
