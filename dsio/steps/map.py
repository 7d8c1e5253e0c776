"""Running the user's `map` function over rows."""

import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dsio import limits, user_code
from dsio.errors import MediaError, MissingDecoderError, OptionError, SourceError, StorageError, TypeMismatch
from dsio.features import types
from dsio.features.columnar import Ints
from dsio.features.decode import MediaAccess, RowDecoder
from dsio.features.encode import encode, encode_leniently
from dsio.features.infer import infer
from dsio.features.json_text import is_unicode
from dsio.features.keeping import is_like, with_fields_kept
from dsio.features.snapshot import snapshot
from dsio.features.types import NULL, Columns, Feature, File, Json, List, Value
from dsio.sources.batch import Batch, Fault, Faults
from dsio.sources.columns import ColumnBuilder, Pushdown, note_mismatches
from dsio.sources.python_rows import RowBuffer
from dsio.steps.growth import Growth
from dsio.steps.interface import PendingCall, Step, StepContext
from dsio.storage.parallel import Background

RAISED = "map raised"  # begins the cause of a sample on which the function did
RETURNED = "\0returned"  # an update must tell a key that a row lacks from one that is None
INSIDE = "\x1f"  # follows the key of a dict there, alone and before each of that dict's own keys


class _Entry(NamedTuple):
    """A decoded row, and its place."""

    batch: Batch
    number: int
    row: dict[str, Any]

    def afresh(self, context: StepContext) -> "_Entry":
        """Without what a failed call did to its values."""
        alone = self.batch.slice(self.number, self.number + 1)
        return self._replace(row=RowDecoder(alone.features, MediaAccess(context.files)).only_row(alone.columns))


Outcome = list[Any] | Fault  # of one sample: its rows, or why it is bad
Caller = Callable[[Callable[[Any], Any], Ints, dict[str, Any]], Any]  # takes a function, the rows' ids and its argument


