"""Turning a command's options into its recipe, which is plain data."""

from collections.abc import Iterator
from typing import Any

from dsio import user_code
from dsio.filters import RowFilter
from dsio.options import Options
from dsio.storage import urls
from dsio.table.recipes import DEPENDENCIES, OPTIONS, Recipe
from dsio.table.recorded_commands import UNKNOWN


def name_of(code: Any) -> str:
    """Return the name of a map or a step, as the user gave it."""
    return code if isinstance(code, str) else getattr(code, "__qualname__", type(code).__qualname__)


def _as_data(name: str, value: Any) -> Any:
    match name:
        case "features":
            return value.to_dict()
        case "image" | "audio" | "video":
            return value.as_text()
        case "holdout":
            return dict(value)
        case "metadata" | "media_root" | "pair":
            return [f"{left}={right}" if left else right for left, right in value]
        case "file_column" if isinstance(value, str):
            return [value]
        case "map":
            return name_of(value)
        case "steps":
            return list(map(name_of, value))
    return list(value) if isinstance(value, tuple) else value


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        yield from (item for item in value if isinstance(item, str))


def recipe_from(options: Options, row_filter: RowFilter | None, functions: list[Any]) -> Recipe:
    """Return the job's recipe. A value that holds a URL's password or query is left out, and marked as unknown."""
    defaults = Options()
    recipe: Recipe = {"filters": row_filter.as_data()} if row_filter else {}
    for name in OPTIONS:
        value = getattr(options, name)
        if name != "filters" and value is not None and (name == "map" or value != getattr(defaults, name)):
            recipe[name] = _as_data(name, value)
    for name, value in list(recipe.items()):
        if value is None or any(urls.public(text) != text for text in _texts_in(value)):
            del recipe[name]
            recipe.setdefault(UNKNOWN, []).append(name)
    if found := {name: it for function in functions for name, it in user_code.dependencies(function).items()}:
        recipe[DEPENDENCIES] = found
    return recipe
