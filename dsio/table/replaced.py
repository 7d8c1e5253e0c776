"""The files that an update or a compaction has replaced, which stay for a day.

Each such commit leaves a list of them under `.dsio/replaced/`. While the list is young, nothing removes a file that it
names, so running readers go on and the version before can be restored. A delete ends all earlier lists, since their
files may hold the deleted rows.
"""

import time
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from dsio.storage import Folder
from dsio.table import layout
from dsio.table.files import write_record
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
    """Return the names of the lists that still keep their files, and of those that have expired."""
    young: list[str] = []
    expired: list[str] = []
    for name, info in folder.files(layout.REPLACED).items():
        if number := layout.replaced_by(name):
            is_young = seconds > 0 and time.time() - info.modified < seconds
            (young if is_young and number > newest.last_delete else expired).append(name)
    return young, expired


def files_in(folder: Folder, list_names: Iterable[str]) -> set[str]:
    """Return the names of the files in these lists. A list that is gone or damaged keeps nothing."""
    names: set[str] = set()
    for data in folder.overlapped(folder.read_if_present, list_names):
        with suppress(ValueError):
            names.update(msgspec.json.decode(data or b"", type=list[str]))
    return set(filter(layout.is_stored_file, names))
