"""Sources behind URLs: what identifies a file is kept, and secrets are not."""

import gzip
import os
import zipfile
from hashlib import sha256

import pyarrow as pa
import pytest

import dsio
from dsio.storage import urls
from tests.support import servers
from tests.support.build import UNIT, classes, png, rows_of, samples, tar, write

SIGNED = "X-Amz-Algorithm=AWS4&X-Amz-Credential=KEY/2026/s3&X-Amz-Date=1&X-Amz-Signature=hush"


@pytest.mark.parametrize(
    ("url", "without_secrets"),
    [
        ("abfss://cats@account.example/data", None),
        ("github://org:repo@main/data", None),
        ("https://example.org/img?id=1&size=2", None),
        ("https://example.org/a?tokenizer=x;max_tokens=1&page_token=2", None),
        ("https://example.org/a?n=1;token=hush&expires=5", "https://example.org/a?n=1"),
        ("s3://bucket/what?token=1", None),
        ("/disk/https://a:b@c?token=1", None),
        ("sftp://ada:hush@example.org/a", "sftp://ada@example.org/a"),
        ("https://hush@example.org/a@b", "https://example.org/a@b"),
        (f"https://example.org/a?versionId=3&{SIGNED}", "https://example.org/a?versionId=3"),
        ("https://example.org/a?sv=1&se=2&sp=r&sig=hush", "https://example.org/a"),
        ("https://example.org/a?se=2&access_token=hush", "https://example.org/a?se=2"),
    ],
)
def test_secrets_are_no_part_of_what_a_url_names(url, without_secrets):
    assert urls.without_secrets(url) == (without_secrets or url)
    assert urls.identity(url) == urls.identity(without_secrets or url) == urls.identity(urls.identity(url))
    assert "hush" not in urls.public(f"cannot read {url}") + urls.for_record(f"cannot read {url}")


@pytest.mark.parametrize("query", ["key={}", "id=1&t={}", "{}", "{}==", "a=1;b={}#c", "a=~{}", "a=x {}", "to=/b?c={}"])
def test_any_value_of_a_query_may_be_a_secret_or_a_name(query):
    url, other = (f"https://example.org/get.tar?{query.format(value)}" for value in ("hush", "other"))
    recorded = urls.identity(url)
    assert ("hush" in recorded, urls.extension(recorded)) == (False, "tar")
    assert urls.identity(recorded) == recorded == urls.identity(urls.without_secrets(url)) != urls.identity(other)
    assert urls.for_record(f"{recorded}: it is cut") == f"{recorded}: it is cut"


def test_the_recorded_form_of_a_query_never_changes():
    assert urls.identity("https://example.org/a?id=1") == f"https://example.org/a?~{sha256(b'id=1').hexdigest()[:20]}"
    assert urls.identity("s3://bucket/what?id=1") == "s3://bucket/what?id=1"


