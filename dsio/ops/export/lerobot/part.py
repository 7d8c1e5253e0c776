"""Writes one task's episodes: a Parquet file of their rows, a video for each camera, and their table in meta/."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dsio.batch import Batch
from dsio.errors import MediaError, TypeMismatch
from dsio.media.encoded import DISK, StoredMedia
from dsio.ops.export.exporter import ExportResult, ExportWork, media_context, row_error
from dsio.ops.export.lerobot import features, meta
from dsio.ops.export.lerobot.episodes import Episode, task_texts
from dsio.ops.export.lerobot.features import Spec
from dsio.ops.export.lerobot.statistics import Accumulator, Summary, some_pixels
from dsio.ops.export.lerobot.videos import Encoding, Frame, FrameReader, writing_video
from dsio.runtime.progress import Heartbeat
from dsio.runtime.stage import Attempt
from dsio.schema.arrays import Numbers
from dsio.schema.hf import hf_schema
from dsio.schema.types import Video
from dsio.storage import Storage
from dsio.storage.checksums import uploading
from dsio.table.files import write_checked
from dsio.table.opening import Split
from dsio.table.records import StoredFile
from dsio.table.scans.rows import Arrays, row_count
from dsio.values.decode import MediaAccess


class Settings(NamedTuple):
    """Contains what all tasks of an export share."""

    fps: float
    tasks: list[str]  # the texts of the robot's tasks, by `task_index`
    task_copies: list[str]  # the columns that repeat `task_index`, and so get its new numbers
    frame_count: int
    specs: dict[str, Spec]
    encodings: dict[str, Encoding]  # for each camera that is a video


class PartWork(ExportWork, frozen=True, gc=False):
    number: int  # of its files
    episodes: list[Episode]
    first_episode: int  # the `episode_index` and the `index` of its first row in the export
    first_index: int


class WrittenPart(ExportResult, frozen=True, gc=False):
    summaries: dict[str, Summary]


@contextmanager
def blaming(split: Split, row: int, column: str) -> Iterator[None]:
    """Turn a problem with a column's value into an error that names its row."""
    try:
        yield
    except (TypeMismatch, MediaError) as error:
        raise row_error(split, row, f"in the column {column!r}, {error}") from None


def camera_frames(split: Split, storage: Storage, camera: str, start: int, stop: int) -> Iterator[Frame]:
    """Yield the frame of each of a range of rows."""
    media, row = MediaAccess(storage, split.folder, decode=False), start
    context = media_context(split, storage)
    with FrameReader() as reader:
        for chunk in split.rows.with_columns([camera]).select(slice(start, stop)).chunks():
            for value in media.values(chunk[camera], Video()):
                with blaming(split, row, camera):
                    if value is None:
                        raise TypeMismatch(features.NULL_PROBLEM)
                    video = StoredMedia(Video(), value["bytes"], value["path"], storage)
                    if video.data is None and not context.may_open(video.whole().path):
                        raise row_error(split, row, context.media.refusal(camera, str(video)).reason)
                    frame = reader.frame(video)
                yield frame
                row += 1


