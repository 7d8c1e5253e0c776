import io
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsio.sources.tar import index
from dsio.sources.tar.headers import Kind, scan
from tests.support.build import link, tar

parts = st.text(st.characters(codec="utf-8", exclude_characters="\0/"), min_size=1, max_size=40)
names = st.lists(parts, min_size=1, max_size=4).map("/".join)
contents = st.binary(max_size=1500) | st.sampled_from([bytes(1024), tar({"inner.txt": "x"})[:1536]])
members = st.lists(st.tuples(names, contents) | st.builds(link, names, names), max_size=8)


@given(
    st.lists(
        st.tuples(members, st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])),
        min_size=1,
        max_size=2,
    ),
    st.sampled_from([2**12, 2**22]),
)
def test_the_reader_agrees_with_tarfile(monkeypatch, tars, piece):
    monkeypatch.setattr(index, "_CHUNK", piece)
    monkeypatch.setattr(index, "_SMALL_CHUNK", piece)

    def written(members, format):
        try:
            return tar(members, format)
        except ValueError:  # a name too long for ustar
            return tar(members)

    data = b"".join(written(*each) for each in tars)
    found, end = index.read_index(io.BytesIO(data), lambda: None)
    with tarfile.open(fileobj=io.BytesIO(data), ignore_zeros=True) as reference:
        expected = [
            (member.name, member.offset, member.offset_data, member.size, member.islnk()) for member in reference
        ]
    assert (end.damage, end.has_marker) == (None, True)
    assert (
        list(
            zip(
                found.names.to_pylist(),
                found.headers,
                found.starts,
                found.sizes,
                found.kinds == Kind.HARD_LINK,
                strict=True,
            )
        )
        == expected
    )


def with_header(data, offset, fields, signed=False):
    header = bytearray(data[offset : offset + 512])
    for start, value in {**fields, 148: b" " * 8}.items():
        header[start : start + len(value)] = value
    header[148:156] = b"%6o\0 " % np.frombuffer(header, np.int8 if signed else np.uint8).sum()
    return data[:offset] + header + data[offset + 512 :]


@pytest.mark.parametrize(
    ("fields", "signed"),
    [
        ({124: b"\x80" + (600).to_bytes(11)}, False),
        ({124: b"       1130 "}, False),
        ({257: bytes(8)}, False),
        ({265: b"\xe9"}, True),
    ],
    ids=["base-256 size", "size padded with spaces", "V7", "signed checksum"],
)
def test_old_and_unusual_headers(fields, signed):
    data = with_header(tar({"a.bin": b"x" * 600, "b.bin": b"y"}, tarfile.GNU_FORMAT), 0, fields, signed)
    found = scan(np.frombuffer(data, np.uint8), 0)
    assert (found.members.sizes.tolist(), found.damage) == ([600, 1], None)


def test_a_pax_size_outranks_the_header():
    member = tarfile.TarInfo("a.bin")
    member.pax_headers = {"size": "600"}
    data = member.tobuf() + b"x" * 1024 + tar({"b.bin": b"y"})
    assert scan(np.frombuffer(data, np.uint8), 0).members.sizes.tolist() == [600, 1]
