"""A lazy, seekable view of one video."""

import math
import struct
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from dsio.errors import MediaError
from dsio.features.arrays import Numbers
from dsio.features.media import video_times
from dsio.features.media.containers import decoding, open_container, picture_streams, sound_streams
from dsio.features.media.encoded import Encoded
from dsio.features.media.segments import Segment

_DECODE_RATHER_THAN_SEEK = 0.5  # seconds


class Timed(NamedTuple):
    """One of PyAV's frames, and the seconds from the video's first."""

    frame: Any
    seconds: float


class _Turn(NamedTuple):
    """What makes the stored picture upright."""

    swaps_axes: bool = False
    row_step: int = 1
    column_step: int = 1

    @staticmethod
    def of(frame: Any) -> "_Turn":
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return _Turn()
        # It shows the stored pixel (x, y) at (a x + c y, b x + d y).
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        swaps_axes = abs(b) > abs(a)
        down, across = (b, c) if swaps_axes else (d, a)
        return _Turn(swaps_axes, -1 if down < 0 else 1, -1 if across < 0 else 1)

    def upright(self, frame: Any) -> Numbers:
        pixels: Numbers = frame.to_ndarray(format="rgb24")
        if self != _Turn():  # a copy, since torch takes no array with negative strides
            swapped = pixels.swapaxes(0, 1) if self.swaps_axes else pixels
            pixels = swapped[:: self.row_step, :: self.column_step].copy()
        return pixels.transpose(2, 0, 1)


