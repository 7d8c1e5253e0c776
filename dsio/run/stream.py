"""Rows straight from a source, through the same steps as a conversion, with nothing written."""

from collections.abc import Iterator
from dataclasses import dataclass

from dsio.features.types import Columns
from dsio.run.job import Job
from dsio.run.ledger import Budget, Ledger, over_budget
from dsio.run.pipeline import Pipeline, PipelineRun, PlanSummary
from dsio.run.progress import Progress
from dsio.sources.cutting import UnitSplitter
from dsio.sources.interface import ReadNotes, Unit
from dsio.sources.scratch import Scratch
from dsio.storage import Storage
from dsio.storage.file_index import FileIndex
from dsio.table.rows import Arrays

_MOST_SAMPLES_TOLD = 20


@dataclass(frozen=True)
class Stream:
    """The units of one split. Each iteration reads them anew."""

    pipeline: Pipeline
    plan_summary: PlanSummary
    units: list[Unit]
    source: Storage
    budget: Budget
    progress: Progress

    def __iter__(self) -> Iterator[tuple[Arrays, Columns]]:
        ledger = Ledger(self.budget.left(0), self.budget)
        notes, told = ReadNotes(tolerates_bad_samples=ledger.has_room), set()
        reading = self.pipeline.reading(self.source, notes, self.plan_summary, streaming=True)
        flow = PipelineRun(self.pipeline, reading, ledger, self.plan_summary)
        self.pipeline.setup()

        def tell() -> None:
            skipped = (f"skipped a bad sample: {it}" for _, it in ledger.rejections[:_MOST_SAMPLES_TOLD])
            for message in (*notes.warnings.values(), *skipped):
                if message not in told:
                    told.add(message)
                    self.progress.warn(message)

        for unit in self.units:
            for batch in flow.finished(flow.read(unit)):
                tell()
                yield batch.columns, batch.features
        tell()
        if not self.budget.allows(ledger.counts.rejected, ledger.counts.read):
            raise over_budget(ledger.rejections[0][1], self.budget)
        if ledger.counts.read:
            for message in self.pipeline.check_unseen(flow.unseen_columns()):
                self.progress.warn(message)


def open_streams(job: Job, progress: Progress) -> dict[str, Stream]:
    """By split."""
    job.feed.discover(None, progress.tick)
    plan, units = job.plan(FileIndex(), UnitSplitter(job.shard_size), progress.tick, Scratch())
    for message in plan.warnings:
        progress.warn(message)
    by_split = {split: [unit for unit in units if unit.split == split] for split in plan.splits}
    plan_summary = PlanSummary.of(plan)
    return {
        split: Stream(job.pipeline, plan_summary, its_units, job.source, job.max_rejected, progress)
        for split, its_units in by_split.items()
    }
