"""Decodes video with seeking, and pools idle decoders for later rows that refer to the same file."""

import gc
import os
import struct
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, suppress
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

from dsio.errors import MediaError
from dsio.media import video_times
from dsio.media.containers import open_container, video_streams
from dsio.media.encoded import StoredMedia
from dsio.schema.arrays import Numbers
from dsio.storage import urls
from dsio.storage.memory_cache import LruCache

_DECODE_RATHER_THAN_SEEK = 0.5  # the extra seconds to decode before seeking, in a file without an index
_FLOAT32_STEP = 2**-23
_MAX_IDLE_DECODERS, _MAX_IDLE_BYTES = 64, 2**29
_BYTES_PER_PIXEL = 16  # a decoder's approximate memory use


class TimedFrame(NamedTuple):
    """Pairs a PyAV frame with its time in seconds from the video's first frame."""

    frame: Any
    seconds: float


class Rotation(NamedTuple):
    """Describes the rotation and flips that make a stored frame upright."""

    swaps_axes: bool = False
    row_step: int = 1
    column_step: int = 1

    @staticmethod
    def of(frame: Any) -> "Rotation":
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return Rotation()
        # The matrix displays the stored pixel (x, y) at (a x + c y, b x + d y).
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        swaps_axes = abs(b) > abs(a)
        down, across = (b, c) if swaps_axes else (d, a)
        return Rotation(swaps_axes, -1 if down < 0 else 1, -1 if across < 0 else 1)

    def size(self, width: int, height: int) -> tuple[int, int]:
        """Swap the width and height if the rotation is by 90 or 270 degrees."""
        return (height, width) if self.swaps_axes else (width, height)

    def upright(self, pixels: Numbers) -> Numbers:
        """Rotate and flip an array whose first two axes are the rows and the columns."""
        if self == Rotation():
            return pixels
        swapped = pixels.swapaxes(0, 1) if self.swaps_axes else pixels
        return swapped[:: self.row_step, :: self.column_step].copy()  # torch rejects negative strides.


def bits_of(pixel_format: Any) -> int:
    return int(max(component.bits for component in pixel_format.components))


def is_deep_grey(pixel_format: Any) -> bool:
    """Return whether a pixel is a single value of more than 8 bits, as from a depth or thermal camera."""
    return bool(pixel_format.name.startswith("gray") and bits_of(pixel_format) > 8)


def pixels_of(frame: Any, converter: Any) -> Numbers:
    """Return a frame as (height, width, channels): 8-bit RGB, or the stored values of high-bit-depth grey."""
    if not is_deep_grey(frame.format):
        rgb: Numbers = converter.reformat(frame, format="rgb24").to_ndarray()
        return rgb
    grey: Numbers = frame.to_ndarray()[:, :, None].copy()  # The decoder still uses the frame's memory.
    return grey


