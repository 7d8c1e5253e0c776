"""Feeds `convert` and `load_dataset` from files on a disk or an object store."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from operator import attrgetter
from typing import Any, cast

import msgspec

from dsio.errors import OptionError, SourceError
from dsio.media.kinds import KINDS
from dsio.options.read import ReadOptions, check_split_name
from dsio.sources.changes.checksums import ContentComparer
from dsio.sources.changes.grown_tables import describe_table, first_new_row, tables_to_describe
from dsio.sources.changes.matching import recognise_files
from dsio.sources.checks.annotations import check_beside_a_layout, check_beside_tables, check_no_unreadable_format
from dsio.sources.checks.hints import about_ignored, about_unused
from dsio.sources.detection import Layouts, SourceChoice, SourceDetector, tables_of_media
from dsio.sources.feed import ComparisonPurpose, Feed, Recognised
from dsio.sources.files import SourceFile, suffix
from dsio.sources.interface import Plan, PlanRequest, Tick
from dsio.sources.listing.incomplete import POINTER_SIZES, check_are_fetched
from dsio.sources.listing.option_files import list_beside
from dsio.sources.listing.patterns import Listing, fingerprint_of, list_sources
from dsio.sources.registry import LAYOUTS, load_layouts
from dsio.sources.tabular.checks import check_is_no_managed_table
from dsio.sources.tabular.source import TableSource, TableUnit
from dsio.sources.tar import is_tar
from dsio.storage import Storage, urls
from dsio.storage.file_index import FileIndex
from dsio.storage.parallel import in_threads
from dsio.table import layout
from dsio.table.inputs import url_of, urls_of
from dsio.table.records import Input

Location = urls.Location

_READS = {"auto": "tars, tables, images, audio or video", "tar": "tars", "folder": "images, audio or video"}
_input_url = attrgetter("input_url")


def _input(file: SourceFile) -> Input:
    url = path = file.url
    if "?" in url or "@" in url:  # Only then can it have a secret or a query.
        url = file.input_url
        path = urls.without_query(url)
    return Input(url, file.size, file.stamp, len(path) - len(file.name))


def source_urls(given: Location | Iterable[Location]) -> list[str]:
    """Return the absolute URLs of what the user gave as the source."""
    locations = [given] if isinstance(given, str | os.PathLike) else list(given)
    if not locations or not all(isinstance(path, str | os.PathLike) and os.fspath(path) for path in locations):
        raise OptionError("the source must be a path or URL, or a list of them")
    return [urls.absolute(location) for location in locations]


class FileFeed(Feed):
    """Lists the folders, files, globs and brace ranges that the user gave, and plans their conversion."""

    def __init__(self, places: list[str], options: ReadOptions, storage_options: dict[str, Any]) -> None:
        self._urls = places
        self._storage, self._options = Storage(storage_options), options
        self._beside: list[SourceFile] = []
        self._tables: list[SourceFile] = []
        self._folders: list[str] = []  # those that the source's files and media are listed from
        self._names_files = False
        self._fingerprint: int | None = None
        self._with_secrets: dict[str, str] = {}  # the URL to read, by the URL on record, which has no secrets
        self._contents = ContentComparer(self._storage, self._real_url)
        self._given = [*places, *(place for _, place in (*options.metadata, *options.media_root))]
        self._layouts = load_layouts(options.kind)
        super().__init__(
            names=[urls.identity(url) for url in self._urls],
            identity=[urls.without_secrets(url) for url in self._urls],
            operation="convert",
            input_noun="source file",
            is_pure=self._layouts.keys() == LAYOUTS.keys(),  # a plug-in's code may change between runs
            has_own_order=True,
        )

    def discover(self, output: str | None, tick: Tick) -> FileIndex[Input]:
        if output:
            _check_output_is_outside(output, self._urls)
        listing = list_sources(self._urls, self._storage, tick)
        self.files, self._fingerprint = listing.files, listing.fingerprint
        if output:
            _check_output_is_outside(output, listing.folders)
            _check_files_are_outside(output, self._urls, listing)
        self._names_files = _names_files(self._urls, listing)
        self._tables = tables_of_media(listing, self._options, self._storage, self._layouts)
        folders = [] if self._options.media_root else [urls.parent(table.url) for table in self._tables]
        self._folders = [*listing.folders, *folders, *(root for _, root in self._options.media_root)]
        self._beside = list_beside(self._options, folders, listing, output, self._storage, tick)
        inputs = FileIndex.concat([self.files, FileIndex.of(self._beside, SourceFile)]).map(_input, Input)
        if any(urls.identity(url) != url for url in self._given):
            _check_are_distinct(inputs)
            self._with_secrets = {file.input_url: file.url for file in (*self.files, *self._beside)}
        return inputs

    def is_surely_unchanged(self, tick: Tick) -> bool:
        # A source that has changed is listed once more, which in an object store would cost more than this saves.
        if self._tables or self._given != self._urls or not all(map(urls.is_local, self._urls)):
            return False
        return fingerprint_of(self._urls, self._storage, tick) == self._fingerprint

    def _real_url(self, url: str) -> str:
        return self._with_secrets.get(url, url)

    def _file_of(self, found: Input) -> SourceFile:
        return SourceFile(self._real_url(found.url), found.size, found.stamp, urls.base_name(found.url))

    def recognise(self, inputs: FileIndex[Input], recorded: FileIndex[Input], purpose: ComparisonPurpose) -> Recognised:
        def new_rows_from(found: Input, record: Input) -> int | None:
            if purpose is not ComparisonPurpose.APPEND:
                return None
            return first_new_row(self._storage, self._options, self._file_of(found), record)

        contents = None if purpose is ComparisonPurpose.CACHE else self._contents
        known = recognise_files(inputs, recorded, contents, new_rows_from)
        if purpose is ComparisonPurpose.APPEND and known.changed:
            _ignore_changed_summaries(known, inputs, self._layouts)
        return known

    def describe(self, inputs: Iterable[Input]) -> dict[str, str]:
        tables = tables_to_describe(inputs)
        fields = in_threads(partial(describe_table, self._storage, self._options), list(map(self._file_of, tables)))
        return dict(zip(map(url_of, tables), fields, strict=True))

    def landmarks(self) -> list[Input]:
        spread = [*self.files[:: max(1, len(self.files) // 4)], *self.files[-1:]]
        return [_input(file) for file in spread if file.size >= 0 and file.input_url == file.url]

    def plan(self, request: PlanRequest) -> Plan:
        request = replace(request, beside=self._beside, is_plain=self._options.kind != "auto" or self._names_files)
        detector = SourceDetector(request, self._layouts, self._urls, self._tables)
        return self._plan_with(detector.choose(), request)

    def _plan_with(self, choice: SourceChoice, listed: PlanRequest) -> Plan:
        kind, request = self._options.kind, listed.with_files(choice.contents.files)
        if choice.kind == "table" or not request.is_plain:
            check_is_no_managed_table(request)
        if isinstance(choice.source, TableSource) and not request.is_plain:
            check_beside_tables(request, choice.source.repository(request))
        if is_default := choice.kind in ("tar", "folder"):
            if not self._tables:
                _check_contains_no_dataset(listed)
            plan = choice.source.plan(request)
        else:
            request = request.in_memory()
            # The plug-in API promises a plain list. Built-in layouts get one too, which tests that API.
            given = request if choice.kind == "table" else request.with_files(cast(Any, list(request.files)))
            plan = self._checked(choice.source.plan(given), request, choice.kind)
        if not (plan.inputs or request.skip):
            if kind == "auto":
                check_no_unreadable_format(request.without_media, None)
            raise SourceError(self._about_nothing(request))
        inputs, plan.first_new_rows = FileIndex.of(plan.inputs), request.first_new_rows
        small = request.reachable_files.where(lambda file: file.size in POINTER_SIZES)
        suspects = small.where(lambda file: suffix(file) in KINDS or is_tar(file))
        check_are_fetched(request.reading.files, suspects.among(inputs, _input_url))
        if plan.ignored is None:
            plan.ignored = request.only_new(request.files).without(inputs, _input_url)
        if choice.kind in self._layouts and not request.is_plain:
            unread = [file for file in plan.ignored if suffix(file) not in choice.source.cache_extensions]
            check_beside_a_layout(request.reading, unread, choice.kind)
        reading, title = request.reading, choice.source.title or f"--kind {choice.kind}"
        plan.counts.ignored += len(plan.ignored) + len(choice.contents.passed_over) + reading.notes.ignored
        plan.warnings += [*choice.contents.warnings(), *reading.notes.warnings.values()]
        plan.warnings += about_ignored(reading, FileIndex.of(plan.ignored), plan.why_media_is_ignored, is_default)
        uses = choice.source.uses
        if not reading.columns.pushdown.is_stored_as_read:  # A map or a step can turn any source's text into paths.
            plan.trusted += tuple(urls.join(folder, "") for folder in self._folders if not urls.is_web(folder))
            uses = None if uses is None else (*uses, "media_root")
        if uses is not None:
            plan.warnings += about_unused(self._options, uses, title)
        if kind == "auto" and not is_default:
            plan.notes.insert(0, f"The source is read as {title} (--kind {choice.kind}).")
        return plan

    def _about_nothing(self, request: PlanRequest) -> str:
        kind, source = self._options.kind, f"the source {', '.join(self.names[:3])}"
        if not request.files:
            return f"{source} is empty"
        wanted = _READS.get(kind, f"files for --kind {kind}")
        return f"{source} holds no {wanted}, only files such as {request.files[0].name}"

    def _checked(self, plan: Plan, request: PlanRequest, kind: str) -> Plan:
        """Apply `--split` to the plan. Refuse invalid split names, and a plug-in's unlisted or ingested inputs."""
        inputs = list(dict.fromkeys(map(urls.identity, plan.inputs)))
        if kind not in ("table", *LAYOUTS):
            new = {file.input_url for file in (*self.files, *self._beside) if request.is_new(file)}
            if wrong := next((url for url in inputs if url not in new), None):
                raise SourceError(f"--kind {kind} reads {wrong}, which is not listed or is in the dataset already")
        split = request.reading.options.split
        units = [msgspec.structs.replace(unit, split=check_split_name(split or unit.split)) for unit in plan.units]
        splits = [split] if split else list(map(check_split_name, plan.splits))
        if kind == "table" and not any(file.archive for file in request.files):  # JSON does not restore their class.
            return replace(
                plan, units=FileIndex.on_disk(units, TableUnit), inputs=FileIndex.on_disk(inputs, str), splits=splits
            )
        return replace(plan, units=units, inputs=inputs, splits=splits)


