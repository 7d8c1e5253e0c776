"""A lazy, seekable view of one video."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from dsio.errors import MediaError, NoSuchRow, OptionError
from dsio.features.arrays import Numbers
from dsio.features.media import video_decoder, video_times
from dsio.features.media.containers import decoding, picture_streams, sound_streams
from dsio.features.media.encoded import StoredMedia
from dsio.features.media.segments import Segment
from dsio.features.media.video_decoder import Decoder, Timed
from dsio.features.types import Audio


class VideoReader:
    """Opens nothing until it is used. On an object store it fetches ranges, never the whole file.

    Times are seconds from the first frame's timestamp. Frames are upright, as a player shows them.
    A segment gives only its own frames, and its times count from its start.

    A frame is uint8 RGB of the shape (3, height, width). Grey of more than 8 bits, such as a depth camera's, keeps its
    stored numbers, as uint16 of the shape (1, height, width).
    """

    def __init__(self, origin: StoredMedia) -> None:
        self._origin = origin
        self._decoder: Decoder | None = None
        self._key: Hashable = None  # under which the decoder is kept for others, once this reader is dropped
        self._is_placed = False  # whether the decoder stands where this reader does
        self._times: Numbers | None = None
        self._segment = origin.segment or Segment(0, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return VideoReader, (self._origin,)

    def __repr__(self) -> str:
        return f"VideoReader({self._origin})"

    @property
    def path(self) -> str | None:
        """The file, or the name of embedded bytes."""
        return self._origin.path

    @contextmanager
    def _decoding(self) -> Iterator[Decoder]:
        try:
            with decoding(self._origin, "video"):
                if self._decoder is None:
                    file = self._origin.whole()
                    self._key = video_decoder.key_of(file)
                    self._decoder = video_decoder.take(self._key) or Decoder(file)
                    self._is_placed = self._decoder.is_at_start and not self._segment.start
                yield self._decoder
        except BaseException:
            self._key = None  # nobody can tell where it stands
            raise

    def _of_segment(self, duration: float) -> float:
        return max(0.0, min(duration, self._segment.end or math.inf) - self._segment.start)

    def _duration(self, decoder: Decoder) -> float:
        return self._of_segment(video_times.duration(self._origin, decoder.container, decoder.stream, decoder.start))

    def _if_inside(self, decoder: Decoder, timed: Timed | None) -> Timed | None:
        end = self._segment.end
        return None if timed and end is not None and timed.seconds >= end - decoder.tolerance(end) else timed

    def get_metadata(self) -> dict[str, dict[str, list[float]]]:
        """The rate and the duration in seconds of each video stream and each sound stream."""
        with self._decoding() as decoder:
            container = decoder.container
            videos, sounds = picture_streams(container), sound_streams(container)

            def durations(streams: Iterable[Any]) -> list[float]:
                return [self._of_segment(video_times.duration(self._origin, container, it)) for it in streams]

            return {
                "video": {
                    "fps": [float(video_times.frame_rate(stream)) for stream in videos],
                    "duration": [self._duration(decoder), *durations(videos[1:])],
                },
                "audio": {"framerate": [stream.rate for stream in sounds], "duration": durations(sounds)},
            }

    def seek(self, seconds: float, keyframes_only: bool = False) -> "VideoReader":
        """Make the next frame the first at or after this time, or the last keyframe up to it."""
        target = self._segment.start + max(0.0, float(seconds))
        with self._decoding() as decoder:
            if keyframes_only:
                decoder.to_keyframe(target)
                decoder.advance(self._segment.start)
            else:
                decoder.go_to(target)
        self._is_placed = True
        return self

    def __iter__(self) -> "VideoReader":
        return self

    def _next_frame(self, decoder: Decoder) -> Timed | None:
        if not self._is_placed:
            self.seek(0)
        if timed := self._if_inside(decoder, decoder.peek()):
            decoder.step()
        return timed

    def __next__(self) -> dict[str, Any]:
        with self._decoding() as decoder:
            if timed := self._next_frame(decoder):
                return {"data": decoder.pixels(timed), "pts": max(0.0, timed.seconds - self._segment.start)}
        raise StopIteration

    def _frame_at(self, seconds: float, is_nearest: bool) -> Numbers:
        start = self._segment.start
        with self._decoding() as decoder:
            decoder.go_to(target := start + max(0.0, seconds))
            self._is_placed = True
            after, before = self._if_inside(decoder, decoder.peek()), decoder.before
            if not after:
                if not before or seconds > self._duration(decoder) + decoder.tolerance(seconds):
                    raise MediaError(f"{self._origin} has no frame at {seconds} s")
                return decoder.pixels(before)
            is_a_choice = is_nearest and before and before.seconds >= start - decoder.tolerance(start)
            if before and is_a_choice and target - before.seconds <= after.seconds - target:
                return decoder.pixels(before)
            return decoder.pixels(after)

    def frames_at(self, times: Iterable[float], mode: str = "next") -> Numbers:
        """For each time, the frame that `seek` would give, or the "nearest"; as one array of such frames."""
        if mode not in ("next", "nearest"):
            raise OptionError(f"mode takes 'next' or 'nearest', not {mode!r}")
        times = list(map(float, times))
        if mode == "nearest" and not all(map(math.isfinite, times)):
            raise OptionError("frames_at takes times that are numbers, not NaN")
        if not times:
            return self.frames_at([0])[:0]
        found = {seconds: self._frame_at(seconds, mode == "nearest") for seconds in sorted(set(times))}
        return self._stacked([found[seconds] for seconds in times])

    def _stacked(self, frames: list[Numbers]) -> Numbers:
        if len({pixels.shape for pixels in frames}) > 1:
            raise MediaError(f"the frames of {self._origin} change their size, so they make no one array; use seek")
        return np.stack(frames)

    def _frame_times(self) -> Numbers:
        if self._times is not None:
            return self._times
        start, end = self._segment.start, self._segment.end or math.inf
        with self._decoding() as decoder:
            times = decoder.steady_times
            if times is None and not self._origin.segment:  # a segment must not cost its whole file
                times = decoder.packet_times
            if times is not None:
                times = times[(start - decoder.tolerance(start) <= times) & (times + decoder.tolerance(times) < end)]
        if times is None:
            with VideoReader(self._origin) as other, other._decoding() as its:  # so that this one keeps its place
                times = np.array([timed.seconds for timed in iter(lambda: other._next_frame(its), None)])
        self._times = times - start
        return self._times

    def __len__(self) -> int:
        return len(self._frame_times())

    def __bool__(self) -> bool:
        return True

    def frames(self, indices: Iterable[int]) -> Numbers:
        """Those with these numbers, which may count from the end, as one array like that of `frames_at`."""
        times, numbers = self._frame_times(), np.asarray(list(indices))
        if numbers.size and numbers.dtype.kind not in "iu":
            raise OptionError(f"frames takes whole numbers, not {numbers.dtype} values; frames_at takes times")
        for number in (it for it in numbers if not -len(times) <= it < len(times)):
            raise NoSuchRow(f"{self._origin} has no frame {number}: it has {len(times):,}")
        if numbers.size and (np.diff(times) <= 0).any():
            return self._counted_frames((numbers.astype(np.int64) % len(times)).tolist())
        return self.frames_at(times[numbers.astype(np.int64)])

    def _counted_frames(self, numbers: list[int]) -> Numbers:
        """Find frames by counting from the start. In videos that were joined, one time can mean several frames."""
        wanted, found = set(numbers), {}
        self.close()
        with self._decoding() as decoder:
            for number in range(max(wanted) + 1):
                if (timed := self._next_frame(decoder)) and number in wanted:
                    found[number] = decoder.pixels(timed)
        return self._stacked([found[number] for number in numbers])

    def audio(self, sampling_rate: int | None = None, mono: bool = False) -> dict[str, Any]:
        """Its sound, as an `Audio` with these settings gives it."""
        from dsio.features.media import audio

        return audio.decode(replace(self._origin, kind=Audio(sampling_rate=sampling_rate, mono=mono)))

    def close(self) -> None:
        """Let go of the file. Any later use opens it again, at its start."""
        decoder, self._decoder = self._decoder, None
        if decoder:
            decoder.close()

    def _hand_on(self) -> None:
        decoder, self._decoder = self._decoder, None
        if decoder and self._key:
            video_decoder.keep(self._key, decoder)

    __del__ = _hand_on

    def __enter__(self) -> "VideoReader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def decoded_frames(video: VideoReader) -> Iterator[Timed]:
    """Yield the reader's next frames as PyAV decodes them: not turned, not converted, and timed within their file."""
    with video._decoding() as decoder:
        yield from iter(lambda: video._next_frame(decoder), None)


def first_frames(videos: Sequence[VideoReader]) -> Numbers:
    """Of each, as one array. Segments of one file are decoded in one pass, by one decoder."""
    frames = {}
    for video in sorted(videos, key=lambda it: it._segment.start):
        frames[id(video)] = video._frame_at(0, is_nearest=False)
        video._hand_on()
    return np.stack([frames[id(video)] for video in videos])
