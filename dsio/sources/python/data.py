"""Feeds `save_to_disk` from Python data: lists, iterators, loaded datasets and generator functions."""

import os
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dsio import user_code
from dsio.batch import Batch, Origin
from dsio.errors import OptionError
from dsio.sources.changes.grown_datasets import checksum_of_rows, find_earlier
from dsio.sources.episode_numbers import Renumbering, check_can_follow, is_lerobot
from dsio.sources.feed import ComparisonPurpose, Feed, Recognised
from dsio.sources.interface import Plan, PlanRequest, ReadContext, Tick, Unit
from dsio.sources.python_rows import row_batches
from dsio.storage.checksums import digest
from dsio.storage.file_index import FileIndex
from dsio.table.opening import Split
from dsio.table.records import Input


class DataSlice(NamedTuple):
    """Describes a unit's share of one split. Each `SplitData` decides what `start` and `stop` count."""

    input: str
    start: int = 0
    stop: int = 0
    weight: int = 0


class SplitData:
    """Provides one split's rows. It is sent to each worker once, and units only name their slice of it."""

    name = "the given data"
    one_pass = False
    is_repeatable = True  # unless it is `one_pass`, reading it again is cheap and gives the same rows
    stored: Split | None = None  # the stored rows that it comes from
    checks_shards = False  # it verifies the shards while it reads them
    scattered_rows = 0  # its row count if it yields the rows out of order, else 0

    def __init__(self, stamp: str | None = None) -> None:
        self._has_identity = stamp is not None  # without a stamp, it counts as new data each time
        self.stamp = stamp or secrets.token_hex(8)

    def inputs(self) -> list[str]:
        return [self.stamp] if self._has_identity else []

    def stored_rows(self, name: str) -> Split | None:
        """Return the stored dataset split behind the input `name`, or None if the input is other data."""
        return None

    def in_stored_order(self) -> "SplitData":
        """Return a variant that reads shuffled rows in storage order, for speed, or `self` if that does not help."""
        return self

    def pieces(self, request: PlanRequest) -> Iterable[DataSlice]:
        return [DataSlice(self.stamp)]

    def batches(self, reading: ReadContext, piece: "DataUnit") -> Iterator[Batch]:
        raise NotImplementedError


class DataUnit(Unit, frozen=True, gc=False):
    """Reads one `DataSlice` of its split's data."""

    input: str
    start: int
    stop: int

    def origin(self, name: str, shuffled_as: str = "") -> Origin:
        """Return the `Origin` that names these rows in errors. `shuffled_as` salts their sort keys in a shuffle."""
        return replace(Origin.within(name, "row", f"{self.split}:{self.input}"), shuffled_as=shuffled_as)

    def sample_count(self) -> int:
        return self.stop - self.start if self.stop else 0

    def read(self, reading: ReadContext) -> Iterator[Batch]:
        data: SplitData = reading.shared[self.split]
        return data.batches(reading, self)


class _ScatteredUnit(DataUnit, frozen=True, gc=False):
    """Reads a slice in storage order. The extra field keeps its unit id distinct from that of a `DataUnit`."""

    in_stored_order: bool = True


class Items(SplitData):
    def __init__(self, items: Iterable[Any]) -> None:
        super().__init__()
        self._items = items
        self.one_pass = not isinstance(items, list | tuple)

    def pieces(self, request: PlanRequest) -> Iterable[DataSlice]:
        return [DataSlice(self.stamp, 0, len(self._items) if isinstance(self._items, list | tuple) else 0)]

    def batches(self, reading: ReadContext, piece: DataUnit) -> Iterator[Batch]:
        return row_batches(reading.columns, self._items, piece.origin(self.name), reading.notes.check_stop)


@dataclass(frozen=True)
class Generate:
    """Pairs a generator function with its shards: the arguments that the workers call it with, one at a time."""

    function: Callable[[Any], Iterable[Any]]
    shards: list[Any]


def _plain(shard: Any) -> Any:
    """Convert numpy scalars, paths and tuples to plain Python values, so that equivalent shards hash the same."""
    match shard:
        case np.integer() | np.floating() | np.str_():
            return shard.item()
        case os.PathLike():
            return os.fspath(shard)
        case list() | tuple():
            return list(map(_plain, shard))
    return shard


def _shard_digest(shard: Any, shallow: bool = False) -> str:
    return digest(user_code.value_identity(shard, shallow=shallow))


class Generated(SplitData):
    """Runs a generator function. Each shard is an input, identified by its value and the function's signature."""

    is_repeatable = False

    def __init__(self, recipe: Generate) -> None:
        identity = user_code.identify(recipe.function)
        super().__init__(identity.code)
        self.function = recipe.function
        self.function_name = getattr(recipe.function, "__name__", type(recipe.function).__name__)
        self.name = f"the function {self.function_name}"
        self._inputs = [f"{identity.signature}/{_shard_digest(_plain(shard))}" for shard in recipe.shards]
        self._shards = dict(zip(self._inputs, recipe.shards, strict=True))

    def inputs(self) -> list[str]:
        return self._inputs

    def format_1_name(self, name: str) -> str:
        """Return the name that storage format 1 recorded for this shard, to recognise it in older datasets."""
        return f"{self.function_name}/{_shard_digest(self._shards[name], shallow=True)}"

    def pieces(self, request: PlanRequest) -> Iterator[DataSlice]:
        repeats: Counter[str] = Counter()  # a unit's id must not depend on its shard's position in the list
        for name in self._inputs:
            yield DataSlice(name, repeats[name])
            repeats[name] += 1

    def batches(self, reading: ReadContext, piece: DataUnit) -> Iterator[Batch]:
        shard = self._shards[piece.input]
        origin = piece.origin(f"shard {shard!r:.80} of {self.name}", f"{piece.input.rpartition('/')[2]} {piece.start}")
        return row_batches(reading.columns, self.function(shard), origin, reading.notes.check_stop)


