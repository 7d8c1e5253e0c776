"""Reading a tar from front to back, which works as long as each sample's members lie together."""

from collections import deque
from collections.abc import Iterator

import pyarrow as pa

from dsio import limits
from dsio.sources.batch import BATCH_BYTES, Batch
from dsio.sources.context import Context
from dsio.sources.files import SourceFile
from dsio.sources.tar.batches import member_faults, to_batches
from dsio.sources.tar.findings import Findings
from dsio.sources.tar.headers import Kind, Scan, scan
from dsio.sources.tar.index import Ending, ending, whole_samples
from dsio.sources.tar.names import inspect_names
from dsio.sources.tar.samples import Samples, group
from dsio.sources.tar.stream import TarStream, Window
from dsio.store.records import Rejection

_WINDOW = BATCH_BYTES - 2**18  # the first; later ones are four times this, which spreads the cost of each call


class NotInOnePass(Exception):
    def __init__(self, why: str, has_counted: bool) -> None:
        super().__init__(why)
        self.has_counted = has_counted  # some of the tar is in the ledger, and in the output, already


class OnePass:
    def __init__(self, context: Context, stream: TarStream, file: SourceFile, start: int, stop: int | None) -> None:
        self._context, self._ledger, self._stream = context, context.ledger, stream
        self._findings, self._window = Findings(context, file, start), Window(stream, start, stop)
        self._is_whole_tar, self._is_last_range = not (start or stop), stop is None
        self._earlier_keys: set[str] = set()
        self._has_counted = False

    def batches(self) -> Iterator[Batch]:
        window, url = self._window, self._findings.url
        window.move(window.start, window.start + _WINDOW)
        usual_members, at_marker = 1, False
        while True:
            self._ledger.check_stop()
            found = scan(window.data, window.start)
            at_marker = found.at_marker or (at_marker and not len(found.members))
            samples = group(found.members, self._context.options)
            end = (
                ending(found, window.data, window.start, window.end, at_marker)
                if window.is_last or found.damage
                else None
            )
            if why := self._obstacle(found, samples, end):
                raise NotInOnePass(why, self._has_counted)
            self._findings.note(found.members, samples)
            if self._is_whole_tar and not self._earlier_keys:
                inspect_names(self._context, samples, url, is_whole=bool(end))
            whole, resume = (
                (whole_samples(samples, end, usual_members), found.end) if end else self._finished(found, samples)
            )
            self._count(whole, int((samples.strays < resume).sum()), resume)
            if len(whole):
                usual_members = int((whole.sample == len(whole) - 1).sum())
                starts = whole.members.starts - window.start
                yield from to_batches(self._context, pa.repeat(url, len(whole)), whole, window.data, starts, {})
            if end:
                if self._is_last_range or end.damage:
                    self._findings.finish(end, self._stream, len(samples) - len(whole))
                return
            if found.end - resume > limits.SAMPLE_BYTES:
                raise NotInOnePass("a sample is larger than the limit of 4 GB", self._has_counted)
            window.move(resume, max(resume + 4 * _WINDOW, max(found.end, window.end) + _WINDOW // 4))

    def _finished(self, found: Scan, samples: Samples) -> tuple[Samples, int]:
        """The samples that cannot go on in the next window, and where that window starts."""
        if len(samples) and not (found.at_marker and found.end - samples.members.ends[-1] > _WINDOW // 2):
            whole = samples.slice(0, len(samples) - 1)
            return whole, int(samples.members.headers[len(whole.members)])
        return samples, found.end if found.end <= self._window.end else int(found.members.headers[-1])

    def _count(self, whole: Samples, ignored: int, resume: int) -> None:
        window = self._window
        self._ledger.counts.ignored += ignored
        self._ledger.tar_bytes += int((min(resume, window.end) - window.start) * self._stream.packed_share(window.end))
        self._has_counted |= bool(ignored or len(whole))
        self._earlier_keys.update(whole.keys.to_pylist())

    def _obstacle(self, found: Scan, samples: Samples, end: Ending | None) -> str | None:
        if found.damage and self._stream.is_packed:  # only the stream's checksum tells where the damage began
            deque(self._stream.rest(self._ledger.check_stop), 0)
        if self._stream.corruption:
            return self._stream.corruption
        if not end and len(found.members) and found.members.sizes[-1] > limits.VALUE_BYTES:
            for fault in member_faults(samples).values() if self._ledger.is_spent else ():  # before gigabytes are read
                self._ledger.reject(Rejection(self._findings.url, str(fault.key), fault.cause, fault.reason))
            return f"{found.members.names[-1]} is larger than the limit of 2 GB"
        if (unusual := samples.members.kinds != Kind.FILE).any():
            return f"{samples.members.names[int(unusual.argmax())]} is a link or a sparse file"
        if not samples.are_adjacent or (
            self._earlier_keys and not self._earlier_keys.isdisjoint(samples.keys.to_pylist())
        ):
            return "the members of a sample lie apart"
        return None
