"""Lists a dataset's versions, finds one by number or tag, and adds and deletes tags."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from dsio.errors import DatasetError, OptionError
from dsio.storage import Folder
from dsio.table import files, layout, tags, versions
from dsio.table.maintenance import post_commit, removal, replaced
from dsio.table.snapshot import Snapshot


@dataclass(frozen=True)
class VersionInfo:
    """Describes one version. A version is `available` as long as its files are kept."""

    number: int
    created: str
    operation: str
    rows: int
    tags: list[str]
    available: bool

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def _has_its_files(snapshot: Snapshot) -> bool:
    try:
        fragments = [fragment for split in snapshot.version.splits for fragment in snapshot.fragments(split)]
        ingests = snapshot.ingests([ref for ref in snapshot.version.inputs if ref.has_input_lists])
        media = {file.name for file in files.with_media(snapshot.folder, fragments) if layout.is_media(file.name)}
    except DatasetError:
        return False
    needed = [part.shard for fragment in fragments if fragment.rows for part in fragment.parts()]
    needed += [listed.file for ingest in ingests for listed in ingest.input_lists]
    has_shards = all(files.find_shard(snapshot.folder, file.name) for file in needed)
    return has_shards and len(snapshot.folder.stat_all(media)) == len(media)


def _is_available(snapshot: Snapshot, head: versions.Head, is_tagged: bool) -> bool:
    is_part_of_newest = head.snapshot is not None and snapshot.number >= head.snapshot.version.whole_since
    return is_tagged or is_part_of_newest or _has_its_files(snapshot)


def _read(folder: Folder, head: versions.Head, number: int) -> Snapshot | None:
    return head.snapshot if number == head.number else versions.read(folder, number)


def _head(folder: Folder) -> versions.Head:
    head = versions.head(folder)
    if not head.number:
        raise versions.no_dataset(folder)
    return head


def describe(snapshot: Snapshot, tagged: dict[str, int], available: bool = True) -> VersionInfo:
    """Summarise a version for `dsio versions`. `tagged` maps each tag to its version number."""
    version = snapshot.version
    names = [name for name, number in tagged.items() if number == version.number]
    return VersionInfo(version.number, version.created, version.operation.name, version.rows, names, available)


def list_versions(folder: Folder) -> list[VersionInfo]:
    head, tagged = _head(folder), tags.read_all(folder)

    def info_of(number: int) -> VersionInfo:
        snapshot = _read(folder, head, number)
        if snapshot is None:
            return VersionInfo(number, "", "damaged", 0, [name for name in tagged if tagged[name] == number], False)
        return describe(snapshot, tagged, _is_available(snapshot, head, number in tagged.values()))

    return list(folder.map_requests(info_of, sorted({*versions.numbers(folder), head.number})))


def find(folder: Folder, version: int | str) -> Snapshot:
    """Return the version with this number or tag. Raise `DatasetError` if its files have been removed."""
    head, listing = _head(folder), versions.shell_command("versions", folder)
    is_number = str(version).isascii() and str(version).isdigit()
    if not is_number and not tags.is_name(version):
        raise OptionError(f"a version is a number or a tag's name, not {version!r}")
    number = int(version) if is_number else tags.read(folder, str(version))
    if number is None:
        raise DatasetError(f"{folder} has no tag {version!r}; its tags are: {', '.join(tags.names(folder)) or 'none'}")
    if not 1 <= number <= head.number:
        raise DatasetError(f"{folder} has no version {number}; the newest is {head.number}")
    snapshot = _read(folder, head, number)
    if snapshot is None:
        raise DatasetError(
            f"{folder}/{layout.commit_name(number)} is cut or damaged. For the other versions: {listing}"
        )
    if not _is_available(snapshot, head, is_tagged=not is_number):
        raise DatasetError(
            f"version {number} of {folder} is no longer available: no tag kept its files. For those that are: {listing}"
        )
    return snapshot


def add_tag(folder: Folder, name: str) -> VersionInfo:
    """Tag the newest version, so that its files are kept."""
    tags.file_of(name)
    while True:
        snapshot = post_commit.finalized_head(folder).readable()
        if snapshot is None:
            raise versions.no_dataset(folder)
        number = tags.read(folder, name) or tags.create(folder, name, snapshot.number)
        if number != snapshot.number:
            raise DatasetError(
                f"the tag {name} keeps version {number} of {folder} already. Choose another name, or first: "
                f"{versions.shell_command('tag', folder, name, '--delete')}"
            )
        if versions.is_newest(snapshot):  # Every later commit will then see the tag before it removes anything.
            return describe(snapshot, tags.read_all(folder))
        folder.delete_all([tags.file_of(name)])


def delete_tag(folder: Folder, name: str) -> None:
    """Delete a tag and the files that only it kept. If damaged metadata prevents listing them, gc removes them.

    The files are listed before the tag is deleted, so that the same command can finish the work after a kill.
    """
    _head(folder)
    freed_list = tags.freed_list_of(name)
    if not folder.stat_all([tags.file_of(name), freed_list]):
        raise DatasetError(f"{folder} has no tag {name!r}; its tags are: {', '.join(tags.names(folder)) or 'none'}")
    freed = replaced.files_in(folder, [freed_list])
    with suppress(DatasetError):
        snapshot, newest = find(folder, name), versions.require_newest(folder)
        if snapshot.number < newest.version.whole_since:
            freed.update(snapshot.files())
            files.write_record(folder, freed_list, sorted(freed))
    folder.delete_all([tags.file_of(name)])
    with suppress(DatasetError):
        post_commit.finalized_head(folder)  # A killed delete has more to remove than the tag's files.
        removal.remove(folder, superseded=freed)
        removal.resolve_aside(folder)
    folder.delete_all([freed_list])
