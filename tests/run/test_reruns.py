"""No surprise removes rows, a rerun never undoes an edit, and user code is not trusted to be pure."""

import functools
import importlib.util
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import dsio
from tests.support.build import (
    UNIT,
    classes,
    jsonl,
    numbered_tars,
    png,
    rejected_keys,
    rows_of,
    run,
    samples,
    snapshot,
    tar,
    write,
)

LOCAL = {"engine": "local"}


def said(report):
    return " ".join(report.warnings)


def tags(out):
    return [tag for version in dsio.versions(out) for tag in version.tags]


@pytest.mark.parametrize("shard_size", [UNIT, "500MB"])
def test_a_rerun_drops_rows_only_if_allowed_and_tags_them(source, out, shard_size):
    options = {"shard_size": shard_size, "filters": "cls != 6", "columns": ["cls"]}
    dsio.convert(numbered_tars(source, 3), out, **options)
    (source / "001.tar").unlink()
    numbered_tars(source, 1, first=3)
    before = snapshot(out)
    for dry_run in (True, False):
        with pytest.raises(dsio.DsioError, match=r"remove 4 of the 14 rows.*001\.tar.*--max-removed 4"):
            dsio.convert(source, out, dry_run=dry_run, **options)
    options["max_removed"] = 4
    words = said(dsio.convert(source, out, dry_run=True, **options))
    assert ("removes 4 rows" in words, "001.tar" in words, "auto-1" in words, snapshot(out)) == (
        True,
        True,
        True,
        before,
    )
    assert words in said(dsio.convert(source, out, **options))
    dsio.gc(out, older_than=0)
    assert classes(out) == [*range(5), *range(10, 20)]
    assert classes(out, version="auto-1") == [n for n in range(15) if n != 6]


def metadata(text):
    return lambda source: write(source, {"metadata.csv": text})


