"""Joins adjacent small shards, splits oversized shards, and folds column files into their shards."""

import math
from dataclasses import replace

import msgspec

from dsio.ops.arrange.recorded_hashes import COMPACTED, after_compacting
from dsio.ops.edit.edit import Change, Edit, EditContext
from dsio.ops.rewrite import Rewrite, RewriteWork
from dsio.table.records import Counts, Fragment

_FILL = 0.95


def _groups(fragments: list[Fragment], shard_size: int) -> list[list[Fragment]]:
    """Pack adjacent fragments of under half `shard_size` into groups. Each larger one is a group of its own."""
    groups: list[list[Fragment]] = []
    room = 0.0
    for fragment in fragments:
        is_small = fragment.size < shard_size / 2
        if is_small and fragment.size <= room:
            groups[-1].append(fragment)
            room -= fragment.size
        else:
            groups.append([fragment])
            room = _FILL * shard_size - fragment.size if is_small else 0
    return groups


class Compact(Edit):
    """Rewrites badly sized shards. The rows and their order do not change."""

    operation = "compact"

    def __init__(self, shard_size: int) -> None:
        self.identity = shard_size

    def change(self, context: EditContext) -> Change:
        metadata, shard_size, sidecars = context.metadata, context.target.shard_size, context.metadata.sidecar_columns
        stage = Rewrite(replace(context.target, sidecar_columns=[]), metadata.features, phase="compacting")
        groups = [(split, group) for split, old in context.fragments.items() for group in _groups(old, shard_size)]
        works, rewritten = [], []
        for number, (split, group) in enumerate(groups):
            size, rows = sum(fragment.size for fragment in group), sum(fragment.rows for fragment in group)
            is_too_large = size > shard_size and rows > 1 and not group[0].grouped
            if sidecars or len(group) > 1 or is_too_large:
                rows_per_shard = math.ceil(rows / math.ceil(size / (_FILL * shard_size))) if is_too_large else 0
                stored, place = [metadata.features] * len(group), number if sidecars else None
                works.append(RewriteWork(split, group, stored, 0, rows_per_shard, place))
                rewritten += group
        rows = sum(fragment.rows for fragment in rewritten)
        report = {"rows": rows, "fragments": len(rewritten), "columns": sidecars}
        change = Change(context.fragments, metadata, Counts(read=rows, written=rows), len(works), report)
        if context.writing.dry_run:
            return change
        results = stage.run(context.runner, works)
        fragments: dict[str, list[Fragment]] = {split: [] for split in context.fragments}
        for split, group in groups:
            if (name := group[0].shard.name) in results:
                group = [msgspec.structs.replace(new, unit=COMPACTED) for new in results[name]]
            fragments[split] += group
        base, metadata = context.base, msgspec.structs.replace(metadata, sidecar_columns=[])
        ingests = after_compacting(base.folder, base.ingests(), rewritten, metadata.features) if rewritten else None
        return replace(change, fragments=fragments, metadata=metadata, ingests=ingests)
