"""A path that data names is treated alike with and without the user's code, whose own paths are trusted."""

import json
from pathlib import Path

import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dsio
from dsio.media import codecs
from dsio.media.encoded import DISK
from dsio.values import packing
from tests.support.build import jsonl, png, wav, write

PRIVATE, OTHER = png(1), png(2)
AS_IMAGE = {"features": {"image": "image"}}


@pytest.fixture
def private(tmp_path):
    return write(tmp_path / "private", {"a.png": PRIVATE, "b.png": OTHER, "a.wav": wav(1)}) / "a.png"


def media_table(path, kind="Image", decode=True, **columns):
    """Return the files of a Hugging Face table whose column `image` has only this path."""
    media = pa.array([{"bytes": None, "path": str(path)}], pa.struct([("bytes", pa.binary()), ("path", pa.string())]))
    info = {"info": {"features": {"image": {"_type": kind, "decode": decode}}}}
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"image": media, **columns}, metadata={"huggingface": json.dumps(info)}), sink)
    return {"a.parquet": sink.getvalue().to_pybytes()}


def saved_by_hugging_face(folder, path):
    table = pq.read_table(pa.BufferReader(media_table(path)["a.parquet"]))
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


class HoldBack(dsio.Step):
    def run(self, batches, context):
        yield from list(batches)


class Read(dsio.Step):
    def run(self, batches, context):
        for batch in batches:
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
        {"steps": [Rename()]},
    ],
)
def test_text_that_user_code_passes_on_does_not_become_a_trusted_path(convert, private, options):
    row = {"path": f"{private.parent}/./a.png", "mixed": [1, {"path": f"file://{private}"}]}
    with refused():
        convert(text_table(row), **AS_IMAGE, **options)


def test_a_batched_map_or_a_step_cannot_move_a_path_out_of_its_batch(convert, private):
    files = {"a.jsonl": jsonl([{"image": str(private)}]), "b.jsonl": jsonl([{"image": None}])}
    with refused():
        convert(files, map=lambda batch: {"image": batch["image"][::-1]}, batch_size=2, **AS_IMAGE)
    with refused():
        convert(files, steps=[HoldBack()], **AS_IMAGE)


def test_a_step_is_told_not_to_open_it(convert, private):
    assert convert(text_table({"path": private}), steps=[Read()]).column("may_open") == [False]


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


def test_an_update_opens_stored_media_and_own_paths_but_not_stored_text(convert, private):
    out = convert(text_table({"path": private}), map=lambda row: row | {"image": private.with_name("b.png")}).out
    with refused():
        dsio.update(out, map=lambda row: {"image": row["path"]}, reads="path")
    dsio.update(out, map=lambda row: {"copy": row["image"]}, media="embed")
    assert dsio.load_from_disk(out, decode=False)["train"][0]["copy"]["bytes"] == OTHER
    dsio.update(out, map=lambda row: {"image": row["path"].replace("/a.png", "/./a.png")}, reads="path", media="embed")
    assert images(out) == [PRIVATE]
