"""Noticing that a map has made a column of media much larger, as lossless encoding does to a JPEG."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.features import columnar, types
from dsio.features.columnar import Ints
from dsio.features.types import Audio, Feature, File, Image, Video
from dsio.sizes import format_bytes
from dsio.sources.batch import Batch
from dsio.sources.files import SourceFiles
from dsio.steps.interface import StepContext

_TIMES, _LEAST_BYTES = 3, 100_000
_FLAGS = {Image: "--image jpeg,quality=90", Audio: "--audio flac or opus", Video: "--video h264"}


def media_bytes(batch: Batch, name: str, files: SourceFiles | None) -> Ints:
    """Of each row's values in one column: those that are embedded, and with `files` those that are listed."""
    sizes = np.zeros(len(batch), np.int64)

    def add(leaf: pa.Array, feature: Feature, rows: Ints) -> pa.Array:
        if isinstance(feature, File):
            data, paths = leaf.flatten()
            np.add.at(sizes, rows, columnar.to_numpy(pc.binary_length(data).fill_null(0)))
            if files and data.null_count:
                listed = (files.known.get(path) for path in pc.if_else(data.is_null(), paths, None).to_pylist())
                np.add.at(sizes, rows, np.array([max(0, file.size) if file else 0 for file in listed], np.int64))
        return leaf

    columnar.map_leaves(batch.columns[name], batch.features[name], add)
    return sizes


def media_columns(batch: Batch) -> list[str]:
    return [name for name, feature in batch.features.items() if types.holds(feature, File)]


class Growth:
    """For one unit. `encoded_later` are the kinds that a flag takes care of."""

    def __init__(self, context: StepContext, encoded_later: tuple[type[File], ...]) -> None:
        self._context, self._encoded_later = context, encoded_later
        self._before = 0
        self._after: Counter[str] = Counter()
        self._source: tuple[Batch, Ints] | None = None

    def note(self, source: Batch, rows: list[int], mapped: Batch) -> None:
        """`mapped` was made from these rows of `source`."""
        if self._source is None or self._source[0] is not source:
            sizes = (media_bytes(source, name, self._context.files) for name in media_columns(source))
            self._source = source, sum(sizes, np.zeros(len(source), np.int64))
        self._before += int(self._source[1][rows].sum())
        self._source[1][rows] = 0  # a sample with many rows counts once
        for name in media_columns(mapped):
            self._after[name] += int(media_bytes(mapped, name, None).sum())
            kind = next((type(it) for _, it in types.leaves(mapped.features[name]) if type(it) in _FLAGS), None)
            has_grown = self._before and self._after[name] > max(_LEAST_BYTES, _TIMES * self._before)
            if kind in _FLAGS and kind not in self._encoded_later and has_grown:
                self._context.warn(
                    f"grown {name}",
                    f"the map made {format_bytes(self._after[name])} of {name!r} from {format_bytes(self._before)} of "
                    f"media, since what it returns is encoded without loss. To compress it, give {_FLAGS[kind]}",
                )
