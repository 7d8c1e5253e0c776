"""Replaces the zips and tars in a listing with their members."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from dsio.errors import SourceError
from dsio.media.kinds import KINDS
from dsio.sizes import counted
from dsio.sources.archives.compression import Unpacked
from dsio.sources.files import UNPACKED, ArchiveMember, SourceFile, SourceFiles, archive_of, is_hidden, suffix
from dsio.sources.interface import PlanRequest
from dsio.sources.listing.side_files import is_harmless
from dsio.sources.splits import split_of_path
from dsio.sources.tabular.formats import is_metadata
from dsio.sources.tar import is_tar, tar_stem
from dsio.sources.tar.headers import BLOCK, Kind
from dsio.sources.tar.index import read_index
from dsio.sources.tar.samples import follow_links
from dsio.sources.tar.stream import detect_compression
from dsio.storage import urls
from dsio.storage.checksums import digest
from dsio.storage.file_index import FileIndex
from dsio.storage.parallel import in_threads

_MAX_RATIO = 1000  # the largest compression ratio allowed; media has about 1, and text about 20
_FREE_BYTES = 2**30  # any file may unpack to this much, whatever its ratio
_MAX_NESTING = 3


@dataclass
class ArchiveContents:
    """Lists a source's files after its archives are opened."""

    files: FileIndex[SourceFile]
    passed_over: list[SourceFile] = field(default_factory=list)  # members whose name is a duplicate, or contains `..`

    def warnings(self) -> list[str]:
        if not self.passed_over:
            return []
        noun = "tar member" if isinstance(self.passed_over[0], ArchiveMember) else "zip member"
        return [
            f"ignored {counted(len(self.passed_over), noun)} whose name another file has, or leaves the archive's "
            f"folder, such as {self.passed_over[0].name}"
        ]


def unpacked_to_scratch(request: PlanRequest, file: SourceFile, packed_as: str | None) -> ArchiveMember:
    """Decompress a file into temporary storage, so that units can seek in it, and return that copy."""
    files, shown = request.reading.files, urls.public(file.url)

    def blocks() -> Iterator[bytes]:
        size = 0
        with Unpacked(lambda: files.open(file.url, sequential=True), packed_as, shown) as stream:
            while block := stream.read(2**22):
                size += len(block)
                if size > _FREE_BYTES + _MAX_RATIO * file.size:
                    raise SourceError(f"{shown} unpacks to more than {_MAX_RATIO:,} times its size, which is the limit")
                yield block

    files.add([file])
    key = digest([urls.without_secrets(archive_of(file).url), file.name, file.size, file.stamp])
    size = request.scratch.reuse(key) or request.scratch.put(key, blocks(), 20 * file.size).size
    return ArchiveMember(file.url + UNPACKED, size, file.stamp, file.name, archive_of(file), 0, key)


def _plain_tar(request: PlanRequest, tar: SourceFile) -> ArchiveMember:
    files = request.reading.files
    files.add([tar])
    with files.open(tar.url, sequential=tar.archive is not None) as file:
        packed_as = detect_compression(file.read(BLOCK))
    if packed_as or (tar.archive and not isinstance(tar, ArchiveMember)):
        return unpacked_to_scratch(request, tar, packed_as)
    if isinstance(tar, ArchiveMember):
        return tar
    return ArchiveMember(f"{tar.url}/", tar.size, tar.stamp, tar.name, archive_of(tar))


def _members(request: PlanRequest, tar: ArchiveMember) -> list[ArchiveMember]:
    """List a tar's files, except hidden ones. Names are relative to the tar, and the caller fills in the URLs."""
    request.reading.files.add([tar])
    with request.reading.files.open(tar.url, sequential=True) as file:
        members, end = read_index(file, request.reading.notes.check_stop)
    if end.damage:
        raise SourceError(f"{tar.name} is damaged, so what it holds cannot be told: {end.damage}")
    request.tick(len(members))
    members = follow_links(members)
    found = {}  # as with `tar -x`, the last member of a name wins
    for name, kind, start, size in zip(
        members.names.to_pylist(), members.kinds.tolist(), members.starts.tolist(), members.sizes.tolist(), strict=True
    ):
        name = posixpath.normpath(name).lstrip("/")
        if kind == Kind.SPARSE:
            raise SourceError(f"{tar.name} holds the sparse file {name}; make the tar without --sparse")
        if kind not in (Kind.FOLDER, Kind.OTHER) and not is_hidden(name):
            size = size if kind == Kind.FILE else -1
            found[name] = ArchiveMember("", size, tar.stamp, name, tar.archive, tar.member + start, tar.made)
    return list(found.values())


