"""What `convert` and `load_dataset` are fed from: files on a disk or a store, and the source that reads them."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import msgspec

from dsio.errors import OptionError, SourceError
from dsio.features.media.encoded import DISK
from dsio.features.media.kinds import KINDS
from dsio.sources.choosing import BUILT_IN, Chooser, tables_of_media
from dsio.sources.feed import Feed, Recognised
from dsio.sources.files import SourceFile, suffix
from dsio.sources.given import list_beside
from dsio.sources.hints import about_ignored, about_unused
from dsio.sources.interface import Plan, Request, SourceOptions, Tick
from dsio.sources.listing import list_sources
from dsio.sources.pointers import check_are_fetched
from dsio.sources.splits import check_split_name
from dsio.sources.tar import is_tar
from dsio.storage import Storage, urls
from dsio.table import layout
from dsio.table.records import Input

Location = str | os.PathLike[str]

_READS = {"auto": "tars, tables, images, audio or video", "tar": "tars", "folder": "images, audio or video"}
_NO_STAMP = ("", "0")
_COMPARED_BYTES = 2**15


def _input(file: SourceFile) -> Input:
    url = file.input_url
    return Input(url, file.size, file.stamp, len(urls.without_query(url)) - len(file.name))


def _tails(url: str) -> Iterator[str]:
    parts = url.split("/")
    return ("/".join(parts[start:]) for start in range(1, len(parts)))


def _is_other_content(found: Input, record: Input) -> bool:
    """Build tools give all files one time, and tars are padded to equal sizes. So look, while both are on this disk."""
    if not (os.path.isfile(found.url) and os.path.isfile(record.url)) or os.path.samefile(found.url, record.url):
        return False
    if os.path.getsize(record.url) != found.size:
        return False
    starts = {0, found.size // 2, max(0, found.size - _COMPARED_BYTES)}
    ranges = [(start, min(start + _COMPARED_BYTES, found.size)) for start in starts]
    first, second = (DISK.read_ranges([(it.url, *span) for span in ranges]) for it in (found, record))
    return first != second


def _find_moved(unknown: list[Input], absent: list[Input]) -> dict[str, Input]:
    """Pair files with records of the same size and stamp, where the name of either ends the other's path."""
    wanted = {(found.base_name, found.size, found.stamp) for found in unknown if found.stamp not in _NO_STAMP}
    by_name: defaultdict[tuple[str, int, str], list[Input]] = defaultdict(list)
    by_tail: defaultdict[tuple[str, int, str], list[Input]] = defaultdict(list)
    for record in absent:
        if (record.base_name, record.size, record.stamp) in wanted:
            by_name[record.url[record.root :], record.size, record.stamp].append(record)
            for tail in _tails(record.url):
                by_tail[tail, record.size, record.stamp].append(record)
    moved, taken = {}, set()
    for found in unknown if by_name else ():
        candidates = [it for tail in _tails(found.url) for it in by_name.get((tail, found.size, found.stamp), ())]
        candidates += by_tail.get((found.url[found.root :], found.size, found.stamp), ())
        free = (record for record in candidates if record.url not in taken)
        if match := next((record for record in free if not _is_other_content(found, record)), None):
            moved[found.url] = match
            taken.add(match.url)
    return moved


def source_urls(given: Location | Iterable[Location]) -> list[str]:
    """Of what the user gave as the source."""
    locations = [given] if isinstance(given, str | os.PathLike) else list(given)
    if not locations or not all(isinstance(it, str | os.PathLike) and os.fspath(it) for it in locations):
        raise OptionError("the source must be a path or URL, or a list of them")
    return [urls.absolute(location) for location in locations]


