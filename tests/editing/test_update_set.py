"""`dsio update --set`: its columns and types, and what happens when it runs again."""

import datetime
import json
import random

import numpy as np
import pytest

import dsio
from dsio.api.job_file import read_job
from dsio.filters.assignments import bind, read_assignments
from dsio.storage.checksums import digest
from dsio.table import layout, versions
from tests.support.build import assert_tidy, numbered_tars, rows_of, shards_of, snapshot, write
from tests.support.proxy import proxied

LABEL = dsio.ClassLabel(["cat", "dog"])
FEATURES = {"label": LABEL, "small": "int8", "score": "float32"}


def append(out, numbers):
    rows = [
        {"id": n, "x": n, "txt": f"t{n}", "label": n % 2, "small": 100, "score": 0.5, "json": {"w": 6, "h": n}}
        for n in numbers
    ]
    dsio.save_to_disk(rows, out, features=FEATURES, mode="append")


@pytest.fixture
def stored(out):
    """Four rows in two shards."""
    append(out, [0, 1])
    append(out, [2, 3])
    return out


def column(out, name):
    return list(dsio.load_from_disk(out)[name])


def type_of(out, name):
    return dsio.load_from_disk(out).features[name]


def test_new_columns_rewrite_no_shard_and_follow_their_inputs(stored):
    before, assignments = shards_of(stored), ["ratio=json.w/json.h", "kind = label, note = 'a, b'"]
    edit = dsio.update(stored, set=assignments).edit
    assert (edit["rows"], edit["columns"], edit["fragments"]) == (4, ["ratio", "kind", "note"], 0)
    assert (column(stored, "ratio"), column(stored, "note")) == ([float("inf"), 6, 3, 2], ["a, b"] * 4)
    assert (type_of(stored, "kind"), shards_of(stored)) == (LABEL, before)
    files = snapshot(stored)
    dsio.update(stored, set=assignments)
    assert snapshot(stored) == files
    dsio.update(stored, set="json.w = 3", where="id = 3")
    append(stored, [4])
    assert dsio.update(stored, set="ratio = json.w / json.h").edit["rows"] == 2
    assert column(stored, "ratio")[2:] == [3, 1, 1.5]
    assert b"a, b" not in (stored / layout.commit_name(3)).read_bytes()  # A delete could not erase it there.
    assert_tidy(stored)


def test_an_assignment_that_reads_its_target_is_applied_once_to_each_row(stored):
    dsio.update(stored, set="x = x * 2", where="id = 1")
    assert "left out 1 row" in dsio.update(stored, set="x=(x*2)").warnings[0]
    append(stored, [4])
    dsio.delete(stored, where="id = 0")
    dsio.compact(stored)
    dsio.update(stored, set={"x": "x * 2"})
    files = snapshot(stored)
    assert "--overwrite" in dsio.update(stored, set="x = x * 2").warnings[0]
    with pytest.raises(dsio.DsioError, match=r"'x' reads a column.*--overwrite"):
        dsio.update(stored, set=["x = x * 2", "y = 1"])
    assert (column(stored, "x"), snapshot(stored)) == ([2, 4, 6, 8], files)
    dsio.update(stored, set="x = x * 2", overwrite=True, where="id = 1")
    dsio.update(stored, set="x = x + 1")
    assert column(stored, "x") == [5, 5, 7, 9]
    dsio.update(stored, set="x = id", where="id > 2")  # These rows lose their results, and so may be doubled again.
    dsio.update(stored, set="x = x * 2")
    assert column(stored, "x") == [5, 5, 6, 8]
    dsio.save_to_disk(dsio.load_from_disk(stored).select([3, 0]), stored, mode="overwrite")
    with pytest.raises(dsio.DsioError, match="save in place"):
        dsio.update(stored, set="x = x * 2")
    assert_tidy(stored)


def test_the_stored_form_of_an_assignment_never_changes():
    texts = read_assignments("x = if(x in (1) and not x is null or 'a' like 'b' and len('a') > 0.5, -x * 2, null)")
    (assignment,) = bind(texts, {"x": dsio.Value("int64")}, lambda earlier, later: False)
    assert digest(assignment.as_data()) == "652660beb8319955"


def test_assignments_read_stored_values_and_the_columns_that_earlier_ones_add(stored):
    for _ in range(2):
        dsio.update(stored, set=["old = x", "x = id + 10", "id = old + 20"])
    assert [column(stored, name)[3] for name in ("old", "x", "id")] == [3, 13, 23]
    dsio.update(stored, set=["half = x * 0.5", "rest = x-half"])
    append(stored, [4])
    dsio.update(stored, set=["half = x * 0.5", "rest = x-half"])
    assert column(stored, "rest")[3:] == [6.5, 2]


@pytest.mark.parametrize("first", ["a = x, b = a + 10", "a = x, x = a + 10"])
def test_a_swap_stays_a_swap_after_a_command_that_used_a_new_value(stored, first):
    other = first[7]
    for _ in range(2):
        assert not [text for text in dsio.update(stored, set=first).warnings if "left out" not in text]
    assert dsio.update(stored, set=f"a = {other}, {other} = a", overwrite=True).warnings == []
    assert (column(stored, "a"), column(stored, other)) == ([10, 11, 12, 13], [0, 1, 2, 3])


