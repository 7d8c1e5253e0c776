"""Formats row values as short strings for display."""

from typing import Any

import numpy as np

from dsio.schema.types import ClassLabel, Feature, File, List
from dsio.sizes import format_bytes
from dsio.storage import urls

_ITEMS = 6


def summarise(value: Any, feature: Feature | None) -> str:
    """Format a value for display, abbreviating media, arrays, bytes and lists. Pass media undecoded."""
    if value is None:
        return "null"
    if isinstance(feature, File):
        name = urls.base_name(value["path"] or "")
        where = "path" if value["bytes"] is None else format_bytes(len(value["bytes"]))
        return f"<{type(feature).__name__.lower()} {name + ', ' if name else ''}{where}>"
    if isinstance(feature, ClassLabel) and 0 <= value < len(feature.names):
        return f"{value} ({feature.names[value]})"
    if isinstance(value, np.ndarray):
        return f"<{value.dtype} {value.shape}>"
    if isinstance(value, bytes):
        return f"<{format_bytes(len(value))}>"
    if isinstance(value, list):
        items = [summarise(item, feature.feature if isinstance(feature, List) else None) for item in value[:_ITEMS]]
        return f"[{', '.join(items)}{f', … {len(value)} items' * (len(value) > _ITEMS)}]"
    if isinstance(value, dict):
        fields = feature if isinstance(feature, dict) else {}
        return "{" + ", ".join(f"{name}: {summarise(item, fields.get(name))}" for name, item in value.items()) + "}"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
