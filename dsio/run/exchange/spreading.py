"""The first half, inside each unit: rows go to their splits, in shards or in the exchange, and hashes to theirs."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from dsio.errors import did_you_mean
from dsio.features import columnar, hashing, schema, types
from dsio.features.columnar import Ints
from dsio.features.merge import same_storage
from dsio.features.types import Columns
from dsio.run.exchange import hashes
from dsio.run.exchange.arrangement import Arrangement
from dsio.run.exchange.sorted_files import KEYS, Sizing, SortedWriter
from dsio.sources.batch import Batch
from dsio.steps.interface import StepContext
from dsio.table import layout
from dsio.table.files import write_record
from dsio.table.media import bare_paths, links_of
from dsio.table.records import Fragment, SortedFile, StoredFile
from dsio.table.writer import FragmentWriter, WriteTarget

_FILES_REMEMBERED = 4096


class PartitionResult(msgspec.Struct, frozen=True, gc=False):
    """What a unit's result says beside its fragments, of which some or all are files of the exchange."""

    splits: list[str]  # of each fragment
    sorted: dict[str, SortedFile]  # by their names, the fragments that are no shards
    hashes: list[SortedFile]


@dataclass(frozen=True)
class PartitionSettings:
    """`root` is the start that all inputs' URLs share, which must not decide the order."""

    arrangement: Arrangement
    sizing: Sizing
    root: str
    first_number: int  # of the job's units


def exchanged_schema(features: Columns) -> pa.Schema:
    """A row's key, its place among its unit's rows of that split, and its columns by number."""
    own = [(str(number), types.arrow_type(feature)) for number, feature in enumerate(features.values())]
    return pa.schema([("key", pa.int64()), ("place", pa.int64()), *own])


class _Shards:
    """One split's rows of a unit, in their order."""

    def __init__(self, target: WriteTarget, split: str, number: int, context: StepContext) -> None:
        self._writer = FragmentWriter(target, split, number, sizes=context.media.sizes)
        self._last_group = -1
        self.fragments, self.stored_features = self._writer.fragments, self._writer.stored_features
        self.sorted: list[SortedFile] = []
        self.close, self.abandon = self._writer.close, self._writer.abandon

    def write(self, batch: Batch, keys: Ints, places: Ints) -> None:
        starts = None
        if batch.groups is not None:
            starts, self._last_group = np.diff(batch.groups, prepend=self._last_group) != 0, batch.groups[-1]
        self._writer.write(batch.columns, batch.features, starts)


class _Exchanged:
    """One split's rows of a unit, by their keys. A cell's note has the sizes of the files that its rows name."""

    def __init__(self, target: WriteTarget, sizing: Sizing, context: StepContext) -> None:
        self._folder, self._context, self._attempt = target.folder, context, target.new_attempt()
        self._writer = SortedWriter(target.folder, f"{layout.RUNS}/{target.run}/{self._attempt}", sizing, self._sizes)
        self._features: Columns = {}
        self._copies: set[str] = set()
        self.fragments: list[Fragment] = []
        self.stored_features: list[str] = []
        self.sorted = self._writer.files

    def _sizes(self, cell: pa.RecordBatch) -> bytes:
        if not (sizes := self._context.media.sizes):
            return b""
        paths = bare_paths(dict(zip(self._features, cell.columns[2:], strict=True)), self._features)
        self._copies.update(filter(layout.is_media, paths))
        return msgspec.json.encode({path: sizes[path] for path in paths if path in sizes})

    def write(self, batch: Batch, keys: Ints, places: Ints) -> None:
        if not same_storage(self._features, batch.features):
            self.close()
        self._features = batch.features
        columns = [pa.array(keys), pa.array(places), *batch.columns.values()]
        self._writer.add(pa.RecordBatch.from_arrays(columns, schema=exchanged_schema(batch.features)))
        self._note_file()

    def _note_file(self) -> None:
        """As a fragment, so that a resumed run checks it and its copied media as it would a shard."""
        for new in self.sorted[len(self.fragments) :]:
            links = None
            if self._copies:
                name = f"{layout.LINKS}/{self._attempt}-{len(self.fragments)}.json"
                links = write_record(self._folder, name, links_of(self._copies, self._context.media.sizes))
            self.fragments.append(Fragment(new.file, new.rows, copied=len(self._copies), links=links))
            self.stored_features.append(schema.dumps(self._features))
            self._copies = set()

    def close(self) -> None:
        self._writer.flush()
        self._note_file()

    def abandon(self) -> None:
        """No file is open between calls."""


class _Groups:
    """Follows groups from batch to batch."""

    def __init__(self) -> None:
        self._last_group, self._last_value = -1, 0

    def of_first(self, groups: Ints, values: Ints) -> Ints:
        """For each row, the value of its group's first."""
        starts = np.diff(groups, prepend=self._last_group) != 0
        values = np.append(self._last_value, values[starts]).take(np.cumsum(starts))
        self._last_group, self._last_value = groups[-1], values[-1]
        return values


