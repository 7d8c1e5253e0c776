"""Decodes Arrow columns into Python values."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.media import codecs
from dsio.media.encoded import DISK, StoredMedia
from dsio.schema import columnar, json_text, nanoseconds, types
from dsio.schema.arrays import decode_arrays
from dsio.schema.types import Array, Columns, Feature, File, Json, List, Tensor, Value
from dsio.storage import Folder, Storage, urls
from dsio.storage.parallel import in_threads

Decoder = Callable[[pa.Array], list[Any]]
RowMaker = Callable[[], dict[str, Any]]  # decodes one row when it is called
_Getter = Callable[[int], Any]

_FILES_AHEAD = 32
_STRUCT_CODES = {pa.from_numpy_dtype(np.dtype(code)).id: code for code in "bBhHiIqQfd"}
_as_stored: Decoder = operator.methodcaller("to_pylist")


def _buffer_view(column: pa.Array, code: Any, width: int, extra: int = 0) -> Any:
    start = column.offset * width
    return memoryview(column.buffers()[1])[start : start + (len(column) + extra) * width].cast("B").cast(code)


def _with_nulls(column: pa.Array, get: _Getter) -> _Getter:
    if not column.null_count:
        return get
    bits, first = memoryview(column.buffers()[0]).cast("B"), column.offset
    return lambda row: get(row) if bits[(first + row) // 8] >> (first + row) % 8 & 1 else None


def _buffer_getter(column: pa.Array) -> _Getter | None:
    """Return a function that reads a row from the buffers, faster than Arrow, or None for an unsupported type."""
    kind = column.type
    if kind.id in _STRUCT_CODES:
        return _with_nulls(column, _buffer_view(column, _STRUCT_CODES[kind.id], kind.byte_width).__getitem__)
    if not (pa.types.is_binary(kind) or pa.types.is_string(kind)):
        return None
    offsets, data = _buffer_view(column, "i", 4, extra=1), memoryview(column.buffers()[2] or b"")
    if pa.types.is_string(kind):
        return _with_nulls(column, lambda row: str(data[offsets[row] : offsets[row + 1]], "utf-8"))
    return _with_nulls(column, lambda row: data[offsets[row] : offsets[row + 1]].tobytes())


class MediaAccess:
    """Reads and decodes stored media values. The relative paths of values without bytes are resolved in `folder`."""

    def __init__(self, storage: Storage, folder: Folder | None = None, decode: bool = True) -> None:
        self.storage, self.folder, self.decode = storage, folder, decode
        self.has_fetched = False  # whether decoding has had to fetch a remote file

    def located(self, path: str) -> str:
        return self.folder / path if self.folder and urls.is_local(path) and not path.startswith("/") else path

    def locate(self, column: pa.Array, feature: Feature) -> pa.Array:
        """Resolve relative media paths against `folder`, for the values that have no embedded bytes."""
        if not (self.folder and types.contains(feature, File)):
            return column

        def resolve(leaf: pa.Array, kind: Feature, rows: columnar.Ints) -> pa.Array:
            if not isinstance(kind, File) or leaf.field("bytes").null_count == 0:
                return leaf
            data, paths = leaf.flatten()
            distinct = paths.dictionary_encode()
            located = pa.array(map(self.located, distinct.dictionary.to_pylist()), pa.string()).take(distinct.indices)
            return columnar.make_media(data, pc.if_else(data.is_null(), located, paths))

        return columnar.map_leaves(column, feature, resolve)

    def values(self, column: pa.Array, feature: File) -> list[Any]:
        values: list[Any] = column.to_pylist()
        for value in values:
            if value and value["bytes"] is None and value["path"] is not None:
                value["path"] = self.located(value["path"])
        if not (self.decode and getattr(feature, "decode", False)):
            return values
        files = [value and StoredMedia(feature, value["bytes"], value["path"], self.storage) for value in values]
        remote = 0 if isinstance(feature, types.Video) else sum(map(_is_remote, files))
        self.has_fetched |= remote > 0
        return list(in_threads(_decoded, files, _FILES_AHEAD) if remote > 1 else map(_decoded, files))

    def getter(self, column: pa.Array, feature: File) -> _Getter:
        """Return a function that decodes the value of one row, as `values` does for all rows."""
        data_at, path_at = (cast(_Getter, _buffer_getter(column.field(name))) for name in ("bytes", "path"))
        is_decoded = self.decode and getattr(feature, "decode", False)

        def get(row: int) -> Any:
            data, path = data_at(row), path_at(row)
            if data is None and path is not None:
                path = self.located(path)
            if not is_decoded:
                return {"bytes": data, "path": path}
            file = StoredMedia(feature, data, path, self.storage)
            self.has_fetched |= _is_remote(file) and not isinstance(feature, types.Video)
            return _decoded(file)

        return _with_nulls(column, get)


UNDECODED = MediaAccess(DISK, decode=False)


def _is_remote(file: StoredMedia | None) -> bool:
    return file is not None and file.data is None and not urls.is_local(file.path or "")


def _decoded(file: StoredMedia | None) -> Any:
    return None if file is None or (file.data is None and file.path is None) else codecs.decode(file)


def decoder(feature: Feature, media: MediaAccess, use_pandas: bool = True) -> Decoder:
    """Build a function that decodes an Arrow column to Python values, so that the type is inspected only once.

    Without `use_pandas`, times in nanoseconds have the same classes whether or not pandas is installed.
    """
    has_nanoseconds = any(isinstance(leaf, Value) and "[ns" in leaf.dtype for _, leaf in types.leaves(feature))
    if not (has_nanoseconds or types.contains(feature, File | Json | Array | Tensor)):
        return _as_stored
    match feature:
        case Value():
            return partial(nanoseconds.to_python, use_pandas=use_pandas)
        case File():
            return lambda column: media.values(column, feature)
        case Array() | Tensor():
            return lambda column: decode_arrays(column, feature)
        case List():
            return partial(_decode_lists, decoder(feature.feature, media, use_pandas))
        case dict():
            decoders = {name: decoder(inner, media, use_pandas) for name, inner in feature.items()}
            return partial(_decode_structs, decoders)
    return lambda column: [None if text is None else json_text.load(text) for text in column.to_pylist()]


def _decode_lists(decode_items: Decoder, column: pa.Array) -> list[Any]:
    items = iter(decode_items(column.flatten()))
    return [None if count is None else list(islice(items, count)) for count in column.value_lengths().to_pylist()]


def _decode_structs(decoders: dict[str, Decoder], column: pa.Array) -> list[Any]:
    fields = [decode_field(field) for decode_field, field in zip(decoders.values(), column.flatten(), strict=True)]
    structs: list[Any] = [dict(zip(decoders, values, strict=True)) for values in zip(*fields, strict=True)]
    if not column.null_count:
        return structs
    return [struct if valid else None for struct, valid in zip(structs, column.is_valid().to_pylist(), strict=True)]


class RowDecoder:
    """Decodes Arrow columns into rows. `overrides` replaces the decoders of some columns."""

    def __init__(self, features: Columns, media: MediaAccess, overrides: dict[str, Decoder] | None = None) -> None:
        self.features, self._access, self._overrides = features, media, overrides or {}
        self._decoders = {name: decoder(feature, media) for name, feature in features.items()} | self._overrides
        self._media = {name for name, feature in features.items() if types.contains(feature, File)}

    def columns(self, arrays: dict[str, pa.Array]) -> dict[str, list[Any]]:
        return {name: decode(arrays[name]) for name, decode in self._decoders.items()}

    def only_row(self, arrays: dict[str, pa.Array]) -> dict[str, Any]:
        return {name: decode(arrays[name])[0] for name, decode in self._decoders.items()}

    def by_row(self, arrays: dict[str, pa.Array]) -> Callable[[int], dict[str, Any]]:
        """Return a function from row number to row. Media is decoded per row to save memory, the rest at once."""
        plain = {name: decode(arrays[name]) for name, decode in self._decoders.items() if name not in self._media}
        return lambda row: {
            name: plain[name][row] if name in plain else decode(arrays[name].slice(row, 1))[0]
            for name, decode in self._decoders.items()
        }

    def _getter(self, name: str, column: pa.Array) -> _Getter:
        feature, decode = self.features[name], self._decoders[name]
        if name not in self._overrides and isinstance(feature, File):
            return self._access.getter(column, feature)
        return (decode is _as_stored and _buffer_getter(column)) or (lambda row: decode(column.slice(row, 1))[0])

    def lazily(self, arrays: dict[str, pa.Array]) -> Callable[[int], dict[str, Any]]:
        """Return a function from row number to row, which decodes nothing until that row is requested."""
        getters = [(name, self._getter(name, arrays[name])) for name in self._decoders]
        return lambda row: {name: get(row) for name, get in getters}

    def makers(self, arrays: dict[str, pa.Array]) -> Iterator[RowMaker]:
        row_at = self.by_row(arrays)
        return (partial(row_at, row) for row in range(len(next(iter(arrays.values())))))


def with_media_ahead(makers: Iterator[RowMaker], media: list[MediaAccess]) -> Iterator[dict[str, Any]]:
    """Call each maker and yield its row, in order. After the first remote media fetch, prefetch rows in threads."""
    for make in makers:
        yield make()
        for access in media:
            if access.has_fetched:
                yield from in_threads(operator.call, makers, _FILES_AHEAD)
