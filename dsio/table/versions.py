"""Reads and creates the numbered commit files. A dataset changes only at the moment when the next one is created."""

import re
import secrets
import shlex
from dataclasses import dataclass, replace

import msgspec

from dsio.errors import DamagedVersionError, DatasetError
from dsio.formats import SHARD_FORMATS
from dsio.storage import Folder, urls
from dsio.storage.checksums import checksum
from dsio.table import layout
from dsio.table.files import readable_record
from dsio.table.migrations import format1
from dsio.table.records import FORMAT_VERSION, SUPPORTED_REQUIREMENTS, Version
from dsio.table.snapshot import Snapshot
from dsio.version import __version__


class _Envelope(msgspec.Struct):
    format_version: int
    checksum: str = ""
    version: msgspec.Raw = msgspec.Raw()


class _Marker(msgspec.Struct):
    format_version: int
    id: str = ""


@dataclass(frozen=True)
class Head:
    """Gives the highest version number that is taken, and that version's snapshot if it can be read."""

    number: int
    snapshot: Snapshot | None
    damage: DamagedVersionError | None = None

    def readable(self) -> Snapshot | None:
        """Return the snapshot, or None if nothing is committed yet. Raise if the commit is damaged."""
        if self.damage:
            raise self.damage
        return self.snapshot


def shell_command(name: str, folder: Folder, *arguments: object) -> str:
    """Format `dsio NAME FOLDER ARGUMENTS…` with shell quoting, for advice in error messages."""
    return shlex.join(["dsio", name, str(folder), *map(str, arguments)])


def _too_new(folder: Folder, what: str) -> DatasetError:
    return DatasetError(f"{folder} has {what}, which is newer than what dsio {__version__} knows; upgrade dsio")


def encode(version: Version) -> bytes:
    """Serialise a version as the JSON of its commit file, with the format version and a checksum."""
    record = msgspec.json.encode(version)
    return msgspec.json.encode(_Envelope(FORMAT_VERSION, checksum(record), msgspec.Raw(record)))


def _decode(folder: Folder, data: bytes) -> Snapshot | None:
    """Return the snapshot in a commit file's content, or None if the content is damaged."""
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
        if envelope.format_version > FORMAT_VERSION:
            raise _too_new(folder, f"format version {envelope.format_version}")
        if envelope.format_version == 1:
            return format1.decode(folder, data)
        if checksum(envelope.version) != envelope.checksum:
            return None
        version = msgspec.json.decode(envelope.version, type=Version)
    except (ValueError, KeyError):
        return None
    if unknown := set(version.requires) - SUPPORTED_REQUIREMENTS:
        raise _too_new(folder, min(unknown))
    if version.metadata.format not in SHARD_FORMATS:
        raise _too_new(folder, f"shards in the format {version.metadata.format}")
    return Snapshot(folder, version)


def _read(folder: Folder, name: str) -> Snapshot | None:
    data = folder.read_if_present(name)
    return None if data is None else _decode(folder, data)


def numbers(folder: Folder) -> list[int]:
    """Return the numbers of all commit files, including damaged ones, in ascending order."""
    names = (name.rpartition("/")[2] for name in folder.files(layout.COMMITS))
    return sorted(int(name.removesuffix(".json")) for name in names if re.fullmatch(r"\d+\.json", name))


def read(folder: Folder, number: int) -> Snapshot | None:
    """Return a version, or None if its commit file is missing or damaged."""
    return _read(folder, layout.commit_name(number))


def recovery_advice(folder: Folder, number: int) -> str:
    """Return the advice for a dataset whose newest version, `number`, is damaged beyond repair."""
    overwrite = "Run the command that made the dataset again with --overwrite"
    if number == 1:
        return overwrite
    return f"{overwrite}, or go back to the version before: {shell_command('restore', folder, number - 1)}"


def _damaged(folder: Folder, number: int, what: str = "cut or damaged") -> Head:
    message = f"{folder}/{layout.commit_name(number)} is {what}. {recovery_advice(folder, number)}"
    return Head(number, None, DamagedVersionError(message))


def _is_deleted(folder: Folder, number: int) -> bool:
    """Return whether a commit file was lost: the version's records exist, and the run that wrote them has ended."""
    has_records = any(layout.version_of(name) == number for name in folder.files(layout.MANIFESTS))
    return (
        has_records and not folder.files(layout.RUNS) and not folder.storage.stat(folder / layout.commit_name(number))
    )


def head(folder: Folder) -> Head:
    """Find the newest version. newest.json copies a recent commit, to save a listing and to survive damage."""
    copy = _read(folder, layout.NEWEST)
    if copy is None:
        number = max(numbers(folder), default=0)
        snapshot = read(folder, number) if number else None
        if snapshot and snapshot.format_version == FORMAT_VERSION and _is_deleted(folder, number + 1):
            return _damaged(folder, number + 1, "missing")
    else:
        number, later = copy.number, None
        while (data := folder.read_if_present(layout.commit_name(number + 1))) is not None:
            number, later = number + 1, data
        snapshot = replace(copy, is_finalized=True) if later is None else _decode(folder, later)
    return Head(number, snapshot) if snapshot or not number else _damaged(folder, number)


def newest(folder: Folder) -> Snapshot | None:
    """Return the newest version, or None if nothing is committed."""
    return head(folder).readable()


def require_newest(folder: Folder) -> Snapshot:
    """Return the newest version, or raise `DatasetError` if nothing is committed."""
    snapshot = newest(folder)
    if snapshot is None:
        raise no_dataset(folder)
    return snapshot


