"""Turns the exceptions of `huggingface_hub` into dsio's errors, which have no secrets and say whether to try again."""

import json
import re

from huggingface_hub import errors

from dsio.errors import AccessDeniedError, OptionError, StorageError, TransientError
from dsio.storage import faults, urls
from dsio.storage.backends.hub.log_redaction import redacted
from dsio.storage.backends.hub.rate_limits import rate_limited

_DENIED, _PARENT_HAS_CHANGED, _RATE_LIMITED = (401, 403), 412, 429
_XET_STATUS = re.compile(r"HTTP status \w+ error \((\d{3})")  # Xet's errors have their status only in their text.
_STORAGE_CODE = re.compile(r"<Code>(\w+)</Code>")
_TEMPORARY_STORAGE_CODES = ("ExpiredToken", "RequestTimeout")  # These come with the status 400.


def _of_storage_host(failed: str, answer: errors.HfHubHTTPError) -> StorageError:
    """Describe a refusal by the host of a signed link. Its own words are left out, since S3 quotes the signature."""
    response, code = answer.response, next(iter(_STORAGE_CODE.findall(answer.server_message or "")), "")
    status = response.status_code
    message = f"{failed}: {response.url.host}, which stores its files, answers HTTP {status} {code}".rstrip()
    if status == _RATE_LIMITED:
        return rate_limited(message, response.headers)
    has_link_expired = status in _DENIED  # The next attempt gets a new link.
    is_temporary = has_link_expired or code in _TEMPORARY_STORAGE_CODES or faults.classify(answer)[0].retryable
    return (TransientError if is_temporary else StorageError)(message)


def translated(error: Exception, failed: str, endpoint: str, token: str) -> Exception:
    """Return the error to raise in the place of the library's.

    Args:
        error: What the library raised.
        failed: The start of the message, such as "cannot commit to URL".
        endpoint: The Hub's own address.
        token: The token, which the message must not show.
    """
    if isinstance(error, errors.OfflineModeIsEnabled):
        return OptionError(f"{failed} while HF_HUB_OFFLINE is set")
    if isinstance(error, json.JSONDecodeError):  # The library parses some answers before it looks at their status.
        return TransientError(f"{failed}: the answer is not JSON, and may be a gateway's error")
    answer = next((cause for cause in faults.causes(error) if isinstance(cause, errors.HfHubHTTPError)), None)
    if answer and answer.response.url.netloc != answer.response.url.join(endpoint).netloc:
        return _of_storage_host(failed, answer)
    said = str(error) if isinstance(error, ValueError) else answer and answer.server_message
    cause = " ".join(urls.public(redacted(said or str(error.__cause__ or error), token)).split())
    status = faults.status_and_code(error)[0] or int(next(iter(_XET_STATUS.findall(cause)), 0))
    message = f"{failed}: {f'HTTP {status}, ' if status else ''}{cause.rstrip('.')}"
    if status in _DENIED:
        return AccessDeniedError(f"{message}. Check that the token may write to this repository")
    if status == _RATE_LIMITED:
        return rate_limited(message, answer.response.headers if answer else {})
    is_temporary = status == _PARENT_HAS_CHANGED or status >= 500 or faults.classify(error)[0].retryable
    return (TransientError if is_temporary else StorageError)(message)
