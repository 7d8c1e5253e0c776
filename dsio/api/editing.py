"""`update`, `delete` and `compact`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from dsio.api import jobs, keyed_tables, table_reading
from dsio.api.display import progress_for
from dsio.api.stored import Path
from dsio.errors import OptionError
from dsio.filters import RowFilter
from dsio.options import Options
from dsio.run.editing.compact import Compact
from dsio.run.editing.delete import Delete
from dsio.run.editing.edit import Edit, Editor
from dsio.run.editing.new_values import Joined, Mapped
from dsio.run.editing.update import Selection, Update
from dsio.run.report import Report
from dsio.steps.interface import Step
from dsio.steps.place_media import PlaceMedia
from dsio.steps.transcode import Transcode
from dsio.storage import Folder, Storage, urls
from dsio.table.media_rule import MediaRule

_OF_ANY_EDIT = ("dry_run", "fsync")
_OF_A_TABLE = (*table_reading.OPTIONS, "rename")
_OF_A_MAP = ("map", "batch_size", "map_timeout", "cpus", "gpus", "mode")
_OF_NEW_VALUES = ("columns", "features", "media", "image", "audio", "video", "max_rejected", "keep_old")


def _run(edit: Edit, folder: Folder, options: Options, progress: bool, described: dict[str, Any]) -> Report:
    source = Storage(options.source_options) if options.source_options else folder.storage
    given = {name: f"{urls.public(str(value)):.200}" for name, value in described.items() if value is not None}
    with progress_for(progress) as shown:
        writing, engine = jobs.writing_of(options), jobs.engine_of(options)
        return Editor(folder, source, writing, engine, shown, options.shard_size, given | jobs.described(options)).run(
            edit
        )


def _refuse_without_table(given: dict[str, Any]) -> None:
    for name in ("on", "columns", "null", "all_matches", *_OF_A_TABLE):
        if given.get(name) is not None:
            hint = "; --reads names the columns that a map is given" if name == "columns" else ""
            raise OptionError(f"--{name.replace('_', '-')} is about a table, and there is no --from{hint}")


def update(
    path: Path,
    *,
    map: Any = None,
    reads: str | Iterable[str] | None = None,
    table: Any = None,
    on: str | Iterable[str] | None = None,
    where: Any = None,
    null: str | None = None,
    all_matches: bool = False,
    overwrite: bool = False,
    progress: bool = False,
    **options: Any,
) -> Report:
    """Add or replace columns, with the values that a function returns or that a table holds.

    Args:
        path: The dataset.
        map: A function or a class that takes a row and returns the columns to set. Rows that have had it are skipped.
        reads: The columns that `map` is given. By default it is given all.
        table: A file, rows, a dict of lists, or a pandas or Arrow table. A value that it lacks stays as it is.
        on: The column of keys in `table` and in the dataset, or several for a compound key.
        where: A filter. Only the rows that match it are updated.
        null: The text that spells null in a CSV. With "", every missing value sets null.
        all_matches: Lets one key of `table` update several rows.
        overwrite: Also maps the rows that have had `map`, even where it then reads its own earlier results.
        progress: Shows progress on stderr.
        options: The other options, which docs/editing.md lists.
    """
    if (map is None) == (table is None):
        raise OptionError("update takes either --map, or --from with --on")
    if table is None:
        _refuse_without_table(options | {"on": on, "null": null, "all_matches": all_matches or None})
    if isinstance(where, list | tuple) and not where:
        raise OptionError("where is empty; to update all rows, leave it out")
    if map is None and reads is not None:
        raise OptionError("--reads is about the map, and there is no --map")
    options |= {"map": map, "mode": "overwrite"} if overwrite else {"map": map}
    names = (*_OF_ANY_EDIT, *_OF_A_TABLE, *_OF_A_MAP, *_OF_NEW_VALUES, "split")
    parsed = Options.parse_among(options, names, "update")
    folder, requests = Folder.at(path, parsed.storage_options), jobs.requests_of(parsed)
    values: Mapped | Joined
    if map is None:
        values = Joined(keyed_tables.keyed_table(table, on, folder, parsed, gives_values=True, null=null))
        values.check()
    else:
        step = jobs.map_step(jobs.load_map(map), parsed, tuple(requests), is_last=True)
        step = replace(step, is_for_update=True, why_rows_must_align="an update must give one row for each")
        values = Mapped(step, Options.parse({"columns": reads}).columns)
    media_steps: list[Step] = [Transcode(parsed.image, parsed.audio, parsed.video, parsed.media)] if requests else []
    media_steps.append(PlaceMedia(MediaRule(parsed.media, folder.url), check=False, looks_up_beside_bytes=True))
    selection = Selection(parsed.split, None if where is None else RowFilter(where), all_matches)
    edit = Update(values, parsed.features, media_steps, parsed.max_rejected, selection)
    # The filter is not recorded: it may quote what is later taken down.
    return _run(edit, folder, parsed, progress, {"reads": reads, "on": on})


def delete(
    path: Path,
    *,
    where: Any = None,
    table: Any = None,
    on: str | Iterable[str] | None = None,
    progress: bool = False,
    **options: Any,
) -> Report:
    """Remove the rows that match the filter `where`, or whose key `on` is in `table`, with their bytes."""
    if (where is None) == (table is None) or (isinstance(where, list | tuple) and not where):
        raise OptionError("delete takes either --where, or --from with --on")
    parsed = Options.parse_among(options, (*_OF_ANY_EDIT, *_OF_A_TABLE, "split", "max_removed"), "delete")
    if table is None:
        _refuse_without_table(options | {"on": on})
    folder = Folder.at(path, parsed.storage_options)
    chosen = (
        keyed_tables.keyed_table(table, on, folder, parsed, gives_values=False) if where is None else RowFilter(where)
    )
    # The filter is not recorded: it may quote what is to be taken down.
    return _run(Delete(chosen, parsed.split), folder, parsed, progress, {"on": on})


def compact(path: Path, *, progress: bool = False, **options: Any) -> Report:
    """Join small shards up to `shard_size`, and fold column files in, so that other tools see all columns."""
    parsed = Options.parse_among(options, (*_OF_ANY_EDIT, "shard_size", "keep_old"), "compact")
    return _run(Compact(parsed.shard_size), Folder.at(path, parsed.storage_options), parsed, progress, {})
