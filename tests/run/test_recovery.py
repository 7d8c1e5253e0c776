import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

import dsio
from dsio.table import versions
from tests.support.build import (
    DSIO,
    UNIT,
    classes,
    numbered_tars,
    png,
    rows_of,
    samples,
    snapshot,
    tar,
    wait_until,
    write,
)

STALLING = """
import os, pathlib, time

def stall(row):
    if row["cls"] == 17 and "STALL" in os.environ:
        pathlib.Path(os.environ["STALL"]).touch()
        time.sleep(600)
    return row
"""


@pytest.mark.parametrize(
    ("place", "engine", "sent"),
    [
        ("disk", "local", "SIGKILL"),
        ("s3", "local", "SIGKILL"),
        ("disk", "ray", "SIGKILL"),
        ("disk", "ray", "SIGTERM"),
        ("disk", "local", "SIGINT"),
    ],
)
def test_a_signalled_job_leaves_no_process_and_resumes(tmp_path, source, out, request, place, engine, sent):
    numbered_tars(source, 5)
    write(tmp_path, {"stalling.py": STALLING})
    s3 = request.getfixturevalue("s3") if place == "s3" else None
    target, environment = (f"{s3.bucket()}/out", os.environ | s3.environment) if s3 else (out, dict(os.environ))
    command = [*DSIO, "convert", source, target, "--shard-size", str(UNIT), "--map", "stalling:stall"]
    with subprocess.Popen(
        [*command, "--engine", engine, "--workers", "1"],
        cwd=tmp_path,
        env=environment | {"STALL": str(tmp_path / "stalled")},
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        try:
            wait_until((tmp_path / "stalled").exists)
            children = psutil.Process(job.pid).children(recursive=True)
            job.send_signal(getattr(signal, sent))
            _, errors = job.communicate(timeout=60)
        finally:
            job.kill()
    assert bool(children) == (engine == "ray")
    for agent in children if sent == "SIGKILL" else ():  # Ray's idle agents take a minute to notice a SIGKILL
        with suppress(psutil.NoSuchProcess):
            if "agent" in "".join(agent.cmdline()[:3]).lower():  # its title, or in an old Ray its script
                agent.kill()
    if sent != "SIGKILL":
        assert (job.returncode, errors.splitlines()[-1]) == (
            130,
            "Interrupted. Finished work is kept: run the same command again to go on.",
        )

    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(is_gone, children)), 60)
    rerun = subprocess.run([*command, "--workers", "3"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "2 converted, 3 reused" in rerun.stdout, rerun.stderr
    assert classes(target, storage_options=s3 and s3.options) == list(range(25))


def test_a_rerun_changes_nothing_and_repairs_what_is_damaged(source, out):
    options = {"shard_size": UNIT, "media": "copy"}
    dsio.convert(numbered_tars(source, 5), out, **options)
    before, rows = snapshot(out), rows_of(out)
    assert dsio.convert(source, out, **options).units["converted"] == 0
    assert snapshot(out) == before
    shards = sorted(out.glob("train/*.arrow"))
    shards[0].unlink()
    shards[1].write_bytes(shards[1].read_bytes()[:-8])
    shards[2].write_bytes(shards[2].read_bytes().replace(b"00012", b"00099"))
    copy = next(path for path in out.glob("media/*") if path.read_bytes() == png(24))
    copy.write_bytes(bytes(len(png(24))))
    (out / "train/state.json").write_text("{}")
    bad = [str(path.relative_to(out)) for path in (*shards[:3], copy, out / "train/state.json")]
    assert sorted(problem.file for problem in dsio.verify(out).problems) == sorted(bad)
    assert [problem.file for problem in dsio.verify(out, quick=True).problems] == [bad[0], bad[1], bad[4]]
    with pytest.raises(dsio.DsioError, match=f"{shards[1].name} is cut"):
        dsio.load_from_disk(out)["train"][5]
    assert dsio.convert(source, out, **options).units == {"total": 5, "converted": 4, "reused": 1}
    assert (rows_of(out), dsio.verify(out).ok) == (rows, True)


def test_stale_work_is_never_reused(source, out):
    write(numbered_tars(source, 2), {"002.tar": tar({"a.json": '"text"'}), "001.tar": tar({"a.json": "1"})})
    dsio.convert(source, out, shard_size=11_000)
    write(source, {"002.tar": tar({"a.json": "2"})})
    dsio.convert(source, out, shard_size=11_000)
    data = dsio.load_from_disk(out)["train"]
    assert (data["json"][-2:], data.features["json"]) == ([1, 2], dsio.Value("int64"))


def test_a_source_that_changes_during_the_job_is_noticed(source, out):
    def touch(row):
        if row["cls"] == 7 and (source / "once").exists():
            (source / "once").unlink()
            write(source, {"000.tar": tar(samples([99]))})
        return row

    write(numbered_tars(source, 2), {"once": ""})
    with pytest.raises(dsio.DsioError, match=r"000\.tar changed while the job ran"):
        dsio.convert(source, out, shard_size=UNIT, map=touch, workers=1)
    dsio.convert(source, out, shard_size=UNIT, map=touch)
    assert classes(out) == [99, 5, 6, 7, 8, 9]


def test_rows_of_a_file_that_was_replaced_and_put_back_are_not_reused(source, out):
    def replace_second(row):
        if row["cls"] == 0 and (source.parent / "once").exists():
            (source.parent / "once").unlink()
            (source / "001.tar").rename(source.parent / "original")
            write(source, {"001.tar": tar(samples(range(10, 15)))})
        return row

    write(source.parent, {"once": ""})
    options = {"shard_size": UNIT, "map": replace_second, "workers": 1}
    with pytest.raises(dsio.DsioError, match=r"001\.tar changed while the job ran"):
        dsio.convert(numbered_tars(source, 2), out, **options)
    (source.parent / "original").replace(source / "001.tar")
    assert (dsio.convert(source, out, **options).units["reused"], classes(out)) == (1, list(range(10)))


@pytest.mark.parametrize("change", ["touched", "removed", "swapped", "added"])
def test_a_small_file_that_changes_after_it_was_read_is_noticed(source, out, change):
    first, second = source / "a.png", source / "b.png"

    def swap():
        first.rename(source / "was_first")
        second.rename(first)
        (source / "was_first").rename(second)

    class Changing(dsio.Step):
        def run(self, batches, context):
            yield from batches
            actions[change]()

    actions = {
        "touched": lambda: os.utime(first, ns=(1, 1)),
        "removed": first.unlink,
        "swapped": swap,
        "added": lambda: write(source, {"c.png": png(2)}),
    }
    os.utime(write(source, {"a.png": png(0), "b.png": png(1)}) / "a.png", (5, 5))
    if change == "added":
        report = dsio.convert(source, out, media="embed", steps=[Changing], engine="local")
        assert any("1 file appeared while the job ran" in warning for warning in report.warnings)
    else:
        with pytest.raises(dsio.DsioError, match=r"a\.png (changed|was removed) while the job ran"):
            dsio.convert(source, out, media="embed", steps=[Changing], engine="local")


def test_another_job_is_refused_and_overwrite_can_keep_old_shards(source, out):
    dsio.convert(numbered_tars(source, 1), out)
    reader = dsio.load_from_disk(out)["train"]
    with pytest.raises(dsio.DsioError, match=r"--overwrite.*--append"):
        dsio.convert(source, out, filters="cls > 2")
    dsio.convert(source, out, filters="cls > 2", mode="overwrite", keep_old=True)
    assert (reader["cls"], classes(out)) == ([0, 1, 2, 3, 4], [3, 4])
    dsio.gc(out)
    assert len(list(out.glob("train/*.arrow"))) == 1


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_append_skips_what_is_in_and_keeps_label_numbers(source, out, hf, format):
    dsio.convert(write(source, {"train/dog/a.png": png(0)}), out, format=format)
    (first,) = out.glob("train/data-*")
    report = dsio.convert(write(source, {"train/cat/b.png": png(1), "test/dog/c.png": png(2)}), out, mode="append")
    assert (report.samples["written"], first.exists()) == (2, True)
    for data in (dsio.load_from_disk(out), (hf.load_from_disk if format == "arrow" else hf.load_dataset)(str(out))):
        assert (data["train"].features["label"].names, list(data["train"]["label"]), list(data["test"]["label"])) == (
            ["dog", "cat"],
            [0, 1],
            [0],
        )
    before = snapshot(out)
    for mode in ("append", "create"):
        dsio.convert(source, out, mode=mode, format=format)
        assert snapshot(out) == before
    next(out.glob("test/data-*")).unlink()
    dsio.convert(source, out, mode="append")
    assert (dsio.verify(out).ok, rows_of(out, "test")) == (True, [{"image": png(2), "label": 0}])
    with pytest.raises(dsio.DsioError, match=r"a\.png has changed"):
        dsio.convert(write(source, {"train/dog/a.png": png(3, 9)}), out, mode="append")


def test_append_widens_without_loss_or_refuses(out, hf):
    dsio.save_to_disk([{"a": 1}], out)
    dsio.save_to_disk([{"a": 0.5, "b": "x"}], out, mode="append")
    with pytest.raises(dsio.DsioError, match=r"'a' was written as float64.*--features"):
        dsio.save_to_disk([{"a": "text"}], out, mode="append")
    dsio.save_to_disk([{"a": "text"}], out, mode="append", split="test", features={"a": dsio.Json()})
    assert (rows_of(out), rows_of(out, "test")) == ([{"a": 1}, {"a": 0.5, "b": "x"}], [{"a": "text"}])
    assert hf.load_from_disk(str(out)).num_rows == {"train": 2, "test": 1}


@pytest.mark.parametrize("place", ["disk", "s3"])
@pytest.mark.parametrize("mode", ["create", "overwrite", "append"])
def test_two_writers_that_commit_at_once(out, request, monkeypatch, place, mode):
    s3 = request.getfixturevalue("minio") if place == "s3" else None
    target, options = (f"{s3.bucket()}/out", {"storage_options": s3.options}) if s3 else (out, {})
    if mode != "create":
        dsio.save_to_disk([{"n": 0}], target, **options)
    together, create = threading.Barrier(2), versions.create

    def create_together(folder, version):
        if version.number == (1 if mode == "create" else 2):
            together.wait(30)
        return create(folder, version)

    monkeypatch.setattr(versions, "create", create_together)
    rows = [{"n": 1}, {"n": 2.5, "more": "x"}]
    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(dsio.save_to_disk, iter([row]), target, mode=mode, **options) for row in rows]
    errors = [str(writer.exception()) for writer in writers if writer.exception()]
    assert ["another job" in error for error in errors] == [True] * (mode == "create"), errors
    stored = sorted(rows_of(target, **options), key=lambda row: row["n"])
    assert stored in ([[{"n": 0}, *rows]] if mode == "append" else [rows[:1], rows[1:]])
    assert dsio.verify(target, **options).ok
    assert dsio.gc(target, older_than=0, **options).removed == []


def test_new_data_is_synced_when_asked_and_before_old_data_goes(out, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    for options, expected in (({}, False), ({"mode": "overwrite"}, True), ({"mode": "append", "fsync": True}, True)):
        synced.clear()
        dsio.save_to_disk([{"n": 1}], out, **options)
        assert all(path.stat().st_ino in synced for path in out.glob("*.arrow")) == expected
