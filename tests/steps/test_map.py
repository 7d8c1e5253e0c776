"""Maps that give several rows, take batches, or are classes."""

import json
import os
import subprocess
import sys
import threading
import time
from functools import partial

import numpy as np
import pytest

import dsio
from dsio.api.converting import run_conversion
from dsio.options import Options
from dsio.runtime.progress import Progress
from tests.support.build import (
    ROOT,
    UNIT,
    classes,
    jpeg,
    numbered_tars,
    png,
    rejected_keys,
    run,
    samples,
    tar,
    video,
    write,
)
from tests.support.proxy import proxied

TEN = {"0.tar": tar(samples(range(10)))}


@pytest.mark.parametrize("as_given", [list, iter, tuple])
def test_one_row_becomes_none_or_many(convert, as_given):
    result = convert(TEN, map=lambda row: as_given([{"cls": row["cls"], "k": k} for k in range(row["cls"] % 4)]))
    assert result.rows == [{"cls": n, "k": k} for n in range(10) for k in range(n % 4)]
    assert [result.report.samples[name] for name in ("read", "added", "filtered", "written")] == [10, 6, 3, 13]


def test_a_generator_may_reuse_its_row_and_gives_all_of_its_rows_or_none(convert):
    def count(row):
        row["pixels"] = np.zeros(2, np.uint8)
        for k in range(3):
            row["pixels"][:] = row["k"] = k
            yield row
            if (row["cls"], k) == (4, 1):
                raise ValueError("halfway")

    result = convert(TEN, map=count, max_rejected=1)
    assert [(row["cls"], row["k"], row["pixels"][2]) for row in result.rows] == [
        (n, k, [k, k]) for n in range(10) if n != 4 for k in range(3)
    ]
    assert rejected_keys(result.out) == ["00004"]


def test_a_video_becomes_clips(convert):
    def clips(row):
        frames = np.stack([frame["data"] for frame in row["video"]])
        for first in range(0, len(frames), 10):
            yield {"clip": {"frames": frames[first : first + 10], "fps": 10}, "first": first}

    result = convert({"a.mp4": video(1, 30)}, map=clips, video="h264")
    rows = dsio.load_from_disk(result.out)["train"]
    assert [(row["first"], len(list(row["clip"]))) for row in rows] == [(0, 10), (10, 10), (20, 10)]


def test_batches_are_full_across_the_sources_own(convert):
    sizes = []

    def double(batch):
        sizes.append(len(batch["cls"]))
        return {"twice": np.array(batch["cls"], np.int16) * 2, "width": [image.width for image in batch["png"]]}

    result = convert({"0.tar": tar(samples(range(50), side=300))}, map=double, batch_size=16)
    assert (sizes, result.rows) == ([16, 16, 16, 2], [{"twice": 2 * n, "width": 300} for n in range(50)])


@pytest.mark.parametrize("times", [0, 0.5, 2])
def test_a_batch_may_change_its_length(convert, times):
    result = convert(TEN, map=lambda batch: {"cls": (batch["cls"] * 2)[: int(4 * times)]}, batch_size=4)
    assert len(result.rows) == {0: 0, 0.5: 6, 2: 20}[times]


def test_the_bad_rows_of_a_batch_are_found(convert):
    def invert(batch):
        numbers = batch.pop("cls")
        return {"cls": numbers, "inverse": [1 / ((n - 2) * (n - 7)) for n in numbers]}

    result = convert(TEN, map=invert, batch_size=8, max_rejected=2)
    assert list(result.column("cls")) == [0, 1, 3, 4, 5, 6, 8, 9]
    assert rejected_keys(result.out) == ["00002", "00007"]


def test_a_batch_that_fails_is_not_tried_again_with_what_the_map_changed(convert):
    def darken(batch):
        for pixels in batch["pixels"]:
            pixels[0] += 1
        assert 3 not in batch["n"]
        return batch

    rows = "".join(json.dumps({"n": n, "pixels": [0]}) + "\n" for n in range(8))
    result = convert({"rows.jsonl": rows}, map=darken, batch_size=8, max_rejected=1)
    assert list(result.column("pixels")) == [[1]] * 7


def test_a_batch_map_must_return_lists(convert):
    with pytest.raises(dsio.DsioError, match="must return a dict of lists"):
        convert(TEN, map=lambda batch: {"count": len(batch["cls"])}, batch_size=4)


