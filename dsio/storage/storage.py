"""Provides `Storage`, which accesses any path or URL, and `Folder`, which is a location in a `Storage`."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from dsio.errors import MissingFileError, OptionError
from dsio.storage import urls
from dsio.storage.backend import Backend, FileInfo, Range, Upload, committing
from dsio.storage.backends import local
from dsio.storage.backends.driver_settings import options_for_workers
from dsio.storage.backends.hub_settings import READ_ONLY
from dsio.storage.memory_cache import LruCache
from dsio.storage.parallel import in_threads
from dsio.storage.store_options import StoreOptions

if TYPE_CHECKING:
    from dsio.storage.backends.remote import RemoteBackend

T = TypeVar("T")
R = TypeVar("R")

_DISK = local.LocalBackend()
MIN_FILES_FOR_LISTING = 100
SMALL_REQUESTS_AT_ONCE = 32
_folders_for_workers: ContextVar[Sequence["Folder"] | None] = ContextVar("folders_for_workers", default=None)


@contextmanager
def pickling_for_workers(folders: Sequence["Folder"]) -> Iterator[None]:
    """Make each `Storage` that is pickled in the block carry the driver's settings, which may hold credentials.

    A storage gets the settings of the stores that it has accessed or expects to, and of those of its `folders`.
    """
    token = _folders_for_workers.set(folders)
    try:
        yield
    finally:
        _folders_for_workers.reset(token)


class Storage:
    """Accesses files by path or URL, with one set of fsspec options.

    Paths are literal, and never glob patterns. Transient failures are retried, and failures raise `StorageError`.
    A repository on the Hugging Face Hub is read at one commit, which `options` passes on to other storages.
    """

    records: LruCache[bytes] | None = None  # see `dsio.table.files.keep_records`

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self.options = StoreOptions(options)
        self._remotes: dict[tuple[int, str], RemoteBackend] = {}
        self.expected_locations: Callable[[], list[str]] = list  # lists URLs that perhaps only workers will access

    def __reduce__(self) -> tuple[Any, ...]:
        if (folders := _folders_for_workers.get()) is None:
            return Storage, (self.options,)
        accessed = [root for _, root in list(self._remotes)]
        named = [folder.url for folder in folders if folder.storage is self]
        return Storage, (options_for_workers(self.options, accessed + named + self.expected_locations()),)

    def _remote(self, url: str) -> "RemoteBackend":
        key = os.getpid(), "/".join(url.split("/", 3)[:3])  # A connection does not survive a fork.
        if key not in self._remotes:
            from dsio.storage.backends.schemes import backend_for  # fsspec is slow to import.

            self._remotes[key] = backend_for(url, self.options)
        return self._remotes[key]

    def _backend(self, url: str) -> Backend:
        return _DISK if urls.is_local(url) else self._remote(url)

    def pin(self, url: str) -> None:
        """On the Hugging Face Hub, fix the commit at which this URL is read, as the first access to it would."""
        if url.startswith("hf://"):
            self._remote(url).pin(url)

    def stat(self, url: str) -> FileInfo | None:
        """Return the file's size and ETag or modification time, or None if the URL is missing or is a folder."""
        return self._backend(url).stat(url)

    def walk(self, url: str, *, hidden: bool = False, depth: int | None = None) -> Iterator[FileInfo]:
        """Yield the files below a folder, in no particular order. A missing folder yields nothing."""
        return self._backend(url).walk(url, hidden, depth)

    def read(self, url: str) -> bytes:
        return self._backend(url).read(url)

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        """Return exactly the bytes of each range. Remote ranges are fetched in parallel."""
        backends = [self._backend(url) for url, _, _ in ranges]
        if len(backends) == 1:
            return backends[0].read_ranges(ranges)
        by_backend = defaultdict[Backend, list[Range]](list)
        for backend, byte_range in zip(backends, ranges, strict=True):
            by_backend[backend].append(byte_range)
        results = {backend: iter(backend.read_ranges(own)) for backend, own in by_backend.items()}
        return [next(results[backend]) for backend in backends]

    def open(self, url: str, size: int | None = None, *, sequential: bool = False) -> BinaryIO:
        """Open a seekable file. `size` saves a request, and `sequential` turns on prefetching for a remote file."""
        return self._backend(url).open(url, size, sequential)

    def upload(self, url: str, expected_size: int = 0) -> Upload:
        return self._backend(url).upload(url, expected_size)

    def write(self, url: str, data: bytes) -> None:
        with committing(self.upload(url, len(data))) as upload:
            upload.write(data)

    def create(self, url: str, data: bytes) -> bytes:
        """Write the file unless it exists, and return its content afterwards.

        Compare it with `data` to learn who won a race. A status could mislead: a retried write may find its own file.
        """
        self._backend(url).create(url, data)
        return self.read(url)

    def copy(self, url: str, target: str) -> None:
        """Copy a file to an unused name in the same store: by a hard link on disk, and server-side where possible."""
        self._backend(url).copy(url, target)

    def move(self, url: str, target: str) -> None:
        """Move a file within one store. In an object store, the file briefly has both names."""
        self._backend(url).move(url, target)

    def delete(self, url: str) -> None:
        self._backend(url).delete(url)

    def keeps_deleted_files(self, url: str) -> bool | None:
        return False if urls.is_local(url) else self._remote(url).keeps_deleted_files(url)

    def unfinished_uploads(self, url: str) -> list[tuple[FileInfo, str]]:
        """Return the incomplete multipart uploads below a folder, each with its upload id."""
        return [] if urls.is_local(url) else list(self._remote(url).unfinished_uploads(url))

    def abort_upload(self, url: str, upload_id: str) -> None:
        self._remote(url).abort_upload(url, upload_id)


