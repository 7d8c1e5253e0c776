"""Tells the published files of `dsio push` from those of an unfinished push, where the source lacks the card."""

from contextlib import suppress

import msgspec

from dsio.errors import MissingFileError, SourceError
from dsio.sources.files import SourceFile
from dsio.storage import Storage, urls
from dsio.storage.backends.hub import location
from dsio.table.layout import HUB_RECORD


class _Config(msgspec.Struct):
    """Has the parts of `dsio.ops.export.hub.record.ConfigRecord` that a reader needs."""

    files: dict[str, msgspec.Raw] = {}
    splits: dict[str, list[str]] = {}


class _Record(msgspec.Struct):
    configs: dict[str, _Config] = {}


def _configs(root: str, storage: Storage) -> list[_Config]:
    url = urls.join(root, HUB_RECORD)
    try:
        with suppress(MissingFileError):
            return list(msgspec.json.decode(storage.read(url), type=_Record).configs.values())
    except ValueError as error:
        raise SourceError(f"{url} is damaged ({error}); give the whole repository as the source") from None
    return []


def by_publication(tables: list[SourceFile], storage: Storage) -> tuple[list[SourceFile], list[SourceFile]]:
    """Return the tables that are data, and those that a push has only begun to add, or has yet to delete.

    Pushed files come in the order of their rows, which their names do not tell.
    """
    roots = {at.root for table in tables if (at := location.parse(table.url))}
    if not roots:
        return tables, []
    written, listed = set[str](), list[str]()
    for root in sorted(roots):
        for config in _configs(root, storage):
            written.update(urls.join(root, name) for name in config.files)
            listed += [urls.join(root, name) for names in config.splits.values() for name in names]
    places = {url: place for place, url in enumerate(listed)}
    hidden = written - places.keys()
    published = [table for table in tables if table.url not in hidden]
    if not published:
        raise SourceError(f"{tables[0].url} belongs to an unfinished push; let that finish")
    published.sort(key=lambda table: places.get(table.url, len(places)))
    return published, [table for table in tables if table.url in hidden]
