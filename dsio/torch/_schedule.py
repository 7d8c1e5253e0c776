"""Decides in which epoch, and at which position in it, each pass over the dataset starts."""

from dataclasses import dataclass
from typing import Any

from dsio.errors import OptionError
from dsio.torch._callers import Caller, PreparedLoader, TrainerPass
from dsio.torch._ranks import Batching
from dsio.torch._shared import SharedState
from dsio.training.epoch_reader import EpochReader
from dsio.training.state import State

_REGISTER = "call accelerator.register_for_checkpointing(dataset)"


@dataclass(frozen=True)
class AcceleratePass:
    """Describes one pass of a loader that Accelerate prepared."""

    loader: PreparedLoader
    caller: Caller
    batching: Batching


class Schedule:
    """Tracks the dataset's position, which `set_epoch`, a loaded state, the end of a pass and trainers can move."""

    def __init__(self, reader: EpochReader) -> None:
        self._reader, self.shared = reader, SharedState(reader.initial_state)
        self.accelerate_pass: AcceleratePass | None = None  # the last one since the position was moved
        self._is_moved = False  # whether the program has moved the position since a prepared loader last called
        self._is_set_by_loader = False  # whether the prepared loader's `set_epoch` was called since its last pass
        self._loader_offset = 0  # the dataset's epoch minus the epoch that is passed to the prepared loader

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"accelerate_pass": None}

    def is_at_end(self, state: State, batching: Batching) -> bool:
        """Return whether a started epoch has no batch left. Only rank 0 is checked, since it has the most rows."""
        if not state.history:
            return False
        left = self._reader.rows_left(state, batching.topology, 0)
        if batching.drop_last:
            return sum(rows // batching.batch_size for rows in left) < batching.batches_per_step
        return not any(left)

    def next_state(self) -> State:
        """Return the position at which the next pass starts, ignoring any trainer's epoch counter."""
        shared = self.shared
        finished = None if shared.is_epoch_set else shared.finished_epoch
        return shared.state if finished is None else shared.start_of(finished + 1)

    def _go_to(self, epoch: int) -> None:
        """Move to the start of this epoch, unless the position is already in it."""
        if epoch != self.shared.epoch or epoch != self.next_state().epoch:
            self.shared.move_to(epoch)
            self.accelerate_pass = None

    def set_epoch(self, epoch: int) -> None:
        self._go_to(epoch)
        self.shared.is_epoch_set = self.shared.is_epoch_pending = self._is_moved = True

    def load(self, state: State, is_by_loader: bool) -> None:
        self.shared.load(state)
        if not is_by_loader:
            self.accelerate_pass, self._is_moved = None, True

    def follow_accelerate(self, epoch: int, new: AcceleratePass) -> None:
        """Handle `set_epoch` from Accelerate's loader, whose count from 0 must not undo a set or loaded position."""
        shared, state, last = self.shared, self.next_state(), self.accelerate_pass
        shared.follows_accelerate = True
        is_at_end = self.is_at_end(state, new.batching)
        if not new.loader.is_starting:
            if self._is_moved:
                # The program may skip from a state to a later epoch, whereas Trainer only guesses the epoch.
                skips_state = epoch > state.epoch and not (new.loader.is_hugging_face_trainer and shared.is_loaded)
                self._loader_offset = 0 if skips_state else state.epoch + is_at_end - epoch
            self._go_to(max(0, epoch + self._loader_offset))
            self._is_moved, self._is_set_by_loader, shared.is_epoch_pending = False, True, True
            return
        is_epoch_known = self._is_moved or self._is_set_by_loader
        self._check_stateful_loader(new, is_epoch_known)
        if is_at_end and self._is_moved and shared.is_epoch_set:
            if new.loader.dispatches:
                raise OptionError(
                    f"this state is at the end of epoch {state.epoch}, and Accelerate cannot dispatch an empty pass; "
                    f"call set_epoch({state.epoch + 1})"
                )
        elif is_at_end or (last and last.loader.has_finished and not is_epoch_known):
            self._go_to(state.epoch + 1)
        else:
            self._go_to(state.epoch if last or is_epoch_known else max(epoch, state.epoch))
        self._skip_only_once(new)
        new.loader.begin()
        self.accelerate_pass, self._is_moved, self._is_set_by_loader = new, False, False

    def _check_stateful_loader(self, new: AcceleratePass, is_epoch_known: bool) -> None:
        if not (new.caller.loader.is_stateful and new.caller.is_split):
            return
        if new.loader.dispatches:
            raise OptionError(
                "with use_stateful_dataloader, Accelerate saves a position past the batches that it has dispatched, "
                f"so a resume would lose rows; leave that option out, and {_REGISTER}"
            )
        if new.loader.is_restoring and not is_epoch_known:
            raise OptionError(
                "the state of Accelerate's loader does not say in which epoch it was saved; "
                f"call loader.set_epoch(epoch) before the loop, or {_REGISTER}"
            )

    def _skip_only_once(self, new: AcceleratePass) -> None:
        """Rewind to the epoch's start if the loader will itself skip the batches that a loaded state skips."""
        state, skipped = self.shared.state, new.loader.skipped_batches
        is_replayed = new.loader.is_restoring and new.caller.is_split  # torchdata then reads up to its position
        if not (state.history and (skipped or is_replayed)):
            return
        if state != new.batching.after(self.shared.start_of(state.epoch), skipped or state.batches or 0):
            raise OptionError(
                "the loader skips batches, and the dataset has loaded a state that leaves out other ones, so rows "
                "would be lost; give Trainer ignore_data_skip=True, or do without skip_first_batches and "
                "use_stateful_dataloader"
            )
        self.shared.move_to(state.epoch)

    def state_for(self, caller: Caller, batching: Batching, restored: State | None) -> tuple[State, int]:
        """Return where a pass starts, and how many batches it skips because a resumed trainer has seen them.

        `restored` is the state that torchdata's loader has given to this one worker.
        """
        shared, trainer = self.shared, caller.trainer
        if trainer is None or (caller.is_accelerate and shared.follows_accelerate):
            return restored or self.next_state(), 0
        state = self._trainer_state(trainer, batching, restored, caller.loader.is_stateful)
        if restored or shared.is_loaded or not (trainer.resumed_batches and caller.loader.is_direct):
            return state, 0
        length = batching.batches_in(batching.topology.rank_rows(self._reader.count, 0))
        skipped = trainer.resumed_batches % max(1, length)  # Combined with a longer loader, this one repeats.
        return batching.after(state, skipped), skipped

    def check_rest_fits(self, state: State, batching: Batching, trainer: TrainerPass) -> None:
        """Raise if Lightning would end the resumed epoch before the loaded state's remaining batches are read."""
        if not (state.history and trainer.resumed_batches):
            return
        length = batching.batches_in(batching.topology.rank_rows(self._reader.count, 0))
        capacity = max(length, trainer.length) - trainer.resumed_batches
        left = self._reader.rows_left(state, batching.topology, 0)
        if state.history[-1].worker is None:
            needed = batching.batches_in(sum(left))
        else:  # The state covers only one worker, and each of the others has at most one batch fewer.
            needed = (batching.batches_in(left[0]) - 1) * batching.topology.workers + 1
        if needed > capacity:
            raise OptionError(
                f"Lightning has room for {capacity:,} of the {needed:,} batches that the loaded state has left in this "
                "epoch, so rows would be lost; finish the epoch with the processes and the batch size that it began "
                "with, or resume from a checkpoint of an epoch's end"
            )

    def _trainer_state(self, trainer: TrainerPass, batching: Batching, restored: State | None, stateful: bool) -> State:
        """Return the state for a trainer's epoch. All workers of a pass get the same, in any order of calls."""
        shared, resumed = self.shared, trainer.resumed_epoch
        state = restored or shared.state
        is_new = resumed is not None or shared.offset_generation != shared.generation
        if restored or (shared.is_loaded and is_new):
            has_run = stateful and bool(restored or state.history)
            is_closed = has_run and resumed is not None and not trainer.resumed_batches
            may_move = not restored and (resumed is not None or not shared.is_epoch_set)
            epoch = state.epoch + (is_closed or (may_move and self.is_at_end(state, batching)))
        elif shared.is_epoch_set:  # A loaded state applies to only one of the trainer's epochs.
            return state if trainer.counter + shared.trainer_offset == state.epoch else shared.start_of(state.epoch)
        else:
            epoch = max(0, trainer.counter + shared.trainer_offset) if resumed is None else resumed
        shared.trainer_offset = epoch - trainer.counter
        shared.offset_generation = shared.generation
        return state if epoch == state.epoch else shared.start_of(epoch)
