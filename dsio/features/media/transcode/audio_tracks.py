"""The sound tracks of a video that is transcoded, each as AAC that starts with the first frame."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dsio.errors import EmptySegmentError, MediaError
from dsio.features.arrays import Numbers
from dsio.features.media import audio_blocks, audio_writing, channels, segments
from dsio.features.media.containers import sound_streams
from dsio.features.media.encoded import StoredMedia
from dsio.features.media.segments import Segment
from dsio.features.media.transcode import headroom
from dsio.features.media.transcode.audio import Warn, loudest_after_mixing, uniform_blocks, warn_if_turned_down
from dsio.features.types import Audio

_AAC_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)
_SURROUND_RATES = (44100, 48000)  # at a lower rate, FFmpeg's encoder cuts away most of an LFE channel's bass


class Track(NamedTuple):
    """One sound stream of a video."""

    number: int  # its place in `sound_streams`
    rate: int
    channels: int
    delay: float  # the seconds from the first frame to the first sample
    language: str | None


def tracks_of(container: Any, video: Any) -> list[Track]:
    """Return the sound streams that FFmpeg can decode, with the one that a player plays first."""
    first_frame = (video.start_time or 0) * video.time_base
    return [
        Track(
            number,
            stream.rate,
            stream.layout.nb_channels,
            float((stream.start_time or 0) * stream.time_base - first_frame),
            stream.language,
        )
        for number, stream in enumerate(sound_streams(container))
        if stream.codec_context and stream.rate  # a broadcast may list a stream that it never sends
    ]


def _samples(sound: StoredMedia, track: Track, rate: int, layout: str, mix_to: int | None) -> Iterator[Numbers]:
    """Yield the samples from the time of the first frame on."""
    start, end = sound.segment or Segment(0, None)
    start, end = start - track.delay, end and end - track.delay
    if start < 0:
        silence = min(0, end or 0) - start
        yield np.zeros((round(silence * rate), mix_to or channels.count_of(layout)), np.float32)
    if end is None or end > 0:
        path = segments.join(sound.whole().path or "", Segment(max(0, start), end) if start > 0 or end else None)
        try:
            yield from uniform_blocks(replace(sound, path=path), rate, layout, mix_to, track.number)
        except EmptySegmentError:  # the sound ends before the pictures do
            return


def as_aac(video: StoredMedia, track: Track, mix_to: int | None, warn: Warn) -> bytes | None:
    """Return one track as an MP4 file of its own, or None if it has no samples in this segment."""
    sound = replace(video, kind=Audio())
    own_layout = audio_blocks.layout(sound, track.number)
    layout = audio_writing.stored_layout("aac", channels.unnamed(mix_to) if mix_to else own_layout)
    if layout is None:
        raise MediaError(
            f"{video} has sound with the channel layout {own_layout}, which AAC cannot hold. "
            "Give --video h264,stereo to mix the channels, or leave out --video to keep them"
        )
    rate = track.rate if track.rate in (_SURROUND_RATES if channels.count_of(layout) > 2 else _AAC_RATES) else 48000
    try:
        data, decibels = headroom.write_unclipped(
            partial(_samples, sound, track, rate, own_layout, mix_to),
            partial(audio_writing.write_lossy, rate=rate, layout=layout, format="aac", bitrate=None),
            is_lossy=True,
            loudest=loudest_after_mixing(own_layout, mix_to),
        )
    except headroom.TooLoudError as error:
        raise MediaError(f"{video} {error}, so its sound would clip. Leave out --video to keep it") from None
    warn_if_turned_down(video, decibels, warn)
    return data
