"""Runs the user's `map` function on decoded rows."""

import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from dsio import limits, user_code
from dsio.batch import Batch, Fault, Faults
from dsio.errors import OptionError, SourceError, StorageError
from dsio.options.credentials import without_secrets
from dsio.schema.columnar import Ints, to_mask
from dsio.schema.json_text import is_unicode
from dsio.schema.types import Columns, File
from dsio.sources.columns import Pushdown
from dsio.steps.interface import PendingCall, Step, StepContext, Traits, journal_of
from dsio.steps.map_output import Entry, Inputs, MapOutput, Outcome, rejected_row
from dsio.steps.map_results import RAISED, has_saved_results, note_call, saved_result
from dsio.steps.media import media_in, or_fault
from dsio.steps.own_paths import with_data_strings
from dsio.steps.place_segments import split_segments
from dsio.steps.remembered import repeat_call_warnings, warn_of_call
from dsio.storage import urls
from dsio.storage.parallel import Background
from dsio.values.decode import MediaAccess, RowDecoder
from dsio.values.snapshot import snapshot

RETURNED = "\0returned"  # a hidden column of each row's keys, by which an update detects missing keys
INSIDE = "\x1f"  # in that column, `key + INSIDE` marks a dict, and is the prefix of the dict's own keys


Caller = Callable[[Callable[[Any], Any], Ints, dict[str, Any]], Any]  # takes the function, row ids and the argument


