"""LeRobot exports, read as LeRobot reads them: with pandas, Hugging Face `datasets` and PyAV."""

import io
import json
import pickle

import av
import numpy as np
import pandas as pd
import pytest

import dsio
from tests.support.build import contents, jsonl, png, write
from tests.support.ffmpeg import depth_video
from tests.support.interrupt import is_killed_at
from tests.support.published import parquet

CAMERA, JOINTS, LENGTH = "observation.images.top", ["shoulder", "elbow"], 6
TASKS = ["lift", "drop", "push"]


def shade(episode, frame):
    return 20 + 36 * frame, 20 + 50 * episode, 128


def camera(episodes, fps, size):
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", fps, {"preset": "veryfast", "crf": "10"})
        stream.width, stream.height, stream.pix_fmt = *size, "yuv444p" if size[0] % 2 else "yuv420p"
        for episode in episodes:
            for frame in range(LENGTH):
                pixels = np.full((*size[::-1], 3), shade(episode, frame), np.uint8)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def recording(episodes=4, fps=10, joints=JOINTS, size=(48, 32), without=()):
    """Return a 3.0 set whose episodes share one video. A row's action and color say which frame it is."""
    rows = [
        {"action": [float(episode), float(frame)], "next.done": frame == LENGTH - 1, "timestamp": frame / fps}
        | {"frame_index": frame, "episode_index": episode, "index": episode * LENGTH + frame, "task_index": episode % 3}
        for episode in range(episodes)
        for frame in range(LENGTH)
    ]
    features = {"action": {"dtype": "float64", "shape": [2], "names": joints}, CAMERA: {"dtype": "video"}}
    spans = [
        {"episode_index": n, f"videos/{CAMERA}/from_timestamp": n * LENGTH / fps}
        | {f"videos/{CAMERA}/to_timestamp": (n + 1) * LENGTH / fps}
        for n in range(episodes)
    ]
    return {
        "meta/info.json": {"codebase_version": "v3.0", "fps": fps, "robot_type": "so101", "features": features},
        "meta/tasks.jsonl": jsonl([{"task_index": number, "task": task} for number, task in enumerate(TASKS)]),
        "meta/episodes/chunk-000/file-000.parquet": parquet(spans),
        "data/chunk-000/file-000.parquet": parquet(
            [{k: v for k, v in row.items() if k not in without} for row in rows]
        ),
        f"videos/{CAMERA}/chunk-000/file-000.mp4": camera(range(episodes), fps, size),
    }


def table_in(folder):
    return pd.concat(map(pd.read_parquet, sorted(folder.glob("*/*.parquet"))), ignore_index=True)


class Exported:
    """Reads an export, and asserts that its numbers, times, pictures and statistics agree with each other."""

    def __init__(self, folder):
        self.info, self.stats = (json.loads((folder / f"meta/{name}.json").read_text()) for name in ("info", "stats"))
        self.rows, self.episodes = table_in(folder / "data"), table_in(folder / "meta/episodes")
        self.tasks = list(pd.read_parquet(folder / "meta/tasks.parquet").index)
        self.actions = np.stack(self.rows[next(iter(self.info["features"]))])
        assert list(self.rows["index"]) == list(range(self.info["total_frames"]))
        assert list(self.episodes["episode_index"]) == list(range(self.info["total_episodes"]))
        assert sorted(set(self.rows["task_index"])) == list(range(self.info["total_tasks"]))
        assert [self.tasks[number] for number in self.rows["task_index"]] == [
            TASKS[int(episode) % 3] for episode in self.actions[:, 0]
        ]
        videos = {path: self._decoded(path) for path in folder.glob("videos/*/*/*.mp4")}
        assert sum(map(len, videos.values())) == len(self.rows)  # so no deleted frame is left
        pixels = np.concatenate([self._pixels(folder, videos, episode) for episode in self.episodes.to_dict("records")])
        assert list(pixels.shape[1:]) == self.info["features"][CAMERA]["shape"]
        np.testing.assert_allclose(pixels.mean(axis=(1, 2)), [shade(*action) for action in self.actions], atol=9)
        np.testing.assert_allclose(np.ravel(self.stats[CAMERA]["mean"]), pixels.mean(axis=(0, 1, 2)) / 255, atol=0.02)
        self._assert_statistics(self.stats[next(iter(self.info["features"]))], self.actions)

    @staticmethod
    def _decoded(path):
        with av.open(path) as video:
            return {round(frame.time, 4): frame.to_ndarray(format="rgb24") for frame in video.decode()}

    @staticmethod
    def _assert_statistics(found, values):
        wanted = {"min": values.min(0), "max": values.max(0), "mean": values.mean(0), "std": values.std(0)}
        for name, numbers in (wanted | {"q10": np.quantile(values, 0.1, axis=0), "count": [len(values)]}).items():
            np.testing.assert_allclose(found[name], numbers, atol=1e-9)

    def _pixels(self, folder, videos, episode):
        own = slice(episode["dataset_from_index"], episode["dataset_to_index"])
        rows, place = self.rows[own], {key: episode[f"videos/{CAMERA}/{key}"] for key in ("chunk_index", "file_index")}
        assert (set(rows["episode_index"]), list(rows["frame_index"])) == (
            {episode["episode_index"]},
            list(range(episode["length"])),
        )
        np.testing.assert_allclose(rows["timestamp"], rows["frame_index"] / self.info["fps"], atol=1e-6)
        prefix = f"stats/{next(iter(self.info['features']))}/"
        self._assert_statistics({key.removeprefix(prefix): value for key, value in episode.items()}, self.actions[own])
        frames = videos[folder / self.info["video_path"].format(video_key=CAMERA, **place)]
        return [frames[round(episode[f"videos/{CAMERA}/from_timestamp"] + time, 4)] for time in rows["timestamp"]]


