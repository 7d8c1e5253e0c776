"""Shares the position between the training loop and the loader's workers, including persistent workers."""

import os
import time
import weakref
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
import torch.distributed
import torch.utils.data

from dsio.errors import OptionError
from dsio.schema.columnar import Ints
from dsio.training.state import State

EXHAUSTED = 2**62  # replaces a worker's count of yielded rows once it has none left

_STATE_BYTES, _MAX_WORKERS = 2**16, 1024


class PassRecord(NamedTuple):
    """Contains what the first worker of a pass records about that pass."""

    yielded: int  # the most rows that this worker has yielded in the epoch
    started: int  # in nanoseconds
    epoch: int
    skipped: int  # the batches that were skipped, because Lightning had trained on them before a resume
    topology_batch_size: int
    batch_size: int  # the loader's; 0 if that is not known
    drop_last: int
    in_order: int
    is_accelerate: int


def _shared_copy(values: Ints) -> Any:
    """Return the values as a tensor in shared memory.

    The public `share_memory_` copies with OpenMP threads, and so hangs in a forked process whose parent has used them.
    """
    tensor = torch.empty(0, dtype=torch.int64).set_(torch.UntypedStorage._new_shared(values.nbytes)).view(values.shape)
    tensor.numpy()[:] = values
    return tensor


class _SharedInt:
    """Exposes one integer in the shared memory of `SharedState` as an attribute."""

    def __init__(self, index: int) -> None:
        self._index = index

    def __get__(self, shared: "SharedState", _: Any) -> int:
        return int(shared._numbers.numpy()[self._index])

    def __set__(self, shared: "SharedState", value: int) -> None:
        shared._numbers.numpy()[self._index] = value


