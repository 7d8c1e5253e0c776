"""A change to a version, committed by creating the next number. Its cost follows what it changes."""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, TypeVar

from dsio.errors import DatasetError, MissingFileError
from dsio.storage import Folder
from dsio.storage.checksums import digest
from dsio.storage.faults import back_off
from dsio.table import hf_files, layout, mapped_rows, removal, settling, versions
from dsio.table.files import with_media, write_record
from dsio.table.packing import Item, Packing
from dsio.table.records import (
    ANY_NAME,
    COLUMN_FILES,
    FORMAT_VERSION,
    INPUT_LISTS,
    SCATTERED_ROWS,
    Counts,
    Fragment,
    IngestRecord,
    InputsRef,
    ManifestRef,
    Operation,
    StoredFile,
    StoredSplit,
    TableMetadata,
    Version,
)
from dsio.table.snapshot import Snapshot, read_manifest
from dsio.version import __version__

T = TypeVar("T")

MANIFEST_FRAGMENTS = 1024
_COMMIT_ATTEMPTS = 30
_INPUTS_ENTRIES = 4096


@dataclass(frozen=True)
class CommitConflict:
    """Nothing was committed: another writer took the number, or these new files were removed meanwhile."""

    files: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class CommitCleanup:
    """What a commit does beside changing the dataset."""

    runs: list[str] = field(default_factory=list)  # that end with it
    may_have_leftovers: bool = True  # whether they may have written files that it does not use
    keep_old: bool = False
    fsync: bool = False
    keeps_replaced: bool = False  # the files that it replaces stay for a day, unless `keep_old` leaves them in place
    is_delete: bool = False  # whatever may still hold its rows goes, unless a tag needs it


def until_committed(
    folder: Folder, read_head: Callable[[Folder], versions.Head], attempt: Callable[[versions.Head], T | None]
) -> T:
    """An attempt that gives None has lost the race for the next number, and is made again from the winner's version."""
    for count in range(_COMMIT_ATTEMPTS):
        head = read_head(folder)
        try:
            if (result := attempt(head)) is not None:
                return result
        except (DatasetError, MissingFileError):  # the winner removes what the loser is working on
            if versions.head(folder).number == head.number:
                raise
        back_off(0.1 * 2 ** min(count, 3))
    raise DatasetError(f"other writers keep changing {folder}; run the same command again")


def _entries(ingest: IngestRecord) -> int:
    return 1 + len(ingest.inputs) + len(ingest.input_lists) + len(ingest.units)


