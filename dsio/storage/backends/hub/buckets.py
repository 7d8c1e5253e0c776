"""Reads `hf://buckets/` through the file system of `huggingface_hub`. Unlike a repository, a bucket has no commits."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from dsio.storage.backends.fsspec_backend import FileSystem, FsspecBackend
from dsio.storage.backends.hub.backend import refuse_to_write
from dsio.storage.backends.hub.library_settings import with_timeouts
from dsio.storage.backends.hub.log_redaction import redacting_logs
from dsio.storage.backends.hub_settings import settings_to_use

T = TypeVar("T")


class HubBucketBackend(FsspecBackend):
    """Reads a bucket. Its client caches listings, so it is not shared, and each lookup refreshes it."""

    def _connect(self) -> FileSystem:
        settings = settings_to_use(self._settings, self._driver_settings)
        return self._fs_class(endpoint=settings["endpoint"], token=settings["token"] or False, skip_instance_cache=True)

    def _attempt(self, action: str, url: str, request: Callable[[FileSystem], T]) -> T:
        def guarded(fs: FileSystem) -> T:
            with with_timeouts(), redacting_logs(fs.token or ""):
                return request(fs)

        return super()._attempt(action, url, guarded)

    def _details(self, fs: FileSystem, url: str) -> Mapping[str, Any]:
        return dict(fs.info(self._path(url), refresh=True))

    def _entries(self, fs: FileSystem, path: str) -> list[dict[str, Any]]:
        return list(fs.ls(path, detail=True, refresh=True))

    def _fetch(self, fs: FileSystem, path: str, start: int, stop: int) -> bytes:
        return bytes(fs.cat_file(path, start=start, end=stop, cache_type="none"))  # A cache would read 5 MiB ahead.

    _make_parent = _put = _begin_multipart = _put_if_absent = copy = _remove = refuse_to_write
