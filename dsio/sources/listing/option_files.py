"""Finds the files that options name in addition to the source: the tables of `--metadata`, and media roots."""

import os
from collections.abc import Sequence

from dsio.errors import OptionError
from dsio.options.read import ReadOptions
from dsio.sources.files import SourceFile
from dsio.sources.interface import PlanRequest, Tick
from dsio.sources.listing.patterns import Listing, NoFilesError, check_name, list_sources
from dsio.storage import Storage, urls


def _in_source(location: str, files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the files whose name equals this relative path, or else those whose name ends with it."""
    if not urls.is_local(location) or os.path.isabs(location):
        return []
    name = os.path.normpath(location)
    return [file for file in files if file.name == name] or [file for file in files if file.name.endswith(f"/{name}")]


def list_beside(
    options: ReadOptions, folders: list[str], listing: Listing, output: str | None, storage: Storage, tick: Tick
) -> list[SourceFile]:
    """List the `--metadata` tables, the media roots and `folders`, except the files that `listing` has already."""
    found: list[SourceFile] = []
    for _, location in options.metadata:
        url = urls.absolute(location)
        if not _in_source(location, listing.files) and (info := storage.stat(url)):
            check_name(url)
            found.append(SourceFile(url, info.size, info.stamp, urls.base_name(url)))
    for root in dict.fromkeys([*(root for _, root in options.media_root), *folders]):
        if urls.is_web(root):
            raise OptionError(f"{urls.public(root)} cannot be listed; download web URLs first, with img2dataset")
        if not any(root == whole or root.startswith(f"{whole}/") for whole in listing.folders):
            try:
                found += list_sources([root], storage, tick).files
            except NoFilesError:
                raise OptionError(f"the media root {urls.public(root)} does not exist, or is empty") from None
    by_url = {file.url: file for file in reversed(found)}
    for file in listing.files if found else ():
        by_url.pop(file.url, None)
    return [file for file in reversed(by_url.values()) if not (output and file.url.startswith(f"{output}/"))]


def _resolve(location: str, request: PlanRequest) -> list[SourceFile]:
    url = urls.absolute(location)
    return _in_source(location, request.files) or [file for file in request.reachable_files if file.url == url]


def are_given_tables_listed(request: PlanRequest) -> bool:
    """Return whether every `--metadata` table is among the listed files, which one inside a closed archive is not."""
    return all(_resolve(location, request) for _, location in request.reading.options.metadata)


def given_tables(request: PlanRequest) -> list[tuple[str, SourceFile]]:
    """Return the split ("" if none was given) and the file of each table that `--metadata` names in `request`."""
    tables = []
    for split, location in request.reading.options.metadata:
        found = _resolve(location, request)
        if not found:
            raise OptionError(
                f"--metadata names {urls.public(location)}, which is no file, in the source or outside it"
            )
        if len(found) > 1:
            raise OptionError(
                f"--metadata {location} could be {found[0].name} or {found[1].name}; give more of its path"
            )
        tables.append((split, found[0]))
    if len({file for _, file in tables}) < len(tables):
        raise OptionError("--metadata names one table twice")
    return tables
