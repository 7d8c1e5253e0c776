"""Web servers and Hugging Face's Hub, where telling that a file has changed takes more than fsspec does."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import msgspec
import xxhash

from dsio.errors import StorageError
from dsio.storage.backend import FileInfo
from dsio.storage.remote import FileSystem, RemoteBackend

_SAMPLED_BYTES = 2**18


class WebBackend(RemoteBackend):
    """A file with neither an ETag nor a time is known by its first and last bytes."""

    def stat(self, url: str) -> FileInfo | None:
        info = super().stat(url)
        if info and info.stamp == "0":
            ends = {(0, min(info.size, _SAMPLED_BYTES)), (max(0, info.size - _SAMPLED_BYTES), info.size)}
            with suppress(StorageError):  # a server without ranges still serves whole files
                sample = b"".join(self._read_range(url, *span) for span in sorted(ends))
                return msgspec.structs.replace(info, stamp=xxhash.xxh3_64_hexdigest(sample))
        return info


class HubBackend(RemoteBackend):
    """Its file system caches listings whatever it is told, so none is shared, and each look asks anew."""

    def _connection(self) -> AbstractContextManager[FileSystem]:
        if self._fs is None:
            self._fs = self._kind(**self._settings, skip_instance_cache=True)
        return nullcontext(self._fs)

    def _details(self, fs: FileSystem, url: str) -> Mapping[str, Any]:
        return dict(fs.info(self._path(url), refresh=True, expand_info=True))  # else without the blob's id

    def _entries(self, fs: FileSystem, path: str) -> list[dict[str, Any]]:
        return list(fs.ls(path, detail=True, refresh=True))
