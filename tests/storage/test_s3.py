import random
import re

import numpy as np
import pytest

import dsio
from dsio.storage import Folder, Storage
from tests.support import s3 as s3_server
from tests.support.build import ROOT, classes, numbered_tars, png, rows_of, run, samples, tar, video, write
from tests.support.proxy import proxied


@pytest.mark.parametrize("kind", ["tars", "folder"])
def test_passing_faults_cost_no_sample(s3, source, pauses, kind):
    if kind == "tars":
        write(numbered_tars(source, 2), {"big.tar": tar(samples(range(10, 20), side=600))})
    else:
        write(source, {f"{n}.png": png(n) for n in range(40)})
    bucket, chance, lost = s3.bucket(), random.Random(1), set()

    def fault(request):
        method, path = request.command, request.path
        if method == "PUT" and ("/commits/" in path or "/runs/" in path) and path not in lost:
            lost.add(path)
            return "lost reply"
        if method == "GET" and path.endswith("/7.png") and path not in lost:
            lost.add(path)
            return "cut"
        return chance.choice(["503", "reset", "cut" if method == "GET" else "lost reply", *[None] * 15])

    with proxied(s3, fault) as proxy:
        options = {"source_options": proxy.options, "storage_options": proxy.options}
        report = dsio.convert(s3.upload(source, f"{bucket}/in"), f"{bucket}/out", max_rejected=99, workers=1, **options)
    assert {fault for _, _, fault in proxy.requests} >= {"503", "reset", "lost reply", *["cut"] * (kind == "folder")}
    assert report.samples["rejected"] == 0
    assert rows_of(f"{bucket}/out", storage_options=s3.options) == rows_of(dsio.load_dataset(source, decode=False))
    assert dsio.verify(f"{bucket}/out", storage_options=s3.options).ok
    assert len(s3.fs.ls(f"{bucket}/out/.dsio/commits")) == 1


def test_an_error_whose_text_is_cut_off_is_asked_for_again(s3, pauses):
    faults = ["cut"]
    with proxied(s3, lambda request: faults.pop() if faults and request.command == "GET" else None) as proxy:
        folder = Folder(s3.bucket(), Storage(proxy.options))
        assert (folder.read_if_present("missing.json"), faults) == (None, [])


def test_a_denied_request_fails_at_once_and_shows_no_secret(minio, source):
    with proxied(minio) as proxy:
        flags = [
            f"--storage-option={name}={value}" for name, value in (proxy.options | {"secret": "wrong-secret"}).items()
        ]
        result = run("convert", numbered_tars(source, 1), f"{minio.bucket()}/out", *flags)
    assert (result.returncode, "access denied" in result.stderr, "wrong-secret" in result.stderr) == (1, True, False)
    assert len(proxy.requests) <= 2


def test_a_missing_bucket_is_named(s3, source, out):
    with pytest.raises(dsio.DsioError, match=r"s3://no-bucket/out.*bucket"):
        dsio.convert(numbered_tars(source, 1), "s3://no-bucket/out", storage_options=s3.options)
    with pytest.raises(dsio.DsioError, match=r"s3://no-bucket/in.*does not exist"):
        dsio.convert("s3://no-bucket/in", out, source_options=s3.options)


def test_each_side_has_its_own_store_and_no_secret_is_stored(s3, source, tmp_path):
    write(source, {"set [v2]/a #1?.png": png(0), "set [v2]/a #1x.png": png(1), "x*/b%20.png": png(2)})
    with s3_server.running(tmp_path, "another-secret-value") as other:
        url, target = other.upload(source, f"{other.bucket()}/in"), f"{s3.bucket()}/out"
        dsio.convert(url, target, media="reference", source_options=other.options, storage_options=s3.options)
        data = dsio.load_from_disk(target, storage_options=s3.options, source_options=other.options)["train"]
        assert [image.size for image in data["image"]] == [(8, 8)] * 3
    stored = b"".join(map(s3.fs.cat_file, s3.fs.find(target)))
    assert (f"{url}/x*/b%20.png".encode() in stored, b"secret-value" in stored, s3_server.KEY.encode() in stored) == (
        True,
        False,
        False,
    )


