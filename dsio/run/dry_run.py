"""What a job would do, from its plan and the first rows of its first units."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from dsio.features import schema
from dsio.features.decode import UNDECODED, RowDecoder
from dsio.features.summary import summarise_row
from dsio.run.job import Job
from dsio.run.ledger import Ledger
from dsio.run.pipeline import Findings, Flow
from dsio.sources.batch import Batch
from dsio.sources.interface import Notes, Plan, Unit
from dsio.table.media import bare_paths
from dsio.table.media_rule import Action
from dsio.table.records import Input

_SAMPLE_ROWS = 5
_MOST_ROWS_TRIED = 50_000


def describe_plan(
    job: Job, plan: Plan, units: list[Unit], inputs: dict[str, Input]
) -> tuple[dict[str, Any], list[str]]:
    """Also returns warnings."""
    ledger, notes, findings = Ledger(), Notes(), Findings.of(plan)
    flow = Flow(job.pipeline, job.pipeline.reading(job.source, notes, findings), ledger, findings)
    job.pipeline.setup()

    def first_batches(unit: Unit) -> Iterator[Batch]:
        """A filter may let nothing through for long."""
        for batch in flow.read(unit):
            yield batch
            if ledger.counts.read - ledger.counts.written > _MOST_ROWS_TRIED:
                return

    rows: list[dict[str, Any]] = []
    stored, keeps_paths = 0, False
    for split in dict.fromkeys(unit.split for unit in units):
        first = next(unit for unit in units if unit.split == split)
        with closing(flow.finished(first_batches(first))) as batches:
            batch = next(batches, None)
        if batch:
            stored += sum(column.nbytes for column in batch.columns.values())
            paths = bare_paths(batch.columns, batch.features)
            keeps_paths |= any(job.media.action(path, in_archive=False) is Action.KEEP for path in paths)
            decoded = RowDecoder(batch.features, UNDECODED).by_row(batch.columns)
            count = min(len(batch), _SAMPLE_ROWS - len(rows))
            rows += [summarise_row(decoded(row), batch.features) for row in range(count)]
    expected = sum(unit.weight for unit in units)
    if notes.bytes_read:
        expected = expected * stored // notes.bytes_read
    else:
        if job.opens_media and keeps_paths:  # files that are only checked or mapped weigh on a unit, but are not stored
            expected -= sum(inputs[url].size for url in plan.inputs)
        expected = max(stored, expected)
    described = {
        "units": {split: sum(unit.split == split for unit in units) for split in plan.splits},
        "features": schema.Features(flow.scope.output).to_dict(),
        "rows": rows,
        "expected_bytes": expected,
    }
    bad = [f"bad sample: {rejection}" for _, rejection in ledger.rejections[:3]]
    return described, [*notes.warnings.values(), *bad]
