"""Stored files against their records: reading them, checking them, and listing those that a commit uses."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec
import xxhash

from dsio.errors import DatasetError, MissingFileError
from dsio.storage import FileInfo, Folder, Storage, Upload
from dsio.storage.parallel import in_threads
from dsio.store.records import Contents, Entry, Receipt, StoredFile, checksum

T = TypeVar("T")

REPAIR = "Run the command that made the dataset again to repair it"


class HashingUpload:
    """An upload that knows the size and checksum of what it took. pyarrow can write to it."""

    closed = False

    def __init__(self, upload: Upload | None) -> None:
        self._upload = upload
        self._hash = xxhash.xxh3_128()
        self.size = 0

    def write(self, data: Any) -> None:
        self._hash.update(data)
        self.size += len(data)
        if self._upload:
            self._upload.write(data)

    def take_file(self, storage: Storage, url: str, size: int | None) -> None:
        with storage.open(url, size, sequential=True) as file:
            while block := file.read(2**21):
                self.write(block)

    @property
    def checksum(self) -> str:
        return self._hash.hexdigest()

    def commit(self) -> None:
        if self._upload:
            self._upload.commit()

    def discard(self) -> None:
        upload, self._upload = self._upload, None  # pyarrow's writers still flush when they are collected
        if upload:
            upload.discard()


def hash_file(storage: Storage, url: str, size: int | None) -> str:
    sink = HashingUpload(None)
    sink.take_file(storage, url, size)
    return sink.checksum


def fault(folder: Folder, file: StoredFile, found: FileInfo | None, hashed: bool) -> str | None:
    """What is wrong with a file, if anything."""
    if found is None:
        return "missing"
    if found.size != file.size:
        return f"{'cut' if found.size < file.size else 'damaged'}: it has {found.size:,} bytes, not {file.size:,}"
    try:
        if hashed and hash_file(folder.storage, found.url, found.size) != file.checksum:
            return "damaged: its checksum differs"
    except MissingFileError:
        return "missing"
    return None


def gone(folder: Folder, name: str) -> DatasetError:
    return DatasetError(
        f"{folder}/{name} is missing. If the dataset was replaced since it was opened, open it again. {REPAIR}"
    )


def read_record(folder: Folder, file: StoredFile, kind: type[T]) -> T:
    try:
        data = folder.read(file.name)
    except MissingFileError:
        raise gone(folder, file.name) from None
    if checksum(data) != file.checksum:
        raise DatasetError(f"{folder}/{file.name} is damaged: its checksum differs. {REPAIR}")
    return msgspec.json.decode(data, type=kind)


def receipts(folder: Folder, entries: Iterable[Entry]) -> Iterator[Receipt]:
    return in_threads(lambda entry: read_record(folder, entry.receipt, Receipt), entries)


def used_files(folder: Folder, contents: Contents, tolerant: bool = False) -> dict[str, StoredFile]:
    """Every file of a dataset but the commit and what is derived from it.

    Copied media is listed in receipts. With `tolerant`, that of a damaged receipt is left out.
    """

    def media(entry: Entry) -> list[StoredFile]:
        try:
            return read_record(folder, entry.receipt, Receipt).media
        except DatasetError:
            if tolerant:
                return []
            raise

    files: list[StoredFile] = [*contents.placeholders.values(), *(part.inputs for part in contents.parts)]
    for entry in contents.entries():
        files += [entry.receipt, *entry.shards]
    for copied in in_threads(media, (entry for entry in contents.entries() if entry.counts.copied)):
        files += copied
    return {file.name: file for file in files}
