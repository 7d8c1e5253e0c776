"""The commands on a stored dataset: reading it, its versions, and maintenance."""

from typing import Annotated, Any

import typer

import dsio
from dsio.cli import flags, printing
from dsio.errors import no_such_split
from dsio.sizes import counted


def info(
    path: flags.DatasetPath,
    version: flags.Version = None,
    duplicates: Annotated[
        bool, typer.Option("--duplicates", help="List what --dedupe dropped instead; with --json, as JSON Lines.")
    ] = False,
    rejected: Annotated[
        bool, typer.Option("--rejected", help="List all rejected samples instead; with --json, as JSON Lines.")
    ] = False,
    as_json: flags.Json = False,
    storage_options: flags.StorageOptions = None,
) -> None:
    """Show a dataset's splits, rows, bytes, features, versions and rejected samples."""
    from dsio.api.stored import describe
    from dsio.storage import Folder
    from dsio.table.opening import open_dataset

    folder = Folder.at(path, flags.store_options(storage_options))
    opened = open_dataset(folder, version)
    if duplicates:
        printing.duplicates(opened.snapshot.duplicates() if opened.snapshot else (), as_json)
    elif rejected:
        printing.rejections(opened.snapshot.rejections() if opened.snapshot else (), as_json)
    else:
        (printing.as_json if as_json else printing.info)(describe(folder, opened))


def head(
    path: flags.DatasetPath,
    count: Annotated[int, typer.Option("-n", "--rows", min=0, help="How many rows.")] = 5,
    split: Annotated[str | None, typer.Option(help="Default: the first.", show_default=False)] = None,
    filters: Annotated[
        list[str] | None,
        flags.option("Only rows such as 'score > 0.5'. Repeat it for AND.", "--filter", metavar="TEXT"),
    ] = None,
    columns: Annotated[flags.Texts, flags.option("Only these, or paths into structs.", metavar="A,B")] = None,
    version: flags.Version = None,
    storage_options: flags.StorageOptions = None,
) -> None:
    """Show the first rows as a table, with media summarised."""
    from dsio.api import reprs, views
    from dsio.options import Options
    from dsio.storage import Folder
    from dsio.table.opening import open_dataset

    splits = open_dataset(Folder.at(path, flags.store_options(storage_options)), version).splits
    chosen = splits.get(name := split or next(iter(splits), ""))
    if chosen is None:
        raise no_such_split(split, splits)
    rows = chosen.rows.select(views.matching(chosen.rows, filters, count)) if filters else chosen.rows
    paths = Options.parse({"columns": flags.joined(columns)}).columns
    printing.table(paths or rows.names, reprs.first_rows(rows, count, paths))
    if not split and len(splits) > 1:
        printing.complain(f"This is {name}. For {' or '.join(list(splits)[1:])}, give --split.")


def stats(
    path: flags.DatasetPath,
    split: Annotated[flags.Text, flags.option("Default: all.", metavar="NAME")] = None,
    columns: Annotated[flags.Texts, flags.option("Read only these.", metavar="A,B")] = None,
    version: flags.Version = None,
    engine: flags.Engine = None,
    address: flags.Address = None,
    workers: flags.Workers = None,
    as_json: flags.Json = False,
    storage_options: flags.StorageOptions = None,
    source_options: flags.SourceOptions = None,
) -> None:
    """Read all rows, and show each column's nulls, range, quantiles and common values; for media, sizes and hours."""
    stores = {
        "storage_options": flags.store_options(storage_options),
        "source_options": flags.store_options(source_options),
    }
    options: dict[str, Any] = {
        "split": split,
        "columns": flags.joined(columns),
        "engine": engine,
        "address": address,
        "workers": workers,
    }
    with printing.stdout_kept_clear(as_json):
        found = dsio.stats(path, version=version, progress=True, **options | stores)
    (printing.as_json if as_json else printing.stats)(found)


def preview(
    path: flags.DatasetPath,
    output: Annotated[str, typer.Option("-o", "--output", help="The page to write.")] = "preview.html",
    count: Annotated[int, typer.Option("-n", "--rows", min=1, help="Sample rows of each split.")] = 12,
    version: flags.Version = None,
    storage_options: flags.StorageOptions = None,
) -> None:
    """Write one HTML page that needs no network: pictures, players, label balance, shard sizes, rejected samples."""
    from dsio.api.preview import render
    from dsio.storage import Folder, Storage, urls

    options = flags.store_options(storage_options)
    page = render(Folder.at(path, options), count, version)
    Storage(options).write(urls.absolute(output), page.encode(errors="replace"))
    printing.say(f"Wrote {urls.public(output)}")


def versions(
    path: flags.DatasetPath, as_json: flags.Json = False, storage_options: flags.StorageOptions = None
) -> None:
    """List a dataset's versions, oldest first, with their tags and whether their files are kept."""
    found = dsio.versions(path, storage_options=flags.store_options(storage_options))
    if as_json:
        printing.as_json([version.to_dict() for version in found])
    else:
        printing.versions(found)


def tag(
    path: flags.DatasetPath,
    name: Annotated[str, typer.Argument(metavar="NAME", help="Letters, digits and _ . + -", show_default=False)],
    delete: Annotated[bool, typer.Option("--delete", help="Remove the tag, and the files only it kept.")] = False,
    storage_options: flags.StorageOptions = None,
) -> None:
    """Keep the newest version's files until the tag is deleted."""
    kept = dsio.tag(path, name, delete, storage_options=flags.store_options(storage_options))
    if kept:
        printing.say(f"The tag {name} keeps version {kept.number} ({counted(kept.rows, 'row')})")
    else:
        printing.say(f"Deleted the tag {name}")


def restore(
    path: flags.DatasetPath,
    version: Annotated[str, typer.Argument(metavar="VERSION", help="A number or a tag.", show_default=False)],
    storage_options: flags.StorageOptions = None,
) -> None:
    """Make a kept version the newest, as a new commit. Tag the present one first if you may want it back."""
    newest = dsio.restore(path, version, storage_options=flags.store_options(storage_options))
    printing.say(f"The newest version is {newest.number}, with the {counted(newest.rows, 'row')} of {version}")


def verify(
    path: flags.DatasetPath,
    quick: Annotated[bool, typer.Option("--quick", help="Check only presence and size.")] = False,
    version: flags.Version = None,
    as_json: flags.Json = False,
    storage_options: flags.StorageOptions = None,
    source_options: flags.SourceOptions = None,
) -> None:
    """Check every file against its checksum, and referenced files against their sizes. Exits with 1 on any problem."""
    found = dsio.verify(
        path,
        version=version,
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
    older_than: Annotated[str, typer.Option(help="Leave newer files: a running job or reader may need them.")] = "24h",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
    storage_options: flags.StorageOptions = None,
) -> None:
    """Remove replaced files and what killed jobs left. It touches only files that dsio wrote."""
    printing.collected(
        dsio.gc(path, older_than=older_than, dry_run=dry_run, storage_options=flags.store_options(storage_options))
    )
