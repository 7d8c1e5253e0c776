"""Finds, validates and chains all the headers in a chunk of a tar at once, with numpy."""

import posixpath
from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from dsio import limits
from dsio.schema.columnar import Ints, Mask, byte_ranges, to_mask

BLOCK = 512
Bytes = npt.NDArray[np.uint8]

_NAME, _SIZE, _CHECKSUM, _TYPE = slice(0, 100), slice(124, 136), slice(148, 156), 156
_LINK, _MAGIC, _PREFIX = slice(157, 257), slice(257, 263), slice(345, 500)
_RELEVANT_PAX_KEYS = r"[0-9] (path|linkpath|size|GNU\.sparse\.[a-z]+)="


def _byte_table(characters: bytes) -> Mask:
    table = np.zeros(256, bool)
    table[list(characters)] = True
    return table


_OCTAL_OR_SPACE, _IN_NUMBER = _byte_table(b"01234567 "), _byte_table(b"01234567 \0")
_EXTENSION, _WITHOUT_DATA = _byte_table(b"xXgLK"), _byte_table(b"123456")


class Kind(IntEnum):
    FILE = 0
    HARD_LINK = 1
    SYMBOLIC_LINK = 2
    FOLDER = 3
    SPARSE = 4
    OTHER = 5


_KINDS = np.full(256, Kind.OTHER, np.uint8)
for _flags, _kind in (
    (b"0\x007", Kind.FILE),
    (b"1", Kind.HARD_LINK),
    (b"2", Kind.SYMBOLIC_LINK),
    (b"5DV", Kind.FOLDER),
    (b"S", Kind.SPARSE),
):
    _KINDS[list(_flags)] = _kind


@dataclass(frozen=True)
class Members:
    """Describes tar members as parallel arrays. Offsets are relative to the start of the tar."""

    names: pa.Array
    links: pa.Array  # the name of a link's target
    kinds: Ints
    headers: Ints  # the offset of the member's first header, which may be an extension header
    starts: Ints  # the offset of the member's data
    sizes: Ints

    def __len__(self) -> int:
        return len(self.kinds)

    @property
    def ends(self) -> Ints:
        """Returns the offset after each member's data and padding."""
        ends: Ints = self.starts + self.sizes + -self.sizes % BLOCK
        return ends

    def _columns(self) -> list[Any]:
        return [getattr(self, field.name) for field in fields(self)]

    def take(self, rows: Ints) -> "Members":
        return Members(*(column.take(rows) for column in self._columns()))

    @classmethod
    def concat(cls, parts: list["Members"]) -> "Members":
        by_field = zip(*(part._columns() for part in parts), strict=True)
        return cls(
            *((pa.concat_arrays if isinstance(each[0], pa.Array) else np.concatenate)(each) for each in by_field)
        )

    def to_bytes(self) -> bytes:
        sink = pa.BufferOutputStream()
        batch = pa.record_batch(self._columns(), names=[field.name for field in fields(self)])
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write(batch)
        return bytes(sink.getvalue())

    @classmethod
    def from_bytes(cls, data: bytes) -> "Members":
        names, links, *numbers = pa.ipc.open_stream(data).read_next_batch().columns
        return cls(names, links, *(column.to_numpy() for column in numbers))


@dataclass(frozen=True)
class Scan:
    members: Members  # The last member's data may extend past the chunk.
    end: int  # where the next scan starts
    at_marker: bool  # whether the scan ended after an end-of-archive marker
    damage: str | None  # why nothing can be read at `end`


def _octal(field: Bytes) -> Ints:
    """Parse an octal field of each header. An invalid field gives -1."""
    digits = np.ascontiguousarray(field.T) - np.uint8(ord("0"))
    is_digit = digits < 8
    if (is_digit == is_digit[:, :1]).all():  # Usually all the fields have their digits in the same positions.
        places = digits[is_digit[:, 0]] if len(field) else digits
        values = np.zeros(len(field), np.int64)
        for place in places:
            values = values * 8 + place
    else:
        values = np.zeros(len(field), np.int64)
        for place, present in zip(digits, is_digit, strict=True):
            values = np.where(present, values * 8 + place, values)
    is_padding = (digits == np.uint8(256 - ord("0"))) | (digits == np.uint8(256 + ord(" ") - ord("0")))
    is_number = (is_digit | is_padding).all(axis=0)
    return np.where(is_number, values, -1)


