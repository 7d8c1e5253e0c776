"""Telling that a store keeps the bytes of deleted files."""

import json

import pytest

from dsio.storage import Folder


@pytest.mark.parametrize(
    ("when_written", "when_deleted"),
    [(None, None), (None, "Enabled"), ("Enabled", "Enabled"), ("Enabled", "Suspended")],
)
def test_the_smallest_policy_is_enough_to_tell(minio, when_written, when_deleted):
    bucket = minio.bucket().removeprefix("s3://")

    def set_versioning(status):
        if status:
            minio.fs.call_s3("put_bucket_versioning", Bucket=bucket, VersioningConfiguration={"Status": status})

    actions = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject"]
    allowed = {"Effect": "Allow", "Action": actions, "Resource": [f"arn:aws:s3:::{bucket}/out/*"]}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [allowed]})
    asks_before, asks_after = (Folder.at(f"s3://{bucket}/out", minio.limited_to(policy)) for _ in range(2))
    set_versioning(when_written)
    asks_before.write("shard", b"a row")
    set_versioning(when_deleted)
    before = asks_before.keeps_deleted_files("shard")
    asks_after.delete_all(["shard"])
    after = asks_after.keeps_deleted_files("shard")

    kept = minio.fs.call_s3("list_object_versions", Bucket=bucket, Prefix="out/shard").get("Versions", [])
    assert (before, before or after) == (bool(when_written), bool(kept))
    assert bool(kept) == bool(when_deleted)


def test_a_disk_keeps_nothing_and_an_unknown_store_does_not_tell(tmp_path):
    assert [Folder.at(url).keeps_deleted_files("a") for url in (tmp_path, "memory://out")] == [False, None]
