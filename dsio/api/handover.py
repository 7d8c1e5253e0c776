"""Giving rows to Arrow, Hugging Face and Ray Data."""

import importlib
import math
import secrets
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from dsio.errors import OptionError
from dsio.features import types
from dsio.features.decode import MediaAccess
from dsio.features.hf import hf_json, hf_schema
from dsio.run.engines.ray_session import keep_ray_running
from dsio.table.opening import Split
from dsio.table.rows import Rows, even_share

_RAY_BLOCK_BYTES = 64 * 2**20


def optional(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise OptionError(f"this needs {module} ({error}); install dsio with its [{extra}] extra") from None


def _batches(rows: Rows, media: MediaAccess) -> Iterator[pa.RecordBatch]:
    features, schema = rows.features, types.arrow_schema(rows.features)
    for chunk in rows.chunks():
        yield pa.record_batch([media.locate(column, features[name]) for name, column in chunk.items()], schema)


def to_arrow(rows: Rows, media: MediaAccess) -> pa.Table:
    """Its schema carries the features, so that saving the table keeps them."""
    table = pa.Table.from_batches(_batches(rows, media), types.arrow_schema(rows.features))
    return table.replace_schema_metadata(hf_schema(rows.features).metadata)


def to_hf(split: Split, media: MediaAccess) -> Any:
    datasets = optional("datasets", "hf")
    features = datasets.Features.from_dict(hf_json(split.rows.features))
    typed = to_arrow(split.rows, media).cast(features.arrow_schema)
    return datasets.Dataset(
        typed, datasets.DatasetInfo(features=features, **split.info), fingerprint=split.stamp or secrets.token_hex(8)
    )


def _tables(rows: Rows, media: MediaAccess) -> Iterator[pa.Table]:
    yield to_arrow(rows, media).replace_schema_metadata()


def to_ray(rows: Rows, media: MediaAccess) -> Any:
    keep_ray_running()
    data, block = optional("ray.data", "ray-data"), optional("ray.data.block", "ray-data")

    class DsioDatasource(data.Datasource):  # type: ignore[misc, name-defined]
        def estimate_inmemory_data_size(self) -> int:
            return int(len(rows) * rows.row_bytes)

        def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
            count = max(
                1, min(len(rows), max(parallelism, math.ceil(self.estimate_inmemory_data_size() / _RAY_BLOCK_BYTES)))
            )
            shares = [even_share(len(rows), count, index) for index in range(count)]
            return [
                data.ReadTask(
                    partial(_tables, rows.select(slice(share.start, share.stop)), media),
                    block.BlockMetadata(
                        num_rows=len(share),
                        size_bytes=int(len(share) * rows.row_bytes),
                        input_files=None,
                        exec_stats=None,
                    ),
                )
                for share in shares
            ]

    dataset = data.read_datasource(DsioDatasource())
    dataset.context.execution_options.preserve_order = True
    return dataset
