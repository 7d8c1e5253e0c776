"""Provides the base class of all remote backends, which retries requests and keeps secrets out of errors."""

import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import datetime
from functools import partial
from typing import Any, BinaryIO, TypeVar

from dsio.errors import MissingFileError, StorageError, TransientError
from dsio.storage import range_reader, urls
from dsio.storage.backend import FileInfo, Range, Upload
from dsio.storage.backends.driver_settings import DRIVER_SETTINGS
from dsio.storage.backends.hub_settings import GOOGLE_LOGIN_METHODS
from dsio.storage.backends.remote_upload import RemoteUpload
from dsio.storage.faults import classify, retrying
from dsio.storage.parallel import in_threads

T = TypeVar("T")
Data = TypeVar("Data", bound=bytes | memoryview)
Client = Any  # what sends a store's requests: an fsspec file system, or an `S3Client`
Listing = tuple[list[FileInfo], list[str]]  # a folder's files, and its subfolders' URLs with a trailing slash

CONCURRENT_REQUESTS = 32
_SECRET_OPTION = re.compile("(?<!host_)key|secret|token|password|credential|auth|connection_string", re.IGNORECASE)
# These name a file that holds a secret, and a message about that file must show its path.
_PATH_VARIABLE = re.compile("(AWS|AZURE)_.*_(FILE|PATH)|GOOGLE_APPLICATION_CREDENTIALS")
_VARIABLE_PREFIXES = ("AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR_HOST")
_clients: dict[tuple[int, str], Client] = {}


def _secrets(value: Any, name: str = "") -> Iterator[str]:
    """Yield the values of nested options whose names suggest a secret."""
    if isinstance(value, Mapping):
        for inner_name, inner in value.items():
            yield from _secrets(inner, inner_name)
    elif isinstance(value, list):
        for inner in value:
            yield from _secrets(inner, name)
    elif isinstance(value, str) and len(value.strip()) > 3 and _SECRET_OPTION.search(name):
        is_path = _PATH_VARIABLE.fullmatch(name) or value.endswith(".json")
        if not is_path and value not in GOOGLE_LOGIN_METHODS:
            yield value.strip()  # An error about a stray line break shows it as `\n`.


def _store_variables() -> dict[str, str]:
    """Return the environment variables that configure the clients of the clouds."""
    return {name: value for name, value in os.environ.items() if name.startswith(_VARIABLE_PREFIXES)}


def shared_client(client_class: Callable[..., T], settings: dict[str, Any]) -> T:
    """Return one client for each process, settings and environment variables. The settings are its arguments.

    A forked process keeps its parent's clients unused, because freeing them would close the parent's connections.
    """
    key = os.getpid(), repr((client_class, settings, _store_variables()))
    client: T = _clients[key] if key in _clients else _clients.setdefault(key, client_class(**settings))
    return client


def epoch_seconds(moment: Any) -> float:
    """Return a datetime or a number as seconds since 1970, and any other value as 0."""
    return moment.timestamp() if isinstance(moment, datetime) else moment if isinstance(moment, int | float) else 0


def is_hidden(name: str) -> bool:
    """Return whether a path component starts with a dot, except `.` and `..`, which are ordinary in object keys."""
    return name.startswith(".") and name not in (".", "..")


def file_info(url: str, details: Mapping[str, Any]) -> FileInfo:
    """Build a `FileInfo` from fsspec's details of a file, whose keys differ between stores."""

    def first(*names: str) -> Any:
        return next((details[name] for name in names if details.get(name)), "")

    moment = first("LastModified", "last_modified", "mtime", "created")
    stamp = first("ETag", "etag", "blob_id", "xet_hash", "Last-Modified", "modify") or epoch_seconds(moment)
    if details.get("size") is None:
        raise StorageError(f"cannot read {urls.public(url)}: the server does not give its size")
    return FileInfo(url, details["size"], str(stamp), epoch_seconds(moment))


