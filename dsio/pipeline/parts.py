"""How a job relates to the dataset that is in the output already."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from dsio.errors import DatasetError, OptionError, SourceError
from dsio.options import Options
from dsio.pipeline.job import Job
from dsio.pipeline.slots import Slot, unit_ids
from dsio.pipeline.task import Outcome
from dsio.sizes import counted
from dsio.sources.plan import Input, Unit
from dsio.storage import Folder
from dsio.store.files import read_record
from dsio.store.records import Commit, Contents, Part


@dataclass(frozen=True)
class Placement:
    """The parts that stay, and the one that this job made before and now makes again."""

    before: list[Part] = field(default_factory=list)
    own: Part | None = None
    after: list[Part] = field(default_factory=list)
    kept: Contents | None = None  # the dataset, where any part of it stays

    @property
    def others(self) -> list[Part]:
        return self.before + self.after

    @property
    def floor(self) -> str:
        """The schema that the new rows must widen."""
        return self.kept.features if self.kept else "{}"

    def slots(self, job: Job, units: list[Unit]) -> tuple[list[Slot], list[Slot]]:
        """For the job's units, and for those of the parts that stay, whose receipts are read only if need be."""
        first = sum(len(part.entries) for part in self.before)
        own = [Slot(number, *unit) for number, unit in enumerate(zip(unit_ids(job, units), units, strict=True), first)]
        entries = enumerate(entry for part in self.others for entry in part.entries)
        return own, [
            Slot(n + len(own) * (n >= first), it.unit, None, Outcome.committed(it, self.floor)) for n, it in entries
        ]

    def contents(
        self, job: Job, own: Part | None, others: list[Slot], features: str, splits: list[str], info: dict[str, Any]
    ) -> Contents:
        entries = (slot.done.entry for slot in others)
        parts = [msgspec.structs.replace(part, entries=[next(entries) for _ in part.entries]) for part in self.others]
        if own:
            parts.insert(len(self.before), own)
        if self.kept:
            splits, info = list(dict.fromkeys([*self.kept.splits, *splits])), info | self.kept.info
        return Contents(job.format, features, splits, job.is_dict, info, parts, {})

    @classmethod
    def replacing(cls, contents: Contents, number: int) -> "Placement":
        parts = contents.parts
        return cls(parts[:number], parts[number], parts[number + 1 :], contents if len(parts) > 1 else None)


def format_of(options: Options, base: Commit | None, output: Folder) -> str:
    if base is None or options.mode != "append":
        return options.format or "arrow"
    if options.format not in (None, base.contents.format):
        raise OptionError(f"{output} is stored as {base.contents.format}, so {options.format} cannot be appended to it")
    return base.contents.format


def place(job: Job, base: Commit | None) -> Placement:
    if base is None:
        return Placement()
    contents, mode = base.contents, job.options.mode
    jobs = [part.job for part in contents.parts]
    if mode == "append":
        return Placement(contents.parts, kept=contents)
    if mode == "overwrite":
        return Placement.replacing(contents, 0) if jobs == [job.id] else Placement()
    if job.id not in jobs:
        raise DatasetError(
            f"{job.output} already holds a dataset that another job made (from {contents.parts[0].sources[0]}; "
            "the source or the options differ). Give --overwrite to replace it or --append to add to it"
        )
    return Placement.replacing(contents, jobs.index(job.id))


def recorded_inputs(output: Folder, parts: list[Part]) -> dict[str, Input]:
    return {found[0]: found for part in parts for found in read_record(output, part.inputs, list[Input])}


def included(output: Folder, parts: list[Part], current: dict[str, Input]) -> set[str]:
    """The source's files that are in these parts already."""
    recorded = recorded_inputs(output, parts)
    common = recorded.keys() & current.keys()
    if changed := min((url for url in common if recorded[url] != current[url]), default=None):
        raise SourceError(
            f"{changed} has changed since it went into {output}, so its rows there are stale. "
            "Convert everything again with --overwrite"
        )
    return common


def check_unchanged(used: list[Input], before: dict[str, Input], now: dict[str, Input]) -> list[str]:
    """Compare the source at the end of a job with the source at its start. Returns warnings."""
    for recorded in used:
        if now.get(url := recorded[0]) != recorded:
            what = "changed" if url in now else "was removed"
            raise SourceError(
                f"{url} {what} while the job ran. Run the same command again: work on other files is kept"
            )
    new = now.keys() - before.keys()
    return [f"{counted(len(new), 'file')} appeared while the job ran, such as {min(new)}; run it again"] if new else []
