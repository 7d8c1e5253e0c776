"""Sends GET requests to the Hub and to the hosts that it redirects to, and turns their failures into dsio's errors."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.cookiejar import DefaultCookiePolicy
from urllib.parse import urljoin, urlsplit

import requests
from requests.adapters import HTTPAdapter

from dsio.errors import AccessDeniedError, MissingFileError, StorageError, TransientError
from dsio.storage.backends.hub.log_redaction import redacted, redacting_logs
from dsio.storage.backends.hub.rate_limits import rate_limited
from dsio.storage.backends.remote import CONCURRENT_REQUESTS
from dsio.version import __version__

PAST_THE_END = 416

_TIMEOUT_SECONDS = 120
_MAX_REDIRECTS = 10
_CHUNK_BYTES = 2**20
_LOG_IN = "set HF_TOKEN, or run hf auth login"


class LinkRefused(TransientError):
    """The host of a file's content does not accept a signed link, which may have expired."""


@contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except requests.RequestException as error:
        cause = redacted(str(error), token="")
        raise (StorageError if isinstance(error, ValueError) else TransientError)(
            f"the connection failed ({cause})"
        ) from None


def body_of(reply: requests.Response) -> bytes:
    """Read a reply to its end, which frees its connection for the next request."""
    with _connected(), reply:
        return b"".join(reply.iter_content(_CHUNK_BYTES))


class HubSession:
    """Keeps the connections of one process. Only requests to the `endpoint` itself carry the `token`."""

    def __init__(self, endpoint: str, token: str) -> None:
        self.endpoint, self._token = endpoint.rstrip("/"), token.strip()
        if not re.fullmatch("[!-~]*", self._token):  # The error about an invalid header would quote it.
            raise AccessDeniedError(f"the token has spaces or other odd characters; {_LOG_IN}")
        self._session = requests.Session()
        self._session.headers["User-Agent"] = f"dsio/{__version__}"
        self._session.auth = self._authorized  # This also keeps the passwords in ~/.netrc from being sent.
        self._session.cookies.set_policy(DefaultCookiePolicy(allowed_domains=()))  # Threads cannot share cookies.
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(pool_maxsize=4 * CONCURRENT_REQUESTS))

    def is_hub(self, url: str) -> bool:
        """Return whether the URL has the endpoint's scheme, host and port."""
        return urlsplit(url.lower())[:2] == urlsplit(self.endpoint.lower())[:2]

    def _authorized(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._token and self.is_hub(request.url or ""):
            request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def get(self, url: str, headers: Mapping[str, str] | None = None) -> requests.Response:
        """Follow redirects, and return the successful reply. The caller must pass it to `body_of`."""
        for _ in range(_MAX_REDIRECTS):
            with _connected(), redacting_logs(self._token):
                reply = self._session.get(
                    url, headers=headers, stream=True, allow_redirects=False, timeout=_TIMEOUT_SECONDS
                )
            if reply.status_code in (200, 206, PAST_THE_END):
                return reply
            body_of(reply)
            if not reply.is_redirect:
                raise self._failure(reply)
            url = urljoin(url, reply.headers["Location"])
        raise StorageError("the Hub redirects in a circle")

    def _failure(self, reply: requests.Response) -> StorageError:
        status, code = reply.status_code, reply.headers.get("X-Error-Code")
        said = reply.headers.get("X-Error-Message") or reply.reason or ""
        cause = f"HTTP {status}, {redacted(said, self._token)}".rstrip(". ,")
        if status == 429:
            return rate_limited(f"the Hub limits the rate of requests ({cause})", reply.headers)
        if status >= 500 or status == 408:
            return TransientError(cause)
        if not self.is_hub(reply.url):
            return LinkRefused(f"{urlsplit(reply.url).hostname}, which stores it for the Hub, answers {cause}")
        if code == "GatedRepo":
            advice = "with the token's account" if self._token else f"and then {_LOG_IN}"
            return AccessDeniedError(f"the repository is gated. Request access on its page {advice}")
        if code == "RevisionNotFound":
            return StorageError("the repository has no such revision, or its history has been squashed since")
        if code == "RepoNotFound" or (status == 401 and not self._token):
            cause = "the token may not read it" if self._token else f"it is private; {_LOG_IN}"
            return AccessDeniedError(f"the repository does not exist, or {cause}")
        if status in (401, 403):
            return AccessDeniedError(f"access denied ({cause}). Check the token")
        # Any other 404 comes from a server that is not the Hub, and says nothing about the file.
        return MissingFileError("no such file") if code == "EntryNotFound" else StorageError(cause)
