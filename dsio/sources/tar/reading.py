"""Reading one tar: in one pass where its samples lie in order, else through an index."""

from collections import deque
from collections.abc import Iterator
from typing import IO, Any, cast

import msgspec
import numpy as np
import pyarrow as pa

from dsio import limits
from dsio.errors import SourceError
from dsio.features.columnar import Ints, offsets_of
from dsio.sizes import format_bytes
from dsio.sources.batch import BATCH_BYTES, Batch, spans
from dsio.sources.context import Context
from dsio.sources.files import SourceFile
from dsio.sources.plan import Reread
from dsio.sources.tar.batches import member_faults, to_batches
from dsio.sources.tar.headers import BLOCK, Bytes, Kind, Members, scan
from dsio.sources.tar.index import Ending, ending, read_index, whole_samples
from dsio.sources.tar.names import inspect_names
from dsio.sources.tar.samples import Samples, follow_links, group
from dsio.sources.tar.stream import SPOOLED_IN_MEMORY, TarStream, Window, open_tar, seekable
from dsio.storage import urls
from dsio.store.records import Rejection

_WINDOW = BATCH_BYTES - 2**18  # the first; later ones are four times this, which spreads the cost of each call
_RECORD = 20 * BLOCK
_GAP_WORTH_A_SEEK = 2**14


