"""Sets of rows, against numpy's arrays of booleans."""

import numpy as np
import pytest

from dsio.table.provenance.row_sets import RowSet


@pytest.mark.parametrize("seed", range(5))
def test_row_sets_agree_with_masks(seed):
    random = np.random.default_rng(seed)
    for _ in range(60):
        count = int(random.integers(1, 30))
        first, second = (random.random(count) < random.choice([0, 0.2, 0.5, 0.9, 1]) for _ in range(2))
        rows, others = RowSet.of_mask(first), RowSet.of_numbers(np.flatnonzero(second))
        start, stop = sorted(random.integers(0, count + 1, 2).tolist())
        halves = [(0, rows.window(0, start)), (start, rows.window(start, count - start))]
        for found, expected in [
            (rows | others, first | second),
            (rows & others, first & second),
            (rows - others, first & ~second),
            (rows.window(start, stop - start), first[start:stop]),
            (rows.after_deleting(others), first[~second]),
            (RowSet.decode(rows.encode()), first),
            (RowSet.joined(halves), first),
        ]:
            assert found.numbers().tolist() == np.flatnonzero(expected).tolist()
            assert (len(found), found.leading) == (expected.sum(), np.cumprod(expected).sum())
            assert found == RowSet.of_mask(expected)
