"""Hashes values for `--dedupe` and `--holdout`, and decides which changes of a column's type keep the hashes."""

import datetime
from collections.abc import Callable
from decimal import Context, Decimal
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from dsio.media import segments
from dsio.media.encoded import DISK
from dsio.schema import columnar, nanoseconds, types
from dsio.schema.columnar import Mask
from dsio.schema.merge import family, widens_exactly
from dsio.schema.types import NULL, Audio, ClassLabel, Columns, Feature, File, List, Value, Video
from dsio.storage.checksums import checksum
from dsio.values.decode import MediaAccess, decoder

Hashes = npt.NDArray[np.uint64]

_ALL_DIGITS = Context(prec=1000)


def comparable(value: Any, normalize: bool = False) -> Any:
    """Canonicalize a value for hashing: sort keys, drop null fields, checksum bytes, and make whole floats ints.

    The result survives added fields and wider numbers. `normalize` also drops trailing decimal zeros and time zones.
    """
    match value:
        case dict():
            names = sorted(value, key=repr)
            return {name: comparable(value[name], normalize) for name in names if value[name] is not None}
        case list():
            return [comparable(item, normalize) for item in value]
        case np.ndarray():
            return comparable(value.tolist())
        case bytes():
            return checksum(value)
        case float() if value.is_integer():
            return int(value)
        case Decimal() if normalize and value.is_finite():
            return int(value) if value == value.to_integral_value() else value.normalize(_ALL_DIGITS)
        case datetime.datetime() if normalize and value.tzinfo:
            coarse, rest = nanoseconds.split(value)
            return coarse - datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC), rest
    return value


class _MediaByContent(MediaAccess):
    def __init__(self, file_checksum: Callable[[str], str]) -> None:
        super().__init__(DISK)
        self._file_checksum = file_checksum

    def values(self, column: pa.Array, feature: File) -> list[Any]:
        data, paths = (field.to_pylist() for field in column.flatten())
        return [self._value(feature, *value) for value in zip(data, paths, strict=True)]

    def _value(self, kind: File, data: bytes | None, path: str | None) -> str | None:
        file, segment = segments.split(path) if path and isinstance(kind, Audio | Video) else (path, None)
        if data is None:
            return file and segments.join(self._file_checksum(file), segment)
        return segments.join(checksum(data), segment)


def plain_values(column: pa.Array, feature: Feature, file_checksum: Callable[[str], str]) -> list[Any]:
    """Decode a column for hashing: labels become names, and media becomes checksums, by `file_checksum` for a path."""
    if types.contains(feature, ClassLabel):
        column = columnar.map_leaves(column, feature, lambda leaf, kind, _: columnar.label_names(leaf, kind))
    return decoder(feature, _MediaByContent(file_checksum), use_pandas=False)(column)


def _digest(value: Any, normalize: bool) -> bytes:
    if isinstance(value, str):
        return xxhash.xxh3_128_digest(value.encode(errors="surrogatepass"))
    if isinstance(value, bytes):  # Bytes get the same hash as media with this content.
        return xxhash.xxh3_128_digest(checksum(value).encode())
    return xxhash.xxh3_128_digest(ascii(value if type(value) is int else comparable(value, normalize)).encode(), seed=1)


def _hashes(values: list[Any], normalize: bool) -> Hashes:
    digests = b"".join([_digest(value, normalize) for value in values])
    return np.frombuffer(digests, ">u8").astype(np.uint64).reshape(-1, 2)


def hashes_of(values: list[Any]) -> Hashes:
    """Hash each value to 128 bits (two uint64) for `--dedupe`. Datasets store these, so they must never change."""
    return _hashes(values, normalize=True)


def holdout_keys(values: list[Any]) -> Hashes:
    """Hash each value to the uint64 that picks its split. Changing this hash would move test rows into train."""
    return _hashes(values, normalize=False)[:, 0]


def plain_and_text_values(column: pa.Array, feature: Feature, file_checksum: Callable[[str], str]) -> list[Any]:
    """Decode a column for hashing. If it was parsed from text (CSV), also append each value as a string.

    Deleted rows need both forms, since they cannot be hashed again if an append turns the column into strings.
    """
    is_parsed = isinstance(feature, Value) and feature.from_text and family(feature.dtype) != "string"
    return plain_values(column, feature, file_checksum) + (column.cast(pa.string()).to_pylist() if is_parsed else [])


def type_at(features: Columns, path: str) -> Feature:
    """Return the type of a column or of the struct field at a dotted path, or the null type if it is absent."""
    return features.get(path) or dict(types.fields(features)).get(path, NULL)


def keeps_hashes(old: Feature, new: Feature) -> bool:
    """Return whether `hashes_of` gives the same for each value after its column's type changes from `old` to `new`."""
    match old, new:
        case dict(), dict():
            return all(name in new and keeps_hashes(inner, new[name]) for name, inner in old.items())
        case List(), List():
            return keeps_hashes(old.feature, new.feature)
        case (ClassLabel(), Value("string")) | (Value("string") | ClassLabel(), ClassLabel()):  # Labels hash by name.
            return True
        case File(), File():
            return type(old) is type(new) or not getattr(old, "has_segments", False)
        case Value(), Value() if old != NULL and family(new.dtype) == "string":
            return family(old.dtype) == "string"
    return widens_exactly(old, new)


def keeps_holdout_keys(old: Feature, new: Feature) -> bool:
    """Return whether `holdout_keys` gives the same for each value after its type changes from `old` to `new`."""

    def scales_and_zones(feature: Feature) -> set[tuple[str, Any]]:
        kinds = ((path, types.arrow_type(leaf)) for path, leaf in types.leaves(feature))
        return {(path, getattr(kind, "scale", getattr(kind, "tz", None))) for path, kind in kinds}

    required = {pair for pair in scales_and_zones(old) if pair[1] is not None}
    return keeps_hashes(old, new) and required <= scales_and_zones(new)


def trusts_legacy_hashes(feature: Feature, trusts_text: bool) -> bool:
    """Return whether the hashes that version 0.1 stored can be trusted for a column of this type.

    That version did not record the type that it hashed, so text may have been numbers. It also did not normalize
    decimals and times.
    """
    trusted = ["binary", "bool", "int", "uint", "date", *["string"] * trusts_text]
    return all(
        isinstance(leaf, File)
        or (isinstance(leaf, Value) and (family(leaf.dtype) in trusted or leaf.dtype == "float64"))
        for _, leaf in types.leaves(feature)
    )


def are_present(values: list[Any]) -> Mask:
    """Return a mask that is false for None, and for NaN, which tables use for a missing number."""
    return np.array([not (value is None or (isinstance(value, float) and value != value)) for value in values], bool)
