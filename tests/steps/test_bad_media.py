"""Media files of no bytes, and segments that their files do not hold, are bad samples."""

import pytest

import dsio
from tests.support.build import png, rejected_keys, tar, wav
from tests.support.published import parquet


@pytest.mark.parametrize(
    ("files", "media"),
    [
        ({"a.png": png(1), "b.png": b""}, "auto"),
        ({"a.png": png(1), "b.png": b""}, "embed"),
        ({"a.mp4": b"x", "b.mp4": b""}, "copy"),
        ({"0.tar": tar({"a.wav": wav(1), "b.wav": b""})}, "auto"),
        ({"a.wav": wav(1), "b.wav": b"", "metadata.csv": "file_name\na.wav\nb.wav\n"}, "reference"),
    ],
    ids=["folder", "embedded", "videos", "tar", "table"],
)
def test_a_media_file_of_no_bytes_is_a_bad_sample(convert, files, media):
    with pytest.raises(dsio.DsioError, match=r"b\.(png|mp4|wav).* is empty"):
        convert(files, media=media)
    result = convert(files, media=media, max_rejected=1)
    assert (len(result.rows), len(rejected_keys(result.out))) == (1, 1)


def test_empty_media_is_found_in_tables_and_in_lists(convert, out):
    with pytest.raises(dsio.DsioError, match="is empty"):
        convert({"a.parquet": parquet([{"image": b""}])}, features={"image": dsio.Image()})
    with pytest.raises(dsio.DsioError, match="is empty"):
        dsio.save_to_disk([{"images": [png(1), b""]}], out, features={"images": dsio.List(dsio.Image())})


def test_a_plain_file_may_be_empty(out):
    dsio.save_to_disk([{"log": b""}], out, features={"log": dsio.File()})
    assert dsio.load_from_disk(out)[0]["log"]["bytes"] == b""


def test_checking_media_finds_a_segment_that_ends_after_its_file(convert):
    files = {"a.wav": wav(1, 16000), "metadata.csv": "file_name,start,length\na.wav,1,1.05\na.wav,1,20\n"}
    with pytest.raises(dsio.DsioError, match=r"line 3.*ends at 21 s, and a\.wav ends at 2 s"):
        convert(files, segment="start,length", check_media=True)
