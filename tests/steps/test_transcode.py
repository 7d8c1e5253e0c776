"""`--image`, `--audio`, `--video` and `--probe`, with Pillow and FFmpeg as the judges."""

import io

import numpy as np
import pytest
import soundfile
import soxr
from PIL import Image, ImageCms, ImageOps

import dsio
from dsio import plugins
from tests.support.build import jsonl, png, rejected_keys, rows_of, run, tar, wav, write
from tests.support.ffmpeg import pictures, tones
from tests.support.published import coco

RED, BLUE = (220, 30, 30), (30, 30, 220)


def flag(size=(80, 40)):
    """Red at the upper left, and blue elsewhere."""
    image = Image.new("RGB", size, BLUE)
    image.paste(RED, (0, 0, size[0] // 2, size[1] // 2))
    return image


def encoded(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def opened(result, row=0):
    return Image.open(io.BytesIO(result.rows[row]["image"]))


def distance(image, expected):
    return np.abs(np.asarray(image, float) - np.asarray(expected, float)).mean()


class TestImages:
    @pytest.mark.parametrize("format", ["jpeg", "png", "webp"])
    def test_only_what_differs_is_encoded_and_nothing_is_enlarged(self, convert, format):
        small = encoded(flag((30, 20)), format)
        files = {"1.jpg": encoded(flag(), "jpeg"), f"2.{format}": small, "3.bmp": encoded(flag((8, 10)), "bmp")}
        result = convert(files, image=f"{format},max_side=40")
        found = [(opened(result, row).format.lower(), opened(result, row).size) for row in range(3)]
        assert (found, result.rows[1]["image"]) == ([(format, (40, 20)), (format, (30, 20)), (format, (8, 10))], small)
        assert distance(opened(result), flag((40, 20))) < 12

    @pytest.mark.parametrize("format", ["jpeg", "png", "webp", "tiff"])
    def test_every_orientation_comes_out_upright(self, convert, format):
        files, exif = {}, Image.Exif()
        for orientation in range(1, 9):
            exif[0x0112] = orientation
            files[f"{orientation}.{format}"] = encoded(flag(), format, exif=exif)
        result = convert(files, image="png,max_side=40", probe=True)
        for row, data in enumerate(files.values()):
            expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).reduce(2)
            assert (opened(result, row).size, opened(result, row).getexif().get(0x0112)) == (expected.size, None)
            assert distance(opened(result, row), expected) < 6
            assert (result.rows[row]["image_info"]["width"], result.rows[row]["image_info"]["height"]) == expected.size

    @pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
    def test_alpha_stays_or_lies_on_white(self, convert, mode):
        image = Image.new("RGBA", (32, 32), (0, 0, 0, 0))
        image.paste((0, 0, 0, 255), (0, 0, 16, 32))
        files = {"a.png": encoded(image.quantize() if mode == "P" else image.convert(mode), "png")}
        flat = np.asarray(opened(convert(files, image="jpeg")).convert("L"))
        assert (flat[:, :8].max() < 5, flat[:, 24:].min() > 250) == (True, True)
        for format in ("png", "webp"):
            alpha = np.asarray(opened(convert(files, image=f"{format},max_side=16")).getchannel("A"))
            assert (alpha[0, 0], alpha[0, -1]) == (255, 0)

    def test_colours_stay(self, convert):
        profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
        files = {
            "1.jpg": encoded(flag().convert("CMYK"), "jpeg"),
            "2.gif": encoded(flag().quantize(), "gif"),
            "3.png": encoded(flag(), "png", icc_profile=profile),
            "4.png": encoded(Image.fromarray(np.full((8, 8), 0x8000, np.uint16)), "png"),
        }
        result = convert(files, image="jpeg")
        assert max(distance(opened(result, row), flag()) for row in range(3)) < 8
        assert (opened(result, 2).info["icc_profile"], opened(result, 3).getpixel((0, 0))) == (profile, 128)

    @pytest.mark.parametrize("mode", ["L", "P"])
    def test_masks_keep_their_values(self, convert, mode):
        mask = Image.fromarray(np.random.default_rng(0).choice([0, 7, 20], (40, 80)).astype(np.uint8)).convert(mode)
        files = {"images/a.png": encoded(flag(), "png"), "masks/a.png": encoded(mask, "png")}
        result = convert(files, pair="image=images,mask=masks", image="jpeg,max_side=30")
        small = Image.open(io.BytesIO(result.rows[0]["mask"]))
        assert (small.mode, small.size, set(np.unique(small))) == (mode, opened(result).size, {0, 7, 20})

    def test_idle_flags_are_warned_of(self, convert):
        assert convert(coco().files, image="jpeg,max_side=4", audio="flac").warned("--audio has no effect")

    def test_an_earlier_description_is_made_anew(self, convert, out):
        dsio.convert(convert({"a.png": png(1, 64)}, probe=True).out, out, image="jpeg,max_side=8")
        assert dsio.load_from_disk(out)["train"][0]["image_info"]["width"] == 8

    def test_a_file_that_cannot_be_decoded_is_a_bad_sample(self, convert):
        files = {"0.tar": tar({"a.png": png(1), "b.png": png(2, 64)[:500], "c.png": b"<html>"})}
        assert rejected_keys(convert(files, image="jpeg", max_rejected=2).out) == ["b", "c"]

    def test_hugging_face_decodes_the_result(self, convert, hf):
        result = convert({"0.tar": tar({"a.png": png(1, 64)})}, image="webp,max_side=32")
        image = hf.load_from_disk(str(result.out))["train"][0]["png"]
        assert (image.format, image.size) == ("WEBP", (32, 32))

    @pytest.mark.parametrize("request_", ["gif", "jpeg,quality=0", "jpeg,size=3", "png,quality=90", "jpeg,max_side"])
    def test_a_wrong_request_is_refused(self, convert, request_):
        with pytest.raises(dsio.DsioError, match=r"--image|loses nothing"):
            convert({"a.png": png(1)}, image=request_)


def written(tmp_path, data):
    return write(tmp_path, {"result": data}) / "result"


def pitch(samples, rate):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


class TestSound:
    @pytest.mark.parametrize("format", ["flac", "wav", "opus", "mp3"])
    @pytest.mark.parametrize("name", ["a.wav", "a.m4a"])
    def test_rate_and_channels(self, convert, ffmpeg, tmp_path, format, name):
        original = ffmpeg.make(name, tones(2, 44100, "stereo"))
        result = convert({name: original.read_bytes()}, audio=f"{format},rate=16000,mono", probe=True)
        path = written(tmp_path, result.rows[0]["audio"])
        assert ffmpeg.stream(path, "a")["codec_name"] == {"wav": "pcm_s16le"}.get(format, format)
        ours, (expected,) = ffmpeg.samples(path, "-ar 16000"), ffmpeg.samples(original, "-ar 16000 -ac 1")
        assert ours.shape == (1, pytest.approx(32000, abs=500))
        assert np.corrcoef(ours[0, :30000], expected[:30000])[0, 1] > 0.98
        about = result.rows[0]["audio_info"]
        assert (about["channels"], about["duration"]) == (1, pytest.approx(2, abs=0.03))
        assert (about["bytes"], about["sampling_rate"]) == (path.stat().st_size, 16000)

    @pytest.mark.parametrize(("name", "layout"), [("a.mp3", "mono"), ("a.mp3", "stereo"), ("a.ogg", "stereo")])
    def test_speech_equals_that_of_soundfile_and_soxr(self, convert, ffmpeg, name, layout):
        """libsndfile has decoders of its own, so the two may round a sample differently."""
        original = ffmpeg.make(name, tones(2, 44100, layout))
        samples, rate = soundfile.read(original, dtype="float32", always_2d=True)
        expected = soxr.resample(samples.mean(axis=1), rate, 16000) * 2**15
        (row,) = convert({name: original.read_bytes()}, audio="flac,rate=16000,mono").rows
        ours, rate = soundfile.read(io.BytesIO(row["audio"]), dtype="int16")
        assert (ours.shape, rate) == ((32000,), 16000)
        assert np.abs(ours - expected).max() < 0.6

    @pytest.mark.parametrize("codec", ["pcm_s16le", "pcm_s24le", "pcm_u8"])
    def test_flac_loses_nothing(self, convert, ffmpeg, tmp_path, codec):
        original = ffmpeg.make("a.wav", f"{tones(1, 48000, '5.1')} -af volume=3 -c:a {codec}")
        path = written(tmp_path, convert({"a.wav": original.read_bytes()}, audio="flac").rows[0]["audio"])
        assert np.array_equal(ffmpeg.samples(path), ffmpeg.samples(original))

    def test_loud_sound_does_not_wrap(self, convert, ffmpeg, tmp_path):
        original = ffmpeg.make("a.wav", f"{tones(1)} -af volume=9")
        result = convert({"a.wav": original.read_bytes()}, audio="wav,rate=16000")
        ours = ffmpeg.samples(written(tmp_path, result.rows[0]["audio"]))
        assert np.abs(ours - ffmpeg.samples(original, "-ar 16000").clip(-1, 1))[:, 50:-50].max() < 0.05

    @pytest.mark.parametrize("format", ["opus", "mp3"])
    def test_equal_sound_gives_equal_bytes(self, convert, format):
        first, second = convert({"a.wav": wav(1), "b.wav": wav(1)}, audio=format).rows
        assert first == second

    @pytest.mark.parametrize("format", ["flac", "opus", "mp3"])
    def test_a_file_without_sound_is_a_bad_sample(self, convert, format):
        assert rejected_keys(convert({"a.wav": wav(1, 0), "b.wav": wav(1)}, audio=format, max_rejected=1).out) == [
            "a.wav"
        ]

    @pytest.mark.parametrize("channels", [3, 4, 5, 7])
    def test_opus_takes_any_usual_channels(self, convert, channels):
        soundfile.write(file := io.BytesIO(), np.zeros((4800, channels)), 48000, format="WAV")
        result = convert({"a.wav": file.getvalue()}, audio="opus,bitrate=64k", probe=True)
        assert result.rows[0]["audio_info"]["channels"] == channels

    def test_a_file_that_meets_the_request_keeps_its_bytes(self, convert):
        assert convert({"a.wav": wav(1)}, audio="wav,rate=8000,mono").rows == [{"audio": wav(1)}]

    @pytest.mark.parametrize("media", ["auto", "embed", "copy"])
    def test_segments_keep_their_stretch(self, convert, ffmpeg, media):
        original = ffmpeg.make("a.wav", f"{tones(1)} {tones(1, pitch=440)} -filter_complex concat=v=0:a=1")
        rows = jsonl({"file_name": "a.wav", "start": start, "length": 0.5} for start in (0.25, 1.25))
        files = {"a.wav": original.read_bytes(), "metadata.jsonl": rows}
        options = {"segment": "start,length", "audio": "flac,rate=8000", "media": media, "probe": True}
        out = convert(files, **options).out
        data = dsio.load_from_disk(out)["train"]
        found = [(pitch(it["array"], it["sampling_rate"]), len(it["array"])) for it in data["audio"]]
        assert (found, [it["duration"] for it in data["audio_info"]]) == ([(220, 4000), (440, 4000)], [0.5, 0.5])
        assert (len(list(out.glob("media/*"))), dsio.verify(out).ok) == (2 if media == "copy" else 0, True)


class TestVideo:
    def transcoded(self, convert, tmp_path, original, request, **options):
        result = convert({original.name: original.read_bytes()}, video=request, media="embed", **options)
        return written(tmp_path, result.rows[0]["video"]), result

    @pytest.mark.parametrize("name", ["a.webm", "a.avi", "a.ts"])
    def test_frames_and_sound_stay_together(self, convert, ffmpeg, tmp_path, name):
        original = ffmpeg.make(name, f"{pictures(2)} {tones(2, layout='stereo')} -q:v 2")
        path, result = self.transcoded(convert, tmp_path, original, "h264,crf=12", probe=True)
        assert (ffmpeg.stream(path, "v")["codec_name"], ffmpeg.stream(path, "a")["codec_name"]) == ("h264", "aac")
        assert distance(ffmpeg.frames(path), ffmpeg.frames(original)) < 4
        assert [round(pitch(channel, 48000), -1) for channel in ffmpeg.samples(path)] == [220, 440]
        assert result.rows[0]["video_info"] == {
            "bytes": path.stat().st_size,
            "width": 64,
            "height": 48,
            "fps": pytest.approx(25, abs=1),  # the AVI has a gap after its first frame
            "frames": 50,
            "duration": pytest.approx(2, abs=0.05),
            "sampling_rate": 48000,
            "channels": 2,
        }

    def test_sound_that_starts_late_still_does(self, convert, ffmpeg, tmp_path):
        original = ffmpeg.make("a.mkv", f"{pictures(2)} -itsoffset 1 {tones(1)} -c:a flac")
        (samples,) = ffmpeg.samples(self.transcoded(convert, tmp_path, original, "h264")[0])
        assert np.argmax(np.abs(samples) > 0.1) == pytest.approx(48000, abs=500)

    def test_a_turned_video_comes_out_upright_and_smaller(self, convert, ffmpeg, tmp_path):
        plain = ffmpeg.make("plain.mp4", f"{pictures(1)} -crf 10 -pix_fmt yuv420p")
        original = ffmpeg.rotated("a.mp4", plain, 90)
        path, _ = self.transcoded(convert, tmp_path, original, "h264,crf=10,max_side=33")
        expected = ffmpeg.make("expected.mp4", f"-i {original} -vf scale=24:32 -crf 10")
        assert distance(ffmpeg.frames(path, (32, 24)), ffmpeg.frames(expected, (32, 24))) < 6
        assert self.transcoded(convert, tmp_path, original, "h264")[0].read_bytes() == original.read_bytes()

    def test_the_bytes_do_not_depend_on_what_the_heap_held(self, ffmpeg, source, tmp_path):
        write(source, {"a.webm": ffmpeg.make("a.webm", pictures(2)).read_bytes()})

        def stored(filler):
            out, filled = tmp_path / filler, {"MALLOC_PERTURB_": filler}  # glibc fills new memory by this
            result = run("convert", source, out, "--video", "h264", "--media", "embed", env=filled)
            assert result.returncode == 0, result.stderr
            return rows_of(out)

        assert stored("1") == stored("255")

    def test_sparse_frames_keep_their_times_to_the_end(self, convert, ffmpeg, tmp_path):
        original = ffmpeg.make("a.webm", f"{pictures(6)} -vf \"select='lt(n,50)+not(mod(n,25))'\" -fps_mode vfr")
        path, result = self.transcoded(convert, tmp_path, original, "h264", probe=True)
        assert result.rows[0]["video_info"]["duration"] == pytest.approx(5.04, abs=0.1)
        assert len(ffmpeg.frames(path)) == 54

    def test_colours_of_another_matrix(self, convert, ffmpeg, tmp_path):
        tagged = "-vf scale=out_color_matrix=bt709 -colorspace bt709 -crf 5"
        original = ffmpeg.make("a.mkv", f"-f lavfi -i color=0x20c040:size=64x48:duration=0.2,format=rgb24 {tagged}")
        path, _ = self.transcoded(convert, tmp_path, original, "h264,crf=5")
        assert ffmpeg.frames(path)[0, :, 9, 9].tolist() == pytest.approx([0x20, 0xC0, 0x40], abs=4)

    def test_an_embedded_segment_is_cut(self, convert, ffmpeg, tmp_path):
        original = ffmpeg.make("a.mp4", f"{pictures(3)} {tones(3)} -crf 10 -pix_fmt yuv420p")
        files = {"a.mp4": original.read_bytes(), "metadata.csv": "file_name,start,length\na.mp4,1.2,0.8\n"}
        result = convert(files, segment="start,length", video="h264,crf=10", media="embed")
        path = written(tmp_path, result.rows[0]["video"])
        assert distance(ffmpeg.frames(path), ffmpeg.frames(original)[30:50]) < 4
        assert ffmpeg.samples(path).shape[1] == pytest.approx(0.8 * 48000, abs=1100)

    def test_a_file_that_rows_share_is_transcoded_and_stored_once(self, convert, ffmpeg):
        files = {"a.avi": ffmpeg.make("a.avi", pictures(1)).read_bytes()}
        result = convert(
            files | {"metadata.jsonl": jsonl({"file_name": "a.avi", "n": n} for n in range(5))}, video="h264"
        )
        (stored,) = result.out.glob("media/*.mp4")
        assert ([row["video"] for row in result.rows], dsio.verify(result.out).ok) == ([stored.read_bytes()] * 5, True)


class TestProbe:
    def test_the_filter_sees_the_source_and_the_column_what_is_stored(self, convert):
        files = {"0.tar": tar({f"{side}.png": png(1, side) for side in (20, 60, 90)})}
        result = convert(files, probe=True, filters="png_info.width > 50", image="jpeg,max_side=40")
        assert [row["png_info"] for row in result.rows] == [
            {"bytes": len(row["png"]), "width": 40, "height": 40} for row in result.rows[:2]
        ]

    def test_a_duration_that_no_header_holds(self, convert, ffmpeg):
        files = {f"{n}.mp3": ffmpeg.make(f"{n}.mp3", f"{tones(n)} -q:a 2", piped_as="mp3").read_bytes() for n in (1, 4)}
        (row,) = convert(files, probe=True, filters="audio_info.duration > 2").rows
        assert row["audio_info"]["duration"] == pytest.approx(4, abs=0.1)

    def test_the_struct_goes_by_the_stored_name(self, convert):
        result = convert(
            {"0.tar": tar({"a.png": png(1)})}, probe=True, rename={"png": "image"}, filters="png_info.width = 8"
        )
        assert list(result.rows[0]) == ["image", "image_info"]

    def test_a_filter_that_needs_it_says_so(self, convert):
        with pytest.raises(dsio.DsioError, match="--probe adds that"):
            convert({"a.png": png(1)}, filters="image_info.width > 5")

    def test_embedded_files_of_one_name_are_told_apart(self, out):
        rows = [{"x": {"bytes": png(1, side), "path": "a.png"}} for side in (8, 16)]
        dsio.save_to_disk(rows, out, probe=True)
        assert [it["width"] for it in dsio.load_from_disk(out)["x_info"]] == [8, 16]

    def test_one_file_is_described_as_each_columns_kind(self, out, tmp_path):
        (tmp_path / "a.png").write_bytes(png(1))
        rows = [dict.fromkeys(("file", "image"), str(tmp_path / "a.png"))]
        dsio.save_to_disk(rows, out, features={"file": dsio.File(), "image": dsio.Image()}, probe=True)
        assert dsio.load_from_disk(out)[0]["image_info"]["width"] == 8


@pytest.mark.parametrize("phase", ["TRANSFORM", "TRANSCODE", "FINISH"])
@pytest.mark.parametrize("has_map", [False, True])
def test_paths_that_are_declared_as_media_are_transcoded_and_probed_after_a_step(convert, tmp_path, has_map, phase):
    class Unchanged(dsio.Step):
        traits = plugins.Traits(phase=plugins.Phase[phase], opens_media=True)

        def apply(self, batch):
            return batch

    folder = write(tmp_path / "pictures", {"a.png": png(1)})
    options = {
        "steps": [Unchanged()],
        "map": (lambda row: row) if has_map else None,
        "media_root": str(folder),
        "kind": "table",
    }
    files = {"a.jsonl": jsonl([{"image": str(folder / "a.png")}])}
    result = convert(files, features={"image": "image"}, image="jpeg,max_side=4", probe=True, **options)
    stored = Image.open(io.BytesIO(result.column("image")[0]["bytes"]))
    assert (stored.format, stored.size, result.column("image_info")[0]["width"]) == ("JPEG", (4, 4), 4)
