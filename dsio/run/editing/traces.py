"""What a dataset's records may know deleted rows by: their hashes, the names of their files, and their text."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.errors import StorageError, TransientError
from dsio.features import columnar, hashing, types
from dsio.features.columnar import Ints, Mask
from dsio.features.decode import MediaAccess
from dsio.features.media import segments
from dsio.features.types import Audio, Columns, Feature, File, Video
from dsio.run.exchange.hashes import file_checksum
from dsio.table import layout
from dsio.table.rows import Arrays

_URL_COLUMN = "__url__"
_QUOTED_LENGTH = 24  # messages cut long values short, so a text is known by its beginning
_WORD_START = re.compile(r"(?<![^\W_])\S")


class Traces(msgspec.Struct, frozen=True, gc=False):
    """The traces of the rows that one fragment loses. What its other rows have too is no trace."""

    hashes: dict[str, bytes] = {}  # by column, as `hashing.hashes_of` gives them
    unreadable: list[str] = []  # referenced files that could not be hashed
    files: list[str] = []  # the paths of their media, and the tars that they came from
    copy_sizes: list[int] = []  # of their copied media, whose names say nothing about the source
    has_anonymous_rows: bool = False  # a row has neither of those two
    texts: list[str] = []  # the beginnings of their strings


@dataclass(frozen=True)
class Wanted:
    """Which traces the dataset's records can hold. A large delete has many, so the others are not collected."""

    hashed_columns: list[str]
    media_paths: bool
    texts: bool


def _leaves(column: pa.Array, feature: Feature) -> list[tuple[pa.Array, Feature, Ints]]:
    """Return each innermost array of a column, with its feature and the row of each of its values."""
    found = []

    def collect(leaf: pa.Array, kind: Feature, rows: Ints) -> pa.Array:
        found.append((leaf, kind, rows))
        return leaf

    columnar.map_leaves(column, feature, collect)
    return found


class _Values:
    """The distinct strings that only deleted rows have."""

    def __init__(self) -> None:
        self._deleted: list[pa.Array] = []
        self._others: list[pa.Array] = []

    def add(self, values: pa.Array, is_deleted: Mask, may_be_shared: bool = True) -> None:
        values = values.cast(pa.large_string())
        self._deleted.append(values.filter(is_deleted).unique())
        if may_be_shared:
            self._others.append(values.filter(~is_deleted).unique())

    def result(self) -> list[str]:
        deleted, others = (pa.chunked_array(parts, pa.large_string()) for parts in (self._deleted, self._others))
        distinct = deleted.unique().drop_null()
        shared = others.filter(pc.is_in(others, distinct)).unique()
        return [value for value in distinct.filter(pc.invert(pc.is_in(distinct, shared))).to_pylist() if value]


class TraceCollector:
    """Collects the `Traces` of one fragment from its chunks. `sizes` has the size of each copied media file."""

    def __init__(self, wanted: Wanted, features: Columns, media: MediaAccess, sizes: dict[str, int]) -> None:
        self._wanted, self._features, self._media, self._sizes = wanted, features, media, sizes
        self._hashes: dict[str, list[bytes]] = {column: [] for column in wanted.hashed_columns}
        self._checksums: dict[str, str] = {}
        self._unreadable: list[str] = []
        self._files, self._texts = _Values(), _Values()
        self._has_anonymous_rows = not self.columns()

    def columns(self) -> list[str]:
        """Return the columns that `add` needs."""
        wanted = self._wanted
        return [
            name
            for name, feature in self._features.items()
            if wanted.texts
            or name == _URL_COLUMN
            or (wanted.media_paths and types.holds(feature, File))
            or any(f"{column}.".startswith(f"{name}.") for column in wanted.hashed_columns)
        ]

    def add(self, chunk: Arrays, is_deleted: Mask) -> None:
        """Take in the fragment's next rows."""
        is_named = np.zeros(len(is_deleted), bool)
        for name in self.columns():
            for leaf, kind, rows in _leaves(chunk[name], self._features[name]):
                if isinstance(kind, File):
                    data, leaf = leaf.flatten()
                    leaf = segments.split_all(leaf)[0] if isinstance(kind, Audio | Video) else leaf
                    if self._wanted.media_paths:  # embedded files of one name may come from several folders
                        self._files.add(leaf, is_deleted[rows], may_be_shared=data.null_count > 0)
                        is_named[rows[columnar.to_mask(leaf.is_valid())]] = True
                elif not (pa.types.is_string(leaf.type) or pa.types.is_large_string(leaf.type)):
                    continue
                elif name == _URL_COLUMN:
                    self._files.add(leaf, is_deleted[rows])
                    is_named[rows[columnar.to_mask(leaf.is_valid())]] = True
                if self._wanted.texts:
                    self._texts.add(pc.utf8_slice_codeunits(leaf, 0, _QUOTED_LENGTH), is_deleted[rows])
        self._has_anonymous_rows |= bool((is_deleted & ~is_named).any())
        for column, hashes in self._hashes.items() if is_deleted.any() else ():
            if found := columnar.find_field(chunk, self._features, column):
                values = hashing.with_later_forms(found[0].filter(is_deleted), found[1], self._checksum)
                hashes.append(hashing.hashes_of(values)[hashing.are_present(values)].astype("<u8").tobytes())

    def _checksum(self, path: str) -> str:
        """Return the checksum of a file. A takedown often removes the source file first, and must work all the same."""
        if path not in self._checksums:
            try:
                self._checksums[path] = file_checksum(self._media.storage, self._media.located(path))
            except TransientError:
                raise
            except StorageError:
                self._unreadable.append(path)
                self._checksums[path] = path
        return self._checksums[path]

    def result(self) -> Traces:
        """Return the traces of all rows that were added."""
        paths = self._files.result()
        return Traces(
            hashes={column: b"".join(hashes) for column, hashes in self._hashes.items()},
            unreadable=self._unreadable,
            files=[path for path in paths if not layout.is_media(path)],
            copy_sizes=[self._sizes.get(path, -1) for path in paths if layout.is_media(path)],
            has_anonymous_rows=self._has_anonymous_rows,
            texts=self._texts.result(),
        )


class Quotes:
    """Tells whether a message quotes any of the `Traces.texts`."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = set(texts)
        self._lengths = set(map(len, self._texts))

    def _candidates(self, message: str) -> Iterator[str]:
        for match in _WORD_START.finditer(message):
            for length in self._lengths:
                stop = match.start() + length
                if length == _QUOTED_LENGTH or not message[stop : stop + 1].isalnum():
                    yield message[match.start() : stop]

    def are_in(self, message: str) -> bool:
        """Return whether one of the texts stands in the message as whole words."""
        return not self._texts.isdisjoint(self._candidates(message))
