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
from dsio.table.files import damaged_files
from dsio.table.records import DedupeRecord, Fragment, IngestRecord, SortedFile

COMPACTED = ""  # the unit of a fragment that a compaction wrote, whose rows may come from several units


class RecordedHashes(NamedTuple):
    """The files that can be trusted, and the units whose rows are all in them."""

    files: list[SortedFile]
    units: set[str]
    is_intact: bool  # no file on record is damaged or out of date


def _holds_for(record: DedupeRecord, feature: Feature, trusts_text: bool) -> bool:
    """Return whether the record's rows would get the same hashes in a column of this type."""
    if not record.features:
        return hashing.hashes_hold_for_any_history(feature, trusts_text)
    return hashing.keeps_hashes(schema.loads(record.features)[record.column], feature)


def recorded_hashes(
    folder: Folder, ingests: list[IngestRecord], column: str, features: str, trusts_text: bool = False
) -> RecordedHashes:
    """Return the hashes that these intakes have for a column, as far as they hold for its type in `features`.

    With `trusts_text`, a text column that version 0.1 hashed is taken to have been text then too.
    """
    feature = hashing.type_at(schema.loads(features), column)
    known_units = {COMPACTED, *(unit.id for ingest in ingests for unit in ingest.units)}
    records = [(ingest, ingest.deduped) for ingest in ingests if ingest.deduped and ingest.deduped.column == column]
    damaged = damaged_files(
        folder, (hashes.file for _, record in records for hashes in record.hashes + record.other_hashes)
    )
    files: list[SortedFile] = []
    covered: dict[bool, set[str]] = {True: set(), False: set()}  # by whether the intake is edited
    faulty: list[IngestRecord] = []
    for ingest, record in records:
        own_units, holds = [unit.id for unit in ingest.units], _holds_for(record, feature, trusts_text)
        for listed, units in ((record.hashes, own_units), (record.other_hashes, record.other_units)):
            if holds and known_units.issuperset(units) and damaged.isdisjoint(hashes.file.name for hashes in listed):
                files += listed
                covered[ingest.is_edited].update(units)
            else:
                faulty.append(ingest)
    if any(ingest.is_edited for ingest in faulty):  # compacted rows depend on the files of all edited intakes
        covered[True].discard(COMPACTED)
    return RecordedHashes(files, covered[True] | covered[False], is_intact=not faulty)


def deleted_hashes(folder: Folder, ingests: list[IngestRecord], column: str) -> list[SortedFile]:
    """Return the hashes of the deleted rows. Nothing can compute them again, so damage is an error."""
    files = [hashes for ingest in ingests if ingest.deduped for hashes in ingest.deduped.deleted.get(column, ())]
    if damaged := damaged_files(folder, (hashes.file for hashes in files)):
        raise DatasetError(
            f"{folder}/{min(damaged)} is missing or damaged, so --dedupe cannot keep the deleted rows out. "
            "Put it back from a copy, or give --dedupe '' to append without that check"
        )
    return files


def hashed_columns(ingests: list[IngestRecord]) -> set[str]:
    """Return the columns for which these intakes have hashes of present rows."""
    return {ingest.deduped.column for ingest in ingests if ingest.deduped and ingest.deduped.column}


def without_hashes(ingests: list[IngestRecord], columns: Collection[str]) -> list[IngestRecord]:
    """Return the intakes without their hashes of these columns, which the next append then computes again."""
    return [
        replace(ingest, deduped=ingest.deduped.without_hashes())
        if ingest.deduped and ingest.deduped.column in columns
        else ingest
        for ingest in ingests
    ]


def after_compacting(
    folder: Folder, ingests: list[IngestRecord], rewritten: Iterable[Fragment], features: str
) -> list[IngestRecord]:
    """Return the intakes for a version in which the rows of these fragments have the unit `COMPACTED`."""
    units = {fragment.unit for fragment in rewritten}
    for column in hashed_columns(ingests):
        recorded = recorded_hashes(folder, ingests, column, features)
        if not (recorded.is_intact and units <= recorded.units):
            ingests = without_hashes(ingests, [column])
        elif COMPACTED not in recorded.units:
            position, record = next(
                (position, ingest.deduped)
                for position, ingest in enumerate(ingests)
                if ingest.deduped and ingest.deduped.column == column
            )
            record = replace(record, other_units=[*record.other_units, COMPACTED])
            ingests = [*ingests[:position], replace(ingests[position], deduped=record), *ingests[position + 1 :]]
    return ingests
