"""Transcoded sound keeps its channels in their places and does not clip, as the ffmpeg program reads it."""

import io

import numpy as np
import pytest
import soundfile

import dsio
from dsio.media.transcode.settings import TranscodeSettings
from dsio.steps.transcode import Transcode
from tests.support.build import write
from tests.support.ffmpeg import pictures

RATE = 16000
COUNTS = {"2.1": 3, "4.0": 4, "quad": 4, "5.0": 5, "5.1(side)": 6, "6.0": 6, "6.1": 7, "7.1": 8, "7.1.4": 12}
SPEAKERS_7_1_4 = "FL+FR+FC+LFE+BL+BR+SL+SR+TFL+TFR+TBL+TBR"  # FFmpeg 5.1 has no name for this layout.


def channel_tones(layout, level=0.3):
    """An input in which channel n has 40 + 10 n Hz, which is low enough for an LFE channel."""
    tones = "|".join(f"{level}*sin(2*PI*{40 + 10 * number}*t)" for number in range(COUNTS[layout]))
    return f"-f lavfi -i 'aevalsrc={tones}:c={layout.replace('7.1.4', SPEAKERS_7_1_4)}:s={RATE}:d=0.5'"


def pitches(samples, rate):
    return [round(np.abs(np.fft.rfft(channel, rate)).argmax(), -1) for channel in samples]


def sound_file(samples, rate=RATE, subtype="PCM_16"):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format="WAV")
    return file.getvalue()


def square(level, channels=1):
    """Half a second at 44.1 kHz. Any filter overshoots its edges."""
    return level * np.sign(np.sin(np.arange(22050) / 20 + 0.1))[:, None].repeat(channels, axis=1)


@pytest.fixture
def stored(convert, tmp_path):
    """Convert one file, and return the path of what is stored for it."""

    def stored(name, data, files=(), **options):
        (row,) = convert({name: data, **dict(files)}, media="embed", **options).rows
        return write(tmp_path, {"stored": row.get("audio") or row["video"]}) / "stored"

    return stored


def assert_in_place(ffmpeg, path, layout, stored_layout):
    stream = ffmpeg.stream(path, "a")
    found = stream.get("channel_layout")
    assert ("7.1.4" if found == f"12 channels ({SPEAKERS_7_1_4})" else found) == stored_layout
    assert pitches(ffmpeg.samples(path), int(stream["sample_rate"])) == [40 + 10 * n for n in range(COUNTS[layout])]


@pytest.mark.parametrize(
    ("layout", "format", "stored_layout"),
    [
        ("6.0", "flac", "6.0"),
        ("2.1", "flac", "2.1"),
        ("7.1.4", "wav", "7.1.4"),
        ("5.0", "opus", "5.0"),
        ("5.1(side)", "opus", "5.1"),
        ("6.1", "opus", "6.1"),
        ("4.0", "opus", None),
    ],
)
def test_channels_keep_their_order_and_their_speakers(stored, ffmpeg, layout, format, stored_layout):
    original = ffmpeg.make("a.wav", channel_tones(layout))
    assert_in_place(ffmpeg, stored("a.wav", original.read_bytes(), audio=f"{format},rate=8000"), layout, stored_layout)


@pytest.mark.parametrize(("layout", "stored_layout"), [("2.1", "2.1"), ("quad", "quad"), ("5.1(side)", "5.1")])
def test_the_channels_of_a_video_stay_in_place(stored, ffmpeg, layout, stored_layout):
    original = ffmpeg.make("a.mkv", f"{pictures(0.2)} {channel_tones(layout)} -c:a flac")
    assert_in_place(ffmpeg, stored("a.mkv", original.read_bytes(), video="h264"), layout, stored_layout)


@pytest.mark.parametrize("codec", ["pcm_s16le", "pcm_s24le", "pcm_f32le"])
def test_a_cut_segment_keeps_its_speakers_and_its_samples(stored, ffmpeg, codec):
    original = ffmpeg.make("a.wav", f"{channel_tones('6.0')} -c:a {codec}")
    table = {"metadata.csv": "file_name,start,length\na.wav,0.1,0.2\n"}
    path = stored("a.wav", original.read_bytes(), table, segment="start,length")
    assert ffmpeg.stream(path, "a")["channel_layout"] == "6.0"
    assert np.array_equal(ffmpeg.samples(path), ffmpeg.samples(original)[:, 1600:4800])


