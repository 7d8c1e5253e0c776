"""Provides the public functions that edit a stored dataset: `update`, `delete` and `compact`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from dsio.api.display import progress_for
from dsio.api.recipes import recorded_options, shortened
from dsio.errors import OptionError
from dsio.filters import RowFilter
from dsio.filters.assignments import read_assignments
from dsio.ops.edit.assigning.values import Assignments
from dsio.ops.edit.compact import Compact
from dsio.ops.edit.delete import Delete
from dsio.ops.edit.edit import Edit, Editor
from dsio.ops.edit.keys import KeyedTable
from dsio.ops.edit.new_values import MapValues, TableValues
from dsio.ops.edit.update import Update
from dsio.options import Options
from dsio.options.commands import CompactArguments, DeleteArguments, UpdateArguments, options_of
from dsio.options.declaration import dashed
from dsio.options.engine import EngineOptions
from dsio.options.read import TableArguments
from dsio.options.write import WriteOptions
from dsio.runtime.report import Report
from dsio.schema import annotations
from dsio.schema.types import Columns
from dsio.steps.interface import Step
from dsio.steps.place_media import PlaceMedia
from dsio.steps.transcode import Transcode
from dsio.storage import Folder, Storage
from dsio.storage.urls import Location
from dsio.table.media_rule import MediaRule
from dsio.table.opening import open_dataset


def _run(edit: Edit, folder: Folder, options: Options, progress: bool, arguments: dict[str, Any]) -> Report:
    """Run an update, delete or compaction, and record its options and the extra `arguments` in the commit."""
    source = Storage(options.source_options) if options.source_options else folder.storage
    recorded = {name: shortened(value) for name, value in arguments.items() if value is not None}
    recorded |= recorded_options(options)
    with progress_for(progress) as shown:
        writing, engine = options.group(WriteOptions), options.group(EngineOptions)
        return Editor(folder, source, writing, engine, shown, recorded).run(edit)


def _keyed_table(*arguments: Any, **options: Any) -> KeyedTable:
    from dsio.api.keyed_tables import keyed_table  # It imports the readers of every table format.

    return keyed_table(*arguments, **options)


def _refuse_without_table(given: dict[str, Any]) -> None:
    for name in ("on", "columns", "null", "all_matches", *options_of(TableArguments), "rename"):
        if given.get(name) is not None:
            hint = "; --reads names the columns that a map is given" if name == "columns" else ""
            raise OptionError(f"{dashed(name)} is about a table, and there is no --from{hint}")


def update(
    path: Location,
    *,
    set: str | Sequence[str] | Mapping[str, Any] | None = None,
    map: Any = None,
    reads: str | Iterable[str] | None = None,
    table: Any = None,
    on: str | Iterable[str] | None = None,
    where: Any = None,
    null: str | None = None,
    all_matches: bool = False,
    overwrite: bool = False,
    progress: bool = False,
    **options: Unpack[UpdateArguments],
) -> Report:
    """Add or replace columns, with values that an expression gives, a function returns or a table contains.

    Args:
        path: The dataset's folder or URL.
        set: An assignment such as "ratio = width / height", a list of them, or a dict of columns and expressions.
        map: A function or class that takes a row and returns the columns to set. Rows that it has mapped are skipped.
        reads: The columns that `map` is given. By default it is given all.
        table: A file, rows, a dict of lists, or a pandas or Arrow table. A value that it lacks stays as it is.
        on: The column of keys in `table` and in the dataset, or several for a compound key.
        where: A filter. Only the rows that match it are updated.
        null: The text that stands for null in a CSV. With "", every missing value sets null.
        all_matches: Whether one key of `table` may update several rows.
        overwrite: Whether to apply `map` or `set` to rows that have had it, even if it then reads its own results.
        progress: Whether to show progress on stderr.
        **options: The other options of `dsio update`, such as `split`, `batch_size` and `dry_run`.
    """
    if sum(source is not None for source in (set, map, table)) != 1:
        hint = (
            ". To change only a column's type, also assign it to itself, as in --set 'label = label'. "
            "Or give --features to dsio convert, which writes a new dataset"
        )
        wants_types = map is None and set is None and options.get("features")
        raise OptionError(f"update takes either --map, or --set, or --from with --on{hint if wants_types else ''}")
    if table is None:
        _refuse_without_table({**options, "on": on, "null": null, "all_matches": all_matches or None})
    if isinstance(where, list | tuple) and not where:
        raise OptionError("where is empty; to update all rows, leave it out")
    if map is None and reads is not None:
        raise OptionError("--reads is about the map, and there is no --map")
    given = {**options, "map": map} | ({"mode": "overwrite"} if overwrite else {})
    parsed = Options.parse_for("update", [*options_of(UpdateArguments), "map"], given)
    folder, transcodes = Folder.at(path, parsed.storage_options), parsed.image or parsed.audio or parsed.video
    declared: Columns = parsed.features
    if annotations.contains_annotations(declared):
        stored = next(iter(open_dataset(folder).splits.values())).rows.features
        declared = annotations.whole_columns(declared, stored)
    values: MapValues | TableValues | Assignments
    targets = None
    if set is not None:
        if transcodes:
            raise OptionError("--set gives no new media to transcode; use --map, or --from with --file-column")
        values = Assignments(read_assignments(set))
        targets = ",".join(text.target for text in values.texts)
    elif map is None:
        values = TableValues(_keyed_table(table, on, folder, parsed, gives_values=True, null=null))
    else:
        from dsio.api import jobs  # It imports all the sources and steps, which `--set` need not wait for.

        function, parsed = jobs.load_map(parsed)
        step = jobs.map_step(function, parsed, tuple(jobs.transcode_settings(parsed)), is_last=True)
        step = replace(
            step, declared=declared, is_for_update=True, why_rows_must_align="an update must give one row for each"
        )
        values = MapValues(step, Options.parse({"columns": reads}).columns)
    steps: list[Step] = [Transcode(parsed.image, parsed.audio, parsed.video, parsed.media)] if transcodes else []
    steps.append(PlaceMedia(MediaRule(parsed.media, folder.url), check=False, looks_up_beside_bytes=True))
    row_filter = None if where is None else RowFilter(where)
    edit = Update(values, declared, steps, parsed.max_rejected, parsed.split, row_filter, all_matches)
    # The filter and the expressions are not recorded: they may quote values that a later delete must erase.
    return _run(edit, folder, parsed, progress, {"set": targets, "reads": reads, "on": on})


def delete(
    path: Location,
    *,
    where: Any = None,
    table: Any = None,
    on: str | Iterable[str] | None = None,
    progress: bool = False,
    **options: Unpack[DeleteArguments],
) -> Report:
    """Delete rows permanently, from every file in the dataset's folder except those of tagged versions.

    Args:
        path: The dataset's folder or URL.
        where: A filter that chooses the rows.
        table: A file or Python data with the keys of the rows, instead of `where`.
        on: The column of keys in `table` and in the dataset, or several for a compound key.
        progress: Whether to show progress on stderr.
        **options: The other options of `dsio delete`, such as `split`, `max_removed` and `dry_run`.
    """
    if (where is None) == (table is None) or (isinstance(where, list | tuple) and not where):
        raise OptionError("delete takes either --where, or --from with --on")
    parsed = Options.parse_for("delete", options_of(DeleteArguments), options)
    if table is None:
        _refuse_without_table({**options, "on": on})
    folder = Folder.at(path, parsed.storage_options)
    chosen = _keyed_table(table, on, folder, parsed, gives_values=False) if where is None else RowFilter(where)
    # The filter is not recorded: it may quote the values that this delete must erase.
    return _run(Delete(chosen, parsed.split), folder, parsed, progress, {"on": on})


def compact(path: Location, *, progress: bool = False, **options: Unpack[CompactArguments]) -> Report:
    """Merge small shards, and move added columns into the shards so that other tools see them.

    Args:
        path: The dataset's folder or URL.
        progress: Whether to show progress on stderr.
        **options: The options of `dsio compact`, such as `shard_size` and `dry_run`.
    """
    parsed = Options.parse_for("compact", options_of(CompactArguments), options)
    return _run(Compact(parsed.shard_size), Folder.at(path, parsed.storage_options), parsed, progress, {})
