"""Records which rows `update --set` has changed, so that an assignment such as `x = x * 2` is not applied twice.

Only a command that reads what it sets needs a record. Any other gives the same result however often it runs. The
record uses the sets of rows in which a dataset tracks its maps: one set for the whole command, and one for each
assignment that reads a target, by which that assignment is recognized in another command.

The dataset also records, without rows, which assignments have used a column that an earlier one added. A
command such as `ratio = width / height, wide = ratio > 1` thus keeps its meaning once `ratio` exists.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from dsio.errors import OptionError
from dsio.filters.assignments import Assignment, AssignmentText, bind
from dsio.filters.names import is_within
from dsio.ops.edit.selection import FragmentRows
from dsio.schema import schema
from dsio.storage.checksums import digest
from dsio.table.provenance import mapped_rows
from dsio.table.provenance.row_sets import RowSet
from dsio.table.records import MapHistory, MapRecord, TableMetadata
from dsio.table.snapshot import Snapshot

_PREFIX = "set-"  # distinguishes these records from those of maps


def _key(*identity: object) -> str:
    return _PREFIX + digest(identity)


def _new_value_key(earlier: Assignment, later: Assignment) -> str:
    """Return the name of the record that `later` has used the new value of the target of `earlier`."""
    return _key("new value", earlier.as_data(), later.as_data())


class SetProgress:
    """Binds assignments to one version, and tracks which of its rows they have been applied to."""

    def __init__(self, base: Snapshot, texts: list[AssignmentText]) -> None:
        metadata = base.version.metadata
        self._sets = mapped_rows.read(base.folder, metadata)
        self._records = dict(metadata.maps.commands) if metadata.maps else {}
        features, self._targets = schema.loads(metadata.features), [text.target for text in texts]
        self.assignments = bind(texts, features, lambda earlier, later: _new_value_key(earlier, later) in self._records)
        self.command = _key("command", sorted(digest(assignment.as_data()) for assignment in self.assignments))
        self._tracked = {  # the target of each assignment that reads a target
            _key("assignment", assignment.as_data()): assignment.target
            for assignment in self.assignments
            if assignment.reads_any(self._targets) and not assignment.only_casts_target
        }

    def _rows(self, key: str, split: str) -> RowSet:
        return self._sets.get(key, {}).get(split, RowSet())

    def rows_to_set(self, chosen: list[FragmentRows]) -> tuple[list[FragmentRows], int]:
        """Return the chosen rows that this command has not set yet, and the number of the others."""
        left = list(map(self._not_done, chosen))
        skipped = sum(len(part.rows) for part in chosen) - sum(len(part.rows) for part in left)
        return [part for part in left if part.rows], skipped

    def _not_done(self, part: FragmentRows) -> FragmentRows:
        """Leave out the rows that are done. Raise if another command has applied a part of this one to the rest."""

        def rows_of(key: str) -> RowSet:
            return self._rows(key, part.split).window(part.first, part.fragment.rows)

        left = part.rows - rows_of(self.command)
        for target in (target for key, target in self._tracked.items() if left & rows_of(key)):
            raise OptionError(
                f"the assignment to {target!r} reads a column that the command sets, and some rows have had it "
                "already, in another command or before a save in place. To apply it to them again as they are now, "
                "give --overwrite. To set only other rows, give --where"
            )
        return part._replace(rows=left)

    def recorded(self, metadata: TableMetadata, done: Mapping[str, RowSet]) -> TableMetadata:
        """Return the metadata with a record that the command has set these rows of each split."""
        sets, records = {key: dict(splits) for key, splits in self._sets.items()}, dict(self._records)
        # A value that is computed from other columns replaces any earlier result, so `x = x * 2` may follow again.
        reset = {assignment.target for assignment in self.assignments if not assignment.reads_any(self._targets)}
        for key, record in records.items():
            if key.startswith(_PREFIX) and any(is_within(name, target) for name in record.wrote for target in reset):
                sets[key] = {split: rows - done.get(split, RowSet()) for split, rows in sets.get(key, {}).items()}
        applied = {key: MapRecord(key, wrote=[target]) for key, target in self._tracked.items()}
        if applied:
            applied[self.command] = MapRecord(min(applied), wrote=sorted(self._tracked.values()))
        for key in applied:
            sets.setdefault(key, {}).update({split: self._rows(key, split) | rows for split, rows in done.items()})
        new_values = [_new_value_key(earlier, later) for earlier in self.assignments for later in earlier.readers]
        records |= applied | {key: MapRecord(key) for key in new_values}
        if (sets, records) == (self._sets, self._records):
            return metadata
        return mapped_rows.with_sets(replace(metadata, maps=MapHistory(records)), sets)
