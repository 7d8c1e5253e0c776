"""A long `in` list is worked through once, and not once for each fragment."""

import pyarrow.compute as pc
import pytest

import dsio
from dsio.filters import comparing, grammar, skipping


@pytest.mark.parametrize("spell", [int, "key-{:05}".format], ids=["numbers", "texts"])
def test_a_delete_costs_fragments_plus_values(out, monkeypatch, spell):
    for first in range(0, 8000, 1000):
        dsio.save_to_disk([{"id": spell(first + step)} for step in range(4)], out, mode="append")
    calls = {}

    def count(module, name):
        function, calls[name] = getattr(module, name), []
        monkeypatch.setattr(module, name, lambda *given, **more: calls[name].append(given) or function(*given, **more))

    count(grammar, "parse")
    count(grammar, "_spaced")
    count(skipping, "_are_alike")
    count(comparing.ValueSet, "of")
    count(pc, "is_in")
    listed = ", ".join(str(spell(number)) for number in range(2001, 7000, 2))
    report = dsio.delete(out, where=f"id in ({listed})", engine="local", workers=1)
    assert report.edit["rows"] == 10
    kept = [first + step for first in range(0, 8000, 1000) for step in range(4)]
    assert list(dsio.load_from_disk(out)["id"]) == [spell(n) for n in kept if n % 2 == 0 or not 2000 < n < 7000]
    assert len(calls["parse"]) <= 2 and len(calls["_spaced"]) <= 2
    assert len(calls["_are_alike"]) <= 8 and len(calls["of"]) <= 2
    assert not [given for given in calls["is_in"] if len(given[1]) > 1000]
