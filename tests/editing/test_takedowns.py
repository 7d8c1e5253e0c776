"""`dsio delete` leaves no trace of its rows, and they do not come back."""

import itertools
import shutil

import pyarrow as pa
import pytest

import dsio
from tests.support.build import assert_tidy, jsonl, png, rejected_keys, run, snapshot, tar, write
from tests.support.interrupt import interleaved, is_killed_at
from tests.support.traces import holders

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

NAMES = ["Alice", "JaneDoe", "Zoe"]
JANE = "txt == 'JaneDoe at home'"
HERS = ("JaneDoe", png(1))


def members(names=NAMES):
    return {
        f"{name}.{extension}": content
        for name in names
        for extension, content in (("png", png(NAMES.index(name))), ("txt", f"{name} at home"))
    }


def texts(out, **options):
    return list(dsio.load_from_disk(out, **options)["train"]["txt"])


def captions(names):
    return [f"{name} at home" for name in names]


SOURCES = {
    "one tar": {"0.tar": tar(members())},
    "a tar each": {f"{name}.tar": tar(members([name])) for name in NAMES},
    "a file each": members(),
    "files with a table": {f"{name}.png": png(n) for n, name in enumerate(NAMES)}
    | {"metadata.jsonl": jsonl({"file_name": f"{name}.png", "txt": f"{name} at home"} for name in NAMES)},
}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in SOURCES),
        *((kind, {"media": "copy", "format": "parquet", "dedupe": "txt"}) for kind in SOURCES),
        ("a file each", {"media": "reference"}),
        ("a file each", {"image": "jpeg"}),
        ("a file each", {"columns": "txt"}),
        ("a file each", {"shuffle": 0}),
    ],
    ids=str,
)
def test_no_file_holds_a_deleted_row_and_its_source_does_not_bring_it_back(source, out, kind, options):
    write(source, SOURCES[kind])
    dsio.convert(source, out, **options)
    assert holders(out, "JaneDoe")
    assert dsio.delete(out, where=JANE).edit["store_keeps_bytes"] is False
    assert holders(out, *HERS) == []
    assert_tidy(out)
    for mode in ("create", "append"):
        dsio.convert(source, out, mode=mode, **options)
        assert (sorted(texts(out)), holders(out, *HERS)) == (captions(["Alice", "Zoe"]), [])


def test_a_source_that_loses_the_deleted_files_too_is_not_missing_any(source, out):
    dsio.convert(write(source, members()), out)
    dsio.delete(out, where=JANE)
    for path in source.glob("JaneDoe.*"):
        path.unlink()
    warnings = dsio.convert(source, out).warnings
    assert (texts(out), [text for text in warnings if "no longer has" in text]) == (captions(["Alice", "Zoe"]), [])


def test_long_lists_of_source_files_lose_the_name(source, out, short_lists):
    dsio.convert(write(source, members()), out)
    assert any(name.endswith(".zst") for name in holders(out, "JaneDoe"))
    dsio.delete(out, where=JANE)
    assert (holders(out, *HERS), bool(holders(out, "Zoe.png"))) == ([], True)
    assert_tidy(out)


def test_a_file_that_an_append_named_leaves_the_commits(source, out):
    write(source, SOURCES["a tar each"])
    for name in NAMES:
        dsio.convert(source / f"{name}.tar", out, mode="append")
    dsio.delete(out, where=JANE)
    assert (holders(out, *HERS), [version.rows for version in dsio.versions(out)]) == ([], [1, 2, 3, 2])
    assert_tidy(out)


def test_statistics_lose_the_values(out):
    dsio.save_to_disk({"train": [{"name": "Alice", "phone": 1}, {"name": "JaneDoe", "phone": 5550123456}]}, out)
    dsio.save_to_disk({"train": [{"name": "Zoe", "phone": 2}]}, out, mode="append")
    assert any("manifests" in name for name in holders(out, "5550123456"))
    dsio.delete(out, where="name == 'JaneDoe'")
    assert holders(out, "JaneDoe", "5550123456") == []


