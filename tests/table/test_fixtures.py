"""Datasets that each release stored, as kept in tests/fixtures, open whole and verify."""

import json
import shutil

import fsspec
import pytest

import dsio
from tests.fixtures.make_released import FIXTURES, STORE, read_back, summary, write_coco, write_tar
from tests.support.build import fragments_of, snapshot

FORMATS = pytest.mark.parametrize("format", ["arrow", "parquet"])


def copy_of(release, format, out):
    """Copy the dataset to `out`, and return the rows that the release read from each of its versions."""
    shutil.copytree(FIXTURES / release / format, out)
    return json.loads((FIXTURES / release / "rows.json").read_text())


def in_hugging_face(hf, out, format):
    splits = (hf.load_from_disk if format == "arrow" else hf.load_dataset)(str(out))
    return {name: summary(split.with_format("arrow")[:].to_pylist()) for name, split in splits.items()}


@FORMATS
@pytest.mark.parametrize("release", STORE)
def test_every_version_verifies_and_has_the_rows_that_the_release_read(out, release, format):
    stored, before = copy_of(release, format, out), snapshot(out)
    for name, rows in stored.items():
        version = None if name == "newest" else name
        assert (dsio.verify(out, version=version).problems, read_back(out, version=version)) == ([], rows)
    assert (dsio.gc(out, older_than=0).removed, snapshot(out)) == ([], before)


@FORMATS
def test_hugging_face_reads_format_1(out, hf, format):
    rows = copy_of("c3612cd", format, out)["newest"]
    assert in_hugging_face(hf, out, format) == rows


@FORMATS
def test_hugging_face_reads_a_dataset_with_a_history_and_after_compact_its_added_column(out, hf, format):
    splits = copy_of("84824e5", format, out)["newest"]
    texts = {row["__key__"]: row["txt"] for rows in splits.values() for row in rows}
    filtered, duplicates, deleted = {4, 9, 14, 19}, {7, 17}, {12}
    kept = set(range(20)) - filtered - duplicates - deleted
    assert texts == {f"{n:02d}": f"text {n}" for n in kept} | {"01": "corrected"}
    assert in_hugging_face(hf, out, format) == {
        split: [{name: value for name, value in row.items() if name != "length"} for row in rows]
        for split, rows in splits.items()
    }
    dsio.compact(out)
    assert (in_hugging_face(hf, out, format), dsio.verify(out).problems) == (splits, [])
    assert dsio.load_from_disk(out)["test"][0]["png"].size == (8, 4)


@FORMATS
def test_an_append_after_edits_prepares_its_rows_as_the_release_did(source, out, format):
    copy_of("84824e5", format, out)
    dsio.convert(write_tar(source / "march.tar", range(20, 28)), out, mode="append")
    splits = dsio.load_from_disk(out)
    new = {int(row["__key__"]): (split, row["png"]) for split in splits for row in splits[split] if not row["length"]}
    assert sorted(new) == [20, 21, 22, 23, 25, 26]  # 24 is filtered, and 27 is a duplicate
    assert {(split, image.format, image.size) for split, image in new.values()} == {
        (split, "JPEG", (8, 4)) for split in ("train", "test")
    }


@FORMATS
def test_the_recipe_and_the_edits_that_0_2_recorded_still_apply(source, out, format):
    copy_of("0.2.0", format, out)
    dsio.convert(write_coco(source, [17, 21, 22, 24]), out, mode="append")  # duplicate, new, deleted and filtered
    dsio.update(out, set="views = views * 2")
    splits = dsio.load_from_disk(out)
    rows = [*splits["train"], *splits["test"]]
    assert {row["image_id"]: row["views"] for row in rows} == {n: 2 * n for n in (0, 1, 2, 3, 5, 6, 11, 13)} | {
        21: None
    }
    assert {(row["image"].size, *row["objects"][0]["bbox"]) for row in rows} == {((8, 4), 1, 1, 4, 2)}
    assert splits["train"].features["objects"].feature["bbox"] == dsio.Box("xywh")
    (described,) = splits["train"].source_metadata
    assert described["columns"]["objects"]["categories"] == [{"id": 3, "name": "cat"}]


def test_rows_are_fetched_through_the_row_index_that_0_2_stored():
    folder, url = FIXTURES / "0.2.0/arrow", "memory://released-row-index"
    assert fragments_of(folder, "large")[0].index_sizes
    fsspec.filesystem("memory").put(str(folder), url, recursive=True)
    assert dsio.load_from_disk(url)["large"][1]["text"] == "b" * 90_000


@FORMATS
def test_format_1_verifies_with_derived_files_of_either_release_and_not_with_wrong_ones(out, format):
    rows, info = copy_of("c3612cd", format, out)["newest"], out / "train/dataset_info.json"
    info.write_text(info.read_text().replace("4000", "8000"))
    assert [problem.file for problem in dsio.verify(out).problems] == ["train/dataset_info.json"]
    dsio.gc(out)
    assert json.loads(info.read_text())["features"]["mono"]["num_channels"] == 1
    assert (dsio.verify(out).problems, read_back(out)) == ([], rows)
