"""Reading and creating commits. A commit is the single moment at which a dataset changes."""

import re
import secrets
from datetime import UTC, datetime
from typing import TypeVar

import msgspec

from dsio.errors import DatasetError
from dsio.storage import Folder
from dsio.store import layout
from dsio.store.records import FORMAT_VERSION, Commit, Contents
from dsio.version import __version__

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    format_version: int


def _decode(folder: Folder, name: str, kind: type[T]) -> T:
    data = folder.read(name)
    try:
        version = msgspec.json.decode(data, type=_Versioned).format_version
        if version > FORMAT_VERSION:
            raise DatasetError(
                f"{folder} has format version {version}, which is newer than the version {FORMAT_VERSION} "
                f"that dsio {__version__} knows; upgrade dsio"
            )
        return msgspec.json.decode(data, type=kind)
    except ValueError as error:
        raise DatasetError(f"{folder}/{name} is damaged: {error}") from None


def _sizes(folder: Folder) -> dict[int, int]:
    names = ((name.rpartition("/")[2], info) for name, info in folder.files(layout.COMMITS).items())
    return {int(name[:-5]): info.size for name, info in names if re.fullmatch(r"\d+\.json", name)}


def latest_number(folder: Folder) -> int:
    """0 where there is no commit. An empty file is one that a power cut took back."""
    return max((number for number, size in _sizes(folder).items() if size), default=0)


def latest(folder: Folder) -> Commit | None:
    number = latest_number(folder)
    return _decode(folder, layout.commit_name(number), Commit) if number else None


def is_claimed(folder: Folder) -> bool:
    """Whether dsio has begun to write here."""
    marker = folder.storage.stat(folder / layout.MARKER)
    if marker and marker.size:
        _decode(folder, layout.MARKER, _Versioned)
    return marker is not None


def no_dataset(folder: Folder) -> DatasetError:
    if is_claimed(folder):
        return DatasetError(
            f"{folder} holds an unfinished job and no dataset yet; run the same command again to finish it"
        )
    return DatasetError(f"there is no dataset at {folder}")


def check_writable(folder: Folder) -> None:
    if is_claimed(folder):
        return
    if folder.storage.stat(folder.url):
        raise DatasetError(f"the output {folder} is a file; name a new or empty folder")
    other = next(folder.storage.walk(folder.url), None)
    if other and not is_claimed(folder) and not latest_number(folder):  # another writer may have just begun
        raise DatasetError(
            f"the output {folder} holds something else ({folder.name_of(other.url)}), and dsio replaces only "
            "what it wrote; name a new or empty folder"
        )


def claim(folder: Folder) -> bytes:
    """Mark the folder as dsio's. The mark is unique, so workers can tell that they see this very folder."""
    if is_claimed(folder):
        return folder.read(layout.MARKER)
    marker = {"format_version": FORMAT_VERSION, "id": secrets.token_hex(16)}
    return folder.storage.create(folder / layout.MARKER, msgspec.json.encode(marker))


def create(
    folder: Folder, base: Commit | None, contents: Contents, superseded: list[str], kept_old: list[str], durable: bool
) -> Commit | None:
    """The commit after `base`, or None if another writer made that first.

    Commits are never deleted: a slow writer could otherwise take a number that was already used.
    """
    number = base.number + 1 if base else 1
    sizes = _sizes(folder)
    while sizes.get(number) == 0:
        number += 1
    created = datetime.now(UTC).isoformat(timespec="seconds")
    commit = Commit(FORMAT_VERSION, __version__, number, secrets.token_hex(16), created, contents, superseded, kept_old)
    data = msgspec.json.encode(commit)
    if folder.storage.create(folder / layout.commit_name(number), data) != data:
        return None
    if durable:
        folder.sync([layout.commit_name(number)])
    return commit
