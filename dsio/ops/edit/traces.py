"""Collects the traces by which a dataset's records may identify deleted rows: hashes, file names and text."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.errors import StorageError, TransientError
from dsio.media import segments
from dsio.ops.exchange.hashes import file_checksum
from dsio.schema import columnar, types
from dsio.schema.columnar import Mask
from dsio.schema.types import Audio, Columns, File, Video
from dsio.table import layout
from dsio.table.scans.rows import Arrays
from dsio.values import hashing
from dsio.values.decode import MediaAccess

_URL_COLUMN = "__url__"
_QUOTED_LENGTH = 24  # messages truncate long values, so a text is matched by its prefix
_WORD_START = re.compile(r"(?<![^\W_])\S")


class Traces(msgspec.Struct, frozen=True, gc=False):
    """Lists what identifies the rows deleted from one fragment. Paths and texts that kept rows share are left out."""

    hashes: dict[str, bytes] = {}  # by column, as `hashing.hashes_of` gives them
    unreadable: list[str] = []  # referenced files that could not be hashed
    files: list[str] = []  # the paths of their media, and the tars that they came from
    copy_sizes: list[int] = []  # sizes of their copied media, whose names do not reveal the source
    has_anonymous_rows: bool = False  # some row has neither a path nor copied media
    texts: list[str] = []  # the prefixes of their strings


@dataclass(frozen=True)
class TraceKinds:
    """Says which traces the dataset's records can contain. The others are not collected, to save memory."""

    hashed_columns: list[str]
    media_paths: bool
    texts: bool


class _DeletedStrings:
    """Collects the distinct strings that only deleted rows have."""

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

    def __init__(self, kinds: TraceKinds, features: Columns, media: MediaAccess, sizes: dict[str, int]) -> None:
        self._kinds, self._features, self._media, self._sizes = kinds, features, media, sizes
        self._hashes: dict[str, list[bytes]] = {column: [] for column in kinds.hashed_columns}
        self._checksums: dict[str, str] = {}
        self._unreadable: list[str] = []
        self._files, self._texts = _DeletedStrings(), _DeletedStrings()
        self._has_anonymous_rows = not self.columns()

    def columns(self) -> list[str]:
        kinds = self._kinds
        return [
            name
            for name, feature in self._features.items()
            if kinds.texts
            or name == _URL_COLUMN
            or (kinds.media_paths and types.contains(feature, File))
            or any(f"{column}.".startswith(f"{name}.") for column in kinds.hashed_columns)
        ]

    def add(self, chunk: Arrays, is_deleted: Mask) -> None:
        is_named = np.zeros(len(is_deleted), bool)
        for name in self.columns():
            for leaf, kind, rows in columnar.leaves(chunk[name], self._features[name]):
                if isinstance(kind, File):
                    data, leaf = leaf.flatten()
                    leaf = segments.split_all(leaf)[0] if isinstance(kind, Audio | Video) else leaf
                    if self._kinds.media_paths:  # embedded files of one name may come from several folders
                        self._files.add(leaf, is_deleted[rows], may_be_shared=data.null_count > 0)
                        is_named[rows[columnar.to_mask(leaf.is_valid())]] = True
                elif not columnar.is_text(leaf.type):
                    continue
                elif name == _URL_COLUMN:
                    self._files.add(leaf, is_deleted[rows])
                    is_named[rows[columnar.to_mask(leaf.is_valid())]] = True
                if self._kinds.texts:
                    self._texts.add(pc.utf8_slice_codeunits(leaf, 0, _QUOTED_LENGTH), is_deleted[rows])
        self._has_anonymous_rows |= bool((is_deleted & ~is_named).any())
        for column, hashes in self._hashes.items() if is_deleted.any() else ():
            if found := columnar.find_field(chunk, self._features, column):
                values = hashing.plain_and_text_values(found[0].filter(is_deleted), found[1], self._checksum)
                hashes.append(hashing.hashes_of(values)[hashing.are_present(values)].astype("<u8").tobytes())

    def _checksum(self, path: str) -> str:
        """Return a file's checksum, or its path if it is unreadable: a takedown often removes the source first."""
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
        paths = self._files.result()
        return Traces(
            hashes={column: b"".join(hashes) for column, hashes in self._hashes.items()},
            unreadable=self._unreadable,
            files=[path for path in paths if not layout.is_media(path)],
            copy_sizes=[self._sizes.get(path, -1) for path in paths if layout.is_media(path)],
            has_anonymous_rows=self._has_anonymous_rows,
            texts=self._texts.result(),
        )


class QuoteMatcher:
    """Detects whether a message quotes any of the `Traces.texts`."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = set(texts)
        self._lengths = set(map(len, self._texts))

    def matches(self, message: str) -> bool:
        """Return whether the message quotes a text as whole words, or quotes the first 24 characters of a long one."""
        for word, length in product(_WORD_START.finditer(message), self._lengths):
            stop = word.start() + length
            is_whole = length == _QUOTED_LENGTH or not message[stop : stop + 1].isalnum()
            if is_whole and message[word.start() : stop] in self._texts:
                return True
        return False
