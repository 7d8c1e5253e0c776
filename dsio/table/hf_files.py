"""Derives the files that Hugging Face reads from the newest version. They can be regenerated at any time."""

import functools
import glob
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dsio.errors import DatasetError
from dsio.formats import SHARD_FORMATS, shard_format
from dsio.schema import schema
from dsio.schema.hf import hf_json, hf_yaml
from dsio.schema.types import Columns
from dsio.storage.checksums import digest
from dsio.table import layout, versions
from dsio.table.migrations import format1
from dsio.table.records import StoredSplit, Version
from dsio.table.snapshot import Snapshot

STATE, INFO, SPLITS, CARD = "state.json", "dataset_info.json", "dataset_dict.json", "README.md"
OWN_KEY = "_dsio_format"
_MANIFESTS_KEY = "_dsio_manifests"
_CARD_KEYS = ("configs", "dataset_info")

Appended = dict[str, tuple[StoredSplit, list[str]]]  # each split as it was before, and the shards added to it
_Read = Callable[[str], bytes | None]
_Adjust = Callable[[Any], Any]  # changes Hugging Face's description of the features


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode()


def _features(version: Version) -> Columns:
    metadata = version.metadata
    features = schema.loads(metadata.features)
    in_shards = {name: feature for name, feature in features.items() if name not in metadata.sidecar_columns}
    return shard_format(metadata.format).stored_features(in_shards)


def _prefix(version: Version, split: str) -> str:
    return layout.shard_folder(split, version.metadata.format, version.metadata.is_dict)


def _manifests_digest(split: StoredSplit) -> str:
    return digest([manifest.file for manifest in split.manifests])


def _shard_names(snapshot: Snapshot, split: str, appended: Appended | None, read: _Read) -> list[str]:
    """List a split's shards. After an append, extend the list in state.json to avoid reading the manifests."""
    if appended and split in appended:
        before, added = appended[split]
        prefix = _prefix(snapshot.version, split)
        with suppress(ValueError, TypeError, KeyError):
            state = json.loads(read(prefix + STATE) or b"")
            names = [prefix + item["filename"] for item in state["_data_files"]]
            if state[_MANIFESTS_KEY] == _manifests_digest(before) and len(names) == before.shards:
                return names + added
    return [fragment.shard.name for fragment in snapshot.fragments(split)]


def _split_files(snapshot: Snapshot, name: str, shards: list[str], adjust: _Adjust) -> dict[str, bytes]:
    version = snapshot.version
    split, prefix = version.splits[name], _prefix(version, name)
    sizes = {"name": name, "num_bytes": split.bytes, "num_examples": split.rows}
    info = dict.fromkeys(("citation", "description", "homepage", "license"), "") | version.metadata.info
    state: dict[str, Any] = {
        "_data_files": [{"filename": shard.removeprefix(prefix)} for shard in shards],
        "_fingerprint": split.fingerprint,
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": name,
        OWN_KEY: version.metadata.format,
    }
    if snapshot.format_version > 1:
        state[_MANIFESTS_KEY] = _manifests_digest(split)
    return {
        prefix + INFO: _json(info | {"features": adjust(hf_json(_features(version))), "splits": {name: sizes}}),
        prefix + STATE: _json(state),
    }


def _card(version: Version, shards: dict[str, list[str]], present: bytes | None, adjust: _Adjust) -> bytes | None:
    """Update dsio's front matter in the `present` README.md, keeping user edits. None means no README.md."""
    new_text = shard_format(version.metadata.format).dataset_card or ""
    if present is None and not new_text:
        return None
    import yaml

    text = new_text if present is None else present.decode(errors="surrogateescape")
    front: Any = {}
    if text.startswith("---\n") and "\n---\n" in text:
        head, rest = text[4:].split("\n---\n", 1)
        with suppress(yaml.YAMLError):
            if isinstance(parsed := yaml.load(head, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), dict):
                front, text = parsed, rest
    if new_text:
        files = [
            {"split": name, "path": [glob.escape(shard) for shard in shards[name]]}
            for name, split in version.splits.items()
            if split.rows  # An empty split would keep Hugging Face from loading any split.
        ]
        features = adjust(hf_yaml(_features(version)))
        ours = {"configs": [{"config_name": "default", "data_files": files}], "dataset_info": {"features": features}}
        if front | ours == front:
            return present
        front |= ours
    elif "/data-0" in str(front.get("configs")):
        front = {key: value for key, value in front.items() if key not in _CARD_KEYS}
    else:
        return present
    if not front:
        is_unedited = any(text == shard_format(name).dataset_card for name in SHARD_FORMATS)
        return None if is_unedited else text.encode(errors="surrogateescape")
    head = yaml.dump(front, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper), sort_keys=False, width=2**30)
    return f"---\n{head}---\n{text}".encode(errors="surrogateescape")


def stale(snapshot: Snapshot, appended: Appended | None = None) -> dict[str, bytes | None]:
    """Map each outdated Hugging Face file, such as state.json, to its new content, or to None to delete it."""
    version, read = snapshot.version, functools.cache(snapshot.folder.read_if_present)
    shards = {split: _shard_names(snapshot, split, appended, read) for split in version.splits}

    def derived(adjust: _Adjust) -> dict[str, bytes | None]:
        files: dict[str, bytes | None] = {}
        for split in version.splits:
            files |= _split_files(snapshot, split, shards[split], adjust)
        files[SPLITS] = _json({"splits": list(version.splits)}) if version.metadata.is_dict else None
        files[CARD] = _card(version, shards, read(CARD), adjust)
        return files

    wanted = derived(lambda described: described)
    if snapshot.format_version == 1:  # A file that is still as format 1 wrote it is also right.
        wanted |= {name: data for name, data in derived(format1.without_channels).items() if read(name) == data}
    for name in snapshot.folder.files(depth=2) if appended is None else ():  # A split may have been removed or moved.
        is_old_state = name.rpartition("/")[2] == STATE and name not in wanted
        if is_old_state and OWN_KEY.encode() in (read(name) or b""):
            wanted |= {name.removesuffix(STATE) + INFO: None, name: None}
    return {name: data for name, data in wanted.items() if read(name) != data}


def publish(snapshot: Snapshot, appended: Appended | None = None) -> None:
    """Write the outdated Hugging Face files, and repeat for the newest version if a commit came meanwhile."""
    folder = snapshot.folder
    while True:
        try:
            changes = stale(snapshot, appended)
        except DatasetError:
            if versions.is_newest(snapshot):
                raise
            changes = {}  # A later commit has removed this version's manifests.
        for name, data in changes.items():
            if data is None:
                folder.delete_all([name])
            else:
                folder.write(name, data)
        if versions.is_newest(snapshot):
            return
        snapshot, appended = versions.require_newest(folder), None
