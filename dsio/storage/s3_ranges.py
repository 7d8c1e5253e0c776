"""Ranges of S3 objects, through one signed URL for each object, and the standard library's HTTP.

botocore spends several times as long on a small request as the store does, and a signature does not cover the range.
"""

import http.client
import ssl
import threading
import time
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies

from dsio.storage.memory_cache import LruCache

_SECONDS_IN_USE = 120  # credentials are renewed some minutes before they expire
_URLS_KEPT = 4096
_SECONDS_IDLE = 4  # then the store may have closed the connection
_FAILURES_IN_A_ROW, _SECONDS_OFF = 8, 60


class _Signed(NamedTuple):
    scheme: str
    host: str
    target: str
    until: float


def _keep_version_4(signature_version: Any, **_: Any) -> str | None:
    """Left alone, botocore signs a URL with version 2, which newer buckets refuse."""
    return "s3v4-query" if str(signature_version).endswith("v4-query") else None


class SignedRanges:
    """Only a shortcut: whatever fails here is asked for again through s3fs, which tells the errors apart."""

    def __init__(self, fs: Any) -> None:
        self._fs, self._urls, self._signing = fs, LruCache[_Signed](max_items=_URLS_KEPT), threading.Lock()
        self._idle = defaultdict[str, list[tuple[http.client.HTTPConnection, float]]](list)
        self._failures, self._last_failure = 0, 0.0

    @cached_property
    def _is_direct(self) -> bool:
        """Proxies and a client's certificate are left to botocore."""
        meta = self._fs.s3.meta
        meta.events.register_first("choose-signer.s3.GetObject", _keep_version_4)
        proxies = get_environ_proxies(meta.endpoint_url) if meta.config.proxies is None else meta.config.proxies
        return not (meta.config.client_cert or proxies.keys() & {"http", "https"})

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        """It trusts what botocore would, and always verifies."""
        given = self._fs.client_kwargs.get("verify") or self._fs.session.get_config_variable("ca_bundle") or True
        trusted = Path(get_cert_path(given))
        return ssl.create_default_context(**{"capath" if trusted.is_dir() else "cafile": trusted})  # type: ignore[arg-type]

    def _signed(self, path: str) -> _Signed | None:
        if (known := self._urls.get(path)) and time.time() < known.until:
            return known
        with self._signing:
            if not self._is_direct:
                return None
        self._urls.forget(path)
        url = urlsplit(self._fs.url(path, expires=5 * _SECONDS_IN_USE, **self._fs.req_kw))
        target = f"{url.path}?{url.query}".removesuffix("?")
        return self._urls.put(path, _Signed(url.scheme, url.netloc, target, time.time() + _SECONDS_IN_USE))

    def _connection(self, url: _Signed) -> http.client.HTTPConnection:
        with suppress(IndexError):
            while True:
                connection, since = self._idle[url.host].pop()
                if time.monotonic() - since < _SECONDS_IDLE:
                    return connection
                connection.close()
        seconds = self._fs.s3.meta.config.read_timeout
        if url.scheme == "https":
            return http.client.HTTPSConnection(url.host, timeout=seconds, context=self._tls)
        return http.client.HTTPConnection(url.host, timeout=seconds)

    def get(self, path: str, start: int, stop: int) -> bytes | None:
        """None unless the store gives exactly these bytes."""
        is_off = self._failures >= _FAILURES_IN_A_ROW and time.monotonic() < self._last_failure + _SECONDS_OFF
        if is_off or not (url := self._signed(path)):
            return None
        connection = self._connection(url)
        with suppress(OSError, http.client.HTTPException):
            connection.request("GET", url.target, headers={"Range": f"bytes={start}-{stop - 1}"})
            reply = connection.getresponse()
            if reply.status == http.client.PARTIAL_CONTENT and len(data := reply.read()) == stop - start:
                self._failures = 0
                self._idle[url.host].append((connection, time.monotonic()))
                return data
        connection.close()
        self._urls.forget(path)
        self._failures, self._last_failure = self._failures + 1, time.monotonic()
        return None


_by_file_system: dict[int, SignedRanges] = {}  # fsspec takes two for equal whatever their credentials


def signed_ranges(fs: Any) -> SignedRanges:
    """One for each file system, and so for each process."""
    return _by_file_system.get(id(fs)) or _by_file_system.setdefault(id(fs), SignedRanges(fs))
