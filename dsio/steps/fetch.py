"""Fetching media from a store ahead of the steps that open it: many files at once, and each once."""

from collections.abc import Iterator
from dataclasses import dataclass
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
from dsio.steps.interface import Scope, Step
from dsio.storage import urls
from dsio.storage.parallel import Background

_BYTES_AT_ONCE = 2**23  # a larger file is not fetched ahead: a reader may want only a part of it
_FILES_AT_ONCE = 256


def _wanted(batch: Batch, scope: Scope) -> list[SourceFile]:
    """A segment's path is no listed file, so it is left out."""
    paths: dict[str, None] = {}

    def collect(leaf: pa.Array, feature: Feature, rows: Ints) -> pa.Array:
        if isinstance(feature, File):
            data, names = leaf.flatten()
            paths.update(dict.fromkeys(pc.unique(names.filter(data.is_null())).to_pylist()))
        return leaf

    for name in media_columns(batch):
        columnar.map_leaves(batch.columns[name], batch.features[name], collect)
    listed = filter(None, map(scope.files.known.get, paths))
    return [it for it in listed if 0 <= it.size <= _BYTES_AT_ONCE and not urls.is_local(archive_of(it).url)]


@dataclass
class Fetch(Step):
    """It changes no row. `SourceFiles` holds what it fetched, for the later steps."""

    def fingerprint(self) -> Any:
        return {}

    def run(self, batches: Iterator[Batch], scope: Scope) -> Iterator[Batch]:
        for batch in batches:
            if not _wanted(batch, scope):
                yield batch
                continue
            weights = np.full(len(batch), _BYTES_AT_ONCE // _FILES_AT_ONCE)
            weights += sum(media_bytes(batch, name, scope.files) for name in media_columns(batch))
            pieces = [batch.slice(start, stop) for start, stop in spans(weights, _BYTES_AT_ONCE)]
            fetching = Background(scope.files.fetch, _wanted(pieces[0], scope))
            for piece, following in zip(pieces, [*pieces[1:], None], strict=True):
                fetching.result()
                if following is not None:
                    fetching = Background(scope.files.fetch, _wanted(following, scope))
                yield piece
