"""Reading a tar from front to back, which works as long as each sample's members lie together."""

from collections import deque
from collections.abc import Generator

import pyarrow as pa

from dsio import limits
from dsio.sources.batch import BATCH_BYTES, Batch, bad_sample
from dsio.sources.files import SourceFile
from dsio.sources.interface import ReadContext
from dsio.sources.tar.batches import member_faults, to_batches
from dsio.sources.tar.damage import DamageCheck
from dsio.sources.tar.guessing import claims_of, wrong_cut
from dsio.sources.tar.headers import Kind, Scan, scan
from dsio.sources.tar.index import TarEnding, ending, whole_samples
from dsio.sources.tar.names import check_holds_no_split, inspect_names
from dsio.sources.tar.samples import Samples, group
from dsio.sources.tar.stream import TarStream, Window
from dsio.storage import urls

_WINDOW = BATCH_BYTES - 2**18  # the first; later ones are four times this, which spreads the cost of each call


class OnePass:
    """Of a whole tar, or of the samples between two offsets."""

    def __init__(self, reading: ReadContext, stream: TarStream, file: SourceFile, start: int, stop: int | None) -> None:
        self._reading, self._notes, self._stream = reading, reading.notes, stream
        self._damage, self._window = DamageCheck(reading, file, start), Window(stream, start, stop)
        self._is_whole_tar, self._is_last_range = not (start or stop), stop is None
        self._is_guessed = not (self._is_whole_tar or urls.is_local(file.url))
        self._judges_names = self._is_whole_tar or (self._is_guessed and not start)  # else planning has
        self._earlier_keys: set[str] = set()
        self.has_counted = False  # some of the tar is in the counts, and in the output, already

    def batches(self) -> Generator[Batch, None, str | None]:
        """Returns why it cannot go on, if it cannot."""
        window, url, key_at = self._window, self._damage.url, self._reading.options.key_at
        window.move(window.start, window.start + _WINDOW)
        usual_members, at_marker = 1, False
        while True:
            self._notes.check_stop()
            found = scan(window.data, window.start)
            at_marker = found.at_marker or (at_marker and not len(found.members))
            samples = group(found.members, key_at)
            end = None
            if window.is_last or found.damage:
                end = ending(found, window.data, window.start, window.end, at_marker)
            why = self._obstacle(found, samples, end)
            if self._is_guessed and (doubt := why or self._doubt(end)):
                raise wrong_cut(url, doubt)
            if why:
                if self._awaits_huge_member(found, end) and not self._notes.tolerates_bad_samples():
                    for fault in member_faults(samples).values():  # this stops the job before gigabytes are read
                        yield bad_sample(url, str(fault.key), fault)
                return why
            self._damage.note(found.members, samples)
            if self._judges_names and not self._earlier_keys:
                inspect_names(samples, url, self._reading, is_whole=bool(end) and self._is_whole_tar)
            check_holds_no_split(self._reading, samples, self._damage.file)
            if end:
                whole, resume = whole_samples(samples, end, usual_members), found.end
            else:
                whole, resume = self._finished(found, samples)
            self._count(whole, int((samples.strays < resume).sum()), resume)
            if len(whole):
                usual_members = int((whole.sample == len(whole) - 1).sum())
                starts = whole.members.starts - window.start
                tars = pa.repeat(url, len(whole))
                yield from to_batches(self._reading.columns, tars, whole, window.data, starts, {})
            if end:
                if self._is_guessed:
                    self._notes.claims.append(claims_of(url, self._earlier_keys))
                if self._is_last_range or end.damage:
                    yield from self._damage.finish(end, self._stream, len(samples) - len(whole))
                return None
            if found.end - resume > limits.SAMPLE_BYTES:
                why = "a sample is larger than the limit of 4 GB"
                if self._is_guessed:
                    raise wrong_cut(url, why)
                return why
            window.move(resume, max(resume + 4 * _WINDOW, max(found.end, window.end) + _WINDOW // 4))

    def _doubt(self, end: TarEnding | None) -> str | None:
        """About the start of the next range."""
        if end and not self._is_last_range and (end.damage or end.has_marker):
            return "it is damaged, or holds another tar"
        return None

    def _finished(self, found: Scan, samples: Samples) -> tuple[Samples, int]:
        """The samples that cannot go on in the next window, and where that window starts."""
        if len(samples) and not (found.at_marker and found.end - samples.members.ends[-1] > _WINDOW // 2):
            whole = samples.slice(0, len(samples) - 1)
            return whole, int(samples.members.headers[len(whole.members)])
        return samples, found.end if found.end <= self._window.end else int(found.members.headers[-1])

    def _count(self, whole: Samples, ignored: int, resume: int) -> None:
        window = self._window
        self._notes.ignored += ignored
        self._notes.bytes_read += int((min(resume, window.end) - window.start) * self._stream.packed_share(window.end))
        self.has_counted |= bool(ignored or len(whole))
        self._earlier_keys.update(whole.keys.to_pylist())

    @staticmethod
    def _awaits_huge_member(found: Scan, end: TarEnding | None) -> bool:
        return bool(not end and len(found.members) and found.members.sizes[-1] > limits.VALUE_BYTES)

    def _obstacle(self, found: Scan, samples: Samples, end: TarEnding | None) -> str | None:
        if found.damage and self._stream.is_packed:  # only the stream's checksum tells where the damage began
            deque(self._stream.rest(self._notes.check_stop), 0)
        if self._stream.corruption:
            return self._stream.corruption
        if self._awaits_huge_member(found, end):
            return f"{found.members.names[-1]} is larger than the limit of 2 GB"
        if (unusual := samples.members.kinds != Kind.FILE).any():
            return f"{samples.members.names[int(unusual.argmax())]} is a link or a sparse file"
        if not samples.are_adjacent or (
            self._earlier_keys and not self._earlier_keys.isdisjoint(samples.keys.to_pylist())
        ):
            return "the members of a sample lie apart"
        return None
