"""Reads NVIDIA NeMo manifests: JSON Lines files that name audio, which is stored as loose files or in tars."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from dsio import plugins
from dsio.plugins import Audio, Batch, Manifest, Plan, PlanRequest, Source, SourceFile, Value, Video, urls

_PATH_KEYS = ("audio_filepath", "audio_filename")
_TARRED = re.compile(r"tarred_audio_manifest(?:_version_(\d+))?\.jsonl?$")
_TAR_OF_MEMBER = re.compile(r"(.*)/([^/]*?(\d+)\.tar)/[^/]+$")
_SHARDED = "sharded_manifests/"
_MAX_OPENED = 50


@dataclass(frozen=True)
class _Manifest(Manifest):
    tars: dict[int, str] = field(default_factory=dict)  # the name of each tar, by its `shard_id`

    def prepare(self, batch: Batch) -> Batch:
        """Point each row of a tarred set at its tar member. NAME-sub1.wav stands for a later segment of NAME.wav."""
        key = next((key for key in _PATH_KEYS if batch.features.get(key) == Value("string")), None)
        if not (self.tars and key and "shard_id" in batch.columns):
            return batch
        stems = pc.replace_substring_regex(batch.columns[key], r"(-sub\d+)?\.\w+$", "")
        tars = pa.array([self.tars.get(number, ".") for number in batch.columns["shard_id"].to_pylist()], pa.string())
        return batch.with_column(key, pc.binary_join_element_wise(tars, stems, "/"))

    def finish(self, batch: Batch) -> Batch:
        """Turn rows with an offset into segments. Without an offset, `duration` is that of the whole file."""
        offsets, durations = batch.columns.get("offset"), batch.columns.get("duration")
        has_media = isinstance(batch.features.get("audio"), Audio | Video)
        if offsets is None or offsets.null_count == len(offsets) or not has_media:
            return batch
        if durations is not None and durations.null_count < len(durations):
            durations = pc.if_else(offsets.is_valid(), durations, None)
        return batch.with_segments("audio", offsets, durations)


def _is_named_like_a_manifest(table: SourceFile) -> bool:
    return "manifest" in table.name.lower() or bool(plugins.split_of_path(urls.base_name(table.name)))


def _find_manifests(request: PlanRequest) -> list[SourceFile]:
    """Return the manifests. For a tarred set, skip old versions and the per-tar manifests, which repeat its rows."""
    tables = request.without_media.where(lambda file: plugins.table_format(file.name) == "json")
    versions = {table: int(match[1] or -1) for table in tables if (match := _TARRED.search(table.name))}
    newest = {urls.parent(table.url): table for table in sorted(versions, key=versions.__getitem__)}
    if newest:
        return sorted(newest.values(), key=lambda file: file.url)
    candidates = tables if len(tables) <= _MAX_OPENED else filter(_is_named_like_a_manifest, tables)
    found: list[SourceFile] = []
    for number, table in enumerate(candidates):
        if number >= _MAX_OPENED and not found:
            break
        if plugins.first_row(request.reading, table).keys() & _PATH_KEYS:
            found.append(table)
    return found


def _tables(request: PlanRequest) -> list[tuple[str, SourceFile]]:
    return plugins.given_tables(request) or [("", table) for table in _find_manifests(request)]


def _subset(table: SourceFile) -> tuple[str, ...]:
    """Return the words that distinguish a manifest within its split, such as `clean` in `dev_clean.json`."""
    words = re.findall(r"[^\W_]+", urls.base_name(table.name).lower().rpartition(".json")[0])
    return tuple(
        word for word in words if not (word.isdecimal() or plugins.split_of_path(word) or word.startswith("manifest"))
    )


def _splits(tables: list[tuple[str, SourceFile]], merges_subsets: bool) -> list[str]:
    """Return each manifest's split.

    Manifests whose names give no split may list the same recordings, so each becomes a split of its own. Several
    evaluation sets also stay separate, as `validation.clean` and `validation.other`.
    """
    named = [split or plugins.split_of_path(table.name) for split, table in tables]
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
    """Reads NeMo manifests. A row with an `offset` is a segment of its audio file."""

    title = "NeMo manifests"
    opens_archives = True
    uses = ("encoding", "metadata", "media_root")
    tar_member_pattern = r"\w*manifest\w*\.json"
    path_columns = ("audio_filepath",)

    def recognises(self, request: PlanRequest) -> bool:
        if request.reading.options.file_column or any(map(plugins.is_metadata, request.without_media)):
            return False
        return any(plugins.first_row(request.reading, table).keys() & _PATH_KEYS for _, table in _tables(request)[:1])

    def indexes_tars(self, request: PlanRequest) -> bool:
        """Return whether this is a tarred NeMo dataset, whose manifest gives each row's tar as `shard_id`."""
        named = (file for file in request.reachable_files if "manifest" in file.name)
        tables = [file for file in named if plugins.table_format(file.name) == "json"]
        rows = (plugins.first_row(request.reading, table) for table in tables[:3])
        return any("shard_id" in row and row.keys() & _PATH_KEYS for row in rows)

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
                    needs=("offset", "duration", "shard_id"),
                    skip_column="_skipme",
                    has_segments="offset" in plugins.first_row(request.reading, table),
                    tars=tars.get(root, {}),
                )
            )
        known = [
            file
            for file in request.files
            if _SHARDED in file.name or _TARRED.search(file.name) or file.name.endswith(".yaml")
        ]
        return plugins.plan_manifests(request, manifests, known)
