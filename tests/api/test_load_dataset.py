import gzip
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dsio
from tests.sources.test_folders import zipped
from tests.support.build import jsonl, numbered_tars, png, rows_of, samples, snapshot, tar, video, write
from tests.support.proxy import proxied

SOURCES = {
    "tars": {"train-0.tar": tar(samples(range(3))), "val-0.tgz": gzip.compress(tar(samples([4, 5])[::-1]))},
    "unsorted tar": {"0.tar": tar(sorted(samples(range(4)), key=lambda member: member[0][-1]))},
    "classes": {"train/a/0.png": png(0), "train/a/0.txt": "hi", "test/b/1.png": png(1)},
    "zip": {"all.zip": zipped({"a/0.png": png(0), "b/1.png": png(1)})},
    "root metadata": {
        "train/0.png": png(0),
        "test/1.png": png(1),
        "metadata.csv": "file_name;x;y\ntest/1.png;0,5;NA\ntrain/0.png;1;\n",
    },
    "jsonl": {
        "0.png": png(0),
        "metadata.jsonl": jsonl([{"file_name": "0.png", "x": 1}, {"file_name": None, "x": "a"}]),
    },
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_stream_gives_the_rows_of_a_conversion_and_writes_nothing(source, tmp_path, kind):
    before = snapshot(write(source, SOURCES[kind]))
    streams = dsio.load_dataset(source, streaming=True, decode=False, cache_dir=tmp_path / "cache")
    streamed = {split: list(stream) for split, stream in streams.items()}
    assert snapshot(tmp_path) == before
    assert streamed == {split: list(data) for split, data in dsio.load_dataset(source, decode=False).items()}


def test_the_cache_is_reused_until_the_source_changes(source, tmp_path):
    def load():
        return dsio.load_dataset(source, split="train", cache_dir=tmp_path / "cache")["cls"]

    numbered_tars(source, 1)
    assert load() == list(range(5))
    before = snapshot(tmp_path)
    assert (load(), snapshot(tmp_path)) == (list(range(5)), before)
    numbered_tars(source, 1, first=1)
    assert load() == list(range(10))


def test_overwrite_runs_the_map_again(source, tmp_path):
    def add(row):
        return {"cls": row["cls"] + int((tmp_path / "offset").read_text())}

    def load(offset, **options):
        write(tmp_path, {"offset": str(offset)})
        return dsio.load_dataset(source, split="train", cache_dir=tmp_path / "cache", map=add, **options)["cls"][0]

    numbered_tars(source, 1)
    assert [load(1), load(2), load(3, mode="overwrite"), load(4)] == [1, 1, 3, 3]
    with pytest.raises(dsio.DsioError, match="append"):
        load(5, mode="append")


def test_a_robotics_folder(source, out):
    episodes, rewards = np.arange(25_650) * 206 // 25_650, np.random.default_rng(0).random(25_650)
    write(source, {f"train/{episode}.mp4": video(episode, 2) for episode in range(206)})
    columns = {"file_name": [f"{episode}.mp4" for episode in episodes], "episode": episodes, "next.reward": rewards}
    pq.write_table(pa.table(columns), source / "train/metadata.parquet")
    options = {"split": "train", "filters": [("next.reward", ">", 0.5)]}
    loaded, streamed = dsio.load_dataset(source, **options), list(dsio.load_dataset(source, streaming=True, **options))
    assert loaded["next.reward"] == [row["next.reward"] for row in streamed] == rewards[rewards > 0.5].tolist()
    assert next(loaded[-1]["video"])["data"].shape == next(streamed[-1]["video"])["data"].shape == (3, 24, 32)
    assert loaded.to_arrow()["video"].combine_chunks().field("bytes").null_count == len(loaded)
    loaded.save_to_disk(out, media="copy", shard_size="300kB")
    assert sorted(path.read_bytes() for path in out.glob("media/*")) == sorted(
        path.read_bytes() for path in source.glob("train/*.mp4")
    )


@pytest.mark.parametrize("kind", ["tar", "metadata"])
def test_the_first_row_comes_before_the_source_is_read(s3, source, kind):
    if kind == "tar":
        write(source, {"0.tar": tar((f"{n}.bin", bytes(100_000)) for n in range(400))})
    else:
        write(
            source,
            {
                "a.png": png(0),
                "b.png": png(1),
                "metadata.jsonl": jsonl({"file_name": f"{'ab'[n > 0]}.png", "text": "x" * 4000} for n in range(10_000)),
            },
        )
    url = s3.upload(source, s3.bucket())
    with proxied(s3) as proxy:
        assert next(iter(dsio.load_dataset(url, split="train", streaming=True, source_options=proxy.options)))
        assert proxy.downloaded < 16e6
    assert not [path for _, path, _ in proxy.requests if "b.png" in path]


def test_a_stream_keeps_later_columns_and_can_be_saved(source, out):
    write(source, {"0.tar": tar({"a.cls": "1"}), "1.tar": tar({"b.cls": "2", "b.txt": "late"})})
    stream = dsio.load_dataset(source, split="train", streaming=True, columns=["cls", "txt"])
    assert list(stream.iter(batch_size=5)) == [{"cls": [1, 2], "txt": [None, "late"]}]
    dsio.save_to_disk(stream, out)
    assert rows_of(out) == [{"cls": 1}, {"cls": 2, "txt": "late"}]


def test_a_stream_fails_rather_than_mix_two_versions_of_a_local_file(source):
    def put(text, moment):
        write(source, {"a.tar": tar({f"{n:03}.txt": text * 40_000 for n in range(100)})})
        os.utime(source / "a.tar", (moment, moment))

    put("old", 1)
    rows = iter(dsio.load_dataset(source, split="train", streaming=True))
    seen = {next(rows)["txt"][:3]}
    put("new", 2)
    with pytest.raises(dsio.DsioError, match=r"a\.tar: it has changed since the source was listed"):
        seen.update(row["txt"][:3] for row in rows)
    assert seen == {"old"}


def test_a_stream_reads_another_machines_copy_but_cuts_no_caption(source, monkeypatch):
    write(source, {f"{n}.{kind}": data for n in range(40) for kind, data in (("png", png(0)), ("txt", "old"))})
    rows = dsio.load_dataset(source, split="train", streaming=True, decode=False)
    monkeypatch.setattr("socket.gethostname", lambda: "a worker")
    os.utime(source / "0.txt", (1, 1))
    assert [row["txt"] for row in rows] == ["old"] * 40
    write(source, {"0.txt": "longer"})
    with pytest.raises(dsio.DsioError, match=r"0\.txt: it has changed"):
        list(rows)
