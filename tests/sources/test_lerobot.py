"""LeRobot sets: their cameras, the ways in which real ones deviate, and several sets in one dataset."""

import numpy as np
import pytest

import dsio
from dsio.media.encoded import StoredMedia
from tests.support import published
from tests.support.build import jsonl, video, write
from tests.support.ffmpeg import depth_video
from tests.support.published import parquet


def decoded(result):
    return dsio.load_from_disk(result.out)["train"]


def frames_of(data):
    return [frame["data"] for frame in dsio.VideoReader(StoredMedia(dsio.Video(), data, None))]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_lerobot_camera_runs_from_the_rows_frame_to_its_episodes_end(convert, version):
    rows = decoded(convert(published.lerobot(version).files))
    expected = frames_of(video(0, 20)) if version == "v3.0" else frames_of(video(0)) + frames_of(video(1))
    for number in (0, 3, 9, 10, 17):
        found = [frame["data"] for frame in rows[number]["top.cam"]]
        assert np.array_equal(found, expected[number : number // 10 * 10 + 10])


def test_lerobot_deviations(convert):
    cameras = {name: {"dtype": "video"} for name in ("top.cam", "declared")}
    files = published.lerobot(
        features=cameras, splits={"train": "0:1", "val": "1:50"}, video_path="{video_key.__class__}"
    ).files
    late = [{"timestamp": time, "episode_index": 0.0, "task_index": 0.0} for time in (0.14, 1.0, 1.5)]
    del files["videos/chunk-000/top.cam/episode_000001.mp4"]
    result = convert(files | {"data/chunk-000/episode_000000.parquet": parquet(late)}, kind="lerobot")
    first, last, none = decoded(result)["top.cam"]
    assert np.array_equal([next(first)["data"], next(last)["data"]], frames_of(video(0))[1::8])
    assert (none, result.column("top.cam", "val"), result.features["episode_index"]) == (
        None,
        [None] * 10,
        dsio.Value("int64"),
    )
    assert all(
        map(
            result.warned, ["'declared' is declared and has no files", "no video for 1 episode", "ends before its rows"]
        )
    )


def without(files, words):
    return {name: data for name, data in files.items() if words not in name}


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (published.lerobot(total_episodes=3).files, "counts 3 episodes"),
        (without(published.lerobot().files, "000001.mp4"), "no video for 1 episode"),
        (without(published.lerobot("v3.0").files, ".mp4"), "is declared and has no files"),
        (published.lerobot(splits={"train": "0:1", "test": "5:6"}).files, "1 episode in no split"),
        (published.lerobot().files | {"meta/episodes.jsonl": jsonl([{"episode_index": 7}])}, "such as 7"),
        (published.lerobot().files | {"videos/chunk-000/top.cam/episode_000001.mp4": video(1, 5)}, "no frame"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_set_that_is_not_whole_needs_its_kind(convert, files, words):
    with pytest.raises(dsio.DsioError, match=f"{words}.*--kind lerobot"):
        convert(files)
    assert convert(files, kind="lerobot").data.num_rows == {"train": 20}


@pytest.mark.parametrize("options", [{}, {"video": "h264"}, {"video": "h264", "media": "embed"}], ids=str)
def test_a_depth_camera_keeps_its_12_bits_and_says_what_they_mean(convert, ffmpeg, options):
    path, codes = depth_video(ffmpeg)
    settings = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
    info = {"is_depth_map": True} | {f"video.{name}": value for name, value in settings.items()}
    files = {
        "meta/info.json": {"codebase_version": "v2.1", "fps": 10, "features": {"z": {"dtype": "video", "info": info}}},
        "data/chunk-000/episode_000000.parquet": parquet([{"timestamp": n / 10, "episode_index": 0} for n in range(5)]),
        "videos/chunk-000/z/episode_000000.mp4": path.read_bytes(),
    }
    rows = decoded(convert(files, **options))
    assert np.array_equal([next(row["z"])["data"][0] for row in rows], codes)
    assert rows[4]["z_quantization"] == settings


def recording(day, tasks, episodes=None):
    """Return the files of a set with two frames in each episode. Episode n has task n, counted round the list."""
    episodes = episodes or len(tasks)
    info = {"codebase_version": "v2.1", "fps": 10, "features": {"cam": {"dtype": "video"}}, "total_episodes": episodes}
    listed = [{"task_index": number, "task": task} for number, task in enumerate(tasks)]
    files = {"meta/info.json": info, "meta/tasks.jsonl": jsonl(listed)}
    for n in range(episodes):
        common = {"day": day, "episode_index": n, "task_index": n % len(tasks)}
        rows = [common | {"frame_index": frame, "index": 2 * n + frame} for frame in (0, 1)]
        files[f"data/chunk-000/episode_{n:06d}.parquet"] = parquet(rows)
        files[f"videos/chunk-000/cam/episode_{n:06d}.mp4"] = video(0, 2)
    return files


def grow(folder, files):
    """Write the new files and all of meta/, as LeRobot does when a recording is resumed."""
    write(folder, {name: data for name, data in files.items() if "meta" in name or not (folder / name).exists()})


def assert_numbered(out, task_numbers, tasks=None):
    """Assert that episodes and frames count up from 0, and that the episodes have these tasks."""
    rows = dsio.load_from_disk(out, decode=False)["train"]
    assert rows["index"] == list(range(2 * len(task_numbers)))
    assert rows["episode_index"] == [index // 2 for index in rows["index"]]
    assert rows["task_index"][::2] == task_numbers
    assert tasks is None or rows["task"][::2] == tasks


class TestSeveralSets:
    @pytest.fixture
    def days(self, tmp_path):
        tasks = [["lift", "drop"], ["push", "lift"], ["drop"]]
        return [write(tmp_path / "days" / str(day), recording(day, tasks[day])) for day in range(3)]

    @pytest.mark.parametrize("format", ["arrow", "parquet"])
    def test_an_appended_set_continues_the_numbers(self, days, out, format):
        dsio.convert(days[0], out, format=format)
        for day in (days[1], days[2], days[1]):
            dsio.convert(day, out, mode="append")
        assert_numbered(out, [0, 1, 2, 0, 1], ["lift", "drop", "push", "lift", "drop"])
        assert all(next(row["cam"]) for row in dsio.load_from_disk(out)["train"])

    def test_sets_in_one_source_continue_them_too(self, days, out):
        dsio.convert(days[0].parent, out)
        assert_numbered(out, [0, 1, 2, 0, 1], ["lift", "drop", "push", "lift", "drop"])

    def test_renamed_columns_are_continued(self, days, out):
        dsio.convert(days[0], out, rename={"episode_index": "episode"})
        dsio.convert(days[1], out, mode="append")
        assert dsio.load_from_disk(out)["train"]["episode"][::2] == [0, 1, 2, 3]

    def test_a_set_that_has_grown_gives_its_new_episodes(self, days, out):
        dsio.convert(days[0], out)
        grow(days[0], recording(0, ["lift", "drop", "push"]))
        dsio.convert(days[0], out, mode="append")
        assert_numbered(out, [0, 1, 2], ["lift", "drop", "push"])

    def test_a_data_file_that_has_grown_gives_its_new_episodes(self, source, out):
        info = {"codebase_version": "v3.0", "fps": 10, "features": {}}
        for count, mode in ((4, "create"), (6, "append")):
            rows = [{"episode_index": n // 2, "index": n, "task_index": 0} for n in range(count)]
            write(source, {"meta/info.json": info, "data/chunk-000/file-000.parquet": parquet(rows)})
            dsio.convert(source, out, mode=mode)
        assert_numbered(out, [0, 0, 0])

    def test_appended_episodes_stay_whole_and_apart_in_every_split(self, tmp_path, out):
        for day, options in enumerate([{"holdout": "validation=50%", "shuffle": 0}, {"mode": "append"}]):
            dsio.convert(write(tmp_path / str(day), recording(day, ["lift"], episodes=6)), out, **options)
        splits = [rows["episode_index"] for rows in dsio.load_from_disk(out, decode=False).values()]
        assert sorted(episode for episodes in splits for episode in set(episodes)) == list(range(12))
        assert all(episodes and episodes[::2] == episodes[1::2] for episodes in splits)

    def test_a_rerun_does_not_take_the_numbers_of_a_later_set(self, days, out):
        dsio.convert(days[0], out)
        dsio.convert(days[1], out, mode="append")
        dsio.convert(days[0], out)
        assert_numbered(out, [0, 1, 2, 0])
        grow(days[0], recording(0, ["lift", "drop"], episodes=3))
        with pytest.raises(dsio.DsioError, match=r"new episode 2.*--append"):
            dsio.convert(days[0], out)
        dsio.convert(days[0], out, mode="append")
        assert_numbered(out, [0, 1, 2, 0, 0], ["lift", "drop", "push", "lift", "lift"])

    def test_tasks_are_not_guessed_where_the_dataset_lacks_their_texts(self, days, out):
        options = {"columns": ["episode_index", "index", "task_index"]}
        dsio.convert(days[0], out, **options)
        with pytest.raises(dsio.DsioError, match=r"lack the column task.*--kind lerobot"):
            dsio.convert(days[1], out, mode="append", **options)
        dsio.convert(days[1], out, mode="append", kind="lerobot", **options)
        assert_numbered(out, [0, 1, 2, 3])
