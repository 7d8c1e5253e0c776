"""Keeps the files that an update or a compaction has replaced for one day.

Each such commit leaves a list of the files under `.dsio/replaced/`. Until the list expires, none of them is removed, so
running readers can continue and the previous version can be restored. A delete expires all earlier lists, since their
files may contain the deleted rows.
"""

import time
from collections.abc import Iterable
from itertools import chain

from dsio.storage import Folder
from dsio.table import layout
from dsio.table.files import readable_records, write_record
from dsio.table.records import Version
from dsio.table.snapshot import Snapshot

KEPT_SECONDS = 24 * 3600


def record(snapshot: Snapshot) -> set[str]:
    """Store the list of the files that this version's commit has replaced, and return their names."""
    names = set(snapshot.superseded()) - {file.name for file in snapshot.records()}
    if names:
        write_record(snapshot.folder, layout.replaced_list_name(snapshot.number), sorted(names))
    return names


def lists(folder: Folder, newest: Version, seconds: float = KEPT_SECONDS) -> tuple[list[str], list[str]]:
    """Return the active and the expired lists of replaced files. A list expires after `seconds` or a delete."""
    active: list[str] = []
    expired: list[str] = []
    for name, info in folder.files(layout.REPLACED).items():
        if number := layout.replaced_by(name):
            is_recent = seconds > 0 and time.time() - info.modified < seconds
            (active if is_recent and number > newest.last_delete else expired).append(name)
    return active, expired


def files_in(folder: Folder, list_names: Iterable[str]) -> set[str]:
    """Read these JSON lists of file names, and return dsio's files in them. Skip missing or damaged lists."""
    names = chain.from_iterable(readable_records(folder, list_names, list[str]))
    return set(filter(layout.is_stored_file, names))
