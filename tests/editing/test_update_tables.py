"""What a table means to `dsio update --from`: gaps and nulls, structs, keys and headers."""

import datetime
import json

import pandas as pd
import pyarrow as pa
import pytest

import dsio
from tests.support.build import jsonl, run, snapshot, write
from tests.support.published import parquet

ROWS = [{"id": n, "text": f"t{n}", "score": n} for n in range(3)]


def store(out, rows, **options):
    dsio.save_to_disk({"train": rows}, out, **options)
    return out


def rows_in(out):
    return list(dsio.load_from_disk(out)["train"])


def given(tmp_path, table):
    """Write a pair of a name and a content as a file. Any other table stays as it is."""
    return write(tmp_path, dict([table])) / table[0] if isinstance(table, tuple) else table


def assert_refused(out, message, **options):
    before = snapshot(out)
    for dry_run in (True, False):
        with pytest.raises(dsio.DsioError, match=message):
            dsio.update(out, dry_run=dry_run, **options)
    assert snapshot(out) == before


WITH_GAPS = [{"id": 0, "text": "new"}, {"id": 1, "score": 9}]


@pytest.mark.parametrize(
    "table",
    [
        ("t.csv", "id,text,score\n0,new,\n1,,9\n"),
        ("t.tsv", 'id\ttext\tscore\r\n0\tnew\t \r\n1\t""\t9\r\n\t\t\r\n'),
        ("t.csv", pd.DataFrame(WITH_GAPS).to_csv(index=False)),
        ("t.jsonl", jsonl(WITH_GAPS)),
        ("t.json", '[{"id": 0, "text": "new"}, {"id": 1, "score": 9}]'),
        WITH_GAPS,
        pd.DataFrame(WITH_GAPS),
    ],
    ids=["csv", "tsv", "csv with 9.0", "jsonl", "json", "rows", "pandas"],
)
def test_what_a_table_lacks_stays_as_it_is(out, tmp_path, table):
    dsio.update(store(out, ROWS), table=given(tmp_path, table), on="id")
    assert rows_in(out) == [ROWS[0] | {"text": "new"}, ROWS[1] | {"score": 9}, ROWS[2]]
    assert dsio.load_from_disk(out)["train"].features["score"] == dsio.Value("int64")


WITH_NULLS = [{"id": 0, "text": None, "score": 5}, {"id": 1, "text": "x", "score": None}]


@pytest.mark.parametrize(
    ("table", "null"),
    [
        (("t.csv", "id,text,score\n0,\\N,5\n1,x,\\N\n2,,\n"), "\\N"),
        (("t.csv", "id,text,score\n0,NA,5\n1,x,NA\n2,,\n"), "NA"),
        (("t.csv", "id,text,score\n0,,5\n1,x,\n"), ""),
        (("t.jsonl", jsonl([*WITH_NULLS, {"id": 2}])), None),
        (("t.parquet", parquet(WITH_NULLS)), None),
        ([*WITH_NULLS, {"id": 2}], None),
        ({"id": [0, 1], "text": [None, "x"], "score": [5, None]}, None),
        (pa.Table.from_pylist(WITH_NULLS), None),
        (pd.DataFrame(WITH_NULLS, dtype=object), None),
    ],
    ids=["csv", "csv with NA", "every empty cell", "jsonl", "parquet", "rows", "columns", "arrow", "pandas"],
)
def test_an_explicit_null_sets_null(out, tmp_path, table, null):
    dsio.update(store(out, ROWS), table=given(tmp_path, table), on="id", null=null)
    assert rows_in(out) == [*WITH_NULLS, ROWS[2]]


def test_a_word_for_null_is_text_in_a_text_column_and_refused_among_numbers(out, tmp_path):
    dsio.update(store(out, ROWS), table=given(tmp_path, ("t.csv", "id,text\n0,NULL\n1,7\n")), on="id")
    assert [row["text"] for row in rows_in(out)] == ["NULL", "7", "t2"]
    for cells in ("0,NA\n1,7\n", "0,NA\n"):
        assert_refused(out, "--null NA", table=given(tmp_path, ("t.csv", f"id,score\n{cells}")), on="id")


