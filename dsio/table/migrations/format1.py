"""Reads a dataset of format 1 as if it were format 2. The first commit on it lists the same shards in new records."""

import re
from dataclasses import dataclass, field
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from dsio.storage import Folder
from dsio.storage.checksums import digest
from dsio.table.files import read_record
from dsio.table.inputs import erased_url
from dsio.table.records import (
    ANY_NAME,
    Counts,
    Fragment,
    IngestRecord,
    Input,
    InputsRef,
    ManifestRef,
    Operation,
    StoredFile,
    StoredSplit,
    TableMetadata,
    UnitRecord,
    Version,
)
from dsio.table.snapshot import Snapshot

_GENERATED = re.compile(r"(?P<split>[\w.]+):(?P<function>[0-9a-f]{16})/(?P<shard>[0-9a-f]{16})")
_FUNCTION = "the function "


class _Shard(StoredFile, frozen=True, gc=False):
    rows: int


class _Counts(Counts, gc=False):
    referenced: int = 0
    copied: int = 0

    def of_samples(self) -> Counts:
        return Counts(self.read, self.written, self.filtered, self.rejected, self.ignored)


class _Entry(Struct, frozen=True, gc=False):
    unit: str
    receipt: StoredFile
    split: str
    shards: list[_Shard]
    counts: _Counts

    @property
    def rejected(self) -> StoredFile | None:
        return self.receipt if self.counts.rejected else None


class _Part(Struct, frozen=True):
    job: str
    sources: list[str]
    inputs: StoredFile
    counts: _Counts
    entries: list[_Entry]


class _Contents(Struct, frozen=True):
    format: str
    features: str
    splits: list[str]
    is_dict: bool
    info: dict[str, Any]
    parts: list[_Part]
    placeholders: dict[str, _Shard]


class _Commit(Struct, frozen=True):
    dsio_version: str
    number: int
    id: str
    created: str
    contents: _Contents
    superseded: list[str]
    kept_old: list[str]


class _Detail(Struct, frozen=True):
    batch_rows: list[int]
    batch_offsets: list[int]


class _Receipt(Struct, frozen=True):
    shards: list[_Shard]
    details: list[_Detail]
    grouped: bool


def with_receipt(folder: Folder, fragment: Fragment) -> Fragment:
    """Fill in a format 1 fragment's batch index and grouping from its receipt file. Others are unchanged."""
    if fragment.receipt is None:
        return fragment
    receipt = read_record(folder, fragment.receipt, _Receipt)
    detail = receipt.details[[shard.checksum for shard in receipt.shards].index(fragment.shard.checksum)]
    return msgspec.structs.replace(
        fragment, batch_rows=detail.batch_rows, batch_offsets=detail.batch_offsets, grouped=receipt.grouped
    )


def without_channels(described: Any) -> Any:
    """Remove the audio channel settings from Hugging Face's features JSON, since format 1 did not write them."""
    if isinstance(described, list):
        return list(map(without_channels, described))
    if not isinstance(described, dict):
        return described
    return {
        key: without_channels(value)
        for key, value in described.items()
        if not (key in ("mono", "num_channels") and isinstance(value, int))  # This spares a column so named.
    }


def _path_count(count: int, shards: int, index: int) -> int:
    """Divide a unit's count of media paths among its shards. Any shard may contain some, so each gets at least 1."""
    if not count:
        return 0
    return max(1, count - shards + 1) if index == 0 else 1


def _fragments(entry: _Entry) -> list[Fragment]:
    return [
        Fragment(
            shard=StoredFile(shard.name, shard.size, shard.checksum),
            rows=shard.rows,
            unit=entry.unit,
            referenced=_path_count(entry.counts.referenced, len(entry.shards), index),
            copied=_path_count(entry.counts.copied, len(entry.shards), index),
            receipt=entry.receipt,
        )
        for index, shard in enumerate(entry.shards)
    ]


