"""Rows straight from a source, through the same steps as a conversion, with nothing written."""

from collections.abc import Iterator
from dataclasses import dataclass

from dsio.features.decode import MediaAccess
from dsio.features.types import Columns
from dsio.pipeline.job import Job
from dsio.pipeline.media import MediaPlacer
from dsio.pipeline.progress import Progress
from dsio.pipeline.steps import check_unseen, finished_batches
from dsio.reader.shard import Arrays
from dsio.sources.ledger import Ledger, over_budget
from dsio.sources.plan import Source, Unit
from dsio.storage import Storage


@dataclass(frozen=True)
class Stream:
    job: Job
    units: list[Unit]
    progress: Progress

    def media(self, decode: bool) -> MediaAccess:
        return MediaAccess(Storage(self.job.options.source_options), decode=decode)

    def __iter__(self) -> Iterator[tuple[Arrays, Columns]]:
        budget = self.job.options.max_rejected
        ledger = Ledger(budget.left(0), budget)
        context, told = self.job.context(ledger), set()

        def tell() -> None:
            news = [
                *ledger.warnings.values(),
                *(f"skipped a bad sample: {rejection}" for rejection in ledger.rejections[:20]),
            ]
            for message in (message for message in news if message not in told):
                told.add(message)
                self.progress.warn(message)

        for unit in self.units:
            for batch in finished_batches(unit, context, MediaPlacer(self.job, context)):
                tell()
                yield batch.columns, batch.features
        tell()
        if not budget.allows(ledger.counts.rejected, ledger.counts.read):
            raise over_budget(ledger.rejections[0], budget)
        if ledger.counts.read:
            for message in check_unseen(self.job, self.job.unseen_columns(context)):
                self.progress.warn(message)


def open_streams(source: Source, job: Job, progress: Progress) -> dict[str, Stream]:
    source.discover(None, progress.tick)
    plan = source.plan(job.context(Ledger()), set(), True, progress.tick)
    for message in plan.warnings:
        progress.warn(message)
    return {
        split: Stream(job.with_plan(plan), [unit for unit in plan.units if unit.split == split], progress)
        for split in plan.splits
    }
