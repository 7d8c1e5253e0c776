"""Profiles of all columns and their fields, in parallel. Nothing is written."""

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
from dsio.features import columnar
from dsio.features.arrays import Numbers
from dsio.features.decode import MediaAccess
from dsio.features.media import codecs
from dsio.features.media.encoded import StoredMedia
from dsio.features.profile import Profile, Spread
from dsio.features.types import Audio, Feature, File, List, Video
from dsio.run.runner import Runner
from dsio.run.stage import Attempt, Stage, Task
from dsio.storage import urls
from dsio.storage.parallel import in_threads
from dsio.table.rows import Rows, even_share

_BYTES_A_TASK = 2**27
_FILE = np.dtype([("key", np.uint64), ("size", np.int64), ("seconds", np.float64)])

Stretches = list[tuple[float, float]]


def _joined(stretches: Stretches) -> Stretches:
    joined: Stretches = []
    for start, end in sorted(stretches):
        if joined and start <= joined[-1][1]:
            start, end = joined[-1][0], max(end, joined.pop()[1])
        joined.append((start, end))
    return joined


def _length(stretches: Stretches) -> float:
    return sum(max(0, end - start) for start, end in stretches)


def _key(path: str) -> int:
    return xxhash.xxh3_64_intdigest(path.encode())


def _measured(value: StoredMedia) -> tuple[int, float] | None:
    """Its bytes and seconds, from its headers. None for one that is missing or cannot be read."""
    if value.data is None and urls.is_web(value.path or ""):
        return None
    with suppress(MediaError, TypeMismatch, MissingFileError):
        with value.open() as file:
            size = file.seek(0, 2)
        return size, codecs.seconds(value) if isinstance(value.kind, Audio | Video) else 0
    return None


@dataclass
class _WholeFiles:
    """The distinct files that rows name by their paths. There may be many millions, so each takes only 24 bytes."""

    parts: list[Numbers] = field(default_factory=list)  # of `_FILE`; only the first is sure to have no repeats
    unchecked: int = 0  # the files in the other parts

    def add(self, files: Numbers) -> None:
        self.parts.append(files)
        self.unchecked += len(files)
        if self.unchecked > len(self.parts[0]):
            self.distinct()

    def distinct(self) -> Numbers:
        """Drop the repeats, and return the files in the order of their keys."""
        files = np.concatenate([np.zeros(0, _FILE), *self.parts])
        self.parts, self.unchecked = [files[np.unique(files["key"], return_index=True)[1]]], 0
        return self.parts[0]


@dataclass
class MediaProfile:
    """The sizes and durations of one column's media. A file counts once, in however many rows and shards it is named.

    Of a file that rows name only segments of, the time that those cover counts.
    """

    embedded: Spread = field(default_factory=Spread)  # the sizes of values that have their own bytes
    embedded_seconds: float = 0
    whole: _WholeFiles = field(default_factory=_WholeFiles)
    segmented: dict[int, tuple[int, Stretches]] = field(default_factory=dict)  # the size and the segments, by key
    unreadable: int = 0

    def add(self, values: list[StoredMedia], random: "np.random.Generator") -> None:
        by_file = defaultdict[Any, list[StoredMedia]](list)
        for number, value in enumerate(values):
            by_file[value.whole().path if value.data is None else number].append(value)
        files = [named[0].whole() for named in by_file.values()]
        measure = map if all(file.data is not None for file in files) else in_threads
        sizes, whole = [], []
        for (path, named), found in zip(by_file.items(), measure(_measured, files), strict=True):
            if found is None:
                self.unreadable += len(named)
                continue
            size, seconds = found
            segments = [value.segment for value in named if value.segment]
            stretches = [(segment.start, min(seconds, segment.end or math.inf)) for segment in segments]
            if not isinstance(path, str):
                sizes.append(size)
                self.embedded_seconds += _length(stretches) if segments else seconds
            elif len(segments) < len(named):
                whole.append((_key(path), size, seconds))
            else:
                self._add_segments(_key(path), size, stretches)
        self.embedded.add(np.array(sizes, np.int64), random)
        if whole:
            self.whole.add(np.array(whole, _FILE))

    def _add_segments(self, key: int, size: int, stretches: Stretches) -> None:
        self.segmented[key] = size, _joined(stretches + self.segmented.get(key, (0, []))[1])

    def merge(self, other: "MediaProfile") -> None:
        self.embedded.merge(other.embedded)
        self.embedded_seconds += other.embedded_seconds
        self.unreadable += other.unreadable
        self.whole.add(other.whole.distinct())
        for key, (size, stretches) in other.segmented.items():
            self._add_segments(key, size, stretches)

    def to_dict(self, kind: Feature) -> dict[str, Any]:
        whole, keys = self.whole.distinct(), np.array(sorted(self.segmented), np.uint64)
        segmented = [self.segmented[key] for key in keys[~np.isin(keys, whole["key"])].tolist()]
        sizes, random = replace(self.embedded), np.random.default_rng(0)
        sizes.add(whole["size"], random)
        sizes.add(np.array([size for size, _ in segmented], np.int64), random)
        told = {"files": sizes.count, "bytes": int(sizes.total), "size": sizes.to_dict(), "unreadable": self.unreadable}
        seconds = self.embedded_seconds + float(whole["seconds"].sum()) + sum(_length(parts) for _, parts in segmented)
        return told | {"hours": seconds / 3600} if isinstance(kind, Audio | Video) else told


