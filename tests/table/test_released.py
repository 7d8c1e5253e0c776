"""Datasets that each release has just stored, in the hands of this version."""

import contextlib
import functools
import json
import os
import shlex
import shutil
import subprocess
import sys
import textwrap
from functools import partial

import numpy as np
import PIL.Image
import pytest
import soundfile

import dsio
from dsio.errors import OptionError
from tests.support import drawn, servers
from tests.support.build import (
    ROOT,
    UNIT,
    classes,
    fragments_of,
    info_of,
    jpeg,
    numbered_tars,
    png,
    rows_of,
    run,
    snapshot,
    tar,
    video,
    wav,
    write,
)
from tests.support.traces import holders

RELEASES = {
    "format-1": "c3612cd9e2e9d232589e0a2548291288af702ee3",
    "0.1.0": "84824e5f606c978e9f345e13d4b5b64b5fe429ed",
}
ROWS = "def rows(shard):\n    yield {'n': shard}\n\ndef double(row):\n    return {'cls': 2 * row['cls']}\n"


def only(release):
    return pytest.mark.parametrize("release", [release])


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    return functools.cache(lambda release: install_into(tmp_path_factory.mktemp("released"), RELEASES[release]))


def install_into(folder, commit):
    archive = subprocess.run(["git", "archive", "-o", folder / "dsio.tar", "--prefix=dsio/", commit], cwd=ROOT)
    assert archive.returncode == 0, "this needs a clone with the released commit in its history"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *offline]
    subprocess.run([*pip, "--target", folder / "site", folder / "dsio.tar"], check=True)
    return folder / "site"


