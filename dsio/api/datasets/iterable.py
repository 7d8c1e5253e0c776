"""Defines `IterableDataset`, which streams rows in order from a source or from a stored dataset."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from dsio.errors import OptionError
from dsio.schema.schema import Features
from dsio.schema.types import Columns
from dsio.table.opening import Split
from dsio.table.scans.rows import Arrays, Rows, row_count
from dsio.values.decode import MediaAccess, RowDecoder, RowMaker, with_media_ahead

Chunks = Iterable[tuple[Arrays, Columns]]

_DECODE_BATCH_ROWS = 1024


def _sliced(arrays: Arrays, start: int, stop: int) -> Arrays:
    return {name: array[start:stop] for name, array in arrays.items()}


@dataclass(frozen=True)
class RowChunks:
    rows: Rows

    def __iter__(self) -> Iterator[tuple[Arrays, Columns]]:
        features = self.rows.features
        return ((arrays, features) for arrays in self.rows.chunks())


@dataclass(frozen=True)
class _SlicedChunks:
    chunks: Chunks
    start: int
    stop: int

    def __iter__(self) -> Iterator[tuple[Arrays, Columns]]:
        done = 0
        for arrays, features in self.chunks:
            if done + row_count(arrays) > self.start:
                yield _sliced(arrays, max(0, self.start - done), self.stop - done), features
            done += row_count(arrays)
            if done >= self.stop:
                return


class IterableDataset:
    """Streams rows, from the start on each iteration. `load_dataset(streaming=True)` returns one for each split."""

    def __init__(
        self, chunks: Chunks, media: MediaAccess, features: Columns | None = None, stored: Split | None = None
    ) -> None:
        self._chunks, self._media, self._features = chunks, media, features
        self._stored = stored  # the same rows as a split, if they come from a `Dataset`

    @property
    def features(self) -> Features:
        """Returns the column types. For a streamed source they come from the first rows, so later rows may differ."""
        if self._features is None:
            self._features = next((features for _, features in self._chunks), {})
        return Features(self._features)

    @property
    def column_names(self) -> list[str]:
        return list(self.features)

    def __repr__(self) -> str:
        return f"IterableDataset(columns={self.column_names})"

    def _chunks_with_decoders(self) -> Iterator[tuple[Arrays, RowDecoder]]:
        decoder = None
        for arrays, features in self._chunks:
            if decoder is None or decoder.features != features:
                decoder = RowDecoder(features, self._media)
            yield arrays, decoder

    def _row_makers(self) -> Iterator[RowMaker]:
        for arrays, decoder in self._chunks_with_decoders():
            for start in range(0, row_count(arrays), _DECODE_BATCH_ROWS):
                yield from decoder.makers(_sliced(arrays, start, start + _DECODE_BATCH_ROWS))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return with_media_ahead(self._row_makers(), [self._media] if self._stored else [])

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[dict[str, list[Any]]]:
        """Yield dicts of columns with `batch_size` rows each. `drop_last_batch` omits a final, smaller batch."""
        if batch_size < 1:
            raise OptionError(f"batch_size must be at least 1, not {batch_size}")
        batch: dict[str, list[Any]] = {}
        filled = 0
        for arrays, decoder in self._chunks_with_decoders():
            start = 0
            while start < row_count(arrays):
                part = _sliced(arrays, start, start + batch_size - filled)
                for name, values in decoder.columns(part).items():
                    batch.setdefault(name, [None] * filled).extend(values)
                start, filled = start + row_count(part), filled + row_count(part)
                if filled == batch_size:
                    yield batch
                    batch, filled = {}, 0
        if filled and not drop_last_batch:
            yield batch

    def take(self, n: int) -> "IterableDataset":
        """Return a stream of the first `n` rows."""
        return self._slice(0, n)

    def skip(self, n: int) -> "IterableDataset":
        """Return a stream without the first `n` rows."""
        return self._slice(n, sys.maxsize)

    def _slice(self, start: int, stop: int) -> "IterableDataset":
        stored = self._stored and replace(self._stored, rows=self._stored.rows.select(slice(start, stop)))
        return IterableDataset(_SlicedChunks(self._chunks, start, stop), self._media, self._features, stored)


class IterableDatasetDict(dict[str, IterableDataset]):
    """Maps split names to streams."""
