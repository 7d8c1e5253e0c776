"""Telling a store's passing faults from its refusals, and waiting out the former."""

import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from dsio.errors import MissingFileError, StorageError, TransientError

T = TypeVar("T")

ATTEMPTS = 8
_PASSING_STATUSES = {408, 409, 429}
_PASSING_CODES = {"RequestTimeout", "IncompleteBody", "NoSuchUpload", "BadDigest", "XAmzContentSHA256Mismatch"}
# By name, so that no HTTP client has to be imported to tell.
_PASSING_CLASSES = {
    "ConnectionError", "TimeoutError", "HTTPClientError", "IncompleteReadError", "ResponseParserError",
    "ClientPayloadError", "ClientConnectionError", "FlexibleChecksumError", "TransientError",
}  # fmt: skip


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_passing(error: BaseException) -> bool:
    for link in _chain(error):
        response = getattr(link, "response", None)
        if isinstance(response, dict):
            if response.get("Error", {}).get("Code") in _PASSING_CODES:
                return True
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(link, "status", None) or getattr(link, "code", None)
        if isinstance(status, int) and status >= 400:
            return status in _PASSING_STATUSES or (status >= 500 and status != 501)
        if any(kind.__name__ in _PASSING_CLASSES for kind in type(link).__mro__):
            return True
    return False


def classify(error: BaseException) -> tuple[type[StorageError], str]:
    """The error to raise for a store's exception, and its cause in words."""
    cause = str(error) or type(error).__name__
    if _is_passing(error):
        return TransientError, cause
    if isinstance(error, FileNotFoundError):
        return MissingFileError, cause if "bucket does not exist" in cause else "no such file or bucket"
    if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
        return StorageError, f"access denied ({cause}). Check the credentials and the endpoint"
    return StorageError, cause


def back_off(attempt: int) -> None:
    time.sleep(min(0.1 * 2**attempt, 4) * random.uniform(0.5, 1))


def retrying(request: Callable[[], T], attempts: int = ATTEMPTS) -> T:
    for attempt in range(attempts - 1):
        try:
            return request()
        except TransientError:
            back_off(attempt)
    return request()
