"""Lists the members of a seekable tar from its headers, and finds the complete samples of a damaged tar."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, cast

import numpy as np

from dsio.sources.tar.headers import Bytes, Members, Scan, scan
from dsio.sources.tar.samples import Samples

_CHUNK, _SMALL_CHUNK, _LARGE_MEMBER = 2**24, 2**15, 2**19


@dataclass(frozen=True)
class TarEnding:
    damage: str | None  # why the rest of the tar cannot be read
    readable: int  # the number of bytes before the damage
    has_marker: bool


def describe_ending(last: Scan, chunk: Bytes, chunk_start: int, size: int, at_marker: bool) -> TarEnding:
    """Return how a tar of `size` bytes ends, given the scan of its last chunk."""
    members = last.members
    if last.damage:
        return TarEnding(last.damage, last.end, False)
    if last.end > size:
        if not len(members):
            return TarEnding(f"it is cut at byte {size:,}", size, False)
        is_data_truncated = members.starts[-1] + members.sizes[-1] > size
        readable = int(members.headers[-1]) if is_data_truncated else size
        return TarEnding(f"it is cut at byte {size:,}, in {members.names[-1]}", readable, False)
    rest = chunk[last.end - chunk_start :]
    if rest.any() or (len(rest) and not at_marker and not last.end):
        return TarEnding(f"it is cut at byte {size:,}, inside a header", last.end, False)
    return TarEnding(None, size, at_marker or bool(len(rest)))


def read_index(file: IO[bytes], check_stop: Callable[[], None]) -> tuple[Members, TarEnding]:
    """Return all members of a tar, and how the tar ends."""
    size = file.seek(0, io.SEEK_END)
    buffer = np.empty(_CHUNK, np.uint8)
    parts, position, length, at_marker = [], 0, _CHUNK, False
    while True:
        check_stop()
        file.seek(position)
        chunk = buffer[: cast(Any, file).readinto(buffer[:length])]
        found = scan(chunk, position)
        parts.append(found.members)
        at_marker = found.at_marker or (at_marker and not len(found.members))
        is_stuck = found.end == position and length == _CHUNK
        if found.damage or found.end >= size or len(chunk) < length or is_stuck:
            return Members.concat(parts), describe_ending(found, chunk, position, size, at_marker)
        # Small reads skip the data of large members.
        length = _SMALL_CHUNK if len(found.members) and found.members.sizes.mean() > _LARGE_MEMBER else _CHUNK
        position = found.end


def complete_samples(samples: Samples, end: TarEnding, previous_members: int) -> Samples:
    """Drop the samples that damage may have cut. `previous_members` counts the members of the sample before these."""
    if end.damage is None or not len(samples):
        return samples
    counts = np.bincount(samples.sample)
    keep = np.ones(len(samples), bool)
    keep[samples.sample[samples.members.starts + samples.members.sizes > end.readable]] = False
    if not samples.are_contiguous:
        keep &= counts == counts.max()
    elif keep[-1]:
        keep[-1] = counts[-1] >= (counts[-2] if len(counts) > 1 else previous_members)
    return samples.filter(keep)