def test_a_value_that_could_be_the_old_or_the_new_one_is_refused(stored):
    dsio.update(stored, set="seen = x, more = seen + 1")
    for given in (
        "x = 7, y = x",
        "x = x + id, id = x - id",
        "seen = x, change = x - seen",
        "seen = x, more = seen + 1, less = seen - 1",
        "x = id, id = x, y = x",
        "json.new = 1, copy = json",
    ):
        with pytest.raises(dsio.DsioError, match="could mean the old or the new values"):
            dsio.update(stored, set=given)
    assert len(dsio.versions(stored)) == 3
    dsio.update(stored, set="y = x, x = 7")
    dsio.update(stored, set="x = y, y = more, more = x")
    assert [column(stored, name)[3] for name in ("x", "y", "more")] == [3, 4, 7]


def test_casting_a_column_to_itself_converts_it(stored):
    dsio.update(stored, set="x = x * 2")
    dsio.update(stored, set="x = x::int8", where="id = 1")
    assert type_of(stored, "x").dtype == "int64"
    for dtype in ("int8", "uint16", "int8"):
        dsio.update(stored, set=f"x = x::{dtype}, score = cast(score as double), label = label::text")
        assert [type_of(stored, name).dtype for name in ("x", "score", "label")] == [dtype, "float64", "string"]
    dsio.update(stored, set="x = x * 2")
    assert (column(stored, "x"), column(stored, "label")) == ([0, 2, 4, 6], ["cat", "dog"] * 2)
    assert_tidy(stored)


@pytest.mark.parametrize(
    "values",
    [{"set": "y = id / 2"}, {"map": lambda row: {"y": row["id"] / 2}}, {"table": {"id": [1], "y": [0.5]}, "on": "id"}],
)
def test_a_value_that_does_not_fit_the_declared_type_of_a_new_column_is_a_fault(stored, values):
    with pytest.raises(dsio.DsioError, match=r"[01]\.5"):
        dsio.update(stored, features={"y": "int32"}, **values)


def test_a_dict_takes_constants_as_python_has_them(stored):
    day, time = datetime.date(2024, 1, 31), datetime.datetime(2024, 1, 31, 12, 30, 0, 5)
    given = {"a": np.int64(3), "b": np.float32(0.5), "c": -np.inf, "d": day, "e": time, "f": np.True_, "g": None}
    assert dsio.update(stored, set=given).warnings == ["the new column 'g' is null in every row"]
    assert {name: column(stored, name)[0] for name in given} == given


def test_a_column_keeps_its_type_where_the_values_fit(stored):
    before = dsio.load_from_disk(stored).features
    dsio.update(stored, set="score = 0.7, small = small / 2, txt = label, label = if(id = 0, 'dog', label), x = null")
    assert dsio.load_from_disk(stored).features == before
    row = dsio.load_from_disk(stored)[0]
    assert [row[name] for name in ("score", "small", "label", "txt", "x")] == [pytest.approx(0.7), 50, 1, "cat", None]
    assert "new classes: eel" in dsio.update(stored, set="label = 'eel', small = small / 4", where="id = 3").warnings[0]
    assert (column(stored, "label"), column(stored, "small")) == ([1, 1, 0, 2], [50, 50, 50, 12.5])
    dsio.update(stored, set="y = id, id = cast(id as text), none = cast(null as date)", features={"y": "uint8"})
    assert [type_of(stored, name).dtype for name in ("id", "none", "y")] == ["string", "date32", "uint8"]
    assert_tidy(stored)


def test_fields_are_set_and_added_beside_media(source, out):
    pictures = dsio.load_dataset(numbered_tars(source, 1))["train"]
    rows = [{"item": {"picture": row["png"], "n": row["cls"]}} for row in pictures]
    dsio.save_to_disk({"train": [*rows[:2], {"item": None}]}, out, media="copy")
    before = rows_of(out)
    dsio.update(out, set="item.n = item.n + 5, item.more.folder = left(item.picture.path, 6)", where="item.n = 1")
    changed = before[1]["item"] | {"n": 6, "more": {"folder": "media/"}}
    assert rows_of(out) == [before[0], {"item": changed}, before[2]]
    assert_tidy(out)


def test_erasing_a_picture_erases_its_description(source, out):
    dsio.convert(numbered_tars(source, 1), out, probe=True)
    dsio.update(out, set="png = null", where="cls = 1")
    rows = dsio.load_from_disk(out)["train"][:2]
    assert [value is None for name in ("png", "png_info") for value in rows[name]] == [False, True] * 2


