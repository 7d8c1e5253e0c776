"""The files that Hugging Face reads. They are derived from the newest commit, and can always be derived again."""

import glob
import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from dsio.errors import MissingFileError
from dsio.features import schema
from dsio.features.hf import hf_json, hf_yaml
from dsio.features.types import Columns
from dsio.storage import Folder
from dsio.store import commits, layout
from dsio.store.formats import FORMATS
from dsio.store.records import Commit, Contents

STATE, INFO, SPLITS, CARD = "state.json", "dataset_info.json", "dataset_dict.json", "README.md"
OWN_KEY = "_dsio_format"
_CARD_TEXT = "\nA Parquet dataset made by dsio. Open it with `dsio.load_from_disk` or `datasets.load_dataset`.\n"
_CARD_KEYS = ("configs", "dataset_info")


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode()


def _read(folder: Folder, name: str) -> bytes | None:
    with suppress(MissingFileError):
        return folder.read(name)
    return None


def _features(contents: Contents) -> Columns:
    return FORMATS[contents.format].stored(schema.loads(contents.features))


def _split_files(contents: Contents, split: str) -> dict[str, bytes]:
    prefix = layout.shard_folder(split, contents.format, contents.is_dict)
    shards, features = contents.shards(split), _features(contents)
    sizes = {"name": split, "num_bytes": sum(s.size for s in shards), "num_examples": sum(s.rows for s in shards)}
    info = dict.fromkeys(("citation", "description", "homepage", "license"), "") | contents.info
    state: dict[str, Any] = {
        "_data_files": [{"filename": shard.name.removeprefix(prefix)} for shard in shards],
        "_fingerprint": contents.fingerprint(split),
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": split,
        OWN_KEY: contents.format,
    }
    return {
        prefix + INFO: _json(info | {"features": hf_json(features), "splits": {split: sizes}}),
        prefix + STATE: _json(state),
    }


def _card(contents: Contents, present: bytes | None) -> bytes | None:
    """The dataset card, with whatever a person added to the present one. None where there should be none."""
    if present is None and contents.format != "parquet":
        return None
    import yaml

    text = _CARD_TEXT if present is None else present.decode(errors="surrogateescape")
    front: Any = {}
    if text.startswith("---\n") and "\n---\n" in text:
        head, rest = text[4:].split("\n---\n", 1)
        with suppress(yaml.YAMLError):
            if isinstance(parsed := yaml.safe_load(head), dict):
                front, text = parsed, rest
    if contents.format == "parquet":
        files = [
            {"split": split, "path": [glob.escape(s.name) for s in contents.shards(split)]}
            for split in contents.splits
            if split not in contents.placeholders  # an empty one would keep Hugging Face from loading any
        ]
        features = hf_yaml(_features(contents))
        ours = {"configs": [{"config_name": "default", "data_files": files}], "dataset_info": {"features": features}}
        if front | ours == front:
            return present
        front |= ours
    elif "/data-0" in str(front.get("configs")):
        front = {key: value for key, value in front.items() if key not in _CARD_KEYS}
    else:
        return present
    if not front:
        return None if text == _CARD_TEXT else text.encode(errors="surrogateescape")
    head = yaml.dump(front, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper), sort_keys=False, width=2**30)
    return f"---\n{head}---\n{text}".encode(errors="surrogateescape")


def stale(folder: Folder, contents: Contents, names: Iterable[str]) -> dict[str, bytes | None]:
    """The derived files that are not as they should be, with their right content. `names` lists the folder."""
    wanted: dict[str, bytes | None] = {}
    for split in contents.splits:
        wanted |= _split_files(contents, split)
    wanted[SPLITS] = _json({"splits": contents.splits}) if contents.is_dict else None
    wanted[CARD] = _card(contents, _read(folder, CARD))
    for name in names:
        is_old_state = name.rpartition("/")[2] == STATE and name.count("/") <= 1 and name not in wanted
        if is_old_state and OWN_KEY.encode() in (_read(folder, name) or b""):
            wanted |= {name.removesuffix(STATE) + INFO: None, name: None}
    return {name: data for name, data in wanted.items() if _read(folder, name) != data}


def publish(folder: Folder, commit: Commit, names: Iterable[str]) -> None:
    """Bring the derived files up to date, again if the dataset moved on meanwhile."""
    while True:
        for name, data in stale(folder, commit.contents, names).items():
            if data is None:
                folder.storage.delete(folder / name)
            else:
                folder.storage.write(folder / name, data)
        if commits.latest_number(folder) == commit.number:
            return
        commit, names = commits.latest(folder) or commit, folder.files(depth=2)
