"""Turning the decision about a write into what it keeps, converts and drops."""

from contextlib import suppress
from dataclasses import replace

import msgspec

from dsio.errors import DatasetError
from dsio.features import schema
from dsio.features.media.kinds import KINDS
from dsio.run.checks import about_overwrite, about_skipped
from dsio.run.dataset_facts import ListedInputs, StoredDataset
from dsio.run.decision import (
    Append,
    Command,
    Create,
    Decision,
    Overwrite,
    Repair,
    Rerun,
    check_keeps_edits,
    decide,
    repair_for,
)
from dsio.run.job import Job, WriteSettings
from dsio.run.write_scope import EarlierIngest, Placement
from dsio.sizes import counted
from dsio.sources.feed import Recognised, present_urls
from dsio.sources.recognising import sample_stem
from dsio.sources.tar import is_tar_name
from dsio.storage import Folder, urls
from dsio.storage.file_index import FileIndex
from dsio.table import history, layout, recipes, versions
from dsio.table.inputs import urls_of
from dsio.table.lineage import edits_in
from dsio.table.records import Counts, IngestRecord, Input, UnitRecord


class Placer:
    """Gathers the facts that `decide` needs about one version, and turns its decision into a `Placement`."""

    def __init__(
        self, job: Job, command: Command, inputs: FileIndex[Input], folder: Folder, head: versions.Head
    ) -> None:
        self._job, self._command, self._head = job, command, head
        self.inputs, self.folder, self.job_id = inputs, folder, command.job_id
        self._own_recipe = {name: it for name, it in job.recipe.items() if name != recipes.DEPENDENCIES}
        if head.snapshot:
            self._dataset = StoredDataset(head.snapshot)
            self._files = ListedInputs(job.feed, inputs, self._dataset, command.is_cache)

    def place(self) -> Placement:
        """Return what the job does, or raise its refusal."""
        if self._head.snapshot is None:
            return self._without_dataset()
        return self._placement(decide(self._dataset, self._files, self._command))

    def repair(self) -> Placement | None:
        """For an append that has nothing new, return the repair of the job's earlier rows, if they are damaged."""
        decision = repair_for(self._dataset, self._files, self._command)
        return self._placement(decision) if decision else None

    def _placement(self, decision: Decision) -> Placement:
        match decision:
            case Append():
                return self._append(decision)
            case Overwrite():
                return self._overwrite(decision)
            case Repair(position):
                wanted = self._files.compared_with_own(position)
                own = present_urls(FileIndex.concat([wanted.same, wanted.changed])), self._renamed(wanted)
                skip = urls_of(self.inputs).without(FileIndex.concat(own))
                return replace(self._rerun(position, skip), is_repair=True)
            case Rerun(None):
                warning = f"{decision.damage}, so all rows are made again"
                return Placement("rerun", self._own_recipe, warnings=[warning])
            case Rerun(int(position)):
                own_files = self._files.compared_with_own(position)
                copies = present_urls(own_files.moved).without(self._renamed(own_files))
                placement = self._rerun(position, FileIndex.concat([self._skipped(decision.known), copies]))
                return replace(placement, warnings=self._about_gone(position + 1))
        return Placement(self._job.feed.operation, self._own_recipe)

    def _without_dataset(self) -> Placement:
        head, command = self._head, self._command
        if not head.damage:
            return self._placement(Create())
        if command.mode == "overwrite":
            check_keeps_edits(str(self.folder), edits_in(self.folder, head.number), command)
            return Placement("overwrite", self._own_recipe)
        # A power cut can take back a first commit. The job that wrote every shard there may simply run again.
        jobs = {layout.job_of_shard(name) for name in self.folder.files(depth=2) if layout.is_shard(name)}
        if head.number > 1 or not jobs <= {command.job_id[:8]}:
            raise head.damage
        return self._placement(Create())

    def _renamed(self, known: Recognised) -> FileIndex[str]:
        """Return the moved files that stand in for their records. The others are copies of listed files."""
        listed = present_urls(known.same)
        return present_urls(known.moved.without(listed, lambda match: match[1].url))

    def _skipped(self, known: Recognised) -> FileIndex[str]:
        """Return the inputs to leave out. A changed file that is to be added needs the others of its sample too."""
        changed = present_urls(known.changed)
        if not changed or self._command.if_changed == "skip":
            return FileIndex.concat([known.urls, changed]) if changed else known.urls
        skipped = known.urls.without(changed.map(sample_stem, str), sample_stem)
        if any(url != record.url for url, record in known.changed):  # so the folder is taken for another one
            skipped = skipped.without(
                present_urls(known.moved).where(lambda url: urls.extension(url) not in KINDS and not is_tar_name(url))
            )
        return skipped

    def _append(self, decision: Append) -> Placement:
        dataset, known = self._dataset, decision.known
        warnings = (
            about_skipped(self._job, dataset.snapshot, known, dataset.ingests, dataset.inputs) if known.urls else []
        )
        if known.changed:
            did = "skipped" if self._command.if_changed == "skip" else "added anew"
            warnings.append(f"{did}, as --if-changed says: {counted(len(known.changed), 'changed file')}")
        if self._command.mode != "append":
            warning = "the rows were edited or added to since this job made them, so it only adds what is new"
            warnings = [warning, *warnings, *self._about_gone(0)]
        ingests = [
            msgspec.structs.replace(ingest, is_edited=True) if position in decision.continued else ingest
            for position, ingest in enumerate(dataset.ingests)
        ]
        return Placement(
            "append",
            recipes.after_append(dataset.recipe, self._own_recipe),
            kept=dataset.snapshot,
            skip=self._skipped(known),
            first_new_rows=known.first_new_rows,
            added_anew=present_urls(known.changed) if self._command.if_changed == "add" else FileIndex(),
            carried=ingests if decision.continued else [],
            warnings=warnings,
        )

    def _about_gone(self, start: int) -> list[str]:
        """Warn of the lost files of this job's intakes from `start` on, which a rerun leaves as they are."""
        positions = range(start, len(self._dataset.ingests)) if self._job.feed.files else ()
        own = [position for position in positions if self._dataset.ingests[position].job == self.job_id]
        gone = urls_of(FileIndex.concat([self._files.gone_from(position) for position in own]))
        if not gone:
            return []
        return [
            f"the source no longer has {counted(len(gone), 'file')}, such as {min(gone)}. Rows that were appended "
            "or edited stay all the same: dsio delete removes them, and --overwrite converts the source as it is now"
        ]

    def _earlier(self, position: int) -> EarlierIngest:
        dataset, files = self._dataset, self._files
        known, gone = files.compared_with_own(position), files.gone_from(position)
        return EarlierIngest(
            dataset.snapshot, dataset.ingests, dataset.inputs, position, dataset.fragments, known, gone
        )

    def _rerun(self, position: int, skip: FileIndex[str]) -> Placement:
        dataset = self._dataset
        has_others = len(dataset.ingests) > 1
        return Placement(
            "rerun",
            dataset.recipe if has_others else self._own_recipe,
            kept=dataset.snapshot if has_others else None,
            earlier=self._earlier(position),
            skip=skip,
        )

    def _overwrite(self, decision: Overwrite) -> Placement:
        base = self._dataset.snapshot
        if decision.is_in_place:  # it is an edit, so what the dataset had taken in stays on record
            number = max(self._command.loaded_versions) or base.number
            loaded = base if number == base.number else history.find(self.folder, number)
            recipe = recipes.after_save_in_place(recipes.recipe_of(loaded), self._own_recipe)
            carried = list(map(_as_edited, loaded.ingests()))
            return Placement("overwrite", recipe, carried=carried, loaded=loaded.version.metadata)
        placement = Placement("overwrite", self._own_recipe, warnings=about_overwrite(self._job, base))
        if base.version.sole_job == self.job_id and self._job.is_pure:
            with suppress(DatasetError):  # else its finished units are reused
                if self._dataset.ingests[0].recipe is not None:  # dsio 0.1 stored some media wrongly
                    return replace(placement, earlier=self._earlier(0))
        return placement


