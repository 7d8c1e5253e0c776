import json
import os
import shutil

import numpy as np
import pytest

import dsio
from dsio.table.records import FORMAT_VERSION
from tests.fixtures.make import ROWS
from tests.support.build import ROOT, UNIT, classes, numbered_tars, plain, rows_of, tar, write


def test_gc_takes_old_orphans_and_nothing_of_anyone_else(source, out, tmp_path):
    with pytest.raises(dsio.BadSampleError):
        dsio.convert(
            write(numbered_tars(tmp_path / "bad", 1), {"9.tar": tar({"a.json": "{"})}),
            out,
            shard_size=UNIT,
            workers=1,
            media="copy",
        )
    orphans = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file() and path.name != "format.json"}
    assert "dsio gc" in dsio.convert(numbered_tars(source, 1), out).warnings[0]
    foreign = [
        "train/data-00000-of-00001.arrow",
        "train/cache-1.arrow",
        f"media/{'0' * 32}.png",
        ".dsio/receipts/notes.json",
    ]
    write(out, dict.fromkeys(foreign, "mine"))
    assert (dsio.gc(out).removed, dsio.gc(out).too_recent) == ([], len(orphans))
    for path in out.rglob("*"):
        os.utime(path, (0, 0))
    assert set(dsio.gc(out, dry_run=True).removed) == set(dsio.gc(out).removed) == orphans
    assert [name for name in [*foreign, *orphans] if (out / name).exists()] == foreign
    assert dsio.verify(out).ok


def test_a_newer_format_is_refused(source, out):
    dsio.convert(numbered_tars(source, 1), out)
    (out / ".dsio/commits/00000002.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    for action in (
        dsio.load_from_disk,
        dsio.verify,
        dsio.gc,
        lambda path: dsio.convert(source, path, mode="overwrite"),
    ):
        with pytest.raises(dsio.DsioError, match=r"newer.*upgrade dsio"):
            action(out)


def test_a_commit_that_a_power_cut_left_empty_is_made_again(source, out):
    dsio.convert(numbered_tars(source, 1), out)
    (out / ".dsio/commits/00000001.json").write_bytes(b"")
    assert dsio.convert(source, out).units["reused"] == 1
    assert classes(out) == list(range(5))


@pytest.mark.parametrize("format", ["arrow", "parquet"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_version_opens_whole(out, version, format):
    shutil.copytree(ROOT / f"tests/fixtures/v{version}/{format}", out)
    assert dsio.verify(out).ok
    assert (rows_of(out), rows_of(out, "empty")) == (plain(ROWS), [])
    assert np.asarray(dsio.load_from_disk(out)["train"][0]["image"]).tolist() == [[7]]
    dsio.save_to_disk([{"new": 1}], out, mode="append")
    assert rows_of(out) == plain([*ROWS, {"new": 1}])


def test_a_copy_without_the_hidden_folder_still_opens(out):
    shutil.copytree(ROOT / "tests/fixtures/v1/arrow", out, ignore=shutil.ignore_patterns(".dsio"))
    assert rows_of(out) == plain(ROWS)
