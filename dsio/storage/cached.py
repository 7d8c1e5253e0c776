"""Reads remote files through a `DiskCache`.

A cache entry stores one chunk of a file: first a checksum for each page, and then the pages. A page is used only if its
checksum matches, so writers need no lock, and a page that a crash or a disk error damaged is fetched again.
"""

import io
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

import xxhash

from dsio.errors import MissingFileError
from dsio.storage import urls
from dsio.storage.backend import Range
from dsio.storage.checksums import digest
from dsio.storage.disk_cache import DiskCache
from dsio.storage.memory_cache import LruCache
from dsio.storage.parallel import gather
from dsio.storage.range_reader import RangeReader, random_access
from dsio.storage.storage import Storage

_PAGE, _CHUNK, _CHECKSUM = 2**15, 2**21, 8
_CHECKSUMS = _CHUNK // _PAGE * _CHECKSUM
_FILES_CACHED = 2**14
_CONCURRENT_REQUESTS = 16


class _CachedFile(NamedTuple):
    url: str
    size: int
    name: str  # the cache key, which changes when the content does


def _checksums(data: Any, seed: int) -> bytes:
    """Return the checksums of all pages. The seed encodes the position, so that a misplaced page does not match."""
    view = memoryview(data)
    return b"".join([xxhash.xxh3_64_digest(view[at : at + _PAGE], seed + at) for at in range(0, len(view), _PAGE)])


def _seed(entry: str, start: int) -> int:
    return int(entry[:15], 16) + start


class CachedStorage(Storage):
    """Caches remote reads on disk. `immutable` maps folders that need no change check to an id of their content."""

    def __init__(self, options: Mapping[str, Any], cache: DiskCache, immutable: Mapping[str, str]) -> None:
        super().__init__(options)
        self._cache, self._immutable = cache, dict(immutable)
        self._files: LruCache[_CachedFile] = LruCache(max_items=_FILES_CACHED)

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedStorage, (self.options, self._cache, self._immutable)

    @contextmanager
    def _entry(self, name: str, size: int | None) -> Iterator[int | None]:
        entry = self._cache.open(name, size)
        try:
            yield entry
        finally:
            if entry is not None:
                os.close(entry)

    def _store(self, entry: int, *parts: tuple[Any, int]) -> None:
        try:
            for data, offset in parts:
                os.pwrite(entry, data, offset)
        except OSError as error:
            self._cache.stop_growing(error)

    def _read_whole(self, name: str, fetch: Callable[[], bytes]) -> bytes:
        """Return a whole cache entry. If it is missing or corrupt, call `fetch` and cache the result."""
        with self._entry(name, None) as entry, suppress(OSError):
            stored = b"" if entry is None else os.pread(entry, os.fstat(entry).st_size, 0)
            if stored[:_CHECKSUM] == xxhash.xxh3_64_digest(data := stored[_CHECKSUM:], _seed(name, 0)):
                return data
        data = fetch()
        with self._entry(name, _CHECKSUM + len(data)) as entry:
            if entry is not None:
                self._store(entry, (data, _CHECKSUM), (xxhash.xxh3_64_digest(data, _seed(name, 0)), 0))
                os.ftruncate(entry, _CHECKSUM + len(data))
        return data

    def _immutable_name(self, url: str) -> str | None:
        contents = [content for folder, content in self._immutable.items() if url.startswith(urls.join(folder, ""))]
        return digest([url, contents]) if contents else None

    def _stat_file(self, url: str) -> _CachedFile:
        if (found := self.stat(url)) is None:
            raise MissingFileError(f"cannot read {urls.public(url)}: no such file")
        return _CachedFile(url, found.size, digest([url, found.size, found.stamp]))

    def _file(self, url: str) -> _CachedFile:
        if known := self._files.get(url):
            return known
        if not (name := self._immutable_name(url)):
            return self._files.put(url, self._stat_file(url))
        size = self._read_whole(digest([name, "size"]), lambda: self._stat_file(url).size.to_bytes(8))
        return self._files.put(url, _CachedFile(url, int.from_bytes(size), name))

    def _fetch(self, url: str, start: int, stop: int) -> bytes:
        return super().read_ranges([(url, start, stop)])[0]

    def _read_chunk(self, file: _CachedFile, first: int, start: int, stop: int) -> Any:
        """Read `start:stop` of the chunk at file offset `first`. Fetch and cache any missing or corrupt pages."""
        name, length = digest([file.name, first]), min(_CHUNK, file.size - first)
        with self._entry(name, _CHECKSUMS + length) as entry:
            if entry is None or stop > length:
                return self._fetch(file.url, first + start, first + stop)
            low, high = start - start % _PAGE, min(length, stop + -stop % _PAGE)
            count = math.ceil((high - low) / _PAGE)
            # The entry may be truncated, or another process may still be creating it.
            stored = os.pread(entry, count * _CHECKSUM, low // _PAGE * _CHECKSUM).ljust(count * _CHECKSUM, b"\0")
            data = os.pread(entry, high - low, _CHECKSUMS + low) if any(stored) else b""
            found = _checksums(data, _seed(name, low))
            if found != stored:
                spans = (slice(page * _CHECKSUM, (page + 1) * _CHECKSUM) for page in range(count))
                bad = [page for page, span in enumerate(spans) if found[span] != stored[span]]
                begin, end = low + bad[0] * _PAGE, min(high, low + (bad[-1] + 1) * _PAGE)
                fetched = self._fetch(file.url, first + begin, first + end)
                checksums = _checksums(fetched, _seed(name, begin))
                self._store(entry, (fetched, _CHECKSUMS + begin), (checksums, begin // _PAGE * _CHECKSUM))
                data = b"".join([data[: begin - low], fetched, data[end - low :]])
        return memoryview(data)[start - low : stop - low]

    def _read_range(self, wanted: Range) -> Any:
        url, start, stop = wanted
        if urls.is_local(url) or stop <= start or stop > (file := self._file(url)).size:
            return self._fetch(*wanted)
        firsts = range(start - start % _CHUNK, stop, _CHUNK)
        parts = [self._read_chunk(file, first, max(0, start - first), min(_CHUNK, stop - first)) for first in firsts]
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        """Return the bytes of each range, possibly as a `memoryview`."""
        return gather(self._read_range, ranges, _CONCURRENT_REQUESTS)

    def read(self, url: str) -> bytes:
        if urls.is_local(url):
            return super().read(url)
        return self._read_whole(self._immutable_name(url) or self._stat_file(url).name, lambda: Storage.read(self, url))

    def open(self, url: str, size: int | None = None, *, sequential: bool = False) -> BinaryIO:
        if urls.is_local(url):
            return super().open(url, size, sequential=sequential)
        size = self._file(url).size
        file = RangeReader(lambda start, stop: self._read_range((url, start, stop)), size, random_access)
        return io.BufferedReader(file)
