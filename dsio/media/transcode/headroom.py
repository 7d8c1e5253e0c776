"""Prevents clipping by attenuating a whole file, since resampling, mixing and lossy codecs all raise its peaks."""

import io
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from dsio.media.containers import open_container
from dsio.schema.arrays import Numbers

LOUDEST = 2.0  # A higher peak means that the samples are not scaled to [-1, 1], so they are not attenuated.
_TARGET_PEAK = 0.98  # the peak of attenuated audio
_SAFE_FOR_CODECS = 0.5  # No codec doubles a peak, so quieter audio is not decoded to check it.
_MAX_ATTEMPTS = 8


class TooLoudError(Exception):
    """Signals that audio is too far above full scale to attenuate, or has samples that are not finite."""


def _decoded_peak(data: bytes) -> float:
    with open_container(io.BytesIO(data)) as container:
        return max((float(np.abs(frame.to_ndarray()).max()) for frame in container.decode(audio=0)), default=0)


def write_unclipped(
    read: Callable[[], Iterable[Numbers]],
    write: Callable[[Iterable[Numbers]], bytes],
    *,
    is_lossy: bool,
    loudest: float,
) -> tuple[bytes | None, float]:
    """Encode `read()` with `write`, and retry at a lower gain while the result would clip.

    Return the file (None without samples) and the attenuation in dB. Raise `TooLoudError` for a peak over `loudest`.
    """
    gain = 1.0
    peaks: list[float] = []  # the scaled peak of each non-empty block in the current attempt

    def scaled() -> Iterator[Numbers]:
        for samples in read():
            peak = float(np.abs(samples).max(initial=0))
            if not peak <= loudest:  # This form also catches NaN.
                raise TooLoudError(f"has a sample of {peak:.3g}, where full scale is 1")
            if len(samples):
                peaks.append(peak * gain)
            yield samples if gain == 1 else samples * gain

    for _ in range(_MAX_ATTEMPTS):
        peaks.clear()
        data = write(scaled())
        if not peaks:
            return None, 0
        peak = max(peaks)
        if is_lossy and peak > _SAFE_FOR_CODECS:
            peak = max(peak, _decoded_peak(data))
        if peak <= 1:
            return data, -20 * math.log10(gain)
        gain *= _TARGET_PEAK / peak
    raise TooLoudError("comes out above full scale even when it is turned down")
