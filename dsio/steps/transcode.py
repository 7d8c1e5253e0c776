"""Transcodes images, audio and video. A file that already meets the settings keeps its bytes or its path."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dsio import limits
from dsio.batch import BATCH_BYTES, Batch, Fault, Faults, spans
from dsio.errors import OptionError
from dsio.media import segments
from dsio.media.encoded import StoredMedia
from dsio.media.segments import Segment
from dsio.media.transcode import by_kind
from dsio.media.transcode.settings import BICUBIC, UNLIKE_FIRST_RELEASE, TranscodeSettings
from dsio.media.video_reader import VideoReader
from dsio.schema import annotations, columnar, types
from dsio.schema.columnar import Ints
from dsio.schema.types import Audio, File, Image, Video
from dsio.steps.interface import Phase, Step, StepContext, Traits
from dsio.steps.media import map_media, media_bytes, media_in, or_fault
from dsio.steps.place_segments import Segments, split_segments
from dsio.steps.remembered import position_of, remembered, warn_of_call, with_idle_workers
from dsio.steps.shared_segments import TOLERANCE_SECONDS, SharedSegments
from dsio.storage import urls
from dsio.storage.checksums import checksum
from dsio.storage.idle_workers import HelpedCalls
from dsio.storage.memory_cache import keep_freed_memory
from dsio.table import media
from dsio.table.records import StoredFile

_ROWS_AT_ONCE = 256
_WORKING_BYTES = 2**25  # enough for the buffers of a usual picture or sound
_STEP = "transcode"
_MAX_EMBEDDED_SECONDS = 300  # A longer segment is stored under media/, as a whole video is.
_MAX_ROWS_BETWEEN_FRAMES = 8  # If more rows of one stretch need a cut of their own, they are the frames of an episode.


@dataclass
class Transcode(Step):
    """Re-encodes media, and of a segment only that segment. What rows share is stored once, unless it is embedded."""

    image: TranscodeSettings | None = None
    audio: TranscodeSettings | None = None
    video: TranscodeSettings | None = None
    media: str = "auto"
    check_media: bool = False

    def __post_init__(self) -> None:
        given = {Image: self.image, Audio: self.audio, Video: self.video}
        self.settings: dict[type[File], TranscodeSettings] = {kind: value for kind, value in given.items() if value}
        self.traits = Traits(
            phase=Phase.TRANSCODE,
            opens_media=True,
            reads_whole=tuple(self.settings),
            changes_media=True,
            is_gil_bound=self.audio is not None,  # PyAV takes the GIL for each frame, which it decodes in microseconds.
            may_drop_rows=False,
        )

    def setup(self) -> None:
        keep_freed_memory(_WORKING_BYTES)

    def fingerprint(self) -> Any:
        return {kind.__name__: settings.fingerprint() for kind, settings in self.settings.items()}

    def run(self, batches: Iterator[Batch], context: StepContext) -> Iterator[Batch]:
        transcoder = _Transcoder(self, context)
        for batch in batches:
            weights = media_bytes(batch, context.files) + BATCH_BYTES // _ROWS_AT_ONCE
            surveyed = transcoder.surveyed(batch)
            for start, stop in spans(weights, BATCH_BYTES) if len(batch) else [(0, 0)]:
                faults: Faults = {}
                part = surveyed.slice(start, stop)
                yield self._retyped(map_media(part, partial(transcoder.transcode, part, faults)).with_faults(faults))

    def _retyped(self, batch: Batch) -> Batch:
        """Clear `has_segments` where all segments have become files of their own, which Hugging Face can decode."""
        cleared = {
            name: replace(kind, has_segments=False)
            for name, kind in batch.features.items()
            if isinstance(kind, Audio | Video) and type(kind) in self.settings
            if kind.has_segments and not segments.any_in(batch.columns[name].field("path"))
        }
        return replace(batch, features=batch.features | cleared)


def _is_mask(column: str, kind: File) -> bool:
    return isinstance(kind, types.Mask) or (annotations.is_named_like_mask(column) and not isinstance(kind, Audio))


def _time_of_first_frame(video: StoredMedia) -> float:
    return next((float(frame["pts"]) for frame in VideoReader(video)), 0.0)


class _Copy(NamedTuple):
    """Describes a transcoded file under media/."""

    file: StoredFile
    lead: float  # the seconds from the start of a video segment to its first frame, from which the file's times count


class _Encoded(NamedTuple):
    """Contains a new file's bytes and extension, or None if the old one meets the settings, and warnings by topic."""

    file: tuple[bytes, str] | Fault | None
    warnings: dict[str, str]

    def size(self) -> int:
        return 0 if self.file is None or isinstance(self.file, Fault) else len(self.file[0])


