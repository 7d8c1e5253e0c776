"""Opens a stored dataset: one of dsio's through a version, and any other through Hugging Face's files."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from dsio.errors import DatasetError, MissingFileError
from dsio.formats import format_of, shard_format
from dsio.media.transcode.settings import LANCZOS
from dsio.schema import columnar, foreign, schema
from dsio.schema.merge import merge_columns
from dsio.schema.types import Columns
from dsio.storage import Folder
from dsio.storage.checksums import checksum, digest
from dsio.storage.parallel import in_threads
from dsio.table import files, hf_files, versions
from dsio.table.maintenance import history
from dsio.table.records import Fragment, StoredFile
from dsio.table.scans.rows import Rows
from dsio.table.scans.scan import StoredShards, rows_of
from dsio.table.scans.shard_opener import reading
from dsio.table.snapshot import Snapshot


@dataclass(frozen=True)
class DatasetInfo:
    """Contains the descriptive fields that Hugging Face stores beside a dataset's rows."""

    description: str = ""
    citation: str = ""
    homepage: str = ""
    license: str = ""


def kept_info(info: Mapping[str, Any]) -> dict[str, Any]:
    """Keep only the non-empty description, citation, homepage and license of a dataset_info.json."""
    return {key: info[key] for key in vars(DatasetInfo()) if info.get(key)}


@dataclass(frozen=True)
class Split:
    """Contains a lazy selection of rows, with the folder, version and fingerprint of their dataset."""

    rows: Rows
    fingerprint: str | None = None  # None if nothing identifies the content
    info: dict[str, Any] = field(default_factory=dict)
    folder: Folder | None = None  # the base of relative media paths
    version: int | None = None  # the version of the dsio dataset in `folder`
    bases: list["Split"] = field(default_factory=list)  # the splits that it was combined from
    name: str = ""  # the split's name in `folder`
    source_metadata: list[dict[str, Any]] = field(default_factory=list)  # read it with `source_metadata.of_splits`
    jpeg_filter: str = LANCZOS  # the filter with which its dataset shrinks JPEGs
    is_chosen_version: bool = False  # whether the user named `version`, and did not just open the newest

    def stored(self) -> list["Split"]:
        """Return the splits that were combined into this one, or this split alone if it is not a combination."""
        return self.bases or [self]

    def with_folders(self, change: Callable[[Folder], Folder]) -> "Split":
        """Return the same rows with `change` applied to their shards' folders."""
        return replace(self, rows=replace(self.rows, shards=self.rows.shards.with_folders(change)))

    @property
    def stamp(self) -> str | None:
        """Identifies exactly these rows and columns. It is None if the content has no fingerprint."""
        positions = self.rows.positions
        chosen = repr(positions) if isinstance(positions, range) else checksum(np.ascontiguousarray(positions))
        return self.fingerprint and digest([self.fingerprint, str(self.folder), self.rows.names, chosen])


@dataclass(frozen=True)
class OpenedDataset:
    """Contains the splits of a stored dataset. A dataset that Hugging Face saved has no snapshot."""

    splits: dict[str, Split]
    is_dict: bool
    snapshot: Snapshot | None


def open_dataset(folder: Folder, version: int | str | None = None) -> OpenedDataset:
    """Open a version, by default the newest. For a dsio dataset, this reads no manifest and no shard."""
    if snapshot := versions.newest(folder) if version is None else history.find(folder, version):
        return _open_snapshot(snapshot, is_chosen=version is not None)
    if state := _read_json(folder, hf_files.STATE):
        return OpenedDataset({str(state.get("_split") or "train"): _open_hf_split(folder, "")}, False, None)
    if listed := _read_json(folder, hf_files.SPLITS):
        names = [files.check_inside(folder, hf_files.SPLITS, name) for name in listed.get("splits", [])]
        return OpenedDataset({name: _open_hf_split(folder, f"{name}/") for name in names}, True, None)
    raise versions.no_dataset(folder)