@pytest.fixture
def released(install, release, tmp_path):
    """Run code with the released dsio, in the folder that has `source` and `out`."""
    installed = install(release)

    def run_released(code):
        script = (
            f"import dsio, contextlib\nassert dsio.__file__.startswith({str(installed)!r})\n{textwrap.dedent(code)}"
        )
        environment = os.environ | {"PYTHONPATH": str(installed)}
        return subprocess.run(
            [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    def checked(code):
        result = run_released(code)
        assert result.returncode == 0, result.stderr

    def command(line):
        result = run(*shlex.split(line), env={"PYTHONPATH": str(installed)}, cwd=tmp_path)
        assert result.returncode == 0, result.stderr

    checked.unchecked, checked.command = run_released, command
    return checked


def repeating(release):
    """Return the mode in which a command of this release can be repeated."""
    return "append" if release == "format-1" else "create"


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_it_reads_and_then_appends_without_moving_a_shard(released, release, source, out, hf, format):
    write(source, {"dog/0.png": png(0), "emu/1.png": png(1), "emu/bad.png": "no picture"})
    options = {"format": format, "media": "copy", "check_media": True, "max_rejected": 1}
    released(f"dsio.convert('source', 'out', **{options})")
    before, shards = snapshot(out), {path: it for path, it in snapshot(out).items() if path.name.startswith("data-")}
    assert rows_of(out) == [{"image": png(n), "label": n} for n in range(2)]
    assert dsio.convert(source, out, mode=repeating(release), **options).units["converted"] == 0
    assert dsio.gc(out, older_than=0).removed == []
    format_version = 1 if release == "format-1" else 2
    assert (dsio.verify(out).ok, info_of(out)["format_version"], snapshot(out)) == (True, format_version, before)

    moved = write(source.rename(source.with_name("moved")), {"cat/2.png": png(2)})
    dsio.convert(moved, out, mode="append", **options)
    dsio.gc(out, older_than=0)
    assert (rows_of(out), len(rows_of(out, version=1))) == ([{"image": png(n), "label": n} for n in range(3)], 2)
    assert (shards.items() <= snapshot(out).items(), dsio.verify(out).problems) == (True, [])
    described = info_of(out)
    assert (described["format_version"], described["sources"]) == (2, [str(source), str(moved)])
    assert [sample["key"] for sample in described["rejected"]["cannot be decoded"]] == ["emu/bad.png"]
    theirs = (hf.load_from_disk if format == "arrow" else hf.load_dataset)(str(out))["train"]
    assert (theirs.features["label"].names, list(theirs["label"])) == (["dog", "emu", "cat"], [0, 1, 2])
    in_release = released.unchecked("print(dsio.load_from_disk('out')['train']['label'])")
    assert "upgrade dsio" in in_release.stderr if release == "format-1" else in_release.stdout == "[0, 1, 2]\n"


@only("format-1")
def test_a_rerun_is_refused_and_an_append_adds_no_row_twice(released, source, tmp_path):
    numbered_tars(source / "tars", 2)
    write(source, {"folder/dog/0.png": png(0), "table/metadata.csv": "n,file_name\n1,a.png\n", "table/a.png": png(1)})
    commands = {
        "tars": "dsio.convert('source/tars', 'tars', filters='cls != 1', mode=mode)",
        "folder": "dsio.convert('source/folder', 'folder', mode=mode)",
        "table": "dsio.convert('source/table', 'table', mode=mode)",
        "saved": "dsio.save_to_disk(dsio.load_from_disk('tars'), 'saved', mode=mode)",
    }
    released("\n".join(["mode = 'create'", *commands.values()]))
    with contextlib.chdir(tmp_path):
        for name, command in commands.items():
            before, rows = snapshot(tmp_path / name), rows_of(name)
            with pytest.raises(dsio.DsioError, match=r"before dsio 0\.1.*--overwrite.*--append"):
                exec(command, {"dsio": dsio, "mode": "create"})
            assert snapshot(tmp_path / name) == before
            exec(command, {"dsio": dsio, "mode": "append"})
            assert rows_of(name) == rows
        for mode in ("overwrite", "create"):
            exec(commands["tars"], {"dsio": dsio, "mode": mode})
    assert (classes(tmp_path / "tars"), dsio.verify(tmp_path / "tars").problems) == ([0, *range(2, 10)], [])


@only("format-1")
def test_an_append_asks_about_a_generator_whose_code_or_bound_values_differ(released, out, tmp_path, monkeypatch):
    write(tmp_path, {"bound_rows.py": "def rows(step, shard):\n    yield {'n': step * shard}\n"})
    released("""
        import bound_rows, functools
        dsio.save_to_disk(dsio.generate(functools.partial(bound_rows.rows, 1), [1, 2]), "out", engine="local")
    """)
    monkeypatch.syspath_prepend(tmp_path)

    def append(step, **options):
        data = dsio.generate(functools.partial(__import__("bound_rows").rows, step), [1, 2])
        dsio.save_to_disk(data, out, mode="append", engine="local", **options)
        return dsio.load_from_disk(out)["n"]

    assert append(1) == [1, 2]
    with pytest.raises(dsio.DsioError, match="--if-changed add"):
        append(10)
    assert append(10, if_changed="add") == append(10) == [1, 2, 10, 20]


@only("0.1.0")
def test_it_repairs_and_follows_a_source_by_redoing_only_what_it_must(released, source, out):
    numbered_tars(source, 12, rows=1)
    released("dsio.convert('source', 'out', shard_size=35_000, filters='cls != 1')")
    min(out.glob("train/*.arrow")).unlink()
    options = {"shard_size": 35_000, "filters": "cls != 1"}
    units = dsio.convert(source, out, **options).units
    assert (units["total"], units["converted"] <= 2, dsio.verify(out).problems) == (5, True, [])
    (source / "011.tar").unlink()
    report = dsio.convert(source, out, max_removed=1, **options)
    assert (report.units["converted"], "removes 1 row" in " ".join(report.warnings)) == (1, True)
    assert (classes(out), classes(out, version="auto-2")) == ([0, *range(2, 11)], [0, *range(2, 12)])


def test_its_maps_and_generators_are_known_again(released, release, source, out, tmp_path, monkeypatch):
    write(numbered_tars(source, 1).parent, {"user_rows.py": ROWS})
    released("""
        import user_rows
        dsio.convert("source", "mapped", map=user_rows.double)
        dsio.save_to_disk(dsio.generate(user_rows.rows, [0, 1]), "out", engine="local")
    """)
    flags = ["--map", "user_rows:double", *(["--append"] if release == "format-1" else [])]
    assert "0 converted" in run("convert", "source", "mapped", *flags, cwd=tmp_path).stdout
    write(tmp_path, {"user_rows.py": ROWS + "EDITED = True\n"})
    monkeypatch.syspath_prepend(tmp_path)
    dsio.save_to_disk(dsio.generate(__import__("user_rows").rows, [0, 1, 2]), out, mode="append", engine="local")
    assert dsio.load_from_disk(out)["n"] == [0, 1, 2]


@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
def test_a_job_that_it_left_unfinished_ends_in_the_right_dataset(released, source, out, mode):
    write(numbered_tars(source, 2), {"bad.tar": tar({"a.json": "{"})})
    options = {"shard_size": UNIT, "workers": 1, "format": "parquet", "mode": mode}
    released(f"""
        if {mode!r} != "create":
            dsio.save_to_disk({{"train": [{{"cls": -1}}]}}, "out", format="parquet")
        with contextlib.suppress(dsio.BadSampleError):
            dsio.convert("source", "out", **{options})
    """)
    assert len(list(out.glob("train/*.parquet"))) >= 2
    dsio.convert(source, out, max_rejected=1, **options)
    assert (classes(out), dsio.verify(out).problems) == (list(range(-1 if mode == "append" else 0, 10)), [])


def test_a_tag_keeps_its_version_and_bars_format_1_from_writing(released, release, source, out):
    numbered_tars(source, 1)
    released("dsio.convert('source', 'out', media='copy')")
    before = rows_of(out)
    dsio.tag(out, "old")
    if release == "format-1":
        assert "upgrade dsio" in released.unchecked("dsio.save_to_disk([{'n': 1}], 'out', mode='overwrite')").stderr
    dsio.save_to_disk([{"n": 1}], out, mode="overwrite")
    dsio.gc(out, older_than=0)
    assert rows_of(out, version="old") == before
    dsio.restore(out, "old")
    dsio.tag(out, "old", delete=True)
    dsio.gc(out, older_than=0)
    assert dsio.convert(source, out, media="copy", mode=repeating(release)).units["converted"] == 0
    assert (rows_of(out), dsio.verify(out).problems) == (before, [])


def test_its_emptied_commit_is_no_rollback_and_its_cache_is_used(released, release, source, out, tmp_path):
    numbered_tars(source, 1)
    released("""
        dsio.load_dataset("source", cache_dir="cache")
        dsio.convert("source", "out")
        dsio.save_to_disk([{"cls": 9}], "out", mode="append")
    """)
    before = snapshot(tmp_path / "cache")
    assert len(dsio.load_dataset(source, split="train", cache_dir=tmp_path / "cache")) == 5
    after = snapshot(tmp_path / "cache")
    assert before.items() < after.items() if release == "format-1" else after == before
    shutil.rmtree(tmp_path / "cache")
    write(out, {".dsio/commits/00000002.json": ""})
    if release != "format-1":  # later releases would repair the commit from this copy
        (out / ".dsio/newest.json").unlink()
    with pytest.raises(dsio.DsioError, match=r"00000002\.json is cut or damaged.*dsio restore"):
        dsio.gc(out, older_than=0)
    dsio.restore(out, 1)
    assert (classes(out), dsio.verify(out).problems) == (list(range(5)), [])


def test_its_folders_of_sound_and_video_verify(released, source, out):
    write(source, {"audio/a.wav": wav(0), "video/a.mp4": video(0)})
    released("""
        for kind in ("audio", "video"):
            for media in ("reference", "copy", "embed"):
                dsio.convert(f"source/{kind}", f"out/{kind}-{media}", media=media, format="parquet")
    """)
    assert [dsio.verify(folder).problems for folder in out.iterdir()] == [[]] * 6


@only("0.1.0")  # format 1 recorded no query at all
def test_its_jobs_and_files_behind_queries_are_known_again(released, source, out):
    with servers.web(numbered_tars(source, 3)) as server:
        urls = [f"{server.url}/get.tar?id={n:03d}.tar&key=k&token=t" for n in range(3)]
        released(f"dsio.convert({urls[:2]}, 'out')")
        before = snapshot(out)
        assert (dsio.convert(urls[:2], out).units["converted"], snapshot(out)) == (0, before)
        assert dsio.convert(urls[1], out, mode="append").samples["written"] == 0
        dsio.convert(urls, out, mode="append")
    assert (classes(out), dsio.verify(out).problems) == (list(range(15)), [])
    assert not [path for path in out.rglob("*") if path.is_file() and b"002.tar" in path.read_bytes()]


@pytest.mark.parametrize("media", ["embed", "copy"])
def test_a_delete_erases_the_rows_file_from_its_records(released, source, out, media):
    write(source, {f"{name}.png": png(n, side=8 + n) for n, name in enumerate(["Alice", "JaneDoe", "Zoe"])})
    write(source, {f"{name}.txt": f"{name} at home" for name in ["Alice", "JaneDoe", "Zoe"]})
    released(f"dsio.convert('source', 'out', media={media!r})")
    dsio.delete(out, where="txt == 'JaneDoe at home'")
    dsio.convert(source, out, mode="append")
    assert [row["txt"] for row in rows_of(out)] == ["Alice at home", "Zoe at home"]
    assert (holders(out, "JaneDoe", png(1, side=9)), dsio.verify(out).problems) == ([], [])


def test_a_delete_removes_a_row_from_the_padding_of_the_shard_before_it(released, out):
    released("""
        import pyarrow as pa
        rows = {"blob": [bytes(2000)] * 40, "txt": [f"secret {n:04d}." for n in range(40)]}
        dsio.save_to_disk({"train": pa.table(rows)}, "out", shard_size=8000)
    """)
    texts = dsio.load_from_disk(out)["train"]["txt"]
    leaked = next(text for text in texts if sum(name.endswith(".arrow") for name in holders(out, text)) > 1)
    dsio.delete(out, where=f"txt == '{leaked}'")
    assert (holders(out, leaked), dsio.verify(out).problems) == ([], [])
    assert dsio.load_from_disk(out)["train"]["txt"] == [text for text in texts if text != leaked]


def scored_tars(source, numbers):
    """In each tar of ten samples, the first has a low score, and the last has the picture of sample 1."""
    for number in numbers:
        members = [
            member
            for n in range(10 * number, 10 * number + 10)
            for member in (
                (f"{n:05d}.jpg", jpeg(1 if n % 10 == 9 else n, (100, 80))),
                (f"{n:05d}.txt", f"caption {n}"),
                (f"{n:05d}.json", json.dumps({"score": n % 10 / 5})),
            )
        ]
        write(source, {f"shard-{number:04d}.tar": tar(members)})


def today(line, folder):
    result = run(*shlex.split(line), cwd=folder)
    assert result.returncode == 0, result.stderr
    return result.stdout


def rows_by_split(out):
    splits = dsio.load_from_disk(out, decode=False)
    return {name: sorted(rows_of(splits, name), key=lambda row: row["txt"]) for name in splits}


PREPARE = (
    "convert 'source/*.tar' out --filter 'json.score > 0.1' --image jpeg,quality=90,max_side=64 --dedupe jpg "
    "--holdout validation=30% --shuffle 0"
)


@only("0.1.0")
def test_the_manuals_preparation_reruns_and_an_append_inherits_it(released, source, out, tmp_path):
    scored_tars(source, [0, 1])
    released.command(PREPARE)
    before = snapshot(out)
    assert ("0 converted" in today(PREPARE, tmp_path), snapshot(out)) == (True, before)
    scored_tars(source, [2])
    released.command(PREPARE.replace(" out ", " whole "))
    inheriting = shutil.copytree(out, tmp_path / "inheriting")
    today(f"{PREPARE} --append", tmp_path)
    today("convert 'source/*.tar' inheriting --append", tmp_path)
    for folder in (out, inheriting):
        assert (rows_by_split(folder), dsio.verify(folder).problems) == (rows_by_split(tmp_path / "whole"), [])


def assert_refused(source, out, flag, **options):
    before = snapshot(out)
    with pytest.raises(OptionError, match=rf"dsio 0\.1 stored files in .* so {flag} would not recognise"):
        dsio.convert(source, out, **options)
    assert snapshot(out) == before


@only("0.1.0")
def test_media_to_which_it_gave_other_bytes_is_not_compared(released, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"videos/a.mp4": video(1), "sounds/a.wav": wav(1), "pictures/a.jpg": jpeg(1, (100, 80))})
    held = {"video": "h264,max_side=16", "holdout": "test=50%", "holdout_by": "video"}
    unique, shrunk = {"video": "h264,max_side=16", "dedupe": "video"}, {"image": "jpeg,max_side=30", "dedupe": "image"}
    for name in ("edited", "mixed"):
        dsio.convert("pictures", name, **shrunk)
    write(tmp_path, {"more/b.jpg": jpeg(2, (100, 80)), "copies/c.jpg": jpeg(1, (100, 80)) + b"c"})
    released(f"""
        dsio.convert("videos", "held", **{held})
        dsio.convert("videos", "unique", **{unique})
        dsio.convert("sounds", "sound", audio="flac,rate=16000", dedupe="audio")
        dsio.update("edited", map=lambda row: dict(n=1), engine="local")
        dsio.convert("more", "mixed", mode="append", **{shrunk})
    """)
    assert dsio.convert("videos", "held", **held).units["converted"] == 0
    write(tmp_path, {"videos/b.mp4": video(2)})
    dsio.convert("unique", "copy")
    assert_refused("videos", tmp_path / "held", "--holdout-by", **held)
    assert_refused("videos", tmp_path / "held", "--holdout-by", mode="append")
    assert_refused("videos", tmp_path / "copy", "--dedupe", mode="append", **unique)
    assert dsio.convert("videos", "held", mode="append", recipe=False, video=held["video"]).samples["written"] == 1

    soundfile.write("sounds/b.flac", soundfile.read("sounds/a.wav", dtype="int16")[0], 8000)
    assert dsio.convert("sounds", "sound", mode="append").samples["duplicates"] == 1
    soundfile.write("sounds/loud.wav", np.sign(np.sin(np.arange(800) / 9 + 0.1)), 8000)
    assert_refused("sounds", tmp_path / "sound", "--dedupe", mode="append")

    assert_refused("copies", tmp_path / "mixed", "--dedupe", mode="append")
    dsio.convert("edited", "edited copy")
    for name in ("edited", "edited copy"):
        assert dsio.convert("copies", name, mode="append", **shrunk).samples["duplicates"] == 1


@only("0.1.0")
def test_deleted_media_does_not_come_back_with_other_bytes(released, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"media/a.jpg": jpeg(0)})
    frames, noise = [PIL.Image.new("RGB", (8, 8), color) for color in ("red", "blue")], np.random.default_rng(0)
    frames[0].save("media/a.gif", save_all=True, append_images=frames[1:])
    frames[0].save("media/b.jpg", "MPO", save_all=True, append_images=[frames[1].resize((4, 4))])
    PIL.Image.new("I", (8, 8), 200).save("media/c.tiff")
    soundfile.write("media/d.ogg", noise.uniform(-0.1, 0.1, (800, 6)), 8000)
    soundfile.write("media/e.caf", noise.uniform(-0.1, 0.1, 800), 8000, "ALAC_24")
    soundfile.write("media/f.wav", noise.uniform(-1.5, 1.5, 800), 8000, "FLOAT")
    soundfile.write("media/g.wav", noise.uniform(-0.1, 0.1, (800, 4)), 8000)
    cases = {"a.gif": "webp", "b.jpg": "jpeg", "c.tiff": "png", "a.jpg": "webp"}
    cases |= {"d.ogg": "flac", "e.caf": "flac", "f.wav": "wav,rate=16000", "g.wav": "flac"}
    released(f"""
        for name, settings in {cases}.items():
            kind = "image" if name < "d" else "audio"
            rows, features = [dict(file="media/" + name)], dict(file=getattr(dsio, kind.title())())
            dsio.save_to_disk(rows, name, features=features, dedupe="file", engine="local", **{{kind: settings}})
    """)
    for name in cases:
        dsio.delete(name, where="file is not null", max_removed="100%")
        again = partial(dsio.save_to_disk, [{"file": f"media/{name}"}], name, mode="append")
        if name in ("a.jpg", "g.wav"):
            assert again().samples["duplicates"] == 1
        else:
            with pytest.raises(OptionError, match=r"kept less of .* --dedupe would not recognise"):
                again()
        assert len(dsio.load_from_disk(name)) == 0


