"""Reads `hf://` URLs. The first access to a branch or a tag pins it to the commit that it has then."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

from dsio.errors import MissingFileError, OptionError, StorageError
from dsio.storage import urls
from dsio.storage.backend import FileInfo, Range
from dsio.storage.backends.hub import location
from dsio.storage.backends.hub.client import Entry, HubReader
from dsio.storage.backends.hub.location import Location
from dsio.storage.backends.hub.rate_limits import patiently
from dsio.storage.backends.hub_settings import READ_ONLY, settings_to_use
from dsio.storage.backends.remote import CONCURRENT_REQUESTS, RemoteBackend, is_hidden, shared_client
from dsio.storage.parallel import gather
from dsio.storage.store_options import StoreOptions

T = TypeVar("T")

_ATTEMPTS = 8
_COMMIT = re.compile("[0-9a-f]{40}")


def _is_name_in_git(path: str) -> bool:
    """Return whether a repository could have this path. In a request, `..` would lead to another page of the Hub."""
    return not path or {"", ".", ".."}.isdisjoint(path.split("/"))


def refuse_to_write(*arguments: Any, **named: Any) -> NoReturn:
    """Raise `StorageError`. This stands for each method of a backend that would write."""
    raise StorageError(READ_ONLY)


class HubBackend(RemoteBackend):
    """Reads repositories at the commits that the store's options hold, and adds the commits that they lack."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._commits = StoreOptions(options).commits

    def _connect(self) -> HubReader:
        return shared_client(HubReader, settings_to_use(self._settings, self._driver_settings))

    def _attempt(self, action: str, url: str, request: Callable[[HubReader], T]) -> T:
        """Make the request once. The client's errors have no secrets, so they only need the URL."""
        try:
            with self._connection() as client:
                return request(client)
        except StorageError as error:
            error.args = (f"cannot {action} {url}: {error}",)
            raise
        except OSError as error:
            raise StorageError(f"cannot {action} {url}: {error}") from None

    def _request(self, action: str, url: str, request: Callable[[HubReader], T]) -> T:
        warn = self._attempt(action, url, lambda client: client.warn)
        return patiently(partial(self._attempt, action, url, request), _ATTEMPTS, warn)

    def _pinned(self, client: HubReader, url: str) -> Location:
        """Return the URL's parts, with a commit as the revision."""
        if not (at := location.parse(url)):
            raise OptionError(f"{urls.public(url)} is not of the form hf://datasets/USER/NAME[@REVISION][/PATH]")
        if _COMMIT.fullmatch(at.revision):
            return at
        if (key := f"{at.repo}@{at.revision}") not in self._commits:
            with client.lock_of(key):
                if key not in self._commits:
                    self._commits.setdefault(key, client.commit_of(at))
        return at._replace(revision=self._commits[key])

    def pin(self, url: str) -> None:
        """Pin the URL's revision unless it is pinned. This makes only one attempt."""
        self._attempt("read", url, lambda client: self._pinned(client, url))

    def _file(self, client: HubReader, url: str) -> Location:
        file = self._pinned(client, url)
        if not (file.path and _is_name_in_git(file.path)):
            raise MissingFileError("no such file")
        return file

    def _details(self, client: HubReader, url: str) -> Mapping[str, Any]:
        """Find the file in its folder's listing, of which one request answers for a thousand files."""
        file = self._file(client, url)
        page_url: str | None = client.listing_url(file._replace(path=urls.parent(file.path)), is_recursive=False)
        while page_url:
            entries, page_url = client.page(page_url)
            if entry := entries.get(file.path):
                return {"type": entry.type, "size": entry.size, "blob_id": entry.oid}
        raise MissingFileError("no such file")

    def _entries(self, url: str, folder: Location, is_recursive: bool) -> Iterator[Entry]:
        page_url: str | None = self._attempt("list", url, lambda client: client.listing_url(folder, is_recursive))
        while page_url:
            entries, page_url = self._request("list", url, partial(HubReader.page, url=page_url))
            yield from entries.values()

    def walk(self, url: str, hidden: bool, depth: int | None) -> Iterator[FileInfo]:
        """List all levels at once, since a request for each folder would soon reach the Hub's limit."""
        folder = self._request("list", url, lambda client: self._pinned(client, url))
        for entry in self._entries(url, folder, depth != 1) if _is_name_in_git(folder.path) else ():
            parts = entry.path[len(folder.path) :].lstrip("/").split("/")
            is_wanted = (depth is None or len(parts) <= depth) and (hidden or not any(map(is_hidden, parts)))
            if entry.type == "file" and is_wanted:
                yield FileInfo(urls.join(folder.root, entry.path), entry.size, entry.oid, 0)

    def _download(self, client: HubReader, url: str) -> bytes:
        return client.download(self._file(client, url))

    def _fetch(self, client: HubReader, path: str, start: int, stop: int) -> bytes:
        return client.fetch(self._file(client, path), start, stop)

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        return gather(lambda item: self._read_range(*item), ranges, CONCURRENT_REQUESTS)

    _put = _begin_multipart = _put_if_absent = copy = _remove = refuse_to_write

    def _list(self, url: str) -> NoReturn:
        raise NotImplementedError  # `walk` does not list folder by folder.
