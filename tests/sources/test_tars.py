import bz2
import gzip
import io
import lzma
import pickle
import random
import struct
import tarfile

import msgspec
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dsio
from dsio import limits
from dsio.sources.tar import one_pass
from tests.support.build import link, npy, plain, png, rows_of, samples, tar, write

PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def expected(numbers):
    return [{"png": png(n), "cls": n} for n in numbers]


@pytest.fixture
def small_window(monkeypatch):
    monkeypatch.setattr(one_pass, "_WINDOW", 4096)


def test_members_are_typed_by_extension(convert):
    array, npz = np.arange(6, dtype=">i2").reshape(2, 3), io.BytesIO()
    np.savez_compressed(npz, depth=array)
    chunks = (struct.pack("<8s8sqq", b"f4", b"", 1, 2), np.float32([1, 2]).tobytes())
    ten = b"".join(b"~TenBin~" + struct.pack("<q", len(chunk)) + chunk.ljust(64, b"\0") for chunk in chunks)
    pickled = {"pkl": pickle.dumps(1), "objects.npy": npy(np.array([{}], object))}
    members = {
        "seg.PNG": png(0),
        "txt": "é",
        "cls": " 3\n",
        "json": {"a": [1]},
        "npy": npy(array),
        "npz": npz.getvalue(),
        "ten": ten,
    }
    members |= {"mp": msgspec.msgpack.encode({"raw": b"\0"}), "xyz": b"\1", "txt.gz": gzip.compress(b"hi"), **pickled}
    result = convert({"0.tar": tar({f"v1.2/a.{extension}": data for extension, data in members.items()})})
    values = {
        "seg.png": png(0),
        "txt": "é",
        "cls": 3,
        "json": {"a": [1]},
        "npy": array,
        "npz": {"depth": array},
        "mp": {"raw": b"\0"},
    }
    assert result.rows == [plain(values | {"ten": [np.float32([1, 2])], "xyz": b"\1", "txt.gz": "hi", **pickled})]
    row = result.data["train"][0]
    assert (row["__key__"], row["__url__"], row["seg.png"]["path"]) == (
        "v1.2/a",
        str(result.source / "0.tar"),
        "v1.2/a.seg.PNG",
    )


@pytest.mark.parametrize("packing", PACKERS)
def test_compressed_and_concatenated(convert, packing):
    pack = PACKERS[packing]
    assert convert({f"0.tar.{packing}": pack(tar(samples([0, 1]))) + pack(tar(samples([2])))}).rows == expected(
        range(3)
    )


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("shard_size", ["500MB", 20_000])
def test_members_far_apart_and_links(convert, small_window, pack, shard_size):
    members = samples(range(40))
    late = [
        members.pop(1),
        link("00040.png", "00003.png"),
        link("00040.cls", "./00003.cls", tarfile.SYMTYPE),
        ("README", ""),
    ]
    result = convert({"0.tar": pack(tar(members + late))}, shard_size=shard_size)
    assert (result.rows, result.report.ignored) == (expected([*range(40), 3]), 1)
    assert (result.report.units["total"] > 1) == (pack is bytes and shard_size == 20_000)


cells = st.dictionaries(
    st.sampled_from(["json", "mp"]),
    st.sampled_from([1, 1.5, "x", None, [], {}, {"a": 1}, {"a": 0.5}, {"b": [None]}, 2**60]),
    min_size=1,
)


@settings(max_examples=40)
@given(st.lists(cells, min_size=3, max_size=25), st.integers(2000, 20_000), st.integers(1, 4), st.booleans())
def test_how_a_source_is_cut_does_not_change_the_rows(convert, small_window, rows, shard_size, tars, shuffled):
    encode = {"json": msgspec.json.encode, "mp": msgspec.msgpack.encode}
    files = {}
    for number, part in enumerate(np.array_split(np.arange(len(rows)), tars)):
        members = [(f"{n:03d}.{name}", encode[name](value)) for n in part for name, value in rows[n].items()]
        files[f"{number}.tar"] = tar(random.Random(0).sample(members, len(members)) if shuffled else members)
    whole, cut = (convert(files, key_at="first-dot", **options) for options in ({}, {"shard_size": shard_size}))
    assert cut.features == whole.features
    assert rows_of(cut.data, keys=True) == rows_of(whole.data, keys=True)
    assert sorted(rows_of(cut.data, keys=True), key=lambda row: row["__key__"]) == [
        plain({"__key__": f"{n:03d}", **row}) for n, row in enumerate(rows)
    ]


def test_a_name_seen_twice_starts_a_new_sample(convert):
    result = convert({"0.tar": tar([("a.txt", "1"), ("a.cls", "1"), ("a.txt", "2")])})
    assert result.rows == [{"txt": "1", "cls": 1}, {"txt": "2"}]
    assert result.warned("a.txt twice")


def test_stray_files_are_counted_and_samples_with_like_names_kept(convert):
    strays = dict.fromkeys(["LICENSE.txt", "x/README.md", "._a.png", "__MACOSX/a.png", "Makefile"], "")
    result = convert({"0.tar": tar(strays | {"LICENSE_7.png": png(7), "LICENSE_7.cls": "7"}), "notes.txt": ""})
    assert (result.rows, result.report.ignored) == (expected([7]), 6)


def test_a_class_that_is_no_integer_makes_the_column_text(convert):
    files = {"0.tar": tar({"a.cls": "3"}), "1.tar": tar({"b.cls": "007\n"})}
    for shard_size in (10_000, "1MB"):
        assert convert(files, shard_size=shard_size).column("cls") == ["3", "007"]


