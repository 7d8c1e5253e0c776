"""Encoding frames and checking videos, through PyAV."""

import io
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import av
import numpy as np

from dsio.errors import MediaError, Misfit
from dsio.features.arrays import cast_numbers
from dsio.features.media.encoded import Encoded
from dsio.features.media.video_reader import VideoReader
from dsio.features.types import Video


def encode(value: Mapping[str, Any]) -> Encoded:
    """Lossless H.264 in RGB: every frame decodes to exactly the pixels given."""
    file = io.BytesIO()
    try:
        frames = np.asarray(value["frames"])
        if frames.ndim == 4 and frames.shape[3] != 3 and frames.shape[1] == 3:
            frames = frames.transpose(0, 2, 3, 1)
        if frames.ndim != 4 or frames.shape[3] != 3 or not frames.size or not value["fps"] > 0:
            raise Misfit(
                "video needs frames of shape (count, height, width, 3) or (count, 3, height, width), and fps above 0"
            )
        with av.open(file, "w", format="mp4") as container:
            rate = Fraction(float(value["fps"])).limit_denominator(1001)
            stream: Any = container.add_stream("libx264rgb", rate=rate, options={"qp": "0", "preset": "veryfast"})
            stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "rgb24"
            for pixels in frames:
                exact = np.ascontiguousarray(cast_numbers(pixels, "uint8", rounding=False))
                container.mux(stream.encode(av.VideoFrame.from_ndarray(exact, format="rgb24")))
            container.mux(stream.encode())
    except (av.FFmpegError, ValueError, TypeError) as error:
        raise Misfit(f"the frames cannot be encoded: {error}") from None
    return Encoded(Video(), file.getvalue(), None)


def check(value: Encoded) -> None:
    with VideoReader(value) as reader:
        if not sum(1 for _ in reader):
            raise MediaError(f"{value} has no frames")
