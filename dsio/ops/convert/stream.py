"""Streams rows from a source through the same steps as a conversion, without writing anything."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from dsio.ops.convert.job import Job
from dsio.ops.convert.pipeline import Pipeline, PipelineRun
from dsio.ops.convert.write_scope import WriteScope
from dsio.options.write import Budget
from dsio.runtime.ledger import Ledger, over_budget
from dsio.runtime.progress import Progress
from dsio.schema.types import Columns
from dsio.sources.interface import ReadNotes, Unit
from dsio.sources.partitioning import UnitSplitter
from dsio.sources.scratch import Scratch
from dsio.storage import Storage
from dsio.table.scans.rows import Arrays

_MAX_SAMPLE_WARNINGS = 20


@dataclass(frozen=True)
class Stream:
    """Iterates over the batches of one split. Each iteration reads the source again."""

    pipeline: Pipeline
    units: list[Unit]
    source: Storage
    budget: Budget
    progress: Progress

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
            for batch in flow.finished(flow.read(unit)):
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
