"""Streams rows from a source through the same steps as a conversion, without writing anything."""

import socket
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from dsio.batch import Batch
from dsio.errors import DsioError, StorageError
from dsio.media.kinds import KINDS
from dsio.ops.convert.job import Job
from dsio.ops.convert.pipeline import Pipeline, PipelineRun
from dsio.ops.convert.source_checksums import files_in
from dsio.ops.convert.write_scope import WriteScope
from dsio.options.write import Budget
from dsio.runtime.ledger import Ledger, over_budget
from dsio.runtime.progress import Progress
from dsio.schema.types import Columns
from dsio.sources.files import archive_of, suffix
from dsio.sources.interface import ReadNotes, Unit
from dsio.sources.partitioning import UnitSplitter
from dsio.sources.scratch import Scratch
from dsio.storage import FileInfo, Storage, urls
from dsio.table.scans.rows import Arrays

_MAX_SAMPLE_WARNINGS = 20
_MAX_FILES_CHECKED_PER_BATCH = 32  # The files of a unit with more are small, and are checked once, at its end.


def _local_files(unit: Unit) -> list[FileInfo]:
    """Return the listed local files that a unit reads, except standalone media, which is read when its row is used."""
    files = (archive_of(file) for file in files_in(unit) if file.archive or suffix(file) not in KINDS)
    return list({file.url: file for file in files if file.stamp and urls.is_local(file.url)}.values())


@dataclass(frozen=True)
class Stream:
    """Iterates over the batches of one split. Each iteration reads the source again."""

    pipeline: Pipeline
    units: list[Unit]
    source: Storage
    budget: Budget
    progress: Progress
    listing_host: str = field(default_factory=socket.gethostname)

    def _check_unchanged(self, files: list[FileInfo]) -> None:
        compares_times = self.listing_host == socket.gethostname()  # Another machine may have a copy of its own.
        for listed in files:
            now = self.source.stat(listed.url)
            if now is None or now.size != listed.size or (compares_times and now.stamp != listed.stamp):
                what = "has changed" if now else "was removed"
                raise StorageError(f"cannot read {listed.url}: it {what} since the source was listed; start again")

    def _batches(self, flow: PipelineRun, unit: Unit) -> Iterator[Batch]:
        """Yield a unit's batches. Raise if a local file has changed, since its rows would be a mix of two versions."""
        files = _local_files(unit)
        try:
            for batch in flow.finished(flow.read(unit)):
                if len(files) <= _MAX_FILES_CHECKED_PER_BATCH:
                    self._check_unchanged(files)
                yield batch
        except DsioError:
            self._check_unchanged(files)  # A changed file explains the error better.
            raise
        self._check_unchanged(files)

    def __iter__(self) -> Iterator[tuple[Arrays, Columns]]:
        ledger = Ledger(self.budget.left(0), self.budget)
        notes, shown = ReadNotes(tolerates_bad_samples=ledger.has_room), set()
        reading = replace(self.pipeline.reading(self.source, notes), streaming=True)
        flow = PipelineRun(self.pipeline, reading, ledger)
        self.pipeline.setup()

        def show_warnings() -> None:
            skipped = (f"skipped a bad sample: {bad}" for _, bad in ledger.rejections[:_MAX_SAMPLE_WARNINGS])
            for message in (*notes.warnings.values(), *skipped):
                if message not in shown:
                    shown.add(message)
                    self.progress.warn(message)

        for unit in self.units:
            for batch in self._batches(flow, unit):
                show_warnings()
                yield batch.columns, batch.features
        show_warnings()
        if not self.budget.allows(ledger.counts.rejected, ledger.counts.read):
            raise over_budget(ledger.rejections[0][1], self.budget)
        if ledger.counts.read:
            for message in self.pipeline.check_unseen(flow.unseen_columns()):
                self.progress.warn(message)


def open_streams(job: Job, progress: Progress) -> dict[str, Stream]:
    job.feed.discover(None, progress.tick)
    plan, units = job.plan(WriteScope("stream", job.recipe), UnitSplitter(job.shard_size), progress.tick, Scratch())
    for message in plan.warnings:
        progress.warn(message)
    pipeline, streams = job.pipeline.with_plan(plan), {}
    for split in plan.splits:
        in_split = [unit for unit in units if unit.split == split]
        streams[split] = Stream(pipeline, in_split, job.source, job.max_rejected, progress)
    return streams
