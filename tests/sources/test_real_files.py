"""Public files that lie beside the checkout, where they do."""

import gzip
import shutil
import tarfile

import msgspec
import pytest

import dsio
from tests.support.build import ROOT

REAL = ROOT.parent / "shared" / "real"
pytestmark = pytest.mark.skipif(not REAL.exists(), reason="the public test files are not beside the checkout")


def test_webdataset_samples(out, hf):
    dsio.convert(REAL / "webdataset/sample.tgz", out)
    with tarfile.open(REAL / "webdataset/sample.tgz") as archive:
        pictures = [archive.extractfile(member).read() for member in archive if member.name.endswith(".png")]
    assert [value["bytes"] for value in dsio.load_from_disk(out, decode=False)["train"]["png"]] == pictures
    assert [picture.format for picture in hf.load_from_disk(str(out))["train"]["png"]] == ["PNG"] * 90


@pytest.mark.parametrize(
    ("name", "column", "count", "parse"),
    [
        ("compressed.tar", "txt.gz", 3, lambda data: gzip.decompress(data).decode()),
        ("mpdata.tar", "mp", 100, msgspec.msgpack.decode),
    ],
)
def test_webdataset_members(name, column, count, parse):
    with tarfile.open(REAL / "webdataset" / name) as archive:
        values = [parse(archive.extractfile(member).read()) for member in archive if member.isfile()]
    assert (dsio.load_dataset(REAL / "webdataset" / name, split="train")[column], len(values)) == (values, count)


def test_media(source):
    shutil.copytree(REAL / "media", source)
    rows = list(dsio.load_dataset(source, split="train", check_media=True))
    assert [(row["audio"]["array"].shape, row["audio"]["sampling_rate"]) for row in rows[:3]] == [
        ((2, 40896), 16000),
        ((2, 110592), 44100),
        ((48000,), 48000),
    ]
    assert [(row["image"].size, row["image"].mode) for row in rows[3:5]] == [((640, 480), "RGB"), ((200, 200), "RGBA")]
    assert [frame["data"].shape for frame in rows[5]["video"]] == [(3, 50, 66)] * 82
    assert rows[5]["video"].get_metadata()["video"]["fps"] == [60]
