"""Estimates a document's size in memory, to refuse a huge one before parsing it. `{}` alone takes 200 bytes."""

from dsio import limits
from dsio.errors import TypeMismatch
from dsio.sizes import format_bytes

_ITEM, _LIST, _DICT, _ENTRY = 32, 64, 184, 100  # bytes, in CPython
SURELY_SMALL = limits.PARSED_BYTES // (_DICT + _ITEM)
_TOO_LARGE = (
    f"it would take more than {format_bytes(limits.PARSED_BYTES)} when parsed, which is the limit; "
    "keep it unparsed by giving its column the type binary with --features"
)

# For each MessagePack scalar marker: the width of the length that follows it, and the fixed size of its payload.
_SCALARS = {
    0xC4: (1, 0), 0xC5: (2, 0), 0xC6: (4, 0), 0xC7: (1, 1), 0xC8: (2, 1), 0xC9: (4, 1), 0xCA: (0, 4), 0xCB: (0, 8),
    0xCC: (0, 1), 0xCD: (0, 2), 0xCE: (0, 4), 0xCF: (0, 8), 0xD0: (0, 1), 0xD1: (0, 2), 0xD2: (0, 4), 0xD3: (0, 8),
    0xD4: (0, 2), 0xD5: (0, 3), 0xD6: (0, 5), 0xD7: (0, 9), 0xD8: (0, 17), 0xD9: (1, 0), 0xDA: (2, 0), 0xDB: (4, 0),
}  # fmt: skip
_CONTAINERS = {0xDC: (2, False), 0xDD: (4, False), 0xDE: (2, True), 0xDF: (4, True)}  # count's width; is it a map


def json_weight(data: bytes) -> int:
    """Estimate the parsed size in bytes. Punctuation in strings counts too, which matters only for huge texts."""
    weights = {b",": _ITEM, b"[": _LIST, b"{": _DICT, b":": _ENTRY}
    return sum(data.count(mark) * weight for mark, weight in weights.items())


def check_json(data: bytes) -> None:
    """Raise `TypeMismatch` if the JSON would take too much memory when parsed."""
    if len(data) > SURELY_SMALL and json_weight(data) > limits.PARSED_BYTES:
        raise TypeMismatch(_TOO_LARGE)


def check_msgpack(data: bytes) -> None:
    """Raise `TypeMismatch` if the MessagePack would take too much memory when parsed. Its validity is not checked."""
    if len(data) <= SURELY_SMALL:
        return
    position, weight, values_left = 0, 0, 1
    while values_left and position < len(data):
        values_left -= 1
        marker, position = data[position], position + 1
        if marker in _SCALARS:
            width, fixed = _SCALARS[marker]
            position += width + fixed + int.from_bytes(data[position : position + width])
        elif 0xA0 <= marker < 0xC0:  # a short string
            position += marker - 0xA0
        elif 0x80 <= marker < 0xA0 or marker in _CONTAINERS:
            width, is_map = _CONTAINERS.get(marker, (0, marker < 0x90))
            count = int.from_bytes(data[position : position + width]) if width else marker % 16
            position += width
            values_left += 2 * count if is_map else count
            weight += _DICT + count * (_ENTRY + _ITEM) if is_map else _LIST + count * _ITEM
            if weight > limits.PARSED_BYTES:
                raise TypeMismatch(_TOO_LARGE)
