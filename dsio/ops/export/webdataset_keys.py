"""Gives each sample of an exported split a unique key."""

from itertools import count

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.formats.webdataset import KEY
from dsio.runtime.progress import Progress
from dsio.schema import columnar
from dsio.schema.columnar import Mask
from dsio.schema.types import STRING
from dsio.table.scans.rows import Rows
from dsio.values import hashing


def _packed(marks: Mask) -> bytes:
    return np.packbits(marks, bitorder="little").tobytes() if marks.any() else b""


def _is_set(bits: bytes, position: int) -> bool:
    return bool(bits and bits[position // 8] >> position % 8 & 1)


class KeyPlan(msgspec.Struct, frozen=True, gc=False):
    """Says which rows of one tar need a replacement key to be unique in the split. Row numbers are within the split."""

    first: int = 0  # the tar's first row, where the bits below begin
    repeats: bytes = b""  # a bit for each row whose key an earlier row has
    taken: bytes = b""  # a bit for each row whose number is some row's key
    suffix: str = ""  # a suffix that no key has after its number
    split_has_repeats: bool = False

    def is_repeat(self, number: int) -> bool:
        return _is_set(self.repeats, number - self.first)

    def spare_key(self, number: int) -> str:
        """Return a row's replacement key: its number in nine digits, plus `suffix` if some row has that key already."""
        return f"{number:09d}{self.suffix if _is_set(self.taken, number - self.first) else ''}"


class SplitKeys:
    """Reads a split's keys, and finds the repeated keys by their hashes.

    If two hashes collide, the only effect is that a sample gets its row number although it could have kept its key.
    """

    def __init__(self, rows: Rows, progress: Progress) -> None:
        self._repeats, self._taken = np.zeros(len(rows), bool), np.zeros(len(rows), bool)
        self._used_suffixes = {""}
        if rows.features.get(KEY) == STRING and len(rows):
            progress.phase("reading the keys", "rows")
            hashes = []
            for chunk in rows.with_columns([KEY]).chunks():
                hashes.append(hashing.hashes_of(chunk[KEY].to_pylist())[:, 0].copy())
                self._note_numbers(chunk[KEY])
                progress.tick(len(chunk[KEY]))
            self._repeats[:] = True
            self._repeats[np.unique(np.concatenate(hashes), return_index=True)[1]] = False
        self._has_repeats = bool(self._repeats.any())

    def _note_numbers(self, keys: pa.Array) -> None:
        """Record the keys that are row numbers, as img2dataset's are, so that no replacement key collides with them."""
        digits, suffixes = pc.extract_regex(keys, r"^(?P<digits>[0-9]{9,18})(?P<suffix>_*)$").drop_null().flatten()
        numbers = columnar.to_numpy(digits.cast(pa.int64()))
        self._taken[numbers[numbers < len(self._taken)]] = True
        self._used_suffixes.update(suffixes.unique().to_pylist())

    def plan(self, start: int, stop: int) -> KeyPlan:
        suffix = next("_" * length for length in count() if "_" * length not in self._used_suffixes)
        repeats, taken = _packed(self._repeats[start:stop]), _packed(self._taken[start:stop])
        return KeyPlan(start, repeats, taken, suffix, self._has_repeats)
