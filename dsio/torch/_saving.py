"""Turning how far training is into a state, and a saved state into a position."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec
import torch.utils.data

from dsio.errors import OptionError
from dsio.torch._callers import is_called_by_loader
from dsio.torch._passes import Passes
from dsio.torch._schedule import AcceleratePass, Schedule, Steps
from dsio.torch._shared import PassRecord
from dsio.training import legacy_order
from dsio.training.assignment import Team
from dsio.training.epoch_reader import Loading
from dsio.training.state import Leg, State

_SAY_HOW_FAR = "so say how far training is: state_dict(batches=…, batch_size=…)"
_OUT_OF_ORDER = "with in_order=False nothing says which rows the loop has had; make the loader without that option"


def current_state(passes: Passes, batches: int | None, batch_size: int | None) -> State:
    """Return the position after the `batches` that the loop has taken in this epoch, or else after the rows read."""
    schedule, own, worker = passes.schedule, passes.current(), torch.utils.data.get_worker_info()
    if worker or is_called_by_loader():  # torchdata's loader asks each worker, and knows itself if a pass has ended
        if not own:
            return schedule.next_state()
        leg = Leg(own.seat.deal.team, own.given, 1, own.seat.worker if worker else None)
        return own.state.with_leg(leg, None) if worker or own.given else own.state
    records = schedule.shared.passes()
    is_accelerate = all(record.is_accelerate for record in list(records.values())[-1:])
    if (prepared := schedule.accelerate_pass) and (is_accelerate or not prepared.loader.has_finished):
        return _under_accelerate(schedule, prepared, batches, batch_size)
    if not records:
        return _without_a_pass(schedule.next_state(), batches, batch_size)
    if is_accelerate and not schedule.shared.is_led_by_accelerate:
        raise OptionError(
            "Accelerate reads ahead, and dsio cannot see how far; give the dataset that wraps this one a set_epoch "
            "method that calls this one's"
        )
    batch_size = batch_size or list(records.values())[-1].batch_size
    if batches is not None and batch_size:
        state, steps = _after_batches(passes, records, batches, batch_size)
    elif list(records)[-1]:
        raise OptionError(f"loader workers read ahead, {_SAY_HOW_FAR}")
    elif own and own.given:
        state, steps = own.state.with_leg(Leg(own.steps.team, own.given, 1), None), own.steps
    else:
        return own.state if own else schedule.next_state()
    is_over = not schedule.shared.is_epoch_set and schedule.is_at_end(state, steps)
    return schedule.shared.start_of(state.epoch + 1) if is_over else state


def _without_a_pass(state: State, batches: int | None, batch_size: int | None) -> State:
    if not batches or batches == state.batches_of(batch_size or 1):
        return state
    raise OptionError(
        "no loader has read this dataset since its epoch began or its state was loaded, so it cannot tell which rows "
        f"{batches:,} batches held; call state_dict on the dataset that the loader reads, before the next set_epoch"
    )


def _after_batches(passes: Passes, records: dict[int, PassRecord], batches: int, size: int) -> tuple[State, Steps]:
    """Return the position in the last pass that has come so far."""
    ranks, own = passes.ranks, passes.current()
    for workers, record in reversed(records.items()):
        team = Team(ranks.own_place()[1], max(1, workers), ranks.remainder, record.team_batch_size)
        steps = Steps(team, size, bool(record.drop_last))
        is_own = own and not workers and own.state.epoch == record.epoch
        state = own.state if own and is_own else passes.schedule.shared.state_in(record.epoch)
        taken = batches - max(state.batches_of(size), record.skipped)
        if record.given >= math.ceil(taken / max(1, workers)) * size:
            if not record.in_order:
                raise OptionError(_OUT_OF_ORDER)
            return steps.after(state, batches) if batches or state.legs else passes.schedule.next_state(), steps
    raise OptionError(
        f"no loader has taken {batches:,} batches of {size:,} rows from this dataset since its epoch "
        "began or its state was loaded; batches counts those of this epoch alone"
    )


def _under_accelerate(schedule: Schedule, last: AcceleratePass, batches: int | None, batch_size: int | None) -> State:
    state, steps, loader = schedule.next_state(), last.steps, last.caller.loader
    following = schedule.shared.start_of(state.epoch + 1)
    can_be_empty = schedule.shared.is_epoch_set and not last.loader.dispatches  # the rest of the epoch
    if last.loader.has_finished and (batches == 0 or (batches is None and not can_be_empty)):
        return following
    if not loader.in_order:
        raise OptionError(_OUT_OF_ORDER)
    if not loader.is_direct:
        if not batch_size:
            raise OptionError(f"another dataset lies between this one and the loader, {_SAY_HOW_FAR}")
        steps = replace(steps, batch_size=batch_size * last.caller.shards)
    before, taken = state.batches_of(steps.batch_size * steps.batches_a_step), last.loader.steps_taken
    if batches is None:
        if taken is None and not schedule.is_at_end(state, steps):
            raise OptionError(f"Accelerate reads ahead, {_SAY_HOW_FAR}")
        batches = before + (taken or 0)
    elif taken is not None and batches > before + taken:
        raise OptionError(f"the loader has given {before + taken:,} batches in this epoch, and not {batches:,}")
    state = steps.after(state, batches)
    return following if not can_be_empty and schedule.is_at_end(state, steps) else state


def checked_state(saved: Mapping[str, Any], loading: Loading, worker: int) -> State:
    """Return what `state_dict` gave as a state, provided that it is of these rows and this seed."""
    fresh = loading.fresh
    try:
        if "order" in saved:
            state = legacy_order.adopted(saved, fresh, loading.count, worker)
        else:
            state = msgspec.convert(saved, State)
    except (msgspec.ValidationError, KeyError, TypeError, ValueError) as error:
        raise OptionError(f"this is no state of a dsio.torch.IterableDataset: {error}") from None
    if state is None or state.data != fresh.data:
        raise OptionError(
            "this state was saved with another dataset, or with another version, selection or mix of it"
            + (", or with another seed" if state is None else "")
        )
    if state.seed != fresh.seed:
        raise OptionError("this state was saved with another seed, or another setting of shuffle")
    return state
