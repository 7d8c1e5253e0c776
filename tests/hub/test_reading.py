"""Reading `hf://` fetches only what it needs, sees one commit, and sends the token to the Hub alone."""

import io
import logging
import pickle
import random
import time
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dsio
from dsio.errors import AccessDeniedError, DsioError, OptionError, StorageError
from dsio.storage import Storage
from tests.support.build import UNIT, contents, jsonl, png, rows_of, tar
from tests.support.hub import READ_TOKEN, SIGNATURE, TOKEN, Refusal

REPO = "ada/set"
URL = f"hf://datasets/{REPO}"


def blobs(count, size=60_000):
    return [random.Random(n).randbytes(size) for n in range(count)]


def counts(hub):
    """Return the requests to the Hub's API, those for files, which it limits separately, and the downloads."""
    return hub.count("info", "tree", "paths_info"), hub.count("resolve"), hub.count("download")


def tables(text, count=3):
    return {f"{n}.jsonl": jsonl([{"text": f"{text} {n}"}]) for n in range(count)}


def texts(data):
    return [row["text"] for row in rows_of(data)]


def test_scattered_rows_cost_their_bytes_and_one_request_to_the_hub_for_each_file(hub, out):
    values = blobs(100)
    dsio.save_to_disk([{"blob": value} for value in values], out)
    hub.add(REPO, contents(out), private=True)
    data, wanted = dsio.load_from_disk(URL), random.Random(0).sample(range(100), 30)
    assert [data[n]["blob"] for n in wanted] == [values[n] for n in wanted]
    resolved = [request.path for request in hub.requests if request.kind == "resolve"]
    assert (len(resolved), hub.count("info")) == (len(set(resolved)), 1)
    assert (hub.bytes_sent < 1.1 * 30 * 60_000, hub.count() < 45) == (True, True)


def test_small_files_take_one_request_each_and_a_listing_one_for_all_folders(hub, out):
    hub.add(REPO, {f"class{n}/{n}.png": png(n) for n in range(20)})
    dsio.convert(URL, out)
    assert sorted(row["image"] for row in rows_of(out)) == sorted(map(png, range(20)))
    assert counts(hub) == (2, 23, 20)  # Three requests look for the files of a stored dataset.


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_a_large_file_is_resolved_once_and_fetched_about_once(hub, out, kind):
    def encoded(values):
        if kind == "tar":
            return tar({f"{n:03}.bin": value for n, value in enumerate(values)})
        pq.write_table(pa.table({"bin": values}), file := io.BytesIO(), row_group_size=25)
        return file.getvalue()

    values = blobs(100)  # Planning samples the start of the first file too, so that one is small.
    hub.add(REPO, {f"0.{kind}": encoded(values[:1]), f"1.{kind}": (data := encoded(values[1:]))})
    dsio.convert(URL, out)
    assert [row["bin"] for row in rows_of(out)] == values
    assert sum(request.kind == "resolve" and request.status == 302 for request in hub.requests) == 2
    assert (hub.bytes_sent < 1.2 * len(data), hub.count("download") < 20) == (True, True)


def test_a_job_stays_at_one_commit_and_a_rerun_converts_what_changed(hub, out):
    files = {f"{split}.jsonl": jsonl([{"text": "old"}]) for split in ("train", "test")}
    hub.add(REPO, files, private=True)
    hub.commit_after_listing(REPO, {"train.jsonl": jsonl([{"text": "new"}])})
    report = dsio.convert(URL, out)
    assert (texts(out), report.warnings, hub.count("info")) == (["old"], [], 1)
    report = dsio.convert(URL, out)
    assert (texts(out), report.units) == (["new"], {"total": 2, "converted": 1, "reused": 1})
    assert not any(TOKEN.encode() in data for data in contents(out).values())


def test_an_append_from_a_later_commit_takes_only_the_new_files(hub, out):
    repo = hub.add(REPO, tables("old", 2))
    dsio.convert(f"{URL}@{repo.refs['main']}", out, shard_size=UNIT)
    repo.commit(tables("old", 3))
    dsio.convert(URL, out, mode="append")
    assert texts(out) == ["old 0", "old 1", "old 2"]


