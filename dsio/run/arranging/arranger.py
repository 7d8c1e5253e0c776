"""The stages that follow a job's units where it dedupes, holds out or shuffles, and what the dataset then records."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from dsio.errors import DatasetError, SourceError
from dsio.features import hashing, schema
from dsio.features.merge import same_storage
from dsio.run.arranging.dedupe import (
    DELETED_RANK,
    OTHER_RANK,
    FindDuplicates,
    HashStored,
    Judged,
    NewHashes,
    StoredHashes,
    rank_of,
    total_size,
)
from dsio.run.arranging.evening import FILL, PlacedFragment, even_groups, shard_count
from dsio.run.arranging.recorded_hashes import deleted_hashes, recorded_hashes
from dsio.run.arranging.shuffle import Exchanged, Gather
from dsio.run.convert import UnitResult
from dsio.run.exchange.drops import Drops
from dsio.run.exchange.sorted_files import Sizing
from dsio.run.exchange.spreading import PartitionSettings
from dsio.run.rewrite import Rewrite
from dsio.run.runner import Runner
from dsio.run.stage import WriteResult
from dsio.run.units import PlannedUnit, unseen_by_all
from dsio.run.write_scope import WriteScope
from dsio.sizes import counted
from dsio.sources.cutting import UnitSplitter
from dsio.storage.checksums import digest
from dsio.table.records import Counts, DedupeRecord, Fragment
from dsio.table.writer import WriteTarget


class Arranged(NamedTuple):
    """The units as the dataset records them: one for each split, and one for each list of rejected samples.

    Their ids are no plan's, so a rerun keeps all of them or none.
    """

    units: list[PlannedUnit]
    deduped: DedupeRecord | None = None


class _Layout:
    """All rows that the units wrote have a position: split after split, and within one, unit after unit."""

    def __init__(self, units: list[PlannedUnit], splits: list[str]) -> None:
        self.shards: dict[str, list[PlacedFragment]] = {split: [] for split in splits}
        self.exchanged: dict[str, list[Exchanged]] = {split: [] for split in splits}
        self.firsts: dict[tuple[str, str], int] = {}  # by unit and split
        self.stretches: list[int] = []  # the first position of each fragment
        self.rows = 0
        for split in splits:
            for unit in units:
                self._add(unit, split)

    def _add(self, unit: PlannedUnit, split: str) -> None:
        result, first = unit.done, self.firsts.setdefault((unit.id, split), self.rows)
        assert result.spread
        for fragment, features, its in zip(result.fragments, result.stored_features, result.spread.splits, strict=True):
            if its == split:
                if file := result.spread.sorted.get(fragment.shard.name):
                    self.exchanged[split].append(Exchanged(file, features, first))
                else:
                    self.shards[split].append(PlacedFragment(fragment, features, self.rows))
                self.stretches.append(self.rows)
                self.rows += fragment.rows


@dataclass(frozen=True)
class Arranger:
    """For units that all have their results, whose rows are to get these `features`."""

    runner: Runner
    spreading: PartitionSettings
    target: WriteTarget
    scope: WriteScope
    features: str
    is_grouped: bool

    def arrange(self, units: list[PlannedUnit], splits: list[str]) -> Arranged:
        layout, deduped = _Layout(units, splits), None
        drops, dropped = Drops([], layout.rows, self.spreading.sizing), Counter[str]()
        if self.spreading.arrangement.dedupe:
            drops, by_position, deduped = self._dedupe(units, layout)
            for split in splits:
                layout.shards[split] = [it._replace(dropped=by_position[it.first]) for it in layout.shards[split]]
            dropped = self._by_split(layout, by_position)
        gathered = self._gather(layout, drops, dropped)
        pieces = {split: layout.shards[split] + gathered[split] for split in splits}
        fragments = self._even_out(pieces, None if self.spreading.arrangement.seed is not None else drops)
        written = sum(it.rows for listed in fragments.values() for it in listed)
        if written != layout.rows - dropped.total():
            raise DatasetError(f"the files of the run in {self.target.folder} are damaged; give --overwrite")
        return Arranged(self._recorded(units, fragments, dropped.total()), deduped)

    @staticmethod
    def _by_split(layout: _Layout, by_position: Counter[int]) -> Counter[str]:
        starts = {split: first for (_, split), first in reversed(layout.firsts.items())}
        in_order = sorted(layout.shards, key=starts.__getitem__)
        dropped: Counter[str] = Counter()
        for position, count in by_position.items():
            dropped[[split for split in in_order if starts[split] <= position][-1]] += count
        return dropped

    def _guarded_ranks(self, units: list[PlannedUnit]) -> set[int]:
        """Return the ranks of the source's own splits whose rows may have copies in a stored split of a higher rank.

        Rows that a holdout has drawn are no given set, so nothing is lost when they give way to stored rows.
        """
        kept = self.scope.kept
        stored = [rank_of(name) for name, split in kept.version.splits.items() if split.rows] if kept else []
        ranks = {rank_of(unit.split) for unit in units if unit.done.counts.written}
        return {rank for rank in ranks if rank < max(stored, default=rank)}

    def _stored_hashes(self, column: str, told_apart: int) -> tuple[list[StoredHashes], list[str]]:
        """Return the hashes of the stored and the deleted rows, and the units that had none on record.

        The record does not say in which split a row lies, so the splits up to the rank `told_apart` are read too.
        """
        kept, earlier = self.scope.kept, self.scope.earlier
        if kept is None:  # a save in place carries the records over
            deleted = deleted_hashes(self.target.folder, self.scope.carried, column)
            return [StoredHashes(file, DELETED_RANK) for file in deleted], []
        ingests = [ingest for ingest in earlier.ingests if ingest is not earlier.own] if earlier else kept.ingests()
        replaced = {unit.id for unit in earlier.own.units} if earlier else set()
        recorded = recorded_hashes(kept.folder, ingests, column, self.features)
        found = [StoredHashes(file, DELETED_RANK) for file in deleted_hashes(kept.folder, ingests, column)]
        found += [StoredHashes(file, OTHER_RANK) for file in recorded.files]
        stage = HashStored(
            self.target, kept.version.metadata.features, column, self.spreading.sizing, kept.number, self.features
        )
        tasks = []
        for split in kept.version.splits:
            first = 0
            for fragment in kept.fragments(split):
                is_needed = fragment.unit not in recorded.units or rank_of(split) <= told_apart
                if fragment.rows and fragment.unit not in replaced and is_needed:
                    tasks.append(stage.task(fragment, split, first))
                first += fragment.rows
        units = {task.work[0].unit for task in tasks} - recorded.units
        for task, result in zip(tasks, self.runner.complete(stage, tasks), strict=True):
            fragment, split, _ = task.work
            found += [StoredHashes(file, rank_of(split), fragment.unit in units) for file in result.files_of_hashes]
        return sorted(found, key=lambda stored: stored.rank), sorted(units)

    def _refuse_leaks(self, results: list[Judged], layout: _Layout) -> None:
        """Refuse an append that could keep a row of its test set only by leaving the row's copy in train."""
        first = next((result.first_leak for result in results if result.first_leak), None)
        if first is None:
            return
        (split,) = self._by_split(layout, Counter([first[1]]))
        rows = counted(sum(result.leaks for result in results), "row")
        raise SourceError(
            f"{first[0].sample} is new in {split}, and another split of {self.target.folder} has a copy of it already "
            f"({first[0].kept}). That holds for {rows}. --dedupe keeps the copy in {split}, and an append removes no "
            "rows, so the dataset is unchanged. Convert all sources together with --overwrite. Or append with "
            "--dedupe '', which keeps both copies, and then drop the others in Python: dsio.load_from_disk(path)"
            f".save_to_disk(path, mode='overwrite', dedupe={self.spreading.arrangement.dedupe!r})"
        )

    def _dedupe(self, units: list[PlannedUnit], layout: _Layout) -> tuple[Drops, Counter[int], DedupeRecord]:
        """Also gives how many rows each fragment loses, by its first position."""
        asked, guarded = self.spreading.arrangement, self._guarded_ranks(units)
        assert asked.dedupe
        new = [
            NewHashes(
                file,
                firsts=[layout.firsts[unit.id, split] for split in asked.targets(unit.split)],
                rank=rank_of(unit.split),
                must_stay=rank_of(unit.split) in guarded,
            )
            for unit in units
            for file in (unit.done.spread.hashes if unit.done.spread else ())
        ]
        stored, hashed_units = (
            self._stored_hashes(asked.dedupe, max(guarded, default=DELETED_RANK)) if new else ([], [])
        )
        size = total_size(stored, new)
        drops = Drops([], layout.rows, replace(self.spreading.sizing, piece=Sizing.of(size, size + 1).piece))
        stage = FindDuplicates(self.target, stored, new, layout.stretches, drops, asked.seed is not None)
        results = self.runner.complete(stage, stage.tasks() if new else [])
        with self.runner.discarding_on(SourceError):
            self._refuse_leaks(results, layout)
        by_position: Counter[int] = Counter()
        for result in results:
            by_position.update({layout.stretches[stretch]: count for stretch, count in result.by_stretch.items()})
        return (
            Drops([file for result in results for file in result.drops], layout.rows, self.spreading.sizing),
            by_position,
            DedupeRecord(
                asked.dedupe,
                hashes=[file for result in results for file in result.kept],
                dropped=[result.record for result in results if result.record],
                other_hashes=[file for result in results for file in result.recorded],
                other_units=hashed_units,
                features=schema.dumps({asked.dedupe: hashing.type_at(schema.loads(self.features), asked.dedupe)}),
            ),
        )

    def _gather(self, layout: _Layout, drops: Drops, dropped: Counter[str]) -> dict[str, list[PlacedFragment]]:
        stage, tasks = Gather(self.target, self.features, layout.exchanged, drops, self.is_grouped), []
        sizes, rows = {}, {}
        for split, files in layout.exchanged.items():
            if count := sum(it.file.rows for it in files):
                rows[split] = count - dropped[split]
                sizes[split] = sum(it.file.file.size for it in files) * rows[split] // count
        aim = min(UnitSplitter(self.target.shard_size).aim(sum(sizes.values())), FILL * self.target.shard_size)
        for split, size in sizes.items():
            if rows[split]:
                first = self.spreading.first_number + (len(layout.firsts) if layout.shards[split] else 0)
                tasks += stage.tasks(split, size, min(rows[split], max(1, math.ceil(size / aim))), first)
        gathered: dict[str, list[PlacedFragment]] = {split: [] for split in layout.exchanged}
        for task, written in zip(tasks, self.runner.complete(stage, tasks), strict=True):
            gathered[task.work.split] += [PlacedFragment(fragment, self.features) for fragment in written.fragments]
        return gathered

    def _even_out(self, pieces: dict[str, list[PlacedFragment]], drops: Drops | None) -> dict[str, list[Fragment]]:
        """This is also where shards lose their duplicates, and get the final schema."""
        largest = max((it.fragment.shard.size for listed in pieces.values() for it in listed), default=0)
        stage, final = Rewrite(self.target, self.features, drops, "evening out the shards"), schema.loads(self.features)
        texts = {it.features for listed in pieces.values() for it in listed}
        final_texts = {text for text in texts if same_storage(schema.loads(text), final)}
        groups = [(split, group) for split, listed in pieces.items() for group in even_groups(listed, largest)]
        tasks = {}
        for number, (split, group) in enumerate(groups):
            stays = len(group) == 1 and not group[0].dropped and group[0].features in final_texts
            stays &= self.target.has_layout_of(group[0].fragment)
            if not stays and any(it.rows for it in group):
                written = WriteResult([it.fragment for it in group], [it.features for it in group])
                shards, rows = shard_count(group, largest, self.target.shard_size), sum(it.rows for it in group)
                tasks[number] = stage.task(
                    split, written, first=group[0].first, rows_per_shard=math.ceil(rows / shards)
                )
        results = dict(zip(tasks, self.runner.complete(stage, list(tasks.values())), strict=True))
        fragments: dict[str, list[Fragment]] = {split: [] for split in pieces}
        for number, (split, group) in enumerate(groups):
            fragments[split] += (
                results[number].fragments if number in results else [it.fragment for it in group if it.rows]
            )
        return fragments

    def _recorded(
        self, units: list[PlannedUnit], fragments: dict[str, list[Fragment]], duplicates: int
    ) -> list[PlannedUnit]:
        whole, number = digest([unit.id for unit in units]), self.spreading.first_number
        nothing = UnitResult([], [], Counts(), self.features, None, {}, {}, [])
        recorded = []
        for split, listed in fragments.items():
            name = digest([whole, split])
            own = [msgspec.structs.replace(fragment, unit=name) for fragment in listed]
            result = msgspec.structs.replace(nothing, fragments=own, stored_features=[self.features] * len(own))
            recorded.append(PlannedUnit(name, number, split, None, result))
        for unit in units:
            if unit.done.rejected:
                result = msgspec.structs.replace(nothing, rejected=unit.done.rejected)
                recorded.append(PlannedUnit(digest([whole, unit.id]), number, unit.split, None, result))
        moved = Counts(written=-duplicates, filtered=duplicates, duplicates=duplicates)
        recorded[0].result = msgspec.structs.replace(
            recorded[0].done,
            counts=Counts.total([moved, *(unit.done.counts for unit in units)]),
            warnings={topic: text for unit in reversed(units) for topic, text in unit.done.warnings.items()},
            unseen=unseen_by_all(units),
            input_rows=[] if duplicates else [packed for unit in units for packed in unit.done.input_rows],
        )
        return recorded
