"""Downloads that deviate from the tidy layouts as well-known ones do."""

import gzip
import io
import json
import zipfile

import pytest

import dsio
from tests.support import published
from tests.support.build import jsonl, png, rows_of, tar, wav, write
from tests.support.published import coco_file, parquet, ramp, stretch

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 12345\n"
KAGGLE = {"train/1.png": png(1), "test/1.png": png(2), "train.csv": "id\n1.png\n", "test.csv": "id\n1.png\n"}


@pytest.mark.parametrize("roots", [["train", "test"], []])
def test_each_splits_table_finds_its_own_files(source, out, roots):
    options = {"metadata": ["train.csv", "test.csv"], "file_column": "id"}
    dsio.convert(write(source, KAGGLE), out, media_root=[source / it for it in roots] or None, **options)
    assert (rows_of(out), rows_of(out, "test")) == ([{"image": png(1)}], [{"image": png(2)}])


@pytest.mark.parametrize("roots", [["a", "b"], []])
def test_a_name_that_two_folders_have_is_ambiguous(source, out, roots):
    write(source, {"a/1.png": png(1), "b/1.png": png(2), "list.csv": "file_name\n1.png\n"})
    with pytest.raises(dsio.BadSampleError, match=r"could be .*a/1\.png or .*b/1\.png"):
        dsio.convert(source, out, metadata="list.csv", media_root=[source / it for it in roots] or None)


@pytest.mark.parametrize("cell", ["7.wav", "7", "fold2/7.wav"])
def test_a_named_table_finds_files_in_any_folder(convert, cell):
    files = {"audio/fold1/17.wav": wav(1), "audio/fold2/7.wav": wav(2), "meta/all.csv": f"name\n{cell}\n"}
    result = convert(files, metadata="meta/all.csv", file_column="name")
    assert (result.rows, result.warned("is audio/fold2/7.wav")) == ([{"audio": wav(2)}], True)


def test_a_metadata_file_does_not_search(convert):
    with pytest.raises(dsio.BadSampleError, match="does not exist"):
        convert({"thumbnails/1.png": png(1), "metadata.csv": "file_name\n1.png\n"})


@pytest.mark.parametrize(
    "files",
    [
        {"train.csv": POINTER},
        {"train.parquet": POINTER},
        {"cat/1.jpg": POINTER, "dog/1.png": png(1)},
        {"0.tar": POINTER},
    ],
    ids=str,
)
def test_a_pointer_of_git_lfs_is_no_data(convert, files):
    with pytest.raises(dsio.DsioError, match="git lfs pull"):
        convert(files)


def test_rows_under_another_key(convert):
    assert convert({"a.json": {"info": "x", "questions": [{"n": 1}, {"n": 2}]}}).rows == [{"n": 1}, {"n": 2}]
    assert convert({"a.json": {"n": 1, "questions": ["why"]}}).rows == [{"n": 1, "questions": ["why"]}]


def test_a_lone_folder_around_the_splits(convert):
    files = {f"xray/{split}/{label}/1.png": png(1) for split in ("train", "test") for label in "ab"}
    assert convert(files).data.num_rows == {"train": 2, "test": 2}
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    result = convert({"all.zip": zipped.getvalue()})
    assert (result.data.num_rows, result.features["label"].names) == ({"train": 2, "test": 2}, ["a", "b"])


def test_containers_at_several_depths_are_no_classes(convert):
    result = convert({f"{it}/images/1.png": png(1) for it in ("train/n01", "train/n02", "val")})
    assert (result.features["label"].names, list(result.column("label", "validation"))) == (["n01", "n02"], [None])


def test_a_cards_picture_is_no_dataset(convert):
    assert convert({"assets/banner.png": png(1), "train.jsonl": jsonl([{"n": 1}])}).rows == [{"n": 1}]


def test_a_column_of_ends(convert):
    result = convert(
        {"a.wav": ramp(9), "metadata.csv": "file_name,start,end_time\na.wav,3,4.5\n"}, segment="start,end_time"
    )
    assert stretch(dsio.load_from_disk(result.out)["train"][0]["audio"]) == (3, 1.5)


def card(*configs):
    return f"---\nconfigs: {json.dumps(configs)}\n---\n"


