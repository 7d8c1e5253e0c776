"""One open video, which knows where it stands; and the few that are kept open for the next row that names them."""

import os
import struct
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, suppress
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

from dsio.errors import MediaError
from dsio.features.arrays import Numbers
from dsio.features.media import video_times
from dsio.features.media.containers import open_container, picture_streams
from dsio.features.media.encoded import StoredMedia
from dsio.storage import urls
from dsio.storage.memory_cache import LruCache

_DECODE_RATHER_THAN_SEEK = 0.5  # seconds, where there is no index
_MOST_KEPT, _BYTES_KEPT = 64, 2**29
_BYTES_A_PIXEL = 16  # about what a decoder holds


class Timed(NamedTuple):
    """One of PyAV's frames, and the seconds from the video's first."""

    frame: Any
    seconds: float


class Turn(NamedTuple):
    """What makes the stored picture upright."""

    swaps_axes: bool = False
    row_step: int = 1
    column_step: int = 1

    @staticmethod
    def of(frame: Any) -> "Turn":
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return Turn()
        # It shows the stored pixel (x, y) at (a x + c y, b x + d y).
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        swaps_axes = abs(b) > abs(a)
        down, across = (b, c) if swaps_axes else (d, a)
        return Turn(swaps_axes, -1 if down < 0 else 1, -1 if across < 0 else 1)

    def size(self, width: int, height: int) -> tuple[int, int]:
        """Return the width and the height after the turn, or before it."""
        return (height, width) if self.swaps_axes else (width, height)

    def upright(self, pixels: Numbers) -> Numbers:
        """Turn an array whose first two axes are the rows and the columns."""
        if self == Turn():
            return pixels
        swapped = pixels.swapaxes(0, 1) if self.swaps_axes else pixels
        return swapped[:: self.row_step, :: self.column_step].copy()  # torch takes no array with negative strides


def bits_of(pixel_format: Any) -> int:
    """Return the bits of one channel in one of PyAV's pixel formats."""
    return int(max(component.bits for component in pixel_format.components))


def is_deep_grey(pixel_format: Any) -> bool:
    """Tell whether a pixel is one number of more than 8 bits, as from a depth or a thermal camera."""
    return bool(pixel_format.name.startswith("gray") and bits_of(pixel_format) > 8)


def pixels_of(frame: Any, converter: Any) -> Numbers:
    """Return a frame as (height, width, channels): the stored numbers of deep grey, and else RGB of 8 bits."""
    if not is_deep_grey(frame.format):
        rgb: Numbers = converter.reformat(frame, format="rgb24").to_ndarray()
        return rgb
    grey: Numbers = frame.to_ndarray()[:, :, None].copy()  # the decoder still needs the frame's own memory
    return grey


