"""When structs stop paying: every row has a place for every field, so ever new keys grow as rows times keys."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dsio import limits
from dsio.features import types
from dsio.features.types import ClassLabel, Feature, File, List

_LEAST_SHARE_FILLED = 1 / 4


def leaf_count(feature: Feature) -> int:
    """The fields that are no structs, at any depth."""
    if isinstance(feature, dict):
        return sum(map(leaf_count, feature.values()))
    return leaf_count(feature.feature) if isinstance(feature, List) else 1


def can_be_json(feature: Feature) -> bool:
    """Media and labels have no form in JSON."""
    return not types.holds(feature, File | ClassLabel)


def _filled(values: Iterable[Any]) -> float:
    """The leaves that these values have. A list has those of its average item."""
    count = 0.0
    for value in values:
        if isinstance(value, Mapping):
            count += _filled(value.values())
        elif isinstance(value, list | tuple) and value and isinstance(value[0], Mapping | list | tuple):
            count += _filled(value) / len(value)
        elif value is not None:
            count += 1
    return count


def is_sparse(values: Sequence[Any], feature: Feature) -> bool:
    """Whether these values, as structs, would be mostly nulls."""
    return _filled(values) < _LEAST_SHARE_FILLED * len(values) * leaf_count(feature) and can_be_json(feature)


def is_too_wide(values: Sequence[Any], feature: Feature) -> bool:
    """Whether these values are better kept as JSON text than as structs of this type."""
    leaves = leaf_count(feature)
    return (leaves > limits.SPARSE_LEAVES or leaves * len(values) > limits.SPARSE_CELLS) and is_sparse(values, feature)
