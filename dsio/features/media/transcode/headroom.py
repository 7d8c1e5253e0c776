"""Keeping transcoded sound within full scale.

Resampling, mixing and lossy codecs all raise peaks, so sound that was just below full scale can come out above it.
Integer samples would clip those peaks. The whole file is turned down instead, which keeps the shape of its wave.
"""

import io
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from dsio.features.arrays import Numbers
from dsio.features.media.containers import open_container

LOUDEST = 2.0  # a higher peak is no overshoot: the sound has a scale of its own, which turning it down would lose
_AIM = 0.98  # the peak of a sound that is turned down
_SAFE_FOR_CODECS = 0.5  # no codec doubles a peak, so quieter sound is not decoded again
_MOST_TRIES = 8


class TooLoudError(Exception):
    """The sound is too far above full scale to be turned down, or holds samples that are not finite."""


def _decoded_peak(data: bytes) -> float:
    with open_container(io.BytesIO(data)) as container:
        return max((float(np.abs(frame.to_ndarray()).max()) for frame in container.decode(audio=0)), default=0)


class _Scaled:
    """Multiplies blocks by a gain, and notes their peak and their length as they pass."""

    def __init__(self, blocks: Iterable[Numbers], gain: float, loudest: float) -> None:
        self._blocks, self._gain, self._loudest = blocks, gain, loudest
        self.peak, self.frames = 0.0, 0

    def __iter__(self) -> Iterator[Numbers]:
        for samples in self._blocks:
            peak = float(np.abs(samples).max(initial=0))
            if not peak <= self._loudest:  # NaN fails every comparison
                raise TooLoudError(f"has a sample of {peak:.3g}, where full scale is 1")
            self.peak, self.frames = max(self.peak, peak * self._gain), self.frames + len(samples)
            yield samples if self._gain == 1 else samples * self._gain


def write_unclipped(
    read: Callable[[], Iterable[Numbers]],
    write: Callable[[Iterable[Numbers]], bytes],
    *,
    is_lossy: bool,
    loudest: float = LOUDEST,
) -> tuple[bytes | None, float]:
    """Return the file that `write` makes of the blocks from `read`, and the decibels by which they were turned down.

    The file is None if there are no samples. Raises `TooLoudError` for a sample above `loudest`.
    """
    gain = 1.0
    for _ in range(_MOST_TRIES):
        scaled = _Scaled(read(), gain, loudest)
        data = write(scaled)
        if not scaled.frames:
            return None, 0
        peak = max(scaled.peak, _decoded_peak(data) if is_lossy and scaled.peak > _SAFE_FOR_CODECS else 0)
        if peak <= 1:
            return data, -20 * math.log10(gain)
        gain *= _AIM / peak
    raise TooLoudError("comes out above full scale even when it is turned down")