def test_nulls_follow_a_renamed_column(out, tmp_path):
    table = given(tmp_path, ("t.csv", "ID,Caption,other\n0,-,x\n1,,y\n2,z,\n"))
    flags = ["--on", "id", "--null", "-", "--rename", "Caption=text", "--columns", "text"]
    result = run("update", store(out, ROWS), "--from", table, *flags)
    assert result.returncode == 0, result.stderr
    assert rows_in(out) == [ROWS[0] | {"text": None}, ROWS[1], ROWS[2] | {"text": "z"}]


@pytest.mark.parametrize("form", ["rows", "jsonl", "csv"])
@pytest.mark.parametrize("features", [{}, {"json": dsio.Json()}], ids=["struct", "json"])
def test_structs_merge_field_by_field(out, tmp_path, features, form):
    old = {"url": "u", "size": {"w": 1, "h": 2}, "tags": ["a", "b"]}
    store(out, [{"id": n, "json": old} for n in range(6)], features=features)
    changes = [{"size": {"w": 5}}, {"url": None, "tags": ["c"]}, {"size": None}, {}, None]
    table = [{"id": n, "json": change} for n, change in enumerate(changes)]
    cells = pd.DataFrame({"id": range(len(changes)), "json": map(json.dumps, changes)})
    forms = {"rows": table, "jsonl": ("t.jsonl", jsonl(table)), "csv": ("t.csv", cells.to_csv(index=False))}
    dsio.update(out, table=given(tmp_path, forms[form]), on="id", null="null" if form == "csv" else None)
    assert [row["json"] for row in rows_in(out)] == [
        old | {"size": {"w": 5, "h": 2}},
        old | {"url": None, "tags": ["c"]},
        old | {"size": None},
        old,
        None,
        old,
    ]


def test_a_struct_gains_fields_from_a_path_or_a_cell(out, tmp_path):
    store(out, [{"id": n, "json": {"url": "u", "n": 1}} for n in range(3)])
    dsio.update(out, table=given(tmp_path, ("t.csv", 'id,json\n0,"{""n"": 2}"\n1,\n')), on="id")
    dsio.update(out, table=given(tmp_path, ("t.csv", "id,json.url,json.lang\n1,v,en\n2,,\n")), on="id")
    dsio.update(out, table=[{"id": 2, "json": {"seen": True}}], on="id")
    assert rows_in(out) == [
        {"id": 0, "json": {"url": "u", "n": 2, "lang": None, "seen": None}},
        {"id": 1, "json": {"url": "v", "n": 1, "lang": "en", "seen": None}},
        {"id": 2, "json": {"url": "u", "n": 1, "lang": None, "seen": True}},
    ]


def test_nulls_in_fields_leave_a_null_struct_null(out):
    rows = [{"id": 0, "a": None}, {"id": 1, "a": {"b": None, "n": 1}}, {"id": 2, "a": {"b": {"c": 1}, "n": 1}}]
    dsio.update(store(out, rows), table={"id": [0, 1, 2], "a.b.c": [None] * 3}, on="id")
    assert rows_in(out) == [*rows[:2], {"id": 2, "a": {"b": {"c": None}, "n": 1}}]


def test_a_path_sets_a_key_inside_a_json_column(out, tmp_path):
    rows = [{"id": 0, "json": {"a": {"b": 1, "c": 2}}}, {"id": 1, "json": {"d": 3}}, {"id": 2, "json": None}]
    store(out, rows, features={"json": dsio.Json()})
    dsio.update(out, table=given(tmp_path, ("t.csv", "id,json.a.b\n0,5\n1,\n2,6\n")), on="id")
    assert [row["json"] for row in rows_in(out)] == [{"a": {"b": 5, "c": 2}}, {"d": 3}, {"a": {"b": 6}}]


def test_a_key_that_matches_several_rows_must_be_meant(out):
    rows = [{"key": "5", "month": month, "text": "old"} for month in ("jan", "feb")]
    dsio.save_to_disk({"train": rows[:1], "test": rows[1:]}, out)

    def texts():
        return [split[0]["text"] for split in map(dsio.load_from_disk(out).get, ("train", "test"))]

    assert_refused(out, "such as '5'.*--all-matches", table=[{"key": 5, "text": "a"}], on="key")
    dsio.update(out, table=[{"key": 5, "text": "a"}], on="key", all_matches=True)
    assert texts() == ["a", "a"]
    dsio.update(out, table=[{"key": 5, "text": "b"}], on="key", split="test")
    assert texts() == ["a", "b"]
    dsio.update(out, table=[{"key": 5, "text": "c"}], on="key", where="month = 'jan'")
    assert texts() == ["c", "b"]


