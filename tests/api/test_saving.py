import datetime
import decimal
import tempfile

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy

import dsio
from dsio.schema.types import without_lengths
from tests.support.build import numbered_tars, plain, png, rows_of

ARRAYS = [dsio.Array1D, dsio.Array2D, dsio.Array3D, dsio.Array4D, dsio.Array5D]
SCALARS = {
    "int8": st.integers(-128, 127),
    "uint64": st.integers(0, 2**64 - 1),
    "float32": st.floats(width=32),
    "bool": st.booleans(),
    "string": st.text(),
    "binary": st.binary(),
    "date32": st.dates(),
    "timestamp[us]": st.datetimes(datetime.datetime(1800, 1, 1), datetime.datetime(2200, 1, 1)),
}


def array_column(first, rest, dtype):
    shapes = (st.integers(0, 2) if first is None else st.just(first)).map(lambda size: (size, *rest))
    return ARRAYS[len(rest)]((first, *rest), dtype), st_numpy.arrays(dtype, shapes)


def struct_column(fields):
    return {name: feature for name, (feature, _) in fields.items()}, st.fixed_dictionaries(
        {name: st.none() | values for name, (_, values) in fields.items()}
    )


# Pairs of a feature and a strategy for its values.
columns = st.recursive(
    st.sampled_from(
        [
            *((dsio.Value(name), values) for name, values in SCALARS.items()),
            (dsio.ClassLabel(["a", "b"]), st.integers(0, 1)),
            (dsio.Image(), st.integers(0, 3).map(png)),
        ]
    )
    | st.builds(
        array_column,
        st.sampled_from([None, 2]),
        st.lists(st.integers(1, 2), max_size=4),
        st.sampled_from(["uint8", "int64", "float32", "bool"]),
    ),
    lambda inner: (
        inner.map(lambda column: (dsio.List(column[0]), st.lists(st.none() | column[1], max_size=2)))
        | inner.map(lambda column: (dsio.List(column[0], 2), st.lists(column[1], min_size=2, max_size=2)))
        | st.dictionaries(st.sampled_from(["a", "b.c", "é"]), inner, min_size=1).map(struct_column)
    ),
    max_leaves=3,
)


def as_lists(value):
    if isinstance(value, dict):
        return {name: as_lists(item) for name, item in value.items()}
    return (
        [*map(as_lists, value)]
        if isinstance(value, list)
        else value.tolist()
        if isinstance(value, np.ndarray)
        else value
    )


@settings(max_examples=settings().max_examples * 2 // 3)
@given(st.dictionaries(st.sampled_from("xyz"), columns, min_size=1).map(struct_column), st.data())
def test_features_and_rows_round_trip_and_hugging_face_agrees(hf, tmp_path, table, data):
    features, rows = table[0], data.draw(st.lists(table[1], min_size=1, max_size=4))
    for format, load in (("arrow", hf.load_from_disk), ("parquet", hf.load_dataset)):
        out = tempfile.mkdtemp(dir=tmp_path)
        dsio.save_to_disk({"train": rows}, out, features=features, format=format)
        ours = dsio.load_from_disk(out, decode=False)["train"]
        assert ours.features == features
        assert plain(list(ours)) == plain([ours[n] for n in range(len(rows))]) == plain(rows)
        for theirs in (load(out)["train"], ours.to_hf()):
            stored = theirs.data.table.cast(dsio.Features(without_lengths(ours.features)).arrow_schema)
            assert plain(stored.to_pylist()) == plain(as_lists(rows))


@pytest.mark.parametrize("format", ["arrow", "parquet"])
@pytest.mark.parametrize("values", [[None], [[1, 2], None, [3, None]]])
def test_a_fixed_size_list_may_be_null(out, format, values):
    dsio.Dataset.from_dict({"x": values}, {"x": dsio.List(dsio.Value("int8"), 2)}).save_to_disk(out, format=format)
    assert (dsio.load_from_disk(out)["x"], dsio.load_from_disk(out).features["x"].length) == (values, 2)


def test_arrow_types_of_others_keep_their_values(out):
    table = pa.table(
        {
            "dictionary": pa.array(["a", "b"]).dictionary_encode(),
            "map": pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int8())),
            "large": pa.array([["x"], []], pa.large_list(pa.large_string())),
            "decimal": [decimal.Decimal("1.50"), None],
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 1, 2), "int8")),
        }
    )
    for data in (table, table.to_reader()):
        dsio.save_to_disk(data, out, mode="overwrite", format="parquet")
        assert rows_of(out)[0] == {
            "dictionary": "a",
            "map": [{"key": "k", "value": 1}],
            "large": ["x"],
            "decimal": decimal.Decimal("1.5"),
            "tensor": ("int8", (1, 2), [[1, 1]]),
        }