class _Transcoder:
    """Transcodes the media of one unit, and remembers the results for files that rows share."""

    def __init__(self, step: Transcode, context: StepContext) -> None:
        self._step, self._context = step, context
        self._segments = Segments(context, checks_ends=step.check_media)
        self._shared = SharedSegments(self._segments.duration)
        # The keys of these three are a file or a stretch of one, and whether it is a mask.
        self._copies: dict[tuple[StoredMedia, bool], _Copy | Fault | None] = {}  # None leaves the rows as they are
        self._matching: dict[tuple[StoredMedia, bool], bool] = {}
        self._rows_between_frames = Counter[tuple[StoredMedia, bool]]()
        self._first_position: int | None = None
        self._last: tuple[tuple[str, StoredMedia], StoredMedia | Fault] | None = None
        self._calls: HelpedCalls[StoredMedia, _Encoded]  # those of the column that is being transcoded

    def _values(self, column: pa.Array, kind: File) -> list[StoredMedia]:
        data, paths = (field.to_pylist() for field in column.flatten())
        return [StoredMedia(kind, *value, self._context.files) for value in zip(data, paths, strict=True)]

    def _may_open(self, value: StoredMedia) -> bool:
        return value.data is not None or self._context.may_open(value.whole().path)

    def surveyed(self, batch: Batch) -> Batch:
        """Find the segments that overlap, and return the batch with those outside their files marked as bad."""
        faults: Faults = {}
        values: list[StoredMedia] = []
        if self._first_position is None and len(batch):
            self._first_position = position_of(batch, 0)
        for _, column, kind, rows in media_in(batch):
            whole, suffixes = split_segments(column, kind)
            if suffixes is not None and type(kind) in self._step.settings:
                found = self._values(column, kind)
                may_open = np.array(list(map(self._may_open, found)))
                self._segments.check(kind, whole.filter(may_open), suffixes.filter(may_open), rows[may_open], faults)
                values += filter(self._may_open, found)
        self._shared.survey(values)
        return batch.with_faults(faults)

    def transcode(self, batch: Batch, faults: Faults, name: str, column: pa.Array, kind: File, rows: Ints) -> pa.Array:
        if types.media_class(kind) not in self._step.settings:
            return column
        values = self._values(column, kind)
        wanted = {
            index: row
            for index, row in enumerate(rows.tolist())
            if row not in batch.faults and self._may_open(values[index])
        }
        is_mask = _is_mask(name, kind)
        upcoming = self._new_files(name, [values[index] for index in wanted], is_mask)
        with with_idle_workers(
            self._context, _STEP, lambda value: self._encode(value, is_mask), upcoming, _Encoded.size
        ) as calls:
            self._calls = calls
            for index, row in wanted.items():
                self._context.check_stop()
                result = self._placed(name, values[index], position_of(batch, row))
                if isinstance(result, Fault):
                    faults.setdefault(row, result)
                else:
                    values[index] = result
        data, paths = [value.data for value in values], [value.path for value in values]
        return columnar.make_media(pa.array(data, pa.binary()), pa.array(paths, pa.string()))

    def _new_files(self, column: str, values: list[StoredMedia], is_mask: bool) -> Iterator[StoredMedia]:
        """Yield the values that are sure to be encoded. For a segment, that depends on the rows before it."""
        previous, paths = self._last and self._last[0], set()
        for value in values:
            is_repeated = value.data is None and (value.path in paths or (value, is_mask) in self._copies)
            if not (is_repeated or value.segment or (column, value) == previous):
                yield value
            previous = column, value
            paths.add(value.path)

    def _placed(self, column: str, value: StoredMedia, position: int) -> StoredMedia | Fault:
        """Transcode a value. What rows may share is written to the dataset and returned as a path; others as bytes."""
        store = self._context.media
        if self._step.media == "embed" or not store.folder or value.data is not None:
            return self._embedded(column, value, position)
        if segment := value.segment:
            return self._placed_segment(column, value, segment, position)
        if column not in store.shared_columns and isinstance(value.kind, Image | Audio):
            return self._embedded(column, value, position)
        copy = self._copy(column, value, position)
        return replace(value, path=copy.file.name) if isinstance(copy, _Copy) else copy or value

    def _embedded(self, column: str, value: StoredMedia, position: int) -> StoredMedia | Fault:
        if self._last is None or self._last[0] != (column, value):
            self._last = (column, value), self._transcoded(column, value, position)
        return self._last[1]

    def _placed_segment(self, column: str, value: StoredMedia, segment: Segment, position: int) -> StoredMedia | Fault:
        """Cut a segment out, or else point it into the transcoded stretch that it shares with other rows."""
        file, is_mask = value.whole(), _is_mask(column, value.kind)
        if (file, is_mask) not in self._matching:
            settings = self._step.settings[type(file.kind)]
            self._matching[file, is_mask] = or_fault(by_kind.matches_settings, file, settings, is_mask) is True
        if self._matching[file, is_mask]:
            return value
        shared = self._shared.stretch_of(column, file, segment)
        seconds = min(self._segments.duration(file), segment.end or math.inf) - segment.start
        if not shared and seconds <= _MAX_EMBEDDED_SECONDS:
            return self._embedded(column, value, position)
        stretch = shared or segment
        source = file if stretch == (0, None) else replace(file, path=segments.join(str(file.path), stretch))
        if shared and self._context.precomputed and position == self._first_position:
            self._copies[source, is_mask] = None  # The stretch may begin among the rows of another worker.
        if not isinstance(copy := self._copy(column, source, position), _Copy):
            return copy or value
        origin = stretch.start + copy.lead
        start, end = max(0.0, segment.start - origin), segment.end and segment.end - origin
        if (end is not None and end <= 0) or self._starts_between_frames(column, source, start):
            return self._embedded(column, value, position)
        return replace(value, path=segments.join(copy.file.name, Segment(start, end)))

    def _starts_between_frames(self, column: str, stretch: StoredMedia, start: float) -> bool:
        """Return whether `fps` leaves a stretch without a frame at this time. Raise if that happens to many rows."""
        fps = self._step.settings[type(stretch.kind)].fps
        if not fps or abs(start - round(start * fps) / fps) <= TOLERANCE_SECONDS:
            return False
        key = stretch, _is_mask(column, stretch.kind)
        self._rows_between_frames[key] += 1
        if self._rows_between_frames[key] > _MAX_ROWS_BETWEEN_FRAMES:
            raise OptionError(
                f"many rows of {column!r} start at their own frames of {stretch}, and fps={float(fps):g} in --video "
                "would drop those frames. Leave out fps, keep only the rows at the new frames' times with --filter, "
                "or give --media embed to store a video for each row"
            )
        return True

    def _copy(self, column: str, value: StoredMedia, position: int) -> _Copy | Fault | None:
        """Transcode a file or a stretch into the dataset's folder, once. Return None if it meets the settings."""
        if (key := (value, _is_mask(column, value.kind))) in self._copies:
            return self._copies[key]
        context, folder = self._context, self._context.media.folder
        assert folder
        is_new = False

        def write_copy() -> _Copy | Fault | None:
            nonlocal is_new
            is_new, result = True, self._transcoded(column, value)
            if isinstance(result, Fault):
                return result
            if result.data is None:
                return None
            has_lead = isinstance(value.kind, Video) and value.segment and not self._step.settings[Video].fps
            lead = _time_of_first_frame(value) if has_lead else 0.0
            return _Copy(media.copy_bytes(folder, result.data, result.path), lead)

        argument, is_recording = f"stretch {column} {value.path}", not isinstance(value.kind, Image)
        copy = remembered(context, _STEP, position, argument, write_copy, _Copy, is_shared=is_recording)
        if isinstance(copy, _Copy) and not (is_new or folder.storage.stat(folder / copy.file.name)):
            copy = write_copy()  # `gc` has removed the file that an earlier run wrote.
        if isinstance(copy, _Copy):
            context.media.record_copy(copy.file)
            context.files.add_made(copy.file.name, folder / copy.file.name, copy.file.size)
        self._copies[key] = copy
        return copy

    def _encode(self, value: StoredMedia, is_mask: bool) -> _Encoded:
        """Re-encode a media file. This may run on another thread, so it changes no state."""
        kind, jpeg_filter = types.media_class(value.kind), self._context.media.jpeg_filter
        settings, warnings = self._step.settings[kind], dict[str, str]()
        arguments = value, settings, warnings.setdefault, is_mask, jpeg_filter
        file = or_fault(by_kind.transcode, *arguments, cause="cannot be transcoded")
        may_have_old_copy = jpeg_filter == BICUBIC and not (is_mask or isinstance(file, Fault))
        if may_have_old_copy and or_fault(by_kind.differs_from_first_release, value, settings, file) is True:
            message = f"files such as {value} keep more of their content than they did when dsio 0.1 began the dataset"
            warnings[UNLIKE_FIRST_RELEASE.format(kind.__name__)] = message
        return _Encoded(file, warnings)

    def _transcoded(self, column: str, value: StoredMedia, position: int = -1) -> StoredMedia | Fault:
        """Transcode a value in memory. With the `position` of its sample, the journal may keep the result."""
        warn = partial(warn_of_call, self._context)
        is_typed, is_mask = isinstance(value.kind, types.Mask), _is_mask(column, value.kind)

        def encode() -> tuple[bytes, str] | Fault | None:
            encoded = self._calls.result(value)
            for topic, message in encoded.warnings.items():
                warn(topic, message)
            return encoded.file

        argument = f"{column} {value.kind} {value.path} {checksum(value.data or b'')}"
        result = remembered(self._context, _STEP, position, argument, encode, tuple[bytes, str])
        if isinstance(result, Fault):
            return result
        if is_mask and not is_typed and (result or not isinstance(value.kind, Image)):
            warn(f"masks {column}", f"column {column!r} is taken for masks by its name, so its values are kept exactly")
        if result is None:
            return value
        if len(result[0]) > limits.VALUE_BYTES:
            return Fault("too large", f"{value} comes to over 2 GB when it is transcoded")
        stem = urls.without_extension(urls.without_query(value.whole().path or ""))
        stem = urls.base_name(stem) if value.data is None else stem
        start = f"_{value.segment.start:.12g}" if value.segment else ""
        return replace(value, data=result[0], path=f"{stem or 'media'}{start}.{result[1]}")
