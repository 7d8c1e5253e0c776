"""What every source gives the pipeline, and how it is cut into units."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import msgspec
import numpy as np

from dsio.features.columnar import Ints, Mask
from dsio.features.types import Columns
from dsio.sources.batch import Batch
from dsio.sources.context import Context
from dsio.store.records import Counts

T = TypeVar("T")
Input = tuple[str, int, str]  # a file's URL, size and stamp
Tick = Callable[[int], None]

_LEAST_UNIT_BYTES = 2**25


class Unit(msgspec.Struct, frozen=True, gc=False):
    """A small record of one task's work. Its fields are its identity, so they include its files' stamps."""

    split: str
    weight: int  # about the bytes that it reads

    def batches(self, context: Context) -> Iterator[Batch]:
        raise NotImplementedError


class Reread(Exception):
    """The unit must start again, with `Context.careful` set."""


@dataclass
class Plan:
    splits: list[str]
    units: list[Unit]
    inputs: list[Input] = field(default_factory=list)
    features: Columns = field(default_factory=dict)  # of the source's columns, as far as planning saw them
    copied: frozenset[str] = frozenset()  # columns whose files are shared by many rows
    shared: dict[str, Any] = field(default_factory=dict)
    counts: Counts = field(default_factory=Counts)
    warnings: list[str] = field(default_factory=list)


class Source(Protocol):
    names: list[str]  # for people
    identity: Any  # with the options, what makes two runs one job
    is_dict: bool
    info: dict[str, Any]
    one_pass: bool  # it can be read only once, and only in this process
    functions: list[Any]  # the user's code that makes the rows

    def discover(self, output: str | None, tick: Tick) -> dict[str, Input]:
        """Look at the source as it is now. Returns its inputs by URL."""

    def landmarks(self) -> list[Input]:
        """A few files by which a worker can tell that it sees this source."""

    def plan(self, context: Context, skip: set[str], local_output: bool, tick: Tick) -> Plan:
        """Cut what `discover` found, but for the inputs in `skip`, into units."""


def unit_target(total: float, shard_size: int) -> int:
    """About a sixteenth of the source. A power of two, so that a small change to the source moves few cuts."""
    share = 1 << max(0, int(total // 16).bit_length() - 1)
    return max(1, min(max(share, _LEAST_UNIT_BYTES), int(0.95 * shard_size)))


class Packer(Generic[T]):
    """Gathers runs of weighted items, in order, into groups of about `target`."""

    def __init__(self, target: int) -> None:
        self._target = target
        self.groups: list[list[T]] = []
        self.weights: list[int] = []

    def add(self, weights: Ints, run: Callable[[int, int], T], may_start: Mask | None = None) -> None:
        """`run(start, stop)` makes the piece for these items. A group begins only where `may_start` is set."""
        before = np.concatenate([[0], np.cumsum(weights)])
        cuts = np.arange(len(weights)) if may_start is None else np.flatnonzero(may_start)
        cuts = np.append(cuts, len(weights))
        start = 0
        while start < len(weights):
            next_cut = int(cuts[np.searchsorted(cuts, start, "right")])
            is_full = self.groups and self.weights[-1] + before[next_cut] - before[start] > self._target
            if not self.groups or (is_full and (may_start is None or may_start[start])):
                self.groups.append([])
                self.weights.append(0)
            fitting = np.searchsorted(before, before[start] + self._target - self.weights[-1], "right") - 1
            stop = max(next_cut, int(cuts[max(0, np.searchsorted(cuts, fitting, "right") - 1)]))
            self.groups[-1].append(run(start, stop))
            self.weights[-1] += int(before[stop] - before[start])
            start = stop

    def __iter__(self) -> Iterator[tuple[list[T], int]]:
        return zip(self.groups, self.weights, strict=True)
