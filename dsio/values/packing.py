"""Serializes the values that `snapshot` returns, so that another process gets back values of the same types.

The format is MessagePack. Unlike a pickle, it cannot name code to run.
"""

import datetime
import decimal
import os
from enum import IntEnum
from pathlib import PurePath
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.msgpack import Ext

from dsio.media.encoded import StoredMedia
from dsio.schema import nanoseconds, schema
from dsio.storage import Storage

_NATIVE = {bool, float, str, bytes, type(None)}
_ARRAY_KINDS = "biufmMS"


class _Code(IntEnum):
    LONG_INTEGER = 1
    ARRAY = 2
    NUMPY_SCALAR = 3
    MEDIA = 4
    TIME = 5
    DECIMAL = 6
    PATH = 7


def _tagged(code: _Code, *fields: Any) -> Ext:
    return Ext(code.value, msgspec.msgpack.encode(fields))


def _packed_time(value: Any) -> Ext:
    """Pack a date, time or duration as an Arrow stream, which keeps the name of its time zone."""
    plain, rest = nanoseconds.split(value)
    table, sink = pa.table({"value": [plain]}), pa.BufferOutputStream()
    if table["value"][0].as_py() != plain:
        raise TypeError(f"Arrow cannot hold {value!r}")
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return _tagged(_Code.TIME, sink.getvalue().to_pybytes(), rest)


def _packable(value: Any) -> Any:
    if type(value) in _NATIVE:
        return value
    match value:
        case np.ndarray() | np.generic() if value.dtype.kind in _ARRAY_KINDS and value.itemsize:
            code = _Code.ARRAY if isinstance(value, np.ndarray) else _Code.NUMPY_SCALAR
            return _tagged(code, value.dtype.str, value.shape, value.tobytes())
        case int():
            return int(value) if -(2**63) <= value < 2**64 else _tagged(_Code.LONG_INTEGER, hex(value))
        case float():
            return float(value)
        case str():
            return "".join(value)  # `str` would return an enum member's name
        case list():
            return list(map(_packable, value))
        case dict() if all(isinstance(key, str | int | float | None) for key in value):
            return {_packable(key): _packable(item) for key, item in value.items()}
        case StoredMedia():
            return _tagged(_Code.MEDIA, schema.dumps({"kind": value.kind}), value.data, value.path, value.given_as)
        case datetime.date() | datetime.time() | datetime.timedelta():
            return _packed_time(value)
        case decimal.Decimal():
            return _tagged(_Code.DECIMAL, str(value))
        case os.PathLike():
            return _tagged(_Code.PATH, os.fspath(value))
    raise TypeError(f"a {type(value).__name__} cannot be packed")


def pack(value: Any) -> bytes | None:
    """Serialize a value. Return None if it contains something that could not be restored exactly."""
    try:
        return msgspec.msgpack.encode(_packable(value))
    except (TypeError, ValueError, OverflowError, RecursionError, pa.ArrowException):
        return None


def unpack(data: bytes, storage: Storage) -> Any:
    """Restore a value that `pack` serialized. Media that has only a path is read from `storage`."""

    def restore(code: int, packed: memoryview) -> Any:
        fields = msgspec.msgpack.decode(packed)
        match code:
            case _Code.LONG_INTEGER:
                return int(fields[0], 16)
            case _Code.ARRAY | _Code.NUMPY_SCALAR:
                array = np.frombuffer(bytearray(fields[2]), fields[0]).reshape(fields[1])  # It refuses object arrays.
                return array if code == _Code.ARRAY else array[()]
            case _Code.MEDIA:
                kind: Any = schema.loads(fields[0])["kind"]
                return StoredMedia(kind, fields[1], fields[2], storage, fields[3])
            case _Code.TIME:
                return nanoseconds.join(pa.ipc.open_stream(fields[0]).read_all()["value"][0].as_py(), fields[1])
            case _Code.DECIMAL:
                return decimal.Decimal(fields[0])
        return PurePath(fields[0])

    return msgspec.msgpack.decode(data, ext_hook=restore)
