"""Reads the decompressed content of a file as a seekable stream."""

import io
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, BinaryIO

from dsio.errors import SourceError
from dsio.sources.archives.compression import UNPACK_ERRORS, UNPACKERS


class Unpacked(io.RawIOBase):
    """Decompresses a file as it is read. Seeking back restarts from the beginning. Errors call the file `name`.

    `packing` is None for a file that unpacks itself, as a zip's member does.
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
