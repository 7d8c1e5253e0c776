"""Opens text files, detects their encodings, and reads them in blocks of whole lines."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import BinaryIO, TextIO

import chardetng_py

from dsio import limits
from dsio.errors import SourceError, TypeMismatch
from dsio.sources.archives.compression import UNPACKERS, Unpacked
from dsio.sources.files import UNPACKED, SourceFile, suffix
from dsio.sources.interface import ReadContext
from dsio.storage import urls

# These encodings are accepted without --encoding. No detector distinguishes the other legacy encodings reliably.
_CODECS = {"utf-8": "utf_8", "utf-16le": "utf_16", "utf-16be": "utf_16", "windows-1252": "cp1252"}
_SAMPLE_BYTES = 2**18
_BLOCK_CHARACTERS = 2**19
_CHARACTERS_PER_COLUMN = 2**13


def _encoding_of(reading: ReadContext, file: SourceFile, sample: bytes, is_whole: bool) -> str:
    """Return `--encoding`, or detect one. Raise `TypeMismatch` unless that is UTF-8, UTF-16 or cp1252."""
    if reading.options.encoding:
        return reading.options.encoding
    from bs4.dammit import EncodingDetector  # slow to import

    # As in Firefox, a BOM decides, or else chardetng. The padding lets bs4 detect a BOM that no text follows.
    detector = chardetng_py.EncodingDetector()
    detector.feed(sample, last=is_whole)
    guess = detector.guess(tld=None, allow_utf8=True)
    found = next(EncodingDetector(sample[:4] + b"\n\n", user_encodings=[guess]).encodings).lower()
    if found not in _CODECS:
        raise TypeMismatch(f"it is not UTF-8, and may be {found}; name its encoding with --encoding")
    if _CODECS[found] == "cp1252":
        message = f"{urls.public(file.url)} is not valid UTF-8 and is read as cp1252; if that is wrong, give --encoding"
        reading.notes.warn("cp1252", message)
    return _CODECS[found]


def content_name(name: str) -> str:
    """Return the name without its compression extension: `a.csv` for `a.csv.gz`."""
    content, _, last = name.rpartition(".")
    return content if last.lower() in UNPACKERS else name


def compression_of(file: SourceFile) -> str | None:
    """Return the file's compression extension, or None if it has none or was decompressed to scratch storage."""
    return suffix(file) if suffix(file) in UNPACKERS and not file.url.endswith(UNPACKED) else None


def open_bytes(reading: ReadContext, file: SourceFile) -> BinaryIO:
    """Open `file` for sequential binary reading, decompressing it if its extension is that of a compressed file."""
    reading.files.add([file])
    open_raw = partial(reading.files.open, file.url, sequential=True)
    if compression := compression_of(file):
        return io.BufferedReader(Unpacked(open_raw, compression, file.name))
    return open_raw()


def file_encoding(reading: ReadContext, file: SourceFile) -> str:
    """Return `--encoding`, or else the encoding that is detected from the file's first 256 KiB."""
    with open_bytes(reading, file) as raw:
        sample = raw.read(_SAMPLE_BYTES)
    try:
        return _encoding_of(reading, file, sample, is_whole=len(sample) < _SAMPLE_BYTES)
    except TypeMismatch as error:
        raise SourceError(f"cannot read {urls.public(file.url)}: {error}") from None


def _decode_error_message(encoding: str, error: UnicodeError) -> str:
    return f"it is not {encoding} text ({error}); name its encoding with --encoding"


def decode_text(reading: ReadContext, file: SourceFile, data: bytes | TypeMismatch) -> str:
    """Decode `data`, the content of the small file `file`, with `--encoding` or else the detected encoding.

    Raises `TypeMismatch` if it is not valid text, or if `data` is the error that `read_each` returned for the file.
    """
    if isinstance(data, TypeMismatch):
        raise data
    encoding = _encoding_of(reading, file, data, is_whole=True)
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise TypeMismatch(_decode_error_message(encoding, error)) from None


@contextmanager
def open_text(reading: ReadContext, file: SourceFile, encoding: str | None = None) -> Iterator[TextIO]:
    """Open `file` as text, decompressing it if needed. `encoding` defaults to `--encoding`, or else is detected."""
    encoding = encoding or file_encoding(reading, file)
    codec = "utf-8-sig" if encoding in ("utf_8", "utf-8") else encoding
    try:
        with io.TextIOWrapper(open_bytes(reading, file), codec, newline="") as text:
            yield text
    except UnicodeError as error:
        raise SourceError(f"cannot read {urls.public(file.url)}: {_decode_error_message(encoding, error)}") from None


def read_line(text: TextIO, file: SourceFile) -> str:
    line = text.readline(limits.LINE_CHARACTERS + 1)
    if len(line) > limits.LINE_CHARACTERS:
        raise SourceError(
            f"{urls.public(file.url)} has a line of more than {limits.LINE_CHARACTERS:,} characters, which is the limit"
        )
    return line


def read_block(text: TextIO, file: SourceFile, columns: int = 1) -> str:
    """Read a block of whole lines. Each column has a fixed cost per block, so wide tables get larger blocks."""
    return text.read(max(_BLOCK_CHARACTERS, columns * _CHARACTERS_PER_COLUMN)) + read_line(text, file)
