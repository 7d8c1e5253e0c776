"""Cuts the segments of videos out into files of their own, since other tools would show the whole video."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from dsio.batch import Batch, Fault, Faults
from dsio.media.encoded import StoredMedia
from dsio.media.transcode.settings import TranscodeSettings
from dsio.schema import columnar
from dsio.schema.types import File, Video
from dsio.steps.interface import StepContext
from dsio.steps.media import map_media, or_fault
from dsio.storage import urls

ENCODING = TranscodeSettings("h264", crf=18)


def _cut_column(context: StepContext, faults: Faults, _: str, column: pa.Array, kind: File, rows: Any) -> pa.Array:
    """Replace each segment in a column of videos with a file of its own."""
    if not isinstance(kind, Video):
        return column
    from dsio.media.transcode import video

    data, paths = (field.to_pylist() for field in column.flatten())
    for index, row in enumerate(rows.tolist()):
        value = StoredMedia(kind, data[index], paths[index], context.files)
        if value.segment and (value.data is not None or context.may_open(value.whole().path)):
            result = or_fault(video.transcode, value, ENCODING, lambda *_: None, False)
            if isinstance(result, Fault):
                faults[row] = result
            elif result:
                stem = urls.without_extension(urls.base_name(value.whole().path or ""))
                data[index], paths[index] = result[0], f"{stem}_{value.segment.start:g}.{result[1]}"
    return columnar.make_media(pa.array(data, pa.binary()), pa.array(paths, pa.string()))


def with_videos_cut(batch: Batch, context: StepContext) -> Iterator[Batch]:
    """Yield each row on its own, with its segments cut out. A whole batch could have hours of video."""
    for row in range(len(batch)):
        faults: Faults = {}
        yield map_media(batch.slice(row, row + 1), partial(_cut_column, context, faults)).with_faults(faults)
