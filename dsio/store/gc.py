"""Removing what killed and superseded jobs left."""

import time
from dataclasses import dataclass

from dsio.storage import FileInfo, Folder
from dsio.storage.parallel import in_threads
from dsio.store import commits, hf_files, layout
from dsio.store.files import hash_file, used_files


@dataclass(frozen=True)
class GcReport:
    removed: list[str]
    bytes: int
    aborted_uploads: list[str]
    too_recent: int  # left, because a running job may need them
    dry_run: bool


def delete(folder: Folder, names: list[str]) -> None:
    """Receipts go first, so that none names a shard that is gone."""
    for are_records in (True, False):
        chosen = (folder / name for name in names if name.startswith(layout.STATE) == are_records)
        list(in_threads(folder.storage.delete, chosen))


def collect(folder: Folder, older_than: float, dry_run: bool) -> GcReport:
    files = folder.files()  # before the commit is read, so that a commit made meanwhile protects its files
    commit = commits.latest(folder)
    if commit is None and not commits.is_claimed(folder):
        raise commits.no_dataset(folder)
    used = used_files(folder, commit.contents) if commit else {}
    superseded = {*commit.superseded, *commit.kept_old} if commit else set()

    def is_ours(name: str, info: FileInfo) -> bool:
        if layout.is_media(name):  # another tool may name its files by a hash too
            return hash_file(folder.storage, info.url, info.size) == layout.media_checksum(name)
        return bool(layout.job_of(name)) or layout.is_unfinished(name)

    def is_old(info: FileInfo) -> bool:
        return not older_than or time.time() - info.modified >= older_than

    unused = [name for name, info in files.items() if name not in used and (name in superseded or is_ours(name, info))]
    removed = sorted(name for name in unused if name in superseded or is_old(files[name]))
    uploads = [
        (info, upload_id)
        for info, upload_id in folder.storage.unfinished_uploads(folder.url)
        if layout.job_of(name := folder.name_of(info.url)) or layout.is_media(name)
    ]
    abandoned = [(info.url, upload_id) for info, upload_id in uploads if is_old(info)]
    if not dry_run:
        if commit:
            hf_files.publish(folder, commit, files)
        delete(folder, removed)
        for url, upload_id in abandoned:
            folder.storage.abort_upload(url, upload_id)
    return GcReport(
        removed=removed,
        bytes=sum(max(0, files[name].size) for name in removed),
        aborted_uploads=[folder.name_of(url) for url, _ in abandoned],
        too_recent=len(unused) - len(removed) + len(uploads) - len(abandoned),
        dry_run=dry_run,
    )
