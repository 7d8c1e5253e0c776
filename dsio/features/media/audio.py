"""Sound, through soundfile, and PyAV for what soundfile cannot read."""

import io
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import soundfile

from dsio.errors import MediaError, Misfit
from dsio.features.arrays import Numbers, cast_numbers
from dsio.features.media.encoded import Encoded
from dsio.features.types import Audio

_SUBTYPES = {"int16": "PCM_16", "int32": "PCM_32", "float32": "FLOAT", "float64": "DOUBLE"}


class DecodedAudio(dict[str, Any]):
    """`{"array", "sampling_rate", "path"}`, which remembers its file so that it need not be encoded again."""

    origin: Encoded


def _read_with_av(data: bytes) -> tuple[Numbers, int]:
    import av

    with av.open(io.BytesIO(data), "r") as container:
        stream = container.streams.audio[0]
        to_floats = av.AudioResampler(format="fltp")
        pieces = [part.to_ndarray() for frame in container.decode(stream) for part in to_floats.resample(frame)]
        return np.concatenate(pieces, axis=1).T, stream.rate


def _read(value: Encoded) -> tuple[Numbers, int]:
    """Samples as (frames, channels)."""
    data = value.read()
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as sound:
            dtype = "float64" if sound.subtype in ("DOUBLE", "PCM_32") else "float32"
            return sound.read(dtype=dtype, always_2d=True), sound.samplerate
    except (soundfile.SoundFileError, ValueError, MemoryError):
        try:
            return _read_with_av(data)
        except Exception as error:  # FFmpeg's errors derive from all kinds
            raise MediaError(f"{value} cannot be decoded as sound: {error}") from None


def decode(value: Encoded) -> DecodedAudio:
    feature = value.kind if isinstance(value.kind, Audio) else Audio()
    samples, rate = _read(value)
    if feature.mono:
        samples = samples.mean(axis=1, keepdims=True)
    if feature.sampling_rate not in (None, rate):
        import soxr

        samples, rate = soxr.resample(samples, rate, feature.sampling_rate), feature.sampling_rate
    decoded = DecodedAudio(
        array=samples[:, 0] if samples.shape[1] == 1 else samples.T, sampling_rate=rate, path=value.path
    )
    decoded.origin = value
    return decoded


def encode(value: Mapping[str, Any]) -> Encoded:
    rate = value["sampling_rate"]
    if isinstance(value, DecodedAudio):
        fresh = decode(value.origin)
        if fresh["sampling_rate"] == rate and np.array_equal(fresh["array"], value["array"], equal_nan=True):
            return replace(value.origin, kind=Audio())
    samples = np.asarray(value["array"])
    if (
        samples.ndim not in (1, 2)
        or samples.dtype.kind not in "if"
        or not isinstance(rate, int | np.integer)
        or rate <= 0
    ):
        raise Misfit(
            "sound needs a 1-D or 2-D array of floats or signed integers, and a positive integer sampling_rate"
        )
    if samples.dtype.name not in _SUBTYPES:
        samples = cast_numbers(samples, "float32" if samples.dtype.kind == "f" else "int16", rounding=False)
    if samples.ndim == 2 and (0 < samples.shape[0] <= samples.shape[1] or not samples.shape[1]):
        samples = samples.T  # the shorter side is the channels
    file = io.BytesIO()
    try:
        soundfile.write(file, samples, int(rate), _SUBTYPES[samples.dtype.name], format="WAV")
    except soundfile.SoundFileError as error:
        raise Misfit(f"the sound cannot be encoded: {error}") from None
    return Encoded(Audio(), _without_clock(file.getvalue()), None)


def _without_clock(wav: bytes) -> bytes:
    """libsndfile stamps float files with the time, so that equal sound would give unequal bytes."""
    peak = wav.find(b"PEAK", 0, wav.find(b"data"))
    return wav if peak < 0 else wav[: peak + 12] + bytes(4) + wav[peak + 16 :]
