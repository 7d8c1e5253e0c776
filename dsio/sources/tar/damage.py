"""Detects the problems of a tar as a whole: repeated names, gaps, and a damaged end."""

from collections.abc import Iterator

import numpy as np

from dsio.batch import Batch, Fault, bad_sample
from dsio.sizes import format_bytes
from dsio.sources.files import SourceFile
from dsio.sources.interface import ReadContext
from dsio.sources.tar.headers import BLOCK, Members
from dsio.sources.tar.index import TarEnding
from dsio.sources.tar.samples import Samples
from dsio.sources.tar.stream import TarStream

_RECORD = 20 * BLOCK


class DamageCheck:
    """Checks one tar. Call `check_members` with its members in order, and then `finish`."""

    def __init__(self, reading: ReadContext, file: SourceFile, start: int = 0) -> None:
        self._reading, self._notes, self._size, self._reached = reading, reading.notes, file.size, start
        self.file, self.url = file, file.input_url

    def check_members(self, members: Members, samples: Samples) -> None:
        """Refuse zero-filled gaps, except end markers as in `cat a.tar b.tar`, and warn about repeated names."""
        ends = np.append(self._reached, members.ends)
        gaps, self._reached = members.headers - ends[:-1], int(ends[-1])
        is_marker = (gaps == 2 * BLOCK) | ((members.headers % _RECORD == 0) & (gaps < _RECORD + 2 * BLOCK))
        for row in np.flatnonzero((gaps > 0) & ~is_marker)[:1]:
            self._reading.refuse_unless_kind(
                f"gap in {self.url}",
                f"{self.url} has {gaps[row]:,} zero bytes before {members.names[row]}, so members were lost there",
                "If it was only joined from several tars, or to read what is left, give --kind tar",
            )
        if samples.repeated:
            self._notes.warn("repeated", f"{self.url} holds {samples.repeated} twice; each repeat starts a new sample")

    def finish(self, end: TarEnding, stream: TarStream, incomplete: int = 0) -> Iterator[Batch]:
        """Yield one bad sample if the tar is cut or damaged. `incomplete` counts the samples dropped at the damage."""
        damage = end.damage
        if damage is None and stream.is_truncated:
            damage = "its compressed data is cut"
        if damage is None and not self._size:
            damage = "it is empty"
        if damage is None:
            if not end.has_marker:
                self._notes.warn("no marker", f"{self.url} has no end marker; a cut between two members cannot be told")
            return
        if not (end.readable or stream.corruption):
            damage += ", or it is no tar"
        if stream.is_compressed:
            reason = f"{damage}; the rest of its {format_bytes(self._size)} cannot be read"
        else:
            reason = f"{damage}; its last {format_bytes(self._size - end.readable)} cannot be read"
        if incomplete > 1:
            reason += f", and {incomplete:,} incomplete samples go with it"
        self._notes.warn(self.url, f"{self.url}: {reason}")
        yield bad_sample(self.url, f"from byte {end.readable:,}", Fault("cut or damaged tar", reason))
