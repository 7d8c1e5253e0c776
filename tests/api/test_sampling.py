import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dsio
from dsio.api.sampling import Position, Sampler


def rows_of_worker(sampler, epoch, worker, workers, skip=0):
    return [int(row) for window in sampler.windows(epoch, worker, workers, skip) for row in window]


@given(
    st.integers(0, 300),
    st.integers(1, 9),
    st.integers(1, 5),
    st.integers(1, 4),
    st.sampled_from(["pad", "drop", "uneven"]),
)
def test_each_row_comes_once_and_ranks_get_equal_counts(count, block, ranks, workers, remainder):
    samplers = [Sampler(count, block, 0, rank, ranks, remainder) for rank in range(ranks)]
    by_rank = [
        [row for worker in range(workers) for row in rows_of_worker(sampler, 0, worker, workers)]
        for sampler in samplers
    ]
    rows = list(itertools.chain(*by_rank))
    assert [len(its) for its in by_rank] == [sampler.rank_rows for sampler in samplers]
    assert remainder == "uneven" or len({len(its) for its in by_rank}) == 1
    assert len(rows) == {"pad": count + -count % ranks, "drop": count - count % ranks, "uneven": count}[remainder]
    assert len(set(rows)) == min(count, len(rows))
    assert set(rows) <= set(range(count))


def test_the_order_follows_seed_and_epoch():
    orders = [
        rows_of_worker(Sampler(99, 4, seed), epoch, 0, 1) for seed, epoch in ((0, 0), (0, 0), (0, 1), (1, 0), (None, 5))
    ]
    assert orders[0] == orders[1] != orders[2] != orders[3] != orders[4] == list(range(99))


@given(st.integers(1, 200), st.integers(1, 5), st.integers(1, 4), st.integers(1, 7), st.data())
def test_a_resumed_loader_gives_exactly_the_remaining_batches(count, block, workers, batch_size, data):
    def batches(position):
        shares = [
            rows_of_worker(Sampler(count, block, 3), 1, role, workers, skip)
            for role, skip in (position.of_worker(n, workers) for n in range(workers))
        ]
        turns = itertools.zip_longest(
            *([rows[at : at + batch_size] for at in range(0, len(rows), batch_size)] for rows in shares)
        )
        return [batch for turn in turns for batch in turn if batch]

    whole = batches(Position(0, batch_size))
    done = data.draw(st.integers(0, len(whole)))
    assert batches(Position(done * batch_size, batch_size)) == whole[done:]


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"}],
)
def test_a_real_data_loader(out, options):
    import torch

    dsio.save_to_disk([{"n": n} for n in range(101)], out)

    def loader(rank):
        return torch.utils.data.DataLoader(
            dsio.torch.IterableDataset(dsio.load_from_disk(out), rank=rank, world_size=2), 8, **options
        )

    def epoch_of(loader):
        return [batch["n"].tolist() for batch in loader]

    first, second, resumed = loader(0), loader(1), loader(0)
    whole = epoch_of(first)
    assert {n for batch in whole + epoch_of(second) for n in batch} == set(range(101))
    assert len(list(itertools.islice(first, 3))) == 3
    resumed.dataset.load_state_dict(
        first.dataset.state_dict(batches=3, batch_size=8) if options else first.dataset.state_dict()
    )
    assert epoch_of(resumed) == whole[3:]
    for each in (first, resumed):
        each.dataset.set_epoch(1)
    assert epoch_of(resumed) == epoch_of(first) != whole


@pytest.mark.parametrize("workers", [0, 2])
def test_torchdatas_loader_resumes(out, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    dsio.save_to_disk([{"n": n} for n in range(101)], out)
    first, resumed = (
        StatefulDataLoader(dsio.torch.IterableDataset(dsio.load_from_disk(out)), 8, num_workers=workers)
        for _ in range(2)
    )
    batches = iter(first)
    begun = [n for _ in range(3) for n in next(batches)["n"].tolist()]
    resumed.load_state_dict(first.state_dict())
    assert sorted(begun + [n for batch in resumed for n in batch["n"].tolist()]) == list(range(101))