def test_a_compound_key(out, tmp_path):
    day = datetime.date(2024, 3, 1)
    keys = [("1", 23), ("12", 3), ("1", 3), (None, 3)]
    store(out, [{"a": a, "b": b, "day": day, "text": "old"} for a, b in keys])
    table = given(tmp_path, ("t.csv", "b,a,day,text\n3,12,2024-03-01,x\n3,1,2024-03-01,y\n3,1,2024-03-02,z\n"))
    result = run("update", out, "--from", table, "--on", "a,b,day")
    assert "Keys: 2 of 3 matched" in result.stdout, result.stderr
    assert [row["text"] for row in rows_in(out)] == ["old", "x", "y", "old"]
    dsio.delete(out, table={"a": ["1"], "b": [3]}, on=["a", "b"])
    assert [(row["a"], row["b"]) for row in rows_in(out)] == [("1", 23), ("12", 3), (None, 3)]


@pytest.mark.parametrize(("header", "on"), [("ID,text", "id"), ("ID, Text ", "ID"), ("\ufeffId,TEXT", "id")])
def test_a_header_may_differ_in_case_and_spaces(out, tmp_path, header, on):
    store(out, [{"id": f"00{n}", "text": "old"} for n in range(2)])
    dsio.update(out, table=given(tmp_path, ("t.csv", f"{header}\n001,1.50\n")), on=on)
    assert rows_in(out) == [{"id": "000", "text": "old"}, {"id": "001", "text": "1.50"}]
    dsio.delete(out, table=given(tmp_path, ("t.csv", "ID\n000\n")), on="id")
    assert rows_in(out) == [{"id": "001", "text": "1.50"}]


def test_a_name_in_another_case_can_still_be_a_new_column(out, tmp_path):
    store(out, [{"id": 0, "x": 1, "y": 1}])
    dsio.update(out, table={"id": [0], "X": [2]}, on="id")
    dsio.update(out, table=given(tmp_path, ("t.csv", "id,Y\n0,3\n")), on="id", rename={"Y": "Y"})
    assert rows_in(out) == [{"id": 0, "x": 1, "y": 1, "X": 2, "Y": 3}]
    dsio.update(store(tmp_path / "other", ROWS[:1]), table=[{"ID": 0, "TEXT": None}], on="id")
    assert rows_in(tmp_path / "other") == [ROWS[0] | {"text": None}]


def test_repeated_keys_are_compared_to_the_nanosecond(out):
    table = pa.table({"id": [0, 0], "at": pa.array([1000, 1001], pa.time64("ns"))})
    assert_refused(store(out, ROWS), "more than once with other values", table=table, on="id")


def test_cells_of_labels(out, tmp_path):
    features = {"pet": dsio.ClassLabel(["cat", "dog"]), "ok": dsio.ClassLabel(["True", "False"])}
    store(out, [{"id": n, "pet": 0, "ok": 0} for n in range(2)], features=features)
    for cell, message in (("NA", "--null NA"), ("1", "all classes by name")):
        assert_refused(out, message, table=given(tmp_path, ("t.csv", f"id,pet\n0,{cell}\n1,dog\n")), on="id")
    dsio.update(out, table=given(tmp_path, ("t.csv", "id,pet,ok\n0,1.0,\n1,,False\n")), on="id")
    assert rows_in(out) == [{"id": 0, "pet": 1, "ok": 0}, {"id": 1, "pet": 0, "ok": 1}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ID,Id,text\n001,002,x\n", "both 'ID' and 'Id'.*--rename"),
        ("id,text\n001,x\n,y\n", "values but no 'id'.*--max-rejected"),
        ("id,text\n100,x\n1,y\n", "'1' .* matches no row, but the dataset has '001'"),
        ("id,text\n001,x\n001,\n", "more than once with other values"),
    ],
)
def test_an_ambiguous_table_is_refused(out, tmp_path, content, message):
    store(out, [{"id": key, "text": "old"} for key in ("001", "002", "100")])
    assert_refused(out, message, table=given(tmp_path, ("t.csv", content)), on="id")
