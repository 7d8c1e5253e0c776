"""Deciding in which epoch, and where in it, each pass starts."""

import math
from dataclasses import dataclass
from typing import Any

from dsio.errors import OptionError
from dsio.torch._callers import Caller, PreparedLoader, TrainerPass
from dsio.torch._shared import Shared
from dsio.training.assignment import Team
from dsio.training.epoch_reader import Loading
from dsio.training.state import Leg, State

_REGISTER = "call accelerator.register_for_checkpointing(dataset)"


@dataclass(frozen=True)
class Steps:
    """How a training loop's steps take rows from the dataset."""

    team: Team
    batch_size: int  # the rows that one of the loader's batches takes
    drop_last: bool = False
    batches_a_step: int = 1

    @staticmethod
    def of(caller: Caller, team: Team) -> "Steps":
        loader = caller.loader
        return Steps(team, caller.batch_rows, loader.drop_last and loader.is_direct, caller.batches_a_step)

    def batches_in(self, rows: int) -> int:
        return rows // self.batch_size if self.drop_last else math.ceil(rows / self.batch_size)

    def after(self, state: State, steps: int) -> State:
        """Return the position after so many steps, which are counted from the start of the state's epoch."""
        if steps < (before := state.batches_of(self.batch_size * self.batches_a_step)):
            raise OptionError(f"batches counts from the epoch's start, and {before:,} were taken before the resume")
        return state.with_leg(Leg(self.team, (steps - before) * self.batches_a_step, self.batch_size), steps)


@dataclass(frozen=True)
class AcceleratePass:
    loader: PreparedLoader
    caller: Caller
    steps: Steps


