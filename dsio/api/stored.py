"""Functions on a stored dataset: `load_from_disk`, `verify`, `gc`, and its description."""

import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import msgspec

from dsio.api.dataset import Dataset, DatasetDict
from dsio.api.display import progress_for
from dsio.errors import OptionError
from dsio.features.decode import MediaAccess
from dsio.features.schema import Features
from dsio.pipeline.report import media_notes, sample_counts, split_sizes
from dsio.reader import verify as verifying
from dsio.reader.opening import Opened, open_dataset
from dsio.reader.stored import StoredShards
from dsio.sizes import parse_seconds
from dsio.storage import Folder, Storage
from dsio.store import files
from dsio.store.gc import GcReport, collect

Path = str | os.PathLike[str]
Settings = Mapping[str, Any] | None


def load_from_disk(
    path: Path, *, decode: bool = True, storage_options: Settings = None, source_options: Settings = None
) -> Any:
    """The `Dataset` or `DatasetDict` that dsio or Hugging Face saved. Rows are read when they are asked for.

    `decode=False` gives media as `{"bytes", "path"}`. `source_options` reach referenced files in another store.
    """
    folder = Folder.at(path, storage_options)
    opened = open_dataset(folder)
    media = MediaAccess(Storage(source_options) if source_options else folder.storage, folder, decode)
    splits = DatasetDict({name: Dataset(split, media) for name, split in opened.splits.items()})
    return splits if opened.is_dict else next(iter(splits.values()))


def verify(
    path: Path,
    *,
    quick: bool = False,
    progress: bool = False,
    storage_options: Settings = None,
    source_options: Settings = None,
) -> verifying.VerifyReport:
    """Check every file against its checksum, or with `quick` its size. The result has `ok` and `problems`."""
    with progress_for(progress) as shown:
        shown.phase("verifying", "files")
        return verifying.verify(
            Folder.at(path, storage_options), quick, Storage(source_options or storage_options), shown.tick
        )


def gc(
    path: Path, *, older_than: str | float | timedelta = "24h", dry_run: bool = False, storage_options: Settings = None
) -> GcReport:
    """Remove superseded files, and those of unfinished jobs once they are `older_than` this (a number is seconds)."""
    seconds = older_than.total_seconds() if isinstance(older_than, timedelta) else parse_seconds(older_than)
    if seconds is None:
        raise OptionError(f"--older-than takes a time such as 24h, 30m or 7d, not {older_than!r}")
    return collect(Folder.at(path, storage_options), seconds, dry_run)


def describe(folder: Folder, opened: Opened, most_receipts: int | None = None) -> dict[str, Any]:
    """What `dsio info --json` prints. The rejected samples come from at most `most_receipts` units."""
    shards = {name: split.rows.shards for name, split in opened.splits.items()}
    splits = {
        name: {"rows": len(opened.splits[name].rows), "shards": len(its.refs), "bytes": its.size}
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
    if commit := opened.commit:
        contents = commit.contents
        with_rejections = [entry for entry in contents.entries() if entry.counts.rejected][:most_receipts]
        rejections = [
            rejection for receipt in files.receipts(folder, with_rejections) for rejection in receipt.rejections
        ]
        causes: dict[str, list[Any]] = {}
        for rejection in rejections:
            causes.setdefault(rejection.cause, []).append(msgspec.to_builtins(rejection))
        described |= {
            "splits": split_sizes(contents),
            "format": contents.format,
            "format_version": commit.format_version,
            "dsio_version": commit.dsio_version,
            "commit": commit.number,
            "created": commit.created,
            "sources": list(dict.fromkeys(source for part in contents.parts for source in part.sources)),
            "samples": sample_counts(contents.counts()),
            "rejected": dict(sorted(causes.items(), key=lambda item: -len(item[1]))),
            "notes": media_notes(contents.counts()),
        }
    return described