@dataclass
class Map(Step):
    """The function is a source of its own, whose values are typed by `declared` and by the output so far.

    A class is made once for each unit that runs at a time in a process. `encoded_later` are the kinds of media that a
    later step transcodes.
    """

    function: Any
    declared: Columns
    is_last: bool  # no step of the user's follows
    batch_size: int | None = None
    timeout: float | None = None
    cpus: float = 1
    gpus: float = 0
    encoded_later: tuple[type[File], ...] = ()
    why_rows_must_align: str = ""  # set where a batch may not change its length
    is_for_update: bool = False  # it gives one row for each, which says in `RETURNED` which keys it had
    _idle: list[Any] = field(default_factory=list, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": []}

    def fingerprint(self) -> Any:
        return {"map": user_code.identify(self.function).code, "batch_size": self.batch_size}

    @property
    def is_class(self) -> bool:
        return user_code.class_of(self.function) is not None

    @contextmanager
    def _callable(self) -> Iterator[Callable[[Any], Any]]:
        if not self.is_class:
            yield self.function
            return
        instance = None
        with suppress(IndexError):
            instance = self._idle.pop()
        instance = self._made() if instance is None else instance
        try:
            yield instance
        finally:
            self._idle.append(instance)

    def _made(self) -> Any:
        try:
            return self.function()
        except Exception as error:
            raise SourceError(f"the map's class cannot be made:\n{_shown(error)}") from None

    def run(self, batches: Iterator[Batch], context: StepContext, caller: Caller | None = None) -> Iterator[Batch]:
        """Yield the mapped rows. An update may give a `caller`, which then makes each call of the function."""
        pushdown = Pushdown(declared=self.declared, is_stored_as_read=self.is_last)
        output = _Output(
            ColumnBuilder(pushdown, output=context.output, seen=context.seen),
            context,
            Growth(context, self.encoded_later),
        )
        with self._callable() as function:
            waiting: list[_Entry] = []

            def call() -> Iterator[Batch]:
                entries, waiting[:] = list(waiting), []
                for entry, outcome in zip(entries, self._outcomes(function, caller, entries, context), strict=True):
                    yield from output.add(entry, _with_keys(outcome) if self.is_for_update else outcome)

            for batch in batches:
                for number, row in enumerate(_decoded(batch, context)):
                    context.check_stop()
                    if isinstance(row, Fault):
                        yield _bad(batch, number, row)
                        continue
                    waiting.append(_Entry(batch, number, row))
                    if len(waiting) == (self.batch_size or 1):
                        yield from call()
                if context.is_traced:
                    yield from call()
                if not waiting:
                    yield from output.flush()
            yield from call()
            yield from output.flush()

    def _outcomes(
        self, function: Any, caller: Caller | None, entries: list[_Entry], context: StepContext
    ) -> Iterator[Outcome]:
        """A batch that fails is halved until its bad rows are alone."""
        if not entries:
            return
        first = entries[0]
        context.call = PendingCall(time.monotonic(), first.batch.origin, first.batch.ids[first.number])
        call = function
        if caller:
            call = partial(caller, function, np.array([entry.batch.ids[entry.number] for entry in entries]))
        if self.batch_size is None:
            result = self._guarded(lambda: [_rows_of(call(first.row), self.declared, first.batch.features)])
        else:
            why = self.why_rows_must_align
            result = self._guarded(lambda: _shared_out(call(_columns_of(entries)), len(entries), why))
        context.call = None
        if not isinstance(result, Fault):
            yield from result
        elif len(entries) == 1:
            yield result
        else:
            has_bad_row = False
            for half in entries[: len(entries) // 2], entries[len(entries) // 2 :]:
                for outcome in self._outcomes(function, caller, [entry.afresh(context) for entry in half], context):
                    has_bad_row |= isinstance(outcome, Fault)
                    yield outcome
            if not has_bad_row:
                cause = result.reason.strip().rpartition("\n")[2]
                context.warn("halved", f"the map failed on a batch, and worked on its rows in smaller ones: {cause}")

    def _guarded(self, call: Callable[[], list[Outcome]]) -> list[Outcome] | Fault:
        try:
            if self.timeout is None:
                return call()
            running = Background(call)  # a thread cannot be stopped, so one that is late is left to itself
            if wait([running], self.timeout).done:
                return running.result()
            return Fault(f"{RAISED} a time-out", f"the map function took more than {self.timeout:g} s")
        except (StorageError, OptionError, KeyboardInterrupt):
            raise
        except BaseException as error:
            return Fault(f"{RAISED} {type(error).__name__}", f"the map function failed:\n{_shown(error)}\n")


def _shown(error: BaseException) -> str:
    """Its traceback, from where it enters the user's code."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(("dsio.", "concurrent.")):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _rows_of(result: Any, declared: Columns, old: Columns) -> list[Any]:
    """A generator may reuse its row, and may make more frames than fit in memory, so each is copied as it comes."""
    if not isinstance(result, Iterator):
        return [] if result is None else list(result) if isinstance(result, list | tuple) else [result]
    return [
        {name: snapshot(value, declared.get(name), old.get(name))[0] for name, value in row.items()}
        if isinstance(row, Mapping)
        else row
        for row in result
    ]


def _columns_of(entries: list[_Entry]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for entry in (entries[0], entries[-1]) for name in entry.row)
    return {name: [entry.row.get(name) for entry in entries] for name in names}


def _shared_out(result: Any, count: int, why_rows_must_align: str) -> list[Outcome]:
    """The rows of a dict of lists, one for each sample. Where their number differs, the last sample makes up for it."""
    if result is None:
        return [[]] * count
    if not isinstance(result, Mapping) or not all(
        hasattr(it, "__len__") and not isinstance(it, str | bytes | Mapping) for it in result.values()
    ):
        raise OptionError("with --batch-size, the map must return a dict of lists")
    if len(set(lengths := list(map(len, result.values())))) > 1:
        raise ValueError(f"its lists differ in length: {dict(zip(result, lengths, strict=True))}")
    rows = [dict(zip(result, values, strict=True)) for values in zip(*result.values(), strict=True)]
    if why_rows_must_align and rows and len(rows) != count:
        raise OptionError(f"the map gave {len(rows):,} rows for a batch of {count:,}, and {why_rows_must_align}")
    return [*(rows[number : number + 1] for number in range(count - 1)), rows[count - 1 :]]


def _with_keys(outcome: Outcome) -> Outcome:
    if isinstance(outcome, Fault):
        return outcome
    if len(outcome) > 1:
        raise OptionError("the map of an update gives one row for each; to add rows, use dsio convert with --map")
    return [{**row, RETURNED: "\0".join(_keys_in(row))} if isinstance(row, Mapping) else row for row in outcome]


def _keys_in(row: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[str]:
    """Yield the keys of a row, and those of the dicts in it as `INSIDE` describes."""
    for name, value in row.items():
        if is_unicode(key := f"{prefix}{name}"):
            yield key
            if isinstance(value, Mapping) and depth < limits.NESTING:
                yield key + INSIDE
                yield from _keys_in(value, key + INSIDE, depth + 1)


def _bad(batch: Batch, number: int, fault: Fault) -> Batch:
    return replace(batch.with_rows([number], {}, {0: fault}), features={})


def _converts_media(feature: Feature) -> bool:
    return any(isinstance(leaf, File) and leaf != type(leaf)() for _, leaf in types.leaves(feature))


class _Output:
    """Gathers the map's rows into batches, each from one batch of the source."""

    def __init__(self, builder: ColumnBuilder, context: StepContext, growth: Growth) -> None:
        self._builder, self._context, self._growth = builder, context, growth
        self._buffer, self._numbers = RowBuffer(builder), list[int]()
        self._batch: Batch | None = None
        self._converted: Columns = {}

    def _with_own_files(self, row: Any) -> Any:
        """Media that was converted on reading can keep its file, since its column goes on converting it."""
        if not self._converted or not isinstance(row, Mapping):
            return row
        row = dict(row)
        for name in self._converted.keys() & row.keys():
            with suppress(TypeMismatch):  # the buffer meets it again, and makes a bad sample of the row
                row[name] = snapshot(row[name], self._builder.declared(name), self._converted[name])[0]
        return row

    def add(self, entry: _Entry, outcome: Outcome) -> Iterator[Batch]:
        if entry.batch is not self._batch:
            yield from self.flush()
            self._batch = entry.batch
            self._converted = {name: it for name, it in entry.batch.features.items() if _converts_media(it)}
        if entry.batch.positions is not None:
            self._context.reached = int(entry.batch.positions[entry.number]) + 1
        if isinstance(outcome, Fault):  # at once, since it may be one too many
            yield _bad(entry.batch, entry.number, outcome)
            return
        for count, row in enumerate(row for row in outcome if row is not None):
            self._context.added += count > 0
            self._buffer.add(self._with_own_files(row))
            self._numbers.append(entry.number)
            if self._buffer.is_full:
                yield from self.flush()

    def flush(self) -> Iterator[Batch]:
        if self._batch is not None and self._numbers:
            mapped = _batch_of(self._builder, self._buffer, self._batch, self._numbers)
            self._growth.note(self._batch, self._numbers, mapped)
            self._buffer, self._numbers = RowBuffer(self._builder), []
            yield mapped


def _decoded(batch: Batch, context: StepContext) -> Iterator[dict[str, Any] | Fault]:
    decoded = RowDecoder(batch.features, MediaAccess(context.files)).by_row(batch.columns)
    for row in range(len(batch)):
        try:
            yield decoded(row)
        except MissingDecoderError:
            raise
        except (MediaError, TypeMismatch) as error:
            yield Fault("cannot be decoded", str(error))


def _batch_of(builder: ColumnBuilder, buffer: RowBuffer, batch: Batch, rows: list[int]) -> Batch:
    columns = {
        name: _column(builder, name, values, batch.features.get(name, NULL), buffer.faults)
        for name, values in buffer.values().items()
    }
    mapped = builder.batch(columns, batch.ids[rows], batch.origin, buffer.faults)
    return replace(batch.with_rows(rows, mapped.columns, mapped.faults), features=mapped.features)


def _with_unsigned(values: list[Any], found: Feature, old: Feature) -> Feature:
    """Return the inferred type with uint64 where the column had that. Integers from 2**63 on are inferred as JSON."""
    match found, old:
        case Json(), Value("uint64"):
            with suppress(TypeMismatch):
                encode(values, old, rounding=False)
                return old
        case List(), List() if types.holds(found, Json):
            items = [item for value in values for item in value or ()]
            return List(_with_unsigned(items, found.feature, old.feature))
        case dict(), dict() if types.holds(found, Json):
            return {
                name: _with_unsigned([value.get(name) for value in values if value], inner, old.get(name, NULL))
                for name, inner in found.items()
            }
    return found


def _column(builder: ColumnBuilder, name: str, values: list[Any], old: Feature, faults: Faults) -> pa.Array:
    """`old` is the type that the map was given under this name."""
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
