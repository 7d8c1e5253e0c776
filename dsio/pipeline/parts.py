"""How a job relates to the dataset that is in the output already."""

from dataclasses import dataclass, field

from dsio.errors import DatasetError, OptionError, SourceError
from dsio.options import Options
from dsio.pipeline.job import Job
from dsio.sources.plan import Input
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
