"""Wraps each kind of data that `save_to_disk` accepts in a `SplitData`, which a job can read."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dsio.api.datasets.building import split_of_table
from dsio.api.datasets.iterable import IterableDataset
from dsio.batch import Batch, spans
from dsio.errors import DsioError, OptionError
from dsio.runtime.engines import ray_private, ray_session
from dsio.schema import foreign, schema
from dsio.schema.types import Columns
from dsio.sources.interface import PlanRequest, ReadContext
from dsio.sources.python.data import DataSlice, DataUnit, Generate, Generated, Items, SplitData
from dsio.sources.python.loaded import Loaded
from dsio.sources.python_rows import arrow_batch, row_batches
from dsio.storage import Folder
from dsio.table import layout
from dsio.table.opening import Split, kept_info, open_dataset
from dsio.table.scans.memory import MemoryShards
from dsio.table.scans.rows import Rows, row_count
from dsio.table.snapshot import Snapshot

_HF_BATCH_ROWS = 256


class _StreamData(SplitData):
    one_pass = True

    def __init__(self, stream: IterableDataset) -> None:
        super().__init__()
        self._stream, self.stored = stream, stream._stored

    def batches(self, reading: ReadContext, piece: DataUnit) -> Iterator[Batch]:
        media, start = self._stream._media, 0
        reading.files.options = reading.files.options or media.storage.options
        for arrays, features in self._stream._chunks:
            located = {name: media.locate(column, features[name]) for name, column in arrays.items()}
            stop = start + row_count(located)
            yield arrow_batch(reading.columns, located, features, range(start, stop), piece.origin(self.name))
            start = stop


class _RayBlocks(SplitData):
    """Reads a Ray dataset. Workers fetch its blocks directly, so no block passes through the driver."""

    name = "the Ray dataset"

    def __init__(self, dataset: Any) -> None:
        super().__init__()
        ray_session.keep_ray_running()
        blocks = ray_private.blocks_in_order(dataset)
        self._blocks, self._sizes = [block for block, _ in blocks], [size for _, size in blocks]

    def pieces(self, request: PlanRequest) -> Iterable[DataSlice]:
        if request.reading.columns.pushdown.keep_together:
            return [DataSlice(self.stamp, 0, len(self._blocks), sum(self._sizes))]
        runs = spans(np.array(self._sizes), request.splitter.set_target(sum(self._sizes)))
        return [DataSlice(self.stamp, start, stop, sum(self._sizes[start:stop])) for start, stop in runs]

    def batches(self, reading: ReadContext, piece: DataUnit) -> Iterator[Batch]:
        import ray
        from ray.data.block import BlockAccessor

        blocks = self._blocks[piece.start : piece.stop]
        tables = (BlockAccessor.for_block(ray.get(block)).to_arrow() for block in blocks)
        origin = piece.origin(f"block {piece.start} of {self.name}", str(piece.start))
        return row_batches(reading.columns, tables, origin, reading.notes.check_stop)


class _HfShards(MemoryShards):
    """Wraps a Hugging Face table, and pickles it instead of its data: a memory-mapped table pickles only its paths."""

    def __init__(self, table: Any, features: Columns) -> None:
        super().__init__(table.table, features)
        self._hf_table = table

    def __reduce__(self) -> tuple[Any, ...]:
        return _HfShards, (self._hf_table, self.features)


def _from_hf(dataset: Any) -> SplitData:
    if not hasattr(dataset, "_fingerprint"):  # an IterableDataset
        if not dataset.features:
            return Items(dataset)
        tables = dataset.with_format("arrow").iter(_HF_BATCH_ROWS)
        metadata = dataset.features.arrow_schema.metadata
        return Items(table.replace_schema_metadata(metadata) for table in tables)
    described = schema.of_existing_data(dataset.features.to_dict())
    rows = Rows.all(_HfShards(dataset.data, foreign.features_of(dataset.data.schema, described)))
    if dataset._indices is not None:
        rows = rows.select(dataset._indices.column(0).to_numpy().astype(np.int64))
    return Loaded(Split(rows, dataset._fingerprint), _underlying_split(dataset))


def _underlying_split(dataset: Any) -> Split | None:
    """Return the dsio split whose shards a Hugging Face dataset has memory-mapped, if there is one."""
    shard = Path(next((file["filename"] for file in dataset.cache_files), ""))
    for parent in shard.parents[:2] if layout.is_shard(shard.name) else ():
        with suppress(DsioError):
            opened = open_dataset(Folder.at(parent))
            if opened.snapshot:
                split = opened.splits.get(shard.parent.name) if opened.is_dict else next(iter(opened.splits.values()))
                return split and _with_mapped_version(split, opened.snapshot, dataset)
    return None


def _with_mapped_version(split: Split, newest: Snapshot, dataset: Any) -> Split:
    """Return the split, setting its version to 0 (unknown) unless Hugging Face's rows are the newest version's."""
    mapped = {name for file in dataset.cache_files if layout.is_shard(name := Path(file["filename"]).name)}
    stored = {Path(fragment.shard.name).name for fragment in newest.fragments(split.name)}
    return split if mapped == stored and not newest.version.metadata.sidecar_columns else replace(split, version=0)


def libraries_of(data: Any) -> set[str]:
    """Return the top-level packages of the object's class and its bases, to detect a type without importing it."""
    return {kind.__module__.partition(".")[0] for kind in type(data).__mro__}


def _split_of(data: Any) -> Split | None:
    """Return a dsio `Dataset`'s split, or None for other data. Importing `Dataset` here would be circular."""
    split = getattr(data, "_split", None) if "dsio" in libraries_of(data) else None
    return split if isinstance(split, Split) else None


def as_split_data(data: Any) -> SplitData:
    """Wrap rows, a table or a dataset as the input of a save. Raise `OptionError` for text, a dict or a scalar."""
    if split := _split_of(data):
        return Loaded(split)
    if isinstance(data, IterableDataset):
        return _StreamData(data)
    if isinstance(data, Generate):
        return Generated(data)
    if "datasets" in libraries_of(data):
        return _from_hf(data)
    if "ray" in libraries_of(data) and ray_private.is_dataset(data):
        return _RayBlocks(data)
    if isinstance(data, pa.RecordBatchReader):
        return Items(chain([pa.Table.from_batches([], data.schema)], data))
    if isinstance(data, pa.Table | pa.RecordBatch) or hasattr(data, "__arrow_c_stream__"):
        table = pa.table(data)
        return Loaded(split_of_table(table, foreign.features_of(table.schema)))
    if isinstance(data, str | bytes | os.PathLike | Mapping) or not isinstance(data, Iterable):
        raise OptionError(
            f"cannot save a {type(data).__name__}: give rows, a table, a dataset, dsio.generate(…), "
            "or a dict of these by split"
        )
    return Items(data)


def info_of(data: Any) -> dict[str, Any]:
    """Return the description, licence and similar fields of a dsio or Hugging Face dataset, or {} for other data."""
    return kept_info(vars(data.info)) if _split_of(data) or "datasets" in libraries_of(data) else {}
