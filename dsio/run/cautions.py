"""Warnings for jobs that are allowed, but often not what was meant."""

from collections.abc import Collection
from contextlib import suppress

from dsio.errors import DatasetError
from dsio.features import types
from dsio.features.types import Columns
from dsio.run.job import Job
from dsio.sources.python_data import Data
from dsio.table.inputs import read_inputs
from dsio.table.records import Intake
from dsio.table.snapshot import Snapshot

_SHAPING = {"filters": "--filter", "columns": "--columns", "rename": "--rename", "map": "--map", "steps": "--step"}
_SHAPING |= {name: f"--{name}" for name in ("image", "audio", "video", "probe", "dedupe", "holdout", "shuffle")}


def about_append(job: Job, base: Snapshot) -> list[str]:
    """For an append that has something new."""
    warnings, last = [], base.version.operation
    left_out = [flag for name, flag in _SHAPING.items() if name in last.options and name not in job.described]
    if left_out and job.feed.operation == "convert":
        warnings.append(f"the last command gave {' and '.join(left_out)}, and an append does not take that over")
    if job.feed.stored:
        taken = {name for intake in base.intakes() for name in intake.sources}
        warnings += [
            f"rows of {name} have gone in before, and any of them that are given again are now there twice"
            for name in job.feed.names
            if name in taken and name != Data.name
        ]
    return warnings


def about_overwrite(job: Job, base: Snapshot) -> list[str]:
    """Plain rows may be the dataset's own, filtered in Python, and nothing tells."""
    if job.feed.operation != "save" or job.feed.functions or job.feed.stored:
        return []
    with suppress(DatasetError):
        if any(found.size for inputs in read_inputs(base.folder, base.intakes()) for found in inputs):
            return [
                "this ends the record of the source files that went in, so an append would take them in again. "
                "To edit the rows and keep it, save the loaded dataset itself, with select, filters= or map="
            ]
    return []


def about_idle_flags(job: Job, features: Columns) -> list[str]:
    """For the dataset's final columns."""
    idle = [kind.__name__.lower() for kind in job.transcodes if not types.holds(features, kind)]
    return [f"--{name} has no effect: no column is typed as {name}. --features can make one so" for name in idle]


def about_broken_episodes(job: Job, columns: Collection[str]) -> list[str]:
    """For frames with LeRobot's column. Neighbours are nearly equal, so they would leak from one split into another."""
    arrangement = job.pipeline.arrangement
    if "episode_index" not in columns or job.pipeline.offer.keep_together:
        return []
    harms = []
    if arrangement.holdout and not arrangement.holdout_by:
        harms.append("--holdout puts frames of one episode into several splits")
    if arrangement.seed is not None:
        harms.append("--shuffle parts each frame from its neighbours, which windows need")
    return [f"{', and '.join(harms)}. --keep-together episode_index moves whole episodes"] if harms else []


def about_lost_firsts(later: list[Intake]) -> list[str]:
    """For a rerun that removes rows, and the intakes after its own."""
    if not any(intake.deduped and intake.deduped.dropped for intake in later):
        return []
    return [
        "later appends dropped duplicates, perhaps of rows that are now gone, and those do not come back. "
        "To have them, convert all sources again with --overwrite"
    ]


def about_missing_columns(names: list[str]) -> list[str]:
    """For the dataset's columns that none of the new rows has."""
    if not names:
        return []
    advice = ". To get labels from folders, give the folder above the classes" if "label" in names else ""
    return [f"the new rows have no {', '.join(map(repr, names[:10]))}, which the dataset has; it is null there{advice}"]
