"""Evens out shard sizes by rewriting groups of adjacent fragments, and touches as few as possible."""

import math
from functools import cache
from typing import NamedTuple

from dsio.ops.rewrite import Rewrite, RewriteWork
from dsio.runtime.runner import Runner
from dsio.schema import schema
from dsio.schema.merge import same_storage
from dsio.table.records import Fragment

FILL = 0.8  # the share of the size limit to aim for when row sizes are only estimated


class PlacedFragment(NamedTuple):
    """Contains a fragment, its schema, its first row's position in the job, and how many of its rows are duplicates."""

    fragment: Fragment
    features: str
    first: int = 0
    dropped: int = 0

    @property
    def rows(self) -> int:
        return self.fragment.rows - self.dropped

    @property
    def size(self) -> float:
        return self.fragment.shard.size * self.rows / self.fragment.rows


def _groups(fragments: list[PlacedFragment], largest: int) -> list[list[PlacedFragment]]:
    """Group adjacent fragments. Each group has at least half of `largest` bytes, unless the total is less."""
    groups: list[list[PlacedFragment]] = []
    rest: list[PlacedFragment] = []
    size = 0.0
    for placed in fragments:
        rest.append(placed)
        size += placed.size
        if size >= largest / 2:
            groups.append(rest)
            rest, size = [], 0
    if rest and groups and size:
        groups[-1] += rest
    elif rest:
        groups.append(rest)
    return groups


def rebalance(runner: Runner, stage: Rewrite, splits: dict[str, list[PlacedFragment]]) -> dict[str, list[Fragment]]:
    """Merge small shards, drop duplicates and apply the final schema. Return the resulting fragments by split."""
    largest = max((placed.fragment.shard.size for listed in splits.values() for placed in listed), default=0)
    aim, final = min(largest, FILL * stage.target.shard_size), schema.loads(stage.features)
    is_final = cache(lambda features: same_storage(schema.loads(features), final))
    groups = [(split, group) for split, listed in splits.items() for group in _groups(listed, largest)]
    works = []
    for split, group in groups:
        first, with_rows = group[0], [placed for placed in group if placed.rows]
        is_unchanged = len(group) == 1 and not first.dropped and is_final(first.features)
        if with_rows and not (is_unchanged and stage.target.has_layout_of(first.fragment)):
            shards = min(len(with_rows), math.ceil(sum(placed.size for placed in with_rows) / aim))
            rows_per_shard = math.ceil(sum(placed.rows for placed in group) / shards)
            old, stored = [placed.fragment for placed in group], [placed.features for placed in group]
            works.append(RewriteWork(split, old, stored, first.first, rows_per_shard))
    results = stage.run(runner, works)
    fragments: dict[str, list[Fragment]] = {split: [] for split in splits}
    for split, group in groups:
        unchanged = [placed.fragment for placed in group if placed.rows]
        fragments[split] += results.get(group[0].fragment.shard.name, unchanged)
    return fragments
