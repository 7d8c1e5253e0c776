"""Defines a media value in its stored, undecoded form."""

import io
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import BinaryIO, TypeVar

from dsio.errors import MissingFileError
from dsio.media import segments
from dsio.schema.types import Audio, File, Video
from dsio.storage import Storage, urls

T = TypeVar("T")
DISK = Storage()


@dataclass(frozen=True, repr=False)
class StoredMedia:
    """Contains a media file's bytes or path. With bytes, the path is only a name. It may end in `#t=START,END`."""

    kind: File
    data: bytes | None
    path: str | None
    storage: Storage = DISK
    given_as: str | None = field(default=None, compare=False)  # the path before it was resolved, if it came as a `str`

    def __repr__(self) -> str:
        return urls.public(self.path or f"{len(self.data or b''):,} bytes in memory")

    @property
    def segment(self) -> segments.Segment | None:
        return segments.split(self.path or "")[1] if isinstance(self.kind, Audio | Video) else None

    def whole(self) -> "StoredMedia":
        """Return the whole file that this value is a segment of, or this value if it is not a segment."""
        return replace(self, path=segments.split(self.path or "")[0]) if self.segment else self

    def open(self) -> BinaryIO:
        return io.BytesIO(self.data) if self.data is not None else self._from_path(self.storage.open)

    def read(self) -> bytes:
        return self.data if self.data is not None else self._from_path(self.storage.read)

    def _from_path(self, access: Callable[[str], T]) -> T:
        path = self.whole().path or ""
        try:
            return access(path)
        except MissingFileError:
            raise MissingFileError(
                f"{urls.public(path)} is missing. The dataset holds only its path: put the file back, "
                "or convert with --media embed (or copy) for a dataset that outlives its source"
            ) from None
