"""Removing the names of source files from earlier commits, which are never deleted."""

from contextlib import suppress

import msgspec
from msgspec.structs import replace

from dsio.errors import MissingFileError
from dsio.table import layout, versions
from dsio.table.inputs import erased_url
from dsio.table.records import ANY_NAME, FORMAT_VERSION, Version
from dsio.table.snapshot import Snapshot


def _redacted(version: Version, sources: set[str]) -> Version:
    named = [source if source in sources else erased_url(source) for source in version.operation.sources]
    inputs = [replace(ref, names=ANY_NAME) if ref.names else ref for ref in version.inputs]
    return replace(version, operation=replace(version.operation, sources=named), inputs=inputs)


def _redacted_format_1(data: bytes, sources: set[str]) -> bytes | None:
    commit, is_changed = msgspec.json.decode(data), False
    for part in commit["contents"]["parts"]:
        named = [erased_url(source) if erased_url(source) in sources else source for source in part["sources"]]
        is_changed |= named != part["sources"]
        part["sources"] = named
    return msgspec.json.encode(commit) if is_changed else None


def redact_commits(newest: Snapshot) -> None:
    """Rewrite each earlier commit that names a source which the dataset no longer has on record.

    Its rows, its schema and its options stay as they are, so a tag keeps its version whole.
    """
    folder, sources = newest.folder, set(newest.sources())

    def redact(number: int) -> None:
        snapshot, name = versions.read(folder, number), layout.commit_name(number)
        if snapshot is None:
            return
        if snapshot.format_version < FORMAT_VERSION:
            data = _redacted_format_1(folder.read(name), sources)
        else:
            version = _redacted(snapshot.version, sources)
            data = None if version == snapshot.version else versions.encode(version)
        if data is not None:
            # Another process that is finishing the same delete may take the unfinished file.
            with suppress(MissingFileError):
                folder.write(name, data)
                folder.sync([name])

    list(folder.overlapped(redact, range(1, newest.number)))
