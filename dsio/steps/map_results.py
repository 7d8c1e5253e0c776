"""Saves the rows that a map returned for a sample in the task's journal, and finds them again."""

from collections.abc import Collection
from typing import NamedTuple

from dsio.batch import Batch, Fault
from dsio.sources.python_rows import CopiedRow
from dsio.steps.interface import StepContext, journal_of
from dsio.steps.own_paths import passed_on
from dsio.values import packing

RAISED = "map raised"  # the prefix of a fault's cause if the function raised
_STEP = "map"

Result = list[CopiedRow] | Fault  # the rows that one sample became, or the reason why it is bad


class SavedResult(NamedTuple):
    """Contains a sample's result from the journal.

    A batched map can move values between rows, and the run that uses the result may not see those rows together. So
    `passed_on` lists the result's strings that came from the data of its call, which must not become trusted paths.
    """

    result: Result
    passed_on: list[str]


def has_saved_results(context: StepContext) -> bool:
    return journal_of(context).has_results(_STEP)


def saved_result(context: StepContext, position: int) -> SavedResult | None:
    """Return the map's result for the sample at this position, or None if it has not been saved."""
    data = journal_of(context).find(_STEP, position)
    if data is None:
        return None
    fault, rows, strings = packing.unpack(data, context.files)
    if fault:
        return SavedResult(Fault(*fault), strings)
    context.seen.update(name for values, _, _ in rows for name in values)
    return SavedResult([CopiedRow(values, fault and Fault(*fault), size) for values, fault, size in rows], strings)


def note_call(context: StepContext, results: dict[int, Result], seconds: float, inputs: Collection[Batch]) -> None:
    """Count one call of the map, and save its results, which are given by position, if the task is slow.

    A map that drops or adds rows in a batch moves the others to other positions. So either all results of a call are
    saved or none, or else a rerun would repeat or lose rows. A later run repeats a call that had a bad sample.

    `inputs` are the batches that the call's rows came from. A call on a single row needs none.
    """
    size = sum(row.size for result in results.values() if not isinstance(result, Fault) for row in result)
    if not journal_of(context).measure(_STEP, max(results), seconds, size, len(results)):
        return
    packed = {(position, ""): data for position, result in results.items() if (data := _packed(result, inputs))}
    if len(packed) == len(results):
        journal_of(context).keep(_STEP, packed, is_final=not any(map(_is_bad, results.values())))


def _is_bad(result: Result) -> bool:
    return isinstance(result, Fault) or any(row.fault for row in result)


def _packed(result: Result, inputs: Collection[Batch]) -> bytes | None:
    if isinstance(result, Fault):
        return packing.pack([list(result), [], []])
    strings = passed_on([list(row.values.values()) for row in result], inputs) if inputs else []
    return packing.pack([None, [[row.values, row.fault and list(row.fault), row.size] for row in result], strings])
