"""Profiles all columns and their nested fields in parallel, without writing anything."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from dsio.errors import MediaError, MissingFileError, TypeMismatch
from dsio.media import codecs
from dsio.media.encoded import StoredMedia
from dsio.runtime.runner import Runner
from dsio.runtime.stage import Attempt, Stage, Task
from dsio.schema import columnar
from dsio.schema.arrays import Numbers
from dsio.schema.profile import Distribution, Profile
from dsio.schema.types import Audio, Feature, File, List, Video
from dsio.storage import urls
from dsio.storage.parallel import in_threads
from dsio.table.scans.rows import Rows, even_share
from dsio.values.decode import MediaAccess

_BYTES_A_TASK = 2**27
_FILE = np.dtype([("key", np.uint64), ("size", np.int64), ("seconds", np.float64)])

Intervals = list[tuple[float, float]]


def _union(intervals: Intervals) -> Intervals:
    merged: Intervals = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    return merged


def _length(intervals: Intervals) -> float:
    return sum(max(0, end - start) for start, end in intervals)


def _key(path: str) -> int:
    return xxhash.xxh3_64_intdigest(path.encode())


def _measure(value: StoredMedia) -> tuple[int, float] | None:
    """Return a media value's bytes and seconds from its headers, or None if it is unreadable or only a web URL."""
    if value.data is None and urls.is_web(value.path or ""):
        return None
    with suppress(MediaError, TypeMismatch, MissingFileError):
        with value.open() as file:
            size = file.seek(0, 2)
        return size, codecs.seconds(value) if isinstance(value.kind, Audio | Video) else 0
    return None


@dataclass
class _WholeFiles:
    """Collects the distinct files that rows name by path. There may be millions, so each takes only 24 bytes."""

    parts: list[Numbers] = field(default_factory=list)  # arrays of `_FILE`; only the first is deduplicated
    unchecked: int = 0  # the number of files in the other parts

    def add(self, files: Numbers) -> None:
        self.parts.append(files)
        self.unchecked += len(files)
        if self.unchecked > len(self.parts[0]):
            self.distinct()

    def distinct(self) -> Numbers:
        """Deduplicate the collected files, and return them sorted by the hash of their paths."""
        files = np.concatenate([np.zeros(0, _FILE), *self.parts])
        self.parts, self.unchecked = [files[np.unique(files["key"], return_index=True)[1]]], 0
        return self.parts[0]


@dataclass
class MediaProfile:
    """Sums up the sizes and durations of one column's media. A file counts once, however many rows name it.

    If rows name only segments of a file, its duration is the time that those segments cover.
    """

    embedded: Distribution = field(default_factory=Distribution)  # the sizes of values that have their own bytes
    embedded_seconds: float = 0
    whole: _WholeFiles = field(default_factory=_WholeFiles)
    segmented: dict[int, tuple[int, Intervals]] = field(default_factory=dict)  # the size and the segments, by key
    unreadable: int = 0

    def add(self, values: list[StoredMedia], random: "np.random.Generator") -> None:
        by_file = defaultdict[Any, list[StoredMedia]](list)
        for number, value in enumerate(values):
            by_file[value.whole().path if value.data is None else number].append(value)
        files = [named[0].whole() for named in by_file.values()]
        measure = map if all(file.data is not None for file in files) else in_threads
        sizes, whole = [], []
        for (path, named), found in zip(by_file.items(), measure(_measure, files), strict=True):
            if found is None:
                self.unreadable += len(named)
                continue
            size, seconds = found
            segments = [value.segment for value in named if value.segment]
            intervals = [(segment.start, min(seconds, segment.end or math.inf)) for segment in segments]
            if not isinstance(path, str):
                sizes.append(size)
                self.embedded_seconds += _length(intervals) if segments else seconds
            elif len(segments) < len(named):
                whole.append((_key(path), size, seconds))
            else:
                self._add_segments(_key(path), size, intervals)
        self.embedded.add(np.array(sizes, np.int64), random)
        if whole:
            self.whole.add(np.array(whole, _FILE))

    def _add_segments(self, key: int, size: int, intervals: Intervals) -> None:
        self.segmented[key] = size, _union(intervals + self.segmented.get(key, (0, []))[1])

    def merge(self, other: "MediaProfile") -> None:
        self.embedded.merge(other.embedded)
        self.embedded_seconds += other.embedded_seconds
        self.unreadable += other.unreadable
        self.whole.add(other.whole.distinct())
        for key, (size, intervals) in other.segmented.items():
            self._add_segments(key, size, intervals)

    def to_dict(self, kind: Feature) -> dict[str, Any]:
        whole, keys = self.whole.distinct(), np.array(sorted(self.segmented), np.uint64)
        segmented = [self.segmented[key] for key in keys[~np.isin(keys, whole["key"])].tolist()]
        sizes, random = replace(self.embedded), np.random.default_rng(0)
        sizes.add(whole["size"], random)
        sizes.add(np.array([size for size, _ in segmented], np.int64), random)
        summary = {
            "files": sizes.count,
            "bytes": int(sizes.total),
            "size": sizes.to_dict(),
            "unreadable": self.unreadable,
        }
        seconds = self.embedded_seconds + float(whole["seconds"].sum()) + sum(_length(parts) for _, parts in segmented)
        return summary | {"hours": seconds / 3600} if isinstance(kind, Audio | Video) else summary


