"""A download with one meaning converts with no flag. One that would lose or merge something is refused."""

import gzip
import io
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dsio
from tests.support import published
from tests.support.build import jsonl, png, rows_of, samples, tar, wav, write
from tests.support.published import coco_file, parquet

PNG, WAV, TABLE, SHARD = png(0), wav(0), parquet([{"n": 1}]), tar(samples([0]))
VOC = "<annotation><filename>a.png</filename><object><name>cat</name></object></annotation>"


def files_at(names):
    """Return a picture, a sound, a table or a tar for each name, by its extension."""
    return {name: {"wav": WAV, "parquet": TABLE, "tar": SHARD}.get(name.split(".")[-1], PNG) for name in names.split()}


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


def labels_by_split(result):
    """Return each split's labels as text, with `-` for a row that has none."""
    names = result.features["label"].names if "label" in result.features else []
    return {
        split: " ".join("-" if row.get("label") is None else names[row["label"]] for row in rows)
        for split, rows in result.data.items()
    }


CLASSES = files_at("cat/a.png dog/b.png")
SPLIT_FOLDERS = {
    "seg_train/cat/a.png seg_test/dog/b.png": {"train": "cat", "test": "dog"},
    "seg_train/seg_train/cat/a.png seg_test/seg_test/dog/b.png seg_pred/seg_pred/c.png": {
        "train": "cat", "test": "dog", "seg_pred": "-",
    },
    "training_set/training_set/cat/a.png test_set/test_set/dog/b.png": {"train": "cat", "test": "dog"},
    "TrainSet/cat/a.png ValSet/dog/b.png": {"train": "cat", "validation": "dog"},
    "train_images/a.png test_images/b.png": {"train": "-", "test": "-"},
    "train2017/a.png val2017/b.png": {"train": "-", "validation": "-"},
    "train/cat.0.png test1/1.png": {"train": "-", "test": "-"},
    "data/v2/train/cat/a.png data/v2/valid/dog/b.png": {"train": "cat", "validation": "dog"},
    "cat/train/a.png cat/test/b.png dog/train/c.png": {"train": "cat dog", "test": "cat"},
    "data/test/cat/a.png data/test/dog/b.png": {"test": "cat dog"},
    "train/cat/a.png test/dog/b.png docs/teaser.png": {"train": "cat", "test": "dog"},
    "train/cat/a.png test/dog/b.png banner.png": {"train": "cat", "test": "dog"},
    "train/cat/a.png testA/cat/b.png testB/cat/c.png": {"train": "cat", "testA": "cat", "testB": "cat"},
    "Training/cat/a.png Test/cat/b.png test-mixed/c.png": {"train": "cat", "test": "cat", "test_mixed": "-"},
    "bus/a.png train/b.png": {"train": "bus train"},
    "bullet_train/a.png test_tube/b.png tiger/c.png": {"train": "bullet_train test_tube tiger"},
    "Val_Kilmer/a.png Dev_Patel/b.png Tom_Hanks/c.png": {"train": "Dev_Patel Tom_Hanks Val_Kilmer"},
    "valid/a.png invalid/b.png": {"train": "invalid valid"},
    "with_mask/1.png without_mask/1.png": {"train": "with_mask without_mask"},
    "images/with_mask/1.png images/without_mask/1.png": {"train": "with_mask without_mask"},
    "clean/a.png noisy/b.png": {"train": "clean noisy"},
}  # fmt: skip


@pytest.mark.parametrize("names", SPLIT_FOLDERS)
def test_split_folders_are_told_from_classes(convert, names):
    assert labels_by_split(convert(files_at(names))) == SPLIT_FOLDERS[names]


def test_described_media_keeps_its_split_folders(convert):
    files = files_at("data/seg_train/a.png data/seg_test/b.png")
    one_table = {"metadata.csv": "file_name,n\ndata/seg_train/a.png,1\ndata/seg_test/b.png,2\n"}
    two_tables = {
        "data/seg_train/metadata.csv": "file_name,n\na.png,1\n",
        "data/seg_test/metadata.csv": "file_name,n\nb.png,2\n",
    }
    for tables in (one_table, two_tables):
        result = convert(files | tables)
        assert {split: rows["n"] for split, rows in result.data.items()} == {"train": [1], "test": [2]}
        streamed = dsio.load_dataset(result.source, streaming=True)
        assert {split: [row["n"] for row in rows] for split, rows in streamed.items()} == {"train": [1], "test": [2]}


