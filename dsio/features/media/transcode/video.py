"""A video as H.264 in MP4: upright, with its frames' own times, and with its sound."""

import heapq
import io
import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import av
from av.stream import Disposition

from dsio.errors import MediaError
from dsio.features.media.audio_writing import BITEXACT
from dsio.features.media.containers import decoding, is_mp4, open_container, picture_streams
from dsio.features.media.encoded import StoredMedia
from dsio.features.media.requests import TranscodeSettings
from dsio.features.media.transcode import audio_tracks
from dsio.features.media.transcode.audio import Warn
from dsio.features.media.transcode.frame_encoders import ExactPictures, LossyPictures, states_its_curve
from dsio.features.media.video_decoder import Timed, Turn, is_deep_grey
from dsio.features.media.video_reader import VideoReader, decoded_frames
from dsio.features.types import Video

_TICK = Fraction(1, 90_000)
_LONGEST_STEP_BACK = 0.2  # seconds; after a longer one, another video has been joined to the first
_DOLBY_VISION_TAGS = ("dvh1", "dvhe", "dva1", "dvav", "dav1")


class _Source(NamedTuple):
    """What the header of a video says."""

    is_as_asked: bool
    is_exact: bool  # its values are depths or classes, and no colours
    pixel_shape: Fraction | None
    tracks: list[audio_tracks.Track]
    is_tagged_dolby_vision: bool


def _inspect(value: StoredMedia, request: TranscodeSettings, is_mask: bool) -> _Source:
    with value.open() as file, decoding(value, "video"), open_container(file) as container:
        if not (streams := picture_streams(container)) or not streams[0].codec_context:
            raise MediaError(f"{value} holds no video that FFmpeg knows")
        video, tracks = streams[0], audio_tracks.tracks_of(container, streams[0])
        size, context = (video.width, video.height), video.codec_context
        if not all(size):
            raise MediaError(f"{value} has no frames")
        is_exact = is_mask or bool(context.format and is_deep_grey(context.format))
        is_h264 = context.name == "h264" and context.pix_fmt in ("yuv420p", "yuv420p10le") and is_mp4(container)
        is_as_asked = (
            (is_h264 or is_exact)
            and request.fitted(*size) == size
            and all(request.channels in (None, track.channels) for track in tracks)
            and not value.segment
        )
        if len(streams) > 1 and not (is_as_asked or request.first_stream):
            raise MediaError(
                f"{value} holds {len(streams)} video streams, of which only one would stay. Leave out --video to keep "
                "all, or give --video h264,first_stream if the default one is enough"
            )
        is_dolby_vision = is_mp4(container) and context.codec_tag in _DOLBY_VISION_TAGS
        return _Source(is_as_asked, is_exact, video.sample_aspect_ratio, tracks, is_dolby_vision)


def _ticks(frames: Iterable[Timed], frame_ticks: int) -> Iterator[tuple[Any, int]]:
    """Yield each frame with its time from the first. Where the times start again, the frames follow on."""
    tick, origin = -1, None
    for frame, seconds in frames:
        if origin is None:
            origin = seconds
        elif seconds - origin < tick * _TICK - _LONGEST_STEP_BACK:
            origin = seconds - float((tick + frame_ticks) * _TICK)
        tick = max(tick + 1, round((seconds - origin) / _TICK))
        yield frame, tick


def _video_packets(
    stream: Any, pictures: LossyPictures | ExactPictures, frames: Iterable[Timed], fps: Fraction
) -> Iterator[Any]:
    """Encode the frames.

    MP4 states its length by the times of decoding, which lag far behind where the last frames are sparse. So the last
    packet is made to last until the end of the last frame.
    """
    frame_ticks, delay = round(1 / fps / _TICK), 0
    for source, tick in _ticks(frames, frame_ticks):
        frame = pictures.convert(source)
        frame.pts, frame.time_base, frame.duration = tick, _TICK, frame_ticks
        packets = stream.encode(frame)
        delay = max([delay, *(-packet.dts for packet in packets)])
        yield from packets
    if packets := stream.encode():
        delay = max([delay, *(-packet.dts for packet in packets)])
        end, last = max(packet.pts + packet.duration for packet in packets), packets[-1]
        last.duration = max(last.duration, end - last.dts - delay)
    yield from packets


def _copied_packets(source: Any, stream: Any) -> Iterator[Any]:
    for packet in source.demux(audio=0):
        if packet.size:
            packet.stream = stream
            yield packet


def _add_sound(container: Any, sounds: list[tuple[audio_tracks.Track, bytes]], stack: ExitStack) -> list[Iterator[Any]]:
    """Add a stream for each encoded track, and return the packets of each. The first is the default."""
    packets: list[Iterator[Any]] = []
    for track, data in sounds:
        source = stack.enter_context(open_container(io.BytesIO(data)))
        stream = container.add_stream_from_template(source.streams.audio[0])
        stream.disposition = 0 if packets else Disposition.default.value
        if track.language:
            stream.metadata["language"] = track.language
        packets.append(_copied_packets(source, stream))
    return packets


def _pictures(
    value: StoredMedia, first: Any, request: TranscodeSettings, source: _Source
) -> LossyPictures | ExactPictures:
    if (source.is_tagged_dolby_vision or "DOVI_RPU_BUFFER" in first.side_data) and not states_its_curve(first):
        raise MediaError(
            f"{value} is Dolby Vision without an HDR10 or HLG picture beneath it, so its colours would come out wrong. "
            "Leave out --video to keep it"
        )
    if not source.is_exact:
        return LossyPictures(first, request)
    if not ExactPictures.can_store(first.format):
        raise MediaError(
            f"{value} holds depths or classes as {first.format.name}, which cannot be resized or cut without loss. "
            "Leave out max_side and --media embed to keep the file as it is"
        )
    return ExactPictures(first, request)


def transcode(value: StoredMedia, request: TranscodeSettings, warn: Warn, is_mask: bool) -> tuple[bytes, str] | None:
    """Return the new file's bytes and extension, or None for a file that is to stay as it is."""
    source = _inspect(value, request, is_mask)
    if source.is_as_asked:
        return None
    file = io.BytesIO()
    with VideoReader(replace(value, kind=Video())) as reader, decoding(value, "video"), ExitStack() as stack:
        fps = Fraction(reader.get_metadata()["video"]["fps"][0] or 25).limit_denominator(1001)
        frames = decoded_frames(reader)
        if (first := next(frames, None)) is None:
            raise MediaError(f"{value} has no frames")
        pictures = _pictures(value, first.frame, request, source)
        encoded = ((track, audio_tracks.as_aac(value, track, request.channels, warn)) for track in source.tracks)
        sounds = [(track, data) for track, data in encoded if data]
        container = stack.enter_context(av.open(file, "w", format="mp4", container_options=BITEXACT))
        video = pictures.add_stream(container, fps)
        video.codec_context.time_base = _TICK
        if (shape := source.pixel_shape) and shape != 1:
            video.codec_context.sample_aspect_ratio = 1 / shape if Turn.of(first.frame).swaps_axes else shape
        streams = [_video_packets(video, pictures, itertools.chain([first], frames), fps)]
        streams += _add_sound(container, sounds, stack)
        for packet in heapq.merge(*streams, key=lambda packet: packet.dts * packet.time_base):
            container.mux(packet)
    return file.getvalue(), "mp4"
