"""Reads one tar sequentially, or else through an index of its headers, which supports links and scattered samples."""

from collections.abc import Iterator
from typing import IO, Any, cast

import msgspec
import numpy as np
import pyarrow as pa

from dsio.batch import BATCH_BYTES, Batch, spans
from dsio.errors import SourceError
from dsio.schema.columnar import Ints, offsets_of
from dsio.sources.files import SourceFile
from dsio.sources.interface import ReadContext
from dsio.sources.tar.batches import member_faults, to_batches
from dsio.sources.tar.damage import DamageCheck
from dsio.sources.tar.headers import BLOCK, Bytes, Members
from dsio.sources.tar.index import TarEnding, complete_samples, read_index
from dsio.sources.tar.names import check_names, check_no_split_folder
from dsio.sources.tar.one_pass import OnePass
from dsio.sources.tar.samples import Samples, follow_links, group
from dsio.sources.tar.stream import SPOOLED_IN_MEMORY, open_tar, seekable
from dsio.storage import urls

_MAX_GAP_READ = 2**14


class TarPart(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Identifies a whole tar, a byte range of a tar, or the members of some of its samples."""

    file: SourceFile
    start: int = 0
    stop: int | None = None
    members: bytes | None = None


def read_tar(reading: ReadContext, part: TarPart) -> Iterator[Batch]:
    reading.files.expect_unchanged([part.file])
    if part.members is not None:
        samples = group(Members.from_bytes(part.members), reading.options.key_at)
        with reading.files.open(part.file.url) as file:
            yield from _read_samples(reading, file, samples, part.file.input_url)
        return
    if not reading.careful or part.start or part.stop:
        with open_tar(reading.files, part.file, part.start, part.stop) as stream:
            one_pass = OnePass(reading, stream, part.file, part.start, part.stop)
            obstacle = yield from one_pass.batches()
        if obstacle is None:
            return
        _check_can_restart(reading, part, obstacle, one_pass.has_counted)
        if one_pass.has_counted:
            reading.notes.must_start_over = True
            return
    yield from _read_indexed(reading, part.file)


def _check_can_restart(reading: ReadContext, part: TarPart, obstacle: str, has_counted: bool) -> None:
    url = urls.public(part.file.url)
    if part.start or part.stop:
        raise SourceError(
            f"{url} changed after the job was planned ({obstacle}); run the command again", retryable=True
        )
    needs_no_disk = part.file.size < SPOOLED_IN_MEMORY // 4 or (urls.is_local(url) and url.endswith(".tar"))
    if reading.streaming and (has_counted or not needs_no_disk):
        raise SourceError(f"{url} cannot be streamed: {obstacle}. Convert it instead, which reads it twice")


def _read_indexed(reading: ReadContext, tar: SourceFile) -> Iterator[Batch]:
    damage = DamageCheck(reading, tar)
    with open_tar(reading.files, tar) as stream, seekable(stream, tar, reading.notes.check_stop) as file:
        if stream.corruption:
            yield from damage.finish(TarEnding(stream.corruption, 0, False), stream)
            return
        samples, end = index_samples(reading, file, damage)
        reading.notes.ignored += len(samples.ignored_headers)
        complete = complete_samples(samples, end, 1)
        yield from _read_samples(reading, file, complete, damage.url)
        yield from damage.finish(end, stream, len(samples) - len(complete))


def index_samples(reading: ReadContext, file: IO[bytes], damage: DamageCheck) -> tuple[Samples, TarEnding]:
    """Read all of a tar's headers, and return its samples and how it ends. Refuse gaps and non-WebDataset names."""
    members, end = read_index(file, reading.notes.check_stop)
    samples = group(follow_links(members), reading.options.key_at)
    damage.check_members(members, samples)
    check_names(samples, damage.url, reading, is_whole=True)
    check_no_split_folder(reading, samples, damage.file)
    return samples, end


def _read_samples(reading: ReadContext, file: IO[bytes], samples: Samples, url: str) -> Iterator[Batch]:
    samples = samples.sorted()
    weights = np.bincount(samples.sample, samples.members.sizes + BLOCK, len(samples))
    for start, stop in spans(weights, 2 * BATCH_BYTES):
        run = samples.slice(start, stop)
        faults = member_faults(run)
        sizes = np.where(np.isin(run.sample, list(faults)), 0, run.members.sizes)
        data, starts = _read_members(file, run.members.starts, sizes, url)
        reading.notes.bytes_read += int(weights[start:stop].sum())
        yield from to_batches(reading.columns, pa.repeat(url, len(run)), run, data, starts, faults)


def _read_members(file: IO[bytes], starts: Ints, sizes: Ints, url: str) -> tuple[Bytes, Ints]:
    """Read the ranges, coalescing nearby ranges. Return the bytes, and each range's offset in them."""
    order = np.argsort(starts, kind="stable")
    ascending, reach = starts[order], np.maximum.accumulate((starts + sizes)[order])
    begins_run = np.append(True, ascending[1:] - reach[:-1] > _MAX_GAP_READ)
    run_starts, run_stops = ascending[begins_run], reach[np.append(begins_run[1:], True)]
    offsets = offsets_of(run_stops - run_starts)
    data = np.empty(offsets[-1], np.uint8)
    for start, first, last in zip(run_starts.tolist(), offsets[:-1].tolist(), offsets[1:].tolist(), strict=True):
        file.seek(start)
        if cast(Any, file).readinto(data[first:last]) != last - first:
            raise SourceError(f"{url} changed while it was read; run the command again", retryable=True)
    run = np.searchsorted(run_starts, starts, "right") - 1
    return data, starts - run_starts[run] + offsets[run]
