import io
import math
import pickle

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import xxhash

import dsio
from dsio.errors import OptionError
from dsio.filters import RowFilter
from dsio.schema.foreign import features_of
from tests.support.build import jsonl

X, Y, Z = pc.field("x"), pc.field("y"), pc.field("z")
TABLE = pa.table(
    {
        "x": [1, 2, None],
        "y": [2, 1, 0],
        "s": [{"w": 1, "t": {"u": "a"}}, None, {"w": 9, "t": {"u": "b"}}],
        "s.w2": [7, 8, 9],
    }
)


def kept(row_filter, seen=None):
    columns = {name: TABLE[name].chunk(0) for name in TABLE.column_names}
    mask = row_filter.mask(columns, features_of(TABLE.schema), len(TABLE), set() if seen is None else seen)
    return mask.nonzero()[0].tolist()


@pytest.mark.parametrize(
    ("given", "expression"),
    [
        ("x > 0.5", X > 0.5),
        ("x = en", X == "en"),
        ("x <= true", X <= True),
        ("len(x) > 1", pc.field("\0len x") > 1),
        ("x not like 'a%'", ~pc.match_like(X, "a%")),
        ("x is null or y is not null", X.is_null() | Y.is_valid()),
        ("x in (1, 2.5) and y not in [a, b]", X.isin([1, 2.5]) & ~Y.isin(["a", "b"])),
        ("x = 1 and y = 2 and z = 3 or x = 4 or y = 5", (X == 1) & (Y == 2) & (Z == 3) | (X == 4) | (Y == 5)),
        (["x = 1", "y = 2 and z = 3"], (X == 1) & ((Y == 2) & (Z == 3))),
        ("s.w != 1", pc.field("s.w") != 1),
        ((("s", "w"), ">=", pa.scalar(1, pa.int8())), pc.field("s", "w") >= pa.scalar(1, pa.int8())),
        (("x", "in", range(1000)), X.isin(list(range(1000)))),
        ([("x", "<", Y), Z.is_nan()], (X < Y) & Z.is_nan()),
        ([[("x", "=", 0)], [("x", "=", 1), ("y", "=", 5)]], (X == 0) | (X == 1) & (Y == 5)),
    ],
)
def test_the_identity_is_the_one_that_stored_datasets_hold(given, expression):
    stored = xxhash.xxh3_128_hexdigest(expression.__reduce__()[1][0])
    assert RowFilter(given).identity == RowFilter(expression).identity == stored


@pytest.mark.parametrize(
    ("given", "rows"),
    [
        ("x != 1", [1]),
        ("x not in (1)", [1]),
        ("s.t.u = b or s.w2 = 7", [0, 2]),
        ("absent is null and s.absent is null", [0, 1, 2]),
        ("absent = text", []),
        (("x", "<", Y), [0]),
        (pc.scalar(True), [0, 1, 2]),
        (pc.field("s", "w") + Y > 3, [2]),
        (pc.field("s").is_null() | (pc.field("s", "t", "u") == "a"), [0, 1]),
        (pc.field("s", "absent").is_null() & pc.field("s").is_valid(), [0, 2]),
        (pc.field("absent").is_null() & pc.field("absent", "w").is_null(), [0, 1, 2]),
        (pc.struct_field(pc.field("s"), "w") == 1, [0]),
    ],
)
def test_rows_are_the_same_after_a_trip_to_a_worker(given, rows):
    row_filter = RowFilter(given)
    assert kept(row_filter) == kept(pickle.loads(pickle.dumps(row_filter))) == rows


def test_names_are_known_from_the_start_and_exactly():
    row_filter, seen = RowFilter(["score = label", pc.field("s", "t", "u") == "x"]), set()
    assert row_filter.names == {"score", "s.t.u"}
    candidates = ["score", "core", "sc", "label", "x", "s", "s.t", "s.t.u", "s.t.u.v", "t", "s.u"]
    assert list(filter(row_filter.may_use, candidates)) == ["score", "label", "s", "s.t", "s.t.u"]
    kept(row_filter, seen)
    assert seen == {"s.t.u"}


@pytest.mark.parametrize("given", [5, [], [[]], ("x", "~", 1), ("x", "in", 1), "x in (1, a)", pc.field(0) > 1])
def test_what_is_no_filter_is_refused(given):
    with pytest.raises(OptionError, match=r"cannot (use|read) the filter"):
        RowFilter(given)


