"""Filters that compare columns, calculate, and match patterns."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dsio
from tests.support.build import jsonl, tar

ROWS = [
    {"n": 0, "txt": "a cat", "tags": ["x"], "w": 9, "h": 2, "json": {"caption": "a cat", "width": 300, "height": 50}},
    {"n": 1, "txt": "Écru 50%", "tags": [], "w": 5, "h": 2, "json": {"caption": "other", "width": 5, "height": 2}},
    {"n": 2, "txt": "w", "tags": ["x", "y"], "w": 2**62, "h": 0, "json": {"caption": "h", "width": 1, "height": 0}},
    {"n": 3, "txt": None, "tags": None, "w": None, "h": 1, "json": {"caption": "a", "width": 6, "height": 2}},
]


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=1)
    return file.getvalue()


@pytest.mark.parametrize("files", [{"a.jsonl": jsonl(ROWS)}, {"a.parquet": as_parquet(ROWS)}], ids=list)
@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("txt != json.caption", [1, 2]),
        ("txt = json.caption", [0]),
        ("txt = 'w'", [2]),
        ("json.caption = other", [1]),
        ("json.width / json.height < 3", [1]),
        ("json.width/json.height > 2.4", [0, 1, 2, 3]),
        ("w / h = 2.5", [1]),
        ("w - h * 2 = 1", [1]),
        ("(w - h) * 2 = 14", [0]),
        ("w * 4 > 100", [2]),
        ("w > h + 3 and (n = 0 or n = 1)", [0]),
        ("3 < w - h", [0, 2]),
        ("len(txt) = 8", [1]),
        ("len(tags) >= 1", [0, 2]),
        ("len(json.caption) < len(txt)", [1]),
        ("txt like '%cat'", [0]),
        ("txt not like _", [0, 1]),
        (r"txt like '%\%' escape '\'", [1]),
        ("txt like '%!%' escape '!'", [1]),
        ("not (w > 5 or txt = 'w')", [1]),
    ],
)
def test_rows_that_match(convert, files, text, kept):
    assert list(convert(files, filters=text, columns="n").column("n")) == kept


def test_two_members_of_a_tar(convert):
    members = {f"{n}.{kind}": it for n in range(3) for kind, it in (("txt", f"t{n}"), ("json", {"caption": "t1"}))}
    assert list(convert({"0.tar": tar(members)}, filters="txt != json.caption").column("txt")) == ["t0", "t2"]


@pytest.mark.parametrize("text", ["json.widht > 3", "txt != json.captoin"])
def test_a_mistyped_field_fails_before_any_work(source, out, text):
    source.mkdir()
    (source / "0.tar").write_bytes(tar({"a.json": ROWS[0]["json"], "a.txt": "text"}))
    with pytest.raises(dsio.DsioError, match=r"did you mean 'json\.(width|caption)'"):
        dsio.convert(source, out, filters=text)
    assert not out.exists()


def test_columns_takes_a_path_into_a_struct(convert):
    result = convert({"a.jsonl": jsonl(ROWS)}, columns="n,json.width", rename={"json.width": "width"})
    assert result.rows == [{"n": row["n"], "width": row["json"]["width"]} for row in ROWS]


def test_a_word_that_is_nearly_a_column_is_refused(convert):
    with pytest.raises(dsio.DsioError, match="did you mean the column 'caption'"):
        convert({"a.csv": "txt,caption\na,a\n"}, filters="txt != captoin")
