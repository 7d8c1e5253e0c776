"""Which epoch a pass gives: after a finished pass, after a copy, and after many resumes."""

import copy
import itertools
import json
import pickle

import pytest

import dsio
from tests.training.test_loader import epoch_of, flat, loader_of

ROWS = 101


@pytest.fixture(scope="module")
def data():
    return dsio.Dataset.from_dict({"n": range(ROWS)})


def named(data, epoch, workers=0):
    loader = loader_of(data, workers)
    loader.dataset.set_epoch(epoch)
    return epoch_of(loader)


@pytest.mark.parametrize(
    ("workers", "options"),
    [
        (0, {}),
        (2, {}),
        (2, {"persistent_workers": True}),
        (1, {"multiprocessing_context": "spawn", "persistent_workers": True}),
    ],
)
def test_a_finished_pass_moves_on_until_set_epoch_is_called(data, workers, options):
    loader, expected = loader_of(data, workers, loader=options), [named(data, epoch, workers) for epoch in range(3)]
    assert epoch_of(loader, 2) == expected[0][:2]  # a look is no finished pass
    assert epoch_of(loader) == expected[0]
    assert epoch_of(loader, len(expected[1])) == expected[1]  # which never asks for a batch more
    assert epoch_of(loader, 3) == expected[2][:3]
    resumed = loader_of(data, workers)
    resumed.dataset.load_state_dict(loader.dataset.state_dict(batches=3))
    assert [epoch_of(resumed), epoch_of(resumed)] == [expected[2][3:], named(data, 3, workers)]
    loader.dataset.set_epoch(0)
    assert epoch_of(loader) == epoch_of(loader) == expected[0]


@pytest.mark.parametrize(("workers", "stateful"), [(0, False), (0, True), (2, False), (2, True)])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_state_from_after_a_pass_goes_on_with_the_next_epoch(data, workers, stateful, drop_last):
    first, resumed = (loader_of(data, workers, stateful=stateful, loader={"drop_last": drop_last}) for _ in range(2))
    batches = len(epoch_of(first))
    if stateful:
        resumed.load_state_dict(first.state_dict())
    else:
        resumed.dataset.load_state_dict(first.dataset.state_dict(batches, 8))
    following = [batch for batch in named(data, 1, workers) if len(batch) == 8 or not drop_last]
    assert epoch_of(resumed) == epoch_of(first) == following


def test_a_look_is_no_finished_pass_although_the_workers_have_read_all(data):
    small = data.select(range(24))
    loader, expected = loader_of(small, 2), named(small, 0, 2)
    held = iter(loader)
    assert [next(held)["n"].tolist() for _ in range(2)] == epoch_of(loader, 2) == expected[:2]
    assert epoch_of(loader) == expected
    del held
    assert epoch_of(loader) == named(small, 1, 2)


def test_a_dataset_that_repeats_this_one_gets_new_epochs(data):
    import torch

    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                yield from rows

    rows = dsio.torch.IterableDataset(data.select(range(40)))
    seen = flat(epoch_of(torch.utils.data.DataLoader(Endless(), 4, num_workers=2), 30))
    epochs = [tuple(seen[start : start + 40]) for start in (0, 40, 80)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(40))] * 3
    assert len(set(epochs)) == 3


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda rows: pickle.loads(pickle.dumps(rows))])
def test_a_copy_follows_its_own_set_epoch(data, copied):
    import torch

    original = dsio.torch.IterableDataset(data)
    original.set_epoch(1)
    loader = torch.utils.data.DataLoader(copied(original), 8, num_workers=1, persistent_workers=True)
    assert epoch_of(loader) == named(data, 1)
    loader.dataset.set_epoch(2)
    assert epoch_of(loader) == named(data, 2)
    assert [row["n"] for row in original] == flat(named(data, 1))


def test_hundreds_of_resumes_at_changing_sizes_in_one_epoch():
    data, state, seen = dsio.Dataset.from_dict({"n": range(600)}), None, []
    # Another remainder makes another team, so each resume deals the rest of the epoch again.
    readers = [dsio.torch.IterableDataset(data, remainder=remainder) for remainder in ("pad", "uneven")]
    for rows in itertools.islice(itertools.cycle(readers), 260):
        if state:
            rows.load_state_dict(json.loads(json.dumps(state)))
        seen.append(next(iter(rows))["n"])
        state = rows.state_dict()
    assert len(state["legs"]) == 260
    readers[0].load_state_dict(state)
    assert sorted(seen + [row["n"] for row in readers[0]]) == list(range(600))


def test_a_position_that_is_not_known_is_refused(data):
    with pytest.raises(dsio.DsioError, match="no loader has read"):
        dsio.torch.IterableDataset(data).state_dict(batches=3, batch_size=8)
    loader = loader_of(data, 2, loader={"in_order": False})
    epoch_of(loader)
    with pytest.raises(dsio.DsioError, match="in_order=False"):
        loader.dataset.state_dict(batches=3, batch_size=8)


@pytest.mark.parametrize(("shuffle", "buffer"), [(True, "256MB"), (False, "256MB"), (True, "2kB")])
def test_a_mix_gives_all_its_rows_in_as_few_epochs_as_can_be(out, shuffle, buffer):
    dsio.save_to_disk([{"n": n} for n in range(50)], out, format="parquet")
    mixed = dsio.mix([dsio.load_from_disk(out), dsio.Dataset.from_dict({"n": range(-15, 0)})])
    rows = dsio.torch.IterableDataset(mixed, shuffle=shuffle, shuffle_buffer=buffer)
    epochs = [[row["n"] for row in rows if row["n"] >= 0] for _ in range(8)]
    assert {len(set(epoch)) for epoch in epochs} == {15}
    assert set(flat(epochs[:4])) == set(flat(epochs[4:])) == set(range(50))


def test_a_mix_renumbers_labels_at_any_depth():
    def dataset(*names):
        label = dsio.ClassLabel(list(names))
        features = {"tags": dsio.List(label), "about": {"kind": label}, "objects": dsio.List({"kind": label})}
        return dsio.Dataset.from_dict({"tags": [[0, 1]], "about": [{"kind": 0}], "objects": [[{"kind": 1}]]}, features)

    rows = sorted(dsio.mix([dataset("cat", "dog"), dataset("owl", "cat")]), key=lambda row: row["tags"])
    assert rows == [
        {"tags": [0, 1], "about": {"kind": 0}, "objects": [{"kind": 1}]},
        {"tags": [2, 0], "about": {"kind": 2}, "objects": [{"kind": 0}]},
    ]
