"""What a job tells when it ends."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dsio.features import schema, types
from dsio.sizes import counted
from dsio.table.copied_sizes import copied_bytes
from dsio.table.records import Counts, Version
from dsio.table.snapshot import Snapshot

_MOST_UNIT_WARNINGS = 20


@dataclass(frozen=True)
class Report:
    """`splits` describes the whole dataset, and `samples`, `units` and `ignored` this job's share of it."""

    output: str
    format: str
    splits: dict[str, dict[str, int]]
    samples: dict[str, int]
    units: dict[str, int]
    ignored: int
    engine: str
    nodes: int
    seconds: float
    warnings: list[str]
    notes: list[str] = field(default_factory=list)
    plan: dict[str, Any] | None = None  # only of a dry run
    edit: dict[str, Any] | None = None  # what an update, a delete or a compaction did, or in a dry run would

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def sample_counts(counts: Counts) -> dict[str, int]:
    """As a report has them."""
    return {name: getattr(counts, name) for name in ("read", "written", "filtered", "rejected", "added", "duplicates")}


def split_sizes(snapshot: Snapshot) -> dict[str, dict[str, int]]:
    """Return the rows, shards and bytes of each split. The bytes include the split's files under media/."""
    return {
        name: {"rows": split.rows, "shards": split.shards, "bytes": split.bytes + copied_bytes(snapshot, name)}
        for name, split in snapshot.version.splits.items()
    }


def storage_notes(version: Version) -> list[str]:
    """What a user should know about where the media and the columns lie."""
    notes = []
    if names := version.metadata.sidecar_columns:
        notes.append(
            f"Column files hold {', '.join(names)}; Hugging Face and other tools see that only after dsio compact."
        )
    if referenced := sum(manifest.referenced for manifest in version.manifests()):
        notes.append(
            f"It depends on files outside it ({counted(referenced, 'reference')}); "
            "--media embed or --media copy makes it self-contained."
        )
    if any(manifest.copied for manifest in version.manifests()):
        notes.append("Its media files are stored once under media/; Hugging Face datasets needs to_hf() to find them.")
    return notes


def about_json_columns(features: types.Columns) -> Iterator[str]:
    """Warnings for those whose types were inferred."""
    for path, leaf in types.leaves(features):
        if isinstance(leaf, types.Json):
            yield f"{path!r} has values that share no type, so it is stored as JSON text; dsio reads back the originals"


def closing_warnings(version: Version, of_units: list[dict[str, str]], declared: types.Columns) -> Iterator[str]:
    """The first of each topic that the units warned of, and those about the dataset as a whole."""
    by_topic: dict[str, str] = {}
    for warnings in of_units:
        for topic, message in warnings.items() if len(by_topic) < _MOST_UNIT_WARNINGS else ():
            by_topic.setdefault(topic, message)
    yield from by_topic.values()
    inferred = {
        name: feature for name, feature in schema.loads(version.metadata.features).items() if name not in declared
    }
    yield from about_json_columns(inferred)
    yield from (f"split {name!r} has no rows" for name, split in version.splits.items() if not split.rows)
