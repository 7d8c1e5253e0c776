"""Decompresses gzip, bzip2, xz and Zstandard data, and raises an error for damage anywhere in it."""

import bz2
import gzip
import io
import lzma
import sys
import zipfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import IO, Any, BinaryIO

from dsio import limits
from dsio.errors import SourceError, TypeMismatch
from dsio.sizes import format_bytes

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

UNPACK_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
TOO_LARGE = f"it unpacks to more than {format_bytes(limits.UNPACKED_BYTES)}, which is the limit"


class _EveryStream(io.RawIOBase):
    """Reads all concatenated streams. `lzma.open` and `bz2.open` stop silently at a damaged or padded one."""

    def __init__(self, file: IO[bytes], new_decompressor: Callable[[], Any]) -> None:
        self._file, self._new_decompressor = file, new_decompressor
        self._decompressor = new_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data:
            packed = b""
            if self._decompressor.eof:
                packed = self._decompressor.unused_data
                while not (packed := packed.lstrip(b"\0")):
                    if not (packed := self._file.read(2**16)):
                        return 0
                self._decompressor = self._new_decompressor()
            elif self._decompressor.needs_input and not (packed := self._file.read(2**16)):
                raise EOFError("it is cut")
            data = self._decompressor.decompress(packed, len(buffer))
        buffer[: len(data)] = data
        return len(data)


UNPACKERS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gz": gzip.open,
    "bz2": lambda file: io.BufferedReader(_EveryStream(file, bz2.BZ2Decompressor)),
    "xz": lambda file: io.BufferedReader(_EveryStream(file, lzma.LZMADecompressor)),
    "zst": zstd.open,
}


class Unpacked(io.RawIOBase):
    """Decompresses a file as it is read. Seeking back restarts from the beginning. Errors call the file `name`.

    `packing` is an extension such as `gz`, or None if `open_packed` decompresses already, as for a zip member.
    """

    def __init__(self, open_packed: Callable[[], BinaryIO], packing: str | None, name: str) -> None:
        self._open_packed, self._packing, self._name = open_packed, packing, name
        self._files = ExitStack()
        self._rewind()

    def _rewind(self) -> None:
        self._files.close()
        file = self._files.enter_context(self._open_packed())
        self._stream: Any = self._files.enter_context(UNPACKERS[self._packing](file)) if self._packing else file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            raise io.UnsupportedOperation("the size is not known")
        target = offset + (self._position if whence == io.SEEK_CUR else 0)
        if target < self._position:
            self._rewind()
        while self._position < target and self.read(min(2**20, target - self._position)):
            pass
        return self._position

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self._stream.readinto(buffer)
        except (*UNPACK_ERRORS, zipfile.BadZipFile) as error:
            raise SourceError(f"{self._name} is cut or damaged: {error}") from None
        self._position += count
        return count

    def close(self) -> None:
        self._files.close()
        super().close()


def unpack(data: bytes, extension: str) -> bytes:
    unpacked = io.BytesIO()
    try:
        with UNPACKERS[extension](io.BytesIO(data)) as stream:
            while block := stream.read(2**20):
                unpacked.write(block)
                if unpacked.tell() > limits.UNPACKED_BYTES:
                    raise TypeMismatch(TOO_LARGE)
    except UNPACK_ERRORS as error:
        raise TypeMismatch(f"it cannot be unpacked: {error}") from None
    return unpacked.getvalue()
