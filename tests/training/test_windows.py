"""Rows with their neighbours, and reading many frames."""

import gc
import io
import multiprocessing
import pickle
import tracemalloc

import av
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dsio
from dsio.media import video_times
from tests.support.build import png, video, write
from tests.support.ffmpeg import pictures, tones
from tests.support.published import lerobot


@given(
    st.lists(st.sampled_from([0, 1, None]), min_size=1, max_size=30),
    st.lists(st.integers(-6, 6), min_size=1, max_size=4),
    st.data(),
)
def test_a_stack_is_clamped_to_its_run_of_rows(groups, offsets, data):
    count = len(groups)
    table = {"g": groups, "n": range(count), "x": [[n, 0.5] for n in range(count)], "txt": list(map(str, range(count)))}
    windows = dsio.Dataset.from_dict(table).windows({"x": offsets, "txt": [0, 1]}, group="g")
    wanted = data.draw(st.lists(st.integers(0, count - 1), max_size=8))
    for n, row in zip(wanted * 2, [*windows.select(wanted), *(windows[n] for n in wanted)], strict=True):
        own = [k for k in range(count) if len(set(groups[min(k, n) : max(k, n) + 1])) == 1]
        assert (row["n"], row["txt"]) == (n, [str(n), str(min(n + 1, own[-1]))])
        assert row["x"].tolist() == [[min(max(n + it, own[0]), own[-1]), 0.5] for it in offsets]
        assert row["x_is_pad"].tolist() == [n + it not in own for it in offsets]