CHANGES = {
    "touched": (lambda source: os.utime(source / "metadata.csv", (1, 1)), 0),
    "a row more": (metadata("file_name,n\na.png,1\nb.png,2\nc.png,3\na.png,4\n"), 0),
    "a wider type": (metadata("file_name,n,m\na.png,1,0\nb.png,2,0\nc.png,3,0\na.png,0.5,0\n"), 0),
    "a row less": (metadata("file_name,n\na.png,1\nc.png,3\n"), 1),
    "other rows": (metadata("file_name,n\na.png,1\na.png,8\na.png,9\n"), 2),
    "a file less": (lambda source: (source / "b.png").unlink(), 1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_source_is_tagged_only_where_rows_go(source, out, name):
    change, lost = CHANGES[name]
    write(
        source,
        {f"{letter}.png": png(0) for letter in "abc"} | {"metadata.csv": "file_name,n\na.png,1\nb.png,2\nc.png,3\n"},
    )
    dsio.convert(source, out)
    change(source)
    assert ("up to 3 rows" in said(dsio.convert(source, out, dry_run=True, max_removed=3))) == (name != "touched")
    if lost:
        with pytest.raises(dsio.DsioError, match=f"would remove {lost} of the 3 rows"):
            dsio.convert(source, out, max_rejected=1, max_removed=lost - 1)
        assert (len(dsio.versions(out)), dsio.verify(out).ok) == (1, name != "a file less")
    words = said(dsio.convert(source, out, max_rejected=1, max_removed=lost))
    assert (tags(out), f"removes or changes {lost} row" in words) == (["auto-1"] if lost else [], bool(lost))


def test_max_removed_refuses_before_any_work(source, out):
    dsio.convert(numbered_tars(source, 4), out)
    (source / "000.tar").unlink()
    before = snapshot(out)
    result = run("convert", source, out, "--max-removed", "24%")
    assert (result.returncode, "5 of the 20 rows" in result.stderr, "000.tar" in result.stderr) == (1, True, True)
    assert snapshot(out) == before
    with pytest.raises(dsio.DsioError, match="19 of the 20 rows"):
        dsio.save_to_disk([{"cls": 1}], out, mode="overwrite", max_removed="50%")
    dsio.convert(source, out, max_removed="25%")
    assert classes(out) == list(range(5, 20))


def test_labels_keep_their_numbers_but_not_in_a_cache_or_an_overwrite(source, out, tmp_path):
    def labels(data):
        return data.features["label"].names, data["label"]

    def cached():
        return dsio.load_dataset(source, split="train", cache_dir=tmp_path / "cache")

    dsio.convert(write(source, {f"{name}/0.png": png(0) for name in "bcd"}), out)
    cached()
    shutil.rmtree(source / "b")
    dsio.convert(write(source, {"a/0.png": png(0)}), out, max_removed=1)
    assert labels(dsio.load_from_disk(out)["train"]) == (["b", "c", "d", "a"], [3, 1, 2])
    assert (labels(cached()), tags(next((tmp_path / "cache").iterdir()))) == ((["a", "c", "d"], [0, 1, 2]), [])
    dsio.convert(source, out, mode="overwrite")
    assert labels(dsio.load_from_disk(out)["train"]) == (["a", "c", "d"], [0, 1, 2])


def test_a_rerun_leaves_appended_rows_where_they_are(source, out):
    dsio.convert(numbered_tars(source, 1), out)
    dsio.convert(numbered_tars(source, 1, first=1), out, mode="append")
    dsio.save_to_disk([{"cls": 99}], out, mode="append")
    (source / "001.tar").unlink()
    dsio.convert(write(source, {"002.tar": tar([*samples([50]), ("00050.txt", "wider")])}), out)
    assert (classes(out), tags(out), dsio.verify(out).ok) == ([*range(5), 50, *range(5, 10), 99], [], True)


@pytest.mark.parametrize("given", ["moved", "moved/*.tar", "."])
def test_a_moved_source_is_not_taken_in_twice(tmp_path, out, given):
    dsio.convert(numbered_tars(tmp_path / "data/first", 2), out)
    numbered_tars((tmp_path / "data/first").rename(tmp_path / "data/moved"), 1, first=2)
    assert "from another place" in said(dsio.convert(tmp_path / "data" / given, out, mode="append"))
    assert classes(out) == list(range(15))


def test_a_file_that_only_looks_like_one_on_record_is_taken_in(source, out):
    def add(name, number):
        os.utime(write(source, {name: tar(samples([number]))}) / name, (1, 1))

    add("monday/0.tar", 0)
    dsio.convert(source, out)
    add("tuesday/0.tar", 1)
    dsio.convert(source, out, mode="append")
    shutil.rmtree(source)
    add("friday/0.tar", 2)
    dsio.convert(source, out, mode="append")
    assert classes(out) == [0, 1, 2]


@pytest.mark.parametrize("way", ["dataset", "stream", "hugging face"])
def test_no_rerun_or_append_undoes_a_save_in_place(source, out, hf, way):
    dsio.convert(write(numbered_tars(source, 2), {"bad.tar": tar({"a.json": "{"})}), out, max_rejected=1)
    train = dsio.load_from_disk(out)["train"]
    edited = {
        "dataset": lambda: train.select(range(3, 10)),
        "stream": lambda: train.to_iterable_dataset().skip(3),
        "hugging face": lambda: hf.load_from_disk(str(out))["train"].select(range(3, 10)),
    }[way]()
    dsio.save_to_disk({"train": edited}, out, mode="overwrite")
    for count, mode in ((3, "append"), (4, "create")):
        report = dsio.convert(numbered_tars(source, 1, first=count - 1), out, mode=mode, max_rejected=1)
        assert classes(out) == list(range(3, 5 * count))
    assert (
        "were edited" in said(report),
        "1 sample of the skipped sources had been rejected" in said(report),
    ) == (
        True,
        True,
    )
    assert "Samples: 18 read, 17 written, 0 filtered, 1 rejected" in run("info", out).stdout
    with pytest.raises(dsio.DsioError, match=r"save in place of version 2.*--discard-edits"):
        dsio.convert(source, out, mode="overwrite", max_rejected=1)
    dsio.convert(source, out, mode="overwrite", max_rejected=1, discard_edits=True)
    assert classes(out) == list(range(20))


def module(folder, text):
    spec = importlib.util.spec_from_file_location("made_rows", write(folder, {"made_rows.py": text}) / "made_rows.py")
    sys.modules["made_rows"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["made_rows"])
    return sys.modules["made_rows"]


def test_a_generators_shard_is_known_by_its_value_and_the_functions_name(tmp_path, out):
    code = "def rows(shard):\n    yield {'n': shard}\ndef other(shard):\n    yield {'n': -shard}\n"
    dsio.save_to_disk(dsio.generate(module(tmp_path, code).rows, [1, 2]), out, **LOCAL)
    dsio.load_from_disk(out).select([1]).save_to_disk(out, mode="overwrite")
    edited = module(tmp_path, code + "DAYS = 2\n")
    for function in (edited.rows, edited.other):
        dsio.save_to_disk(dsio.generate(function, [3, 1]), out, mode="append", **LOCAL)
    assert dsio.load_from_disk(out)["n"] == [2, 3, -3, -1]


def test_values_bound_to_a_generator_tell_its_shards_apart_and_its_state_does_not(out):
    calls = []

    def rows(day, shard):
        yield {"n": day + shard}

    def of_day(day):
        def closure(shard):
            calls.append(shard)
            yield {"n": day + shard}

        return closure

    for function in (functools.partial(rows, 10), functools.partial(rows, 20), of_day(30), of_day(40), of_day(30)):
        dsio.save_to_disk(dsio.generate(function, [1]), out, mode="append", **LOCAL)
    assert dsio.load_from_disk(out)["n"] == [11, 21, 31, 41]


def test_a_generator_with_a_shard_less_keeps_the_others_and_tags_that_one(out):
    def rows(shard):
        yield from [{"n": shard}] * 2

    dsio.save_to_disk(dsio.generate(rows, [1, 2, 3]), out, **LOCAL)
    with pytest.raises(dsio.DsioError, match="--max-removed 2"):
        dsio.save_to_disk(dsio.generate(rows, [2, 3]), out, **LOCAL)
    report = dsio.save_to_disk(dsio.generate(rows, [2, 3]), out, max_removed=2, **LOCAL)
    assert (report.units["reused"], "removes 2 rows" in said(report), tags(out)) == (2, True, ["auto-1"])


def test_overwrite_runs_user_code_again_and_resumes_only_its_own_run(source, out, tmp_path):
    def scaled(row):
        return {"cls": row["cls"] * int((tmp_path / "factor").read_text())}

    def convert(factor, **options):
        write(tmp_path, {"factor": str(factor)})
        return dsio.convert(source, out, map=scaled, shard_size=UNIT, workers=1, **options).units["reused"]

    write(numbered_tars(source, 1), {"bad.tar": tar({"a.json": "{"})})
    for factor, mode in ((1, "create"), (2, "overwrite")):
        with pytest.raises(dsio.BadSampleError):
            convert(factor, mode=mode)
    assert (convert(3, mode="overwrite", max_rejected=1), classes(out)) == (1, [0, 2, 4, 6, 8])
    assert (convert(3, mode="overwrite", max_rejected=1), classes(out)) == (0, [0, 3, 6, 9, 12])
    assert dsio.verify(out).ok


def test_a_rerun_of_an_unfinished_run_tries_again_what_the_map_raised_on(source, out, tmp_path):
    def ask(row):
        if row["cls"] == 7 and (tmp_path / "down").exists():
            raise ConnectionError
        return row

    write(tmp_path, {"down": ""})
    with pytest.raises(dsio.BadSampleError):
        dsio.convert(numbered_tars(source, 3), out, map=ask, shard_size=UNIT, max_rejected="1%")
    (tmp_path / "down").unlink()
    report = dsio.convert(source, out, map=ask, shard_size=UNIT, max_rejected="1%")
    assert (report.units["converted"], rows_of(out)) == (1, [{"png": png(n), "cls": n} for n in range(15)])


def test_an_overwrite_keeps_the_format_unless_it_is_given(out):
    dsio.save_to_disk([{"n": 1}], out, format="parquet")
    assert dsio.save_to_disk([{"n": 2}], out, mode="overwrite").format == "parquet"
    assert dsio.save_to_disk([{"n": 3}], out, mode="overwrite", format="arrow").format == "arrow"


def test_an_overwrite_with_plain_rows_says_that_the_record_ends(source, out):
    dsio.convert(numbered_tars(source, 1), out)
    rows = [{"cls": row["cls"]} for row in dsio.load_from_disk(out)["train"] if row["cls"] % 2]
    assert "an append would take them in again" in said(dsio.save_to_disk(rows, out, mode="overwrite"))
    assert said(dsio.save_to_disk(rows, out, mode="overwrite")) == ""


def test_an_append_of_one_class_folder_is_refused_since_it_would_lose_the_label(source, out):
    dsio.convert(write(source, {"cat/0.png": png(0), "dog/1.png": png(1)}), out)
    before = snapshot(out)
    with pytest.raises(dsio.DsioError, match=r"folder above the classes.*--drop-labels"):
        dsio.convert(write(source, {"cat/2.png": png(2)}) / "cat", out, mode="append")
    assert snapshot(out) == before
    assert "no 'label'" in said(dsio.convert(source / "cat", out, mode="append", drop_labels=True))
    words = said(dsio.convert(write(source, {"cat/3.png": png(3)}), out, mode="append"))
    assert words == "skipped 3 source files that the dataset has already"
    assert dsio.load_from_disk(out)["train"]["label"] == [0, 1, None, 0]


def test_a_shard_is_the_same_as_a_numpy_number_or_a_path(out):
    def rows(shard):
        yield {"shard": str(shard)}

    for shards in ([0, 1, "a/b"], [*np.arange(3), Path("a/b")]):
        dsio.save_to_disk(dsio.generate(rows, shards), out, mode="append", **LOCAL)
    assert dsio.load_from_disk(out)["shard"] == ["0", "1", "a/b", "2"]


def test_another_file_with_the_same_name_size_and_time_is_taken_in(tmp_path, out):
    for number, folder in enumerate(("first", "second")):
        os.utime(write(tmp_path / folder, {"0.tar": tar(samples([number]))}) / "0.tar", (1, 1))
        dsio.convert(tmp_path / folder, out, mode="append")
    dsio.convert(shutil.copytree(tmp_path / "second", tmp_path / "copy"), out, mode="append")
    assert classes(out) == [0, 1]


def test_a_moved_source_of_referenced_files_is_said_to_leave_dead_paths(source, out, tmp_path):
    dsio.convert(write(source, {"0.png": png(0)}), out)
    assert "still hold the old paths" in said(dsio.convert(source.rename(tmp_path / "moved"), out, mode="append"))


def test_a_rerun_does_not_pass_over_damage_to_edited_rows(source, out):
    dsio.convert(numbered_tars(source, 2), out)
    dsio.load_from_disk(out).save_to_disk(out, mode="overwrite", filters="cls > 2")
    next(out.glob("train/data-*")).unlink()
    with pytest.raises(dsio.DsioError, match=r"train/data-.*edited.*--overwrite"):
        dsio.convert(source, out)


def test_one_split_saved_in_place_tags_the_others(out):
    dsio.save_to_disk({"train": [{"n": 1}], "test": [{"n": 2}]}, out)
    assert "(test)" in said(dsio.load_from_disk(out)["train"].save_to_disk(out, mode="overwrite"))
    assert dsio.load_from_disk(out, version="auto-1")["test"]["n"] == [2]


@pytest.mark.parametrize("how", ["appended", "edited"])
def test_a_rerun_names_a_file_that_is_gone_and_whose_rows_it_leaves(source, out, how):
    dsio.convert(write(source, {"a.png": png(0), "b.png": png(1)}), out)
    dsio.convert(write(source, {"c.png": png(2)}), out, mode="append" if how == "appended" else "create")
    if how == "edited":
        dsio.update(out, map=lambda row: {"n": 1})
    assert "no longer" not in " ".join(dsio.convert(source, out).warnings)
    (source / "c.png").unlink()
    assert f"no longer has 1 file, such as {source}/c.png" in " ".join(dsio.convert(source, out).warnings)


def test_a_rerun_may_lose_a_file_that_gave_no_row(source, out):
    dsio.convert(write(numbered_tars(source, 1), {"bad.tar": tar({"a.json": "{"})}), out, max_rejected=1)
    (source / "bad.tar").unlink()
    dsio.convert(source, out)
    assert (classes(out), tags(out), rejected_keys(out)) == (list(range(5)), [], [])


def test_a_rerun_that_lost_a_caption_is_refused(source, out):
    dsio.convert(write(source, {"a.png": png(0), "a.txt": "one", "b.png": png(1), "b.txt": "two"}), out)
    (source / "b.txt").unlink()
    before = snapshot(out)
    for dry_run in (True, False):
        with pytest.raises(dsio.DsioError, match=r"b\.txt.*--max-removed"):
            dsio.convert(source, out, dry_run=dry_run)
    assert snapshot(out) == before


def test_a_rerun_keeps_the_only_copy_of_what_a_later_append_dropped(source, out, tmp_path):
    dsio.convert(write(source, {"a.jsonl": jsonl([{"n": 1}, {"n": 2}])}), out, dedupe="n")
    dsio.save_to_disk([{"n": 2}, {"n": 3}], out, mode="append")
    with pytest.raises(dsio.DsioError, match=r"dropped duplicates.*--max-removed 1"):
        dsio.convert(write(source, {"a.jsonl": jsonl([{"n": 1}])}), out, dedupe="n")
    assert dsio.load_from_disk(out)["train"]["n"] == [1, 2, 3]


EDITS = {
    "update": lambda out: dsio.update(out, table={"cls": [1], "note": ["x"]}, on="cls"),
    "delete": lambda out: dsio.delete(out, where="cls == 1"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_overwrite_undoes_an_edit_only_if_told_to(source, out, edit):
    dsio.convert(numbered_tars(source, 1), out)
    EDITS[edit](out)
    dsio.convert(numbered_tars(source, 1, first=1), out, mode="append")
    dsio.compact(out)
    before = snapshot(out)
    for flags in ([], ["--dry-run"]):
        result = run("convert", source, out, "--overwrite", *flags)
        assert (result.returncode, f"the {edit} of version 2" in result.stderr) == (1, True)
    assert snapshot(out) == before
    assert run("convert", source, out, "--overwrite", "--discard-edits").returncode == 0
    dsio.convert(source, out, mode="overwrite", columns=["cls"])
    assert rows_of(out) == [{"cls": n} for n in range(10)]


def test_an_overwrite_needs_no_flag_where_it_undoes_nothing(source, out):
    dsio.convert(numbered_tars(source, 2), out, shard_size=UNIT)
    dsio.tag(out, "clean")
    EDITS["update"](out)
    dsio.restore(out, "clean")
    dsio.compact(out)
    dsio.load_from_disk(out).save_to_disk(out, mode="overwrite", format="parquet")
    dsio.convert(source, out, mode="overwrite", filters="cls < 2")
    assert classes(out) == [0, 1]


@pytest.mark.parametrize("library", ["dsio", "hugging face"])
@pytest.mark.parametrize("change", [*EDITS, "append"])
def test_a_stale_save_in_place_is_refused(out, hf, library, change):
    dsio.save_to_disk([{"cls": n} for n in range(3)], out)
    loaded = (dsio if library == "dsio" else hf).load_from_disk(str(out)).select([0, 1])
    EDITS.get(change, lambda out: dsio.save_to_disk([{"cls": 9}], out, mode="append"))(out)
    before = snapshot(out)
    with pytest.raises(dsio.DsioError, match="has changed since"):
        dsio.save_to_disk(loaded, out, mode="overwrite")
    assert snapshot(out) == before
