"""Removing what killed runs, superseded versions and deleted tags left."""

import time
from dataclasses import dataclass, field

from dsio.errors import AccessDeniedError
from dsio.storage import FileInfo, Folder
from dsio.storage.checksums import hash_file
from dsio.table import hf_files, layout, removal, versions
from dsio.table.snapshot import Snapshot

_LEAST_CLAIM_SECONDS = 3600  # whatever `older_than` says: a writer is seconds from its commit once it has claimed


@dataclass(frozen=True)
class GcReport:
    """What `gc` removed, or in a dry run would."""

    removed: list[str]
    bytes: int
    aborted_uploads: list[str]
    too_recent: int  # left, because a running job may need them
    dry_run: bool
    warnings: list[str] = field(default_factory=list)


def _is_older(info: FileInfo, seconds: float) -> bool:
    return not seconds or time.time() - info.modified >= seconds


def _is_ours(folder: Folder, name: str, info: FileInfo) -> bool:
    if layout.is_media(name):  # another tool may name its files by a hash too
        return hash_file(folder.storage, info.url, info.size) == layout.media_checksum(name)
    return bool(layout.run_of(name)) or layout.is_unfinished(name) or name.startswith(f"{layout.REMOVALS}/")


def _history(newest: Snapshot | None, files: dict[str, FileInfo]) -> tuple[set[str], set[str]]:
    """The records of the earlier versions that can still be read, and the files that any commit superseded."""
    if newest is None:
        return set(), set()
    folder, whole_since = newest.folder, newest.version.whole_since
    with_lists = {layout.version_of(name) or 0 for name in files if name.startswith(layout.SUPERSEDED)}
    earlier = sorted(number for number in {*range(whole_since, newest.number), *with_lists} if number < newest.number)
    records: set[str] = set()
    superseded = set(newest.superseded())
    for snapshot in filter(None, folder.overlapped(lambda number: versions.read(folder, number), earlier)):
        superseded.update(snapshot.superseded())
        if snapshot.number >= whole_since:
            records.update(file.name for file in snapshot.records())
    return records, superseded


def collect(folder: Folder, older_than: float, dry_run: bool) -> GcReport:
    """Files that no commit has used go only once they are `older_than` these seconds."""
    files = folder.files()  # before the version is read, so that a commit made meanwhile protects its files
    newest = versions.newest(folder)
    if newest is None and not versions.is_claimed(folder):
        raise versions.no_dataset(folder)
    used = removal.in_use(folder)
    records, superseded = _history(newest, files)
    number, ended_runs = (newest.number, newest.version.ended_runs) if newest else (0, [])

    certain, uncommitted, too_recent = [], [], 0
    for name, info in files.items():
        moved = layout.original_name(layout.KEPT, name) or layout.original_name(layout.ASIDE, name)
        version = layout.version_of(name)
        if name in records or name in used.by_newest or name in used.by_tags or (moved and moved in used):
            continue
        if moved or name in superseded or (version and version <= number):
            certain.append(name)
        elif version or _is_ours(folder, name, info):
            is_claim = version or name.startswith(layout.REMOVALS)
            wait = max(older_than, _LEAST_CLAIM_SECONDS) if is_claim else older_than
            if layout.run_of(name) in ended_runs or _is_older(info, wait):
                uncommitted.append(name)
            else:
                too_recent += 1

    if not dry_run:
        if newest:
            versions.mend(newest)
            hf_files.publish(newest)
        _remove(folder, certain, uncommitted, [name for name in files if name in used.by_tags])
        if newest and not newest.is_settled:
            versions.mark_settled(newest)
    aborted, recent_uploads, warnings = _abort_uploads(folder, older_than, dry_run)
    removed = sorted(certain + uncommitted)
    return GcReport(
        removed=removed,
        bytes=sum(max(0, files[name].size) for name in removed),
        aborted_uploads=aborted,
        too_recent=too_recent + recent_uploads,
        dry_run=dry_run,
        warnings=warnings,
    )


def _abort_uploads(folder: Folder, older_than: float, dry_run: bool) -> tuple[list[str], int, list[str]]:
    """The names of the abandoned uploads, how many are too recent to tell, and warnings."""
    aborted, too_recent = [], 0
    try:
        for info, upload_id in folder.storage.unfinished_uploads(folder.url):
            name = folder.name_of(info.url)
            if not (layout.run_of(name) or layout.is_media(name)):
                continue
            if not _is_older(info, older_than):
                too_recent += 1
                continue
            if not dry_run:
                folder.storage.abort_upload(info.url, upload_id)
            aborted.append(name)
    except AccessDeniedError:
        warning = (
            "any uploads that killed jobs left are still there: removing them needs s3:ListBucketMultipartUploads and "
            "s3:AbortMultipartUpload, or a lifecycle rule on the bucket"
        )
        return aborted, too_recent, [warning]
    return aborted, too_recent, []


def _remove(folder: Folder, certain: list[str], uncommitted: list[str], tagged: list[str]) -> None:
    """`tagged` files are only put where they belong. The lists of superseded files go last, in case this is killed."""
    lists = [name for name in certain if name.startswith(layout.SUPERSEDED)]
    others = [name for name in certain if not name.startswith((layout.SUPERSEDED, layout.ASIDE))]
    folder.delete_all(name for name in uncommitted if layout.version_of(name))  # claims that have lapsed
    removal.remove(folder, superseded=others + tagged, uncommitted=uncommitted)
    removal.sort_aside(folder)
    folder.delete_all(lists)
    for run in {layout.run_of(name) for name in uncommitted if name.startswith(layout.RUNS)}:
        folder.remove_if_empty(f"{layout.RUNS}/{run}")
