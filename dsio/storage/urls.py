"""Locations are strings: an absolute path on this machine, or a URL."""

import os
import re

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_USER_INFO = re.compile(r"(?<=://)[^/@\s]*@")
_WEB_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*")


def is_local(url: str) -> bool:
    return url.startswith("/") or not _SCHEME.match(url)


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def absolute(location: str | os.PathLike[str]) -> str:
    text = os.fspath(location).removeprefix("file://")
    if is_local(text):
        return os.path.abspath(os.path.expanduser(text))
    scheme, _, rest = text.partition("://")
    return f"{scheme}://{rest.rstrip('/')}"


def public(text: str) -> str:
    """The text without the passwords and signatures that URLs in it may carry."""
    return _WEB_QUERY.sub(r"\1", _USER_INFO.sub("", text)) if "://" in text else text


def join(folder: str, name: str) -> str:
    return f"{folder.removesuffix('/')}/{name}"


def parent(url: str) -> str:
    return url.rpartition("/")[0]


def base_name(url: str) -> str:
    return public(url).rpartition("/")[2]


def extension(url: str) -> str:
    _, dot, suffix = base_name(url).rpartition(".")
    return suffix.lower() if dot else ""


def is_within(url: str, folder: str) -> bool:
    if is_local(url) and is_local(folder):
        url, folder = os.path.realpath(url), os.path.realpath(folder)
    return url == folder or url.startswith(join(folder, ""))
