"""Gives `huggingface_hub` timeouts, and turns off its progress bars, for as long as dsio uses it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from huggingface_hub import utils

_SILENT_SECONDS = 120.0  # The Hub itself gives up on a commit after 60.
_is_own_request = ContextVar("is_own_request", default=False)


def _limit_silence(request: Any) -> None:
    if _is_own_request.get():
        request.extensions["timeout"] = dict.fromkeys(("connect", "read", "write", "pool"), _SILENT_SECONDS)


@contextmanager
def with_timeouts() -> Iterator[None]:
    """Make this thread's requests fail if the Hub falls silent.

    The library would wait for ever, and most of its calls take no timeout. Its session is shared with the rest of the
    user's program, whose requests stay as they are.
    """
    if _limit_silence not in (hooks := utils.get_session().event_hooks["request"]):
        hooks.append(_limit_silence)
    earlier = _is_own_request.set(True)
    try:
        yield
    finally:
        _is_own_request.reset(earlier)


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Keep the library from drawing its own bars over dsio's."""
    were_disabled = utils.are_progress_bars_disabled()
    utils.disable_progress_bars()
    try:
        yield
    finally:
        if not were_disabled:
            utils.enable_progress_bars()
