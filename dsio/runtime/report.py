"""Defines the report that a command returns, and builds its notes and warnings."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from dsio.schema import schema, types
from dsio.sizes import counted
from dsio.table.copied_sizes import copied_bytes
from dsio.table.records import Counts, Version
from dsio.table.snapshot import Snapshot

_MAX_UNIT_WARNINGS = 20


@dataclass(frozen=True)
class Report:
    """Describes what a command did."""

    output: str
    format: str
    splits: dict[str, dict[str, int]]  # the rows, shards and bytes of the whole dataset
    samples: dict[str, int]  # how many this job read, wrote, filtered and rejected
    units: dict[str, int]  # how many this job has in total, converted and reused
    ignored: int  # the source files that belong to no sample
    engine: str
    nodes: int
    seconds: float
    cpu_seconds: float  # what the driver and the workers used
    gpu_seconds: float  # the tasks' time, multiplied by the GPUs that each asked for
    steps: dict[str, float]  # the seconds of each step, summed over all tasks
    warnings: list[str]
    notes: list[str] = field(default_factory=list)
    plan: dict[str, Any] | None = None  # set only by a dry run
    edit: dict[str, Any] | None = None  # what an update, delete or compaction did, or would do in a dry run
    push: dict[str, Any] | None = None  # what a push uploaded and deleted, or would in a dry run

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def sample_counts(counts: Counts) -> dict[str, int]:
    return {name: getattr(counts, name) for name in ("read", "written", "filtered", "rejected", "added", "duplicates")}


def split_sizes(snapshot: Snapshot) -> dict[str, dict[str, int]]:
    """Return the rows, shards and bytes of each split. The bytes include the split's files under media/."""
    return {
        name: {"rows": split.rows, "shards": split.shards, "bytes": split.bytes + copied_bytes(snapshot, name)}
        for name, split in snapshot.version.splits.items()
    }


def storage_notes(version: Version) -> list[str]:
    """Return messages for the user about the media and columns that a version stores outside its shards."""
    notes = []
    if names := version.metadata.sidecar_columns:
        notes.append(f"Hugging Face and other tools see added columns ({', '.join(names)}) only after dsio compact.")
    if referenced := sum(manifest.referenced for manifest in version.manifests()):
        notes.append(
            f"It depends on files outside it ({counted(referenced, 'reference')}); "
            "--media embed or --media copy makes it self-contained."
        )
    if any(manifest.copied for manifest in version.manifests()):
        notes.append("Its media files are stored once under media/; Hugging Face datasets needs to_hf() to find them.")
    return notes


def about_json_columns(features: types.Columns) -> Iterator[str]:
    """Yield a warning for each column or nested field of type `Json`. Pass only inferred columns, not declared ones."""
    for path, leaf in types.leaves(features):
        if isinstance(leaf, types.Json):
            yield f"{path!r} has values that share no type, so it is stored as JSON text; dsio reads back the originals"


def closing_warnings(
    version: Version, unit_warnings: Iterable[dict[str, str]], declared: types.Columns
) -> Iterator[str]:
    """Yield the report's warnings: the units' first on each topic (about 20), then JSON columns and empty splits."""
    by_topic: dict[str, str] = {}
    for warnings in unit_warnings:
        for topic, message in warnings.items() if len(by_topic) < _MAX_UNIT_WARNINGS else ():
            by_topic.setdefault(topic, message)
    yield from by_topic.values()
    features = schema.loads(version.metadata.features)
    yield from about_json_columns({name: feature for name, feature in features.items() if name not in declared})
    yield from (f"split {name!r} has no rows" for name, split in version.splits.items() if not split.rows)
