"""Chooses the backend for a URL's scheme."""

import importlib
from collections.abc import Mapping
from typing import Any

from dsio.errors import OptionError
from dsio.storage import urls
from dsio.storage.backends.driver_settings import AZURE_SCHEMES, GCS_SCHEMES
from dsio.storage.backends.remote import RemoteBackend

# The module and the class of each scheme's backend. They are imported on first use, because their clients load slowly.
_BACKENDS = {
    **dict.fromkeys(("s3", "s3a"), ("s3.backend", "S3Backend")),
    **dict.fromkeys(GCS_SCHEMES, ("gcs", "GcsBackend")),
    **dict.fromkeys(AZURE_SCHEMES, ("azure", "AzureBackend")),
    **dict.fromkeys(("http", "https"), ("web", "WebBackend")),
    **dict.fromkeys(("sftp", "ssh"), ("sftp", "SftpBackend")),
    "hf": ("hub.backend", "HubBackend"),
    "ftp": ("ftp", "FtpBackend"),
}
_HUB_BUCKETS = ("hub.buckets", "HubBucketBackend")
_ANY_OTHER = ("fsspec_backend", "FsspecBackend")
_EXTRAS = ("gcs", "azure")  # These modules need dsio's extra of the same name.


def is_unknown_store(url: str) -> bool:
    """Return whether the URL is in a store that dsio knows only through fsspec, such as `memory://`."""
    return not urls.is_local(url) and url.partition("://")[0] not in _BACKENDS


def backend_for(url: str, options: Mapping[str, Any]) -> RemoteBackend:
    """Return a new backend for the URL. The backend connects at its first request."""
    module, name = (
        _HUB_BUCKETS if url.startswith("hf://buckets/") else _BACKENDS.get(url.partition("://")[0], _ANY_OTHER)
    )
    try:
        backend: type[RemoteBackend] = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    except ImportError as error:
        advice = f"; install dsio with its [{module}] extra" if module in _EXTRAS else ""
        raise OptionError(f"cannot open {urls.public(url)}: {error}{advice}") from None
    # gcsfs and adlfs get only the bucket's URL, because they would take a `?` or `#` in a key for a version.
    return backend("/".join(url.split("/", 3)[:3]) if module in _EXTRAS else url, options)