def _with_fields(path: str, column: pa.Array, feature: Feature) -> Iterator[tuple[str, pa.Array, Feature]]:
    """Yield a column and all its nested fields with their paths. The items of a list have its path plus `[]`."""
    yield path, column, feature
    if isinstance(feature, dict):
        for name, inner in columnar.fields_of(column).items():
            yield from _with_fields(f"{path}.{name}", inner, feature[name])
    elif isinstance(feature, List):
        yield from _with_fields(f"{path}[]", column.flatten(), feature.feature)


@dataclass
class Profiles:
    values: dict[str, Profile] = field(default_factory=dict)
    media: defaultdict[str, MediaProfile] = field(default_factory=lambda: defaultdict(MediaProfile))

    @staticmethod
    def of(rows: Rows, media: MediaAccess, seed: int = 0, check_stop: Any = lambda: None) -> "Profiles":
        profiles, random = Profiles(), np.random.default_rng(seed)
        for chunk in rows.chunks() if len(rows) else [rows.no_rows()]:
            check_stop()
            for name, feature in rows.features.items():
                for path, column, inner in _with_fields(name, media.locate(chunk[name], feature), feature):
                    profiles.values.setdefault(path, Profile(inner)).add(column, random)
                    if isinstance(inner, File):
                        files = filter(None, column.to_pylist())
                        values = [StoredMedia(inner, file["bytes"], file["path"], media.storage) for file in files]
                        profiles.media[path].add(values, random)
        return profiles

    def merge(self, other: "Profiles") -> None:
        for path, profile in other.values.items():
            self.values.setdefault(path, Profile(profile.feature)).merge(profile)
        for path, files in other.media.items():
            self.media[path].merge(files)

    def to_dict(self) -> dict[str, dict[str, Any]]:
        return {
            path: found.to_dict() | (self.media[path].to_dict(found.feature) if isinstance(found.feature, File) else {})
            for path, found in self.values.items()
        }


@dataclass
class ProfileRows(Stage[tuple[str, int, int], Profiles]):
    """Profiles a range of rows. A task's work is the split, the start and the stop."""

    phase = "reading"

    splits: dict[str, Rows]
    media: MediaAccess

    def __call__(self, task: Task[tuple[str, int, int]], attempt: Attempt) -> Profiles:
        split, start, stop = task.work
        return Profiles.of(self.splits[split].select(slice(start, stop)), self.media, start, attempt.check_stop)


def profile(splits: dict[str, Rows], media: MediaAccess, runner: Runner) -> dict[str, Any]:
    """Compute each split's row count and column statistics. Results are merged as they arrive, to bound memory."""
    tasks = []
    for split, rows in splits.items():
        count = max(1, min(len(rows), math.ceil(len(rows) * rows.row_bytes / _BYTES_A_TASK)))
        for number in range(count):
            share = even_share(len(rows), count, number)
            weight = int(len(share) * rows.row_bytes)
            tasks.append(Task(f"{split} {share.start}", weight, (split, share.start, share.stop)))
    whole = {split: Profiles() for split in splits}
    for task, part in runner.execute(ProfileRows(splits, media), tasks, [task.weight for task in tasks]):
        whole[task.work[0]].merge(part)
    return {split: {"rows": len(rows), "columns": whole[split].to_dict()} for split, rows in splits.items()}
