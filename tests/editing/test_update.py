"""`dsio update`, from a map and from a table."""

import datetime
import io
import itertools
import json
import sys
import threading

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import dsio
from tests.support.build import (
    UNIT,
    assert_tidy,
    fragments_of,
    numbered_tars,
    png,
    rows_of,
    run,
    shards_of,
    snapshot,
    write,
)
from tests.support.proxy import proxied
from tests.support.published import parquet


@pytest.fixture(params=["arrow", "parquet"])
def stored(request, source, out):
    """Row n has `cls` n, in four shards of five rows."""
    dsio.convert(numbered_tars(source, 4), out, shard_size=UNIT, format=request.param)
    return out


@pytest.fixture
def plain(source, out):
    dsio.convert(numbered_tars(source, 4), out, shard_size=UNIT)
    return out


def train(out, **options):
    return dsio.load_from_disk(out, **options)["train"]


def double(row):
    return {"twice": 2 * row["cls"]}


def columns_for_others(out, hf):
    if list(out.glob("train/*.parquet")):
        names = duckdb.sql(f"select * from '{out}/**/*.parquet'").columns
        assert hf.load_dataset(str(out), download_mode="force_redownload")["train"].column_names == names
        return names
    return hf.load_from_disk(str(out))["train"].column_names


def test_features_alone_say_how_to_change_a_type(out):
    dsio.save_to_disk({"train": [{"label": 1}, {"label": 0}]}, out)
    features = {"label": dsio.ClassLabel(["cat", "dog"])}
    with pytest.raises(dsio.DsioError, match="--set 'label = label'"):
        dsio.update(out, features=features)
    dsio.update(out, features=features, set="label = label")
    assert (train(out).features["label"].names, train(out)["label"]) == (["cat", "dog"], [1, 0])


def test_a_new_column_lies_beside_the_shards_until_compact(stored, hf):
    before, names = shards_of(stored), train(stored).column_names
    report = dsio.update(stored, map=double, reads="cls")
    assert (train(stored)["twice"], shards_of(stored)) == (list(range(0, 40, 2)), before)
    assert train(stored)[[17, 3]]["twice"] == [34, 6]
    assert (report.edit["rows"], report.edit["fragments"], report.edit["columns"]) == (20, 0, ["twice"])
    assert "only after dsio compact" in report.notes[0] + run("info", stored).stdout
    assert (columns_for_others(stored, hf), train(stored, version=1).column_names) == (names, names)
    assert_tidy(stored)
    rows = rows_of(stored)
    assert dsio.compact(stored).notes == []
    assert (columns_for_others(stored, hf), rows_of(stored)) == ([*names, "twice"], rows)
    assert_tidy(stored)
    dsio.gc(stored, older_than=0)
    assert not list(stored.glob(".dsio/columns/*"))


def test_a_changed_value_rewrites_only_its_fragment(stored):
    before = shards_of(stored)
    report = dsio.update(stored, map=lambda row: row | {"cls": -1} if row["cls"] == 7 else row)
    assert [old == new for old, new in zip(before, shards_of(stored), strict=True)] == [True, False, True, True]
    assert rows_of(stored) == [{"png": png(n), "cls": -1 if n == 7 else n} for n in range(20)]
    assert (report.edit["rows"], report.edit["columns"]) == (1, ["cls"])
    assert_tidy(stored)


def test_a_missing_key_keeps_the_value_and_none_removes_it(plain):
    dsio.update(plain, map=lambda row: [None, {}, {"cls": None}, {"note": "x"}][row["cls"] % 4], reads="cls")
    assert train(plain)[:4]["cls"] == [0, 1, None, 3]
    assert train(plain)[:4]["note"] == [None, None, None, "x"]


