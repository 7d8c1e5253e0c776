"""Sound as arrays: read with a feature's settings, and written as WAV."""

import io
import itertools
import posixpath
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import soundfile

from dsio.errors import TypeMismatch
from dsio.features.arrays import Numbers, cast_numbers
from dsio.features.media import audio_blocks
from dsio.features.media.audio_blocks import Block, blocks
from dsio.features.media.audio_writing import FLAC_CHANNELS, FLAC_RATE, without_clock, write_lossless
from dsio.features.media.channels import count_of, names_speakers, unnamed
from dsio.features.media.encoded import StoredMedia
from dsio.features.types import Audio, File
from dsio.storage import urls

_SUBTYPES = {"int16": "PCM_16", "int32": "PCM_32", "float32": "FLOAT", "float64": "DOUBLE"}


class DecodedAudio(dict[str, Any]):
    """`{"array", "sampling_rate", "path"}`, which remembers its file so that it need not be encoded again."""

    origin: StoredMedia


def with_channels(samples: Numbers, rate: int, channels: int, layout: str | None = None) -> Numbers:
    """Mix samples of the shape (frames, channels) to this many channels. `layout` is their own, where it is known."""
    if samples.shape[1] == channels:
        return samples
    if channels == 1:
        mean: Numbers = samples.mean(axis=1, keepdims=True)
        return mean
    if samples.shape[1] == 1 or not len(samples):
        return samples[:, :1].repeat(channels, axis=1)
    import av

    if not (layout and names_speakers(layout) and count_of(layout) == samples.shape[1]):
        layout = f"{samples.shape[1]}c"  # the usual layout of this many channels, as in Hugging Face
    interleaved = np.ascontiguousarray(samples, np.float32).reshape(1, -1)
    frame = av.AudioFrame.from_ndarray(interleaved, format="flt", layout=layout)
    frame.rate = rate
    mixer = av.AudioResampler(format="flt", layout=f"{channels}c")
    mixed = [part.to_ndarray() for part in (*mixer.resample(frame), *mixer.resample(None))]
    return np.concatenate(mixed, axis=1).reshape(-1, channels)


def _with_rate(samples: Numbers, rate: int, wanted: int) -> Numbers:
    if rate == wanted:
        return samples
    import soxr

    resampled: Numbers = soxr.resample(samples, rate, wanted)
    return resampled


def _concatenated(arrays: list[Numbers]) -> Numbers:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def concatenate(pieces: Iterable[Block], feature: Audio) -> Block:
    """Unless the feature says otherwise, with the first block's rate and the most channels that any has."""
    runs = [
        Block(_concatenated([block.samples for block in run]), rate)
        for (rate, _), run in itertools.groupby(pieces, lambda block: (block.rate, block.samples.shape[1]))
    ]
    rate = feature.sampling_rate or runs[0].rate
    channels = 1 if feature.mono else feature.num_channels or max(run.samples.shape[1] for run in runs)
    alike = [_with_rate(with_channels(run.samples, run.rate, channels), run.rate, rate) for run in runs]
    return Block(_concatenated(alike), rate)


def decode(value: StoredMedia) -> DecodedAudio:
    """All of it, with the settings of its feature."""
    whole = value if value.segment else replace(value, data=value.read())  # one request, where it lies on a store
    samples, rate = concatenate(blocks(whole), value.kind if isinstance(value.kind, Audio) else Audio())
    decoded = DecodedAudio(
        array=samples[:, 0] if samples.shape[1] == 1 else samples.T, sampling_rate=rate, path=value.path
    )
    decoded.origin = value
    return decoded


def extract_segment(value: StoredMedia) -> StoredMedia:
    """A segment as a file of its own, which decodes to the same samples."""
    samples, rate = concatenate(blocks(value), Audio())
    name = posixpath.splitext(urls.base_name(value.whole().path or ""))[0]
    name += f"_{value.segment.start:g}" if value.segment else ""
    layout = audio_blocks.layout(value) if samples.shape[1] > 2 else None
    if layout is None or count_of(layout) != samples.shape[1]:
        layout = unnamed(samples.shape[1])
    for subtype, bits in (("PCM_16", 16), ("PCM_24", 24)):
        scaled = samples * 2 ** (bits - 1)
        fits = -(2 ** (bits - 1)) <= scaled.min() and scaled.max() < 2 ** (bits - 1)
        if fits and np.array_equal(scaled, scaled.round()) and rate <= FLAC_RATE and samples.shape[1] <= FLAC_CHANNELS:
            return StoredMedia(Audio(), write_lossless([samples], rate, layout, "flac", subtype), f"{name}.flac")
    data = write_lossless([samples], rate, layout, "wav", _SUBTYPES[samples.dtype.name])
    return StoredMedia(Audio(), data, f"{name}.wav")


def check(value: StoredMedia) -> None:
    """Decode all of it, and keep none."""
    deque(blocks(value), 0)


def encode(value: Mapping[str, Any], kind: File) -> StoredMedia:
    """Its own file, if that holds these samples or gives them when it is read as `kind`. Else a new one."""
    rate = value["sampling_rate"]
    if isinstance(value, DecodedAudio):
        for origin in (replace(value.origin, kind=it) for it in dict.fromkeys([kind, Audio()])):
            fresh = decode(origin)
            if fresh["sampling_rate"] == rate and np.array_equal(fresh["array"], value["array"], equal_nan=True):
                return origin
    samples = np.asarray(value["array"])
    if (
        samples.ndim not in (1, 2)
        or samples.dtype.kind not in "if"
        or not isinstance(rate, int | np.integer)
        or rate <= 0
    ):
        raise TypeMismatch(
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
        raise TypeMismatch(f"the sound cannot be encoded: {error}") from None
    return StoredMedia(Audio(), without_clock(file.getvalue()), None)
