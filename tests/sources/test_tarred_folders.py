import gzip

import pytest

import dsio
from dsio.sources import scratch
from tests.support.build import link, png, rows_of, tar, write
from tests.support.proxy import proxied


def labelled(result):
    names = result.features["label"].names
    return {
        split: [(names[row["label"]], row["image"]["bytes"]) for row in rows] for split, rows in result.data.items()
    }


def class_tars(pack=lambda data: data):
    return {f"n0{n}.tar": pack(tar({f"n0{n}_7.png": png(n)})) for n in (1, 2)}


@pytest.mark.parametrize(
    "files",
    [
        {"train.tar": tar(class_tars())},
        {"all.tar.gz": gzip.compress(tar(class_tars(gzip.compress)))},
        class_tars(),
        {
            "a.tar": tar(
                {
                    "./top/set/n01/images/x.png": png(1),
                    "./top/set/n02/images/x.png": png(2),
                    "./top/set/n02/._x.png": b"",
                }
            )
        },
        {"a.tar": tar([("n01/x.png", png(1)), ("z.bin", png(2)), link("n02/x.png", "z.bin")])},
    ],
)
def test_classes_come_from_folders_and_inner_tars(convert, files):
    assert labelled(convert(files, kind="folder")) == {"train": [("n01", png(1)), ("n02", png(2))]}


def test_tars_that_are_named_for_splits(convert):
    files = {
        f"pets_{split}.tar": tar({"cat/a.png": png(n), "dog/a.png": png(n)}) for n, split in enumerate(["train", "val"])
    }
    assert labelled(convert(files, kind="folder"))["validation"] == [("cat", png(1)), ("dog", png(1))]


def test_a_cut_tar_is_an_error(convert):
    whole = tar({f"cat/{n}.png": png(n, 40) for n in range(5)})
    for files in ({"a.tar": whole[:9000]}, {"a.tar.gz": gzip.compress(whole)[:9000]}):
        with pytest.raises(dsio.DsioError, match=r"a\.tar.*damaged"):
            convert(files, kind="folder", max_rejected=99)


def test_a_compressed_tar_is_read_once_and_its_scratch_goes(s3, source, monkeypatch):
    monkeypatch.setattr(scratch, "_BYTES_IN_MEMORY", 0)
    packed = gzip.compress(tar({f"c{n % 3}/{n}.png": png(n, 300) for n in range(30)}), 1)
    url, out = s3.upload(write(source, {"a.tar.gz": packed}), s3.bucket()), f"{s3.bucket()}/out"
    with proxied(s3) as proxy:
        options = {"source_options": proxy.options, "storage_options": s3.options}
        report = dsio.convert(url, out, kind="folder", shard_size="1MB", **options)
    assert (report.units["total"] > 5, proxy.downloaded < 1.3 * len(packed)) == (True, True)
    assert len(rows_of(out, storage_options=s3.options)) == 30
    assert not [name for name in s3.fs.find(out) if "/runs/" in name]
