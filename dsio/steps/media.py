"""Provides the helpers that steps share to find, replace, measure and track the media in a batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.batch import Batch, Fault, StringSets
from dsio.errors import MediaError, MissingDecoderError, TypeMismatch
from dsio.media import codecs
from dsio.media.encoded import StoredMedia
from dsio.media.transcode.settings import LANCZOS
from dsio.schema import columnar, types
from dsio.schema.columnar import Ints
from dsio.schema.types import Columns, Feature, File
from dsio.sources.files import SourceFiles
from dsio.storage import Folder, urls
from dsio.table.records import StoredFile

T = TypeVar("T")
_MAX_CACHED_DURATIONS = 10_000
_ROOT_ADVICE = "Name a column of files *_file_name, or give the folder with --media-root"


@dataclass
class MediaStore:
    """Tracks where a unit's media may be read from, where it is copied to, and how large it is."""

    folder: Folder | None = None  # the dataset, or None if nothing is to be written
    shared_columns: frozenset[str] = frozenset()  # the columns in which many rows refer to the same file
    trusted: tuple[str, ...] = ()  # the URL prefixes that rows may refer to
    trusts_all: bool = False  # the rows are the user's own Python data, which may refer to any file
    jpeg_filter: str = LANCZOS  # the filter with which the dataset shrinks JPEGs
    sizes: dict[str, int] = field(default_factory=dict)  # by path, for the files that rows refer to
    copied_bytes: int = 0
    later_types: tuple[Columns, ...] = ()  # the types that columns get after the user's code, which may make text media
    advice: str = _ROOT_ADVICE  # tells the user how to have an untrusted path opened
    _trusted_by_batch: StringSets = field(default=(), init=False)

    def set_current_batch(self, batch: Batch) -> None:
        """Trust this batch's `trusted_paths`, in place of the previous batch's. Call it before opening its media."""
        self._trusted_by_batch = batch.trusted_paths

    def trusts(self, path: str) -> bool:
        """Return whether rows may refer to this path even though the source did not list it."""
        if self.trusts_all or path in self.sizes:
            return True
        if urls.absolute(path).startswith(self.trusted) and ".." not in path.split("/"):
            return True
        return any(path in paths for paths in self._trusted_by_batch)

    def refusal(self, column: str, path: str) -> Fault:
        """Return the fault of a row that refers to a path that is not trusted."""
        return Fault(
            "path leaves the source", f"column {column!r}: {urls.public(path)} is not looked up. {self.advice}"
        )

    def record_copy(self, copy: StoredFile) -> StoredFile:
        self.copied_bytes += copy.size
        self.sizes[copy.name] = copy.size
        return copy


class Durations:
    """Remembers the durations of a unit's recordings, because measuring one may read all of it."""

    def __init__(self) -> None:
        self._of_paths: dict[tuple[type[File], str | None], float] = {}
        self._last_embedded: tuple[StoredMedia, float] | None = None

    def of_file(self, value: StoredMedia) -> float:
        """Return the seconds of the whole file that a value refers to. Raise `MediaError` if it cannot be read."""
        file = value.whole()
        if file.data is not None:
            if not (last := self._last_embedded) or last[0] != file:
                last = self._last_embedded = file, codecs.seconds(file)
            return last[1]
        if (seconds := self._of_paths.get(key := (type(file.kind), file.path))) is None:
            if len(self._of_paths) > _MAX_CACHED_DURATIONS:
                self._of_paths.clear()
            seconds = self._of_paths[key] = codecs.seconds(file)
        return seconds


def or_fault(function: Callable[..., T], *arguments: Any, cause: str = "cannot be decoded") -> T | Fault:
    """Call a function that decodes media, and return a `Fault` if the media is bad. A missing decoder still raises."""
    try:
        return function(*arguments)
    except MissingDecoderError:
        raise
    except (MediaError, TypeMismatch) as error:
        return Fault(cause, str(error))


def media_in(batch: Batch) -> Iterator[tuple[str, pa.Array, File, Ints]]:
    """Yield (column name, array, media type, row index of each value) for each media array, at any depth."""
    for name, feature in batch.features.items():
        if types.contains(feature, File):
            for leaf, kind, rows in columnar.leaves(batch.columns[name], feature):
                if isinstance(kind, File):
                    yield name, leaf, kind, rows


def map_media(batch: Batch, change: Callable[[str, pa.Array, File, Ints], pa.Array]) -> Batch:
    """Replace each media array, at any depth, with `change(column name, array, type, the row of each value)`."""

    def at_leaf(name: str, leaf: pa.Array, feature: Feature, rows: Ints) -> pa.Array:
        return change(name, leaf, feature, rows) if isinstance(feature, File) else leaf

    changed = {
        name: columnar.map_leaves(batch.columns[name], feature, partial(at_leaf, name))
        for name, feature in batch.features.items()
        if types.contains(feature, File)
    }
    return replace(batch, columns=batch.columns | changed)


def media_bytes(batch: Batch, files: SourceFiles | None = None) -> Ints:
    """Return the size of each row's embedded media. With `files`, the listed files that a row refers to count too."""
    sizes = np.zeros(len(batch), np.int64)
    for _, leaf, _, rows in media_in(batch):
        data, paths = leaf.flatten()
        np.add.at(sizes, rows, columnar.to_numpy(pc.binary_length(data).fill_null(0)))
        if files and data.null_count:
            listed = (files.known.get(path) for path in pc.if_else(data.is_null(), paths, None).to_pylist())
            np.add.at(sizes, rows, np.array([max(0, file.size) if file else 0 for file in listed], np.int64))
    return sizes
