"""Encodes values as JSON in a Zstandard frame, which shrinks a list of paths and ETags to about a tenth."""

from typing import Any

import msgspec
import pyarrow as pa


def pack(value: Any) -> bytes:
    return bytes(pa.compress(msgspec.json.encode(value), "zstd", asbytes=True))


def unpack(data: bytes, value_type: Any) -> Any:
    return msgspec.json.decode(pa.input_stream(pa.py_buffer(data), compression="zstd").read(), type=value_type)
