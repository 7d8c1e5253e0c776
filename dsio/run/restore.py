"""Making a kept version the newest again, as a new commit."""

import msgspec

from dsio.errors import DatasetError, MissingFileError
from dsio.features import schema
from dsio.run.checkpoints import Checkpoints
from dsio.storage import Folder
from dsio.storage.checksums import digest
from dsio.table import files, history, layout, settling, tags, versions
from dsio.table.records import Fragment, Operation
from dsio.table.snapshot import Snapshot
from dsio.table.transaction import CommitCleanup, CommitConflict, Transaction
from dsio.table.writer import FragmentWriter, WriteTarget

_COMMIT_ATTEMPTS = 30


def _live_shards(snapshot: Snapshot | None) -> set[str]:
    try:
        splits = snapshot.version.splits if snapshot else {}
        return {it.shard.name for split in splits for it in snapshot.fragments(split)} if snapshot else set()
    except DatasetError:
        return set()


def _copy(target: WriteTarget, fragment: Fragment) -> Fragment:
    """Under a new name: a writer that is still cleaning up may yet remove the old one."""
    folder, shard = target.folder, fragment.shard
    name = layout.with_attempt(shard.name, target.new_attempt())
    for place in layout.places(shard.name):
        try:
            folder.storage.copy(folder / place, folder / name)
        except MissingFileError:
            continue
        return msgspec.structs.replace(fragment, shard=msgspec.structs.replace(shard, name=name))
    raise files.gone(folder, shard.name)


def restore(folder: Folder, version: int | str) -> history.VersionInfo:
    """Shards that the newest version no longer has are copied back inside the store; on a disk they are linked."""
    checkpoints = Checkpoints(folder, digest("restore"), "restore")
    for _ in range(_COMMIT_ATTEMPTS):
        head, wanted = settling.settled_head(folder), history.find(folder, version)
        if wanted.number == head.number:
            return history.describe(wanted, tags.read_all(folder))
        metadata, live = wanted.version.metadata, _live_shards(head.snapshot)
        target = WriteTarget(folder, metadata.format, metadata.is_dict, 0, checkpoints.run, metadata.sidecar_columns)
        versions.claim(folder)
        checkpoints.start()

        def revived(fragment: Fragment, target: WriteTarget = target, live: set[str] = live) -> Fragment:
            return fragment if fragment.shard.name in live else _copy(target, fragment)

        transaction = Transaction(folder, head)
        transaction.clear()
        for name, split in wanted.version.splits.items():
            if split.rows:
                transaction.replace(name, list(folder.overlapped(revived, wanted.fragments(name), 32)))
            else:
                transaction.replace(
                    name, [FragmentWriter(target, name, 0).write_empty(schema.loads(metadata.features))]
                )
        transaction.replace_ingests(wanted.ingests())
        runs = [checkpoints.run, *checkpoints.earlier_runs(only_related=False)]
        operation = Operation("restore", options={"version": wanted.number})
        made = transaction.commit(metadata, operation, CommitCleanup(runs), wanted.version.sole_job)
        if not isinstance(made, CommitConflict):
            return history.describe(made, {})
        if made.files and versions.head(folder).number == head.number:
            settling.end_runs(folder, runs, may_have_leftovers=True)
            raise DatasetError(
                f"version {wanted.number} cannot be restored: {folder}/{min(made.files)} is missing or cut"
            )
    raise DatasetError(f"other writers keep changing {folder}; run the same command again")
