"""A zip on a store. `zipfile` alone would fetch its members one by one, and in blocks that are mostly waste."""

import io
import threading
import zipfile
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, BinaryIO

from dsio.formats.pieces import FetchedRange, Span, fetch, find
from dsio.storage import FileInfo, Storage

_GAP = 2**12
_LARGEST_HELD = 2**26  # a larger member is unpacked as it arrives


class _HeldFirst(io.RawIOBase):
    """Reads from the pieces that the thread holds, and else from the file."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size, self._position = file, size, 0
        self._of_thread = threading.local()

    @property
    def held(self) -> list[FetchedRange]:
        """In the file's order."""
        pieces: list[FetchedRange] = vars(self._of_thread).setdefault("pieces", [])
        return pieces

    def find(self, span: Span) -> memoryview | None:
        at = bisect_right(self.held, span[0], key=lambda piece: piece.start)
        return find(self.held[max(0, at - 1) : at], span)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, size: Any = -1) -> bytes:
        start, stop = self._position, self._size if size < 0 else self._position + size
        if (found := self.find((start, stop))) is None:
            self._file.seek(start)
        data = self._file.read(max(0, stop - start)) if found is None else bytes(found)
        self._position += len(data)
        return data


class RemoteZip(zipfile.ZipFile):
    """Members that are read inside `holding` cost their own bytes, and come many at a time."""

    def __init__(self, storage: Storage, archive: FileInfo) -> None:
        self._storage, self._archive = storage, archive
        self._remote = _HeldFirst(Storage.open(storage, archive.url, archive.size), archive.size)
        super().__init__(self._remote)

    @cached_property
    def _starts(self) -> list[int]:
        return sorted(member.header_offset for member in self.infolist())

    def _span(self, member: zipfile.ZipInfo) -> Span:
        """Only its own header tells how long that is, so it is taken to reach the next one."""
        start, after = member.header_offset, bisect_right(self._starts, member.header_offset)
        stop = self._starts[after] if after < len(self._starts) else start + member.compress_size + _GAP
        return start, min(stop, self._archive.size)

    @contextmanager
    def holding(self, members: Iterable[int]) -> Iterator[None]:
        """By their numbers. Inside another `holding`, it fetches nothing."""
        held = self._remote.held
        if held:
            yield
            return
        spans = (self._span(self.infolist()[number]) for number in members)
        held += fetch(
            self._storage, self._archive.url, [it for it in spans if 0 <= it[0] < it[1] < it[0] + _LARGEST_HELD], _GAP
        )
        try:
            yield
        finally:
            held.clear()
