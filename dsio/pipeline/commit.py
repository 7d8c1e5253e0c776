"""Making finished units the dataset, and removing what they replace."""

import secrets

import msgspec

from dsio.features import schema
from dsio.pipeline.job import Job
from dsio.pipeline.resume import FinishedWork
from dsio.pipeline.unit import new_writer
from dsio.sources.plan import Input
from dsio.storage import Folder
from dsio.store import commits, gc, hf_files, layout
from dsio.store.files import fault, used_files
from dsio.store.records import Commit, Contents, Part, Shard, StoredFile, checksum


def store_inputs(job: Job, inputs: list[Input], own: Part | None, finished: FinishedWork) -> StoredFile:
    assert job.output
    data = msgspec.json.encode(inputs)
    if own and own.inputs.checksum == checksum(data) and finished.is_whole(own.inputs):
        return own.inputs
    file = StoredFile(layout.inputs_name(job.id, secrets.token_hex(8)), len(data), checksum(data))
    job.output.storage.write(job.output / file.name, data)
    return file


def _placeholder(job: Job, split: str, features: str, base: Commit | None, finished: FinishedWork) -> Shard:
    if base and (old := base.contents.placeholders.get(split)):
        was = base.contents.features, base.contents.format, base.contents.is_dict
        if was == (features, job.format, job.is_dict) and finished.is_whole(old):
            return old
    writer = new_writer(job, split, 0)
    writer.begin(schema.loads(features))
    writer.close()
    return writer.shards[0]


def with_placeholders(job: Job, contents: Contents, base: Commit | None, finished: FinishedWork) -> Contents:
    with_rows = {entry.split for entry in contents.entries() if entry.shards}
    empty = [split for split in contents.splits if split not in with_rows]
    return msgspec.structs.replace(
        contents, placeholders={split: _placeholder(job, split, contents.features, base, finished) for split in empty}
    )


class Lost(Exception):
    """Another writer committed first, or removed files that this commit needs."""


def commit(job: Job, base: Commit | None, contents: Contents) -> list[str]:
    """Returns warnings. Nothing is committed if the dataset is already so."""
    output = job.output
    assert output
    present, used = output.files(), used_files(output, contents, tolerant=True)
    old = used_files(output, base.contents, tolerant=True) if base else {}
    if any(fault(output, file, present.get(name), hashed=False) for name, file in used.items() if name not in old):
        raise Lost
    unused = present.keys() - used.keys()
    kept = unused & {*(base.kept_old if base else ()), *(old if job.options.keep_old else ())}
    own_orphans = {name for name in unused if layout.job_of(name) == job.id[:8]}
    doomed = sorted((own_orphans | (unused & {*old, *(base.superseded if base else ())})) - kept)
    if base and contents == base.contents:
        newest = base
    else:
        durable = job.options.fsync or not old.keys().isdisjoint(doomed)  # new data is on the disk before old data goes
        if durable:
            output.sync(used.keys() if job.options.fsync else used.keys() - old.keys())
        made = commits.create(output, base, contents, doomed, sorted(kept), durable)
        if made is None:
            raise Lost
        newest = made
    hf_files.publish(output, newest, present)
    _delete_unless_used(output, newest, doomed)
    warnings = [
        f"{output}/{name} is {problem}; run the command that made it again to repair it"
        for name, file in used.items()
        if (problem := fault(output, file, present.get(name), hashed=False))
    ][:3]
    if strays := [
        name for name in unused - {*doomed, *kept} if layout.job_of(name) and not name.startswith(layout.STATE)
    ]:
        warnings.append(f"{output} also holds shards of an unfinished job, such as {min(strays)}; dsio gc removes them")
    return warnings


def _delete_unless_used(output: Folder, own: Commit, names: list[str]) -> None:
    """Copied media is named by its content, so a later commit may have come to use the same file."""
    if names and commits.latest_number(output) != own.number and (newest := commits.latest(output)):
        used = used_files(output, newest.contents, tolerant=True)
        names = [name for name in names if name not in used]
    gc.delete(output, names)


def withdraw(job: Job) -> None:
    """Remove this job's files that the dataset does not use."""
    assert job.output
    own = [name for name in job.output.files() if layout.job_of(name) == job.id[:8]]
    newest = commits.latest(job.output)
    used = used_files(job.output, newest.contents, tolerant=True) if newest else {}
    gc.delete(job.output, [name for name in own if name not in used])
