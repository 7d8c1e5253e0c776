"""Stored files against their records: writing, reading and checking them."""

from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from dsio.errors import DatasetError, MissingFileError
from dsio.storage import FileInfo, Folder, urls
from dsio.storage.checksums import checksum, hash_file, uploading
from dsio.storage.parallel import in_threads
from dsio.table import layout
from dsio.table.records import Fragment, MediaLinks, StoredFile

T = TypeVar("T")

REPAIR = "Run the command that made the dataset again to repair it"
_BYTES_WORTH_A_THREAD = 2**20


def write_checked(folder: Folder, name: str, data: bytes) -> StoredFile:
    """Store a small file, and note its checksum."""
    folder.write(name, data)
    return StoredFile(name, len(data), checksum(data))


def read_checked(folder: Folder, file: StoredFile) -> bytes:
    """What `write_checked` stored, if its checksum still holds."""
    data = folder.read_if_present(check_inside(folder, "a record", file.name))
    if data is None:
        raise gone(folder, file.name)
    if checksum(data) != file.checksum:
        raise DatasetError(f"{folder}/{file.name} is damaged: its checksum differs. {REPAIR}")
    return data


def write_record(folder: Folder, name: str, record: Any) -> StoredFile:
    """Store it as JSON."""
    return write_checked(folder, name, msgspec.json.encode(record))


def read_record(folder: Folder, file: StoredFile, kind: type[T]) -> T:
    """What `write_record` stored, if its checksum still holds."""
    return msgspec.json.decode(read_checked(folder, file), type=kind)


def read_links(folder: Folder, fragment: Fragment) -> MediaLinks:
    """The media that a fragment's rows hold only the path of."""
    whole = MediaLinks([], {})
    for part in fragment.parts():
        if file := part.links or (part.receipt if part.copied else None):
            links = read_record(folder, file, MediaLinks)
            whole = MediaLinks(whole.media + links.media, whole.referenced | links.referenced)
    return whole


def with_media(folder: Folder, fragments: list[Fragment]) -> list[StoredFile]:
    """All files of these fragments."""
    with_copies = [fragment for fragment in fragments if fragment.has_copies]
    links = folder.overlapped(lambda fragment: read_links(folder, fragment), with_copies)
    return [file for fragment in fragments for file in fragment.files()] + [file for it in links for file in it.media]


def check_inside(folder: Folder, where: str, name: Any) -> str:
    """Refuse a name, read from a file, that leads out of the dataset."""
    is_relative = isinstance(name, str) and not name.startswith("/") and urls.is_local(name)
    if not is_relative or ".." in name.replace("\\", "/").split("/"):
        raise DatasetError(f"{where} of {folder} names {name!r}, which lies outside the dataset's folder")
    return str(name)


def gone(folder: Folder, name: str) -> DatasetError:
    """The error for a file that should be there."""
    return DatasetError(
        f"{folder}/{name} is missing. If the dataset was replaced since it was opened, open it again. {REPAIR}"
    )


def find_shard(folder: Folder, name: str) -> FileInfo | None:
    """Wherever it lies now: a shard that only a tag needs has left its split's folder."""
    return next(filter(None, (folder.storage.stat(folder / place) for place in layout.places(name))), None)


def fault(folder: Folder, file: StoredFile, found: FileInfo | None, hashed: bool) -> str | None:
    """What is wrong with a file, if anything."""
    if found is None:
        return "missing"
    if found.size != file.size:
        return f"{'cut' if found.size < file.size else 'damaged'}: it has {found.size:,} bytes, not {file.size:,}"
    try:
        if hashed and hash_file(folder.storage, found.url, found.size) != file.checksum:
            return "damaged: its checksum differs"
    except MissingFileError:
        return "missing"
    return None


def check_shard(folder: Folder, shard: StoredFile) -> None:
    """Before its rows are written anew: that would give any damage a fresh checksum."""
    found = find_shard(folder, shard.name)
    if found is None:
        raise gone(folder, shard.name)
    if problem := fault(folder, shard, found, hashed=True):
        raise DatasetError(f"{folder}/{shard.name} is {problem}. {REPAIR}")


def fetch_shard(folder: Folder, shard: StoredFile, target: Folder) -> None:
    """Like `check_shard`, and leaves a copy under its name in `target`, so that it need not be fetched again."""
    found = find_shard(folder, check_inside(folder, "a manifest", shard.name))
    if found is None:
        raise gone(folder, shard.name)
    if problem := fault(folder, shard, found, hashed=False):
        raise DatasetError(f"{folder}/{shard.name} is {problem}. {REPAIR}")
    with uploading(target.storage, target / shard.name, shard.size) as copy:
        copy.take_file(folder.storage, found.url, found.size)
        if copy.checksum != shard.checksum:
            raise DatasetError(f"{folder}/{shard.name} is damaged: its checksum differs. {REPAIR}")


def not_whole(folder: Folder, files: Iterable[StoredFile]) -> set[str]:
    """The names of those that cannot be reused. Nothing waited for a disk to sync, so there the content is checked."""
    by_name = {file.name: file for file in files}
    present = folder.stat_all(by_name)

    def check(file: StoredFile) -> str | None:
        is_record = file.name.startswith(layout.STATE) and not file.name.startswith((layout.RUNS, layout.COLUMNS))
        is_hashed = folder.is_local or is_record
        return file.name if fault(folder, file, present.get(file.name), is_hashed) else None

    large = [file for file in by_name.values() if file.size >= _BYTES_WORTH_A_THREAD]
    small = [file for file in by_name.values() if file.size < _BYTES_WORTH_A_THREAD]
    return {*filter(None, in_threads(check, large)), *filter(None, folder.overlapped(check, small))}


def whole_groups(folder: Folder, groups: list[tuple[list[Fragment], list[StoredFile]]]) -> list[bool]:
    """For each group of fragments and further files, whether all of it can be reused."""

    def files_of(group: tuple[list[Fragment], list[StoredFile]]) -> list[StoredFile] | None:
        try:
            return with_media(folder, group[0]) + group[1]
        except DatasetError:
            return None

    listed = list(folder.overlapped(files_of, groups))
    bad = not_whole(folder, (file for files in listed for file in files or ()))
    return [files is not None and not any(file.name in bad for file in files) for files in listed]
