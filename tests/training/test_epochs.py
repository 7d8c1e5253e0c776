"""Each row once, over any ranks, workers, stopping points and changes between them."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsio.training.assignment import Assignment, Slots, Topology
from dsio.training.epoch import EvenBlocks, Share, StoredBlocks, find_rows
from dsio.training.rng import permuted
from dsio.training.state import Consumed, State, find_cursor


def batches_of_rank(count, window, history, topology, rank, batch_size):
    """Return a rank's batches in the order in which a loader takes them."""
    state = State(fingerprint="", seed=0, epoch=0, block_rows=[1], shuffle_window=window, history=history)
    streams = []
    for worker in range(topology.workers):
        cursor = find_cursor(state, count, topology, rank, worker)
        given, fetched, padding = cursor.assignment.stream(rank, cursor.worker, cursor.consumed)
        slots = given.between(0, given.size).tolist()
        assert sorted(fetched.between(0, fetched.size)) == sorted(slots)
        slots += padding
        streams.append([slots[start : start + batch_size] for start in range(0, len(slots), batch_size)])
    return [batch for turn in itertools.zip_longest(*streams) for batch in turn if batch]


def topologies(remainders=("pad", "drop", "uneven")):
    return st.builds(
        Topology, st.integers(1, 5), st.integers(1, 4), st.sampled_from(remainders), st.sampled_from([1, 4])
    )


WINDOWS = st.sampled_from([0, 1, 7, 50, 5000])


@given(st.integers(0, 300), WINDOWS, st.lists(topologies(), min_size=1, max_size=5), st.data())
def test_each_row_comes_once_through_any_changes(count, window, changes, data):
    history, seen = [], set()
    for topology in changes:
        batch_size = data.draw(st.integers(1, 7))
        by_rank = [
            batches_of_rank(count, window, history, topology, rank, batch_size) for rank in range(topology.world_size)
        ]
        rest = Counter(slot for batches in by_rank for batch in batches for slot in batch)
        unseen, repeated = set(range(count)) - seen, rest.total() - len(rest.keys() - seen)
        assert repeated < (topology.world_size if topology.remainder == "pad" else 1)
        assert len(unseen - rest.keys()) < (topology.world_size if topology.remainder == "drop" else 1)
        assert rest.keys() <= set(range(count))
        assert topology.remainder == "uneven" or len({tuple(map(len, batches)) for batches in by_rank}) == 1
        steps = data.draw(st.integers(0, len(by_rank[0])))
        seen |= {slot for batches in by_rank for batch in batches[:steps] for slot in batch}
        history += [Consumed(topology, steps, batch_size)] if steps else []


@given(st.integers(1, 200), WINDOWS, topologies(), st.integers(1, 7), st.data())
def test_the_same_topology_continues_with_exactly_the_remaining_batches(count, window, topology, batch_size, data):
    rank, history, done = data.draw(st.integers(0, topology.world_size - 1)), [], 0
    whole = batches_of_rank(count, window, [], topology, rank, batch_size)
    for _ in range(2):
        history.append(Consumed(topology, data.draw(st.integers(0, len(whole) - done)), batch_size))
        done += history[-1].batches
        assert batches_of_rank(count, window, history, topology, rank, batch_size) == whole[done:]


@given(st.integers(0, 200), topologies(), st.integers(1, 9))
def test_a_known_batch_size_leaves_one_short_batch(count, topology, batch_size):
    topology = topology._replace(batch_size=batch_size)
    full, short = divmod(topology.rank_rows(count, 0), batch_size)
    assert (
        list(map(len, batches_of_rank(count, 7, [], topology, 0, batch_size))) == [batch_size] * full + [short][:short]
    )


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(0, 150), st.integers(0, 9)), min_size=1, max_size=4))
def test_a_mix_has_each_share_evenly_and_repeats_only_whole_passes(parts):
    def blocks(count, size):
        return EvenBlocks(count, size) if size else StoredBlocks(np.unique([0, count // 5, count // 2, count]))

    shares = [Share(rows, blocks(count, size), key) for key, (count, rows, size) in enumerate(parts)]
    total = sum(share.count for share in shares)
    by_dataset = list(find_rows(shares, np.arange(total)))
    assert sorted(index for found in by_dataset for index in found.indices) == list(range(total))
    for found in by_dataset:
        count, rows, _ = parts[found.dataset]
        uses = np.bincount(found.rows, minlength=count)
        assert (uses.sum(), len(uses), np.ptp(uses) <= 1) == (rows, count, True)
        assert np.abs(found.indices * rows / total - np.arange(rows)).max() <= len(parts)


@pytest.mark.parametrize("count", [5, 70_000, 2**17 + 1])
def test_any_row_may_come_anywhere(count):
    assert np.array_equal(np.sort(permuted(1, count, np.arange(count))), np.arange(count))
    first = np.array([permuted(key, count, np.arange(2)) for key in range(0, 7919 * 500, 7919)]) * 5 // count
    cells = np.bincount(first[:, 0], minlength=5)
    assert ((cells - 100) ** 2 / 100).sum() < 18.5  # chi-squared, at one in a thousand


def test_a_trillion_rows_need_no_memory():
    count, topology = 10**12, Topology(1000, 8, "pad")
    shares = [Share(count, EvenBlocks(count, 24), key=1)]
    assignment = Assignment(Slots(count, np.arange), topology, 10_000, key=1)
    (found,) = find_rows(shares, assignment.stream(999, 7, 10**8).yield_order.between(0, 1000))
    assert (len(set(found.rows)), found.rows.max() > 0.9 * count) == (1000, True)
