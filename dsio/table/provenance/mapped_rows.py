"""Records which rows each map of `dsio update` has processed.

The record is a number of named sets of rows. Nearly always a set is the first rows of each split, and
`TableMetadata.updated` stores their count. A set with gaps, which `--where` and failed rows leave, is stored in a file
beside the version's other records, and the version then requires `SCATTERED_ROWS`.

Appends, updates and compaction keep every row's number, so only a delete or a save in place changes the record.
"""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from msgspec.structs import replace

from dsio.storage import Folder
from dsio.table.files import read_record
from dsio.table.provenance.row_sets import RowSet
from dsio.table.records import MapHistory, MapRecord, StoredFile, TableMetadata

MappedRows: TypeAlias = dict[str, dict[str, RowSet]]  # by the set's name, and then by split
_Encoded: TypeAlias = dict[str, dict[str, bytes]]


def _scattered(folder: Folder, metadata: TableMetadata) -> _Encoded:
    if metadata.maps and metadata.maps.scattered:
        return read_record(folder, metadata.maps.scattered, _Encoded)
    return metadata.maps.unstored if metadata.maps else {}


def read(folder: Folder, metadata: TableMetadata) -> MappedRows:
    """Read which rows of each split each map has processed."""
    sets = {
        name: {split: RowSet([0, count]) for split, count in counts.items()}
        for name, counts in metadata.updated.items()
    }
    for name, encoded in _scattered(folder, metadata).items():
        sets[name] |= {split: RowSet.decode(data) for split, data in encoded.items()}
    return sets


def with_sets(metadata: TableMetadata, sets: MappedRows) -> TableMetadata:
    """Record these sets of processed rows in the metadata. Sets with gaps stay in memory until the commit."""
    updated = {name: {split: rows.leading for split, rows in splits.items()} for name, splits in sets.items()}
    unstored: _Encoded = {}
    for name, splits in sets.items():
        if with_gaps := {split: rows.encode() for split, rows in splits.items() if len(rows) > rows.leading}:
            unstored[name] = with_gaps
    maps = MapHistory(metadata.maps.commands, unstored=unstored) if metadata.maps else None
    return replace(metadata, updated=updated, maps=maps)


def after_deleting(folder: Folder, metadata: TableMetadata, deleted: Mapping[str, RowSet]) -> TableMetadata:
    """Remove the `deleted` rows from each map's set of processed rows, and renumber the rest."""
    if not any(deleted.values()):
        return metadata
    sets = {
        name: {split: rows.after_deleting(deleted.get(split, RowSet())) for split, rows in splits.items()}
        for name, splits in read(folder, metadata).items()
    }
    return with_sets(metadata, sets)


def after_saving_in_place(metadata: TableMetadata, loaded: TableMetadata, rows: Mapping[str, int]) -> TableMetadata:
    """Carry the map history of `loaded` over to a save in place, which may have reordered or dropped rows.

    Each row may then contain the results of any map, but no row is known to have been processed by it.
    """
    if not loaded.updated:
        return metadata
    records = dict(loaded.maps.commands) if loaded.maps else {}
    functions = {record.function for record in records.values()}
    for name in loaded.updated.keys() - records.keys() - functions:  # dsio 0.1 recorded no function for a set.
        records[name] = MapRecord(name, is_complete=False)
    updated = {name: dict[str, int]() for name in sorted(records)}
    updated |= {name: dict(rows) for name in sorted(record.function for record in records.values())}
    return replace(metadata, updated=updated, maps=MapHistory(dict(sorted(records.items()))))


def stored(
    folder: Folder, metadata: TableMetadata, base: TableMetadata | None, write: Callable[[_Encoded], StoredFile]
) -> TableMetadata:
    """Store the row sets that have gaps with `write`, unless `base` has the same. Return the metadata to commit."""
    if metadata.maps is None or (base and base.maps == metadata.maps):
        return metadata
    scattered = _scattered(folder, metadata)
    return replace(metadata, maps=MapHistory(metadata.maps.commands, write(scattered) if scattered else None))
