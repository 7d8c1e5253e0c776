"""Text tables, in blocks of whole lines that a unit can come back to."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, TextIO

from dsio import limits
from dsio.errors import Misfit, SourceError
from dsio.sources.files import UNPACKED, SourceFile, suffix
from dsio.sources.interface import Reading
from dsio.sources.streams import Unpacked
from dsio.sources.unpacking import UNPACKERS
from dsio.storage import urls

# The codec for each answer that UnicodeDammit can give. Latin-1 is read as cp1252, as browsers do.
_CODECS = {"utf-8": "utf_8", "utf-16le": "utf_16", "utf-16be": "utf_16", "latin-1": "cp1252"}
_SAMPLE_BYTES = 2**18
_BLOCK_CHARACTERS = 2**19
_CHARACTERS_A_COLUMN = 2**13


def encoding_of(reading: Reading, file: SourceFile, sample: bytes) -> str:
    """The one that the user gave, or else that of the sample."""
    if reading.options.encoding:
        return reading.options.encoding
    from bs4 import UnicodeDammit  # slow to import

    # It tries the byte-order mark's encoding, then these in order. Latin-1 fits any bytes, so it never comes to guess.
    # The padding is valid in all of them. Without it, an empty text is logged as damaged, or its mark is missed.
    found = UnicodeDammit(
        sample + b"\n\n", user_encodings=["utf-8", "latin-1"], exclude_encodings=["utf-32le", "utf-32be"]
    )
    encoding = _CODECS[str(found.original_encoding)]
    if encoding == "cp1252":  # almost any bytes are valid in it
        message = f"{urls.public(file.url)} is not valid UTF-8 and is read as cp1252; if that is wrong, give --encoding"
        reading.notes.warn("cp1252", message)
    return encoding


def _whole_characters(sample: bytes) -> bytes:
    """Cut after a pair of ASCII bytes, where no character is cut in UTF-8 and UTF-16 alike."""
    if len(sample) < _SAMPLE_BYTES:
        return sample
    ends = (end for end in range(len(sample), 0, -2) if sample[end - 2 : end].isascii())
    return sample[: next(ends, None)]


def content_name(name: str) -> str:
    """`a.csv` for `a.csv.gz`."""
    content, _, last = name.rpartition(".")
    return content if last.lower() in UNPACKERS else name


def packing_of(file: SourceFile) -> str | None:
    """None for a file that is not compressed, or has been unpacked to scratch."""
    return suffix(file) if suffix(file) in UNPACKERS and not file.url.endswith(UNPACKED) else None


def open_bytes(reading: Reading, file: SourceFile) -> BinaryIO:
    """Unpacked, if it is compressed."""
    reading.files.add([file])
    if packing := packing_of(file):
        return io.BufferedReader(Unpacked(lambda: reading.files.open(file.url, sequential=True), packing, file.name))
    return reading.files.open(file.url, sequential=True)


def file_encoding(reading: Reading, file: SourceFile) -> str:
    with open_bytes(reading, file) as raw:
        return encoding_of(reading, file, _whole_characters(raw.read(_SAMPLE_BYTES)))


def not_text(encoding: str, error: UnicodeError) -> str:
    return f"it is not {encoding} text ({error}); name its encoding with --encoding"


def decoded(reading: Reading, file: SourceFile, data: bytes | Misfit) -> str:
    """A small file's content as text. Raises `Misfit`, also the one that stands in for the content."""
    if isinstance(data, Misfit):
        raise data
    encoding = encoding_of(reading, file, data)
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise Misfit(not_text(encoding, error)) from None


@contextmanager
def open_text(reading: Reading, file: SourceFile, encoding: str) -> Iterator[TextIO]:
    codec = "utf-8-sig" if encoding in ("utf_8", "utf-8") else encoding
    try:
        with io.TextIOWrapper(open_bytes(reading, file), codec, newline="") as text:
            yield text
    except UnicodeError as error:
        raise SourceError(f"cannot read {urls.public(file.url)}: {not_text(encoding, error)}") from None


def read_line(text: TextIO, file: SourceFile) -> str:
    line = text.readline(limits.LINE_CHARACTERS + 1)
    if len(line) > limits.LINE_CHARACTERS:
        raise SourceError(
            f"{urls.public(file.url)} has a line of more than {limits.LINE_CHARACTERS:,} characters, which is the limit"
        )
    return line


def read_block(text: TextIO, file: SourceFile, columns: int = 1) -> str:
    """Each column of a block has a fixed cost, so a wide table needs larger blocks to keep that in proportion."""
    return text.read(max(_BLOCK_CHARACTERS, columns * _CHARACTERS_A_COLUMN)) + read_line(text, file)
