"""Running the user's `map` function over rows."""

import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from dsio.errors import MediaError, Misfit, StorageError
from dsio.features import types
from dsio.features.decode import MediaAccess, RowDecoder
from dsio.features.encode import encode
from dsio.features.infer import infer
from dsio.features.merge import family
from dsio.features.types import NULL, Array, ClassLabel, Feature, File, Json, List, Tensor, Value
from dsio.sources.batch import Batch, Fault, Faults
from dsio.sources.context import Context
from dsio.sources.python_rows import RowBuffer


def _is_like(found: Feature, old: Feature) -> bool:
    """Whether Python values of this kind are what a column of type `old` gives or takes."""
    match found, old:
        case Value("null"), _:
            return True
        case Value(), Value():
            return family(found.dtype).removeprefix("u") == family(old.dtype).removeprefix("u")
        case Value(), ClassLabel():
            return "int" in found.dtype
        case Value("string" | "binary") | File() | dict(), File():
            return not isinstance(found, File) or isinstance(found, type(old))
        case ((Array() | Tensor()), (Array() | Tensor())):
            return found.dtype == old.dtype
        case List(), List():
            return _is_like(found.feature, old.feature)
        case dict(), dict():
            return found.keys() == old.keys() and all(_is_like(inner, old[name]) for name, inner in found.items())
    return isinstance(old, Json) and not old.only_empty and not types.holds(found, File)


class Mapper:
    def __init__(self, context: Context) -> None:
        self._function, self._context = context.options.map, context
        # The function is a source of its own, which writes into the same output and ledger.
        self._results = replace(
            context, options=replace(context.options, map=None, columns=None, rename={}), features={}
        )

    def _rows(self, batch: Batch) -> Iterator[dict[str, Any] | Fault]:
        decoded = RowDecoder(batch.features, MediaAccess(self._context.files)).by_row(batch.columns)
        for row in range(len(batch)):
            try:
                yield decoded(row)
            except (MediaError, Misfit) as error:
                yield Fault("cannot be decoded", str(error))

    def _call(self, row: dict[str, Any]) -> Any:
        try:
            return self._function(row)
        except StorageError:
            raise
        except Exception as error:
            own_frames = error.__traceback__ and error.__traceback__.tb_next
            shown = "".join(traceback.format_exception(type(error), error, own_frames)).rstrip()
            return Fault(f"map raised {type(error).__name__}", f"the map function failed:\n{shown}\n")

    def __call__(self, batch: Batch) -> Iterator[Batch]:
        ledger = self._context.ledger
        buffer, kept = RowBuffer(self._results), []
        for number, row in enumerate(self._rows(batch)):
            ledger.check_stop()
            result = row if isinstance(row, Fault) else self._call(row)
            if isinstance(result, Fault):
                self._context.reject(batch.slice(number, number + 1), {0: result})
            elif result is None:
                ledger.counts.filtered += 1
            else:
                buffer.add(result)
                kept.append(number)
            if kept and (buffer.is_full or number + 1 == len(batch)):
                yield self._batch_of(buffer, batch, np.array(kept))
                buffer, kept = RowBuffer(self._results), []

    def _batch_of(self, buffer: RowBuffer, batch: Batch, rows: Any) -> Batch:
        columns = {
            name: self._column(name, values, batch.features.get(name, NULL), buffer.faults)
            for name, values in buffer.columns().items()
        }
        mapped = self._results.batch(columns, batch.ids[rows], batch.origin)
        return self._context.reject(
            replace(mapped, groups=None if batch.groups is None else batch.groups[rows]), buffer.faults
        )

    def _column(self, name: str, values: list[Any], old: Feature, faults: Faults) -> pa.Array:
        """A column keeps its type (float32, its labels) as long as the values fit it exactly."""
        if not self._results.declared(name) and _is_like(infer(values, name), old):
            with suppress(Misfit):
                return self._results.from_arrow(name, encode(values, old, rounding=False), old, faults)
        return self._results.from_values(name, values, faults)
