"""Runs a conversion from start to end: list, decide, plan, convert, reconcile and commit."""

import time
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from functools import partial

import msgspec

from dsio import user_code
from dsio.errors import (
    BadSampleError,
    DatasetError,
    OptionError,
    SchemaError,
    SourceError,
    SplitEpisodesError,
    StorageError,
    TransientError,
    WrongBoundaryError,
)
from dsio.formats import DEFAULT_FORMAT
from dsio.ops.convert import checks
from dsio.ops.convert.comparable_media import ComparableMedia
from dsio.ops.convert.conversion_plan import ConversionPlan
from dsio.ops.convert.dry_run import describe_plan
from dsio.ops.convert.job import Job
from dsio.ops.convert.scope_resolver import ScopeResolver, command_of
from dsio.ops.convert.units import Conversion, PlannedUnit, summaries, total_counts, unseen_by_all
from dsio.ops.convert.write_scope import WriteScope
from dsio.ops.rewrite import CheckShards
from dsio.options.engine import EngineOptions
from dsio.options.write import WriteOptions
from dsio.runtime.costs import RunCost
from dsio.runtime.progress import Progress
from dsio.runtime.report import Report, closing_warnings, split_sizes, storage_notes
from dsio.runtime.runner import open_run
from dsio.runtime.stage import WorkerEnv
from dsio.runtime.status.tracker import Tracker
from dsio.schema import schema
from dsio.sizes import counted
from dsio.sources.feed import Feed
from dsio.sources.scratch import Scratch
from dsio.storage import Folder
from dsio.storage.checksums import digest
from dsio.storage.file_index import FileIndex
from dsio.table import hf_files, layout, versions
from dsio.table.inputs import url_of, urls_of
from dsio.table.maintenance import post_commit
from dsio.table.provenance import recipes
from dsio.table.records import Counts, Input, Operation
from dsio.table.snapshot import Snapshot
from dsio.table.transactions.transaction import CommitCleanup, CommitConflict, until_committed

_SECONDS_UNTIL_STALE = 3600  # an append assumes that another job is running until it has been silent this long


def write(job: Job, output: Folder, writing: WriteOptions, engine: EngineOptions, progress: Progress) -> Report:
    """Bring the dataset in `output` up to date with the job, doing only the work that is not done yet."""
    started = time.monotonic()
    if job.feed.one_pass:
        engine = replace(engine, engine="local")
    versions.check_writable(output)
    with ExitStack() as stack, user_code.running(job.functions):
        try:
            report = _Write(job, output, writing, engine, stack, progress).finish()
        except (OptionError, SchemaError) as error:
            if not job.inherited or "--no-recipe" in str(error):
                raise
            raise type(error)(f"{error}. {_describe_recipe(job)}; --no-recipe leaves it out") from None
    return replace(report, seconds=round(time.monotonic() - started, 3))


def _describe_recipe(job: Job) -> str:
    return f"The dataset's recipe gave {recipes.as_flags(job.recipe, job.inherited)}"