@pytest.mark.parametrize("between", ["nothing", "compact", "delete"])
def test_after_an_append_the_same_map_fills_in_only_the_new_rows(stored, source, between):
    seen = []

    def raise_it(row):
        seen.append(row["cls"])
        return {"cls": row["cls"] + 100, "old": row["cls"]}

    dsio.update(stored, map=raise_it, reads="cls")
    dsio.convert(numbered_tars(source, 1, first=4), stored, mode="append")
    assert train(stored)["old"][18:22] == [18, 19, None, None]
    if between != "nothing":
        dsio.compact(stored)
    gone = [3, 21] if between == "delete" else []
    dsio.delete(stored, where="cls in (103, 21)" if gone else "cls = -5")
    assert dsio.update(stored, map=raise_it, reads="cls").samples["read"] == (4 if gone else 5)
    assert train(stored)["cls"] == [n + 100 for n in range(25) if n not in gone]
    assert sorted(seen) == [n for n in range(25) if n != 21 or not gone]
    assert "--overwrite" in dsio.update(stored, map=raise_it, reads="cls").warnings[0]
    dsio.update(stored, map=raise_it, reads="cls", overwrite=True)
    assert train(stored)["cls"][0] == 200
    assert_tidy(stored)


@pytest.mark.parametrize("options", [{}, {"shuffle": 0}, {"dedupe": "twice"}])
def test_appended_rows_may_bring_the_column_and_widen_others(stored, hf, options):
    dsio.update(stored, map=double)
    dsio.save_to_disk({"train": [{"cls": 0.5, "twice": 1, "more": "x"}]}, stored, mode="append", **options)
    assert [train(stored)[-2:][name] for name in ("cls", "twice", "more")] == [[19, 0.5], [38, 1], [None, "x"]]
    assert "twice" not in columns_for_others(stored, hf)
    assert_tidy(stored)


def test_types_are_merged_over_fragments_or_replaced(stored):
    dsio.update(stored, map=lambda row: {"x": row["cls"] + (0.5 if row["cls"] == 12 else 0), "y": "a"})
    assert (train(stored).features["x"], train(stored)["x"][11:14]) == (dsio.Value("float64"), [11, 12.5, 13])
    dsio.update(stored, map=lambda row: {"cls": 0.25} if row["cls"] == 0 else None)
    assert train(stored)["cls"][:7] == [0.25, *range(1, 7)]
    dsio.update(stored, map=lambda row: {"cls": f"n{row['cls']:g}", "y": [1]})
    assert (train(stored).features["cls"], train(stored)["cls"][6]) == (dsio.Value("string"), "n6")
    assert (train(stored)["y"], train(stored)["x"][12]) == ([[1]] * 20, 12.5)
    assert_tidy(stored)


def test_old_values_of_a_column_file_are_gone_unless_tagged(plain):
    dsio.update(plain, map=lambda row: {"note": "secret", "other": 1})
    dsio.tag(plain, "first")
    dsio.update(plain, map=lambda row: {"note": "public"}, reads="cls")
    assert (train(plain)[0]["other"], train(plain, version="first")[0]["note"]) == (1, "secret")
    dsio.restore(plain, "first")
    assert train(plain)[19]["note"] == "secret"
    dsio.update(plain, map=lambda row: {"note": "public"}, reads="cls")
    dsio.tag(plain, "first", delete=True)
    dsio.gc(plain, older_than=0)
    assert not [path for path in plain.rglob("*") if path.is_file() and b"secret" in path.read_bytes()]
    assert_tidy(plain)


def test_a_wide_column_has_batches_of_its_own(out):
    dsio.save_to_disk({"train": pa.table({"n": range(3000)})}, out)

    class Embed:
        def __call__(self, batch):
            return {"vector": np.repeat(np.array(batch["n"], np.float32)[:, None], 1024, 1)}

    dsio.update(out, map=Embed, batch_size=700)
    (fragment,) = fragments_of(out)
    assert (len(fragment.batch_rows), len(fragment.columns[0].part.batch_rows) > 2) == (1, True)
    assert [(row["n"], row["vector"][-1]) for row in train(out)] == [(n, n) for n in range(3000)]
    assert [row["vector"][0] for row in train(out).select([2999, 0, 1500])] == [2999, 0, 1500]


@pytest.mark.parametrize("media", ["auto", "copy"])
def test_new_media(source, out, media):
    dsio.convert(numbered_tars(source, 2), out, media="copy")
    before = shards_of(out)
    dsio.update(out, map=lambda row: row | {"small": row["png"].resize((4, 4))}, image="jpeg", media=media)
    small = Image.open(io.BytesIO(rows_of(out)[3]["small"]))
    assert (small.format, small.size, shards_of(out)) == ("JPEG", (4, 4), before)
    dsio.delete(out, where="cls < 4")
    assert len(list(out.glob("media/*"))) == (12 if media == "copy" else 6)
    assert_tidy(out)


