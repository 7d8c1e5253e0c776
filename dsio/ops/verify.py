"""Checks a stored dataset against its records."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain
from typing import Any

from dsio.errors import DatasetError
from dsio.runtime.progress import Progress
from dsio.schema import schema, types
from dsio.schema.types import File
from dsio.sizes import counted, format_bytes
from dsio.storage import FileInfo, Folder, Storage, urls
from dsio.storage.parallel import in_threads
from dsio.table import files, hf_files, layout, versions
from dsio.table.inputs import read_inputs
from dsio.table.maintenance import history
from dsio.table.media import linked_paths
from dsio.table.records import Fragment, StoredFile
from dsio.table.scans.rows import row_count
from dsio.table.scans.scan import rows_of
from dsio.table.snapshot import Snapshot, readable_manifest


@dataclass(frozen=True)
class Problem:
    file: str
    problem: str

    @property
    def is_damage(self) -> bool:
        """Tells whether the file exists but has the wrong content."""
        return self.problem.startswith(("cut:", "damaged:"))

    def __str__(self) -> str:
        return f"{self.file}: {self.problem}"


@dataclass(frozen=True)
class VerifyReport:
    """Reports the number and size of the files that `verify` checked, and the problems that it found."""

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


def verify(folder: Folder, version: int | str | None, quick: bool, source: Storage, progress: Progress) -> VerifyReport:
    """Check a version's files, and the external files that it references, which are reached through `source`."""
    progress.phase("listing the dataset")
    snapshot = versions.newest(folder) if version is None else history.find(folder, version)
    if snapshot is None:
        if any(folder.storage.stat(folder / name) for name in (hf_files.STATE, hf_files.SPLITS)):
            raise DatasetError(f"{folder} has no checksums to verify: it has no {layout.STATE} folder")
        raise versions.no_dataset(folder)
    present, is_newest = folder.files(), versions.is_newest(snapshot)
    fragments, used, is_complete = _readable(snapshot, is_newest)
    gc_command, size = versions.shell_command("gc", folder), sum(file.size for file in used.values())
    progress.phase(f"verifying {counted(len(used), 'file')} ({format_bytes(size)})", "files")

    def check(file: StoredFile) -> Problem | None:
        places = layout.places(file.name)
        found = present.get(file.name) if is_newest else next(filter(None, map(present.get, places)), None)
        is_suspect = not is_complete and file.name.startswith(layout.MANIFESTS)
        fault = files.find_problem(folder, file, found, hashed=is_suspect or not quick)
        if found is None and layout.moved_name(layout.ASIDE, file.name) in present:
            fault = f"set aside by a command that was killed; put it back with: {gc_command}"
        progress.tick(1)
        return Problem(file.name, fault) if fault else None

    problems = [problem for problem in in_threads(check, used.values()) if problem]
    if is_newest:
        problems += [
            Problem(name, f"cut or damaged; repair it with: {gc_command}") for name in versions.damaged_copies(snapshot)
        ]
    if is_newest and is_complete:
        problems += [Problem(name, "stale: it does not match the commit") for name in hf_files.stale(snapshot)]
        advice = f"finish the job that wrote it, or if none is running: {gc_command} --older-than 0s"
        problems += [
            Problem(name, f"not in the dataset, but a glob counts it; {advice}")
            for name in _strays(snapshot, present, used)
        ]
    damaged = {problem.file for problem in problems}
    intact = [fragment for fragment in fragments if damaged.isdisjoint(part.shard.name for part in fragment.parts())]
    referenced = _referenced(snapshot, intact, progress)
    problems += _check_referenced(referenced, source, progress)
    return VerifyReport(len(used), size, len(referenced), problems)


def _readable(snapshot: Snapshot, is_newest: bool) -> tuple[list[Fragment], dict[str, StoredFile], bool]:
    """Return the fragments and files that the intact records list, and whether all manifests could be read."""
    folder, used = snapshot.folder, snapshot.records()
    listed = [readable_manifest(folder, manifest) for manifest in snapshot.version.manifests()]
    fragments = [fragment for some in listed for fragment in some or () if fragment.rows or is_newest]
    used += [file for fragment in fragments for file in fragment.files()]
    with suppress(DatasetError):
        used += snapshot.ingest_files()
    with_copies = [fragment for fragment in fragments if fragment.has_copies]
    used += chain.from_iterable(folder.map_requests(partial(files.readable_media, folder), with_copies))
    return fragments, {file.name: file for file in used}, None not in listed


def _strays(snapshot: Snapshot, present: dict[str, FileInfo], used: dict[str, StoredFile]) -> list[str]:
    """Return the shards in the dataset's folders that it does not use, except those kept by `--keep-old`."""
    strays = {name for name in present if layout.is_shard(name) and name not in used} - set(snapshot.left_for_readers())
    if strays:
        earlier = {layout.version_of(name) for name in present if name.startswith(layout.SUPERSEDED)}
        for number in filter(None, earlier):
            if other := versions.read(snapshot.folder, number):
                strays -= set(other.left_for_readers())
    return sorted(strays)


def _referenced(snapshot: Snapshot, fragments: list[Fragment], progress: Progress) -> dict[str, int | None]:
    """Return the external files that rows reference by path, each with its recorded size or None."""
    folder, features = snapshot.folder, schema.loads(snapshot.version.metadata.features)
    fragments = [fragment for fragment in fragments if any(part.referenced for part in fragment.parts())]
    names = [name for name, feature in features.items() if types.contains(feature, File)]
    paths: set[str] = set()
    progress.phase("finding the referenced files", "rows")
    for chunk in rows_of(folder, fragments, features).with_columns(names).chunks():
        paths.update(path for path in linked_paths(chunk, features) if not layout.is_media(path))
        progress.tick(row_count(chunk))
    sizes: dict[str, int] = {}
    progress.phase("reading their recorded sizes")
    with suppress(DatasetError):  # A damaged record has already been reported.
        if paths:
            recorded = chain.from_iterable(read_inputs(folder, snapshot.ingests()))
            by_identity = {urls.identity(path): path for path in paths}
            sizes |= {by_identity[file.url]: file.size for file in recorded if file.url in by_identity}
        for fragment in fragments:
            sizes |= files.read_links(folder, fragment).referenced
    return {path: sizes.get(path) for path in sorted(paths)}


def _check_referenced(sizes: dict[str, int | None], source: Storage, progress: Progress) -> Iterator[Problem]:
    progress.phase(f"checking {counted(len(sizes), 'referenced file')}", "files")
    for (path, size), found in zip(sizes.items(), in_threads(source.stat, sizes), strict=True):
        progress.tick(1)
        if found is None:
            yield Problem(urls.public(path), "missing: the dataset holds only its path; put it back, or link to it")
        elif size is not None and found.size != size:
            problem = f"changed: it has {found.size:,} bytes, not {size:,}, and the dataset holds only its path"
            yield Problem(urls.public(path), problem)