def _open_snapshot(snapshot: Snapshot, is_chosen: bool) -> OpenedDataset:
    folder, metadata = snapshot.folder, snapshot.version.metadata
    features = schema.loads(metadata.features)
    splits = {
        name: Split(
            rows=Rows.all(StoredShards(folder, split.manifests, features, metadata.format)),
            fingerprint=split.fingerprint,
            info=metadata.info,
            folder=folder,
            version=snapshot.number,
            name=name,
            source_metadata=metadata.source_metadata,
            jpeg_filter=metadata.jpeg_filter,
            is_chosen_version=is_chosen,
        )
        for name, split in snapshot.version.splits.items()
    }
    return OpenedDataset(splits, metadata.is_dict, snapshot)


def _read_json(folder: Folder, name: str) -> dict[str, Any] | None:
    if folder.storage.stat(folder / name) is None:
        return None
    try:
        return dict(json.loads(folder.read(name)))
    except (ValueError, TypeError, MissingFileError) as error:
        raise DatasetError(f"{folder}/{name} is damaged: {error}") from None


def _open_hf_split(folder: Folder, prefix: str) -> Split:
    state = _read_json(folder, prefix + hf_files.STATE)
    if state is None or not isinstance(state.get("_data_files"), list):
        raise DatasetError(f"{folder}/{prefix}{hf_files.STATE} is missing or lists no files")
    info = _read_json(folder, prefix + hf_files.INFO) or {}
    described = None
    if info.get("features") and hf_files.OWN_KEY not in state:
        described = schema.of_existing_data(info["features"])
    rows, stamps = _listed_rows(folder, prefix, state["_data_files"], described)
    if indices_files := state.get("_indices_data_files"):
        mapping = _listed_rows(folder, prefix, indices_files, None)[0].table().column("indices")
        indices = columnar.to_numpy(columnar.one_array(mapping)).astype(np.int64)
        if len(indices) and not 0 <= indices.min() <= indices.max() < len(rows):
            raise DatasetError(f"the indices of {folder}/{prefix} name rows that it does not have")
        rows = rows.select(indices)
    return Split(rows, digest([state, stamps]), kept_info(info), folder, name=prefix.removesuffix("/"))


def _listed_rows(folder: Folder, prefix: str, listed: list[Any], described: Columns | None) -> tuple[Rows, list[str]]:
    """Return the rows of the listed files, and each file's ETag or modification time.

    Hugging Face records no row counts, so the headers of each file are read.
    """

    def read_headers(item: Any) -> tuple[Fragment, pa.Schema, str]:
        given = item.get("filename") if isinstance(item, dict) else item
        name = prefix + files.check_inside(folder, hf_files.STATE, given)
        found = folder.storage.stat(folder / name)
        if found is None:
            raise files.missing_file_error(folder, name)
        with reading(folder, name):
            reader = shard_format(format_of(name)).reader(folder.storage, found, None, None)
        return Fragment(StoredFile(name, found.size, ""), sum(reader.index.rows)), reader.schema, found.stamp

    fragments: list[Fragment] = []
    stamps, features = [], described or {}
    for fragment, arrow, stamp in in_threads(read_headers, listed):
        found = foreign.features_of(arrow, described)
        features = merge_columns([features, found]) if fragments else found  # An append may have added labels.
        fragments.append(fragment)
        stamps.append(stamp)
    rows = rows_of(folder, fragments, features)
    if any("skip" in item or "take" in item for item in listed):
        selected = []
        firsts = accumulate((fragment.rows for fragment in fragments), initial=0)
        for item, first, fragment in zip(listed, firsts, fragments, strict=False):
            kept = np.arange(first, first + fragment.rows)[item.get("skip") or 0 :]
            selected.append(kept if item.get("take") in (None, -1) else kept[: item["take"]])
        rows = replace(rows, positions=np.concatenate(selected))
    return rows, stamps
