"""Rows with their neighbours: the values around a row as one stack, which ends where its group does."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from dsio.errors import OptionError
from dsio.features import columnar, types
from dsio.features.columnar import Ints
from dsio.features.decode import Decoder, MediaAccess, RowDecoder, decoder
from dsio.features.media import segments
from dsio.features.media.video_reader import first_frames
from dsio.features.merge import is_number
from dsio.features.types import Array, ClassLabel, Columns, Feature, Image, List, Tensor, Value, Video
from dsio.storage.checksums import digest
from dsio.table.rows import Arrays, Rows
from dsio.training.groups import bounds_among, bounds_by_scanning
from dsio.training.reader import Reader, name_of

PAD = "_is_pad"


def _dtype(feature: Feature) -> str | None:
    """Of one whose values stack into an array."""
    if isinstance(feature, List):
        return _dtype(feature.feature)
    if isinstance(feature, Array | Tensor):
        return feature.dtype
    if isinstance(feature, Value) and (is_number(feature.dtype) or feature.dtype == "bool"):
        return feature.dtype
    return "int64" if isinstance(feature, ClassLabel) else None


def _pictures(images: list[Any]) -> Any:
    """As a video's frames are."""
    stack = np.stack([np.atleast_3d(np.asarray(image)) for image in images])
    return stack.transpose(0, 3, 1, 2)


def _stacking(name: str, feature: Feature, media: MediaAccess) -> Decoder:
    decode, dtype = decoder(List(feature), media), _dtype(feature)
    stack: Callable[[list[Any]], Any]
    if isinstance(feature, Image | Video) and media.decode and feature.decode:
        stack = first_frames if isinstance(feature, Video) else _pictures
    elif dtype:
        stack = lambda values: np.array(values, dtype)  # noqa: E731
    else:
        return decode

    def stacked(values: list[Any]) -> Any:
        try:
            return None if any(value is None for value in values) else stack(values)
        except (ValueError, TypeError) as error:
            raise OptionError(f"the values of {name!r} in a window make no one array: {error}") from None

    return lambda column: list(map(stacked, decode(column)))


def check_rows_are_frames(rows: Rows, name: str) -> None:
    """Rows that all name one whole video would all give its first frame."""
    if isinstance(rows.features[name], Video) and len(rows) > 1:
        first, second = (rows.with_columns([name]).row(number)[name][0].as_py() for number in (0, 1))
        if first and first == second and not segments.split(first["path"] or "")[1]:
            raise OptionError(
                f"the rows of {name!r} name whole videos, so nothing says which frame is whose; "
                "convert with --segment and the column of their times"
            )


@dataclass(frozen=True)
class WindowReader(Reader):
    """Of the split's `chosen` rows. A group is a run of rows with one value in that column."""

    offsets: dict[str, list[int]]
    group: str | None
    chosen: range | Ints

    @cached_property
    def rows(self) -> Rows:
        chosen = self.chosen
        is_run = isinstance(chosen, range) and chosen.step == 1
        return self.split.rows.select(
            slice(chosen[0], chosen[-1] + 1) if is_run and len(chosen) else np.asarray(chosen, np.int64)
        )

    @property
    def row_bytes(self) -> float:
        return self.split.rows.row_bytes * (1 + sum(map(len, self.offsets.values())) / len(self.split.rows.names))

    @property
    def gives_stored_batches(self) -> bool:
        return False

    @property
    def features(self) -> Columns:
        features = self.split.rows.features
        stacks = {name: List(features[name]) for name in self.offsets}
        return features | stacks | {name + PAD: types.shaped((len(it),), "bool") for name, it in self.offsets.items()}

    @cached_property
    def decoder(self) -> RowDecoder:
        stored = self.split.rows.features
        stacks = {name: _stacking(name, stored[name], self.media) for name in self.offsets}
        return RowDecoder(self.features, self.media, stacks | {name + PAD: _masks for name in self.offsets})

    def identity(self) -> str:
        return digest([super().identity(), name_of(self.chosen)])

    def _columns(self, names: list[str], numbers: Ints, keep: bool) -> Arrays:
        rows = self.split.rows.with_columns(names).select(numbers)
        pieces = rows.read_by_batch(keep) if rows.is_ascending else list(rows.chunks())
        return {name: pa.concat_arrays([piece[name] for piece in pieces]) for name in names}

    def _group_codes(self, numbers: Ints, keep: bool) -> Ints:
        """Return a number for each of these ascending rows, which is equal for equal values of the group column."""
        assert self.group
        return _codes(self._columns([self.group], numbers, keep)[self.group])

    def _around(self, near: Ints, centres: Ints, keep: bool) -> Arrays:
        """Read the rows `near` the centres. Where those are many more, only the columns that need them are read."""
        is_scattered = len(near) > 2 * len(centres)
        names = dict.fromkeys(filter(None, [*self.offsets, self.group])) if is_scattered else self.split.rows.names
        return self._columns(list(names), near, keep)

    def read(self, numbers: Ints, keep: bool) -> list[Arrays]:
        chosen, count = self.chosen, len(self.split.rows)
        centres = chosen.start + chosen.step * numbers if isinstance(chosen, range) else chosen[numbers]
        steps = {name: [max(-count, min(count, step)) for step in own] for name, own in self.offsets.items()}
        reach = np.unique([0, *itertools.chain(*steps.values())])
        if self.group and reach[-1] - reach[0] < 2 * len(reach):
            # The offsets lie close together, so one read of the whole span also shows where the groups end.
            near = np.unique((centres[:, None] + np.arange(reach[0], reach[-1] + 1)).clip(0, count - 1))
            columns = self._around(near, centres, keep)
            first, last = bounds_among(near, _codes(columns[self.group]), centres)
        else:
            first, last = (centres + reach[0]).clip(0), (centres + reach[-1]).clip(None, count - 1)
            if self.group:
                first, last = bounds_by_scanning(partial(self._group_codes, keep=keep), centres, first, last)
            near = np.unique((centres[:, None] + reach).clip(first[:, None], last[:, None]))
            columns = self._around(near, centres, keep)
        at = near.searchsorted(centres)
        found = {name: column.take(at) for name, column in columns.items() if name not in self.offsets}
        if others := [name for name in self.split.rows.names if name not in columns]:
            found |= self._columns(others, centres, keep)
        for name, offsets in steps.items():
            wanted, lengths = centres[:, None] + offsets, np.full(len(at), len(offsets))
            clamped = wanted.clip(first[:, None], last[:, None])
            found[name] = columnar.make_lists(lengths, columns[name].take(near.searchsorted(clamped.ravel())))
            found[name + PAD] = columnar.make_lists(lengths, pa.array((clamped != wanted).ravel()))
        return [found]

    def row(self, number: int) -> dict[str, Any]:
        return self.decoder.only_row(self.read(np.array([number]), keep=True)[0])


def _codes(column: pa.Array) -> Ints:
    codes: Ints = columnar.to_numpy(column.dictionary_encode(null_encoding="encode").indices)
    return codes


def _masks(column: pa.Array) -> list[Any]:
    return list(columnar.to_numpy(column.flatten()).reshape(len(column), -1))