@dataclass
class Map(Step):
    """Calls a function on each row or batch, and types its results by `declared` and by the output schema so far.

    A class is instantiated once for each unit that runs concurrently in a process, and its instances are reused.
    """

    function: Any
    declared: Columns
    is_last: bool  # no other transform follows, so the results are stored as they are
    batch_size: int | None = None
    timeout: float | None = None
    cpus: float = 1
    gpus: float = 0
    encoded_later: tuple[type[File], ...] = ()  # the media types that a later step transcodes
    why_rows_must_align: str = ""  # if set, a batch must keep its length, and the error gives this reason
    is_for_update: bool = False  # each row must map to one row, which gets the column `RETURNED`
    annotated: frozenset[str] = frozenset()  # the paths of the annotations that `--features` types
    _idle: list[Any] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        self.traits = Traits(
            opens_media=True,
            changes_media=True,
            is_gil_bound=True,
            may_add_rows=True,
            needs_actor=user_code.class_of(self.function) is not None,
            needs_ray=(self.cpus, self.gpus) != (1, 0),
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": []}

    def fingerprint(self) -> Any:
        return {"map": user_code.identify(self.function).code, "batch_size": self.batch_size}

    def setup(self) -> None:
        """Make the first instance of a class. The engines give a setup more time than a silent task."""
        with self._callable():
            pass

    @contextmanager
    def _callable(self) -> Iterator[Callable[[Any], Any]]:
        """Yield the function, or an instance of the class that no other unit is using."""
        if user_code.class_of(self.function) is None:
            yield self.function
            return
        try:
            instance = self._idle.pop()
        except IndexError:
            instance = None
        try:
            instance = self.function() if instance is None else instance
        except Exception as error:
            raise SourceError(f"the map's class cannot be made:\n{_user_traceback(error, self.function)}") from None
        try:
            yield instance
        finally:
            self._idle.append(instance)

    def run(self, batches: Iterator[Batch], context: StepContext, caller: Caller | None = None) -> Iterator[Batch]:
        """Yield the mapped rows. An update may pass a `caller`, which wraps each call of the function."""
        pushdown = Pushdown(declared=self.declared, is_stored_as_read=self.is_last)
        output = MapOutput(context, pushdown, self.encoded_later, None if self.is_for_update else self.annotated)
        with self._callable() as function:
            journal, waiting = journal_of(context), deque[Entry]()
            taken = 0  # Bad rows count too, so that a sample's place in the unit alone decides which call gets it.

            def call() -> Iterator[Batch]:
                """Call the function on the waiting rows that have no result yet, and pass all results on in order."""
                nonlocal taken
                new, start, taken = [entry for entry in waiting if entry.result is None], 0, 0
                inputs, began = {id(entry.batch): entry.batch for entry in waiting}, time.perf_counter()
                for outcomes in self._outcomes(function, caller, new, context):
                    called = new[start : (start := start + len(outcomes))]
                    self._set_results(called, outcomes, inputs, began, output, context)
                    while waiting and (result := waiting[0].result) is not None:
                        yield from output.add(waiting.popleft(), result, inputs)
                    began = time.perf_counter()
                while waiting and (result := waiting[0].result) is not None:
                    yield from output.add(waiting.popleft(), result, inputs)
                if journal.is_slow:
                    journal.between_calls()

            for batch in batches:
                for number, entry in enumerate(_entries(batch, context)):
                    context.check_stop()
                    if isinstance(entry, Fault):
                        yield rejected_row(batch, number, entry)
                    else:
                        waiting.append(entry)
                    if (taken := taken + 1) == (self.batch_size or 1):
                        yield from call()
                if context.is_traced:
                    yield from call()
                if not waiting:
                    yield from output.flush()
            yield from call()
            yield from output.flush()
        repeat_call_warnings(context)

    def _set_results(
        self,
        entries: list[Entry],
        outcomes: list[Outcome],
        inputs: Inputs,
        began: float,
        output: MapOutput,
        context: StepContext,
    ) -> None:
        """Copy the outcomes of a call that `began` at this time into its entries, and tell the journal of the call."""
        seconds = -began
        for entry, outcome in zip(entries, outcomes, strict=True):
            entry.result = output.copied(entry, _with_keys(outcome) if self.is_for_update else outcome)
            seconds += entry.decoding_seconds
        seconds += time.perf_counter()
        if not journal_of(context).dismiss(seconds, len(entries)):
            results = {entry.position: entry.result or [] for entry in entries}
            note_call(context, results, seconds, inputs.values() if len(entries) > 1 else ())

    def _outcomes(
        self, function: Any, caller: Caller | None, entries: list[Entry], context: StepContext
    ) -> Iterator[list[Outcome]]:
        """Call the function, and yield the outcomes of each call. Bisect a failed batch to isolate its bad rows."""
        if not entries:
            return
        first = entries[0]
        context.progress.call = PendingCall(time.monotonic(), first.batch.origin, first.batch.ids[first.number])
        call = function
        if caller:
            call = partial(caller, function, np.array([entry.batch.ids[entry.number] for entry in entries]))
        if self.batch_size is None:
            result = self._call_safely(lambda: [_rows_of(call(first.row), self.declared, first.batch.features)])
        else:
            why = self.why_rows_must_align
            result = self._call_safely(lambda: _split_by_sample(call(_columns_of(entries)), len(entries), why))
        context.progress.call = None
        if not isinstance(result, Fault):
            yield result
        elif len(entries) == 1:
            yield [result]
        else:
            has_bad_row = False
            for half in entries[: len(entries) // 2], entries[len(entries) // 2 :]:
                for outcomes in self._outcomes(function, caller, [entry.redecoded(context) for entry in half], context):
                    has_bad_row |= isinstance(outcomes[0], Fault)
                    yield outcomes
            if not has_bad_row:
                cause = result.reason.strip().rpartition("\n")[2]
                message = f"the map failed on a batch, and worked on its rows in smaller ones: {cause}"
                warn_of_call(context, "halved", message)

    def _call_safely(self, call: Callable[[], list[Outcome]]) -> list[Outcome] | Fault:
        """Make the call, and return a `Fault` if user code raises or times out."""
        try:
            if self.timeout is None:
                return call()
            running = Background(call)  # A thread cannot be killed, so a call that times out is abandoned.
            if wait([running], self.timeout).done:
                return running.result()
            return Fault(f"{RAISED} a time-out", f"the map function took more than {self.timeout:g} s")
        except (StorageError, OptionError, KeyboardInterrupt):
            raise
        except BaseException as error:
            return Fault(
                f"{RAISED} {type(error).__name__}",
                f"the map function failed:\n{_user_traceback(error, self.function)}\n",
            )


def _untrusted_media(batch: Batch, media: MediaAccess, context: StepContext) -> Faults:
    """Return a fault for each row whose decoding would open a path that the source may not name.

    Media that is not decoded reaches the map as its path, which the map may replace.
    """
    faults: Faults = {}
    context.media.set_current_batch(batch)
    for name, column, kind, rows in media_in(batch):
        if media.decodes(kind) and column.field("bytes").null_count:
            data, paths = split_segments(column, kind)[0].flatten()
            for row, path, has_bytes in zip(rows.tolist(), paths.to_pylist(), to_mask(data.is_valid()), strict=True):
                if path is not None and not has_bytes and not context.may_open(path):
                    faults.setdefault(row, context.media.refusal(name, path))
    return faults


def _entries(batch: Batch, context: StepContext) -> Iterator[Entry | Fault]:
    """Yield each row with its saved result, or else decoded. Yield a `Fault` for a row that cannot be decoded."""
    media, batch, saved_strings = MediaAccess(context.files), with_data_strings(batch), set[str]()
    batch = replace(batch, data_strings=(*batch.data_strings, saved_strings))
    decode, untrusted = RowDecoder(batch.features, media).by_row(batch.columns), _untrusted_media(batch, media, context)
    positions = [-1] * len(batch) if batch.positions is None else batch.positions.tolist()
    has_saved = has_saved_results(context)
    for number, position in enumerate(positions):
        if has_saved and (saved := saved_result(context, position)) is not None:
            saved_strings.update(saved.passed_on)
            yield Entry(batch, number, position, {}, result=saved.result)
            continue
        began = time.perf_counter()
        row = untrusted[number] if number in untrusted else or_fault(decode, number)
        yield row if isinstance(row, Fault) else Entry(batch, number, position, row, time.perf_counter() - began)


def _user_traceback(error: BaseException, function: Any) -> str:
    """Format the traceback from the user's first frame on. The dataset may store it, so credentials are hidden."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(("dsio.", "concurrent.")):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return urls.for_record(without_secrets(text, function.keywords if isinstance(function, partial) else {}))


def _rows_of(result: Any, declared: Columns, old: Columns) -> list[Any]:
    """Convert a map result to a list of rows: None gives none, and a list, tuple or generator gives its items.

    A generator's rows are copied one by one, since it may reuse a row or yield more frames than fit in memory.
    """
    if type(result) is dict:  # the usual case, which is much quicker to test for
        return [result]
    if not isinstance(result, Iterator):
        return [] if result is None else list(result) if isinstance(result, list | tuple) else [result]
    return [
        {name: snapshot(value, declared.get(name), old.get(name))[0] for name, value in row.items()}
        if isinstance(row, Mapping)
        else row
        for row in result
    ]


def _columns_of(entries: list[Entry]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for entry in (entries[0], entries[-1]) for name in entry.row)
    return {name: [entry.row.get(name) for entry in entries] for name in names}


def _split_by_sample(result: Any, count: int, why_rows_must_align: str) -> list[Outcome]:
    """Convert a batched result (a dict of lists) to each sample's rows: one each, and any surplus to the last."""
    if result is None:
        return [[]] * count
    if not isinstance(result, Mapping) or not all(
        hasattr(column, "__len__") and not isinstance(column, str | bytes | Mapping) for column in result.values()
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
    """Yield a row's keys at every depth, as paths joined by `INSIDE`. A dict's path is repeated with `INSIDE` last."""
    for name, value in row.items():
        if is_unicode(key := f"{prefix}{name}"):
            yield key
            if isinstance(value, Mapping) and depth < limits.NESTING:
                yield key + INSIDE
                yield from _keys_in(value, key + INSIDE, depth + 1)
