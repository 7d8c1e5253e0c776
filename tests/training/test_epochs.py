"""Each row once, over any ranks, workers, stopping points and changes between them."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsio.training.assignment import EvenDeal, Places, Team
from dsio.training.epoch import EvenBlocks, Mixed, Share, StoredBlocks
from dsio.training.rng import permuted
from dsio.training.state import Leg, seat


def batches_of_rank(count, reach, legs, team, rank, batch_size):
    """As a loader draws them."""

    def deal(places, team):
        return EvenDeal(places, team, reach, key=places.size)

    lanes = []
    for worker in range(team.workers):
        at = seat(lambda team: deal(Places(count, np.arange), team), deal, legs, team, rank, worker)
        given, fetched, padding = at.deal.lane(rank, at.worker, at.taken)
        places = given.between(0, given.size).tolist()
        assert sorted(fetched.between(0, fetched.size)) == sorted(places)
        places += padding
        lanes.append([places[start : start + batch_size] for start in range(0, len(places), batch_size)])
    return [batch for turn in itertools.zip_longest(*lanes) for batch in turn if batch]


def teams(remainders=("pad", "drop", "uneven")):
    return st.builds(Team, st.integers(1, 5), st.integers(1, 4), st.sampled_from(remainders), st.sampled_from([1, 4]))


REACHES = st.sampled_from([0, 1, 7, 50, 5000])


@given(st.integers(0, 300), REACHES, st.lists(teams(), min_size=1, max_size=5), st.data())
def test_each_row_comes_once_through_any_changes(count, reach, changes, data):
    legs, seen = [], set()
    for team in changes:
        batch_size = data.draw(st.integers(1, 7))
        by_rank = [batches_of_rank(count, reach, legs, team, rank, batch_size) for rank in range(team.world_size)]
        rest = Counter(place for batches in by_rank for batch in batches for place in batch)
        unseen, repeated = set(range(count)) - seen, rest.total() - len(rest.keys() - seen)
        assert repeated < (team.world_size if team.remainder == "pad" else 1)
        assert len(unseen - rest.keys()) < (team.world_size if team.remainder == "drop" else 1)
        assert rest.keys() <= set(range(count))
        assert team.remainder == "uneven" or len({tuple(map(len, batches)) for batches in by_rank}) == 1
        steps = data.draw(st.integers(0, len(by_rank[0])))
        seen |= {place for batches in by_rank for batch in batches[:steps] for place in batch}
        legs += [Leg(team, steps, batch_size)] if steps else []


@given(st.integers(1, 200), REACHES, teams(), st.integers(1, 7), st.data())
def test_the_same_team_goes_on_with_exactly_the_remaining_batches(count, reach, team, batch_size, data):
    rank, legs, done = data.draw(st.integers(0, team.world_size - 1)), [], 0
    whole = batches_of_rank(count, reach, [], team, rank, batch_size)
    for _ in range(2):
        legs.append(Leg(team, data.draw(st.integers(0, len(whole) - done)), batch_size))
        done += legs[-1].batches
        assert batches_of_rank(count, reach, legs, team, rank, batch_size) == whole[done:]


@given(st.integers(0, 200), teams(), st.integers(1, 9))
def test_a_known_batch_size_leaves_one_short_batch(count, team, batch_size):
    team = team._replace(batch_size=batch_size)
    full, short = divmod(team.rank_rows(count, 0), batch_size)
    assert list(map(len, batches_of_rank(count, 7, [], team, 0, batch_size))) == [batch_size] * full + [short][:short]


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(0, 150), st.integers(0, 9)), min_size=1, max_size=4))
def test_a_mix_has_each_share_evenly_and_repeats_only_whole_passes(parts):
    def blocks(count, size):
        return EvenBlocks(count, size) if size else StoredBlocks(np.unique([0, count // 5, count // 2, count]))

    epoch = Mixed([Share(rows, blocks(count, size)) for count, rows, size in parts], key=1)
    found = {it.dataset: it for it in epoch.find(np.arange(epoch.count))}
    assert sorted(place for it in found.values() for place in it.which) == list(range(epoch.count))
    for number, it in found.items():
        count, rows, _ = parts[number]
        uses = np.bincount(it.rows, minlength=count)
        assert (uses.sum(), len(uses), np.ptp(uses) <= 1) == (rows, count, True)
        assert np.abs(it.which * rows / epoch.count - np.arange(rows)).max() <= len(parts)


@pytest.mark.parametrize("count", [5, 70_000, 2**17 + 1])
def test_any_row_may_come_anywhere(count):
    assert np.array_equal(np.sort(permuted(1, count, np.arange(count))), np.arange(count))
    first = np.array([permuted(key, count, np.arange(2)) for key in range(0, 7919 * 500, 7919)]) * 5 // count
    cells = np.bincount(first[:, 0], minlength=5)
    assert ((cells - 100) ** 2 / 100).sum() < 18.5  # chi-squared, at one in a thousand


def test_a_trillion_rows_need_no_memory():
    count, team = 10**12, Team(1000, 8, "pad")
    epoch = Mixed([Share(count, EvenBlocks(count, 24))], key=1)
    deal = EvenDeal(Places(count, np.arange), team, 10_000, key=1)
    (found,) = epoch.find(deal.lane(999, 7, 10**8).given.between(0, 1000))
    assert (len(set(found.rows)), found.rows.max() > 0.9 * count) == (1000, True)
