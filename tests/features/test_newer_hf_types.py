"""A type of Hugging Face's that dsio does not decode, or has never heard of, does not make its dataset unreadable."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dsio

FASTA = {"bytes": b">a\nACGT\n", "path": None}
LABEL = dsio.ClassLabel(["x", "y"])


def test_every_type_that_is_stored_as_a_file(hf, tmp_path):
    names = [name for name in ("Pdf", "Nifti", "Mesh", "BioSequence", "BioStructure") if hasattr(hf, name)]
    features = hf.Features({name: getattr(hf, name)() for name in names} | {"label": hf.ClassLabel(names=LABEL.names)})
    table = pa.Table.from_pylist([dict.fromkeys(names, FASTA) | {"label": 1}], features.arrow_schema)
    hf.Dataset(table).save_to_disk(tmp_path / "folder")
    pq.write_table(table, tmp_path / "rows.parquet")
    dsio.convert(tmp_path / "rows.parquet", tmp_path / "converted", engine="local")
    dsio.save_to_disk(hf.Dataset(table), tmp_path / "saved", engine="local")
    loaded = [dsio.load_from_disk(tmp_path / name) for name in ("folder", "saved", "converted")]
    for data in (*loaded[:2], loaded[2]["train"]):
        assert data.features == dict.fromkeys(names, dsio.File()) | {"label": LABEL}
        assert data[0] == dict.fromkeys(names, FASTA) | {"label": 1}


def test_types_from_the_future_are_read_as_they_are_stored(hf, tmp_path):
    row = {"scans": [{"file": FASTA, "label": 1}], "point": [1.5], "uuid": b"0123", "tiny": 1}
    table = pa.Table.from_pylist([row])
    hf.Dataset(table).save_to_disk(tmp_path / "folder")
    described = {
        "scans": {
            "_type": "List",
            "feature": {"file": {"_type": "Hologram"}, "label": {"_type": "ClassLabel", "names": LABEL.names}},
        },
        "point": {"_type": "Point", "dimensions": 1},
        "uuid": {"_type": "Value", "dtype": "fixed_size_binary[4]"},
        "tiny": {"_type": "Value", "dtype": "int4"},
    }
    (tmp_path / "folder/dataset_info.json").write_text(json.dumps({"features": described}))
    notes = {"huggingface": json.dumps({"info": {"features": described}})}
    pq.write_table(table.replace_schema_metadata(notes), tmp_path / "rows.parquet")
    dsio.convert(tmp_path / "rows.parquet", tmp_path / "converted", engine="local")
    for data in (dsio.load_from_disk(tmp_path / "folder"), dsio.load_from_disk(tmp_path / "converted")["train"]):
        assert data[0] == row
        assert data.features["scans"] == dsio.List({"file": dsio.File(), "label": LABEL})


def test_a_type_that_the_user_misspells_is_still_an_error():
    with pytest.raises(dsio.DsioError, match="cannot read the feature"):
        dsio.Features({"picture": {"_type": "Imgae"}})
