"""Object stores and anything else that fsspec opens."""

import io
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, BinaryIO, TypeVar

import fsspec
import fsspec.asyn
from fsspec.utils import tokenize

from dsio.errors import MissingFileError, OptionError, StorageError, TransientError
from dsio.storage import urls
from dsio.storage.backend import FileInfo, Range
from dsio.storage.faults import classify, retrying
from dsio.storage.parallel import in_threads
from dsio.storage.remote_files import RemoteUpload, SeekingFile, SequentialFile

T = TypeVar("T")

_CONCURRENT_REQUESTS = 32
_DEADLINE_SECONDS = 120
_SECRET_OPTION = re.compile("key|secret|token|password|credential|auth|connection_string", re.IGNORECASE)
_S3_CONFIG = {
    "connect_timeout": 10,
    "read_timeout": 30,
    "max_pool_connections": 2 * _CONCURRENT_REQUESTS,
    "retries": {"mode": "standard", "max_attempts": 2},
}
_file_systems: dict[tuple[int, str], Any] = {}
if not hasattr(fsspec.asyn, "reset_after_fork"):  # as in the fsspec that datasets 3.6 pins: a child would hang
    os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > 3 and _SECRET_OPTION.search(name):
            yield value


def _file_system(kind: Any, settings: dict[str, Any], environment: dict[str, str]) -> Any:
    """fsspec's own cache would make one for each thread, and keep it when the AWS_* variables change."""
    key = os.getpid(), tokenize(kind, settings, environment)
    if key not in _file_systems:
        _file_systems[key] = kind(**settings | {"skip_instance_cache": True})
    return _file_systems[key]


def _seconds(moment: Any) -> float:
    return moment.timestamp() if isinstance(moment, datetime) else moment if isinstance(moment, int | float) else 0


def _info(url: str, details: Mapping[str, Any]) -> FileInfo:
    def first(*names: str) -> Any:
        return next((details[name] for name in names if details.get(name)), "")

    moment = first("LastModified", "last_modified", "mtime", "created")
    stamp = first("ETag", "etag", "blob_id") or _seconds(moment)
    if details.get("size") is None:
        raise StorageError(f"cannot read {urls.public(url)}: the server does not give its size")
    return FileInfo(url, details["size"], str(stamp), _seconds(moment))


