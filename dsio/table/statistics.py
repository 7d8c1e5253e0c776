"""Collects a fragment's statistics: the value ranges that let a filter skip it, and the duration of its media."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dsio.media import segments
from dsio.schema import columnar
from dsio.schema.merge import is_number
from dsio.schema.types import STRING, Audio, ClassLabel, Columns, Feature, Value, Video
from dsio.table.records import Fragment

_MAX_RANGES = 16
_MAX_TEXT_LENGTH = 48  # This fits keys and names. The range of long text, such as captions, rules nothing out.


def _is_ordered_number(feature: Feature) -> bool:
    return isinstance(feature, Value) and is_number(feature.dtype) and feature.dtype != "float16"


def _ordered_paths(feature: Feature, path: str) -> Iterator[str]:
    if isinstance(feature, dict):
        for name, inner in feature.items():
            yield from _ordered_paths(inner, f"{path}.{name}" if path else name)
    elif isinstance(feature, ClassLabel) or feature == STRING or _is_ordered_number(feature):
        yield path


class Statistics:
    """Accumulates the statistics of one shard as its batches are written."""

    def __init__(self, features: Columns) -> None:
        self._features = features
        paths = sorted(_ordered_paths(features, ""), key=lambda path: path not in features)
        self._bounds: dict[str, list[Any]] = {path: [] for path in paths[:_MAX_RANGES]}
        self._timed = [name for name, feature in features.items() if isinstance(feature, Audio | Video)]
        self.seconds: defaultdict[str, float] = defaultdict(float)

    def add(self, columns: dict[str, pa.Array]) -> None:
        for path, bounds in list(self._bounds.items()):
            found = columnar.find_field(columns, self._features, path)
            if found is None or (found[1] == STRING and found[0].nbytes > (_MAX_TEXT_LENGTH + 8) * len(found[0])):
                del self._bounds[path]
            elif found[0].null_count < len(found[0]):
                bounds += pc.min_max(found[0]).as_py().values()
        for name in self._timed:
            if seconds := self._seconds(columns, name):
                self.seconds[name] += seconds

    def _seconds(self, columns: dict[str, pa.Array], name: str) -> float:
        """Sum a column's durations from `--probe` or audio segments, or else 0. Video segments often overlap."""
        probed = columnar.find_field(columns, self._features, f"{name}_info.duration")
        if probed and pa.types.is_floating(probed[0].type):
            return float(pc.sum(probed[0].filter(pc.is_finite(probed[0]))).as_py() or 0)
        feature = self._features[name]
        if not (isinstance(feature, Audio) and feature.has_segments):
            return 0
        ends = segments.split_all(columns[name].field("path"))[1]
        if ends is None:
            return 0
        starts, stops = segments.bounds(ends)
        return float((stops - starts)[stops > starts].sum())

    @property
    def ranges(self) -> dict[str, tuple[Any, Any]]:
        def is_small(value: Any) -> bool:
            return len(value) <= 2 * _MAX_TEXT_LENGTH if isinstance(value, str) else math.isfinite(value)

        usable = {path: bounds for path, bounds in self._bounds.items() if bounds and all(map(is_small, bounds))}
        return {path: (min(bounds), max(bounds)) for path, bounds in usable.items()}


def ranges_of(fragment: Fragment) -> dict[str, tuple[Any, Any]]:
    """Return the minimum and maximum of each column or field that has them in a fragment's statistics."""
    return {path: bounds for part in fragment.parts() for path, bounds in part.ranges.items()}
