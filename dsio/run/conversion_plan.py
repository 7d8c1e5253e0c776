"""The version that a job would make of one base: its plan, the units that it can keep, and the transaction."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from operator import itemgetter

import msgspec

from dsio.features import schema
from dsio.features.merge import merge, same_storage
from dsio.features.types import ClassLabel, Columns
from dsio.run.arranging.arranger import Arranged, Arranger
from dsio.run.checksumming import Checksumming
from dsio.run.convert import Convert
from dsio.run.exchange.sorted_files import Sizing
from dsio.run.exchange.spreading import PartitionSettings
from dsio.run.job import Job, WriteSettings
from dsio.run.pipeline import PlanSummary
from dsio.run.reconcile import check_held_out_column
from dsio.run.rewrite import placeholder
from dsio.run.row_loss import Losses, count_lost_rows
from dsio.run.runner import Runner
from dsio.run.scope_resolver import Placer
from dsio.run.stage import MIN_GIL_BOUND_BYTES_FOR_PROCESSES, Stage
from dsio.run.units import Conversion, PlannedUnit, unit_ids
from dsio.run.write_scope import Placement
from dsio.sources.cutting import UnitSplitter
from dsio.sources.feed import Recognised, present_urls
from dsio.sources.interface import Tick
from dsio.sources.scratch import Scratch
from dsio.storage import urls
from dsio.storage.file_index import FileIndex
from dsio.table import layout, mapped_rows, versions
from dsio.table.files import not_whole
from dsio.table.inputs import url_of, urls_of, with_inputs
from dsio.table.records import Fragment, IngestRecord, Input, TableMetadata, UnitRecord
from dsio.table.transaction import Transaction
from dsio.table.writer import WriteTarget


def _labels(features: Columns) -> Columns:
    return {name: feature for name, feature in features.items() if isinstance(feature, ClassLabel)}


class ConversionPlan:
    """Making one plans the job. Nothing changes the dataset until its `transaction` is committed."""

    def __init__(
        self,
        job: Job,
        placer: Placer,
        placement: Placement,
        head: versions.Head,
        writing: WriteSettings,
        *,
        format: str,
        run: str,
        tick: Tick,
        scratch: Scratch,
        may_guess: bool,
    ) -> None:
        self._job, self._inputs, self._head, self._writing = job, placer.inputs, head, writing
        self.placement, self._earlier = placement, placement.earlier
        self._own = self._earlier.own if self._earlier else None
        self._job_id = placer.job_id
        self._splitter = UnitSplitter(job.shard_size, self._own.unit_bytes if self._own else 0, may_guess)
        self.plan, self.units = job.plan(
            placement.skip,
            self._splitter,
            tick,
            scratch,
            placer.folder.storage,
            placement.stored_rows,
            placement.later_rows,
            placement.first_new_rows,
        )
        is_dict = job.feed.is_dict or bool(job.pipeline.arrangement.holdout)
        if kept := placement.kept:
            is_dict = kept.version.metadata.is_dict or not set(self.plan.splits) <= set(kept.version.splits)
        self._target = WriteTarget(
            placer.folder, format, is_dict, job.shard_size, run, kept.version.metadata.sidecar_columns if kept else []
        )
        self._keeps_history = placement.operation == "rerun" and not writing.is_cache
        self._checksums: FileIndex[tuple[str, str]] = FileIndex()

    @cached_property
    def stage(self) -> Convert:
        job, worth_processes = self._job, Stage.min_bytes_for_processes
        if job.feed.functions:  # nothing tells how much a generator will make
            worth_processes = -1
        elif job.is_gil_bound:
            worth_processes = MIN_GIL_BOUND_BYTES_FOR_PROCESSES
        return Convert(
            pipeline=job.pipeline,
            plan_summary=PlanSummary.of(self.plan),
            target=self._target,
            features=self.placement.floor,
            labels=self._known_labels(),
            budget=job.max_rejected,
            min_bytes_for_processes=worth_processes,
            is_one_pass=job.feed.one_pass,
            dataset_columns=list(schema.loads(self.placement.floor)),
            spreading=self._spreading() if job.pipeline.arrangement else None,
            variant=job.variant,
            checksumming=self._checksumming,
        )

    @cached_property
    def _checksumming(self) -> Checksumming | None:
        """A cache is never appended to, so it needs no checksums."""
        is_wanted = self._job.feed.files and not self._writing.is_cache
        return Checksumming(self._job.media, self._job.opens_media) if is_wanted else None

    def _spreading(self) -> PartitionSettings:
        sizing = Sizing.of(sum(unit.weight for unit in self.units), self._job.shard_size)
        root = urls.common_folder(urls_of(self._inputs))
        return PartitionSettings(self._job.pipeline.arrangement, sizing, root, self._first_shard)

    def arranged(self, runner: Runner, units: list[PlannedUnit], features: str) -> Arranged:
        """The units as they are, unless their rows are still to be deduped, held out or shuffled."""
        checksums = chain.from_iterable(unit.done.checksums_by_input() for unit in units)
        self._checksums = FileIndex.of(checksums, tuple[str, str])  # the arranged units no longer have them
        if not (self.stage.spreading and any(unit.done.spread for unit in units)):
            return Arranged(units)
        is_grouped = bool(self._job.pipeline.pushdown.keep_together)
        arranger = Arranger(runner, self.stage.spreading, self._target, self.placement, features, is_grouped)
        return arranger.arrange(units, self.plan.splits)

    def check_holdout(self, features: Columns) -> None:
        """Refuse rows with these types if a value of `--holdout-by` could then be in two splits."""
        pipeline = self._job.pipeline
        if column := pipeline.arrangement.holdout_by:
            check_held_out_column(column, schema.loads(self.placement.floor), features, pipeline.pushdown.declared)

    def _planned_labels(self) -> Columns:
        pushdown = self._job.pipeline.pushdown
        if not pushdown.is_stored_as_read:
            return {}
        return {pushdown.rename.get(name, name): feature for name, feature in _labels(self.plan.features).items()}

    def _stored_labels(self) -> Columns:
        return _labels(schema.loads(self._head.snapshot.version.metadata.features)) if self._head.snapshot else {}

    def _known_labels(self) -> Columns:
        """Those of the dataset keep their numbers, and new ones follow in the plan's order."""
        known = self._stored_labels() if self._keeps_history or self.placement.kept else {}
        return known | {name: merge(known.get(name, it), it) for name, it in self._planned_labels().items()}

    @cached_property
    def taken(self) -> FileIndex[Input]:
        """The plan's inputs, in the feed's order."""
        planned = FileIndex.of(self.plan.inputs)
        if planned == urls_of(self._inputs):
            return self._inputs
        taken = self._inputs.among(planned, url_of)
        return taken.without(self.placement.skip, url_of) if self.placement.first_new_rows else taken

    @cached_property
    def _recognised(self) -> Recognised:
        """Those, against the ones that this job took in before. A moved file has new rows, since they hold its path."""
        if self._earlier is None:
            return Recognised()
        known, taken = self._earlier.known, urls_of(self.taken)
        return Recognised(same=known.same.among(taken, itemgetter(0)), changed=known.changed)

    @cached_property
    def _is_source_unchanged(self) -> bool:
        known = self._recognised
        if self._earlier is None or not len(known.same) == len(self.taken) == len(self._earlier.own_inputs):
            return False
        return self._job.feed.has_own_order or known.recorded_urls == urls_of(self._earlier.own_inputs)

    @cached_property
    def _ids(self) -> list[str]:
        return list(unit_ids(self._job_id, PlanSummary.of(self.plan), self.units))

    @property
    def _first_shard(self) -> int:
        if self._own:
            return self._own.first_shard
        return self.placement.kept.version.next_shard if self.placement.kept else 0

    def planned_units(self) -> list[PlannedUnit]:
        """Each with its result, where the dataset has its rows already and they are whole."""
        numbered = enumerate(zip(self._ids, self.units, strict=True), self._first_shard)
        units = [PlannedUnit(unit_id, number, unit.split, unit) for number, (unit_id, unit) in numbered]
        if self._earlier is None or self._own is None:
            return units
        starts_afresh = not (self._keeps_history or self.placement.kept)
        has_other_labels = self._stored_labels() != self._planned_labels()
        if starts_afresh and has_other_labels and ("label" in self._planned_labels() or not self._is_as_first_made):
            return units  # their labels would keep numbers and names that the source no longer gives
        recorded = {unit.id for unit in self._own.units}
        results = self._earlier.whole_results(recorded if self._is_source_unchanged else set(self._ids))
        if self._own.deduped and not_whole(self._target.folder, self._own.deduped.files()):
            return units
        if self._is_source_unchanged and len(results) == len(recorded) and recorded != set(self._ids):
            # Its rows were arranged, or another release cut the same source in another way.
            numbered_records = enumerate(self._own.units, self._first_shard)
            units = [PlannedUnit(unit.id, number, unit.split, None) for number, unit in numbered_records]
        for unit in units:
            unit.result = results.get(unit.id)
        return units

    @property
    def _is_as_first_made(self) -> bool:
        base = self._head.snapshot
        return self._is_source_unchanged and base is not None and base.version.operation.name != "rerun"

    @cached_property
    def _losses(self) -> Losses | None:
        base, limit = self._head.snapshot, self._writing.max_removed
        if base is None or self._writing.is_cache or self.placement.operation == "append":
            return None
        if self._earlier is None or not self._keeps_history:
            return Losses(base, limit)
        known, planned = self._recognised, set(self._ids)
        later, counts = self._earlier.ingests[self._earlier.position + 1 :], self._earlier.own.counts()
        return Losses(
            base,
            limit,
            noun=self._job.feed.input_noun,
            gone=() if self._job.feed.stored else self._earlier.gone,  # a stored dataset is never half there
            changed=present_urls(known.changed),
            has_later_duplicates=any(ingest.deduped and ingest.deduped.dropped for ingest in later),
            used_every_file=not (counts.filtered or counts.rejected),
            at_most=sum(unit.counts.written for unit in self._earlier.own.units if unit.id not in planned),
        )

    def forecast(self) -> list[str]:
        """Warnings of the rows that will go. Raises if they are more than `max_removed`."""
        return self._losses.forecast(self._writing.dry_run) if self._losses else []

    def guard_rows(self, runner: Runner, units: list[PlannedUnit], features: str) -> list[str]:
        """Count the committed rows that go, and tag the version that has them. Returns warnings."""
        losses, written = self._losses, sum(unit.done.counts.written for unit in units)
        if losses is None:
            return []
        if self._earlier is None or not self._keeps_history:  # nothing tells which rows these replace
            lost = max(0, losses.base.version.rows - written)
        else:
            lost = max(losses.certain, self._earlier.own.counts().written - written)
            if not (losses.is_certain and self._is_explained and lost == losses.certain):
                old = [it for fragments in self._earlier.own_fragments().values() for it in fragments]
                new = [it for unit in units for it in unit.done.fragments]
                lost = max(lost, count_lost_rows(runner, old, losses.base.version.metadata.features, new, features))
        losses.check(lost)
        if (
            self.placement.carried
            and not self.placement.kept
            and len(self.plan.splits) < len(losses.base.version.splits)
        ):
            return losses.keep_splits([name for name in losses.base.version.splits if name not in self.plan.splits])
        return losses.keep(lost) if self._keeps_history else []

    @property
    def _is_explained(self) -> bool:
        """Whether the lost files are the only reason why a row can differ from the last run's."""
        if not (self._job.is_pure and self._earlier):
            return False
        return (
            len(self._recognised.same) + len(self._earlier.gone) == len(self._earlier.own_inputs)
            and not self._job.feed.stored
        )

    def closing_warnings(self) -> list[str]:
        if self._own is None or self._is_source_unchanged:
            return []
        return ["the source has changed since the last run, and the dataset now matches it"]

    @property
    def has_guessed_cuts(self) -> bool:
        return self._splitter.has_guessed

    @property
    def sole_job(self) -> str:
        return "" if self.placement.kept or self.placement.carried else self._job_id

    def _records(self, units: list[PlannedUnit]) -> Iterator[Input]:
        """Each input with the rows that it gave."""
        is_counted = self._own or all(unit.done.input_rows or not unit.done.counts.written for unit in units)
        pairs = chain.from_iterable(unit.done.rows_by_input() for unit in units) if is_counted else ()
        rows = FileIndex.of(pairs, tuple[str, int]).keyed_by(itemgetter(0)).matches(self.taken, url_of)
        same = self._recognised.same.keyed_by(itemgetter(0))
        for (found, counts), records in same.matches(rows, lambda pair: pair[0].url):
            count = sum(map(itemgetter(1), counts)) if counts else None
            if records:
                yield msgspec.structs.replace(records[0][1], stamp=found.stamp)
            else:
                yield Input(found.url, found.size, found.stamp, found.root, count)

    def _records_with_checksums(self, runner: Runner, units: list[PlannedUnit]) -> Iterator[Input]:
        records = FileIndex.of(self._records(units), Input)
        if self._writing.is_cache:
            return iter(records)
        more = self._job.feed.describe(records.where(lambda record: not record.checksum))
        complete = self._checksumming.complete(runner, records, self._checksums) if self._checksumming else records
        return (
            msgspec.structs.replace(it, checksum=f"{it.checksum} {more[it.url]}".strip()) if it.url in more else it
            for it in complete
        )

    def _ingest(self, runner: Runner, arranged: Arranged) -> IngestRecord:
        units = arranged.units
        schemas = {text: number for number, text in enumerate(dict.fromkeys(unit.done.features for unit in units))}
        taken = [
            UnitRecord(unit.id, unit.split, it.counts, schemas[it.features], it.rejected, it.warnings, it.unseen)
            for unit, it in ((unit, unit.done) for unit in units)
        ]
        ingest = IngestRecord(
            job=self._job_id,
            sources=self._job.feed.names[:100],
            inputs=[],
            units=taken,
            schemas=list(schemas),
            planned=self.plan.counts,
            first_shard=self._first_shard,
            unit_bytes=max(1, self._splitter.target),
            deduped=arranged.deduped,
            recipe=self._job.recipe,
        )

        def begin() -> str:
            runner.start()
            return self._target.new_attempt()

        return with_inputs(
            ingest, self._records_with_checksums(runner, units), len(self.taken), self._target.folder, begin
        )

    def transaction(
        self, conversion: Conversion, runner: Runner, arranged: Arranged, features: str
    ) -> tuple[Transaction, TableMetadata]:
        """With the units' results in it, and the rows that stay brought to their schema."""
        kept, earlier, units = self.placement.kept, self._earlier, arranged.units
        info = self._job.feed.info | (kept.version.metadata.info if kept else {})
        updated, maps = (kept.version.metadata.updated, kept.version.metadata.maps) if kept else ({}, None)
        target, recipe = self._target, self.placement.recipe
        metadata = TableMetadata(
            target.format, features, target.is_dict, info, target.sidecar_columns, updated, recipe, maps
        )
        transaction = Transaction(self._target.folder, self._head)
        if kept is None:
            transaction.clear()
        own: dict[str, list[Fragment]] = {
            split: [] for split in (*(kept.version.splits if kept else ()), *self.plan.splits)
        }
        for unit in units:
            own[unit.split] += unit.done.fragments
        before, after = self._others(conversion, list(own), features)
        for split, fragments in own.items():
            if before is None or after is None:
                transaction.add(split, fragments)
            else:
                transaction.replace(split, before[split] + fragments + after[split])
            if not transaction.rows(split):
                transaction.replace(split, [placeholder(runner, self._target, self._head.snapshot, split, metadata)])
        if earlier:
            ingests = list(earlier.ingests)
            on_record = [(unit.id, unit.counts, unit.rejected) for unit in earlier.own.units]
            found = [(unit.id, unit.done.counts, unit.done.rejected) for unit in units]
            if not self._is_source_unchanged or found != on_record or arranged.deduped:
                ingests[earlier.position] = self._ingest(runner, arranged)
            transaction.replace_ingests(ingests)
        elif kept is None or self.placement.carried:
            transaction.replace_ingests([*self.placement.carried, self._ingest(runner, arranged)])
        elif units or self.plan.inputs:
            transaction.record(self._ingest(runner, arranged))
        if loaded := self.placement.loaded:
            metadata = mapped_rows.after_saving_in_place(
                metadata, loaded, {split: transaction.rows(split) for split in own}
            )
        return transaction, metadata

    def _others(
        self, conversion: Conversion, splits: list[str], features: str
    ) -> tuple[dict[str, list[Fragment]], dict[str, list[Fragment]]] | tuple[None, None]:
        """The fragments that stay, before the job's own and after them. None for an append that need not read them."""
        kept = self.placement.kept
        before: dict[str, list[Fragment]] = {split: [] for split in splits}
        after = dict(before)
        if kept is None:
            return before, after
        stored = kept.version.metadata
        is_moved = self._target.shard_folder("any") != layout.shard_folder("any", stored.format, stored.is_dict)
        must_rewrite = is_moved or not same_storage(schema.loads(stored.features), schema.loads(features))
        if self._earlier is None and not must_rewrite:
            return None, None
        for split in kept.version.splits:
            if self._earlier:
                before[split], after[split] = self._earlier.around(split)
            else:
                before[split] = [fragment for fragment in kept.fragments(split) if fragment.rows]
        if not must_rewrite:
            return before, after
        return conversion.rewrite(before, stored.features, features), conversion.rewrite(
            after, stored.features, features
        )
