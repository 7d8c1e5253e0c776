"""Sound in another format, rate or number of channels, a block at a time."""

import io
import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np
import soundfile

from dsio.errors import MediaError
from dsio.features.arrays import Numbers
from dsio.features.media import audio, audio_blocks
from dsio.features.media.containers import decoding
from dsio.features.media.encoded import Encoded
from dsio.features.media.requests import RATES, Request

_ENCODERS = {"opus": ("ogg", "libopus"), "mp3": ("mp3", "libmp3lame")}
_MOST_CHANNELS = {"mp3": 2, "opus": 8, "flac": 8}
_BITS_A_CHANNEL = {"opus": 48_000, "mp3": 80_000}
_LOUDEST = 1.25  # resampling and lossy decoders overshoot a little
BITEXACT = {"fflags": "+bitexact"}  # or each file gets a random serial number, and equal sound unequal bytes


def _stored_as(value: Encoded) -> tuple[str, str]:
    """Its format, if that is one that can be asked for, and libsndfile's name of its samples."""
    with value.open() as file, suppress(soundfile.SoundFileError), soundfile.SoundFile(file) as sound:
        formats = {"WAV": "wav", "WAVEX": "wav", "FLAC": "flac", "MP3": "mp3"}
        format = "opus" if sound.subtype == "OPUS" else formats.get(sound.format, "")
        is_plain = format != "wav" or sound.subtype.startswith(("PCM", "FLOAT", "DOUBLE"))
        return format if is_plain else "", sound.subtype
    return "", ""


def uniform_blocks(value: Encoded, rate: int, channels: int) -> Iterator[Numbers]:
    """As (frames, channels), at one rate."""
    import soxr

    for own_rate, run in itertools.groupby(audio_blocks.blocks(value), lambda block: block.rate):
        mixed = (audio.with_channels(block.samples, own_rate, channels) for block in run)
        if own_rate == rate:
            yield from mixed
            continue
        resampler = soxr.ResampleStream(own_rate, rate, channels)
        yield from (resampler.resample_chunk(np.ascontiguousarray(samples, np.float32)) for samples in mixed)
        yield resampler.resample_chunk(np.zeros((0, channels), np.float32), last=True)


def layout_of(channels: int) -> str:
    """FFmpeg's own choice for 3 or 4 channels is one that Opus does not have."""
    return {3: "3.0", 4: "quad"}.get(channels, f"{channels}c")


def as_frames(blocks: Iterator[Numbers], rate: int, layout: str) -> Iterator[Any]:
    """For FFmpeg's encoders."""
    import av

    position = 0
    for samples in filter(len, blocks):
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples, np.float32).reshape(1, -1), "flt", layout)
        frame.rate, frame.pts, frame.time_base = rate, position, Fraction(1, rate)
        position += len(samples)
        yield frame


def _checked(blocks: Iterator[Numbers], value: Encoded, warn: Callable[[str, str], None]) -> Iterator[Numbers]:
    count = 0
    for samples in blocks:
        if samples.dtype.kind == "f" and np.abs(samples).max(initial=0) > _LOUDEST:
            warn("clipped", f"--audio clips sound that is louder than full scale, such as {value}")
        count += len(samples)
        yield samples
    if not count:  # the encoders would write no file at all
        raise MediaError(f"{value} has no sound, or less than one sample of it")


def transcode(value: Encoded, request: Request, warn: Callable[[str, str], None]) -> tuple[bytes, str] | None:
    """The bytes and their extension. None for a file that is as it was asked for."""
    import av

    (own_rate, own_channels), (own_format, subtype) = audio_blocks.rate_and_channels(value), _stored_as(value)
    format, rate = request.format, request.rate or own_rate
    channels = 1 if request.mono else min(own_channels, _MOST_CHANNELS.get(format, own_channels))
    if (own_format, own_rate, own_channels) == (format, rate, channels) and not value.segment:
        return None
    file = io.BytesIO()
    if format not in _ENCODERS:
        depth = "PCM_24" if subtype in ("PCM_24", "PCM_32", "FLOAT", "DOUBLE") else "PCM_16"
        with decoding(value, "sound"), soundfile.SoundFile(file, "w", rate, channels, depth, format=format) as sound:
            for samples in _checked(uniform_blocks(value, rate, channels), value, warn):
                sound.write(samples)
        return file.getvalue(), format
    rate = min((allowed for allowed in RATES[format] if allowed >= rate), default=RATES[format][0])
    name, codec = _ENCODERS[format]
    with decoding(value, "sound"), av.open(file, "w", format=name, container_options=BITEXACT) as container:
        layout, blocks = layout_of(channels), _checked(uniform_blocks(value, rate, channels), value, warn)
        stream: Any = container.add_stream(codec, rate=rate, layout=layout)
        stream.bit_rate = request.bitrate or min(_BITS_A_CHANNEL[format], 4 * rate) * channels
        for frame in itertools.chain(as_frames(blocks, rate, layout), [None]):
            container.mux(stream.encode(frame))
    return file.getvalue(), format
