"""Embeds, copies or references each media file as `--media` says, in bounded memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio import limits
from dsio.batch import BATCH_BYTES, Batch, Fault, Faults, spans
from dsio.errors import SourceError, TypeMismatch
from dsio.media import codecs, segments
from dsio.media.encoded import StoredMedia
from dsio.schema import columnar
from dsio.schema.columnar import Ints, Mask
from dsio.schema.types import Audio, File, Image, Video
from dsio.sources.files import SourceFile
from dsio.steps.interface import Phase, Step, StepContext, Traits
from dsio.steps.media import map_media, media_in, or_fault
from dsio.steps.place_segments import SEGMENT_BYTES_PER_SECOND, Segments, split_segments
from dsio.steps.remembered import position_of, remembered
from dsio.storage import urls
from dsio.storage.checksums import checksum
from dsio.storage.parallel import in_threads
from dsio.table import layout, media
from dsio.table.media_rule import Action, MediaRule
from dsio.table.records import StoredFile

_STREAMED_BYTES = 2**20


@dataclass
class PlaceMedia(Step):
    """Checks each media file, and embeds, copies or references it as `rule` says. This is the last step."""

    rule: MediaRule
    check: bool  # decodes each distinct file of a unit once
    looks_up_beside_bytes: bool  # the path next to embedded bytes may be a local file, unlike a tar member's name
    rejects_empty_files: bool = True  # off for stored rows that are only passed on

    def __post_init__(self) -> None:
        self.traits = Traits(
            phase=Phase.FINISH,
            opens_media=self.check,
            reads_whole=(File,) if self.check else (),
            is_gil_bound=self.check,
            may_drop_rows=False,
        )

    def fingerprint(self) -> Any:
        return {"media": None if self.rule.mode == "auto" else self.rule.mode, "check_media": self.check}

    def run(self, batches: Iterator[Batch], context: StepContext) -> Iterator[Batch]:
        placer = _Placer(self, context)
        for batch in batches:
            yield from placer.place(batch)


class _Decision(msgspec.Struct, frozen=True, gc=False):
    """Says whether to embed, copy or reference the file behind a media value that has a path and no bytes."""

    action: Action
    url: str
    size: int
    name: str  # the path to store next to embedded bytes
    is_copy: bool  # the file is in the media/ folder of some dataset
    is_on_disk: bool = False  # it is local, and in no archive


class _Paths:
    """Indexes the distinct paths among the values of a media column that have no bytes."""

    def __init__(self, column: pa.Array) -> None:
        data, paths = column.flatten()
        if data.null_count < len(data):
            paths = pc.if_else(data.is_null(), paths, None)
        distinct = paths.dictionary_encode()
        self.distinct: list[str] = distinct.dictionary.to_pylist()
        self.indices = distinct.indices

    @cached_property
    def is_path(self) -> Mask:
        return columnar.to_mask(self.indices.is_valid())

    @cached_property
    def which(self) -> Ints:
        """Returns the index in `distinct` of each value that is a path."""
        return columnar.to_numpy(self.indices.drop_null())

    def add_faults(self, results: Sequence[object], rows: Ints, faults: Faults) -> None:
        """Take one result for each distinct path, and copy each `Fault` among them to the rows that have its path."""
        found = {index: result for index, result in enumerate(results) if isinstance(result, Fault)}
        for index in np.flatnonzero(np.isin(self.which, list(found))) if found else ():
            faults.setdefault(int(rows[self.is_path][index]), found[self.which[index]])


def _without_secrets(paths: pa.Array, has_bytes: pa.Array) -> pa.Array:
    """Remove passwords and queries from the URLs of embedded files, where a URL serves only as a name."""
    if not pc.any(pc.match_substring(paths, "://")).as_py():
        return paths
    hidden = pa.array([path and urls.identity(path) for path in paths.to_pylist()], paths.type)
    return pc.if_else(has_bytes, hidden, paths)


def _empty_file(column: str, path: str | None) -> Fault:
    return Fault("empty file", f"column {column!r}: {urls.public(path) if path else 'the file'} is empty")


class _Placer:
    """Places the media of one unit, and remembers which files it has checked and copied."""

    def __init__(self, step: PlaceMedia, context: StepContext) -> None:
        self._step, self._rule, self._context, self._store = step, step.rule, context, context.media
        self._decisions: defaultdict[str, dict[str, _Decision | Fault]] = defaultdict(dict)  # by column and path
        self._copies: dict[str, StoredFile | TypeMismatch] = {}
        self._last_copy: tuple[tuple[bytes, str | None], str] | None = None
        self._intact: set[tuple[str, File]] = set()
        self._faults: dict[tuple[str, str, File], Fault] = {}
        self._segments = Segments(context, checks_ends=step.check)
        self._extracts_segments = self._rule.mode == "embed" and self._rule.output is not None

    def place(self, batch: Batch) -> Iterator[Batch]:
        weights = np.zeros(len(batch), np.int64)
        faults: Faults = {}
        self._decisions.clear()
        for name, column, kind, rows in media_in(batch):
            self._survey(weights, faults, name, column, kind, rows)
            if self._step.check:
                self._check_all(batch, faults, split_segments(column, kind)[0], kind, rows)
        if faults:
            is_bad = np.isin(np.arange(len(batch)), list(faults))
            yield batch.with_faults(faults).filter(is_bad)
            batch, weights = batch.filter(~is_bad), weights[~is_bad]
        for start, stop in spans(weights, BATCH_BYTES - 2**17 if self._rule.output else _STREAMED_BYTES):
            self._context.check_stop()
            faults = {}
            yield map_media(batch.slice(start, stop), partial(self._place, faults)).with_faults(faults)

    def _needs_content(self, kind: File) -> bool:
        """Return whether an empty file of this type is a bad sample. A plain `File` may be empty."""
        return self._step.rejects_empty_files and isinstance(kind, Image | Audio | Video)

    def _action(self, column: str, kind: File, has_segments: bool, url: str, in_archive: bool, is_copy: bool) -> Action:
        return self._rule.action(
            url,
            in_archive=in_archive,
            is_video=isinstance(kind, Video),
            is_shared=column in self._store.shared_columns,
            is_copy=is_copy,
            has_segments=has_segments,
        )

    def _decide_all(self, column: str, kind: File, has_segments: bool, paths: list[str]) -> list[_Decision | Fault]:
        """Call `_decide` for the paths, except that the ordinary listed files on a local disk all share one action."""
        decide, known = partial(self._decide, column, kind, has_segments), self._context.files.known
        if paths and not urls.is_local(paths[0]) and paths[0] not in known:
            return list(in_threads(decide, paths))
        action = self._action(column, kind, has_segments, "/", in_archive=False, is_copy=False)
        return [
            _Decision(action, path, file.size, file.name, is_copy=False, is_on_disk=True)
            if file and path[0] == "/" and not file.archive and 0 < file.size <= limits.VALUE_BYTES
            else decide(path)
            for path, file in zip(paths, map(known.get, paths), strict=True)
        ]

    def _decide(self, column: str, kind: File, has_segments: bool, path: str) -> _Decision | Fault:
        """Decide whether to embed, copy or reference a path, or return the reason why the path is bad."""
        files = self._context.files
        if layout.is_media(path) and path in self._store.sizes:  # The transcoder has stored this file already.
            return _Decision(Action.KEEP, path, self._store.sizes[path], path, is_copy=False)
        if known := files.known.get(path):
            url, size, name = path, known.size, known.name
        elif not self._context.may_open(path):
            return self._store.refusal(column, path)
        elif found := files.stat(url := urls.absolute(path)):
            size, name = found.size, urls.base_name(url)
        else:
            return Fault("missing file", f"column {column!r}: the file {urls.public(url)} does not exist")
        if size == 0 and self._needs_content(kind):
            return _empty_file(column, url)
        is_copy = not known and layout.media_checksum(url) is not None
        action = self._action(column, kind, has_segments, url, files.in_archive(url), is_copy)
        if action is Action.EMBED and size > limits.VALUE_BYTES and not has_segments:
            return Fault("too large", f"{name} is over 2 GB, which no row can hold; use --media copy")
        if action is Action.KEEP and self._rule.output and urls.without_secrets(url) != url:
            raise SourceError(
                f"the URL of {urls.public(url)} holds a password, token or signature, which is never stored, so the "
                "file could not be read later. Use --media embed or copy, or give the secret with --source-option"
            )
        if action is Action.KEEP and not known:  # The size of a listed file is recorded with the inputs.
            self._store.sizes[url] = size
        return _Decision(action, url, size, name, is_copy, url.startswith("/") and not files.in_archive(url))

    def _survey(self, weights: Ints, faults: Faults, name: str, column: pa.Array, kind: File, rows: Ints) -> None:
        """Decide how to store each path, add each row's embedded size to `weights`, and add bad media to `faults`."""
        column, suffixes = split_segments(column, kind)
        is_whole = np.ones(len(column), bool) if suffixes is None else columnar.to_mask(pc.equal(suffixes, ""))
        if self._needs_content(kind):
            data, names = column.flatten()
            for index in np.flatnonzero(columnar.to_mask(pc.equal(pc.binary_length(data), 0))).tolist():
                faults.setdefault(int(rows[index]), _empty_file(name, names[index].as_py()))
        if column.field("bytes").null_count:
            paths, embed = _Paths(column), Action.EMBED
            decisions = self._decide_all(name, kind, suffixes is not None, paths.distinct)
            self._decisions[name].update(zip(paths.distinct, decisions, strict=True))
            paths.add_faults(decisions, rows, faults)
            sizes = [found.size if type(found) is _Decision and found.action is embed else 0 for found in decisions]
            np.add.at(weights, rows[paths.is_path], np.array(sizes, np.int64)[paths.which] * is_whole[paths.is_path])
            too_large = Fault("too large", "its files come to over 2 GB, which no row can hold; use --media copy")
            for row in np.flatnonzero(weights > limits.VALUE_BYTES).tolist():
                faults.setdefault(row, too_large)
        if suffixes is not None and self._rule.output:
            seconds = self._segments.check(kind, column, suffixes, rows, faults)
            if self._extracts_segments:
                np.add.at(weights, rows, (seconds * SEGMENT_BYTES_PER_SECOND).astype(np.int64))

    def _check_all(self, batch: Batch, faults: Faults, column: pa.Array, kind: File, rows: Ints) -> None:
        """Decode the whole files of a column, and add the bad ones to `faults`."""
        for row, value in zip(rows.tolist(), column.to_pylist(), strict=True):
            if not value or row in faults:
                continue
            if fault := self._check(kind, value["bytes"], value["path"], position_of(batch, row)):
                faults[row] = fault

    def _check(self, kind: File, data: bytes | None, path: str, position: int) -> Fault | None:
        """Decode a file unless the same content was checked before, and return its fault if it is bad."""
        content = path if data is None else checksum(data)
        if (content, kind) in self._intact:
            return None
        if (content, path, kind) not in self._faults:  # The path is part of the key because the message names it.
            self._context.check_stop()
            call = partial(or_fault, codecs.check, StoredMedia(kind, data, path, self._context.files))
            is_shared = data is None and isinstance(kind, Audio | Video) and kind.has_segments
            fault = remembered(self._context, "check", position, f"{content} {path} {kind}", call, bool, is_shared)
            if isinstance(fault, Fault):
                self._faults[content, path, kind] = fault
            else:
                self._intact.add((content, kind))
        return self._faults.get((content, path, kind))

    def _place(self, faults: Faults, name: str, column: pa.Array, kind: File, rows: Ints) -> pa.Array:
        whole, suffixes = split_segments(column, kind)
        if suffixes is None:
            return self._place_files(faults, name, column, rows, self._rule.copies_bytes)
        if self._extracts_segments:
            extracted = self._segments.extract(name, column, kind, rows, faults)
            return self._place_files(faults, name, extracted, rows, copies_bytes=False)
        data, paths = self._place_files(faults, name, whole, rows, copies_bytes=True).flatten()
        return columnar.make_media(data, segments.join_all(paths, suffixes))

    def _place_files(self, faults: Faults, name: str, column: pa.Array, rows: Ints, copies_bytes: bool) -> pa.Array:
        new_data, new_paths = data, paths = column.flatten()
        if data.null_count < len(data):
            new_data, new_paths = self._with_bytes_placed(data, paths, copies_bytes)
        if data.null_count > column.null_count:
            referenced = _Paths(column)
            decisions: list[Any] = list(map(self._decisions[name].__getitem__, referenced.distinct))
            fetched, stored = self._read_directly(decisions), [decision.name for decision in decisions]
            if fetched is None:
                contents, stored = self._execute(decisions)
                results = [
                    Fault("cannot be unpacked", str(content)) if isinstance(content, TypeMismatch) else content
                    for content in contents
                ]
                referenced.add_faults(results, rows, faults)
                fetched = pa.array([None if isinstance(result, Fault) else result for result in results], pa.binary())
            if len(fetched) == len(column):
                new_data, new_paths = fetched, pa.array(stored, pa.string())
            else:
                new_data = pc.coalesce(fetched.take(referenced.indices), new_data)
                new_paths = pc.coalesce(pa.array(stored, pa.string()).take(referenced.indices), new_paths)
        return columnar.make_media(new_data, new_paths)

    def _read_directly(self, decisions: list[_Decision]) -> pa.Array | None:
        """Read files straight into an array, saving a copy under the GIL. None unless all are local and to embed."""
        embed = Action.EMBED  # Python 3.11 is slow to look up the member of an enum.
        files = [
            (found.url, found.size)
            for found in decisions
            if found.action is embed and found.is_on_disk and not found.is_copy
        ]
        return self._context.files.read_column(files) if len(files) == len(decisions) else None

    def _execute(self, decisions: list[_Decision]) -> tuple[list[bytes | TypeMismatch | None], list[str]]:
        """Read or copy each file, and return the bytes and the path to store for each decision."""
        embedded = [(decision.url, decision.size) for decision in decisions if decision.action is Action.EMBED]
        fetched = iter(self._context.files.read_each(embedded))
        contents = [next(fetched) if decision.action is Action.EMBED else None for decision in decisions]
        for decision, content in zip(decisions, contents, strict=True):
            if decision.is_copy and isinstance(content, bytes):
                media.check_copy(decision.url, checksum(content))
        paths = [decision.name if decision.action is Action.EMBED else decision.url for decision in decisions]
        if self._store.folder:
            to_copy = {index: decision for index, decision in enumerate(decisions) if decision.action is Action.COPY}
            for index, copy in zip(to_copy, self._in_parallel(self._copy, list(to_copy.values())), strict=True):
                if isinstance(copy, TypeMismatch):
                    contents[index] = copy
                else:
                    paths[index] = copy.name
        return contents, paths

    def _in_parallel(self, call: Callable[[Any], Any], items: list[Any]) -> Iterator[Any]:
        folder = self._store.folder
        return folder.map_requests(call, items) if folder and len(items) > 1 else map(call, items)

    def _copy(self, decision: _Decision) -> StoredFile | TypeMismatch:
        """Copy a file into the dataset once. A large file is read twice, so a remote one is downloaded first."""
        files, url, size = self._context.files, decision.url, decision.size
        assert self._store.folder
        self._context.check_stop()
        if url not in self._copies:
            is_read_twice = size > media.HELD_IN_MEMORY and not files.in_archive(url)
            to_download = [SourceFile(url, size, "", decision.name)] if is_read_twice else []
            try:
                with files.downloaded(to_download, self._context.check_stop):
                    copy = media.copy_file(self._store.folder, files, url, size, decision.is_copy)
                self._copies[url] = self._store.record_copy(copy)
            except TypeMismatch as error:
                self._copies[url] = error
        return self._copies[url]

    def _with_bytes_placed(self, data: pa.Array, paths: pa.Array, copies_bytes: bool) -> tuple[pa.Array, pa.Array]:
        """Embed or copy in-memory media, or reference its local file. Return the bytes and paths to store."""
        if copies_bytes and (folder := self._store.folder):

            def copy(value: tuple[bytes | None, str | None]) -> str | None:
                data, path = value
                if data is None:
                    return None
                if not (last := self._last_copy) or last[0] != value:  # All clips of a recording have the same bytes.
                    name = self._store.record_copy(media.copy_bytes(folder, data, path)).name
                    last = self._last_copy = (data, path), name
                return last[1]

            names = self._in_parallel(copy, list(zip(data.to_pylist(), paths.to_pylist(), strict=True)))
            return pa.nulls(len(data), pa.binary()), pa.array(list(names), pa.string())
        if self._step.looks_up_beside_bytes:
            is_on_disk = columnar.to_mask(pc.and_(data.is_valid(), pc.starts_with(paths, "/"))).copy()
            for row in np.flatnonzero(is_on_disk):
                path = paths[row].as_py()
                is_on_disk[row] = self._rule.prefers_path(path) and codecs.file_has_content(path, data[row].as_py())
                if is_on_disk[row]:
                    self._store.sizes[path] = data[row].as_buffer().size
            if is_on_disk.any():
                data = pc.if_else(is_on_disk, None, data)
        return data, _without_secrets(paths, data.is_valid())
