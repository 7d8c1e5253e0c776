"""What `convert` and `load_dataset` are fed from: files on a disk or a store, and the source that reads them."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import msgspec

from dsio.errors import OptionError, SourceError
from dsio.features.media.encoded import DISK
from dsio.features.media.kinds import KINDS
from dsio.sizes import counted
from dsio.sources.feed import Feed, Recognised
from dsio.sources.files import SourceFile
from dsio.sources.folder import FolderSource
from dsio.sources.folder.media_kinds import suffix
from dsio.sources.interface import Plan, Request, Source, Tick
from dsio.sources.listing import list_sources
from dsio.sources.splits import check_split_name
from dsio.sources.tar import TarSource, is_tar
from dsio.storage import Storage, urls
from dsio.table import layout
from dsio.table.records import Input

Location = str | os.PathLike[str]

BUILT_IN = {
    "auto": "tars, images, audio or video",
    "tar": "tars",
    "folder": "images, audio or video",
}  # what each reads
_NO_STAMP = ("", "0")
_COMPARED_BYTES = 2**15


def plug_in(kind: Any) -> Source:
    """The source that an installed package has registered under this name."""
    from importlib.metadata import entry_points

    known = {entry.name: entry for entry in entry_points(group="dsio.sources")}
    if not isinstance(kind, str) or kind not in known:
        raise OptionError(f"--kind takes {' or '.join([*BUILT_IN, *sorted(known)])}, not {kind!r}")
    try:
        found = known[kind].load()
    except (ImportError, AttributeError, SyntaxError) as error:
        raise OptionError(f"cannot load {known[kind].value} for --kind {kind}: {error}") from None
    if not (isinstance(found, type) and issubclass(found, Source)):
        raise OptionError(f"{known[kind].value}, which --kind {kind} names, is no subclass of dsio.Source")
    return found()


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


class FileFeed(Feed):
    """Folders, files, globs and brace ranges, as the user gave them."""

    def __init__(self, given: Location | Iterable[Location], kind: str, storage_options: dict[str, Any]) -> None:
        locations = [given] if isinstance(given, str | os.PathLike) else list(given)
        if not locations or not all(isinstance(it, str | os.PathLike) and os.fspath(it) for it in locations):
            raise OptionError("the source must be a path or URL, or a list of them")
        self._urls = [urls.absolute(location) for location in locations]
        self._storage, self._kind = Storage(storage_options), kind
        self._plug_in = None if kind in BUILT_IN else plug_in(kind)
        names = [urls.identity(url) for url in self._urls]
        super().__init__(
            names=names,
            identity=names,
            operation="convert",
            input_noun="source file",
            is_pure=self._plug_in is None,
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

    def _source(self) -> Source:
        if self._plug_in:
            return self._plug_in
        if self._kind == "tar" or (self._kind == "auto" and any(map(is_tar, self.files))):
            return TarSource(named=self._urls)
        return FolderSource()

    def plan(self, request: Request) -> Plan:
        shards = (it for it in self.files if it.name.endswith((".arrow", ".parquet")))
        if shard := next((it for it in shards if layout.is_shard(urls.base_name(it.name))), None):
            raise SourceError(
                f"the source holds a dataset that dsio stored ({shard.name}); "
                "open that with dsio.load_from_disk, or move it out of the source"
            )
        plan = self._source().plan(request)
        if self._plug_in:
            plan = self._checked(plan, request)
        if not (plan.inputs or request.skip):
            wanted = BUILT_IN.get(self._kind, f"files for --kind {self._kind}")
            what = f"holds no {wanted}, only files such as {self.files[0].name}" if self.files else "is empty"
            raise SourceError(f"the source {', '.join(self.names[:3])} {what}")
        if plan.ignored is None:
            inputs = set(plan.inputs)
            plan.ignored = [file for file in self.files if request.is_new(file) and file.input_url not in inputs]
        plan.counts.ignored += len(plan.ignored) + request.reading.notes.ignored
        plan.warnings += request.reading.notes.warnings.values()
        plan.warnings += _about_ignored(plan.ignored, plan.why_media_is_ignored)
        return plan

    def _checked(self, plan: Plan, request: Request) -> Plan:
        """A plug-in's mistake must not double rows, or name a folder outside the dataset."""
        inputs = list(dict.fromkeys(map(urls.identity, plan.inputs)))
        new = {file.input_url for file in self.files if request.is_new(file)}
        if wrong := next((url for url in inputs if url not in new), None):
            raise SourceError(f"--kind {self._kind} reads {wrong}, which is not listed or is in the dataset already")
        split = request.reading.options.split
        units = [msgspec.structs.replace(unit, split=check_split_name(split or unit.split)) for unit in plan.units]
        splits = [split] if split else list(map(check_split_name, plan.splits))
        return replace(plan, units=units, inputs=inputs, splits=splits)


def _about_ignored(ignored: list[SourceFile], why_media: str) -> Iterator[str]:
    media_suffixes = KINDS.keys() - {"ts"}  # which is more often TypeScript
    if media := [file for file in ignored if suffix(file) in media_suffixes]:
        yield f"ignored {counted(len(media), 'media file')} {why_media}, such as {media[0].name}"
    others = [file for file in ignored if suffix(file) not in media_suffixes]
    if others := [it for it in others if not urls.base_name(it.name).upper().startswith(("README", "LICEN"))]:
        yield f"ignored {counted(len(others), 'file')} outside any sample, such as {others[0].name}"


def _check_apart(output: str, sources: list[str]) -> None:
    for source in sources:
        if urls.is_within(output, source):
            raise SourceError(
                f"the output {urls.public(output)} lies inside the source {urls.public(source)}; "
                "name a folder outside it"
            )