LINE = jsonl([{"audio_filepath": "a.wav"}])
ROW = [{"n": 1}]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.json": {str(n): {"text": "x"} for n in range(30)}}, "is one object, and so one row"),
        ({"a.json": {"train": ROW * 30, "test": ROW}}, "is one object, and so one row"),
        ({"a.tsv": "ham\thello\nspam\twin\nham\thi\nham\tho\n"}, "--header"),
        (
            {"a.csv": "1,x\n2,y\n", "README.md": card({"config_name": "a", "column_names": ["n", "t"]})},
            "sets column_names",
        ),
        (
            {"en/a.png": png(1), "README.md": card({"config_name": "en"}, {"config_name": "fr"})},
            "has the configs en, fr",
        ),
        ({"dev_matched.csv": "n\n1\n", "dev_mismatched.csv": "n\n2\n"}, "are both put in 'validation'"),
        ({"data/train-00000-of-00003.parquet": parquet(ROW)}, "only 1 of the 3 files"),
        ({"movies.csv": "id,title\n1,a\n", "ratings.csv": "id,stars\n1,2\n"}, "stacked, not joined"),
        ({"tables.tgz": gzip.compress(tar({"a.csv": "n\n1\n"}))}, "--kind table"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_what_would_be_misread_is_refused(convert, files, words):
    with pytest.raises(dsio.DsioError, match=words):
        convert(files)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (
            published.yolo().files | {"data.yaml": "train: train/images\ntest: train/images\nnames: [a, b]"},
            "declares test",
        ),
        (published.lerobot(splits={"train": "0:1"}).files, "1 episode in no split"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_doubts_are_told(convert, files, words):
    result = convert(files)
    assert result.warned(words), result.report.warnings


def test_yolo_takes_its_own_settings_and_knows_keypoints(convert):
    files = {"coco.yaml": "names: [person]", "data.yaml": "names: [hand]", "images/a.png": png(1)}
    result = convert(files | {"labels/a.txt": "0 0.5 0.5 0.2 0.2 0.1 0.1 2 0.3 0.3 2"})
    assert result.features["objects"].feature["category"].names == ["hand"]
    assert result.rows[0]["objects"][0]["keypoints"] == [0.1, 0.1, 2, 0.3, 0.3, 2]


def test_coco_panoptic(convert):
    segments = [{"id": 5, "category_id": 7, "area": 3}, {"id": 6, "category_id": 1, "area": 4}]
    annotations = coco_file([1], [{"image_id": 1, "file_name": "1.png", "segments_info": segments}])
    files = {"val2017/1.png": png(1), "annotations/panoptic_val2017.json": annotations}
    assert convert(files).column("mask_name", "validation") == ["1.png"]
    (row,) = rows_of(convert(files | {"annotations/panoptic_val2017/1.png": png(2)}).data, "validation")
    assert (row["image"], row["mask"], [it["category"] for it in row["objects"]]) == (png(1), png(2), [1, 0])


def test_lvis_names_its_images_by_url(convert):
    lvis = json.loads(coco_file([], [{"id": 1, "image_id": 1, "category_id": 1}]))
    lvis["images"] = [{"id": 1, "coco_url": "http://images.invalid/train2017/1.png"}]
    files = {"lvis_v1_val.json": lvis, "train2017/1.png": png(1)}
    assert rows_of(convert(files).data, "validation")[0]["image"] == png(1)


def test_coco_annotations_of_images_that_were_not_downloaded(convert):
    result = convert({name: it for name, it in published.coco().files.items() if not name.startswith("train2017")})
    assert (result.data.num_rows, result.warned("instances_train2017.json is left out")) == ({"validation": 1}, True)


HEADER = "client_id\tpath\tsentence\n"
VOICE = {"cv/en/clips/a.wav": wav(1), "cv/en/validated.tsv": f"{HEADER}1\ta.wav\tHi\n"}


def test_a_delta_of_common_voice(convert):
    assert convert(VOICE | {f"cv/en/{it}.tsv": HEADER for it in ("train", "dev", "test")}).column("sentence") == ["Hi"]


def test_a_named_table_may_lie_in_the_tar(convert):
    download = gzip.compress(tar(VOICE | {"cv/en/train.tsv": f"{HEADER}1\ta.wav\tOther\n"}))
    assert convert({"cv.tar.gz": download}, metadata="validated.tsv").column("sentence") == ["Hi"]
