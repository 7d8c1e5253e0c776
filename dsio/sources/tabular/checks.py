"""Refuses tables whose rows would not form one complete dataset."""

import os
import posixpath
import re
from collections.abc import Mapping

from dsio.sources.files import SourceFile, suffix
from dsio.sources.interface import PlanRequest
from dsio.sources.listing.incomplete import check_no_shard_is_missing
from dsio.sources.splits import DEFAULT_SPLIT, split_of_folder
from dsio.sources.tabular.formats import first_row
from dsio.sources.tabular.hub import Repository
from dsio.sources.tabular.partitions import without_partitions
from dsio.storage import urls

_OVERRIDE = "--kind table"
_MAX_TABLES_COMPARED = 8
# These formats keep replaced files beside the current ones, and only their logs say which files are current.
_MANAGED_TABLES = {
    "a Delta Lake table": re.compile(r"(^|/)_delta_log/"),
    "an Apache Iceberg table": re.compile(r"(^|/)metadata/[^/]*(\.metadata\.json(\.gz)?|version-hint\.text)$"),
    "an Apache Hudi table": re.compile(r"-\d+_\d+-\d+-\d+_\d{14,17}\.parquet$"),
    "an Apache Paimon table": re.compile(r"(^|/)snapshot/snapshot-\d+$"),
    "a Lance dataset": re.compile(r"(^|/)_versions/\d+\.manifest$"),
}


def _name_pattern(file: SourceFile) -> str:
    """Return the path without extension, partitions, numbers and ids, so that a table's shards get one key."""
    folder, name = posixpath.split(without_partitions(file))
    path = re.sub(r"[0-9a-f]*\d[0-9a-f]*", "", f"{folder}/{name.partition('.')[0]}")
    return re.sub(r"-(?:[a-f]{4,})?(?=-|$)", "", path)  # Parts of a UUID may have no digit.


def _evaluation_set(file: SourceFile) -> str:
    """Return a key that the files of one evaluation set share: its split folder, or else its name pattern."""
    folders = without_partitions(file).split("/")[:-1]
    depth = next((depth for depth, folder in enumerate(folders, 1) if split_of_folder(folder)), None)
    return "/".join(folders[:depth]) if depth else _name_pattern(file)


def _check_sets_stay_apart(request: PlanRequest, split: str, files: list[SourceFile]) -> None:
    """Refuse two evaluation sets that would be merged into one split. Training sets may be merged."""
    sets = list({_evaluation_set(file): file for file in files}.values())
    if len(sets) > 1 and split != DEFAULT_SPLIT and not request.reading.options.split:
        request.refuse_unless_plain(
            f"{sets[0].name} and {sets[1].name} are both put in {split!r}",
            f"To keep them apart, convert each with its own --split, and --append; to merge them, give {_OVERRIDE}",
        )


def _check_same_columns(request: PlanRequest, files: list[SourceFile]) -> None:
    series = list({_name_pattern(file): file for file in files}.values())[:_MAX_TABLES_COMPARED]
    if len(series) < 2:
        return
    first, *others = (first_row(request.reading, file).keys() for file in series)
    for file, names in zip(series[1:], others, strict=True):
        if names - first and first - names:
            request.refuse_unless_plain(
                f"{series[0].name} and {file.name} have other columns, and their rows are stacked, not joined",
                f"Give one of them as the source; to stack them, give {_OVERRIDE}",
            )
            return


def _hudi_folder(file: SourceFile) -> str | None:
    """Return the `.hoodie` folder above a local table, or None. Listings skip dot folders, so check the disk."""
    if file.archive or not urls.is_local(file.url):
        return None
    above = (file.url.rsplit("/", level + 1)[0] for level in range(file.name.count("/") + 1))
    return next(filter(os.path.isdir, (f"{folder}/.hoodie" for folder in above)), None)


def check_is_no_managed_table(request: PlanRequest) -> None:
    """Refuse Delta Lake and similar tables, whose files contain deleted rows, and unfinished Spark output."""
    data = request.without_media.where(lambda file: suffix(file) in ("parquet", "lance"))
    if not data:
        return
    names = (file.name for file in request.without_media)
    markers = ((name, title) for name in names for title, marker in _MANAGED_TABLES.items() if marker.search(name))
    hudi = _hudi_folder(data[0])
    if found := (hudi, "an Apache Hudi table") if hudi else next(markers, None):
        request.refuse_unless_plain(
            f"{found[0]} belongs to {found[1]}, whose files also hold deleted and replaced rows",
            f"Export its current version as plain Parquet first. To read every file as it is, give {_OVERRIDE}",
        )
    if unfinished := next((file for file in data if "/_temporary/" in f"/{file.name}"), None):
        request.refuse_unless_plain(
            f"{unfinished.name} is from a Spark or Hadoop job that has not finished",
            f"Let it finish, or remove _temporary. To read every file as it is, give {_OVERRIDE}",
        )


def check_tables(request: PlanRequest, found: Repository, splits: Mapping[SourceFile, str]) -> None:
    """Refuse missing shards, merged evaluation sets, mismatched columns and unfollowed dataset card settings.

    `splits` includes the tables that the dataset has already.
    """
    for problem, advice in found.problems:
        request.refuse_unless_plain(problem, f"{advice}; to go on without that, give {_OVERRIDE}")
    check_no_shard_is_missing(request, splits, _OVERRIDE)
    for split in () if found.has_configs else dict.fromkeys(splits.values()):
        files = [file for file in splits if splits[file] == split]
        _check_sets_stay_apart(request, split, files)
        _check_same_columns(request, files)
