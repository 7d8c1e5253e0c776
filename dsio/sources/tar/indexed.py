"""Reads a seekable tar through its index, which supports links and samples whose members are not adjacent."""

from collections.abc import Iterator
from typing import IO, Any, cast

import numpy as np
import pyarrow as pa

from dsio.batch import BATCH_BYTES, Batch, spans
from dsio.errors import SourceError
from dsio.schema.columnar import Ints, offsets_of
from dsio.sources.interface import ReadContext
from dsio.sources.tar.batches import member_faults, to_batches
from dsio.sources.tar.damage import DamageCheck
from dsio.sources.tar.headers import BLOCK, Bytes
from dsio.sources.tar.index import TarEnding, read_index
from dsio.sources.tar.names import check_names, check_no_split_folder
from dsio.sources.tar.samples import Samples, follow_links, group

_MAX_GAP_READ = 2**14


def index_samples(reading: ReadContext, file: IO[bytes], damage: DamageCheck) -> tuple[Samples, TarEnding]:
    """Index a tar, group its members into samples, and check them."""
    members, end = read_index(file, reading.notes.check_stop)
    samples = group(follow_links(members), reading.options.key_at)
    damage.check_members(members, samples)
    check_names(samples, damage.url, reading, is_whole=True)
    check_no_split_folder(reading, samples, damage.file)
    return samples, end


def read_samples(reading: ReadContext, file: IO[bytes], samples: Samples, url: str) -> Iterator[Batch]:
    """Read the members of these samples, and yield them as batches."""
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
            raise SourceError(f"{url} changed while it was read; run the command again")
    run = np.searchsorted(run_starts, starts, "right") - 1
    return data, starts - run_starts[run] + offsets[run]
