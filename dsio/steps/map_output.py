"""Types the rows that a map returns, and encodes them as batches."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec
import pyarrow as pa

from dsio.batch import Batch, Fault, Faults
from dsio.errors import TypeMismatch
from dsio.schema import annotations, types
from dsio.schema.types import NULL, Columns, Feature, File, Json, List, Value
from dsio.shapes.fields import Table
from dsio.shapes.replaced import with_annotations_checked, with_renamed_picture
from dsio.sources.columns import ColumnBuilder, Pushdown, note_mismatches
from dsio.sources.python_rows import RowBuffer, copy_row
from dsio.steps.annotations.annotate import pictures_of
from dsio.steps.growth import GrowthMonitor
from dsio.steps.interface import StepContext
from dsio.steps.map_results import Result
from dsio.steps.own_paths import with_own_paths
from dsio.values.decode import MediaAccess, RowDecoder
from dsio.values.encode import encode, encode_leniently
from dsio.values.infer import infer, is_like, with_fields_kept
from dsio.values.snapshot import snapshot


class Entry(msgspec.Struct, gc=False):
    """Contains one input row of the map, with its `number` in its batch and the `position` of its sample."""

    batch: Batch
    number: int
    position: int
    row: dict[str, Any]  # empty if the journal has the result
    decoding_seconds: float = 0
    result: Result | None = None

    def redecoded(self, context: StepContext) -> "Entry":
        """Decode the row again, since a failed call may have modified its values."""
        alone = self.batch.slice(self.number, self.number + 1)
        row = RowDecoder(alone.features, MediaAccess(context.files)).only_row(alone.columns)
        return msgspec.structs.replace(self, row=row)


Outcome = list[Any] | Fault  # the rows that one sample became, or the reason why it is bad
Inputs = dict[int, Batch]  # the batches whose rows went into some calls, by `id`, since a batch cannot be hashed


def rejected_row(batch: Batch, number: int, fault: Fault) -> Batch:
    """Return a batch that has only this row, marked as bad."""
    return replace(batch.with_rows([number], {}, {0: fault}), features={})


def _converts_media(feature: Feature) -> bool:
    """Return whether the type contains media with decoding settings, such as a sampling rate."""
    return any(isinstance(leaf, File) and leaf != type(leaf)() for _, leaf in types.leaves(feature))


class MapOutput:
    """Collects the map's rows into batches. All rows of an output batch come from the same input batch.

    Args:
        context: The unit's context.
        pushdown: Has the declared types, and says whether the rows are stored as they are.
        encoded_later: The media types that a later step transcodes.
        annotated: The paths of the annotations that `--features` types, or None to leave shapes unchecked.
    """

    def __init__(
        self,
        context: StepContext,
        pushdown: Pushdown,
        encoded_later: tuple[type[File], ...],
        annotated: frozenset[str] | None,
    ) -> None:
        self._builder = ColumnBuilder(pushdown, output=context.output, seen=context.seen)
        self._progress, self._growth = context.progress, GrowthMonitor(context, encoded_later)
        self._buffer, self._numbers = RowBuffer(), list[int]()
        self._batch: Batch | None = None
        self._copied_from: Batch | None = None
        self._converted: Columns = {}  # the columns of that batch whose media is converted when it is decoded
        self._annotated, self._context = annotated, context
        self._inputs: Inputs = {}  # the batches that the buffered rows may have come from

    def _with_original_files(self, row: Any) -> Any:
        """Restore the original file of media that decoding converted, since its column type converts it again."""
        if not self._converted or not isinstance(row, Mapping):
            return row
        row = dict(row)
        for name in self._converted.keys() & row.keys():
            with suppress(TypeMismatch):  # The buffer hits the same error, and rejects the row.
                row[name] = snapshot(row[name], self._builder.declared(name), self._converted[name])[0]
        return row

    def copied(self, entry: Entry, outcome: Outcome) -> Result:
        """Copy a sample's rows, and encode their media."""
        if isinstance(outcome, Fault):
            return outcome
        if entry.batch is not self._copied_from:
            self._copied_from, features = entry.batch, entry.batch.features
            self._converted = {name: feature for name, feature in features.items() if _converts_media(feature)}
        return [copy_row(self._builder, self._with_original_files(row)) for row in outcome if row is not None]

    def add(self, entry: Entry, result: Result, inputs: Inputs) -> Iterator[Batch]:
        """Add a sample's result. `inputs` are the batches of its call, between which a batched map can move values."""
        if entry.batch is not self._batch:
            yield from self.flush()
            self._batch = entry.batch
        self._progress.done = entry.position + 1
        if isinstance(result, Fault):  # Report it at once, since it may exceed --max-rejected.
            yield rejected_row(entry.batch, entry.number, result)
            return
        self._progress.added += max(0, len(result) - 1)
        for row in result:
            self._buffer.add(row)
            self._numbers.append(entry.number)
            self._inputs |= inputs
            if self._buffer.is_full:
                yield from self.flush()

    def _with_shapes_checked(self, source: Batch, rows: list[int], mapped: Batch, annotated: frozenset[str]) -> Batch:
        """Let shapes follow a picture that the map has renamed, and refuse them if it has resized only the picture."""
        mapped = replace(mapped, features=with_renamed_picture(source.features, mapped.features))
        before = Table({name: column.take(rows) for name, column in source.columns.items()}, source.features)
        self._context.media.set_current_batch(mapped)
        pictures = pictures_of(self._context)
        after = with_annotations_checked(before, Table(mapped.columns, mapped.features), pictures, annotated)
        return replace(mapped, columns=after.columns)

    def flush(self) -> Iterator[Batch]:
        source, rows, faults = self._batch, self._numbers, self._buffer.faults
        if source is None or not rows:
            return
        returned = self._buffer.values()
        columns = {
            name: _encode_column(self._builder, name, values, source.features.get(name, NULL), faults)
            for name, values in returned.items()
        }
        typed = self._builder.batch(columns, source.ids[rows], source.origin, faults)
        mapped = replace(source.with_rows(rows, typed.columns, faults), features=typed.features)
        mapped = with_own_paths(mapped, self._inputs.values(), self._context.media, returned)
        if annotations.contains_annotations(source.features) and self._annotated is not None:
            mapped = self._with_shapes_checked(source, rows, mapped, self._annotated)
        self._growth.observe(source, rows, mapped)
        self._buffer, self._numbers, self._inputs = RowBuffer(), [], {}
        yield mapped