@pytest.mark.parametrize("group", [None, "g"])
def test_memory_follows_the_number_of_offsets_and_not_their_span(group):
    count, offsets = 300_000, [-40_000, 0, 40_000, 10**30]
    numbers, length = np.arange(count), 100_000 if group else count
    windows = dsio.Dataset.from_dict({"g": numbers // length % 2, "x": numbers}).windows({"x": offsets}, group=group)
    wanted = np.random.default_rng(0).integers(0, count, 200).tolist()
    tracemalloc.start()
    rows = list(windows.select(wanted))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24  # the numbers of 200 rows' spans alone would take 128 MB
    for n, row in zip(wanted, rows, strict=True):
        first = n // length * length
        assert row["x"].tolist() == [min(max(n + offset, first), first + length - 1) for offset in offsets]


def frames_of(path):
    with av.open(path) as container:
        return np.stack([frame.to_ndarray(format="rgb24").transpose(2, 0, 1) for frame in container.decode(video=0)])


@pytest.mark.parametrize(("version", "place"), [("v2.1", "disk"), ("v3.0", "disk"), ("v3.0", "store")])
def test_cameras_give_frames_in_a_loader(source, out, s3, version, place):
    import torch

    url = out if place == "disk" else f"{s3.bucket()}/out"
    dsio.convert(write(source, lerobot(version).files), url, storage_options=s3.options, media="copy")
    expected = np.concatenate([frames_of(str(path)) for path in sorted(source.rglob("*.mp4"))])
    train = dsio.load_from_disk(url, storage_options=s3.options)["train"]
    windows = train.windows({"top.cam": [-1, 0], "frame_index": [0, 1]}, group="episode_index")
    assert np.array_equal(
        pickle.loads(pickle.dumps(windows))[-1]["top.cam"], expected[18:]
    )  # so one is open at the fork
    rows = dsio.torch.IterableDataset(windows.filter("index != 7"), cache_dir=out.parent / "cache")
    (first, second) = torch.utils.data.DataLoader(rows, 10, num_workers=2)
    assert sorted([*first["index"].tolist(), *second["index"].tolist()]) == [n for n in range(20) if n != 7]
    for n, frames, is_pad in zip(first["index"].tolist(), first["top.cam"], first["top.cam_is_pad"], strict=True):
        assert np.array_equal(frames, expected[[n - 1 if n % 10 else n, n]])
        assert is_pad.tolist() == [n % 10 == 0, False]


def test_a_forked_worker_frees_no_decoder_of_its_parent(convert):
    """Freeing one waits for ever for its threads, which a forked process lacks."""
    reader = dsio.load_from_disk(convert({"a.mp4": video(0)}).out)["train"][0]["video"]
    next(reader)
    reader.close()
    garbage = [av.open(io.BytesIO(video(0)))]
    garbage[0].streams.video[0].codec_context.thread_count = 2
    next(garbage[0].decode(video=0))
    garbage.append(garbage)
    gc.collect()  # The cycle moves to the oldest generation, so that it is still there at the fork.
    del reader, garbage
    worker = multiprocessing.get_context("fork").Process(target=gc.collect)
    worker.start()
    worker.join(60)
    worker.kill()
    assert worker.exitcode == 0


def test_pictures_stack_as_frames_and_whole_videos_are_refused(convert):
    table = "file_name,clip_file_name\n0.png,a.mp4\n1.png,a.mp4\n"
    train = dsio.load_from_disk(
        convert({"metadata.csv": table, "a.mp4": video(0), "0.png": png(0), "1.png": png(1)}).out
    )
    train = train["train"]
    assert np.array_equal(train.windows({"image": [1]})[0]["image"][0].transpose(1, 2, 0), train[1]["image"])
    with pytest.raises(dsio.DsioError, match="--segment"):
        train.windows({"clip": [0, 1]})
    with pytest.raises(dsio.DsioError, match="whole numbers"):
        train.windows({"image": [-0.1, 0]})


def test_few_files_stay_open_and_a_changed_one_is_opened_again(convert):
    made = convert({f"{n:03d}.mp4": video(0, 2) for n in range(100)})
    train, before = dsio.load_from_disk(made.out)["train"], psutil.Process().num_fds()
    assert [next(row["video"])["pts"] for _ in range(2) for row in train] == [0] * 200
    assert 0 < sum(str(made.source) in file.path for file in psutil.Process().open_files()) <= 64
    assert psutil.Process().num_fds() <= before + 64
    write(made.source, {"099.mp4": video(0, 5)})
    assert len(train[99]["video"]) == 5


@pytest.mark.parametrize("extension", ["mp4", "mkv", "avi", "ts"])
def test_no_frame_of_a_group_is_decoded_twice(ffmpeg, monkeypatch, extension):
    path = ffmpeg.make(f"a.{extension}", f"{pictures(12, '25')} -c:v libx264 -g 150 -sc_threshold 0 -pix_fmt yuv420p")
    decoded, real = [], video_times.timed_frames
    monkeypatch.setattr(video_times, "timed_frames", lambda *a, **k: (decoded.append(1) or it for it in real(*a, **k)))
    reader = dsio.Dataset.from_dict({"video": [path]})[0]["video"]
    assert len(reader.frames_at(np.arange(8) * 0.75 + 0.04)) == 8
    assert len(decoded) <= 140


def test_frames_by_nearest_time_by_number_and_their_sound(ffmpeg):
    uneven = "-vf select='not(eq(mod(n\\,4)\\,1))' -fps_mode passthrough"
    path = ffmpeg.make("a.mp4", f"{pictures(2, '10')} {tones(2)} -c:v libx264 -pix_fmt yuv420p {uneven}")
    whole, part = dsio.Dataset.from_dict({"v": [str(path), f"{path}#t=0.4,1.2"]}, {"v": dsio.Video()})["v"]
    expected = frames_of(str(path))
    assert (len(whole), len(part), bool(whole)) == (15, 6, True)
    assert np.array_equal(whole.frames([9, 0, -1]), expected[[9, 0, -1]])
    assert np.array_equal(part.frames([0, -1]), expected[[3, 8]])
    assert np.array_equal(whole.frames_at([0.09, 0.11, 0.24], mode="nearest"), expected[[0, 1, 1]])
    assert part.audio(sampling_rate=8000, mono=True)["array"].shape == (6400,)
    with pytest.raises(IndexError, match="no frame 6"):
        part.frames([6])


@pytest.mark.parametrize("start", [0.5, 1.1, 1.3])
def test_frames_are_counted_as_they_decode_in_a_file_that_begins_between_keyframes(ffmpeg, start):
    whole = ffmpeg.make("a.mp4", f"{pictures(4, '25')} -c:v libx264 -g 12 -bf 3 -pix_fmt yuv420p")
    path = ffmpeg.make("b.mp4", f"-i {whole} -ss {start} -c copy -copyinkf")
    video, expected = dsio.Dataset.from_dict({"video": [path]})[0]["video"], frames_of(str(path))
    assert len(video) == len(expected)
    assert np.array_equal(video.frames([0, 5, 20, -1]), expected[[0, 5, 20, -1]])
