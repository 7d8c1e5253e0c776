"""A video as H.264 in MP4: upright, with its frames' own times, and with its sound."""

import heapq
import io
import itertools
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np

from dsio.errors import EmptySegmentError, MediaError
from dsio.features.arrays import Numbers
from dsio.features.media.containers import decoding, is_mp4, open_container, picture_streams, sound_streams
from dsio.features.media.encoded import Encoded
from dsio.features.media.requests import Request
from dsio.features.media.segments import Segment, joined
from dsio.features.media.transcode_audio import BITEXACT, as_frames, layout_of, uniform_blocks
from dsio.features.media.video import REPEATABLE_X264
from dsio.features.media.video_reader import VideoReader
from dsio.features.types import Audio, Video

_TICK = Fraction(1, 90_000)
_BT601 = 6  # FFmpeg's number for the matrix by which it turns RGB into YUV
_AAC_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)


class _Sound(NamedTuple):
    rate: int
    channels: int
    delay: float  # from the first frame to the first sample


def _looked_at(value: Encoded, request: Request) -> tuple[bool, _Sound | None, Any]:
    """Whether it is as it was asked for, its sound, and the shape of its pixels."""
    with value.open() as file, decoding(value, "video"), open_container(file) as container:
        if not (streams := picture_streams(container)) or not streams[0].codec_context:
            raise MediaError(f"{value} holds no video that FFmpeg knows")
        video, sound = streams[0], None
        size, context = (video.width, video.height), video.codec_context
        is_h264 = (context.name, context.pix_fmt) == ("h264", "yuv420p") and is_mp4(container)
        for stream in [it for it in sound_streams(container) if it.codec_context][:1]:
            delay = (stream.start_time or 0) * stream.time_base - (video.start_time or 0) * video.time_base
            sound = _Sound(stream.rate if stream.rate in _AAC_RATES else 48000, stream.layout.nb_channels, float(delay))
        return is_h264 and request.fitted(*size) == size and not value.segment, sound, video.sample_aspect_ratio


def _samples(value: Encoded, sound: _Sound) -> Iterator[Numbers]:
    """From the time of the first frame on."""
    start, end = value.segment or Segment(0, None)
    start, end = start - sound.delay, end and end - sound.delay
    if start < 0:
        yield np.zeros((round(-start * sound.rate), sound.channels), np.float32)
    if end is None or end > 0:
        path = joined(value.whole().path or "", Segment(max(0, start), end) if start > 0 or end else None)
        try:
            yield from uniform_blocks(replace(value, kind=Audio(), path=path), sound.rate, sound.channels)
        except EmptySegmentError:  # the sound ends before the pictures do
            return


def _lasting_to_the_end(packets: list[Any], delay: int) -> list[Any]:
    """MP4 states its length by the times of decoding, which lag far behind where the last frames are sparse.

    `delay` is how far they lag at the start.
    """
    if packets:
        end, last = max(it.pts + it.duration for it in packets), packets[-1]
        last.duration = max(last.duration, end - last.dts - delay)
    return packets


def transcode(value: Encoded, request: Request) -> tuple[bytes, str] | None:
    """The bytes and their extension. None for a file that is as it was asked for."""
    is_as_asked, sound, pixel_shape = _looked_at(value, request)
    if is_as_asked:
        return None
    file = io.BytesIO()
    with VideoReader(replace(value, kind=Video())) as reader, decoding(value, "video"):
        fps = Fraction(reader.get_metadata()["video"]["fps"][0] or 25).limit_denominator(1001)
        first = next(reader, None)
        if first is None:
            raise MediaError(f"{value} has no frames")
        width, height = (max(2, side - side % 2) for side in request.fitted(*first["data"].shape[:0:-1]))
        with av.open(file, "w", format="mp4", container_options=BITEXACT) as container:
            options = {"crf": str(request.crf), "preset": "veryfast", **REPEATABLE_X264}
            video: Any = container.add_stream("libx264", rate=fps, options=options, width=width, height=height)
            video.pix_fmt, video.codec_context.time_base, video.codec_context.colorspace = "yuv420p", _TICK, _BT601
            if pixel_shape and pixel_shape != 1:
                video.codec_context.sample_aspect_ratio = pixel_shape

            def pictures() -> Iterator[tuple[Any, Any]]:
                tick = -1
                for picture in itertools.chain([first], reader):
                    frame = av.VideoFrame.from_ndarray(
                        np.ascontiguousarray(picture["data"].transpose(1, 2, 0)), "rgb24"
                    )
                    frame = frame.reformat(width, height, "yuv420p", dst_colorspace="ITU601", interpolation="BICUBIC")
                    tick = max(tick + 1, round((picture["pts"] - first["pts"]) / _TICK))
                    frame.pts, frame.time_base, frame.duration = tick, _TICK, round(1 / fps / _TICK)
                    yield video, frame

            tracks = [pictures()]
            if sound:
                layout = layout_of(sound.channels)
                audio = container.add_stream("aac", rate=sound.rate, layout=layout)
                tracks.append((audio, frame) for frame in as_frames(_samples(value, sound), sound.rate, layout))
            delay = 0
            for stream, frame in heapq.merge(*tracks, key=lambda it: it[1].time):
                packets = stream.encode(frame)
                delay = max([delay, *(-it.dts for it in packets if stream is video)])
                container.mux(packets)
            packets = video.encode()
            container.mux(_lasting_to_the_end(packets, max([delay, *(-it.dts for it in packets)])))
            if sound:
                container.mux(audio.encode())
    return file.getvalue(), "mp4"
