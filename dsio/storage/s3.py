"""S3 and the stores that speak its protocol. s3fs signs and sends the requests.

Listings and uploads are made here: s3fs's drop keys with `//`, and cannot send a part again.
"""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar

from aiobotocore.session import AioSession

from dsio.errors import AccessDeniedError, MissingFileError
from dsio.storage import aws, faults, urls
from dsio.storage.backend import FileInfo, Range
from dsio.storage.parallel import in_threads
from dsio.storage.remote import CONCURRENT_REQUESTS, FileSystem, Listed, RemoteBackend, file_info, is_hidden, seconds
from dsio.storage.remote_files import Parts
from dsio.storage.s3_listing import list_keys
from dsio.storage.s3_ranges import signed_ranges

T = TypeVar("T")

_CONFIG = {
    "connect_timeout": 10,
    "read_timeout": 30,
    "max_pool_connections": 2 * CONCURRENT_REQUESTS,
    "retries": {"mode": "standard", "max_attempts": 2},
}
_NO_REASON_GIVEN = ("400", "403", "AccessDenied")  # the reply to a HEAD has no body, so its code is its status
_without_create_if_absent: set[tuple[Any, str]] = set()  # buckets, each with its endpoint's file system


@functools.cache
def _service_descriptions() -> Any:
    """Parsing them is most of a client's start, and each loader worker of each epoch starts one after its fork."""
    return AioSession().get_component("data_loader")


def _object(fs: FileSystem, url: str) -> dict[str, str]:
    bucket, key, version = fs.split_path(url)
    return {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})


def _is_listed(fs: FileSystem, url: str) -> bool | None:
    """S3 answers 403 in place of 404 to one who may list only some prefixes. None if this one is refused too."""
    bucket, key, _ = fs.split_path(url)
    with suppress(OSError):
        found = fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1).get("Contents", [])
        return any(entry["Key"] == key for entry in found)
    return None


def _is_file(entry: dict[str, Any]) -> bool:
    """And no console's marker for a folder."""
    return bool(entry["Size"]) or not entry["Key"].endswith("/")


