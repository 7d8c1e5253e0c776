import numpy as np
import pyarrow.compute as pc
import pytest
from PIL import Image

import dsio
from dsio.ops.convert.convert_stage import Convert
from dsio.ops.rewrite import Rewrite
from dsio.table import layout
from tests.support.build import (
    UNIT,
    fragments_of,
    jsonl,
    numbered_tars,
    png,
    rows_of,
    samples,
    snapshot,
    tar,
    video,
    wav,
    write,
)

ABOUT = [{"w": 1, "lang": "en"}, {"w": 5, "lang": "fr x"}, {"w": 9}]
TAR = {"0.tar": tar([member for n, about in enumerate(ABOUT) for member in (*samples([n]), (f"{n:05d}.json", about))])}


@pytest.mark.parametrize(
    ("filters", "kept"),
    [
        ("json.w >= 5", [1, 2]),
        (["json.w>1", "cls != 2"], [1]),
        ("json.lang in (en, 'fr x')", [0, 1]),
        ("json.lang is null or cls = 0", [0, 2]),
        ("`json.w` < 0", []),
        ([[("cls", "=", 0)], [("cls", "=", 1), ("json.w", "=", 5)]], [0, 1]),
        (pc.field("json", "w") == 9, [2]),
    ],
)
def test_filters(convert, filters, kept):
    result = convert(TAR, filters=filters, columns=["cls"])
    assert (result.rows, result.report.samples["filtered"]) == ([{"cls": n} for n in kept], 3 - len(kept))


def test_a_filter_takes_a_label_by_name_and_an_absent_column_as_null(convert):
    assert convert({"cat/a.png": png(0), "dog/b.png": png(1)}, filters="label == dog").rows == [
        {"image": png(1), "label": 1}
    ]
    files = {"0.tar": tar({"a.txt": "x"}), "1.tar": tar({"b.txt": "y", "b.cls": "1"})}
    assert convert(files, filters="cls > 0", shard_size=11_000).column("txt") == ["y"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"filters": "clss > 1"}, "did you mean 'cls'"),
        ({"filters": "__import__('os').system('x')"}, "cannot read the filter"),
        ({"filters": "label > 1", "rename": {"cls": "label"}}, "own column names.*write 'cls'"),
        ({"filters": "about.w > 1", "rename": {"json": "about"}}, r"write 'json\.w'"),
        ({"filters": "image_info.width > 1", "rename": {"png": "image"}, "probe": True}, r"write 'png_info\.width'"),
        ({"filters": "cls > 'one'"}, "does not suit.*cls is int64"),
        ({"columns": ["pgn"]}, "did you mean 'png'"),
        ({"rename": {"json": "cls"}}, "has already"),
        ({"shardsize": 1}, "did you mean 'shard_size'"),
        ({"max_rejected": "many"}, "count or a percentage"),
        ({"features": {"json": {"w": "int64"}}}, "'lang' is not in"),
        ({"features": {"json": {"w": "bool", "lang": "string"}}}, r"00000\.json.*1 does not fit bool"),
    ],
)
def test_options_that_would_lose_data_are_refused(convert, options, words):
    with pytest.raises(dsio.DsioError, match=words):
        convert(TAR, **options)


def test_columns_rename_and_features(convert):
    files = {"0.tar": tar({"a.jpg": png(0), "a.cls": "1", "a.json": "{", "b.png": png(1), "b.cls": "0"})}
    label = dsio.ClassLabel(["no", "yes"])
    result = convert(
        files,
        rename={"jpg": "image", "png": "image", "cls": "label"},
        columns=["cls", "image"],
        features={"label": label},
    )
    assert list(result.features.items()) == [("label", label), ("image", dsio.Image())]
    assert result.rows == [{"label": 1, "image": png(0)}, {"label": 0, "image": png(1)}]


def test_only_units_that_differ_are_written_again(source, out, monkeypatch):
    calls, convert, rewrite = [], Convert.__call__, Rewrite.__call__

    def converting(stage, task, attempt):
        calls.append(("convert", task.work.number))
        return convert(stage, task, attempt)

    def rewriting(stage, task, attempt):
        calls.append(("rewrite", layout.shard_number(task.work.fragments[0].shard.name)))
        return rewrite(stage, task, attempt)

    monkeypatch.setattr(Convert, "__call__", converting)
    monkeypatch.setattr(Rewrite, "__call__", rewriting)
    values = [{"a": 1}, {"a": 1.5}, {"a": "x", "b": 1}]
    write(source, {f"{n}.tar": tar({"k.json": value}) for n, value in enumerate(values)})
    dsio.convert(source, out, shard_size=11_000, workers=1)
    assert calls[3:] == [("rewrite", 0), ("convert", 1)]
    assert rows_of(out) == [{"json": value} for value in values]
    assert len(list(out.glob("train/*.arrow"))) == 3


