"""Keeps a column's type, such as float32 or its labels, for new values that fit that type exactly."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from dsio.errors import TypeMismatch
from dsio.features import types
from dsio.features.encode import encode
from dsio.features.merge import family
from dsio.features.types import Array, ClassLabel, Feature, File, Json, List, Tensor, Value


def is_like(found: Feature, old: Feature) -> bool:
    """Return whether values of the inferred type `found` are what a column of type `old` yields or accepts."""
    match found, old:
        case Value("null"), _:
            return True
        case Value(), Value():
            return family(found.dtype).removeprefix("u") == family(old.dtype).removeprefix("u")
        case Value(), ClassLabel():
            return "int" in found.dtype
        case Value("string" | "binary") | File() | dict(), File():
            return not isinstance(found, File) or isinstance(found, type(old))
        case ((Array() | Tensor()), (Array() | Tensor())):
            return found.dtype == old.dtype
        case List(), List():
            return is_like(found.feature, old.feature)
        case dict(), dict():
            return found.keys() == old.keys() and all(is_like(inner, old[name]) for name, inner in found.items())
    return isinstance(old, Json) and not old.only_empty and not types.holds(found, File)


def with_fields_kept(values: Sequence[Any], found: Feature, old: Feature) -> Feature:
    """Return `found`, but with the type from `old` for each struct field or list item whose values fit that type."""
    match found, old:
        case List(), List():
            return List(_kept([item for value in values for item in value or ()], found.feature, old.feature))
        case dict(), dict():
            return {
                name: _kept([value.get(name) for value in values if value], inner, old[name]) if name in old else inner
                for name, inner in found.items()
            }
    return found


def _kept(values: Sequence[Any], found: Feature, old: Feature) -> Feature:
    if is_like(found, old):
        with suppress(TypeMismatch):
            encode(values, old, rounding=False)
            return old
    return with_fields_kept(values, found, old)
