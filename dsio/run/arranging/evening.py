"""Choosing which adjacent fragments to write anew together, so that shards come out even and few are touched."""

import math
from typing import NamedTuple

from dsio.table.records import Fragment

FILL = 0.8  # of the ceiling, that a shard is meant to have where its rows' sizes are not known exactly


class PlacedFragment(NamedTuple):
    """A fragment, its schema, the position of its first row, and how many of its rows are dropped."""

    fragment: Fragment
    features: str
    first: int = 0
    dropped: int = 0

    @property
    def rows(self) -> int:
        return self.fragment.rows - self.dropped

    @property
    def size(self) -> float:
        return self.fragment.shard.size * self.rows / self.fragment.rows


def even_groups(pieces: list[PlacedFragment], largest: int) -> list[list[PlacedFragment]]:
    """Each has at least half of `largest`, unless all together have less."""
    groups: list[list[PlacedFragment]] = []
    rest: list[PlacedFragment] = []
    size = 0.0
    for piece in pieces:
        rest.append(piece)
        size += piece.size
        if size >= largest / 2:
            groups.append(rest)
            rest, size = [], 0
    if rest and groups and size:
        groups[-1] += rest
    elif rest:
        groups.append(rest)
    return groups


def shard_count(group: list[PlacedFragment], largest: int, ceiling: int) -> int:
    """Of equal shards that the group is cut into."""
    with_rows = [piece for piece in group if piece.rows]
    return min(len(with_rows), math.ceil(sum(piece.size for piece in with_rows) / min(largest, FILL * ceiling)))