class RemoteBackend:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._scheme = url.partition("://")[0]
        self._is_s3 = self._scheme in ("s3", "s3a")
        aws = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
        self._secrets = [*_secrets(options), *_secrets(aws)]
        settings = {"use_listings_cache": False, **options}
        if self._is_s3:
            settings["config_kwargs"] = _S3_CONFIG | settings.get("config_kwargs", {})
        try:
            kind = fsspec.get_filesystem_class(self._scheme)
        except (ImportError, ValueError) as error:
            raise OptionError(f"cannot open {urls.public(url)}: {error}") from error
        self._fs = self._attempt(
            "open", url, lambda: _file_system(kind, kind._get_kwargs_from_urls(url) | settings, aws)
        )
        if self._is_s3:
            self._fs.retries = 2  # its retries nest with botocore's and with ours
        self._deadline = {"timeout": _DEADLINE_SECONDS} if self._fs.async_impl else {}

    def _path(self, url: str) -> str:
        return str(self._fs._strip_protocol(url))

    def _attempt(self, action: str, url: str, request: Callable[[], T]) -> T:
        try:
            return request()
        except Exception as error:
            kind, cause = classify(error)
        for secret in self._secrets:
            cause = cause.replace(secret, "***")
        # Outside the handler, so that no chained exception shows a secret.
        raise kind(f"cannot {action} {urls.public(url)}: {urls.public(cause)}")

    def _request(self, action: str, url: str, request: Callable[[], T]) -> T:
        return retrying(lambda: self._attempt(action, url, request))

    def stat(self, url: str) -> FileInfo | None:
        with suppress(MissingFileError):
            details = self._request("read", url, lambda: self._fs.info(self._path(url)))
            if details["type"] == "file":
                return _info(url, details)
        return None

    def walk(self, url: str, hidden: bool, depth: int | None) -> Iterator[FileInfo]:
        # Folder by folder: `find` holds every key at once, and answers a missing bucket with nothing.
        level = [url]
        while level and depth != 0:
            folders, level, depth = level, [], depth and depth - 1
            for files, subfolders in in_threads(lambda folder: self._list(folder, hidden), folders):
                yield from files
                level += subfolders

    def _list(self, url: str, hidden: bool) -> tuple[list[FileInfo], list[str]]:
        path = self._path(url).rstrip("/")
        try:
            entries = self._request("list", url, lambda: self._fs.ls(path, detail=True))
        except MissingFileError as error:
            if "bucket does not exist" in str(error):
                raise
            entries = []
        files, folders = [], []
        for entry in entries:
            name = entry["name"][len(path) :].strip("/")
            if name and (hidden or not name.startswith(".")):
                if entry["type"] == "directory":
                    folders.append(urls.join(url, name))
                elif not entry["name"].endswith("/"):  # a console's marker for a folder
                    files.append(_info(urls.join(url, name), entry))
        return files, folders

    def read(self, url: str) -> bytes:
        one_request = {"max_concurrency": 1} if self._is_s3 and hasattr(self._fs, "_cat_file_concurrent") else {}
        return self._request("read", url, lambda: bytes(self._fs.cat_file(self._path(url), **one_request)))

    def _read_range(self, url: str, start: int, stop: int) -> bytes:
        def request() -> bytes:
            data: bytes = self._fs.cat_file(self._path(url), start=start, end=stop, **self._deadline)
            if len(data) > stop - start:
                raise OSError("the server does not serve byte ranges")
            if len(data) < stop - start:
                if self._fs.size(self._path(url)) < stop:
                    raise OSError("it is shorter than it was: it is cut, or it changed while it was read")
                raise TransientError("the reply was cut short")
            return data

        return self._request("read", url, request) if stop > start else b""

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        answers: dict[Range, Any] = {}
        wanted = [item for item in ranges if item[2] > item[1]]
        if len(wanted) > 1 and self._fs.async_impl:
            paths, starts, stops = zip(*((self._path(url), start, stop) for url, start, stop in wanted), strict=True)
            with suppress(Exception):  # whatever failed is asked for again below, alone, where errors are told apart
                pieces = self._fs.cat_ranges(
                    list(paths), list(starts), list(stops), batch_size=_CONCURRENT_REQUESTS, **self._deadline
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
            size = self._request("read", url, lambda: int(self._fs.size(self._path(url))))
        kind = SequentialFile if sequential else SeekingFile
        return io.BufferedReader(kind(lambda start, stop: self._read_range(url, start, stop), size))

    def _make_parent(self, url: str) -> None:
        """Object stores have no folders, and would make the bucket; SFTP and the like need them."""
        if not self._fs.async_impl:
            self._request("write", url, lambda: self._fs.makedirs(self._path(urls.parent(url)), exist_ok=True))

    def upload(self, url: str, expected_size: int) -> RemoteUpload:
        self._make_parent(url)
        path = self._path(url)
        return RemoteUpload(
            put=lambda data: self._request("write", url, lambda: self._fs.pipe_file(path, data)),
            begin=lambda part_size: self._fs.open(path, "wb", block_size=part_size, autocommit=False),
            attempt=lambda request: self._attempt("write", url, request),
            expected_size=expected_size,
        )

    def create(self, url: str, data: bytes) -> None:
        self._make_parent(url)
        try:
            self._request("write", url, lambda: self._fs.pipe_file(self._path(url), data, mode="create"))
        except StorageError:
            if self.stat(url) is None:  # each store words "it exists" in its own way
                raise

    def copy(self, url: str, target: str) -> None:
        self._make_parent(target)
        self._request("copy", url, lambda: self._fs.cp_file(self._path(url), self._path(target)))

    def move(self, url: str, target: str) -> None:
        self.copy(url, target)
        self.delete(url)

    def delete(self, url: str) -> None:
        with suppress(MissingFileError):
            self._request("delete", url, lambda: self._fs.rm_file(self._path(url)))

    def unfinished_uploads(self, url: str) -> Iterator[tuple[FileInfo, str]]:
        """S3's open multipart uploads under a folder, with their ids."""
        if not self._is_s3:
            return
        bucket, prefix, _ = self._fs.split_path(urls.join(url, ""))
        page: dict[str, Any] = {"IsTruncated": True}
        markers: dict[str, str] = {}

        def next_page() -> dict[str, Any]:  # of the whole bucket: MinIO does not list by prefix
            return dict(self._fs.call_s3("list_multipart_uploads", Bucket=bucket, **markers))

        while page.get("IsTruncated"):
            page = self._request("list uploads in", url, next_page)
            markers = {name: page.get(f"Next{name}", "") for name in ("KeyMarker", "UploadIdMarker")}
            for upload in page.get("Uploads", []):
                if upload["Key"].startswith(prefix and urls.join(prefix, "")):
                    target = f"{self._scheme}://{bucket}/{upload['Key']}"
                    yield FileInfo(target, 0, "", _seconds(upload["Initiated"])), upload["UploadId"]

    def abort_upload(self, url: str, upload_id: str) -> None:
        bucket, key, _ = self._fs.split_path(url)

        def request() -> None:
            with suppress(FileNotFoundError):
                self._fs.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload_id)

        self._request("abort the upload of", url, request)
