"""`dsio delete` and `dsio compact`, and edits that race."""

import itertools
import shutil

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dsio
from dsio.filters import RowFilter
from dsio.schema.types import Value
from dsio.table.statistics import Statistics
from dsio.table.writer import STORED_BATCH_BYTES, FragmentWriter
from tests.support.build import (
    ROOT,
    UNIT,
    assert_tidy,
    classes,
    fragments_of,
    numbered_tars,
    png,
    rows_of,
    run,
    shards_of,
    snapshot,
    write,
)
from tests.support.interrupt import interleaved


def holds(folder, data):
    return any(data in path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("format", ["arrow", "parquet"])
@pytest.mark.parametrize("media", ["embed", "copy"])
def test_one_row_goes_with_its_bytes_and_never_comes_back(source, out, format, media):
    options = {"shard_size": UNIT, "format": format, "media": media}
    dsio.convert(numbered_tars(source, 4), out, **options)
    before, report = shards_of(out), dsio.delete(out, where="cls = 7")
    assert [old == new for old, new in zip(before, shards_of(out), strict=True)] == [True, False, True, True]
    assert (report.edit["rows"], report.units["total"], holds(out, png(7)), holds(out, png(8))) == (1, 1, False, True)
    assert_tidy(out)
    dsio.convert(numbered_tars(source, 1, first=4), out, **options)
    dsio.convert(source, out, mode="append", **options)
    assert classes(out) == [n for n in range(25) if n != 7]


def test_the_report_names_the_tags_that_hold_the_rows(source, out):
    dsio.convert(numbered_tars(source, 2), out, shard_size=UNIT)
    dsio.tag(out, "early")
    dsio.convert(numbered_tars(source, 2, first=2), out, shard_size=UNIT, mode="append")
    dsio.tag(out, "late")
    report = dsio.delete(out, where="cls = 12")
    assert (report.edit["tags"], report.edit["tags_that_may"], "dsio tag" in report.warnings[0]) == (["late"], [], True)
    dsio.compact(out)
    assert dsio.delete(out, where="cls = 1").edit["tags_that_may"] == ["early", "late"]
    dsio.tag(out, "late", delete=True)
    assert (holds(out, png(12)), holds(out, png(1))) == (False, True)


def test_by_a_list_of_keys(source, out, tmp_path):
    dsio.convert(numbered_tars(source, 4), out, shard_size=UNIT)
    write(tmp_path, {"gone.txt": "00002\r\n00017\r\nunknown\r\n"})
    command, before = ["delete", out, "--from", tmp_path / "gone.txt", "--on", "__key__"], snapshot(out)
    assert "no column of" in run(*command).stderr
    assert "Would delete 2 rows" in run(*command, "--header", "__key__", "--dry-run").stdout
    assert snapshot(out) == before
    result = run(*command, "--header", "__key__")
    assert ("Keys: 2 of 3 matched" in result.stdout, "such as 'unknown'" in result.stderr) == (True, True)
    assert classes(out) == [n for n in range(20) if n not in (2, 17)]


def test_a_row_stays_where_the_filter_is_null_and_a_split_may_become_empty(out, hf):
    dsio.save_to_disk({"train": [{"n": 1}, {"n": None}], "test": [{"n": 2}], "more": [{"n": 2}]}, out)
    dsio.update(out, map=lambda row: {"new": 1})
    dsio.delete(out, where="n = 2", split="test")
    dsio.delete(out, where="n != 2")
    assert (
        hf.load_from_disk(str(out)).num_rows == dsio.load_from_disk(out).num_rows == {"train": 1, "test": 0, "more": 1}
    )
    dsio.compact(out)
    assert hf.load_from_disk(str(out))["test"].column_names == ["n", "new"]
    assert "nothing is deleted" in dsio.delete(out, where="n = 9").warnings[0]
    with pytest.raises(dsio.DsioError, match="'nn', which is no column"):
        dsio.delete(out, where="nn is null")
    assert_tidy(out)


NUMBERS = st.integers(-3, 3) | st.sampled_from([0.1, 0.7, 2**24 + 1, float("nan"), float("inf")])


@given(
    st.lists(st.none() | NUMBERS, min_size=1, max_size=4),
    st.sampled_from(["int64", "float32", "float64"]),
    st.sampled_from(["=", "!=", "<", "<=", ">", ">=", "in", "not in"]),
    NUMBERS,
)
def test_ranges_never_rule_out_a_match(values, dtype, sign, value):
    values = [it for it in values if dtype != "int64" or not isinstance(it, float)]
    columns, features = {"x": pa.array(values).cast(dtype, safe=False)}, {"x": Value(dtype)}
    (statistics := Statistics(features)).add(columns)
    row_filter = RowFilter(("x", sign, [value] if "in" in sign else value))
    try:
        matches = row_filter.mask(columns, features, len(values), set()).any()
    except dsio.DsioError:  # a number that the column's type cannot hold
        return
    assert row_filter.may_hold(statistics.ranges) or not matches


def test_compact_joins_small_shards_in_order_and_leaves_large_ones(out):
    for number, count in enumerate([1, 1, 1, 70, 1, 30, 30, 30, 30]):
        rows = [{"n": number, "pad": bytes(1000)}] * count
        dsio.save_to_disk({"train": rows}, out, mode="append")
    rows, large, before = rows_of(out), shards_of(out)[3], snapshot(out)
    assert (dsio.compact(out, shard_size=100_000, dry_run=True).edit["fragments"], snapshot(out)) == (7, before)
    dsio.compact(out, shard_size=100_000)
    assert ([it.rows for it in fragments_of(out)], rows_of(out), shards_of(out)[1]) == ([3, 70, 91, 30], rows, large)
    assert [it.name for it in shards_of(out)] == sorted(it.name for it in shards_of(out))
    version = dsio.versions(out)[-1].number
    assert dsio.compact(out, shard_size=100_000).edit["version"] == version
    dsio.compact(out, shard_size=40_000)
    assert (max(it.size for it in shards_of(out)) <= 40_000, rows_of(out)) == (True, rows)
    assert_tidy(out)


def test_groups_stay_whole_through_every_edit(out):
    rows = pa.table({"episode": np.arange(120) // 6, "n": range(120), "pad": ["x" * 500] * 120})
    dsio.save_to_disk({"train": rows}, out, keep_together="episode", shard_size=8000)
    dsio.update(out, map=lambda row: {"pad": "y" * 600, "more": "z" * 900})
    dsio.delete(out, where="episode = 3")
    for size in (50_000, 5000):
        dsio.compact(out, shard_size=size)
        assert ({it.rows % 6 for it in fragments_of(out)}, {it.grouped for it in fragments_of(out)}) == ({0}, {True})
    assert len(fragments_of(out)) < 10


@pytest.mark.parametrize(
    "fixture", sorted((ROOT / "tests/fixtures").glob("*/**/.dsio")), ids=lambda it: str(it.parent)[-30:]
)
def test_datasets_of_every_release_can_be_edited(fixture, out):
    shutil.copytree(fixture.parent, out)

    def rows():
        data = dsio.load_from_disk(out, decode=False)
        return rows_of(next(iter(data.values())) if isinstance(data, dict) else data)

    old = rows()
    dsio.update(out, map=lambda row: {"added": 1})
    dsio.compact(out)
    assert (rows(), dsio.verify(out).problems) == ([row | {"added": 1} for row in old], [])


WRITERS = {
    "append": (
        lambda out: dsio.save_to_disk({"train": [{"n": 9}]}, out, mode="append"),
        lambda rows: [*rows, {"n": 9}],
    ),
    "delete": (lambda out: dsio.delete(out, where="n = 1"), lambda rows: [row for row in rows if row["n"] != 1]),
    "delete beside": (lambda out: dsio.delete(out, where="n = 0"), lambda rows: [row for row in rows if row["n"]]),
    "add": (
        lambda out: dsio.update(out, map=lambda row: {"new": 1} if row["n"] < 9 else None),
        lambda rows: [row | {"new": 1} if row["n"] < 9 else row for row in rows],
    ),
    "change": (
        lambda out: dsio.update(out, table={"n": [2], "text": ["b"]}, on="n"),
        lambda rows: [row | {"text": "b"} if row["n"] == 2 else row for row in rows],
    ),
    "compact": (dsio.compact, list),
}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("add", "append"),
        ("append", "add"),
        ("delete", "delete beside"),
        ("add", "change"),
        ("compact", "delete"),
        ("change", "compact"),
    ],
)
def test_no_writer_loses_the_work_of_another(tmp_path, out, first, second):
    start = [{"n": n, "text": "a"} for n in range(4)]
    for rows in (start[:2], start[2:]):
        dsio.save_to_disk({"train": rows}, tmp_path / "start", mode="append")
    for moment in itertools.count(0, 3):
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(tmp_path / "start", out)
        if not interleaved(moment, lambda: WRITERS[first][0](out), lambda: WRITERS[second][0](out)):
            break
        assert rows_of(out) == WRITERS[first][1](WRITERS[second][1](start)), moment
        assert dsio.verify(out).problems == [], moment
    assert moment > 20


def test_a_compaction_whose_copied_media_is_deleted_meanwhile_leaves_no_shard(source, out, tmp_path):
    dsio.convert(numbered_tars(source, 2, rows=2), tmp_path / "start", shard_size=10_000, media="copy")
    for moment in itertools.count():
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(tmp_path / "start", out)
        if not interleaved(moment, lambda: dsio.compact(out, workers=1), lambda: dsio.delete(out, where="cls = 1")):
            break
        assert (classes(out), dsio.verify(out).problems) == ([0, 2, 3], []), moment
    assert moment > 20


@pytest.mark.parametrize(
    ("where", "options", "message"),
    [
        ("label != Cat", {}, "no class 'Cat'"),
        ("label not in (cat, dgo)", {}, "no class 'dgo'"),
        ("digit == 1", {}, "write '1' in quotes"),
        ("text != captoin", {}, "did you mean the column 'caption'"),
        ("label == cat", {"max_removed": "40%"}, "--max-removed"),
    ],
)
def test_a_slip_in_a_filter_deletes_nothing(out, where, options, message):
    features = {"label": dsio.ClassLabel(["cat", "dog"]), "digit": dsio.ClassLabel(["1", "2"])}
    dsio.save_to_disk([{"label": n, "digit": n, "text": "a", "caption": "a"} for n in (0, 1)], out, features=features)
    with pytest.raises(dsio.DsioError, match=message):
        dsio.delete(out, where=where, **options)
    assert len(dsio.load_from_disk(out)) == 2
    dsio.delete(out, where="digit == '1'")
    assert dsio.load_from_disk(out)["digit"] == [1]


@pytest.mark.parametrize(
    "edit",
    [
        lambda out: dsio.delete(out, where="n = 1"),
        lambda out: dsio.update(out, table={"n": [1], "text": ["b"]}, on="n"),
        lambda out: (dsio.update(out, table={"n": [1], "new": [1]}, on="n"), dsio.compact(out)),
    ],
    ids=["delete", "update", "compact"],
)
def test_an_edit_of_a_grouped_shard_holds_only_a_part_of_it(out, monkeypatch, edit):
    count, size = 400, 100_000
    rows = {"episode": np.arange(count) // 4, "n": range(count), "text": ["a"] * count, "pad": [bytes(size)] * count}
    dsio.save_to_disk({"train": pa.table(rows)}, out, keep_together="episode", engine="local")
    held, write_rows = [], FragmentWriter.write

    def measured(writer, *arguments):
        written = write_rows(writer, *arguments)
        held.append(writer._pending_bytes)
        return written

    monkeypatch.setattr(FragmentWriter, "write", measured)
    edit(out)
    assert max(held) <= STORED_BATCH_BYTES < max(shard.size for shard in shards_of(out)) / 4
    assert all(fragment.grouped for fragment in fragments_of(out))