@pytest.mark.parametrize("dry_run", [False, True])
def test_mistakes_change_nothing(stored, dry_run):
    before = snapshot(stored)
    for given, message in [
        ("x", "write it like"),
        ("x == 1", "write it like"),
        ("x+=1", "write it like"),
        ([], "is empty"),
        ({"x": [1]}, "as text, or a number"),
        ("x = 1, x = 2", "twice"),
        ("json = null, json.w = 2", "twice"),
        ("Score = 1", "the dataset has 'score'"),
        ("jsno.w = 1", "'jsno', which is no column"),
        ("txt.w = 1", "'txt' is string"),
        ("a = b, b = 1", "Put the assignment that adds it first"),
        ("txt = text", "did you mean 'txt'.*single quotes"),
        ("json.w = json.w::int8", "type of all of 'json' with --features"),
        ("label = label::int", "lose the names"),
        ("x = txt", "'x' is int64, and its expression gives string"),
        ("label = id / 2", "gives float64"),
        ("label = id", "row 2: .*2 is not the number of a class"),
        ("label = 'Cat'", "beside 'cat'"),
        ("small = small + id * 10", "row 3: .*130 does not fit int8"),
        ("y = 6 // (id - 3)", "row 3: .*divided by zero"),
    ]:
        with pytest.raises(dsio.DsioError, match=message):
            dsio.update(stored, set=given, dry_run=dry_run)
        files = {name: data for name, data in snapshot(stored).items() if "status" not in str(name)}
        assert files == before, given
    assert "no row matches" in dsio.update(stored, set="y = 1", where="id = 9", dry_run=dry_run).warnings[0]
    assert dsio.update(stored, set="x = x * 2", dry_run=True).edit["rows"] == 3
    assert len(dsio.versions(stored)) == 2


def test_a_class_that_is_named_by_a_number_needs_quotes(out):
    dsio.save_to_disk([{"digit": 0}], out, features={"digit": dsio.ClassLabel(["1", "2"])})
    with pytest.raises(dsio.DsioError, match="write '1' in quotes"):
        dsio.update(out, set="digit = 1")
    dsio.update(out, set="digit = '2'")
    assert column(out, "digit") == [1]


def test_a_row_that_fails_keeps_all_its_values_and_is_tried_again(stored):
    command = {"set": "x = x + 10, y = 6 // json.h", "max_rejected": 1}
    assert dsio.update(stored, **command).samples["rejected"] == 1
    assert (column(stored, "x"), column(stored, "y")) == ([0, 11, 12, 13], [None, 6, 3, 2])
    dsio.update(stored, set="json.h = 1", where="json.h = 0")
    dsio.update(stored, **command)
    assert (column(stored, "x"), column(stored, "y")) == ([10, 11, 12, 13], [6, 6, 3, 2])


@pytest.mark.parametrize("interruption", ["append", "kill"])
def test_finished_shards_are_not_done_again(stored, monkeypatch, interruption):
    def before_commit(folder, version):
        monkeypatch.undo()
        if interruption == "kill":
            raise KeyboardInterrupt
        append(stored, [4])
        return versions.create(folder, version)

    monkeypatch.setattr(versions, "create", before_commit)
    if interruption == "kill":
        with pytest.raises(KeyboardInterrupt):
            dsio.update(stored, set="x = x * 2")
        append(stored, [4])
        assert dsio.update(stored, set="x = x * 2").units == {"total": 3, "converted": 1, "reused": 2}
    else:
        dsio.update(stored, set="x = x * 2")
    assert column(stored, "x") == [0, 2, 4, 6, 8]


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_a_column_from_a_small_one_moves_little_of_a_store(s3, format):
    url, noise = f"{s3.bucket()}/out", random.Random(0).randbytes(20_000)
    rows = [{"file": {"bytes": noise, "path": None}, "txt": "word " * (n % 9) if n % 7 else None} for n in range(280)]
    options = {"features": {"file": dsio.File()}, "format": format, "shard_size": "3MB"}
    split = dsio.save_to_disk({"train": rows}, url, storage_options=s3.options, **options).splits["train"]
    with proxied(s3) as proxy:
        dsio.update(url, set="letters = len(txt)", storage_options=proxy.options)
    assert proxy.uploaded + proxy.downloaded < 0.015 * split["bytes"]
    paths = [path for method, path, _ in proxy.requests if method == "GET"]
    assert sum("/manifests/" in path for path in paths) == 1
    assert format == "parquet" or sum("/train/data-" in path for path in paths) == split["shards"]
    stored = dsio.load_from_disk(url, storage_options=s3.options)["train"]
    assert list(stored["letters"]) == [None if row["txt"] is None else len(row["txt"]) for row in rows]
    assert dsio.gc(url, older_than=0, dry_run=True, storage_options=s3.options).removed == []


def test_a_job_file_has_a_list_or_a_table(stored, tmp_path):
    job = f'command = "update"\npath = {json.dumps(str(stored))}\n'
    write(tmp_path, {"a.toml": job + 'set = ["a = id + 1"]', "b.toml": job + '[set]\nb = true\njson.w = "a"'})
    for name, override in (("a.toml", "set=a = id + 2"), ("b.toml", "set.c='3'")):
        dsio.update(**read_job(tmp_path / name, [override]).arguments)
    row = dsio.load_from_disk(stored)[1]
    assert [row["a"], row["b"], row["c"], row["json"]["w"]] == [3, True, "3", 3]
    with pytest.raises(dsio.DsioError, match="--set 'set=d=1'"):
        read_job(tmp_path / "a.toml", ["d=1"])
