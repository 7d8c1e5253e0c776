"""Stores the temporary files that planning writes and units read, such as a decompressed tar."""

import atexit
import itertools
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from dsio.errors import StorageError
from dsio.storage import FileInfo, Folder
from dsio.storage.checksums import checksum, uploading

SUFFIX = ".scratch"
_BYTES_IN_MEMORY = 2**24  # up to this total, files stay in memory and are sent to the workers with the job

ScratchFiles = dict[str, bytes | str]  # by key: the content, or its URL


class ScratchFile(NamedTuple):
    size: int
    checksum: str


def _temporary_folder() -> Folder:
    path = tempfile.mkdtemp(prefix="dsio")
    atexit.register(shutil.rmtree, path, ignore_errors=True)  # a stream may be read until then
    return Folder.at(path)


class Scratch:
    """Stores temporary files in memory or in a folder that the workers can read.

    `place` returns that folder when it is first needed. `earlier` finds a file that a killed run left behind.
    """

    def __init__(
        self,
        place: Callable[[], Folder] = _temporary_folder,
        earlier: Callable[[str], FileInfo | None] = lambda key: None,
    ) -> None:
        self._place, self._earlier = place, earlier
        self._folder: Folder | None = None
        self._room = _BYTES_IN_MEMORY
        self._stored: dict[str, ScratchFile] = {}
        self.made: ScratchFiles = {}

    def put(self, key: str, blocks: Iterable[bytes], expected_size: int = 0) -> ScratchFile:
        """Store the blocks under `key`. A key that was put before is assumed to have the same content."""
        if key in self._stored:
            return self._stored[key]
        blocks, held, size = iter(blocks), [], 0
        for block in blocks:
            held.append(block)
            size += len(block)
            if size > self._room:
                self._stored[key] = self._upload(key, itertools.chain(held, blocks), expected_size)
                return self._stored[key]
        self._room -= size
        self.made[key] = content = b"".join(held)
        self._stored[key] = ScratchFile(size, checksum(content))
        return self._stored[key]

    def reuse(self, key: str) -> int | None:
        """Adopt the complete file that a killed run left under `key`. Return its size, or None if there is none."""
        found = None if key in self._stored else self._earlier(key)
        if found:
            self.made[key] = found.url
        return found.size if found else None

    def _upload(self, key: str, blocks: Iterable[bytes], expected_size: int) -> ScratchFile:
        self._folder = self._folder or self._place()
        url = self._folder / (key + SUFFIX)
        with uploading(self._folder.storage, url, expected_size) as upload:
            for block in blocks:
                upload.write(block)
        self.made[key] = url
        return ScratchFile(upload.size, upload.checksum)

    @contextmanager
    def cleared_after(self) -> Iterator[None]:
        """Delete the stored files when the block ends or fails, but keep them on an interrupt, for the rerun to use."""
        try:
            yield
        except Exception:
            with suppress(StorageError):
                self._clear()
            raise
        self._clear()

    def _clear(self) -> None:
        if self._folder:
            self._folder.delete_all(key + SUFFIX for key in self._stored if isinstance(self.made[key], str))
