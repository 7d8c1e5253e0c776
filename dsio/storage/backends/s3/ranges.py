"""Reads byte ranges of S3 objects with requests that botocore has signed once for each object.

botocore spends several times as long on a small request as the store does. A signature need not cover the `Range`
and `If-Match` headers, so one signed request serves all ranges of an object. Whatever fails is requested through
botocore, which follows redirects and explains errors.
"""

import resource
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from contextvars import ContextVar
from http import HTTPStatus
from http.client import HTTPException
from typing import Any, NamedTuple

from botocore.awsrequest import AWSPreparedRequest
from botocore.exceptions import BotoCoreError
from urllib3.exceptions import HTTPError

from dsio.storage.backend import RANGES_AT_ONCE, Range
from dsio.storage.backends.remote import Data
from dsio.storage.backends.remote_upload import pooled_buffer
from dsio.storage.backends.s3.connections import Connections, read_into
from dsio.storage.backends.s3.curl import ParallelRanges, RangeRequest
from dsio.storage.memory_cache import LruCache

GetObject = Callable[..., Any]  # calls botocore's `get_object` for a URL, with any further arguments
ETags = Mapping[str, str]  # the versions that some objects must still have, by URL

SMALL_RANGE_BYTES = 2**20  # libcurl is cheaper up to this size. Beyond it, its call for each 16 kB costs too much.
_REUSE_SECONDS = 120  # S3 accepts a signature for 15 minutes, and botocore renews credentials 10 minutes early.
_REQUESTS_CACHED = 4096
_MAX_CONSECUTIVE_FAILURES, _DISABLED_SECONDS = 8, 60
_FEW_RANGES = 8
_SHARE_OF_DESCRIPTORS = 4  # Large groups of connections may take a quarter of what the process can open.
_only_signing: ContextVar[bool] = ContextVar("only_signing", default=False)


class _SignedRequest(NamedTuple):
    address: str
    headers: dict[str, str]
    expires: float

    def headers_for(self, etag: str | None) -> dict[str, str]:
        """Return the headers with which the store serves only the version that has this ETag, if one is given."""
        return self.headers | {"If-Match": etag} if etag else self.headers


class _Intercepted(Exception):
    """Carries a signed request out of botocore, just before it would be sent."""


def _intercept(request: Any, **_: Any) -> None:
    if _only_signing.get():
        headers = {name: text.decode() if isinstance(text, bytes) else text for name, text in request.headers.items()}
        raise _Intercepted(_SignedRequest(request.url, headers, time.time() + _REUSE_SECONDS))