class PartitionWriter:
    """Takes the place of a unit's `FragmentWriter`."""

    def __init__(
        self, spreading: PartitionSettings, target: WriteTarget, split: str, number: int, context: StepContext
    ) -> None:
        self._spreading, self._asked = spreading, spreading.arrangement
        self._split, self._number, self._context = split, number, context
        self._parts = {
            name: _Exchanged(target, spreading.sizing, context)
            if self._asked.exchanges(split)
            else _Shards(target, name, number, context)
            for name in self._asked.targets(split)
        }
        self._rows: Counter[str] = Counter()
        stem = f"{layout.RUNS}/{target.run}/{target.new_attempt()}"
        self._hashes = SortedWriter(target.folder, stem, spreading.sizing)
        self._of_file = lru_cache(_FILES_REMEMBERED)(lambda path: hashes.file_checksum(context.files, path))
        self._found: set[str] = set()
        self._last_sample, self._repeats = -1, 0
        self._group_targets, self._group_keys = _Groups(), _Groups()

    def _values(self, batch: Batch, column: str) -> list[object]:
        found = columnar.find_field(batch.columns, batch.features, column)
        if found is None:
            return [None] * len(batch)
        self._found.add(column)
        return hashing.plain_values(*found, self._of_file)

    def _targets(self, batch: Batch) -> Ints:
        """The number of each row's split. Rows without a value to hold them out by go by their samples' keys."""
        if len(self._parts) == 1:
            return np.zeros(len(batch), np.int64)
        keys = batch.keys
        assert keys is not None
        if self._asked.holdout_by:
            values = self._values(batch, self._asked.holdout_by)
            keys = np.where(hashing.are_present(values), hashing.holdout_keys(values), keys)
        targets = self._asked.held_out(keys)
        return targets if batch.groups is None else self._group_targets.of_first(batch.groups, targets)

    def _random_keys(self, batch: Batch) -> Ints:
        """From the seed and each sample's name, so that no cut into units matters."""
        assert batch.positions is not None
        origin, root, keys = batch.origin, self._spreading.root, []
        for number, position in zip(batch.ids.tolist(), batch.positions.tolist(), strict=True):
            self._repeats = self._repeats + 1 if position == self._last_sample else 0  # a map's further rows
            self._last_sample = position
            file, place = origin.place(number)
            if origin.may_repeat:
                place = f"{self._number - self._spreading.first_number} {position}"
            file = file.removeprefix(root) if origin.shuffled_as is None else origin.shuffled_as
            name = f"{self._asked.seed}\0{self._split}\0{file}\0{place}\0{self._repeats}"
            keys.append(xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass")) % KEYS)
        return np.array(keys, np.int64)

    def _keys(self, batch: Batch) -> Ints:
        """By which the exchange orders the rows. All of a group have the key of its first."""
        if self._asked.seed is None:
            return batch.ids * (KEYS // self._asked.scattered.get(self._split, KEYS))
        keys = self._random_keys(batch)
        return keys if batch.groups is None else self._group_keys.of_first(batch.groups, keys)

    def write(self, batch: Batch) -> int:
        """Returns the rows' bytes."""
        targets, keys, places = self._targets(batch), self._keys(batch), np.zeros(len(batch), np.int64)
        for number, (split, part) in enumerate(self._parts.items()):
            is_its = targets == number
            if count := int(is_its.sum()):
                places[is_its] = np.arange(self._rows[split], self._rows[split] + count)
                self._rows[split] += count
                part.write(batch.filter(is_its), keys[is_its], places[is_its])
        if self._asked.dedupe:
            names = list(map(batch.origin.name, batch.ids.tolist()))
            self._hashes.add(hashes.records(self._values(batch, self._asked.dedupe), names, targets, places, keys))
        return sum(column.nbytes for column in batch.columns.values())

    def close(self) -> None:
        for part in self._parts.values():
            part.close()
        self._hashes.flush()

    def abandon(self) -> list[StoredFile]:
        """Returns the files that are finished."""
        for part in self._parts.values():
            part.abandon()
        return [file for it in self.written()[0] for file in it.files()] + [it.file for it in self._hashes.files]

    def written(self) -> tuple[list[Fragment], list[str]]:
        """The fragments, and the features of each."""
        parts = self._parts.values()
        return [it for part in parts for it in part.fragments], [it for part in parts for it in part.stored_features]

    def spread(self) -> PartitionResult:
        return PartitionResult(
            splits=[split for split, part in self._parts.items() for _ in part.fragments],
            sorted={it.file.name: it for part in self._parts.values() for it in part.sorted},
            hashes=self._hashes.files,
        )

    def unseen_columns(self) -> dict[str, str]:
        """Those that it was to go by and never met, each with what may have been meant."""
        output = self._context.output
        stored = {*output, *(path for path, _ in types.leaves(output))}
        dropped = "; it sees the columns as they are stored, after --columns, --rename and the map"
        columns = f"; the columns are {', '.join(output)}"
        return {
            name: dropped if name in self._context.seen else did_you_mean(name, stored) or columns
            for name in (self._asked.dedupe, self._asked.holdout_by)
            if name and name not in self._found and name not in stored
        }