class Decoder:
    """Of a whole file. Call it inside `containers.decoding`."""

    def __init__(self, file: StoredMedia) -> None:
        self._file, self._resources = file, ExitStack()
        self._turn: Turn | None = None
        self._longest_group = 0.0  # the most seconds that have been seen to pass without a keyframe
        self._open()

    def _open(self) -> None:
        self.close()
        file = self._resources.enter_context(self._file.open())
        self.container = container = self._resources.enter_context(open_container(file))
        if not (streams := picture_streams(container)):
            advice = "; to read its sound, make the column audio with --features" if container.streams.audio else ""
            raise MediaError(f"{self._file} holds no video{advice}")
        if not streams[0].codec_context:
            raise ValueError("FFmpeg does not know its codec")
        self.stream = streams[0]
        self._tick, self._slack = float(self.stream.time_base), video_times.tolerance(self.stream, 0)
        self._frames: Iterator[tuple[Any, Fraction | None]] = video_times.stamped_frames(container, self.stream, True)
        self._ahead: Timed | None = None  # decoded, and still to be given
        self.before: Timed | None = None  # the frame before the next, unless a seek has come between
        self._keyframe_seconds, self.is_at_start = 0.0, True
        start: Any = video_times.stated_start(container, self.stream)
        if start is None and (first := next(self._frames, None)):
            self._ahead, start = Timed(first[0], 0.0), first[1]
        self.start = Fraction(start or 0)

    def close(self) -> None:
        self._frames = iter(())
        self._resources.close()

    __del__ = close

    def tolerance(self, seconds: Any) -> Any:
        return self._slack + abs(seconds) * video_times.FLOAT32_STEP

    def _seconds(self, stamp: Fraction) -> float:
        return float((stamp - self.start) * self.stream.time_base)

    def peek(self) -> Timed | None:
        """The next frame."""
        if self._ahead is None:
            frame, stamp = next(self._frames, (None, None))
            if stamp is not None:
                self._ahead = Timed(frame, self._seconds(stamp))
                self._longest_group = max(self._longest_group, self._ahead.seconds - self._keyframe_seconds)
                if self._ahead.frame.key_frame:
                    self._keyframe_seconds = self._ahead.seconds
        return self._ahead

    def step(self) -> None:
        """Past the frame that `peek` gave."""
        self.before, self._ahead, self.is_at_start = self._ahead, None, False

    @cached_property
    def _converter(self) -> Any:
        """A frame would make its own, which takes longer than converting a small picture."""
        from av.video.reformatter import VideoReformatter

        return VideoReformatter()

    def pixels(self, timed: Timed) -> Numbers:
        self._turn = self._turn or Turn.of(timed.frame)
        return self._turn.upright(pixels_of(timed.frame, self._converter)).transpose(2, 0, 1)

    def _keyframe_after_seek(self, target: float, latest: float) -> Timed | None:
        """None unless there is one up to `latest`. What comes before it may be decoded from frames that are missing."""
        import av

        with suppress(av.FFmpegError):  # from the start, real damage is met again
            self.container.seek(int(self.start + target / self._tick), stream=self.stream)
            self._frames = video_times.stamped_frames(self.container, self.stream, is_at_start=False)
            for frame, stamp in self._frames:
                if stamp is None or self._seconds(stamp) > latest:
                    break
                if frame.key_frame:
                    return Timed(frame, self._seconds(stamp))
        return None

    def to_keyframe(self, seconds: float) -> None:
        """The last up to this time. Some containers land after the time asked for; then ask for an earlier one."""
        latest, margin = max(0.0, seconds) + self.tolerance(seconds), 0.0
        while margin <= latest:
            if keyframe := self._keyframe_after_seek(latest - margin, latest):
                self._ahead, self._keyframe_seconds = keyframe, keyframe.seconds
                self.before, self.is_at_start = None, False
                return
            margin += max(0.25, margin / 2)
        self._open()  # only that is sure to reach the first frame

    def _has_keyframe_between(self, now: float, later: float) -> bool:
        """So that a seek would spare work. Without one, it would go back and decode the same frames again."""
        keyframe = video_times.indexed_keyframe(self.container, self.stream, int(self.start + later / self._tick))
        if keyframe is None:
            return later - self._keyframe_seconds > 2 * self._longest_group + _DECODE_RATHER_THAN_SEEK
        return self._seconds(Fraction(keyframe)) > now + self._slack

    def advance(self, seconds: float) -> None:
        """Go on until the next frame is at or after this time."""
        earliest = seconds - self.tolerance(seconds)
        while (timed := self.peek()) and timed.seconds < earliest:
            self.step()

    def go_to(self, seconds: float) -> None:
        """Make the next frame the first at or after this time."""
        slack, known = self.tolerance(seconds), self._ahead or self.before
        is_on_the_way = (self.before and self.before.seconds < seconds - slack) or (
            self._ahead and self._ahead.seconds <= seconds + slack
        )
        if not (known and is_on_the_way) or self._has_keyframe_between(known.seconds, seconds):
            self.to_keyframe(seconds)
        self.advance(seconds)

    def _if_all_decode(self, times: Numbers | None) -> Numbers | None:
        """A file that was cut between keyframes begins with packets that give no frame."""
        first = None if times is None else Decoder(self._file).peek()
        return times if first and times is not None and abs(first.seconds - times[0]) <= self._slack else None

    @cached_property
    def steady_times(self) -> Numbers | None:
        return self._if_all_decode(video_times.steady_times(self.container, self.stream))

    @cached_property
    def packet_times(self) -> Numbers | None:
        return self._if_all_decode(video_times.packet_times(self._file, self.container, self.stream, self.start))


_kept: LruCache[Decoder] = LruCache(_BYTES_KEPT)
os.register_at_fork(before=_kept.clear)  # a child would share their files' positions, and lack their threads


def key_of(file: StoredMedia) -> Hashable:
    """Under which its decoder may be kept; None for one that is not."""
    if file.data is not None or file.path is None:
        return None
    if not urls.is_local(file.path):
        return file.path, file.storage
    with suppress(OSError):
        status = os.stat(file.path)
        return file.path, status.st_ino, status.st_size, status.st_mtime_ns
    return None


def take(key: Hashable) -> Decoder | None:
    """One that was kept. It is then the caller's alone."""
    return _kept.forget(key)


def keep(key: Hashable, decoder: Decoder) -> None:
    """The one that was used longest ago makes room for it."""
    pixels = decoder.stream.width * decoder.stream.height
    _kept.put(key, decoder, max(_BYTES_KEPT // _MOST_KEPT, _BYTES_A_PIXEL * pixels))
