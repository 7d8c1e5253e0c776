"""Running the user's `map` function over rows."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from dsio import user_code
from dsio.errors import MediaError, Misfit, MissingDecoderError, StorageError
from dsio.features import types
from dsio.features.decode import MediaAccess, RowDecoder
from dsio.features.encode import encode
from dsio.features.infer import infer
from dsio.features.merge import family
from dsio.features.types import NULL, Array, ClassLabel, Columns, Feature, File, Json, List, Tensor, Value
from dsio.sources.batch import Batch, Fault, Faults
from dsio.sources.columns import ColumnBuilder, Offer
from dsio.sources.python_rows import RowBuffer
from dsio.steps.interface import Call, Scope, Step

RAISED = "map raised"  # begins the cause of a sample on which the function did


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


@dataclass
class Map(Step):
    """The function is a source of its own, whose values are typed by `declared` and by the output so far."""

    function: Callable[[dict[str, Any]], Any]
    declared: Columns
    is_last: bool  # no step of the user's follows

    def fingerprint(self) -> Any:
        return {"map": user_code.identify(self.function).code}

    def run(self, batches: Iterator[Batch], scope: Scope) -> Iterator[Batch]:
        offer = Offer(declared=self.declared, is_stored_as_read=self.is_last)
        builder = ColumnBuilder(offer, output=scope.output, seen=scope.seen)
        for batch in batches:
            buffer, kept = RowBuffer(builder), []
            for number, row in enumerate(_decoded(batch, scope)):
                scope.check_stop()
                scope.call = Call(time.monotonic(), batch.origin, batch.ids[number])
                result = row if isinstance(row, Fault) else self._call(row)
                scope.call = None
                if isinstance(result, Fault):  # at once, since it may be one too many
                    yield replace(batch.with_rows([number], {}, {0: result}), features={})
                elif result is not None:
                    buffer.add(result)
                    kept.append(number)
                if kept and (buffer.is_full or number + 1 == len(batch)):
                    yield _batch_of(builder, buffer, batch, kept)
                    buffer, kept = RowBuffer(builder), []

    def _call(self, row: dict[str, Any]) -> Any:
        try:
            return self.function(row)
        except (StorageError, KeyboardInterrupt):
            raise
        except BaseException as error:
            own_frames = error.__traceback__ and error.__traceback__.tb_next
            shown = "".join(traceback.format_exception(type(error), error, own_frames)).rstrip()
            return Fault(f"{RAISED} {type(error).__name__}", f"the map function failed:\n{shown}\n")


def _decoded(batch: Batch, scope: Scope) -> Iterator[dict[str, Any] | Fault]:
    decoded = RowDecoder(batch.features, MediaAccess(scope.files)).by_row(batch.columns)
    for row in range(len(batch)):
        try:
            yield decoded(row)
        except MissingDecoderError:
            raise
        except (MediaError, Misfit) as error:
            yield Fault("cannot be decoded", str(error))


def _batch_of(builder: ColumnBuilder, buffer: RowBuffer, batch: Batch, rows: list[int]) -> Batch:
    columns = {
        name: _column(builder, name, values, batch.features.get(name, NULL), buffer.faults)
        for name, values in buffer.values().items()
    }
    mapped = builder.batch(columns, batch.ids[rows], batch.origin, buffer.faults)
    return replace(batch.with_rows(rows, mapped.columns, mapped.faults), features=mapped.features)


def _column(builder: ColumnBuilder, name: str, values: list[Any], old: Feature, faults: Faults) -> pa.Array:
    """A column keeps its type (float32, its labels) as long as the values fit it exactly."""
    if not builder.declared(name) and _is_like(infer(values, name), old):
        with suppress(Misfit):
            return builder.from_arrow(name, encode(values, old, rounding=False), old, faults)
    return builder.from_values(name, values, faults)