def test_a_remote_tar_with_members_far_apart(s3, source, out):
    members = samples(range(12), side=400)
    url = s3.upload(write(source, {"0.tar": tar(members[:1] + members[2:] + members[1:2])}), s3.bucket())
    dsio.convert(f"{url}/*.tar", out, source_options=s3.options)
    assert classes(out) == list(range(12))
    with pytest.raises(dsio.DsioError, match="cannot be streamed"):
        list(dsio.load_dataset(url, split="train", streaming=True, source_options=s3.options))


def test_on_a_store_videos_and_shared_files_are_copied_once(s3, source, tmp_path):
    rows = "".join(f"{n % 2}.mp4,shared.png,{n}.png\n" for n in range(20))
    write(
        source,
        {
            "0.mp4": video(0),
            "1.mp4": video(1),
            "shared.png": png(99),
            "metadata.csv": "file_name,goal_file_name,view_file_name\n" + rows,
        },
    )
    target = f"{s3.bucket()}/out"
    report = dsio.convert(write(source, {f"{n}.png": png(n) for n in range(20)}), target, storage_options=s3.options)
    assert (len(s3.fs.ls(f"{target}/media")), "to_hf()" in report.notes[0]) == (3, True)
    data = dsio.load_from_disk(target, storage_options=s3.options)["train"]
    assert (len(list(data[1]["video"])), data[1]["goal"].size) == (10, (8, 8))
    data.save_to_disk(tmp_path / "again", media="embed")
    assert rows_of(tmp_path / "again")[1] == {"video": video(1), "goal": png(99), "view": png(1)}


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_only_what_is_asked_for_is_fetched(s3, format):
    target, random = f"{s3.bucket()}/out", np.random.default_rng(0)
    dsio.save_to_disk(
        ({"n": n, "data": random.bytes(50_000)} for n in range(600)), target, format=format, storage_options=s3.options
    )
    with proxied(s3) as proxy:
        data = dsio.load_from_disk(target, storage_options=proxy.options)
        assert not [path for _, path, _ in proxy.requests if "data-" in path]
        assert data[[301, 300]]["n"] == [301, 300]
        assert (len(proxy.requests) < 12, proxy.downloaded < 5e6) == (True, True)
        proxy.downloaded = 0
        assert data["n"] == list(range(600))
        assert proxy.downloaded < 3e6


def test_gc_aborts_only_its_own_abandoned_uploads(s3):
    bucket = s3.bucket()
    dsio.save_to_disk([{"n": 1}], f"{bucket}/out", storage_options=s3.options)
    shard = f"data-000000-0000-{'a' * 16}.arrow"
    for key in (f"out/{shard}", "out/mine.bin", f"out2/{shard}"):
        s3.fs.call_s3("create_multipart_upload", Bucket=bucket[5:], Key=key)
    assert dsio.gc(f"{bucket}/out", older_than=0, storage_options=s3.options).aborted_uploads == [shard]
    assert sorted(upload["Key"] for upload in s3.fs.list_multipart_uploads(bucket[5:])) == [
        "out/mine.bin",
        f"out2/{shard}",
    ]


@pytest.mark.parametrize("scheme", ["memory", "local"])
def test_any_fsspec_store(source, out, scheme):
    dsio.convert(numbered_tars(source, 3, side=450), f"{scheme}://{out}")
    assert classes(f"{scheme}://{out}") == list(range(15))


