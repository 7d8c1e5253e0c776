"""How a job relates to the dataset that is in its output already: what stays, what it replaces, what it skips."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import itemgetter

import msgspec

from dsio.errors import DatasetError, SourceError
from dsio.features import schema
from dsio.run.cautions import about_append, about_overwrite
from dsio.run.convert import Converted
from dsio.run.job import Job
from dsio.sizes import counted
from dsio.sources.feed import Recognised
from dsio.storage import Folder, urls
from dsio.storage.spilled import Spilled
from dsio.table import history, layout, versions
from dsio.table.files import not_whole, whole_groups
from dsio.table.inputs import read_inputs, url_of, urls_of
from dsio.table.records import Counts, Deduped, Fragment, Input, Intake, TakenUnit
from dsio.table.rows import Rows
from dsio.table.scan import rows_of
from dsio.table.snapshot import Snapshot


@dataclass(frozen=True)
class Earlier:
    """The intake that a job made before and now makes again, among all that the dataset has."""

    snapshot: Snapshot
    intakes: list[Intake]
    inputs: list[Spilled[Input]]  # of each intake
    position: int
    fragments: dict[str, list[Fragment]]  # of the whole dataset, by split

    @property
    def own(self) -> Intake:
        return self.intakes[self.position]

    @property
    def own_inputs(self) -> Spilled[Input]:
        return self.inputs[self.position]

    def around(self, split: str) -> tuple[list[Fragment], list[Fragment]]:
        """The other intakes' fragments that come before its own, and those after."""
        own = {unit.id for unit in self.own.units}
        later = {unit.id for intake in self.intakes[self.position + 1 :] for unit in intake.units}
        others = [it for it in self.fragments.get(split, ()) if it.rows and it.unit not in own]
        return [it for it in others if it.unit not in later], [it for it in others if it.unit in later]

    def own_fragments(self) -> dict[str, list[Fragment]]:
        """By unit."""
        by_unit: dict[str, list[Fragment]] = {unit.id: [] for unit in self.own.units}
        for fragments in self.fragments.values():
            for fragment in fragments:
                if fragment.unit in by_unit:
                    by_unit[fragment.unit].append(fragment)
        return by_unit

    def whole_results(self, wanted: set[str]) -> dict[str, Converted]:
        """Of its units with these ids, those whose files are whole, as if they had just been converted."""
        fragments, stored = self.own_fragments(), self.snapshot.version.shape.features
        results = {
            unit.id: Converted(
                fragments=fragments[unit.id],
                stored_features=[stored] * len(fragments[unit.id]),
                counts=unit.counts,
                features=self.own.schemas[unit.schema],
                rejected=unit.rejected,
                warnings=unit.warnings,
                unseen=unit.unseen,
                input_rows=[],
            )
            for unit in self.own.units
            if unit.id in wanted
        }
        are_whole = whole_groups(self.snapshot.folder, [(it.fragments, it.other_files()) for it in results.values()])
        return {unit: result for (unit, result), is_whole in zip(results.items(), are_whole, strict=True) if is_whole}


@dataclass(frozen=True)
class Placement:
    """With neither `kept` nor `earlier`, the job starts from nothing."""

    operation: str
    kept: Snapshot | None = None  # the dataset, where other intakes' rows stay in it
    earlier: Earlier | None = None
    skip: Spilled[str] = field(default_factory=Spilled)  # the inputs that other intakes have
    carried: list[Intake] = field(default_factory=list)  # that stay on record, though this job replaces their rows
    warnings: list[str] = field(default_factory=list)

    @property
    def floor(self) -> str:
        """The schema that the new rows must widen."""
        return self.kept.version.shape.features if self.kept else "{}"

    def stored_rows(self) -> list[Rows]:
        """Open the rows that come before this job's own, one `Rows` for each split."""
        if (kept := self.kept) is None:
            return []
        features = schema.loads(self.floor)
        return [
            rows_of(kept.folder, self.earlier.around(split)[0] if self.earlier else kept.fragments(split), features)
            for split in kept.version.splits
        ]

    def later_rows(self) -> list[Rows]:
        """Open the rows that were appended after this job's own, one `Rows` for each split. Only a rerun has any."""
        if (kept := self.kept) is None or self.earlier is None:
            return []
        features = schema.loads(self.floor)
        return [rows_of(kept.folder, self.earlier.around(split)[1], features) for split in kept.version.splits]


