"""Computes frame times and stream durations, also for containers that omit or misreport them."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np

from dsio.media.containers import is_mp4, open_container
from dsio.media.encoded import StoredMedia
from dsio.schema.arrays import Numbers

_TAILS = (5, 60)  # the last seconds in which to look for the real end, before reading the whole file


def _is_matroska(container: Any) -> bool:
    return bool(container.format.name.startswith("matroska"))


def _is_avi(container: Any) -> bool:
    """Return whether the container is AVI, which stores only decoding times. PyAV's `pts` is wrong with B-frames."""
    return bool(container.format.name == "avi")


def frame_rate(stream: Any) -> Fraction:
    return Fraction(stream.average_rate or stream.guessed_rate or 0)


def _frame_ticks(stream: Any) -> Fraction:
    rate = frame_rate(stream) if stream.type == "video" else 0
    return Fraction(1 / (rate * stream.time_base) if rate else 0)


def declared_start(container: Any, stream: Any) -> int | None:
    """Return the first frame's timestamp in MP4 or Matroska, else None: other streams may start at any packet."""
    return stream.start_time if is_mp4(container) or _is_matroska(container) else None


def _skip_unreliable_packets(packets: Iterator[Any]) -> Iterator[Any]:
    """Skip the first packets after a seek in an MPEG program stream, which may get another frame's timestamp."""
    count = 0
    for packet in packets:
        count += packet.pos is not None
        if count > 2 and packet.is_keyframe:
            yield packet
            yield from packets


def timed_frames(container: Any, stream: Any, is_at_start: bool) -> Iterator[tuple[Any, Fraction | None]]:
    """Yield the frames from the container's current position, each with its timestamp in `time_base` units.

    A frame without a timestamp is placed after the previous frame. Right after a seek, its timestamp is None.
    """
    is_avi, step = _is_avi(container), _frame_ticks(stream)
    expected = Fraction(0) if is_at_start else None
    previous: Fraction | None = None
    packets = container.demux(stream)
    if container.format.name == "mpeg" and not is_at_start:
        packets = _skip_unreliable_packets(packets)
    for frame in (frame for packet in packets for frame in packet.decode()):
        given = frame.dts if is_avi else frame.pts
        timestamp = expected if given is None else Fraction(given)
        yield frame, timestamp
        if is_avi and given is not None and previous is not None and given > previous:
            step = given - previous  # The last frames have no timestamps and need this step.
        previous, expected = timestamp, None if timestamp is None else timestamp + step


def _end_of_packets(container: Any, stream: Any) -> Fraction | None:
    """Return the end timestamp of the remaining packets, or None without a keyframe, as the last may be missed."""
    is_avi, step = _is_avi(container), _frame_ticks(stream)
    end, has_keyframe = None, False
    for packet in container.demux(stream):
        timestamp = packet.dts if is_avi or packet.pts is None else packet.pts
        if timestamp is not None:
            stop = Fraction(timestamp + (packet.duration or step))
            end = stop if end is None else max(end, stop)
            has_keyframe |= packet.is_keyframe
    return end if has_keyframe else None


def _end_near_declared(container: Any, stream: Any) -> Fraction | None:
    import av

    for tail in _TAILS:
        if (container.duration or 0) > tail * av.time_base:
            with suppress(av.FFmpegError):
                container.seek((container.start_time or 0) + container.duration - tail * av.time_base)
                if (end := _end_of_packets(container, stream)) is not None:
                    return end
    return None


def duration(value: StoredMedia, container: Any, stream: Any, start: Fraction | None = None) -> float:
    """Return the seconds from `start` (by default the stream's first timestamp) to the end of the last packet.

    Only MP4's declared duration is trusted. Other containers cover all streams, count from zero, estimate or omit it.
    """
    if is_mp4(container) and stream.duration:
        return float(stream.duration * stream.time_base)
    if start is None or _is_avi(container):
        start = Fraction(stream.start_time or 0)
    for find_end in (_end_near_declared, _end_of_packets):
        with value.open() as file, open_container(file) as fresh:  # This keeps a reader's position.
            if (end := find_end(fresh, fresh.streams[stream.index])) is not None:
                return float((end - start) * stream.time_base)
    return 0.0


def indexed_keyframe(container: Any, stream: Any, timestamp: int) -> int | None:
    """Look up the last keyframe up to `timestamp` in the container's index. Return None if the index cannot tell."""
    if not (is_mp4(container) or _is_avi(container) or _is_matroska(container)):
        return None
    entries = stream.index_entries
    if not len(entries) or (entries[len(entries) - 1].timestamp < timestamp and len(entries) != stream.frames):
        return None
    if is_mp4(container) and not entries[0].is_discard:  # The index lists decoding times, not display times.
        timestamp -= max(0, (stream.start_time or 0) - entries[0].timestamp)
    found = entries.search_timestamp(timestamp)
    return None if found < 0 else int(entries[found].timestamp)


def constant_rate_times(container: Any, stream: Any) -> Numbers | None:
    """Return all frame times from the header of a constant-rate MP4, or None for any other video."""
    if not is_mp4(container):
        return None
    timestamps = np.array([entry.timestamp for entry in stream.index_entries if not entry.is_discard])
    steps = np.unique(np.diff(timestamps))
    if len(timestamps) != stream.frames or len(steps) != 1:
        return None
    return np.arange(len(timestamps)) * float(int(steps[0]) * stream.time_base)


def packet_times(value: StoredMedia, container: Any, stream: Any, start: Fraction) -> Numbers | None:
    """Return all frame times without decoding, or None if packets may not map one-to-one to timed frames."""
    if not (is_mp4(container) or _is_matroska(container)) or stream.codec_context.name in ("vp8", "mpeg4"):
        return None
    with value.open() as file, open_container(file) as fresh:
        packets = fresh.demux(fresh.streams[stream.index])
        listed = [(packet.pts, packet.is_keyframe, packet.is_discard) for packet in packets if packet.size]
    timestamps = [timestamp for timestamp, _, is_discard in listed if not is_discard]
    if not timestamps or None in timestamps or not listed[0][1] or min(timestamps) < listed[0][0]:
        return None
    times: Numbers = (np.sort(timestamps) - float(start)) * float(stream.time_base)
    return times
