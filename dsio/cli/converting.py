"""The commands that run a job: convert, run and submit."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from dsio.api.converting import run_conversion
from dsio.api.display import Lines, progress_for
from dsio.api.job_file import read_job
from dsio.cli import flags, printing
from dsio.errors import OptionError
from dsio.options import Options
from dsio.run.without_pandas import hide_pandas
from dsio.sizes import printable
from dsio.sources.choosing import BUILT_IN

Text = str | None
JobPath = Annotated[
    Path,
    typer.Argument(metavar="JOB.toml", help="Its keys are source, out, and the options' names.", show_default=False),
]


def _option(help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


def _execute(sources: list[str], out: str, options: Options, as_json: bool, quiet: bool) -> None:
    if not (options.map or options.steps or options.dry_run or options.filters) and options.kind in BUILT_IN:
        hide_pandas()
    with progress_for(not quiet, Lines()) as progress, printing.stdout_kept_clear(as_json):
        report = run_conversion(sources, out, options, progress)
    if as_json:
        printing.as_json(report.to_dict())
    elif options.dry_run or not quiet:
        printing.report(report)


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
    format: Annotated[Text, _option("Default: arrow.", metavar="arrow|parquet")] = None,
    media: Annotated[
        Text,
        _option(
            "auto (default): a path where the file is local, else bytes. "
            "embed: always bytes. copy: once, under media/. reference: always the path or URL.",
            metavar="MODE",
        ),
    ] = None,
    shard_size: Annotated[Text, _option("A ceiling. Default: 500MB.", metavar="SIZE")] = None,
    keep_together: Annotated[
        Text, _option("Adjacent metadata rows with one value share a shard.", metavar="COLUMN")
    ] = None,
    append: Annotated[bool, _option("Add new sources to the dataset in OUT.", "--append")] = False,
    overwrite: Annotated[bool, _option("Replace the dataset in OUT.", "--overwrite")] = False,
    keep_old: Annotated[bool, _option("Leave replaced shards for running readers, until gc.", "--keep-old")] = False,
    fsync: Annotated[bool, _option("Sync local shards to disk before the commit.", "--fsync")] = False,
    filters: Annotated[
        list[str] | None, _option("Keep rows such as 'score > 0.5'. Repeat it for AND.", "--filter", metavar="TEXT")
    ] = None,
    columns: Annotated[Text, _option("Keep only these.", metavar="A,B")] = None,
    rename: Annotated[
        list[str] | None, _option("Repeatable. Two columns given one name merge.", metavar="OLD=NEW")
    ] = None,
    features: Annotated[Text, _option("JSON with the types of some or all columns.", metavar="FILE")] = None,
    map: Annotated[
        Text, _option("A function or a class for the workers: a row in; rows or None out.", metavar="MODULE:FUNCTION")
    ] = None,
    batch_size: Annotated[int | None, _option("The map takes and returns a dict of lists.", metavar="N")] = None,
    map_timeout: Annotated[float | None, _option("A longer call is a bad sample.", metavar="SECONDS")] = None,
    cpus: Annotated[float | None, _option("That one worker of the map needs of Ray.", metavar="N")] = None,
    gpus: Annotated[float | None, _option("That one worker of the map needs of Ray.", metavar="N")] = None,
    image: Annotated[Text, _option("Transcode: jpeg, png or webp; quality=90, max_side=N.", metavar="FORMAT,…")] = None,
    audio: Annotated[Text, _option("Transcode: flac, wav, opus or mp3; rate=N, mono.", metavar="FORMAT,…")] = None,
    video: Annotated[Text, _option("Transcode: h264; crf=23, max_side=N.", metavar="FORMAT,…")] = None,
    probe: Annotated[bool, _option("Add COLUMN_info: sizes, durations and rates of the media.", "--probe")] = False,
    steps: Annotated[
        list[str] | None, _option("A dsio.Step that runs after the map. Repeatable.", "--step", metavar="MODULE:NAME")
    ] = None,
    dedupe: Annotated[
        list[str] | None, _option("Keep the first row of each value; media by its bytes.", metavar="COLUMN")
    ] = None,
    holdout: Annotated[list[str] | None, _option("Move shares of train to other splits.", metavar="SPLIT=P%,…")] = None,
    holdout_by: Annotated[Text, _option("Rows with one value stay in one split.", metavar="COLUMN")] = None,
    shuffle: Annotated[Text, _option("Write each split in a random order.", metavar="SEED")] = None,
    split: Annotated[Text, _option("Put all of the source in this split.", metavar="NAME")] = None,
    drop_labels: Annotated[bool, _option("No label column from folder names.", "--drop-labels")] = False,
    kind: Annotated[
        Text,
        _option(f"{', '.join(BUILT_IN[1:])}, or a plug-in's. Default: from what the source holds.", metavar="KIND"),
    ] = None,
    key_at: Annotated[Text, _option("Where a tar member's key ends.", metavar="first-dot|last-dot")] = None,
    metadata: Annotated[
        list[str] | None, _option("The table that describes the media. Repeatable.", metavar="[SPLIT=]FILE")
    ] = None,
    file_column: Annotated[
        list[str] | None, _option("The table's column of paths, if not file_name. Repeatable.", metavar="NAME")
    ] = None,
    media_root: Annotated[
        list[str] | None, _option("Where a table's paths start, or a start to replace.", metavar="DIR|OLD=NEW")
    ] = None,
    segment: Annotated[
        Text, _option("Columns of seconds: a row's audio or video is that stretch.", metavar="START[,DURATION]")
    ] = None,
    pair: Annotated[
        Text, _option("One row for each stem, one column for each folder.", metavar="COLUMN=FOLDER,…")
    ] = None,
    label_depth: Annotated[int | None, _option("The label is the Nth folder below the split.", metavar="N")] = None,
    config: Annotated[Text, _option("Of a Hub repository that has several.", metavar="NAME")] = None,
    delimiter: Annotated[Text, _option("Of a text table. Default: found among , ; tab |", metavar="C")] = None,
    header: Annotated[Text, _option("The columns of a text table that has no header.", metavar="A,B")] = None,
    quotes: Annotated[Text, _option("none: a quote in a text table is part of its cell.", metavar="csv|none")] = None,
    encoding: Annotated[Text, _option("Of text metadata and captions.", metavar="NAME")] = None,
    check_media: Annotated[bool, _option("Decode each file once; reject those that fail.", "--check-media")] = False,
    max_rejected: Annotated[Text, _option("Bad samples to record and pass over. Default: 0.", metavar="N|P%")] = None,
    max_removed: Annotated[
        Text, _option("Refuse a rerun that would drop more committed rows. Default: no limit.", metavar="N|P%")
    ] = None,
    engine: Annotated[
        Text, _option("auto (default) is Ray, but for short jobs without a cluster.", metavar="auto|ray|local")
    ] = None,
    address: Annotated[Text, _option("Of a Ray cluster that this machine is a node of.", metavar="HOST:PORT")] = None,
    workers: Annotated[int | None, _option("A cap on parallel units.", metavar="N")] = None,
    dry_run: Annotated[bool, _option("Print the plan and first rows; write nothing.", "--dry-run")] = False,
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
    if len(paths) < 2:
        raise OptionError("convert takes at least one SOURCE, and then OUT")
    if append and overwrite:
        raise OptionError("give --append or --overwrite, not both")
    if dedupe and len(dedupe) > 1:
        raise OptionError("--dedupe takes one column; for another, convert the result again")
    given = {name: value for name, value in context.params.items() if name in Options.names()} | {
        "mode": "append" if append else "overwrite" if overwrite else "create",
        "filters": filters or None,
        "dedupe": dedupe[0] if dedupe else None,
        "holdout": holdout or None,
        "metadata": metadata or None,
        "file_column": file_column or None,
        "media_root": media_root or None,
        "rename": flags.pairs(
            "--rename", [part for item in rename or () for part in (item.split(",") if item.count("=") > 1 else [item])]
        ),
        "source_options": flags.store_options(source_options),
        "storage_options": flags.store_options(storage_options),
    }
    _execute(paths[:-1], paths[-1], Options.parse(given), as_json, quiet)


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
    job = read_job(path)
    sys.path.append(str(job.folder))  # for its map function
    _execute(job.sources, job.out, Options.parse(job.options | ({"dry_run": True} if dry_run else {})), as_json, quiet)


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
