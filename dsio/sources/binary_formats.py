"""Parsers for the small binary files found in tars. None of them runs code from the data."""

import bz2
import gzip
import io
import lzma
import math
import struct
import sys
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any

import msgspec
import numpy as np

from dsio import limits
from dsio.errors import Misfit
from dsio.sizes import format_bytes
from dsio.sources.files import ZIP_ERRORS
from dsio.sources.json_column import check_depth

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

UNPACKERS: dict[str, Callable[[IO[bytes]], Any]] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open, "zst": zstd.open}
UNPACK_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
_TOO_LARGE = f"it unpacks to more than {format_bytes(limits.UNPACKED_BYTES)}, which is the limit"
_TEN_MAGIC = b"~TenBin~"


def unpack(data: bytes, extension: str) -> bytes:
    unpacked = io.BytesIO()
    try:
        with UNPACKERS[extension](io.BytesIO(data)) as stream:
            while block := stream.read(2**20):
                if unpacked.write(block) and unpacked.tell() > limits.UNPACKED_BYTES:
                    raise Misfit(_TOO_LARGE)
    except UNPACK_ERRORS as error:
        raise Misfit(f"it cannot be unpacked: {error}") from None
    return unpacked.getvalue()


def parse_npy(data: bytes) -> Any:
    """An array of objects is a pickle, and stays bytes."""
    file = io.BytesIO(data)
    try:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        if dtype.hasobject:
            return data
        if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > 2**31:
            raise ValueError(f"its shape is {shape}")
        return np.frombuffer(data, dtype, offset=file.tell()).reshape(shape, order="F" if is_fortran else "C")
    except Exception as error:  # numpy's header parser raises all kinds
        raise Misfit(f"it is not a valid npy file: {error}") from None


def npz_size(data: bytes) -> int:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            size = sum(member.file_size for member in archive.infolist())
    except ZIP_ERRORS as error:
        raise Misfit(f"it is not a valid npz file: {error}") from None
    if size > max(limits.UNPACKED_BYTES, len(data)):
        raise Misfit(_TOO_LARGE)
    return size


def parse_npz(data: bytes) -> dict[str, Any]:
    npz_size(data)
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return {
                member.filename.removesuffix(".npy"): parse_npy(archive.open(member).read(member.file_size + 1))
                for member in archive.infolist()
            }
    except ZIP_ERRORS as error:
        raise Misfit(f"it is not a valid npz file: {error}") from None


def parse_msgpack(data: bytes) -> Any:
    try:
        return check_depth(msgspec.msgpack.decode(data))
    except (ValueError, TypeError, RecursionError, MemoryError) as error:
        raise Misfit(f"it is not valid MessagePack: {error}") from None


def parse_ten(data: bytes) -> list[Any]:
    """WebDataset's tensor format: for each array a chunk with its dtype and shape, then a chunk with its numbers."""
    chunks, position = [], 0
    try:
        while position < len(data):
            magic, length = struct.unpack_from("<8sq", data, position)
            if magic != _TEN_MAGIC or not 0 <= length <= len(data) - position - 16:
                raise ValueError("a chunk is damaged")
            chunks.append(data[position + 16 : position + 16 + length])
            position += 16 + -(-length // 64) * 64
        arrays = []
        for header, numbers in zip(chunks[::2], chunks[1::2], strict=True):
            dtype, _, rank = struct.unpack_from("<8s8sq", header)
            shape = struct.unpack_from(f"<{rank}q", header, 24)
            arrays.append(np.frombuffer(numbers, dtype.rstrip(b"\0").decode()).reshape(shape))
    except (struct.error, ValueError, TypeError, SyntaxError) as error:
        raise Misfit(f"it is not a valid ten file: {error}") from None
    return arrays
