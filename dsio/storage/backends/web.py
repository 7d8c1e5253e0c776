"""Accesses HTTP servers, where fsspec alone cannot detect that a file has changed."""

from contextlib import suppress
from typing import Any
from urllib.request import getproxies, proxy_bypass

import aiohttp
import msgspec
import xxhash
from yarl import URL

from dsio.errors import StorageError
from dsio.storage.backend import FileInfo
from dsio.storage.backends.fsspec_backend import FileSystem, FsspecBackend

_SAMPLED_BYTES = 2**18


class ProxiedRequest(aiohttp.ClientRequest):  # type: ignore[misc]
    """Goes through the proxy that `https_proxy` or `http_proxy` names, unless `no_proxy` exempts the host.

    aiohttp's `trust_env` would also send the passwords in `~/.netrc`, and then refuse an `Authorization` header.
    """

    def __init__(self, method: str, url: URL, *, proxy: URL | None = None, **arguments: Any) -> None:
        address = None if proxy else getproxies().get(url.scheme)
        if address and not proxy_bypass(f"{url.host}:{url.port}"):
            proxy = URL(address if "://" in address else f"http://{address}")
        super().__init__(method, url, proxy=proxy, **arguments)


class WebBackend(FsspecBackend):
    """Reads HTTP URLs. Without an ETag or modification time, a change is detected by hashing a file's two ends."""

    def _connect(self) -> FileSystem:
        client = {"request_class": ProxiedRequest, **self._settings.get("client_kwargs", {})}
        return self._shared_file_system(self._settings | {"client_kwargs": client})

    def stat(self, url: str) -> FileInfo | None:
        info = super().stat(url)
        if info and info.stamp == "0":
            ends = {(0, min(info.size, _SAMPLED_BYTES)), (max(0, info.size - _SAMPLED_BYTES), info.size)}
            with suppress(StorageError):  # A server that does not support ranges still serves whole files.
                sample = b"".join(self._read_range(url, *span) for span in sorted(ends))
                return msgspec.structs.replace(info, stamp=xxhash.xxh3_64_hexdigest(sample))
        return info
