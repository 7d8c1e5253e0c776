"""What the training loop and the loader's workers tell each other, also workers that outlive an epoch."""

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
from dsio.features.columnar import Ints
from dsio.training.state import State

ENDED = 2**62  # in place of the rows that a worker has given, once it has no more

_STATE_BYTES, _MOST_WORKERS = 2**16, 1024


class PassRecord(NamedTuple):
    """What the first worker of a pass has noted about it."""

    given: int  # the most rows that this worker has given in the epoch
    started: int  # in nanoseconds
    epoch: int
    skipped: int  # the batches that it left out, since Lightning had trained on them before a resume
    team_batch_size: int  # of which each worker's share is a multiple
    batch_size: int  # the loader's; 0 if that is not known
    drop_last: int
    in_order: int
    is_accelerate: int


def _shared_copy(values: Ints) -> Any:
    """Return the values as a tensor in shared memory.

    The public `share_memory_` copies with OpenMP threads, and so hangs in a forked process whose parent has used those.
    """
    tensor = torch.empty(0, dtype=torch.int64).set_(torch.UntypedStorage._new_shared(values.nbytes)).view(values.shape)
    tensor.numpy()[:] = values
    return tensor


class _Number:
    """An attribute of `Shared` that lies in its shared memory."""

    def __init__(self, index: int) -> None:
        self._index = index

    def __get__(self, shared: "Shared", _: Any) -> int:
        return int(shared._numbers.numpy()[self._index])

    def __set__(self, shared: "Shared", value: int) -> None:
        shared._numbers.numpy()[self._index] = value


class Shared:
    """Values in shared memory, so that the copies of a dataset in forked and spawned workers act as one."""

    epoch = _Number(0)
    is_epoch_set = _Number(1)  # whether the program calls `set_epoch`
    is_asked = _Number(2)  # whether no row has been read since the last `set_epoch`
    is_led_by_accelerate = _Number(3)  # whether Accelerate's calls of `set_epoch` reach the dataset
    generation = _Number(4)  # counts the changes of position, after which the end of an earlier pass means nothing
    trainer_offset = _Number(5)  # the dataset's epoch minus that of a trainer which does not call `set_epoch`
    offset_generation = _Number(6)  # in which that offset was found
    _state_size = _Number(7)
    _finished_epoch = _Number(8)
    _finished_generation = _Number(9)

    def __init__(self, fresh: State) -> None:
        self._fresh = fresh
        self._numbers = torch.zeros(10, dtype=torch.int64)
        self._text = torch.zeros(_STATE_BYTES // 8, dtype=torch.int64)
        self._passes = torch.zeros(_MOST_WORKERS + 1, len(PassRecord._fields), dtype=torch.int64)  # by their workers
        self._ended = torch.zeros(_MOST_WORKERS, dtype=torch.int64)  # the last pass that each worker has ended
        self._share()
        self.generation = 1

    def _share(self) -> None:
        """Move the values into new shared memory, which belongs to this process and the workers that it starts."""
        self._numbers, self._text, self._passes, self._ended = (
            _shared_copy(tensor.numpy()) for tensor in (self._numbers, self._text, self._passes, self._ended)
        )
        self._owner = os.getpid()
        _INSTANCES.add(self)

    def __setstate__(self, values: dict[str, Any]) -> None:
        vars(self).update(values)
        _INSTANCES.add(self)
        if not self._numbers.is_shared():  # only the pickler of `multiprocessing` keeps the memory shared
            self._share()

    def leave_other_ranks(self) -> None:
        """Stop sharing with the other ranks, if one process made the dataset and then started them all."""
        is_rank = torch.distributed.is_available() and torch.distributed.is_initialized()
        if self._owner != os.getpid() and is_rank and not torch.utils.data.get_worker_info():
            self._share()

    def start_of(self, epoch: int) -> State:
        return msgspec.structs.replace(self._fresh, epoch=epoch)

    def begin(self, epoch: int) -> None:
        self.epoch, self._state_size, self._finished_generation = epoch, 0, 0

    @property
    def is_loaded(self) -> bool:
        return self._state_size > 0

    @property
    def state(self) -> State:
        """The position that was last set or loaded."""
        if (size := self._state_size) > self._text.nbytes:
            raise OptionError("this state is too long for workers that are running; load it before the loader starts")
        if size:
            return msgspec.msgpack.decode(self._text.numpy().view(np.uint8)[:size].tobytes(), type=State)
        return self.start_of(self.epoch)

    @state.setter
    def state(self, state: State) -> None:
        text = msgspec.msgpack.encode(state)
        if len(text) > self._text.nbytes:
            self._text = _shared_copy(np.zeros(len(text) // 4, np.int64))
        self._text.numpy().view(np.uint8)[: len(text)] = np.frombuffer(text, np.uint8)
        self.begin(state.epoch)
        self._state_size = len(text)

    def state_in(self, epoch: int) -> State:
        """Return the loaded position if it lies in this epoch, and else the epoch's start."""
        return self.state if epoch == self.epoch else self.start_of(epoch)

    @property
    def asked_epoch(self) -> int:
        """That of a `set_epoch` after which no row has been read; else -1."""
        return self.epoch if self.is_asked else -1

    @property
    def finished_epoch(self) -> int | None:
        """The epoch of the last pass that all its workers have ended, since the position was set or loaded."""
        return self._finished_epoch if self._finished_generation == self.generation else None

    def end_pass(self, pass_id: int, epoch: int, generation: int, workers: int, worker: int) -> None:
        """Note that one worker has given all its rows. The last one to do so finishes the pass."""
        if workers:
            self._ended[worker] = pass_id
        if bool((self._ended[:workers] == pass_id).all()):
            self.finish(epoch, generation)

    def finish(self, epoch: int, generation: int) -> None:
        """Note that a pass has finished, unless the position has been moved or a later epoch finished since."""
        if generation == self.generation and epoch >= (self.finished_epoch or 0):
            self._finished_epoch, self._finished_generation = epoch, generation

    def move_to(self, position: State | int) -> None:
        """Go to a state or to the start of an epoch, and forget the passes so far, but for those of that epoch."""
        if isinstance(position, State):
            self.state = position
            self._passes.zero_()
        else:
            self.begin(position)
            table = self._passes.numpy()
            table[table[:, PassRecord._fields.index("epoch")] != position] = 0
        self.generation += 1

    def begin_pass(self, workers: int, record: PassRecord) -> Any:
        """Store the record, and return where the pass is to note how many rows it has given, as item 0."""
        row = self._passes.numpy()[workers]
        earlier = PassRecord(*row.tolist())
        given = earlier.given if (earlier.epoch, earlier.skipped) == (record.epoch, record.skipped) else 0
        row[:] = record._replace(given=given, started=time.monotonic_ns())
        return row.data

    def passes(self) -> dict[int, PassRecord]:
        """Return the last pass of each number of workers that has been used, oldest first."""
        table = self._passes.numpy()
        started = table[:, PassRecord._fields.index("started")]
        used = sorted(np.flatnonzero(started).tolist(), key=started.__getitem__)
        return {workers: PassRecord(*table[workers].tolist()) for workers in used}


_INSTANCES: weakref.WeakSet[Shared] = weakref.WeakSet()


def _before_fork() -> None:
    """A rank may fork its loader's workers without having called the dataset."""
    for shared in list(_INSTANCES):
        shared.leave_other_ranks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
