"""What follows a commit: Hugging Face's files, and removing what it made needless.

Every step can be done twice. A writer that finds the newest version unsettled does all of it before its own work.
"""

from collections.abc import Collection
from contextlib import suppress

import msgspec

from dsio.errors import DatasetError
from dsio.storage import Folder
from dsio.table import gc, hf_files, layout, removal, replaced, versions
from dsio.table.records import MediaLinks
from dsio.table.snapshot import Snapshot


def _media_in(folder: Folder, links_files: list[str]) -> set[str]:
    """Return the copied media that these lists name. No run owns such a file, so only the lists tell who wrote it."""
    names: set[str] = set()
    for data in folder.overlapped(folder.read_if_present, links_files):
        with suppress(ValueError):
            names.update(file.name for file in msgspec.json.decode(data or b"", type=MediaLinks).media)
    return set(filter(layout.is_media, names))


def end_runs(folder: Folder, runs: Collection[str], may_have_leftovers: bool, committed: Collection[str] = ()) -> None:
    """Remove the checkpoints of these runs, and their files that no version uses."""
    if may_have_leftovers and runs:  # finding them takes a listing of the whole dataset
        own = [name for name in folder.files() if layout.run_of(name) in runs and name not in committed]
        media = _media_in(folder, [name for name in own if name.startswith(layout.LINKS)]).difference(committed)
        with suppress(DatasetError):  # a damaged record hides what is needed, so they wait for gc
            removal.remove(folder, uncommitted=[*media, *(name for name in own if not name.startswith(layout.RUNS))])
    for run in runs:
        folder.delete_all(folder.files(f"{layout.RUNS}/{run}"))
        folder.remove_if_empty(f"{layout.RUNS}/{run}")


def _remove_superseded(snapshot: Snapshot) -> None:
    if snapshot.version.keeps_replaced:
        removal.set_kept(snapshot.folder, filter(layout.is_shard, replaced.record(snapshot)))
        names = set()
    else:
        names = set(snapshot.superseded()) - set(snapshot.left_for_readers())
    try:
        removal.remove(snapshot.folder, superseded=names)
    except DatasetError:
        removal.set_aside(snapshot.folder, filter(layout.is_shard, names))
    if snapshot.version.superseded and not snapshot.version.keeps_old:
        snapshot.folder.delete_all([snapshot.version.superseded.name])


def _remove_expired(snapshot: Snapshot) -> None:
    """Remove the files that earlier commits have replaced, once their day is over."""
    folder = snapshot.folder
    if expired := replaced.lists(folder, snapshot.version)[1]:
        with suppress(DatasetError):  # a damaged record hides what is needed, so they wait for gc
            removal.remove(folder, superseded=replaced.files_in(folder, expired))
            folder.delete_all(expired)


def settle(
    snapshot: Snapshot,
    appended: hf_files.Appended | None = None,
    may_have_leftovers: bool = True,
    new_files: Collection[str] = (),
) -> None:
    """The writer of the version can tell what it changed, which spares listing and reading the rest."""
    folder = snapshot.folder
    with suppress(DatasetError):
        removal.sort_aside(folder)
    hf_files.publish(snapshot, appended)
    _remove_superseded(snapshot)
    end_runs(folder, snapshot.version.ended_runs, may_have_leftovers, new_files)
    _remove_expired(snapshot)
    if snapshot.version.last_delete == snapshot.number:
        gc.finish_delete(snapshot)
    versions.mark_settled(snapshot)


def settled_head(folder: Folder) -> versions.Head:
    """Where a writer starts from."""
    head = versions.head(folder)
    if head.snapshot:
        versions.mend(head.snapshot)
        if not head.snapshot.is_settled and head.snapshot.format_version > 1:
            with suppress(DatasetError):  # a damaged manifest: this writer may be about to replace it
                settle(head.snapshot)
    return head
