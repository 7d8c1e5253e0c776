"""Cutting a tar on a store between samples, from a look at each place, since its headers alone cost all its bytes.

A cut is a guess: the header may lie inside a member, and a sample may have members on both sides. Reading proves it.
Each range must end exactly where the next begins, and no two may hold one key.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import xxhash

from dsio.errors import WrongCutError
from dsio.sources.files import SourceFile
from dsio.sources.interface import ReadContext
from dsio.sources.tar.headers import BLOCK, Bytes, Members, first_header, scan
from dsio.sources.tar.samples import group
from dsio.sources.tar.stream import packing
from dsio.storage import urls
from dsio.storage.parallel import in_threads

_LOOK, _LONGEST_LOOK = 2**17, 2**22
_MOST_LOOKS_AT_HEADERS = 32
_PLACES_AT_ONCE = 16


class _Cut(NamedTuple):
    offset: int
    columns: frozenset[str]  # of the sample before it


def wrong_cut(url: str, why: str) -> WrongCutError:
    """The error that makes the job plan again, with whole tars."""
    return WrongCutError(f"{urls.public(url)} cannot be spread over workers, since {why}")


def claims_of(url: str, keys: Collection[str]) -> bytes:
    """For `Notes.claims`."""
    seed = xxhash.xxh3_64_intdigest(url.encode())
    return b"".join(xxhash.xxh3_64_digest(key.encode(), seed) for key in keys)


def _look(reading: ReadContext, tar: SourceFile, start: int, length: int) -> Bytes:
    return np.frombuffer(reading.files.read_ranges([(tar.url, start, min(start + length, tar.size))])[0], np.uint8)


def _next_header(reading: ReadContext, tar: SourceFile, start: int, stop: int) -> int | None:
    length = _LOOK
    while start < stop:
        if (found := first_header(_look(reading, tar, start, length))) is not None:
            return start + found
        start, length = start + length, min(2 * length, _LONGEST_LOOK)
    return None


def _cut_after(reading: ReadContext, tar: SourceFile, start: int, reach: int) -> _Cut | None:
    """Before the third sample from here. The first may have begun earlier, and the second shows the columns."""
    position, seen = _next_header(reading, tar, start, min(start + reach, tar.size)), list[Members]()
    while position is not None and position < tar.size and len(seen) < _MOST_LOOKS_AT_HEADERS:
        found = scan(_look(reading, tar, position, _LOOK), position)
        if found.damage or found.at_marker:
            return None
        seen.append(found.members)
        samples = group(Members.concat(seen), reading.options.key_at)
        if not samples.are_adjacent or samples.repeated or samples.members.kinds.any():
            return None
        if len(samples) > 3:  # and one more, by which the last range can judge damage
            columns = frozenset(samples.columns[number] for number in samples.slice(1, 2).column)
            return _Cut(int(samples.slice(2, 3).members.headers[0]), columns)
        position = found.end
    return None


def guess_cuts(reading: ReadContext, tar: SourceFile, target: int) -> list[int]:
    """Offsets about `target` apart. Empty for a compressed tar, or one that seems to be sorted by column."""
    if packing(_look(reading, tar, 0, BLOCK).tobytes()):
        return []
    count = math.ceil(tar.size / target)
    places = [number * tar.size // count // BLOCK * BLOCK for number in range(count)]
    first, *others = in_threads(lambda start: _cut_after(reading, tar, start, target // 4), places, _PLACES_AT_ONCE)
    cuts = [cut for cut in others if cut]
    if first is None or not first.columns.intersection(*(cut.columns for cut in cuts)):
        return []
    return sorted({cut.offset for cut in cuts})
