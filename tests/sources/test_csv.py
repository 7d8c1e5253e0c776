import csv
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dsio
from dsio import limits
from dsio.sources.tabular import text
from dsio.sources.tabular.csv_rows import Dialect, find_header, split_cells
from tests.support.build import png

A = png(0)
SHEET = 'file_name,text,score\na.png,"café, crème",0.5\na.png,Müller,2\n'
SAVED = {
    "clean": SHEET.encode(),
    "Excel UTF-8": SHEET.replace("\n", "\r\n").encode("utf-8-sig"),
    "Windows": SHEET.replace("\n", "\r\n").encode("cp1252"),
    "old Mac": SHEET.replace("\n", "\r").encode(),
    "Unicode text": "file_name\ttext\tscore\r\na.png\tcafé, crème\t0.5\r\na.png\tMüller\t2\r\n".encode("utf-16"),
    "German": "sep=;\nfile_name;text;score\na.png;café, crème;0,5\na.png;Müller;2".encode(),
    "title and gaps": ("Log,,\n,,\n" + SHEET.replace("0.5\n", "0.5\n\n,,\n") + " \n").encode(),
    "typed": ' File_Name , text, score\na.png, "café, crème", 0.5\na.png, Müller, 2 \n'.encode(),
    "empty columns": SHEET.replace("\n", ",,\n").encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_sheet_gives_the_same_rows_however_it_is_saved(convert, way):
    result = convert({"a.png": A, "metadata.csv": SAVED[way]})
    assert result.rows == [
        {"image": A, "text": "café, crème", "score": 0.5},
        {"image": A, "text": "Müller", "score": 2.0},
    ]
    assert list(result.features) == ["image", "text", "score"]


def column(convert, cells, separator=",", **options):
    sheet = "".join(
        f"{name}{separator}{cell}\n" for name, cell in [("file_name", "x"), *(("a.png", cell) for cell in cells)]
    )
    return convert({"a.png": A, "metadata.csv": sheet}, **options).column("x")


@pytest.fixture(params=[1, 2**19], ids=["a block a row", "one block"])
def any_blocks(request, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", request.param)


@pytest.mark.parametrize(
    "cells",
    [
        ["1", "007"],
        ["+49", "1"],
        ["1", "9" * 20],
        ["1.50", "x"],
        ["null", "NA"],
        ["TRUE", "1"],
        ["2024-03-01"],
        ["0.5", str(2**53 + 1)],
        ["1e999"],
        ["0x10"],
        ['5" nail'],
    ],
)
def test_what_is_not_all_numbers_keeps_its_text(convert, any_blocks, cells):
    assert column(convert, cells) == cells


@pytest.mark.parametrize(
    ("cells", "separator", "values"),
    [
        (["1", "NA", "", "-2"], ",", [1, None, None, -2]),
        (["1", "1E-3"], ",", [1.0, 0.001]),
        (["TRUE", "false"], ",", [True, False]),
        (["1.234", "0.5"], ";", [1.234, 0.5]),
        (["1.234", "0,5"], ";", ["1.234", "0,5"]),
        (["1.234", "12"], ";", ["1.234", "12"]),
        (['"Stop" he said', '"open', "x"], "\t", ['"Stop" he said', '"open', "x"]),
    ],
)
def test_a_column_is_typed_as_a_whole(convert, any_blocks, cells, separator, values):
    assert repr(column(convert, cells, separator)) == repr(values)


def test_features_win_over_typing(convert):
    assert column(convert, ["1.50", "2"], features={"x": "string"}) == ["1.50", "2"]
    assert column(convert, ["007", "1.5", "2.0"], features={"x": "int8"}, max_rejected=1) == [7, 2]
    assert column(convert, ["dog", "cat"], features={"x": dsio.ClassLabel(["cat", "dog"])}) == [1, 0]


@given(
    st.lists(st.text('a,"\n\r é').map("x".__add__), min_size=1, max_size=6),
    st.sampled_from([1, 9, 2**19]),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_cells_agree_with_the_csv_module(convert, monkeypatch, cells, block, quoting):
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", block)
    sheet = io.StringIO(newline="")
    csv.writer(sheet, quoting=quoting).writerows([("file_name", "x"), *(("a.png", cell) for cell in cells)])
    assert convert({"a.png": A, "metadata.csv": sheet.getvalue()}, shard_size=300).column("x") == cells


@pytest.mark.parametrize(("row", "words"), [("a.png,x,y", "3 cells"), ('a.png,"never closed', "quote")])
def test_a_malformed_row_is_one_bad_sample(convert, row, words):
    files = {"a.png": A, "metadata.csv": f'file_name,x\na.png,"1\n"\n{row}\na.png,last\n'}
    with pytest.raises(dsio.BadSampleError, match=f"line 4: .*{words}"):
        convert(files)
    assert convert(files, max_rejected=1).column("x") == ["1\n", "last"]


def test_an_encoding_that_shows_late_is_never_guessed_wrong(convert):
    files = {"a.png": A, "metadata.csv": ("file_name,x\n" + "a.png,plain\n" * 30_000 + "a.png,é\n").encode("cp1252")}
    with pytest.raises(dsio.DsioError, match="--encoding"):
        convert(files)
    assert convert(files, encoding="cp1252").column("x")[-1] == "é"


@pytest.mark.parametrize("padding", range(3))
def test_the_encoding_sample_never_ends_inside_a_character(convert, padding):
    assert column(convert, ["x" * padding + "猫" * 50] * 2000)[-1].endswith("猫")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("padding", range(2))
def test_the_encoding_sample_never_ends_inside_a_surrogate_pair(convert, encoding, padding):
    cell = "x" * padding + "\U0001f60a" * 70_000  # in UTF-16, one of its bytes is that of a line feed
    sheet = f"\ufefffile_name,x\na.png,{cell}\n".encode(encoding)
    assert convert({"a.png": A, "metadata.csv": sheet}).column("x") == [cell]


def test_what_may_be_misread_is_warned_of(convert):
    assert convert({"a.png": A, "metadata.csv": SHEET.encode() + b"a.png,caf\xe9,1\n"}).warned("read as cp1252")


def test_a_quote_that_swallows_rows_needs_a_choice(convert):
    files = {"a.png": A, "metadata.csv": 'file_name,x\na.png,"oops\na.png,a 5"\n'}
    with pytest.raises(dsio.DsioError, match="line 2: a quoted cell"):
        convert(files)
    assert convert(files, quotes="none").column("x") == ['"oops', 'a 5"']
    assert convert(files, quotes="csv").column("x") == ["oops\na.png,a 5"]


@pytest.mark.parametrize(
    ("cell", "feature"),
    [("1.000", "int64"), ("1e999", "float64"), ("1_0", "int64"), ("0", dsio.ClassLabel(["1", "2"]))],
)
def test_a_declared_type_changes_no_number(convert, cell, feature):
    with pytest.raises(dsio.BadSampleError, match="line 2"):
        column(convert, [cell], ";", features={"x": feature})
    assert column(convert, ["9007199254740993.0"], features={"x": "int64"}) == [9007199254740993]


@pytest.mark.parametrize("cell", ["1,200.5", "(2.5)", "2.5-", "\u22122.5", "#DIV/0!", "about 3"])
def test_numbers_with_a_spreadsheets_formatting_stay_text_aloud(convert, cell):
    result = convert({"a.png": A, "metadata.csv": f'file_name,x\na.png,1\na.png,2.5\na.png,"{cell}"\n'})
    assert (result.column("x"), result.warned(f"values like {cell!r}")) == (["1", "2.5", cell], True)


@given(
    st.text(st.characters(codec="utf-8", categories=["L", "S", "N"]), min_size=1),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_unicode_is_never_taken_for_cp1252(convert, words, encoding):
    assert convert({"a.png": A, "metadata.csv": f"file_name,x\na.png,_{words}\n".encode(encoding)}).column("x") == [
        f"_{words}"
    ]


def test_importing_leaves_the_csv_modules_limit_alone():
    code = "import csv; csv.field_size_limit(77); import dsio.sources.tabular.csv_rows; print(csv.field_size_limit())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "77"


def test_the_longest_cells_are_read_on_several_threads_under_the_users_own_limit():
    cell = "a\n" + "b" * (limits.LINE_CHARACTERS - 2)
    all_inside_a_cell = Barrier(3, timeout=60)

    def rest_of_cell():
        all_inside_a_cell.wait()
        assert csv.field_size_limit() == 5
        return cell[2:] + '"\n'

    def read(_):
        return split_cells('a.png,"a\n', Dialect(",", False, ["file_name", "x"]), rest_of_cell).columns[1].to_pylist()

    before = csv.field_size_limit(5)
    try:
        assert find_header(["file_name,x\n"], "file_name".__eq__, ",", True)
        with ThreadPoolExecutor(3) as pool:
            assert all(cells == [cell] for cells in pool.map(read, range(3)))
        assert csv.field_size_limit() == 5
    finally:
        csv.field_size_limit(before)
