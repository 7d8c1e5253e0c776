"""Reads a source's files, and the members of its archives as if they were unpacked."""

import io
import itertools
import lzma
import os
import tempfile
import zipfile
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import msgspec
import pyarrow as pa

from dsio import limits
from dsio.errors import SourceError, TypeMismatch
from dsio.schema.columnar import offsets_of
from dsio.sources.archives.compression import Unpacked
from dsio.sources.archives.remote_zip import RemoteZip
from dsio.sources.scratch import ScratchFiles
from dsio.storage import FileInfo, Storage, urls
from dsio.storage.backend import Range
from dsio.storage.backends import local
from dsio.storage.memory_cache import LruCache
from dsio.storage.range_reader import slice_of

if TYPE_CHECKING:
    from dsio.storage.backends.remote import RemoteBackend

ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError, OSError)
UNPACKED = "/unpacked"  # a scratch file's URL is that of the file it was made from, plus this
_UTF8_FLAG = 0x800
_OPEN_ZIPS = 16
_HELD_BYTES = 2**26
_DOWNLOADED_BYTES = 2**29
_OPEN_FILES = "/proc/self/fd"
_ZIPPED_BYTES_HELD = 2**24


class SourceFile(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Describes a listed file, or a member of an archive."""

    url: str
    size: int
    stamp: str  # the ETag, modification time or CRC, which changes when the content does
    name: str  # the path below its source, which gives splits and labels
    archive: FileInfo | None = None  # the listed archive that contains it
    member: int = 0  # its index in a zip, or its byte offset in a tar

    @property
    def input_url(self) -> str:
        """Return the URL that a dataset records for this file, or for the archive that contains it."""
        return urls.identity((self.archive or self).url)

    @property
    def place(self) -> str:
        """Return the URL that the record of a rejected sample shows for this file."""
        return urls.identity(self.url.removesuffix(UNPACKED))


class ArchiveMember(SourceFile, frozen=True, array_like=True, gc=False):
    """Describes a tar member or a decompressed file: a byte range at offset `member` of an archive or scratch file."""

    made: str = ""  # the key of the scratch file, or "" if the bytes are in the archive


def archive_of(file: SourceFile) -> FileInfo:
    """Return the listed archive that contains the file, or the file itself if it is not in one."""
    return file.archive or FileInfo(file.url, file.size, file.stamp, 0)


def folder_of(file: SourceFile) -> str:
    """Return the file's folder relative to its source, or "" at the top level."""
    return file.name.rpartition("/")[0]


def suffix(file: SourceFile) -> str:
    """Return the file's extension in lower case, without the dot. A name that has no dot is returned whole."""
    return file.name[file.name.rfind(".") + 1 :].lower()


def is_hidden(name: str) -> bool:
    """Return whether any part of an archive member's path starts with a dot (except `..`) or is `__MACOSX`."""
    return any((part.startswith(".") and part != "..") or part == "__MACOSX" for part in name.split("/"))


def _member_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & _UTF8_FLAG:  # macOS writes UTF-8 without setting the flag
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/").removeprefix("./").lstrip("/")


@contextmanager
def _unzipping(file: SourceFile) -> Iterator[None]:
    try:
        yield
    except ZIP_ERRORS as error:
        raise TypeMismatch(f"{file.name} cannot be unpacked from {urls.public(file.input_url)}: {error}") from None


class SourceFiles(Storage):
    """Reads source files by URL, including archive members. `made` lists the temporary files stored in `scratch`."""

    def __init__(self, options: Mapping[str, Any] | None, made: ScratchFiles, scratch: Storage) -> None:
        super().__init__(options)
        self.known: dict[str, SourceFile] = {}
        self._etags: dict[str, str] = {}  # by URL. Only an ETag is in quotes, unlike other stamps.
        self.made, self._scratch = made, scratch
        self._held: LruCache[bytes] = LruCache(_HELD_BYTES)
        self._downloads: dict[str, str] = {}  # the local paths of some remote files
        self._zips: LruCache[zipfile.ZipFile] = LruCache(max_items=_OPEN_ZIPS)
        self._last_unpacked: LruCache[bytes] = LruCache(max_items=1)  # Consecutive rows may name one long recording.

    def add(self, files: Iterable[SourceFile]) -> None:
        added = {file.url: file for file in files}
        self.known.update(added)
        self.expect_unchanged(added.values())

    def expect_unchanged(self, files: Iterable[SourceFile]) -> None:
        """Read ranges only from the listed versions of these files or their archives, so that two are never mixed."""
        listed = (file.archive or file for file in files)
        self._etags.update((file.url, file.stamp) for file in listed if file.stamp.startswith('"'))

    def _remote(self, url: str) -> "RemoteBackend":
        backend = super()._remote(url)
        backend.listed_etags = self._etags
        return backend

    def _zip(self, archive: FileInfo) -> zipfile.ZipFile:
        if opened := self._zips.get(archive.url):
            return opened
        try:
            opened = zipfile.ZipFile(archive.url) if urls.is_local(archive.url) else RemoteZip(self, archive)
        except ZIP_ERRORS as error:
            raise SourceError(f"{urls.public(archive.url)} is not a zip, or is cut or damaged: {error}") from None
        return self._zips.put(archive.url, opened)

    def unpacked(self, file: SourceFile) -> Iterator[SourceFile]:
        """List the files in the zip `file`, with the paths that they would have if it were extracted in place."""
        archive, folder = archive_of(file), file.name.removesuffix(urls.base_name(file.name))
        for number, member in enumerate(self._zip(archive).infolist()):
            name = _member_name(member)
            if name and not name.endswith("/") and not is_hidden(name):
                url = urls.join(urls.parent(file.url), name)
                yield SourceFile(url, member.file_size, str(member.CRC), folder + name, archive, number)

    def in_archive(self, url: str) -> bool:
        return url in self.known and self.known[url].archive is not None

    def _open_member(self, file: SourceFile) -> BinaryIO:
        assert file.archive
        archive = self._zip(file.archive)
        with _unzipping(file):
            return cast(BinaryIO, archive.open(archive.infolist()[file.member]))

    @contextmanager
    def _prefetching(self, members: Iterable[str]) -> Iterator[None]:
        """Fetch the compressed bytes of remote zip members in parallel, for this thread to read inside the block."""
        by_archive = defaultdict[FileInfo, list[int]](list)
        for file in map(self.known.__getitem__, members):
            if file.archive and not urls.is_local(file.archive.url):
                by_archive[file.archive].append(file.member)
        with ExitStack() as stack:
            for archive, numbers in itertools.islice(by_archive.items(), _OPEN_ZIPS):
                stack.enter_context(cast(RemoteZip, self._zip(archive)).prefetching(numbers))
            yield

    def add_made(self, name: str, url: str, size: int) -> None:
        """Register a file that a step has written to the output, under the name that rows refer to it by."""
        self.made = self.made | {name: url}
        self.add([ArchiveMember(name, size, "", name, FileInfo(url, size, "", 0), 0, name)])

    def hold(self, url: str, data: bytes) -> None:
        self._held.put(url, data, len(data))

    def fetch(self, files: Sequence[SourceFile]) -> None:
        """Read these files into the cache. A damaged one is skipped, and fails when it is read."""
        for file, data in zip(files, self.read_each([(file.url, file.size) for file in files]), strict=True):
            if isinstance(data, bytes):
                self.hold(file.url, data)

    def _download(self, file: SourceFile, check_stop: Callable[[], None]) -> BinaryIO:
        """Download to an unnamed temporary file, so that a killed worker leaves nothing behind."""
        with ExitStack() as unless_done:
            copy = unless_done.enter_context(tempfile.TemporaryFile())
            with self.open(file.url, file.size, sequential=True) as original:
                while block := original.read(2**22):
                    check_stop()
                    copy.write(block)
            copy.flush()
            unless_done.pop_all()
            return copy

    @contextmanager
    def downloaded(self, files: Iterable[SourceFile], check_stop: Callable[[], None]) -> Iterator[None]:
        """Inside the block, read remote files that are not in archives from local copies, if the disk has room."""
        with ExitStack() as stack:
            for file in files if os.path.isdir(_OPEN_FILES) else ():
                is_loose = not (file.archive or urls.is_local(file.url))
                if is_loose and file.size <= _DOWNLOADED_BYTES and file.url not in self._downloads:
                    with suppress(OSError):
                        copy = stack.enter_context(self._download(file, check_stop))
                        self._downloads[file.url] = f"{_OPEN_FILES}/{copy.fileno()}"
                        stack.callback(self._downloads.pop, file.url)
            yield

    def read(self, url: str) -> bytes:
        if (held := self._held.get(url)) is not None:
            return held
        if not self.in_archive(url):
            return super().read(self._downloads.get(url, url))
        file = self.known[url]
        if isinstance(file, ArchiveMember):
            return self._read_plain([(url, file.size)])[0]
        with self._prefetching([url]), self._open_member(file) as member, _unzipping(file):
            if file.size > limits.VALUE_BYTES:
                raise ValueError("it unpacks to more than 2 GB, which is the limit")
            data = member.read(file.size + 1)
            if len(data) != file.size:
                raise ValueError("it is shorter than the zip says")
            return data

    def _locate(self, url: str) -> tuple[Storage, bytes | str, int]:
        """Return where a plain file or tar member is: its storage, the containing URL or bytes, and its offset."""
        file = self.known.get(url)
        if not isinstance(file, ArchiveMember):
            return self, self._downloads.get(url, url), 0
        assert file.archive
        if file.made:
            return self._scratch, self.made[file.made], file.member
        return self, file.archive.url, file.member

    def _read_plain(self, files: Sequence[tuple[str, int]]) -> list[bytes]:
        contents: list[bytes] = [b""] * len(files)
        wanted: defaultdict[Storage, dict[int, Range]] = defaultdict(dict)
        for number, (url, size) in enumerate(files):
            storage, holder, start = self._locate(url)
            if isinstance(holder, bytes):
                contents[number] = holder[start : start + size]
            else:
                wanted[storage][number] = holder, start, start + size
        for storage, ranges in wanted.items():
            for number, content in zip(ranges, storage.read_ranges(list(ranges.values())), strict=True):
                contents[number] = content
        return contents

    def _is_zipped(self, url: str) -> bool:
        return self.in_archive(url) and not isinstance(self.known[url], ArchiveMember)

    def read_each(self, files: Sequence[tuple[str, int]]) -> list[bytes | TypeMismatch]:
        """Read whole files, given as (URL, size). A damaged zip member gives its error in place of its bytes."""

        def unpack(url: str) -> bytes | TypeMismatch:
            try:
                return self.read(url)
            except TypeMismatch as error:
                return error

        in_bulk = [not self._is_zipped(url) and self._held.get(url) is None for url, _ in files]
        plain = iter(self._read_plain(list(itertools.compress(files, in_bulk))))
        with self._prefetching(url for url, _ in files if self._is_zipped(url) and self._held.get(url) is None):
            return [next(plain) if is_plain else unpack(url) for (url, _), is_plain in zip(files, in_bulk, strict=True)]

    def read_column(self, files: Sequence[tuple[str, int]]) -> pa.Array:
        """Read whole local files that are in no archive, given as (path, size), straight into one binary array."""
        offsets = offsets_of([size for _, size in files])
        data = pa.allocate_buffer(offsets[-1])
        self._read_into(memoryview(data), files)
        return pa.Array.from_buffers(pa.binary(), len(files), [None, pa.py_buffer(offsets.astype("int32")), data])

    def _read_into(self, buffer: memoryview, files: Sequence[tuple[str, int]]) -> None:
        deque(local.read_into(buffer, files), maxlen=0)

    def open(self, url: str, size: int | None = None, *, sequential: bool = False) -> BinaryIO:
        if (held := self._held.get(url)) is not None:
            return io.BytesIO(held)
        file = self.known.get(url)
        if file is None or file.archive is None:
            return super().open(self._downloads.get(url, url), file.size if file else size, sequential=sequential)
        if not isinstance(file, ArchiveMember):
            return self._open_zipped(file, sequential)
        storage, holder, start = self._locate(url)
        if isinstance(holder, bytes):
            whole: BinaryIO = io.BytesIO(holder)
        else:  # the archive is opened as if it ended with the member, so that read-ahead stops there
            whole = Storage.open(storage, holder, start + file.size, sequential=sequential)
        return slice_of(whole, start, file.size)

    def _open_zipped(self, file: SourceFile, sequential: bool) -> BinaryIO:
        """Open a zip member. Stream it if it is large and read sequentially; else load it, so that seeks are cheap."""
        if sequential and file.size > _ZIPPED_BYTES_HELD:
            return io.BufferedReader(Unpacked(lambda: self._open_member(file), None, file.name))
        data = self._last_unpacked.get(file.url) or self.read(file.url)
        return io.BytesIO(self._last_unpacked.put(file.url, data, len(data)))
