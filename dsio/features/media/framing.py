"""What a media file's own framing says: that the file is cut, or that it is several joined.

Decoders tell neither. They stop where the data does, or where the first of the joined files ends.
"""

import io
import struct
from collections.abc import Iterator
from typing import BinaryIO

_BLOCK = 2**20
_OGG_PAGE, _OGG_FIRST_PAGE, _OGG_LAST_FLAG, _LONGEST_OGG_PAGE = b"OggS\0", b"OggS\0\x02", 4, 65_307
_FLAC_STARTS = (b"fLaC\0\0\0\x22", b"fLaC\x80\0\0\x22")
_ASF_START, _ASF_PROPERTIES = bytes.fromhex("3026b2758e66cf11"), bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_ID3V1_BYTES = 128
_PIPED_SIZE = 0x7F000000  # a writer that cannot go back puts a size of at least this into its header


def read_at(file: BinaryIO, position: int, count: int) -> bytes:
    """Fewer bytes where the file ends."""
    file.seek(position)
    return file.read(count)


def is_mpeg_audio(file: BinaryIO) -> bool:
    """Whether it starts with a tag or a frame, as MP3 and raw AAC do."""
    head = read_at(file, 0, 3)
    return head == b"ID3" or head >= b"\xff\xe0"


def transport_packet_size(file: BinaryIO) -> int | None:
    """None unless it starts as an MPEG transport stream. Camcorders put four bytes before each packet."""
    head = read_at(file, 0, 3 * 192)
    return next((size for size in (188, 192) if head[size - 188 :: size][:3] == b"GGG"), None)


def _places_of(marks: tuple[bytes, ...], file: BinaryIO, size: int) -> Iterator[int]:
    for start in range(0, size, _BLOCK):
        block = read_at(file, start, _BLOCK + len(marks[0]) - 1)
        for mark in marks:
            place = -1
            while (place := block.find(mark, place + 1)) >= 0:
                yield start + place


def _ogg_page_size(page: bytes) -> int:
    segments = page[26] if len(page) > 26 else 0
    return 27 + segments + sum(page[27 : 27 + segments])


def may_be_joined(file: BinaryIO) -> bool:
    """Whether it is of a format that `joined_parts` looks into."""
    return read_at(file, 0, 8).startswith((*_FLAC_STARTS, _OGG_FIRST_PAGE))


def joined_parts(file: BinaryIO) -> list[range]:
    """The bytes of each whole file in a chained Ogg or in joined FLACs. Any other file is one part."""
    size, head, starts = file.seek(0, io.SEEK_END), read_at(file, 0, 8), [0]
    if head in _FLAC_STARTS:
        starts = sorted(_places_of(_FLAC_STARTS, file, size))
    elif head.startswith(_OGG_FIRST_PAGE):
        firsts = list(_places_of((_OGG_FIRST_PAGE,), file, size))
        # Streams that play together have their first pages in a row.
        following = {start + _ogg_page_size(read_at(file, start, 27 + 255)) for start in firsts}
        starts = [start for start in firsts if start not in following]
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], size], strict=True)]


def _matroska_end(file: BinaryIO, size: int) -> int:
    """An element of unknown size, as from a pipe or a browser, is stepped into. All others are stepped over."""
    position = 0
    while position < size:
        header = read_at(file, position, 13).ljust(13, b"\0")
        id_length = 9 - header[0].bit_length()
        if id_length > 4:  # padding
            break
        size_length = min(8, 9 - header[id_length].bit_length())
        unknown = 2 ** (7 * size_length) - 1
        content = int.from_bytes(header[id_length : id_length + size_length]) & unknown
        position += id_length + size_length + (0 if content == unknown else content)
    return position


def _mp4_end(file: BinaryIO, size: int) -> int:
    position = 0
    while position + 8 <= size:
        length, kind, long_length = struct.unpack(">I4sQ", read_at(file, position, 16).ljust(16, b"\0"))
        length = long_length if length == 1 else length
        if length < 8 or not kind.isalnum():  # it runs to the end, or is a trailer that a phone has added
            break
        position += length
    return position


def _ogg_is_cut(file: BinaryIO, size: int) -> bool:
    tail = read_at(file, max(0, size - _LONGEST_OGG_PAGE), _LONGEST_OGG_PAGE)
    page = tail[max(0, tail.rfind(_OGG_PAGE)) :]
    return len(page) < _ogg_page_size(page) or not page[5] & _OGG_LAST_FLAG


def is_unfinished_ogg(file: BinaryIO) -> bool:
    """Tell whether it is an Ogg file without an end mark, as a recorder leaves it when it is stopped."""
    return read_at(file, 0, len(_OGG_PAGE)) == _OGG_PAGE and _ogg_is_cut(file, file.seek(0, io.SEEK_END))


def _flv_is_cut(file: BinaryIO, size: int) -> bool:
    """Each tag is followed by its length."""
    length = int.from_bytes(read_at(file, size - 4, 4))
    return length + 4 > size or int.from_bytes(read_at(file, size - length - 3, 3)) + 11 != length


def _asf_end(head: bytes) -> int:
    properties = head.partition(_ASF_PROPERTIES)[2].ljust(76, b"\0")
    is_broadcast = properties[72] & 1
    return 0 if is_broadcast else int.from_bytes(properties[24:32], "little")


def _first_mp3_frame(head: bytes) -> int:
    if not head.startswith(b"ID3"):
        return 0
    return 10 + sum(byte << shift for byte, shift in zip(head[6:10], (21, 14, 7, 0), strict=False))


def has_constant_bitrate(file: BinaryIO) -> bool:
    """Whether it is an MP3 whose header says so, and covers all of it. A time then has a known place."""
    head = read_at(file, 0, 10)
    if not is_mpeg_audio(file) or b"Info" not in read_at(file, _first_mp3_frame(head), 64):
        return False
    return abs(_mp3_end(file, head) - file.seek(0, io.SEEK_END)) <= _ID3V1_BYTES


def _mp3_end(file: BinaryIO, head: bytes) -> int:
    """By the Xing header in the first frame, if there is one."""
    start = _first_mp3_frame(head)
    _, _, xing = read_at(file, start, 64).replace(b"Info", b"Xing").partition(b"Xing")
    has_frames_and_bytes = len(xing) >= 12 and xing[3] & 3 == 3
    return start + int.from_bytes(xing[8:12]) if has_frames_and_bytes else 0


def _chunk_end(head: bytes) -> int:
    """Of WAV, AVI and AIFF. Many writers count the header's 8 bytes too, or a pad byte that is not there."""
    length = int.from_bytes(head[4:8], "little" if head.startswith(b"RIFF") else "big")
    return length if length < _PIPED_SIZE else 0


def is_cut(file: BinaryIO) -> bool:
    """Whether the file ends before its framing does. False for a format that cannot tell."""
    size, head = file.seek(0, io.SEEK_END), read_at(file, 0, 2**12)
    if head.startswith(b"\x1a\x45\xdf\xa3"):
        return _matroska_end(file, size) > size
    if head[4:8] in (b"ftyp", b"moov", b"wide", b"mdat"):
        return _mp4_end(file, size) > size
    if head.startswith((b"RIFF", b"FORM")):
        return _chunk_end(head) > size
    if head.startswith(_OGG_PAGE):
        return _ogg_is_cut(file, size)
    if head.startswith(b"FLV\x01"):
        return _flv_is_cut(file, size)
    if head.startswith(_ASF_START):
        return _asf_end(head) > size
    if packet := transport_packet_size(file):
        return size % packet != 0
    return is_mpeg_audio(file) and _mp3_end(file, head) > size
