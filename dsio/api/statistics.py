"""`stats`."""

from typing import Any, Unpack

from dsio.api import jobs
from dsio.api.display import progress_for
from dsio.api.stored import Path
from dsio.errors import OptionError, did_you_mean, no_such_split
from dsio.features.decode import MediaAccess
from dsio.options import Options
from dsio.options.commands import StatsArguments, options_of
from dsio.run.runner import open_run
from dsio.run.stage import WorkerEnv
from dsio.run.stats import profile
from dsio.storage import Folder, Storage
from dsio.storage.checksums import digest
from dsio.table.opening import open_dataset


def stats(
    path: Path, *, version: int | str | None = None, progress: bool = False, **options: Unpack[StatsArguments]
) -> dict[str, Any]:
    """For each column and field: nulls, range, quantiles and common values; for media, sizes and hours.

    They are under `["splits"][split]["columns"][name]`. It takes `split`, `columns`, and the engine's options.
    """
    parsed = Options.parse_for("stats", options_of(StatsArguments), options)
    folder = Folder.at(path, parsed.storage_options)
    found = open_dataset(folder, version).splits
    if parsed.split and parsed.split not in found:
        raise no_such_split(parsed.split, found)
    splits = {name: split.rows for name, split in found.items() if parsed.split in (None, name)}
    for rows in splits.values():
        for name in (name for name in parsed.columns or () if name not in rows.names):
            raise OptionError(f"--columns names {name!r}, which is no column{did_you_mean(name, rows.names)}")
    splits = {name: rows.with_columns(parsed.columns or rows.names) for name, rows in splits.items()}
    media = MediaAccess(Storage(parsed.source_options) if parsed.source_options else folder.storage, folder)
    env, engine = WorkerEnv(folder, media.storage), jobs.engine_choice(parsed)
    with progress_for(progress) as shown, open_run(env, digest("stats"), engine, shown, claims_output=False) as runner:
        return {"path": str(folder), "splits": profile(splits, media, runner)}
