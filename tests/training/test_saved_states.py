"""Loader states that a release saved go on with exactly the rows that the release would have given."""

import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "fixtures" / "loader_states" / "0.1.0"
SAVED = json.loads((FOLDER / "states.json").read_text())


@pytest.mark.parametrize("name", SAVED)
def test_a_released_state_resumes(name):
    from tests.fixtures.make_loader_states import BATCH, CASES, loader_of, numbers_of

    case, state, rest = CASES[name], SAVED[name]["state"], SAVED[name]["rest"]
    world_size, workers, _ = case["stages"][-1]
    assert [numbers_of(loader_of(FOLDER, case, rank, world_size, workers, state)) for rank in range(world_size)] == rest
    alone = numbers_of(loader_of(FOLDER, case, 0, 1, workers, state))
    taken = BATCH * sum(ranks * steps for ranks, _, steps in case["stages"])
    assert len(alone) == len(set(alone)) == (40 if name == "mix" else 120) - taken
    assert set(alone) <= {n for of_rank in rest for n in of_rank}  # which may also repeat a row, to even the ranks
