"""Making a row's audio or video a stretch of its file."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dsio.errors import OptionError
from dsio.features.types import Audio, Video
from dsio.filters import find_column
from dsio.sources.batch import Batch
from dsio.steps.interface import Scope, Step


@dataclass
class Segment(Step):
    """`start` and `duration` name columns of seconds, or paths into structs."""

    start: str
    duration: str | None = None

    def fingerprint(self) -> Any:
        return {"segment": [self.start, self.duration]}

    def run(self, batches: Iterator[Batch], scope: Scope) -> Iterator[Batch]:
        for batch in batches:
            times = {name: find_column(batch.columns, batch.features, name)[0] for name in (self.start, self.duration) if name}
            scope.seen.update(name for name, column in times.items() if column is not None)
            names = [name for name, feature in batch.features.items() if isinstance(feature, Audio | Video)]
            if len(batch) and not names and times[self.start] is not None:
                raise OptionError(f"--segment needs a column of audio or video, and there are only {', '.join(batch.columns)}")
            for name in names:
                batch = batch.with_segments(name, times[self.start], times.get(self.duration or ""))
            yield batch
