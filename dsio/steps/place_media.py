"""Carrying out the media rule on batches: checking, fetching and copying files, in bounded memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio import limits
from dsio.errors import MediaError, MissingDecoderError, SourceError, TypeMismatch
from dsio.features import columnar, types
from dsio.features.columnar import Ints
from dsio.features.media import codecs, segments
from dsio.features.media.encoded import StoredMedia
from dsio.features.types import Audio, Feature, File, Image, Video
from dsio.sources.batch import BATCH_BYTES, Batch, Fault, Faults, spans
from dsio.sources.files import SourceFile
from dsio.steps.interface import Step, StepContext
from dsio.steps.place_segments import CUT_BYTES_A_SECOND, Segments, split_column
from dsio.storage import urls
from dsio.storage.checksums import checksum
from dsio.storage.parallel import in_threads
from dsio.table import layout, media
from dsio.table.media_rule import Action, MediaRule
from dsio.table.records import StoredFile

_STREAMED_BYTES = 2**20


@dataclass
class PlaceMedia(Step):
    """The last step."""

    rule: MediaRule
    check: bool  # decode each distinct file of a unit once
    looks_up_beside_bytes: bool  # a tar member's name means nothing on this disk
    rejects_empty_files: bool = True  # off for rows that are stored already and only passed on

    def fingerprint(self) -> Any:
        return {"media": None if self.rule.mode == "auto" else self.rule.mode, "check_media": self.check}

    def run(self, batches: Iterator[Batch], context: StepContext) -> Iterator[Batch]:
        placer = _Placer(self, context)
        for batch in batches:
            yield from placer.place(batch)


class _Decision(NamedTuple):
    """About a value that is only a path."""

    action: Action
    url: str
    size: int
    name: str  # stored beside embedded bytes
    is_copy: bool  # it lies under some dataset's media/


class _Paths:
    """The values of a media column that are only a path, each distinct one once."""

    def __init__(self, column: pa.Array) -> None:
        data, paths = column.flatten()
        distinct = pc.if_else(data.is_null(), paths, None).dictionary_encode()
        self.distinct: list[str] = distinct.dictionary.to_pylist()
        self.indices = distinct.indices
        self.is_path = columnar.to_mask(distinct.is_valid())
        self.which = columnar.to_numpy(self.indices.drop_null())

    def blame(self, found: dict[int, Fault], rows: Ints, faults: Faults) -> None:
        for place in np.flatnonzero(np.isin(self.which, list(found))) if found else ():
            faults.setdefault(int(rows[self.is_path][place]), found[self.which[place]])


def _without_secrets(paths: pa.Array, has_bytes: pa.Array) -> pa.Array:
    """Hide the passwords and queries of URLs that lie beside their file's bytes, where they are only names."""
    if not pc.any(pc.match_substring(paths, "://")).as_py():
        return paths
    hidden = pa.array([path and urls.identity(path) for path in paths.to_pylist()], paths.type)
    return pc.if_else(has_bytes, hidden, paths)


def _empty_file(column: str, path: str | None) -> Fault:
    return Fault("empty file", f"column {column!r}: {urls.public(path) if path else 'the file'} is empty")


def _each_leaf(batch: Batch, change: Callable[[str, pa.Array, File, Ints], pa.Array]) -> Batch:
    def at_leaf(name: str, column: pa.Array, feature: Feature, rows: Ints) -> pa.Array:
        return change(name, column, feature, rows) if isinstance(feature, File) else column

    changed = {
        name: columnar.map_leaves(batch.columns[name], feature, partial(at_leaf, name))
        for name, feature in batch.features.items()
        if types.holds(feature, File)
    }
    return replace(batch, columns=batch.columns | changed)


