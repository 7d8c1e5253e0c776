import base64
import io
import os
import pickle

import av
import numpy as np
import pytest
from PIL import Image

import dsio
from tests.support.build import png, run, video, wav, write

RANDOM = np.random.default_rng(0)


def saved(out, value, feature, **options):
    dsio.save_to_disk([{"x": value}], out, features={"x": feature}, mode="overwrite", **options)
    return dsio.load_from_disk(out)[0]["x"], dsio.load_from_disk(out, decode=False)[0]["x"]


@pytest.mark.parametrize(
    "pixels",
    [
        RANDOM.integers(0, 256, (5, 4, 3), np.uint8),
        RANDOM.integers(0, 256, (5, 4, 4), np.uint8),
        RANDOM.integers(0, 2**16, (5, 4), np.uint16),
        RANDOM.integers(-(2**31), 2**31, (5, 4), np.int32),
        RANDOM.random((5, 4), np.float32),
        RANDOM.random((5, 4)) > 0.5,
    ],
    ids=lambda pixels: f"{pixels.dtype}{pixels.shape}",
)
def test_pictures_are_encoded_without_loss(out, pixels):
    for value in (pixels, Image.fromarray(pixels)):
        assert np.array_equal(saved(out, value, dsio.Image())[0], pixels)


def test_pixels_that_no_file_holds_are_refused(out):
    with pytest.raises(dsio.DsioError, match=r"row 0.*column 'x'.*would change"):
        saved(out, RANDOM.random((4, 4, 3)), dsio.Image())


def test_a_picture_is_its_path_until_it_is_changed(out, source):
    path = write(source, {"a.png": png(1)}) / "a.png"
    with Image.open(path) as closed:
        pass
    with Image.open(path) as picture:
        for value in (path, str(path), picture, closed, {"bytes": png(1), "path": str(path)}):
            assert saved(out, value, dsio.Image())[1] == {"bytes": None, "path": str(path)}
        picture.putpixel((0, 0), (1, 2, 3))
        assert saved(out, picture, dsio.Image())[0].getpixel((0, 0)) == (1, 2, 3)
    assert saved(out, {"bytes": png(2), "path": str(path)}, dsio.Image())[1]["bytes"] == png(2)
    assert saved(out, Image.open(io.BytesIO(png(3))), dsio.Image())[1]["bytes"] == png(3)


def test_exif_orientation_is_applied(out):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (20, 10)).save(file, "JPEG", exif=exif)
    assert saved(out, file.getvalue(), dsio.Image())[0].size == (10, 20)


def test_a_picture_past_the_pixel_limit_is_refused_undecoded(out, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    with pytest.raises(dsio.DsioError, match="pixels"):
        saved(out, b"P5 20000 20000 255 ", dsio.Image(), check_media=True)


@pytest.mark.parametrize("samples", [RANDOM.normal(size=500), RANDOM.normal(size=(2, 500)).astype(np.float32)])
def test_sound_is_encoded_without_loss(out, samples):
    sound = saved(out, {"array": samples, "sampling_rate": 8000}, dsio.Audio())[0]
    assert (sound["sampling_rate"], sound["array"].dtype) == (8000, samples.dtype)
    assert np.array_equal(sound["array"], samples)


def test_sound_is_resampled_when_read_and_not_when_stored(out):
    sound, stored = saved(out, wav(1, 800), dsio.Audio(sampling_rate=16000, mono=True))
    assert (sound["array"].shape, sound["sampling_rate"], stored["bytes"]) == ((1600,), 16000, wav(1, 800))


def test_sound_that_soundfile_cannot_read(out):
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("aac", rate=16000, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.zeros((2, 4096), np.float32), format="fltp", layout="stereo")
        frame.rate = 16000
        container.mux([*stream.encode(frame), *stream.encode()])
    sound = saved(out, file.getvalue(), dsio.Audio())[0]
    assert (len(sound["array"]), sound["sampling_rate"]) == (2, 16000)


def test_frames_are_encoded_without_loss(out):
    frames = RANDOM.integers(0, 256, (6, 9, 11, 3), np.uint8)
    reader = saved(out, {"frames": frames, "fps": 5}, dsio.Video())[0]
    assert reader.get_metadata() == {
        "video": {"fps": [5], "duration": [1.2]},
        "audio": {"framerate": [], "duration": []},
    }
    assert np.array_equal([frame["data"] for frame in reader], frames.transpose(0, 3, 1, 2))


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux, to take cores away")
def test_frames_give_the_same_bytes_on_a_node_with_fewer_cores(out):
    value, cores = {"frames": RANDOM.integers(0, 256, (6, 160, 16, 3), np.uint8), "fps": 5}, os.sched_getaffinity(0)
    on_all = saved(out, value, dsio.Video(), media="embed")[1]
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert saved(out, value, dsio.Video(), media="embed")[1] == on_all
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
def test_seeking_is_exact(out, container):
    reader = pickle.loads(pickle.dumps(saved(out, video(1, 35, container), dsio.Video())[0]))
    frames = list(reader)
    for number in (34, 0, 9, 10, 11, 19, 27):
        frame = next(reader.seek(number / 10))
        assert frame["pts"] == pytest.approx(number / 10)
        assert np.array_equal(frame["data"], frames[number]["data"])
    assert next(reader.seek(2.7, keyframes_only=True))["pts"] == pytest.approx(2.0)
    assert np.array_equal(reader.frames_at([3.1, 0.2, 0.3, 3.1]), [frames[number]["data"] for number in (31, 2, 3, 31)])
    with pytest.raises(dsio.DsioError, match="no frame at 99"):
        reader.frames_at([99])


def test_a_missing_file_names_itself_and_the_way_out(out, source):
    dsio.save_to_disk([{"x": write(source, {"a.png": png(1)}) / "a.png"}], out)
    (source / "a.png").unlink()
    with pytest.raises(dsio.DsioError, match=r"a\.png.*--media embed"):
        dsio.load_from_disk(out)[0]
    assert [problem.file for problem in dsio.verify(out).problems] == [str(source / "a.png")]


def test_a_cut_picture_names_its_file_when_its_pixels_are_used(out):
    file = io.BytesIO()
    Image.fromarray(RANDOM.integers(0, 256, (64, 64, 3), np.uint8)).save(file, "JPEG")
    assert np.asarray(pickle.loads(pickle.dumps(saved(out, file.getvalue(), dsio.Image())[0]))).shape == (64, 64, 3)
    with pytest.raises(dsio.DsioError, match=r"cut\.jpg cannot be decoded"):
        np.asarray(saved(out, {"bytes": file.getvalue()[:1000], "path": "cut.jpg"}, dsio.Image())[0])


# A red picture of 16 by 16 pixels, from libheif's encoder.
HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAXxtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAAAAAAAAAAACJpbG9jAAAA"
    "AERAAAEAAQAAAAABoAABAAAAAAAAADQAAAAjaWluZgAAAAAAAQAAABVpbmZlAgAAAAABAABodmMxAAAAAA5waXRtAAAAAAABAAAA/GlwcnAAAADc"
    "aXBjbwAAAHVodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQApQgEBA3AAAAMAkAAAAwAA"
    "AwAeoCCBBZbqrprm4CGgwIAAAAyAAAADAIRiAAEABkQBwXPBiQAAABNjb2xybmNseAABAA0ABoAAAAAUaXNwZQAAAAAAAABAAAAAQAAAAChjbGFw"
    "AAAAEAAAAAEAAAAQAAAAAf///9AAAAAC////0AAAAAIAAAAQcGl4aQAAAAADCAgIAAAAGGlwbWEAAAAAAAAAAQABBYECAwWEAAAAPG1kYXQAAAAw"
    "KAGvEyFmY0D4EPdn/+u8Ff+Vaz/zN7HpzshHQMDSIICbQEiTXVALFhCAh3alVtz4"
)