class Transaction:
    """Starts as the version at `head`, or empty if there is none that can be read."""

    def __init__(self, folder: Folder, head: versions.Head) -> None:
        self._folder, self._head, self._base = folder, head, head.snapshot
        self._id = secrets.token_hex(16)
        self._written: list[str] = []
        self._splits: dict[str, list[ManifestRef | Fragment]] = {}
        self._inputs: list[InputsRef | IngestRecord] = []
        if self._base:
            self._splits = {name: list(split.manifests) for name, split in self._base.version.splits.items()}
            self._inputs = list(self._base.version.inputs)

    def clear(self) -> None:
        """Remove all splits, and forget what was taken in."""
        self._splits, self._inputs = {}, []

    def rows(self, split: str) -> int:
        """As the split now stands."""
        return sum(piece.rows for piece in self._splits.get(split, ()))

    def add(self, split: str, fragments: list[Fragment]) -> None:
        """At the end of a split, which is made if it is new."""
        pieces = self._splits.setdefault(split, [])
        if fragments and not self.rows(split):
            pieces.clear()
        pieces += fragments

    def replace(self, split: str, fragments: list[Fragment]) -> None:
        """Make these all the fragments of a split. The manifests that still hold are shared with the base."""
        old = self._base.version.splits.get(split) if self._base else None
        by_first = {}
        for manifest in old.manifests if old else ():
            if listed := self._readable(manifest):
                by_first[listed[0].shard.name] = manifest, listed
        pieces: list[ManifestRef | Fragment] = []
        position = 0
        while position < len(fragments):
            shared, listed = by_first.get(fragments[position].shard.name, (None, []))
            if shared and fragments[position : position + len(listed)] == listed:
                pieces.append(shared)
                position += len(listed)
            else:
                pieces.append(fragments[position])
                position += 1
        self._splits[split] = pieces

    def record(self, ingest: IngestRecord) -> None:
        """Add to what was taken in."""
        self._inputs.append(ingest)

    def replace_ingests(self, ingests: list[IngestRecord]) -> None:
        """Make these all that was taken in."""
        try:
            is_same = self._base is not None and self._base.ingests() == ingests
        except DatasetError:
            is_same = False
        self._inputs = list(self._base.version.inputs) if self._base and is_same else list(ingests)

    def changes(self, metadata: TableMetadata) -> bool:
        """Whether a commit would differ from the base."""
        if self._base is None:
            return True
        base = self._base.version
        splits = [(name, split.manifests) for name, split in base.splits.items()]
        return (metadata, list(self._splits.items()), self._inputs) != (base.metadata, splits, base.inputs)

    def commit(
        self, metadata: TableMetadata, operation: Operation, ending: CommitCleanup, sole_job: str = ""
    ) -> Snapshot | CommitConflict:
        """Returns the new version, after settling it."""
        folder, base, number = self._folder, self._base, self._head.number + 1
        if base and base.format_version < FORMAT_VERSION:
            self._unpack_format_1(base)
        new_files, dropped, ends_base = self._difference()
        superseded = dropped | self._abandoned(new_files.keys(), ends_base)
        appended, inputs = self._appended(metadata), self._stored_inputs()
        needs = {COLUMN_FILES: bool(metadata.sidecar_columns), INPUT_LISTS: any(ref.has_input_lists for ref in inputs)}
        before = base.version.metadata if base else None
        metadata = mapped_rows.stored(folder, metadata, before, lambda rows: self._write(layout.INPUTS, rows))
        needs[SCATTERED_ROWS] = bool(metadata.maps and metadata.maps.scattered)
        version = Version(
            number=number,
            id=self._id,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            dsio_version=__version__,
            operation=operation,
            metadata=metadata,
            splits={name: self._stored_split(pieces, metadata) for name, pieces in self._splits.items()},
            inputs=inputs,
            next_shard=self._next_shard(),
            whole_since=base.version.whole_since if base and not ends_base else number,
            sole_job=sole_job,
            superseded=self._write(layout.SUPERSEDED, sorted(superseded)) if superseded else None,
            keeps_old=ending.keep_old,
            keeps_replaced=ending.keeps_replaced and not ending.keep_old,
            last_delete=number if ending.is_delete else base.version.last_delete if base else 0,
            ended_runs=ending.runs,
            requires=[name for name, is_needed in needs.items() if is_needed],
        )
        unusable = removal.unusable(folder, new_files.values())
        is_durable = ending.fsync or (bool(dropped) and not ending.keep_old)  # new data is safe before old data goes
        if is_durable and not unusable:
            folder.sync([*new_files, *self._written, *(Snapshot(folder, version).files() if ending.fsync else ())])
        if unusable or not versions.create(folder, version):
            folder.delete_all(self._written)
            return CommitConflict(unusable)
        if is_durable:
            folder.sync([layout.commit_name(number)])
        if base is None or base.format_version < FORMAT_VERSION:
            versions.bar_older_writers(folder)
        snapshot = Snapshot(folder, version)
        settling.settle(snapshot, appended, ending.may_have_leftovers, new_files)
        return snapshot

    def _readable(self, manifest: ManifestRef) -> list[Fragment] | None:
        try:
            return read_manifest(self._folder, manifest)
        except DatasetError:
            return None

    def _unpack_format_1(self, base: Snapshot) -> None:
        """Its records cannot be shared, so all that stays of them is stored anew."""
        for name, pieces in self._splits.items():
            self._splits[name] = [it for piece in pieces for it in _unpacked(piece, lambda ref: ref.inline)]
        self._inputs = [it for piece in self._inputs for it in _unpacked(piece, base.read_inputs)]

    def _loose(self) -> list[Fragment]:
        return [piece for pieces in self._splits.values() for piece in pieces if isinstance(piece, Fragment)]

    def _difference(self) -> tuple[dict[str, StoredFile], set[str], bool]:
        """The files that come, the names of those that go, and whether the base is no longer whole without them."""
        folder, base = self._folder, self._base
        shared = {piece.file for pieces in self._splits.values() for piece in pieces if isinstance(piece, ManifestRef)}
        unshared = [it for it in (base.version.manifests() if base else ()) if it.file not in shared]
        listed = list(folder.overlapped(self._readable, unshared))
        before = {tuple(fragment.files()): fragment for fragments in listed for fragment in fragments or ()}
        after = {tuple(fragment.files()): fragment for fragment in self._loose()}
        coming = with_media(folder, [fragment for files, fragment in after.items() if files not in before])
        coming += [file for piece in self._inputs if isinstance(piece, IngestRecord) for file in piece.files()]
        leaving = [fragment for files, fragment in before.items() if files not in after]
        going = {file.name for fragment in leaving for file in _files_if_readable(folder, fragment)}
        if base and not all(ref in self._inputs for ref in base.version.inputs):
            going |= _ingest_files_if_readable(base)
        new_files = {file.name: file for file in coming if file.name not in going}
        is_unknown = None in listed or self._head.damage is not None
        if is_unknown:
            going |= self._shards_of_no_run() - {it.shard.name for it in after.values()} - self._shared_shards()
        going -= {file.name for file in coming}
        removes_rows = any(part.shard.name in going for it in leaving if it.rows for part in it.parts())
        removes_lists = any(name.startswith(f"{layout.INPUT_LISTS}/") for name in going)
        return new_files, going, is_unknown or removes_rows or removes_lists

    def _shared_shards(self) -> set[str]:
        shared = (piece for pieces in self._splits.values() for piece in pieces if isinstance(piece, ManifestRef))
        return {fragment.shard.name for manifest in shared for fragment in read_manifest(self._folder, manifest)}

    def _shards_of_no_run(self) -> set[str]:
        """Where a damaged record hides which shards the base had, these are the ones that it may have had."""
        running = set(map(layout.run_of, self._folder.files(layout.RUNS)))
        shards = filter(layout.is_shard, self._folder.files(depth=2))
        return {name for name in shards if layout.run_of(name) not in running}

    def _abandoned(self, new_files: Iterable[str], ends_base: bool) -> set[str]:
        """Files that the base does not use, and that nothing can use after this commit."""
        folder, base, names = self._folder, self._base, set()
        if base is None or base.format_version < FORMAT_VERSION:  # the unfinished jobs of format 1 cannot go on
            names = {name for name in folder.files() if layout.run_of(name) == layout.FORMAT_1} - set(new_files)
            if base:
                fragments = [fragment for manifest in base.version.manifests() for fragment in manifest.inline]
                names -= {it.shard.name for it in fragments} | {file.name for file in base.records()}
                names -= set(base.left_for_readers())
        if ends_base:  # the records of the versions that can no longer be read
            since = base.version.whole_since if base else 1
            records = [*folder.files(layout.MANIFESTS), *folder.files(layout.INPUTS)]
            names |= {name for name in records if since <= (layout.version_of(name) or 0) <= self._head.number}
            if base:  # the oldest of them may have shared records with the version before it
                oldest = versions.read(folder, since) if since < base.number else None
                names |= {file.name for snapshot in (base, oldest) if snapshot for file in snapshot.records()}
        return names

    def _appended(self, metadata: TableMetadata) -> hf_files.Appended | None:
        """None unless each split of the base only grew at its end."""
        base = self._base
        if base is None or (metadata.format, metadata.is_dict) != (
            base.version.metadata.format,
            base.version.metadata.is_dict,
        ):
            return None
        appended = {}
        for name, split in base.version.splits.items():
            pieces, count = self._splits.get(name, []), len(split.manifests)
            added = [piece.shard.name for piece in pieces[count:] if isinstance(piece, Fragment)]
            if pieces[:count] != split.manifests:
                return None
            appended[name] = split, added
        return appended

    def _next_shard(self) -> int:
        shares = any(isinstance(piece, ManifestRef) for pieces in self._splits.values() for piece in pieces)
        floor = self._base.version.next_shard if self._base and shares else 0
        return max([floor, *(layout.shard_number(it.shard.name) + 1 for it in self._loose() if it.rows)])

    def _write(self, kind: str, record: Any) -> StoredFile:
        name = layout.record_name(kind, self._head.number + 1, self._id, len(self._written))
        self._written.append(name)
        return write_record(self._folder, name, record)

    def _stored_split(self, pieces: list[ManifestRef | Fragment], metadata: TableMetadata) -> StoredSplit:
        packing = Packing[Fragment, ManifestRef](
            limit=MANIFEST_FRAGMENTS,
            size_of_item=lambda fragment: 1,
            size_of_ref=lambda manifest: manifest.fragments,
            read=lambda manifest: read_manifest(self._folder, manifest),
            write=lambda fragments: ManifestRef.of(fragments, self._write(layout.MANIFESTS, fragments)),
        )
        manifests = packing.pack(pieces)
        return StoredSplit(manifests, digest([metadata.features, [manifest.content for manifest in manifests]]))

    def _stored_inputs(self) -> list[InputsRef]:
        def write(ingests: list[IngestRecord]) -> InputsRef:
            has_inputs = any(ingest.inputs or ingest.input_lists for ingest in ingests)
            return InputsRef(
                file=self._write(layout.INPUTS, ingests),
                entries=sum(map(_entries, ingests)),
                counts=Counts.total(ingest.counts() for ingest in ingests),
                names=ANY_NAME if has_inputs else None,
                has_deduped=any(ingest.deduped for ingest in ingests),
                has_input_lists=any(ingest.input_lists for ingest in ingests),
            )

        packing = Packing[IngestRecord, InputsRef](
            limit=_INPUTS_ENTRIES,
            size_of_item=_entries,
            size_of_ref=lambda ref: ref.entries,
            read=lambda ref: self._base.read_inputs(ref) if self._base else [],
            write=write,
        )
        return packing.pack(self._inputs)


def _unpacked(piece: Any, read: Callable[[Any], list[Item]]) -> list[Item]:
    return read(piece) if isinstance(piece, ManifestRef | InputsRef) else [piece]


def _files_if_readable(folder: Folder, fragment: Fragment) -> list[StoredFile]:
    """Copied media that a damaged record hides is left for gc."""
    try:
        return with_media(folder, [fragment]) if fragment.has_copies else fragment.files()
    except DatasetError:
        return fragment.files()


def _ingest_files_if_readable(snapshot: Snapshot) -> set[str]:
    try:
        return {file.name for file in snapshot.ingest_files()}
    except DatasetError:
        return set()
