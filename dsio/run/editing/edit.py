"""What all edits share: working on the newest version, committing, and starting again after a lost race."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from dsio import user_code
from dsio.errors import no_such_split
from dsio.features import schema
from dsio.run.arranging.recorded_hashes import hashed_columns, without_hashes
from dsio.run.engines import EngineChoice
from dsio.run.job import WriteSettings
from dsio.run.progress import Progress
from dsio.run.report import Report, split_sizes, storage_notes
from dsio.run.rewrite import placeholder
from dsio.run.runner import Runner, open_run
from dsio.run.stage import WorkerEnv
from dsio.storage import Folder, Storage
from dsio.storage.checksums import digest
from dsio.table import post_commit, versions
from dsio.table.records import Counts, Fragment, IngestRecord, Operation, TableMetadata
from dsio.table.rows import Rows
from dsio.table.scan import rows_of
from dsio.table.snapshot import Snapshot
from dsio.table.transaction import CommitCleanup, CommitConflict, Transaction, until_committed
from dsio.table.writer import WriteTarget


@dataclass(frozen=True)
class EditContext:
    """What an edit works on and with. `fragments` are those of `base` that have rows, by split."""

    base: Snapshot
    fragments: dict[str, list[Fragment]]
    runner: Runner
    target: WriteTarget
    writing: WriteSettings

    @property
    def metadata(self) -> TableMetadata:
        return self.base.version.metadata

    def example_rows(self) -> Rows:
        """Those of the first fragment."""
        first = [fragment for listed in self.fragments.values() for fragment in listed][:1]
        return rows_of(self.base.folder, first, schema.loads(self.metadata.features))

    def splits(self, only: str | None) -> list[str]:
        """All, or the one that the user has named."""
        if only is not None and only not in self.fragments:
            raise no_such_split(only, self.fragments)
        return list(self.fragments) if only is None else [only]


@dataclass(frozen=True)
class Change:
    """What an edit makes of a version. Of a dry run, only what is told."""

    fragments: dict[str, list[Fragment]]
    metadata: TableMetadata
    counts: Counts
    tasks: int
    told: dict[str, Any]
    changed_columns: Collection[str] = ()
    warnings: list[str] = field(default_factory=list)
    ingests: list[IngestRecord] | None = None  # where the edit has changed the record of what went in


class Edit:
    """`identity` makes two runs one job, so that the second takes over the first's finished tasks."""

    operation: str
    identity: Any
    functions: tuple[Any, ...] = ()  # the user's code
    is_delete = False  # the files that it replaces must go at once; those of other edits stay for a day

    def change(self, context: EditContext) -> Change:
        raise NotImplementedError

    def after_commit(self, context: EditContext, change: Change) -> Change:
        """Return the change with what can be reported only once it is made. A dry run calls this too."""
        return change


def _edited_ingests(base: Snapshot, change: Change) -> list[IngestRecord]:
    """Return the intakes marked as edited, and without the hashes of any column whose values have changed."""
    ingests = base.ingests() if change.ingests is None else change.ingests
    stale = [
        column
        for column in hashed_columns(ingests)
        for changed in change.changed_columns
        if f"{column}.".startswith(f"{changed}.") or changed.startswith(f"{column}.")
    ]
    return [msgspec.structs.replace(ingest, is_edited=True) for ingest in without_hashes(ingests, stale)]


@dataclass(frozen=True)
class Editor:
    """`source` reaches the files that rows refer to. `described` are the options, for the version's record."""

    folder: Folder
    source: Storage
    writing: WriteSettings
    engine: EngineChoice
    progress: Progress
    shard_size: int
    described: dict[str, Any]

    def run(self, edit: Edit) -> Report:
        """A loser of the race for the next number plans again, and does only the fragments that the winner touched."""
        job, mode = digest([edit.operation, edit.identity]), self.writing.mode
        env = WorkerEnv(self.folder, self.source, edit.functions)
        read_head = versions.head if self.writing.dry_run else post_commit.finalized_head
        run = open_run(
            env,
            job,
            self.engine,
            self.progress,
            mode=mode,
            resumes_other_modes=mode != "overwrite",
            claims_output=False,
        )
        with run as runner, user_code.running(edit.functions):
            return until_committed(self.folder, read_head, lambda head: self._attempt(edit, head, runner))

    def _attempt(self, edit: Edit, head: versions.Head, runner: Runner) -> Report | None:
        base = head.readable()
        runner.was_retried |= runner.checkpoints.is_started  # so an attempt came before, whose files may be of no use
        runner.forget_missing()
        if base is None:
            raise versions.not_editable(self.folder)
        metadata = base.version.metadata
        fragments = {split: [it for it in base.fragments(split) if it.rows] for split in base.version.splits}
        context = EditContext(base, fragments, runner, runner.write_target(metadata, self.shard_size), self.writing)
        change = edit.change(context)
        made = base if self.writing.dry_run else self._commit(edit, head, context, change)
        if isinstance(made, CommitConflict):
            runner.forget(made.files)
            return None
        change = edit.after_commit(context, change)
        runner.warn(change.warnings)
        return runner.report(
            change.counts,
            change.tasks,
            min(runner.executed, change.tasks),
            format=metadata.format,
            splits=split_sizes(made),
            notes=storage_notes(made.version),
            edit={"operation": edit.operation, "dry_run": self.writing.dry_run, "version": made.number} | change.told,
        )

    def _commit(
        self, edit: Edit, head: versions.Head, context: EditContext, change: Change
    ) -> Snapshot | CommitConflict:
        runner, checkpoints = context.runner, context.runner.checkpoints
        target, transaction = (
            replace(context.target, sidecar_columns=change.metadata.sidecar_columns),
            Transaction(self.folder, head),
        )
        for split, fragments in change.fragments.items():
            transaction.replace(split, fragments or [placeholder(runner, target, context.base, split, change.metadata)])
        runs = checkpoints.runs_to_end()
        if (change.fragments, change.metadata) == (context.fragments, context.metadata):
            post_commit.end_runs(self.folder, runs, may_have_leftovers=True)
            return context.base
        self.progress.phase("committing")
        transaction.replace_ingests(_edited_ingests(context.base, change))
        used = {file for fragments in change.fragments.values() for it in fragments for file in it.files()}
        is_resumed = any(run != checkpoints.run for run in runs)
        has_leftovers = is_resumed or runner.was_retried or not used.issuperset(runner.written_files())
        keep_old, fsync, is_delete = self.writing.keep_old, self.writing.fsync, edit.is_delete
        ending = CommitCleanup(runs, has_leftovers, keep_old, fsync, keeps_replaced=not is_delete, is_delete=is_delete)
        return transaction.commit(change.metadata, Operation(edit.operation, [], self.described, change.counts), ending)