def test_a_stream_keeps_its_commit_and_the_cache_follows_the_newest(hub, tmp_path):
    repo = hub.add(REPO, tables("old"))
    stream = dsio.load_dataset(URL, split="train", streaming=True)
    assert texts(dsio.load_dataset(URL, cache_dir=tmp_path / "cache")) == ["old 0", "old 1", "old 2"]
    repo.commit(tables("new") | {"2.jsonl": None})
    assert [row["text"] for row in stream] == ["old 0", "old 1", "old 2"]
    assert texts(dsio.load_dataset(URL, cache_dir=tmp_path / "cache")) == ["new 0", "new 1"]


def test_an_opened_dataset_keeps_its_commit_in_loader_workers(hub, out, tmp_path):
    from dsio.torch import DataLoader

    dsio.save_to_disk([{"n": n} for n in range(8)], out)
    repo = hub.add(REPO, old := contents(out), private=True)
    data = dsio.load_from_disk(URL)
    dsio.save_to_disk([{"n": -1}], tmp_path / "new")
    repo.commit(dict.fromkeys(old) | contents(tmp_path / "new"))
    loader = DataLoader(data, batch_size=4, num_workers=1)
    assert sorted(n for batch in loader for n in batch["n"].tolist()) == list(range(8))
    assert (pickle.loads(pickle.dumps(data))["n"], dsio.load_from_disk(URL)["n"]) == (list(range(8)), [-1])
    assert TOKEN.encode() not in pickle.dumps(data)
    dsio.convert(URL, tmp_path / "copy")
    assert rows_of(tmp_path / "copy") == [{"n": -1}]


def test_referenced_media_is_read_at_one_commit_and_can_be_exported(hub, out, tmp_path):
    repo = hub.add(REPO, {f"cat/{n}.png": png(n) for n in range(3)}, private=True)
    dsio.convert(URL, out, media="reference")
    assert (hub.count("download"), dsio.verify(out).ok) == (0, True)
    dsio.export(out, tmp_path / "tars")
    assert all(png(n) in b"".join(contents(tmp_path / "tars").values()) for n in range(3))
    sent = pickle.dumps(dsio.load_from_disk(out)["train"])
    repo.commit({"cat/0.png": png(0, side=16)})
    assert [row["image"].size for row in pickle.loads(sent)] == [(8, 8)] * 3
    assert dsio.load_from_disk(out)["train"][0]["image"].size == (16, 16)


def test_revisions_in_urls(hub):
    repo = hub.add(REPO, {"a@b/c.txt": "old"})
    names = ["v1.0", "refs/pr/3", "refs/convert/parquet", "fix/labels"]
    repo.refs |= dict.fromkeys(names, first := repo.refs["main"])
    repo.commit({"a@b/c.txt": "new"})
    storage = Storage()
    for revision in [*names[:3], "fix%2Flabels", first]:
        (file,) = storage.walk(f"{URL}@{revision}/a@b")
        assert (file.url, storage.read(file.url)) == (f"{URL}@{revision}/a@b/c.txt", b"old")
    assert (storage.read(f"{URL}/a@b/c.txt"), storage.stat(f"{URL}/a@b/../a@b/c.txt")) == (b"new", None)


@pytest.mark.parametrize("place", ["variable", "login", "option"])
def test_the_token_goes_to_the_hub_alone(hub, monkeypatch, tmp_path, place):
    hub.add(REPO, {"a.bin": b"data"}, private=True)
    monkeypatch.setenv("HF_TOKEN", {"variable": READ_TOKEN, "login": "", "option": TOKEN}[place])
    (tmp_path / "hub-cache").mkdir(exist_ok=True)
    (tmp_path / "hub-cache/token").write_text(READ_TOKEN if place == "login" else TOKEN)
    options = {"token": READ_TOKEN} if place == "option" else {"key": "a", "secret": "b", "token": "that of S3"}
    assert Storage(options).read(f"{URL}/a.bin") == b"data"
    sent = {(request.kind == "download", request.headers.get("authorization")) for request in hub.requests}
    assert sent == {(False, f"Bearer {READ_TOKEN}"), (True, None)}


