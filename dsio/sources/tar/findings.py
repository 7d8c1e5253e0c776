"""What is noticed about one tar as a whole: odd names, holes, and how it ends."""

import numpy as np

from dsio.sizes import format_bytes
from dsio.sources.context import Context
from dsio.sources.files import SourceFile
from dsio.sources.tar.headers import BLOCK, Members
from dsio.sources.tar.index import Ending
from dsio.sources.tar.samples import Samples
from dsio.sources.tar.stream import TarStream
from dsio.storage import urls
from dsio.store.records import Rejection

_RECORD = 20 * BLOCK


class Findings:
    def __init__(self, context: Context, file: SourceFile, start: int = 0) -> None:
        self._ledger, self._size, self._reached = context.ledger, file.size, start
        self.url = urls.public(file.url)

    def note(self, members: Members, samples: Samples) -> None:
        """Zeros between members are the end of one tar in `cat a.tar b.tar`, or else a hole where members were."""
        ends = np.append(self._reached, members.ends)
        gaps, self._reached = members.headers - ends[:-1], int(ends[-1])
        is_marker = (gaps == 2 * BLOCK) | ((members.headers % _RECORD == 0) & (gaps < _RECORD + 2 * BLOCK))
        for row in np.flatnonzero((gaps > 0) & ~is_marker)[:1]:
            self._ledger.warn(
                f"gap in {self.url}",
                f"{self.url} has {gaps[row]:,} zero bytes before {members.names[row]}. Unless it was joined from "
                "several tars, members were lost there",
            )
        if samples.repeated:
            self._ledger.warn("repeated", f"{self.url} holds {samples.repeated} twice; each repeat starts a new sample")

    def finish(self, end: Ending, stream: TarStream, incomplete: int = 0) -> None:
        """What cannot be read, with the `incomplete` samples before it, counts as one bad sample."""
        damage = end.damage or (
            "its compressed data is cut" if stream.is_cut else None if self._size else "it is empty"
        )
        if damage is None:
            if not end.has_marker:
                self._ledger.warn(
                    "no marker", f"{self.url} has no end marker; a cut between two members cannot be told"
                )
            return
        if not (end.readable or stream.corruption):
            damage += ", or it is no tar"
        if stream.is_packed:
            reason = f"{damage}; the rest of its {format_bytes(self._size)} cannot be read"
        else:
            reason = f"{damage}; its last {format_bytes(self._size - end.readable)} cannot be read"
        if incomplete > 1:
            reason += f", and {incomplete:,} incomplete samples go with it"
        self._ledger.counts.read += 1
        self._ledger.reject(Rejection(self.url, f"from byte {end.readable:,}", "cut or damaged tar", reason))
        self._ledger.warn(self.url, f"{self.url}: {reason}")
