"""Computes and compares the checksums (`name:value` fields; see docs/format.md) that identify renamed source files."""

import re
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

import xxhash

from dsio.errors import StorageError
from dsio.storage import Storage, urls
from dsio.table.inputs import ERASED
from dsio.table.records import Input

UNREAD = "unread:"  # the checksum of a media file that was not read, such as one that rows only refer to

_NO_STAMP = ("", "0")
_SAMPLED_ABOVE = 2**20
_SAMPLE_PIECE = 2**15
_BLOCK = 2**20


def fields_of(record: Input) -> dict[str, str]:
    return dict(field.split(":", 1) for field in record.checksum.split())


def hash_start(file: BinaryIO, length: int) -> str:
    """Hash the next `length` bytes of an open file, or as many as it has."""
    hasher, block = xxhash.xxh3_64(), memoryview(bytearray(min(length, _BLOCK)))
    reader: Any = file
    while length and (count := reader.readinto(block[:length])):
        hasher.update(block[:count])
        length -= count
    return hasher.hexdigest()


def _sample_spans(size: int) -> list[tuple[int, int]]:
    """Return the byte ranges of a file's sample: all of a small file, or the start, middle and end of a large one."""
    if size <= _SAMPLED_ABOVE:
        return [(0, size)]
    return [(start, start + _SAMPLE_PIECE) for start in (0, size // 2, size - _SAMPLE_PIECE)]


def _sample_of_file(storage: Storage, url: str, size: int) -> str:
    pieces = storage.read_ranges([(url, *span) for span in _sample_spans(size)]) if size else []
    return xxhash.xxh3_64_hexdigest(b"".join(pieces))


def _hash_of_file(storage: Storage, url: str, size: int) -> str:
    with storage.open(url, size, sequential=True) as file:
        return hash_start(file, size)


def checksum_of_bytes(data: memoryview) -> str:
    whole = f"all:{xxhash.xxh3_64_hexdigest(data)}"
    if len(data) <= _SAMPLED_ABOVE:
        return whole
    sample = b"".join(data[start:stop] for start, stop in _sample_spans(len(data)))
    return f"{whole} sample:{xxhash.xxh3_64_hexdigest(sample)}"


def checksum_of_file(storage: Storage, url: str, size: int) -> str:
    sample = _sample_of_file(storage, url, size)
    return f"all:{sample}" if size <= _SAMPLED_ABOVE else f"all:{_hash_of_file(storage, url, size)} sample:{sample}"


def has_same_stamp(found: Input, record: Input) -> bool:
    """Return whether the size and the ETag or modification time match. A record without a stamp matches by size."""
    return found.size == record.size and record.stamp in (found.stamp, *_NO_STAMP)


def _is_etag(stamp: str) -> bool:
    """Return whether a stamp is an ETag, which depends on the content, and not a modification time."""
    return bool(re.fullmatch("[0-9a-f]{32,}", stamp.strip('"').partition("-")[0]))


def _is_distinctive(stamp: str) -> bool:
    """Return whether a stamp is an ETag or a sub-second time. Many files may share a time in whole seconds."""
    return _is_etag(stamp) or (stamp.isdecimal() and len(stamp) > 10 and not stamp.endswith("0" * 9))


class ContentComparer:
    """Compares listed files with records, reading as little as it can. `real_url` restores a URL's secrets."""

    def __init__(self, storage: Storage, real_url: Callable[[str], str]) -> None:
        self._storage, self._real_url = storage, real_url
        self._hashes: dict[tuple[str, str], str] = {}  # full hashes of large files, by URL and stamp

    def _sample(self, file: Input) -> str:
        return _sample_of_file(self._storage, self._real_url(file.url), file.size)

    def _hash(self, file: Input) -> str:
        if (file.url, file.stamp) not in self._hashes:
            self._hashes[file.url, file.stamp] = _hash_of_file(self._storage, self._real_url(file.url), file.size)
        return self._hashes[file.url, file.stamp]

    def _is_still_there(self, record: Input) -> bool:
        """Return whether the recorded file is unchanged and can be read to hash it. Web URLs are never fetched."""
        if not record.url.startswith(("/", *urls.OBJECT_STORES)):
            return False
        try:
            now = self._storage.stat(record.url)
        except StorageError:
            return False
        return now is not None and now.size == record.size and (now.stamp == record.stamp or record.checksum == UNREAD)

    def _recorded_sample(self, record: Input) -> str | None:
        fields = fields_of(record)
        if "all" in fields:
            return fields.get("sample", fields["all"])
        return self._sample(record) if self._is_still_there(record) else None

    def _has_content_of(self, found: Input, record: Input) -> bool:
        """Return whether two files with equal sample hashes are equal. A large one with a new stamp is hashed fully."""
        if found.size <= _SAMPLED_ABOVE or (found.stamp == record.stamp and _is_distinctive(found.stamp)):
            return True
        return self._hash(found) == (fields_of(record).get("all") or self._hash(record))

    def is_unchanged(self, found: Input, record: Input) -> bool:
        """Return whether a file with a new stamp has its recorded content. If it was never read, only size counts."""
        if found.size != record.size:
            return False
        if record.checksum == UNREAD:
            return True
        return "all" in fields_of(record) and bool(self.is_copy(found, record))

    def is_copy(self, found: Input, record: Input) -> bool | None:
        """Return whether the file has the content of this record, or None if that cannot be determined."""
        if found.size != record.size:
            return False
        if found.stamp == record.stamp and _is_etag(found.stamp):
            return True
        if (sample := self._recorded_sample(record)) is not None:
            return sample == self._sample(found) and self._has_content_of(found, record)
        if found.stamp == record.stamp and found.stamp not in _NO_STAMP:
            return True
        return False if _is_etag(found.stamp) and _is_etag(record.stamp) else None

    def finder(self, records: Sequence[Input]) -> Callable[[Input], Input | None]:
        """Return a function that maps a file to the record with its content, or to None. All must have one size.

        Files on an object store are compared only by ETag, since most files of equal size are not copies.
        """
        by_stamp = {record.stamp: record for record in records if _is_distinctive(record.stamp)}
        by_sample: dict[str, list[Input]] = {}
        for record in records:
            if record.url.startswith(("/", ERASED)) and (sample := self._recorded_sample(record)):
                by_sample.setdefault(sample, []).append(record)

        def find(found: Input) -> Input | None:
            if (record := by_stamp.get(found.stamp)) and self.is_copy(found, record):
                return record
            alike = by_sample.get(self._sample(found), []) if by_sample and urls.is_local(found.url) else []
            return next((record for record in alike if self._has_content_of(found, record)), None)

        return find