@pytest.fixture
def stored(tmp_path):
    def convert(name="set", options=None, **recorded):
        dsio.convert(write(tmp_path / f"{name}-raw", recording(**recorded)), tmp_path / name, **options or {})
        return tmp_path / name

    return convert


def export(path, out, **options):
    report = dsio.export(path, out, format="lerobot", **options)
    return Exported(out), " ".join(report.warnings)


def test_names_rate_and_tasks_survive_edits_and_an_append(stored, tmp_path, out, hf):
    path = stored(options={"rename": {"action": "motion"}})
    dsio.delete(path, where="episode_index == 0 or episode_index == 3")
    dsio.convert(write(tmp_path / "more", recording(2, without=["next.done"])), path, mode="append")
    dsio.update(path, map=lambda row: {"next.done": row["frame_index"] == LENGTH - 1})
    dsio.compact(path)
    found, warnings = export(path, out, shard_size=2500)
    assert (found.info["fps"], found.info["robot_type"], warnings) == (10, "so101", "")
    assert found.info["features"]["motion"] == {"dtype": "float64", "shape": [2], "names": JOINTS}
    assert (found.actions[::LENGTH, 0].tolist(), found.tasks) == ([1, 2, 0, 1], TASKS)
    files = sorted(map(str, out.glob("data/*/*")))
    assert (len(files) > 1, hf.Dataset.from_parquet(files).features["motion"].length) == (True, 2)
    dsio.convert(out, tmp_path / "back")
    before, after = (dsio.load_from_disk(folder)["train"] for folder in (path, tmp_path / "back"))
    assert (after["task"], after.source_metadata) == (before["task"], before.source_metadata)


@pytest.mark.parametrize("without", [[], ["frame_index"], ["timestamp"]], ids=str)
@pytest.mark.parametrize(
    ("where", "lengths", "fps", "warning"),
    [
        ("index != 2 and index != 6", [2, 3, 5], 10, "missing in 1 place"),
        ("index in (0, 2, 4, 6, 8, 10)", [3, 3], 5, "one in 2 frames"),
    ],
)
def test_missing_frames_start_a_new_episode_or_lower_the_rate(stored, out, without, where, lengths, fps, warning):
    found, warnings = export(stored(options={"filters": where}, episodes=2, without=without), out)
    assert (list(found.episodes["length"]), found.info["fps"], warning in warnings) == (lengths, fps, True)


def test_a_holdout_becomes_ranges_of_episodes(stored, out, tmp_path):
    path = stored(options={"holdout": "validation=50%", "shuffle": 1})
    found, warnings = export(path, out)
    for name, rows in dsio.load_from_disk(path).items():
        first, stop = map(int, found.info["splits"][name].split(":"))
        assert found.actions[first * LENGTH : stop * LENGTH].tolist() == rows["action"]
    assert "loads all splits" in warnings
    assert list(export(path, tmp_path / "one", split="validation")[0].info["splits"]) == ["validation"]


def test_merged_sets_keep_their_episodes_apart(stored, tmp_path, out):
    paths = [stored("first", episodes=1), stored("second", episodes=2, joints=["motor_0", "motor_1"])]
    first, second = (dsio.load_from_disk(path)["train"] for path in paths)
    both = dsio.concatenate_datasets([first, second.select(range(2)), second.select(range(2, 2 * LENGTH))])
    assert (both["episode_index"][::LENGTH], both["index"]) == ([0, 1, 2], list(range(3 * LENGTH)))
    assert [row["index"] for row in pickle.loads(pickle.dumps(both)).__getitems__([LENGTH, 0])] == [LENGTH, 0]
    assert both.windows({"action": [0, 1]}, group="episode_index")[LENGTH - 1]["action_is_pad"].tolist() == [0, 1]
    assert dsio.concatenate_datasets([second, second])["index"] == second["index"] * 2
    orders = [dsio.concatenate_datasets(parts) for parts in ([first, second], [second, first])]
    assert dsio.concatenate_datasets(orders)["episode_index"][::LENGTH] == list(range(6))
    dsio.save_to_disk(both, tmp_path / "both")
    found, warnings = export(tmp_path / "both", out)
    assert (list(found.episodes["length"]), found.info["features"]["action"]["names"]) == ([LENGTH] * 3, None)
    assert "name the elements of 'action' differently" in warnings