class S3Backend(RemoteBackend):
    """A worker may have several sets of credentials. It uses the one that last succeeded."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._settings["config_kwargs"] = _CONFIG | self._settings.get("config_kwargs", {})
        self._choices = aws.borrowed(self._settings, options.get(aws.LENT, {}))
        self._keeps_versions = False

    def _file_system(self, settings: dict[str, Any]) -> FileSystem:
        fs = self._shared(settings)
        fs.retries = 2  # its retries nest with botocore's and with ours
        if fs.session is None:
            fs.session = AioSession(**fs.kwargs)
            fs.session.register_component("data_loader", _service_descriptions())
        return fs

    def _connection(self) -> AbstractContextManager[FileSystem]:
        if self._fs is None:
            self._fs = self._file_system(self._choices[0])
        return nullcontext(self._fs)

    def _request(self, action: str, url: str, request: Callable[[FileSystem], T]) -> T:
        def with_any_credentials(fs: FileSystem) -> T:
            others = (other for other in map(self._file_system, self._choices) if other is not fs)
            current = fs
            while True:
                try:
                    result = request(current)
                except Exception as error:
                    if faults.classify(error)[0] is not AccessDeniedError or (current := next(others, None)) is None:
                        raise
                else:
                    self._fs = current
                    return result

        return super()._request(action, url, with_any_credentials)

    def _details(self, fs: FileSystem, url: str) -> Mapping[str, Any]:
        where = _object(fs, url)
        if not where["Key"]:
            raise FileNotFoundError(url)
        try:
            found = fs.call_s3("head_object", **where)
        except OSError as error:
            if faults.reply_of(error)[1] not in _NO_REASON_GIVEN:
                raise
            is_listed = _is_listed(fs, url)
            if is_listed:
                raise
            if is_listed is None:
                # A policy for raw/* refuses every question about the bare name raw. If this fails too, it says why.
                fs.call_s3("list_objects_v2", Bucket=where["Bucket"], Prefix=where["Key"] + "/", MaxKeys=1)
            raise FileNotFoundError(url) from None
        return dict(found, type="file", size=found["ContentLength"])

    def walk(self, url: str, hidden: bool, depth: int | None) -> Iterator[FileInfo]:
        return self._walk_flat(urls.join(url, ""), hidden) if depth is None else super().walk(url, hidden, depth)

    def _walk_flat(self, url: str, hidden: bool) -> Iterator[FileInfo]:
        bucket, _, prefix = url.partition("://")[2].partition("/")
        root, folders, empty = url.removesuffix(prefix), set[str](), list[FileInfo]()

        def page(asked: dict[str, str]) -> Any:
            return self._request("list", url, lambda fs: fs.call_s3("list_objects_v2", Bucket=bucket, **asked))

        for entry in list_keys(prefix, page):
            key = entry["Key"]
            folder = key.rpartition("/")[0]
            while folder and folder not in folders:
                folders.add(folder)
                folder = folder.rpartition("/")[0]
            below = f"/{key[len(prefix) :]}"
            if _is_file(entry) and (hidden or "/." not in below or not any(map(is_hidden, below.split("/")))):
                info = file_info(root + key, entry | {"size": entry["Size"]})
                if info.size:
                    yield info
                else:
                    empty.append(info)
        yield from (it for it in empty if it.url[len(root) :] not in folders)  # some tools make an object for a folder

    def _list(self, url: str) -> Listed:
        bucket, _, prefix = url.partition("://")[2].partition("/")
        root = url.removesuffix(prefix)
        files, folders = [], []
        token: dict[str, str] = {}

        def next_page(fs: FileSystem) -> Any:
            return fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, Delimiter="/", **token)

        while True:
            page = self._request("list", url, next_page)
            folders += [root + entry["Prefix"] for entry in page.get("CommonPrefixes", [])]
            for entry in page.get("Contents", []):
                if _is_file(entry):
                    files.append(file_info(root + entry["Key"], entry | {"size": entry["Size"]}))
            if not page.get("IsTruncated"):
                return files, folders
            token = {"ContinuationToken": page["NextContinuationToken"]}

    def read(self, url: str) -> bytes:
        def request(fs: FileSystem) -> bytes:
            one_request = {"max_concurrency": 1} if hasattr(fs, "_cat_file_concurrent") else {}
            try:
                return bytes(fs.cat_file(self._path(url), **one_request))
            except PermissionError as error:
                if faults.reply_of(error)[1] in _NO_REASON_GIVEN and _is_listed(fs, url) is False:
                    raise FileNotFoundError(url) from None
                raise

        return self._request("read", url, request)

    def _fetch(self, fs: FileSystem, path: str, start: int, stop: int) -> bytes:
        return signed_ranges(fs).get(path, start, stop) or super()._fetch(fs, path, start, stop)

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        if len(ranges) == 1:
            return [self._read_range(*ranges[0])]
        return list(in_threads(lambda item: self._read_range(*item), ranges, CONCURRENT_REQUESTS))

    def _begin_parts(self, url: str, part_size: int) -> Parts:
        def call(method: str, **arguments: Any) -> Any:
            # An upload is given up when the job is stopped, which must not wait for a store that throttles.
            send = self._attempt if method == "abort_multipart_upload" else self._request
            return send("write", url, lambda fs: fs.call_s3(method, **_object(fs, url), **arguments))

        return _Multipart(call)

    def _put_if_absent(self, url: str, data: bytes) -> None:
        def request(fs: FileSystem) -> bool:
            store = fs, _object(fs, url)["Bucket"]
            if store in _without_create_if_absent:
                return False
            try:
                fs.pipe_file(self._path(url), data, mode="create")
            except OSError as error:
                status, code = faults.reply_of(error)
                if status != 501 and code not in ("NotImplemented", "InvalidRequest", "InvalidArgument"):
                    raise
                _without_create_if_absent.add(store)
                logging.getLogger("dsio").warning(
                    "the store of %s has no create-if-absent, so let one job at a time write to a dataset", store[1]
                )
                return False
            return True

        if not self._request("write", url, request) and self.stat(url) is None:
            self._put(url, data)

    def delete(self, url: str) -> None:
        with suppress(MissingFileError):
            reply = self._request("delete", url, lambda fs: fs.call_s3("delete_object", **_object(fs, url)))
            if reply.get("DeleteMarker"):
                self._keeps_versions = True

    def keeps_deleted_files(self, url: str) -> bool:
        """A version id or a delete marker tells. Asking for the bucket's settings would need another permission."""
        with suppress(MissingFileError, AccessDeniedError):  # S3 may answer 403 for a file that is gone
            if not self._keeps_versions and "VersionId" in self._request(
                "read", url, lambda fs: self._details(fs, url)
            ):
                self._keeps_versions = True
        return self._keeps_versions

    def unfinished_uploads(self, url: str) -> Iterator[tuple[FileInfo, str]]:
        bucket, _, prefix = urls.join(url, "").partition("://")[2].partition("/")
        page: dict[str, Any] = {"IsTruncated": True}
        markers: dict[str, str] = {}

        def next_page(fs: FileSystem) -> dict[str, Any]:  # of the whole bucket: MinIO does not list by prefix
            return dict(fs.call_s3("list_multipart_uploads", Bucket=bucket, **markers))

        while page.get("IsTruncated"):
            page = self._request("list uploads in", url, next_page)
            markers = {name: page.get(f"Next{name}", "") for name in ("KeyMarker", "UploadIdMarker")}
            for upload in page.get("Uploads", []):
                if upload["Key"].startswith(prefix):
                    target = f"{self._scheme}://{bucket}/{upload['Key']}"
                    yield FileInfo(target, 0, "", seconds(upload["Initiated"])), upload["UploadId"]

    def abort_upload(self, url: str, upload_id: str) -> None:
        def request(fs: FileSystem) -> None:
            with suppress(FileNotFoundError):
                fs.call_s3("abort_multipart_upload", **_object(fs, url), UploadId=upload_id)

        self._request("abort the upload of", url, request)


class _Multipart:
    """`call` makes one of S3's requests about the file."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call
        self._id = call("create_multipart_upload")["UploadId"]
        self._sent: list[dict[str, Any]] = []

    def send(self, part: bytearray) -> None:
        number = len(self._sent) + 1
        reply = self._call("upload_part", UploadId=self._id, PartNumber=number, Body=part)
        checksums = {name: reply[name] for name in ("ChecksumSHA256",) if name in reply}
        self._sent.append({"PartNumber": number, "ETag": reply["ETag"], **checksums})

    def commit(self) -> None:
        self._call("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": self._sent})

    def discard(self) -> None:
        self._call("abort_multipart_upload", UploadId=self._id)
