"""The commands that run a job: convert, run and submit."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from dsio.cli import flags, printing
from dsio.cli.flags import Text, Texts, option
from dsio.errors import OptionError
from dsio.sizes import printable

JobPath = Annotated[
    Path,
    typer.Argument(metavar="JOB.toml", help="Its keys are source, out, and the options' names.", show_default=False),
]


def _execute(sources: list[str], out: str, given: dict[str, Any], as_json: bool, quiet: bool) -> None:
    from dsio.api.converting import newest_number, run_conversion
    from dsio.api.display import Lines, progress_for
    from dsio.options import Options

    options = Options.parse(given)
    with progress_for(not quiet, Lines()) as progress, printing.stdout_kept_clear(as_json):
        before = None if as_json or quiet or options.dry_run else newest_number(out, options)
        report = run_conversion(sources, out, options, progress)
    if as_json:
        printing.as_json(report.to_dict())
    elif options.dry_run or not quiet:
        # A run that converts nothing still commits where a source is gone, or where a killed run did the work.
        is_unchanged = before is not None and not report.units["converted"] and newest_number(out, options) == before
        printing.report(report, is_unchanged)


def convert(
    context: typer.Context,
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE... OUT",
            help="Folders, tars, zips, tables, globs or brace ranges, then the output; local or URLs.",
            show_default=False,
        ),
    ],
    format: Annotated[Text, option("Default: that of the dataset in OUT, or arrow.", metavar="arrow|parquet")] = None,
    media: Annotated[
        Text,
        option(
            "auto (default): a path where the file is local, else bytes. "
            "embed: always bytes. copy: once, under media/. reference: always the path or URL.",
            metavar="MODE",
        ),
    ] = None,
    shard_size: flags.ShardSize = None,
    keep_together: Annotated[
        Text, option("Adjacent metadata rows with one value share a shard.", metavar="COLUMN")
    ] = None,
    append: Annotated[bool, option("Add new sources to the dataset in OUT.", "--append")] = False,
    no_recipe: Annotated[
        bool, option("Append with only the options given, and not with those that made the dataset.", "--no-recipe")
    ] = False,
    if_changed: Annotated[
        Text,
        option(
            "What an append does with a source file that has changed since it went in: "
            "refuse (default), replace its rows, add its rows beside the old ones, or skip it.",
            metavar="ACTION",
        ),
    ] = None,
    overwrite: Annotated[bool, option("Replace the dataset in OUT.", "--overwrite")] = False,
    discard_edits: Annotated[
        bool, option("Let --overwrite undo the dataset's updates and deletes.", "--discard-edits")
    ] = False,
    keep_old: flags.KeepOld = False,
    fsync: flags.Fsync = False,
    filters: Annotated[
        list[str] | None, option("Keep rows such as 'score > 0.5'. Repeat it for AND.", "--filter", metavar="TEXT")
    ] = None,
    columns: Annotated[Texts, option("Keep only these.", metavar="A,B")] = None,
    rename: flags.Rename = None,
    features: flags.Features = None,
    map: Annotated[
        Text, option("A function or a class for the workers: a row in; rows or None out.", metavar="MODULE:FUNCTION")
    ] = None,
    batch_size: flags.BatchSize = None,
    map_timeout: flags.MapTimeout = None,
    cpus: flags.Cpus = None,
    gpus: flags.Gpus = None,
    image: flags.Image = None,
    audio: flags.Audio = None,
    video: flags.Video = None,
    probe: Annotated[bool, option("Add COLUMN_info: sizes, durations and rates of the media.", "--probe")] = False,
    steps: Annotated[
        list[str] | None, option("A dsio.Step that runs after the map. Repeatable.", "--step", metavar="MODULE:NAME")
    ] = None,
    dedupe: Annotated[
        list[str] | None, option("Keep the first row of each value; media by its bytes.", metavar="COLUMN")
    ] = None,
    holdout: Annotated[list[str] | None, option("Move shares of train to other splits.", metavar="SPLIT=P%,…")] = None,
    holdout_by: Annotated[Text, option("Rows with one value stay in one split.", metavar="COLUMN")] = None,
    shuffle: Annotated[Text, option("Write each split in a random order.", metavar="SEED")] = None,
    split: Annotated[Text, option("Put all of the source in this split.", metavar="NAME")] = None,
    drop_labels: Annotated[bool, option("No label column from folder names.", "--drop-labels")] = False,
    kind: Annotated[
        Text,
        option(
            "tar, folder, table, dataset, lerobot, commonvoice, librispeech, ljspeech, nemo, coco, yolo, export, "
            "or a plug-in's. Default: from what the source holds.",
            metavar="KIND",
        ),
    ] = None,
    key_at: Annotated[Text, option("Where a tar member's key ends.", metavar="first-dot|last-dot")] = None,
    metadata: Annotated[
        list[str] | None, option("The table that describes the media. Repeatable.", metavar="[SPLIT=]FILE")
    ] = None,
    file_column: flags.FileColumn = None,
    media_root: flags.MediaRoot = None,
    segment: Annotated[
        Text, option("Columns of seconds: a row's audio or video is that stretch.", metavar="START[,DURATION]")
    ] = None,
    pair: Annotated[
        Texts, option("One row for each stem, one column for each folder.", metavar="COLUMN=FOLDER,…")
    ] = None,
    label_depth: Annotated[int | None, option("The label is the Nth folder below the split.", metavar="N")] = None,
    config: Annotated[Text, option("Of a Hub repository that has several.", metavar="NAME")] = None,
    delimiter: flags.Delimiter = None,
    header: flags.Header = None,
    quotes: flags.Quotes = None,
    encoding: flags.Encoding = None,
    check_media: Annotated[bool, option("Decode each file once; reject those that fail.", "--check-media")] = False,
    max_rejected: flags.MaxRejected = None,
    max_removed: Annotated[
        Text, option("The rows that a rerun may remove. Default: none, if source files are gone.", metavar="N|P%")
    ] = None,
    engine: flags.Engine = None,
    address: flags.Address = None,
    workers: flags.Workers = None,
    dry_run: Annotated[bool, option("Print the plan and first rows; write nothing.", "--dry-run")] = False,
    source_options: flags.SourceOptions = None,
    storage_options: flags.StorageOptions = None,
    as_json: flags.Json = False,
    quiet: flags.Quiet = False,
) -> None:
    """Convert a source into a sharded dataset. To resume or repair, run the same command again.

    \b
    Examples:
      dsio convert coco/ out --media embed
      dsio convert 's3://raw/shard-{0000..0999}.tar' s3://sets/web --format parquet
      dsio convert robot/ out --filter 'next.reward > 0.5' --keep-together episode_index
    """
    from dsio.options import Options

    if len(paths) < 2:
        raise OptionError("convert takes at least one SOURCE, and then OUT")
    if append and overwrite:
        raise OptionError("give --append or --overwrite, not both")
    if dedupe and len(dedupe) > 1:
        raise OptionError("--dedupe takes one column; for another, convert the result again")
    # A switch that is off was not given, so the dataset's recipe may turn it on.
    given = {name: value for name, value in context.params.items() if name in Options.names() and value is not False}
    given |= {
        "mode": "append" if append else "overwrite" if overwrite else "create",
        "recipe": not no_recipe,
        "filters": filters or None,
        "columns": flags.joined(columns),
        "header": flags.joined(header),
        "pair": flags.joined(pair),
        "dedupe": dedupe[0] if dedupe else None,
        "holdout": holdout or None,
        "metadata": metadata or None,
        "file_column": file_column or None,
        "media_root": media_root or None,
        "rename": flags.renames(rename) or None,
        "steps": steps or None,
        "source_options": flags.store_options(source_options),
        "storage_options": flags.store_options(storage_options),
    }
    _execute(paths[:-1], paths[-1], given, as_json, quiet)


def run(
    path: JobPath,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and first rows; write nothing.")] = False,
    as_json: flags.Json = False,
    quiet: flags.Quiet = False,
) -> None:
    """Run a conversion kept in a file.

    \b
    Example:
      dsio run jobs/folder_to_parquet.toml
    """
    from dsio.api.job_file import read_job

    job = read_job(path)
    sys.path.append(str(job.folder))  # for its map function
    _execute(job.sources, job.out, job.options | ({"dry_run": True} if dry_run else {}), as_json, quiet)


def submit(
    path: JobPath,
    address: Annotated[
        str,
        typer.Option(metavar="URL", help="Of Ray's dashboard.", envvar="RAY_API_SERVER_ADDRESS", show_default=False),
    ],
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Print the job's id and return.")] = False,
) -> None:
    """Run a job file on a Ray cluster, follow its log, and exit with its status. Ctrl-C stops the job.

    \b
    Example:
      dsio submit jobs/tars_to_s3.toml --address http://127.0.0.1:8265
    """
    from dsio.api.job_file import read_job
    from dsio.api.submit import Submission

    submission = Submission(read_job(path), address)
    if no_wait:
        printing.say(submission.id)
        return
    printing.complain(f"submitted as {submission.id}")
    try:
        status = submission.follow(lambda text: print(printable(text, keep="\n"), end="", flush=True))
    except KeyboardInterrupt:
        submission.stop()
        raise
    raise typer.Exit(status)
