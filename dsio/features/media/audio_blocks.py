"""Decoding sound a block at a time: with libsndfile where that gives all of it, and otherwise with FFmpeg."""

import io
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import soundfile

from dsio.errors import MediaError
from dsio.features.arrays import Numbers
from dsio.features.media import framing
from dsio.features.media.containers import decoding, open_container
from dsio.features.media.encoded import Encoded

_BLOCK_SAMPLES = 2**20
_UNKNOWN_LENGTH = 2**62


class Block(NamedTuple):
    """Samples as (frames, channels), with the channels in WAV's order."""

    samples: Numbers
    rate: int


def _parts(value: Encoded) -> Iterator[BinaryIO]:
    with value.open() as file:
        parts = framing.joined_parts(file)
        for part in parts:
            yield file if len(parts) == 1 else io.BytesIO(framing.read_at(file, part.start, len(part)))


def _with_libsndfile(file: BinaryIO) -> Any:
    """None where it would fail or be wrong: it guesses an MP3's length, and keeps Vorbis' order of channels."""
    if framing.is_mpeg_audio(file):
        return None
    file.seek(0)
    with suppress(soundfile.SoundFileError):
        sound = soundfile.SoundFile(file)
        is_surround_ogg = sound.format == "OGG" and sound.channels > 2
        if 0 < sound.frames < _UNKNOWN_LENGTH and not is_surround_ogg and not sound.subtype.startswith("MPEG"):
            return sound
        if not sound.frames and sound.format != "OGG" and file.seek(0, io.SEEK_END) < 2**8:
            return sound  # it is empty indeed, and not written to a pipe
        sound.close()
    return None


def _libsndfile_blocks(sound: Any) -> Iterator[Block]:
    dtype = "float64" if sound.subtype in ("DOUBLE", "PCM_32") else "float32"
    frames = _BLOCK_SAMPLES // sound.channels
    with sound:
        while True:
            samples = sound.read(frames, dtype, always_2d=True)
            yield Block(samples, sound.samplerate)
            if len(samples) < frames:
                return


def _sound_stream(container: Any) -> Any:
    if not container.streams.audio or not container.streams.audio[0].codec_context:
        raise ValueError("it holds no sound that FFmpeg knows")
    return container.streams.audio[0]


def _ffmpeg_frames(container: Any) -> Iterator[Any]:
    import av

    has_frames = False
    for packet in container.demux(_sound_stream(container)):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if container.format.name != "mp3":  # there, it is the tags between joined files
                raise
            continue
        has_frames |= bool(frames)
        yield from frames
    if not has_frames:
        raise ValueError("it holds no samples")


def _ffmpeg_blocks(file: BinaryIO) -> Iterator[Block]:
    import av

    to_floats: dict[tuple[str, str, int], Any] = {}  # joined files may differ in all three
    with open_container(file) as container:
        for frame in _ffmpeg_frames(container):
            form = frame.format.name, frame.layout.name, frame.rate
            if form not in to_floats:
                to_floats[form] = av.AudioResampler(format="flt")
            for floats in to_floats[form].resample(frame):
                yield Block(floats.to_ndarray().reshape(floats.samples, -1), frame.rate)


def blocks(value: Encoded) -> Generator[Block, None, None]:
    """At least one. The rate and the number of channels may change where files were joined."""
    for part in _parts(value):
        if (sound := _with_libsndfile(part)) is not None:
            try:
                yield from _libsndfile_blocks(sound)
            except soundfile.SoundFileError as error:
                raise MediaError(f"{value} cannot be decoded as sound: it is cut or damaged ({error})") from None
        else:
            with decoding(value, "sound"):
                yield from _ffmpeg_blocks(part)


def seconds(value: Encoded) -> float:
    """How long it lasts, by its headers or its packets. Nothing is decoded."""
    total = 0.0
    for part in _parts(value):
        if (sound := _with_libsndfile(part)) is not None:
            with sound:
                total += sound.frames / sound.samplerate
        else:
            with decoding(value, "sound"), open_container(part) as container:
                stream = _sound_stream(container)
                ticks = sum(packet.duration or 0 for packet in container.demux(stream))
                total += float(ticks * stream.time_base) or (container.duration or 0) / 1e6
    return total
