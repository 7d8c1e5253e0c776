"""How a job relates to the dataset that is in its output already: what stays, what it replaces, what it skips."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dsio.features import schema
from dsio.run.convert import UnitResult
from dsio.sources.feed import Recognised
from dsio.storage.file_index import FileIndex
from dsio.table.files import whole_groups
from dsio.table.recipes import Recipe
from dsio.table.records import Fragment, IngestRecord, Input, TableMetadata
from dsio.table.rows import Rows
from dsio.table.scan import rows_of
from dsio.table.snapshot import Snapshot


@dataclass(frozen=True)
class EarlierIngest:
    """The intake that a job made before and now makes again, among all that the dataset has."""

    snapshot: Snapshot
    ingests: list[IngestRecord]
    inputs: list[FileIndex[Input]]  # of each intake
    position: int
    fragments: dict[str, list[Fragment]]  # of the whole dataset, by split
    known: Recognised  # the source's inputs, compared with the records of its own intake
    gone: FileIndex[Input]  # those records that no input matches

    @property
    def own(self) -> IngestRecord:
        return self.ingests[self.position]

    @property
    def own_inputs(self) -> FileIndex[Input]:
        return self.inputs[self.position]

    def around(self, split: str) -> tuple[list[Fragment], list[Fragment]]:
        """The other intakes' fragments that come before its own, and those after."""
        own = {unit.id for unit in self.own.units}
        later = {unit.id for ingest in self.ingests[self.position + 1 :] for unit in ingest.units}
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

    def whole_results(self, wanted: set[str]) -> dict[str, UnitResult]:
        """Of its units with these ids, those whose files are whole, as if they had just been converted."""
        fragments, stored = self.own_fragments(), self.snapshot.version.metadata.features
        results = {
            unit.id: UnitResult(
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
    recipe: Recipe  # that the dataset will have
    kept: Snapshot | None = None  # the dataset, where other intakes' rows stay in it
    earlier: EarlierIngest | None = None
    skip: FileIndex[str] = field(default_factory=FileIndex)  # the inputs that other intakes have
    carried: list[IngestRecord] = field(default_factory=list)  # if any, they replace the records of the earlier intakes
    first_new_rows: Mapping[str, int] = field(default_factory=dict)  # for the inputs that have grown
    loaded: TableMetadata | None = None  # for a save in place, that of the version which its rows came from
    added_anew: FileIndex[str] = field(default_factory=FileIndex)  # changed inputs, whose rows must go in again
    is_repair: bool = False  # it converts one intake again, and the command then goes on
    warnings: list[str] = field(default_factory=list)

    @property
    def floor(self) -> str:
        """The schema that the new rows must widen."""
        return self.kept.version.metadata.features if self.kept else "{}"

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
