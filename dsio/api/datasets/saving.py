"""Provides the public functions that save Python data as a dataset: `save_to_disk` and `generate`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Unpack

from dsio.api.datasets.adapters import as_split_data, info_of
from dsio.api.display import progress_for
from dsio.api.inheriting import job_for
from dsio.api.jobs import run_job
from dsio.errors import OptionError
from dsio.options import Options, options_with
from dsio.options.commands import SaveArguments
from dsio.options.declaration import Trait
from dsio.options.read import check_split_name
from dsio.runtime.report import Report
from dsio.sources.file_feed import Location
from dsio.sources.python.data import DataFeed, Generate
from dsio.sources.splits import DEFAULT_SPLIT
from dsio.storage import Folder


def generate(function: Callable[[Any], Iterable[Any]], shards: Iterable[Any] | int) -> Generate:
    """Return data for `save_to_disk` that the workers generate in parallel.

    Args:
        function: A function that takes one shard and yields its rows.
        shards: The values to call `function` with. A number `n` stands for `range(n)`.
    """
    if not callable(function):
        raise OptionError(f"generate takes a function, not a {type(function).__name__}")
    return Generate(function, list(range(shards) if isinstance(shards, int) else shards))


def save_to_disk(data: Any, path: Location, *, progress: bool = False, **options: Unpack[SaveArguments]) -> Report:
    """Save Python data as a dataset.

    Args:
        data: Rows, an Arrow table or reader, a dsio, Hugging Face or Ray dataset, the result of `generate`, or a dict
            of these by split.
        path: The dataset's folder or URL.
        progress: Whether to show progress on stderr.
        **options: The options of `convert`, except those about source files.
    """
    parsed = Options.parse(options)
    for name in options_with(Trait.READING):
        if getattr(parsed, name) != getattr(Options(), name):
            raise OptionError(f"{name} is about source files, so save_to_disk does not take it")
    if isinstance(data, Mapping):
        if parsed.split:
            raise OptionError("the dict names its splits, so split cannot be given too")
        if any(isinstance(rows, list) and rows and not isinstance(rows[0], Mapping) for rows in data.values()):
            raise OptionError("a dict is saved as splits; for columns, use dsio.Dataset.from_dict(columns)")
    splits = data if isinstance(data, Mapping) else {parsed.split or DEFAULT_SPLIT: data}
    by_split = {check_split_name(name): as_split_data(rows) for name, rows in splits.items()}
    info = {key: value for rows in reversed(list(splits.values())) for key, value in info_of(rows).items()}

    def make_feed(final: Options) -> DataFeed:
        needs_own_order = final.dedupe or final.keep_together
        ordered = by_split if needs_own_order else {name: rows.in_stored_order() for name, rows in by_split.items()}
        return DataFeed(ordered, is_dict=isinstance(data, Mapping) or bool(parsed.split), info=info)

    output = Folder.for_output(path, parsed.storage_options)
    with progress_for(progress) as shown:
        return run_job(job_for(make_feed, parsed, output), output, parsed, shown)
