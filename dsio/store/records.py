"""What dsio stores about a dataset. docs/format.md describes it; changing it needs a new FORMAT_VERSION."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import xxhash
from msgspec import Struct

FORMAT_VERSION = 1


def checksum(data: Any) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest(value: Any) -> str:
    """A short name for any JSON-like value."""
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(value))


class StoredFile(Struct, frozen=True, gc=False):
    name: str
    size: int
    checksum: str


class Shard(StoredFile, frozen=True, gc=False):
    rows: int


class Counts(Struct, omit_defaults=True, gc=False):
    read: int = 0
    written: int = 0
    filtered: int = 0
    rejected: int = 0
    ignored: int = 0
    referenced: int = 0  # values that are paths outside the dataset
    copied: int = 0  # values that are paths into media/

    @classmethod
    def total(cls, parts: Iterable["Counts"]) -> "Counts":
        return cls(*map(sum, zip(*map(msgspec.structs.astuple, parts), strict=True)))


class Rejection(Struct, frozen=True):
    source: str
    key: str
    cause: str  # a few words, the same for every sample that fails this way
    reason: str

    def __str__(self) -> str:
        place = self.source if self.source.endswith(f"/{self.key}") else f"{self.source}, {self.key}"
        return f"{place}: {self.reason.replace(f'{self.source} ', 'it ')}"


class ShardDetail(Struct, frozen=True):
    features: str
    batch_rows: list[int]
    batch_offsets: list[int]  # Arrow only: where each batch starts, and where the last ends


class Receipt(Struct, frozen=True):
    """Written by a unit after its shards. That it exists is what makes the unit done."""

    split: str
    shards: list[Shard]
    details: list[ShardDetail]
    media: list[StoredFile]
    counts: Counts
    rejections: list[Rejection]
    warnings: dict[str, str]  # by topic
    features: str  # what the unit's own data needs, before any reconciling
    unseen: dict[str, str]  # columns that the options name and this unit never met, each with a hint
    grouped: bool


class Entry(Struct, frozen=True):
    """A unit's line in a commit."""

    unit: str
    receipt: StoredFile
    split: str
    shards: list[Shard]
    counts: Counts


class Part(Struct, frozen=True):
    """What one job put into the dataset. An append adds a part."""

    job: str
    sources: list[str]
    inputs: StoredFile
    counts: Counts  # of what planning settled without any unit
    entries: list[Entry]


class Contents(Struct, frozen=True):
    format: str
    features: str
    splits: list[str]
    is_dict: bool
    info: dict[str, Any]
    parts: list[Part]
    placeholders: dict[str, Shard]  # for each split without rows, a shard with only a schema

    def entries(self, split: str | None = None) -> Iterator[Entry]:
        return (entry for part in self.parts for entry in part.entries if split in (None, entry.split))

    def shards(self, split: str) -> list[Shard]:
        return [shard for entry in self.entries(split) for shard in entry.shards] or [self.placeholders[split]]

    def counts(self) -> Counts:
        return Counts.total([*(part.counts for part in self.parts), *(entry.counts for entry in self.entries())])

    def fingerprint(self, split: str) -> str:
        return digest([self.features, [shard.checksum for shard in self.shards(split)]])


class Commit(Struct, frozen=True):
    format_version: int
    dsio_version: str
    number: int
    id: str
    created: str
    contents: Contents
    superseded: list[str]  # files that are being deleted, and that no later commit may use
    kept_old: list[str]  # the same, but left for running readers until `gc`