def test_refusals_name_their_cause_and_no_secret(hub, out, monkeypatch, pauses):
    def failure(url, kind=AccessDeniedError, **options):
        with pytest.raises(kind) as caught:
            dsio.convert(url, out, source_options=options)
        assert not any(secret in str(caught.value) for secret in (TOKEN, SIGNATURE, "wrong-one"))
        return str(caught.value)

    repo = hub.add(REPO, {"a.tar": tar({"0.txt": "text"})}, private=True)
    assert "does not exist, or it is private; set HF_TOKEN" in failure(URL, token=False)
    assert "does not exist, or the token may not read it" in failure(f"{URL}2")
    assert "Check the token" in failure(URL, token="wrong-one")
    assert "odd characters" in failure(URL, token="wrong-one\nmore")
    assert "no such revision" in failure(f"{URL}@v9", StorageError)
    assert "not of the form hf://datasets/USER/NAME" in failure("hf://datasets/set", OptionError)
    repo.gate = [READ_TOKEN]
    assert "gated. Request access on its page" in failure(URL)
    assert Storage({"token": READ_TOKEN}).read_ranges([(f"{URL}/a.tar", 0, 5)]) == [b"0.txt"]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in failure(URL, OptionError)


@pytest.mark.parametrize("url", [URL, f"hf://buckets/{REPO}"])
def test_an_output_on_the_hub_is_refused_before_any_request(hub, out, url):
    dsio.save_to_disk(rows := [{"n": 1}], out)
    for write in (partial(dsio.convert, out), partial(dsio.export, out), partial(dsio.save_to_disk, rows)):
        with pytest.raises(OptionError, match=r"read-only.*dsio push"):
            write(url)
    assert hub.requests == []


def test_a_bucket_is_read_like_a_folder_and_never_written(hub, out, tmp_path):
    url, values = f"hf://buckets/{REPO}", blobs(20)
    repo = hub.add(REPO, {f"raw/{name}": data for name, data in tables("old", 2).items()}, private=True)
    dsio.convert(f"{url}/raw", out, source_options={"key": "a", "secret": "b", "token": "that of S3"})
    repo.commit({"raw/1.jsonl": jsonl([{"text": "new 1"}])})
    dsio.convert(f"{url}/raw", out)
    assert texts(out) == ["old 0", "new 1"]

    dsio.save_to_disk([{"blob": value} for value in values], tmp_path / "set")
    repo.commit({f"set/{name}": data for name, data in contents(tmp_path / "set").items()})
    hub.requests.clear()
    assert dsio.load_from_disk(f"{url}/set")[3]["blob"] == values[3]
    assert hub.bytes_sent < 5 * len(values[3])
    with pytest.raises(DsioError, match="read-only"):
        dsio.tag(f"{url}/set", "paper")


@pytest.mark.parametrize("url", [URL, f"hf://buckets/{REPO}"])
def test_a_program_that_logs_everything_gets_no_signed_link(hub, caplog, url):
    hub.add(REPO, {"a.bin": b"data"})
    with caplog.at_level(logging.DEBUG):
        assert Storage().read_ranges([(f"{url}/a.bin", 1, 3)]) == [b"at"]
        logging.info("the program's own %s", "https://host/a?b")
    assert ("/storage/" in caplog.text, SIGNATURE in caplog.text, "a?b" in caplog.text) == (True, False, True)


def test_a_squashed_commit_is_an_error_and_no_missing_file(hub):
    repo, storage = hub.add(REPO, {"a.txt": "old"}), Storage()
    storage.pin(URL)
    first = repo.refs["main"]
    repo.commit({"a.txt": "new"})
    del repo.commits[first]
    with pytest.raises(StorageError, match="history has been squashed"):
        storage.stat(f"{URL}/a.txt")


def test_rate_limits_are_waited_out_and_expired_links_renewed(hub, monkeypatch, pauses):
    limited, slept = set(), []

    def limit_each_kind_once(request):
        if request.kind not in limited:
            limited.add(request.kind)
            raise Refusal(429, "slow down", headers={"RateLimit": '"resolvers";r=0;t=290'})

    hub.add(REPO, {"a.bin": b"0123456789"})
    hub.before = limit_each_kind_once
    monkeypatch.setattr(time, "sleep", slept.append)
    storage = Storage()
    (file,) = storage.walk(URL)
    assert (storage.read(file.url), slept.count(290)) == (b"0123456789", 4)
    hub.signature = "a-later-one"
    hub.requests.clear()
    assert [storage.read_ranges([(file.url, n, n + 2)]) for n in (0, 4)] == [[b"01"], [b"45"]]
    assert [request.status for request in hub.requests] == [403, 302, 206, 206]
