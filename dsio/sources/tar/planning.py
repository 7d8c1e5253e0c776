"""Partitions tars into units. Small tars are grouped, and a large uncompressed tar is split over several units."""

import math
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np

from dsio.batch import Batch
from dsio.errors import OptionError, SourceError
from dsio.schema.types import Columns
from dsio.sources.columns import ColumnBuilder
from dsio.sources.files import SourceFile
from dsio.sources.interface import Plan, PlanRequest, ReadContext, ReadNotes, Source, Unit
from dsio.sources.listing.incomplete import check_no_shard_is_missing
from dsio.sources.splits import DEFAULT_SPLIT, in_usual_order, split_of_folder, split_of_path
from dsio.sources.tar.damage import DamageCheck
from dsio.sources.tar.guessing import guess_boundaries
from dsio.sources.tar.reading import TarPart, index_samples, read_tar
from dsio.sources.tar.small import read_parts
from dsio.sources.tar.stream import open_tar
from dsio.storage import urls
from dsio.storage.parallel import in_threads

_TAR_NAME = re.compile(r"\.(tar|tgz|tbz2?|txz|tzst|tar\.(gz|bz2|xz|zstd?))$", re.IGNORECASE)
_LARGE_SHARE = 1 / 6  # The driver indexes only the tars above this share of the source, so at most five.


def is_tar(file: SourceFile) -> bool:
    return is_tar_name(file.name)


def is_tar_name(name: str) -> bool:
    return _TAR_NAME.search(name) is not None


def tar_stem(file: SourceFile) -> str:
    """Return the file's base name without its tar extensions."""
    return _TAR_NAME.sub("", urls.base_name(file.name))


class TarUnit(Unit, frozen=True, gc=False):
    """Reads whole tars, or parts of a large tar."""

    is_repeatable = True

    parts: tuple[TarPart, ...]

    def read(self, reading: ReadContext) -> Iterator[Batch]:
        return read_parts(reading, self.parts)


class TarSource(Source):
    """Plans WebDataset tars. If no file has a tar extension, the files that the user `named` are read as tars."""

    title = "WebDataset tars"
    uses = ("key_at",)

    def __init__(self, named: Collection[str]) -> None:
        self._named = set(named)

    def plan(self, request: PlanRequest) -> Plan:
        reading = request.reading
        if reading.columns.pushdown.keep_together:
            raise OptionError("--keep-together works on the rows of a metadata file, and this source is tars")
        tars = list(filter(is_tar, request.without_media))
        tars = tars or [file for file in request.files if file.url in self._named]
        for tar in tars:
            if tar.size < 0:
                raise SourceError(f"{urls.public(tar.url)} is a link that leads nowhere")
        check_no_shard_is_missing(request, tars, "--kind tar")
        splits = _splits(request, tars)
        new = {tar: split for tar, split in zip(tars, splits, strict=True) if request.is_new(tar)}
        return Plan(
            units=list(_units(request, new)),
            inputs=[tar.input_url for tar in new],
            splits=in_usual_order(new.values()),
            features=_sampled_features(reading, next(iter(new))) if new and not reading.streaming else {},
            ignored=request.files.where(lambda file: not is_tar(file) and file.url not in self._named),
            why_media_is_ignored="beside the tars (--kind folder reads them)",
        )


def _splits(request: PlanRequest, tars: list[SourceFile]) -> list[str]:
    """Return each tar's split, from `--split` or its path. Refuse to merge tars that name different splits."""
    if given := request.reading.options.split:
        return [given] * len(tars)
    found = {tar: split_of_path(tar.name) for tar in tars}
    advice = "To keep them apart, convert each with its own --split, and --append; to merge them, give --kind tar"
    if nameless := next((tar for tar in tars if not found[tar]), None):
        if held_out := next((tar for tar in tars if found[tar] not in (None, DEFAULT_SPLIT)), None):
            problem = (
                f"{nameless.name} names no split, though {held_out.name} does, so all are put in {DEFAULT_SPLIT!r}"
            )
            request.refuse_unless_plain(problem, advice)
        return [DEFAULT_SPLIT] * len(tars)
    folders: dict[str | None, str] = {}
    for top in sorted({tar.name.partition("/")[0] for tar in tars}):
        if (split := split_of_folder(top)) not in (None, DEFAULT_SPLIT) and folders.setdefault(split, top) != top:
            request.refuse_unless_plain(f"the folders {folders[split]} and {top} are both put in {split!r}", advice)
    return [str(found[tar]) for tar in tars]


