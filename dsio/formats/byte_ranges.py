"""Fetches byte ranges of a file with few requests."""

from collections.abc import Iterable
from typing import NamedTuple

from dsio.storage import Storage

ByteRange = tuple[int, int]  # the start and stop offsets

MERGE_GAP = 2**15  # Reading a smaller gap costs less than another request.
READ_WHOLE_BELOW = 2**18  # A smaller batch is not worth reading in parts.


class FetchedRange(NamedTuple):
    start: int
    data: memoryview


def fetch(storage: Storage, url: str, spans: Iterable[ByteRange], gap: int = MERGE_GAP) -> list[FetchedRange]:
    """Fetch the ranges, merging those that are less than `gap` bytes apart."""
    merged: list[ByteRange] = []
    for start, stop in sorted(spans):
        if merged and start - merged[-1][1] < gap:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    fetched = storage.read_ranges([(url, *span) for span in merged])
    return [FetchedRange(span[0], memoryview(data)) for span, data in zip(merged, fetched, strict=True)]


def find(fetched: Iterable[FetchedRange], span: ByteRange) -> memoryview | None:
    """Return the bytes of a range, or None unless a single fetched range contains all of them."""
    for start, data in fetched:
        if start <= span[0] and span[1] <= start + len(data):
            return data[span[0] - start : span[1] - start]
    return None