@pytest.mark.parametrize("count", [6, 7, 10])
def test_no_microphone_of_an_array_is_taken_for_a_subwoofer(stored, ffmpeg, count):
    wanted = [1000 + 200 * number for number in range(count)]
    samples = 0.3 * np.sin(2 * np.pi * np.outer(np.arange(8000), wanted) / RATE)
    found = ffmpeg.samples(stored("a.wav", sound_file(samples), audio="opus"))
    assert (pitches(found, 48000), found.std(axis=1).min() > 0.15) == (wanted, True)


def test_channels_that_are_stored_in_another_order_come_in_wavs(stored, ffmpeg):
    reordered = "-af channelmap=map=0|2|1|3:channel_layout=FL+FC+FR+BC -c:a pcm_s16be -f mov"
    original = ffmpeg.make("a.m4a", f"{channel_tones('4.0')} {reordered}")
    assert_in_place(ffmpeg, stored("a.m4a", original.read_bytes(), audio="flac"), "4.0", "4.0")


@pytest.mark.parametrize(("layout", "format"), [("7.1.4", "flac"), ("6.0", "opus"), ("5.0", "mp3")])
def test_channels_that_do_not_fit_are_mixed_only_on_request(stored, ffmpeg, layout, format):
    data = ffmpeg.make("a.wav", channel_tones(layout, 0.9)).read_bytes()
    with pytest.raises(dsio.DsioError, match=rf"a\.wav: it has the channel layout {layout}.*--audio {format},stereo"):
        stored("a.wav", data, audio=format)
    mixed = ffmpeg.samples(stored("a.wav", data, audio=f"{format},stereo"))
    assert (len(mixed), 0.9 < np.abs(mixed).max() <= 1) == (2, True)


def test_a_mix_to_stereo_follows_the_files_own_layout(stored, ffmpeg):
    original = ffmpeg.make("a.wav", channel_tones("quad"))
    ours, expected = (
        ffmpeg.samples(stored("a.wav", original.read_bytes(), audio="wav,stereo")),
        ffmpeg.samples(original, "-ac 2"),
    )
    assert np.abs(ours - expected).max() < 1e-3


def test_a_videos_channels_that_do_not_fit_are_mixed_only_on_request(stored, ffmpeg):
    data = ffmpeg.make("a.mkv", f"{pictures(0.2)} {channel_tones('6.0')} -c:a flac").read_bytes()
    with pytest.raises(dsio.DsioError, match="--video h264,stereo"):
        stored("a.mkv", data, video="h264")
    assert ffmpeg.stream(stored("a.mkv", data, video="h264,stereo"), "a")["channels"] == 2


def test_channels_that_join_later_are_not_mixed_away(stored, ffmpeg):
    parts = [ffmpeg.make(f"{n}.flac", f"-f lavfi -i sine=d=0.2 -ac {n}").read_bytes() for n in (1, 2)]
    with pytest.raises(dsio.DsioError, match="goes from 1 to 2 channels"):
        stored("a.flac", b"".join(parts), audio="wav")
    assert ffmpeg.samples(stored("a.flac", b"".join(parts), audio="wav,stereo")).shape == (2, 17640)


def test_a_video_keeps_every_sound_track(stored, ffmpeg):
    inputs = f"{pictures(0.5)} -f lavfi -i sine=300:d=0.5 -f lavfi -i sine=500:d=0.5 -map 0 -map 1 -map 2"
    marks = "-disposition:a:0 0 -disposition:a:1 default -metadata:s:a:0 language=deu -c:a flac"
    path = stored("a.mkv", ffmpeg.make("a.mkv", f"{inputs} {marks}").read_bytes(), video="h264")
    assert [pitches(ffmpeg.samples(path, f"-map 0:a:{n}"), 44100) for n in (0, 1)] == [[500], [300]]
    assert ffmpeg.stream(path, "a:1")["tags"]["language"] == "deu"