def _folder_for(tar: SourceFile, members: list[ArchiveMember], tars: list[SourceFile]) -> str:
    """Return a path prefix for a tar's members: the split or class that only the tar's name shows, or else ""."""
    own, other = tar_stem(tar), tar_stem(tars[0] if tar is not tars[0] else tars[-1])
    if tar.archive:
        return f"{own}/"
    if len(tars) == 1 or not members:
        return ""
    first = members[0].name
    split, folders = split_of_path(own), first.split("/")[:-1]
    if split and split_of_path(other) and not any(split_of_path(part) for part in (*folders, urls.parent(tar.name))):
        return f"{split}/" if folders[:1] != [own] else ""
    are_shards = re.sub(r"\d+", "", own) == re.sub(r"\d+", "", other) and not first.startswith(f"{own}_")
    return "" if folders or are_shards or is_tar(members[0]) else f"{own}/"


def _tar_members(request: PlanRequest, tars: list[SourceFile], keeps_apart: bool, nesting: int = 1) -> list[SourceFile]:
    plain = [_plain_tar(request, tar) for tar in tars]
    found: list[SourceFile] = []
    for tar, members in zip(tars, in_threads(lambda tar: _members(request, tar), plain), strict=True):
        folder = f"{urls.base_name(tar.name)}/" if keeps_apart else _folder_for(tar, members, tars)
        url, name = f"{urls.parent(tar.url)}/{folder}", tar.name.removesuffix(urls.base_name(tar.name)) + folder
        found += [replace(member, url=url + member.name, name=name + member.name) for member in members]
    inner = [file for file in found if is_tar(file) and file.size >= 0] if nesting < _MAX_NESTING else []
    if not inner:
        return found
    return [file for file in found if not is_tar(file)] + _tar_members(request, inner, keeps_apart, nesting + 1)


def open_archives(request: PlanRequest, with_tars: bool, keeps_apart: bool = False) -> ArchiveContents:
    """Return the listing with each zip, and each new tar if `with_tars`, replaced by its members.

    With `keeps_apart`, each tar becomes a folder named after it, so that members of different tars cannot collide.
    """
    files, storage = request.files, request.reading.files
    zips = [file for file in request.without_media if suffix(file) == "zip" and file.size >= 0]
    tars = [file for file in request.without_media if is_tar(file) and file.size >= 0] if with_tars else []
    if not zips and not tars:
        return ArchiveContents(files)
    opened = {file.url for file in (*zips, *tars)}
    found = {file.url: file for file in files if file.url not in opened}
    members = [member for archive in zips for member in storage.unpacked(archive)]
    members += _tar_members(request, list(filter(request.is_new, tars)), keeps_apart)
    passed_over = []
    for member in members:
        if ".." in member.name.split("/"):
            passed_over.append(member)
        elif (other := found.setdefault(member.url, member)) is not member:
            if not _may_stand_for(storage, other, member):
                raise SourceError(
                    f"{other.input_url} and {member.input_url} give two different files the name {member.name}; "
                    "rename one, or move each archive into a folder of its own"
                )
            passed_over.append(member)
    return ArchiveContents(FileIndex.of(sorted(found.values(), key=lambda file: file.url)), passed_over)


def _content(storage: SourceFiles, member: SourceFile) -> bytes:
    """Read a member whose URL another one shares. Afterwards the URL stands for this one."""
    storage.add([member])
    return storage.read(member.url)


def _may_stand_for(storage: SourceFiles, kept: SourceFile, member: SourceFile) -> bool:
    """Return whether an archive's member may be left out for another file of the same name."""
    is_essential = suffix(member) in KINDS or is_metadata(member)
    if is_harmless(member) and not is_essential:
        return True
    if kept.size != member.size:
        return False
    if kept.archive is None:  # The archive was extracted in its folder.
        return True
    if ArchiveMember in (type(kept), type(member)):  # A tar has no checksums of its members.
        return not is_essential and _content(storage, member) == _content(storage, kept)
    return kept.stamp == member.stamp