@only("0.1.0")
def test_the_manuals_edits_go_on(released, source, out, tmp_path):
    model = (
        "class Embed:\n    def __call__(self, batch):\n        return {'width': [it.width for it in batch['jpg']]}\n"
    )
    embed = "update out --map models:Embed --reads jpg --batch-size 16 --engine local"
    scored_tars(source, [0])
    write(tmp_path, {"models.py": model, "captions.csv": "__key__,txt\n00003,a large circle\n"})
    released.command("convert 'source/*.tar' out")
    dsio.tag(out, "paper")
    for line in (embed, "update out --from captions.csv --on __key__", "delete out --where 'json.score < 0.1'"):
        released.command(line)
    scored_tars(source, [1])
    today("convert 'source/*.tar' out --append", tmp_path)
    assert json.loads(today(f"{embed} --json", tmp_path))["samples"]["read"] == 10
    dsio.compact(out)
    captions = [f"caption {n}" if n != 3 else "a large circle" for n in range(1, 20)]
    assert [(row["txt"], row["width"]) for row in rows_of(out)] == [(caption, 100) for caption in captions]
    assert (len(rows_of(out, version="paper")), dsio.verify(out).problems) == (10, [])


@only("0.1.0")
def test_a_map_that_it_ran_is_not_applied_twice(released, source, out, tmp_path):
    write(tmp_path, {"mine.py": ROWS})
    numbered_tars(source, 1)
    released("from mine import double\ndsio.convert('source', 'out')\ndsio.update('out', map=double)")
    dsio.convert(numbered_tars(source, 1, first=1), out, mode="append")
    dsio.delete(out, where="cls = 2")
    today("update out --map mine:double", tmp_path)
    write(tmp_path, {"mine.py": f"# A remark.\n{ROWS}"})
    assert "--overwrite" in run("update", out, "--map", "mine:double", cwd=tmp_path).stderr
    assert classes(out) == [2 * n for n in range(10) if n != 1]


