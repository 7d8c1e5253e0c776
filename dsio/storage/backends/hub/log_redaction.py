"""Keeps the Hub's token and its signed links out of what other libraries log about dsio's requests.

`huggingface_hub` warns with the whole URL whenever it retries. Its HTTP clients, and urllib3, log every URL as soon as
the user's program turns on logging. A filter would apply to only one logger, so each record is changed as it is made.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_QUERY = re.compile(r"(?<=\S)\?[^\s'\"]+")  # urllib3 logs a path and its query without the host.
_token: ContextVar[str | None] = ContextVar("token", default=None)  # None outside dsio's own requests
_make_record = logging.getLogRecordFactory()


def redacted(text: str, token: str) -> str:
    """Return a text without the token, and without the queries of URLs, which hold their signatures."""
    return _QUERY.sub("", text.replace(token, "***") if token else text)


def _redacted_record(*arguments: Any, **named: Any) -> logging.LogRecord:
    record = _make_record(*arguments, **named)
    if (token := _token.get()) is not None:
        record.msg, record.args = redacted(record.getMessage(), token), ()
    return record


logging.setLogRecordFactory(_redacted_record)


@contextmanager
def redacting_logs(token: str) -> Iterator[None]:
    """Redact all that this thread logs in the block. The rest of the user's program logs as before."""
    earlier = _token.set(token)
    try:
        yield
    finally:
        _token.reset(earlier)
