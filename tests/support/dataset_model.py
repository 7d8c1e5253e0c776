"""What a dataset should hold after each command, as a few lists. tests/table/test_lifecycle.py compares the two."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple


class Row(NamedTuple):
    """A sample of a source file. Rows with one `picture` are duplicates."""

    number: int
    picture: int
    is_wanted: bool = True  # by the recipe's filter

    @property
    def key(self):
        return f"row{self.number:04d}x"

    @property
    def speaker(self):
        return self.number % 5


class Refused(Exception):
    """The command should be refused, with a message that matches this one."""


@dataclass(frozen=True)
class Intake:
    """What one job took in: the rows of each file by its name, and those of them that were stored."""

    root: Path
    files: dict
    rows: tuple

    @property
    def has_duplicates(self):
        return len(self.rows) < sum(row.is_wanted for rows in self.files.values() for row in rows)


@dataclass(frozen=True)
class Model:
    """A version: the rows that the last edit left, and after them what was taken in since."""

    ingests: tuple = ()
    edited_rows: tuple = ()
    edited: tuple = ()  # the intakes from before the last edit
    has_edits: bool = False  # that an overwrite would undo; a compaction is none
    deleted: frozenset = frozenset()
    doubled: frozenset = frozenset()  # the rows that have `twice`, from a map
    notes: frozenset = frozenset()  # those whose `note` a table has set
    marked: frozenset = frozenset()  # those whose `__url__`, which lies in the shards, a table has changed

    @property
    def rows(self):
        return [*self.edited_rows, *(row for ingest in self.ingests for row in ingest.rows)]

    @property
    def named_rows(self):
        """The rows that the version has, and those that its lists of duplicates may name."""
        taken_in = {row for ingest in self.edited + self.ingests for rows in ingest.files.values() for row in rows}
        return {*self.rows, *(row for row in taken_in - self.deleted if row.is_wanted)}

    def after_edit(self, without=(), **changes):
        rows = tuple(row for row in self.rows if row not in without)
        return replace(self, ingests=(), edited_rows=rows, edited=self.edited + self.ingests, **changes)

    def after_delete(self, row):
        return self.after_edit(without=[row], deleted=self.deleted | {row}, has_edits=True)

    def new_files(self, root, files):
        """Return the files that no intake has. No content is written twice, so the same rows mean the same file."""
        ingests = self.edited + self.ingests
        by_path = {(ingest.root, name): rows for ingest in ingests for name, rows in ingest.files.items()}
        if any(by_path.get((root, name), rows) != rows for name, rows in files.items()):
            raise Refused("--if-changed")
        elsewhere = {name: rows for name, rows in files.items() if (root, name) not in by_path}
        known_names = {name for _, name in by_path}
        are_copies = [rows in by_path.values() for name, rows in elsewhere.items() if name in known_names]
        if not all(are_copies) and 4 * sum(are_copies) >= len(are_copies):  # a quarter proves the folder to be a copy
            raise Refused("--if-changed")
        return {name: rows for name, rows in sorted(files.items()) if rows not in by_path.values()}

    def ingest_of(self, root, files):
        """Return what an append takes in: the new files, without unwanted rows and known or deleted pictures."""
        files, rows = self.new_files(root, files), []
        seen = {row.picture for row in (*self.rows, *self.deleted)}
        for row in (row for of_file in files.values() for row in of_file):
            if row.is_wanted and row.picture not in seen:
                seen.add(row.picture)
                rows.append(row)
        return Intake(root, files, tuple(rows))


def after_convert(model, mode, root, files, is_forced=False):
    """Return the next version, or raise `Refused`. `is_forced` stands for --discard-edits and --max-removed 100%."""
    if model and mode == "overwrite" and model.has_edits and not is_forced:
        raise Refused("--discard-edits")
    if model is None or mode == "overwrite":
        return Model((Model().ingest_of(root, files),))
    if mode == "append" or any(ingest.root == root for ingest in model.edited):
        added = model.ingest_of(root, files)
        return replace(model, ingests=(*model.ingests, added)) if added.files else model
    position = next((position for position, ingest in enumerate(model.ingests) if ingest.root == root), None)
    if position is None:
        raise Refused("another job")
    before, own, later = model.ingests[:position], model.ingests[position], model.ingests[position + 1 :]
    again = replace(model, ingests=before + later).ingest_of(root, files)
    if again.files == own.files:
        return model
    has_lost_files = own.files.keys() - files.keys()
    may_lose_last_copies = set(own.rows) - set(again.rows) and any(ingest.has_duplicates for ingest in later)
    if (has_lost_files or may_lose_last_copies) and not is_forced:
        raise Refused("--max-removed")
    return replace(model, ingests=(*before, again, *later))
