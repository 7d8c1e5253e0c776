"""Narrows a row's audio or video to a segment of its file, as `--segment` asks."""

import re
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from dsio.batch import Batch
from dsio.errors import OptionError
from dsio.schema import columnar
from dsio.schema.types import Audio, Video
from dsio.sources.splits import words_in
from dsio.steps.interface import StepContext

_END = re.compile(r"(end|stop)(time|timestamp|secs?|seconds|s)?")
_DURATIONS = {"duration", "dur", "length", "len"}


def _is_end_time(name: str) -> bool:
    """Return whether a column's name means an end time, such as `end_time`, `end-time` or `clipEnd`."""
    words = words_in(name)
    return any(map(_END.fullmatch, words)) and _DURATIONS.isdisjoint(words)


def _column(batch: Batch, path: str) -> pa.Array | None:
    found = columnar.find_field(batch.columns, batch.features, path)
    return found[0] if found else None


def _durations_between(starts: pa.Array | None, ends: pa.Array) -> pa.Array:
    try:
        return pc.subtract(ends.cast(pa.float64()), 0 if starts is None else starts.cast(pa.float64()).fill_null(0))
    except pa.ArrowException:
        raise OptionError("--segment takes columns of seconds, as numbers") from None


@dataclass(frozen=True)
class MakeSegments:
    """Makes segments from two columns or struct fields of seconds. The `Filter` step applies it."""

    start: str
    duration: str | None = None

    def apply(self, batch: Batch, context: StepContext) -> Batch:
        times = {name: _column(batch, name) for name in (self.start, self.duration) if name}
        context.seen.update(name for name, column in times.items() if column is not None)
        names = [name for name, feature in batch.features.items() if isinstance(feature, Audio | Video)]
        if len(batch) and not names and times[self.start] is not None:
            raise OptionError(
                f"--segment needs a column of audio or video, and there are only {', '.join(batch.columns)}"
            )
        starts, durations = times[self.start], times.get(self.duration or "")
        if durations is not None and _is_end_time(str(self.duration)):
            durations = _durations_between(starts, durations)
        for name in names:
            batch = batch.with_segments(name, starts, durations)
        return batch