def test_a_class_is_made_once_a_worker(source, out):
    made = []

    class Add:
        def __init__(self):
            made.append(self)

        def __call__(self, row):
            return {"cls": row["cls"] + 100}

    dsio.convert(numbered_tars(source, 6), out, map=Add, shard_size=UNIT, workers=1, engine="local")
    assert (len(made), classes(out)) == (1, list(range(100, 130)))


def test_a_class_that_cannot_be_made_is_no_bad_sample(convert):
    class Broken:
        def __init__(self):
            raise FileNotFoundError("weights.pt")

    with pytest.raises(dsio.DsioError, match=r"(?s)class cannot be made.*weights\.pt"):
        convert(TEN, map=Broken, max_rejected="100%")


def test_a_class_takes_arguments_by_partial(convert):
    class Add:
        def __init__(self, amount):
            self.amount = amount

        def __call__(self, row):
            return {"cls": row["cls"] + self.amount}

    assert list(convert(TEN, map=partial(Add, 5)).column("cls")) == list(range(5, 15))


def test_an_edited_class_is_another_job_and_may_print(source, out, tmp_path):
    code = "class Map:\n    def __call__(self, row):\n        print(row['cls'])\n        return {'n': %d}\n"
    command = ["convert", numbered_tars(source, 1), out, "--map", "mine:Map", "--json"]
    assert json.loads(run(*command, cwd=write(tmp_path, {"mine.py": code % 1})).stdout)["samples"]["written"] == 5
    assert run(*command, cwd=tmp_path).returncode == 0
    assert "another job" in run(*command, cwd=write(tmp_path, {"mine.py": code % 22})).stderr


def test_a_map_that_works_only_on_small_batches_is_warned_of(convert):
    result = convert(TEN, map=lambda batch: {"cls": batch["cls"], "one": [1]}, batch_size=4)
    assert (len(result.rows), result.warned("its lists differ in length")) == (10, True)


def test_rows_that_lose_their_samples_are_not_held_out_by_them(convert):
    options = {"map": lambda batch: {"cls": batch["cls"] * 2}, "batch_size": 4, "holdout": "test=50%"}
    with pytest.raises(dsio.DsioError, match="--holdout-by"):
        convert(TEN, **options)
    data = convert(TEN, holdout_by="cls", **options).data
    assert set(data["train"]["cls"]).isdisjoint(data["test"]["cls"])


def test_a_call_that_takes_too_long_is_a_bad_sample(convert):
    ended = threading.Event()
    result = convert(TEN, map=lambda row: row if row["cls"] != 3 else ended.wait(), map_timeout=1, max_rejected=1)
    ended.set()
    assert rejected_keys(result.out) == ["00003"]


def test_each_file_of_a_store_is_fetched_once(s3, source, out):
    s3.upload(write(source, {f"{n}.png": png(n) for n in range(20)}), url := f"{s3.bucket()}/photos")
    with proxied(s3) as proxy:
        dsio.convert(url, out, map=lambda row: row, probe=True, check_media=True, source_options=proxy.options)
    asked = [path.partition("?")[0] for _, path, _ in proxy.requests if ".png" in path]
    assert len(asked) == len(set(asked)) == 20


def test_lossless_growth_is_warned_of_and_a_flag_ends_it(convert):
    def resize(row):
        return {"image": row["image"].resize((190, 140))}

    files = {f"{n}.jpg": jpeg(n) for n in range(10)}
    assert convert(files, map=resize).warned("give --image jpeg")
    result = convert(files, map=resize, image="jpeg,quality=80")
    assert (result.report.warnings, {row["image"][:2] for row in result.rows}) == ([], {b"\xff\xd8"})


@pytest.mark.parametrize("in_tars", [False, True])
@pytest.mark.parametrize("options", [{"image": "jpeg,max_side=64"}, {"image": "png"}, {"map": lambda row: [row, row]}])
def test_a_dry_run_predicts_the_size_after_the_steps(source, out, in_tars, options):
    files = {f"{n}.jpg": jpeg(n) for n in range(60)}
    write(source, {"0.tar": tar(files)} if in_tars else files)
    expected = dsio.convert(source, out, dry_run=True, media="embed", **options).plan["expected_bytes"]
    assert expected == pytest.approx(dsio.convert(source, out, media="embed", **options).splits["train"]["bytes"], 0.2)


