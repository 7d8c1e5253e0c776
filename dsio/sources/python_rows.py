"""Rows that Python code gives, as batches of bounded size."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from dsio.errors import Misfit
from dsio.features import foreign
from dsio.features.json_text import is_unicode
from dsio.features.merge import check_column_count
from dsio.features.snapshot import snapshot
from dsio.features.types import Columns
from dsio.sources.batch import BATCH_BYTES, Batch, Fault, Faults
from dsio.sources.context import Context, note_misfits


class RowBuffer:
    """Copies of rows, until they weigh a batch."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.rows: list[dict[str, Any]] = []
        self.faults: Faults = {}
        self._size = 0

    @property
    def is_full(self) -> bool:
        return self._size >= BATCH_BYTES

    def add(self, row: Any) -> None:
        copy = {}
        if not isinstance(row, Mapping) or not all(isinstance(name, str) and is_unicode(name) for name in row):
            self.faults[len(self.rows)] = Fault(
                "not a row", f"a row is a dict with text keys, not this {type(row).__name__}"
            )
            row = {}
        for name, value in row.items():
            if self._context.wants(name):
                try:
                    copy[name], size = snapshot(value, self._context.declared(name))
                    self._size += size
                except Misfit as error:
                    note_misfits(self.faults, {len(self.rows): str(error)}, name)
        self._size += 64
        self.rows.append(copy)

    def columns(self) -> dict[str, list[Any]]:
        names = dict.fromkeys(chain.from_iterable(self.rows))
        check_column_count(len(names))
        return {name: [row.get(name) for row in self.rows] for name in names}


def _origin(name: str) -> Any:
    return lambda row: (name, f"row {row}")


def arrow_batch(context: Context, columns: dict[str, pa.Array], features: Columns, rows: range, name: str) -> Batch:
    faults: Faults = {}
    typed = {
        key: context.from_arrow(key, column, features[key], faults)
        for key, column in columns.items()
        if context.wants(key)
    }
    return context.admit(context.batch(typed, np.asarray(rows, np.int64), _origin(name)), faults)


def table_batches(context: Context, data: pa.Table | pa.RecordBatch, first: int, name: str) -> Iterator[Batch]:
    features = foreign.features_of(data.schema)
    step = max(1, len(data) * BATCH_BYTES // max(1, data.nbytes))
    for start in range(0, max(1, len(data)), step):
        piece = data.slice(start, step)
        yield arrow_batch(
            context,
            foreign.adopt_columns(piece, features),
            features,
            range(first + start, first + start + len(piece)),
            name,
        )


def row_batches(context: Context, items: Iterable[Any], name: str) -> Iterator[Batch]:
    """Each item is a row, or an Arrow table or batch of rows."""
    buffer, count = RowBuffer(context), 0

    def flush() -> Iterator[Batch]:
        nonlocal buffer
        full, buffer = buffer, RowBuffer(context)
        if full.rows:
            columns = {key: context.from_values(key, values, full.faults) for key, values in full.columns().items()}
            yield context.admit(
                context.batch(columns, np.arange(count - len(full.rows), count), _origin(name)), full.faults
            )

    for item in items:
        context.ledger.check_stop()
        if isinstance(item, pa.Table | pa.RecordBatch):
            yield from flush()
            yield from table_batches(context, item, count, name)
            count += len(item)
        else:
            buffer.add(item)
            count += 1
            if buffer.is_full:
                yield from flush()
    yield from flush()
