"""Runs a push: plans the files, compares them with the repository, uploads those that it lacks, and reports."""

import tempfile
from contextlib import ExitStack
from functools import partial

from msgspec import structs

from dsio.errors import DatasetError, OptionError
from dsio.ops.export.exporter import ExportRequest
from dsio.ops.export.hub.exporter import HubExporter
from dsio.ops.export.hub.lineage import SourceVersion, source_versions
from dsio.ops.export.hub.planning import has_fragments
from dsio.ops.export.hub.record import ConfigRecord, DataFile
from dsio.ops.push.client import HubClient
from dsio.ops.push.publisher import Publisher, is_marker
from dsio.ops.push.reporting import push_report
from dsio.ops.push.repository import Repository
from dsio.ops.push.request import PushRequest
from dsio.ops.push.uploading import Upload, upload_files
from dsio.ops.rewrite import CheckShards
from dsio.options.engine import EngineOptions
from dsio.options.write import WriteOptions
from dsio.runtime.progress import Progress
from dsio.runtime.report import Report
from dsio.runtime.runner import Runner, open_run
from dsio.runtime.stage import WorkerEnv
from dsio.storage import Folder, Storage
from dsio.storage.backends.hub.library_settings import without_progress_bars
from dsio.storage.backends.hub.rate_limits import patiently
from dsio.storage.checksums import digest
from dsio.table.opening import Split
from dsio.table.referenced_stores import expect_referenced_files

_IN_HISTORY = (
    "rows that were removed from the dataset are still in the history of {}, where its readers can fetch them. To "
    "erase that history for good, push again with --squash-history"
)
_SQUASHED = (
    "The history of the main branch is squashed. Tags, other branches, pull requests and the viewer's copy under "
    "refs/convert keep the files that they have."
)


def _wanted_splits(exporter: HubExporter, repository: Repository, request: PushRequest) -> dict[str, list[str]]:
    """Return the files that each split of the config should have after the push."""
    before, own = repository.record.config(request.config), repository.own_files(request.config)
    splits = {name: [work.name for work in exporter.works if work.split == name] for name in exporter.splits}
    if not request.keeps_other_splits:
        return splits
    for name in (name for name, files in before.splits.items() if files and name not in splits):
        if before.features != exporter.description.features_digest or not own.keys() >= set(before.splits[name]):
            raise DatasetError(
                f"the split {name!r} of {repository.url} has other columns or classes than these rows, or lacks files. "
                "Push all splits together, or give another --config"
            )
    return before.splits | splits


def _removes_rows(exporter: HubExporter, before: ConfigRecord, splits: dict[str, list[str]]) -> bool:
    """Return whether the files that a push replaces may have rows that the dataset has lost."""
    ours = exporter.description.lineage
    pushed_deletes = {before.last_deletes.get(name) for name in exporter.splits.keys() & before.splits.keys()}
    if ours.last_delete and (ours.dataset != before.lineage.dataset or pushed_deletes - {ours.last_delete}):
        return True
    rows = {name: size["rows"] for name, size in before.split_sizes().items()}
    pushed = {name: len(split.rows) for name, split in exporter.splits.items()}
    return any(name not in splits or pushed.get(name, count) < count for name, count in rows.items() if count)


def _check_visibility(repository: Repository, request: PushRequest, runner: Runner) -> None:
    """Raise if the first push of a config would publish it, although the user has not said `--public`."""
    if not (repository.is_private or request.is_public or request.config in repository.record.configs):
        raise DatasetError(
            f"{repository.url} is public, so everyone could read these rows. To publish them, give --public. "
            "Otherwise make it private in its settings, or name a new repository"
        )
    if repository.is_private and request.is_public:
        runner.warn([f"{repository.url} exists and stays private. To make it public, change its settings"])


def _expected_card(exporter: HubExporter, repository: Repository, config: str, splits: dict[str, list[str]]) -> bytes:
    """Return the card that the push will commit, but with estimated sizes."""
    files = {work.name: DataFile(work.size, "", work.stop - work.start, work.size) for work in exporter.works}
    record = structs.replace(
        repository.record.config(config), files=files | repository.own_files(config), splits=splits
    )
    return exporter.description.published(repository.card, config, record)[0].encoded()


