"""A split's folder must not take the place of a dataset's own files."""

import pytest

import dsio
from tests.support.build import png, write


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_no_split_is_named_like_a_file_of_the_dataset(convert, source, out, format):
    stored = convert({"a.png": png(0)}, format=format, media="copy").out
    names = {path.name for path in stored.iterdir()} - {"train"}
    assert "media" in names
    for name in {*names, *map(str.swapcase, names), "README.md"}:
        with pytest.raises(dsio.DsioError, match="cannot name a split"):
            dsio.convert(write(source, {"a.png": png(0)}), out, split=name)
    assert not out.exists()


def test_a_card_cannot_give_such_a_name(convert):
    card = "---\nconfigs: [{config_name: a, data_files: [{split: README.md, path: a.csv}]}]\n---\n"
    with pytest.raises(dsio.DsioError, match="cannot name a split"):
        convert({"README.md": card, "a.csv": "n\n1\n"})