def test_the_budget_is_for_the_whole_job(source, out):
    write(source, {f"{t}.tar": tar({"a.json": "1", "b.json": "{"}) for t in range(4)})
    for budget in (3, "49%"):
        with pytest.raises(dsio.BadSampleError, match=f"--max-rejected {budget}"):
            dsio.convert(source, out, shard_size=11_000, max_rejected=budget)
        with pytest.raises(dsio.DsioError, match="unfinished"):
            dsio.load_from_disk(out)
    report = dsio.convert(source, out, shard_size=11_000, max_rejected="50%")
    assert (report.samples["rejected"], report.units["converted"]) == (4, 0)


@pytest.mark.parametrize("media", ["auto", "embed", "copy", "reference"])
def test_media_modes(convert, media):
    result = convert({"a.png": png(0), "b.png": png(0)}, media=media)
    value = result.data["train"][0]["image"]
    assert result.rows == [{"image": png(0)}] * 2
    assert (value["bytes"] is not None, value["path"] == str(result.source / "a.png")) == (
        media == "embed",
        media in ("auto", "reference"),
    )
    assert any("outside" in note for note in result.report.notes) == (media in ("auto", "reference"))
    assert len(list(result.out.glob("media/*"))) == (media == "copy")


def test_a_copied_dataset_can_be_moved(source, out, tmp_path):
    dsio.convert(numbered_tars(source, 1), out, media="copy")
    moved = dsio.load_from_disk(out.rename(tmp_path / "moved"))["train"]
    assert moved[4]["png"].size == moved.to_hf()[4]["png"].size == (8, 8)


def test_a_member_name_is_never_looked_up_on_the_disk(convert, tmp_path):
    path = write(tmp_path, {"a.png": png(0)}) / "a.png"
    assert convert({"0.tar": tar({str(path): png(0)})}, kind="tar").column("png") == [
        {"bytes": png(0), "path": str(path)}
    ]


def test_embedding_shared_files_warns(convert):
    assert convert({"a.png": png(0), "metadata.csv": "file_name\n" + "a.png\n" * 9}, media="embed").warned(
        "--media copy"
    )


def test_check_media_decodes_each_file_once(convert, monkeypatch):
    from dsio.media import codecs

    checked, check = [], codecs.check
    monkeypatch.setattr(codecs, "check", lambda value: checked.append(value.path) or check(value))
    good, bad = (
        {"a.png": png(0), "a.wav": wav(0), "a.mp4": video(0)},
        {"b.png": png(0)[:100], "b.wav": b"RIFF", "b.mp4": video(0)[:900]},
    )
    rows = [{f"{name[2:]}_file_name": name} for name in [*good, *bad] * 2]
    result = convert(good | bad | {"metadata.jsonl": jsonl(rows)}, check_media=True, max_rejected=6)
    assert (result.report.samples["written"], len(checked)) == (6, 6)


def test_map_changes_adds_and_drops(convert):
    def change(row):
        if row["n"] == 0:
            return None
        if row["n"] == 1:
            row["image"] = row["image"].resize((2, 2))
        if row["n"] == 2:
            row["image"].putpixel((0, 0), (1, 2, 3))
            row["sound"]["array"] *= 0
        return row | {"width": row["image"].width, "first": next(row["clip"])["pts"]}

    rows = [{"file_name": "a.png", "sound_file_name": "a.wav", "clip_file_name": "a.mp4", "n": n} for n in range(4)]
    result = convert({"a.png": png(0), "a.wav": wav(0), "a.mp4": video(0), "metadata.jsonl": jsonl(rows)}, map=change)
    assert (result.column("width"), result.report.samples["filtered"]) == ([2, 8, 8], 1)
    kept = {name: [value["bytes"] is None for value in result.column(name)] for name in ("image", "sound", "clip")}
    assert kept == {"image": [False, False, True], "sound": [True, False, True], "clip": [True] * 3}
    assert dsio.load_from_disk(result.out)["train"][1]["image"].getpixel((0, 0)) == (1, 2, 3)


