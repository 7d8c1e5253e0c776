"""Plans a conversion on top of one version: its units, the results that it can reuse, and its transaction."""

import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from operator import add, itemgetter

import msgspec

from dsio.media.transcode.settings import LANCZOS
from dsio.ops.convert.arranger import Arranged, Arranger
from dsio.ops.convert.convert_stage import Convert
from dsio.ops.convert.row_loss import RowLossGuard, count_lost_rows
from dsio.ops.convert.scope_resolver import ScopeResolver
from dsio.ops.convert.source_checksums import ChecksumPolicy
from dsio.ops.convert.units import (
    Conversion,
    FragmentsBySplit,
    PlannedUnit,
    fragments_of,
    summaries,
    total_counts,
    unit_ids,
    unit_records,
)
from dsio.ops.convert.write_scope import WriteScope
from dsio.ops.exchange.partitioning import PartitionSettings
from dsio.ops.exchange.sorted_files import Sizing
from dsio.ops.reconcile import distinct_schemas
from dsio.ops.rewrite import placeholder
from dsio.options.write import WriteOptions
from dsio.runtime.runner import Runner
from dsio.runtime.stage import MIN_GIL_BOUND_BYTES_FOR_PROCESSES, Stage
from dsio.schema import schema
from dsio.schema.merge import merge, same_storage
from dsio.schema.types import ClassLabel, Columns
from dsio.sources.feed import Recognised, present_urls
from dsio.sources.partitioning import UnitSplitter
from dsio.sources.scratch import Scratch
from dsio.storage import urls
from dsio.storage.file_index import FileIndex
from dsio.storage.hash_set import HashSet
from dsio.table import layout, source_metadata
from dsio.table.inputs import url_of, urls_of, with_inputs
from dsio.table.integrity import damaged_files
from dsio.table.provenance import mapped_rows
from dsio.table.records import Fragment, IngestRecord, Input, TableMetadata, UnitRecord
from dsio.table.transactions.transaction import Transaction
from dsio.table.writer import WriteTarget

_MAX_FILES_ON_THREADS = 100_000
_MIN_FILES_PER_UNIT = 100  # With fewer, the files are large, and most of their time is spent outside Python.
_MIN_UNITS_FOR_PROCESSES = 500  # Even an empty unit holds the GIL for some milliseconds.


def _labels(features: Columns) -> Columns:
    return {name: feature for name, feature in features.items() if isinstance(feature, ClassLabel)}


def _are_recorded(units: list[PlannedUnit], records: Sequence[UnitRecord]) -> bool:
    return len(units) == len(records) and all(
        (unit.id, result.counts, result.rejected) == (record.id, record.counts, record.rejected)
        for unit, result, record in zip(units, summaries(units), records, strict=True)
    )


