"""Prefetches remote media in parallel for the steps that open it, and fetches each file only once."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import pyarrow.compute as pc

from dsio.batch import Batch, spans
from dsio.schema import columnar
from dsio.schema.types import File
from dsio.sources.files import SourceFile, archive_of
from dsio.steps.interface import Phase, Step, StepContext, Traits
from dsio.steps.media import media_bytes, media_in
from dsio.storage import urls
from dsio.storage.parallel import Background

_BYTES_AT_ONCE = 2**23  # A larger file is not prefetched, since a reader may need only a part of it.
_FILES_AT_ONCE = 256


def _remote_files(batch: Batch, context: StepContext, kinds: tuple[type[File], ...] = (File,)) -> dict[SourceFile, int]:
    """Map each remote source file that the batch refers to, except through a segment, to its first row."""
    found: dict[SourceFile, int] = {}
    for _, leaf, kind, rows in media_in(batch):
        if isinstance(kind, kinds):
            data, paths = leaf.flatten()
            distinct = pc.unique(paths.filter(data.is_null())).drop_null()
            firsts = rows[columnar.to_numpy(pc.index_in(distinct, paths))]
            for file, row in zip(map(context.files.known.get, distinct.to_pylist()), firsts.tolist(), strict=True):
                if file and not urls.is_local(archive_of(file).url):
                    found.setdefault(file, row)
    return found


def _small_files(batch: Batch, context: StepContext) -> list[SourceFile]:
    return [file for file in _remote_files(batch, context) if 0 <= file.size <= _BYTES_AT_ONCE]


@dataclass
class Fetch(Step):
    """Loads remote files into `context.files` for the later steps, and changes no row."""

    traits = Traits(phase=Phase.SELECT, may_drop_rows=False)

    read_whole: tuple[type[File], ...] = ()  # the media types that a later step reads from start to end

    def fingerprint(self) -> Any:
        return {}

    def run(self, batches: Iterator[Batch], context: StepContext) -> Iterator[Batch]:
        return self._with_small_files(self._with_large_files(batches, context), context)

    def _with_large_files(self, batches: Iterator[Batch], context: StepContext) -> Iterator[Batch]:
        """Download each large file once, and yield the batch in slices, each while its files are on the local disk."""
        seen: set[SourceFile] = set()
        for batch in batches:
            by_row = defaultdict[int, list[SourceFile]](list)
            for file, row in _remote_files(batch, context, self.read_whole).items():
                if file.size > _BYTES_AT_ONCE and file not in seen:
                    by_row[row].append(file)
                    seen.add(file)
            if not by_row:
                yield batch
                continue
            for start, stop in pairwise(sorted({0, *by_row, len(batch)})):
                with context.files.downloaded(by_row[start], context.check_stop):
                    yield batch.slice(start, stop)

    def _with_small_files(self, batches: Iterator[Batch], context: StepContext) -> Iterator[Batch]:
        for batch in batches:
            if not _small_files(batch, context):
                yield batch
                continue
            weights = media_bytes(batch, context.files) + _BYTES_AT_ONCE // _FILES_AT_ONCE
            pieces = [batch.slice(start, stop) for start, stop in spans(weights, _BYTES_AT_ONCE)]
            fetching = Background(context.files.fetch, _small_files(pieces[0], context))
            for piece, following in zip(pieces, [*pieces[1:], None], strict=True):
                fetching.result()
                if following is not None:
                    fetching = Background(context.files.fetch, _small_files(following, context))
                yield piece