class PartWriter:
    """Writes the files of one task. Call `write_rows`, then `write_video` for each camera, and then `finish`."""

    def __init__(self, work: PartWork, split: Split, settings: Settings, attempt: Attempt) -> None:
        self._work, self._split, self._settings, self._attempt = work, split, settings, attempt
        self._numbers, self._random = meta.file_numbers(work.number), np.random.default_rng(work.number)
        self._schema = hf_schema(features.stored_features(settings.specs))
        self._tasks = pa.array(settings.tasks, pa.string())
        self._statistics = {
            name: Accumulator(spec, settings.frame_count, work.number)
            for name, spec in settings.specs.items()
            if spec["dtype"] != "string"
        }
        self._records: list[dict[str, Any]] = []  # the rows of the episodes table
        self._written: list[StoredFile] = []
        self._done, self._passes = 0, 1 + len(settings.encodings)
        attempt.heartbeat = self._heartbeat

    def _heartbeat(self) -> Heartbeat:
        rows, size = self._done // self._passes, sum(file.size for file in self._written)
        return Heartbeat(rows, size, share=rows / (self._work.stop - self._work.start))

    def _advance(self, rows: int) -> None:
        self._attempt.check_stop()
        self._done += rows

    @contextmanager
    def _uploading(self, name: str) -> Iterator[Any]:
        output = self._attempt.env.output
        with uploading(output.storage, output / name, self._work.size) as file:
            yield file
        self._written.append(StoredFile(name, file.size, file.checksum))

    def _pieces(self, batches: Iterable[Batch]) -> Iterator[tuple[int, int, Arrays]]:
        """Cut batches where an episode ends. Yield the episode's place in the task, the first row and the columns."""
        episodes, place = self._work.episodes, 0
        for batch in batches:
            offset = 0
            while offset < len(batch):
                row = int(batch.ids[offset])
                place += row == episodes[place].stop
                length = min(len(batch) - offset, episodes[place].stop - row)
                yield place, row, {name: column.slice(offset, length) for name, column in batch.columns.items()}
                offset += length

    def _index_columns(self, place: int, row: int, texts: pa.Array) -> Arrays:
        rows = np.arange(row, row + len(texts))
        frames = rows - self._work.episodes[place].start
        task_numbers = pc.index_in(texts, self._tasks).cast(pa.int64())
        return dict.fromkeys(["task_index", *self._settings.task_copies], task_numbers) | {
            "timestamp": pa.array((frames / self._settings.fps).astype(np.float32)),
            "frame_index": pa.array(frames),
            "episode_index": pa.repeat(self._work.first_episode + place, len(rows)),
            "index": pa.array(rows - self._work.start + self._work.first_index),
        }

    def _checked_values(self, name: str, column: pa.Array) -> Numbers | None:
        """Check a column against its feature, and return its numbers or some of its pixels, or None for text."""
        spec = self._settings.specs[name]
        features.check_has_no_null(column)
        if spec["dtype"] == "string":
            return None
        if spec["dtype"] == "image":
            return np.concatenate([self._checked_pixels(features.pixels_of(value.as_py()), spec) for value in column])
        features.check_shape((numbers := features.numbers_of(column)).shape[1:], spec)
        return numbers

    def _checked_pixels(self, pixels: Numbers, spec: Spec) -> Numbers:
        features.check_shape(pixels.shape, spec)
        return some_pixels(pixels, self._random)

    def _check_each_row(self, name: str, column: pa.Array, first_row: int) -> None:
        for offset in range(len(column)):
            with blaming(self._split, first_row + offset, name):
                self._checked_values(name, column.slice(offset, 1))

    def _write_episode(self, writer: pq.ParquetWriter, place: int, pieces: Iterable[tuple[int, int, Arrays]]) -> None:
        specs, (start, stop) = self._settings.specs, self._bounds(place)
        values: dict[str, list[Numbers]] = {}
        tasks: dict[str, None] = {}
        for _, row, columns in pieces:
            texts = task_texts(columns, self._split.rows.features)
            tasks |= dict.fromkeys(texts.unique().to_pylist())
            columns |= self._index_columns(place, row, texts)
            for name in self._schema.names:
                try:
                    if (found := self._checked_values(name, columns[name])) is not None:
                        values.setdefault(name, []).append(found)
                except (TypeMismatch, MediaError):
                    self._check_each_row(name, columns[name], row)
                    raise
            stored = [features.as_stored(columns[field.name], specs[field.name], field.type) for field in self._schema]
            writer.write_batch(pa.record_batch(stored, schema=self._schema))
            self._advance(row_count(columns))
        for name, parts in values.items():
            self._statistics[name].add_episode(np.concatenate(parts), stop - start)
        first_index = self._work.first_index
        self._records.append(
            {"episode_index": self._work.first_episode + place, "tasks": list(tasks), "length": stop - start}
            | {f"data/{key}": number for key, number in self._numbers.items()}
            | {"dataset_from_index": first_index + start, "dataset_to_index": first_index + stop}
        )

    def _bounds(self, place: int) -> tuple[int, int]:
        """Return an episode's first frame in the task's files, and the frame after its last."""
        episode = self._work.episodes[place]
        return episode.start - self._work.start, episode.stop - self._work.start

    def write_rows(self, batches: Iterable[Batch]) -> None:
        """Write the Parquet file from batches whose ids are the numbers of the rows in their split."""
        with self._uploading(self._work.name) as file, pq.ParquetWriter(file, self._schema) as writer:
            for place, pieces in groupby(self._pieces(batches), itemgetter(0)):
                self._write_episode(writer, place, pieces)

    def write_video(self, camera: str, frames: Iterator[Frame]) -> None:
        """Write a camera's video from the frame of each row. Every episode starts with a keyframe."""
        spec, fps = self._settings.specs[camera], self._settings.fps
        with tempfile.NamedTemporaryFile(suffix=".mp4") as local:  # Writing an MP4 needs seeking.
            with writing_video(local.name, self._settings.encodings[camera], spec["shape"], fps) as video:
                for place, record in enumerate(self._records):
                    (start, stop), pixels = self._bounds(place), []
                    for number, frame in enumerate(islice(frames, stop - start), start):
                        with blaming(self._split, self._work.start + number, camera):
                            pixels.append(self._checked_pixels(frame.pixels, spec))
                        video.write(frame, is_keyframe=number == start)
                        self._advance(1)
                    self._statistics[camera].add_episode(np.concatenate(pixels), stop - start)
                    location = self._numbers | {"from_timestamp": start / fps, "to_timestamp": stop / fps}
                    record |= {f"videos/{camera}/{key}": value for key, value in location.items()}
            with self._uploading(meta.VIDEO_PATH.format(video_key=camera, **self._numbers)) as file:
                file.write_file(DISK, local.name, None)

    def finish(self) -> WrittenPart:
        """Write the episodes table, and return the task's result."""
        for place, record in enumerate(self._records):
            for name, accumulator in self._statistics.items():
                record |= {f"stats/{name}/{key}": value for key, value in accumulator.of_episodes[place].items()}
            record |= {f"meta/episodes/{key}": number for key, number in self._numbers.items()}
        name, data = meta.EPISODES_PATH.format(**self._numbers), meta.as_parquet(pa.Table.from_pylist(self._records))
        written = [*self._written, write_checked(self._attempt.env.output, name, data)]
        summaries = {name: accumulator.summary() for name, accumulator in self._statistics.items()}
        return WrittenPart(summaries, written=written, rows=self._work.stop - self._work.start)