class VideoReader:
    """Opens nothing until it is used. On an object store it fetches ranges, never the whole file.

    Times are seconds from the first frame's timestamp. Frames are upright, as a player shows them.
    A segment gives only its own frames, and its times count from its start.
    """

    def __init__(self, origin: Encoded) -> None:
        self._origin = origin
        self._resources = ExitStack()
        self._container: Any = None
        self._stream: Any = None
        self._frames: Iterator[tuple[Any, Fraction | None]] = iter(())
        self._ahead: list[Timed] = []  # frames that are decoded and still to be given
        self._start = Fraction(0)
        self._turn: _Turn | None = None
        self._segment = origin.segment or Segment(0, None)
        self._is_placed = not self._segment.start  # at or after the start of the segment

    def __reduce__(self) -> tuple[Any, ...]:
        return VideoReader, (self._origin,)

    def __repr__(self) -> str:
        return f"VideoReader({self._origin})"

    @property
    def path(self) -> str | None:
        """The file, or the name of embedded bytes."""
        return self._origin.path

    def _open(self) -> None:
        self.close()
        file = self._resources.enter_context(self._origin.open())
        container = self._resources.enter_context(open_container(file))
        if not (streams := picture_streams(container)):
            advice = "; to read its sound, make the column audio with --features" if container.streams.audio else ""
            raise MediaError(f"{self._origin} holds no video{advice}")
        if not streams[0].codec_context:
            raise ValueError("FFmpeg does not know its codec")
        self._frames = video_times.stamped_frames(container, streams[0], is_at_start=True)
        start: Any = video_times.stated_start(container, streams[0])
        if start is None and (first := next(self._frames, None)):
            self._ahead, start = [Timed(first[0], 0.0)], first[1]
        self._container, self._stream, self._start = container, streams[0], Fraction(start or 0)

    @contextmanager
    def _decoding(self) -> Iterator[Any]:
        with decoding(self._origin, "video"):
            if self._container is None:
                self._open()
            yield self._stream

    def _seconds(self, stamp: Fraction) -> float:
        return float((stamp - self._start) * self._stream.time_base)

    def _next_frame(self) -> Timed | None:
        with self._decoding():
            if self._ahead:
                return self._ahead.pop(0)
            frame, stamp = next(self._frames, (None, None))
            return None if stamp is None else Timed(frame, self._seconds(stamp))

    def _pixels(self, frame: Any) -> Numbers:
        self._turn = self._turn or _Turn.of(frame)
        return self._turn.upright(frame)

    def _of_segment(self, duration: float) -> float:
        return max(0.0, min(duration, self._segment.end or math.inf) - self._segment.start)

    def _duration(self) -> float:
        with self._decoding() as stream:
            return self._of_segment(video_times.duration(self._origin, self._container, stream, self._start))

    def _is_past_end(self, timed: Timed) -> bool:
        end = self._segment.end
        return end is not None and timed.seconds >= end - video_times.tolerance(self._stream, end)

    def get_metadata(self) -> dict[str, dict[str, list[float]]]:
        """The rate and the duration in seconds of each video stream and each sound stream."""
        with self._decoding():
            videos, sounds = picture_streams(self._container), sound_streams(self._container)

            def durations(streams: Iterable[Any]) -> list[float]:
                return [self._of_segment(video_times.duration(self._origin, self._container, it)) for it in streams]

            return {
                "video": {
                    "fps": [float(video_times.frame_rate(stream)) for stream in videos],
                    "duration": [self._duration(), *durations(videos[1:])],
                },
                "audio": {"framerate": [stream.rate for stream in sounds], "duration": durations(sounds)},
            }

    def _keyframe_after_seek(self, target: float, latest: float) -> Timed | None:
        """None unless there is one up to `latest`. What comes before it may be decoded from frames that are missing."""
        import av

        try:
            self._container.seek(int(self._start + target / self._stream.time_base), stream=self._stream)
            self._frames = video_times.stamped_frames(self._container, self._stream, is_at_start=False)
            for frame, stamp in self._frames:
                if stamp is None or self._seconds(stamp) > latest:
                    break
                if frame.key_frame:
                    return Timed(frame, self._seconds(stamp))
        except av.FFmpegError:  # from the start, real damage is met again
            pass
        return None

    def _to_keyframe(self, seconds: float) -> None:
        """Some containers land after the time asked for; then ask for an earlier one."""
        with self._decoding() as stream:
            latest, margin = max(0.0, seconds) + video_times.tolerance(stream, seconds), 0.0
            while margin <= latest:
                if keyframe := self._keyframe_after_seek(latest - margin, latest):
                    self._ahead = [keyframe]
                    return
                margin += max(0.25, margin / 2)
            self._open()  # only that is sure to reach the first frame

    def _advance(self, seconds: float) -> Timed | None:
        """Go on to the first frame at or after this time, and return the one before it."""
        before, earliest = None, seconds - video_times.tolerance(self._stream, seconds)
        while timed := self._next_frame():
            if timed.seconds >= earliest:
                self._ahead.insert(0, timed)
                break
            before = timed
        return before

    def seek(self, seconds: float, keyframes_only: bool = False) -> "VideoReader":
        """Make the next frame the first at or after this time, or the last keyframe up to it."""
        target = self._segment.start + max(0.0, float(seconds))
        self._to_keyframe(target)
        self._advance(self._segment.start if keyframes_only else target)
        self._is_placed = True
        return self

    def __iter__(self) -> "VideoReader":
        return self

    def __next__(self) -> dict[str, Any]:
        if not self._is_placed:
            self.seek(0)
        timed = self._next_frame()
        if timed is None or self._is_past_end(timed):
            raise StopIteration
        return {"data": self._pixels(timed.frame), "pts": max(0.0, timed.seconds - self._segment.start)}

    def frames_at(self, times: Iterable[float]) -> Numbers:
        """For each time, the frame that `seek` would give, as one array (times, 3, height, width)."""
        times = list(map(float, times))
        if not times:
            return self.frames_at([0])[:0]
        found: dict[float, Numbers] = {}
        last: Timed | None = None
        for seconds in sorted(set(times)):
            target = self._segment.start + max(0.0, seconds)
            if not found or not self._ahead or target - self._ahead[0].seconds > _DECODE_RATHER_THAN_SEEK:
                self._to_keyframe(target)
            last = self._advance(target) or last
            self._is_placed = True
            if self._ahead and not self._is_past_end(self._ahead[0]):
                found[seconds] = self._pixels(self._ahead[0].frame)
            elif last and seconds <= self._duration() + video_times.tolerance(self._stream, seconds):
                found[seconds] = self._pixels(last.frame)
            else:
                raise MediaError(f"{self._origin} has no frame at {seconds} s")
        if len({pixels.shape for pixels in found.values()}) > 1:
            raise MediaError(f"the frames of {self._origin} change their size, so they make no one array; use seek")
        return np.stack([found[seconds] for seconds in times])

    def close(self) -> None:
        """Let go of the file. Any later use opens it again, at its start."""
        self._container, self._stream, self._frames, self._ahead = None, None, iter(()), []
        self._is_placed = not self._segment.start
        self._resources.close()

    __del__ = close

    def __enter__(self) -> "VideoReader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