def is_newest(snapshot: Snapshot) -> bool:
    """Return whether no commit has followed this version."""
    return snapshot.folder.read_if_present(layout.commit_name(snapshot.number + 1)) is None


def create(folder: Folder, version: Version) -> bool:
    """Commit a version. Return False if another writer took its number first.

    Commit files are never deleted, because a slow writer could then take a number that was already used.
    """
    data = encode(version)
    stored = folder.storage.create(folder / layout.commit_name(version.number), data)
    return stored == data or version.id.encode() in stored  # A later delete may already have redacted the file.


def mark_finalized(snapshot: Snapshot) -> None:
    """Write newest.json. This is the last step after a commit, so it tells later writers that cleanup is done."""
    if snapshot.format_version == FORMAT_VERSION:
        snapshot.folder.write(layout.NEWEST, encode(snapshot.version))


def damaged_copies(snapshot: Snapshot) -> list[str]:
    """List which of the newest commit file, its copy newest.json, and format.json need repair."""
    folder, commit = snapshot.folder, layout.commit_name(snapshot.number)
    marker, has_commit = folder.at_once(
        lambda: _marker(folder), lambda: not snapshot.is_finalized or _read(folder, commit) is not None
    )
    names = [] if marker else [layout.MARKER]
    if not has_commit:
        names.append(commit)
    if not snapshot.is_finalized and folder.storage.stat(folder / layout.NEWEST) and not _read(folder, layout.NEWEST):
        names.append(layout.NEWEST)
    return names


def repair_copies(snapshot: Snapshot) -> None:
    """Restore the newest commit file or newest.json from the other, and rewrite a damaged format.json."""
    for name in damaged_copies(snapshot):
        if name == layout.MARKER:
            snapshot.folder.write(name, _new_marker(snapshot.format_version))
        elif snapshot.format_version == FORMAT_VERSION:
            snapshot.folder.write(name, encode(snapshot.version))


def _new_marker(format_version: int) -> bytes:
    return msgspec.json.encode(_Marker(format_version, secrets.token_hex(16)))


def _marker(folder: Folder) -> _Marker | None:
    marker = readable_record(folder, layout.MARKER, _Marker)
    if marker and marker.format_version > FORMAT_VERSION:
        raise _too_new(folder, f"format version {marker.format_version}")
    return marker


def marker_id(folder: Folder) -> str | None:
    """Return the random id in format.json, or None. A worker checks with it that it sees the driver's folder."""
    marker = _marker(folder)
    return marker.id if marker else None


def is_claimed(folder: Folder) -> bool:
    """Return whether dsio has begun to write to this folder."""
    return _marker(folder) is not None or folder.storage.stat(folder / layout.MARKER) is not None


def claim(folder: Folder) -> str:
    """Mark the folder as a dsio dataset by creating format.json if needed. Return the random id in that file."""
    if marker := _marker(folder):
        return marker.id
    folder.storage.create(folder / layout.MARKER, _new_marker(FORMAT_VERSION))
    if _marker(folder) is None:  # A damaged marker was already there.
        folder.write(layout.MARKER, _new_marker(FORMAT_VERSION))
    return str(marker_id(folder))


def upgrade_marker(folder: Folder) -> None:
    """Update the format version in format.json, so that a release that knows only format 1 refuses to write.

    Such a release would delete the files that a tag keeps.
    """
    marker = _marker(folder)
    if marker and marker.format_version < FORMAT_VERSION:
        folder.write(layout.MARKER, msgspec.json.encode(_Marker(FORMAT_VERSION, marker.id)))


def no_dataset(folder: Folder) -> DatasetError:
    """Return the error for a folder without a commit."""
    if is_claimed(folder):
        return DatasetError(
            f"{folder} holds an unfinished job and no dataset yet; run the same command again to finish it"
        )
    missing = f"there is no dataset at {folder}"
    if folder.url.startswith("hf://") or folder.storage.stat(folder / layout.HUB_RECORD):
        return DatasetError(
            f"{missing} in dsio's own format. To read a repository of the Hub, such as one that dsio push wrote, use "
            f"{shell_command('convert', folder, 'OUT')}, or dsio.load_dataset in Python"
        )
    return DatasetError(missing)


def check_writable(folder: Folder) -> None:
    """Raise `DatasetError` unless the output is new, empty, or a folder that dsio has already written to."""
    if is_claimed(folder):
        return
    # On an object store, an empty object may only mark a folder.
    if (file := folder.storage.stat(folder.url)) and (file.size or folder.is_local):
        raise DatasetError(f"the output {folder} is a file; name a new or empty folder")
    other = next(folder.storage.walk(folder.url), None)
    if other and not is_claimed(folder) and not numbers(folder):  # Another writer may have just begun.
        raise DatasetError(
            f"the output {folder} holds something else ({folder.name_of(other.url)}), and dsio replaces only "
            "what it wrote; name a new or empty folder"
        )


def not_editable(folder: Folder) -> DatasetError:
    """Return the error for an attempt to edit a folder without a commit."""
    hugging_face_files = ("state.json", "dataset_dict.json")
    if is_claimed(folder) or not any(folder.storage.stat(folder / name) for name in hugging_face_files):
        return no_dataset(folder)
    outer = Folder(urls.parent(folder.url), folder.storage)
    if is_claimed(outer):
        return DatasetError(f"{folder} is one split of a dataset; name {outer}, and choose the split with --split")
    return DatasetError(
        f"{folder} was not stored by dsio, so it has no versions to edit; dsio convert makes a copy that has"
    )