@dataclass(frozen=True)
class Placer:
    """`ids` are the job's: today's, and the one that format 1 gave it. `inputs` are those that its feed has now."""

    job: Job
    ids: tuple[str, str]
    inputs: Spilled[Input]
    folder: Folder

    def place(self, head: versions.Head, mode: str) -> Placement:
        base = head.snapshot
        if head.damage and mode != "overwrite":
            return self._after_damaged_commit(head)
        if base is None:
            return Placement("overwrite" if head.damage else self.job.feed.operation)
        if mode == "append":
            return self._append(base)
        return self._overwrite(base) if mode == "overwrite" else self._rerun(base)

    def repairs(self, base: Snapshot) -> Iterator[Placement]:
        """For each earlier append of this job that has damaged files, the rerun of just that."""
        intakes = base.intakes()
        own = [position for position, intake in enumerate(intakes) if intake.job in self.ids and not intake.is_edited]
        fragments = _all_fragments(base) if own else {}
        by_unit = defaultdict(list)
        for fragment in (fragment for listed in fragments.values() for fragment in listed):
            by_unit[fragment.unit].append(fragment)
        groups = [([it for unit in intakes[n].units for it in by_unit[unit.id]], intakes[n].files()) for n in own]
        for position, is_whole in zip(own, whole_groups(self.folder, groups), strict=True):
            if not is_whole:
                earlier = Earlier(base, intakes, read_inputs(self.folder, intakes), position, fragments)
                known = self.job.feed.recognise(self.inputs, earlier.own_inputs)
                if absent := urls_of(earlier.own_inputs).without(known.recorded_urls):
                    raise SourceError(f"{self.folder} is damaged, and cannot be repaired without {min(absent)}")
                yield replace(self._following(earlier), skip=urls_of(self.inputs).without(known.urls))

    def _after_damaged_commit(self, head: versions.Head) -> Placement:
        """A power cut can take back a first commit. The job that wrote every shard there may simply run again."""
        assert head.damage
        jobs = {layout.job_of_shard(name) for name in self.folder.files(depth=2) if layout.is_shard(name)}
        if head.number > 1 or not jobs <= {job[:8] for job in self.ids}:
            raise head.damage
        return Placement(self.job.feed.operation)

    def _known(self, intakes: list[Intake], recorded: list[Spilled[Input]]) -> Recognised:
        known = self.job.feed.recognise(self.inputs, Spilled.joined(recorded))
        if known.changed:
            raise SourceError(
                f"{min(known.changed)} has changed since it went into {self.folder}, so its rows there are stale. "
                "Convert everything again with --overwrite"
                + (", which undoes the edits: deleted rows come back" if any(it.is_edited for it in intakes) else "")
            )
        return known

    def _append(self, base: Snapshot) -> Placement:
        names = self.job.feed.base_names(self.inputs)
        lowest, highest = min(names, default=""), max(names, default="")
        refs = [ref for ref in base.version.inputs if ref.names and ref.names[0] <= highest and lowest <= ref.names[1]]
        try:
            intakes = base.intakes(refs if names else [])
            recorded = read_inputs(self.folder, intakes)
        except DatasetError as error:
            raise self._beyond_repair(error, base, "an append cannot tell what is new without it") from None
        known, noun, warnings = self._known(intakes, recorded), self.job.feed.input_noun, []
        if known.urls:
            warnings.append(f"skipped {counted(len(known.urls), noun)} that the dataset has already")
        if known.moved:
            url, record = min(known.moved, key=itemgetter(0))
            warnings.append(
                f"{len(known.moved):,} of them went in from another place, with the same name, size and time: "
                f"{url} as {record.url}"
            )
            is_referenced = any(manifest.referenced for manifest in base.version.manifests())
            if is_referenced and self.job.source.stat(record.url) is None:
                warnings.append(
                    "the dataset's rows still hold the old paths. Leave a link at the old place, "
                    "or convert everything again with --overwrite"
                )
        with_bad = [
            (it.counts().rejected, inputs) for it, inputs in zip(intakes, recorded, strict=True) if it.rejected_files()
        ]
        skipped = known.recorded_urls.sorted() if with_bad else Spilled()
        if rejected := sum(count for count, inputs in with_bad if inputs.among(skipped, url_of)):
            warnings.append(
                f"{counted(rejected, 'sample')} of the skipped sources had been rejected, and an append does not try "
                "them again; dsio info lists them. If they are mended, run the first conversion again"
            )
        if len(known.urls) < len(self.inputs) or not self.inputs:
            warnings += about_append(self.job, base)
        return Placement("append", kept=base, skip=known.urls, warnings=warnings)

    def _beyond_repair(self, error: DatasetError, base: Snapshot, why: str) -> DatasetError:
        return DatasetError(f"{_damage(error)}, and {why}. {versions.way_out(self.folder, base.number)}")

    def _rerun(self, base: Snapshot) -> Placement:
        try:
            intakes = base.intakes()
            position = next((position for position, intake in enumerate(intakes) if intake.job in self.ids), None)
            fragments = {} if position is None else _all_fragments(base)
            recorded = [] if position is None else read_inputs(self.folder, intakes)
        except DatasetError as error:
            if base.version.sole_job not in self.ids:
                raise self._beyond_repair(error, base, "this job alone cannot make it again") from None
            return Placement("rerun", warnings=[f"{_damage(error)}, so all rows are made again"])
        if position is None:
            raise DatasetError(
                f"{self.folder} already holds a dataset that another job made (from {intakes[0].sources[0]}; "
                "the source or the options differ). Give --overwrite to replace it or --append to add to it"
            )
        if intakes[position].is_edited:
            shards = (part.shard for listed in fragments.values() for fragment in listed for part in fragment.parts())
            if damaged := not_whole(self.folder, shards):
                raise DatasetError(
                    f"{self.folder}/{min(damaged)} is missing or damaged, and the rows have been edited since this "
                    "job made them. Give --overwrite to make them again, without the edits"
                )
            placement = self._append(base)
            warning = "the rows have been edited since this job made them, so it only adds what is new in its source"
            gone = self._about_gone(intakes, recorded)
            return replace(placement, warnings=[warning, *placement.warnings, *gone])
        placement = self._following(Earlier(base, intakes, recorded, position, fragments))
        return replace(placement, warnings=self._about_gone(intakes[position + 1 :], recorded[position + 1 :]))

    def _about_gone(self, intakes: list[Intake], recorded: list[Spilled[Input]]) -> list[str]:
        """For the intakes that a rerun leaves as they are, though this job made them."""
        own = Spilled.joined([inputs for it, inputs in zip(intakes, recorded, strict=True) if it.job in self.ids])
        if not (own and self.job.feed.files):
            return []
        gone = urls_of(own).without(self.job.feed.recognise(self.inputs, own).recorded_urls)
        if not gone:
            return []
        return [
            f"the source no longer has {counted(len(gone), 'file')}, such as {min(gone)}. Rows that were appended "
            "or edited stay all the same: dsio delete removes them, and --overwrite converts the source as it is now"
        ]

    def _following(self, earlier: Earlier) -> Placement:
        others = [intake for intake in earlier.intakes if intake is not earlier.own]
        skip = self._known(others, [inputs for inputs in earlier.inputs if inputs is not earlier.own_inputs]).urls
        return Placement("rerun", kept=earlier.snapshot if others else None, earlier=earlier, skip=skip)

    def _overwrite(self, base: Snapshot) -> Placement:
        carried = self._carried(base)
        warnings = [] if carried else about_overwrite(self.job, base)
        with suppress(DatasetError):
            if not carried and any(intake.is_edited for intake in base.intakes()):
                warnings.append(f"an overwrite undoes the edits of {self.folder}: deleted rows may come back")
        placement = Placement("overwrite", carried=carried, warnings=warnings)
        if base.version.sole_job not in self.ids or not self.job.is_pure:
            return placement
        try:
            intakes = base.intakes()
            earlier = Earlier(base, intakes, read_inputs(self.folder, intakes), 0, _all_fragments(base))
            return replace(placement, earlier=earlier)
        except DatasetError:
            return placement

    def _carried(self, base: Snapshot) -> list[Intake]:
        """A dataset that is saved onto its own path is edited, and what it had taken in stays on record."""
        own = [split for split in self.job.feed.stored if split.folder and _is_same(split.folder, self.folder)]
        if not own:
            return []
        number = max(split.version or base.number for split in own)
        return list(map(_as_edited, (base if number == base.number else history.find(self.folder, number)).intakes()))


def _damage(error: DatasetError) -> str:
    """The first sentence names the file; the rest is advice."""
    return str(error).partition(". ")[0]


def _is_same(first: Folder, second: Folder) -> bool:
    return urls.is_within(first.url, second.url) and urls.is_within(second.url, first.url)


def _all_fragments(snapshot: Snapshot) -> dict[str, list[Fragment]]:
    return {split: snapshot.fragments(split) for split in snapshot.version.splits}


def _as_edited(intake: Intake) -> Intake:
    """The save counts the rows that it writes. Of these units, only the rejected samples remain to be counted."""
    units = [
        TakenUnit(
            "", unit.split, Counts(read=unit.counts.rejected, rejected=unit.counts.rejected), rejected=unit.rejected
        )
        for unit in intake.units
        if unit.rejected
    ]
    deduped = Deduped("", [], intake.deduped.dropped) if intake.deduped else None
    return msgspec.structs.replace(
        intake, units=units, schemas=[schema.dumps({})], planned=Counts(), is_edited=True, deduped=deduped
    )
