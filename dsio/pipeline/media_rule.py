"""The media rule: whether a row keeps a file's path, gets its bytes, or points at a copy."""

from enum import Enum
from typing import NamedTuple

from dsio import limits
from dsio.features.media.codecs import holds_bytes
from dsio.features.types import File, Video
from dsio.pipeline.job import Job
from dsio.sources.batch import Fault
from dsio.sources.files import SourceFiles
from dsio.storage import urls
from dsio.store import layout


class Action(Enum):
    KEEP = 1
    EMBED = 2
    COPY = 3


class Step(NamedTuple):
    action: Action
    url: str
    size: int
    name: str  # stored beside embedded bytes


def _action(job: Job, files: SourceFiles, url: str, column: str, kind: File) -> Action:
    in_zip, mode = files.in_zip(url), job.options.media
    if job.output is None:
        return Action.EMBED if in_zip else Action.KEEP
    if mode in ("embed", "copy"):
        return Action[mode.upper()]
    # A copy in another dataset may be deleted with it, and one in this dataset with the commit that it replaces.
    is_copy = url not in files.known and layout.media_checksum(url)
    if mode == "reference":
        if is_copy and urls.is_within(url, job.output.url):
            return Action.COPY
        return Action.EMBED if in_zip else Action.KEEP
    if job.output.is_local and urls.is_local(url) and not in_zip and not is_copy:
        return Action.KEEP
    if is_copy or column in job.copied or (isinstance(kind, Video) and not in_zip):
        return Action.COPY
    return Action.EMBED


def step_for(job: Job, files: SourceFiles, column: str, kind: File, path: str) -> Step | Fault:
    """For a value that is only a path."""
    if known := files.known.get(path):
        url, size, name = path, known.size, known.name
    elif not (job.from_python or job.options.map):
        reason = f"column {column!r}: {path} is not looked up; name a column of files *_file_name"
        return Fault("path leaves the source", reason)
    elif found := files.stat(url := urls.absolute(path)):
        size, name = found.size, urls.base_name(url)
    else:
        return Fault("missing file", f"column {column!r}: the file {urls.public(url)} does not exist")
    action = _action(job, files, url, column, kind)
    if action is Action.EMBED and size > limits.VALUE_BYTES:
        return Fault("too large", f"{name} is over 2 GB, which no row can hold; use --media copy")
    return Step(action, url, size, name)


def may_drop_bytes(job: Job) -> bool:
    """Only Python's paths are looked up: a tar member's name means nothing on this disk."""
    mode = job.options.media
    return job.from_python and (mode == "reference" or (mode == "auto" and bool(job.output and job.output.is_local)))


def path_suffices(path: str, data: bytes) -> bool:
    return not layout.media_checksum(path) and holds_bytes(path, data)