def _with_unsigned(values: list[Any], found: Feature, old: Feature) -> Feature:
    """Restore uint64 where `old` had it and the values fit, since integers from 2**63 on are inferred as JSON."""
    match found, old:
        case Json(), Value("uint64"):
            with suppress(TypeMismatch):
                encode(values, old, rounding=False)
                return old
        case List(), List() if types.contains(found, Json):
            items = [item for value in values for item in value or ()]
            return List(_with_unsigned(items, found.feature, old.feature))
        case dict(), dict() if types.contains(found, Json):
            return {
                name: _with_unsigned([value.get(name) for value in values if value], inner, old.get(name, NULL))
                for name, inner in found.items()
            }
    return found


def _encode_column(builder: ColumnBuilder, name: str, values: list[Any], old: Feature, faults: Faults) -> pa.Array:
    """Encode a column that the map returned, keeping the input column's type `old` wherever the values fit it."""
    if builder.declared(name):
        return builder.from_values(name, values, faults)
    inferred = infer(values, name)
    found = _with_unsigned(values, inferred, old)
    if is_like(found, old):
        with suppress(TypeMismatch):
            return builder.from_arrow(name, encode(values, old, rounding=False), old, faults)
    kept = with_fields_kept(values, found, old)
    if kept == inferred:
        return builder.from_values(name, values, faults)
    column, failures = encode_leniently(values, kept)
    note_mismatches(faults, failures, name)
    return builder.from_arrow(name, column, kept, faults)
