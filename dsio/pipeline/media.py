"""The media rule: for each value, whether the row keeps its path, gets its bytes, or points at a copy."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio import limits
from dsio.errors import Misfit
from dsio.features import columnar, types
from dsio.features.columnar import Ints
from dsio.features.media.codecs import holds_bytes
from dsio.features.types import Feature, File, Video
from dsio.pipeline.job import Job
from dsio.pipeline.media_check import MediaCheck
from dsio.sources.batch import BATCH_BYTES, Batch, Fault, Faults, spans
from dsio.sources.context import Context
from dsio.storage import urls
from dsio.storage.parallel import in_threads
from dsio.store import copies, layout
from dsio.store.records import StoredFile

_STREAMED_BYTES = 2**20


class Action(Enum):
    KEEP = 1
    EMBED = 2
    COPY = 3


class Step(NamedTuple):
    action: Action
    url: str
    size: int
    name: str  # stored beside embedded bytes


class _Paths:
    """The values of a media column that are only a path, each distinct one once."""

    def __init__(self, column: pa.Array) -> None:
        self.data, self.paths = column.flatten()
        distinct = pc.if_else(self.data.is_null(), self.paths, None).dictionary_encode()
        self.distinct: list[str] = distinct.dictionary.to_pylist()
        self.indices = distinct.indices
        self.is_path = columnar.to_mask(distinct.is_valid())
        self.which = columnar.to_numpy(self.indices.drop_null())

    def blame(self, found: dict[int, Fault], rows: Ints, faults: Faults) -> None:
        for place in np.flatnonzero(np.isin(self.which, list(found))) if found else ():
            faults.setdefault(int(rows[self.is_path][place]), found[self.which[place]])


class MediaPlacer:
    def __init__(self, job: Job, context: Context) -> None:
        self._job, self._context, self._mode = job, context, job.options.media
        self._output = None if job.options.dry_run else job.output
        self._local_output = job.output is not None and job.output.is_local
        self._check = MediaCheck(context) if job.options.check_media else None
        self._steps: dict[tuple[str, str], Step | Fault] = {}
        self._copies: dict[str, StoredFile | Misfit] = {}
        self.copied: dict[str, StoredFile] = {}

    def _action(self, url: str, column: str, kind: File) -> Action:
        in_zip, output = self._context.files.in_zip(url), self._job.output
        if output is None:
            return Action.EMBED if in_zip else Action.KEEP
        if self._mode in ("embed", "copy"):
            return Action[self._mode.upper()]
        # A copy in another dataset may be deleted with it, and one in this dataset with the commit that it replaces.
        is_copy = url not in self._context.files.known and layout.media_checksum(url)
        if self._mode == "reference":
            return (
                Action.EMBED if in_zip else Action.COPY if is_copy and urls.is_within(url, output.url) else Action.KEEP
            )
        if self._local_output and urls.is_local(url) and not in_zip and not is_copy:
            return Action.KEEP
        return (
            Action.COPY
            if is_copy or column in self._job.copied or (isinstance(kind, Video) and not in_zip)
            else Action.EMBED
        )

    def _step(self, column: str, kind: File, path: str) -> Step | Fault:
        if known := self._context.files.known.get(path):
            url, size, name = path, known.size, known.name
        elif not (self._job.from_python or self._job.options.map):
            return Fault(
                "path leaves the source",
                f"column {column!r}: {path} is not looked up; name a column of files *_file_name",
            )
        elif found := self._context.files.stat(url := urls.absolute(path)):
            size, name = found.size, urls.base_name(url)
        else:
            return Fault("missing file", f"column {column!r}: the file {urls.public(url)} does not exist")
        action = self._action(url, column, kind)
        if action is Action.EMBED and size > limits.VALUE_BYTES:
            return Fault("too large", f"{name} is over 2 GB, which no row can hold; use --media copy")
        return Step(action, url, size, name)

    def _each_leaf(self, batch: Batch, change: Callable[[str, pa.Array, File, Ints], pa.Array]) -> Batch:
        def at_leaf(name: str, column: pa.Array, feature: Feature, rows: Ints) -> pa.Array:
            return change(name, column, feature, rows) if isinstance(feature, File) else column

        changed = {
            name: columnar.map_leaves(batch.columns[name], feature, partial(at_leaf, name))
            for name, feature in batch.features.items()
            if types.holds(feature, File)
        }
        return replace(batch, columns=batch.columns | changed)

    def __call__(self, batch: Batch) -> Iterator[Batch]:
        weights = np.zeros(len(batch), np.int64)
        faults: Faults = {}
        self._steps.clear()
        self._each_leaf(batch, partial(self._survey, weights, faults))
        weights = np.delete(weights, list(faults))
        batch = self._context.reject(batch, faults)
        for start, stop in spans(weights, BATCH_BYTES - 2**17 if self._job.output else _STREAMED_BYTES):
            self._context.ledger.check_stop()
            faults = {}
            yield self._context.reject(self._each_leaf(batch.slice(start, stop), partial(self._place, faults)), faults)

    def _survey(self, weights: Ints, faults: Faults, name: str, column: pa.Array, kind: File, rows: Ints) -> pa.Array:
        """Decide about each path, and note what each row will weigh, before anything is read."""
        if column.field("bytes").null_count:
            paths, step_for = _Paths(column), partial(self._step, name, kind)
            asks_a_store = any(
                not urls.is_local(path) and path not in self._context.files.known for path in paths.distinct[:1]
            )
            steps = list(in_threads(step_for, paths.distinct) if asks_a_store else map(step_for, paths.distinct))
            self._steps.update(zip(((name, path) for path in paths.distinct), steps, strict=True))
            paths.blame({number: step for number, step in enumerate(steps) if isinstance(step, Fault)}, rows, faults)
            sizes = np.array(
                [step.size if isinstance(step, Step) and step.action is Action.EMBED else 0 for step in steps], np.int64
            )
            np.add.at(weights, rows[paths.is_path], sizes[paths.which])
            for row in np.flatnonzero(weights > limits.VALUE_BYTES).tolist():
                faults.setdefault(
                    row, Fault("too large", "its files come to over 2 GB, which no row can hold; use --media copy")
                )
        if self._check:
            self._check(column, kind, rows, faults)
        return column

    def _place(self, faults: Faults, name: str, column: pa.Array, kind: File, rows: Ints) -> pa.Array:
        data, paths = column.flatten()
        new_data, new_paths = self._with_bytes_placed(data, paths) if data.null_count < len(data) else (data, paths)
        if data.null_count > column.null_count:
            bare = _Paths(column)
            steps: list[Any] = [self._steps[name, path] for path in bare.distinct]
            contents, stored = self._carry_out(steps)
            found = {
                number: Fault("cannot be unpacked", str(it))
                for number, it in enumerate(contents)
                if isinstance(it, Misfit)
            }
            bare.blame(found, rows, faults)
            fetched = pa.array(
                [None if isinstance(it, Misfit) else it for it in contents] if found else contents, pa.binary()
            )
            if len(fetched) == len(column):
                new_data, new_paths = fetched, pa.array(stored, pa.string())
            else:
                new_data = pc.coalesce(fetched.take(bare.indices), new_data)
                new_paths = pc.coalesce(pa.array(stored, pa.string()).take(bare.indices), new_paths)
            uses, counts = np.bincount(bare.which).tolist(), self._context.ledger.counts
            counts.referenced += sum(
                count for count, step in zip(uses, steps, strict=True) if step.action is Action.KEEP
            )
            counts.copied += sum(count for count, step in zip(uses, steps, strict=True) if step.action is Action.COPY)
        return columnar.make_media(new_data, new_paths)

    def _carry_out(self, steps: list[Step]) -> tuple[list[bytes | Misfit | None], list[str]]:
        """The bytes and the path that each step gives."""
        fetched = iter(
            self._context.files.read_each([(step.url, step.size) for step in steps if step.action is Action.EMBED])
        )
        contents = [next(fetched) if step.action is Action.EMBED else None for step in steps]
        paths = [step.name if step.action is Action.EMBED else urls.public(step.url) for step in steps]
        to_copy = {number: step for number, step in enumerate(steps) if step.action is Action.COPY and self._output}
        for number, copy in zip(to_copy, self._overlapped(self._copy, list(to_copy.values())), strict=True):
            if isinstance(copy, Misfit):
                contents[number] = copy
            else:
                paths[number] = copy.name
        return contents, paths

    def _overlapped(self, call: Callable[[Any], Any], items: list[Any]) -> Iterator[Any]:
        return map(call, items) if self._local_output or len(items) < 2 else in_threads(call, items)

    def _copy(self, step: Step) -> StoredFile | Misfit:
        assert self._output
        self._context.ledger.check_stop()
        if step.url not in self._copies:
            try:
                self._copies[step.url] = self._noted(
                    copies.copy_file(self._output, self._context.files, step.url, step.size)
                )
            except Misfit as error:
                self._copies[step.url] = error
        return self._copies[step.url]

    def _noted(self, copy: StoredFile) -> StoredFile:
        self._context.ledger.stored_bytes += copy.size
        return self.copied.setdefault(copy.name, copy)

    def _with_bytes_placed(self, data: pa.Array, paths: pa.Array) -> tuple[pa.Array, pa.Array]:
        """For the values that came with bytes."""
        output, counts = self._output, self._context.ledger.counts
        if self._mode == "copy" and output:
            values = list(zip(data.to_pylist(), paths.to_pylist(), strict=True))
            names = self._overlapped(
                lambda it: None if it[0] is None else self._noted(copies.copy_bytes(output, *it)).name, values
            )
            counts.copied += len(data) - data.null_count
            return pa.nulls(len(data), pa.binary()), pa.array(list(names), pa.string())
        # Only Python's paths are looked up: a tar member's name means nothing on this disk.
        if self._job.from_python and (self._mode == "reference" or (self._mode == "auto" and self._local_output)):
            is_on_disk = columnar.to_mask(pc.and_(data.is_valid(), pc.starts_with(paths, "/"))).copy()
            for row in np.flatnonzero(is_on_disk):
                path = paths[row].as_py()
                is_on_disk[row] = not layout.media_checksum(path) and holds_bytes(path, data[row].as_py())
            if is_on_disk.any():
                counts.referenced += int(is_on_disk.sum())
                return pc.if_else(is_on_disk, None, data), paths
        return data, paths
