"""Accesses local disks through `os`. fsspec's listing hides links and errors, and its writes are not atomic."""

import errno
import os
import re
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from operator import attrgetter
from typing import Any, BinaryIO, TypeVar

from dsio.errors import MissingFileError, StorageError
from dsio.storage.backend import FileInfo, Range
from dsio.storage.parallel import batched

T = TypeVar("T")

_TEMPORARY = re.compile(r"(.*/)?\.([^/]+)\.[0-9a-f]{8}\.dsio-tmp")
_SORTED_AT_ONCE = 2**12
_name_of = attrgetter("name")


def temporary_name(path: str) -> str:
    """Return a random hidden path beside `path`, to write to before an atomic rename."""
    folder, _, name = path.rpartition("/")
    return f"{folder}/.{name}.{secrets.token_hex(4)}.dsio-tmp"


def finished_name(name: str) -> str:
    """Undo `temporary_name`: return the name that the file gets on commit. Any other name is returned unchanged."""
    match = _TEMPORARY.fullmatch(name)
    return (match[1] or "") + match[2] if match else name


def _storage_error(error: OSError, action: str, path: str) -> StorageError:
    kind = MissingFileError if isinstance(error, FileNotFoundError | NotADirectoryError) else StorageError
    return kind(f"cannot {action} {path}: {error.strerror or error}")


@contextmanager
def _translating_errors(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _storage_error(error, action, path) from error


def _info(path: str, status: os.stat_result) -> FileInfo:
    return FileInfo(path, status.st_size, str(status.st_mtime_ns), status.st_mtime)


@contextmanager
def _opened_folder(folder: str) -> Iterator[tuple[int, Iterator[str]]]:
    """Yield a folder's descriptor, with which `stat` need not resolve the whole path again, and the names in it."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with os.scandir(descriptor) as entries:
            # Records that are made in their later order lie side by side in memory, which speeds up passes over them.
            yield descriptor, chain.from_iterable(map(sorted, batched(map(_name_of, entries), _SORTED_AT_ONCE)))
    finally:
        os.close(descriptor)


def _files_in(folder: str, hidden: bool, subfolders: list[str]) -> Iterator[FileInfo]:
    """Yield the files that are directly in a folder, and add the paths of its folders to `subfolders`."""
    start = os.path.join(folder, "")
    # The folder may have been deleted since its parent was listed.
    with _translating_errors("list", folder), suppress(FileNotFoundError), _opened_folder(folder) as (opened, names):
        for name in names:
            if name[0] == "." and not hidden:
                continue
            try:
                status = os.stat(name, dir_fd=opened)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ELOOP):
                    raise _storage_error(error, "read", start + name) from error
                if os.path.islink(start + name):
                    yield FileInfo(start + name, -1, "", 0)
                continue
            if stat.S_ISREG(status.st_mode):
                yield _info(start + name, status)
            elif stat.S_ISDIR(status.st_mode):
                subfolders.append(start + name)


def _with_descriptor(action: str, path: str, call: Callable[..., T], *arguments: Any) -> T:
    """Open the path and return `call(fd, *arguments)`. A context manager would be slow for many small files."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return call(descriptor, *arguments)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise _storage_error(error, action, path) from error


def sync(path: str) -> None:
    _with_descriptor("sync", path, os.fsync)


def _truncated(path: str) -> StorageError:
    return StorageError(f"{path} is shorter than it was: it is cut, or it changed while it was read")


def read_into(buffer: memoryview, files: Iterable[tuple[str, int]]) -> Iterator[memoryview]:
    """Read whole files, given by path and size, into consecutive parts of the buffer. Yield each part when read."""
    start = 0
    for path, size in files:
        part = buffer[start : (start := start + size)]
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                count = os.readv(descriptor, [part])
            finally:
                os.close(descriptor)
        except OSError as error:
            raise _storage_error(error, "read", path) from error
        if count != size:
            raise _truncated(path)
        yield part


class LocalUpload:
    """Writes a file under a temporary name, and renames it on commit."""

    def __init__(self, path: str) -> None:
        self._path, self._temporary = path, temporary_name(path)
        with _translating_errors("write", path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._file = open(self._temporary, "xb")  # noqa: SIM115 - closed by commit or discard

    def write(self, data: Any) -> None:
        try:
            self._file.write(data)
        except OSError as error:
            raise _storage_error(error, "write", self._path) from error

    def commit(self) -> None:
        with _translating_errors("write", self._path):
            self._file.close()
            os.replace(self._temporary, self._path)

    def commit_if_absent(self) -> None:
        with _translating_errors("write", self._path), suppress(FileExistsError):
            self._file.close()
            os.link(self._temporary, self._path)

    def discard(self) -> None:
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            os.unlink(self._temporary)


class LocalBackend:
    """Implements `Backend` for local paths. Listings follow symbolic links, except links that form a cycle."""

    def stat(self, url: str) -> FileInfo | None:
        try:  # Context managers would take longer than the call itself.
            status = os.stat(url)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise _storage_error(error, "read", url) from error
        return _info(url, status) if stat.S_ISREG(status.st_mode) else None

    def walk(self, url: str, hidden: bool, depth: int | None) -> Iterator[FileInfo]:
        pending = [(url, depth, frozenset[str]())] if os.path.isdir(url) else []
        while pending:  # With recursion, each file would pass through a generator for each folder above it.
            folder, levels, ancestors = pending.pop()
            if (real := os.path.realpath(folder)) not in ancestors:
                subfolders: list[str] = []
                yield from _files_in(folder, hidden, subfolders)
                if levels != 1:
                    ancestors |= {real}
                    pending += [(path, levels and levels - 1, ancestors) for path in reversed(subfolders)]

    def read(self, url: str) -> bytes:
        with _translating_errors("read", url), open(url, "rb", buffering=0) as file:
            return file.read()

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        pieces = []
        for path, start, stop in ranges:
            piece = _with_descriptor("read", path, os.pread, stop - start, start)
            if len(piece) != stop - start:
                raise _truncated(path)
            pieces.append(piece)
        return pieces

    def open(self, url: str, size: int | None, sequential: bool) -> BinaryIO:
        with _translating_errors("read", url):
            return open(url, "rb")

    def upload(self, url: str, expected_size: int) -> LocalUpload:
        return LocalUpload(url)

    def create(self, url: str, data: bytes) -> None:
        upload = LocalUpload(url)
        try:
            upload.write(data)
            upload.commit_if_absent()
        finally:
            upload.discard()

    def copy(self, url: str, target: str) -> None:
        with _translating_errors("copy", url):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.link(url, target)  # Stored files never change, so both names can share the content.

    def move(self, url: str, target: str) -> None:
        with _translating_errors("move", url):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            shutil.move(url, target)

    def delete(self, url: str) -> None:
        with _translating_errors("delete", url), suppress(FileNotFoundError):
            os.unlink(url)
