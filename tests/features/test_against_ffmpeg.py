"""What dsio reads of a file is what the ffmpeg program reads of it. The files are drawn with fixed seeds."""

import os
import random

import numpy as np
import pytest

import dsio
from tests.support.build import rejected_keys, tar, write
from tests.support.ffmpeg import HEIGHT, WIDTH, pictures, tones

ROUNDS = range(int(os.environ.get("DSIO_TEST_EXAMPLES", 100)) // 50)
# The extension, FFmpeg's name for the container if it can be piped, and the codec.
SOUNDS = [
    ("wav", "wav", "pcm_s16le"), ("wav", "wav", "pcm_s24le"), ("flac", "flac", "flac"), ("mp3", "mp3", "libmp3lame"),
    ("ogg", "ogg", "libvorbis"), ("opus", "ogg", "libopus"), ("m4a", None, "aac"), ("aac", "adts", "aac"),
    ("mka", "matroska", "flac"), ("webm", "webm", "libopus"), ("aiff", None, "pcm_s16be"), ("ac3", "ac3", "ac3"),
]  # fmt: skip
H264, MPEG4, MPEG2 = "libx264 -bf 3 -pix_fmt yuv420p", "mpeg4 -bf 2 -q:v 3", "mpeg2video -bf 2 -q:v 3"
VIDEOS = [
    ("mp4", None, H264), ("mp4", "mp4", f"{H264} -movflags frag_keyframe+empty_moov"), ("mov", None, MPEG4),
    ("mkv", "matroska", H264), ("webm", "webm", "libvpx-vp9 -deadline realtime"), ("avi", None, H264),
    ("avi", None, MPEG4), ("avi", "avi", "mjpeg"), ("ts", "mpegts", H264), ("ts", "mpegts", MPEG2),
    ("mpg", "mpeg", MPEG2), ("flv", "flv", H264),
]  # fmt: skip


def only_value(path, **options):
    """Through a conversion of the file's folder, with every check on."""
    out = path.parent.with_name(f"{path.parent.name}-out")
    dsio.convert(path.parent, out, check_media=True, mode="overwrite", **options)
    (row,) = dsio.load_from_disk(out)["train"]
    return row


def assert_same_sound(sound, expected, rate, padding):
    found = np.atleast_2d(sound["array"])
    if 0 < found.shape[1] - expected.shape[1] < padding:
        found = found[:, : expected.shape[1]]
    assert (found.shape, sound["sampling_rate"]) == (expected.shape, rate)
    assert np.abs(found - expected).mean() < 0.005


@pytest.mark.parametrize("round", ROUNDS)
@pytest.mark.parametrize(("extension", "container", "codec"), SOUNDS)
def test_sound(ffmpeg, extension, container, codec, round):
    chance = random.Random(f"{extension} {codec} {round}")
    rate = 48000 if "opus" in codec else chance.choice([32000, 44100, 48000])
    layout = chance.choice(["mono", "stereo"] if extension in ("mp3", "aiff") else ["mono", "stereo", "5.1"])
    quality = "-q:a 4" if extension == "mp3" else ""
    arguments = f"{tones(chance.uniform(1, 3), rate, layout)} -c:a {codec} {quality}"
    path = ffmpeg.make(f"one/a.{extension}", arguments, container if round % 2 else None)
    padding = 1024 if extension == "m4a" else 0  # FFmpeg drops the rest of the last AAC frame only from version 9 on
    assert_same_sound(only_value(path)["audio"], ffmpeg.samples(path), rate, padding)


@pytest.mark.parametrize("extension", ["mp3", "ogg", "opus", "flac", "aac"])
def test_joined_files_give_all_their_sound(ffmpeg, source, extension):
    parts = [ffmpeg.make(f"{n}.{extension}", f"{tones(2, pitch=220 * n)} -serial_offset {n}") for n in (1, 2)]
    path = write(source, {f"a.{extension}": b"".join(part.read_bytes() for part in parts)}) / f"a.{extension}"
    found = only_value(path)["audio"]["array"]
    assert len(found) / 48000 == pytest.approx(4, abs=0.1)
    pitches = [np.abs(np.fft.rfft(found[start : start + 48000])).argmax() for start in (24000, 120_000)]
    assert pitches == [220, 440]


@pytest.mark.parametrize("codec", ["libopus", "libvorbis"])
def test_an_ogg_without_an_end_mark_gives_all_its_sound(ffmpeg, convert, codec):
    data = ffmpeg.make("a.ogg", f"{tones(2.5)} -c:a {codec}").read_bytes()
    result = convert({"a.ogg": data[: data.rindex(b"OggS")]})
    assert_same_sound(
        dsio.load_from_disk(result.out)["train"][0]["audio"], ffmpeg.samples(result.source / "a.ogg"), 48000, 0
    )


def test_frames_of_joined_videos_are_found_by_their_numbers(ffmpeg, convert):
    parts = [ffmpeg.make("part.ts", f"{pictures(1)} -vf {effect}").read_bytes() for effect in ("null", "negate")]
    result, numbers = convert({"a.ts": b"".join(parts)}), [30, 5, -1]
    found = dsio.load_from_disk(result.out)["train"][0]["video"].frames(numbers)
    assert np.abs(found.astype(int) - ffmpeg.frames(result.source / "a.ts")[numbers]).mean() < 2


@pytest.mark.parametrize("extension", ["wav", "ogg", "opus", "flac", "m4a"])
def test_surround_channels_come_in_one_order(ffmpeg, extension):
    found = only_value(ffmpeg.make(f"one/a.{extension}", tones(1.2, layout="5.1")))["audio"]["array"]
    assert np.abs(np.fft.rfft(found[:, :48000])).argmax(axis=1).tolist() == [220, 440, 660, 60, 1100, 1320]


def test_channel_settings_mean_the_same_in_hugging_face(ffmpeg, out, hf, tmp_path):
    path = ffmpeg.make("a.wav", tones(1, layout="5.1"))
    dsio.save_to_disk([{"x": path}], out, features={"x": dsio.Audio(mono=True)})
    if not hasattr(hf.Audio(), "num_channels"):  # `datasets` 3 has only `mono`.
        assert hf.load_from_disk(out).features["x"].mono
        return
    assert hf.load_from_disk(out).features["x"].num_channels == 1
    for channels, shape in ((1, (48000,)), (2, (2, 48000))):
        features = hf.Features({"x": hf.Audio(num_channels=channels)})
        table = hf.Dataset.from_dict({"x": [{"bytes": path.read_bytes(), "path": "a.wav"}]})
        hf.Dataset(table.data, hf.DatasetInfo(features=features)).save_to_disk(tmp_path / f"hf{channels}")
        found = dsio.load_from_disk(tmp_path / f"hf{channels}")[0]["x"]["array"]
        assert found.shape == shape
    assert np.abs(found - ffmpeg.samples(path, "-ac 2")).max() < 0.001


@pytest.mark.parametrize(("extension", "codec"), [("webm", "libopus"), ("mp4", "aac"), ("mkv", "flac"), ("ts", "aac")])
def test_a_video_container_with_only_sound_is_audio(ffmpeg, convert, out, extension, codec):
    path = ffmpeg.make(f"a.{extension}", f"{tones(1)} -c:a {codec}")
    name, data = path.name, path.read_bytes()
    assert convert({name: data}).features == {"audio": dsio.Audio()}
    assert convert({name: data, "metadata.csv": f"file_name\n{name}\n"}).features == {"audio": dsio.Audio()}
    assert convert({"0.tar": tar({name: data})}).features[extension] == dsio.Audio()
    dsio.save_to_disk([{"file": path, "bytes": {"bytes": data, "path": name}}], out)
    assert dsio.load_from_disk(out).features == {"file": dsio.Audio(), "bytes": dsio.Audio()}


def test_the_default_stream_is_read(ffmpeg):
    path = ffmpeg.make(
        "one/a.mka", f"{tones(1, 8000)} {tones(2)} -map 0 -map 1 -c:a flac -disposition:0 0 -disposition:1 default"
    )
    assert only_value(path)["audio"]["array"].shape == (96000,)


def test_typescript_is_no_video(ffmpeg, convert):
    result = convert({"a.ts": ffmpeg.make("a.ts", pictures(1)).read_bytes(), "tool.ts": "export const n = 1;\n" * 99})
    assert (result.features, len(result.rows)) == ({"video": dsio.Video()}, 1)


def nearest(frames, expected):
    """Which of FFmpeg's frames each is. Two builds of it may round colours differently."""
    distances = [np.abs(expected.astype(int) - frame).mean(axis=(1, 2, 3)) for frame in frames]
    assert max(map(min, distances)) < 3
    return [int(distance.argmin()) for distance in distances]


@pytest.mark.parametrize("round", ROUNDS)
@pytest.mark.parametrize(("extension", "container", "codec"), VIDEOS)
def test_frames_and_times(ffmpeg, extension, container, codec, round):
    chance = random.Random(f"{extension} {codec} {round}")
    rate, name = chance.choice([(25, "25"), (30, "30"), (30000 / 1001, "30000/1001")])
    start = 0 if extension == "avi" else chance.choice([0, 1.5, 10])
    sound = f"{tones(5)} {'-c:a pcm_s16le' if extension == 'avi' else ''}"  # MP3's delay would make AVI skip a frame
    inputs = f"{pictures(3, name)} {sound if chance.random() < 0.5 else ''}"
    arguments = f"{inputs} -c:v {codec} -g {chance.choice([12, 30])} -output_ts_offset {start}"
    path = ffmpeg.make(f"one/a.{extension}", arguments, container if round % 2 or "frag" in codec else None)
    expected, video = ffmpeg.frames(path), only_value(path)["video"]
    numbers = list(range(len(expected)))

    frames = list(video)
    assert nearest([frame["data"] for frame in frames], expected) == numbers
    assert [frame["pts"] for frame in frames] == pytest.approx([n / rate for n in numbers], abs=0.002)
    assert video.get_metadata()["video"]["duration"] == pytest.approx([len(numbers) / rate], abs=0.01)
    wanted = [0, numbers[-1], *chance.sample(numbers, 10)]
    assert nearest([next(video.seek(np.float32(n / rate)))["data"] for n in wanted], expected) == wanted
    assert nearest(video.frames_at(np.float32(numbers) / np.float32(rate)), expected) == numbers
    assert (len(video), nearest(video.frames(wanted), expected)) == (len(numbers), wanted)
    assert nearest(video.frames_at([(n + 0.4) / rate for n in wanted], mode="nearest"), expected) == wanted


@pytest.mark.parametrize("extension", ["mp4", "mkv"])
@pytest.mark.parametrize(("degrees", "flip"), [(90, ""), (180, ""), (-90, ""), (0, "h"), (90, "v")])
def test_frames_are_upright(ffmpeg, extension, degrees, flip):
    level = ffmpeg.make("level.mp4", pictures(0.4))
    rotated = ffmpeg.rotated("rotated.mp4", level, degrees, flip)
    path = ffmpeg.remuxed(f"one/a.{extension}", rotated)
    expected = ffmpeg.frames(rotated, (WIDTH, HEIGHT) if degrees % 180 else (HEIGHT, WIDTH))
    assert not np.array_equal(expected, ffmpeg.frames(level))
    video = only_value(path)["video"]
    assert nearest([frame["data"] for frame in video], expected) == list(range(10))
    assert nearest(video.frames_at([0.2]), expected) == [5]


@pytest.mark.parametrize(
    "name", ["a.mkv", "a.webm", "a.ts", "a.avi", "a.flv", "a.mp4", "a.mp3", "a.ogg", "a.wav", "a.flac"]
)
def test_a_file_that_is_cut_in_half_is_a_bad_sample(ffmpeg, convert, name):
    is_sound = name[2:] in ("mp3", "ogg", "wav", "flac")
    whole = ffmpeg.make(name, tones(4) if is_sound else f"{pictures(4)} -movflags faststart").read_bytes()
    result = convert({name: whole, f"cut{name}": whole[: len(whole) // 2 | 1]}, check_media=True, max_rejected=1)
    assert (len(result.rows), rejected_keys(result.out)) == (1, [f"cut{name}"])


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.pgm"])
def test_sixteen_bits_are_scaled_to_eight(ffmpeg, name):
    path = ffmpeg.make(f"one/{name}", f"{pictures(1)} -frames:v 1 -pix_fmt gray16{'le' if 'tiff' in name else 'be'}")
    found = np.asarray(only_value(path, features={"image": dsio.Image(mode="L")})["image"])
    assert np.abs(found.astype(int) - ffmpeg.frames(path)[0, 0]).max() <= 1


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.ppm", "a.jp2"])
def test_deep_colour_is_not_narrowed_in_silence(ffmpeg, name):
    path = ffmpeg.make(f"one/{name}", f"{pictures(1)} -frames:v 1 -pix_fmt rgb48{'be' if name[2] == 'p' else 'le'}")
    with pytest.warns(UserWarning, match="more than 8 bits a channel"):
        only_value(path)