def test_new_media_gets_a_new_description(source, out):
    dsio.convert(numbered_tars(source, 1), out, probe=True)
    dsio.update(out, map=lambda row: row | {"png": row["png"].resize((4, 2))}, where="cls = 1")
    dsio.update(out, table=[{"cls": 2, "png": None}, {"cls": 3, "png": png(0, side=6)}], on="cls")
    assert [info and info["width"] for info in train(out)["png_info"]] == [8, 4, None, 6, 8]


def test_bad_rows_keep_their_values(plain):
    def invert(row):
        return {"inverse": 1 / (row["cls"] - 6)}

    with pytest.raises(dsio.BadSampleError, match=r"(?s)train, row 6.*ZeroDivisionError"):
        dsio.update(plain, map=invert)
    assert len(dsio.versions(plain)) == 1
    report = dsio.update(plain, map=invert, max_rejected=1)
    assert (train(plain)["inverse"][5:8], report.samples["rejected"], "row 6" in report.warnings[0]) == (
        [-1, None, 1],
        1,
        True,
    )
    assert_tidy(plain)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"map": double, "reads": "clss"}, "did you mean 'cls'"),
        ({"map": lambda row: [row, row]}, "one row for each"),
        ({"map": lambda batch: {"x": [1]}, "batch_size": 3}, "one row for each"),
        ({"map": double, "split": "tset"}, "no split"),
        ({"map": double, "shuffle": 0}, "update has no option 'shuffle'"),
        ({}, "either --map"),
        ({"table": {"cls": [1], "x": [1]}}, "needs --on"),
        ({"table": {"cls": [1], "x": [1]}, "on": "x"}, "no column of /"),
        ({"table": {"n": [1], "x": [1]}, "on": "cls"}, "no column of the table"),
        ({"table": {"cls": [1]}, "on": "cls"}, "no column to update"),
        ({"table": {"cls": [1, 1], "x": [1, 2]}, "on": "cls"}, "more than once with other values, such as '1'"),
        ({"table": {"cls": [77], "x": [1]}, "on": "cls"}, "matched no row, such as '77'"),
    ],
)
def test_mistakes_change_nothing(plain, options, message):
    with pytest.raises(dsio.DsioError, match=message):
        dsio.update(plain, **options)
    assert len(dsio.versions(plain)) == 1


@pytest.mark.parametrize("options", [{"map": double}, {"table": {"cls": [3], "twice": [6]}, "on": "cls"}])
def test_a_dry_run_writes_nothing(plain, options):
    before = snapshot(plain)
    edit = dsio.update(plain, dry_run=True, **options).edit
    assert (edit["rows"], edit["columns"], snapshot(plain)) == (20 if "map" in options else 1, ["twice"], before)


FIXES = [{"__key__": "00003", "cls": 30, "note": "a"}, {"__key__": "00099", "cls": 0, "note": "b"}]


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet", "rows", "pandas", "arrow"])
def test_a_table_is_joined_by_key(plain, tmp_path, form):
    files = {"csv": pd.DataFrame(FIXES * 2).to_csv(index=False), "jsonl": "\n".join(map(json.dumps, FIXES * 2))}
    write(tmp_path, {f"t.{name}": it for name, it in (files | {"parquet": parquet(FIXES * 2)}).items()})
    given = {"rows": FIXES * 2, "pandas": pd.DataFrame(FIXES * 2), "arrow": pa.Table.from_pylist(FIXES * 2)}
    before = shards_of(plain)
    report = dsio.update(plain, table=given.get(form, tmp_path / f"t.{form}"), on="__key__")
    assert (train(plain)[2:5]["cls"], train(plain)[2:5]["note"]) == ([2, 30, 4], [None, "a", None])
    assert ([report.edit[it] for it in ("keys", "matched", "unmatched")], report.units["total"]) == ([2, 1, 1], 1)
    assert ["matched no row, such as '00099'" in report.warnings[0], "more than once" in report.warnings[1]] == [
        True
    ] * 2
    assert shards_of(plain)[1:] == before[1:]
    assert dsio.update(plain, table=FIXES, on="__key__").edit["version"] == 2


