"""The commands on a stored dataset: info, head, preview, verify and gc."""

from typing import Annotated

import typer

from dsio.api import reprs, stored
from dsio.cli import flags, printing
from dsio.errors import no_such_split
from dsio.reader.opening import open_dataset
from dsio.storage import Folder, Storage, urls


def info(path: flags.DatasetPath, as_json: flags.Json = False, storage_options: flags.StorageOptions = None) -> None:
    """Show a dataset's splits, rows, bytes, features, versions and rejected samples."""
    folder = Folder.at(path, flags.store_options(storage_options))
    (printing.as_json if as_json else printing.info)(stored.describe(folder, open_dataset(folder)))


def head(
    path: flags.DatasetPath,
    count: Annotated[int, typer.Option("-n", "--rows", min=0, help="How many rows.")] = 5,
    split: Annotated[str | None, typer.Option(help="Default: the first.", show_default=False)] = None,
    storage_options: flags.StorageOptions = None,
) -> None:
    """Show the first rows as a table, with media summarised."""
    splits = open_dataset(Folder.at(path, flags.store_options(storage_options))).splits
    chosen = splits.get(split or next(iter(splits), ""))
    if chosen is None:
        raise no_such_split(split, splits)
    printing.table(chosen.rows.names, reprs.first_rows(chosen.rows, count))


def preview(
    path: flags.DatasetPath,
    output: Annotated[str, typer.Option("-o", "--output", help="The page to write.")] = "preview.html",
    count: Annotated[int, typer.Option("-n", "--rows", min=1, help="Sample rows of each split.")] = 12,
    storage_options: flags.StorageOptions = None,
) -> None:
    """Write one HTML page that needs no network: pictures, players, label balance, shard sizes, rejected samples."""
    from dsio.api.preview import render

    options = flags.store_options(storage_options)
    page = render(Folder.at(path, options), count)
    Storage(options).write(urls.absolute(output), page.encode(errors="replace"))
    printing.say(f"Wrote {urls.public(output)}")


def verify(
    path: flags.DatasetPath,
    quick: Annotated[bool, typer.Option("--quick", help="Check only presence and size.")] = False,
    as_json: flags.Json = False,
    storage_options: flags.StorageOptions = None,
    source_options: flags.SourceOptions = None,
) -> None:
    """Check every file against its checksum, and that referenced files exist. Exits with 1 on any problem."""
    found = stored.verify(
        path,
        quick=quick,
        progress=True,
        storage_options=flags.store_options(storage_options),
        source_options=flags.store_options(source_options),
    )
    if as_json:
        printing.as_json(found.to_dict())
    else:
        printing.verified(found)
    raise typer.Exit(0 if found.ok else 1)


def gc(
    path: flags.DatasetPath,
    older_than: Annotated[str, typer.Option(help="Leave newer uncommitted files: their job may be running.")] = "24h",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
    storage_options: flags.StorageOptions = None,
) -> None:
    """Remove what killed and superseded jobs left. It touches only files that dsio wrote."""
    printing.collected(
        stored.gc(path, older_than=older_than, dry_run=dry_run, storage_options=flags.store_options(storage_options))
    )