@pytest.mark.parametrize(("name", "codec"), [("a.m4a", "aac"), ("a.ogg", "libopus")])
def test_the_other_streams_of_a_sound_are_dropped_only_on_request(stored, ffmpeg, name, codec):
    stems = f"-f lavfi -i sine=300:d=0.5 -f lavfi -i sine=500:d=0.5 -map 0 -map 1 -c:a {codec} -ar 48000"
    data = ffmpeg.make(name, stems).read_bytes()
    with pytest.raises(dsio.DsioError, match=rf"{name}: it holds 2 sound streams.*flac,first_stream"):
        stored(name, data, audio="flac")
    assert pitches(ffmpeg.samples(stored(name, data, audio="flac,first_stream")), 48000) == [300]


@pytest.mark.parametrize("format", ["flac", "wav"])
def test_resampling_does_not_clip(convert, ffmpeg, tmp_path, format):
    result = convert({"a.wav": sound_file(square(0.98), 44100)}, audio=f"{format},rate=16000")
    (ours,) = ffmpeg.samples(write(tmp_path, {"stored": result.rows[0]["audio"]}) / "stored")
    (expected,) = ffmpeg.samples(
        result.source / "a.wav", "-af aformat=flt,aresample=16000:filter_size=256:cutoff=0.955"
    )
    gain = np.abs(ours).max() / np.abs(expected).max()
    assert (np.abs(expected).max() > 1.1, 0.95 < np.abs(ours).max() < 0.99) == (True, True)
    assert np.abs(ours - gain * expected)[100:-100].max() < 0.01
    assert result.warned("turned down")


@pytest.mark.parametrize("format", ["opus", "mp3"])
def test_a_lossy_codec_does_not_clip(stored, ffmpeg, format):
    assert 0.85 < np.abs(ffmpeg.samples(stored("a.wav", sound_file(square(0.98), 44100), audio=format))).max() <= 1


def test_a_videos_sound_does_not_clip(stored, ffmpeg, tmp_path):
    loud = write(tmp_path, {"loud.wav": sound_file(square(0.98), 44100)}) / "loud.wav"
    original = ffmpeg.make("a.mkv", f"{pictures(0.5)} -i {loud} -c:a flac")
    assert 0.85 < np.abs(ffmpeg.samples(stored("a.mkv", original.read_bytes(), video="h264"))).max() <= 1


def test_sound_at_full_scale_keeps_its_level_where_nothing_overshoots(stored, ffmpeg):
    samples = np.array([-32768, 32767, 0] * 100, np.int16)
    assert np.array_equal(ffmpeg.samples(stored("a.wav", sound_file(samples), audio="flac"))[0] * 32768, samples)


def test_floats_far_above_full_scale_stay_floats_or_are_rejected(stored, ffmpeg):
    data = sound_file(square(30, channels=2), subtype="FLOAT")
    with pytest.raises(dsio.DsioError, match=r"has a sample of 30.*--audio wav"):
        stored("a.wav", data, audio="flac")
    assert np.array_equal(ffmpeg.samples(stored("a.wav", data, audio="wav,mono")), square(30).T)


@pytest.mark.parametrize(
    ("name", "codec", "bits"),
    [("a.m4a", "alac", 24), ("a.wv", "wavpack", 24), ("a.mka", "pcm_f32le", 24), ("a.m4a", "aac", 16)],
)
def test_bits_beyond_16_are_kept_from_any_container(stored, ffmpeg, name, codec, bits):
    original = ffmpeg.make(name, f"-f lavfi -i aevalsrc=0.3*sin(999*t):d=0.1 -c:a {codec}")
    path = stored(name, original.read_bytes(), audio="flac")
    assert int(ffmpeg.stream(path, "a")["bits_per_raw_sample"]) == bits
    assert np.abs(ffmpeg.samples(path)[:, :4000] - ffmpeg.samples(original)[:, :4000]).max() <= 2 ** (1 - bits)


def test_a_request_without_the_newer_settings_keeps_its_place_in_a_jobs_id():
    released = {"format": "mp3", "quality": 90, "max_side": None, "rate": None, "bitrate": None, "mono": 0, "crf": 23}
    steps = [Transcode(audio=TranscodeSettings.parse("audio", text)) for text in ("mp3", "mp3,stereo")]
    assert [step.fingerprint() for step in steps] == [{"Audio": released}, {"Audio": released | {"stereo": 1}}]
