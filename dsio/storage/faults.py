"""Classifies a store's errors as transient or permanent, and retries the transient errors."""

import logging
import random
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from dsio.errors import AccessDeniedError, MissingFileError, StorageError, ThrottledError, TransientError

T = TypeVar("T")

_ATTEMPTS = 8
_THROTTLED_SECONDS = 600  # S3 takes minutes to spread a busy prefix over more servers.
_MAX_PAUSE, _MAX_THROTTLED_PAUSE = 4, 20
_SECONDS_BEFORE_WARNING = 30

_THROTTLING_STATUSES = {429, 503}
# AWS's token and key services throttle with the status 400.
_THROTTLING_CODES = {"SlowDown", "Throttling", "ThrottlingException", "KMS.ThrottlingException", "RequestLimitExceeded"}
_TRANSIENT_STATUSES = {408, 409}
_TRANSIENT_CODES = {
    "RequestTimeout", "IncompleteBody", "NoSuchUpload", "BadDigest", "XAmzContentSHA256Mismatch",
    "XAmzContentChecksumMismatch", "IDPCommunicationError",
}  # fmt: skip
# botocore reports the failure of a container's or an instance's credential service only as text.
_BUSY_CREDENTIAL_SERVICE = re.compile(r"from iam-role|from container-role: .*Received non 200 response \(?(429|5\d\d)")
_SILENT_CREDENTIAL_SERVICE = re.compile("from container-role: .*Received error")
_EXPIRED_CODES = {"ExpiredToken", "TokenRefreshRequired"}
_DENIED_CODES = {"InvalidToken", "InvalidTokenId"}  # These come with the status 400.
# Exception classes are matched by name, so that no client library has to be imported.
_TRANSIENT_CLASSES = {
    "ConnectionError", "TimeoutError", "HTTPClientError", "IncompleteReadError", "ResponseParserError",
    "ClientPayloadError", "ClientConnectionError", "FlexibleChecksumError",
    "EOFError", "error_temp", "NoValidConnectionsError", "TransportError", "ServiceRequestError",
    "ServiceResponseError", "SSLError", "ProtocolError",
}  # fmt: skip
_WEB_CLASSES = {"ClientError", "TimeoutError"}
_DENIED_CLASSES = {
    "PermissionError", "NoCredentialsError", "PartialCredentialsError", "CredentialRetrievalError", "ProfileNotFound",
    "SSOError", "TokenRetrievalError", "AuthenticationException", "ClientAuthenticationError",
}  # fmt: skip


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the exception, and then each exception that it was raised from."""
    while error is not None:
        yield error
        error = error.__cause__


def _is_one_of(error: BaseException, classes: set[str]) -> bool:
    return any(kind.__name__ in classes for kind in type(error).__mro__)


def status_and_code(error: BaseException) -> tuple[int, str]:
    """Return the HTTP status and the S3 error code behind an exception. They are 0 and "" if absent."""
    for cause in causes(error):
        response: Any = getattr(cause, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return status, response.get("Error", {}).get("Code", "")
        status = getattr(cause, "status", 0) or getattr(response, "status_code", 0) or getattr(cause, "code", 0)
        if isinstance(status, int) and status >= 400:
            return status, ""
    return 0, ""


def _message(error: BaseException) -> str:
    return getattr(error, "message", None) or str(error) or type(error).__name__


def classify(error: BaseException) -> tuple[type[StorageError], str]:
    """Return the error class to raise for a store's exception, and a description of the cause."""
    if isinstance(error, StorageError):
        return type(error), str(error)
    status, code = status_and_code(error)
    # fsspec wraps any failure to stat an HTTP URL in a FileNotFoundError, whose message is only the URL.
    wrapped = error.__cause__
    if isinstance(error, FileNotFoundError) and wrapped and status != 404 and _is_one_of(wrapped, _WEB_CLASSES):
        error = wrapped
    cause = f"HTTP {status}: {_message(error)}" if status and not code else _message(error)
    if code in _EXPIRED_CODES:
        return AccessDeniedError, "the session token has expired. Renew it and run the command again"
    if status in _THROTTLING_STATUSES or code in _THROTTLING_CODES:
        return ThrottledError, cause
    if _is_one_of(error, {"CredentialRetrievalError"}):
        if _BUSY_CREDENTIAL_SERVICE.search(cause):
            return ThrottledError, f"the credential service is busy ({cause})"
        if _SILENT_CREDENTIAL_SERVICE.search(cause):
            return TransientError, f"the credential service does not answer ({cause})"
    if code in _TRANSIENT_CODES or status in _TRANSIENT_STATUSES or (status >= 500 and status != 501):
        return TransientError, cause
    if status in (401, 403, 407) or code in _DENIED_CODES or _is_one_of(error, _DENIED_CLASSES):
        return AccessDeniedError, f"access denied ({cause}). Check the credentials and the endpoint"
    if not status and any(_is_one_of(inner, _TRANSIENT_CLASSES) for inner in causes(error)):
        return TransientError, f"the connection failed ({cause})"
    if isinstance(error, FileNotFoundError) or status == 404:
        return MissingFileError, "the bucket does not exist" if code == "NoSuchBucket" else "no such file or bucket"
    return StorageError, cause


def back_off(seconds: float) -> None:
    """Sleep for 0.5 to 1.5 times `seconds`, so that workers that failed together do not retry together."""
    time.sleep(seconds * random.uniform(0.5, 1.5))


def retrying(request: Callable[[], T], attempts: int = _ATTEMPTS, patience: float = _THROTTLED_SECONDS) -> T:
    """Call `request` with backoff. Give up after `attempts` transient errors, or `patience` seconds of throttling."""
    pause, throttled_for = 0.1, 0.0
    while True:
        try:
            return request()
        except ThrottledError as error:
            if throttled_for >= patience:
                raise
            pause = min(pause, _MAX_THROTTLED_PAUSE)
            if throttled_for < _SECONDS_BEFORE_WARNING <= throttled_for + pause:
                logging.getLogger("dsio").warning("%s. Trying again for up to %d minutes", error, patience // 60)
            throttled_for += pause
        except TransientError:
            attempts -= 1
            if not attempts:
                raise
            pause = min(pause, _MAX_PAUSE)
        back_off(pause)
        pause *= 2
