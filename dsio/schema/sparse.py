"""Detects dicts too sparse to store as structs, which use a slot in every row for every distinct key."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dsio import limits
from dsio.schema import types
from dsio.schema.types import ClassLabel, Feature, File, List

_MIN_FILLED_FRACTION = 1 / 4


def leaf_count(feature: Feature) -> int:
    """Count a type's leaf fields, through all nested structs and lists."""
    if isinstance(feature, dict):
        return sum(map(leaf_count, feature.values()))
    return leaf_count(feature.feature) if isinstance(feature, List) else 1


def can_be_json(feature: Feature) -> bool:
    """Return whether the type is free of media and labels, which have no JSON form."""
    return not types.contains(feature, File | ClassLabel)


def _filled_leaves(values: Iterable[Any]) -> float:
    """Count the non-null leaves of these values. A list counts as its average item."""
    count = 0.0
    for value in values:
        if isinstance(value, Mapping):
            count += _filled_leaves(value.values())
        elif isinstance(value, list | tuple) and value and isinstance(value[0], Mapping | list | tuple):
            count += _filled_leaves(value) / len(value)
        elif value is not None:
            count += 1
    return count


def is_sparse(values: Sequence[Any], feature: Feature) -> bool:
    """Return whether the values fill under a quarter of the type's leaf fields, and can be stored as JSON."""
    return _filled_leaves(values) < _MIN_FILLED_FRACTION * len(values) * leaf_count(feature) and can_be_json(feature)


def is_too_wide(values: Sequence[Any], feature: Feature) -> bool:
    """Return whether to store the values as JSON: as structs they would be sparse and exceed a size limit."""
    leaves = leaf_count(feature)
    return (leaves > limits.SPARSE_LEAVES or leaves * len(values) > limits.SPARSE_CELLS) and is_sparse(values, feature)
