"""Warns when a map makes a media column much larger, as lossless encoding does to a JPEG."""

from collections import Counter
from dataclasses import replace

from dsio.batch import Batch
from dsio.schema import types
from dsio.schema.columnar import Ints
from dsio.schema.types import Audio, File, Image, Video
from dsio.sizes import format_bytes
from dsio.steps.interface import StepContext
from dsio.steps.media import media_bytes

_MAX_RATIO, _MIN_BYTES = 3, 100_000
_FLAGS = {Image: "--image jpeg,quality=90", Audio: "--audio flac or opus", Video: "--video h264"}


class GrowthMonitor:
    """Compares the size of a unit's media before and after the map, except for the types in `encoded_later`."""

    def __init__(self, context: StepContext, encoded_later: tuple[type[File], ...]) -> None:
        self._context, self._encoded_later = context, encoded_later
        self._before = 0
        self._after: Counter[str] = Counter()
        self._source: tuple[Batch, Ints] | None = None

    def observe(self, source: Batch, rows: list[int], mapped: Batch) -> None:
        """Count a batch that the map made from these rows of `source`, and warn if a column has grown too much."""
        if self._source is None or self._source[0] is not source:
            self._source = source, media_bytes(source, self._context.files)
        self._before += int(self._source[1][rows].sum())
        self._source[1][rows] = 0  # A sample that becomes many rows counts once.
        for name, feature in mapped.features.items():
            kind = next((type(leaf) for _, leaf in types.leaves(feature) if type(leaf) in _FLAGS), None)
            if kind not in _FLAGS or kind in self._encoded_later:
                continue
            self._after[name] += int(media_bytes(replace(mapped, features={name: feature})).sum())
            if self._before and self._after[name] > max(_MIN_BYTES, _MAX_RATIO * self._before):
                self._context.warn(
                    f"grown {name}",
                    f"the map made {format_bytes(self._after[name])} of {name!r} from {format_bytes(self._before)} of "
                    f"media, since what it returns is encoded without loss. To compress it, give {_FLAGS[kind]}",
                )
