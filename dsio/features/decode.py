"""Arrow columns back into Python values."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, cast

import pyarrow as pa
import pyarrow.compute as pc

from dsio.features import columnar, json_text, nanoseconds, types
from dsio.features.arrays import decode_arrays
from dsio.features.media import codecs
from dsio.features.media.encoded import DISK, StoredMedia
from dsio.features.single_values import Getter, plain_getter, with_nulls
from dsio.features.types import Array, Columns, Feature, File, Json, List, Tensor, Value
from dsio.storage import Folder, Storage, urls
from dsio.storage.parallel import in_threads

Decoder = Callable[[pa.Array], list[Any]]
RowMaker = Callable[[], dict[str, Any]]

_FILES_AHEAD = 32


class MediaAccess:
    """How stored media values are given to the caller. Relative paths without bytes lie in `folder`."""

    def __init__(self, storage: Storage, folder: Folder | None = None, decode: bool = True) -> None:
        self.storage, self.folder, self.decode = storage, folder, decode
        self.has_fetched = False  # whether decoding has needed a store

    def located(self, path: str) -> str:
        return self.folder / path if self.folder and urls.is_local(path) and not path.startswith("/") else path

    def locate(self, column: pa.Array, feature: Feature) -> pa.Array:
        """The column with its relative paths made whole."""

        def whole(leaf: pa.Array, kind: Feature, rows: columnar.Ints) -> pa.Array:
            if not isinstance(kind, File) or leaf.field("bytes").null_count == 0:
                return leaf
            data, paths = leaf.flatten()
            distinct = paths.dictionary_encode()
            located = pa.array(map(self.located, distinct.dictionary.to_pylist()), pa.string()).take(distinct.indices)
            return columnar.make_media(data, pc.if_else(data.is_null(), located, paths))

        return columnar.map_leaves(column, feature, whole) if self.folder and types.holds(feature, File) else column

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

    def getter(self, column: pa.Array, feature: File) -> Getter:
        """Like `values`, for one row at a time."""
        data_at, path_at = (cast(Getter, plain_getter(column.field(name))) for name in ("bytes", "path"))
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

        return with_nulls(column, get)


UNDECODED = MediaAccess(DISK, decode=False)


def _is_remote(file: StoredMedia | None) -> bool:
    return file is not None and file.data is None and not urls.is_local(file.path or "")


def _decoded(file: StoredMedia | None) -> Any:
    return None if file is None or (file.data is None and file.path is None) else codecs.decode(file)


def _as_stored(column: pa.Array) -> list[Any]:
    values: list[Any] = column.to_pylist()
    return values


def decoder(feature: Feature, media: MediaAccess, use_pandas: bool = True) -> Decoder:
    """Return the function that decodes a column. It is built once, so that reading a row walks no types.

    Without `use_pandas`, times in nanoseconds have the same classes whether or not pandas is installed.
    """
    has_nanoseconds = any(isinstance(leaf, Value) and "[ns" in leaf.dtype for _, leaf in types.leaves(feature))
    if not (has_nanoseconds or types.holds(feature, File | Json | Array | Tensor)):
        return _as_stored
    match feature:
        case Value():
            return partial(nanoseconds.to_python, use_pandas=use_pandas)
        case File():
            return lambda column: media.values(column, feature)
        case Array() | Tensor():
            return lambda column: decode_arrays(column, feature)
        case List():
            return _list_decoder(decoder(feature.feature, media, use_pandas))
        case dict():
            return _struct_decoder({name: decoder(inner, media, use_pandas) for name, inner in feature.items()})
    return lambda column: [None if text is None else json_text.load(text) for text in column.to_pylist()]


def _list_decoder(decode_items: Decoder) -> Decoder:
    def decode(column: pa.Array) -> list[Any]:
        items = iter(decode_items(column.flatten()))
        return [None if count is None else list(islice(items, count)) for count in column.value_lengths().to_pylist()]

    return decode


def _struct_decoder(decoders: dict[str, Decoder]) -> Decoder:
    def decode(column: pa.Array) -> list[Any]:
        fields = [decode_field(field) for decode_field, field in zip(decoders.values(), column.flatten(), strict=True)]
        structs: list[Any] = [dict(zip(decoders, values, strict=True)) for values in zip(*fields, strict=True)]
        if column.null_count:
            return [
                struct if valid else None for struct, valid in zip(structs, column.is_valid().to_pylist(), strict=True)
            ]
        return structs

    return decode


class RowDecoder:
    """`special` are decoders that take the place of some columns' own."""

    def __init__(self, features: Columns, media: MediaAccess, special: dict[str, Decoder] | None = None) -> None:
        self.features, self._access, self._special = features, media, special or {}
        self._decoders = {name: decoder(feature, media) for name, feature in features.items()} | self._special
        self._media = {name for name, feature in features.items() if types.holds(feature, File)}

    def columns(self, arrays: dict[str, pa.Array]) -> dict[str, list[Any]]:
        return {name: decode(arrays[name]) for name, decode in self._decoders.items()}

    def only_row(self, arrays: dict[str, pa.Array]) -> dict[str, Any]:
        return {name: decode(arrays[name])[0] for name, decode in self._decoders.items()}

    def by_row(self, arrays: dict[str, pa.Array]) -> Callable[[int], dict[str, Any]]:
        """Media is read and decoded only when its row is asked for: a batch of it could fill the memory."""
        plain = {name: decode(arrays[name]) for name, decode in self._decoders.items() if name not in self._media}
        return lambda row: {
            name: plain[name][row] if name in plain else decode(arrays[name].slice(row, 1))[0]
            for name, decode in self._decoders.items()
        }

    def _getter(self, name: str, column: pa.Array) -> Getter:
        feature, decode = self.features[name], self._decoders[name]
        if name not in self._special and isinstance(feature, File):
            return self._access.getter(column, feature)
        return (decode is _as_stored and plain_getter(column)) or (lambda row: decode(column.slice(row, 1))[0])

    def lazily(self, arrays: dict[str, pa.Array]) -> Callable[[int], dict[str, Any]]:
        """Like `by_row`, but no value is touched before its row is asked for."""
        getters = [(name, self._getter(name, arrays[name])) for name in self._decoders]
        return lambda row: {name: get(row) for name, get in getters}

    def makers(self, arrays: dict[str, pa.Array]) -> Iterator[RowMaker]:
        """For each row, what decodes it."""
        row_at = self.by_row(arrays)
        return (partial(row_at, row) for row in range(len(next(iter(arrays.values())))))


def with_media_ahead(makers: Iterator[RowMaker], media: list[MediaAccess]) -> Iterator[dict[str, Any]]:
    """The rows in their order. Once one has needed a store, many are made at a time."""
    for make in makers:
        yield make()
        for access in media:
            if access.has_fetched:
                yield from in_threads(operator.call, makers, _FILES_AHEAD)
