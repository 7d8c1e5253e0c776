"""How much of the finished work a rerun keeps."""

import gzip
import sqlite3
import threading

import numpy as np
import pytest

import dsio
from dsio.sources.partitioning import UnitSplitter
from dsio.table.writer import FragmentWriter
from tests.support.build import UNIT, classes, numbered_tars, png, rows_of, samples, tar, write


def test_removing_one_of_many_tars_redoes_only_the_units_near_it(source, out):
    dsio.convert(numbered_tars(source, 160, rows=1), out, shard_size=110_000)
    for removed in (3, 80):
        (source / f"{removed:03d}.tar").unlink()
        units = dsio.convert(source, out, shard_size=110_000, max_removed=1).units
        assert (units["total"] >= 16, units["converted"] <= 3) == (True, True), units
    assert classes(out) == [n for n in range(160) if n not in (3, 80)]


def test_cuts_stay_near_a_change_and_within_the_target():
    random, moved = np.random.default_rng(0), []

    def units(items):
        splitter = UnitSplitter(10_000)
        splitter.set_target(10**9)
        cuts = splitter.partition(np.array([weight for _, weight in items]), lambda item: items[item][0])
        return [tuple(items[start:stop]) for start, stop in cuts]

    for trial in range(200):
        items = [(f"{trial}/{n}", int(random.integers(1, 1000))) for n in range(600)]
        before = units(items)
        assert [item for unit in before for item in unit] == items
        assert all(3800 <= sum(weight for _, weight in unit) <= 9500 for unit in before[:-1])
        del items[random.integers(len(items))]
        moved.append(len(set(units(items)) - set(before)))
    assert np.mean(moved) < 2


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize("described", [False, True])
def test_adding_a_class_folder_redoes_only_the_units_near_it(source, out, finished, described):
    def add(name):
        write(source, {f"{name}/{n}.png": png(n, 16) for n in range(8)})
        if described:
            write(source, {f"{name}/metadata.csv": "file_name,of\n" + "".join(f"{n}.png,{name}\n" for n in range(8))})

    options = {"shard_size": 12_000, "media": "embed", "check_media": True}
    for name in "acdefghijklmnopz":
        add(name)
    write(source, {"z/7.png": "no picture"})
    if finished:
        dsio.convert(source, out, max_rejected=1, **options)
    else:
        with pytest.raises(dsio.BadSampleError):
            dsio.convert(source, out, max_rejected="0.1%", **options)
    add("b")
    units = dsio.convert(source, out, max_rejected=1, **options).units
    assert (units["total"] >= 12, units["converted"] <= 4) == (True, True), units
    train = dsio.load_from_disk(out)["train"]
    names = train["of"] if described else [train.features["label"].names[number] for number in train["label"]]
    assert ("".join(names), dsio.verify(out).ok) == ("".join(8 * name for name in "abcdefghijklmnopz")[:-1], True)


def interrupt_after(monkeypatch, shards):
    finish = FragmentWriter._finish

    def finish_or_stop(writer):
        if len(writer.fragments) == shards:
            raise KeyboardInterrupt
        finish(writer)

    monkeypatch.setattr(FragmentWriter, "_finish", finish_or_stop)


@pytest.mark.parametrize("apart", [False, True])
def test_a_long_unit_keeps_its_finished_shards(source, out, tmp_path, monkeypatch, apart):
    def thin(row):
        with (tmp_path / "mapped").open("a") as file:
            print(row["cls"], file=file)
        return row if row["cls"] % 7 else None

    members = samples(range(60), side=300)
    members.insert(7, ("00003.json", "{"))
    if apart:  # this shows only at its end, and then it is read again through an index
        members.append(members.pop(0))
    write(source, {"all.tar.gz": gzip.compress(tar(members), 1)})
    options = {"shard_size": "1MB", "map": thin, "max_rejected": 1, "filters": "cls != 5"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after(patch, 12)
        dsio.convert(source, out, **options)
    kept = set(out.glob("train/*.arrow"))
    (tmp_path / "mapped").unlink()
    report = dsio.convert(source, out, **options)
    expected = [n for n in range(60) if n % 7 and n not in (3, 5)]
    assert rows_of(out) == [{"png": png(n, 300), "cls": n} for n in expected]
    assert (report.samples, dsio.verify(out).problems) == (
        {"read": 60, "written": 49, "filtered": 10, "rejected": 1, "added": 0, "duplicates": 0},
        [],
    )
    if not apart:
        assert (len(kept) >= 10, kept <= set(out.glob("train/*.arrow"))) == (True, True)
        assert int((tmp_path / "mapped").read_text().split()[0]) > 30


def test_a_damaged_finished_shard_of_a_long_unit_is_not_kept(source, out, monkeypatch):
    write(source, {"all.tar.gz": gzip.compress(tar(samples(range(30), side=300)), 1)})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after(patch, 6)
        dsio.convert(source, out, shard_size="1MB")
    shard = min(out.glob("train/*.arrow"))
    shard.write_bytes(shard.read_bytes().replace(b"00001", b"00099"))
    dsio.convert(source, out, shard_size="1MB")
    assert (dsio.load_from_disk(out)["train"]["__key__"], dsio.verify(out).ok) == (
        [f"{n:05d}" for n in range(30)],
        True,
    )


class Lazy:
    def __init__(self, factor):
        self.factor, self.model, self.lock = factor, None, threading.Lock()

    def __call__(self, row):
        with self.lock:
            self.model = self.model or sqlite3.connect(":memory:", check_same_thread=False)  # which cannot be pickled
            return {"cls": self.model.execute("select ? * ?", (self.factor, row["cls"])).fetchone()[0]}


@pytest.mark.parametrize("again", ["the same object", "a new object"])
def test_a_map_object_that_loads_its_model_lazily_resumes(source, out, again):
    write(numbered_tars(source, 2), {"bad.tar": tar({"a.json": "{"})})
    options, function = {"shard_size": UNIT, "workers": 1}, Lazy(2)
    with pytest.raises(dsio.BadSampleError):
        dsio.convert(source, out, map=function, **options)
    function = function if again == "the same object" else Lazy(2)
    assert dsio.convert(source, out, map=function, max_rejected=1, **options).units["reused"] == 2
    assert classes(out) == list(range(0, 20, 2))
    function.factor = 3
    with pytest.raises(dsio.DsioError, match="another job"):
        dsio.convert(source, out, map=function, max_rejected=1, **options)