class ConversionPlan:
    """Plans a job against one version, and later builds its transaction. It commits nothing itself."""

    def __init__(
        self,
        resolver: ScopeResolver,
        scope: WriteScope,
        runner: Runner,
        writing: WriteOptions,
        format: str,
        scratch: Scratch,
        may_guess: bool,
    ) -> None:
        self._job = job = resolver.job
        self._listed, self._head, self._runner, self._writing = resolver.inputs, resolver.head, runner, writing
        self.scope, self._earlier = scope, scope.earlier
        self._own = self._earlier.own if self._earlier else None
        self._job_id = resolver.job_id
        self.splitter = UnitSplitter(job.shard_size, self._own.unit_bytes if self._own else 0, may_guess)
        output = resolver.folder.storage
        self.source_plan, self.units = job.plan(scope, self.splitter, runner.progress.tick, scratch, output)
        is_dict = job.feed.is_dict or bool(job.pipeline.arrangement.holdout)
        if kept := scope.kept:
            is_dict = kept.version.metadata.is_dict or not set(self.source_plan.splits) <= set(kept.version.splits)
        run, sidecar_columns = runner.checkpoints.run, kept.version.metadata.sidecar_columns if kept else []
        jpeg_filter = resolver.jpeg_filter(scope)
        self._target = WriteTarget(resolver.folder, format, is_dict, job.shard_size, run, sidecar_columns, jpeg_filter)
        self._keeps_history = scope.operation == "rerun" and not job.is_cache
        self._checksums: FileIndex[tuple[str, str]] = FileIndex()

    @property
    def _embeds_many_local_files(self) -> bool:
        """Returns whether threads would lose more time waiting for the GIL than processes take to start."""
        count = len(self.source_plan.inputs)
        is_many = count > _MAX_FILES_ON_THREADS and count > _MIN_FILES_PER_UNIT * len(self.units)
        return is_many and self._job.media.mode == "embed" and all(map(urls.is_local, self._job.feed.names))

    @cached_property
    def stage(self) -> Convert:
        job, min_bytes = self._job, Stage.min_bytes_for_processes
        if job.feed.functions:  # a generator's output size is unknown, so it always gets processes
            min_bytes = -1
        elif job.is_gil_bound or self._embeds_many_local_files:
            min_bytes = MIN_GIL_BOUND_BYTES_FOR_PROCESSES
        if job.feed.files and len(self.units) > _MIN_UNITS_FOR_PROCESSES:
            mean_weight = sum(unit.weight for unit in self.units) / len(self.units)
            min_bytes = min(min_bytes, _MIN_UNITS_FOR_PROCESSES * mean_weight)
        wants_checksums = job.feed.files and not job.is_cache  # nothing is appended to a cache
        # A checkpoint of dsio 0.1 has other bytes for the same media, which would hide duplicates.
        uses_lanczos = job.transcodes and self._target.jpeg_filter == LANCZOS
        return Convert(
            pipeline=job.pipeline.with_plan(self.source_plan),
            target=self._target,
            features=self.scope.base_features,
            labels=self._known_labels(),
            budget=job.max_rejected,
            min_bytes_for_processes=min_bytes,
            is_one_pass=job.feed.one_pass,
            dataset_columns=list(self.scope.base_columns),
            partitioning=self._partitioning() if job.pipeline.arrangement else None,
            variant=[*job.variant, LANCZOS] if uses_lanczos else job.variant,
            checksum_policy=ChecksumPolicy(job.media, job.opens_media) if wants_checksums else None,
        )

    def _partitioning(self) -> PartitionSettings:
        sizing = Sizing.of(sum(unit.weight for unit in self.units), self._job.shard_size)
        root = urls.common_folder(urls_of(self._listed))
        return PartitionSettings(self._job.pipeline.arrangement, sizing, root, self._first_shard)

    def conversion(self, units: list[PlannedUnit], converted: set[str]) -> Conversion:
        return Conversion(self._runner, self.stage, units, self.units, self._first_shard, converted)

    def arranged(self, units: list[PlannedUnit], features: str) -> Arranged:
        """Run the dedupe, shuffle and rebalance stages on the finished units, if the job needs them."""
        checksums = chain.from_iterable(result.checksums_by_input() for result in summaries(units))
        self._checksums = self.inputs.derive(checksums, tuple[str, str])  # the arranged units do not carry them
        if not (self.stage.partitioning and any(result.partitioned for result in summaries(units))):
            return Arranged(units)
        is_grouped = bool(self._job.pipeline.pushdown.keep_together)
        arranger = Arranger(self._runner, self.stage.partitioning, self._target, self.scope, features, is_grouped)
        return arranger.arrange(units, self.source_plan.splits)

    def _planned_labels(self) -> Columns:
        pushdown = self._job.pipeline.pushdown
        if not pushdown.is_stored_as_read:
            return {}
        return {
            pushdown.rename.get(name, name): feature for name, feature in _labels(self.source_plan.features).items()
        }

    def _stored_labels(self) -> Columns:
        return _labels(schema.loads(self._head.snapshot.version.metadata.features)) if self._head.snapshot else {}

    def _known_labels(self) -> Columns:
        """Return the label columns. Stored classes keep their numbers, and new ones follow in the plan's order."""
        known = self._stored_labels() if self._keeps_history or self.scope.kept else {}
        return known | {name: merge(known.get(name, new), new) for name, new in self._planned_labels().items()}

    @cached_property
    def inputs(self) -> FileIndex[Input]:
        """Returns the inputs that this plan converts, in the feed's order."""
        planned = FileIndex.of(self.source_plan.inputs)
        if planned == urls_of(self._listed):
            return self._listed
        inputs = self._listed.among(planned, url_of)
        return inputs.without(self.scope.skip, url_of) if self.scope.first_new_rows else inputs

    @cached_property
    def _recognised(self) -> Recognised:
        """Compares `inputs` with this job's earlier ingest. A moved file counts as new: its rows contain its path."""
        if self._earlier is None:
            return Recognised()
        known = self._earlier.known
        return Recognised(same=known.same.among(urls_of(self.inputs), itemgetter(0)), changed=known.changed)

    @cached_property
    def _is_source_unchanged(self) -> bool:
        known = self._recognised
        if self._earlier is None or not len(known.same) == len(self.inputs) == len(self._earlier.own_inputs):
            return False
        return self._job.feed.has_own_order or known.recorded_urls == urls_of(self._earlier.own_inputs)

    @cached_property
    def _ids(self) -> list[str]:
        return unit_ids(self._job_id, self.source_plan)

    @property
    def _first_shard(self) -> int:
        if self._own:
            return self._own.first_shard
        return self.scope.kept.version.next_shard if self.scope.kept else 0

    @cached_property
    def _splits(self) -> list[str]:
        """Returns the splits of the next version."""
        kept = self.scope.kept
        return list(dict.fromkeys([*(kept.version.splits if kept else ()), *self.source_plan.splits]))

    @property
    def _keeps_splits(self) -> bool:
        """Returns false if the next version gains or loses a split, as when another release assigned the files."""
        base = self._head.snapshot
        return base is not None and set(base.version.splits) == set(self._splits)

    def planned_units(self) -> list[PlannedUnit]:
        """Return the plan's units. A unit whose rows the dataset already stores intact comes with its `result`."""
        numbered = enumerate(zip(self._ids, self.units, strict=True))
        units = [PlannedUnit(unit_id, sys.intern(unit.split), position) for position, (unit_id, unit) in numbered]
        if self._earlier is None or self._own is None:
            return units
        starts_afresh = not (self._keeps_history or self.scope.kept)
        planned = self._planned_labels()
        has_other_labels = self._stored_labels() != planned
        if starts_afresh and has_other_labels and ("label" in planned or not self._is_first_conversion_current):
            return units  # reused rows would keep label numbers that differ from the source's
        if self._own.deduped and damaged_files(self._target.folder, self._own.deduped.files()):
            return units
        by_id, recorded, save = {unit.id: unit for unit in units}, self._own.units, self._runner.save
        has_same_units = len(recorded) == len(by_id) and all(unit.id in by_id for unit in recorded)
        # Its rows may have been arranged, or another release may have partitioned the same source differently.
        may_keep_recorded = self._is_source_unchanged and not has_same_units and self._keeps_splits
        intact = []
        for record, result in self._earlier.intact_results(self._earlier.unit_ids if may_keep_recorded else by_id):
            saved = save(result)
            if record.id in by_id:
                by_id[record.id].result = saved
            if may_keep_recorded:
                intact.append(PlannedUnit(record.id, record.split, None, saved))
        return intact if may_keep_recorded and len(intact) == len(recorded) else units

    @property
    def _is_first_conversion_current(self) -> bool:
        base = self._head.snapshot
        return self._is_source_unchanged and base is not None and base.version.operation.name != "rerun"

    @cached_property
    def _loss_guard(self) -> RowLossGuard | None:
        base, limit = self._head.snapshot, self._writing.max_removed
        if base is None or self._job.is_cache or self.scope.operation == "append":
            return None
        if self._earlier is None or not self._keeps_history:
            return RowLossGuard(base, limit)
        known, planned = self._recognised, HashSet(self._ids)
        later, counts = self._earlier.dataset.ingests[self._earlier.position + 1 :], self._earlier.own.counts()
        return RowLossGuard(
            base,
            limit,
            noun=self._job.feed.input_noun,
            gone=() if self._job.feed.stored else self._earlier.gone,  # a dataset is never partly present
            changed=present_urls(known.changed),
            has_later_duplicates=any(ingest.deduped and ingest.deduped.dropped for ingest in later),
            used_every_file=not (counts.filtered or counts.rejected),
            at_most=sum(unit.counts.written for unit in self._earlier.own.units if unit.id not in planned),
        )

    def forecast(self) -> list[str]:
        """Return warnings about the rows that will be removed. Raise if they exceed `--max-removed`."""
        return self._loss_guard.forecast(self._writing.dry_run) if self._loss_guard else []

    def guard_row_loss(self, units: list[PlannedUnit], features: str) -> list[str]:
        """Raise if this write removes too many stored rows. Tag the old version for a rerun, and return warnings."""
        if (guard := self._loss_guard) is None:
            return []
        written = total_counts(units).written
        if self._earlier is None or not self._keeps_history:  # it is unknown which rows the new ones replace
            lost = max(0, guard.base.version.rows - written)
        else:
            lost = max(guard.certain, self._earlier.own.counts().written - written)
            if not (guard.is_certain and self._only_removals_differ and lost == guard.certain):
                stored = guard.base.version.metadata.features
                old = FileIndex.on_disk(self._earlier.dataset.fragments_of(self._earlier.own), Fragment)
                lost = max(lost, count_lost_rows(self._runner, old, stored, fragments_of(units), features))
        guard.check(lost)
        if self.scope.carried and not self.scope.kept and len(self.source_plan.splits) < len(guard.base.version.splits):
            return guard.keep_splits(self.source_plan.splits)
        return guard.keep(lost) if self._keeps_history else []

    @property
    def _only_removals_differ(self) -> bool:
        """Returns whether removed files are the only possible reason for a row to differ from the last run."""
        if not (self._job.is_pure and self._earlier) or self._job.feed.stored:
            return False
        return len(self._recognised.same) + len(self._earlier.gone) == len(self._earlier.own_inputs)

    def closing_warnings(self) -> list[str]:
        if self._own is None:
            return []
        if not self._is_source_unchanged:
            return ["the source has changed since the last run, and the dataset now matches it"]
        if not self._keeps_splits:
            return [f"dsio now finds other splits in the source, so the dataset has {', '.join(self._splits)}"]
        return []

    @property
    def sole_job(self) -> str:
        return "" if self.scope.kept or self.scope.carried else self._job_id

    def _records(self, units: list[PlannedUnit]) -> Iterator[Input]:
        """Yield the record of each input, with the number of rows that it produced."""
        is_counted = self._own or all(result.input_rows or not result.counts.written for result in summaries(units))
        pairs = chain.from_iterable(result.rows_by_input() for result in summaries(units)) if is_counted else ()
        rows = self.inputs.derive(pairs, tuple[str, int]).values_for(self.inputs, url_of, add)
        same = self._recognised.same.keyed_by(itemgetter(0))
        for (found, count), records in same.matches(rows, lambda pair: pair[0].url):
            if records:
                yield msgspec.structs.replace(records[0][1], stamp=found.stamp)
            else:
                yield Input(found.url, found.size, found.stamp, found.root, count)

    def _records_with_checksums(self, units: list[PlannedUnit]) -> Iterator[Input]:
        records = self.inputs.derive(self._records(units), Input)
        if self._job.is_cache:
            return iter(records)
        more = self._job.feed.describe(record for record in records if not record.checksum)
        policy = self.stage.checksum_policy
        complete = policy.complete(self._runner, records, self._checksums) if policy else records
        if not more:
            return iter(complete)
        return (
            msgspec.structs.replace(record, checksum=f"{record.checksum} {more[record.url]}".strip())
            if record.url in more
            else record
            for record in complete
        )

    def _ingest(self, arranged: Arranged) -> IngestRecord:
        units = arranged.units
        schemas = FileIndex.on_disk(distinct_schemas(result.features for result in summaries(units)), str)
        ingest = IngestRecord(
            job=self._job_id,
            sources=self._job.feed.names[:100],
            inputs=[],
            units=FileIndex.on_disk(unit_records(units, schemas), UnitRecord),
            schemas=schemas,
            planned=self.source_plan.counts,
            first_shard=self._first_shard,
            unit_bytes=max(1, self.splitter.target),
            deduped=arranged.deduped,
            recipe=self._job.recipe,
        )

        def begin() -> str:
            self._runner.start()
            return self._target.new_attempt()

        return with_inputs(ingest, self._records_with_checksums(units), len(self.inputs), self._target.folder, begin)

    def _source_metadata(self, features: str) -> list[source_metadata.Entry]:
        """Return what the sources of the kept rows and of the new rows say about themselves."""
        kept = self.scope.kept.version.metadata.source_metadata if self.scope.kept else []
        new = source_metadata.of_splits(self._job.feed.stored) + self.source_plan.source_metadata
        rename = self._job.pipeline.pushdown.rename
        return source_metadata.distinct(kept + source_metadata.as_stored(new, rename, schema.loads(features)))

    def transaction(
        self, conversion: Conversion, arranged: Arranged, features: str
    ) -> tuple[Transaction, TableMetadata]:
        """Build the transaction from the units' results, rewriting kept rows if their schema has changed."""
        kept, earlier, units = self.scope.kept, self._earlier, arranged.units
        info = self._job.feed.info | (kept.version.metadata.info if kept else {})
        updated, maps = (kept.version.metadata.updated, kept.version.metadata.maps) if kept else ({}, None)
        target = self._target
        metadata = TableMetadata(
            format=target.format,
            features=features,
            is_dict=target.is_dict,
            info=info,
            sidecar_columns=target.sidecar_columns,
            updated=updated,
            recipe=self.scope.recipe,
            maps=maps,
            source_metadata=self._source_metadata(features),
            jpeg_filter=target.jpeg_filter,
        )
        transaction = Transaction(self._target.folder, self._head)
        if kept is None:
            transaction.clear()
        assert all(unit.split in self._splits for unit in units)  # The loop below would leave out its rows.
        others = self._others(conversion, features)
        for split in self._splits:
            fragments = fragments_of(unit for unit in units if unit.split == split)
            if others is None:
                transaction.add(split, fragments)
            else:
                before, after = (by_split.get(split, FileIndex()) for by_split in others)
                transaction.replace(split, FileIndex.concat([before, fragments, after]))
            if not transaction.has_rows(split):
                transaction.replace(split, [placeholder(self._runner, target, self._head.snapshot, split, metadata)])
        if earlier:
            ingests = list(earlier.dataset.ingests)
            if not self._is_source_unchanged or arranged.deduped or not _are_recorded(units, earlier.own.units):
                ingests[earlier.position] = self._ingest(arranged)
            transaction.replace_ingests(ingests)
        elif kept is None or self.scope.carried:
            transaction.replace_ingests([*self.scope.carried, self._ingest(arranged)])
        elif units or self.source_plan.inputs:
            transaction.record(self._ingest(arranged))
        if loaded := self.scope.loaded:
            metadata = mapped_rows.after_saving_in_place(
                metadata, loaded, {split: transaction.rows(split) for split in self._splits}
            )
        return transaction, metadata

    def _others(self, conversion: Conversion, features: str) -> tuple[FragmentsBySplit, FragmentsBySplit] | None:
        """Return other ingests' fragments before and after the job's, rewritten if needed. None is a plain append."""
        if (kept := self.scope.kept) is None:
            return {}, {}
        stored = kept.version.metadata
        is_moved = self._target.shard_folder("any") != layout.shard_folder("any", stored.format, stored.is_dict)
        must_rewrite = is_moved or not same_storage(schema.loads(stored.features), schema.loads(features))
        if self._earlier is None and not must_rewrite:
            return None
        before, after = {}, {}
        for split in kept.version.splits:
            if self._earlier:
                before[split], after[split] = self._earlier.around(split)
            else:
                before[split] = FileIndex.on_disk((old for old in kept.each_fragment(split) if old.rows), Fragment)
        if not must_rewrite:
            return before, after
        before = conversion.rewrite(before, stored.features, features)
        return before, conversion.rewrite(after, stored.features, features)
