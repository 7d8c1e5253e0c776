"""Loader states that a release saved go on with exactly the rows that the release would have given."""

import json
from pathlib import Path

import pytest

import dsio
from dsio.errors import OptionError

FOLDER = Path(__file__).parents[1] / "fixtures" / "loader_states"
SAVED = {release: json.loads((FOLDER / release / "states.json").read_text()) for release in ("0.1.0", "0.2.0")}
PLANNED = json.loads((FOLDER / "0.2.0/data_loader.json").read_text())
LEGACY = json.loads((FOLDER / "c3612cd.json").read_text())


@pytest.mark.parametrize(("release", "name"), [(release, name) for release in SAVED for name in SAVED[release]])
def test_a_released_state_resumes(release, name):
    from tests.fixtures.make_loader_states import BATCH, CASES, loader_of, numbers_of

    folder, case = FOLDER / release, CASES[name]
    state, rest = SAVED[release][name]["state"], SAVED[release][name]["rest"]
    world_size, workers, _ = case["stages"][-1]
    assert [numbers_of(loader_of(folder, case, rank, world_size, workers, state)) for rank in range(world_size)] == rest
    alone = numbers_of(loader_of(folder, case, 0, 1, workers, state))
    taken = BATCH * sum(ranks * steps for ranks, _, steps in case["stages"])
    assert len(alone) == len(set(alone)) == (40 if name == "mix" else 120) - taken
    assert set(alone) <= {n for of_rank in rest for n in of_rank}  # which may also repeat a row, to even the ranks


@pytest.mark.parametrize("name", PLANNED)
def test_a_released_state_of_the_data_loader_resumes(name):
    from tests.fixtures.make_data_loader_states import CASES, rest_of

    assert rest_of(CASES[name], PLANNED[name]["state"]) == PLANNED[name]["rest"]


@pytest.mark.parametrize("name", LEGACY)
def test_a_state_from_before_0_1_resumes(name):
    from tests.fixtures.make_legacy_loader_states import CASES, loader_of, numbers_of

    data, case, saved = dsio.load_from_disk(FOLDER / "0.1.0/rows"), CASES[name], LEGACY[name]
    state, world_size = saved["state"], case["world_size"]
    assert [numbers_of(loader_of(data, case, rank, world_size, state)) for rank in range(world_size)] == saved["rest"]
    resized = [n for rank in range(3) for n in numbers_of(loader_of(data, case, rank, 3, state))]
    left = set(range(120)) - set(saved["taken"])
    assert set(resized) <= left
    assert len(set(resized)) == len(left) - (len(left) % 3 if name == "dropped" else 0)


def test_a_state_from_before_0_1_is_refused_for_other_rows_or_another_seed():
    data = dsio.load_from_disk(FOLDER / "0.1.0/rows")
    for rows in (dsio.torch.IterableDataset(data.select(range(100)), 7), dsio.torch.IterableDataset(data, 8)):
        with pytest.raises(OptionError, match=r"another dataset.*another seed"):
            rows.load_state_dict(LEGACY["alone"]["state"])
