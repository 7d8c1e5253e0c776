"""Functions on a stored dataset: loading it, its versions, maintenance, and its description."""

import os
from collections import Counter
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import msgspec

from dsio.api.dataset import Dataset, DatasetDict
from dsio.api.display import progress_for
from dsio.errors import OptionError
from dsio.features.decode import MediaAccess
from dsio.features.schema import Features
from dsio.run import restore as restoring
from dsio.run.report import sample_counts, split_sizes, storage_notes
from dsio.sizes import parse_seconds
from dsio.storage import Folder, Storage
from dsio.table import history, tags
from dsio.table import verify as verifying
from dsio.table.gc import GcReport, collect
from dsio.table.history import VersionInfo
from dsio.table.opening import OpenedDataset, open_dataset
from dsio.table.recipes import recipe_of
from dsio.table.records import Version
from dsio.table.scan import StoredShards

Path = str | os.PathLike[str]
Settings = Mapping[str, Any] | None


def load_from_disk(
    path: Path,
    *,
    version: int | str | None = None,
    decode: bool = True,
    storage_options: Settings = None,
    source_options: Settings = None,
) -> Any:
    """The `Dataset` or `DatasetDict` that dsio or Hugging Face saved. Rows are read when they are asked for.

    `version` is a number or a tag; by default the newest. `decode=False` gives media as `{"bytes", "path"}`.
    `source_options` reach referenced files in another store.
    """
    folder = Folder.at(path, storage_options)
    opened = open_dataset(folder, version)
    media = MediaAccess(Storage(source_options) if source_options else folder.storage, folder, decode)
    splits = DatasetDict({name: Dataset(split, media) for name, split in opened.splits.items()})
    return splits if opened.is_dict else next(iter(splits.values()))


def versions(path: Path, *, storage_options: Settings = None) -> list[VersionInfo]:
    """Oldest first, each with its `number`, `created`, `operation`, `rows`, `tags`, and whether it is `available`."""
    return history.list_versions(Folder.at(path, storage_options))


def tag(path: Path, name: str, delete: bool = False, *, storage_options: Settings = None) -> VersionInfo | None:
    """Keep the newest version's files until the tag is deleted. Returns that version, or None with `delete`."""
    folder = Folder.at(path, storage_options)
    if not delete:
        return history.add_tag(folder, name)
    history.delete_tag(folder, name)
    return None


def restore(path: Path, version: int | str, *, storage_options: Settings = None) -> VersionInfo:
    """Make an available version, given by its number or a tag, the newest again. Returns the new version."""
    return restoring.restore(Folder.at(path, storage_options), version)


def verify(
    path: Path,
    *,
    version: int | str | None = None,
    quick: bool = False,
    progress: bool = False,
    storage_options: Settings = None,
    source_options: Settings = None,
) -> verifying.VerifyReport:
    """Check every file against its checksum, or with `quick` its size. The result has `ok` and `problems`."""
    with progress_for(progress) as shown:
        return verifying.verify(
            Folder.at(path, storage_options), version, quick, Storage(source_options or storage_options), shown
        )


def gc(
    path: Path, *, older_than: str | float | timedelta = "24h", dry_run: bool = False, storage_options: Settings = None
) -> GcReport:
    """Remove replaced files and those of unfinished jobs, once they are `older_than` this (a number is seconds)."""
    seconds = older_than.total_seconds() if isinstance(older_than, timedelta) else parse_seconds(older_than)
    if seconds is None:
        raise OptionError(f"--older-than takes a time such as 24h, 30m or 7d, not {older_than!r}")
    return collect(Folder.at(path, storage_options), seconds, dry_run)


def _hours(version: Version) -> dict[str, float]:
    seconds = Counter[str]()
    for manifest in version.manifests():
        seconds.update(manifest.seconds)
    return {name: total / 3600 for name, total in seconds.items()}


def describe(folder: Folder, opened: OpenedDataset, most_units: int | None = None) -> dict[str, Any]:
    """What `dsio info --json` prints. The rejected samples come from at most `most_units` units."""
    shards = {name: split.rows.shards for name, split in opened.splits.items()}
    splits = {
        name: {"rows": len(opened.splits[name].rows), "shards": its.shard_count, "bytes": its.size}
        for name, its in shards.items()
        if isinstance(its, StoredShards)
    }
    first = next(iter(opened.splits.values()), None)
    described: dict[str, Any] = {
        "path": str(folder),
        "splits": splits,
        "features": Features(first.rows.features if first else {}).to_dict(),
        "info": first.info if first else {},
    }
    if snapshot := opened.snapshot:
        version = snapshot.version
        causes: dict[str, list[Any]] = {}
        for rejection in snapshot.rejections(most_units):
            causes.setdefault(rejection.cause, []).append(msgspec.to_builtins(rejection))
        described |= {
            "splits": split_sizes(snapshot),
            "format": version.metadata.format,
            "format_version": snapshot.format_version,
            "dsio_version": version.dsio_version,
            "commit": version.number,
            "created": version.created,
            "operation": version.operation.name,
            "options": version.operation.options,
            "recipe": recipe_of(snapshot),
            "tags": history.describe(snapshot, tags.read_all(folder)).tags,
            "sources": snapshot.sources(),
            "samples": sample_counts(version.counts()),
            "rejected": dict(sorted(causes.items(), key=lambda item: -len(item[1]))),
            "hours": _hours(version),
            "column_files": version.metadata.sidecar_columns,
            "notes": storage_notes(version),
        }
    return described
