"""Adds up the size of the media that a dataset has copied into its media/ folder."""

from contextlib import suppress

import numpy as np

from dsio.errors import DatasetError
from dsio.table.files import read_links
from dsio.table.records import Fragment, ManifestRef
from dsio.table.snapshot import Snapshot, read_manifest

_THREADS = 32
_FILE = np.dtype([("name_hash", np.int64), ("size", np.int64)])


def copied_bytes(snapshot: Snapshot, split: str) -> int:
    """Return the size of the files under media/ that a split's rows reference. Each file counts once.

    Shards may share files, so no total is recorded, and this reads one small list for each shard that has copies.
    A list that is damaged adds nothing: reporting that is left to `verify`.
    """
    folder = snapshot.folder

    def fragments_of(manifest: ManifestRef) -> list[Fragment]:
        with suppress(DatasetError):
            return [fragment for fragment in read_manifest(folder, manifest) if fragment.has_copies]
        return []

    def files_of(fragment: Fragment) -> np.ndarray:
        with suppress(DatasetError):
            return np.array([(hash(file.name), file.size) for file in read_links(folder, fragment).media], _FILE)
        return np.empty(0, _FILE)

    manifests = [manifest for manifest in snapshot.version.splits[split].manifests if manifest.copied]
    fragments = [fragment for listed in folder.overlapped(fragments_of, manifests) for fragment in listed]
    files = np.concatenate([np.empty(0, _FILE), *folder.overlapped(files_of, fragments, _THREADS)])
    _, firsts = np.unique(files["name_hash"], return_index=True)
    return int(files["size"][firsts].sum())