def command_of(job: Job, writing: WriteSettings, folder: Folder, job_id: str) -> Command:
    """Return what `decide` must know of a job."""
    own = [split for split in job.feed.stored if split.folder and _is_same(split.folder, folder)]
    return Command(
        mode=writing.mode,
        job_id=job_id,
        recipe=job.recipe,
        given=job.given,
        follows_recipe=writing.recipe,
        discard_edits=writing.discard_edits,
        if_changed=writing.if_changed,
        is_cache=writing.is_cache,
        loaded_versions=tuple(split.version or 0 for split in own),
    )


def _is_same(first: Folder, second: Folder) -> bool:
    return urls.is_within(first.url, second.url) and urls.is_within(second.url, first.url)


def _as_edited(ingest: IngestRecord) -> IngestRecord:
    """The save counts the rows that it writes. Of these units, only the rejected samples remain to be counted."""
    units = [
        UnitRecord(
            "", unit.split, Counts(read=unit.counts.rejected, rejected=unit.counts.rejected), rejected=unit.rejected
        )
        for unit in ingest.units
        if unit.rejected
    ]
    deduped = ingest.deduped.without_hashes() if ingest.deduped else None
    return msgspec.structs.replace(
        ingest, units=units, schemas=[schema.dumps({})], planned=Counts(), is_edited=True, deduped=deduped
    )