@pytest.mark.parametrize(
    ("size", "options", "shape"),
    [
        ((48, 32), {"video": "h264,max_side=24,crf=10"}, [16, 24, 3]),
        ((48, 32), {"video": "h264,crf=10", "media": "embed", "format": "parquet"}, [32, 48, 3]),
        ((33, 21), {}, [21, 33, 3]),
    ],
)
def test_the_shape_of_a_camera_is_that_of_its_frames(stored, out, size, options, shape):
    found, _ = export(stored(options=options, episodes=2, size=size), out)
    assert found.info["features"][CAMERA]["shape"] == shape


@pytest.mark.parametrize(
    ("second", "options", "words"),
    [
        ({"fps": 20}, {}, "from 10 to 20 frames per second"),
        ({"fps": 20, "without": ["frame_index"]}, {}, "from 10 to 20 frames per second"),
        ({"joints": JOINTS[::-1]}, {}, "'shoulder' at different positions of 'action'"),
        ({"size": (32, 32)}, {}, rf"row 1[23] .*'{CAMERA}'.* shape \[32, 32, 3\]"),
        ({"without": ["next.done"]}, {}, "'next.done', the value is null"),
        ({}, {"shuffle": 0, "keep_together": "index"}, "out of order"),
        ({}, {"columns": ["episode_index", "timestamp", "task_index"]}, "task_index without their texts"),
        ({}, {"columns": ["action"]}, "no column episode_index"),
        ({}, {"rename": {CAMERA: "../../cam"}}, "cannot name a feature"),
    ],
)
def test_what_lerobot_cannot_store_is_refused_before_anything_changes(stored, tmp_path, out, second, options, words):
    first = stored("first", episodes=2)
    dsio.export(first, out, format="lerobot")
    dsio.convert([first, stored("second", episodes=1, **second)], tmp_path / "both", **options)
    with pytest.raises(dsio.DsioError, match=words):
        dsio.export(tmp_path / "both", out, format="lerobot", overwrite=True)
    assert Exported(out).info["total_episodes"] == 2


def test_an_append_of_a_stored_set_does_not_merge_its_episodes_with_others(stored, out):
    first, second = stored("first", episodes=2), stored("second", episodes=1)
    dsio.convert(first, out)
    with pytest.raises(dsio.DsioError, match="has an episode 0 already"):
        dsio.convert(second, out, mode="append")
    with pytest.raises(dsio.DsioError, match="has an episode 0 already"):
        dsio.load_from_disk(second).save_to_disk(out, mode="append")
    dsio.convert([first, second], out, mode="append")
    assert dsio.load_from_disk(out)["train"]["episode_index"][::LENGTH] == [0, 1, 2]


def test_an_episode_may_be_appended_in_pieces(stored, out):
    data = dsio.load_from_disk(stored(episodes=1))["train"]
    data.select([0, 2]).save_to_disk(out)
    data.select([1, 3]).save_to_disk(out, mode="append", split="test")
    assert [rows["frame_index"] for rows in dsio.load_from_disk(out).values()] == [[0, 2], [1, 3]]


def test_tables_that_only_have_lerobots_column_names_are_concatenated_as_they_are(tmp_path):
    for name in "ab":
        dsio.save_to_disk([{"episode_index": "one", "index": 0, "frame_index": 0, "task_index": 0}], tmp_path / name)
    assert dsio.concatenate_datasets(dsio.load_from_disk(tmp_path / name) for name in "ab")["index"] == [0, 0]


def test_a_merge_of_stored_sets_continues_their_numbers(stored, out):
    first, second = stored("first", episodes=1), stored("second", episodes=2)

    def numbers():
        dsio.convert([first, second], out)
        table = dsio.load_from_disk(out)["train"].to_arrow()
        assert len(table["index"].unique()) == len(table)
        return sorted(table["episode_index"].unique().to_pylist())

    assert numbers() == [0, 1, 2]
    dsio.convert(stored("third", episodes=3).with_name("third-raw"), first, mode="append")
    assert numbers() == list(range(len(set(dsio.load_from_disk(first)["train"]["episode_index"])) + 2))


