"""`dsio.torch.IterableDataset` and `dsio.mix`, in real loaders."""

import itertools
import json
import shutil
from collections import Counter

import numpy as np
import pytest

import dsio


@pytest.fixture
def data(out):
    dsio.save_to_disk([{"n": n} for n in range(101)], out)
    return dsio.load_from_disk(out)


def loader_of(data, workers=0, size=8, stateful=False, loader=(), **options):
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader

    kind = StatefulDataLoader if stateful else torch.utils.data.DataLoader
    return kind(dsio.torch.IterableDataset(data, **options), size, num_workers=workers, **dict(loader))


def epoch_of(loader, steps=None):
    return [batch["n"].tolist() for batch in itertools.islice(loader, steps)]


def flat(batches):
    return list(itertools.chain(*batches))


def test_the_order_follows_seed_and_epoch(data):
    def order(epoch, **options):
        rows = dsio.torch.IterableDataset(data, **options)
        rows.set_epoch(epoch)
        return [row["n"] for row in rows]

    assert order(0) == order(0) != order(1) != order(0, seed=1) != order(5, shuffle=False) == list(range(101))


@pytest.mark.parametrize(
    ("workers", "options"), [(0, {}), (2, {}), (2, {"persistent_workers": True, "multiprocessing_context": "spawn"})]
)
def test_a_real_data_loader(data, workers, options):
    first, second, resumed = (loader_of(data, workers, loader=options, rank=it, world_size=2) for it in (0, 1, 0))
    first.dataset.set_epoch(0)
    whole = epoch_of(first)
    assert set(flat(whole + epoch_of(second))) == set(range(101))
    assert len(epoch_of(first, 3)) == 3
    resumed.dataset.load_state_dict(
        first.dataset.state_dict(batches=3, batch_size=8) if workers else first.dataset.state_dict()
    )
    assert epoch_of(resumed) == whole[3:]
    for each in (first, resumed):
        each.dataset.set_epoch(1)
    assert epoch_of(resumed) == epoch_of(first) != whole


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_a_state_loads_at_any_size_and_wherever_the_dataset_lies(s3, out, format):
    random = np.random.default_rng(0)
    dsio.save_to_disk(({"n": n, "x": random.bytes(9000)} for n in range(600)), out, format=format, shard_size="1MB")
    remote = dsio.load_from_disk(s3.upload(out, f"{s3.bucket()}/out"), storage_options=s3.options)
    state, seen, steps = None, [], 0
    for data, world, workers, size, more in (
        (remote, 2, 2, 8, 5),
        (dsio.load_from_disk(out), 3, 0, 5, 4),
        (remote, 1, 2, 7, None),
    ):
        for rank in range(world):
            loader = loader_of(data, workers, size, rank=rank, world_size=world, shuffle_buffer=f"{world}MB")
            loader.dataset.set_epoch(3)
            if state:
                loader.dataset.load_state_dict(state)
            seen += flat(epoch_of(loader, more))
        steps += more or 0
        state = json.loads(json.dumps(loader.dataset.state_dict(batches=steps, batch_size=size)))
    assert sorted(seen) == list(range(600))


def test_a_state_knows_its_dataset(data, out, tmp_path):
    dsio.save_to_disk([{"n": -n} for n in range(101)], tmp_path / "other")
    state = dsio.torch.IterableDataset(data).state_dict()
    in_memory = [dsio.Dataset.from_dict({"n": range(first, first + 101)}) for first in (0, 1)]
    for other in (dsio.load_from_disk(tmp_path / "other"), data.shuffle(0), in_memory[0], dsio.mix([data, data])):
        with pytest.raises(dsio.DsioError, match="another dataset"):
            dsio.torch.IterableDataset(other).load_state_dict(state)
    with pytest.raises(dsio.DsioError, match="another dataset"):
        dsio.torch.IterableDataset(in_memory[0]).load_state_dict(dsio.torch.IterableDataset(in_memory[1]).state_dict())
    with pytest.raises(dsio.DsioError, match="another seed"):
        dsio.torch.IterableDataset(data, seed=1).load_state_dict(state)
    moved = dsio.torch.IterableDataset(dsio.load_from_disk(shutil.move(out, tmp_path / "moved")))
    moved.load_state_dict(state)
    assert len(list(moved)) == 101


