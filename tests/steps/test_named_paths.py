"""A path that data names is treated alike with and without the user's code, whose own paths are trusted."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dsio
from dsio.batch import Batch, Origin
from dsio.media import codecs
from dsio.media.encoded import DISK
from dsio.sources.files import SourceFiles
from dsio.steps.interface import StepContext, set_journal
from dsio.steps.journal import Journal, JournalPlace
from dsio.steps.map import Map
from dsio.storage import Folder
from dsio.values import packing
from tests.support.build import jsonl, png, tar, video, wav, write

PRIVATE, OTHER = png(1), png(2)
AS_IMAGE = {"features": {"image": "image"}}


@pytest.fixture
def private(tmp_path):
    return write(tmp_path / "private", {"a.png": PRIVATE, "b.png": OTHER, "a.wav": wav(1)}) / "a.png"


def media_table(path, kind="Image", decode=True, **columns):
    """Return the files of a Hugging Face table whose column `image` has only this path."""
    rows = max(map(len, columns.values()), default=1)
    media = pa.array(
        [{"bytes": None, "path": str(path)}] * rows, pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    )
    info = {"info": {"features": {"image": {"_type": kind, "decode": decode}}}}
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"image": media, **columns}, metadata={"huggingface": json.dumps(info)}), sink)
    return {"a.parquet": sink.getvalue().to_pybytes()}


def saved_by_hugging_face(folder, path, kind="Image", **columns):
    table = pq.read_table(pa.BufferReader(media_table(path, kind, **columns)["a.parquet"]))
    write(folder, {"state.json": json.dumps({"_data_files": [{"filename": "data.arrow"}]})})
    with pa.ipc.new_stream(str(folder / "data.arrow"), table.schema) as writer:
        writer.write_table(table)
    return folder


def text_table(*rows):
    return {"a.jsonl": jsonl([json.loads(json.dumps(row, default=str)) for row in rows])}


def refused():
    return pytest.raises(dsio.BadSampleError, match="is not looked up")


def images(out):
    return [value["bytes"] for value in dsio.load_from_disk(out, decode=False)["train"]["image"]]


def unchanged(row):
    return row


class Count(dsio.Step):
    def apply(self, batch):
        return batch.with_column("n", range(len(batch)))


class Rename(dsio.Step):
    def apply(self, batch):
        return batch.with_column("image", batch.columns["path"])


class Sibling(dsio.Step):
    def apply(self, batch):
        return batch.with_column("image", [path[:-5] + "b.png" for path in batch.columns["path"].to_pylist()])


class AsMedia(dsio.Step):
    def apply(self, batch):
        return batch.with_media("image", dsio.Image(), batch.columns["path"])


class FirstHalf(dsio.Step):
    def apply(self, batch):
        return batch.with_media("audio", dsio.Audio(), batch.columns["path"]).with_segments("audio", [0], [0.02])


class SiblingInPlace(dsio.Step):
    def run(self, batches, context):
        for batch in batches:
            batch.columns["path"] = Sibling().apply(copy.deepcopy(batch)).columns["image"]
            yield AsMedia().apply(batch)


class HoldBack(dsio.Step):
    def run(self, batches, context):
        yield from list(batches)


class Read(dsio.Step):
    def run(self, batches, context):
        for batch in list(batches):
            yield batch.with_column("may_open", [context.may_open(path) for path in batch.columns["path"].to_pylist()])


@pytest.mark.parametrize(
    ("decode", "options"),
    [
        (True, {"map": unchanged}),
        (True, {"map": lambda row: {"pixels": row["image"].tobytes()}}),
        (True, {"steps": [Count()], "image": "jpeg"}),
        (False, {"map": lambda row: {"nested": {"pictures": [row["image"]]}}}),
        (False, {"map": lambda row: row | {"caption": row["caption"].strip()}, "steps": [Count()]}),
        (False, {"map": unchanged, "batch_size": 2, "image": "jpeg"}),
    ],
)
def test_media_outside_the_source_stays_closed_with_user_code(convert, private, decode, options):
    with refused():
        convert(media_table(private, decode=decode, caption=[f"{private} "]), media="embed", **options)


def test_it_is_not_probed_cut_or_streamed_either(convert, private, tmp_path):
    probed = convert(media_table(private, decode=False), probe=True, map=lambda row: {"n": 1, "i": row["image_info"]})
    assert probed.column("i") == [None]
    with refused():
        convert(media_table(f"{private.with_suffix('.wav')}#t=0,0.01", "Audio"), map=unchanged)
    source = write(tmp_path / "source", media_table(private))
    with refused():
        list(dsio.load_dataset(source, split="train", streaming=True, map=unchanged))


@pytest.mark.parametrize(
    "options",
    [
        {"map": lambda row: {"image": row["path"]}},
        {"map": lambda row: {"image": {"bytes": None, "path": row["mixed"][1]["path"]}}},
        {"map": lambda row: {"image": row["path"]}, "steps": [Count()]},
        {"map": lambda row: {"image": next(iter(row["mixed"][2]))}},
        {"map": lambda row: {"image": next(iter(row["labels"]))}},
        {"map": lambda row: {"path": row["path"]}, "steps": [Count(), AsMedia()]},
        {"steps": [Rename()]},
    ],
)
def test_text_that_user_code_passes_on_does_not_become_a_trusted_path(convert, private, options):
    row = {"path": f"{private.parent}/./a.png", "mixed": [1, {"path": f"file://{private}"}, {str(private): 0}]}
    row["labels"] = {f"{private.parent}//a.png": "cat"}
    with refused():
        convert(text_table(row), **AS_IMAGE, **options)


def test_a_batched_map_or_a_step_cannot_move_a_path_out_of_its_batch(convert, private):
    files = {"a.jsonl": jsonl([{"image": str(private)}]), "b.jsonl": jsonl([{"image": None}])}
    with refused():
        convert(files, map=lambda batch: {"image": batch["image"][::-1]}, batch_size=2, **AS_IMAGE)
    with refused():
        convert(files, steps=[HoldBack()], **AS_IMAGE)


def test_cutting_a_segment_does_not_make_a_path_trusted(convert, private):
    files = text_table({"path": private.with_suffix(".wav")})
    with refused():
        convert(files, steps=[FirstHalf()])
    with refused():
        convert(files, map=lambda row: {"audio": row["path"] + "#t=0,0.02"}, features={"audio": "audio"})


def test_a_path_that_a_batched_map_moved_stays_closed_when_its_result_comes_from_the_journal(tmp_path):
    def mapped(batches, function, is_traced):
        context = StepContext(SourceFiles({}, {}, DISK), is_traced=is_traced)
        set_journal(context, journal := Journal(JournalPlace(Folder.at(str(tmp_path)), "task", "run"), helper="slow"))
        trusted = []
        for batch in Map(function, {"image": dsio.Image()}, True, batch_size=2).run(iter(batches), context):
            context.media.set_current_batch(batch)
            trusted += [
                (image["path"], context.may_open(image["path"])) for image in batch.columns["image"].to_pylist()
            ]
        journal.save()
        return trusted

    ids, origin = np.arange(2), Origin.within("table", "row", "table")
    rows = Batch({"path": pa.array(["/a.png", "/b.png"])}, {"path": dsio.Value("string")}, ids, origin, positions=ids)
    expected = [("/b.png", False), ("/own.png", True)]
    assert mapped([rows], lambda batch: {"image": [batch["path"][1], "/own.png"]}, is_traced=False) == expected
    assert mapped([rows.slice(0, 1), rows.slice(1, 2)], None, is_traced=True) == expected


def test_a_step_is_told_not_to_open_it(convert, private):
    assert convert(text_table({"path": private}), steps=[Read()]).column("may_open") == [False]
    made = convert(text_table({"n": 1}), map=lambda row: {"path": str(private), "image": private}, steps=[Read()])
    assert made.column("may_open") == [True]


def test_the_journal_keeps_how_a_path_was_given(private):
    values = [codecs.encode(path, dsio.Image()) for path in (str(private), private)]
    assert [value.given_as for value in packing.unpack(packing.pack(values), DISK)] == [str(private), None]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"map": lambda row: {"image": Path(row["path"])}}, PRIVATE),
        ({"map": lambda row: {"image": PIL.Image.open(row["path"])}}, PRIVATE),
        ({"map": lambda row: row | {"image": row["path"][:-5] + row["name"]}, **AS_IMAGE}, OTHER),
        ({"map": lambda row: {"image": Path(row["path"])}, "steps": [HoldBack(), Count()]}, PRIVATE),
        ({"steps": [Sibling(), Count()], **AS_IMAGE}, OTHER),
        ({"steps": [Sibling()], "features": {"image": "mask"}}, OTHER),
        ({"map": lambda row: {"path": row["path"][:-5] + "b.png"}, "steps": [Count(), AsMedia()]}, OTHER),
        ({"steps": [SiblingInPlace()]}, OTHER),
    ],
)
def test_paths_that_user_code_makes_are_opened(convert, private, monkeypatch, options, expected):
    monkeypatch.chdir(private.parent)  # The cell `name` leads to the same file from here.
    assert images(convert(text_table({"path": private, "name": "b.png"}), media="embed", **options).out) == [expected]


def test_a_map_can_repair_a_path_and_a_media_root_allows_one(convert, private):
    def repair(row):
        return {"image": {"bytes": None, "path": row["image"]["path"].replace("/old", str(private.parent))}}

    assert images(convert(media_table("/old/a.png", decode=False), map=repair, media="embed").out) == [PRIVATE]
    allowed = {"map": unchanged, "media": "embed", "media_root": str(private.parent)}
    assert images(convert(media_table(private), **allowed).out) == [PRIVATE]
    folder = {"x.png": OTHER, "metadata.csv": f"file_name,path\nx.png,{private}\n"}
    assert images(convert(folder, steps=[Rename()], **allowed, **AS_IMAGE).out) == [PRIVATE]


@pytest.mark.parametrize("options", [{"map": lambda row: {"image": row["path"]}, **AS_IMAGE}, {"steps": [AsMedia()]}])
def test_user_code_may_pass_on_a_path_into_a_folder_source(source, out, monkeypatch, options):
    table = f"file_name,path\nx.png,{source}/more/a.png\ny.png,source/more/b.png\n"
    write(source, {"metadata.csv": table, "x.png": png(3), "y.png": png(4), "more/a.png": PRIVATE, "more/b.png": OTHER})
    monkeypatch.chdir(source.parent)
    dsio.convert(source, out, media="embed", **options)
    assert images(out) == [PRIVATE, OTHER]


def test_a_media_root_allows_a_path_from_a_tar(convert, private):
    files = {"a.tar": tar({"0.txt": str(private)})}
    options = {"map": lambda row: {"image": row["txt"]}, "media": "embed", **AS_IMAGE}
    with refused():
        convert(files, **options)
    allowed = convert(files, media_root=str(private.parent), **options)
    assert (images(allowed.out), allowed.report.warnings) == ([PRIVATE], [])


def test_an_append_types_only_the_paths_that_a_step_made(convert, private, tmp_path):
    out, more = convert({"x.png": OTHER}, media="embed").out, write(tmp_path / "more", text_table({"path": private}))
    with refused():
        dsio.convert(more, out, mode="append", map=lambda row: {"image": row["path"]})
    dsio.convert(more, out, mode="append", map=lambda row: {"image": row["path"][:-5] + "b.png"})
    assert images(out) == [OTHER, OTHER]


def test_a_stored_dataset_is_trusted_for_its_own_media_only(convert, private, tmp_path):
    stored = convert(text_table({"path": private}), map=lambda row: row | {"image": private.with_name("b.png")}).out
    dsio.convert(stored, tmp_path / "mapped", map=unchanged, media="embed")
    assert images(tmp_path / "mapped") == [OTHER]
    with refused():
        dsio.convert(stored, tmp_path / "typed", features={"path": "image"})
    with refused():
        dsio.convert([stored, saved_by_hugging_face(tmp_path / "foreign", private)], tmp_path / "both")


@pytest.mark.parametrize("format", ["webdataset", "hub"])
def test_an_export_of_a_foreign_dataset_opens_only_its_own_files(private, tmp_path, format):
    with pytest.raises(dsio.DsioError, match=r"cannot be exported: .*private/a\.png"):
        dsio.export(saved_by_hugging_face(tmp_path / "foreign", private), tmp_path / "refused", format=format)
    inside = write(saved_by_hugging_face(tmp_path / "inside", "b.png"), {"b.png": OTHER})
    dsio.export(inside, tmp_path / "out", format=format)
    assert any(OTHER in file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file())


def test_a_lerobot_export_of_a_foreign_dataset_opens_only_its_own_videos(private, tmp_path):
    frames = {"episode_index": [0, 0], "timestamp": [0.0, 0.1], "task": ["lift"] * 2}

    def export(name, path):
        folder = saved_by_hugging_face(tmp_path / name, f"{path}#t=0", "Video", **frames)
        dsio.export(write(folder, {"a.mp4": video(1)}), tmp_path / f"{name}-out", format="lerobot")

    export("inside", "a.mp4")
    assert len(list(tmp_path.glob("inside-out/videos/**/*.mp4"))) == 1
    with pytest.raises(dsio.DsioError, match=r"inside/a\.mp4.* is not looked up"):
        export("foreign", tmp_path / "inside/a.mp4")


def test_an_update_from_a_table_measures_referenced_pictures_and_can_replace_lost_ones(convert, tmp_path):
    files = {"x.png": PRIVATE, "metadata.jsonl": jsonl([{"file_name": "x.png", "id": 1, "box": [1, 1, 2, 2]}])}
    stored = convert(files, media="reference", features={"box": dsio.Box("xywh")})
    new = write(tmp_path / "new", {"x.png": png(1, side=16), "new.csv": "id,image\n1,x.png\n"})
    options = {"table": new / "new.csv", "on": "id", "file_column": "image", "media": "embed"}
    with pytest.raises(dsio.DsioError, match="changes from 8x8 to 16x16"):
        dsio.update(stored.out, **options)
    shutil.rmtree(stored.source)
    write(new, {"x.png": PRIVATE})
    dsio.update(stored.out, **options)
    assert images(stored.out) == [PRIVATE]


def test_an_update_opens_stored_media_and_own_paths_but_not_stored_text(convert, private):
    out = convert(text_table({"path": private}), map=lambda row: row | {"image": private.with_name("b.png")}).out
    with refused():
        dsio.update(out, map=lambda row: {"image": row["path"]}, reads="path")
    dsio.update(out, map=lambda row: {"copy": row["image"]}, media="embed")
    assert dsio.load_from_disk(out, decode=False)["train"][0]["copy"]["bytes"] == OTHER
    dsio.update(out, map=lambda row: {"image": row["path"].replace("/a.png", "/./a.png")}, reads="path", media="embed")
    assert images(out) == [PRIVATE]
