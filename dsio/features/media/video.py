"""Encoding frames and checking videos, through PyAV."""

import io
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import av
import numpy as np

from dsio.errors import MediaError, TypeMismatch
from dsio.features.arrays import cast_numbers
from dsio.features.media.containers import decoding, is_mp4, open_container, picture_streams, sound_streams
from dsio.features.media.encoded import StoredMedia
from dsio.features.media.video_reader import VideoReader
from dsio.features.types import Video

# Else x264's bytes depend on the number of cores, on the processor, and with AVX-512 on what the heap held before.
# `--dedupe` would then miss copies.
REPEATABLE_X264 = {"threads": "1", "x264-params": "cpu-independent=1"}
_REORDERED_FRAMES = 4


def encode(value: Mapping[str, Any]) -> StoredMedia:
    """Lossless H.264 in RGB: every frame decodes to exactly the pixels given."""
    file = io.BytesIO()
    try:
        frames = np.asarray(value["frames"])
        if frames.ndim == 4 and frames.shape[3] != 3 and frames.shape[1] == 3:
            frames = frames.transpose(0, 2, 3, 1)
        if frames.ndim != 4 or frames.shape[3] != 3 or not frames.size or not value["fps"] > 0:
            raise TypeMismatch(
                "video needs frames of shape (count, height, width, 3) or (count, 3, height, width), and fps above 0"
            )
        with av.open(file, "w", format="mp4") as container:
            rate = Fraction(float(value["fps"])).limit_denominator(1001)
            options = {"qp": "0", "preset": "veryfast", **REPEATABLE_X264}
            stream: Any = container.add_stream("libx264rgb", rate=rate, options=options)
            stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "rgb24"
            for pixels in frames:
                exact = np.ascontiguousarray(cast_numbers(pixels, "uint8", rounding=False))
                container.mux(stream.encode(av.VideoFrame.from_ndarray(exact, format="rgb24")))
            container.mux(stream.encode())
    except (av.FFmpegError, ValueError, TypeError) as error:
        raise TypeMismatch(f"the frames cannot be encoded: {error}") from None
    return StoredMedia(Video(), file.getvalue(), None)


def _lacks_last_frames(stamps: list[int]) -> bool:
    """Frames are stored before those that are shown before them, so a cut leaves a gap near the end, and only there."""
    steps = np.diff(stamps)
    body, tail = steps[:-_REORDERED_FRAMES], steps[-_REORDERED_FRAMES:]
    return bool(len(body) and tail.max() > 1.5 * body.max())


def check(value: StoredMedia) -> None:
    """Decode every frame. A recording of a broadcast may start with frames that lack their keyframe."""
    with value.open() as file, decoding(value, "video"), open_container(file) as container:
        if not (streams := picture_streams(container)) or not streams[0].codec_context:
            raise MediaError(f"{value} holds no video that FFmpeg knows")
        stamps: list[int] = []
        for frame in container.decode(streams[0]):
            if stamps and frame.is_corrupt:
                raise MediaError(f"{value} is cut or damaged: frame {len(stamps):,} is incomplete")
            if not frame.is_corrupt:
                stamps.append(frame.pts or 0)
        if not stamps:
            raise MediaError(f"{value} has no whole frames")
        if container.format.name in ("mpegts", "mpeg") and _lacks_last_frames(stamps):  # they have no end mark
            raise MediaError(f"{value} is cut: frames are missing before its last")


def media_info(value: StoredMedia) -> dict[str, Any]:
    """One frame is decoded, since only that tells how it is turned. Frames are counted by their packets."""
    with VideoReader(value) as reader:
        told, first = reader.get_metadata()["video"], next(reader, None)
    fps, duration = told["fps"][0], told["duration"][0]
    found: dict[str, Any] = {"fps": fps, "duration": duration, "frames": round(fps * duration)}
    if first:
        found["height"], found["width"] = first["data"].shape[1:]
    with value.open() as file, decoding(value, "video"), open_container(file) as container:
        for sound in [it for it in sound_streams(container) if it.codec_context][:1]:
            found["sampling_rate"], found["channels"] = sound.rate, sound.layout.nb_channels
        if not value.segment:
            stream = picture_streams(container)[0]
            is_counted = is_mp4(container) and stream.frames == found["frames"]
            if not is_counted:  # an edit list may hide some of those that an MP4 states
                found["frames"] = sum(1 for it in container.demux(stream) if it.size and not it.is_discard)
    return found
