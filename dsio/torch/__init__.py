"""A dsio dataset for PyTorch's `DataLoader`."""

import operator
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
import torch
import torch.utils.data

from dsio.api.dataset import Dataset
from dsio.api.mixing import Mix, as_mix
from dsio.api.windows import Windows
from dsio.errors import OptionError
from dsio.sizes import parse_bytes
from dsio.storage.disk_cache import DiskCache
from dsio.torch._callers import (
    Caller,
    PreparedLoader,
    find_caller,
    is_called_by_loader,
    is_counted_by_hugging_face_trainer,
    starting_iterator,
)
from dsio.torch._passes import Passes
from dsio.torch._ranks import Ranks
from dsio.torch._saving import checked_state, current_state
from dsio.torch._schedule import AcceleratePass, Schedule, Steps
from dsio.training.assignment import REMAINDERS, Team
from dsio.training.epoch_reader import Loading

__all__ = ["IterableDataset"]


def _bytes_in(name: str, size: str | int) -> int:
    if not (count := parse_bytes(size)):
        raise OptionError(f"{name} takes a size such as 256MB, not {size!r}")
    return count


def _whole(name: str, value: Any, least: int) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise OptionError(f"{name} takes a whole number from {least} on, not {value!r}")
    return int(value)


class IterableDataset(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Gives each row once an epoch, split over ranks and loader workers. docs/training.md has the options."""

    def __init__(
        self,
        dataset: Dataset | Windows | Mix,
        seed: int = 0,
        *,
        shuffle: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        remainder: str = "pad",
        transform: Callable[[dict[str, Any]], Any] | None = None,
        batch_size: int | None = None,
        shuffle_buffer: str | int = "256MB",
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: str | int | None = None,
    ) -> None:
        ranks = Ranks(
            None if rank is None else _whole("rank", rank, 0),
            None if world_size is None else _whole("world_size", world_size, 1),
            remainder,
            None if batch_size is None else _whole("batch_size", batch_size, 1),
        )
        ranks.own_place()
        if remainder not in REMAINDERS:
            raise OptionError(f"remainder takes 'pad', 'drop' or 'uneven', not {remainder!r}")
        if cache_size is not None and cache_dir is None:
            raise OptionError("cache_size needs a cache_dir")
        mixed = as_mix(dataset)
        readers = mixed._readers
        if cache_dir is not None:
            size = None if cache_size is None else _bytes_in("cache_size", cache_size)
            readers = [reader.cached(DiskCache(cache_dir, size, reader.contents())) for reader in readers]
        used_seed = _whole("seed", seed, 0) if shuffle and seed is not None else None
        loading = Loading(readers, mixed.counts, used_seed, _bytes_in("shuffle_buffer", shuffle_buffer))
        self._passes = Passes(loading, ranks, Schedule(loading), transform)

    def _own_passes(self) -> Passes:
        self._passes.schedule.shared.leave_other_ranks()
        if not torch.utils.data.get_worker_info():
            self._passes.finish_watched()
        return self._passes

    def _before_worker_starts(self) -> Caller:
        passes, caller, (iterator, _) = self._own_passes(), find_caller(self._as_source()), starting_iterator()
        if iterator is not None:
            passes.watch(iterator, caller)
        return caller

    def _as_source(self) -> "IterableDataset | None":
        """Return the dataset, unless a subclass stands between its rows and the loader."""
        return self if type(self).__iter__ is IterableDataset.__iter__ else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_passes": self._passes.for_worker(self._before_worker_starts())}

    def __len__(self) -> int:
        """Return the rows that this rank gives in a whole epoch. For Accelerate, which splits them, those are all."""
        ranks, caller = self._passes.ranks, find_caller(self._as_source())
        if ranks.world_size is None and is_counted_by_hugging_face_trainer():
            return self._passes.loading.count
        rank, world_size = ranks.place(caller) if caller.accelerate else ranks.own_place()
        return Team(world_size, 1, ranks.remainder).rank_rows(self._passes.loading.count, rank)

    def __iter__(self) -> Iterator[Any]:
        return self._own_passes().start(self._as_source())

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the following passes. A loaded position holds until the epoch changes.

        Until this is called, each finished pass moves on to the next epoch.
        """
        passes, epoch = self._own_passes(), operator.index(epoch)
        if loader := PreparedLoader.find():
            caller = find_caller(self._as_source())
            steps = Steps.of(caller, passes.ranks.team(caller, caller.loader.workers))
            passes.schedule.follow_accelerate(epoch, AcceleratePass(loader, caller, steps))
        else:
            passes.schedule.set_epoch(epoch)
            passes.forget(but_of_epoch=epoch)

    def state_dict(self, batches: int | None = None, batch_size: int | None = None) -> dict[str, Any]:
        """Return the position as plain values.

        With loader workers only the training loop knows how far it is, so give the `batches` that it has taken in
        this epoch, and their `batch_size`. Under Accelerate neither is needed.
        """
        passes = self._own_passes()
        own_size = passes.ranks.batch_size
        if own_size and batch_size not in (None, own_size):
            raise OptionError(f"this dataset was made for batches of {own_size}, not {batch_size}")
        batches, batch_size = (None if number is None else operator.index(number) for number in (batches, batch_size))
        return dict(msgspec.to_builtins(current_state(passes, batches, batch_size or own_size)))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state of any rank, at any world size and number of workers."""
        passes, worker = self._own_passes(), torch.utils.data.get_worker_info()
        shared, loaded = passes.schedule.shared, checked_state(state, passes.loading, worker.id if worker else 0)
        passes.asked_before_load = shared.asked_epoch
        if worker:
            passes.restored = loaded
            shared.begin(max(loaded.epoch, passes.asked_before_load))
        else:
            passes.schedule.load(loaded, is_called_by_loader())
            passes.forget()


def _before_fork() -> None:
    """Do for a forked loader worker what pickling does for a spawned one."""
    if isinstance(dataset := starting_iterator()[1], IterableDataset):
        dataset._before_worker_starts()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