def test_a_table_gives_labels_by_name_and_keys_in_a_struct(out, tmp_path):
    rows = [{"about": {"id": n}, "label": 0, "score": 0.5, "name": "x"} for n in (1, 2, 2)]
    dsio.save_to_disk({"train": rows}, out, features={"label": dsio.ClassLabel(["cat", "dog"]), "score": "float32"})
    write(tmp_path, {"t.csv": "id,label,score,name\n2,eel,1,7\n"})
    flags = ["--on", "about.id", "--rename", "id=about.id", "--all-matches"]
    assert "Keys: 1 of 1 matched" in run("update", out, "--from", tmp_path / "t.csv", *flags).stdout
    assert list(train(out))[:2] == [rows[0], {"about": {"id": 2}, "label": 2, "score": 1, "name": "7"}]
    assert (train(out).features["label"].names, train(out).features["score"].dtype) == (
        ["cat", "dog", "eel"],
        "float32",
    )


def test_cells_are_read_as_the_types_of_their_columns(out, tmp_path):
    row = {"id": 1, "txt": "a", "day": datetime.date(2024, 1, 1), "ok": False, "tags": ["a"], "x": 0.5, "label": 0}
    features = {"x": "float32", "label": dsio.ClassLabel(["1", "2", "3"])}
    dsio.save_to_disk({"train": [row, row | {"id": 2}]}, out, features=features)
    before = train(out).features
    write(tmp_path, {"t.csv": 'id,txt,day,ok,tags,x,label\n1,1.50,2025-03-04,1,"[""x""]",0.3,2\n'})
    assert dsio.update(out, table=tmp_path / "t.csv", on="id").warnings == []
    new = {"txt": "1.50", "day": datetime.date(2025, 3, 4), "ok": True, "tags": ["x"], "x": np.float32(0.3), "label": 1}
    assert (list(train(out)), train(out).features) == ([row | new, row | {"id": 2}], before)
    assert train(out).filter("day > '2025-01-01'")["id"] == [1]


def test_a_stray_value_does_not_change_a_columns_type(plain, tmp_path):
    before = list(train(plain)["cls"])
    write(tmp_path, {"t.csv": "__key__,cls\n00001,oops\n"})
    for table in (tmp_path / "t.csv", [{"__key__": "00001", "cls": "oops"}]):
        with pytest.raises(dsio.DsioError, match="cls"):
            dsio.update(plain, table=table, on="__key__")
    write(tmp_path, {"t.csv": "__key__,cls\n00001,oops\n00002,2\n"})
    assert "1 bad row" in dsio.update(plain, table=tmp_path / "t.csv", on="__key__", max_rejected=1).warnings[-1]
    assert train(plain)["cls"] == before


def test_a_table_sets_fields_by_their_paths(out):
    rows = [{"id": n, "txt": "a", "json": {"url": "u", "more": {"score": 0.5, "n": 1}}} for n in (1, 2)]
    dsio.save_to_disk({"train": rows}, out)
    dsio.update(out, table=[{"id": 2, "json.more.score": 1, "json.url": "v"}], on="id")
    assert list(train(out)) == [rows[0], rows[1] | {"json": {"url": "v", "more": {"score": 1, "n": 1}}}]
    with pytest.raises(dsio.DsioError, match="would hide the field"):
        dsio.update(out, map=lambda row: {"json.url": row["json"]["url"]}, reads="json.url")


def test_a_map_may_not_drop_a_field_unless_its_type_is_given(out):
    dsio.save_to_disk({"train": [{"json": {"url": "u", "n": 0}}]}, out)
    with pytest.raises(dsio.DsioError, match=r"without its field 'url'.*--features"):
        dsio.update(out, map=lambda row: {"json": {"n": 1}})
    dsio.update(out, map=lambda row: {"json": {"n": 1}}, features={"json": {"n": "int64"}})
    assert list(train(out)) == [{"json": {"n": 1}}]


def test_a_table_gives_media_by_its_paths(plain, tmp_path):
    write(tmp_path, {"new/a.png": png(99), "t.csv": "__key__,png\n00001,a.png\n"})
    flags = ["--on", "__key__", "--file-column", "png", "--media-root", tmp_path / "new"]
    result = run("update", plain, "--from", tmp_path / "t.csv", *flags)
    assert result.returncode == 0, result.stderr
    assert train(plain, decode=False)[1]["png"]["bytes"] == png(99)


