"""Listing folders side by side gives each key once."""

from bisect import bisect_left

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsio.storage.backends.s3_listing import list_keys


class Store:
    """Answers as S3 does, in short pages."""

    def __init__(self, keys, page):
        self.keys, self.page, self.requests = keys, page, []

    def __call__(self, asked):
        self.requests.append(asked)
        prefix = asked["Prefix"]
        found = self.keys[bisect_left(self.keys, prefix) : bisect_left(self.keys, prefix + "\uffff")]
        folders = set()
        if "Delimiter" in asked:
            folders = {key[: key.index("/", len(prefix)) + 1] for key in found if "/" in key[len(prefix) :]}
            found = sorted(folders | {key for key in found if "/" not in key[len(prefix) :]})
        start = int(asked.get("ContinuationToken", 0))
        stop = start + self.page
        return {
            "Contents": [{"Key": key} for key in found[start:stop] if key not in folders],
            "CommonPrefixes": [{"Prefix": key} for key in found[start:stop] if key in folders],
            "IsTruncated": stop < len(found),
            "NextContinuationToken": str(stop),
        }

    def listed(self):
        return sorted(entry["Key"] for entry in list_keys("raw/", self))


@given(st.sets(st.text("0a-//é", max_size=5), max_size=120), st.integers(1, 8))
def test_every_key_comes_once(names, page):
    keys = sorted(f"raw/{name}" for name in names)
    assert Store(keys, page).listed() == keys


@pytest.mark.parametrize(("a_folder", "listings"), [(100_000, 3), (2000, 52), (3, 2)])
def test_only_large_folders_are_listed_apart(a_folder, listings):
    keys = sorted(f"raw/train/{number // a_folder}/{number}.jpg" for number in range(100_000))
    store = Store(keys, 100)
    assert store.listed() == keys
    assert (len({asked["Prefix"] for asked in store.requests}), len(store.requests) < 1010) == (listings, True)


def test_minio_gives_all_of_folders_whose_names_begin_alike(minio):
    bucket = minio.bucket().removeprefix("s3://")
    keys = sorted(f"raw/{folder}/{number}.jpg" for folder in ("dog", "dog-2", "dog.a/b") for number in range(100))
    minio.fs.pipe({f"{bucket}/{key}": b"x" for key in keys})
    listed = list_keys("raw/", lambda asked: minio.fs.call_s3("list_objects_v2", Bucket=bucket, MaxKeys=10, **asked))
    assert sorted(entry["Key"] for entry in listed) == keys