def _push(
    exporter: HubExporter,
    sources: list[SourceVersion],
    client: HubClient,
    request: PushRequest,
    runner: Runner,
    is_dry: bool,
) -> Report:
    """Plan the exporter's files, compare them with the repository, and upload and commit the difference."""
    checking = ExportRequest(
        runner, exporter.splits, repeats_media=request.repeats_media, published_as_is=request.published_as_is
    )
    exporter.prepare(checking, sources)
    config, description = request.config, exporter.description
    runner.progress.phase("reading the repository")
    found = patiently(partial(Repository.read, client))
    repository = found or Repository(client.url, is_private=not request.is_public)
    before, own = repository.record.config(config), repository.own_files(config)
    splits = _wanted_splits(exporter, repository, request)
    wanted = {name for names in splits.values() for name in names}
    for source in sources:
        source.check_is_not_behind(before.lineage, client.url)
        source.check_no_undone_delete(before.lineage)
    repository.check_may_write(config, wanted)
    repository.check_limits(wanted)
    _check_visibility(repository, request, runner)
    works = [work for work in exporter.works if work.name not in own]
    exporter.check_text(checking, works)
    unwanted = sorted(name for name in own.keys() - wanted if not is_marker(name))
    removes_rows = bool(unwanted) and _removes_rows(exporter, before, splits)
    is_in_history = removes_rows or before.history_has_deleted_rows

    commits = Publisher(client, repository, config, splits, sources)
    if not is_dry:
        if works:  # The commit that has the card may be hours away.
            patiently(partial(client.check_card, _expected_card(exporter, repository, config, splits)))
        if found is None:
            patiently(partial(client.create, repository.is_private))
            patiently(commits.refresh)
            _check_visibility(commits.repository, request, runner)
        commits.publish(upload_files(runner, Upload(exporter, client), works, commits), description, is_in_history)
        if request.squashes_history:
            commits.squash()
        runner.warn(commits.warnings)

    notes = []
    if request.squashes_history:
        notes += [] if is_dry else [_SQUASHED]
    elif removes_rows:
        runner.warn([_IN_HISTORY.format(client.url)])
    elif is_in_history:
        notes.append(f"The {_IN_HISTORY.format(client.url)}.")
    details = {"repo": client.repo, "config": config, "commits": commits.commits, "deleted": unwanted}
    return push_report(runner, commits.repository, splits, works, details, notes)


def push(
    splits: dict[str, Split],
    media: Storage,
    client: HubClient,
    request: PushRequest,
    *,
    writing: WriteOptions,
    engine: EngineOptions,
    progress: Progress,
) -> Report:
    """Make these splits a config of the client's repository. `media` reaches the media files that they reference.

    Nothing is written to the dataset's folder. The repository itself says what earlier pushes have done.
    """
    first, sources = next(iter(splits.values())), source_versions(splits.values())
    if any(list(split.rows.features.items()) != list(first.rows.features.items()) for split in splits.values()):
        raise OptionError("the splits of a config must have the same columns and types; save_to_disk merges them")
    expect_referenced_files(media, sources[0].snapshot if sources else None)
    checks_shards = all(map(has_fragments, splits.values()))  # If so, only the shards of changed files are verified.
    exporter = HubExporter(splits, media, writing.shard_size, checks_shards)
    exporter.config = request.config
    with ExitStack() as stack:
        stack.enter_context(without_progress_bars())
        folder = first.folder or Folder.at(stack.enter_context(tempfile.TemporaryDirectory()))  # A run needs one.
        env = WorkerEnv(folder, media, source_names=[folder.url])
        runner = stack.enter_context(open_run(env, digest("push"), engine, progress, claims_output=False))
        for source in sources:  # This comes first, since a delete removes the shards too.
            source.check_no_later_delete()
            runner.warn(source.warnings())
        if not (checks_shards or writing.dry_run):
            runner.complete(CheckShards(), CheckShards.tasks(list(splits.values())))
        return _push(exporter, sources, client, request, runner, writing.dry_run)