HARMLESS = {
    "README.md": "See cat/a.png.",
    "readme.txt": "The labels of a.png and b.png are their folders.",
    "LICENSE": "MIT",
    "CITATION.cff": "title: x",
    "paper.pdf": "%PDF",
    "scripts/make_labels.py": "print('a.png')",
    "download.sh": "wget a.png",
    "requirements.txt": "numpy",
    "environment.yml": "name: x",
    "MD5SUMS": f"{'0' * 32}  cat/a.png\n",
    "hashes.txt": f"{'0' * 64}  cat/a.png\n",
    "notes.txt": "Collected in 2020.",
    "info.json": {"version": 1},
    "dataset-metadata.json": {"title": "x"},
    "desktop.ini": "[x]",
}


@pytest.mark.parametrize(
    "data",
    [
        CLASSES,
        files_at("a.png b.png") | {"metadata.csv": "file_name\na.png\nb.png\n"},
        files_at("0.tar 1.tar"),
        files_at("data/part-0.parquet data/part-1.parquet"),
    ],
    ids=["classes", "metadata", "tars", "tables"],
)
def test_documents_and_scripts_stop_nothing(convert, data):
    assert convert(data | HARMLESS).data.num_rows == {"train": 2}


ORDINARY = {
    "a list of the classes": CLASSES | {"classes.txt": "cat\ndog\n"},
    "a list called labels": CLASSES | {"labels.txt": "cat\ndog\n"},
    "the numbers of the classes": CLASSES | {"class_to_idx.json": {"cat": 0, "dog": 1}},
    "a table of the classes": CLASSES | {"class_dict.csv": "index,name\n0,cat\n1,dog\n"},
    "an archive beside its content": files_at("train/a.png train/b.png") | {"train.7z": "7z"},
    "captions": files_at("a.png b.png") | {"a.txt": "x", "b.txt": "y"},
    "an index of each tar": files_at("0.tar 1.tar") | {"0.idx": "v1.2", "sizes.json": {"0.tar": 1, "1.tar": 1}},
    "whole numbered shards": files_at("x-00000-of-00002.parquet x-00001-of-00002.parquet"),
    "shards that count from 1": files_at("x-0001-of-0002.tar x-0002-of-0002.tar"),
    "a finished Spark job": files_at("part-00000-a1.snappy.parquet part-00007-a1.snappy.parquet") | {"_SUCCESS": ""},
    "a copy in another format": {"train.parquet": parquet([{"n": 1}] * 2), "train.csv": "n\n1\n1\n"},
    "a sample submission": {"train.csv": "id,n\n1,1\n2,1\n", "sample_submission.csv": "id,n\n3,0\n"},
    "the count of a split's tars": files_at("train/0.tar train/1.tar") | {"train/nshards.txt": "2"},
    "YOLO's cache": files_at("images/a.png images/b.png")
    | {"labels/a.txt": "", "classes.txt": "cat", "images/a.npy": "x", "labels.cache": "x"},
    "a table of years": {"t.csv": "country,2019,2020\na,1,2\nb,3,4\n"},
    "a table with numbered columns": {"t.csv": "0,1\n5,6\n7,8\n"},
    "raw files beside the photos": CLASSES | {"cat/a.CR2": bytes(2**21), "dog/b.xmp": "<x/>"},
    "a table of credits": CLASSES | {"attribution.csv": "file,author\ncat/a.png,x\n"},
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_download_needs_no_flag(convert, name):
    assert convert(ORDINARY[name]).data.num_rows == {"train": 2}


def beside(media, name, content="x"):
    return files_at(media) | {name: content}


# Each source, the words of its refusal, and the kind that gives the plain reading.
REFUSED = {
    "CVAT's XML": (beside("images/a.png", "annotations.xml", "<annotations></annotations>"), "CVAT", "folder"),
    "LabelMe": (beside("images/a.png", "ann/a.json", {"shapes": []}), "ann/a.json", "folder"),
    "YOLO without names": (beside("images/a.png", "labels/a.txt", "0 1 1 1 1"), "--kind yolo", "folder"),
    "Kaldi": (beside("a.wav", "data/feats.scp", "a a.ark:2"), "Kaldi", "folder"),
    "Lhotse": (beside("a.wav", "cuts.jsonl.gz", gzip.compress(b'{"supervisions": []}')), "Lhotse", "folder"),
    "subtitles": (beside("a.wav", "a.en.srt"), "--kind subtitles", "folder"),
    "TextGrid": (beside("a.wav", "a.TextGrid"), "TextGrid", "folder"),
    "MATLAB": (beside("jpg/a.png", "imagelabels.mat"), "MATLAB", "folder"),
    "a spreadsheet": (beside("a.png", "scores.xlsx"), "spreadsheet", "folder"),
    "captions of another extension": (beside("a.png", "a.caption"), "a.caption", "folder"),
    "LibriTTS": (beside("1/a.wav", "1/a.normalized.txt"), "a.normalized.txt", "folder"),
    "a list of a split": (beside("cat/a.png dog/b.png", "testing_list.txt", "cat/a.png\n"), "a split", "folder"),
    "a split in JSON": (beside("cat/a.png dog/b.png", "meta/test.json", {"cat": ["cat/a"]}), "test.json", "folder"),
    "labels by position": (beside("1.png 2.png", "labels.txt", "7\n7\n"), "labels.txt", "folder"),
    "labels in YAML": (beside("a.png", "gt.yaml", "a.png: 3\n"), "gt.yaml", "folder"),
    "transcripts": (beside("wav/u1.wav", "text", "u1 hello\n"), "text", "folder"),
    "a table of stems": (beside("x/a.png", "y.csv", "id,n\na,3\n"), "--metadata y.csv --file-column id", "folder"),
    "a table named like a model": (beside("a.png", "model_labels.csv", "f,n\na.png,3\n"), "model_labels", "folder"),
    "licence plates": (beside("a.png", "license_plates.csv", "f,n\na.png,3\n"), "license_plates", "folder"),
    "masks": (files_at("images/a.png masks/a.png"), "--pair image=images,mask=masks", "folder"),
    "masks by name": (files_at("a.png a_mask.png"), "a_mask.png", "folder"),
    "noisy and clean": (files_at("noisy/a.wav clean/a.wav"), "--pair noisy=noisy,clean=clean", "folder"),
    "folds": (files_at("fold1/train/a.png fold1/val/b.png fold2/train/b.png fold2/val/a.png"), "folds", "folder"),
    "a folder beside splits": (files_at("train/a.png test/b.png extra/c.png"), "extra is in none", "folder"),
    "a split that is still packed": (beside("train/a.png", "test.7z"), "test.7z", "folder"),
    "annotations beside metadata": (
        beside("a.png", "metadata.csv", "file_name\na.png\n") | {"a.xml": VOC}, "Pascal VOC", "folder",
    ),
    "a split without metadata": (
        beside("train/a.png test/b.png", "train/metadata.csv", "file_name\na.png\n"), "test has no metadata", "folder",
    ),
    "a split that no row names": (
        beside("train/a.png test/b.png", "metadata.csv", "file_name\ntrain/a.png\n"), "no row .* test", "folder",
    ),
    "a table beside tars": (beside("0.tar", "t.csv", "file_name\n00000.png\n"), "--metadata t.csv", "tar"),
    "a tar of no split": (files_at("shard-0.tar test-0.tar"), "names no split", "tar"),
    "a missing tar": (files_at("x-0000-of-0002.tar"), "only 1 of the 2", "tar"),
    "a tar in mid-download": (beside("0.tar", "1.tar.part"), "unfinished download", "tar"),
    "a tarred folder": ({"a.tar": tar(CLASSES)}, "--kind folder", "tar"),
    "splits inside a tar": ({"a.tar": tar({"test/0.png": PNG, "test/0.cls": "1"})}, "sets no split", "tar"),
    "a missing table": (files_at("data/train-00001-of-00002.parquet"), "only 1 of the 2", "table"),
    "a missing table of few digits": (files_at("part-1-of-3.parquet"), "only 1 of the 3", "table"),
    "a table of no split": (files_at("train.parquet extra.parquet"), "extra.parquet", "table"),
    "a split in another format": (beside("train.parquet", "test.csv", "n\n1\n"), "test.csv", "table"),
    "two test sets": (files_at("en/test.parquet fr/test.parquet"), "both put in 'test'", "table"),
    "two tasks": (beside("a/train.parquet", "b/train.parquet", parquet([{"m": 1}])), "other columns", "table"),
    "Paimon": (beside("bucket-0/a.parquet", "snapshot/snapshot-1"), "Paimon", "table"),
    "Zarr": ({"z/zarr.json": {"a": 1}, "z/c/0": "x"}, "Zarr", "table"),
    "Delta Lake": (beside("a.parquet", "_delta_log/00.json", {"add": {}}), "Delta Lake", "table"),
    "Iceberg": (beside("data/a.parquet", "metadata/v1.metadata.json", {"uuid": 1}), "Iceberg", "table"),
    "Hudi": (beside("a.parquet", ".hoodie/hoodie.properties"), "Hudi", "table"),
    "Spark at work": (files_at("part-0.parquet _temporary/0/part-1.parquet"), "has not finished", "table"),
    "TFRecord": ({"features.json": {"a": 1}, "x.tfrecord-00000-of-00001": "x"}, "TFRecord", "table"),
    "HDF5": ({"meta.json": {"a": 1}, "episodes.h5": "x"}, "HDF5", "table"),
    "data of an unknown format": ({"meta.json": {"a": 1}, "data.beton": bytes(50_000)}, "data.beton", "table"),
    "data beside a picture": (beside("map.png", "scans/0.bin", bytes(2**21)), "scans/0.bin", "folder"),
    "pages and their text": (files_at("1.png 2.png") | {"1.md": "# One", "2.md": "# Two"}, "1.md", "folder"),
    "Cityscapes": (
        files_at("gtFine/train/a.png gtFine/val/b.png imgs/left/train/a.png"), "gtFine looks like .* masks", "folder",
    ),
    "XML beside COCO": (published.coco().files | {"more/a.xml": VOC}, "Pascal VOC", "coco"),
    "alignments beside LJSpeech": (published.ljspeech().files | {"a.TextGrid": "x"}, "TextGrid", "ljspeech"),
    "labels that fit no image": (
        beside("pictures/a.png", "labels/a.txt", "0 1 1 1 1") | {"classes.txt": "cat"}, "labels/a.txt", "yolo",
    ),
    "a split that YOLO's paths miss": (
        beside("images/one/a.png images/two/b.png", "labels/one/a.txt", "0 1 1 1 1")
        | {"data.yaml": "{train: /x/first, val: /x/second, names: [cat]}"}, "declares val", "yolo",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", REFUSED)
def test_a_loss_is_refused_until_the_kind_is_named(source, out, name):
    files, words, kind = REFUSED[name]
    for dry_run in (True, False):
        with pytest.raises(dsio.DsioError, match=words) as refusal:
            dsio.convert(write(source, files), out, dry_run=dry_run)
        assert f"--kind {kind}" in str(refusal.value) or "--split" in str(refusal.value)
    with pytest.raises(dsio.DsioError):
        dsio.load_from_disk(out)
    assert dsio.convert(source, out, kind=kind).samples["written"] > 0


@pytest.mark.parametrize("name", ["a folder beside splits", "a tar of no split", "splits inside a tar"])
def test_a_named_split_takes_everything(convert, name):
    files = REFUSED[name][0]
    assert convert(files, split="all").data.num_rows == {"all": len(files)}


@pytest.mark.parametrize("pattern", ["x-00000-of-00003.parquet", "x-0000[0-1]-of-00003.parquet", "x-00000*"])
def test_named_shards_may_be_some_of_many(source, out, pattern):
    write(source, files_at("x-00000-of-00003.parquet x-00002-of-00003.parquet"))
    with pytest.raises(dsio.DsioError, match="only 2 of the 3"):
        dsio.convert(source / "*.parquet", out)
    assert dsio.convert(source / pattern, out).samples["written"] == 1


def test_the_flags_in_a_refusal_work(source, out):
    tables = {"train.csv": "id,n\na,1\n", "test.csv": "id,n\nb,2\n", "train_ages.csv": "id,age\na,3\n"}
    write(source, files_at("train_images/a.png test_images/b.png") | tables)
    with pytest.raises(dsio.DsioError, match=r"--metadata test\.csv --metadata train\.csv --file-column id"):
        dsio.convert(source, out)
    dsio.convert(source, out, metadata=["test.csv", "train.csv"], file_column="id")
    assert (rows_of(out), rows_of(out, "test")) == ([{"image": PNG, "n": 1}], [{"image": PNG, "n": 2}])


def test_zips_that_are_named_for_splits_are_not_merged(convert):
    files = {"train.zip": zipped({"cat/a.png": PNG}), "test.zip": zipped({"cat/b.png": PNG})}
    with pytest.raises(dsio.DsioError, match="look like splits"):
        convert(files)
    assert convert(files, split="train").data.num_rows == {"train": 2}


def test_two_archives_with_different_captions_of_one_name(convert):
    with pytest.raises(dsio.DsioError, match=r"two different files the name a\.txt"):
        convert({"a.png": PNG, "1.zip": zipped({"a.txt": "one"}), "2.zip": zipped({"a.txt": "two"})})
    files = {"1.tar": tar({"a.png": PNG, "metadata.csv": "file_name\na.png\n", "a.txt": "one"})}
    assert len(convert(files | {"2.tar": tar({"a.txt": "one"})}, kind="folder").rows) == 1
    with pytest.raises(dsio.DsioError, match=r"two different files the name a\.txt"):
        convert(files | {"2.tar": tar({"a.txt": "two"})}, kind="folder")


def coco_files(**names_by_split):
    """Return an annotation file for each split, which lists these images."""
    return {
        f"annotations/instances_{split}.json": {
            "images": [{"id": n, "file_name": name} for n, name in enumerate(names)],
            "annotations": [],
            "categories": [],
        }
        for split, names in names_by_split.items()
    }


def test_coco_annotations_are_not_left_out_if_their_images_are_in_another_folder(source, out):
    write(source, coco_files(train=["/old/pictures/b.png"], val=["a.png"]) | {"val/a.png": PNG})
    assert "has none of its images" in dsio.convert(source, out, dry_run=True).warnings[0]
    write(source, {"train/b.png": PNG})
    with pytest.raises(dsio.DsioError, match=r"/old/pictures/b\.png.*--media-root"):
        dsio.convert(source, out)
    dsio.convert(source, out, media_root=f"/old/pictures={source}/train")
    assert dsio.load_from_disk(out).num_rows == {"train": 1, "validation": 1}


def test_coco_annotations_do_not_take_the_namesakes_in_the_folder_of_another_set(convert):
    with pytest.raises(dsio.DsioError, match=r"train/a\.png"):
        convert(coco_files(train=["train/a.png"], val=["val/a.png"]) | {"val/a.png": PNG})


def test_coco_annotations_are_not_left_out_if_only_the_first_images_are_missing(convert):
    files = coco_files(train=[f"{n}.png" for n in range(21)], val=["a.png"])
    with pytest.raises(dsio.DsioError, match=r"0\.png"):
        convert(files | {"train/20.png": PNG, "val/a.png": PNG}, kind="coco")


def test_yolo_follows_its_path_and_nested_folders(convert):
    settings = {"data.yaml": "{path: set, train: images/a, val: images/b, names: [cat]}"}
    files = beside("set/images/a/x/1.png set/images/b/x/2.png", "set/labels/a/x/1.txt", "0 1 1 1 1")
    assert convert(files | settings).data.num_rows == {"train": 1, "validation": 1}


def test_coco_captions_keep_their_further_keys(convert):
    captions = [{"id": 1, "image_id": 1, "caption": "x"}, {"id": 2, "image_id": 1, "caption": "y", "lang": "fr"}]
    (row,) = convert({"1.png": PNG, "captions.json": coco_file([1], captions)}).rows
    assert (row["captions"], row["caption_details"]) == (["x", "y"], [None, {"lang": "fr"}])


def test_partition_folders_are_columns(source, out):
    rows = [
        {"n": 1, "lang": "a b/c", "year": 2020, "code": "007", "env": "dev"},
        {"n": 2, "lang": "fr", "year": 2021, "code": "8", "env": "test"},
        {"n": 3, "lang": None, "year": 2021, "code": "8", "env": "prod"},
    ]
    pq.write_to_dataset(pa.Table.from_pylist(rows), source, partition_cols=["lang", "year", "code", "env"])
    assert sorted(dsio.load_dataset(source, split="train"), key=lambda row: row["n"]) == rows
    assert sorted(dsio.load_dataset(source, split="train", streaming=True), key=lambda row: row["n"]) == rows
    dsio.convert(source, out, filters="year = 2021 and lang is not null", columns=["n"])
    assert rows_of(out) == [{"n": 2}]


@pytest.mark.parametrize("folder", ["test", "data/split=test", "test/lang=en"])
def test_the_tables_in_a_splits_folder_are_one_set(convert, folder):
    assert convert(files_at(f"{folder}/apples.parquet {folder}/pears.parquet")).data.num_rows == {"test": 2}


def test_a_partition_called_split_is_the_split(convert):
    result = convert({"split=train/0.jsonl": jsonl([{"n": 1}]), "split=val/0.jsonl": jsonl([{"n": 2}])})
    assert (result.rows, rows_of(result.data, "validation")) == ([{"n": 1}], [{"n": 2}])


def test_a_glob_over_partitions_keeps_their_columns(source, out):
    write(source, files_at("lang=en/0.parquet lang=fr/0.parquet"))
    dsio.convert(source / "*/*.parquet", out)
    assert rows_of(out) == [{"n": 1, "lang": "en"}, {"n": 1, "lang": "fr"}]


EMPTY_MEDIA = {
    "classes": ({"cat/a.png": PNG, "cat/b.png": b""}, {}),
    "metadata": ({"a.png": PNG, "b.png": b"", "metadata.csv": "file_name\na.png\nb.png\n"}, {}),
    "a zip": ({"all.zip": zipped({"a.png": PNG, "b.png": b""})}, {}),
    "a tar": ({"0.tar": tar({"a.png": PNG, "a.txt": b"", "b.png": b"", "b.txt": "x"})}, {}),
    "pairs": (files_at("x/a.png y/a.png x/b.png") | {"y/b.png": b""}, {"pair": {"x": "x", "y": "y"}}),
    "YOLO": ({"images/a.png": PNG, "images/b.png": b"", "labels/a.txt": "", "classes.txt": "cat"}, {}),
    "LibriSpeech": ({"1/2/a.wav": WAV, "1/2/b.wav": b"", "1/2/1-2.trans.txt": "a ONE\nb TWO\n"}, {}),
}


@pytest.mark.parametrize("name", EMPTY_MEDIA)
def test_media_of_no_bytes_is_a_bad_sample(convert, name):
    files, options = EMPTY_MEDIA[name]
    with pytest.raises(dsio.BadSampleError, match=r"b\.(png|wav).*empty"):
        convert(files, **options)
    counts = convert(files, max_rejected=1, **options).report.samples
    assert (counts["written"], counts["rejected"]) == (1, 1)


def test_an_empty_file_that_is_no_media_is_kept(convert):
    result = convert({"a.bin": b"", "b.png": PNG, "metadata.csv": "file_name\na.bin\n"})
    assert result.rows == [{"file": b""}]