class FileFeed(Feed):
    """Folders, files, globs and brace ranges, as the user gave them."""

    def __init__(self, places: list[str], options: SourceOptions, storage_options: dict[str, Any]) -> None:
        self._urls = places
        self._storage, self._options = Storage(storage_options), options
        self._beside: list[SourceFile] = []
        self._tables: list[SourceFile] = []
        names = [urls.identity(url) for url in self._urls]
        super().__init__(
            names=names,
            identity=names,
            operation="convert",
            input_noun="source file",
            is_pure=options.kind in BUILT_IN,
        )

    def discover(self, output: str | None, tick: Tick) -> dict[str, Input]:
        if output:
            _check_apart(output, self._urls)
        listing = list_sources(self._urls, self._storage, tick)
        self.files = listing.files
        if output:
            _check_apart(output, listing.folders)
            if inside := next((file for file in listing.files if file.url.startswith(output + "/")), None):
                raise SourceError(f"the source file {inside.input_url} lies inside the output; name another output")
        self._tables = tables_of_media(listing, self._options, self._storage)
        folders = [] if self._options.media_root else [urls.parent(table.url) for table in self._tables]
        self._beside = list_beside(self._options, folders, listing, output, self._storage, tick)
        listing = replace(listing, files=listing.files + self._beside)
        for file in listing.files:
            if not file.url.isascii() and file.url.encode(errors="replace").decode() != file.url:
                raise SourceError(f"the name of {file.url!a} is not valid UTF-8; rename it")
        inputs = {found.url: found for found in map(_input, listing.files)}
        if len(inputs) < len(listing.files):
            twice = Counter(file.input_url for file in listing.files).most_common(1)[0][0]
            raise SourceError(f"{urls.public(twice)} is given twice, with URLs that differ only in a secret; keep one")
        return inputs

    def recognise(self, inputs: dict[str, Input], recorded: Iterable[Input]) -> Recognised:
        by_url, known = {record.url: record for record in recorded}, Recognised()
        for url, found in inputs.items():
            record = by_url.get(url)
            if record and (record.has_content_of(found) or (record.stamp in _NO_STAMP and record.size == found.size)):
                known.same[url] = record
            elif record:
                known.changed.append(url)
        if absent := [record for url, record in by_url.items() if url not in inputs]:
            moved = _find_moved([found for url, found in inputs.items() if url not in by_url], absent)
            known.same |= moved
            known.moved += moved
        return known

    def landmarks(self) -> list[Input]:
        spread = self.files[:: max(1, len(self.files) // 4)] + self.files[-1:]
        return [_input(file) for file in spread if file.size >= 0 and file.input_url == file.url]

    def plan(self, request: Request) -> Plan:
        request = replace(request, beside=self._beside)
        kind, chooser = self._options.kind, Chooser(request, self._urls, self._tables)
        choice = chooser.automatic() if kind == "auto" else chooser.named(kind)
        request = replace(request, files=choice.contents.files)
        if choice.kind in ("tar", "folder") and not self._tables:
            self._check_holds_no_dataset()
        plan = choice.source.plan(request)
        if choice.kind not in ("tar", "folder"):
            plan = self._checked(plan, request)
        if not (plan.inputs or request.skip):
            raise SourceError(self._about_nothing(request))
        inputs = set(plan.inputs)
        check_are_fetched(
            request.reading.files,
            chain(request.files, request.beside),
            lambda file: file.input_url in inputs and (suffix(file) in KINDS or is_tar(file)),
        )
        if plan.ignored is None:
            plan.ignored = [file for file in request.files if request.is_new(file) and file.input_url not in inputs]
        reading, title = request.reading, choice.source.title or f"--kind {choice.kind}"
        plan.counts.ignored += len(plan.ignored) + len(choice.contents.passed_over) + reading.notes.ignored
        plan.warnings += [*choice.warnings, *choice.contents.warnings(), *reading.notes.warnings.values()]
        plan.warnings += about_ignored(
            reading, plan.ignored, plan.why_media_is_ignored, choice.kind in ("tar", "folder")
        )
        if choice.source.uses is not None:
            plan.warnings += about_unused(self._options, choice.source.uses, title)
        if kind == "auto" and choice.kind not in ("tar", "folder"):
            plan.notes.insert(0, f"The source is read as {title} (--kind {choice.kind}).")
        return plan

    def _check_holds_no_dataset(self) -> None:
        shards = (it for it in self.files if it.name.endswith((".arrow", ".parquet")))
        if shard := next((it for it in shards if layout.is_shard(urls.base_name(it.name))), None):
            raise SourceError(
                f"the source holds a dataset that dsio stored ({shard.name}); "
                "give its folder alone as the source, or move it out of the source"
            )

    def _about_nothing(self, request: Request) -> str:
        kind, source = self._options.kind, f"the source {', '.join(self.names[:3])}"
        if not request.files:
            return f"{source} is empty"
        wanted = _READS.get(kind, f"files for --kind {kind}")
        return f"{source} holds no {wanted}, only files such as {request.files[0].name}"

    def _checked(self, plan: Plan, request: Request) -> Plan:
        """A plug-in's mistake must not double rows, or name a folder outside the dataset."""
        inputs = list(dict.fromkeys(map(urls.identity, plan.inputs)))
        new = {file.input_url for file in self.files + self._beside if request.is_new(file)}
        wrong = next((url for url in inputs if url not in new), None)
        if wrong and self._options.kind not in BUILT_IN:
            raise SourceError(
                f"--kind {self._options.kind} reads {wrong}, which is not listed or is in the dataset already"
            )
        split = request.reading.options.split
        units = [msgspec.structs.replace(unit, split=check_split_name(split or unit.split)) for unit in plan.units]
        splits = [split] if split else list(map(check_split_name, plan.splits))
        return replace(plan, units=units, inputs=inputs, splits=splits)


def _check_apart(output: str, sources: list[str]) -> None:
    for source in sources:
        if urls.is_within(output, source):
            raise SourceError(
                f"the output {urls.public(output)} lies inside the source {urls.public(source)}; "
                "name a folder outside it"
            )