class _Write:
    """Keeps the state of one write across its attempts to commit."""

    def __init__(
        self,
        job: Job,
        output: Folder,
        writing: WriteOptions,
        engine: EngineOptions,
        stack: ExitStack,
        progress: Progress,
    ) -> None:
        self._job, self._output, self._writing, self._progress = job, output, writing, progress
        cost = RunCost()
        self._converted: set[str] = set()
        self._may_guess = True
        self._head = self._read_head()
        self._format = self._choose_format()
        self._id = job.id(self._format)
        # Several machines may append different shards of one generator at once, and each is a run of its own.
        self._shares_its_job = writing.mode == "append" and bool(job.feed.functions)
        if not self._shares_its_job:
            self._track(self._id, stack)
        self._inputs = self._discover(job.feed, "listing the source")
        self._command = command_of(job, writing, output, self._id)
        self._repaired: set[int] = set()
        mode = f"append-{digest(list(urls_of(self._inputs)))}" if self._shares_its_job else writing.mode
        if self._shares_its_job:
            self._track(digest([self._id, mode]), stack)
        env = WorkerEnv(output, job.source, job.functions, job.feed.names, job.feed.landmarks())
        may_resume = writing.mode != "overwrite" or job.is_pure
        run = open_run(env, self._id, engine, self._progress, mode=mode, resumes_other_modes=may_resume, cost=cost)
        self._runner = runner = stack.enter_context(run)
        self._warn = runner.warn
        self._discarding_on_refusal = partial(runner.discarding_on, DatasetError, SourceError, OptionError)
        earlier_scratch = runner.checkpoints.earlier_scratch
        self._scratch = Scratch() if writing.dry_run else Scratch(self._scratch_folder, earlier_scratch)
        stack.enter_context(self._scratch.cleared_after())

    def _track(self, job_id: str, stack: ExitStack) -> None:
        """Refuse a twin, and keep the job's status up to date until `stack` closes."""
        if not self._writing.dry_run:
            command = "append" if self._writing.mode == "append" else self._job.feed.operation
            self._progress = tracker = Tracker(self._output, job_id, command, self._progress)
            tracker.works_on(self._head.number)
            stack.enter_context(tracker.running())
            if tracker.has_met_twin:  # it may have committed while this run waited
                self._head = self._read_head()

    def _scratch_folder(self) -> Folder:
        self._runner.start()
        return replace(self._output, url=self._output / f"{layout.RUNS}/{self._runner.checkpoints.run}")

    def _read_head(self) -> versions.Head:
        return versions.head(self._output) if self._writing.dry_run else post_commit.finalized_head(self._output)

    def _choose_format(self) -> str:
        given, base, mode = self._job.format, self._head.snapshot, self._writing.mode
        stored = base.version.metadata.format if base else None
        if stored and mode == "append":
            if given not in (None, stored):
                raise OptionError(f"{self._output} is stored as {stored}, so {given} cannot be appended to it")
            return stored
        return given or stored or DEFAULT_FORMAT

    def _discover(self, feed: Feed, phase: str) -> FileIndex[Input]:
        self._progress.phase(phase, "files")
        return feed.discover(self._output.url, self._progress.tick)

    def finish(self) -> Report:
        """Commit the job. If another writer commits first, start again from its version and reuse finished tasks."""
        heads = iter([self._head])  # the first has been read already

        def attempt(head: versions.Head) -> Report | None:
            self._runner.was_retried |= head is not self._head  # an earlier attempt may have left unused files
            self._head = head
            self._runner.forget_missing()
            try:
                return self._attempt()
            except WrongBoundaryError as error:
                self._warn([f"{error}. It is read again as a whole"])
                self._may_guess = False
                return None
            except SplitEpisodesError:
                if self._job.feed.one_pass or self._job.feed.scattered or not self._job.with_whole_episodes:
                    raise
                self._job = self._job.with_whole_episodes(self._job)
                return None

        return until_committed(self._output, lambda folder: next(heads, None) or self._read_head(), attempt)

    def _attempt(self) -> Report | None:
        """Decide and execute the write, after committing any repairs one by one. Return None to start again."""
        while True:
            base = self._head.snapshot
            resolver = ScopeResolver(self._job, self._command, self._inputs, self._output, self._head)
            with self._discarding_on_refusal():
                if base and self._writing.mode == "append" and base.version.metadata.format != self._format:
                    raise DatasetError(
                        f"another writer has stored {self._output} in another format; run the command again"
                    )
                scope = resolver.resolve()
            self._warn(scope.warnings)
            plan = self._plan(resolver, scope)
            if self._writing.dry_run:
                if scope.operation == "append" and plan.units:
                    ComparableMedia(self._job, scope, plan.stage.target.jpeg_filter).check_plan()
                return self._dry_run(plan)
            is_repeated = self._writing.mode == "append" and scope.skip and not plan.source_plan.inputs
            if is_repeated and not scope.is_repair and (repair := resolver.repair()):
                plan = self._plan(resolver, repair)
            if not plan.scope.is_repair:
                return self._execute(plan)
            if not self._repair(plan):
                return None

    def _repair(self, plan: ConversionPlan) -> bool:
        """Convert one earlier ingest again, and return whether that was committed."""
        assert plan.scope.earlier
        position = plan.scope.earlier.position
        if position in self._repaired:
            raise DatasetError(f"{self._output} or its source keeps changing; run the command again", retryable=True)
        if not self._execute(plan):
            return False
        self._repaired.add(position)
        self._head, self._runner.was_retried = self._read_head(), True
        return True

    def _plan(self, resolver: ScopeResolver, scope: WriteScope) -> ConversionPlan:
        self._progress.phase("planning", "samples")
        plan = ConversionPlan(
            resolver, scope, self._runner, self._writing, self._format, self._scratch, self._may_guess
        )
        checks.check_adds_changed_files(scope.readded, plan.source_plan)
        checks.check_label_numbers(self._job, plan.source_plan.features, scope.base_columns)
        self._warn(plan.source_plan.warnings)
        self._warn(plan.forecast())
        return plan

    def _execute(self, plan: ConversionPlan) -> Report | None:
        """Convert, arrange and commit the plan's units. Return None after a commit conflict."""
        job, runner = self._job, self._runner
        self._progress.phase("checking finished work")
        units = plan.planned_units()
        comparable = ComparableMedia(job, plan.scope, plan.stage.target.jpeg_filter)
        if has_new_units := any(unit.result is None for unit in units):
            with self._discarding_on_refusal():
                comparable.check_plan()
            runner.complete(CheckShards(), CheckShards.tasks(job.feed.unchecked))
        conversion = plan.conversion(units, self._converted)
        features = self._convert(conversion, plan, units)
        total = len(plan.units) if job.pipeline.arrangement else len(units)
        converted = sum(unit.id in self._converted for unit in units)
        with self._discarding_on_refusal():
            checks.check_holdout_type(job, plan.scope.base_columns, schema.loads(features))
            comparable.check_results(summaries(units) if has_new_units else ())
        arranged = plan.arranged(units, features)
        units = arranged.units
        counts = Counts.total([plan.source_plan.counts, total_counts(units)])
        if not (counts.read or job.feed.operation == "save" or plan.scope.kept):
            raise SourceError(f"the source {', '.join(job.feed.names[:3])} holds no samples")
        transaction, metadata = plan.transaction(conversion, arranged, features)
        with self._discarding_on_refusal():
            self._warn(plan.guard_row_loss(units, features))
        self._progress.phase("committing")
        stored_recipe = self._head.snapshot.version.metadata.recipe if self._head.snapshot else None
        if transaction.changes(msgspec.structs.replace(metadata, recipe=stored_recipe)):  # a recipe alone is no change
            operation = Operation(plan.scope.operation, job.feed.names[:10], job.described, counts, total)
            snapshot = transaction.commit(metadata, operation, self._cleanup(), plan.sole_job)
        else:
            snapshot = self._finish_unchanged()
        if isinstance(snapshot, CommitConflict):
            runner.forget(snapshot.files)
            return None
        self._warn(plan.closing_warnings())
        unit_warnings = (result.warnings for result in summaries(units))
        self._warn(closing_warnings(snapshot.version, unit_warnings, job.pipeline.pushdown.declared))
        self._warn(self._stray_shard_warnings())
        notes = self._notes(plan) + storage_notes(snapshot.version)
        engine = runner.engines.name_for(CheckShards(), [])  # "ray" if that was asked for, even with nothing to do
        splits = split_sizes(snapshot)
        return runner.report(counts, total, converted, format=self._format, splits=splits, engine=engine, notes=notes)

    def _convert(self, conversion: Conversion, plan: ConversionPlan, units: list[PlannedUnit]) -> str:
        """Convert the units, check the result, and return the dataset's schema."""
        try:
            conversion.convert()
            conversion.check_budget(plan.source_plan.counts.read)
            with self._discarding_on_refusal():
                self._check_columns(plan, units)
            features = conversion.reconcile()
            with self._discarding_on_refusal():
                self._warn(checks.check_transcode_flags(self._job, schema.loads(features)))
            conversion.check_budget(plan.source_plan.counts.read)
        except (BadSampleError, StorageError) as error:
            if not isinstance(error, TransientError):
                self._check_source_unchanged(plan, conversion)  # a changed source explains the error better
            if isinstance(error, BadSampleError) and plan.splitter.has_guessed:
                raise WrongBoundaryError(
                    "a large tar has a bad sample, or was spread over workers at wrong places"
                ) from error
            raise
        if self._converted:
            self._check_source_unchanged(plan, conversion)
        return features

    def _check_columns(self, plan: ConversionPlan, units: list[PlannedUnit]) -> None:
        """Warn or raise if no new row has a column that the options name or that the dataset has."""
        job, unseen, stored = self._job, unseen_by_all(units), plan.scope.base_columns
        # A filter drops all rows that lack its column. That can be intended only if the user gave the filter.
        drops_all = "filters" in job.inherited and not total_counts(units).written
        row_filter = job.pipeline.pushdown.filter if drops_all else None
        unexpected = [name for name in unseen if name not in stored or (row_filter and row_filter.may_use(name))]
        self._warn(job.pipeline.check_unseen({name: unseen[name] for name in unexpected}))
        if plan.scope.operation == "append":
            missing = {name: feature for name, feature in stored.items() if name in unseen}
            if self._writing.recipe and missing and missing.keys() == stored.keys():
                checks.check_reading_options(job, plan.scope.recipe)
            self._warn(checks.check_missing_columns(job, missing, plan.inputs))

    def _notes(self, plan: ConversionPlan) -> list[str]:
        job, notes = self._job, list(plan.source_plan.notes)
        if job.inherited and plan.units:
            notes.append(f"{_describe_recipe(job)}.")
        if job.same_as:
            notes.append(f"Episodes stay whole, as with --keep-together {job.pipeline.pushdown.keep_together}.")
        return notes

    def _check_source_unchanged(self, plan: ConversionPlan, conversion: Conversion) -> None:
        self._progress.phase("checking that the source is unchanged", "files")
        if self._job.feed.is_surely_unchanged(self._progress.tick):
            return
        # List through a copy of the feed, so that another attempt to commit plans the same files.
        now = self._discover(copy(self._job.feed), "checking that the source is unchanged")
        if now == self._inputs:
            return
        changes = {
            before.url: "changed" if found else "was removed"
            for before, found in now.keyed_by(url_of).matches(plan.inputs, url_of)
            if not (found and found[0].has_content_of(before))
        }
        if changes:
            conversion.discard_units_of(changes)
            url, what = next(iter(changes.items()))
            raise SourceError(
                f"{url} {what} while the job ran. Run the same command again: work on other files is kept",
                retryable=True,
            )
        if new := urls_of(now).without(urls_of(self._inputs)):
            self._warn([f"{counted(len(new), 'file')} appeared while the job ran, such as {min(new)}; run it again"])

    def _cleanup(self) -> CommitCleanup:
        runner, runs = self._runner, self._runner.checkpoints.runs_to_end(self._shares_its_job)
        is_only_run = runs == [runner.checkpoints.run] and not runner.was_retried
        uses_all_it_wrote = is_only_run and runner.result_count <= len(self._converted)
        return CommitCleanup(runs, not uses_all_it_wrote, self._writing.keep_old, self._writing.fsync)

    def _finish_unchanged(self) -> Snapshot:
        """Publish the Hugging Face files and remove the run's checkpoints, when there is nothing to commit."""
        snapshot = self._head.readable()
        assert snapshot
        hf_files.publish(snapshot)
        runs = self._runner.checkpoints.runs_to_end(self._shares_its_job)
        post_commit.end_runs(self._output, runs, may_have_leftovers=True)
        return snapshot

    def _stray_shard_warnings(self) -> list[str]:
        runs = self._runner.checkpoints.other_runs(_SECONDS_UNTIL_STALE if self._writing.mode == "append" else 0)
        runs = {run for run in runs if any(self._output.walk(f"{layout.RUNS}/{run}", depth=1))}  # some just ended
        names = (name for name, _ in self._output.walk(depth=2)) if runs else ()
        if stray := min((name for name in names if layout.is_shard(name) and layout.run_of(name) in runs), default=""):
            return [f"{self._output} also holds shards of an unfinished job, such as {stray}; dsio gc removes them"]
        return []

    def _dry_run(self, plan: ConversionPlan) -> Report:
        described, warnings = describe_plan(self._job, plan.source_plan, plan.units, plan.inputs)
        checks.check_holdout_type(self._job, plan.scope.base_columns, schema.Features(described["features"]))
        self._warn(warnings)
        splits = {split: {"rows": 0, "shards": 0, "bytes": 0} for split in plan.source_plan.splits}
        weights = [unit.weight for unit in plan.units]
        return self._runner.report(
            Counts(ignored=plan.source_plan.counts.ignored),
            len(weights),
            executed=0,
            format=self._format,
            splits=splits,
            units={"total": len(weights), "converted": 0, "reused": 0},
            engine=self._runner.engines.name_for(plan.stage, weights),
            plan=described,
            notes=self._notes(plan),
        )
