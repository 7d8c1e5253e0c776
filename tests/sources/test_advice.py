"""Labels that make sense, and warnings about what was not understood."""

import pytest

import dsio
from tests.support.build import jsonl, png, samples, tar
from tests.support.published import parquet


@pytest.mark.parametrize(
    ("folders", "labels", "warning"),
    [
        ("cat/part1 dog/part1", "cat dog", None),
        ("cat/part1 cat/part2 dog/part1", "cat cat dog", None),
        ("train/n01/images train/n02/images", "n01 n02", None),
        ("n01/images", "n01", None),
        ("set/cat set/data", "cat data", None),
        ("cat/left dog/left", "cat dog", None),
        ("clips", "", None),
        ("chunk-000 chunk-001", "", "--label-depth 1"),
    ],
)
def test_the_level_of_the_classes(convert, folders, labels, warning):
    result = convert({f"{folder}/{n}.png": png(n) for n, folder in enumerate(folders.split())})
    found = [result.features["label"].names[n] for n in result.column("label")] if "label" in result.features else []
    assert (found, [warning in it for it in result.report.warnings]) == (labels.split(), [True] * bool(warning))


def test_two_levels_of_classes_need_a_choice(convert):
    files = {"cat/left/a.png": png(0), "cat/right/b.png": png(1), "dog/left/c.png": png(2)}
    with pytest.raises(dsio.DsioError, match="--label-depth"):
        convert(files)
    assert convert(files, label_depth=1).features["label"].names == ["cat", "dog"]
    assert convert(files, kind="folder").features["label"].names == ["left", "right"]


def test_a_rerun_follows_a_change_of_level(convert):
    result = convert({"cat/left/a.png": png(0), "cat/right/b.png": png(1)})
    (result.source / "cat/right").rename(result.source / "left")
    (result.source / "dog").mkdir()
    (result.source / "left").rename(result.source / "dog/left")
    dsio.convert(result.source, result.out, max_removed=2)  # One row is gone, and the other gets a new label.
    train = dsio.load_from_disk(result.out)["train"]
    assert [train.features["label"].names[n] for n in train["label"]] == ["cat", "dog"]


def test_pairs_with_a_missing_or_doubled_part(convert):
    files = {
        name: png(0)
        for name in ("val/images/a.jpg", "val/images/b.jpg", "val/masks/a.png", "val/images/c.jpg", "val/images/c.png")
    }
    with pytest.raises(dsio.DsioError, match="--pair image=images,mask=masks"):
        convert(files)
    result = convert(files, pair={"image": "images", "mask": "masks"}, max_rejected=1)
    assert ([it is None for it in result.column("mask", "validation")], result.warned("'mask' is null")) == (
        [False, True],
        True,
    )


@pytest.mark.parametrize(
    ("files", "options", "words"),
    [
        (
            {"a.png": png(0), "my list.jsonl": jsonl([{"img": "a.png"}])},
            {"kind": "folder"},
            "--metadata 'my list.jsonl' --file-column img",
        ),
        ({"0.tar": tar(samples([0])), "t.csv": "file_name\n00000.png\n"}, {"kind": "tar"}, "--metadata t.csv"),
        ({"images/a.png": png(0), "labels/a.txt": "0 1 1 1 1"}, {"kind": "folder"}, "--kind yolo"),
        ({"a.png": png(0)}, {"file_column": "x"}, "--file-column has no effect"),
        ({"0.tar": tar(samples([0]))}, {"delimiter": "|"}, "--delimiter has no effect"),
        ({"t.csv": "a\n1\n"}, {"drop_labels": True}, "--drop-labels has no effect"),
    ],
)
def test_what_was_not_understood_is_named_with_its_flag(convert, files, options, words):
    assert convert(files, **options).warned(words)


@pytest.mark.parametrize("format", ["webdataset", "files"])
def test_img2datasets_sidecars_are_counted_and_not_warned_of(convert, format):
    members = {"000000001.png": png(0), "000000001.txt": "a cat"}
    files = (
        {"00000.tar": tar(members)} if format == "webdataset" else {f"00000/{name}": it for name, it in members.items()}
    )
    result = convert(files | {"00000.parquet": parquet([{"key": "000000001"}]), "00000_stats.json": {"count": 1}})
    assert (result.report.warnings, result.report.ignored, "label" in result.features) == ([], 2, False)
