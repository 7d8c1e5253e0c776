"""Implements `Backend` with S3's API."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar

from dsio.errors import AccessDeniedError, MissingFileError, StorageError
from dsio.storage import faults, urls
from dsio.storage.backend import FileInfo, Range, committing
from dsio.storage.backends.aws import with_driver_settings, with_fsspec_configuration
from dsio.storage.backends.driver_settings import DRIVER_SETTINGS
from dsio.storage.backends.object_store import ObjectStoreBackend, Page, split
from dsio.storage.backends.remote import epoch_seconds, shared_client
from dsio.storage.backends.s3.client import S3Client, object_arguments
from dsio.storage.backends.s3.ranges import SMALL_RANGE_BYTES, ETags
from dsio.storage.backends.s3_listing import Arguments

T = TypeVar("T")

_COPIED_PART_BYTES = 2**29  # Some stores are silent while they copy, so a larger request could time out.
_AMBIGUOUS_CODES = ("400", "403", "AccessDenied")  # A HEAD's reply has no body, so its error code is its status.
_without_create_if_absent: set[tuple[S3Client, str]] = set()  # pairs of a client and a bucket
_without_if_match: set[tuple[S3Client, str]] = set()  # those that refuse the ETags that they have given


def _listed_entries(client: S3Client, url: str) -> list[dict[str, Any]] | None:
    """Return the key's entry in a listing, if it has one, or None if the listing is denied."""
    bucket, key = split(url)
    with suppress(OSError):
        found = client.call("list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1).get("Contents", [])
        return [entry for entry in found if entry["Key"] == key]
    return None


def _is_listed(client: S3Client, url: str) -> bool | None:
    """Return whether a listing shows the key, or None if the listing is denied.

    S3 answers 403 instead of 404 to a user who may list only some prefixes, so a denied request may mean a missing key.
    """
    entries = _listed_entries(client, url)
    return None if entries is None else bool(entries)


class S3Backend(ObjectStoreBackend):
    """Implements `Backend` for S3. If access is denied, it tries the other credentials, and keeps any that work."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._credential_choices = with_driver_settings(self._settings, self._driver_settings)
        self._keeps_versions = False

    def _settings_for(self, url: str, options: Mapping[str, Any]) -> dict[str, Any]:
        return with_fsspec_configuration(options, options.get(DRIVER_SETTINGS, {}).get(self._scheme, {}))

    def _classify(self, error: Exception) -> tuple[type[StorageError], str]:
        # An error with a number comes from this machine, such as for a token file. It says nothing about the object.
        if isinstance(error, FileNotFoundError) and error.errno:
            return AccessDeniedError, f"a file that the settings for S3 name is missing ({error})"
        return super()._classify(error)

    def _clients(self) -> Iterator[S3Client]:
        return (shared_client(S3Client, settings) for settings in self._credential_choices)

    def _connect(self) -> S3Client:
        return next(self._clients())

    def _request(self, action: str, url: str, request: Callable[[S3Client], T]) -> T:
        def with_any_credentials(client: S3Client) -> T:
            others = (other for other in self._clients() if other is not client)
            current: Any = client
            while True:
                try:
                    result = request(current)
                except Exception as error:
                    if self._classify(error)[0] is not AccessDeniedError or (current := next(others, None)) is None:
                        raise
                else:
                    self._client = current
                    return result

        return super()._request(action, url, with_any_credentials)

    def _call(self, action: str, url: str, method: str, **arguments: Any) -> Any:
        return self._request(action, url, lambda client: client.call(method, **arguments))

    def _details(self, client: S3Client, url: str) -> Mapping[str, Any]:
        arguments = object_arguments(url)
        if not arguments["Key"]:
            raise FileNotFoundError(url)
        try:
            found = client.call("head_object", **arguments)
        except OSError as error:
            if faults.status_and_code(error)[1] not in _AMBIGUOUS_CODES:
                raise
            is_listed = _is_listed(client, url)
            if is_listed:
                raise
            if is_listed is None:
                # The URL may be a folder: a policy for raw/* denies the bare key raw. Raise if raw/ is denied too.
                client.call("list_objects_v2", Bucket=arguments["Bucket"], Prefix=arguments["Key"] + "/", MaxKeys=1)
            raise FileNotFoundError(url) from None
        return dict(found, type="file", size=found["ContentLength"])

    def _list_page(self, url: str, arguments: Arguments) -> Page:
        page: Page = self._call("list", url, "list_objects_v2", Bucket=split(url)[0], **arguments)
        return page

    def _download(self, client: S3Client, url: str) -> bytes:
        try:
            data: bytes = client.call("get_object", **object_arguments(url))["Body"].read()
            return data
        except PermissionError as error:
            if faults.status_and_code(error)[1] in _AMBIGUOUS_CODES and _is_listed(client, url) is False:
                raise FileNotFoundError(url) from None
            raise

    def _etags_to_match(self, client: S3Client, url: str) -> ETags:
        return {} if _without_if_match and (client, split(url)[0]) in _without_if_match else self.listed_etags

    def _read_listed_version(self, client: S3Client, url: str, read: Callable[[ETags], T]) -> T:
        """Read a range, and raise if the object has been replaced since the source was listed.

        A gateway may list another ETag than it compares `If-Match` with. Its buckets are read without that header.
        """
        try:
            return read(self._etags_to_match(client, url))
        except OSError as error:
            if faults.status_and_code(error)[0] != HTTPStatus.PRECONDITION_FAILED:
                raise
        current = [self._details(client, url), *(_listed_entries(client, url) or [])]
        if self.listed_etags.get(url) not in (entry.get("ETag") for entry in current):
            raise OSError("it has changed since the source was listed; start again")
        _without_if_match.add((client, split(url)[0]))
        return read({})

    def _fetch(self, client: S3Client, path: str, start: int, stop: int) -> bytes:
        return self._read_listed_version(client, path, partial(client.ranges().read, path, start, stop))

    def _fetch_block(self, client: S3Client, path: str, start: int, stop: int) -> bytes | memoryview:
        return self._read_listed_version(client, path, partial(client.ranges().read_block, path, start, stop))

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        """Read the ranges. If all are small, they are requested together, without threads."""
        wanted = [item for item in ranges if item[2] > item[1]]
        if len(wanted) < 2 or any(stop - start > SMALL_RANGE_BYTES for _, start, stop in wanted):
            return super().read_ranges(ranges)
        first = wanted[0][0]
        found = self._request(
            "read", first, lambda client: client.ranges().try_all(wanted, self._etags_to_match(client, first))
        )
        # A range that has failed is requested again on its own, where its error is classified.
        missing = [item for item in wanted if item not in found]
        found |= zip(missing, super().read_ranges(missing), strict=True)
        return [found.get(item, b"") for item in ranges]

    def _put(self, url: str, data: bytes) -> None:
        self._request("write", url, lambda client: client.upload("put_object", data, **object_arguments(url)))

    def _begin_multipart(self, url: str, part_size: int) -> "_Multipart":
        return _Multipart(self, url)

    def _put_if_absent(self, url: str, data: bytes) -> None:
        def request(client: S3Client) -> bool:
            store = client, object_arguments(url)["Bucket"]
            if store in _without_create_if_absent:
                return False
            try:
                client.upload("put_object", data, **object_arguments(url), IfNoneMatch="*")
            except OSError as error:
                status, code = faults.status_and_code(error)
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

    def copy(self, url: str, target: str) -> None:
        source = object_arguments(url)
        size = self._request("copy", url, lambda client: self._details(client, url))["size"]
        if size <= _COPIED_PART_BYTES:
            self._call("copy", url, "copy_object", **object_arguments(target), CopySource=source)
            return
        with committing(_Multipart(self, target)) as upload:
            for start in range(0, size, _COPIED_PART_BYTES):
                upload.copy_range(source, start, min(start + _COPIED_PART_BYTES, size))

    def _remove(self, client: S3Client, path: str) -> None:
        if client.call("delete_object", **object_arguments(path)).get("DeleteMarker"):
            self._keeps_versions = True

    def keeps_deleted_files(self, url: str) -> bool:
        """Return whether a version id or delete marker shows a versioned bucket. Asking S3 needs more rights."""
        with suppress(MissingFileError, AccessDeniedError):  # S3 may answer 403 for a deleted file.
            details = (
                {} if self._keeps_versions else self._request("read", url, lambda client: self._details(client, url))
            )
            if "VersionId" in details:
                self._keeps_versions = True
        return self._keeps_versions

    def unfinished_uploads(self, url: str) -> Iterator[tuple[FileInfo, str]]:
        bucket, prefix = split(urls.join(url, ""))
        page: dict[str, Any] = {"IsTruncated": True}
        markers: dict[str, str] = {}
        while page.get("IsTruncated"):
            # The request covers the whole bucket, because MinIO cannot list uploads by prefix.
            page = self._call("list uploads in", url, "list_multipart_uploads", Bucket=bucket, **markers)
            markers = {name: page.get(f"Next{name}", "") for name in ("KeyMarker", "UploadIdMarker")}
            for upload in page.get("Uploads", []):
                if upload["Key"].startswith(prefix):
                    target = f"{self._scheme}://{bucket}/{upload['Key']}"
                    yield FileInfo(target, 0, "", epoch_seconds(upload["Initiated"])), upload["UploadId"]

    def abort_upload(self, url: str, upload_id: str) -> None:
        def request(client: S3Client) -> None:
            with suppress(FileNotFoundError):
                client.call("abort_multipart_upload", **object_arguments(url), UploadId=upload_id)

        self._request("abort the upload of", url, request)


class _Multipart:
    """Implements S3's multipart upload of the object at `url`."""

    def __init__(self, backend: S3Backend, url: str) -> None:
        self._backend, self._url = backend, url
        started = backend._call("write", url, "create_multipart_upload", **object_arguments(url))
        self._upload = object_arguments(url) | {"UploadId": started["UploadId"]}
        # If the store options name a checksum for the whole upload, S3 wants each part's again at the end.
        self._listed_fields = ("ETag", f"Checksum{started.get('ChecksumAlgorithm')}")
        self._parts: list[dict[str, Any]] = []

    def _add_part(self, send: Callable[[S3Client, dict[str, Any]], Any]) -> None:
        number = {"PartNumber": len(self._parts) + 1}
        reply = self._backend._request("write", self._url, lambda client: send(client, self._upload | number))
        self._parts.append(number | {name: reply[name] for name in self._listed_fields if name in reply})

    def write(self, data: memoryview) -> None:
        self._add_part(lambda client, part: client.upload("upload_part", data, **part))

    def copy_range(self, source: dict[str, str], start: int, stop: int) -> None:
        """Add a range of another object as the next part."""
        copied = {"CopySource": source, "CopySourceRange": f"bytes={start}-{stop - 1}"}
        self._add_part(lambda client, part: client.call("upload_part_copy", **part, **copied)["CopyPartResult"])

    def commit(self) -> None:
        parts = {"Parts": self._parts}
        self._backend._call("write", self._url, "complete_multipart_upload", **self._upload, MultipartUpload=parts)

    def discard(self) -> None:
        # An abort is not retried, because a job that is stopping must not wait for a store that throttles.
        self._backend._attempt("write", self._url, lambda client: client.call("abort_multipart_upload", **self._upload))