def test_a_state_of_its_loader_gives_the_rest_of_the_epoch(released, out, tmp_path):
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader

    released("""
        import itertools, json, torch
        from torchdata.stateful_dataloader import StatefulDataLoader
        dsio.save_to_disk([{"n": n} for n in range(3001)], "out")
        def loader(rank, workers, kind=torch.utils.data.DataLoader):
            rows = dsio.torch.IterableDataset(dsio.load_from_disk("out"), 7, rank=rank, world_size=2)
            rows.set_epoch(2)
            return kind(rows, 100, num_workers=workers)
        saved = []
        for workers in (0, 2):
            first, stateful = loader(0, workers), loader(0, workers, StatefulDataLoader)
            by_rank = [[batch["n"].tolist() for batch in it] for it in (first, loader(1, workers))]
            list(itertools.islice(stateful, 5))
            saved.append([workers, by_rank, first.dataset.state_dict(batches=5, batch_size=100), stateful.state_dict()])
        json.dump(saved, open("saved.json", "w"))
    """)
    for workers, by_rank, state, of_loader in json.loads((tmp_path / "saved.json").read_text()):
        same, alone, stateful = (
            dsio.torch.IterableDataset(dsio.load_from_disk(out), 7, rank=0, world_size=it) for it in (2, 1, 2)
        )
        loaders = [torch.utils.data.DataLoader(same, 100, num_workers=workers)]
        loaders.append(StatefulDataLoader(stateful, 100, num_workers=workers))
        for it, its_state in ((same, state), (alone, state), (loaders[1], of_loader)):
            it.load_state_dict(its_state)
        assert [[batch["n"].tolist() for batch in loader] for loader in loaders] == [by_rank[0][5:]] * 2
        seen = {n for batches in by_rank for batch in batches[:5] for n in batch}
        assert sorted(row["n"] for row in alone) == sorted(set(range(3001)) - seen)


