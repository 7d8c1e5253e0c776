"""`convert` and `load_dataset`."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from dsio.api.display import Logged, progress_for
from dsio.api.iterable import IterableDataset, IterableDatasetDict
from dsio.api.stored import load_from_disk
from dsio.errors import OptionError, no_such_split
from dsio.options import Options
from dsio.pipeline.job import Job
from dsio.pipeline.progress import Progress
from dsio.pipeline.report import Report
from dsio.pipeline.run import Run
from dsio.pipeline.stream import open_streams
from dsio.sources.on_storage import Location, StoredSource
from dsio.storage import Folder, urls


def run_conversion(
    source: Location | Iterable[Location], out: Location, options: Options, progress: Progress
) -> Report:
    job = Job.new(options, Folder.at(out, options.storage_options))
    return Run(StoredSource(source, options.source_options), job, progress)()


def convert(source: Location | Iterable[Location], out: Location, *, progress: bool = False, **options: Any) -> Report:
    """Convert tars or media folders into a sharded dataset. To resume or repair it, call this again.

    The options are those of `dsio convert`; docs/options.md lists them. `progress` shows progress on stderr.
    """
    with progress_for(progress) as shown:
        return run_conversion(source, out, Options.parse(options), shown)


def load_dataset(
    path: Location | Iterable[Location],
    *,
    split: str | None = None,
    streaming: bool = False,
    cache_dir: Location | None = None,
    decode: bool = True,
    progress: bool = False,
    **options: Any,
) -> Any:
    """Tars or a media folder as a `DatasetDict`, or as the `Dataset` of one `split`.

    It converts into `cache_dir`, and reuses that as far as the source is unchanged. With `streaming` it writes
    nothing, and gives an `IterableDatasetDict` or `IterableDataset`. The options are `convert`'s.
    """
    for name in options.keys() & {"mode", "dry_run"}:
        raise OptionError(f"load_dataset does not take {name}")
    parsed = Options.parse(options)
    if not parsed.source_options and not (cache_dir and not urls.is_local(os.fspath(cache_dir))):
        parsed = replace(parsed, source_options=parsed.storage_options)  # only one side is remote
    source, job = StoredSource(path, parsed.source_options), Job.new(parsed, None)
    if streaming:
        streams = open_streams(source, job, Logged())
        splits: Any = IterableDatasetDict(
            {name: IterableDataset(stream, stream.media(decode)) for name, stream in streams.items()}
        )
    else:
        cache = cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dsio")
        out = Folder.at(
            urls.join(urls.absolute(cache), job.identified(source, parsed.format or "arrow").id), parsed.storage_options
        )
        with progress_for(progress) as shown:
            Run(source, replace(job, output=out), shown)()
        splits = load_from_disk(
            out.url, decode=decode, storage_options=parsed.storage_options, source_options=parsed.source_options
        )
    if split is not None and split not in splits:
        raise no_such_split(split, splits)
    return splits if split is None else splits[split]