@dataclass(frozen=True, repr=False)
class Folder:
    """Accesses the files of one local or remote folder by their relative names."""

    url: str
    storage: Storage

    @classmethod
    def at(cls, location: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> "Folder":
        return cls(urls.absolute(location), Storage(options))

    @classmethod
    def for_output(cls, location: str | os.PathLike[str], options: Mapping[str, Any] | None) -> "Folder":
        """Do as `at` does, but refuse the Hub at once. Otherwise the error would be about a repository to be read."""
        if (folder := cls.at(location, options)).url.startswith("hf://"):
            raise OptionError(READ_ONLY)
        return folder

    def __repr__(self) -> str:
        return urls.public(self.url)

    def __truediv__(self, name: str) -> str:
        return urls.join(self.url, name)

    @property
    def is_local(self) -> bool:
        return urls.is_local(self.url)

    def name_of(self, url: str) -> str:
        return url[len(self / "") :]

    def files(self, below: str = "", depth: int | None = None) -> dict[str, FileInfo]:
        """List the subfolder `below` recursively, with hidden files. Keys are names relative to this folder."""
        return dict(self.walk(below, depth))

    def walk(self, below: str = "", depth: int | None = None) -> Iterator[tuple[str, FileInfo]]:
        """Yield the items of `files` one by one, for a folder that may be too large to list in memory."""
        start = len(self / "")
        for info in self.storage.walk(self / below if below else self.url, hidden=True, depth=depth):
            yield info.url[start:], info

    def read(self, name: str) -> bytes:
        return self.storage.read(self / name)

    def read_if_present(self, name: str) -> bytes | None:
        with suppress(MissingFileError):
            return self.read(name)
        return None

    def write(self, name: str, data: bytes) -> None:
        self.storage.write(self / name, data)

    def stat_all(self, names: Collection[str]) -> dict[str, FileInfo]:
        """Stat the named files, and omit missing ones. For 100 or more remote files, list their folders instead."""
        if self.is_local or len(names) < MIN_FILES_FOR_LISTING:
            found = self.map_requests(lambda name: self.storage.stat(self / name), names)
            return {name: info for name, info in zip(names, found, strict=True) if info}
        listed: dict[str, FileInfo] = {}
        for parent in set(map(urls.parent, names)):
            listed |= self.files(parent, depth=1)
        return {name: listed[name] for name in names if name in listed}

    def delete_all(self, names: Iterable[str]) -> None:
        list(self.map_requests(lambda name: self.storage.delete(self / name), names, SMALL_REQUESTS_AT_ONCE))

    def keeps_deleted_files(self, name: str) -> bool | None:
        """Return whether deleted files stay in the store, as in a versioned bucket, or None if that is unknown.

        Call this before deleting the file `name` and again afterwards, since either reply may reveal versioning.
        """
        return self.storage.keeps_deleted_files(self / name)

    def map_requests(self, request: Callable[[T], R], items: Iterable[T], threads: int = 8) -> Iterator[R]:
        """Map small requests over the items: in parallel for a remote folder, and serially for a local folder."""
        return map(request, items) if self.is_local else in_threads(request, items, threads)

    def at_once(self, *requests: Callable[[], Any]) -> list[Any]:
        """Make independent requests, and return their results. Only a remote folder's are made in parallel."""
        return list(self.map_requests(lambda request: request(), requests, SMALL_REQUESTS_AT_ONCE))

    def remove_if_empty(self, name: str) -> None:
        """Remove a local subfolder, and each folder in it, if it has no files. An object store has no empty folders."""
        for path, _, _ in os.walk(self / name, topdown=False) if self.is_local else ():
            with suppress(OSError):
                os.rmdir(path)

    def sync(self, names: Iterable[str]) -> None:
        """Flush local files and their parent and grandparent folders to the disk. Do nothing for a remote folder."""
        if self.is_local:
            folders = {self.url}
            for name in names:
                local.sync(self / name)
                folders.add(urls.parent(self / name))
            for path in folders | set(map(os.path.dirname, folders)):
                local.sync(path)
