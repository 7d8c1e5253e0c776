"""Seeded draws that any part of can be computed alone. Saved states rest on them, so they must never change."""

import functools

import numpy as np

from dsio.features.columnar import Ints
from dsio.storage.checksums import digest

_SORTED_UP_TO = 2**16
_ROUNDS = 6


def key_of(*parts: object) -> int:
    """For any plain values."""
    return int(digest(parts), 16)


def draws(key: int, numbers: Ints) -> Ints:
    """64 random bits for each number, by SplitMix64."""
    bits = (numbers.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15 + key % 2**64
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    mixed: Ints = bits ^ (bits >> 31)
    return mixed


@functools.lru_cache(16)
def _whole_permutation(key: int, count: int) -> Ints:
    return np.argsort(draws(key, np.arange(count)), kind="stable")


def permuted(key: int, count: int, numbers: Ints) -> Ints:
    """What a random order of `range(count)` has at these places."""
    if count <= _SORTED_UP_TO:
        return _whole_permutation(key, count)[numbers]
    # A Feistel network permutes a range of 2 * half bits. A result beyond `count` goes through it again.
    half, found = ((count - 1).bit_length() + 1) // 2, numbers.astype(np.uint64)
    beyond = np.arange(len(found))
    while len(beyond):
        left, right = np.divmod(found[beyond], 2**half)
        for turn in range(_ROUNDS):
            left, right = right, left ^ (draws(key + turn, right) >> (64 - half))
        found[beyond] = (left << half) | right
        beyond = beyond[found[beyond] >= count]
    return found.astype(np.int64)
