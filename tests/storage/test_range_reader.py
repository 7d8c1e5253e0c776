"""A range reader gives the bytes of its file under every read-ahead policy, and makes few requests."""

import io
import random

import pytest

from dsio.storage.range_reader import RangeReader, exact, random_access, sequential, slice_of

MIB = 2**20
DATA = random.Random(0).randbytes(5 * MIB + 17)


def opened(read_ahead):
    requests = []

    def fetch(start, stop):
        assert 0 <= start < stop <= len(DATA)
        requests.append((start, stop))
        return DATA[start:stop]

    return io.BufferedReader(RangeReader(fetch, len(DATA), read_ahead)), requests


@pytest.mark.parametrize("read_ahead", [exact, random_access, sequential])
def test_seeks_and_reads_give_the_bytes_of_the_file(read_ahead):
    (file, _), chance = opened(read_ahead), random.Random(1)
    for _ in range(100):
        start, count = chance.randrange(len(DATA) + MIB), chance.choice([0, 1, 9000, 200_000, 2 * MIB])
        file.seek(start)
        assert file.read(count) == DATA[start : start + count]
    file.seek(-20_000, io.SEEK_END)
    assert file.read() == DATA[-20_000:]


def test_random_access_fetches_a_block_once():
    file, requests = opened(random_access)
    for start in (0, MIB, 50_000, MIB + 50_000):
        file.seek(start)
        file.read(10)
    assert requests == [(0, 2**17), (MIB, MIB + 2**17)]


def test_sequential_reading_fetches_each_byte_once_in_growing_blocks():
    file, requests = opened(sequential)
    assert file.read() == DATA
    assert requests == [(0, MIB), (MIB, 2 * MIB), (2 * MIB, 4 * MIB), (4 * MIB, len(DATA))]


def test_a_slice_reads_only_its_part_and_closes_the_file():
    with slice_of(whole := io.BytesIO(b"0123456789"), 2, 5) as part:
        assert (part.read(), part.seek(-2, io.SEEK_END), part.read(9)) == (b"23456", 3, b"56")
    assert whole.closed
