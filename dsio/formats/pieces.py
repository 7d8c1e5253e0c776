"""Parts of a file, fetched with few requests."""

from collections.abc import Iterable
from typing import NamedTuple

from dsio.storage import Storage

Span = tuple[int, int]  # a start and a stop in the file

CLOSE_ENOUGH = 2**15  # a gap that costs less than another request
WHOLE_BELOW = 2**18  # a batch that is not worth reading in parts


class FetchedRange(NamedTuple):
    """Bytes of the file, and where they start."""

    start: int
    data: memoryview


def fetch(storage: Storage, url: str, spans: Iterable[Span], gap: int = CLOSE_ENOUGH) -> list[FetchedRange]:
    """Spans that lie closer than `gap` come as one piece."""
    merged: list[Span] = []
    for start, stop in sorted(spans):
        if merged and start - merged[-1][1] < gap:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    fetched = storage.read_ranges([(url, *span) for span in merged])
    return [FetchedRange(span[0], memoryview(data)) for span, data in zip(merged, fetched, strict=True)]


def find(pieces: Iterable[FetchedRange], span: Span) -> memoryview | None:
    """None unless one piece holds all of it."""
    for start, data in pieces:
        if start <= span[0] and span[1] <= start + len(data):
            return data[span[0] - start : span[1] - start]
    return None
