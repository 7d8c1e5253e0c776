"""What a column's values are like, in bounded memory. The profiles of any parts of a column add up to that of all."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from dsio.features import columnar, nanoseconds, types
from dsio.features.arrays import Numbers
from dsio.features.types import ClassLabel, Feature, List, Value

SAMPLED = 10_000
_COUNTED, _SHOWN = 2000, 20
_LONGEST_TEXT = 200
_QUANTILES = (0.01, 0.25, 0.5, 0.75, 0.99)
_BINS = 20


@dataclass
class Spread:
    """Of finite numbers. The quantiles come from the `SAMPLED` that drew the lowest lots."""

    count: int = 0
    total: float = 0
    ends: list[Any] = field(default_factory=list)
    sample: Numbers = field(default_factory=lambda: np.zeros(0))
    lots: Numbers = field(default_factory=lambda: np.zeros(0))

    def add(self, numbers: Numbers, random: "np.random.Generator") -> None:
        numbers = numbers[np.isfinite(numbers)]
        if len(numbers):
            ends, total = [numbers.min().item(), numbers.max().item()], float(numbers.sum(dtype=np.float64))
            self.merge(Spread(len(numbers), total, ends, numbers.astype(np.float64), random.random(len(numbers))))

    def merge(self, other: "Spread") -> None:
        self.count, self.total, ends = self.count + other.count, self.total + other.total, self.ends + other.ends
        self.ends = [min(ends), max(ends)] if ends else []
        self.sample, self.lots = np.concatenate([self.sample, other.sample]), np.concatenate([self.lots, other.lots])
        if len(self.lots) > SAMPLED:
            kept = np.argpartition(self.lots, SAMPLED)[:SAMPLED]
            self.sample, self.lots = self.sample[kept], self.lots[kept]

    def to_dict(self) -> dict[str, Any]:
        if not self.count:
            return {}
        lowest, highest = map(float, self.ends)
        shares = (self.sample / 2 - lowest / 2) / ((highest / 2 - lowest / 2) or 1)  # halves, which cannot overflow
        counts = np.bincount(np.minimum(shares * _BINS, _BINS - 1).astype(np.int64), minlength=_BINS)
        quantiles = np.quantile(self.sample, _QUANTILES, method="inverted_cdf").tolist()
        return {
            "min": self.ends[0],
            "max": self.ends[1],
            "mean": self.total / self.count if math.isfinite(self.total) else None,
            "quantiles": dict(zip(map(str, _QUANTILES), quantiles, strict=True)),
            "histogram": np.round(counts * self.count / len(self.sample)).astype(np.int64).tolist(),
        }


def _shortened(value: Any) -> Any:
    """Return the key under which a value is counted. For a long text, that is its beginning and a hash of all of it."""
    if isinstance(value, str) and len(value) > _LONGEST_TEXT:
        return value[:_LONGEST_TEXT] + xxhash.xxh3_128_hexdigest(value.encode())
    return value


def _shown(key: Any) -> Any:
    return f"{key[:_LONGEST_TEXT]}…" if isinstance(key, str) and len(key) > _LONGEST_TEXT else key


@dataclass
class Profile:
    """Of one column, or one field. `spread` is of its numbers, or of the lengths of its texts, bytes or lists."""

    feature: Feature
    count: int = 0
    nulls: int = 0
    spread: Spread = field(default_factory=Spread)
    common: Counter[Any] = field(default_factory=Counter)
    is_counted_exactly: bool = True
    times: list[Any] = field(default_factory=list)  # the first and the last

    def add(self, column: pa.Array, random: "np.random.Generator") -> None:
        self.count, self.nulls = self.count + len(column), self.nulls + column.null_count
        values, kind = column.drop_null(), column.type
        if not len(values) or not isinstance(self.feature, Value | ClassLabel | List):
            return
        if isinstance(self.feature, List):
            self.spread.add(columnar.list_lengths(values), random)
        elif pa.types.is_temporal(kind):
            ticks = values.view(pa.int32() if kind.bit_width == 32 else pa.int64())
            ends = pa.array(pc.min_max(ticks).as_py().values(), ticks.type).view(kind)
            self._note_times(nanoseconds.to_python(ends, use_pandas=False))
        elif pa.types.is_floating(kind) or pa.types.is_decimal(kind):
            self.spread.add(columnar.to_numpy(values.cast(pa.float64())), random)
        elif "binary" in str(kind):
            self.spread.add(columnar.to_numpy(pc.binary_length(values)), random)
        else:
            self._add_countable(values, random)

    def _add_countable(self, values: pa.Array, random: "np.random.Generator") -> None:
        if "string" in str(values.type):
            self.spread.add(columnar.to_numpy(pc.utf8_length(values)), random)
        elif pa.types.is_integer(values.type) and isinstance(self.feature, Value):
            self.spread.add(columnar.to_numpy(values), random)
        distinct, counts = pc.value_counts(values).flatten()
        most = np.argsort(-columnar.to_numpy(counts), kind="stable")[: self._most_counted + 1]
        keys = map(_shortened, distinct.take(most).to_pylist())
        self._count(Counter(dict(zip(keys, counts.take(most).to_pylist(), strict=True))))

    @property
    def _most_counted(self) -> int:
        return _COUNTED + (len(self.feature.names) if isinstance(self.feature, ClassLabel) else 0)

    def _count(self, more: Counter[Any]) -> None:
        self.common.update(more)
        if len(self.common) > self._most_counted:
            self.common, self.is_counted_exactly = Counter(dict(self.common.most_common(self._most_counted))), False

    def _note_times(self, more: list[Any]) -> None:
        times = self.times + more
        self.times = [min(times), max(times)] if times else []

    def merge(self, other: "Profile") -> None:
        self.count, self.nulls = self.count + other.count, self.nulls + other.nulls
        self.is_counted_exactly &= other.is_counted_exactly
        self.spread.merge(other.spread)
        self._count(other.common)
        self._note_times(other.times)

    def to_dict(self) -> dict[str, Any]:
        feature = self.feature
        shown = (
            "struct" if isinstance(feature, dict) else "list" if isinstance(feature, List) else types.describe(feature)
        )
        told: dict[str, Any] = {"type": shown, "count": self.count, "nulls": self.nulls}
        is_of_lengths = isinstance(feature, List) or "string" in shown or "binary" in shown
        told |= {"length": self.spread.to_dict()} if is_of_lengths and self.spread.count else self.spread.to_dict()
        told |= dict(zip(("min", "max"), map(str, self.times), strict=False))
        if self.common:
            names = dict(enumerate(feature.names)) if isinstance(feature, ClassLabel) else {}
            most = sorted(self.common.items(), key=lambda it: (-it[1], it[0]))[:_SHOWN]
            told["common"] = [[names.get(value, _shown(value)), count] for value, count in most]
            told["distinct"] = len(self.common) if self.is_counted_exactly else None
        return told