@only("0.1.0")
def test_its_coco_datasets_can_be_given_annotation_types(released, source, out, tmp_path):
    write(source, drawn.coco_files([drawn.card(orientation=6), drawn.card(orientation=3)], ["polygon", "runs"]))
    dsio.convert(source, tmp_path / "typed")
    released("""
        dsio.convert('source', 'out')
        dsio.convert('source', 'stale', image='png,max_side=100')
        for attempt in (dsio.load_from_disk, lambda path: dsio.convert('source', path, mode='overwrite')):
            try:
                attempt('typed')
                raise SystemExit('the types were not refused')
            except dsio.DsioError as error:
                assert 'annotation types' in str(error), error
    """)
    assert dsio.convert(source, out).units["converted"] == 0
    features = {"objects.bbox": "box", "objects.keypoints": "keypoints", "objects.segmentation": "polygon"}
    dsio.convert(out, tmp_path / "new", features=features, image="png,max_side=100")
    assert drawn.assert_on_their_pixels(drawn.train(tmp_path / "new")) == 2
    with pytest.raises(dsio.BadSampleError, match="resized or turned without its annotations"):
        dsio.convert(tmp_path / "stale", tmp_path / "refused", features=features)

    other = [drawn.card(format="JPEG")]
    with pytest.raises(dsio.DsioError, match="Give it its type first"):
        dsio.convert(write(tmp_path / "yolo", drawn.yolo_files(other)), out, mode="append")
    dsio.convert(write(tmp_path / "coco", drawn.coco_files(other)), out, mode="append")
    released("assert len(dsio.load_from_disk('out')['train']) == 3")


@only("0.1.0")
def test_the_release_reads_and_edits_shards_that_have_a_row_index(released, out):
    rows = [{"n": n, "x": bytes([n]) * 10_000} for n in range(200)]
    dsio.save_to_disk({"train": rows}, out, shard_size="1MB")
    assert fragments_of(out)[0].index_sizes
    released("""
        rows = [{"n": n, "x": bytes([n]) * 10_000} for n in range(200)]
        assert list(dsio.load_from_disk("out")["train"]) == rows and dsio.verify("out").ok
        dsio.delete("out", where="n == 199")
    """)
    assert (list(dsio.load_from_disk(out)["train"]), dsio.verify(out).problems) == (rows[:-1], [])
