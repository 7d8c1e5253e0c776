"""`export`."""

from typing import Unpack

from dsio.api import jobs
from dsio.api.display import progress_for
from dsio.api.stored import Path
from dsio.errors import OptionError
from dsio.options import Options
from dsio.options.commands import ExportArguments, options_of
from dsio.run import export as exporting
from dsio.run.report import Report
from dsio.storage import Folder, Storage
from dsio.table.opening import open_dataset


def export(
    path: Path,
    out: Path,
    *,
    format: str = "webdataset",
    version: int | str | None = None,
    overwrite: bool = False,
    progress: bool = False,
    **options: Unpack[ExportArguments],
) -> Report:
    """Write a version as tars of about `shard_size` in `out/<split>/`, with the index files of their usual readers.

    `storage_options` reach `out`, and the dataset too unless `source_options` are given.
    """
    if format != "webdataset":
        raise OptionError(f"export writes webdataset, not {format!r}; for Arrow or Parquet, use dsio convert")
    if overwrite:
        options["mode"] = "overwrite"
    parsed = Options.parse_for("export", options_of(ExportArguments), options)
    folder = Folder.at(path, parsed.source_options or parsed.storage_options)
    with progress_for(progress) as shown:
        return exporting.export(
            open_dataset(folder, version),
            folder,
            Folder.at(out, parsed.storage_options),
            source=Storage(folder.storage.options),
            split=parsed.split,
            tar_size=parsed.shard_size,
            writing=jobs.write_settings(parsed),
            engine=jobs.engine_choice(parsed),
            progress=shown,
        )
