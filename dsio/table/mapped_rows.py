"""The record of which rows have had each map of an update.

The record is a number of named sets of rows. Nearly always a set is the first rows of each split, and
`Shape.updated` holds their count. A set with gaps, which `--where` and failed rows leave, lies in a file beside the
version's other records, and the version then requires `SCATTERED_ROWS`.

Appends, updates and compaction keep every row's number, so only the removal of rows has to change the record.
"""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from msgspec.structs import replace

from dsio.storage import Folder
from dsio.table.files import read_record
from dsio.table.records import MapHistory, Shape, StoredFile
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


def stored(folder: Folder, shape: Shape, base: Shape | None, write: Callable[[_Encoded], StoredFile]) -> Shape:
    """Return the shape as a commit holds it: it shares the file of `base`, or has one that `write` has stored."""
    if shape.maps is None or (base and base.maps == shape.maps):
        return shape
    scattered = _scattered(folder, shape)
    return replace(shape, maps=MapHistory(shape.maps.commands, write(scattered) if scattered else None))
