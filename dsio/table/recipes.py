"""A dataset's recipe: the options that prepared its rows, as plain data."""

from typing import Any

from dsio.table.snapshot import Snapshot


def recipe_of(snapshot: Snapshot) -> dict[str, Any]:
    """Return the recipe, keyed by the options' Python names. An option that was not given is absent."""
    return snapshot.version.shape.recipe or {}
