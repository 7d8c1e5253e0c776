"""What SFTP and FTP share: real folders and links, and connections that only one thread can use at a time."""

import ftplib
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import unquote

from fsspec.utils import tokenize

from dsio.errors import MissingFileError, StorageError
from dsio.storage import urls
from dsio.storage.backend import Range
from dsio.storage.local import unfinished_name
from dsio.storage.parallel import in_threads
from dsio.storage.remote import FileSystem, RemoteBackend
from dsio.storage.remote_files import BLOCK, Parts

_CONNECTIONS = 4  # of one process to one server; servers limit them
_TIMEOUT_SECONDS = 30


class _Pool:
    def __init__(self) -> None:
        self.idle: list[FileSystem] = []
        self.room = threading.Semaphore(_CONNECTIONS)


_pools: defaultdict[tuple[int, str], _Pool] = defaultdict(_Pool)


class FileServer(RemoteBackend):
    """Files are written under another name and then renamed, so that none is ever seen in part."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__("/".join(url.split("/")[:3]), options)
        del self._settings["use_listings_cache"]
        for name in {"username", "password"} & self._settings.keys() - options.keys():
            self._settings[name] = unquote(self._settings[name])
        self._settings.setdefault("timeout", _TIMEOUT_SECONDS)
        self._pool = _pools[os.getpid(), tokenize(self._kind, self._settings)]

    def _connect(self) -> FileSystem:
        raise NotImplementedError

    def _close(self, fs: FileSystem) -> None:
        raise NotImplementedError

    def _write_at(self, fs: FileSystem, path: str, start: int, data: bytes | bytearray) -> None:
        raise NotImplementedError

    @contextmanager
    def _connection(self) -> Iterator[FileSystem]:
        with self._pool.room:
            try:
                fs = self._pool.idle.pop()
            except IndexError:
                fs = self._connect()
            try:
                yield fs
            except (FileNotFoundError, PermissionError):
                self._pool.idle.append(fs)
                raise
            except BaseException:  # it may be in the middle of a reply
                with suppress(Exception):
                    self._close(fs)
                raise
            self._pool.idle.append(fs)

    def _path(self, url: str) -> str:
        """fsspec would cut it at a question mark."""
        return "/" + url.partition("://")[2].partition("/")[2].rstrip("/")

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        return list(in_threads(lambda item: self._read_range(*item), ranges, _CONNECTIONS))

    def _make_parent(self, url: str) -> None:
        def make(fs: FileSystem, folder: str) -> None:
            if not is_there(fs, folder):
                make(fs, urls.parent(folder))
                try:
                    self._make_folder(fs, self._path(folder))
                except (OSError, ftplib.error_perm):
                    if not is_there(fs, folder):  # another thread may have been first
                        raise

        def is_there(fs: FileSystem, folder: str) -> bool:
            with suppress(FileNotFoundError):
                return self._path(folder) == "/" or bool(self._details(fs, folder))
            return False

        self._request("write", url, lambda fs: make(fs, urls.parent(url)))

    def _make_folder(self, fs: FileSystem, path: str) -> None:
        raise NotImplementedError

    def _rename(self, fs: FileSystem, path: str, target: str, replaces: bool) -> None:
        raise NotImplementedError

    def _remove(self, fs: FileSystem, path: str) -> None:
        raise NotImplementedError

    def _begin_parts(self, url: str, part_size: int, replaces: bool = True) -> Parts:
        path = self._path(url)
        unfinished = unfinished_name(path)
        return _Renamed(
            write=lambda start, data: self._request(
                "write", url, lambda fs: self._write_at(fs, unfinished, start, data)
            ),
            rename=lambda: self._request("write", url, lambda fs: self._rename(fs, unfinished, path, replaces)),
            remove=lambda: self._attempt("write", url, lambda fs: self._remove(fs, unfinished)),
        )

    def _put(self, url: str, data: bytes, replaces: bool = True) -> None:
        parts = self._begin_parts(url, len(data), replaces)
        try:
            parts.send(bytearray(data))
            parts.commit()
        except StorageError:
            with suppress(StorageError):
                parts.discard()
            raise

    def _put_if_absent(self, url: str, data: bytes) -> None:
        if self.stat(url) is None:
            self._put(url, data, replaces=False)

    def copy(self, url: str, target: str) -> None:
        """Neither protocol copies, so the content passes through this machine."""
        upload = self.upload(target, 0)
        try:
            with self.open(url, None, sequential=True) as file:
                while block := file.read(BLOCK):
                    upload.write(block)
            upload.commit()
        except BaseException:
            upload.discard()
            raise

    def move(self, url: str, target: str) -> None:
        self._make_parent(target)
        self._request("move", url, lambda fs: self._rename(fs, self._path(url), self._path(target), True))

    def delete(self, url: str) -> None:
        with suppress(MissingFileError):
            self._request("delete", url, lambda fs: self._remove(fs, self._path(url)))

    def keeps_deleted_files(self, url: str) -> bool:
        return False


class _Renamed:
    def __init__(
        self, write: Callable[[int, bytearray], None], rename: Callable[[], None], remove: Callable[[], None]
    ) -> None:
        self._write, self._rename, self._remove = write, rename, remove
        self._size = 0

    def send(self, part: bytearray) -> None:
        self._write(self._size, part)
        self._size += len(part)

    def commit(self) -> None:
        self._rename()

    def discard(self) -> None:
        self._remove()
