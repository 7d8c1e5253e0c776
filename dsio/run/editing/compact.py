"""Joining small shards in their order, cutting those that have outgrown the ceiling, and folding column files in."""

import math
from dataclasses import replace

import msgspec

from dsio.run.arranging.recorded_hashes import COMPACTED, after_compacting
from dsio.run.editing.edit import Change, Edit, EditContext
from dsio.run.rewrite import Rewrite
from dsio.run.stage import WriteResult
from dsio.table.records import Counts, Fragment

_FILL = 0.95


def _groups(fragments: list[Fragment], ceiling: int) -> list[list[Fragment]]:
    """A shard of half the ceiling is not worth writing again for a small neighbour."""
    groups: list[list[Fragment]] = []
    room = 0.0
    for fragment in fragments:
        is_small = fragment.size < ceiling / 2
        if is_small and fragment.size <= room:
            groups[-1].append(fragment)
            room -= fragment.size
        else:
            groups.append([fragment])
            room = _FILL * ceiling - fragment.size if is_small else 0
    return groups


class Compact(Edit):
    """The rows and their order stay."""

    operation = "compact"

    def __init__(self, shard_size: int) -> None:
        self.identity = shard_size

    def change(self, context: EditContext) -> Change:
        metadata, ceiling = context.metadata, context.target.shard_size
        stage = Rewrite(replace(context.target, sidecar_columns=[]), metadata.features, phase="compacting")
        groups = [(split, group) for split, listed in context.fragments.items() for group in _groups(listed, ceiling)]
        tasks = {}
        for number, (split, group) in enumerate(groups):
            size, rows = sum(it.size for it in group), sum(it.rows for it in group)
            is_too_large = size > ceiling and rows > 1 and not group[0].grouped
            if metadata.sidecar_columns or len(group) > 1 or is_too_large:
                written, shards = (
                    WriteResult(group, [metadata.features] * len(group)),
                    math.ceil(size / (_FILL * ceiling)),
                )
                rows_per_shard = math.ceil(rows / shards) if is_too_large else 0
                tasks[number] = stage.task(
                    split, written, 0, rows_per_shard, number if metadata.sidecar_columns else None
                )
        rows = sum(it.rows for number in tasks for it in groups[number][1])
        told = {
            "rows": rows,
            "fragments": sum(len(groups[number][1]) for number in tasks),
            "columns": metadata.sidecar_columns,
        }
        results = [] if context.writing.dry_run else context.runner.complete(stage, list(tasks.values()))
        written_anew = dict(zip(tasks, results, strict=False))
        fragments: dict[str, list[Fragment]] = {split: [] for split in context.fragments}
        for number, (split, group) in enumerate(groups):
            if number in written_anew:
                group = [msgspec.structs.replace(new, unit=COMPACTED) for new in written_anew[number].fragments]
            fragments[split] += group
        counts = Counts(read=rows, written=rows)
        rewritten = [fragment for number in written_anew for fragment in groups[number][1]]
        features = context.metadata.features
        ingests = (
            after_compacting(context.base.folder, context.base.ingests(), rewritten, features) if rewritten else None
        )
        return Change(
            fragments, msgspec.structs.replace(metadata, sidecar_columns=[]), counts, len(tasks), told, ingests=ingests
        )
