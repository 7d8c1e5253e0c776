"""A dsio dataset for PyTorch's `DataLoader`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed
import torch.utils.data

from dsio.api.dataset import Dataset
from dsio.api.sampling import Position, Sampler
from dsio.errors import OptionError

__all__ = ["IterableDataset"]

_EPOCH, _ROWS, _BATCH_SIZE, _WORKERS = range(4)


class IterableDataset(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Gives each row once an epoch, split over ranks and loader workers.

    Where the ranks do not divide the rows, `remainder` decides: "pad" repeats fewer than `world_size` rows, "drop"
    leaves out as many, and "uneven" gives some ranks one row more. `transform` is applied to each row.
    """

    def __init__(
        self,
        dataset: Dataset,
        seed: int = 0,
        *,
        shuffle: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        remainder: str = "pad",
        transform: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise OptionError(f"this takes one split of a stored dataset, not a {type(dataset).__name__}")
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if rank is None:
            rank = torch.distributed.get_rank() if is_distributed else 0
        if world_size is None:
            world_size = torch.distributed.get_world_size() if is_distributed else 1
        self._sampler = Sampler.of(dataset, seed if shuffle else None, rank, world_size, remainder)
        self._dataset, self._transform = dataset, transform
        self._shared = torch.tensor([0, 0, 1, 0]).share_memory_()  # so that persistent workers see a new epoch
        self._given = 0  # by this copy, in its running pass
        self._skip = 0

    def __len__(self) -> int:
        return self._sampler.rank_rows

    def set_epoch(self, epoch: int) -> None:
        """A loaded position holds until the epoch changes."""
        if epoch != self._shared[_EPOCH]:
            self._shared[_EPOCH], self._shared[_ROWS], self._given, self._skip = epoch, 0, 0, 0

    def __iter__(self) -> Iterator[Any]:
        worker = torch.utils.data.get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 0)
        epoch, rows, batch_size, saved_workers = self._shared.tolist()
        if rows and max(1, saved_workers) != max(1, workers):
            raise OptionError(f"this position was saved with num_workers={saved_workers}; resume with the same number")
        self._shared[_WORKERS] = workers
        role, skip = Position(rows, batch_size).of_worker(number, max(1, workers))
        self._given, self._skip = skip + self._skip, 0
        if not worker:
            self._shared[_ROWS] = 0
        return self._rows(self._sampler.windows(epoch, role, max(1, workers), self._given))

    def _rows(self, windows: Iterator[Any]) -> Iterator[Any]:
        for window in windows:
            for row in self._dataset.select(window):
                self._given += 1
                yield self._transform(row) if self._transform else row

    def state_dict(self, batches: int | None = None, batch_size: int | None = None) -> dict[str, Any]:
        """With loader workers only the training loop knows how far it is: give the `batches` taken this epoch."""
        epoch, rows, saved_batch_size, workers = self._shared.tolist()
        state = {"epoch": epoch, "order": self._sampler.identity, "workers": workers}
        if batches is not None and batch_size is not None:
            return state | {"rows": batches * batch_size, "batch_size": batch_size}
        if torch.utils.data.get_worker_info():  # torchdata's StatefulDataLoader asks each worker
            return state | {"worker_rows": self._given}
        if workers and not rows:
            raise OptionError(
                "loader workers read ahead, so say how far training is: state_dict(batches=…, batch_size=…)"
            )
        return state | {"rows": rows or self._given, "batch_size": saved_batch_size}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["order"] != self._sampler.identity:
            raise OptionError("this state was saved with another dataset, seed or world size")
        self._shared[:] = torch.tensor(
            [state["epoch"], state.get("rows", 0), state.get("batch_size", 1), state["workers"]]
        )
        self._given, self._skip = 0, state.get("worker_rows", 0)
