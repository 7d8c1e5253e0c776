"""Records a position in an epoch as a history of consumed batches, and derives where each worker continues."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from dsio.training.assignment import Assignment, Slots, Topology, composed
from dsio.training.legacy_order import LegacyAssignment
from dsio.training.rng import key_of


class Consumed(Struct, frozen=True):
    """Records that each rank of a topology has consumed a number of batches, from its workers in turn."""

    topology: Topology = field(name="team")
    batches: int
    batch_size: int
    worker: int | None = None  # If set, only this worker of each rank is known, and only its rows are reassigned.


class State(Struct, frozen=True, kw_only=True):
    """Contains what `state_dict` returns. It stores the order's settings, since the next reader may have others."""

    fingerprint: str = field(name="data")
    seed: int | None
    epoch: int
    block_rows: list[int]  # for each dataset; 0 means its stored batches
    shuffle_window: int = field(name="reach")
    legacy_order: tuple[int, Topology] | None = field(default=None, name="first_order")  # block rows and topology
    rotates_rows: bool = field(default=False, name="takes_turns")  # over a mix's epochs; false in states of version 0.1
    history: list[Consumed] = field(default=[], name="legs")
    batches: int | None = 0  # the training loop's own count, if known

    def with_consumed(self, entry: Consumed, batches: int | None) -> "State":
        """Return the state with an entry added to its history, or merged into a last entry with the same settings."""
        history = self.history
        if history and replace(history[-1], batches=entry.batches) == entry:
            history, entry = history[:-1], replace(entry, batches=history[-1].batches + entry.batches)
        return replace(self, history=[*history, entry] if entry.batches else history, batches=batches)

    def batches_consumed(self, batch_size: int) -> int:
        rows = sum(entry.batches * entry.batch_size for entry in self.history)
        return -(-rows // batch_size) if self.batches is None else self.batches


def upgrade_legacy_state(saved: Mapping[str, Any], initial: State, count: int, worker: int) -> State | None:
    """Convert a state from before dsio 0.1.0. Return None if its seed or its dataset's length is different."""
    saved_count, block_rows, seed, world_size, remainder = saved["order"]
    if (saved_count, seed, len(initial.block_rows)) != (count, initial.seed, 1):
        return None
    topology = Topology(world_size, max(1, saved["workers"]), remainder)
    state = replace(initial, epoch=saved["epoch"], legacy_order=(block_rows, topology))
    if "worker_rows" in saved:
        return replace(state, history=[Consumed(topology, saved["worker_rows"], 1, worker)])
    batches, size = saved["rows"] // saved["batch_size"], saved["batch_size"]
    entry = Consumed(topology, batches, size) if topology.workers > 1 else Consumed(topology, saved["rows"], 1)
    return state.with_consumed(entry, batches if size > 1 else None)


def _replay(lengths: Sequence[int], history: Sequence[Consumed]) -> tuple[list[int], int]:
    """Return the rows consumed from each of a rank's workers, and the worker whose turn is next.

    A loader takes one batch from each worker in turn, and skips the workers that are exhausted.
    """
    rows, turn = [0] * len(lengths), 0
    for entry in history:
        batches, size = entry.batches, entry.batch_size
        workers = range(len(lengths)) if entry.worker is None else [entry.worker]
        while batches and (active := [worker for worker in workers if rows[worker] < lengths[worker]]):
            active = sorted(active, key=lambda worker: (worker - turn) % len(lengths))[:batches]
            rounds = min(batches // len(active), *(-((rows[worker] - lengths[worker]) // size) for worker in active))
            for worker in active:
                rows[worker] = min(lengths[worker], rows[worker] + rounds * size)
            batches, turn = batches - rounds * len(active), (active[-1] + 1) % len(lengths)
    return rows, turn


def _remaining(assignment: Assignment | LegacyAssignment, history: Sequence[Consumed]) -> Slots:
    topology, only_worker = assignment.topology, history[-1].worker if history else None
    consumed = functools.cache(lambda *lengths: _replay(lengths, history)[0])
    workers = range(topology.workers) if only_worker is None else [only_worker]
    return assignment.remaining(lambda rank: consumed(*topology.worker_rows(assignment.count, rank)), workers)


class Cursor(NamedTuple):
    """Locates a worker in an epoch: whose share of the slots it continues, and how many of them are consumed."""

    assignment: Assignment | LegacyAssignment
    rank: int
    worker: int
    consumed: int

    @property
    def rows_left(self) -> int:
        return self.assignment.topology.worker_rows(self.assignment.count, self.rank)[self.worker] - self.consumed


def find_cursor(state: State, count: int, topology: Topology, rank: int, worker: int) -> Cursor:
    """Replay a state's history to find where a worker continues an epoch of `count` rows.

    An unchanged topology keeps its row order. After each change, the remaining rows are reassigned.
    """

    def assign(slots: Slots, topology: Topology) -> Assignment:
        return Assignment(slots, topology, state.shuffle_window, key_of(state.seed, state.epoch, slots.size))

    only_worker = state.history[-1].worker if state.history else None
    if only_worker is not None and state.history[-1].topology != topology:
        topology = topology._replace(workers=1)
    history = [*state.history, Consumed(topology, 0, 1)]
    assignment: Assignment | LegacyAssignment = assign(Slots(count, np.arange), history[0].topology)
    if state.legacy_order:
        assignment = LegacyAssignment(count, *state.legacy_order, state.seed, state.epoch)
    since_change: list[Consumed] = []
    selections: list[Slots] = []
    for entry in history:
        if entry.topology != assignment.topology:
            selections.append(_remaining(assignment, since_change))
            assignment, since_change = assign(Slots(selections[-1].size, np.arange), entry.topology), []
        since_change.append(entry)
    if selections:
        assignment = assign(composed(selections), topology)
    consumed, turn = _replay(topology.worker_rows(assignment.count, rank), since_change)
    stream = (worker + turn) % topology.workers if only_worker is None else min(only_worker, topology.workers - 1)
    return Cursor(assignment, rank, stream, consumed[stream])
