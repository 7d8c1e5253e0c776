"""Deciding who splits the rows over the processes: the dataset itself, or Accelerate."""

from dataclasses import dataclass

import torch.distributed

from dsio.errors import OptionError
from dsio.torch._callers import Caller
from dsio.training.assignment import Team

CANNOT_TELL = (
    "Accelerate runs on several processes, and dsio cannot tell whether it splits this dataset's rows over them. "
    "If it does, or all need the same rows, make the dataset with rank=0, world_size=1; "
    "if not, with rank=accelerator.process_index, world_size=accelerator.num_processes"
)


@dataclass
class Ranks:
    """The options that say how the rows are split, and what the process group adds to them."""

    rank: int | None
    world_size: int | None
    remainder: str
    batch_size: int | None
    _of_group: tuple[int, int] = (0, 1)  # kept for spawned workers, which have no process group

    def own_place(self) -> tuple[int, int]:
        """Return the rank and the world size. They are asked anew, since a process group may be started later."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._of_group = torch.distributed.get_rank(), torch.distributed.get_world_size()
        world_size = self.world_size or self._of_group[1]
        rank = self.rank if self.rank is not None else self._of_group[0] if world_size > 1 else 0
        if rank >= world_size:
            raise OptionError(f"rank {rank} is not one of {world_size} ranks")
        return rank, world_size

    def place(self, caller: Caller) -> tuple[int, int]:
        """Return the rank and the world size by which the dataset splits its rows for this caller."""
        own, accelerate = self.own_place(), caller.accelerate
        if caller.is_unclear and self.world_size is None:
            raise OptionError(CANNOT_TELL)
        if not (accelerate and caller.is_split):
            return own
        if self.world_size not in (None, 1) and own != (accelerate.process_index, accelerate.processes):
            raise OptionError(
                f"Accelerate splits the rows over {accelerate.processes} processes, and rank={own[0]}, "
                f"world_size={own[1]} would split them again; make the dataset without rank and world_size"
            )
        return 0, 1

    def team(self, caller: Caller, workers: int) -> Team:
        """Return who reads the rows for this caller.

        Trainers stop after `len(loader)` batches, and Accelerate cuts or pads a short one. So under them only the
        last batch may be short, whether or not the dataset was told the batch size.
        """
        batch_size = (self.batch_size or 1) * caller.shards
        if (caller.accelerate or caller.is_lightning) and (caller.loader.is_direct or not self.batch_size):
            batch_size = caller.batch_rows
        return Team(self.place(caller)[1], max(1, workers), self.remainder, batch_size if workers > 1 else 1)