def test_a_damaged_shard_gets_no_fresh_checksum(plain):
    dsio.update(plain, map=lambda row: {"note": "abcdef"})
    for pattern, old in (("train/*.arrow", b"IDAT"), (".dsio/columns/*", b"abcdef")):
        whole = {path: path.read_bytes() for path in plain.glob(pattern)}
        write(plain, {path: data.replace(old, old[:-1] + b"X") for path, data in whole.items()})
        for edit in (
            lambda: dsio.update(plain, table={"__key__": ["00001"], "cls": [9]}, on="__key__"),
            lambda: dsio.delete(plain, where="cls = 1"),
            lambda: dsio.compact(plain),
            lambda: dsio.export(plain, plain.parent / "tars"),
            lambda: train(plain).cast_column("cls", dsio.Value("float64")).save_to_disk(plain.parent / "copy"),
        ):
            with pytest.raises(dsio.DsioError, match="is damaged"):
                edit()
        assert not dsio.verify(plain).ok
        write(plain, whole)


def test_on_a_store_only_the_named_column_moves(s3, source):
    url = f"{s3.bucket()}/out"
    dsio.convert(numbered_tars(source, 4, rows=100, side=100), url, storage_options=s3.options)
    with proxied(s3) as proxy:
        report = dsio.update(url, map=double, reads="cls", storage_options=proxy.options)
    assert proxy.uploaded + proxy.downloaded < 0.03 * report.splits["train"]["bytes"]
    assert [row["twice"] for row in train(url, storage_options=s3.options)] == list(range(0, 800, 2))


def test_a_column_file_is_fetched_once_for_all_the_batches_that_it_serves(s3):
    url = f"{s3.bucket()}/out"
    dsio.save_to_disk([{"n": n, "data": bytes(2**20)} for n in range(24)], url, storage_options=s3.options)
    for name in "abcd":
        dsio.update(url, table={"n": range(24), name: range(24)}, on="n", storage_options=s3.options)
    with proxied(s3) as proxy:
        for _ in range(3):  # the batches' readers race for it
            rows = dsio.load_from_disk(url, storage_options=proxy.options)
            assert [row["a"] + row["d"] for row in rows] == list(range(0, 48, 2))
    assert sum(".columns" in path for _, path, _ in proxy.requests) == 3 * 4


def test_every_edit_runs_on_ray_from_a_store(s3, source, running_ray):
    url, options = f"{s3.bucket()}/out", {"storage_options": s3.options, "engine": "ray"}
    dsio.convert(numbered_tars(source, 3), url, shard_size=UNIT, media="copy", storage_options=s3.options)

    class Widths:
        def __call__(self, batch):
            return {"width": [image.width for image in batch["png"]]}

    reports = [
        dsio.update(url, map=Widths, reads="png", batch_size=2, **options),
        dsio.update(url, table={"cls": [1], "width": [0]}, on="cls", **options),
        dsio.update(url, set="cls = if(width = 0, -1, cls * 2)", **options),
        dsio.delete(url, where="width = 0 and cls = -1", **options),
        dsio.compact(url, **options),
        dsio.export(url, f"{url}-tars", **options),
    ]
    assert {report.engine for report in reports} == {"ray"}
    told = dsio.stats(url, **options)["splits"]["train"]
    assert (told["rows"], told["columns"]["width"]["common"], told["columns"]["png"]["files"]) == (14, [[8, 14]], 14)
    assert dsio.verify(url, storage_options=s3.options).ok


def test_a_label_becomes_a_number_only_if_that_type_is_given(out):
    dsio.save_to_disk([{"box": {"label": 1}}], out, features={"box": {"label": dsio.ClassLabel(["cat", "dog"])}})
    with pytest.raises(dsio.DsioError, match=r"'box.label' would lose the names of its classes"):
        dsio.update(out, map=lambda row: {"box": {"label": 17}})
    dsio.update(out, map=lambda row: {"box": {"label": 17}}, features={"box": {"label": "int64"}})
    assert list(dsio.load_from_disk(out)) == [{"box": {"label": 17}}]


