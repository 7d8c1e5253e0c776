"""Checking a stored dataset against its commit."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dsio.errors import DatasetError
from dsio.features import columnar, schema, types
from dsio.features.types import Feature, File
from dsio.reader.rows import Rows
from dsio.reader.stored import ShardRef, StoredShards
from dsio.storage import Folder, Storage, urls
from dsio.storage.parallel import in_threads
from dsio.store import commits, files, hf_files, layout
from dsio.store.records import Contents, StoredFile


@dataclass(frozen=True)
class Problem:
    file: str
    problem: str

    def __str__(self) -> str:
        return f"{self.file}: {self.problem}"


@dataclass(frozen=True)
class VerifyReport:
    files: int
    bytes: int
    referenced: int
    problems: list[Problem]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}


def verify(folder: Folder, quick: bool, source: Storage, tick: Callable[[int], None]) -> VerifyReport:
    commit = commits.latest(folder)
    if commit is None:
        if any(folder.storage.stat(folder / name) for name in (hf_files.STATE, hf_files.SPLITS)):
            raise DatasetError(f"{folder} has no checksums to verify: it has no {layout.STATE} folder")
        raise commits.no_dataset(folder)
    present = folder.files()
    used = files.used_files(folder, commit.contents, tolerant=True)

    def check(file: StoredFile) -> Problem | None:
        fault = files.fault(folder, file, present.get(file.name), hashed=not quick)
        tick(1)
        return Problem(file.name, fault) if fault else None

    problems = [problem for problem in in_threads(check, used.values()) if problem]
    problems += [
        Problem(name, "stale: it does not match the commit")
        for name in hf_files.stale(folder, commit.contents, present)
    ]
    paths = sorted(set(_referenced_paths(folder, commit.contents, {problem.file for problem in problems})))
    for path, found in zip(paths, in_threads(source.stat, paths), strict=True):
        if found is None:
            problems.append(Problem(urls.public(path), "missing: the dataset holds only its path"))
    return VerifyReport(len(used), sum(file.size for file in used.values()), len(paths), problems)


def _referenced_paths(folder: Folder, contents: Contents, damaged: set[str]) -> Iterator[str]:
    features = schema.loads(contents.features)
    refs = [
        ShardRef(shard.name, shard.rows, shard.size, entry.receipt)
        for entry in contents.entries()
        for shard in entry.shards
        if entry.counts.referenced and not {shard.name, entry.receipt.name} & damaged
    ]
    found: list[str] = []

    def collect(column: pa.Array, feature: Feature, rows: columnar.Ints) -> pa.Array:
        if isinstance(feature, File):
            fields = columnar.fields_of(column)
            found.extend(pc.unique(fields["path"].filter(fields["bytes"].is_null()).drop_null()).to_pylist())
        return column

    names = tuple(name for name, feature in features.items() if types.holds(feature, File))
    for chunk in Rows.all(StoredShards(folder, refs, features)).with_columns(names).chunks():
        for name, column in chunk.items():
            columnar.map_leaves(column, features[name], collect)
        yield from (path for path in found if not layout.is_media(path))
        found.clear()
