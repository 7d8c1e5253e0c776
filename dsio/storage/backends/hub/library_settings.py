"""Gives `huggingface_hub` timeouts, and turns off its progress bars, for as long as dsio uses it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from huggingface_hub import utils
from huggingface_hub.utils import _http

_SILENT_SECONDS = 120.0  # The Hub itself gives up on a commit after 60.
_is_own_request = ContextVar("is_own_request", default=False)


def _limit_silence(request: Any) -> None:
    if _is_own_request.get():
        request.extensions["timeout"] = dict.fromkeys(("connect", "read", "write", "pool"), _SILENT_SECONDS)


def _hooked_session(make_session: Callable[[], Any]) -> Any:
    """Return the session that `make_session` gives, with the hook that limits dsio's own requests."""
    session = make_session()
    if _limit_silence not in (hooks := session.event_hooks["request"]):
        hooks.append(_limit_silence)
    return session


def _hook_future_sessions() -> None:
    """Hook the sessions that the library makes later, as it does between its own retries after a connection error.

    This uses a private name. The public `set_client_factory` would drop a factory with the user's proxy or
    certificates, which nothing public returns, and would close the session under the program's other threads.
    """
    factory = _http._GLOBAL_CLIENT_FACTORY
    if not (isinstance(factory, partial) and factory.func is _hooked_session):
        _http._GLOBAL_CLIENT_FACTORY = partial(_hooked_session, factory)


@contextmanager
def with_timeouts() -> Iterator[None]:
    """Make this thread's requests fail if the Hub falls silent.

    The library would wait for ever, and most of its calls take no timeout. Its session is shared with the rest of the
    user's program, whose requests stay as they are.
    """
    _hook_future_sessions()
    _hooked_session(utils.get_session)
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
