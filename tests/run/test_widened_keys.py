"""Dedupe and holdout know a value again after its column has got a wider type."""

import datetime
from decimal import Decimal

import pyarrow as pa
import pytest

import dsio
from dsio.ops.arrange.dedupe import HashStored
from dsio.ops.convert import arranger
from dsio.table.records import DedupeRecord
from dsio.values import hashing
from tests.support.build import snapshot, tar, write

NOON = datetime.datetime(2024, 1, 31, 12, tzinfo=datetime.UTC)
LATER = NOON + datetime.timedelta(milliseconds=1)


def ids_in(out):
    return {split: list(rows["id"]) for split, rows in dsio.load_from_disk(out).items()}


@pytest.fixture
def append(source, out):
    """Append a CSV file with these ids. They are numbers unless one of them is not."""

    def add(*ids, **options):
        name = f"part{len(list(source.glob('*')))}.csv"
        write(source, {name: "id,part\n" + "".join(f"{value},{name}\n" for value in ids)})
        dsio.convert(source / name, out, mode="append", engine="local", **options)
        return ids_in(out)

    return add


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        (pa.array([7], pa.int8()), pa.array([7.0, 0.5])),
        (pa.array([Decimal("1.5")]), pa.array([Decimal("1.500"), Decimal("1.501")])),
        (pa.array([[Decimal("2")]]), pa.array([[Decimal("2.0")], [Decimal("2.1")]])),
        (pa.array([NOON], pa.timestamp("s", "UTC")), pa.array([NOON, LATER], pa.timestamp("ns", "UTC"))),
        (pa.array([NOON], pa.timestamp("s", "UTC")), pa.array([NOON, LATER], pa.timestamp("ms", "Asia/Tokyo"))),
        (pa.array([1], pa.duration("s")), pa.array([10**9, 10**9 + 1], pa.duration("ns"))),
        (pa.array([{"a": 1}]), pa.array([{"a": 1, "b": None}, {"a": 1, "b": 2}])),
    ],
    ids=["number", "decimal", "list", "unit", "zone", "duration", "struct"],
)
def test_an_append_with_a_wider_type_drops_its_duplicate(out, narrow, wide):
    for ids in (narrow, wide):
        table = pa.table({"id": ids, "of": [len(ids)] * len(ids)})
        dsio.save_to_disk({"train": table}, out, dedupe="id", mode="append", engine="local")
    assert dsio.load_from_disk(out)["train"]["of"] == [1, 2]


def test_numbers_that_become_text(append):
    append(1, 2, dedupe="id")
    assert append(2, "x", dedupe="id") == {"train": ["1", "2", "x"]}
    assert append(1, 3, dedupe="id") == {"train": ["1", "2", "x", "3"]}


def test_an_append_without_dedupe_may_widen_the_column(append):
    append(1, 2, dedupe="id")
    append("x", recipe=False)
    assert append(2, 3, dedupe="id") == {"train": ["1", "2", "x", "3"]}


def test_hashes_that_were_recorded_without_their_type(append, out, monkeypatch):
    """Version 0.1 stored them so. They serve while the column holds numbers, and not once it is text."""
    with monkeypatch.context() as patch:
        patch.setattr(arranger, "DedupeRecord", lambda *fields, features, **more: DedupeRecord(*fields, **more))
        append(1, 2, dedupe="id")
    with monkeypatch.context() as patch:
        patch.setattr(HashStored, "task", lambda *_: pytest.fail("the stored rows were read again"))
        assert append(2, 3) == {"train": [1, 2, 3]}
    append("x", recipe=False)
    assert append(1, 4, dedupe="id") == {"train": ["1", "2", "3", "x", "4"]}


def test_a_declared_type_may_round_the_stored_values(append):
    append(0.1, dedupe="id")
    assert len(append(0.1, 0.5, dedupe="id", features={"id": "float32"})["train"]) == 2


def test_a_deleted_number_does_not_return_as_text(append, out):
    append(1, 2, dedupe="id")
    dsio.delete(out, where="id = 2", engine="local")
    assert append(2, "x", dedupe="id") == {"train": ["1", "x"]}


@pytest.mark.parametrize("options", [{"dedupe": "id"}, {"holdout": "test=50%", "holdout_by": "id"}])
def test_the_files_of_one_job_may_differ_in_type(source, out, options):
    for name, ids in (("a", range(20)), ("b", [*range(20), "x"])):
        write(source, {f"{name}.tar": tar({f"{name}{value}.id": str(value) for value in ids})})
    dsio.convert(source, out, shard_size=20_000, engine="local", **options)
    found = ids_in(out)
    if "dedupe" in options:
        assert found == {"train": [*map(str, range(20)), "x"]}
    else:
        assert found["test"] and set(found["test"]).isdisjoint(found["train"])


def test_an_append_that_would_move_held_out_values_is_refused(append, out):
    options = {"holdout": "test=50%", "holdout_by": "id"}
    append(*range(20), **options)
    before = snapshot(out)
    for dry_run in (True, False):
        with pytest.raises(dsio.DsioError, match="--holdout-by would send"):
            append(*range(20), "x", dry_run=dry_run)
    assert snapshot(out) == before
    found = append(*range(20), "x", features={"id": "int64"}, max_rejected=1)
    assert len(found["test"] + found["train"]) == 40 and set(found["test"]).isdisjoint(found["train"])


def test_the_hashes_are_those_that_version_0_1_stored():
    values = ["text", b"bytes", 7, 7.0, 0.5, True, [1, None], {"b": 1, "a": "x"}, datetime.date(2024, 1, 31)]
    assert hashing.hashes_of(values)[:, 1].astype("uint16").tolist() == [
        51141,
        42146,
        10651,
        10651,
        13858,
        57023,
        30976,
        7858,
        20564,
    ]
    assert hashing.holdout_keys([*values[:3], Decimal("1.50"), NOON]).astype("uint16").tolist() == [
        20025,
        41597,
        55232,
        47158,
        45775,
    ]