class Schedule:
    """The dataset's position, as `set_epoch`, a loaded state, the end of a pass and trainers move it."""

    def __init__(self, loading: Loading) -> None:
        self._loading, self.shared = loading, Shared(loading.fresh)
        self.accelerate_pass: AcceleratePass | None = None  # the last one since the position was moved
        self._is_moved = False  # by the program, since a prepared loader last called
        self._is_named = False  # whether the prepared loader's own `set_epoch` has been called since its last pass
        self._loader_offset = 0  # the dataset's epoch minus the one that this `set_epoch` names

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"accelerate_pass": None}

    def is_at_end(self, state: State, steps: Steps) -> bool:
        """Return whether the state's epoch has no further step. No rank has more rows than the first."""
        if not state.legs:
            return False
        left = self._loading.rows_left(state, steps.team, 0)
        if steps.drop_last:
            return sum(rows // steps.batch_size for rows in left) < steps.batches_a_step
        return not any(left)

    def next_state(self) -> State:
        """Return where the next pass starts, unless a trainer has a count of its own."""
        shared = self.shared
        finished = None if shared.is_epoch_set else shared.finished_epoch
        return shared.state if finished is None else shared.start_of(finished + 1)

    def _go_to(self, epoch: int) -> None:
        """Start this epoch, unless the position lies in it already."""
        if epoch != self.shared.epoch or epoch != self.next_state().epoch:
            self.shared.move_to(epoch)
            self.accelerate_pass = None

    def set_epoch(self, epoch: int) -> None:
        self._go_to(epoch)
        self.shared.is_epoch_set = self.shared.is_asked = self._is_moved = True

    def load(self, state: State, is_by_loader: bool) -> None:
        self.shared.move_to(state)
        if not is_by_loader:
            self.accelerate_pass, self._is_moved = None, True

    def follow_accelerate(self, epoch: int, new: AcceleratePass) -> None:
        """Take a `set_epoch` from a prepared loader. That counts from 0, so it must not undo the program's position."""
        shared, state, last = self.shared, self.next_state(), self.accelerate_pass
        shared.is_led_by_accelerate = True
        is_at_end = self.is_at_end(state, new.steps)
        if not new.loader.is_starting:
            if self._is_moved:
                # The program may leave a state for a later epoch. Trainer only guesses the epoch from its steps.
                is_left = epoch > state.epoch and not (new.loader.is_of_trainer and shared.is_loaded)
                self._loader_offset = 0 if is_left else state.epoch + is_at_end - epoch
            self._go_to(max(0, epoch + self._loader_offset))
            self._is_moved, self._is_named, shared.is_asked = False, True, True
            return
        is_told = self._is_moved or self._is_named
        self._check_stateful_loader(new, is_told)
        if is_at_end and self._is_moved and shared.is_epoch_set:
            if new.loader.dispatches:
                raise OptionError(
                    f"this state is at the end of epoch {state.epoch}, and Accelerate cannot dispatch an empty pass; "
                    f"call set_epoch({state.epoch + 1})"
                )
        elif is_at_end or (last and last.loader.has_finished and not is_told):
            self._go_to(state.epoch + 1)
        else:
            self._go_to(state.epoch if last or is_told else max(epoch, state.epoch))
        self._skip_only_once(new)
        new.loader.begin()
        self.accelerate_pass, self._is_moved, self._is_named = new, False, False

    def _check_stateful_loader(self, new: AcceleratePass, is_told: bool) -> None:
        if not (new.caller.loader.is_stateful and new.caller.is_split):
            return
        if new.loader.dispatches:
            raise OptionError(
                "with use_stateful_dataloader, Accelerate saves a position past the batches that it has dispatched, "
                f"so a resume would lose rows; leave that option out, and {_REGISTER}"
            )
        if new.loader.is_restoring and not is_told:
            raise OptionError(
                "the state of Accelerate's loader does not say in which epoch it was saved; "
                f"call loader.set_epoch(epoch) before the loop, or {_REGISTER}"
            )

    def _skip_only_once(self, new: AcceleratePass) -> None:
        """Go back to the epoch's start if the loader itself skips the batches that a loaded state leaves out."""
        state, skipped = self.shared.state, new.loader.skipped_batches
        is_replayed = new.loader.is_restoring and new.caller.is_split  # torchdata then reads up to its position
        if not (state.legs and (skipped or is_replayed)):
            return
        if state != new.steps.after(self.shared.start_of(state.epoch), skipped or state.batches or 0):
            raise OptionError(
                "the loader skips batches, and the dataset has loaded a state that leaves out other ones, so rows "
                "would be lost; give Trainer ignore_data_skip=True, or do without skip_first_batches and "
                "use_stateful_dataloader"
            )
        self.shared.move_to(state.epoch)

    def state_for(self, caller: Caller, team: Team, restored: State | None) -> tuple[State, int]:
        """Return where a pass starts, and how many batches of a resumed trainer that leaves out.

        `restored` is the state that torchdata's loader has given to this one worker.
        """
        shared, trainer, steps = self.shared, caller.trainer, Steps.of(caller, team)
        if trainer is None or (caller.accelerate and shared.is_led_by_accelerate):
            return restored or self.next_state(), 0
        state = self._state_under(trainer, steps, restored, caller.loader.is_stateful)
        if restored or shared.is_loaded or not (trainer.resumed_batches and caller.loader.is_direct):
            return state, 0
        length = steps.batches_in(team.rank_rows(self._loading.count, 0))
        skipped = trainer.resumed_batches % max(1, length)  # beside a longer loader, this one is read several times
        return steps.after(state, skipped), skipped

    def check_rest_fits(self, state: State, steps: Steps, trainer: TrainerPass) -> None:
        """Refuse a loaded state that has more batches left than Lightning's own count leaves room for."""
        if not (state.legs and trainer.resumed_batches):
            return
        length = steps.batches_in(steps.team.rank_rows(self._loading.count, 0))
        room = max(length, trainer.length) - trainer.resumed_batches
        left = self._loading.rows_left(state, steps.team, 0)
        if state.legs[-1].worker is None:
            needed = steps.batches_in(sum(left))
        else:  # it tells of one worker only, and each of the others has at most one batch fewer
            needed = (steps.batches_in(left[0]) - 1) * steps.team.workers + 1
        if needed > room:
            raise OptionError(
                f"Lightning has room for {room:,} of the {needed:,} batches that the loaded state has left in this "
                "epoch, so rows would be lost; finish the epoch with the processes and the batch size that it began "
                "with, or resume from a checkpoint of an epoch's end"
            )

    def _state_under(self, trainer: TrainerPass, steps: Steps, restored: State | None, is_stateful: bool) -> State:
        """Return the state for a trainer's epoch. All workers of a pass find the same, in whatever order they ask."""
        shared, resumed = self.shared, trainer.resumed_epoch
        state = restored or shared.state
        is_new = resumed is not None or shared.offset_generation != shared.generation
        if restored or (shared.is_loaded and is_new):
            has_run = is_stateful and bool(restored or state.legs)
            is_closed = has_run and resumed is not None and not trainer.resumed_batches
            may_move = not restored and (resumed is not None or not shared.is_epoch_set)
            epoch = state.epoch + (is_closed or (may_move and self.is_at_end(state, steps)))
        elif shared.is_epoch_set:  # a loaded state is for one of the trainer's epochs only
            return state if trainer.counter + shared.trainer_offset == state.epoch else shared.start_of(state.epoch)
        else:
            epoch = max(0, trainer.counter + shared.trainer_offset) if resumed is None else resumed
        shared.trainer_offset = epoch - trainer.counter
        shared.offset_generation = shared.generation
        return state if epoch == state.epoch else shared.start_of(epoch)
