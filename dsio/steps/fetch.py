"""Fetching media from a store ahead of the steps that open it: many files at once, and each once."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.features import columnar
from dsio.features.columnar import Ints
from dsio.features.types import Feature, File
from dsio.sources.batch import Batch, spans
from dsio.sources.files import SourceFile, archive_of
from dsio.steps.growth import media_bytes, media_columns
from dsio.steps.interface import Step, StepContext
from dsio.storage import urls
from dsio.storage.parallel import Background

_BYTES_AT_ONCE = 2**23  # a larger file is not fetched ahead: a reader may want only a part of it
_FILES_AT_ONCE = 256


def _remote_files(batch: Batch, context: StepContext, kinds: tuple[type[File], ...] = (File,)) -> dict[SourceFile, int]:
    """Each with a row that names it, in a column the first. A segment's path is no listed file, so it is left out."""
    found: dict[SourceFile, int] = {}

    def collect(leaf: pa.Array, feature: Feature, rows: Ints) -> pa.Array:
        if isinstance(feature, kinds):
            data, names = leaf.flatten()
            distinct = pc.unique(names.filter(data.is_null())).drop_null()
            firsts = rows[columnar.to_numpy(pc.index_in(distinct, names))]
            for file, row in zip(map(context.files.known.get, distinct.to_pylist()), firsts.tolist(), strict=True):
                if file and not urls.is_local(archive_of(file).url):
                    found.setdefault(file, row)
        return leaf

    for name in media_columns(batch):
        columnar.map_leaves(batch.columns[name], batch.features[name], collect)
    return found


def _wanted(batch: Batch, context: StepContext) -> list[SourceFile]:
    return [file for file in _remote_files(batch, context) if 0 <= file.size <= _BYTES_AT_ONCE]


@dataclass
class Fetch(Step):
    """It changes no row. `SourceFiles` holds what it fetched, for the later steps."""

    read_whole: tuple[type[File], ...] = ()  # the kinds of media that a later step reads from end to end

    def fingerprint(self) -> Any:
        return {}

    def run(self, batches: Iterator[Batch], context: StepContext) -> Iterator[Batch]:
        return self._with_small_files(self._with_large_files(batches, context), context)

    def _with_large_files(self, batches: Iterator[Batch], context: StepContext) -> Iterator[Batch]:
        """Each lies on this disk from its first row until the next such file's."""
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
            if not _wanted(batch, context):
                yield batch
                continue
            weights = np.full(len(batch), _BYTES_AT_ONCE // _FILES_AT_ONCE)
            weights += sum(media_bytes(batch, name, context.files) for name in media_columns(batch))
            pieces = [batch.slice(start, stop) for start, stop in spans(weights, _BYTES_AT_ONCE)]
            fetching = Background(context.files.fetch, _wanted(pieces[0], context))
            for piece, following in zip(pieces, [*pieces[1:], None], strict=True):
                fetching.result()
                if following is not None:
                    fetching = Background(context.files.fetch, _wanted(following, context))
                yield piece