class Decoder:
    """Decodes and seeks in one whole video file. Use it inside `containers.decoding`."""

    def __init__(self, file: StoredMedia) -> None:
        self._file, self._resources = file, ExitStack()
        self._rotation: Rotation | None = None
        self._longest_gop = 0.0  # the longest keyframe interval seen so far, in seconds
        self._open()

    def _open(self) -> None:
        self.close()
        file = self._resources.enter_context(self._file.open())
        self.container = container = self._resources.enter_context(open_container(file))
        if not (streams := video_streams(container)):
            advice = "; to read its sound, make the column audio with --features" if container.streams.audio else ""
            raise MediaError(f"{self._file} holds no video{advice}")
        if not streams[0].codec_context:
            raise ValueError("FFmpeg does not know its codec")
        self.stream = streams[0]
        self._tick = float(self.stream.time_base)
        self._slack = min(0.001, 0.25 / (video_times.frame_rate(self.stream) or 1))
        self._frames: Iterator[tuple[Any, Fraction | None]] = video_times.timed_frames(container, self.stream, True)
        self._next: TimedFrame | None = None  # the next frame, if it is already decoded
        self.before: TimedFrame | None = None  # the frame before the next, or None after a seek
        self._keyframe_seconds, self.is_at_start = 0.0, True
        start: Any = video_times.declared_start(container, self.stream)
        if start is None and (first := next(self._frames, None)):
            self._next, start = TimedFrame(first[0], 0.0), first[1]
        self.start = Fraction(start or 0)

    def close(self) -> None:
        self._frames = iter(())
        self._resources.close()

    __del__ = close

    def tolerance(self, seconds: Any) -> Any:
        """Return the seconds by which two times of one frame may differ, from rounding to milliseconds or float32."""
        return self._slack + abs(seconds) * _FLOAT32_STEP

    def _seconds(self, timestamp: Fraction) -> float:
        return float((timestamp - self.start) * self.stream.time_base)

    def peek(self) -> TimedFrame | None:
        """Return the next frame without consuming it, or None at the end."""
        if self._next is None:
            frame, timestamp = next(self._frames, (None, None))
            if timestamp is not None:
                self._next = TimedFrame(frame, self._seconds(timestamp))
                self._longest_gop = max(self._longest_gop, self._next.seconds - self._keyframe_seconds)
                if self._next.frame.key_frame:
                    self._keyframe_seconds = self._next.seconds
        return self._next

    def step(self) -> None:
        """Consume the frame that `peek` returned."""
        self.before, self._next, self.is_at_start = self._next, None, False

    @cached_property
    def _converter(self) -> Any:
        """Returns the converter that all frames share, because creating it takes longer than a small conversion."""
        from av.video.reformatter import VideoReformatter

        return VideoReformatter()

    def pixels(self, timed: TimedFrame) -> Numbers:
        self._rotation = self._rotation or Rotation.of(timed.frame)
        return self._rotation.upright(pixels_of(timed.frame, self._converter)).transpose(2, 0, 1)

    def _keyframe_after_seek(self, target: float, latest: float) -> TimedFrame | None:
        """Seek to `target` and return the next keyframe, or None on an error or if it is after `latest`."""
        import av

        with suppress(av.FFmpegError):  # Real damage raises again when decoding restarts from the beginning.
            self.container.seek(int(self.start + target / self._tick), stream=self.stream)
            self._frames = video_times.timed_frames(self.container, self.stream, is_at_start=False)
            for frame, timestamp in self._frames:
                if timestamp is None or self._seconds(timestamp) > latest:
                    break
                if frame.key_frame:  # The frames before it may be corrupt.
                    return TimedFrame(frame, self._seconds(timestamp))
        return None

    def to_keyframe(self, seconds: float) -> None:
        """Seek to the last keyframe up to this time. If the container overshoots, retry with an earlier time."""
        latest, margin = max(0.0, seconds) + self.tolerance(seconds), 0.0
        while margin <= latest:
            if keyframe := self._keyframe_after_seek(latest - margin, latest):
                self._next, self._keyframe_seconds = keyframe, keyframe.seconds
                self.before, self.is_at_start = None, False
                return
            margin += max(0.25, margin / 2)
        self._open()  # Only reopening is sure to reach the first frame.

    def _has_keyframe_between(self, now: float, later: float) -> bool:
        """Return whether a keyframe is between the times, so that seeking saves work. Without an index, estimate it."""
        keyframe = video_times.indexed_keyframe(self.container, self.stream, int(self.start + later / self._tick))
        if keyframe is None:
            return later - self._keyframe_seconds > 2 * self._longest_gop + _DECODE_RATHER_THAN_SEEK
        return self._seconds(Fraction(keyframe)) > now + self._slack

    def advance(self, seconds: float) -> None:
        """Decode forward until the next frame is at or after this time."""
        earliest = seconds - self.tolerance(seconds)
        while (timed := self.peek()) and timed.seconds < earliest:
            self.step()

    def go_to(self, seconds: float) -> None:
        """Seek or decode forward, so that the next frame is the first at or after this time."""
        slack, known = self.tolerance(seconds), self._next or self.before
        is_on_the_way = (self.before and self.before.seconds < seconds - slack) or (
            self._next and self._next.seconds <= seconds + slack
        )
        if not (known and is_on_the_way) or self._has_keyframe_between(known.seconds, seconds):
            self.to_keyframe(seconds)
        self.advance(seconds)

    def _if_all_decode(self, times: Numbers | None) -> Numbers | None:
        """Return `times`, or None if the first packets give no frame, as in a file trimmed between keyframes."""
        first = None if times is None else Decoder(self._file).peek()
        return times if first and times is not None and abs(first.seconds - times[0]) <= self._slack else None

    @cached_property
    def constant_rate_times(self) -> Numbers | None:
        return self._if_all_decode(video_times.constant_rate_times(self.container, self.stream))

    @cached_property
    def packet_times(self) -> Numbers | None:
        return self._if_all_decode(video_times.packet_times(self._file, self.container, self.stream, self.start))


idle_decoders: LruCache[Decoder] = LruCache(_MAX_IDLE_BYTES)


def _before_fork() -> None:
    idle_decoders.clear()  # A child would share the file positions and lack the threads.
    gc.collect(0)  # No collection is then due before the child has called `gc.freeze`.


# PyAV leaves closed decoders in reference cycles. A child that collected one would wait for ever for its threads.
os.register_at_fork(before=_before_fork, after_in_child=gc.freeze)


def pool_key(file: StoredMedia) -> Hashable:
    """Return the key of a file's decoder in `idle_decoders`, or None if the decoder must not be pooled."""
    if file.data is not None or file.path is None:
        return None
    if not urls.is_local(file.path):
        return file.path, file.storage
    with suppress(OSError):
        status = os.stat(file.path)
        return file.path, status.st_ino, status.st_size, status.st_mtime_ns
    return None


def release(key: Hashable, decoder: Decoder) -> None:
    pixels = decoder.stream.width * decoder.stream.height
    idle_decoders.put(key, decoder, max(_MAX_IDLE_BYTES // _MAX_IDLE_DECODERS, _BYTES_PER_PIXEL * pixels))