class TarPart(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A whole tar; or, of a large one, a range of bytes or the members of some samples."""

    file: SourceFile
    start: int = 0
    stop: int | None = None
    members: bytes | None = None


class _NotInOnePass(Exception):
    pass


class TarReader:
    def __init__(self, context: Context, part: TarPart) -> None:
        self._context, self._part, self._ledger = context, part, context.ledger
        self._url = urls.public(part.file.url)
        self._last_dot = context.options.key_at == "last-dot"
        self._has_counted = False
        self._reached = part.start

    def batches(self) -> Iterator[Batch]:
        context, part = self._context, self._part
        if part.members is not None:
            with context.files.open(part.file.url) as file:
                yield from self._gathered(file, group(Members.from_bytes(part.members), self._last_dot))
            return
        if not context.careful or part.start or part.stop:
            try:
                with open_tar(context.files, part.file, part.start) as stream:
                    yield from self._in_one_pass(stream)
                return
            except _NotInOnePass as why:
                self._check_can_start_again(str(why))
        with open_tar(context.files, part.file) as stream, seekable(stream, part.file, self._ledger.check_stop) as file:
            if stream.corruption:
                self._finish(Ending(stream.corruption, 0, False), stream)
                return
            samples, end = self.index(file)
            self._ledger.counts.ignored += len(samples.strays)
            whole = whole_samples(samples, end, 1)
            yield from self._gathered(file, whole)
            self._finish(end, stream, len(samples) - len(whole))

    def _check_can_start_again(self, why: str) -> None:
        part = self._part
        if part.start or part.stop:
            raise SourceError(f"{self._url} changed after the job was planned ({why}); run the command again")
        if self._context.streaming:
            is_at_hand = part.file.size < SPOOLED_IN_MEMORY // 4 or (
                urls.is_local(part.file.url) and part.file.url.endswith(".tar")
            )
            if self._has_counted or not is_at_hand:
                raise SourceError(f"{self._url} cannot be streamed: {why}. Convert it instead, which reads it twice")
        if self._has_counted:
            raise Reread

    def index(self, file: IO[bytes]) -> tuple[Samples, Ending]:
        members, end = read_index(file, self._ledger.check_stop)
        samples = group(follow_links(members), self._last_dot)
        self._check_gaps(members)
        self._inspect(samples, is_first=True, is_whole=True)
        return samples, end

    def _check_gaps(self, members: Members) -> None:
        """Zeros between members are the end of one tar in `cat a.tar b.tar`, or else a hole where members were."""
        ends = np.append(self._reached, members.ends)
        gaps, self._reached = members.headers - ends[:-1], int(ends[-1])
        is_marker = (gaps == 2 * BLOCK) | ((members.headers % _RECORD == 0) & (gaps < _RECORD + 2 * BLOCK))
        for row in np.flatnonzero((gaps > 0) & ~is_marker)[:1]:
            self._ledger.warn(
                f"gap in {self._url}",
                f"{self._url} has {gaps[row]:,} zero bytes before {members.names[row]}. Unless it was joined from "
                "several tars, members were lost there",
            )

    def _inspect(self, samples: Samples, is_first: bool, is_whole: bool) -> None:
        if is_first:
            inspect_names(self._context, samples, self._url, is_whole)
        if samples.repeated:
            self._ledger.warn(
                "repeated", f"{self._url} holds {samples.repeated} twice; each repeat starts a new sample"
            )

    def _in_one_pass(self, stream: TarStream) -> Iterator[Batch]:
        part = self._part
        window = Window(stream, part.start, part.stop)
        window.move(part.start, part.start + _WINDOW)
        earlier_keys: set[str] = set()
        usual_members, at_marker = 1, False
        while True:
            self._ledger.check_stop()
            found = scan(window.data, window.start)
            at_marker = found.at_marker or (at_marker and not len(found.members))
            samples = group(found.members, self._last_dot)
            end = None
            if found.damage and stream.is_packed:
                deque(stream.rest(self._ledger.check_stop), 0)  # only its checksum tells where the damage began
            if window.is_last or found.damage:
                end = ending(found, window.data, window.start, window.end, at_marker)
            self._check_order(stream, samples, found.members, earlier_keys, end)
            self._check_gaps(found.members)
            self._inspect(samples, is_first=not (part.start or part.stop or earlier_keys), is_whole=bool(end))
            if end:
                whole, resume = whole_samples(samples, end, usual_members), found.end
            elif len(samples) and not (
                found.at_marker and found.end - samples.members.starts[-1] - samples.members.sizes[-1] > _WINDOW // 2
            ):
                whole = samples.slice(0, len(samples) - 1)  # the last may go on in the next window
                resume = int(samples.members.headers[len(whole.members)])
            else:
                whole, resume = samples, found.end if found.end <= window.end else int(found.members.headers[-1])
            self._ledger.counts.ignored += (ignored := int((samples.strays < resume).sum()))
            self._has_counted |= bool(ignored or len(whole))
            self._ledger.tar_bytes += int((min(resume, window.end) - window.start) * stream.packed_share(window.end))
            if len(whole):
                earlier_keys.update(whole.keys.to_pylist())
                usual_members = int((whole.sample == len(whole) - 1).sum())
                yield from to_batches(
                    self._context,
                    pa.repeat(self._url, len(whole)),
                    whole,
                    window.data,
                    whole.members.starts - window.start,
                    {},
                )
            if end:
                self._finish(end, stream, len(samples) - len(whole))
                return
            if found.end - resume > limits.SAMPLE_BYTES:
                raise _NotInOnePass("a sample is larger than the limit of 4 GB")
            window.move(resume, max(resume + 4 * _WINDOW, max(found.end, window.end) + _WINDOW // 4))

    def _check_order(
        self, stream: TarStream, samples: Samples, members: Members, earlier_keys: set[str], end: Ending | None
    ) -> None:
        if stream.corruption:
            raise _NotInOnePass(stream.corruption)
        if not end and len(members) and members.sizes[-1] > limits.VALUE_BYTES:
            if self._ledger.is_spent:
                for fault in member_faults(samples).values():  # without reading gigabytes first
                    self._ledger.reject(Rejection(self._url, str(fault.key), fault.cause, fault.reason))
            raise _NotInOnePass(f"{members.names[-1]} is larger than the limit of 2 GB")
        if (unusual := samples.members.kinds != Kind.FILE).any():
            raise _NotInOnePass(f"{samples.members.names[int(unusual.argmax())]} is a link or a sparse file")
        if not samples.are_adjacent or (earlier_keys and not earlier_keys.isdisjoint(samples.keys.to_pylist())):
            raise _NotInOnePass("the members of a sample lie apart")

    def _gathered(self, file: IO[bytes], samples: Samples) -> Iterator[Batch]:
        samples = samples.sorted()
        weights = np.bincount(samples.sample, samples.members.sizes + 512, len(samples))
        for start, stop in spans(weights, _WINDOW):
            run = samples.slice(start, stop)
            faults = member_faults(run)
            sizes = np.where(np.isin(run.sample, list(faults)), 0, run.members.sizes)
            data, starts = _read_members(file, run.members.starts, sizes, self._url)
            self._ledger.tar_bytes += int(weights[start:stop].sum())
            yield from to_batches(self._context, pa.repeat(self._url, len(run)), run, data, starts, faults)

    def _finish(self, end: Ending, stream: TarStream, incomplete: int = 0) -> None:
        damage = end.damage or ("its compressed data is cut" if stream.is_cut else None)
        if not self._part.file.size:
            damage = "it is empty"
        if damage:
            size = format_bytes(self._part.file.size if stream.is_packed else self._part.file.size - end.readable)
            rest = f"the rest of its {size}" if stream.is_packed else f"its last {size}"
            reason = (
                f"{damage}{'' if end.readable or stream.corruption else ', or it is no tar'}; {rest} cannot be read"
            )
            reason += f", and {incomplete:,} incomplete samples go with it" * (incomplete > 1)
            self._ledger.counts.read += 1
            self._ledger.reject(Rejection(self._url, f"from byte {end.readable:,}", "cut or damaged tar", reason))
            self._ledger.warn(self._url, f"{self._url}: {reason}")
        elif not end.has_marker and self._part.stop is None:
            self._ledger.warn(
                "no marker", f"{self._url} has no end marker; if it was cut between two members, that cannot be told"
            )


def _read_members(file: IO[bytes], starts: Ints, sizes: Ints, url: str) -> tuple[Bytes, Ints]:
    """Read these ranges, near ones together. Returns the bytes, and where in them each range starts."""
    order = np.argsort(starts, kind="stable")
    ascending, reach = starts[order], np.maximum.accumulate((starts + sizes)[order])
    begins_run = np.append(True, ascending[1:] - reach[:-1] > _GAP_WORTH_A_SEEK)
    run_starts, run_stops = ascending[begins_run], reach[np.append(begins_run[1:], True)]
    places = offsets_of(run_stops - run_starts)
    data = np.empty(places[-1], np.uint8)
    for start, first, last in zip(run_starts.tolist(), places[:-1].tolist(), places[1:].tolist(), strict=True):
        file.seek(start)
        if cast(Any, file).readinto(data[first:last]) != last - first:
            raise SourceError(f"{url} changed while it was read; run the command again")
    run = np.searchsorted(run_starts, starts, "right") - 1
    return data, starts - run_starts[run] + places[run]
