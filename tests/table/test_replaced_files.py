"""The files that an update or a compaction replaces stay for a day, where other tools do not see them."""

import itertools
import os
import shutil
import time

import duckdb
import pytest

import dsio
from tests.support.build import UNIT, assert_tidy, classes, numbered_tars, png, rows_of, shards_of
from tests.support.interrupt import is_killed_at
from tests.support.traces import holders

EDITS = {
    "update": lambda out: dsio.update(out, table={"cls": [7], "png": [png(99)]}, on="cls", media="copy", workers=1),
    "compact": lambda out: dsio.compact(out, workers=1),
}


def available(out):
    return [version.number for version in dsio.versions(out) if version.available]


def let_pass(out, hours):
    for path in out.rglob("*"):
        os.utime(path, (time.time(), path.stat().st_mtime - 3600 * hours))


def append(out):
    dsio.save_to_disk({"train": [{"cls": -1}]}, out, mode="append")


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_a_reader_goes_on_and_the_version_can_be_restored(source, out, edit, format):
    dsio.convert(numbered_tars(source, 3), out, shard_size=UNIT, format=format, media="copy")
    rows, reader = rows_of(out), dsio.load_from_disk(out, decode=False)
    let_pass(out, 100)  # the day begins when a file is replaced, and not when it was written
    EDITS[edit](out)
    append(out)
    dsio.gc(out)
    assert (rows_of(reader), rows_of(out, version=1), dsio.verify(out).problems) == (rows, rows, [])
    assert sorted(out.glob("train/data-*")) == [out / shard.name for shard in shards_of(out)]
    if format == "parquet":
        assert duckdb.sql(f"select count(*) from '{out}/**/*.parquet'").fetchall() == [(16,)]
    dsio.restore(out, 1)
    dsio.gc(out, older_than=0)
    assert rows_of(out) == rows
    assert_tidy(out)


@pytest.mark.parametrize(
    ("hours", "command"),
    [(25, append), (25, dsio.gc), (2, lambda out: dsio.gc(out, older_than="1h"))],
)
def test_they_go_once_their_time_is_over(source, out, hours, command):
    dsio.convert(numbered_tars(source, 3), out, shard_size=UNIT, media="copy")
    EDITS["update"](out)
    let_pass(out, hours - 1.5)
    command(out)
    assert (available(out)[0], len(holders(out, png(7)))) == (1, 1)
    let_pass(out, 1.5)
    command(out)
    assert (available(out)[0], holders(out, png(7))) == (2, [])
    assert_tidy(out)


def test_each_edit_has_its_own_day_and_a_tag_outlasts_it(out):
    dsio.save_to_disk({"train": [{"cls": 0, "text": "first"}]}, out)
    dsio.tag(out, "paper")
    for text in ("second", "third", "fourth"):
        let_pass(out, 15)
        dsio.update(out, table={"cls": [0], "text": [text]}, on="cls")
    let_pass(out, 15)
    dsio.gc(out)
    assert (available(out), holders(out / ".dsio/kept", "second")) == ([1, 3, 4], [])
    assert [rows_of(out, version=version)[0]["text"] for version in ("paper", 3)] == ["first", "third"]


def test_a_reader_of_an_added_column_outlives_its_change_and_the_compaction(out):
    dsio.save_to_disk({"train": [{"cls": 0}]}, out)
    dsio.update(out, table={"cls": [0], "text": ["old"]}, on="cls")
    reader = dsio.load_from_disk(out)
    dsio.update(out, table={"cls": [0], "text": ["new"]}, on="cls")
    dsio.compact(out)
    assert rows_of(reader) == rows_of(out, version=2) == [{"cls": 0, "text": "old"}]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_killed_compaction_keeps_them_too(source, out, tmp_path):
    dsio.convert(numbered_tars(source, 2), tmp_path / "start", shard_size=UNIT)
    for moment in itertools.count(0, 3):
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(tmp_path / "start", out)
        if not is_killed_at(moment, lambda: EDITS["compact"](out)):
            break
        dsio.gc(out)
        EDITS["compact"](out)
        assert classes(out) == classes(out, version=1) == list(range(10)), moment
        assert (len(list(out.glob("train/data-*"))), dsio.verify(out).problems) == (1, []), moment
    assert moment > 30
