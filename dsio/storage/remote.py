"""Anything that fsspec opens. The stores that need more have subclasses, which `schemes` chooses."""

import io
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import datetime
from functools import partial
from typing import Any, BinaryIO, TypeVar

import fsspec
import fsspec.asyn
from fsspec.utils import tokenize

from dsio.errors import MissingFileError, OptionError, StorageError, TransientError
from dsio.storage import range_reader, urls
from dsio.storage.aws import LENT
from dsio.storage.backend import FileInfo, Range
from dsio.storage.faults import classify, retrying
from dsio.storage.parallel import in_threads
from dsio.storage.remote_files import Parts, RemoteUpload

T = TypeVar("T")
FileSystem = Any
Listed = tuple[list[FileInfo], list[str]]  # a folder's files, and the URLs of its folders with a final slash

CONCURRENT_REQUESTS = 32
_DEADLINE_SECONDS = 120
_SECRET_OPTION = re.compile("(?<!host_)key|secret|token|password|credential|auth|connection_string", re.IGNORECASE)
_file_systems: dict[tuple[int, str], FileSystem] = {}
if not hasattr(fsspec.asyn, "reset_after_fork"):  # as in the fsspec that datasets 3.6 pins: a child would hang
    os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)


def _secrets(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for inner_name, inner in value.items():
            yield from _secrets(inner, inner_name)
    elif isinstance(value, list):
        for inner in value:
            yield from _secrets(inner, name)
    elif isinstance(value, str) and len(value) > 3 and _SECRET_OPTION.search(name):
        yield value


def _aws_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("AWS_")}


def seconds(moment: Any) -> float:
    """Since 1970; 0 for what is no time."""
    return moment.timestamp() if isinstance(moment, datetime) else moment if isinstance(moment, int | float) else 0


def is_hidden(name: str) -> bool:
    """Of one part of a path. On a store, `.` and `..` are ordinary names."""
    return name.startswith(".") and name not in (".", "..")


def file_info(url: str, details: Mapping[str, Any]) -> FileInfo:
    """From what fsspec tells of a file, for which each store has its own words."""

    def first(*names: str) -> Any:
        return next((details[name] for name in names if details.get(name)), "")

    moment = first("LastModified", "last_modified", "mtime", "created")
    stamp = first("ETag", "etag", "blob_id", "xet_hash", "Last-Modified", "modify") or seconds(moment)
    if details.get("size") is None:
        raise StorageError(f"cannot read {urls.public(url)}: the server does not give its size")
    return FileInfo(url, details["size"], str(stamp), seconds(moment))


