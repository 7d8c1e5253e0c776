"""One worker's pass over its share of the rows."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch.utils.data

from dsio.errors import OptionError
from dsio.torch._callers import Caller, batch_counter, find_caller, reopen_restored_loader, running_fetcher
from dsio.torch._ranks import CANNOT_TELL, Ranks
from dsio.torch._schedule import Schedule, Steps
from dsio.torch._shared import ENDED, PassRecord
from dsio.training.epoch_reader import Loading
from dsio.training.rng import key_of
from dsio.training.state import Seat, State


@dataclass
class Progress:
    """How far one worker's pass is. It is kept apart from the pass, so that one which is given up frees its buffer."""

    state: State
    seat: Seat
    steps: Steps
    length: int
    generation: int
    given: int = 0


@dataclass
class Passes:
    """What one copy of the dataset needs to start a pass, and what it remembers of its earlier ones."""

    loading: Loading
    ranks: Ranks
    schedule: Schedule
    transform: Callable[[dict[str, Any]], Any] | None
    caller: Caller | None = None  # who started this worker
    workers_state: State | None = None  # where the workers of a watched loader start
    restored: State | None = None  # the state that torchdata's loader has given to this one worker
    asked_before_load: int = -1
    last: Progress | None = None
    _count: int = 0  # of the loader's passes in this worker
    _fetcher: weakref.ref[Any] | None = None
    _made: list[weakref.ref["Pass"]] = field(default_factory=list)
    _watched: weakref.WeakKeyDictionary[Any, Callable[[], None]] = field(default_factory=weakref.WeakKeyDictionary)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_watched"}

    def __setstate__(self, values: dict[str, Any]) -> None:
        vars(self).update(values, _watched=weakref.WeakKeyDictionary())

    def watch(self, iterator: Any, caller: Caller) -> None:
        """Fix the state for the workers that this iterator starts, and finish their pass once it has all been taken.

        The workers themselves read ahead. On a small dataset they would finish a pass of which the loop only took a
        look, and on some ranks but not on others.
        """
        if not caller.is_watched or iterator in self._watched:
            return
        shared, state = self.schedule.shared, self.schedule.next_state()
        self.workers_state, generation, taken = state, shared.generation, batch_counter(iterator)
        steps = Steps.of(caller, self.ranks.team(caller, caller.loader.workers))
        left = self.loading.rows_left(state, steps.team, self.ranks.place(caller)[0])
        batches = sum(map(steps.batches_in, left)) if steps.drop_last else steps.batches_in(sum(left))

        def finish_if_taken() -> None:
            if taken() >= batches:
                shared.finish(state.epoch, generation)

        self._watched[iterator] = finish_if_taken
        weakref.finalize(iterator, finish_if_taken).atexit = False

    def finish_watched(self) -> None:
        """Finish the passes that have been taken whole, but whose iterators are still held."""
        for finish_if_taken in list(self._watched.values()):
            finish_if_taken()

    def for_worker(self, caller: Caller) -> "Passes":
        """Return a copy that can be pickled, and knows who is starting the worker."""
        self.ranks.own_place()
        known = caller if caller.loader.workers else None
        return Passes(self.loading, self.ranks, self.schedule, self.transform, known, self.workers_state)

    def current(self) -> Progress | None:
        """Return how far this copy has read. A pass that is still held comes before a later one that took a look."""
        held = [running.progress for made in self._made if (running := made())]
        return held[-1] if held else self.last

    def forget(self, but_of_epoch: int = -1) -> None:
        """Forget the passes of other epochs. Lightning starts a pass before its hooks can name that pass's epoch."""
        self.workers_state = None  # since a `worker_init_fn` may move the position
        self._made = [made for made in self._made if (held := made()) and held.progress.state.epoch == but_of_epoch]
        self.last = self.last if self.last and self.last.state.epoch == but_of_epoch else None

    def start(self, dataset: Any) -> "Pass":
        """Start a pass for whoever is calling. A loader that reads this very `dataset` takes its rows directly."""
        worker, fetcher, last = torch.utils.data.get_worker_info(), running_fetcher(), self.last
        is_repeat = fetcher is not None and self._fetcher is not None and self._fetcher() is fetcher
        self._fetcher = None if fetcher is None else weakref.ref(fetcher)
        if not worker:
            caller = find_caller(dataset)
        else:
            caller = self.caller or find_caller(dataset)
            if self._count and not is_repeat and caller.trainer:
                caller = replace(caller, trainer=caller.trainer.following())
            self.caller, self._count = caller, self._count + (not is_repeat)
        state, self.restored = self.restored, None
        fixed = self.workers_state if worker and caller.is_watched and not state else None
        if is_repeat and last and not self.schedule.shared.is_epoch_set:
            # The user's own dataset goes through this one again, within one pass of the loader.
            fixed = self.schedule.shared.state_in(last.state.epoch + (last.given >= last.length))
        pass_id = key_of(worker.seed - worker.id, self._count) if worker else 0
        made = Pass(self, caller, pass_id, state, fixed)
        self._made = [*(earlier for earlier in self._made if earlier()), weakref.ref(made)]
        return made


