"""Transcodes audio to another format, rate or number of channels, block by block."""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import soundfile

from dsio.errors import MediaError
from dsio.media import audio, audio_blocks, audio_writing, channels, framing
from dsio.media.audio_frames import Block
from dsio.media.containers import decoding
from dsio.media.encoded import StoredMedia
from dsio.media.transcode import headroom
from dsio.media.transcode.settings import RATES, TURNED_DOWN, TranscodeSettings
from dsio.schema.arrays import Numbers

Warn = Callable[[str, str], None]

_BITRATE_PER_CHANNEL = {"opus": 48_000, "mp3": 80_000}
_FLOATS = ("FLOAT", "DOUBLE")
_MAX_BYTES_IN_MEMORY = 2**22


def stored_as(value: StoredMedia) -> tuple[str, str]:
    """Return the file's `--audio` format, such as "flac", or "" for any other, and its libsndfile subtype or ""."""
    with value.open() as file, suppress(soundfile.SoundFileError), soundfile.SoundFile(file) as header:
        formats = {"WAV": "wav", "WAVEX": "wav", "FLAC": "flac", "MP3": "mp3"}
        format = "opus" if header.subtype == "OPUS" else formats.get(header.format, "")
        is_plain = format != "wav" or header.subtype.startswith(("PCM", *_FLOATS))
        return format if is_plain else "", header.subtype
    return "", ""


def uniform_blocks(value: StoredMedia, rate: int, layout: str, mix_to: int | None, track: int = 0) -> Iterator[Numbers]:
    """Decode (frames, channels) blocks, resampled to `rate` and mixed from `layout` to `mix_to` channels, if set."""
    import soxr

    count = mix_to or channels.count_of(layout)

    def mixed(block: Block) -> Numbers:
        if not mix_to and block.samples.shape[1] > count:
            raise MediaError(
                f"{value} goes from {count} to {block.samples.shape[1]} channels, and a transcoded file has one number "
                "of them. To mix them, add the setting stereo or mono"
            )
        return audio.with_channels(block.samples, block.rate, count, layout)

    for source_rate, run in itertools.groupby(audio_blocks.blocks(value, track), lambda block: block.rate):
        if source_rate == rate:
            yield from map(mixed, run)
            continue
        resampler = soxr.ResampleStream(source_rate, rate, count)
        yield from (resampler.resample_chunk(np.ascontiguousarray(mixed(block), np.float32)) for block in run)
        yield resampler.resample_chunk(np.zeros((0, count), np.float32), last=True)


def loudest_after_mixing(layout: str, mix_to: int | None) -> float:
    """Return the highest peak to attenuate rather than reject. It is higher for a stereo mix, which sums channels."""
    return headroom.LOUDEST * (max(1, channels.count_of(layout) / 2) if mix_to == 2 else 1)


def warn_if_attenuated(value: StoredMedia, decibels: float, warn: Warn) -> None:
    if decibels:
        warn(
            TURNED_DOWN,
            f"sound that would clip when it is transcoded is turned down, such as {value} by {decibels:.1f} dB",
        )


def _layout_in(format: str, layout: str, value: StoredMedia) -> str:
    if stored := audio_writing.stored_layout(format, layout):
        return stored
    described = f"the channel layout {layout}" if channels.names_speakers(layout) else layout
    raise MediaError(
        f"{value} has {described}, which {format} cannot hold. Give --audio wav to keep every channel, "
        f"or --audio {format},stereo or {format},mono to mix them"
    )


def matches_settings(value: StoredMedia, settings: TranscodeSettings) -> bool:
    """Return whether `transcode` would leave this audio as it is."""
    if value.segment or stored_as(value)[0] != settings.format:
        return False
    rate, count = audio_blocks.rate_and_channels(value)
    return settings.rate in (None, rate) and settings.channels in (None, count)


def _in_memory_if_small(value: StoredMedia) -> StoredMedia:
    """Read a small file once, because transcoding opens it several times, and decoders make many small reads."""
    if value.data is not None or value.segment:
        return value
    with value.open() as file:
        size = file.seek(0, io.SEEK_END)
        return replace(value, data=framing.read_at(file, 0, size)) if size <= _MAX_BYTES_IN_MEMORY else value


def transcode(value: StoredMedia, settings: TranscodeSettings, warn: Warn) -> tuple[bytes, str] | None:
    """Resample, mix and re-encode audio. Return its bytes and extension, or None if it already fits the settings."""
    value = _in_memory_if_small(value)
    if matches_settings(value, settings):
        return None
    source = audio_blocks.audio_format(value)
    format, rate = settings.format, settings.rate or source.rate
    if source.tracks > 1 and not settings.first_stream:
        raise MediaError(
            f"{value} holds {source.tracks} sound streams, of which only one would stay. Leave out --audio to keep "
            f"all, or give --audio {format},first_stream if the default one is enough"
        )
    layout = _layout_in(format, channels.unnamed(settings.channels) if settings.channels else source.layout, value)
    write: Callable[[Iterable[Numbers]], bytes]
    if is_lossy := format in RATES:
        rate = min((allowed for allowed in RATES[format] if allowed >= rate), default=RATES[format][0])
        bitrate = settings.bitrate or min(_BITRATE_PER_CHANNEL[format], 4 * rate) * channels.count_of(layout)
        write = partial(audio_writing.write_lossy, rate=rate, layout=layout, format=format, bitrate=bitrate)
    else:
        depth = "PCM_24" if source.has_over_16_bits else "PCM_16"
        write = partial(audio_writing.write_lossless, rate=rate, layout=layout, format=format, subtype=depth)
    read = partial(uniform_blocks, value, rate, source.layout, settings.channels)
    stays_float = format == "wav" and stored_as(value)[1] in _FLOATS  # This matters only above full scale.
    with decoding(value, "sound"):
        try:
            loudest = 1 if stays_float else loudest_after_mixing(source.layout, settings.channels)
            data, decibels = headroom.write_unclipped(read, write, is_lossy=is_lossy, loudest=loudest)
        except headroom.TooLoudError as error:
            if format != "wav":
                raise MediaError(f"{value} {error}, so {format} would clip it. --audio wav keeps it") from None
            data, decibels = audio_writing.write_lossless(read(), rate, layout, "wav", "FLOAT"), 0
    if data is None:
        raise MediaError(f"{value} has no sound, or less than one sample of it")
    warn_if_attenuated(value, decibels, warn)
    return data, format
