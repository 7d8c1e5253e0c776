"""Transcodes a video to H.264 in MP4. The result is upright and keeps its frame times and audio."""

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
from dsio.media.audio_writing import BITEXACT
from dsio.media.containers import decoding, is_mp4, open_container, video_streams
from dsio.media.encoded import StoredMedia
from dsio.media.transcode import audio_tracks
from dsio.media.transcode.audio import Warn
from dsio.media.transcode.frame_encoders import LosslessEncoder, LossyEncoder, has_transfer_function
from dsio.media.transcode.settings import TranscodeSettings
from dsio.media.video_decoder import Rotation, TimedFrame, is_deep_grey
from dsio.media.video_reader import VideoReader, decoded_frames
from dsio.schema.types import Video

_TICK = Fraction(1, 90_000)
_MAX_STEP_BACK = 0.2  # A jump back by more seconds than this marks a concatenated video.
_DOLBY_VISION_TAGS = ("dvh1", "dvhe", "dva1", "dvav", "dav1")


class _Source(NamedTuple):
    matches_settings: bool
    is_exact: bool  # whether pixels are depths or class ids, which must be encoded losslessly
    pixel_aspect_ratio: Fraction | None
    tracks: list[audio_tracks.Track]
    is_tagged_dolby_vision: bool


def _inspect(value: StoredMedia, settings: TranscodeSettings, is_mask: bool) -> _Source:
    with value.open() as file, decoding(value, "video"), open_container(file) as container:
        if not (streams := video_streams(container)) or not streams[0].codec_context:
            raise MediaError(f"{value} holds no video that FFmpeg knows")
        video, tracks = streams[0], audio_tracks.tracks_of(container, streams[0])
        size, context = (video.width, video.height), video.codec_context
        if not all(size):
            raise MediaError(f"{value} has no frames")
        is_exact = is_mask or bool(context.format and is_deep_grey(context.format))
        is_h264 = context.name == "h264" and context.pix_fmt in ("yuv420p", "yuv420p10le") and is_mp4(container)
        matches_settings = (
            (is_h264 or is_exact)
            and settings.fitted(*size) == size
            and all(settings.channels in (None, track.channels) for track in tracks)
            and not value.segment
        )
        if len(streams) > 1 and not (matches_settings or settings.first_stream):
            raise MediaError(
                f"{value} holds {len(streams)} video streams, of which only one would stay. Leave out --video to keep "
                "all, or give --video h264,first_stream if the default one is enough"
            )
        is_dolby_vision = is_mp4(container) and context.codec_tag in _DOLBY_VISION_TAGS
        return _Source(matches_settings, is_exact, video.sample_aspect_ratio, tracks, is_dolby_vision)


def _ticks(frames: Iterable[TimedFrame], frame_ticks: int) -> Iterator[tuple[Any, int]]:
    """Yield each frame with a strictly increasing 90 kHz timestamp from 0, also where the source's times restart."""
    tick, origin = -1, None
    for frame, seconds in frames:
        if origin is None:
            origin = seconds
        elif seconds - origin < tick * _TICK - _MAX_STEP_BACK:
            origin = seconds - float((tick + frame_ticks) * _TICK)
        tick = max(tick + 1, round((seconds - origin) / _TICK))
        yield frame, tick


def _video_packets(
    stream: Any, encoder: LossyEncoder | LosslessEncoder, frames: Iterable[TimedFrame], fps: Fraction
) -> Iterator[Any]:
    """Encode the frames and yield their packets.

    MP4 derives its duration from decoding times, which lag far behind when the last frames are sparse. The last
    packet is therefore extended to the end of the last frame.
    """
    frame_ticks, delay = round(1 / fps / _TICK), 0
    for source, tick in _ticks(frames, frame_ticks):
        frame = encoder.convert(source)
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


def _add_audio(container: Any, audio: list[tuple[audio_tracks.Track, bytes]], stack: ExitStack) -> list[Iterator[Any]]:
    """Add a stream for each encoded track, and return the packets of each. The first is the default."""
    packets: list[Iterator[Any]] = []
    for track, data in audio:
        source = stack.enter_context(open_container(io.BytesIO(data)))
        stream = container.add_stream_from_template(source.streams.audio[0])
        stream.disposition = 0 if packets else Disposition.default.value
        if track.language:
            stream.metadata["language"] = track.language
        packets.append(_copied_packets(source, stream))
    return packets


def _choose_encoder(
    value: StoredMedia, first: Any, settings: TranscodeSettings, source: _Source
) -> LossyEncoder | LosslessEncoder:
    if (source.is_tagged_dolby_vision or "DOVI_RPU_BUFFER" in first.side_data) and not has_transfer_function(first):
        raise MediaError(
            f"{value} is Dolby Vision without an HDR10 or HLG picture beneath it, so its colours would come out wrong. "
            "Leave out --video to keep it"
        )
    if not source.is_exact:
        return LossyEncoder(first, settings)
    if not LosslessEncoder.can_store(first.format):
        raise MediaError(
            f"{value} holds depths or classes as {first.format.name}, which cannot be resized or cut without loss. "
            "Leave out max_side and --media embed to keep the file as it is"
        )
    return LosslessEncoder(first, settings)


def transcode(value: StoredMedia, settings: TranscodeSettings, warn: Warn, is_mask: bool) -> tuple[bytes, str] | None:
    """Resize and re-encode a video. Return its bytes and "mp4", or None if it already matches the settings."""
    source = _inspect(value, settings, is_mask)
    if source.matches_settings:
        return None
    file = io.BytesIO()
    with VideoReader(replace(value, kind=Video())) as reader, decoding(value, "video"), ExitStack() as stack:
        fps = Fraction(reader.get_metadata()["video"]["fps"][0] or 25).limit_denominator(1001)
        frames = decoded_frames(reader)
        if (first := next(frames, None)) is None:
            raise MediaError(f"{value} has no frames")
        encoder = _choose_encoder(value, first.frame, settings, source)
        encoded = ((track, audio_tracks.as_aac(value, track, settings.channels, warn)) for track in source.tracks)
        audio = [(track, data) for track, data in encoded if data]
        container = stack.enter_context(av.open(file, "w", format="mp4", container_options=BITEXACT))
        video = encoder.add_stream(container, fps)
        video.codec_context.time_base = _TICK
        if (aspect := source.pixel_aspect_ratio) and aspect != 1:
            video.codec_context.sample_aspect_ratio = 1 / aspect if Rotation.of(first.frame).swaps_axes else aspect
        streams = [_video_packets(video, encoder, itertools.chain([first], frames), fps)]
        streams += _add_audio(container, audio, stack)
        for packet in heapq.merge(*streams, key=lambda packet: packet.dts * packet.time_base):
            container.mux(packet)
    return file.getvalue(), "mp4"