class SharedState:
    """Keeps the position in shared memory, so that the dataset's copies in forked and spawned workers agree."""

    epoch = _SharedInt(0)
    is_epoch_set = _SharedInt(1)  # whether the program calls `set_epoch`
    is_epoch_pending = _SharedInt(2)  # whether no row has been read since the last `set_epoch`
    follows_accelerate = _SharedInt(3)  # whether Accelerate's calls of `set_epoch` reach the dataset
    generation = _SharedInt(4)  # counts the moves of the position, each of which invalidates earlier passes
    trainer_offset = _SharedInt(5)  # the dataset's epoch minus that of a trainer that does not call `set_epoch`
    offset_generation = _SharedInt(6)  # the generation in which that offset was computed
    _state_size = _SharedInt(7)
    _finished_epoch = _SharedInt(8)
    _finished_generation = _SharedInt(9)

    def __init__(self, initial_state: State) -> None:
        self._initial_state = initial_state
        self._numbers = torch.zeros(10, dtype=torch.int64)
        self._encoded_state = torch.zeros(_STATE_BYTES // 8, dtype=torch.int64)
        self._passes = torch.zeros(_MAX_WORKERS + 1, len(PassRecord._fields), dtype=torch.int64)  # by worker count
        self._ended = torch.zeros(_MAX_WORKERS, dtype=torch.int64)  # the last pass that each worker has ended
        self._share()
        self.generation = 1

    def _share(self) -> None:
        """Move the values into new shared memory, which belongs to this process and the workers that it starts."""
        self._numbers, self._encoded_state, self._passes, self._ended = (
            _shared_copy(tensor.numpy()) for tensor in (self._numbers, self._encoded_state, self._passes, self._ended)
        )
        self._owner = os.getpid()
        _INSTANCES.add(self)

    def __setstate__(self, values: dict[str, Any]) -> None:
        vars(self).update(values)
        _INSTANCES.add(self)
        if not self._numbers.is_shared():  # Only the pickler of `multiprocessing` keeps the memory shared.
            self._share()

    def detach_from_other_ranks(self) -> None:
        """Stop sharing with the other ranks, if one process made the dataset and then started them all."""
        is_rank = torch.distributed.is_available() and torch.distributed.is_initialized()
        if self._owner != os.getpid() and is_rank and not torch.utils.data.get_worker_info():
            self._share()

    def start_of(self, epoch: int) -> State:
        return msgspec.structs.replace(self._initial_state, epoch=epoch)

    def begin(self, epoch: int) -> None:
        self.epoch, self._state_size, self._finished_generation = epoch, 0, 0

    @property
    def is_loaded(self) -> bool:
        return self._state_size > 0

    @property
    def state(self) -> State:
        """Returns the position that was last set or loaded."""
        if (size := self._state_size) > self._encoded_state.nbytes:
            raise OptionError("this state is too long for workers that are running; load it before the loader starts")
        if size:
            return msgspec.msgpack.decode(self._encoded_state.numpy().view(np.uint8)[:size].tobytes(), type=State)
        return self.start_of(self.epoch)

    def load(self, state: State) -> None:
        """Move to a saved position, and forget all passes."""
        encoded = msgspec.msgpack.encode(state)
        if len(encoded) > self._encoded_state.nbytes:
            self._encoded_state = _shared_copy(np.zeros(len(encoded) // 4, np.int64))
        self._encoded_state.numpy().view(np.uint8)[: len(encoded)] = np.frombuffer(encoded, np.uint8)
        self.begin(state.epoch)
        self._state_size = len(encoded)
        self._passes.zero_()
        self.generation += 1

    def state_in(self, epoch: int) -> State:
        """Return the loaded position if it is in this epoch, and otherwise the epoch's start."""
        return self.state if epoch == self.epoch else self.start_of(epoch)

    @property
    def finished_epoch(self) -> int | None:
        """Returns the epoch of the last pass that all workers have ended since the position was set or loaded."""
        return self._finished_epoch if self._finished_generation == self.generation else None

    def end_pass(self, pass_id: int, epoch: int, generation: int, workers: int, worker: int) -> None:
        """Record that one worker has yielded all its rows. The last worker to do so finishes the pass."""
        if workers:
            self._ended[worker] = pass_id
        if bool((self._ended[:workers] == pass_id).all()):
            self.finish(epoch, generation)

    def finish(self, epoch: int, generation: int) -> None:
        """Record that a pass has finished, unless the position has since moved or a later epoch has finished."""
        if generation == self.generation and epoch >= (self.finished_epoch or 0):
            self._finished_epoch, self._finished_generation = epoch, generation

    def move_to(self, epoch: int) -> None:
        """Move to the start of an epoch, and forget the passes of other epochs."""
        self.begin(epoch)
        table = self._passes.numpy()
        table[table[:, PassRecord._fields.index("epoch")] != epoch] = 0
        self.generation += 1

    def begin_pass(self, workers: int, record: PassRecord) -> Any:
        """Store the record, and return a shared buffer in whose item 0 the pass counts its yielded rows."""
        row = self._passes.numpy()[workers]
        earlier = PassRecord(*row.tolist())
        yielded = earlier.yielded if (earlier.epoch, earlier.skipped) == (record.epoch, record.skipped) else 0
        row[:] = record._replace(yielded=yielded, started=time.monotonic_ns())
        return row.data

    def passes(self) -> dict[int, PassRecord]:
        """Return the latest pass for each `num_workers` that has been used, keyed by that number, oldest first."""
        table = self._passes.numpy()
        started = table[:, PassRecord._fields.index("started")]
        used = sorted(np.flatnonzero(started).tolist(), key=started.__getitem__)
        return {workers: PassRecord(*table[workers].tolist()) for workers in used}


_INSTANCES: weakref.WeakSet[SharedState] = weakref.WeakSet()


def _before_fork() -> None:
    """Give this rank its own shared memory, since it may fork loader workers without having called the dataset."""
    for shared in list(_INSTANCES):
        shared.detach_from_other_ranks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