class RemoteBackend:
    """A request is a function of a file system, so that it can be made again on another connection."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._scheme = url.partition("://")[0]
        try:
            self._kind = fsspec.get_filesystem_class(self._scheme)
        except (ImportError, ValueError) as error:
            raise OptionError(f"cannot open {urls.public(url)}: {error}") from error
        self._settings = self._kind._get_kwargs_from_urls(url) | {"use_listings_cache": False, **options}
        self._secrets = list(_secrets([self._settings, _aws_variables()]))
        self._settings.pop(LENT, None)
        self._deadline = {"timeout": _DEADLINE_SECONDS} if self._kind.async_impl else {}
        self._fs: FileSystem = None

    def _shared(self, settings: dict[str, Any]) -> FileSystem:
        """fsspec's own cache would make one for each thread, and keep it when the AWS_* variables change."""
        key = os.getpid(), tokenize(self._kind, settings, _aws_variables())
        if key not in _file_systems:
            _file_systems[key] = self._kind(**settings | {"skip_instance_cache": True})
        return _file_systems[key]

    def _connection(self) -> AbstractContextManager[FileSystem]:
        if self._fs is None:
            self._fs = self._shared(self._settings)
        return nullcontext(self._fs)

    def _path(self, url: str) -> str:
        return str(self._kind._strip_protocol(url))

    def _classify(self, error: Exception) -> tuple[type[StorageError], str]:
        return classify(error)

    def _attempt(self, action: str, url: str, request: Callable[[FileSystem], T]) -> T:
        try:
            with self._connection() as fs:
                return request(fs)
        except Exception as error:
            kind, cause = self._classify(error)
        for secret in self._secrets:
            cause = cause.replace(secret, "***")
        # Outside the handler, so that no chained exception shows a secret.
        raise kind(f"cannot {action} {urls.public(url)}: {urls.public(cause)}")

    def _request(self, action: str, url: str, request: Callable[[FileSystem], T]) -> T:
        return retrying(lambda: self._attempt(action, url, request))

    def _details(self, fs: FileSystem, url: str) -> Mapping[str, Any]:
        return dict(fs.info(self._path(url)))

    def stat(self, url: str) -> FileInfo | None:
        with suppress(MissingFileError):
            details = self._request("read", url, lambda fs: self._details(fs, url))
            if details["type"] == "file":
                return file_info(url, details)
        return None

    def walk(self, url: str, hidden: bool, depth: int | None) -> Iterator[FileInfo]:
        def is_wanted(found: str) -> bool:
            return hidden or not is_hidden(found.removesuffix("/").rpartition("/")[2])

        # Folder by folder: `find` holds every key at once, and answers a missing bucket with nothing.
        level = [urls.join(url, "")]
        while level and depth != 0:
            folders, level, depth = level, [], depth and depth - 1
            for files, subfolders in in_threads(self._list, folders):
                marks = {folder.removesuffix("/") for folder in subfolders}  # some tools make an object for a folder
                yield from (it for it in files if is_wanted(it.url) and (it.size or it.url not in marks))
                level += filter(is_wanted, subfolders)

    def _entries(self, fs: FileSystem, path: str) -> list[dict[str, Any]]:
        return list(fs.ls(path, detail=True))

    def _list(self, url: str) -> Listed:
        path = self._path(url).rstrip("/")
        files, folders = [], []
        with suppress(MissingFileError):
            for entry in self._request("list", url, lambda fs: self._entries(fs, path)):
                name = entry["name"][len(path) :].strip("/")
                if name and entry["type"] == "directory":
                    folders.append(f"{url}{name}/")
                elif name and not entry["name"].endswith("/"):  # a console's marker for a folder
                    files.append(file_info(url + name, entry))
        return files, folders

    def read(self, url: str) -> bytes:
        return self._request("read", url, lambda fs: bytes(fs.cat_file(self._path(url))))

    def _fetch(self, fs: FileSystem, path: str, start: int, stop: int) -> bytes:
        data: bytes = fs.cat_file(path, start=start, end=stop, **self._deadline)
        return data

    def _read_range(self, url: str, start: int, stop: int) -> bytes:
        def request(fs: FileSystem) -> bytes:
            data = self._fetch(fs, self._path(url), start, stop)
            if len(data) > stop - start:
                raise OSError("the server does not serve byte ranges")
            if len(data) < stop - start:
                if self._details(fs, url)["size"] < stop:
                    raise OSError("it is shorter than it was: it is cut, or it changed while it was read")
                raise TransientError("the reply was cut short")
            return data

        return self._request("read", url, request) if stop > start else b""

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        answers: dict[Range, Any] = {}
        wanted = [item for item in ranges if item[2] > item[1]]
        if len(wanted) > 1 and self._kind.async_impl:
            paths, starts, stops = zip(*((self._path(url), start, stop) for url, start, stop in wanted), strict=True)
            # Whatever failed is asked for again below, alone, where errors are told apart.
            with suppress(Exception), self._connection() as fs:
                pieces = fs.cat_ranges(
                    list(paths), list(starts), list(stops), batch_size=CONCURRENT_REQUESTS, **self._deadline
                )
                answers = dict(zip(wanted, pieces, strict=True))
        return [
            piece
            if isinstance(piece := answers.get(item), bytes) and len(piece) == item[2] - item[1]
            else self._read_range(*item)
            for item in ranges
        ]

    def open(self, url: str, size: int | None, sequential: bool) -> BinaryIO:
        if size is None:
            size = self._request("read", url, lambda fs: int(self._details(fs, url)["size"]))
        read_ahead = range_reader.sequential if sequential else range_reader.random_access
        return io.BufferedReader(range_reader.RangeReader(partial(self._read_range, url), size, read_ahead))

    def _make_parent(self, url: str) -> None:
        """Object stores have no folders, and would make the bucket; SFTP and the like need them."""
        if not self._kind.async_impl:
            self._request("write", url, lambda fs: fs.makedirs(self._path(urls.parent(url)), exist_ok=True))

    def _put(self, url: str, data: bytes) -> None:
        self._request("write", url, lambda fs: fs.pipe_file(self._path(url), data))

    def _begin_parts(self, url: str, part_size: int) -> Parts:
        def begin(fs: FileSystem) -> Any:
            return fs.open(self._path(url), "wb", block_size=part_size, autocommit=False)

        return _FileParts(self._request("write", url, begin), lambda call: self._attempt("write", url, call))

    def upload(self, url: str, expected_size: int) -> RemoteUpload:
        self._make_parent(url)
        return RemoteUpload(lambda data: self._put(url, data), lambda size: self._begin_parts(url, size), expected_size)

    def _put_if_absent(self, url: str, data: bytes) -> None:
        self._request("write", url, lambda fs: fs.pipe_file(self._path(url), data, mode="create"))

    def create(self, url: str, data: bytes) -> None:
        self._make_parent(url)
        try:
            self._put_if_absent(url, data)
        except StorageError:
            if self.stat(url) is None:  # each store words "it exists" in its own way
                raise

    def copy(self, url: str, target: str) -> None:
        self._make_parent(target)
        self._request("copy", url, lambda fs: fs.cp_file(self._path(url), self._path(target)))

    def move(self, url: str, target: str) -> None:
        self.copy(url, target)
        self.delete(url)

    def delete(self, url: str) -> None:
        with suppress(MissingFileError):
            self._request("delete", url, lambda fs: fs.rm_file(self._path(url)))

    def keeps_deleted_files(self, url: str) -> bool | None:
        """Return whether deleting this file would leave its bytes in the store, or None if that is not known."""
        return None

    def unfinished_uploads(self, url: str) -> Iterator[tuple[FileInfo, str]]:
        """The open uploads under a folder, with their ids. Only S3 keeps them for ever."""
        return iter(())

    def abort_upload(self, url: str, upload_id: str) -> None:
        raise NotImplementedError


class _FileParts:
    """A part cannot be sent again through fsspec's file, so a fault fails the upload, and its unit is retried."""

    def __init__(self, file: Any, attempt: Callable[[Callable[[FileSystem], Any]], Any]) -> None:
        self._file, self._attempt = file, attempt

    def send(self, part: bytearray) -> None:
        self._attempt(lambda _: self._file.write(part))

    def commit(self) -> None:
        self._attempt(lambda _: self._file.close())
        self._attempt(lambda _: self._file.commit())

    def discard(self) -> None:
        try:
            self._attempt(lambda _: self._file.discard())
        finally:
            self._file.closed = True  # or fsspec would flush it when it is collected
