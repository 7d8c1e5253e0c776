"""A shard format needs one `ShardFormat` and its registration."""

import pytest

import dsio
from dsio.formats import SHARD_FORMATS
from dsio.formats.arrow import ArrowReader, ArrowWriter
from dsio.formats.interface import RowLimit, ShardFormat

SMALL = ShardFormat(ArrowWriter, ArrowReader, row_limit=RowLimit(100, "it is over 100 bytes"), dataset_card="Small.\n")


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setitem(SHARD_FORMATS, "small", f"{__name__}:SMALL")


def test_a_registered_format_has_its_own_extension_limit_and_card(registered, out):
    rows = [{"text": "short"}, {"text": "long" * 100}]
    report = dsio.save_to_disk(rows, out, format="small", max_rejected=1, engine="local")
    (shard,) = out.glob("train/data-*.small")
    assert (report.samples["rejected"], shard.name in (out / "README.md").read_text()) == (1, True)
    assert (dsio.load_from_disk(out)["text"], dsio.verify(out).problems) == (["short"], [])
    dsio.save_to_disk(rows, out, format="arrow", mode="overwrite")
    assert (shard.exists(), (out / "README.md").exists()) == (False, False)


def test_a_dataset_in_an_unknown_format_asks_for_an_upgrade(registered, out):
    dsio.save_to_disk([{"n": 1}], out, format="small", engine="local")
    del SHARD_FORMATS["small"]
    with pytest.raises(dsio.DsioError, match=r"shards in the format small.*upgrade dsio"):
        dsio.load_from_disk(out)