def _units(request: PlanRequest, splits: dict[SourceFile, str]) -> Iterator[TarUnit]:
    reading, total = request.reading, sum(tar.size for tar in splits)
    target = request.splitter.set_target(total)
    large = [] if reading.streaming else [tar for tar in splits if tar.size > max(2 * target, _LARGE_SHARE * total)]
    partitions = dict(zip(large, in_threads(lambda tar: _partition(request, tar, target), large), strict=True))
    for split in in_usual_order(splits.values()):
        tars = (tar for tar, tar_split in splits.items() if tar_split == split)
        weighted = [part for tar in tars for part in partitions.get(tar) or [(TarPart(tar), tar.size)]]
        parts, weights = [part for part, _ in weighted], np.array([weight for _, weight in weighted])
        names = [part.file.name for part in parts]
        for start, stop in request.splitter.partition(weights, names.__getitem__):
            yield TarUnit(split, int(weights[start:stop].sum()), tuple(parts[start:stop]))


def _ranges(tar: SourceFile, boundaries: list[int]) -> list[tuple[TarPart, int]]:
    bounds = pairwise([0, *boundaries, tar.size])
    return [(TarPart(tar, start, stop if stop < tar.size else None), stop - start) for start, stop in bounds]


def _partition(request: PlanRequest, tar: SourceFile, target: int) -> list[tuple[TarPart, int]]:
    """Split a tar between samples into (part, bytes) pairs. If it cannot be split, return [] or a single part."""
    reading = request.reading
    if not urls.is_local(tar.url):
        if guessed := guess_boundaries(reading, tar, target) if request.splitter.may_guess else []:
            request.splitter.has_guessed = True
        return _ranges(tar, guessed)
    with open_tar(reading.files, tar) as stream:
        if stream.is_compressed:
            return []
        samples, end = index_samples(reading, stream.file, DamageCheck(reading, tar))
    request.tick(len(samples.members))
    members = samples.members
    in_order = samples.are_contiguous and members.links.null_count == len(members) and not samples.repeated
    is_plain = in_order and not members.kinds.any() and members.sizes.max(initial=0) < 2**30
    if len(samples) < 3 or (end.damage and not is_plain):
        return []
    samples = samples.sorted()
    reached = np.cumsum(np.bincount(samples.sample, samples.members.sizes + 1024))
    count = min(len(samples), math.ceil(tar.size / target))
    boundaries = np.searchsorted(reached, np.arange(1, count) * reached[-1] / count, "right")
    # The last range gets at least two samples, so that a cut final sample can be compared with the one before.
    boundaries = np.unique(boundaries.clip(1, len(samples) - 2)).tolist()
    if is_plain:
        return _ranges(tar, members.headers[np.searchsorted(samples.sample, boundaries)].tolist())
    reading.notes.ignored += len(samples.ignored_headers)
    runs = [samples.slice(start, stop).members for start, stop in pairwise([0, *boundaries, len(samples)])]
    return [(TarPart(tar, members=run.to_bytes()), int(run.sizes.sum()) + 1024 * len(run)) for run in runs]


def _sampled_features(reading: ReadContext, tar: SourceFile) -> Columns:
    """Infer a schema from the tar's first batch, so that units seldom disagree and can parse JSON in bulk."""
    columns = ColumnBuilder(replace(reading.columns.pushdown, filter=None))
    trial = replace(reading, columns=columns, notes=ReadNotes(), streaming=True)
    with suppress(SourceError):  # The unit will raise the same error, with more detail.
        next(read_tar(trial, TarPart(tar)), None)
    return columns.features
