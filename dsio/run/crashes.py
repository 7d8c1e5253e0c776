"""Finding the sample that crashes a worker.

After a crash a unit is run again in small pieces, and tells the driver of each before it works on it. The piece in
which it crashes is cut smaller for the next run. A single sample on which it crashes twice is a bad sample.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from dsio.sources.batch import Batch, Fault

CRASHED = "crashed its worker"
_PIECES = 64
_MOST_IN_A_ROW = 5  # then it is not the samples


class SampleRange(NamedTuple):
    """Samples, by their positions in a unit. `name` is the first one's."""

    start: int
    stop: int
    name: str

    def __str__(self) -> str:
        others = self.stop - self.start - 1
        return f"{self.name} or one of the {others:,} samples after it" if others else self.name


@dataclass(frozen=True)
class CrashSearch:
    """What the crashes of one task have shown."""

    suspect: SampleRange | None = None
    guilty: frozenset[SampleRange] = frozenset()

    def after_crash(self, piece: SampleRange | None) -> tuple["CrashSearch", bool]:
        """The search for the next run, and whether it has come nearer its end."""
        if piece is None or self.suspect is None:
            return replace(self, suspect=piece), False
        if piece == self.suspect and piece.stop == piece.start + 1:
            starts = {it.start for it in self.guilty}
            if starts.issuperset(range(piece.start - _MOST_IN_A_ROW + 1, piece.start)):
                return self, False
            return CrashSearch(None, self.guilty | {piece}), True
        is_nearer = piece != self.suspect and self.suspect.start <= piece.start and piece.stop <= self.suspect.stop
        return replace(self, suspect=piece), is_nearer


def _cuts(start: int, stop: int) -> set[int]:
    return {*range(start, stop, math.ceil((stop - start) / _PIECES)), stop}


@dataclass(frozen=True)
class CrashTrace:
    """A worker's side of a search. `tell` returns once the driver's side knows."""

    search: CrashSearch
    tell: Callable[[SampleRange | None], None]

    def follow(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """The same rows in pieces, with the guilty ones marked. Each is done with before the next is asked for."""
        for batch in batches:
            if not len(batch):
                yield batch
                continue
            for piece, rows in self._pieces(batch):
                self.tell(piece)
                fault = Fault(CRASHED, "the worker crashed or ran out of memory each time that it came to this sample")
                yield rows.with_faults({0: fault}) if piece in self.search.guilty else rows
            self.tell(None)

    def _pieces(self, batch: Batch) -> Iterator[tuple[SampleRange, Batch]]:
        assert batch.positions is not None
        first = int(batch.positions[0])
        end = first + len(batch)
        cuts = _cuts(first, end)
        for known in filter(None, (self.search.suspect, *self.search.guilty)):
            cuts |= {cut for cut in _cuts(known.start, known.stop) if first < cut < end}
        for start, stop in pairwise(sorted(cuts)):
            yield (
                SampleRange(start, stop, batch.origin.name(batch.ids[start - first])),
                batch.slice(start - first, stop - first),
            )
