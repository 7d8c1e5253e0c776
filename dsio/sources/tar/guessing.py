"""Splits a remote tar between samples by probing it, because reading all its headers would fetch all its bytes.

Each boundary is a guess: the header may be inside a member's data, or a sample may have members on both sides. Reading
verifies the guess: each range must end exactly where the next begins, and no two ranges may contain the same key.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import xxhash

from dsio.errors import WrongBoundaryError
from dsio.sources.files import SourceFile
from dsio.sources.interface import ReadContext
from dsio.sources.tar.headers import BLOCK, Bytes, Members, first_header, scan
from dsio.sources.tar.samples import group
from dsio.sources.tar.stream import detect_compression
from dsio.storage import urls
from dsio.storage.parallel import in_threads

_PROBE_BYTES, _MAX_PROBE_BYTES = 2**17, 2**22
_MAX_HEADER_PROBES = 32
_THREADS = 16


class _Boundary(NamedTuple):
    offset: int
    columns: frozenset[str]  # the columns of the preceding sample


def wrong_boundary(url: str, reason: str) -> WrongBoundaryError:
    """Return the error that makes the job plan again without splitting tars."""
    return WrongBoundaryError(f"{urls.public(url)} cannot be spread over workers, since {reason}")


def hash_keys(url: str, keys: Collection[str]) -> bytes:
    """Return the hashes of a range's keys, with which the driver detects a key that two ranges share."""
    seed = xxhash.xxh3_64_intdigest(url.encode())
    return b"".join(xxhash.xxh3_64_digest(key.encode(), seed) for key in keys)


def _probe(reading: ReadContext, tar: SourceFile, start: int, length: int) -> Bytes:
    return np.frombuffer(reading.files.read_ranges([(tar.url, start, min(start + length, tar.size))])[0], np.uint8)


def _next_header(reading: ReadContext, tar: SourceFile, start: int, stop: int) -> int | None:
    length = _PROBE_BYTES
    while start < stop:
        if (found := first_header(_probe(reading, tar, start, length))) is not None:
            return start + found
        start, length = start + length, min(2 * length, _MAX_PROBE_BYTES)
    return None


def _boundary_after(reading: ReadContext, tar: SourceFile, start: int, max_distance: int) -> _Boundary | None:
    """Find the third sample after `start`, or return None. The first may be partial; the second gives the columns."""
    position, seen = _next_header(reading, tar, start, min(start + max_distance, tar.size)), list[Members]()
    while position is not None and position < tar.size and len(seen) < _MAX_HEADER_PROBES:
        found = scan(_probe(reading, tar, position, _PROBE_BYTES), position)
        if found.damage or found.at_marker:
            return None
        seen.append(found.members)
        samples = group(Members.concat(seen), reading.options.key_at)
        if not samples.are_contiguous or samples.repeated or samples.members.kinds.any():
            return None
        if len(samples) > 3:  # Two samples must follow, so that a cut final sample can be compared with another.
            columns = frozenset(samples.columns[number] for number in samples.slice(1, 2).column)
            return _Boundary(int(samples.slice(2, 3).members.headers[0]), columns)
        position = found.end
    return None


def guess_boundaries(reading: ReadContext, tar: SourceFile, target: int) -> list[int]:
    """Guess sample offsets about `target` bytes apart. Return [] if the tar is compressed or seems column-sorted."""
    if detect_compression(_probe(reading, tar, 0, BLOCK).tobytes()):
        return []
    count = math.ceil(tar.size / target)
    offsets = [number * tar.size // count // BLOCK * BLOCK for number in range(count)]
    first, *others = in_threads(lambda start: _boundary_after(reading, tar, start, target // 4), offsets, _THREADS)
    boundaries = [boundary for boundary in others if boundary]
    if first is None or not first.columns.intersection(*(boundary.columns for boundary in boundaries)):
        return []
    return sorted({boundary.offset for boundary in boundaries})