def test_an_iterator_is_written_as_it_is_read_and_may_reuse_its_buffers(out):
    def rows():
        row = {"x": np.zeros(2**18, "float32")}
        for n in range(20):
            row["x"][0] = n
            yield row
        assert len(list(out.glob("*.arrow"))) >= 2

    dsio.save_to_disk(rows(), out, shard_size="5MB")
    assert [array[0] for array in dsio.load_from_disk(out)["x"]] == list(range(20))


def test_an_iterator_that_would_have_to_be_read_again_names_features(out):
    tables = [pa.table({"x": [0.5]}), pa.table({"x": ["text"]})]
    with pytest.raises(dsio.DsioError, match=r"iterator.*--features"):
        dsio.save_to_disk(iter(tables), out)
    dsio.save_to_disk(tables, out)
    assert dsio.load_from_disk(out)["x"] == [0.5, "text"]


@pytest.mark.parametrize(
    ("feature", "good", "bad"),
    [
        ("int8", 1, 300),
        ("int64", 2.0, 1.5),
        ("int64", 1, True),
        ("float32", 0.1, 1e60),
        ("float64", 1, 2**53 + 1),
        ("string", "7", 7),
        ("date32", datetime.date(2024, 1, 1), datetime.datetime(2024, 1, 1, 9)),
        (dsio.ClassLabel(["a"]), "a", 1),
        (dsio.List(dsio.Value("int8"), 2), [1, 2], [1]),
        (dsio.Array2D((None, 2), "uint8"), [], np.zeros((1, 3))),
        (dsio.Array1D((1,), "uint8"), [255], [-1]),
        (dsio.Image(), png(0), 3),
        ({"a": "int8"}, {}, {"b": 1}),
    ],
)
def test_a_wrong_value_names_its_row_and_column(out, feature, good, bad):
    rows = [{"x": good}, {"x": bad}]
    for save in (
        lambda: dsio.save_to_disk(rows, out, features={"x": feature}),
        lambda: dsio.Dataset.from_list(rows, {"x": feature}),
    ):
        with pytest.raises(dsio.DsioError, match=r"row 1.*column 'x'"):
            save()


@pytest.mark.parametrize("media", ["auto", "embed", "copy", "reference"])
def test_a_dataset_is_saved_onto_its_own_path(source, out, media):
    dsio.convert(numbered_tars(source, 2), out, media="copy")
    data = dsio.load_from_disk(out)["train"].select([7, 2]).select_columns(["png", "cls"])
    data.save_to_disk(out, mode="overwrite", format="parquet", media=media)
    assert (rows_of(out), dsio.verify(out).ok) == ([{"png": png(n), "cls": n} for n in (7, 2)], True)
    assert len(list(out.glob("media/*"))) == (0 if media == "embed" else 2)


def test_generated_saves_resume_and_grow(out):
    def rows(shard):
        yield {"shard": shard}

    converted = [
        dsio.save_to_disk(dsio.generate(rows, shards=range(count)), out, engine="local", mode=mode).units["converted"]
        for count, mode in ((2, "create"), (2, "create"), (3, "append"))
    ]
    assert (converted, dsio.load_from_disk(out)["shard"]) == ([2, 0, 1], [0, 1, 2])


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"x": [1, 2]}, "from_dict"),
        ("text", "cannot save"),
        ({"a b": []}, "cannot name a split"),
        ([{"x": object()}], "cannot be stored"),
    ],
)
def test_what_cannot_be_saved(out, data, words):
    with pytest.raises(dsio.DsioError, match=words):
        dsio.save_to_disk(data, out)


def test_reprs_show_the_data_as_text():
    data = dsio.DatasetDict(train=dsio.Dataset.from_dict({"<b>": ["<script>"], "n": [1]}))
    assert ("1 row" in repr(data), "n: int64" in repr(data)) == (True, True)
    assert ("&lt;script&gt;" in data._repr_html_(), "<script>" in data._repr_html_()) == (True, False)