def test_rows_from_python_with_pictures_arrays_and_text(source, out, hf):
    rows = [
        {"episode_index": 7, "timestamp": 3 + n / 25, "wrist": png(n), "touch": np.full((2, 3), n, "int16")}
        | {"gripper": [n / 2], "note": "ok", "about": {"day": 1}}
        for n in range(4)
    ]
    dsio.save_to_disk(rows, source, features={"wrist": dsio.Image()})
    warnings = " ".join(dsio.export(source, out, format="lerobot").warnings)
    assert ("no type for 'about'" in warnings, "empty task" in warnings) == (True, True)
    info, stats = (json.loads((out / f"meta/{name}.json").read_text()) for name in ("info", "stats"))
    shapes = {name: info["features"][name]["shape"] for name in ("wrist", "touch", "gripper", "note")}
    assert (info["fps"], shapes) == (25, {"wrist": [8, 8, 3], "touch": [2, 3], "gripper": [1], "note": [1]})
    read = hf.Dataset.from_parquet(str(out / "data/chunk-000/file-000.parquet"))
    assert (read[3]["touch"], read[3]["gripper"], read[3]["episode_index"]) == ([[3] * 3] * 2, 1.5, 0)
    pixels = np.stack([np.asarray(row["wrist"]) for row in read]) / 255
    np.testing.assert_allclose(stats["wrist"]["std"], pixels.std(axis=(0, 1, 2))[:, None, None])
    assert stats["touch"]["mean"] == [[1.5] * 3] * 2


def test_the_task_numbers_of_groot_are_renumbered_or_left_out(source, out):
    rows = [
        {"episode_index": n // 2, "timestamp": n % 2 / 10, "task": task, "task_index": number}
        | {"annotation.task": number, "annotation.validity": 1, "annotation.score": 0.5}
        for n, (task, number) in enumerate([("lift", 0)] * 2 + [("push", 3)] * 2)
    ]
    dsio.save_to_disk(rows, source)
    (warning,) = dsio.export(source, out, format="lerobot").warnings
    found, tasks = table_in(out / "data"), pd.read_parquet(out / "meta/tasks.parquet").index
    assert list(tasks[found["annotation.task"]]) == [row["task"] for row in rows]
    assert [name for name in found if name.startswith("annotation.")] == ["annotation.task", "annotation.score"]
    assert "leaves out 'annotation.validity'" in warning


def test_a_video_of_masks_keeps_its_exact_pixels(stored, out, tmp_path):
    path = stored(options={"rename": {CAMERA: "mask"}}, episodes=1)
    dsio.export(path, out, format="lerobot")
    assert dsio.convert(out, tmp_path / "back").warnings == []
    before, after = (dsio.load_from_disk(folder)["train"]["mask"] for folder in (path, tmp_path / "back"))
    assert np.array_equal([next(video)["data"] for video in before], [next(video)["data"] for video in after])


def test_a_depth_camera_keeps_its_codes_and_their_meaning(convert, ffmpeg, out):
    path, codes = depth_video(ffmpeg)
    settings = {"video.depth_min": 0.5, "video.depth_max": 4.595, "video.shift": 0.0, "video.use_log": False}
    features = {"z": {"dtype": "video", "info": {"is_depth_map": True} | settings}}
    files = {
        "meta/info.json": {"codebase_version": "v2.1", "fps": 10, "features": features},
        "data/chunk-000/episode_000000.parquet": parquet([{"timestamp": n / 10, "episode_index": 0} for n in range(5)]),
        "videos/chunk-000/z/episode_000000.mp4": path.read_bytes(),
    }
    dsio.export(convert(files).out, out, format="lerobot")
    with av.open(out / "videos/z/chunk-000/file-000.mp4") as video:
        assert np.array_equal([frame.to_ndarray(format="gray12le") for frame in video.decode()], codes)
    info, stats = (json.loads((out / f"meta/{name}.json").read_text()) for name in ("info", "stats"))
    assert settings.items() <= info["features"]["z"]["info"].items()
    assert stats["z"]["mean"] == [[[pytest.approx(500 + np.mean(codes), rel=0.05)]]]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_killed_export_resumes_to_the_same_bytes(stored, tmp_path, out):
    path, options = stored(episodes=3), {"format": "lerobot", "shard_size": 1500, "workers": 1}
    dsio.export(path, whole := tmp_path / "whole", **options)
    reused = []
    for moment in range(30, 1000, 50):
        target = tmp_path / str(moment)
        if not is_killed_at(moment, lambda target=target: dsio.export(path, target, **options)):
            break
        reused.append(dsio.export(path, target, **options).units["reused"])
        assert contents(target) == contents(whole)
    assert max(reused) > 0
