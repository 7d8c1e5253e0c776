"""The steps between a source and a shard, which conversions, saves, dry runs and streams all share."""

from collections.abc import Generator

from dsio.errors import OptionError
from dsio.pipeline.job import Job
from dsio.pipeline.mapping import Mapper
from dsio.pipeline.media import MediaPlacer
from dsio.pipeline.shaping import select_and_rename, to_output
from dsio.sources.batch import Batch
from dsio.sources.context import Context
from dsio.sources.plan import Unit


def finished_batches(unit: Unit, context: Context, place_media: MediaPlacer) -> Generator[Batch, None, None]:
    """None of them is empty, and each has the output's schema as it then stands."""
    mapper = Mapper(context) if context.options.map else None
    for read in unit.batches(context):
        shaped = select_and_rename(read, context)
        for mapped in mapper(shaped) if mapper else [shaped]:
            for batch in place_media(to_output(mapped, context)):
                if len(batch):
                    context.ledger.counts.written += len(batch)
                    yield batch


def check_unseen(job: Job, unseen: dict[str, str]) -> list[str]:
    """For columns that the options name and that no sample had. Returns warnings where that loses nothing."""
    warnings = []
    for name, hint in unseen.items():
        if job.filter and job.filter.may_use(name):
            raise OptionError(f"the filter names {name!r}, which no sample has{hint}")
        if name in (job.options.columns or ()):
            raise OptionError(f"--columns names {name!r}, which no sample has{hint}")
        warnings.append(
            f"--{'rename' if name in job.options.rename else 'features'} names {name!r}, which no sample has{hint}"
        )
    return warnings
