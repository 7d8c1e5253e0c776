"""How far an epoch is: a list of who has taken how much, from which the rows that are left follow."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from dsio.training.assignment import Deal, Places, Team, nested


class Leg(msgspec.Struct, frozen=True):
    """Each rank of a team has taken so many batches, from its workers in turn.

    With a `worker`, only that one of each rank is known of, and so only its rows are dealt again.
    """

    team: Team
    batches: int
    batch_size: int
    worker: int | None = None


class State(msgspec.Struct, frozen=True, kw_only=True):
    """What `state_dict` gives. It keeps the settings of the epoch's order, since a new reader may have others."""

    data: str
    seed: int | None
    epoch: int
    block_rows: list[int]  # of each dataset; 0 for its stored batches
    reach: int
    first_order: tuple[int, Team] | None = (
        None  # the rows of a block and the team, if the first release began the epoch
    )
    takes_turns: bool = False  # whether a mix's epochs cover its datasets in turn; false in states of version 0.1
    legs: list[Leg] = []
    batches: int | None = 0  # that the training loop has counted, where it has said so

    def with_leg(self, leg: Leg, batches: int | None) -> "State":
        legs = self.legs
        if legs and msgspec.structs.replace(legs[-1], batches=leg.batches) == leg:
            legs, leg = legs[:-1], msgspec.structs.replace(leg, batches=legs[-1].batches + leg.batches)
        return msgspec.structs.replace(self, legs=[*legs, leg] if leg.batches else legs, batches=batches)

    def batches_of(self, batch_size: int) -> int:
        """So far in this epoch."""
        rows = sum(leg.batches * leg.batch_size for leg in self.legs)
        return -(-rows // batch_size) if self.batches is None else self.batches


class Taken(NamedTuple):
    """The rows of each of a rank's lanes, and the lane whose turn is next."""

    rows: list[int]
    turn: int


def taken_of(lengths: Sequence[int], legs: Sequence[Leg]) -> Taken:
    """A loader draws a batch from each worker in turn, and passes over those that have ended."""
    rows, turn = [0] * len(lengths), 0
    for leg in legs:
        batches = leg.batches
        lanes = range(len(lengths)) if leg.worker is None else [leg.worker]
        while batches and (running := [it for it in lanes if rows[it] < lengths[it]]):
            running = sorted(running, key=lambda it: (it - turn) % len(lengths))[:batches]
            rounds = min(batches // len(running), *(-((rows[it] - lengths[it]) // leg.batch_size) for it in running))
            for it in running:
                rows[it] = min(lengths[it], rows[it] + rounds * leg.batch_size)
            batches, turn = batches - rounds * len(running), (running[-1] + 1) % len(lengths)
    return Taken(rows, turn)


def _rest(deal: Deal, legs: Sequence[Leg]) -> Places:
    for_lengths = functools.cache(lambda *lengths: taken_of(lengths, legs).rows)
    alone = legs[-1].worker if legs else None
    workers = range(deal.team.workers) if alone is None else [alone]
    return deal.rest(lambda rank: for_lengths(*deal.team.lengths(deal.count, rank)), workers)


class Seat(NamedTuple):
    """Where one worker goes on: the lane of which number, in which deal, and after how many of its rows."""

    deal: Deal
    worker: int
    taken: int

    def rows_left(self, rank: int) -> int:
        return self.deal.team.lengths(self.deal.count, rank)[self.worker] - self.taken


def seat(
    first: Callable[[Team], Deal],
    again: Callable[[Places, Team], Deal],
    legs: list[Leg],
    team: Team,
    rank: int,
    worker: int,
) -> Seat:
    """A team that is the last one keeps its lanes, and so its order. Any other is dealt what is left."""
    alone = legs[-1].worker if legs else None
    if alone is not None and legs[-1].team != team:
        team = team._replace(workers=1)
    runs = [(its, list(run)) for its, run in itertools.groupby(legs, lambda leg: leg.team)]
    deal = first(runs[0][0] if runs else team)
    own: list[Leg] = []
    rests: list[Places] = []
    for its_team, run in [*runs, (team, [])]:
        if its_team != deal.team:
            rests.append(_rest(deal, own))
            deal, own = again(Places(rests[-1].size, np.arange), its_team), []
        own += run
    if rests:
        deal = again(nested(rests), team)
    taken = taken_of(team.lengths(deal.count, rank), own)
    number = (worker + taken.turn) % team.workers if alone is None else min(alone, team.workers - 1)
    return Seat(deal, number, taken.rows[number])
