"""Provides the public functions that read a source: `convert` and `load_dataset`."""

import os
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from dsio.api.datasets.dataset import load_from_disk
from dsio.api.datasets.iterable import IterableDataset, IterableDatasetDict
from dsio.api.display import LoggedWarnings, progress_for
from dsio.api.inheriting import job_for, with_standard_holdout
from dsio.api.jobs import make_job, run_job
from dsio.errors import JobRunningError, OptionError, no_such_split
from dsio.formats import DEFAULT_FORMAT
from dsio.ops.convert.job import Job
from dsio.ops.convert.stream import open_streams
from dsio.options import OPTIONS, Options
from dsio.options.commands import ConvertArguments, LoadArguments, options_of
from dsio.options.read import ReadOptions
from dsio.runtime.progress import Progress
from dsio.runtime.report import Report
from dsio.sources.feed import Feed
from dsio.sources.file_feed import FileFeed, Location, source_urls
from dsio.sources.python.stored import StoredFeed, is_stored_dataset
from dsio.sources.registry import KINDS, load_source
from dsio.storage import Folder, Storage, urls
from dsio.storage.store_options import StoreOptions
from dsio.table import versions
from dsio.values.decode import MediaAccess


def check_kind(options: Options) -> None:
    """Raise `OptionError` unless `kind` names a built-in source or a plug-in that can be loaded."""
    if options.kind not in KINDS:
        load_source(options.kind)


def feed_of(source: Location | Iterable[Location], options: Options) -> Feed:
    """Return the job's input: a `StoredFeed` if the source is itself a stored dataset, and otherwise a `FileFeed`."""
    check_kind(options)
    locations, store_options = source_urls(source), StoreOptions(options.source_options)
    is_detected = options.kind == "auto" and is_stored_dataset(locations[0], Storage(store_options))
    feed_class = StoredFeed if is_detected or options.kind == "dataset" else FileFeed
    feed = feed_class(locations, options.group(ReadOptions), store_options)
    feed.commits = store_options.commits
    return feed


def run_conversion(
    source: Location | Iterable[Location], out: Location, options: Options, progress: Progress
) -> Report:
    """Run `convert` with options that are already parsed."""
    output = Folder.for_output(out, options.storage_options)
    job = job_for(partial(feed_of, source_urls(source)), options, output)
    return run_job(job, output, options, progress)


def newest_version(out: Location, options: Options) -> int:
    """Return the number of the newest version in a conversion's output, or 0 if there is none."""
    output = Folder.for_output(out, options.storage_options)
    return versions.head(output).number if versions.is_claimed(output) else 0


def convert(
    source: Location | Iterable[Location], out: Location, *, progress: bool = False, **options: Unpack[ConvertArguments]
) -> Report:
    """Convert tars, folders, tables or a published layout into a dataset. To resume or repair it, call this again.

    Args:
        source: A folder, archive, table, glob or brace range, as a path or URL, or a list of them.
        out: The dataset's folder or URL.
        progress: Whether to show progress on stderr.
        **options: The options of `dsio convert`, such as `format`, `filters` and `map`. None stands for the default.
    """
    with progress_for(progress) as shown:
        return run_conversion(source, out, Options.parse(options), shown)


def _fill_cache(job: Job, cache: Folder, options: Options, progress: Progress) -> Report:
    """Run the job, after waiting for any twin: each rank of a training run may load the same source at once."""
    while True:
        try:
            return run_job(job, cache, options, progress)
        except JobRunningError:
            progress.phase("waiting for another process that converts the same source")
            time.sleep(0.5)


def load_dataset(
    path: Location | Iterable[Location],
    *,
    split: str | None = None,
    streaming: bool = False,
    cache_dir: Location | None = None,
    decode: bool = True,
    progress: bool = False,
    **options: Unpack[LoadArguments],
) -> Any:
    """Open any source of `convert` as a `DatasetDict`, by converting it into a cache or by streaming it.

    Args:
        path: The source, as for `convert`.
        split: The split to return as a `Dataset`, instead of all splits.
        streaming: Whether to write nothing, and return an `IterableDatasetDict` or an `IterableDataset`.
        cache_dir: The cache's folder or URL, by default `~/.cache/dsio`. Unchanged source files are not converted
            again. To run a map again, give `mode="overwrite"`.
        decode: Whether rows contain decoded media, instead of its bytes and path.
        progress: Whether to show progress on stderr.
        **options: The options of `convert`, except those for appending, dry runs and removing rows.
    """
    for name in options.keys() & OPTIONS.keys() - {*options_of(LoadArguments)}:
        raise OptionError(f"load_dataset does not take {name}")
    parsed = with_standard_holdout(Options.parse(options))
    if parsed.mode == "append":
        raise OptionError("load_dataset cannot append; give it all the sources, or use convert")
    if not parsed.source_options and not (cache_dir and not urls.is_local(os.fspath(cache_dir))):
        parsed = replace(parsed, source_options=parsed.storage_options)  # Only the source can be remote.
    feed = feed_of(path, parsed)
    if streaming:
        job = make_job(feed, parsed, None)
        media, streams = MediaAccess(job.source, decode=decode), open_streams(job, LoggedWarnings())
        splits: Any = IterableDatasetDict({name: IterableDataset(stream, media) for name, stream in streams.items()})
    else:
        default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dsio")
        cache = Folder.at(cache_dir or default, parsed.storage_options)
        job = make_job(feed, parsed, cache.url)
        out = replace(cache, url=cache / job.id(parsed.format or DEFAULT_FORMAT))
        with progress_for(progress) as shown:
            _fill_cache(replace(job, is_cache=True), out, parsed, shown)
        storage_options = StoreOptions(parsed.storage_options, feed.commits)  # for the media that rows reference
        splits = load_from_disk(
            out.url, decode=decode, storage_options=storage_options, source_options=parsed.source_options
        )
    if split is not None and split not in splits:
        raise no_such_split(split, splits)
    return splits if split is None else splits[split]