def test_a_rejected_sample_that_quotes_the_row_keeps_only_its_cause(source, out):
    write(source, {"0.tar": tar(members()), "1.tar": tar({"JaneDoe.json": "{", "Bob.json": "{"})})
    dsio.convert(source, out, max_rejected=2)
    dsio.delete(out, where=JANE)
    assert (holders(out, *HERS), rejected_keys(out)) == ([], ["erased", "Bob.json"])


def leave_killed_job(source, out):
    """Kill an append of the same pictures once it has written a shard."""
    copies = write(source.with_name("copies"), {"1.tar": tar(members() | {"Zoe.cls": "1"})})
    before = set(out.glob("train/data-*"))
    for moment in itertools.count(0, 3):
        assert is_killed_at(moment, lambda: dsio.convert(copies, out, mode="append", workers=1))
        if set(out.glob("train/data-*")) - before:
            return


def leave_hugging_face_cache(source, out):
    import datasets

    datasets.load_from_disk(str(out)).map(lambda text: {"length": len(text)}, input_columns="txt")
    assert list(out.glob("train/cache-*.arrow"))


def change_key(out, **options):
    dsio.update(out, table={"txt": ["Zoe at home"], "__key__": ["z"]}, on="txt", **options)


def add_column_and_compact(source, out):
    dsio.update(out, map=lambda row: {"again": row["txt"]}, reads="txt")
    dsio.compact(out)


@pytest.mark.parametrize(
    "before",
    [
        leave_killed_job,
        leave_hugging_face_cache,
        add_column_and_compact,
        lambda source, out: change_key(out),
        lambda source, out: change_key(out, keep_old=True),
        lambda source, out: (change_key(out), dsio.restore(out, 1)),
        lambda source, out: dsio.convert(source, out, mode="overwrite", filters="txt != ''", keep_old=True),
    ],
)
def test_files_outside_the_newest_version_lose_the_row_too(source, out, hf, before):
    dsio.convert(write(source, SOURCES["one tar"]), out)
    before(source, out)
    assert dsio.delete(out, where=JANE).warnings == []
    assert (holders(out, *HERS), texts(out)) == ([], captions(["Alice", "Zoe"]))
    assert_tidy(out)


@pytest.mark.parametrize("options", [{}, {"media": "copy", "dedupe": "txt"}])
def test_the_last_traces_go_with_the_tag_that_held_them(source, out, options):
    dsio.convert(write(source, SOURCES["a tar each"]), out, **options)
    dsio.tag(out, "paper")
    change_key(out)
    dsio.delete(out, where=JANE)
    assert (texts(out, version="paper"), dsio.verify(out, version="paper").problems) == (captions(NAMES), [])
    dsio.tag(out, "paper", delete=True)
    assert holders(out, *HERS) == []
    assert_tidy(out)


@pytest.mark.parametrize("then", ["delete", "gc"])
def test_a_killed_delete_is_finished_by_the_same_command_or_by_gc(source, out, tmp_path, then):
    start = tmp_path / "start"
    dsio.convert(write(source, SOURCES["a tar each"]), start, media="copy", dedupe="txt")
    change_key(start)
    for moment in itertools.count(then == "gc", 5):
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(start, out)
        if not is_killed_at(moment, lambda: dsio.delete(out, where=JANE, workers=1)):
            break
        if then == "gc" and len(texts(out)) == 2:
            dsio.gc(out)
        else:
            dsio.delete(out, where=JANE)
        assert (texts(out), holders(out, *HERS)) == (captions(["Alice", "Zoe"]), []), moment
        assert dsio.verify(out).problems == [], moment
    assert moment > 50


@pytest.mark.parametrize("job", ["append", "update"])
def test_a_running_job_whose_files_a_delete_takes_makes_them_again(source, out, tmp_path, job):
    start = tmp_path / "start"
    dsio.convert(write(source, {"0.tar": tar(members(NAMES[:2]))}), start, media="copy", dedupe="txt")
    more = write(tmp_path / "more", {"1.tar": tar(members(NAMES[1:]))})
    command, wanted = {
        "append": (
            lambda: dsio.convert(more, out, mode="append", media="copy", dedupe="txt", workers=1),
            captions(["Alice", "Zoe"]),
        ),
        "update": (
            lambda: dsio.update(out, map=lambda row: {"again": row["txt"]}, reads="txt", workers=1),
            captions(["Alice"]),
        ),
    }[job]
    for moment in itertools.count(0, 4):
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(start, out)
        if not interleaved(moment, command, lambda: dsio.delete(out, where=JANE)):
            break
        assert (texts(out), holders(out, *HERS), dsio.verify(out).problems) == (wanted, [], []), moment
    assert moment > 30


