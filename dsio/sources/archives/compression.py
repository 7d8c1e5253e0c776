"""Decompresses gzip, bzip2, xz and Zstandard data, and raises an error for damage anywhere in it."""

import bz2
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable
from typing import IO, Any

from dsio import limits
from dsio.errors import TypeMismatch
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
