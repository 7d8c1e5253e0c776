"""Sources behind URLs: what identifies a file is kept, and secrets are not."""

import os

import pytest

import dsio
from dsio.storage import urls
from tests.support import servers
from tests.support.build import classes, png, samples, tar, write

SIGNED = "X-Amz-Algorithm=AWS4&X-Amz-Credential=KEY/2026/s3&X-Amz-Date=1&X-Amz-Signature=hush"


@pytest.mark.parametrize(
    ("url", "identity"),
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
def test_identity(url, identity):
    assert urls.identity(url) == (identity or url)
    assert "hush" not in urls.public(f"cannot read {url}")


def test_a_key_may_be_a_secret_or_a_name():
    first, second = (urls.identity(f"https://example.org/get?key={value}") for value in ("hush", "other"))
    assert (first != second, "hush" in first, urls.identity(first)) == (True, False, first)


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
    assert (classes(out), dsio.load_from_disk(out)["train"]["__url__"]) == ([0, 1], [cats, dogs])
    assert not [path for path in out.rglob("*") if path.is_file() and b"hush" in path.read_bytes()]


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