class DataFeed(Feed):
    def __init__(self, splits: dict[str, SplitData], is_dict: bool, info: dict[str, Any]) -> None:
        if not splits:
            raise OptionError("there is nothing to save: the dict has no splits")
        self._splits = splits
        identity = [is_dict, {split: data.stamp for split, data in splits.items()}]
        functions = [data.function for data in splits.values() if isinstance(data, Generated)]
        stored = [(data, part) for data in splits.values() if data.stored for part in data.stored.stored()]
        super().__init__(
            names=list(dict.fromkeys(data.name for data in splits.values())),
            identity=identity,
            operation="save",
            input_noun="shard" if functions else "dataset",
            is_dict=is_dict,
            info=info,
            one_pass=any(data.one_pass for data in splits.values()),
            functions=functions,
            is_pure=not functions,
            stored=[part for _, part in stored if part.folder],
            unchecked=[part for data, part in stored if not data.checks_shards],
            scattered={split: data.scattered_rows for split, data in splits.items() if data.scattered_rows},
        )

    def discover(self, output: str | None, tick: Tick) -> FileIndex[Input]:
        names = dict.fromkeys(f"{split}:{name}" for split, data in self._splits.items() for name in data.inputs())
        return FileIndex.of(map(Input, names))

    def _stored_rows(self, url: str) -> Split | None:
        split, _, name = url.partition(":")
        return self._splits[split].stored_rows(name)

    def describe(self, inputs: Iterable[Input]) -> dict[str, str]:
        return {found.url: checksum_of_rows(rows) for found in inputs if (rows := self._stored_rows(found.url))}

    def recognise(self, inputs: FileIndex[Input], recorded: FileIndex[Input], purpose: ComparisonPurpose) -> Recognised:
        by_url = {(record.url, record.stamp): record for record in recorded}
        by_name, same, changed, others = {record.url: record for record in by_url.values()}, [], [], []
        for url in (found.url for found in inputs):
            split, _, name = url.partition(":")
            data, record, in_doubt = self._splits[split], by_name.get(url), None
            if record is None and by_url and isinstance(data, Generated):
                # Format 1 recorded one digest, as the stamp, of the code and its bound values. If that differs, the
                # shard may or may not give the same rows, so the user has to decide.
                old_url = f"{split}:{data.format_1_name(name)}"
                record, in_doubt = by_url.get((old_url, data.stamp)), by_name.get(old_url)
            if record:
                same.append((url, record))
            elif in_doubt and in_doubt.stamp:
                changed.append((url, in_doubt))
            else:
                others.append(url)
        known = self._recognise_stored(others if purpose is ComparisonPurpose.APPEND else [], list(by_name.values()))
        return replace(known, same=FileIndex.of(same), changed=FileIndex.of([*known.changed, *changed]))

    def _recognise_stored(self, unknown: list[str], records: list[Input]) -> Recognised:
        """Find the stored datasets that were ingested from another folder, or before they grew or changed."""
        known, moved, changed = Recognised(), [], []
        for url in unknown:
            split, rows = url.partition(":")[0], self._stored_rows(url)
            earlier = rows and find_earlier(rows, [old for old in records if old.url.startswith(f"{split}:")])
            if not (rows and earlier):
                continue
            record, count = earlier
            if count == len(rows.rows):
                moved.append((url, record))
            elif count is None or self._splits[split].scattered_rows:
                changed.append((url, record))
            else:
                known.grown.append((url, record))
                known.first_new_rows[url] = count
        return replace(known, moved=FileIndex.of(moved), changed=FileIndex.of(changed))

    def label(self, url: str) -> str:
        rows = self._stored_rows(url) if url.partition(":")[0] in self._splits else None
        return f"the split {rows.name or 'train'} of {rows.folder}" if rows else url

    def _renumbering_of(self, split: Split) -> Renumbering:
        """Return how this feed changes the LeRobot numbers of a stored split."""
        return Renumbering()

    def _check_episodes_are_new(self, request: PlanRequest, units: Iterable[DataUnit]) -> None:
        """Refuse to append LeRobot episodes under numbers that the dataset uses, since they would merge."""
        new = [
            (split.rows.select(slice(unit.start, unit.stop)), self._renumbering_of(split))
            for unit in units
            if (split := self._stored_rows(f"{unit.split}:{unit.input}")) and is_lerobot(split)
        ]
        if new:
            check_can_follow(request.stored_rows(), request.reading.columns.pushdown.rename, new)

    def plan(self, request: PlanRequest) -> Plan:
        units = []
        for split, data in self._splits.items():
            for piece in data.pieces(request):
                url, kind = f"{split}:{piece.input}", _ScatteredUnit if data.scattered_rows else DataUnit
                first = request.first_new_rows.get(url, 0)
                if url not in request.skip.as_set and not (first and piece.stop <= first):
                    units.append(kind(split, piece.weight, piece.input, max(piece.start, first), piece.stop))
        if request.is_simple_append:
            self._check_episodes_are_new(request, units)
        inputs = [found.url for found in self.discover(None, request.tick) if found.url not in request.skip.as_set]
        return Plan(units, inputs, splits=list(self._splits), shared=dict(self._splits))
