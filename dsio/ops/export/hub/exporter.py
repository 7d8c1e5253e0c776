"""Exports a dataset as a Hub repository: Parquet files that depend on nothing else, and a card that lists them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
from msgspec import structs

from dsio.batch import Batch
from dsio.errors import DatasetError, OptionError, did_you_mean
from dsio.formats.parquet import PARQUET
from dsio.ops.export.exporter import Exporter, ExportRequest, ExportResult, ExportSummary, ExportWork
from dsio.ops.export.hub import video_segments
from dsio.ops.export.hub.card import Card
from dsio.ops.export.hub.cleaning import LocationColumns
from dsio.ops.export.hub.description import Description
from dsio.ops.export.hub.lineage import SourceVersion, source_versions
from dsio.ops.export.hub.parquet_file import ParquetFile
from dsio.ops.export.hub.planning import plan_files
from dsio.ops.export.hub.private_text import check_text
from dsio.ops.export.hub.record import CARD, DEFAULT_CONFIG, RECORD, ConfigRecord, DataFile, Record
from dsio.ops.export.hub.survey import Survey
from dsio.runtime.progress import Heartbeat, Progress
from dsio.runtime.stage import Attempt, Task
from dsio.schema import columnar, schema, types
from dsio.schema.types import Audio, ClassLabel, Feature, List, Video
from dsio.steps.interface import StepContext
from dsio.storage import Folder
from dsio.storage.checksums import uploading
from dsio.table.files import check_inside, readable_record
from dsio.table.provenance.recipes import recipe_of
from dsio.table.records import StoredFile

_CONTENT_VERSION = 1  # Raise this if the same rows should give other values, so that the next push replaces all files.


def _with_leaves(feature: Feature, change: Callable[[Feature], Feature]) -> Any:
    if isinstance(feature, dict):
        return {name: _with_leaves(inner, change) for name, inner in feature.items()}
    return List(_with_leaves(feature.feature, change), feature.length) if type(feature) is List else change(feature)


def _without_segments(leaf: Feature) -> Feature:
    return replace(leaf, has_segments=False) if isinstance(leaf, Audio | Video) else leaf


def _without_names(leaf: Feature) -> Feature:
    return ClassLabel([]) if isinstance(leaf, ClassLabel) else leaf


class WrittenParquet(ExportResult, frozen=True, gc=False):
    file: DataFile


class HubExporter(Exporter[ExportWork, WrittenParquet]):
    """Writes one config of a repository. A push calls `prepare`, `check_text` and `write`, and stores the files."""

    checkpoint_type = WrittenParquet
    config = DEFAULT_CONFIG

    def check(self, request: ExportRequest) -> None:
        assert request.output
        sources, self._destination = source_versions(self.splits.values()), request.output
        for source in sources:
            source.check_no_undone_delete(self._earlier_export(self._destination).lineage)
            request.runner.warn(source.warnings())
        Card.parse(self._destination.read_if_present(CARD), str(self._destination))
        self.prepare(request, sources)
        self.check_text(request, self.works)

    def _earlier_export(self, folder: Folder) -> ConfigRecord:
        return (readable_record(folder, RECORD, Record) or Record()).config(self.config)

    def prepare(self, request: ExportRequest, sources: list[SourceVersion]) -> None:
        """Plan the files as `works`, and collect the `description`. Raise if the Hub cannot have this dataset."""
        for name in (name for name in request.published_as_is if name not in self.features):
            raise OptionError(f"--publish-as-is names {name!r}, which is no column{did_you_mean(name, self.features)}")
        if not self.features:
            raise DatasetError("the dataset has no columns, which Parquet cannot store")
        for name in (name for name in self.splits if name.lower() == "all"):
            raise DatasetError(f"Hugging Face cannot load a split named {name!r}; rename it with dsio convert --split")
        leaves = [leaf for _, leaf in types.leaves(self.features)]
        self._has_video_segments = any(isinstance(leaf, Video) and leaf.has_segments for leaf in leaves)
        self._exported = types.without_lengths(_with_leaves(self.features, _without_segments))
        self._locations = LocationColumns([recipe_of(source.snapshot) for source in sources])
        self.description = Description.of(self._exported, sources, self.splits)
        # An append may add class names, which the card lists. The numbers in the earlier files stay right.
        features = schema.to_json(_with_leaves(self._exported, _without_names), evidence=False)
        settings = [_CONTENT_VERSION, features, self._locations.keys, self._locations.urls]
        survey = Survey(self.splits, self._source, self.shard_size)
        self.works = plan_files(survey, request.runner, self.config, settings, request.repeats_media)
        request.runner.warn(self._warnings())

    def check_text(self, request: ExportRequest, works: list[ExportWork]) -> None:
        """Raise if these files would have paths or secrets in a column that is neither cleaned nor allowed."""
        locations = {*self._locations.keys, *self._locations.urls} & self.features.keys()
        cleaned = [name for name in locations if columnar.is_text(types.arrow_type(self.features[name]))]
        check_text(request.runner, self.splits, works, exempt={*cleaned, *request.published_as_is})

    def _warnings(self) -> Iterator[str]:
        for name, split in self.splits.items():
            if not len(split.rows):
                yield f"split {name!r} has no rows, so it is left out"
        if self._has_video_segments:
            yield f"each segment of a video is encoded again, as H.264 with CRF {video_segments.ENCODING.crf}"

    def plan(self, split: str, progress: Progress) -> list[ExportWork]:
        return [work for work in self.works if work.split == split]

    def before_embedding(self, batch: Batch, context: StepContext) -> Iterator[Batch]:
        return video_segments.with_videos_cut(batch, context) if self._has_video_segments else iter([batch])

    def _batches(self, work: ExportWork, attempt: Attempt) -> Iterator[pa.RecordBatch]:
        rows, limit = self.splits[work.split].rows.select(slice(work.start, work.stop)), PARQUET.row_limit
        for batch in self.embedded(work.split, rows, work.start, self._checks_shards):
            attempt.check_stop()
            columns = self._locations.cleaned(batch)
            cleaned = pa.record_batch([columns[name] for name in self.features], types.arrow_schema(self.features))
            if limit and cleaned.nbytes > limit.bytes * len(cleaned):
                raise self.row_error(work.split, batch.ids[0], "it is too large for Parquet; cut it with --clip")
            yield cleaned

    def write(self, work: ExportWork, attempt: Attempt, forward: Callable[[Any], object]) -> DataFile:
        """Make one Parquet file, and pass its bytes to `forward`. The same rows give the same bytes."""
        file = ParquetFile(self._exported, forward)
        attempt.heartbeat = lambda: Heartbeat(file.rows, file.size, share=file.rows / (work.stop - work.start))
        return file.write(self._batches(work, attempt))

    def __call__(self, task: Task[ExportWork], attempt: Attempt) -> WrittenParquet:
        work, output = task.work, attempt.env.output
        with uploading(output.storage, output / work.name, work.size) as upload:
            file = self.write(work, attempt, upload.write)
        return WrittenParquet(file=file, written=[StoredFile(work.name, upload.size, upload.checksum)], rows=file.rows)

    def finish(self, output: Folder, results: dict[str, list[WrittenParquet]]) -> ExportSummary:
        destination = self._destination  # `output` is a staging folder if this replaces another export.
        earlier = self._earlier_export(destination)
        files = {result.written[0].name: result.file for own in results.values() for result in own}
        splits = {split: [result.written[0].name for result in own] for split, own in results.items()}
        present = Card.parse(destination.read_if_present(CARD) or output.read_if_present(CARD), str(destination))
        record = structs.replace(earlier, files=files, splits=splits)
        card, record, warnings = self.description.published(present, self.config, record)
        output.write(CARD, card.encoded())
        # If a referenced file has changed, even the same export has given its rows a file of another name.
        output.delete_all(check_inside(output, RECORD, name) for name in earlier.files.keys() - files.keys())
        return ExportSummary([CARD], {"configs": {self.config: record}}, warnings=warnings)