class _Placer:
    """The step's state for one unit."""

    def __init__(self, step: PlaceMedia, context: StepContext) -> None:
        self._step, self._rule, self._context = step, step.rule, context
        self._decisions: dict[tuple[str, str], _Decision | Fault] = {}
        self._copies: dict[str, StoredFile | TypeMismatch] = {}
        self._whole: set[tuple[str, File]] = set()
        self._faults: dict[tuple[str, str, File], Fault] = {}
        self._segments = Segments(context.files, checks_ends=step.check)
        self._cuts_segments = self._rule.mode == "embed" and self._rule.output is not None

    def place(self, batch: Batch) -> Iterator[Batch]:
        weights = np.zeros(len(batch), np.int64)
        faults: Faults = {}
        self._decisions.clear()
        _each_leaf(batch, partial(self._survey, weights, faults))
        if faults:
            is_bad = np.isin(np.arange(len(batch)), list(faults))
            yield batch.with_faults(faults).filter(is_bad)
            batch, weights = batch.filter(~is_bad), weights[~is_bad]
        for start, stop in spans(weights, BATCH_BYTES - 2**17 if self._rule.output else _STREAMED_BYTES):
            self._context.check_stop()
            faults = {}
            yield _each_leaf(batch.slice(start, stop), partial(self._place, faults)).with_faults(faults)

    def _needs_content(self, kind: File) -> bool:
        """Tell whether a file of no bytes is a bad sample. A plain file may well be empty."""
        return self._step.rejects_empty_files and isinstance(kind, Image | Audio | Video)

    def _decide(self, column: str, kind: File, has_segments: bool, path: str) -> _Decision | Fault:
        files = self._context.files
        if layout.is_media(path) and path in self._context.sizes:  # a transcoded file, which is stored already
            return _Decision(Action.KEEP, path, self._context.sizes[path], path, is_copy=False)
        if known := files.known.get(path):
            url, size, name = path, known.size, known.name
        elif not self._context.may_open(path):
            reason = (
                f"column {column!r}: {urls.public(path)} is not looked up. Name a column of files *_file_name, or give "
                "the folder with --media-root"
            )
            return Fault("path leaves the source", reason)
        elif found := files.stat(url := urls.absolute(path)):
            size, name = found.size, urls.base_name(url)
        else:
            return Fault("missing file", f"column {column!r}: the file {urls.public(url)} does not exist")
        if size == 0 and self._needs_content(kind):
            return _empty_file(column, url)
        is_copy = not known and layout.media_checksum(url) is not None
        action = self._rule.action(
            url,
            in_archive=files.in_archive(url),
            is_video=isinstance(kind, Video),
            is_shared=column in self._context.shared_columns,
            is_copy=is_copy,
            has_segments=has_segments,
        )
        if action is Action.EMBED and size > limits.VALUE_BYTES and not has_segments:
            return Fault("too large", f"{name} is over 2 GB, which no row can hold; use --media copy")
        if action is Action.KEEP and self._rule.output and urls.without_secrets(url) != url:
            raise SourceError(
                f"the URL of {urls.public(url)} holds a password, token or signature, which is never stored, so the "
                "file could not be read later. Use --media embed or copy, or give the secret with --source-option"
            )
        if action is Action.KEEP and not known:  # a listed file's size is on record with the inputs
            self._context.sizes[url] = size
        return _Decision(action, url, size, name, is_copy)

    def _survey(self, weights: Ints, faults: Faults, name: str, column: pa.Array, kind: File, rows: Ints) -> pa.Array:
        """Decide about each path, and note what each row will weigh, before anything is read."""
        given, (column, ends) = column, split_column(column, kind)
        is_whole = np.ones(len(column), bool) if ends is None else columnar.to_mask(pc.equal(ends, ""))
        if self._needs_content(kind):
            data, names = column.flatten()
            for place in np.flatnonzero(columnar.to_mask(pc.equal(pc.binary_length(data), 0))).tolist():
                faults.setdefault(int(rows[place]), _empty_file(name, names[place].as_py()))
        if column.field("bytes").null_count:
            paths, decide = _Paths(column), partial(self._decide, name, kind, ends is not None)
            asks_a_store = any(
                not urls.is_local(it) and it not in self._context.files.known for it in paths.distinct[:1]
            )
            decisions = list(in_threads(decide, paths.distinct) if asks_a_store else map(decide, paths.distinct))
            self._decisions.update(zip(((name, path) for path in paths.distinct), decisions, strict=True))
            paths.blame({number: it for number, it in enumerate(decisions) if isinstance(it, Fault)}, rows, faults)
            sizes = [it.size if isinstance(it, _Decision) and it.action is Action.EMBED else 0 for it in decisions]
            np.add.at(weights, rows[paths.is_path], np.array(sizes, np.int64)[paths.which] * is_whole[paths.is_path])
            too_large = Fault("too large", "its files come to over 2 GB, which no row can hold; use --media copy")
            for row in np.flatnonzero(weights > limits.VALUE_BYTES).tolist():
                faults.setdefault(row, too_large)
        if ends is not None and self._rule.output:
            seconds = self._segments.check(kind, column, ends, rows, faults)
            if self._cuts_segments:
                np.add.at(weights, rows, (seconds * CUT_BYTES_A_SECOND).astype(np.int64))
        if self._step.check:
            for row, value in zip(rows.tolist(), column.to_pylist(), strict=True):
                if value and row not in faults and (fault := self._verdict(kind, value["bytes"], value["path"])):
                    faults[row] = fault
        return given

    def _verdict(self, kind: File, data: bytes | None, path: str) -> Fault | None:
        content = path if data is None else checksum(data)
        if (content, kind) in self._whole:
            return None
        if (content, path, kind) not in self._faults:  # by its path too, which the message names
            self._context.check_stop()
            try:
                codecs.check(StoredMedia(kind, data, path, self._context.files))
                self._whole.add((content, kind))
            except MissingDecoderError:
                raise
            except (MediaError, TypeMismatch) as error:
                self._faults[content, path, kind] = Fault("cannot be decoded", str(error))
        return self._faults.get((content, path, kind))

    def _place(self, faults: Faults, name: str, column: pa.Array, kind: File, rows: Ints) -> pa.Array:
        whole, ends = split_column(column, kind)
        if ends is None:
            return self._place_files(faults, name, column, rows, self._rule.copies_bytes)
        if self._cuts_segments:
            return self._place_files(faults, name, self._segments.cut(name, column, kind, rows, faults), rows, False)
        data, paths = self._place_files(faults, name, whole, rows, copies_bytes=True).flatten()
        return columnar.make_media(data, segments.join_all(paths, ends))

    def _place_files(self, faults: Faults, name: str, column: pa.Array, rows: Ints, copies_bytes: bool) -> pa.Array:
        new_data, new_paths = data, paths = column.flatten()
        if data.null_count < len(data):
            new_data, new_paths = self._with_bytes_placed(data, paths, copies_bytes)
        if data.null_count > column.null_count:
            bare = _Paths(column)
            decisions: list[Any] = [self._decisions[name, path] for path in bare.distinct]
            fetched, stored = self._embedded(decisions), [it.name for it in decisions]
            if fetched is None:
                contents, stored = self._carry_out(decisions)
                bad = {
                    n: Fault("cannot be unpacked", str(it))
                    for n, it in enumerate(contents)
                    if isinstance(it, TypeMismatch)
                }
                bare.blame(bad, rows, faults)
                fetched = pa.array([None if isinstance(it, TypeMismatch) else it for it in contents], pa.binary())
            if len(fetched) == len(column):
                new_data, new_paths = fetched, pa.array(stored, pa.string())
            else:
                new_data = pc.coalesce(fetched.take(bare.indices), new_data)
                new_paths = pc.coalesce(pa.array(stored, pa.string()).take(bare.indices), new_paths)
        return columnar.make_media(new_data, new_paths)

    def _embedded(self, decisions: list[_Decision]) -> pa.Array | None:
        """A shortcut for a folder of small files, which spares a copy under the interpreter's lock."""
        files = [(it.url, it.size) for it in decisions if it.action is Action.EMBED and not it.is_copy]
        return self._context.files.read_column(files) if len(files) == len(decisions) else None

    def _carry_out(self, decisions: list[_Decision]) -> tuple[list[bytes | TypeMismatch | None], list[str]]:
        """The bytes and the path that each decision gives."""
        fetched = iter(
            self._context.files.read_each([(it.url, it.size) for it in decisions if it.action is Action.EMBED])
        )
        contents = [next(fetched) if it.action is Action.EMBED else None for it in decisions]
        for decision, content in zip(decisions, contents, strict=True):
            if decision.is_copy and isinstance(content, bytes):
                media.check_copy(decision.url, checksum(content))
        paths = [it.name if it.action is Action.EMBED else it.url for it in decisions]
        to_copy = {n: it for n, it in enumerate(decisions) if it.action is Action.COPY and self._context.folder}
        for number, copy in zip(to_copy, self._overlapped(self._copy, list(to_copy.values())), strict=True):
            if isinstance(copy, TypeMismatch):
                contents[number] = copy
            else:
                paths[number] = copy.name
        return contents, paths

    def _overlapped(self, call: Callable[[Any], Any], items: list[Any]) -> Iterator[Any]:
        folder = self._context.folder
        return folder.overlapped(call, items) if folder and len(items) > 1 else map(call, items)

    def _copy(self, decision: _Decision) -> StoredFile | TypeMismatch:
        context, url = self._context, decision.url
        assert context.folder
        context.check_stop()
        if url not in self._copies:
            try:
                read_twice = (
                    [SourceFile(url, decision.size, "", decision.name)] if self._is_read_twice(decision) else []
                )
                with context.files.downloaded(read_twice, context.check_stop):
                    copy = media.copy_file(context.folder, context.files, url, decision.size, decision.is_copy)
                self._copies[url] = self._noted(copy)
            except TypeMismatch as error:
                self._copies[url] = error
        return self._copies[url]

    def _is_read_twice(self, decision: _Decision) -> bool:
        return decision.size > media.HELD_IN_MEMORY and not self._context.files.in_archive(decision.url)

    def _noted(self, copy: StoredFile) -> StoredFile:
        self._context.copied_bytes += copy.size
        self._context.sizes[copy.name] = copy.size
        return copy

    def _with_bytes_placed(self, data: pa.Array, paths: pa.Array, copies_bytes: bool) -> tuple[pa.Array, pa.Array]:
        """For the values that came with bytes."""
        if copies_bytes and (folder := self._context.folder):

            def copy(value: tuple[bytes | None, str | None]) -> str | None:
                return None if value[0] is None else self._noted(media.copy_bytes(folder, value[0], value[1])).name

            names = self._overlapped(copy, list(zip(data.to_pylist(), paths.to_pylist(), strict=True)))
            return pa.nulls(len(data), pa.binary()), pa.array(list(names), pa.string())
        if self._step.looks_up_beside_bytes:
            is_on_disk = columnar.to_mask(pc.and_(data.is_valid(), pc.starts_with(paths, "/"))).copy()
            for row in np.flatnonzero(is_on_disk):
                path = paths[row].as_py()
                is_on_disk[row] = self._rule.prefers_path(path) and codecs.file_has_content(path, data[row].as_py())
                if is_on_disk[row]:
                    self._context.sizes[path] = data[row].as_buffer().size
            if is_on_disk.any():
                data = pc.if_else(is_on_disk, None, data)
        return data, _without_secrets(paths, data.is_valid())