def _names_files(sources: list[str], listing: Listing) -> bool:
    """Return whether the user selected specific files, as `00*.tar` does, and not a folder, a zip or `*.tar`."""
    takes_all = any("*" in source and not re.search(r"[\d\[]", urls.base_name(source)) for source in sources)
    return not (listing.folders or takes_all or any(suffix(file) == "zip" for file in listing.files))


def _ignore_changed_summaries(known: Recognised, inputs: FileIndex[Input], layouts: Layouts) -> None:
    """Mark changed files in summary folders, such as LeRobot's `meta/`, as moved, so that an append accepts them."""
    endings = tuple(source.summary_file for source in layouts.values() if source.summary_file)
    roots = tuple(f"{urls.parent(found.url)}/" for found in inputs if found.url.endswith(endings))
    known.moved = FileIndex.concat([known.moved, known.changed.where(lambda match: match[0].startswith(roots))])
    known.changed = known.changed.where(lambda match: not match[0].startswith(roots))


def _check_output_is_outside(output: str, sources: list[str]) -> None:
    for source in sources:
        if urls.is_within(output, source):
            raise SourceError(
                f"the output {urls.public(output)} lies inside the source {urls.public(source)}; "
                "name a folder outside it"
            )


def _check_files_are_outside(output: str, sources: list[str], listing: Listing) -> None:
    prefix, folders = f"{output}/", [urls.join(folder, "") for folder in listing.folders]
    if listing.folders == sources and not any(prefix.startswith(own) or own.startswith(prefix) for own in folders):
        return  # All files are in folders that have nothing to do with the output.
    if inside := next((file for file in listing.files if file.url.startswith(prefix)), None):
        raise SourceError(f"the source file {inside.input_url} lies inside the output; name another output")


def _check_are_distinct(inputs: FileIndex[Input]) -> None:
    for url, following in pairwise(urls_of(inputs).sorted()):
        if url == following:
            raise SourceError(f"{urls.public(url)} is given twice, with URLs that differ only in a secret; keep one")


def _check_contains_no_dataset(request: PlanRequest) -> None:
    shards = (file for file in request.without_media if file.name.endswith((".arrow", ".parquet")))
    if shard := next((file for file in shards if layout.is_shard(urls.base_name(file.name))), None):
        raise SourceError(
            f"the source holds a dataset that dsio stored ({shard.name}); "
            "give its folder alone as the source, or move it out of the source"
        )
