"""Chooses the backend for a URL's scheme."""

from collections.abc import Mapping
from typing import Any

from dsio.storage.backends.ftp import FtpBackend
from dsio.storage.backends.remote import RemoteBackend
from dsio.storage.backends.s3 import S3Backend
from dsio.storage.backends.sftp import SftpBackend
from dsio.storage.backends.web import HubBackend, WebBackend

_BACKENDS: dict[str, type[RemoteBackend]] = {
    "s3": S3Backend,
    "s3a": S3Backend,
    "http": WebBackend,
    "https": WebBackend,
    "hf": HubBackend,
    "sftp": SftpBackend,
    "ssh": SftpBackend,
    "ftp": FtpBackend,
}


def backend_for(url: str, options: Mapping[str, Any]) -> RemoteBackend:
    """Return a new backend for the URL. The backend connects at its first request."""
    return _BACKENDS.get(url.partition("://")[0], RemoteBackend)(url, options)
