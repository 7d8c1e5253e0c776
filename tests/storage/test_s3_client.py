"""How requests reach S3: the store options, the checksums of uploads, and the three ways of reading a range."""

import json
import multiprocessing
import os
import random
import resource
import ssl
from contextlib import ExitStack
from itertools import product

import pytest
from aiobotocore.session import AioSession
from botocore.exceptions import SSLError
from botocore.session import Session

import dsio
from dsio.errors import StorageError
from dsio.storage import Storage
from dsio.storage.backends.s3.client import object_arguments
from dsio.storage.parallel import gather
from tests.support import s3 as s3_server
from tests.support.build import tar
from tests.support.proxy import proxied

DATA = random.Random(0).randbytes(100_000)
TWO_PARTS = DATA * 90
SPANS = [(start, start + 20_000) for start in range(0, 4000, 1000)]
UNSIGNED = "UNSIGNED-PAYLOAD"


@pytest.fixture(scope="module")
def bucket(s3):
    return s3.bucket()


@pytest.fixture(scope="module")
def url(s3, bucket):
    s3.fs.pipe_file(url := f"{bucket}/ü +%20#?&=.bin", DATA)
    return url


@pytest.fixture
def public_url(minio):
    name = (bucket := minio.bucket()).removeprefix("s3://")
    allowed = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": f"arn:aws:s3:::{name}/*"}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [allowed]})
    minio.fs.call_s3("put_bucket_policy", Bucket=name, Policy=policy)
    minio.fs.pipe_file(url := f"{bucket}/a", DATA)
    return url


@pytest.fixture(autouse=True)
def new_clients(monkeypatch):
    """A client remembers what its store has done, and a later proxy may get the port of an earlier one."""
    monkeypatch.setattr("dsio.storage.backends.remote._clients", {})


def read_together(storage, url):
    assert storage.read_ranges([(url, *span) for span in SPANS]) == [DATA[start:stop] for start, stop in SPANS]


def read_alone(storage, url):
    assert storage.read_ranges([(url, 5, 50_000)]) == [DATA[5:50_000]]


def read_as_stream(storage, url):
    with storage.open(url, len(DATA) - 1, sequential=True) as file:
        assert file.read() == DATA[:-1]


READS = [read_together, read_alone, read_as_stream]


@pytest.mark.parametrize(
    ("read", "fault"),
    [*product(READS, ["cut", "reset", "503", "range ignored"]), (read_alone, "stall"), (read_as_stream, "stall")],
)
def test_a_range_that_fails_is_read_again(minio, url, pauses, read, fault):
    faults, limits = [fault], {"read_timeout": 0.25} if fault == "stall" else {}
    with proxied(minio, lambda _: faults.pop() if faults else None) as proxy:
        read(Storage(proxy.options | {"config_kwargs": limits}), url)
    assert not faults


@pytest.mark.parametrize("span", [(0, 10), (5, 5 + len(DATA))], ids=["shorter", "as long as the object"])
def test_a_whole_object_is_never_taken_for_a_range(minio, public_url, span):
    """The requests are anonymous, because the proxy could not remove a signed header."""
    with proxied(minio, lambda _: "range ignored") as proxy, pytest.raises(StorageError, match="byte ranges"):
        Storage(proxy.options | {"anon": True}).read_ranges([(public_url, *span)])


def test_threads_share_the_connections_that_the_process_has_descriptors_for(minio, url, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (256, 256))
    ports, ranges = set(), [(url, start, start + 1) for start in range(9)]
    with proxied(minio, lambda request: ports.add(request.client_address[1])) as proxy:
        (storage := Storage(proxy.options)).read_ranges(ranges)
        assert {b"".join(found) for found in gather(storage.read_ranges, [ranges] * 3, 3)} == {DATA[:9]}
    assert len(ports) <= len(ranges)


def test_ranges_reuse_one_signature_and_their_connections(minio, url):
    ports = set()
    with proxied(minio, lambda request: ports.add(request.client_address[1])) as proxy:
        for read in READS * 3:
            read(Storage(proxy.options), url)
    assert len({headers["amz-sdk-invocation-id"] for headers in proxy.headers}) == 1
    assert (len(proxy.requests), len(ports) <= len(SPANS) + 2) == (3 * (len(SPANS) + 2), True)


def test_a_keys_dots_and_slashes_are_sent_as_they_are(minio, bucket):
    url = f"{bucket}/a/./b/..//c"
    with proxied(minio, lambda _: "denied") as proxy, pytest.raises(StorageError, match="denied"):
        read_together(Storage(proxy.options), url)
    assert {path for _, path, _ in list(proxy.requests)} == {url.removeprefix("s3:/")}


def test_a_forked_process_and_its_parent_both_read(minio, url):
    def read_every_way():
        for read in READS:
            read(storage, url)

    storage = Storage(minio.options)
    read_every_way()
    child = multiprocessing.get_context("fork").Process(target=read_every_way, daemon=True)
    child.start()
    read_every_way()
    child.join()
    assert child.exitcode == 0
    read_every_way()


def test_ranges_are_read_together_when_many_files_are_open(minio, url):
    """`select` cannot watch descriptors from 1024 on."""
    with ExitStack() as stack:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 4096), limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(1024):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        ranges = Storage(minio.options)._remote(url)._connect().ranges()
        assert list(ranges.try_all([(url, 0, 1), (url, 1, 3)], {}).values()) == [DATA[:1], DATA[1:3]]


def test_tls_trusts_only_the_given_certificates_and_loads_them_once(minio, url, tmp_path, monkeypatch):
    def assert_refused(proxy, cause):
        ranges = (
            Storage(proxy.options | {"config_kwargs": {"retries": {"max_attempts": 0}}})
            ._remote(url)
            ._connect()
            .ranges()
        )
        assert ranges.try_all([(url, 0, 1)], {}) == {}
        with pytest.raises(SSLError, match=cause):
            ranges.read_block(url, 0, 1, {})
        assert proxy.requests == []

    loaded, load = [], ssl.SSLContext.load_verify_locations
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *a, **k: loaded.append(load(*a, **k)))
    with proxied(minio, tls=tmp_path) as proxy:
        assert_refused(proxy, "certificate verify failed")
        assert len(loaded) == 1
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "certificate.pem"))
        storage = Storage(proxy.options)
        for read in READS:
            read(storage, url)
        assert len({headers["amz-sdk-invocation-id"] for headers in proxy.headers}) == 1
        storage.write(f"{url}.tls", DATA)
        assert proxy.headers[-1]["X-Amz-Content-SHA256"] == UNSIGNED
    with proxied(minio, tls=tmp_path, certified_name="other.invalid") as proxy:
        assert_refused(proxy, "other.invalid")


@pytest.mark.parametrize("data", [DATA, TWO_PARTS], ids=["whole", "in parts"])
def test_an_unsigned_upload_that_is_damaged_on_its_way_is_sent_again(minio, bucket, pauses, data):
    faults = ["flipped bit"]

    def fault(request):
        return faults.pop() if faults and request.headers["X-Amz-Content-SHA256"] == UNSIGNED else None

    with proxied(minio, fault) as proxy:
        storage = Storage(proxy.options)
        storage.write(f"{bucket}/first", b"")
        storage.write(f"{bucket}/second", data)
    assert (faults, minio.fs.cat_file(f"{bucket}/second") == data) == ([], True)


@pytest.mark.parametrize(
    ("config", "confirms_checksums"),
    [
        ({}, False),
        ({"s3": {"payload_signing_enabled": True}}, True),
        ({"request_checksum_calculation": "when_required"}, True),
    ],
    ids=["the store ignores checksums", "the user wants signatures", "the user wants no checksums"],
)
def test_uploads_over_plain_http_stay_signed(minio, bucket, config, confirms_checksums):
    with proxied(minio, rewrite=lambda headers: confirms_checksums or headers.pop("X-Amz-Checksum-Crc32")) as proxy:
        for data in (b"first", DATA * 11):
            Storage(proxy.options | {"config_kwargs": config}).write(f"{bucket}/signed", data)
    assert [len(headers["X-Amz-Content-SHA256"]) for headers in proxy.headers] == [64, 64]


def test_each_request_gets_the_additional_arguments_that_it_accepts(minio, bucket):
    given = {"ACL": "private", "ChecksumAlgorithm": "SHA256", "ExpectedBucketOwner": "111122223333"}
    with proxied(minio) as proxy:
        storage = Storage(proxy.options | {"s3_additional_kwargs": given})
        storage.write(url := f"{bucket}/additional", TWO_PARTS)
        read_together(storage, url)
    assert {headers["x-amz-expected-bucket-owner"] for headers in proxy.headers} == {"111122223333"}
    assert (proxy.headers[0]["x-amz-acl"], "x-amz-checksum-sha256" in proxy.headers[1]) == ("private", True)


def test_the_options_of_s3fs_are_understood(minio, url):
    endpoint = {"endpoint_url": minio.options["endpoint_url"]}
    keys = {"aws_access_key_id": s3_server.KEY, "aws_secret_access_key": minio.secret}
    (session := Session()).set_credentials(*keys.values())
    for options in (
        {"client_kwargs": endpoint | keys, "key": None, "config_kwargs": None},
        endpoint | {"username": s3_server.KEY, "password": minio.secret, "use_ssl": False},
        endpoint | {"session": session},
        minio.options | {"default_block_size": 1, "use_listings_cache": True, "config_kwargs": {"connector_args": {}}},
    ):
        read_alone(Storage(options), url)
    for options, message in (
        ({"endpoint": "a"}, "no store option 'endpoint'"),
        ({"session": AioSession()}, "botocore"),
        ({"config_kwargs": {"connector_args": {"ssl_context": object()}}}, "'ssl_context'.*`verify`"),
    ):
        with pytest.raises(StorageError, match=message):
            read_alone(Storage(minio.options | options), url)


def test_anonymous_requests_carry_no_credentials(minio, public_url):
    with proxied(minio) as proxy:
        for read in READS:
            read(Storage(proxy.options | {"anon": True}), public_url)
    assert {headers["Authorization"] for headers in proxy.headers} == {None}


def test_an_object_too_large_for_one_copy_is_copied_in_parts(minio, bucket, monkeypatch):
    monkeypatch.setattr("dsio.storage.backends.s3.backend._COPIED_PART_BYTES", 5 * 2**20)
    storage = Storage(minio.options)
    storage.write(f"{bucket}/large +?", TWO_PARTS)
    storage.copy(f"{bucket}/large +?", copy := f"{bucket}/copy")
    assert (storage.read(copy) == TWO_PARTS, storage.stat(copy).stamp.endswith('-2"')) == (True, True)


def test_a_url_may_name_a_version_or_an_access_point():
    access_point = "arn:aws:s3:eu-west-1:111122223333:accesspoint/name"
    assert object_arguments("s3://a/b?c/?versionId=7") == {"Bucket": "a", "Key": "b?c/", "VersionId": "7"}
    assert object_arguments(f"s3://{access_point}/accesspoint/b") == {"Bucket": access_point, "Key": "accesspoint/b"}


@pytest.mark.parametrize("name", ["a.tar", "a.jsonl"])
def test_a_stream_does_not_read_an_object_that_was_replaced(minio, name):
    def put(text):
        minio.fs.pipe_file(url, tar({"a.txt": text}) if name == "a.tar" else json.dumps({"txt": text}).encode())

    url = f"{minio.bucket()}/{name}"
    put("old")
    rows = dsio.load_dataset(url, streaming=True, storage_options=minio.options)["train"]
    assert [row["txt"] for row in rows] == ["old"]
    put("new")
    with pytest.raises(StorageError, match="has changed since the source was listed"):
        list(rows)


def test_a_store_that_refuses_the_etags_of_its_own_listing_is_read(minio):
    def compare_with_another_etag(request):
        return "other etag" if "If-Match" in request.headers else None

    def count_conditions():
        return sum("If-Match" in headers for headers in proxy.headers)

    minio.fs.pipe_file(f"{(bucket := minio.bucket())}/a.tar", tar({"a.txt": "one"}))
    with proxied(minio, compare_with_another_etag, rewrite=lambda headers: headers.update(Etag='"another"')) as proxy:
        rows = dsio.load_dataset(bucket, streaming=True, storage_options=proxy.options)["train"]
        assert [row["txt"] for row in rows] == ["one"]
        tried = count_conditions()
        assert [row["txt"] for row in rows] == ["one"]
        assert count_conditions() == tried > 0
