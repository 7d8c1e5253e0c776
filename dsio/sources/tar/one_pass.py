"""Reads a tar sequentially, which works as long as each sample's members are adjacent."""

from collections import deque
from collections.abc import Generator

import pyarrow as pa

from dsio import limits
from dsio.batch import BATCH_BYTES, Batch, bad_sample
from dsio.sources.files import SourceFile
from dsio.sources.interface import ReadContext
from dsio.sources.tar.batches import member_faults, to_batches
from dsio.sources.tar.damage import DamageCheck
from dsio.sources.tar.guessing import hash_keys, wrong_boundary
from dsio.sources.tar.headers import Kind, Scan, scan
from dsio.sources.tar.index import TarEnding, complete_samples, describe_ending
from dsio.sources.tar.names import check_names, check_no_split_folder
from dsio.sources.tar.samples import Samples, group
from dsio.sources.tar.stream import TarStream, Window
from dsio.storage import urls

_WINDOW = BATCH_BYTES - 2**18  # Later windows are four times as large, to amortize the cost of each call.


class OnePass:
    """Reads a whole tar, or the samples between two offsets, through a sliding window."""

    def __init__(self, reading: ReadContext, stream: TarStream, file: SourceFile, start: int, stop: int | None) -> None:
        self._reading, self._notes, self._stream = reading, reading.notes, stream
        self._damage, self._window = DamageCheck(reading, file, start), Window(stream, start, stop)
        self._is_whole_tar, self._is_last_range = not (start or stop), stop is None
        self._is_guessed = not (self._is_whole_tar or urls.is_local(file.url))
        self._checks_names = self._is_whole_tar or (self._is_guessed and not start)  # Otherwise planning checked them.
        self._earlier_keys: set[str] = set()
        self.has_counted = False  # whether any member was yielded or counted, so that a fallback must start over

    def batches(self) -> Generator[Batch, None, str | None]:
        """Yield the batches. If the tar cannot be read sequentially, stop and return the reason."""
        window, url, key_at = self._window, self._damage.url, self._reading.options.key_at
        window.move(window.start, window.start + _WINDOW)
        previous_members, at_marker = 1, False
        while True:
            self._notes.check_stop()
            found = scan(window.data, window.start)
            at_marker = found.at_marker or (at_marker and not len(found.members))
            samples = group(found.members, key_at)
            end = None
            if window.is_last or found.damage:
                end = describe_ending(found, window.data, window.start, window.end, at_marker)
            obstacle = self._obstacle(found, samples, end)
            if obstacle:
                if self._is_guessed:
                    raise wrong_boundary(url, obstacle)
                if self._awaits_huge_member(found, end) and not self._notes.tolerates_bad_samples():
                    for fault in member_faults(samples).values():  # This fails the job before gigabytes are read.
                        yield bad_sample(url, str(fault.key), fault)
                return obstacle
            self._damage.check_members(found.members, samples)
            if self._checks_names and not self._earlier_keys:
                check_names(samples, url, self._reading, is_whole=bool(end) and self._is_whole_tar)
            check_no_split_folder(self._reading, samples, self._damage.file)
            if end:
                complete, resume = complete_samples(samples, end, previous_members), found.end
            else:
                complete, resume = self._split_off_last(found, samples)
            self._count(complete, int((samples.ignored_headers < resume).sum()), resume)
            if len(complete):
                previous_members = int((complete.sample == len(complete) - 1).sum())
                starts = complete.members.starts - window.start
                tars = pa.repeat(url, len(complete))
                yield from to_batches(self._reading.columns, tars, complete, window.data, starts, {})
            if end:
                if self._is_guessed:
                    self._notes.claims.append(hash_keys(url, self._earlier_keys))
                if self._is_last_range or end.damage:
                    yield from self._damage.finish(end, self._stream, len(samples) - len(complete))
                return None
            if found.end - resume > limits.SAMPLE_BYTES:
                obstacle = "a sample is larger than the limit of 4 GB"
                if self._is_guessed:
                    raise wrong_boundary(url, obstacle)
                return obstacle
            window.move(resume, max(resume + 4 * _WINDOW, max(found.end, window.end) + _WINDOW // 4))

    def _split_off_last(self, found: Scan, samples: Samples) -> tuple[Samples, int]:
        """Hold back a last sample that may continue. Return the other samples, and the next window's offset."""
        if len(samples) and not (found.at_marker and found.end - samples.members.ends[-1] > _WINDOW // 2):
            complete = samples.slice(0, len(samples) - 1)
            return complete, int(samples.members.headers[len(complete.members)])
        return samples, found.end if found.end <= self._window.end else int(found.members.headers[-1])

    def _count(self, complete: Samples, ignored: int, resume: int) -> None:
        window = self._window
        self._notes.ignored += ignored
        consumed = min(resume, window.end) - window.start
        self._notes.bytes_read += int(consumed * self._stream.compression_ratio(window.end))
        self.has_counted |= bool(ignored or len(complete))
        self._earlier_keys.update(complete.keys.to_pylist())

    @staticmethod
    def _awaits_huge_member(found: Scan, end: TarEnding | None) -> bool:
        return bool(not end and len(found.members) and found.members.sizes[-1] > limits.VALUE_BYTES)

    def _obstacle(self, found: Scan, samples: Samples, end: TarEnding | None) -> str | None:
        """Return why this window cannot be read sequentially, or None."""
        if found.damage and self._stream.is_compressed:  # The stream's checksum may show earlier damage.
            deque(self._stream.remaining_blocks(self._notes.check_stop), 0)
        if self._stream.corruption:
            return self._stream.corruption
        if self._awaits_huge_member(found, end):
            return f"{found.members.names[-1]} is larger than the limit of 2 GB"
        if (unusual := samples.members.kinds != Kind.FILE).any():
            return f"{samples.members.names[int(unusual.argmax())]} is a link or a sparse file"
        has_earlier_key = self._earlier_keys and not self._earlier_keys.isdisjoint(samples.keys.to_pylist())
        if has_earlier_key or not samples.are_contiguous:
            return "the members of a sample lie apart"
        if self._is_guessed and end and not self._is_last_range and (end.damage or end.has_marker):
            return "it is damaged, or holds another tar"  # The guessed start of the next range cannot be trusted.
        return None