@pytest.mark.parametrize("in_tars", [False, True])
def test_progress_follows_the_rows_that_are_done(source, out, in_tars):
    mapped, shown = [], []

    class Watching(Progress):
        def update(self, done, fraction):
            shown.append((len(mapped) / 40, fraction))

    def slow(row):
        time.sleep(0.03)
        mapped.append(row)
        return row

    files = {f"{n}.png": png(n, 64) for n in range(40)}
    write(source, {"0.tar": tar(files)} if in_tars else files)
    run_conversion(source, out, Options.parse({"map": slow, "media": "embed"}), Watching())
    assert len(shown) > 2
    assert max(abs(done - fraction) for done, fraction in shown) < 0.2


MODEL = """
import os, pathlib, ray, torch

class Embed:
    def __init__(self):
        torch.manual_seed(0)
        self.model = torch.nn.Linear(1, 4)
        with open(os.environ["SET_UPS"], "a") as log:
            print(os.getpid(), file=log)

    def __call__(self, batch):
        with torch.no_grad():
            embedding = self.model(torch.tensor(batch["cls"], dtype=torch.float32)[:, None])
        about = {"pid": os.getpid(), "gpus": os.environ["CUDA_VISIBLE_DEVICES"], "batch": len(embedding)}
        return {"cls": batch["cls"], "embedding": embedding, "about": [about] * len(embedding)}
"""
DRIVER = """
import sys, ray, dsio
from contextlib import ExitStack
from functools import partial
from dsio.runtime.engines import ray_session

ray.init = partial(ray.init, num_gpus=2)  # made up: Ray only counts them
with ExitStack() as stack:
    ray_session.connect(stack, None, 2)
    dsio.convert(*sys.argv[1:], map="model:Embed", batch_size=4, gpus=1, shard_size=30_000)
    try:
        dsio.convert(*sys.argv[1:], map="model:Embed", gpus=3, mode="overwrite")
    except dsio.DsioError as error:
        print(error)
"""


def test_a_model_runs_on_actors_with_their_own_gpus(source, out, tmp_path):
    torch = pytest.importorskip("torch")
    write(tmp_path, {"model.py": MODEL})
    environment = os.environ | {"SET_UPS": str(tmp_path / "set-ups"), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", DRIVER, numbered_tars(source, 12), out]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "no node has the 1 CPUs and 3 GPUs" in result.stdout, result.stderr
    data = dsio.load_from_disk(out)
    torch.manual_seed(0)
    expected = torch.nn.Linear(1, 4)(torch.arange(60.0)[:, None]).detach().numpy()
    np.testing.assert_allclose(np.stack(data["train"]["embedding"]), expected, rtol=1e-5)
    about = data["train"]["about"]
    gpus_by_pid = {(str(it["pid"]), it["gpus"]) for it in about}
    assert sorted(gpus for _, gpus in gpus_by_pid) == ["0", "1"]
    assert sorted((tmp_path / "set-ups").read_text().split()) == sorted(pid for pid, _ in gpus_by_pid)
    assert {it["batch"] for it in about} == {4, 1}


def halved(objects):
    return [it | {"bbox": [side / 2 for side in it["bbox"]]} for it in objects]


@pytest.mark.parametrize("command", ["convert", "update", "update from a table"])
@pytest.mark.parametrize(
    "change",
    [
        halved,
        lambda objects: [it | {"is_checked": True} for it in objects],
        lambda objects: [{"category": it["category"], "score": it["score"]} for it in objects],
    ],
    ids=["a field widens", "a field is added", "a field is dropped"],
)
def test_the_other_fields_of_a_struct_keep_their_types(out, tmp_path, command, change):
    kept = {"category": dsio.ClassLabel(["cat", "dog"]), "score": dsio.Value("float32")}
    features = {"n": dsio.Value("int64"), "objects": dsio.List(kept | {"bbox": dsio.List(dsio.Value("int64"))})}
    rows = [{"n": n, "objects": [{"category": n % 2, "score": 0.5, "bbox": [n, 3]}] * n} for n in range(4)]
    expected = [row | {"objects": change(row["objects"])} for row in rows]

    def mapped(row):
        return row | {"objects": change(row["objects"])}

    dsio.save_to_disk({"train": rows}, tmp_path / "old" if command == "convert" else out, features=features)
    if command == "convert":
        dsio.convert(tmp_path / "old", out, map=mapped)
    elif command == "update":
        dsio.update(out, map=mapped)
    else:
        dsio.update(out, table=expected, on="n")
    data = dsio.load_from_disk(out)["train"]
    assert {name: data.features["objects"].feature[name] for name in kept} == kept
    assert list(data) == expected