class Pass(Iterator[Any]):
    """One worker's rows. torchdata's loader gives a state to the dataset, makes this, and then gives one to this."""

    def __init__(self, owner: Passes, caller: Caller, pass_id: int, restored: State | None, fixed: State | None):
        worker = torch.utils.data.get_worker_info()
        self._workers: int = worker.num_workers if worker else 0
        self._worker: int = worker.id if worker else 0
        self._owner, self._shared, self._caller, self._id = owner, owner.schedule.shared, caller, pass_id
        self._rank, self._team = owner.ranks.place(caller)[0], owner.ranks.team(caller, self._workers)
        self._is_fixed = bool(restored or fixed)
        # Lightning's validation stays in one epoch: its sanity check is a look that may finish on some ranks only.
        self._moves_epoch = not (caller.trainer or caller.is_lightning or (fixed and worker))
        self._start(*((fixed, 0) if fixed else owner.schedule.state_for(caller, self._team, restored)))

    def _start(self, state: State, skipped: int = 0) -> None:
        owner, caller, loader = self._owner, self._caller, self._caller.loader
        seat = owner.loading.seat(state, self._team, self._rank, self._worker)
        steps = Steps.of(caller, self._team)
        self.progress = owner.last = Progress(state, seat, steps, seat.rows_left(self._rank), self._shared.generation)
        self._rows: Iterator[Any] | None = None
        self._furthest, self._skipped = [0], skipped
        self._last_row = self.progress.length - (self.progress.length % steps.batch_size if steps.drop_last else 0)
        if self._worker == 0:
            record = PassRecord(
                given=0,
                started=0,
                epoch=state.epoch,
                skipped=skipped,
                team_batch_size=self._team.batch_size,
                batch_size=caller.batch_rows if loader.is_direct else 0,
                drop_last=steps.drop_last,
                in_order=loader.in_order,
                is_accelerate=caller.accelerate is not None,
            )
            self._furthest = self._shared.begin_pass(self._workers, record)
        if self.progress.length <= 0:
            self._furthest[0] = ENDED

    def _use_up_state(self) -> None:
        """Make the next pass a whole one. Workers cannot, since one of them may not have begun."""
        if not self._workers and self._shared.state == self.progress.state:
            self._shared.begin(self.progress.state.epoch)

    def _end(self) -> None:
        progress = self.progress
        if self._shared.is_epoch_set:
            self._use_up_state()
        else:
            pass_id = key_of(self._id, progress.state.epoch, progress.generation) % 2**63
            self._shared.end_pass(pass_id, progress.state.epoch, progress.generation, self._workers, self._worker)

    def _open(self) -> Iterator[Any]:
        owner, caller = self._owner, self._caller
        if not caller.is_split and self._team.world_size > 1 and find_caller(None).is_split:
            raise OptionError(CANNOT_TELL)  # the pass was started outside the prepared loader that now reads it
        # A persistent worker starts a pass while the others may still be ending the last one. Now all have done so.
        may_be_outdated = self._workers and self._moves_epoch and not self._is_fixed
        if may_be_outdated and (state := owner.schedule.next_state()) != self.progress.state:
            self._start(state)
        if caller.trainer and caller.trainer.is_discarded:
            return iter(())
        if caller.trainer and caller.loader.is_direct and not self._skipped:
            # Lightning's teardown would hide an error from the start of the pass behind one of its own.
            owner.schedule.check_rest_fits(self.progress.state, self.progress.steps, caller.trainer)
        self._shared.is_asked = False
        return owner.loading.rows(self.progress.state, self.progress.seat, self._rank)

    def __next__(self) -> Any:
        if self._rows is None:
            self._rows = self._open()
        progress, transform = self.progress, self._owner.transform
        if (row := next(self._rows, None)) is None:
            if self._moves_epoch:
                self._end()
            raise StopIteration
        progress.given += 1
        if progress.given > self._furthest[0]:
            self._furthest[0] = progress.given if progress.given < progress.length else ENDED
        if progress.given == self._last_row and self._moves_epoch and not self._shared.is_epoch_set:
            self._end()  # a loop that counts its batches never asks for one more
        try:
            return transform(row) if transform else row
        except StopIteration as error:  # which would end the epoch in silence
            raise RuntimeError("the transform raised StopIteration") from error

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.progress.state.epoch, "is_only_saved": self._caller.is_only_saved}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Finish a resume. The loader hands a state on only now, so that must not undo a `set_epoch` in between."""
        progress, asked = self.progress, self._owner.asked_before_load
        if self._caller.is_lightning and self._caller.trainer:
            reopen_restored_loader()
            if saved.get("is_only_saved"):  # as after `fit` has returned. Lightning's own count is then the position.
                self._shared.begin(self._shared.epoch)
                self._start(*self._owner.schedule.state_for(self._caller, self._team, None))
            return
        self._use_up_state()
        self._is_fixed = True
        if asked > progress.state.epoch:
            self._shared.begin(asked)
            self._start(self._shared.state)
        elif self._last_row <= 0:
            self._end()  # if its saved pass had finished, the loader now starts another without reading this one