def _max_large_groups() -> int:
    """Return how many groups of `RANGES_AT_ONCE` connections the process has descriptors for."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(1, (limit if limit > 0 else 2**20) // _SHARE_OF_DESCRIPTORS // RANGES_AT_ONCE)


class SignedRanges:
    """Reads ranges with cached signatures. After repeated failures, it leaves all requests to botocore for a minute."""

    def __init__(self, client: Any, connections: Connections, get_object: GetObject) -> None:
        client.meta.events.register_first("before-send.s3.GetObject", _intercept)
        self._config, self._connections, self._get_object = client.meta.config, connections, get_object
        self._requests = LruCache[_SignedRequest](max_items=_REQUESTS_CACHED)
        # By their number of connections. If all calls shared the groups, each would grow to the largest size.
        self._idle_groups: dict[int, list[ParallelRanges]] = {1: [], _FEW_RANGES: [], RANGES_AT_ONCE: []}
        self._large_groups = threading.Semaphore(_max_large_groups())
        self._failures, self._failed_at = 0, float("-inf")

    def _signed(self, url: str) -> _SignedRequest:
        if (known := self._requests.get(url)) and time.time() < known.expires:
            return known
        self._requests.pop(url)
        token = _only_signing.set(True)
        try:
            self._get_object(url)
        except _Intercepted as intercepted:
            return self._requests.put(url, intercepted.args[0])
        finally:
            _only_signing.reset(token)
        raise AssertionError("botocore has sent a request without announcing it")

    def _is_disabled(self) -> bool:
        return self._failures >= _MAX_CONSECUTIVE_FAILURES and time.monotonic() < self._failed_at + _DISABLED_SECONDS

    def _record(self, started: float, failed_urls: Sequence[str]) -> None:
        """Note the outcome of requests that began at `started`, and forget the signatures that have failed."""
        for url in failed_urls:
            self._requests.pop(url)
        if failed_urls:
            # Requests that were in flight together count once: all fail until botocore knows the bucket's region.
            self._failures += started > self._failed_at
            self._failed_at = time.monotonic()
        else:
            self._failures = 0

    def _read_slowly(self, url: str, start: int, stop: int, etags: ETags) -> bytes:
        """Read the range with an ordinary call of botocore."""
        condition = {"IfMatch": etags[url]} if url in etags else {}
        reply = self._get_object(url, Range=f"bytes={start}-{stop - 1}", **condition)
        with closing(reply["Body"]) as body:
            # A server may ignore the range and send the whole object, which may be huge.
            is_whole = reply["ResponseMetadata"]["HTTPStatusCode"] != HTTPStatus.PARTIAL_CONTENT
            if is_whole and (start or reply.get("ContentLength", 0) > stop):
                raise OSError("the server does not serve byte ranges")
            data: bytes = body.read()
        return data

    def _read(self, url: str, start: int, stop: int, etags: ETags, receive: Callable[[Any], Data]) -> Data | bytes:
        """Read the range through botocore's connections. `receive` takes the reply, and returns its body."""
        span, started = f"bytes={start}-{stop - 1}", time.monotonic()
        if not self._is_disabled():
            signed = self._signed(url)
            request = AWSPreparedRequest(
                "GET", signed.address, signed.headers_for(etags.get(url)) | {"Range": span}, None, True
            )
            with suppress(BotoCoreError, HTTPError, HTTPException, OSError, ValueError):
                reply = self._connections.send(request)
                size = int(reply.headers.get("Content-Length", stop - start))
                is_exact = reply.status_code == HTTPStatus.PARTIAL_CONTENT and size == stop - start
                if is_exact and len(data := receive(reply)) == size:
                    self._record(started, [])
                    return data
                reply.raw.close()
            self._record(started, [url])
        return self._read_slowly(url, start, stop, etags)

    def read(self, url: str, start: int, stop: int, etags: ETags) -> bytes:
        """Return the store's reply to a request for this range, which is shorter if the object ends before `stop`."""
        if stop - start <= SMALL_RANGE_BYTES and self._connections.is_direct:
            found = self.try_all([(url, start, stop)], etags)
            return found.get((url, start, stop)) or self._read_slowly(url, start, stop, etags)
        return self._read(url, start, stop, etags, lambda reply: reply.raw.read())

    def read_block(self, url: str, start: int, stop: int, etags: ETags) -> bytes | memoryview:
        """Return the range as `read` does, but in pooled memory, which is cheaper for a stream of large ranges."""
        return self._read(url, start, stop, etags, lambda reply: read_into(reply, pooled_buffer(stop - start)))

    def try_all(self, ranges: Sequence[Range], etags: ETags) -> dict[Range, bytes]:
        """Request small ranges together through libcurl, and return the bytes of those that have succeeded."""
        size = next((size for size in self._idle_groups if len(ranges) <= size), RANGES_AT_ONCE)
        with self._large_groups if size == RANGES_AT_ONCE else nullcontext():
            return self._try_in_group(ranges, etags, self._idle_groups[size])

    def _try_in_group(self, ranges: Sequence[Range], etags: ETags, idle: list[ParallelRanges]) -> dict[Range, bytes]:
        def requests() -> Iterator[RangeRequest]:
            for url, start, stop in ranges:
                signed = self._signed(url)
                yield RangeRequest(signed.address, signed.headers_for(etags.get(url)), start, stop)

        if self._is_disabled() or not self._connections.is_direct:
            return {}
        try:
            group = idle.pop()
        except IndexError:
            group = ParallelRanges(self._connections.trusted, self._config.connect_timeout, self._config.read_timeout)
        started = time.monotonic()
        replies = list(zip(ranges, group.fetch(requests()), strict=False))
        idle.append(group)  # A group that an exception has interrupted is dropped with its transfers.
        self._record(started, [url for (url, _, _), data in replies if data is None])
        return {item: data for item, data in replies if data}