def holders(folder, text):
    return [path.name for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_no_file_and_no_message_holds_a_value_of_a_query(source, tmp_path, caplog):
    whole = tar([*samples([0, 1]), ("copy.png", png(0)), ("bad.png", "no picture"), *samples([2])])
    files = {"0.tar": whole, "cut.tar": tar(samples([3, 4]))[:3700], "0.tgz": gzip.compress(whole), "1.png": png(1)}
    with zipfile.ZipFile(write(source, files | {"0.jsonl": '{"png": null}\n{\n'}) / "0.zip", "w") as archive:
        archive.writestr("a.png", png(5))
    stored, options = tmp_path / "stored", {"max_rejected": 9, "check_media": True}

    def fails(row):
        raise ValueError(f"no answer from {url('1.png')}")

    with servers.web(source) as server:

        def url(name):
            return f"{server.url}/{name}?ticket=hush"

        with pytest.raises(dsio.DsioError) as caught:  # which leaves its checkpoints
            dsio.convert([url("0.tar"), url("cut.tar")], stored / "failed", shard_size=UNIT, workers=1)
        reports = [
            dsio.convert([url("0.tar"), url("cut.tar")], stored / "tars", dedupe="png", shuffle=1, **options),
            dsio.convert(url("0.tar"), stored / "mapped", map=fails, **options),
            *(dsio.convert(url(name), stored / name, **options) for name in ("0.tgz", "0.zip", "0.jsonl", "1.png")),
        ]
        named = pa.array([{"bytes": png(1), "path": url("1.png")}])
        for name, rows in {
            "rows": [{"x": url("1.png")}, {"x": url("gone.png")}],
            "arrow": pa.table([named], ["x"]),
        }.items():
            reports.append(dsio.save_to_disk(rows, stored / name, features={"x": "image"}, **options))
        assert len(dsio.load_dataset(url("0.tar"), split="train", cache_dir=stored / "cache")) == 5
    assert [report.samples["rejected"] for report in reports] == [2, 5, 1, 0, 1, 0, 1, 0]
    assert (holders(stored, "hush"), "hush" in f"{reports} {caught.value} {caplog.text}") == ([], False)


def test_tables_behind_queries_leave_no_value_in_recipes_and_edits(source, out):
    tables = {"about.csv": "file_name,n\n1.png,1\n2.png,2\n", "new.csv": "n,note\n1,one\n", "gone.csv": "n\n2\n"}
    write(source, tables | {"images/1.png": png(1), "images/2.png": png(2)})
    with servers.web(source) as server:
        about, new, gone = (f"{server.url}/{name}?ticket=hush" for name in tables)
        dsio.convert(source / "images", out, metadata=about)
        assert dsio.convert(source / "images", out, metadata=about).units["converted"] == 0
        dsio.update(out, table=new, on="n")
        assert holders(out, "hush") == []
        dsio.delete(out, table=gone, on="n")
    assert (rows_of(out), holders(out, "hush")) == ([{"image": png(1), "n": 1, "note": "one"}], [])


def test_a_table_behind_a_query_that_has_grown_gives_its_new_rows(source, out):
    with servers.web(source) as server:
        for text in ("n\n1\n", "n\n1\n2\n"):
            write(source, {"rows.csv": text})
            dsio.convert(f"{server.url}/rows.csv?ticket=hush", out, mode="append")
    assert (rows_of(out), holders(out, "hush")) == ([{"n": 1}, {"n": 2}], [])


def test_sources_that_differ_in_their_query_are_different_jobs(source, out):
    write(source, {"cats": tar(samples([0])), "dogs": tar(samples([1]))})
    with servers.web(source) as server:
        cats, dogs = (f"{server.url}/get.tar?id={name}" for name in ("cats", "dogs"))
        dsio.convert(f"{cats}&{SIGNED}", out)
        dsio.convert(f"{cats}&{SIGNED}2", out)
        assert len(dsio.versions(out)) == 1
        with pytest.raises(dsio.DsioError, match="--overwrite"):
            dsio.convert(dogs, out)
        dsio.convert([cats, dogs], out, mode="append")
    recorded = [urls.identity(cats), urls.identity(dogs)]
    assert (classes(out), dsio.load_from_disk(out)["train"]["__url__"]) == ([0, 1], recorded)
    assert holders(out, "hush") + holders(out, "cats") == []


def test_a_reference_keeps_its_query_and_never_a_secret(source, out):
    write(source, {"1": png(1, 4), "2": png(2, 6)})
    options = {"features": {"x": "image"}, "mode": "overwrite"}
    with servers.web(source) as server:
        dsio.save_to_disk([{"x": f"{server.url}/img?id={n}"} for n in (1, 2)], out, media="reference", **options)
        assert [image.width for image in dsio.load_from_disk(out)["x"]] == [4, 6]
        for secret in (f"{server.url}/1?token=hush", server.url.replace("//", "//ada:hush@") + "/1"):
            with pytest.raises(dsio.DsioError, match=r"holds a password.*--media embed") as caught:
                dsio.save_to_disk([{"x": secret}], out, media="reference", **options)
            dsio.save_to_disk([{"x": secret}, {"x": {"bytes": png(1), "path": secret}}], out, media="embed", **options)
            assert "hush" not in f"{caught.value} {list(dsio.load_from_disk(out, decode=False))}"


@pytest.mark.parametrize("gives", [["Last-Modified"], []], ids=str)
def test_a_source_without_an_etag_is_seen_to_change(source, out, gives):
    with servers.web(source, gives) as server:
        for number in (1, 2):
            os.utime(write(source, {"0.tar": tar(samples([number]))}) / "0.tar", (number * 1e6, number * 1e6))
            dsio.convert(f"{server.url}/0.tar", out)
            assert classes(out) == [number]


@pytest.mark.parametrize(
    ("refusal", "words"),
    [
        (401, "access denied .HTTP 401"),
        (403, "access denied .HTTP 403"),
        (500, "HTTP 500"),
        ("drop", "connection failed"),
    ],
)
def test_a_refusal_gives_its_cause(source, out, pauses, refusal, words):
    with servers.web(source) as server:
        server.refusal = refusal
        with pytest.raises(dsio.DsioError, match=rf"cannot read {server.url}/0\.tar: .*{words}") as caught:
            dsio.convert(f"{server.url}/0.tar?token=hush", out)
    assert "hush" not in str(caught.value)
