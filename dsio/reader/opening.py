"""Opening a stored dataset: dsio's by its newest commit, and anything else by Hugging Face's files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from dsio.errors import DatasetError, MissingFileError
from dsio.features import columnar, foreign, schema
from dsio.features.merge import merge_columns
from dsio.features.types import Columns
from dsio.reader.rows import Rows
from dsio.reader.stored import ShardRef, StoredShards, open_shard
from dsio.storage import Folder, urls
from dsio.storage.parallel import in_threads
from dsio.store import commits, hf_files
from dsio.store.records import Commit, checksum, digest


@dataclass(frozen=True)
class DatasetInfo:
    description: str = ""
    citation: str = ""
    homepage: str = ""
    license: str = ""


def kept_info(info: Mapping[str, Any]) -> dict[str, Any]:
    return {key: info[key] for key in vars(DatasetInfo()) if info.get(key)}


@dataclass(frozen=True)
class Split:
    rows: Rows
    fingerprint: str | None = None  # None where nothing names the content
    info: dict[str, Any] = field(default_factory=dict)
    folder: Folder | None = None  # where relative media paths lie

    @property
    def stamp(self) -> str | None:
        """Names exactly these rows and columns."""
        positions = self.rows.positions
        chosen = repr(positions) if isinstance(positions, range) else checksum(np.ascontiguousarray(positions))
        return self.fingerprint and digest([self.fingerprint, str(self.folder), self.rows.names, chosen])


@dataclass(frozen=True)
class Opened:
    splits: dict[str, Split]
    is_dict: bool
    commit: Commit | None


def open_dataset(folder: Folder) -> Opened:
    if commit := commits.latest(folder):
        return open_commit(folder, commit)
    if state := _read_json(folder, hf_files.STATE):
        return Opened({str(state.get("_split") or "train"): _open_hf_split(folder, "")}, False, None)
    if listed := _read_json(folder, hf_files.SPLITS):
        names = [_inside(folder, hf_files.SPLITS, name) for name in listed.get("splits", [])]
        return Opened({name: _open_hf_split(folder, f"{name}/") for name in names}, True, None)
    raise commits.no_dataset(folder)


def open_commit(folder: Folder, commit: Commit) -> Opened:
    contents, splits = commit.contents, {}
    features = schema.loads(contents.features)
    for split in contents.splits:
        refs = [
            ShardRef(_inside(folder, "the commit", shard.name), shard.rows, shard.size, entry.receipt)
            for entry in contents.entries(split)
            for shard in entry.shards
        ]
        splits[split] = Split(
            Rows.all(StoredShards(folder, refs, features)), contents.fingerprint(split), contents.info, folder
        )
    return Opened(splits, contents.is_dict, commit)


def _read_json(folder: Folder, name: str) -> dict[str, Any] | None:
    if folder.storage.stat(folder / name) is None:
        return None
    try:
        return dict(json.loads(folder.read(name)))
    except (ValueError, TypeError, MissingFileError) as error:
        raise DatasetError(f"{folder}/{name} is damaged: {error}") from None


def _inside(folder: Folder, where: str, name: Any) -> str:
    if (
        not isinstance(name, str)
        or name.startswith("/")
        or not urls.is_local(name)
        or ".." in name.replace("\\", "/").split("/")
    ):
        raise DatasetError(f"{where} of {folder} names {name!r}, which lies outside the dataset's folder")
    return name


def _open_hf_split(folder: Folder, prefix: str) -> Split:
    state = _read_json(folder, prefix + hf_files.STATE)
    if state is None or not isinstance(state.get("_data_files"), list):
        raise DatasetError(f"{folder}/{prefix}{hf_files.STATE} is missing or lists no files")
    info = _read_json(folder, prefix + hf_files.INFO) or {}
    described = None
    if info.get("features") and hf_files.OWN_KEY not in state:
        described = {name: schema.from_json(feature) for name, feature in info["features"].items()}
    rows, stamps = _listed_rows(folder, prefix, state["_data_files"], described)
    if indices_files := state.get("_indices_data_files"):
        mapping = _listed_rows(folder, prefix, indices_files, None)[0].table().column("indices")
        indices = columnar.to_numpy(columnar.one_array(mapping)).astype(np.int64)
        if len(indices) and not 0 <= indices.min() <= indices.max() < len(rows):
            raise DatasetError(f"the indices of {folder}/{prefix} name rows that it does not have")
        rows = rows.select(indices)
    return Split(rows, digest([state, stamps]), kept_info(info), folder)


def _listed_rows(folder: Folder, prefix: str, listed: list[Any], described: Columns | None) -> tuple[Rows, list[str]]:
    """Hugging Face records no row counts, so each shard's headers are read."""

    def survey(item: Any) -> tuple[ShardRef, pa.Schema, str]:
        name = prefix + _inside(folder, hf_files.STATE, item.get("filename") if isinstance(item, dict) else item)
        file = open_shard(folder, name)
        found = folder.storage.stat(folder / name)
        assert found
        return ShardRef(name, file.starts[-1], found.size), file.schema(), found.stamp

    refs: list[ShardRef] = []
    stamps, features = [], described or {}
    for ref, arrow, stamp in in_threads(survey, listed):
        found = foreign.features_of(arrow, described)
        features = merge_columns([features, found]) if refs else found  # an append may have added labels
        refs.append(ref)
        stamps.append(stamp)
    rows = Rows.all(StoredShards(folder, refs, features))
    if any("skip" in item or "take" in item for item in listed):
        spans = []
        for item, first, ref in zip(listed, rows.shards.starts, refs, strict=False):
            kept = np.arange(first, first + ref.rows)[item.get("skip") or 0 :]
            spans.append(kept if item.get("take") in (None, -1) else kept[: item["take"]])
        rows = replace(rows, positions=np.concatenate(spans))
    return rows, stamps
