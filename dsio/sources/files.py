"""A source's files, with the members of its zips as if they were unpacked where the zip lies."""

import io
import lzma
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, cast

import msgspec

from dsio import limits
from dsio.errors import Misfit, SourceError
from dsio.storage import FileInfo, Storage, urls

ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError, OSError)
_UTF8_FLAG = 0x800
_OPEN_ZIPS = 16


class SourceFile(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A listed file, or a member of a zip. `stamp` changes when its content does."""

    url: str
    size: int
    stamp: str
    name: str  # the path below its source, which gives splits and labels
    archive: FileInfo | None = None  # the zip that it lies in
    member: int = 0

    @property
    def input_url(self) -> str:
        """Of the file on storage that this is or lies in, as a dataset records it."""
        return urls.identity((self.archive or self).url)


def _member_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & _UTF8_FLAG:  # macOS writes UTF-8 and does not say so
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/").removeprefix("./").lstrip("/")


class SourceFiles(Storage):
    """Storage that knows the sizes of listed files, and reads zip members by the paths that they would have."""

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        self.known: dict[str, SourceFile] = {}
        self._zips: dict[str, zipfile.ZipFile] = {}

    def add(self, files: Iterable[SourceFile]) -> None:
        self.known.update((file.url, file) for file in files)

    def _zip(self, archive: FileInfo) -> zipfile.ZipFile:
        if archive.url not in self._zips:
            if len(self._zips) >= _OPEN_ZIPS:
                self._zips.clear()
            try:
                self._zips[archive.url] = zipfile.ZipFile(
                    archive.url if urls.is_local(archive.url) else super().open(archive.url, archive.size)
                )
            except ZIP_ERRORS as error:
                raise SourceError(f"{urls.public(archive.url)} is not a zip, or is cut or damaged: {error}") from None
        return self._zips[archive.url]

    def unpacked(self, file: SourceFile) -> Iterator[SourceFile]:
        archive = FileInfo(file.url, file.size, file.stamp, 0)
        for number, member in enumerate(self._zip(archive).infolist()):
            name = _member_name(member)
            parts = name.split("/")
            if parts[-1] and not any((part.startswith(".") and part != "..") or part == "__MACOSX" for part in parts):
                below = file.name.removesuffix(urls.base_name(file.name)) + name
                yield SourceFile(
                    urls.join(urls.parent(file.url), name), member.file_size, str(member.CRC), below, archive, number
                )

    def in_zip(self, url: str) -> bool:
        return url in self.known and self.known[url].archive is not None

    @contextmanager
    def _member(self, url: str) -> Iterator[BinaryIO]:
        file = self.known[url]
        assert file.archive
        archive = self._zip(file.archive)
        try:
            yield cast(BinaryIO, archive.open(archive.infolist()[file.member]))
        except ZIP_ERRORS as error:
            raise Misfit(f"{file.name} cannot be unpacked from {urls.public(file.archive.url)}: {error}") from None

    def read(self, url: str) -> bytes:
        if not self.in_zip(url):
            return super().read(url)
        size = self.known[url].size
        with self._member(url) as member:
            if size > limits.VALUE_BYTES:
                raise ValueError("it unpacks to more than 2 GB, which is the limit")
            data = member.read(size + 1)
            if len(data) != size:
                raise ValueError("it is shorter than the zip says")
            return data

    def read_each(self, files: Sequence[tuple[str, int]]) -> list[bytes | Misfit]:
        """Whole files by URL and size, with the error in place of each zip member that is damaged."""

        def unpack(url: str) -> bytes | Misfit:
            try:
                return self.read(url)
            except Misfit as error:
                return error

        zipped = [self.in_zip(url) for url, _ in files]
        ranges = [(url, 0, size) for (url, size), in_zip in zip(files, zipped, strict=True) if not in_zip]
        standalone = iter(self.read_ranges(ranges))
        return [unpack(url) if in_zip else next(standalone) for (url, _), in_zip in zip(files, zipped, strict=True)]

    def open(self, url: str, size: int | None = None, *, sequential: bool = False) -> BinaryIO:
        if self.in_zip(url):
            return io.BytesIO(self.read(url))
        return super().open(url, self.known[url].size if url in self.known else size, sequential=sequential)
