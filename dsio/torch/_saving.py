"""Converts the progress of training into a state, and validates a saved state."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec
import torch.utils.data

from dsio.errors import OptionError
from dsio.torch._callers import is_called_by_loader
from dsio.torch._passes import PassFactory
from dsio.torch._ranks import Batching
from dsio.torch._schedule import AcceleratePass, Schedule
from dsio.training.assignment import Topology
from dsio.training.epoch_reader import EpochReader
from dsio.training.state import Consumed, State, upgrade_legacy_state

_PASS_BATCHES = "so say how far training is: state_dict(batches=…, batch_size=…)"
_OUT_OF_ORDER = "with in_order=False nothing says which rows the loop has had; make the loader without that option"


def current_state(passes: PassFactory, batches: int | None, batch_size: int | None) -> State:
    """Compute the state to save: after `batches` batches of this epoch, or if None, after the rows consumed."""
    schedule, progress, worker = passes.schedule, passes.current(), torch.utils.data.get_worker_info()
    if worker or is_called_by_loader():  # torchdata's loader asks each worker, and tracks the end of a pass itself.
        if not progress:
            return schedule.next_state()
        cursor = progress.cursor
        entry = Consumed(cursor.assignment.topology, progress.yielded, 1, cursor.worker if worker else None)
        return progress.state.with_consumed(entry, None) if worker or progress.yielded else progress.state
    records = schedule.shared.passes()
    is_accelerate = all(record.is_accelerate for record in list(records.values())[-1:])
    if (prepared := schedule.accelerate_pass) and (is_accelerate or not prepared.loader.has_finished):
        return _under_accelerate(schedule, prepared, batches, batch_size)
    if not records:
        return _without_a_pass(schedule.next_state(), batches, batch_size)
    if is_accelerate and not schedule.shared.follows_accelerate:
        raise OptionError(
            "Accelerate reads ahead, and dsio cannot see how far; give the dataset that wraps this one a set_epoch "
            "method that calls this one's"
        )
    batch_size = batch_size or list(records.values())[-1].batch_size
    if batches is not None and batch_size:
        state, batching = _after_batches(passes, batches, batch_size)
    elif list(records)[-1]:
        raise OptionError(f"loader workers read ahead, {_PASS_BATCHES}")
    elif progress and progress.yielded:
        batching = progress.batching
        state = progress.state.with_consumed(Consumed(batching.topology, progress.yielded, 1), None)
    else:
        return progress.state if progress else schedule.next_state()
    is_over = not schedule.shared.is_epoch_set and schedule.is_at_end(state, batching)
    return schedule.shared.start_of(state.epoch + 1) if is_over else state


def _without_a_pass(state: State, batches: int | None, batch_size: int | None) -> State:
    if not batches or batches == state.batches_consumed(batch_size or 1):
        return state
    raise OptionError(
        "no loader has read this dataset since its epoch began or its state was loaded, so it cannot tell which rows "
        f"{batches:,} batches held; call state_dict on the dataset that the loader reads, before the next set_epoch"
    )


def _after_batches(passes: PassFactory, batches: int, size: int) -> tuple[State, Batching]:
    """Return the position after `batches` in the most recent pass that has yielded that many."""
    ranks, progress = passes.ranks, passes.current()
    for workers, record in reversed(passes.schedule.shared.passes().items()):
        topology = Topology(ranks.configured()[1], max(1, workers), ranks.remainder, record.topology_batch_size)
        batching = Batching(topology, size, bool(record.drop_last))
        is_this_process = progress and not workers and progress.state.epoch == record.epoch
        state = progress.state if progress and is_this_process else passes.schedule.shared.state_in(record.epoch)
        taken = batches - max(state.batches_consumed(size), record.skipped)
        if record.yielded >= math.ceil(taken / max(1, workers)) * size:
            if not record.in_order:
                raise OptionError(_OUT_OF_ORDER)
            state = batching.after(state, batches) if batches or state.history else passes.schedule.next_state()
            return state, batching
    raise OptionError(
        f"no loader has taken {batches:,} batches of {size:,} rows from this dataset since its epoch "
        "began or its state was loaded; batches counts those of this epoch alone"
    )


def _under_accelerate(schedule: Schedule, last: AcceleratePass, batches: int | None, batch_size: int | None) -> State:
    state, batching, loader = schedule.next_state(), last.batching, last.caller.loader
    following = schedule.shared.start_of(state.epoch + 1)
    rest_may_be_empty = schedule.shared.is_epoch_set and not last.loader.dispatches
    if last.loader.has_finished and (batches == 0 or (batches is None and not rest_may_be_empty)):
        return following
    if not loader.in_order:
        raise OptionError(_OUT_OF_ORDER)
    if not loader.is_direct:
        if not batch_size:
            raise OptionError(f"another dataset lies between this one and the loader, {_PASS_BATCHES}")
        batching = replace(batching, batch_size=batch_size * last.caller.accelerate.rows_read_per_row)
    before, taken = state.batches_consumed(batching.batch_size * batching.batches_per_step), last.loader.steps_taken
    if batches is None:
        if taken is None and not schedule.is_at_end(state, batching):
            raise OptionError(f"Accelerate reads ahead, {_PASS_BATCHES}")
        batches = before + (taken or 0)
    elif taken is not None and batches > before + taken:
        raise OptionError(f"the loader has given {before + taken:,} batches in this epoch, and not {batches:,}")
    state = batching.after(state, batches)
    return following if not rest_may_be_empty and schedule.is_at_end(state, batching) else state


def checked_state(saved: Mapping[str, Any], reader: EpochReader, worker: int) -> State:
    """Parse the result of `state_dict`, and check that it was saved with these rows and this seed."""
    initial = reader.initial_state
    try:
        if "order" in saved:
            state = upgrade_legacy_state(saved, initial, reader.count, worker)
        else:
            state = msgspec.convert(saved, State)
    except (msgspec.ValidationError, KeyError, TypeError, ValueError) as error:
        raise OptionError(f"this is no state of a dsio.torch.IterableDataset: {error}") from None
    if state is None or state.fingerprint != initial.fingerprint:
        raise OptionError(
            "this state was saved with another dataset, or with another version, selection or mix of it"
            + (", or with another seed" if state is None else "")
        )
    if state.seed != initial.seed:
        raise OptionError("this state was saved with another seed, or another setting of shuffle")
    return state
