"""A lazy, seekable view of one video."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from dsio.errors import DsioError, MediaError
from dsio.features.arrays import Numbers
from dsio.features.media.encoded import Encoded

_SAME_TIME = 1e-6
_DECODE_RATHER_THAN_SEEK = 0.5  # seconds


def _pixels(frame: Any) -> Numbers:
    pixels: Numbers = frame.to_ndarray(format="rgb24").transpose(2, 0, 1)
    return pixels


class VideoReader:
    """Opens nothing until it is used. On an object store it fetches ranges, never the whole file.

    Times are seconds from the first frame's timestamp.
    """

    def __init__(self, origin: Encoded) -> None:
        self._origin = origin
        self._resources = ExitStack()
        self._container: Any = None
        self._frames: Iterator[Any] | None = None
        self._ahead: list[Any] = []  # frames that a seek decoded and that are still to be given

    def __reduce__(self) -> tuple[Any, ...]:
        return VideoReader, (self._origin,)

    def __repr__(self) -> str:
        return f"VideoReader({self._origin})"

    @property
    def path(self) -> str | None:
        return self._origin.path

    @contextmanager
    def _decoding(self) -> Iterator[Any]:
        import av

        try:
            if self._container is None:
                file = self._resources.enter_context(self._origin.open())
                self._container = self._resources.enter_context(av.open(file, "r", metadata_errors="replace"))
            if not self._container.streams.video:
                raise MediaError(f"{self._origin} holds no video")
            yield self._container.streams.video[0]
        except DsioError:
            raise
        except (av.FFmpegError, OSError, ValueError) as error:
            raise MediaError(f"{self._origin} cannot be decoded as video: {error}") from None

    def _time(self, frame: Any) -> float:
        stream = self._container.streams.video[0]
        return float(((frame.pts or 0) - (stream.start_time or 0)) * stream.time_base)

    def _next_frame(self) -> Any:
        with self._decoding() as stream:
            self._frames = self._frames or self._container.decode(stream)
            return self._ahead.pop(0) if self._ahead else next(self._frames, None)

    def get_metadata(self) -> dict[str, dict[str, list[float]]]:
        def duration(stream: Any) -> float:
            return (
                float(stream.duration * stream.time_base) if stream.duration else (self._container.duration or 0) / 1e6
            )

        with self._decoding():
            videos, sounds = self._container.streams.video, self._container.streams.audio
            return {
                "video": {
                    "fps": [float(s.average_rate or s.guessed_rate or 0) for s in videos],
                    "duration": [*map(duration, videos)],
                },
                "audio": {"framerate": [s.rate for s in sounds], "duration": [*map(duration, sounds)]},
            }

    def _to_keyframe(self, seconds: float) -> None:
        """Some containers land after the time asked for; then ask for an earlier one."""
        margin = 0.0
        while True:
            with self._decoding() as stream:
                ticks = int((seconds + _SAME_TIME - margin) / stream.time_base) + (stream.start_time or 0)
                self._container.seek(ticks, stream=stream)
            self._frames, self._ahead = None, []
            frame = self._next_frame()
            if frame is not None and self._time(frame) <= seconds + _SAME_TIME:
                self._ahead = [frame]
                return
            if margin > seconds:
                self.close()  # only opening it again reaches the first frame
                return
            margin += max(0.25, margin / 4)

    def _advance(self, seconds: float) -> Any:
        """Go on to the first frame at or after this time, and return the one before it."""
        before = None
        while (frame := self._next_frame()) is not None:
            if self._time(frame) >= seconds - _SAME_TIME:
                self._ahead.insert(0, frame)
                break
            before = frame
        return before

    def seek(self, seconds: float, keyframes_only: bool = False) -> "VideoReader":
        """Make the next frame the first at or after this time, or the last keyframe up to it."""
        self._to_keyframe(max(0.0, seconds))
        if not keyframes_only:
            self._advance(seconds)
        return self

    def __iter__(self) -> "VideoReader":
        return self

    def __next__(self) -> dict[str, Any]:
        frame = self._next_frame()
        if frame is None:
            raise StopIteration
        return {"data": _pixels(frame), "pts": self._time(frame)}

    def frames_at(self, times: Iterable[float]) -> Numbers:
        """For each time, the frame that `seek` would give, as one array (times, 3, height, width)."""
        times = list(times)
        found: dict[float, Numbers] = {}
        for seconds in sorted(set(times)):
            if not found or not self._ahead or seconds - self._time(self._ahead[0]) > _DECODE_RATHER_THAN_SEEK:
                self._to_keyframe(max(0.0, seconds))
            last = self._advance(seconds)
            if not self._ahead and (last is None or seconds > self.get_metadata()["video"]["duration"][0] + _SAME_TIME):
                raise MediaError(f"{self._origin} has no frame at {seconds} s")
            found[seconds] = _pixels(self._ahead[0] if self._ahead else last)
        if not times:
            with self._decoding() as stream:
                return np.empty((0, 3, stream.height, stream.width), np.uint8)
        return np.stack([found[seconds] for seconds in times])

    def close(self) -> None:
        self._container, self._frames, self._ahead = None, None, []
        self._resources.close()

    __del__ = close

    def __enter__(self) -> "VideoReader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
