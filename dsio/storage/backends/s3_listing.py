"""Lists all keys below an S3 prefix in bounded memory. Large folders are listed in parallel.

Small folders are listed together, so a thousand keys cost one request however they are nested. A folder is never split
into key ranges with `StartAfter`, because MinIO can end such a listing early and report it as complete.
"""

import queue
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from dsio.storage.parallel import Background

Entry = dict[str, Any]
Arguments = dict[str, str]
Request = Callable[[Arguments], dict[str, Any]]

_CONCURRENT_REQUESTS = 16
_MAX_FOLDERS_PER_PAGE = 16  # If a page has more folders, they are too small to be worth a request each.


def _has_large_folders(prefix: str, entries: list[Entry]) -> bool:
    names = (entry["Key"].removeprefix(prefix) for entry in entries)
    return 0 < len({name.partition("/")[0] for name in names if "/" in name}) <= _MAX_FOLDERS_PER_PAGE


def _list_page(request: Request, arguments: Arguments) -> tuple[list[Entry], list[Arguments]]:
    """Return one page of entries, and the arguments of the requests that list the rest."""
    page = request(arguments)
    entries = page.get("Contents", [])
    if not page.get("IsTruncated"):
        return entries, []
    if "ContinuationToken" not in arguments and _has_large_folders(arguments["Prefix"], entries):
        children = request(arguments | {"Delimiter": "/"})
        if not children.get("IsTruncated"):
            folders = children.get("CommonPrefixes", [])
            return children.get("Contents", []), [{"Prefix": folder["Prefix"]} for folder in folders]
    return entries, [arguments | {"ContinuationToken": page["NextContinuationToken"]}]


def list_keys(prefix: str, request: Request) -> Iterator[Entry]:
    """Yield the entry of each key, in no particular order. `request` calls `ListObjectsV2` with the given arguments."""
    done: queue.SimpleQueue[Future[tuple[list[Entry], list[Arguments]]]] = queue.SimpleQueue()
    waiting, running, entries = [{"Prefix": prefix}], 0, list[Entry]()
    while True:
        while waiting and running < _CONCURRENT_REQUESTS:
            Background(_list_page, request, waiting.pop()).add_done_callback(done.put)
            running += 1
        yield from entries  # The next pages are fetched meanwhile.
        if not running:
            return
        entries, more = done.get().result()
        waiting += reversed(more)
        running -= 1
