"""A unit's place in the dataset, and its identity."""

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from dsio.features import schema
from dsio.pipeline.job import Job
from dsio.pipeline.task import Outcome
from dsio.sources.plan import Unit
from dsio.store.records import checksum, digest


@dataclass(slots=True)
class Slot:
    number: int
    id: str
    unit: Unit | None  # None for one of another job, whose source is not at hand
    outcome: Outcome | None = None

    @property
    def done(self) -> Outcome:
        assert self.outcome
        return self.outcome


def unit_ids(job: Job, units: list[Unit]) -> Iterator[str]:
    """A unit is reused only for the same files, sizes and stamps, and the same findings of the plan."""
    shared = digest([job.id, schema.dumps(job.source_features), sorted(job.copied)]).encode()
    return (checksum(shared + msgspec.msgpack.encode(unit))[:20] for unit in units)


def unseen_by_all(slots: list[Slot], floor: str) -> dict[str, str]:
    """The columns that the options name, and that neither these units nor the dataset before them have."""
    unseen = [slot.done.unseen for slot in slots if slot.done.entry.counts.read] or [{}]
    return {name: unseen[0][name] for name in sorted(set(unseen[0]).intersection(*unseen) - schema.loads(floor).keys())}