@pytest.mark.parametrize("shard_size", ["1MB", 5000])
def test_a_tar_cut_anywhere_keeps_exactly_its_whole_samples(convert, small_window, shard_size):
    data = tar(samples(range(8)))
    for cut in range(4096 + 100, 8 * 2048, 512):
        result = convert({"0.tar": data[:cut]}, max_rejected=1, shard_size=shard_size)
        whole = (cut + 511) // 2048
        assert (result.rows, result.report.samples["rejected"]) == (expected(range(whole)), 1), cut
    with pytest.raises(dsio.BadSampleError, match=r"0\.tar.*cut.*--max-rejected"):
        convert({"0.tar": data[:5000]})


def test_a_cut_gzip_keeps_what_is_whole_and_a_corrupt_one_nothing(convert, small_window):
    data = gzip.compress(tar(samples(range(60))), compresslevel=0)
    assert convert({"0.tgz": data[: 2048 * 30 + 600]}, max_rejected=1).rows == expected(range(30))
    corrupt = data.replace(png(3)[50:60], bytes(10))
    assert convert({"0.tgz": corrupt, "1.tar": tar(samples([99]))}, max_rejected=1).rows == expected([99])


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b"<html>" * 200, "no tar"),
        (tar({"README": ""}), "no samples"),
        (tar(dict.fromkeys(["p/setup.py", "p/a.py", "p/b.py", "p/setup.cfg", "p/x.rst"], "")), "not a WebDataset"),
        (tar({f"{n // 2}.{n:03d}.png": png(0) for n in range(20)}), "--key-at last-dot"),
        (tar({f"cat.{n}.png": b"" for n in range(2500)}), "--key-at last-dot"),
        (tar({"a.txt": b"\xff"}), r"a\.txt.*UTF-8"),
        (tar({"a.npy": npy(np.zeros(9))[:-1]}), r"a\.npy.*npy"),
        (tar({"a.json": "[" * 101 + "]" * 101}), "nested more than 100"),
        (tar({"a.json": "[" * 10**6}), "nested more than 100"),
        (tar([link("a.png", "../../etc/passwd", tarfile.SYMTYPE)]), r"a\.png.*link"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tars_are_refused_by_name(convert, data, words):
    with pytest.raises(dsio.DsioError, match=words):
        convert({"0.tar": data})


def test_limits_on_size_reject_only_the_sample(convert, monkeypatch, small_window):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 2**20)
    monkeypatch.setattr(limits, "VALUE_BYTES", 2**16)
    members = [*samples([0]), ("b.txt.gz", gzip.compress(bytes(2**21))), ("c.bin", bytes(2**17)), *samples([1])]
    for pack in (bytes, gzip.compress):
        result = convert({"0.tar": pack(tar(members))}, max_rejected=2)
        assert (result.rows, result.report.samples["rejected"]) == (expected([0, 1]), 2)
    with pytest.raises(dsio.BadSampleError, match=r"c\.bin.*limit"):
        convert({"0.tar": tar(members[3:])})


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        (["train/0.tar", "Dev/0.tar"], ["train", "validation"]),
        (["x-test-0.tar"], ["test"]),
        (["train-0.tar", "latest.tar"], ["train"]),
    ],
)
def test_splits_come_from_names_only_when_every_tar_has_one(convert, names, splits):
    assert list(convert(dict.fromkeys(names, tar(samples([0])))).data) == splits


def test_globs_braces_and_literal_names(source, out):
    write(source, {f"s-{n:02d}.tar": tar(samples([n])) for n in range(4)} | {"s-0[12].tar": tar(samples([9]))})
    for pattern, numbers in (
        ("s-{01..02}.tar", [1, 2]),
        ("s-0?.tar", range(4)),
        ("s-0[12].tar", [9]),
        ("**/*3.tar", [3]),
    ):
        dsio.convert(source / pattern, out, mode="overwrite")
        assert rows_of(out) == expected(numbers)
    with pytest.raises(dsio.DsioError, match=r"s-04\.tar does not exist"):
        dsio.convert(source / "s-{00..04}.tar", out, mode="overwrite")


@pytest.mark.parametrize("packing", ["xz", "bz2"])
def test_a_later_compressed_stream_is_never_passed_over(convert, packing):
    first, second = (PACKERS[packing](tar(samples([n]))) for n in range(2))
    assert convert({f"0.tar.{packing}": first + bytes(4) + second}).rows == expected([0, 1])
    with pytest.raises(dsio.BadSampleError, match="damaged"):
        convert({f"0.tar.{packing}": first + b"?" + second[1:]})


def test_a_hole_of_zeros_is_told_from_joined_tars(convert):
    data = tar(samples(range(9)))
    with_hole = {"0.tar": data[:4096] + bytes(4096) + data[8192:]}
    with pytest.raises(dsio.DsioError, match=r"4,096 zero bytes before 00004\.png"):
        convert(with_hole)
    assert convert(with_hole, kind="tar").warned("4,096 zero bytes before 00004.png")
    assert convert({"0.tar": data + tar(samples([9]))}).report.warnings == []


def test_small_tars_read_together_stay_apart(convert):
    files = {f"{n}.tar": tar({"a.cls": str(n), "README": ""} if n % 2 else {"a.txt": str(n)}) for n in range(4)}
    result = convert(files)
    assert (result.rows, result.report.ignored) == ([{"txt": "0"}, {"cls": 1}, {"txt": "2"}, {"cls": 3}], 2)
    assert result.column("__url__") == [str(result.source / name) for name in files]
    with pytest.raises(dsio.BadSampleError, match=r"1\.tar.*cut"):
        convert(files | {"1.tar": tar({"a.bin": bytes(2000)})[:1024]})