def test_map_keeps_the_types_of_what_it_leaves(out):
    features = {
        "x": dsio.Value("float32"),
        "label": dsio.ClassLabel(["a"]),
        "y": dsio.Value("float32"),
        "image": dsio.Image(),
    }
    data = dsio.Dataset.from_list([{"x": 0.5, "label": 0, "y": 1.0, "image": Image.new("L", (2, 2))}], features)
    data.save_to_disk(out, map=lambda row: row | {"y": 0.1, "image": np.asarray(row["image"])})
    assert dsio.load_from_disk(out).features == features | {
        "y": dsio.Value("float64"),
        "image": dsio.Array2D((2, 2), "uint8"),
    }


def test_an_exception_in_map_is_a_bad_sample_with_its_traceback(convert):
    def invert(row):
        return {"x": 1 / row["cls"]}

    with pytest.raises(dsio.BadSampleError, match=r"(?s)0\.tar, 00000.*in invert.*ZeroDivisionError"):
        convert(TAR, map=invert)
    assert convert(TAR, map=invert, max_rejected=1).column("x") == [1, 0.5]


def test_a_changed_function_does_not_resume(source, out):
    def adding(amount):
        return lambda row: {"cls": row["cls"] + amount}

    numbered_tars(source, 1)
    reused = [dsio.convert(source, out, map=adding(1)).units["reused"] for _ in range(2)]
    with pytest.raises(dsio.DsioError, match="another job"):
        dsio.convert(source, out, map=adding(2))
    reused.append(dsio.convert(source, out, map=adding(2), mode="overwrite").units["reused"])
    assert (reused, rows_of(out)[0]) == ([0, 1, 0], {"cls": 2})


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_an_episode_never_straddles_two_shards(convert, format):
    lengths = [3, 40, 7, 1, 25, 200, 2, 30, 30, 9]
    rows = [
        {"file_name": f"{n % 9}.png", "episode": episode}
        for episode, length in enumerate(lengths)
        for n in range(length)
    ]
    rows[-1]["late"] = 1
    files = {f"{n}.png": png(n, 16) for n in range(9)} | {"metadata.jsonl": jsonl(rows)}
    result = convert(files, keep_together="episode", media="embed", shard_size=50_000, format=format)
    fragments = fragments_of(result.out)
    assert set(np.cumsum([fragment.rows for fragment in fragments])) <= set(np.cumsum(lengths))
    assert all(fragment.shard.size <= 50_000 or fragment.rows == 200 for fragment in fragments)
    assert result.column("episode") == [row["episode"] for row in rows]


def test_a_dry_run_writes_nothing_and_tells_the_size(source, out):
    before = snapshot(numbered_tars(source, 4, side=40))
    plan = dsio.convert(source, out, dry_run=True, shard_size=UNIT).plan
    assert (out.exists(), snapshot(source)) == (False, before)
    report = dsio.convert(source, out, shard_size=UNIT * 9)
    assert plan["expected_bytes"] == pytest.approx(report.splits["train"]["bytes"], rel=0.2)
    assert (plan["units"], plan["features"]["png"], plan["rows"][1]["cls"]) == ({"train": 4}, {"_type": "Image"}, "1")


def test_bad_locations_leave_nothing_loadable(source, out, tmp_path):
    before = snapshot(numbered_tars(source, 1))
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to(source)
    write(tmp_path, {"taken/mine.txt": "", "texts/a.txt": ""})
    for given, target, words in (
        (tmp_path / "nowhere", out, "does not exist"),
        (tmp_path / "empty", out, "is empty"),
        (tmp_path / "texts", out, "holds no tars"),
        (source, source / "out", "inside the source"),
        (source, tmp_path / "link/out", "inside the source"),
        (source, tmp_path / "taken", r"something else \(mine\.txt\)"),
        (source, tmp_path / "taken/mine.txt", "is a file"),
    ):
        with pytest.raises(dsio.DsioError, match=words):
            dsio.convert(given, target, mode="overwrite")
    assert (out.exists(), snapshot(source)) == (False, before)


def test_a_bad_file_is_named_once(convert):
    with pytest.raises(dsio.BadSampleError, match=r"^bad sample: \S*/cat/b\.png: it is not a picture"):
        convert({"cat/b.png": "<html>"}, check_media=True)