def _split(contents: _Contents, name: str) -> StoredSplit:
    entries = (entry for part in contents.parts for entry in part.entries if entry.split == name)
    fragments = [fragment for entry in entries for fragment in _fragments(entry)]
    if not fragments:
        empty = contents.placeholders[name]
        fragments = [Fragment(StoredFile(empty.name, empty.size, empty.checksum), 0)]
    fingerprint = digest([contents.features, [fragment.shard.checksum for fragment in fragments]])
    return StoredSplit([ManifestRef.of(fragments, None)], fingerprint)


def _inputs_ref(part: _Part) -> InputsRef:
    counts = Counts.total(counts.of_samples() for counts in (part.counts, *(entry.counts for entry in part.entries)))
    return InputsRef(part.inputs, len(part.entries), counts, ANY_NAME)


def _with_function_names(inputs: list[Input], sources: list[str]) -> list[Input]:
    """Rename generator inputs after their function. The code digest that named them becomes the stamp."""
    names = [source.removeprefix(_FUNCTION) for source in sources if source.startswith(_FUNCTION)]
    if not names:
        return inputs
    name_of: dict[str, str] = {}
    renamed = []
    for found in inputs:
        if match := _GENERATED.fullmatch(found.url):
            name = name_of.setdefault(match["function"], names[min(len(name_of), len(names) - 1)])
            found = Input(f"{match['split']}:{name}/{match['shard']}", stamp=match["function"])
        renamed.append(found)
    return renamed


@dataclass(frozen=True)
class Format1Snapshot(Snapshot):
    """Presents each part of a format 1 commit as an ingest record, and each shard as a fragment."""

    format_version: ClassVar[int] = 1

    commit: _Commit = field(kw_only=True)

    def read_inputs(self, ref: InputsRef) -> list[IngestRecord]:
        parts = self.commit.contents.parts
        position = [part.inputs for part in parts].index(ref.file)
        part = parts[position]
        ingest = IngestRecord(
            job=part.job,
            sources=part.sources,
            inputs=_with_function_names(read_record(self.folder, part.inputs, list[Input]), part.sources),
            units=[
                UnitRecord(entry.unit, entry.split, entry.counts.of_samples(), rejected=entry.rejected)
                for entry in part.entries
            ],
            schemas=[self.version.metadata.features],
            planned=part.counts.of_samples(),
            first_shard=sum(len(earlier.entries) for earlier in parts[:position]),
        )
        return [ingest]

    def sources(self) -> list[str]:
        return list(dict.fromkeys(source for part in self.commit.contents.parts for source in part.sources))

    def rejected_files(self) -> list[StoredFile]:
        return [entry.rejected for part in self.commit.contents.parts for entry in part.entries if entry.rejected]

    def records(self) -> list[StoredFile]:
        return super().records() + [entry.receipt for part in self.commit.contents.parts for entry in part.entries]

    def superseded(self) -> list[str]:
        return self.commit.superseded + self.commit.kept_old

    def left_for_readers(self) -> list[str]:
        return self.commit.kept_old


def redacted_commit(data: bytes, sources: set[str]) -> bytes | None:
    """Hash the source names in a format 1 commit whose hashes are in `sources`. Return None if none changes."""
    commit, is_changed = msgspec.json.decode(data), False
    for part in commit["contents"]["parts"]:
        named = [erased_url(source) if erased_url(source) in sources else source for source in part["sources"]]
        is_changed |= named != part["sources"]
        part["sources"] = named
    return msgspec.json.encode(commit) if is_changed else None


def decode(folder: Folder, data: bytes) -> Snapshot:
    """Parse a format 1 commit file into a snapshot with the current record types."""
    commit = msgspec.json.decode(data, type=_Commit)
    contents = commit.contents
    version = Version(
        number=commit.number,
        id=commit.id,
        created=commit.created,
        dsio_version=commit.dsio_version,
        operation=Operation("append" if len(contents.parts) > 1 else "convert"),
        metadata=TableMetadata(contents.format, contents.features, contents.is_dict, contents.info),
        splits={name: _split(contents, name) for name in contents.splits},
        inputs=[_inputs_ref(part) for part in contents.parts],
        next_shard=sum(len(part.entries) for part in contents.parts),
        whole_since=commit.number,
        sole_job=contents.parts[0].job if len(contents.parts) == 1 else "",
    )
    return Format1Snapshot(folder, version, commit=commit)
