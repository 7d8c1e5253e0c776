"""The source of `save_to_disk`: rows that Python holds, loads or makes."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from dsio.errors import OptionError
from dsio.features.columnar import Mask
from dsio.features.decode import MediaAccess
from dsio.reader.opening import Split
from dsio.reader.shard import row_count
from dsio.sources.batch import Batch
from dsio.sources.context import Context
from dsio.sources.files import SourceFiles
from dsio.sources.functions import value_identity
from dsio.sources.groups import GroupNumbers
from dsio.sources.plan import Input, Plan, Tick, Unit, unit_target
from dsio.sources.python_rows import arrow_batch, row_batches
from dsio.store.records import digest

Piece = tuple[str, int, int, int]  # the input that it belongs to, its start, its stop, its weight


class Data:
    """One split's rows. It reaches each worker once; units only say which piece is theirs."""

    name = "the given data"
    one_pass = False

    def __init__(self, stamp: str | None = None) -> None:
        self.stamp = stamp or secrets.token_hex(8)  # without one it is new data each time

    def inputs(self) -> list[str]:
        return [self.stamp]

    def pieces(self, context: Context) -> Iterable[Piece]:
        return [(self.stamp, 0, 0, 0)]

    def batches(self, context: Context, start: int, stop: int) -> Iterator[Batch]:
        raise NotImplementedError


class Items(Data):
    """A list or an iterator, of rows or of Arrow batches."""

    def __init__(self, items: Iterable[Any]) -> None:
        super().__init__()
        self._items = items
        self.one_pass = not isinstance(items, list | tuple)

    def batches(self, context: Context, start: int, stop: int) -> Iterator[Batch]:
        return row_batches(context, self._items, self.name)


def even_pieces(
    stamp: str, count: int, row_bytes: float, context: Context, may_start: Mask | None = None
) -> Iterator[Piece]:
    step = max(1, int(unit_target(count * row_bytes, context.options.shard_size) / row_bytes))
    cuts = np.arange(0, max(1, count), step)
    if may_start is not None:
        allowed = np.append(np.flatnonzero(may_start), count)
        cuts = np.unique(allowed[np.searchsorted(allowed, cuts)])
    bounds = [*(cut for cut in cuts.tolist() if cut < count or not cut), count]
    return ((stamp, start, stop, int((stop - start) * row_bytes)) for start, stop in pairwise(bounds))


class Loaded(Data):
    """A dsio dataset or an Arrow table."""

    def __init__(self, split: Split) -> None:
        super().__init__(split.stamp)
        self._split = split
        self.name = f"the dataset {split.folder}" if split.folder else Data.name

    def pieces(self, context: Context) -> Iterable[Piece]:
        rows, column, starts = self._split.rows, context.options.keep_together, None
        if column in rows.names and len(rows):
            groups = GroupNumbers()
            starts = np.concatenate([groups.starts(chunk[column]) for chunk in rows.with_columns([column]).chunks()])
        return even_pieces(self.stamp, len(rows), rows.row_bytes, context, starts)

    def batches(self, context: Context, start: int, stop: int) -> Iterator[Batch]:
        rows, folder = self._split.rows.select(slice(start, stop)), self._split.folder
        rows = rows.with_columns([name for name in rows.names if context.wants(name)] or rows.names[:1])
        if folder and not context.options.source_options:
            context.files = SourceFiles(folder.storage.options)  # its copied media lies with it
        media, features = MediaAccess(context.files, folder), rows.features
        for chunk in rows.chunks() if len(rows) else [rows.no_rows()]:
            count = row_count(chunk)
            located = {name: media.locate(column, features[name]) for name, column in chunk.items()}
            yield arrow_batch(context, located, features, range(start, start + count), self.name)
            start += count


@dataclass(frozen=True)
class Generate:
    """Rows that `function(shard)` yields, for each shard, on the workers."""

    function: Callable[[Any], Iterable[Any]]
    shards: list[Any]


class Generated(Data):
    def __init__(self, recipe: Generate) -> None:
        super().__init__(digest(value_identity(recipe.function)))
        self.function, self._shards = recipe.function, recipe.shards
        self.name = f"the function {getattr(recipe.function, '__name__', type(recipe.function).__name__)}"
        self._inputs = [f"{self.stamp}/{digest(value_identity(shard))}" for shard in self._shards]

    def inputs(self) -> list[str]:
        return self._inputs

    def pieces(self, context: Context) -> Iterable[Piece]:
        return ((name, number, number + 1, 0) for number, name in enumerate(self.inputs()))

    def batches(self, context: Context, start: int, stop: int) -> Iterator[Batch]:
        shard = self._shards[start]
        return row_batches(context, self.function(shard), f"shard {shard!r:.80} of {self.name}")


class DataUnit(Unit, frozen=True, gc=False):
    input: str
    start: int
    stop: int

    def batches(self, context: Context) -> Iterator[Batch]:
        data: Data = context.shared[self.split]
        return data.batches(context, self.start, self.stop)


class DataSource:
    def __init__(self, splits: dict[str, Data], is_dict: bool, info: dict[str, Any]) -> None:
        if not splits:
            raise OptionError("there is nothing to save: the dict has no splits")
        self._splits, self.is_dict, self.info = splits, is_dict, info
        self.names = list(dict.fromkeys(data.name for data in splits.values()))
        self.identity = [is_dict, {split: data.stamp for split, data in splits.items()}]
        self.one_pass = any(data.one_pass for data in splits.values())
        self.functions = [data.function for data in splits.values() if isinstance(data, Generated)]

    def discover(self, output: str | None, tick: Tick) -> dict[str, Input]:
        return {
            f"{split}:{name}": (f"{split}:{name}", 0, "")
            for split, data in self._splits.items()
            for name in data.inputs()
        }

    def landmarks(self) -> list[Input]:
        return []

    def plan(self, context: Context, skip: set[str], local_output: bool, tick: Tick) -> Plan:
        units = [
            DataUnit(split, weight, name, start, stop)
            for split, data in self._splits.items()
            for name, start, stop, weight in data.pieces(context)
            if f"{split}:{name}" not in skip
        ]
        inputs = [found for name, found in self.discover(None, tick).items() if name not in skip]
        return Plan(list(self._splits), [*units], inputs, shared=dict(self._splits))