class RemoteBackend(ABC):
    """Implements `Backend` for a remote store. Requests take the client, so a retry can use another connection."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._scheme = url.partition("://")[0]
        self._settings = self._settings_for(url, options)
        self._secrets = list(_secrets([self._settings, _store_variables()]))
        self._driver_settings: dict[str, Any] = self._settings.pop(DRIVER_SETTINGS, {}).get(self._scheme, {})
        self._client: Client = None
        self.listed_etags: Mapping[str, str] = {}  # by URL. S3 refuses a range of any other version of these files.

    def _settings_for(self, url: str, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the client's settings: the options, and anything that the URL says."""
        return dict(options)

    @abstractmethod
    def _connect(self) -> Client: ...

    def _connection(self) -> AbstractContextManager[Client]:
        if self._client is None:
            self._client = self._connect()
        return nullcontext(self._client)

    def _path(self, url: str) -> str:
        """Return the name by which the client knows the file."""
        return url

    def _classify(self, error: Exception) -> tuple[type[StorageError], str]:
        return classify(error)

    def _attempt(self, action: str, url: str, request: Callable[[Client], T]) -> T:
        """Make the request once, and raise any failure as a `StorageError` that contains no secrets."""
        try:
            with self._connection() as client:
                return request(client)
        except Exception as error:
            error_class, cause = self._classify(error)
        for secret in self._secrets:
            cause = cause.replace(secret, "***")
        # Raising outside the handler prevents a chained exception from showing a secret.
        raise error_class(f"cannot {action} {urls.public(url)}: {urls.public(cause)}")

    def _request(self, action: str, url: str, request: Callable[[Client], T]) -> T:
        return retrying(lambda: self._attempt(action, url, request))

    @abstractmethod
    def _details(self, client: Client, url: str) -> Mapping[str, Any]:
        """Return the file's `type`, `size` and whatever else `file_info` reads, or raise `FileNotFoundError`."""

    def stat(self, url: str) -> FileInfo | None:
        with suppress(MissingFileError):
            details = self._request("read", url, lambda client: self._details(client, url))
            if details["type"] == "file":
                return file_info(url, details)
        return None

    def walk(self, url: str, hidden: bool, depth: int | None) -> Iterator[FileInfo]:
        def is_wanted(found: str) -> bool:
            return hidden or not is_hidden(found.removesuffix("/").rpartition("/")[2])

        # Each folder is listed separately: fsspec's `find` keeps all keys in memory, and hides a missing bucket.
        level = [urls.join(url, "")]
        while level and depth != 0:
            folders, level, depth = level, [], depth and depth - 1
            for files, subfolders in in_threads(self._list, folders):
                # Some tools create an empty object with the name of each folder.
                markers = {folder.removesuffix("/") for folder in subfolders}
                yield from (file for file in files if is_wanted(file.url) and (file.size or file.url not in markers))
                level += filter(is_wanted, subfolders)

    @abstractmethod
    def _list(self, url: str) -> Listing:
        """List one folder, whose URL ends with a slash."""

    @abstractmethod
    def _download(self, client: Client, url: str) -> bytes:
        """Request the whole file."""

    def read(self, url: str) -> bytes:
        return self._request("read", url, lambda client: self._download(client, url))

    @abstractmethod
    def _fetch(self, client: Client, path: str, start: int, stop: int) -> bytes:
        """Request a range that is not empty. The caller checks the length of the result."""

    def _fetch_block(self, client: Client, path: str, start: int, stop: int) -> bytes | memoryview:
        """Do as `_fetch` does, for a block of a stream, which need not be `bytes`."""
        return self._fetch(client, path, start, stop)

    def _read_range(self, url: str, start: int, stop: int) -> bytes:
        return self._read_exactly(self._fetch, url, start, stop) if stop > start else b""

    def _read_exactly(self, fetch: Callable[[Client, str, int, int], Data], url: str, start: int, stop: int) -> Data:
        def request(client: Client) -> Data:
            data = fetch(client, self._path(url), start, stop)
            if len(data) > stop - start:
                raise OSError("the server does not serve byte ranges")
            if len(data) < stop - start:
                if self._details(client, url)["size"] < stop:
                    raise OSError("it is shorter than it was: it is cut, or it changed while it was read")
                raise TransientError("the reply was cut short")
            return data

        return self._request("read", url, request)

    @abstractmethod
    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        """Return exactly the bytes of each range, with several requests in flight."""

    def open(self, url: str, size: int | None, sequential: bool) -> BinaryIO:
        if size is None:
            size = self._request("read", url, lambda client: int(self._details(client, url)["size"]))
        read_ahead = range_reader.sequential if sequential else range_reader.random_access
        fetch = partial(self._read_exactly, self._fetch_block if sequential else self._fetch, url)
        return io.BufferedReader(range_reader.RangeReader(fetch, size, read_ahead))

    def _make_parent(self, url: str) -> None:  # noqa: B027
        """Create the parent folder, in a store that has folders."""

    @abstractmethod
    def _put(self, url: str, data: bytes) -> None:
        """Write a whole file."""

    @abstractmethod
    def _begin_multipart(self, url: str, part_size: int) -> Upload:
        """Start an upload whose `write` sends one part."""

    def upload(self, url: str, expected_size: int) -> RemoteUpload:
        self._make_parent(url)
        return RemoteUpload(partial(self._put, url), partial(self._begin_multipart, url), expected_size)

    @abstractmethod
    def _put_if_absent(self, url: str, data: bytes) -> None:
        """Write a whole file. If it exists, leave it as it is, with or without an error."""

    def create(self, url: str, data: bytes) -> None:
        self._make_parent(url)
        try:
            self._put_if_absent(url, data)
        except StorageError:
            if self.stat(url) is None:  # Each store reports an existing file with a different error.
                raise

    @abstractmethod
    def copy(self, url: str, target: str) -> None:
        """Copy a file within the store."""

    def move(self, url: str, target: str) -> None:
        self.copy(url, target)
        self.delete(url)

    @abstractmethod
    def _remove(self, client: Client, path: str) -> None:
        """Request the deletion of a file."""

    def delete(self, url: str) -> None:
        with suppress(MissingFileError):
            self._request("delete", url, lambda client: self._remove(client, self._path(url)))

    def pin(self, url: str) -> None:  # noqa: B027
        """Fix the commit at which the URL is read, in a store that has commits."""

    def keeps_deleted_files(self, url: str) -> bool | None:
        """Return whether deleting this file would leave its bytes in the store, or None if that is not known."""
        return None

    def unfinished_uploads(self, url: str) -> Iterator[tuple[FileInfo, str]]:
        """Yield incomplete multipart uploads with their ids. Only S3, which never expires them, overrides this."""
        return iter(())

    def abort_upload(self, url: str, upload_id: str) -> None:
        raise NotImplementedError
