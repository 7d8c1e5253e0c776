"""What a job tells when it ends."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dsio.features import schema, types
from dsio.pipeline.task import Outcome
from dsio.sizes import counted
from dsio.store.records import Contents, Counts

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

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def sample_counts(counts: Counts) -> dict[str, int]:
    return {name: getattr(counts, name) for name in ("read", "written", "filtered", "rejected")}


def split_sizes(contents: Contents) -> dict[str, dict[str, int]]:
    shards = {split: contents.shards(split) for split in contents.splits}
    return {
        split: {"rows": sum(shard.rows for shard in its), "shards": len(its), "bytes": sum(shard.size for shard in its)}
        for split, its in shards.items()
    }


def media_notes(counts: Counts) -> list[str]:
    notes = []
    if counts.referenced:
        notes.append(
            f"It depends on files outside it ({counted(counts.referenced, 'path')}); "
            "--media embed or --media copy makes it self-contained."
        )
    if counts.copied:
        notes.append("Its media files are stored once under media/; Hugging Face datasets needs to_hf() to find them.")
    return notes


def closing_warnings(contents: Contents, outcomes: list[Outcome], declared: types.Columns) -> Iterator[str]:
    by_topic: dict[str, str] = {}
    for outcome in outcomes:
        if len(by_topic) < _MOST_UNIT_WARNINGS:
            by_topic = by_topic | outcome.warnings | by_topic
    yield from by_topic.values()
    inferred = {name: feature for name, feature in schema.loads(contents.features).items() if name not in declared}
    for path, leaf in types.leaves(inferred):
        if isinstance(leaf, types.Json):
            yield f"{path!r} has values that share no type, so it is stored as JSON text; dsio reads back the originals"
    yield from (f"split {split!r} has no rows" for split in contents.placeholders)