def _with_fields(path: str, column: pa.Array, feature: Feature) -> Iterator[tuple[str, pa.Array, Feature]]:
    """The items of a list have its path and `[]`."""
    yield path, column, feature
    if isinstance(feature, dict):
        for name, inner in columnar.fields_of(column).items():
            yield from _with_fields(f"{path}.{name}", inner, feature[name])
    elif isinstance(feature, List):
        yield from _with_fields(f"{path}[]", column.flatten(), feature.feature)


@dataclass
class Profiles:
    """By the paths of columns and fields."""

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
                        files = (it for it in column.to_pylist() if it)
                        profiles.media[path].add(
                            [StoredMedia(inner, it["bytes"], it["path"], media.storage) for it in files], random
                        )
        return profiles

    def merge(self, other: "Profiles") -> None:
        for path, profile in other.values.items():
            self.values.setdefault(path, Profile(profile.feature)).merge(profile)
        for path, files in other.media.items():
            self.media[path].merge(files)

    def to_dict(self) -> dict[str, dict[str, Any]]:
        return {
            path: it.to_dict() | (self.media[path].to_dict(it.feature) if isinstance(it.feature, File) else {})
            for path, it in self.values.items()
        }


@dataclass
class ProfileRows(Stage[tuple[str, int, int], Profiles]):
    """A task has a split, and the start and the stop of some of its rows."""

    phase = "reading"

    splits: dict[str, Rows]
    media: MediaAccess

    def __call__(self, task: Task[tuple[str, int, int]], attempt: Attempt) -> Profiles:
        split, start, stop = task.work
        return Profiles.of(self.splits[split].select(slice(start, stop)), self.media, start, attempt.check_stop)


def profile(splits: dict[str, Rows], media: MediaAccess, runner: Runner) -> dict[str, Any]:
    """For each split, its `rows` and `columns`. Results are added up as they come, so that the driver holds few."""
    tasks = []
    for split, rows in splits.items():
        count = max(1, min(len(rows), math.ceil(len(rows) * rows.row_bytes / _BYTES_A_TASK)))
        shares = (even_share(len(rows), count, number) for number in range(count))
        tasks += [
            Task(f"{split} {it.start}", int(len(it) * rows.row_bytes), (split, it.start, it.stop)) for it in shares
        ]
    whole = {split: Profiles() for split in splits}
    for task, part in runner.execute(ProfileRows(splits, media), tasks, [task.weight for task in tasks]):
        whole[task.work[0]].merge(part)
    return {split: {"rows": len(rows), "columns": whole[split].to_dict()} for split, rows in splits.items()}
