"""All the members of a seekable tar, from its headers alone; and what is whole in a tar that is not."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, cast

import numpy as np

from dsio.sources.tar.headers import Bytes, Members, Scan, scan
from dsio.sources.tar.samples import Samples

_PIECE, _SMALL_PIECE, _LARGE_MEMBER = 2**24, 2**15, 2**19


@dataclass(frozen=True)
class TarEnding:
    """How a tar ends."""

    damage: str | None
    readable: int  # its bytes before the damage
    has_marker: bool


def ending(last: Scan, piece: Bytes, piece_start: int, size: int, at_marker: bool) -> TarEnding:
    """From the last scan of a tar of `size` bytes."""
    members = last.members
    if last.damage:
        return TarEnding(last.damage, last.end, False)
    if last.end > size:
        if not len(members):
            return TarEnding(f"it is cut at byte {size:,}", size, False)
        is_data_cut = members.starts[-1] + members.sizes[-1] > size
        return TarEnding(
            f"it is cut at byte {size:,}, in {members.names[-1]}",
            int(members.headers[-1]) if is_data_cut else size,
            False,
        )
    rest = piece[last.end - piece_start :]
    if rest.any() or (len(rest) and not at_marker and not last.end):
        return TarEnding(f"it is cut at byte {size:,}, inside a header", last.end, False)
    return TarEnding(None, size, at_marker or bool(len(rest)))


def read_index(file: IO[bytes], check_stop: Callable[[], None]) -> tuple[Members, TarEnding]:
    size = file.seek(0, io.SEEK_END)
    buffer = np.empty(_PIECE, np.uint8)
    parts, position, length, at_marker = [], 0, _PIECE, False
    while True:
        check_stop()
        file.seek(position)
        piece = buffer[: cast(Any, file).readinto(buffer[:length])]
        found = scan(piece, position)
        parts.append(found.members)
        at_marker = found.at_marker or (at_marker and not len(found.members))
        is_stuck = found.end == position and length == _PIECE
        if found.damage or found.end >= size or len(piece) < length or is_stuck:
            return Members.concat(parts), ending(found, piece, position, size, at_marker)
        # Large members are stepped over, not read.
        length = _SMALL_PIECE if len(found.members) and found.members.sizes.mean() > _LARGE_MEMBER else _PIECE
        position = found.end


def whole_samples(samples: Samples, end: TarEnding, usual_members: int) -> Samples:
    """Without the samples that the damage may have taken members from. `usual_members` is of the sample before."""
    if end.damage is None or not len(samples):
        return samples
    counts = np.bincount(samples.sample)
    keep = np.ones(len(samples), bool)
    keep[samples.sample[samples.members.starts + samples.members.sizes > end.readable]] = False
    if not samples.are_adjacent:
        keep &= counts == counts.max()
    elif keep[-1]:
        keep[-1] = counts[-1] >= (counts[-2] if len(counts) > 1 else usual_members)
    return samples.filter(keep)
