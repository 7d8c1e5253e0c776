"""Detects whether a stored dataset is unchanged, has grown or has changed since it was ingested."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from dsio.errors import DatasetError
from dsio.schema import schema
from dsio.sources.changes import row_digests
from dsio.sources.changes.checksums import fields_of
from dsio.storage.checksums import digest
from dsio.table import versions
from dsio.table.opening import Split
from dsio.table.records import Input, Version

_KEEP_ROWS_IN_PLACE = ("append", "compact")


def _is_whole(split: Split) -> bool:
    """Return whether these are all rows of the stored split, in whatever order."""
    return len(split.rows) == split.rows.shards.count


def _content(split: Split) -> str:
    """Return a fingerprint of the split's rows that stays the same when the dataset is moved or copied."""
    return replace(split, folder=None).stamp or ""


def _origin(split: Split) -> str:
    return digest([str(split.folder), split.name])


def _is_small(split: Split) -> bool:
    limit = row_digests.MOST_BYTES if split.folder and split.folder.is_local else row_digests.MOST_REMOTE_BYTES
    return len(split.rows) * split.rows.row_bytes <= limit


def checksum_of_rows(split: Split) -> str:
    """Return the checksum fields by which a later append recognises this source split, or "" if it is not stored."""
    if split.folder is None:
        return ""
    fields = [f"shards:{_content(split)}", *([f"from:{_origin(split)}"] if _is_whole(split) else [])]
    if _is_small(split):
        fields.append(f"rows:{row_digests.row_digest(split.rows.chunks())}")
    return " ".join(fields)


def _as_of(split: Split, version: Version, newest: Version) -> Split | None:
    """Return the split as it was in an older version, or None if it was absent or its newer rows are not all last."""
    if (stored := version.splits.get(split.name)) is None:
        return None
    positions, names = split.rows.positions, split.rows.names
    if isinstance(positions, range) and positions.step > 0:
        positions = range(positions.start, min(positions.stop, stored.rows), positions.step)
    else:
        positions = positions[: np.count_nonzero(np.asarray(positions) < stored.rows)]
        if len(positions) and np.max(positions) >= stored.rows:
            return None
    if names == tuple(schema.loads(newest.metadata.features)):
        names = tuple(schema.loads(version.metadata.features))
    return replace(split, fingerprint=stored.fingerprint, rows=replace(split.rows, positions=positions, names=names))


def _earlier_states(split: Split) -> Iterator[tuple[Split, bool]]:
    """Yield the split as each older version had it, newest first, and whether it has only grown since."""
    folder, has_only_grown = split.folder, True
    if folder is None or not split.version:
        return
    snapshots = folder.map_requests(lambda number: versions.read(folder, number), range(split.version, 0, -1))
    newest = None
    for snapshot in snapshots:
        if snapshot is None:
            return
        if newest and (earlier := _as_of(split, snapshot.version, newest)):
            yield earlier, has_only_grown
        newest = newest or snapshot.version
        has_only_grown &= snapshot.version.operation.name in _KEEP_ROWS_IN_PLACE


def find_earlier(split: Split, records: Sequence[Input]) -> tuple[Input, int | None] | None:
    """Find the record of an earlier ingest of this split, or return None if there was none.

    Return it with the number of leading rows that were ingested, or with None if those rows have changed.
    """
    if split.folder is None or not records:
        return None
    by_content = {record.url.partition(":")[2]: record for record in records}
    by_content |= {fields_of(record)["shards"]: record for record in records if "shards" in fields_of(record)}
    if record := by_content.get(_content(split)):
        return record, len(split.rows)
    earlier = None
    for state, has_only_grown in _earlier_states(split):
        earlier = by_content.get(state.stamp or "") or by_content.get(_content(state))
        if earlier and has_only_grown:
            return earlier, len(state.rows)
        if earlier:
            break
    if _is_whole(split):
        from_here = (record for record in reversed(records) if fields_of(record).get("from") == _origin(split))
        earlier = next(from_here, earlier)
    if (count := _rows_in_common(split, latest := earlier or records[-1])) is not None:
        return latest, count
    return (earlier, None) if earlier else None


def _rows_in_common(split: Split, record: Input) -> int | None:
    """Return the record's row count if the split starts with exactly those rows, or else None."""
    if not (expected := fields_of(record).get("rows")):
        return None
    count = int(expected.partition(":")[0])
    try:
        is_start = 0 < count <= len(split.rows) and row_digests.row_digest(split.rows.chunks(), count) == expected
    except DatasetError:  # the conversion reports the damage
        return None
    return count if is_start else None
