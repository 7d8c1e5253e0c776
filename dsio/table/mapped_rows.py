"""The record of which rows have had each map of an update.

The record is a number of named sets of rows. Nearly always a set is the first rows of each split, and
`Shape.updated` holds their count. A set with gaps, which `--where` and failed rows leave, lies in a file beside the
version's other records, and the version then requires `SCATTERED_ROWS`.

Appends, updates and compaction keep every row's number, so only a delete or a save in place changes the record.
"""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from msgspec.structs import replace

from dsio.storage import Folder
from dsio.table.files import read_record
from dsio.table.records import MapHistory, MapRecord, Shape, StoredFile
from dsio.table.row_sets import RowSet

MappedRows: TypeAlias = dict[str, dict[str, RowSet]]  # by the set's name, and then by split
_Encoded: TypeAlias = dict[str, dict[str, bytes]]


def _scattered(folder: Folder, shape: Shape) -> _Encoded:
    if shape.maps and shape.maps.scattered:
        return read_record(folder, shape.maps.scattered, _Encoded)
    return shape.maps.unstored if shape.maps else {}


def read(folder: Folder, shape: Shape) -> MappedRows:
    """Return all sets of rows that a version records."""
    sets = {
        name: {split: RowSet([0, count]) for split, count in counts.items()} for name, counts in shape.updated.items()
    }
    for name, encoded in _scattered(folder, shape).items():
        sets[name] |= {split: RowSet.decode(data) for split, data in encoded.items()}
    return sets


def with_sets(shape: Shape, sets: MappedRows) -> Shape:
    """Return the shape with these sets in place of its own. The commit writes those that need a file."""
    updated = {name: {split: rows.leading for split, rows in splits.items()} for name, splits in sets.items()}
    unstored: _Encoded = {}
    for name, splits in sets.items():
        if with_gaps := {split: rows.encode() for split, rows in splits.items() if len(rows) > rows.leading}:
            unstored[name] = with_gaps
    maps = MapHistory(shape.maps.commands, unstored=unstored) if shape.maps else None
    return replace(shape, updated=updated, maps=maps)


def after_deleting(folder: Folder, shape: Shape, deleted: Mapping[str, RowSet]) -> Shape:
    """Return the shape for a version that lacks these rows of each split."""
    if not any(deleted.values()):
        return shape
    sets = {
        name: {split: rows.after_deleting(deleted.get(split, RowSet())) for split, rows in splits.items()}
        for name, splits in read(folder, shape).items()
    }
    return with_sets(shape, sets)


def after_saving_in_place(shape: Shape, loaded: Shape, rows: Mapping[str, int]) -> Shape:
    """Return `shape` with the record of the version whose rows were loaded and then saved in any order and number.

    Each row may now hold the results of any map, and none is known to have had it.
    """
    if not loaded.updated:
        return shape
    records = dict(loaded.maps.commands) if loaded.maps else {}
    functions = {record.function for record in records.values()}
    for name in loaded.updated.keys() - records.keys() - functions:  # dsio 0.1 did not say what a set stands for
        records[name] = MapRecord(name, is_complete=False)
    updated = {name: dict[str, int]() for name in sorted(records)}
    updated |= {name: dict(rows) for name in sorted(record.function for record in records.values())}
    return replace(shape, updated=updated, maps=MapHistory(dict(sorted(records.items()))))


def stored(folder: Folder, shape: Shape, base: Shape | None, write: Callable[[_Encoded], StoredFile]) -> Shape:
    """Return the shape as a commit holds it: it shares the file of `base`, or has one that `write` has stored."""
    if shape.maps is None or (base and base.maps == shape.maps):
        return shape
    scattered = _scattered(folder, shape)
    return replace(shape, maps=MapHistory(shape.maps.commands, write(scattered) if scattered else None))
