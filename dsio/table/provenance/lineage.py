"""Finds the versions from which a dataset's current rows descend."""

from collections.abc import Iterator

from dsio.storage import Folder
from dsio.table import versions
from dsio.table.records import Version

_EDITS = ("update", "delete")
_ROW_CHANGING_OPTIONS = ("filters", "map", "steps")


def is_save_in_place(version: Version) -> bool:
    """Return whether this version saved a loaded dataset to its own path. Other overwrites have a `sole_job`."""
    return version.operation.name == "overwrite" and not version.sole_job


def lineage(folder: Folder, number: int) -> Iterator[Version]:
    """Yield version `number` and its ancestors, newest first, back to the last full conversion or overwrite.

    A restore is replaced by the version that it brought back. Commits that cannot be read are left out.
    """
    wanted = number
    for snapshot in folder.map_requests(lambda earlier: versions.read(folder, earlier), range(number, 0, -1)):
        if snapshot is None or snapshot.number > wanted:
            continue
        version = snapshot.version
        if version.operation.name == "restore":
            wanted = int(version.operation.options["version"])
            continue
        yield version
        if version.sole_job:
            return


def edits_in(folder: Folder, number: int) -> list[str]:
    """Describe the updates, deletes and row-changing saves since the last full conversion, newest first."""
    edits = []
    later: Version | None = None
    for version in lineage(folder, number):
        if later and is_save_in_place(later):
            has_steps = any(name in later.operation.options for name in _ROW_CHANGING_OPTIONS)
            if has_steps or later.rows < version.rows:
                edits.append(f"the save in place of version {later.number}")
        if version.operation.name in _EDITS:
            edits.append(f"the {version.operation.name} of version {version.number}")
        later = version
    return edits
