"""When a video's frames are shown, and how long its streams last, whatever its container leaves out."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np

from dsio.features.arrays import Numbers
from dsio.features.media.containers import is_mp4, open_container
from dsio.features.media.encoded import StoredMedia

FLOAT32_STEP = 2**-23
_TAILS = (5, 60)  # the seconds before the stated end in which the real end is sought, before all is read


def _is_matroska(container: Any) -> bool:
    return bool(container.format.name.startswith("matroska"))


def _is_avi(container: Any) -> bool:
    """AVI stores only when a frame is decoded. What PyAV gives as `pts` there is a guess, and wrong with B-frames."""
    return bool(container.format.name == "avi")


def frame_rate(stream: Any) -> Fraction:
    """0 where it is not known."""
    return Fraction(stream.average_rate or stream.guessed_rate or 0)


def _frame_ticks(stream: Any) -> Fraction:
    rate = frame_rate(stream) if stream.type == "video" else 0
    return Fraction(1 / (rate * stream.time_base) if rate else 0)


def stated_start(container: Any, stream: Any) -> int | None:
    """The first frame's stamp, where the container knows it. A recording of a broadcast starts at any packet."""
    return stream.start_time if is_mp4(container) or _is_matroska(container) else None


def _after_first_stamps(packets: Iterator[Any]) -> Iterator[Any]:
    """An MPEG program stream stamps only some frames, and after a seek the first stamp may go to the wrong one."""
    stamped = 0
    for packet in packets:
        stamped += packet.pos is not None
        if stamped > 2 and packet.is_keyframe:
            yield packet
            yield from packets


def stamped_frames(container: Any, stream: Any, is_at_start: bool) -> Iterator[tuple[Any, Fraction | None]]:
    """The frames from where the container stands, each with its stamp in ticks.

    One without a stamp follows the one before it. Right after a seek there is no such frame, and the stamp is None.
    """
    is_avi, step = _is_avi(container), _frame_ticks(stream)
    expected = Fraction(0) if is_at_start else None
    previous: Fraction | None = None
    packets = container.demux(stream)
    if container.format.name == "mpeg" and not is_at_start:
        packets = _after_first_stamps(packets)
    for frame in (frame for packet in packets for frame in packet.decode()):
        given = frame.dts if is_avi else frame.pts
        stamp = expected if given is None else Fraction(given)
        yield frame, stamp
        if is_avi and given is not None and previous is not None and given > previous:
            step = given - previous  # for the last frames, which have no stamps
        previous, expected = stamp, None if stamp is None else stamp + step


def tolerance(stream: Any, seconds: float) -> float:
    """How far apart two times may be and still mean one frame.

    Matroska and many tables round times to milliseconds, and others store them as float32.
    """
    return min(0.001, 0.25 / (frame_rate(stream) or 1)) + abs(seconds) * FLOAT32_STEP


def _end_of_packets(container: Any, stream: Any) -> Fraction | None:
    """None unless a keyframe is among them: after any other, a frame that is shown later may have been passed."""
    is_avi, step = _is_avi(container), _frame_ticks(stream)
    end, has_keyframe = None, False
    for packet in container.demux(stream):
        stamp = packet.dts if is_avi or packet.pts is None else packet.pts
        if stamp is not None:
            stop = Fraction(stamp + (packet.duration or step))
            end = stop if end is None else max(end, stop)
            has_keyframe |= packet.is_keyframe
    return end if has_keyframe else None


def _end_near_stated(container: Any, stream: Any) -> Fraction | None:
    import av

    for tail in _TAILS:
        if (container.duration or 0) > tail * av.time_base:
            with suppress(av.FFmpegError):
                container.seek((container.start_time or 0) + container.duration - tail * av.time_base)
                if (end := _end_of_packets(container, stream)) is not None:
                    return end
    return None


def duration(value: StoredMedia, container: Any, stream: Any, start: Fraction | None = None) -> float:
    """The seconds from the stamp `start`, by default the stream's first, to the end of its last packet.

    Only MP4's own figure is trusted. Others cover all streams, count from zero, are estimates or are absent.
    """
    if is_mp4(container) and stream.duration:
        return float(stream.duration * stream.time_base)
    if start is None or _is_avi(container):
        start = Fraction(stream.start_time or 0)
    for find_end in (_end_near_stated, _end_of_packets):
        with value.open() as file, open_container(file) as fresh:  # so that a reader keeps its place
            if (end := find_end(fresh, fresh.streams[stream.index])) is not None:
                return float((end - start) * stream.time_base)
    return 0.0


def indexed_keyframe(container: Any, stream: Any, stamp: int) -> int | None:
    """The stamp of the last keyframe up to this one. None where the container's index may not reach so far."""
    if not (is_mp4(container) or _is_avi(container) or _is_matroska(container)):
        return None
    entries = stream.index_entries
    if not len(entries) or (entries[len(entries) - 1].timestamp < stamp and len(entries) != stream.frames):
        return None
    if is_mp4(container) and not entries[0].is_discard:  # it lists when frames are decoded, before they are shown
        stamp -= max(0, (stream.start_time or 0) - entries[0].timestamp)
    found = entries.search_timestamp(stamp)
    return None if found < 0 else int(entries[found].timestamp)


def steady_times(container: Any, stream: Any) -> Numbers | None:
    """Of all frames, from the header of an MP4 that lists them at equal steps; else None."""
    if not is_mp4(container):
        return None
    stamps = np.array([entry.timestamp for entry in stream.index_entries if not entry.is_discard])
    steps = np.unique(np.diff(stamps))
    if len(stamps) != stream.frames or len(steps) != 1:
        return None
    return np.arange(len(stamps)) * float(int(steps[0]) * stream.time_base)


def packet_times(value: StoredMedia, container: Any, stream: Any, start: Fraction) -> Numbers | None:
    """Of all frames, from a pass that decodes nothing. None where a packet may not be one frame with its time."""
    if not (is_mp4(container) or _is_matroska(container)) or stream.codec_context.name in ("vp8", "mpeg4"):
        return None
    with value.open() as file, open_container(file) as fresh:
        packets = (it for it in fresh.demux(fresh.streams[stream.index]) if it.size)
        listed = [(it.pts, it.is_keyframe, it.is_discard) for it in packets]
    stamps = [stamp for stamp, _, is_discard in listed if not is_discard]
    if not stamps or None in stamps or not listed[0][1] or min(stamps) < listed[0][0]:
        return None
    times: Numbers = (np.sort(stamps) - float(start)) * float(stream.time_base)
    return times