def jpeg_xl():
    import pillow_jxl  # noqa: F401 - it registers its format

    Image.new("RGB", (16, 16), "red").save(file := io.BytesIO(), "JXL")
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "module", "package"), [("a.heic", "pi_heif", "pi-heif"), ("a.jxl", "pillow_jxl", "pillow-jxl")]
)
def test_optional_decoders_are_used_or_named(source, out, tmp_path, name, module, package):
    write(source, {name: HEIC if name == "a.heic" else jpeg_xl()})
    write(tmp_path, {f"without/{module}.py": "raise ImportError"})
    flags = ["--check-media", "--max-rejected", "1"]
    result = run("convert", source, out, *flags, env={"PYTHONPATH": str(tmp_path / "without")})
    assert (result.returncode, package in result.stderr) == (1, True), result.stderr
    assert run("convert", source, out, *flags).returncode == 0
    assert dsio.load_from_disk(out)["train"][0]["image"].getpixel((8, 8)) == pytest.approx((255, 0, 0), abs=5)


CONVERTED = [
    (wav(1), dsio.Audio(sampling_rate=16000), dsio.Audio()),
    (png(1), dsio.Image(mode="L"), dsio.Image()),
]


def content(value):
    return np.asarray(value["array"] if isinstance(value, dict) else value).tolist()


@pytest.mark.parametrize(("data", "converting", "plain"), CONVERTED, ids=["audio", "image"])
class TestConvertedWhenRead:
    def test_it_is_saved_as_it_was_held(self, tmp_path, out, data, converting, plain):
        held = saved(tmp_path / "first", data, converting)[0]
        assert content(saved(out, held, plain)[0]) == content(held)
        dsio.save_to_disk([{"x": held}], out, mode="overwrite")
        assert content(dsio.load_from_disk(out)[0]["x"]) == content(held)

    def test_its_file_is_kept_where_nothing_is_lost(self, tmp_path, out, data, converting, plain):
        for first in (converting, plain):
            held = saved(tmp_path / "first", data, first)[0]
            assert saved(out, held, converting)[1]["bytes"] == data

    @pytest.mark.parametrize("yields", [False, True])
    def test_through_a_map(self, tmp_path, out, data, converting, plain, yields):
        def function(row):
            row = row | {"copy": row["x"], "s": row["s"] | {"n": 1}}
            return iter([row]) if yields else row

        first, features = tmp_path / "first", {"x": converting, "s": {"all": dsio.List(converting)}}
        dsio.save_to_disk([{"x": data, "s": {"all": [data]}}], first, features=features)
        dsio.convert(first, out, map=function)
        row, held = dsio.load_from_disk(out)["train"][0], dsio.load_from_disk(first)[0]["x"]
        assert content(row["x"]) == content(row["copy"]) == content(row["s"]["all"][0]) == content(held)
        assert dsio.load_from_disk(out, decode=False)["train"][0]["x"]["bytes"] == data