def test_keys_with_doubled_slashes_and_marks_of_folders(tmp_path, out):
    keys = ["m/cat/0.png", "m/cat//1.png", "m//dog/2.png", "m/dog/./3.png"]
    with s3_server.running(tmp_path, moto=True) as moto:  # MinIO refuses such keys
        bucket = moto.bucket()
        for key, data in (
            *((key, png(int(key[-5]))) for key in keys),
            ("m", b""),
            ("m/cat", b""),
            ("m/dog/", b""),
            ("out", b""),
        ):
            moto.fs.call_s3("put_object", Bucket=bucket[5:], Key=key, Body=data)
        options = {"storage_options": moto.options}
        report = dsio.convert(f"{bucket}/m", f"{bucket}/out", source_options=moto.options, **options)
        data = dsio.load_from_disk(f"{bucket}/out", decode=False, **options)["train"]
        labels = {row["image"]["bytes"]: data.features["label"].names[row["label"]] for row in data}
    assert (labels, report.ignored) == ({png(n): "cat" if n < 2 else "dog" for n in range(4)}, 0)


def test_the_manuals_policy_is_enough(minio, source):
    bucket = minio.bucket()
    policy = re.search(r"```json\n(.*?)```", (ROOT / "docs/stores.md").read_text(), re.DOTALL)[1]
    options = minio.limited_to(policy.replace("my-bucket", bucket[5:]))
    minio.upload(write(numbered_tars(source, 2), {"002.tar": tar(samples(range(10, 20), side=600))}), f"{bucket}/raw")
    out, limited = f"{bucket}/out", {"storage_options": options}
    dsio.convert(f"{bucket}/raw/00{{0..1}}.tar", out, source_options=options, **limited)
    dsio.tag(out, "small", **limited)
    dsio.convert(f"{bucket}/raw", out, mode="overwrite", source_options=options, **limited)
    assert (classes(out, **limited), classes(out, version="small", **limited)) == (list(range(20)), list(range(10)))
    assert dsio.verify(out, **limited).ok
    assert "s3:ListBucketMultipartUploads" in dsio.gc(out, **limited).warnings[0]
    for raw, target in ((f"{bucket}/other", out), (f"{bucket}/raw", f"{bucket}/raw2")):
        with pytest.raises(dsio.DsioError, match="access denied"):
            dsio.convert(raw, target, source_options=options, **limited)


def test_an_absent_key_that_is_answered_with_403(s3, source):
    bucket = s3.bucket()

    def fault(request):
        is_key = request.command in ("GET", "HEAD") and "?" not in request.path
        return "denied" if is_key and not s3.fs.isfile(request.path[1:]) else None

    with proxied(s3, fault) as proxy:
        dsio.convert(numbered_tars(source, 1), f"{bucket}/out", storage_options=proxy.options)
    assert classes(f"{bucket}/out", storage_options=s3.options) == list(range(5))


def test_throttling_of_parts_is_outlasted_for_minutes(s3, source, pauses, caplog):
    write(source, {"big.tar": tar(samples(range(10), side=600))})
    target = f"{s3.bucket()}/out"
    with proxied(s3, lambda it: "slow down" if "partNumber=1" in it.path and sum(pauses) < 130 else None) as proxy:
        dsio.convert(source, target, storage_options=proxy.options)
    assert (classes(target, storage_options=s3.options), "Trying again" in caplog.text) == (list(range(10)), True)
    assert sum(path.endswith("?uploads") for _, path, _ in proxy.requests) == 1


def test_a_store_without_create_if_absent(s3, source, caplog):
    target = f"{s3.bucket()}/out"
    with proxied(s3, lambda request: "not implemented" if "If-None-Match" in request.headers else None) as proxy:
        for first in (0, 1):
            dsio.convert(numbered_tars(source, 1, first=first), target, mode="append", storage_options=proxy.options)
    assert (classes(target, storage_options=s3.options), caplog.text.count("one job at a time")) == (list(range(10)), 1)


def test_an_expired_token_is_named(s3, out):
    with proxied(s3, lambda request: "expired") as proxy, pytest.raises(dsio.DsioError, match="token has expired"):
        dsio.convert(f"{s3.bucket()}/raw", out, source_options=proxy.options)