@pytest.mark.parametrize(
    ("given", "groups"),
    [
        ("x > 2", {0, 1}),
        ("x > 9", {0}),
        ("s.w > 9", {0}),
        ("x < 2", {0}),
        ("x < 0", {0}),
        ("x = 5", {1}),
        ("not x < 2 and x < 9", {0, 1}),
        ("not (x < 5 or x > 5) and x = 5", {1}),
        ("x in (5.0, 6.0)", {1}),
        ("x = 6 and finance != nan", {1}),
        ((X == 6) & pc.field("finance").isin(["a"]), {1}),
        ("x != 1", None),
        ("x not in (1.0)", None),
        ("s.w != 1", None),
        (("x", "in", [math.nan]), None),
        (~(X < 2), None),
        ((X < 2) == pc.scalar(False), None),
        (pc.field("s", "w").is_nan(), None),
        ("absent > 1", None),
    ],
)
def test_row_groups_are_skipped_unless_a_nan_may_match(given, groups):
    numbers, file = [1.0, math.nan, 5.0, 6.0], io.BytesIO()
    table = pa.table({"x": numbers, "s": [{"w": number} for number in numbers], "finance": ["a"] * 4})
    pq.write_table(table, file, row_group_size=2)
    assert {number for number in (0, 1) if number in RowFilter(given).row_groups(file)} == (groups or {0, 1})


def labelled():
    rows = [{"label": label, "other": 1, "n": 2**40 * n} for n, label in enumerate([0, 1, 2, -1])]
    labels = dsio.ClassLabel(["1", "2", "cat"])
    return rows, {"label": labels, "other": labels}


@pytest.mark.parametrize(
    ("given", "places"),
    [
        ("label in ('1')", [0]),
        ("label not in ('1', '2')", [2]),
        (("label", "in", ["2"]), [1]),
        (pc.field("label").isin(["1"]), [0]),
        (pc.field("label").isin([1]), [1]),
        ("label == cat and n > 0.5", [2]),
        ((pc.field("label") == "cat") & (pc.field("n") > 0.5), [2]),
        ("label like 'c%' and other > -1", [2]),
        ("label == other", [1]),
        ("label in ('1') or label < 0", [0, 3]),
    ],
)
def test_a_label_that_is_compared_with_text_is_its_name(out, given, places):
    rows, features = labelled()
    dsio.save_to_disk(rows, out, features=features)
    assert list(dsio.load_from_disk(out).filter(given)) == [rows[place] for place in places]
    dsio.delete(out, where=given)
    assert list(dsio.load_from_disk(out)) == [row for place, row in enumerate(rows) if place not in places]


@pytest.mark.parametrize("given", ["label in ('1')", pc.field("label").isin(["1"])])
def test_the_numbers_of_labels_rule_out_no_row_group_for_a_name(given):
    file = io.BytesIO()
    pq.write_table(pa.table({"label": [1, 0]}), file, row_group_size=1)
    assert all(number in RowFilter(given).row_groups(file) for number in (0, 1))


@pytest.mark.parametrize("values", ["en", b"en"])
def test_text_is_no_list_of_values(values):
    with pytest.raises(OptionError, match="takes a list"):
        RowFilter(("lang", "not in", values))


def test_tuples_that_name_paths_must_all_hold():
    both = [(("s", "w"), ">", 0), (("s", "t", "u"), "=", "b")]
    assert kept(RowFilter(both)) == kept(RowFilter([both])) == [2]
    assert kept(RowFilter([[it] for it in both])) == [0, 2]


@pytest.mark.parametrize("given", ["objects.kind == cat", "tags == cat", "tags in (cat)"])
def test_a_filter_cannot_look_inside_a_list(convert, given):
    files = {"a.jsonl": jsonl([{"objects": [{"kind": "cat"}], "tags": ["cat"]}])}
    with pytest.raises(OptionError, match=r"cannot look inside the list.*len\("):
        convert(files, filters=given)
    with pytest.raises(OptionError, match=r"cannot look inside the list.*len\("):
        convert(files).data.filter(given)


def test_a_delete_compares_two_columns(out):
    dsio.save_to_disk([{"a": "x", "b": "x"}, {"a": "x", "b": "y"}], out)
    dsio.delete(out, where="a != b")
    assert list(dsio.load_from_disk(out)) == [{"a": "x", "b": "x"}]