def append_copy(out, number):
    """Append Jane's picture, which only its hash can tell, beside a picture that is new."""
    rows = [{"image": {"bytes": png(n), "path": f"{n}.png"}} for n in (1, 100 + number)]
    return dsio.save_to_disk({"train": rows}, out, mode="append", features={"image": dsio.Image()}, media="embed")


@pytest.mark.parametrize("media", ["embed", "copy", "reference"])
def test_deleted_content_stays_out_through_later_edits(source, out, media):
    dsio.convert(write(source, members()), out, dedupe="image", media=media)
    if media == "reference":  # a takedown often begins with the source file
        (source / "JaneDoe.png").unlink()
    assert dsio.delete(out, where=JANE).warnings == []
    edits = [
        lambda: None,
        lambda: dsio.compact(out),
        lambda: dsio.delete(out, where="txt == 'Zoe at home'"),
        lambda: dsio.update(out, map=lambda row: {"image": png(7)} if row["txt"] else None, reads="txt"),
        lambda: dsio.load_from_disk(out).save_to_disk(out, mode="overwrite", filters="txt is null"),
    ]
    for number, edit in enumerate(edits):
        edit()
        counts = append_copy(out, number).samples
        assert (counts["written"], counts["duplicates"]) == (1, 1), number
    assert holders(out, *HERS) == []


def test_the_list_of_duplicates_loses_only_the_lines_about_the_row(source, out):
    files = {"JaneDoe.txt": "x", "JaneAgain.txt": "x", "Bob.txt": "y", "BobAgain.txt": "y"}
    dsio.convert(write(source, {"0.tar": tar(files)}), out, dedupe="txt")
    dsio.delete(out, where="txt == 'x'")
    assert holders(out, "Jane") == []
    assert "BobAgain" in run("info", out, "--duplicates").stdout


@pytest.mark.parametrize("dry_run", [True, False])
def test_deleting_every_row_must_be_asked_for(out, dry_run):
    dsio.save_to_disk(pa.table({"n": range(4)}), out)
    before = snapshot(out)
    with pytest.raises(dsio.DsioError, match=r"every row of .* --max-removed 100%"):
        dsio.delete(out, where="n != 9", dry_run=dry_run)
    assert snapshot(out) == before
    assert dsio.delete(out, where="n != 9", max_removed="100%", dry_run=dry_run).edit["rows"] == 4
    assert len(dsio.load_from_disk(out)) == (4 if dry_run else 0)


def test_a_list_of_keys_that_has_lost_its_leading_zeros_is_refused(out):
    dsio.save_to_disk(pa.table({"id": ["007", "12", "13"]}), out)
    before = snapshot(out)
    with pytest.raises(dsio.DsioError, match="the dataset has '007'"):
        dsio.delete(out, table={"id": [7, 12]}, on="id")
    assert snapshot(out) == before


@pytest.mark.parametrize("is_versioned", [True, False])
def test_a_versioned_bucket_is_reported_to_keep_the_bytes(minio, is_versioned):
    bucket = minio.bucket()
    if is_versioned:
        name = bucket.removeprefix("s3://")
        minio.fs.call_s3("put_bucket_versioning", Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    dsio.save_to_disk(pa.table({"n": range(4)}), f"{bucket}/out", storage_options=minio.options)
    for dry_run in (True, False):
        report = dsio.delete(f"{bucket}/out", where="n = 1", dry_run=dry_run, storage_options=minio.options)
        is_warned = any("versioned bucket" in warning for warning in report.warnings)
        assert (report.edit["store_keeps_bytes"], is_warned) == (is_versioned, is_versioned)
