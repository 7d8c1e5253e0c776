"""Encoding images, audio and video anew. A file that is as it was asked for keeps its bytes, or its path."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dsio import limits
from dsio.errors import MediaError, MissingDecoderError, TypeMismatch
from dsio.features import columnar, types
from dsio.features.columnar import Ints
from dsio.features.media import segments
from dsio.features.media.encoded import StoredMedia
from dsio.features.media.requests import TranscodeSettings
from dsio.features.types import Audio, Feature, File, Image
from dsio.sources.batch import BATCH_BYTES, Batch, Fault, Faults, spans
from dsio.steps.growth import media_bytes, media_columns
from dsio.steps.interface import Step, StepContext
from dsio.storage import urls
from dsio.table import media

_ROWS_AT_ONCE = 256
_PLACES_NAMED = 5
_MASKS = re.compile(
    r"mask|(?<![a-z])(seg(mentation\w*|map)?|labels?|labelmap|annotations?|depths?|depthmaps?|trimap)(?![a-z])", re.I
)
_PLACES = {"bbox", "bboxes", "box", "boxes", "segmentation", "keypoints", "landmarks", "polygon", "polygons", "points"}


@dataclass
class Transcode(Step):
    """With `embeds`, each row gets its own bytes, and a segment is cut. Else a file that rows share is stored once."""

    requests: dict[type[File], TranscodeSettings]
    embeds: bool

    def fingerprint(self) -> Any:
        return {kind.__name__: request.fingerprint() for kind, request in self.requests.items()}

    def _warn_of_places(self, batch: Batch, context: StepContext) -> None:
        if not any(request.max_side and types.holds(batch.features, kind) for kind, request in self.requests.items()):
            return
        paths = (path for path, leaf in types.leaves(batch.features) if not isinstance(leaf, File))
        if places := [repr(path) for path in paths if _PLACES.intersection(path.split("."))]:
            context.warn(
                "places",
                f"max_side does not scale {', '.join(places[:_PLACES_NAMED])} or any other coordinates, sizes and "
                "areas: those in pixels still refer to the source's pictures",
            )

    def run(self, batches: Iterator[Batch], context: StepContext) -> Iterator[Batch]:
        transcoder = _Transcoder(self, context)
        for batch in batches:
            names = media_columns(batch)
            self._warn_of_places(batch, context)
            weights = np.full(len(batch), BATCH_BYTES // _ROWS_AT_ONCE)
            weights += sum(media_bytes(batch, name, context.files) for name in names)
            for start, stop in spans(weights, BATCH_BYTES) if len(batch) else [(0, 0)]:
                piece, faults = batch.slice(start, stop), dict[int, Fault]()
                changed = {
                    name: columnar.map_leaves(
                        piece.columns[name], piece.features[name], partial(transcoder.leaf, name, faults)
                    )
                    for name in names
                }
                yield replace(piece, columns=piece.columns | changed).with_faults(faults)


class _Transcoder:
    """The step's state for one unit."""

    def __init__(self, step: Transcode, context: StepContext) -> None:
        self._step, self._context = step, context
        self._stored: dict[str, str | Fault] = {}  # what became of each file that rows share
        self._last: tuple[tuple[str, StoredMedia], StoredMedia | Fault] | None = None

    def leaf(self, name: str, faults: Faults, column: pa.Array, kind: Feature, rows: Ints) -> pa.Array:
        if not isinstance(kind, File) or type(kind) not in self._step.requests:
            return column
        data, paths = (field.to_pylist() for field in column.flatten())
        for place, row in enumerate(rows.tolist()):
            value = StoredMedia(kind, data[place], paths[place], self._context.files)
            if value.data is None and not self._context.may_open(value.whole().path):
                continue
            self._context.check_stop()
            result = self._placed(name, value)
            if isinstance(result, Fault):
                faults.setdefault(row, result)
            else:
                data[place], paths[place] = result.data, result.path
        return columnar.make_media(pa.array(data, pa.binary()), pa.array(paths, pa.string()))

    def _placed(self, column: str, value: StoredMedia) -> StoredMedia | Fault:
        context = self._context
        is_shared = value.segment or column in context.shared_columns or not isinstance(value.kind, Image | Audio)
        if self._step.embeds or not (context.folder and is_shared and value.data is None):
            if self._last is None or self._last[0] != (column, value):
                self._last = (column, value), self._transcoded(column, value)
            return self._last[1]
        path = str(value.whole().path)
        if path not in self._stored:
            self._stored[path] = self._store(column, value.whole())
        stored = self._stored[path]
        return stored if isinstance(stored, Fault) else replace(value, path=segments.join(stored, value.segment))

    def _store(self, column: str, value: StoredMedia) -> str | Fault:
        result, context = self._transcoded(column, value), self._context
        if isinstance(result, Fault) or result.data is None:
            return result if isinstance(result, Fault) else str(value.path)
        assert context.folder
        copy = media.copy_bytes(context.folder, result.data, result.path)
        context.sizes[copy.name] = copy.size
        context.copied_bytes += copy.size
        context.files.add_made(copy.name, context.folder / copy.name, copy.size)
        return copy.name

    def _transcoded(self, column: str, value: StoredMedia) -> StoredMedia | Fault:
        request, warn = self._step.requests[type(value.kind)], self._context.warn
        is_mask = bool(_MASKS.search(column)) and not isinstance(value.kind, Audio)
        try:
            if isinstance(value.kind, Image):
                from dsio.features.media.transcode import image

                result = image.transcode(value, request, is_mask)
            elif isinstance(value.kind, Audio):
                from dsio.features.media.transcode import audio

                result = audio.transcode(value, request, warn)
            else:
                from dsio.features.media.transcode import video

                result = video.transcode(value, request, warn, is_mask)
        except MissingDecoderError:
            raise
        except (MediaError, TypeMismatch) as error:
            return Fault("cannot be transcoded", str(error))
        if is_mask and (result or not isinstance(value.kind, Image)):
            warn(f"masks {column}", f"column {column!r} is taken for masks by its name, so its values are kept exactly")
        if result is None:
            return value
        if len(result[0]) > limits.VALUE_BYTES:
            return Fault("too large", f"{value} comes to over 2 GB when it is transcoded")
        stem = posixpath.splitext(urls.without_query(value.whole().path or ""))[0]
        stem = urls.base_name(stem) if value.data is None else stem
        start = f"_{value.segment.start:g}" if value.segment else ""
        return replace(value, data=result[0], path=f"{stem or 'media'}{start}.{result[1]}")