def _sizes(heads: Bytes) -> Ints:
    sizes = _octal(heads[:, _SIZE])
    for row in np.flatnonzero(heads[:, _SIZE.start] == 0x80):
        sizes[row] = min(2**61, int.from_bytes(heads[row, _SIZE][1:].tobytes()))
    return np.where(_WITHOUT_DATA[heads[:, _TYPE]], 0, sizes)


def _find_headers(blocks: Bytes) -> tuple[Ints, Bytes]:
    """Return the indices and bytes of the blocks with a valid header checksum. Some may be inside a member's data."""
    at = np.flatnonzero(_OCTAL_OR_SPACE[blocks[:, _CHECKSUM.start]])
    at = at[_IN_NUMBER[blocks[at, _CHECKSUM.stop - 1]]]
    heads = blocks.take(at, axis=0)
    stated = _octal(heads[:, _CHECKSUM])
    heads[:, _CHECKSUM] = ord(" ")
    halves = heads.reshape(-1, BLOCK // 2).sum(axis=1, dtype=np.uint16)
    valid = halves[0::2].astype(np.int64) + halves[1::2] == stated
    if valid.all():
        return at, heads
    valid[~valid] = heads[~valid].view(np.int8).sum(axis=1) == stated[~valid]  # Old tars sum signed bytes.
    valid &= stated >= 0
    return at[valid], heads[valid]


def first_header(view: Bytes) -> int | None:
    """Return the offset of the first 512-byte block with a valid header checksum, or None."""
    at, _ = _find_headers(view[: len(view) - len(view) % BLOCK].reshape(-1, BLOCK))
    return int(at[0]) * BLOCK if len(at) else None


def _chain(blocks: Bytes, at: Ints, sizes: Ints) -> tuple[Ints, int, bool, bool]:
    """Walk the headers from block 0. Return (indices in `at`, next block, ended at an end marker, hit damage)."""
    following = at + 1 + (sizes + BLOCK - 1) // BLOCK
    run_ends = np.append(np.flatnonzero(following[:-1] != at[1:]), len(at) - 1)
    runs = [np.empty(0, np.int64)]
    position, at_marker = 0, False
    while position < len(blocks):
        first = int(np.searchsorted(at, position))
        next_header = int(at[first]) if first < len(at) else len(blocks)
        if next_header == position:
            last = run_ends[np.searchsorted(run_ends, first)]
            runs.append(np.arange(first, last + 1))
            position, at_marker = int(following[last]), False
        elif blocks[position:next_header].any():
            damaged = position + int(blocks[position:next_header].any(axis=1).argmax())
            return np.concatenate(runs), damaged, at_marker, True
        else:  # These zeros are an end marker, and another tar may follow.
            position, at_marker = next_header, True
    return np.concatenate(runs), position, at_marker, False


def _strings(heads: Bytes, rows: Ints, field: slice) -> pa.Array:
    width = field.stop - field.start
    lengths = np.empty(len(rows), np.int64)
    pending = np.arange(len(rows))
    for tried in (32, width):  # Most names are short.
        is_end = heads[rows[pending], field.start : field.start + tried] == 0
        ends = is_end.argmax(axis=1)
        found = is_end[np.arange(len(pending)), ends]
        lengths[pending] = np.where(found, ends, width)
        pending = pending[~found]
    starts = rows * BLOCK + field.start
    return byte_ranges(heads, starts, starts + lengths)


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    records, position = {}, 0
    while position < len(data) and data[position]:
        space = data.index(b" ", position)
        end = position + int(data[position:space])
        if not space < end <= len(data):
            raise ValueError
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        records[key], position = value, end
    return records


def _extensions(view: Bytes, at: Ints, flags: Bytes, sizes: Ints, owners: Ints) -> dict[int, dict[bytes, bytes]]:
    """Parse GNU long-name and PAX headers into records by member number. A damaged header gives the key `b""`."""
    contents = byte_ranges(view, (at + 1) * BLOCK, (at + 1) * BLOCK + sizes)
    is_relevant = (flags != ord("g")) & (
        (flags < ord("X")) | to_mask(pc.match_substring_regex(contents, _RELEVANT_PAX_KEYS))
    )
    found: dict[int, dict[bytes, bytes]] = {}
    for owner, flag, data in zip(
        owners[is_relevant].tolist(), flags[is_relevant].tolist(), contents.filter(is_relevant).to_pylist(), strict=True
    ):
        records = found.setdefault(owner, {})
        if flag in b"LK":
            records[b"path" if flag == ord("L") else b"linkpath"] = data.partition(b"\0")[0]
            continue
        try:
            records |= _pax_records(data)
            if not 0 <= int(records.get(b"size", 0)) < 2**61:
                raise ValueError
        except ValueError:
            found[owner] = {b"": b"damaged"}
    return found


def _as_text(names: pa.Array) -> pa.Array:
    try:
        return names.cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array([name.decode(errors="backslashreplace") for name in names.to_pylist()], pa.string())


def _overridden(values: pa.Array, extensions: dict[int, dict[bytes, bytes]], *keys: bytes) -> pa.Array:
    given = {row: records[key] for key in keys for row, records in extensions.items() if key in records}
    if not given:
        return values
    return pa.array([given.get(row, value) for row, value in enumerate(values.to_pylist())], pa.binary())


def _members(heads: Bytes, rows: Ints, extensions: dict[int, dict[bytes, bytes]], *offsets: Ints) -> Members:
    names = _strings(heads, rows, _NAME)
    if heads[rows, _PREFIX.start].any():
        has_prefix = (heads[rows, _PREFIX.start] != 0) & (heads[rows, _MAGIC] == list(b"ustar\0")).all(axis=1)
        names = pc.if_else(has_prefix, pc.binary_join_element_wise(_strings(heads, rows, _PREFIX), names, b"/"), names)
    names = _as_text(_overridden(names, extensions, b"path", b"GNU.sparse.name"))
    kinds = _KINDS[heads[rows, _TYPE]]
    sparse = [row for row, records in extensions.items() if any(key.startswith(b"GNU.sparse") for key in records)]
    kinds[sparse] = Kind.SPARSE
    kinds[to_mask(pc.ends_with(names, "/")) & (kinds == Kind.FILE)] = Kind.FOLDER
    links = pa.nulls(len(rows), pa.string())
    if ((kinds == Kind.HARD_LINK) | (kinds == Kind.SYMBOLIC_LINK)).any():
        targets = _as_text(_overridden(_strings(heads, rows, _LINK), extensions, b"linkpath")).to_pylist()
        links = pa.array(list(map(_link_target, names.to_pylist(), targets, kinds.tolist())), pa.string())
    return Members(names, links, kinds, *offsets)


def _link_target(name: str, target: str, kind: int) -> str | None:
    if kind == Kind.SYMBOLIC_LINK:
        return posixpath.normpath(posixpath.join(posixpath.dirname(name), target))
    return posixpath.normpath(target) if kind == Kind.HARD_LINK else None


def scan(view: Bytes, base: int) -> Scan:
    """Find the members whose headers are entirely in `view`, which starts with a header at the tar offset `base`."""
    blocks = view[: len(view) - len(view) % BLOCK].reshape(-1, BLOCK)
    at, heads = _find_headers(blocks)
    sizes = _sizes(heads)
    is_extension = _EXTENSION[heads[:, _TYPE]]
    usable = (sizes >= 0) & ~(is_extension & (sizes > limits.TAR_EXTENSION_BYTES))
    while True:
        candidates = np.flatnonzero(usable)
        chained, end, at_marker, is_damaged = _chain(blocks, at[candidates], sizes[candidates])
        chained = candidates[chained]
        real = np.flatnonzero(~is_extension[chained])
        whole = real[-1] + 1 if len(real) else 0
        if whole < len(chained) and not at_marker and not is_damaged:  # The member's header is in the next chunk.
            end = int(at[chained[whole]])
        rows, extra = chained[real], np.flatnonzero(is_extension[chained[:whole]])
        extensions = {}
        if len(extra):
            of_extra = chained[extra]
            extensions = _extensions(
                view, at[of_extra], heads[of_extra, _TYPE], sizes[of_extra], np.searchsorted(real, extra)
            )
        if not _apply_sizes(extensions, rows, sizes, usable, heads):
            break
    firsts = chained[np.concatenate([[0], real[:-1] + 1])[: len(real)].astype(np.int64)]
    members = _members(heads, rows, extensions, base + at[firsts] * BLOCK, base + (at[rows] + 1) * BLOCK, sizes[rows])
    damage = f"the header at byte {base + end * BLOCK:,} is damaged" if is_damaged else None
    return Scan(members, base + end * BLOCK, at_marker, damage)


def _apply_sizes(
    extensions: dict[int, dict[bytes, bytes]], rows: Ints, sizes: Ints, usable: Mask, heads: Bytes
) -> bool:
    """Apply the first PAX size override, or exclude the first damaged header. Return False if there is neither."""
    for member, records in extensions.items():
        row = rows[member]
        if b"" in records:
            usable[row] = False
            return True
        if int(records.get(b"size", sizes[row])) != sizes[row] and not _WITHOUT_DATA[heads[row, _TYPE]]:
            sizes[row] = int(records[b"size"])
            return True
    return False
