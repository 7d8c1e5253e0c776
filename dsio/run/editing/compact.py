"""Joining small shards in their order, cutting those that have outgrown the ceiling, and folding column files in."""

import math
from dataclasses import replace

import msgspec

from dsio.run.arranging.recorded_hashes import COMPACTED, after_compacting
from dsio.run.editing.edit import Bench, Change, Edit
from dsio.run.rewrite import Rewrite
from dsio.run.stage import Written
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

    def change(self, bench: Bench) -> Change:
        shape, ceiling = bench.shape, bench.target.shard_size
        stage = Rewrite(replace(bench.target, apart=[]), shape.features, phase="compacting")
        groups = [(split, group) for split, listed in bench.fragments.items() for group in _groups(listed, ceiling)]
        tasks = {}
        for number, (split, group) in enumerate(groups):
            size, rows = sum(it.size for it in group), sum(it.rows for it in group)
            is_too_large = size > ceiling and rows > 1 and not group[0].grouped
            if shape.apart or len(group) > 1 or is_too_large:
                written, shards = Written(group, [shape.features] * len(group)), math.ceil(size / (_FILL * ceiling))
                rows_a_shard = math.ceil(rows / shards) if is_too_large else 0
                tasks[number] = stage.task(split, written, 0, rows_a_shard, number if shape.apart else None)
        rows = sum(it.rows for number in tasks for it in groups[number][1])
        told = {"rows": rows, "fragments": sum(len(groups[number][1]) for number in tasks), "columns": shape.apart}
        results = [] if bench.writing.dry_run else bench.runner.complete(stage, list(tasks.values()))
        written_anew = dict(zip(tasks, results, strict=False))
        fragments: dict[str, list[Fragment]] = {split: [] for split in bench.fragments}
        for number, (split, group) in enumerate(groups):
            if number in written_anew:
                group = [msgspec.structs.replace(new, unit=COMPACTED) for new in written_anew[number].fragments]
            fragments[split] += group
        counts = Counts(read=rows, written=rows)
        rewritten = [fragment for number in written_anew for fragment in groups[number][1]]
        features = bench.shape.features
        intakes = after_compacting(bench.base.folder, bench.base.intakes(), rewritten, features) if rewritten else None
        return Change(fragments, msgspec.structs.replace(shape, apart=[]), counts, len(tasks), told, intakes=intakes)