@pytest.mark.parametrize("from_table", [False, True])
@pytest.mark.parametrize(("given", "number"), [("car", 1), (1, 1), ("bus", 2)])
def test_labels_inside_lists_and_structs_stay_labels(out, from_table, given, number):
    label = dsio.ClassLabel(["person", "car"])
    features = {"objects": dsio.List({"kind": label}), "tags": dsio.List(label), "best": {"kind": label}}
    rows = [{"id": n, "objects": [{"kind": 0}], "tags": [0], "best": {"kind": 0}} for n in range(2)]
    dsio.save_to_disk({"train": rows}, out, features=features)
    new = {"id": 1, "objects": [{"kind": given}], "tags": [given], "best": {"kind": given}}
    dsio.update(out, **({"table": [new], "on": "id"} if from_table else {"map": lambda row: new, "where": "id = 1"}))
    expected = {"id": 1, "objects": [{"kind": number}], "tags": [number], "best": {"kind": number}}
    assert list(train(out)) == [rows[0], expected]
    stored = train(out).features
    labels = [stored["objects"].feature["kind"], stored["tags"].feature, stored["best"]["kind"]]
    assert [list(label.names) for label in labels] == [["person", "car", "bus"][: max(2, number + 1)]] * 3


def test_large_unsigned_numbers_keep_their_type(out, tmp_path):
    top, kind = 2**64 - 1, pa.uint64()
    columns = {
        "hash": pa.array([1, top], kind),
        "list": pa.array([[1], [top]], pa.list_(kind)),
        "struct": pa.array([{"hash": 1}, {"hash": top}], pa.struct({"hash": kind})),
    }
    dsio.save_to_disk({"train": pa.table(columns)}, out)
    features = dict(train(out).features)
    assert dsio.update(out, map=lambda row: row | {"n": 1}).edit["columns"] == ["n"]
    dsio.update(out, map=lambda row: {"copy": row["hash"], "list": [row["hash"], top]})
    write(tmp_path, {"t.csv": f"hash,struct.hash\n{top},{top - 1}\n1,2\n"})
    dsio.update(out, table=tmp_path / "t.csv", on="hash")
    assert {name: train(out).features[name] for name in features} == features
    assert (train(out)["copy"], train(out)["list"]) == ([1, top], [[1, top], [top, top]])
    assert train(out)["struct"] == [{"hash": 2}, {"hash": top - 1}]


def count_calls(action):
    """Return how many Python functions run during the action, in this thread and those that it starts."""
    calls = itertools.count()

    def note(frame, event, argument):
        next(calls)

    threading.setprofile(note)
    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return next(calls)


def test_the_work_of_setting_fields_grows_in_step_with_their_number(tmp_path):
    def work(width):
        out, names = tmp_path / str(width), [f"c{number}" for number in range(width)]
        dsio.save_to_disk({"train": [{"id": 0, "json": dict.fromkeys(names, 0)}]}, out)
        table = [{"id": 0} | {f"json.{name}": 1 for name in names}]
        calls = count_calls(lambda: dsio.update(out, table=table, on="id", engine="local"))
        assert train(out)["json"] == [dict.fromkeys(names, 1)]
        return calls

    work(1)  # imports
    few, more, most = map(work, (10, 80, 150))
    assert most - more < 1.07 * (more - few)


@pytest.mark.parametrize("from_table", [False, True])
def test_a_shard_is_opened_no_more_often_for_more_columns(tmp_path, monkeypatch, from_table):
    """Each time parses Parquet's footer, whose size follows the columns too."""
    opened, initialise = [], pq.ParquetFile.__init__

    def counting(self, *arguments, **options):
        opened.append(1)
        initialise(self, *arguments, **options)

    monkeypatch.setattr(pq.ParquetFile, "__init__", counting)

    def opens(width):
        out, new = tmp_path / str(width), {f"c{number}": 1 for number in range(width)}
        dsio.save_to_disk({"train": [dict.fromkeys(["id", *new], 0)]}, out, format="parquet")
        options = {"table": [{"id": 0, **new}], "on": "id"} if from_table else {"map": lambda row: new, "reads": "id"}
        opened.clear()
        dsio.update(out, engine="local", **options)
        count = len(opened)
        assert list(train(out)) == [{"id": 0, **new}]
        return count

    assert 0 < opens(40) == opens(2)
