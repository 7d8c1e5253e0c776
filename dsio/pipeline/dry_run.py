"""What a job would do, from its plan and the first rows of its first units."""

from contextlib import closing
from typing import Any

from dsio.features import schema
from dsio.features.decode import UNDECODED, RowDecoder
from dsio.features.summary import summarise_row
from dsio.pipeline.job import Job
from dsio.pipeline.media import MediaPlacer
from dsio.pipeline.steps import finished_batches
from dsio.sources.ledger import Ledger
from dsio.sources.plan import Plan

_SAMPLE_ROWS = 5
_MOST_ROWS_TRIED = 50_000


class _Enough(BaseException):
    """A filter has let nothing through for long."""


def describe_plan(job: Job, plan: Plan) -> tuple[dict[str, Any], list[str]]:
    """Also returns warnings."""

    def check_stop() -> None:
        if ledger.counts.filtered + ledger.counts.rejected > _MOST_ROWS_TRIED:
            raise _Enough

    ledger = Ledger(check_stop=check_stop)
    context = job.context(ledger)
    rows: list[dict[str, Any]] = []
    stored = 0
    first_units = {unit.split: unit for unit in reversed(plan.units)}
    for unit in reversed(first_units.values()):
        try:
            with closing(finished_batches(unit, context, MediaPlacer(job, context))) as batches:
                batch = next(batches, None)
        except _Enough:
            break
        if batch:
            stored += sum(column.nbytes for column in batch.columns.values())
            decoded = RowDecoder(batch.features, UNDECODED).by_row(batch.columns)
            rows += [
                summarise_row(decoded(row), batch.features) for row in range(min(len(batch), _SAMPLE_ROWS - len(rows)))
            ]
    weight = sum(unit.weight for unit in plan.units)
    if ledger.tar_bytes:
        expected = weight * stored // ledger.tar_bytes
    else:  # files that are read only to be checked or mapped weigh on a unit, but are not stored
        only_read = (job.options.check_media or job.options.map) and ledger.counts.referenced
        expected = max(stored, weight - sum(size for _, size, _ in plan.inputs) * bool(only_read))
    described = {
        "units": {split: sum(unit.split == split for unit in plan.units) for split in plan.splits},
        "features": schema.Features(context.output).to_dict(),
        "rows": rows,
        "expected_bytes": expected,
    }
    bad = [f"bad sample: {rejection}" for rejection in ledger.rejections[:3]]
    return described, [*ledger.warnings.values(), *bad]
