"""Whatever `save_to_disk` is given, as one split's data."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from dsio.api.building import split_of_table
from dsio.api.dataset import Dataset
from dsio.api.iterable import IterableDataset
from dsio.errors import OptionError
from dsio.features import foreign, schema
from dsio.features.types import Columns
from dsio.reader.memory import MemoryShards
from dsio.reader.opening import Split, kept_info
from dsio.reader.rows import Rows
from dsio.reader.shard import row_count
from dsio.sources.batch import Batch, spans
from dsio.sources.context import Context
from dsio.sources.in_memory import Data, Generate, Generated, Items, Loaded, Piece
from dsio.sources.plan import unit_target
from dsio.sources.python_rows import arrow_batch, row_batches

_HF_ROWS_A_BATCH = 256


class _Streamed(Data):
    one_pass = True

    def __init__(self, stream: IterableDataset) -> None:
        super().__init__()
        self._stream = stream

    def batches(self, context: Context, start: int, stop: int) -> Iterator[Batch]:
        context.files.options = context.files.options or self._stream._media.storage.options
        for arrays, features in self._stream._chunks:
            located = {name: self._stream._media.locate(column, features[name]) for name, column in arrays.items()}
            rows = range(start, start := start + row_count(located))
            yield arrow_batch(context, located, features, rows, self.name)


class _RayBlocks(Data):
    """Each block is read where a worker fetches it, so none passes through the driver."""

    name = "the Ray dataset"

    def __init__(self, dataset: Any) -> None:
        from dsio.pipeline.engines.ray_session import keep_ray_running

        super().__init__()
        keep_ray_running()
        ordered = type(dataset).copy(dataset, _deep_copy=True)
        ordered.context.execution_options.preserve_order = True
        bundles = list(ordered.iter_internal_ref_bundles())
        self._blocks = [block for bundle in bundles for block in bundle.block_refs]
        self._sizes = [about.size_bytes for bundle in bundles for about in bundle.metadata]

    def pieces(self, context: Context) -> Iterable[Piece]:
        if context.options.keep_together:
            return [(self.stamp, 0, len(self._blocks), sum(self._sizes))]
        target = unit_target(sum(self._sizes), context.options.shard_size)
        return [
            (self.stamp, start, stop, sum(self._sizes[start:stop]))
            for start, stop in spans(np.array(self._sizes), target)
        ]

    def batches(self, context: Context, start: int, stop: int) -> Iterator[Batch]:
        import ray
        from ray.data.block import BlockAccessor

        tables = (BlockAccessor.for_block(ray.get(block)).to_arrow() for block in self._blocks[start:stop])
        return row_batches(context, tables, f"block {start} of {self.name}")


class _HfShards(MemoryShards):
    """Pickled as Hugging Face's own table, which is only a list of paths where it maps files."""

    def __init__(self, table: Any, features: Columns) -> None:
        super().__init__(table.table, features)
        self._hf_table = table

    def __reduce__(self) -> tuple[Any, ...]:
        return _HfShards, (self._hf_table, self.features)


def _from_hf(dataset: Any) -> Data:
    if not hasattr(dataset, "_fingerprint"):  # an IterableDataset
        if not dataset.features:
            return Items(dataset)
        notes = dataset.features.arrow_schema.metadata
        return Items(
            table.replace_schema_metadata(notes) for table in dataset.with_format("arrow").iter(_HF_ROWS_A_BATCH)
        )
    rows = Rows.all(
        _HfShards(dataset.data, foreign.features_of(dataset.data.schema, schema.Features(dataset.features)))
    )
    if dataset._indices is not None:
        rows = rows.select(dataset._indices.column(0).to_numpy().astype(np.int64))
    return Loaded(Split(rows, dataset._fingerprint))


def _library_of(data: Any) -> set[str]:
    return {kind.__module__.partition(".")[0] for kind in type(data).__mro__}


def as_data(data: Any) -> Data:
    if isinstance(data, Dataset):
        return Loaded(data._split)
    if isinstance(data, IterableDataset):
        return _Streamed(data)
    if isinstance(data, Generate):
        return Generated(data)
    if "datasets" in _library_of(data):
        return _from_hf(data)
    if "ray" in _library_of(data) and hasattr(data, "iter_internal_ref_bundles"):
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
    return kept_info(vars(data.info)) if isinstance(data, Dataset) or "datasets" in _library_of(data) else {}
