import json
import pickle

import numpy as np
import pyarrow as pa
import pytest

import dsio
from tests.support.build import png, rows_of, write


def stream(table):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, 3)
    return bytes(sink.getvalue())


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_what_hugging_face_saved_opens_and_keeps_its_notes(hf, source, out, request, place):
    features = hf.Features(
        {
            "image": hf.Image(),
            "label": hf.ClassLabel(names=["a", "b"]),
            "x": hf.Array2D((None, 2), "int16"),
            "spans": hf.Sequence({"at": hf.Value("int8")}),
        }
    )
    columns = {
        "image": [{"bytes": png(n), "path": None} for n in range(4)],
        "label": [0, 1, 1, 0],
        "x": [np.full((n + 1, 2), n) for n in range(4)],
        "spans": [{"at": [1]}] * 4,
    }
    theirs = hf.Dataset.from_dict(
        columns, features, hf.DatasetInfo(features=features, description="About", license="MIT", citation="Cite")
    )
    hf.DatasetDict({"train": theirs, "none": theirs.select_columns("label").select([])}).save_to_disk(
        str(source), num_shards={"train": 2, "none": None}
    )
    s3 = request.getfixturevalue("s3") if place == "s3" else None
    data = dsio.load_from_disk(
        s3.upload(source, f"{s3.bucket()}/hf") if s3 else source, storage_options=s3 and s3.options
    )
    row = data["train"][3]
    assert (row["image"].size, row["x"].dtype, row["x"].shape, row["spans"], len(data["none"])) == (
        (8, 8),
        np.int16,
        (4, 2),
        {"at": [1]},
        0,
    )
    for saved in (data["train"], theirs):
        dsio.save_to_disk(saved, out, mode="overwrite")
        again = hf.load_from_disk(str(out))
        assert (again.description, again.license, again.citation) == ("About", "MIT", "Cite")
        assert again.features == {**features, "spans": {"at": hf.Sequence(hf.Value("int8"))}}  # as 4.0 spells it too
    dsio.save_to_disk(theirs.to_iterable_dataset(), out, mode="overwrite")
    assert rows_of(out) == rows_of(source)


def test_the_oldest_state_files(source):
    files = [{"filename": "a.arrow", "skip": 2, "take": 4}, {"filename": "a.arrow", "skip": 0, "take": 1}]
    state = {"_data_files": files, "_indices_data_files": [{"filename": "indices.arrow"}]}
    write(
        source,
        {
            "a.arrow": stream(pa.table({"n": range(10)})),
            "indices.arrow": stream(pa.table({"indices": pa.array([4, 0, 3], pa.uint64())})),
        },
    )
    assert dsio.load_from_disk(write(source, {"state.json": state}))["n"] == [0, 2, 5]


class Trap:
    def __reduce__(self):
        return pytest.fail, ("unpickled",)


def test_a_pickled_type_is_never_unpickled(source):
    notes = {"ARROW:extension:name": "arrow.py_extension_type", "ARROW:extension:metadata": pickle.dumps(Trap())}
    table = pa.table([[[[1, 2]]]], pa.schema([pa.field("x", pa.list_(pa.list_(pa.int8())), metadata=notes)]))
    info = {"features": {"x": {"_type": "Array2D", "shape": [1, 2], "dtype": "int8"}}}
    write(
        source,
        {"a.arrow": stream(table), "state.json": {"_data_files": [{"filename": "a.arrow"}]}, "dataset_info.json": info},
    )
    assert rows_of(source) == [{"x": ("int8", (1, 2), [[1, 2]])}]


@pytest.mark.parametrize(
    ("name", "words"),
    [("../a.arrow", "outside"), ("/a.arrow", "outside"), ("cut.arrow", "cut"), ("gone.arrow", "missing")],
)
def test_bad_file_lists_are_refused(source, name, words):
    write(
        source,
        {
            "cut.arrow": stream(pa.table({"n": range(10)}))[:-8],
            "state.json": json.dumps({"_data_files": [{"filename": name}]}),
        },
    )
    with pytest.raises(dsio.DsioError, match=words):
        dsio.load_from_disk(source)
