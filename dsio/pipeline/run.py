"""A whole job: discover, plan, convert, reconcile, commit."""

import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from dsio.errors import BadSampleError, DatasetError, MissingFileError, SourceError, StorageError, TransientError
from dsio.pipeline import commit, engines, parts
from dsio.pipeline.convert import Converter
from dsio.pipeline.dry_run import describe_plan
from dsio.pipeline.job import Job
from dsio.pipeline.parts import Placement
from dsio.pipeline.progress import Progress
from dsio.pipeline.report import Report, closing_warnings, media_notes, sample_counts, split_sizes
from dsio.pipeline.resume import FinishedWork
from dsio.pipeline.slots import Slot, unseen_by_all
from dsio.pipeline.steps import check_unseen
from dsio.sizes import counted
from dsio.sources.ledger import Ledger
from dsio.sources.plan import Input, Plan, Source
from dsio.storage import Folder
from dsio.storage.faults import back_off
from dsio.store import commits
from dsio.store.records import Commit, Counts, Part, StoredFile

_COMMIT_ATTEMPTS = 30


class Run:
    def __init__(self, source: Source, job: Job, progress: Progress) -> None:
        assert job.output
        self._source, self._job, self._progress = source, job, progress
        self._output: Folder = job.output
        self._options = job.options
        self._started = time.monotonic()
        self._stack = ExitStack()
        self._engine: engines.Engine | None = None
        self._inputs: dict[str, Input] = {}
        self._receipts: dict[str, StoredFile] = {}  # of this run, in case another writer commits first
        self._converted: set[str] = set()
        self._warnings: dict[str, None] = {}

    def __call__(self) -> Report:
        commits.check_writable(self._output)
        base = commits.latest(self._output)
        self._job = self._job.identified(self._source, parts.format_of(self._options, base, self._output))
        self._inputs = self._discover("listing the source")
        with self._stack:
            for attempt in range(_COMMIT_ATTEMPTS):
                try:
                    return self._attempt(base)
                except commit.Lost:
                    back_off(min(attempt, 3))
                except (DatasetError, MissingFileError):  # the winner of a race removes what the loser is working on
                    if commits.latest_number(self._output) == (base.number if base else 0):
                        raise
                base = commits.latest(self._output)
        raise DatasetError(f"other writers keep changing {self._output}; run the same command again")

    def _discover(self, phase: str) -> dict[str, Input]:
        self._progress.phase(phase, "files")
        return self._source.discover(self._output.url, self._progress.tick)

    def _warn(self, messages: Iterable[str]) -> None:
        for message in messages:
            if message not in self._warnings:
                self._warnings[message] = None
                self._progress.warn(message)

    def _start_engine(self, weight: int, units: int) -> engines.Engine:
        if self._engine is None:
            name = engines.choose(self._source, self._options, weight, units)
            self._engine = self._stack.enter_context(engines.start(name, self._source, self._options, self._progress))
        return self._engine

    def _attempt(self, base: Commit | None) -> Report:
        if parts.format_of(self._options, base, self._output) != self._job.format and self._options.mode == "append":
            raise DatasetError(
                f"another writer has stored {self._output} in another format; run the same command again"
            )
        try:
            placement = parts.place(self._job, base)
        except DatasetError:
            if self._receipts:  # it lost a race, and its shards would show in a user's train/*.parquet
                commit.withdraw(self._job)
            raise
        skip = parts.included(self._output, placement.others, self._inputs)
        if base and self._options.mode == "append" and not self._options.dry_run:
            self._repair_earlier_appends(base)
        if skip and self._options.mode == "append":
            self._warn([f"skipped {counted(len(skip), 'source file')} that the dataset has already"])
        return self._make_part(base, placement, skip)

    def _repair_earlier_appends(self, base: Commit) -> None:
        own = [number for number, part in enumerate(base.contents.parts) if part.job == self._job.id]
        finished = FinishedWork(self._output, base) if own else None
        for number in own:
            part = base.contents.parts[number]
            if finished and not all(finished.find_all((entry.unit, None, entry.receipt) for entry in part.entries)):
                recorded = parts.recorded_inputs(self._output, [part])
                if gone := min(recorded.keys() - self._inputs.keys(), default=None):
                    raise SourceError(f"{self._output} is damaged, and cannot be repaired without {gone}")
                self._make_part(base, Placement.replacing(base.contents, number), self._inputs.keys() - recorded.keys())
                raise commit.Lost  # not lost, but the next step starts from the new commit too

    def _plan(self, placement: Placement, skip: set[str]) -> tuple[Job, Plan]:
        self._progress.phase("planning", "samples")
        plan = self._source.plan(self._job.context(Ledger()), skip, self._output.is_local, self._progress.tick)
        is_dict = self._source.is_dict
        if kept := placement.kept:
            is_dict = kept.is_dict or not set(plan.splits) <= set(kept.splits)
        self._warn(plan.warnings)
        return replace(self._job.with_plan(plan), is_dict=is_dict), plan

    def _make_part(self, base: Commit | None, placement: Placement, skip: set[str]) -> Report:
        job, plan = self._plan(placement, skip)
        if self._options.dry_run:
            return self._dry_run(job, plan)
        job = replace(job, marker=commits.claim(self._output))
        finished = FinishedWork(self._output, base)
        slots, others = placement.slots(job, plan.units)
        features = self._convert(job, plan, placement, finished, slots, others)
        counts = Counts.total([plan.counts, *(slot.done.entry.counts for slot in slots)])
        if not (counts.read or job.from_python or placement.kept):
            raise SourceError(f"the source {', '.join(self._source.names[:3])} holds no samples")
        self._progress.phase("committing")
        own = None
        if plan.inputs or not placement.kept:
            inputs = commit.store_inputs(job, plan.inputs, placement.own, finished)
            own = Part(job.id, self._source.names[:100], inputs, plan.counts, [slot.done.entry for slot in slots])
        contents = placement.contents(job, own, others, features, plan.splits, self._source.info)
        contents = commit.with_placeholders(job, contents, base, finished)
        self._warn(commit.commit(job, base, contents))
        if placement.own and own and placement.own.inputs.checksum != own.inputs.checksum:
            self._warn(["the source has changed since the last run, and the dataset now matches it"])
        self._warn(closing_warnings(contents, [slot.done for slot in slots], self._options.features))
        converted = sum(slot.id in self._converted for slot in slots)
        units = {"total": len(slots), "converted": converted, "reused": len(slots) - converted}
        return self._report(job, counts, units, splits=split_sizes(contents), notes=media_notes(contents.counts()))

    def _convert(
        self, job: Job, plan: Plan, placement: Placement, finished: FinishedWork, slots: list[Slot], others: list[Slot]
    ) -> str:
        """Returns the dataset's schema."""
        converter = Converter(job, finished, self._start_engine, self._progress, self._source.one_pass)
        known = {entry.unit: entry.receipt for entry in placement.own.entries} if placement.own else {}
        try:
            converter.convert(slots, placement.floor, known | self._receipts)
            self._receipts |= {slot.id: slot.done.entry.receipt for slot in slots}
            converter.check_budget(slots, plan.counts.read)
            self._warn(check_unseen(job, unseen_by_all(slots, placement.floor)))
            features = converter.reconcile(slots, others, placement.floor)
            converter.check_budget(slots, plan.counts.read)
        except (BadSampleError, StorageError) as error:
            if not isinstance(error, TransientError):
                self._check_source_unchanged(plan)  # which would be the better explanation
            raise
        finally:
            self._converted |= converter.converted
        if self._converted:
            self._check_source_unchanged(plan)
        return features

    def _check_source_unchanged(self, plan: Plan) -> None:
        now = self._discover("checking that the source is unchanged")
        self._warn(parts.check_unchanged(plan.inputs, self._inputs, now))

    def _dry_run(self, job: Job, plan: Plan) -> Report:
        described, warnings = describe_plan(job, plan)
        self._warn(warnings)
        engine = engines.choose(self._source, self._options, sum(unit.weight for unit in plan.units), len(plan.units))
        splits = {split: {"rows": 0, "shards": 0, "bytes": 0} for split in plan.splits}
        units = {"total": len(plan.units), "converted": 0, "reused": 0}
        return replace(
            self._report(job, Counts(ignored=plan.counts.ignored), units, splits=splits, plan=described), engine=engine
        )

    def _report(self, job: Job, counts: Counts, units: dict[str, int], **more: Any) -> Report:
        engine = self._engine
        return Report(
            output=str(self._output),
            format=job.format,
            samples=sample_counts(counts),
            units=units,
            ignored=counts.ignored,
            engine=engine.name if engine else engines.choose(self._source, self._options, 0, 0),
            nodes=len(engine.nodes) if engine else 0,
            seconds=round(time.monotonic() - self._started, 3),
            warnings=list(self._warnings),
            **more,
        )
