"""NVIDIA NeMo's manifests: JSON Lines that name audio, which is loose or in tars."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.features.decode import UNDECODED, RowDecoder
from dsio.features.types import STRING, Audio, Video
from dsio.sources.batch import Batch
from dsio.sources.files import SourceFile
from dsio.sources.folder.described import MetadataUnit
from dsio.sources.folder.manifest import Manifest
from dsio.sources.folder.survey import plan_manifests
from dsio.sources.given import given_tables
from dsio.sources.interface import Plan, PlanRequest, ReadContext, Source
from dsio.sources.splits import split_of_tar
from dsio.sources.table.formats import first_row, is_metadata, table_format
from dsio.storage import urls

_PATH_KEYS = ("audio_filepath", "audio_filename")
_TARRED = re.compile(r"tarred_audio_manifest(?:_version_(\d+))?\.jsonl?$")
_TAR_OF_MEMBER = re.compile(r"(.*)/([^/]*?(\d+)\.tar)/[^/]+$")
_SHARDED = "sharded_manifests/"
_SKIP = "_skipme"
_MOST_TABLES_OPENED = 50


@dataclass(frozen=True)
class _Manifest(Manifest):
    tars: dict[int, str] = field(default_factory=dict)  # the name of each, by its `shard_id`

    def prepare(self, batch: Batch) -> Batch:
        """In a tarred set, a row names a member by its stem. NAME-sub1.wav is a later stretch of NAME.wav."""
        key = next((key for key in _PATH_KEYS if batch.features.get(key) == STRING), None)
        if not (self.tars and key and "shard_id" in batch.columns):
            return batch
        stems = pc.replace_substring_regex(batch.columns[key], r"(-sub\d+)?\.\w+$", "")
        tars = pa.array([self.tars.get(number, ".") for number in batch.columns["shard_id"].to_pylist()], pa.string())
        return batch.with_column(key, pc.binary_join_element_wise(tars, stems, "/"))

    def finish(self, batch: Batch) -> Batch:
        """Without an offset, `duration` is that of the whole file."""
        offsets, durations = batch.columns.get("offset"), batch.columns.get("duration")
        if (
            offsets is None
            or offsets.null_count == len(offsets)
            or not isinstance(batch.features.get("audio"), Audio | Video)
        ):
            return batch
        if durations is not None and durations.null_count < len(durations):
            durations = pc.if_else(offsets.is_valid(), durations, None)
        return batch.with_segments("audio", offsets, durations)


class _Rows(MetadataUnit, frozen=True, gc=False):
    """The rows of manifests without those that NeMo skips, which count as filtered."""

    def read(self, reading: ReadContext) -> Iterator[Batch]:
        for batch in super().read(reading):
            if _SKIP not in batch.columns:
                yield batch
                continue
            # NeMo skips a row for any value that Python takes for true: 1, true, or a text that gives the reason.
            row_at = RowDecoder({_SKIP: batch.features[_SKIP]}, UNDECODED).by_row({_SKIP: batch.columns[_SKIP]})
            is_skipped = np.array([bool(row_at(row)[_SKIP]) for row in range(len(batch))], bool)
            reading.notes.skipped += int(is_skipped.sum())
            yield batch.filter(~is_skipped)


def _found(request: PlanRequest) -> list[SourceFile]:
    """A tarred set has its rows twice, in one manifest and in one for each tar; and old versions of the former."""
    tables = request.without_media.where(lambda file: table_format(file.name) == "json")
    newest: dict[str, SourceFile] = {}
    versions = {table: int(match[1] or -1) for table in tables if (match := _TARRED.search(table.name))}
    for table in sorted(versions, key=versions.__getitem__):
        newest[urls.parent(table.url)] = table
    if newest:
        return sorted(newest.values(), key=lambda file: file.url)
    likely = (table for table in tables if "manifest" in table.name.lower() or split_of_tar(urls.base_name(table.name)))
    candidates = tables if len(tables) <= _MOST_TABLES_OPENED else likely
    found: list[SourceFile] = []
    for number, table in enumerate(candidates):
        if number >= _MOST_TABLES_OPENED and not found:
            break
        if first_row(request.reading, table).keys() & _PATH_KEYS:
            found.append(table)
    return found


def _tables(request: PlanRequest) -> list[tuple[str, SourceFile]]:
    return given_tables(request) or [("", table) for table in _found(request)]


def is_tarred(request: PlanRequest) -> bool:
    """Whether a manifest says which tar holds each of its rows."""
    named = [it for it in request.within_reach if "manifest" in it.name and table_format(it.name) == "json"]
    rows = (first_row(request.reading, table) for table in named[:3])
    return any("shard_id" in row and row.keys() & _PATH_KEYS for row in rows)


def _subset(table: SourceFile) -> tuple[str, ...]:
    """Return the words that tell a manifest from the others of its split, such as `clean` in `dev_clean.json`."""
    words = re.findall(r"[^\W_]+", urls.base_name(table.name).lower().rpartition(".json")[0])
    return tuple(word for word in words if not (word.isdecimal() or split_of_tar(word) or word.startswith("manifest")))


def _splits(tables: list[tuple[str, SourceFile]], merges_subsets: bool) -> list[str]:
    """Return each manifest's split.

    Manifests whose names give no split may list the same recordings, so each is then a split of its own. Several sets
    for testing stay apart too, as `validation.clean` and `validation.other`.
    """
    named = [split or split_of_tar(table.name) for split, table in tables]
    stems = [re.sub(r"\W+", "_", urls.base_name(table.name).partition(".")[0]) for _, table in tables]
    are_parts_of_one = not any(named) and len({re.sub(r"\d+", "", stem) for stem in stems}) == 1
    splits = [split or ("train" if are_parts_of_one else stem) for split, stem in zip(named, stems, strict=True)]
    for split in () if merges_subsets else set(named) - {None, "train"}:
        subsets = {n: _subset(table) for n, (given, table) in enumerate(tables) if named[n] == split and not given}
        if len({re.sub(r"\d+", "", ".".join(words)) for words in subsets.values()}) > 1:
            for number, words in subsets.items():
                splits[number] = ".".join([splits[number], *words])
    return splits


class Nemo(Source):
    """A row with an `offset` is a segment."""

    title = "NeMo manifests"
    opens_archives = True
    uses = ("encoding", "metadata", "media_root")

    def recognises(self, request: PlanRequest) -> bool:
        if request.reading.options.file_column or any(map(is_metadata, request.without_media)):
            return False
        return any(first_row(request.reading, table).keys() & _PATH_KEYS for _, table in _tables(request)[:1])

    def plan(self, request: PlanRequest) -> Plan:
        tables, tars = _tables(request), defaultdict[str, dict[int, str]](dict)
        for file in request.files:
            if file.archive and (match := _TAR_OF_MEMBER.match(file.url)):
                tars[match[1]][int(match[3])] = match[2]
        manifests = []
        for (_, table), split in zip(tables, _splits(tables, merges_subsets=request.is_plain), strict=True):
            root = urls.parent(table.url).removesuffix("/" + _SHARDED[:-1])
            root = next(iter(tars)) if len(tars) == 1 else root
            manifests.append(
                _Manifest(
                    table,
                    split=split,
                    root=root,
                    file_columns=dict.fromkeys(_PATH_KEYS, "audio"),
                    needs=("offset", "duration", "shard_id", _SKIP),
                    has_segments="offset" in first_row(request.reading, table),
                    tars=tars.get(root, {}),
                )
            )
        known = [
            it for it in request.files if _SHARDED in it.name or _TARRED.search(it.name) or it.name.endswith(".yaml")
        ]
        plan = plan_manifests(request, manifests, known)
        plan.units = [_Rows(*msgspec.structs.astuple(unit)) for unit in plan.units]
        return plan
