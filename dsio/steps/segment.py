"""Making a row's audio or video a stretch of its file."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from dsio.errors import OptionError
from dsio.features import columnar
from dsio.features.types import Audio, Video
from dsio.sources.batch import Batch
from dsio.steps.interface import Scope, Step


def _column(columns: dict[str, pa.Array], path: str) -> pa.Array | None:
    if path in columns:
        return columns[path]
    name = next((it for it in columns if path.startswith(f"{it}.") and pa.types.is_struct(columns[it].type)), None)
    return None if name is None else _column(columnar.fields_of(columns[name]), path[len(name) + 1 :])


@dataclass
class Segment(Step):
    """`start` and `duration` name columns of seconds, or paths into structs."""

    start: str
    duration: str | None = None

    def fingerprint(self) -> Any:
        return {"segment": [self.start, self.duration]}

    def run(self, batches: Iterator[Batch], scope: Scope) -> Iterator[Batch]:
        for batch in batches:
            times = {name: _column(batch.columns, name) for name in (self.start, self.duration) if name}
            scope.seen.update(name for name, column in times.items() if column is not None)
            names = [name for name, feature in batch.features.items() if isinstance(feature, Audio | Video)]
            if len(batch) and not names and times[self.start] is not None:
                raise OptionError(
                    f"--segment needs a column of audio or video, and there are only {', '.join(batch.columns)}"
                )
            for name in names:
                batch = batch.with_segments(name, times[self.start], times.get(self.duration or ""))
            yield batch
