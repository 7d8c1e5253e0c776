"""The hashes that a dataset has on record for `--dedupe`, and which of its rows they cover.

Every hash that counts belongs to a row that the dataset has, or that a delete took from it. Rows are covered unit by
unit, so an append has to read only the fragments of the other units.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from dsio.errors import DatasetError
from dsio.features import hashing, schema
from dsio.features.types import Feature
from dsio.storage import Folder
from dsio.table.files import not_whole
from dsio.table.records import Deduped, Fragment, Intake, SortedFile

COMPACTED = ""  # the unit of a fragment that a compaction wrote, whose rows may come from several units


class RecordedHashes(NamedTuple):
    """The files that can be trusted, and the units whose rows are all in them."""

    files: list[SortedFile]
    units: set[str]
    is_intact: bool  # no file on record is damaged or out of date


def _holds_for(record: Deduped, feature: Feature, trusts_text: bool) -> bool:
    """Return whether the record's rows would get the same hashes in a column of this type."""
    if not record.features:
        return hashing.hashes_hold_for_any_history(feature, trusts_text)
    return hashing.keeps_hashes(schema.loads(record.features)[record.column], feature)


def recorded_hashes(
    folder: Folder, intakes: list[Intake], column: str, features: str, trusts_text: bool = False
) -> RecordedHashes:
    """Return the hashes that these intakes have for a column, as far as they hold for its type in `features`.

    With `trusts_text`, a text column that version 0.1 hashed is taken to have been text then too.
    """
    feature = hashing.type_at(schema.loads(features), column)
    known_units = {COMPACTED, *(unit.id for intake in intakes for unit in intake.units)}
    records = [(intake, intake.deduped) for intake in intakes if intake.deduped and intake.deduped.column == column]
    damaged = not_whole(
        folder, (hashes.file for _, record in records for hashes in record.hashes + record.other_hashes)
    )
    files: list[SortedFile] = []
    covered: dict[bool, set[str]] = {True: set(), False: set()}  # by whether the intake is edited
    faulty: list[Intake] = []
    for intake, record in records:
        own_units, holds = [unit.id for unit in intake.units], _holds_for(record, feature, trusts_text)
        for listed, units in ((record.hashes, own_units), (record.other_hashes, record.other_units)):
            if holds and known_units.issuperset(units) and damaged.isdisjoint(hashes.file.name for hashes in listed):
                files += listed
                covered[intake.is_edited].update(units)
            else:
                faulty.append(intake)
    if any(intake.is_edited for intake in faulty):  # compacted rows depend on the files of all edited intakes
        covered[True].discard(COMPACTED)
    return RecordedHashes(files, covered[True] | covered[False], is_intact=not faulty)


def deleted_hashes(folder: Folder, intakes: list[Intake], column: str) -> list[SortedFile]:
    """Return the hashes of the deleted rows. Nothing can compute them again, so damage is an error."""
    files = [hashes for intake in intakes if intake.deduped for hashes in intake.deduped.deleted.get(column, ())]
    if damaged := not_whole(folder, (hashes.file for hashes in files)):
        raise DatasetError(
            f"{folder}/{min(damaged)} is missing or damaged, so --dedupe cannot keep the deleted rows out. "
            "Put it back from a copy, or give --dedupe '' to append without that check"
        )
    return files


def hashed_columns(intakes: list[Intake]) -> set[str]:
    """Return the columns for which these intakes have hashes of present rows."""
    return {intake.deduped.column for intake in intakes if intake.deduped and intake.deduped.column}


def without_hashes(intakes: list[Intake], columns: Collection[str]) -> list[Intake]:
    """Return the intakes without their hashes of these columns, which the next append then computes again."""
    return [
        replace(intake, deduped=intake.deduped.without_hashes())
        if intake.deduped and intake.deduped.column in columns
        else intake
        for intake in intakes
    ]


def after_compacting(
    folder: Folder, intakes: list[Intake], rewritten: Iterable[Fragment], features: str
) -> list[Intake]:
    """Return the intakes for a version in which the rows of these fragments have the unit `COMPACTED`."""
    units = {fragment.unit for fragment in rewritten}
    for column in hashed_columns(intakes):
        recorded = recorded_hashes(folder, intakes, column, features)
        if not (recorded.is_intact and units <= recorded.units):
            intakes = without_hashes(intakes, [column])
        elif COMPACTED not in recorded.units:
            position, record = next(
                (position, intake.deduped)
                for position, intake in enumerate(intakes)
                if intake.deduped and intake.deduped.column == column
            )
            record = replace(record, other_units=[*record.other_units, COMPACTED])
            intakes = [*intakes[:position], replace(intakes[position], deduped=record), *intakes[position + 1 :]]
    return intakes
