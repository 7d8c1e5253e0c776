"""The commands that change or copy a stored dataset: update, delete, compact and export."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

import dsio
from dsio.cli import flags, printing
from dsio.cli.flags import Text, Texts, option

Table = Annotated[Texts, option("A table of any format, with the column of --on.", "--from", metavar="TABLE")]
On = Annotated[Texts, option("The column of keys, in the dataset and in the table; A,B for several.", metavar="KEY")]
OneSplit = Annotated[Text, option("Only this one. Default: all.", metavar="NAME")]
DryRun = Annotated[bool, option("Say what would change; write nothing.", "--dry-run")]

_GIVEN_ONCE = {"table": "--from", "on": "--on", "map": "--map"}


def _execute(command: Callable[..., "dsio.Report"], context: typer.Context) -> None:
    """The flags have the names of the function's arguments."""
    given: dict[str, Any] = {name: value for name, value in context.params.items() if value not in (None, ())}
    as_json, quiet = given.pop("as_json"), given.pop("quiet")
    given |= {name: flags.store_options(given[name]) for name in given.keys() & {"storage_options", "source_options"}}
    given |= {name: flags.joined(given[name]) for name in given.keys() & {"columns", "reads", "header"}}
    given |= {name: flags.only(flag, given[name]) for name, flag in _GIVEN_ONCE.items() if name in given}
    given |= {"rename": flags.renames(given["rename"])} if "rename" in given else {}
    given |= {"where": list(given["where"])} if "where" in given else {}
    with printing.stdout_kept_clear(as_json):
        report = command(**given, progress=not quiet)
    if as_json:
        printing.as_json(report.to_dict())
    elif given["dry_run"] or not quiet:
        printing.edited(report, given["dry_run"])


def update(
    context: typer.Context,
    path: flags.DatasetPath,
    map: Annotated[Texts, option("A row in; the columns to set out.", metavar="MODULE:FUNCTION")] = None,
    reads: Annotated[Texts, option("The columns that the map is given. Default: all.", metavar="A,B")] = None,
    overwrite: Annotated[
        bool, option("Also map the rows that have had this map, even if it reads its own results.", "--overwrite")
    ] = False,
    batch_size: flags.BatchSize = None,
    map_timeout: flags.MapTimeout = None,
    cpus: flags.Cpus = None,
    gpus: flags.Gpus = None,
    table: Table = None,
    on: On = None,
    all_matches: Annotated[bool, option("Let one key update several rows.", "--all-matches")] = False,
    null: Annotated[
        Text, option("The text that sets null in a CSV. An empty cell changes nothing.", metavar="TEXT")
    ] = None,
    where: Annotated[list[str] | None, option("Update only such rows. Repeat it for AND.", metavar="FILTER")] = None,
    columns: Annotated[Texts, option("Take only these of the table.", metavar="A,B")] = None,
    rename: flags.Rename = None,
    delimiter: flags.Delimiter = None,
    header: flags.Header = None,
    quotes: flags.Quotes = None,
    encoding: flags.Encoding = None,
    file_column: flags.FileColumn = None,
    media_root: flags.MediaRoot = None,
    features: flags.Features = None,
    media: Annotated[Text, option("How new media is stored, as in convert.", metavar="MODE")] = None,
    image: flags.Image = None,
    audio: flags.Audio = None,
    video: flags.Video = None,
    split: OneSplit = None,
    max_rejected: flags.MaxRejected = None,
    keep_old: flags.KeepOld = False,
    fsync: flags.Fsync = False,
    engine: flags.Engine = None,
    address: flags.Address = None,
    workers: flags.Workers = None,
    dry_run: DryRun = False,
    source_options: flags.SourceOptions = None,
    storage_options: flags.StorageOptions = None,
    as_json: flags.Json = False,
    quiet: flags.Quiet = False,
) -> None:
    """Add or replace columns, from a map or from a table. After an append, the same map fills in the new rows.

    \b
    Examples:
      dsio update out --map models:Embed --reads jpg --batch-size 64 --gpus 1
      dsio update out --from captions.csv --on __key__
    """
    _execute(dsio.update, context)


def delete(
    context: typer.Context,
    path: flags.DatasetPath,
    where: Annotated[
        list[str] | None, option("Rows such as 'nsfw > 0.9'. Repeat it for AND.", metavar="FILTER")
    ] = None,
    table: Table = None,
    on: On = None,
    rename: flags.Rename = None,
    delimiter: flags.Delimiter = None,
    header: flags.Header = None,
    quotes: flags.Quotes = None,
    encoding: flags.Encoding = None,
    split: OneSplit = None,
    max_removed: Annotated[
        Text, option("Refuse to delete more rows. Deleting every row needs 100%.", metavar="N|P%")
    ] = None,
    fsync: flags.Fsync = False,
    engine: flags.Engine = None,
    address: flags.Address = None,
    workers: flags.Workers = None,
    dry_run: DryRun = False,
    source_options: flags.SourceOptions = None,
    storage_options: flags.StorageOptions = None,
    as_json: flags.Json = False,
    quiet: flags.Quiet = False,
) -> None:
    """Remove rows from every file in the dataset's folder. No rerun or append brings them back.

    \b
    Examples:
      dsio delete out --where 'json.score < 0.2' --dry-run
      dsio delete out --from takedowns.csv --on json.url
    """
    _execute(dsio.delete, context)


def compact(
    context: typer.Context,
    path: flags.DatasetPath,
    shard_size: flags.ShardSize = None,
    keep_old: flags.KeepOld = False,
    fsync: flags.Fsync = False,
    engine: flags.Engine = None,
    address: flags.Address = None,
    workers: flags.Workers = None,
    dry_run: DryRun = False,
    storage_options: flags.StorageOptions = None,
    as_json: flags.Json = False,
    quiet: flags.Quiet = False,
) -> None:
    """Join small shards in their order, and fold column files in, so that other tools see all columns."""
    _execute(dsio.compact, context)


def export(
    context: typer.Context,
    path: flags.DatasetPath,
    out: Annotated[str, typer.Argument(metavar="OUT", help="An empty folder or URL.", show_default=False)],
    format: Annotated[Text, option("The only one.", metavar="webdataset")] = None,
    shard_size: Annotated[Text, option("About the size of a tar. Default: 500MB.", metavar="SIZE")] = None,
    split: OneSplit = None,
    version: flags.Version = None,
    overwrite: Annotated[bool, option("Replace the export in OUT.", "--overwrite")] = False,
    engine: flags.Engine = None,
    address: flags.Address = None,
    workers: flags.Workers = None,
    dry_run: DryRun = False,
    source_options: flags.SourceOptions = None,
    storage_options: flags.StorageOptions = None,
    as_json: flags.Json = False,
    quiet: flags.Quiet = False,
) -> None:
    """Write OUT/SPLIT/*.tar, with the index files of wids, open_clip and Energon."""
    _execute(dsio.export, context)
