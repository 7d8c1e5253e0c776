"""Reads a zip in an object store. Plain `zipfile` would fetch members one at a time, with many unneeded bytes."""

import threading
import zipfile
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import BinaryIO

from dsio.formats.byte_ranges import ByteRange, FetchedRange, fetch, find
from dsio.storage import FileInfo, Storage
from dsio.storage.range_reader import RangeReader

_GAP = 2**12
_MAX_PREFETCHED_BYTES = 2**26  # A larger member is decompressed as it arrives.


class _Prefetched(threading.local):
    """Contains the ranges that the current thread has prefetched, in file order."""

    def __init__(self) -> None:
        self.ranges: list[FetchedRange] = []

    def read(self, file: BinaryIO, start: int, stop: int) -> memoryview | bytes:
        after = bisect_right(self.ranges, start, key=lambda fetched: fetched.start)
        if (found := find(self.ranges[max(0, after - 1) : after], (start, stop))) is not None:
            return found
        file.seek(start)
        return file.read(stop - start)


class RemoteZip(zipfile.ZipFile):
    """Reads a remote zip, and can fetch the bytes of many members in parallel."""

    def __init__(self, storage: Storage, archive: FileInfo) -> None:
        self._storage, self._archive, self._prefetched = storage, archive, _Prefetched()
        file = Storage.open(storage, archive.url, archive.size)
        super().__init__(RangeReader(partial(self._prefetched.read, file), archive.size))

    @cached_property
    def _starts(self) -> list[int]:
        return sorted(member.header_offset for member in self.infolist())

    def _span(self, member: zipfile.ZipInfo) -> ByteRange:
        """Return the member's byte range. Its header's length is unknown, so the range extends to the next member."""
        start, after = member.header_offset, bisect_right(self._starts, member.header_offset)
        stop = self._starts[after] if after < len(self._starts) else start + member.compress_size + _GAP
        return start, min(stop, self._archive.size)

    @contextmanager
    def prefetching(self, members: Iterable[int]) -> Iterator[None]:
        """Fetch the members with these numbers, for this thread to read in the block. A nested call fetches nothing."""
        if self._prefetched.ranges:
            yield
            return
        spans = (self._span(self.infolist()[number]) for number in members)
        wanted = [(start, stop) for start, stop in spans if 0 <= start < stop < start + _MAX_PREFETCHED_BYTES]
        self._prefetched.ranges = fetch(self._storage, self._archive.url, wanted, _GAP)
        try:
            yield
        finally:
            self._prefetched.ranges = []