@pytest.mark.parametrize("workers", [0, 2])
def test_torchdatas_loader_resumes_also_at_another_world_size(data, workers):
    seen, state = [], None
    for world, steps in ((2, 3), (2, 1), (3, 1), (1, None)):
        for rank in range(world):
            loader = loader_of(data, workers, 4, stateful=True, rank=rank, world_size=world)
            if state:
                loader.load_state_dict(state)
            seen += flat(epoch_of(loader, steps))
        state = loader.state_dict()
    assert sorted(seen) == list(range(101))


@pytest.mark.parametrize(("workers", "persists"), [(0, False), (2, False), (2, True)])
def test_torchdatas_loader_at_an_epochs_end(data, workers, persists):
    def loader(epoch, state=None):
        made = loader_of(data, workers, stateful=True, loader={"persistent_workers": persists})
        if state:
            made.load_state_dict(state)
        made.dataset.set_epoch(epoch)
        return made

    first, following = loader(4), epoch_of(loader(5))
    at_last_batch = [first.state_dict() for _ in first][-1]
    assert epoch_of(loader(5, first.state_dict())) == following
    resumed = loader(4, at_last_batch)
    assert epoch_of(resumed) == []
    resumed.dataset.set_epoch(5)
    assert epoch_of(resumed) == following


def test_len_is_right_where_the_batch_size_is_known(data):
    loader = loader_of(data, 2, batch_size=8)
    assert [len(batch) for batch in epoch_of(loader)] == [8] * 12 + [5]
    assert len(loader) == 13


def test_a_mix_follows_its_weights_and_resumes(data):
    others = dsio.Dataset.from_dict({"n": range(1000, 1021)})
    assert dsio.mix([data, others], [0.7, 0.3]).counts == [49, 21]
    mixed = dsio.mix([data, others], weights=[7, 3], stopping_strategy="all_exhausted")
    first, resumed = loader_of(mixed, 2, 10), loader_of(mixed, 0, 3)
    whole = epoch_of(first)
    uses = Counter(flat(whole))
    assert ({uses[n] for n in range(101)}, {uses[n] for n in range(1000, 1021)}) == ({1}, {2, 3})
    assert {sum(n >= 1000 for n in batch) for batch in whole if len(batch) == 10} <= {2, 3, 4}
    resumed.dataset.load_state_dict(first.dataset.state_dict(batches=5, batch_size=10))
    assert Counter(flat(epoch_of(resumed))) == Counter(flat(whole[5:]))
    with pytest.raises(dsio.DsioError, match="a weight"):
        dsio.mix([data, others], [1])


def test_a_mix_draws_other_rows_each_epoch_and_shares_its_labels():
    a, b = (
        dsio.Dataset.from_dict({"n": range(count), "y": [0] * count}, {"y": dsio.ClassLabel([name])})
        for count, name in ((20, "cat"), (5, "dog"))
    )
    assert [(row["n"], row["y"]) for row in dsio.mix([a, b])][:4] == [(0, 1), (0, 0), (1, 1), (1, 0)]
    rows, seen = dsio.torch.IterableDataset(dsio.mix([a, b])), set()
    for epoch in range(30):
        rows.set_epoch(epoch)
        seen |= {row["n"] for row in rows if row["y"] == 0}
    assert seen == set(range(20))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_look_at_a_sample_changes_no_state(data, workers):
    loader, resumed, seen = loader_of(data, workers), loader_of(data, workers), []
    for step, batch in enumerate(itertools.islice(loader, 7), 1):
        seen += batch["n"].tolist()
        next(iter(loader.dataset))
        state = loader.dataset.state_dict(step, 8) if workers else loader.dataset.state_dict()
    resumed.dataset.load_state_dict(state)
    epoch_of(resumed, 1)
    assert sorted(seen + flat(epoch_of(resumed))) == list(range(101))


def test_what_would_lose_rows_is_refused(data):
    loader = loader_of(data, batch_size=8)
    epoch_of(loader, 5)
    for wrong, message in (((9, 8), "no loader has taken 9"), ((5, 4), "batches of 8")):
        with pytest.raises(dsio.DsioError, match=message):
            loader.dataset.state_dict(*wrong)
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(dsio.torch.IterableDataset(data, transform=lambda row: next(iter(()))))


def test_a_process_group_that_starts_later_is_followed(data, monkeypatch):
    import torch

    rows = dsio.torch.IterableDataset(data)
    for name, answer in (("is_initialized", True), ("get_rank", 1), ("get_world_size", 2)):
        monkeypatch.setattr(torch.distributed, name, lambda answer=answer: answer)
    assert list(rows) == list(dsio.torch.IterableDataset(data, rank=1, world_size=2))
    assert len(rows) == 51
