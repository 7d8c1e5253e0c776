"""Reads many small tars as one buffer, because the per-call overhead would dominate for each tar alone."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from dsio.batch import BATCH_BYTES, Batch, spans
from dsio.schema.columnar import offsets_of
from dsio.sources.interface import ReadContext
from dsio.sources.tar.batches import to_batches
from dsio.sources.tar.headers import BLOCK, scan
from dsio.sources.tar.names import check_names, check_no_split_folder
from dsio.sources.tar.reading import TarPart, read_tar
from dsio.sources.tar.samples import group

_GROUP_BYTES = 4 * BATCH_BYTES


def _is_small(part: TarPart) -> bool:
    return part == TarPart(part.file) and 0 < part.file.size < BATCH_BYTES and part.file.size % BLOCK == 0


def read_parts(reading: ReadContext, parts: Sequence[TarPart]) -> Iterator[Batch]:
    weights = np.array([part.file.size if _is_small(part) else _GROUP_BYTES + 1 for part in parts])
    for start, stop in spans(weights, _GROUP_BYTES):
        batches = _read_group(reading, parts[start:stop]) if stop - start > 1 else None
        if batches is None:
            for part in parts[start:stop]:
                yield from read_tar(reading, part)
                if reading.notes.must_start_over:
                    return
        else:
            yield from batches


def _read_group(reading: ReadContext, parts: Sequence[TarPart]) -> Iterator[Batch] | None:
    """Read small tars as one buffer. Return None for compression, damage, links, or scattered or repeated members."""
    files = [part.file for part in parts]
    reading.files.expect_unchanged(files)
    data = np.frombuffer(b"".join(reading.files.read_ranges([(file.url, 0, file.size) for file in files])), np.uint8)
    found, bounds = scan(data, 0), offsets_of([file.size for file in files])
    members = found.members
    if found.damage or not found.at_marker or not len(members):
        return None
    tar_numbers = np.searchsorted(bounds, members.headers, "right") - 1
    ends = members.ends
    is_first = np.append(True, tar_numbers[1:] != tar_numbers[:-1])
    has_no_gap = members.headers == np.where(is_first, bounds[tar_numbers], np.append(0, ends[:-1]))
    if is_first.sum() < len(files) or not has_no_gap.all() or (ends >= bounds[tar_numbers + 1]).any():
        return None
    samples = group(members, reading.options.key_at, tar_numbers)
    if not len(samples) or not samples.are_contiguous or samples.repeated or samples.members.kinds.any():
        return None
    firsts = np.flatnonzero(np.diff(samples.sample, prepend=-1))
    tar_of_sample = np.searchsorted(bounds, samples.members.headers[firsts], "right") - 1
    names = [file.input_url for file in files]
    sample_ranges = pairwise(np.searchsorted(tar_of_sample, np.arange(len(bounds))))
    for file, (start, stop) in zip(files, sample_ranges, strict=True):
        tar_samples = samples.slice(start, stop)
        check_names(tar_samples, file.input_url, reading, is_whole=True)
        check_no_split_folder(reading, tar_samples, file)
    reading.notes.ignored += len(samples.ignored_headers)
    reading.notes.bytes_read += len(data)
    return to_batches(reading.columns, pa.array(names).take(tar_of_sample), samples, data, samples.members.starts, {})
