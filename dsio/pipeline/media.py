"""Carrying out the media rule on batches: checking, fetching and copying files, in bounded memory."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio import limits
from dsio.errors import Misfit
from dsio.features import columnar, types
from dsio.features.columnar import Ints
from dsio.features.types import Feature, File
from dsio.pipeline.job import Job
from dsio.pipeline.media_check import MediaCheck
from dsio.pipeline.media_rule import Action, Step, may_drop_bytes, path_suffices, step_for
from dsio.sources.batch import BATCH_BYTES, Batch, Fault, Faults, spans
from dsio.sources.context import Context
from dsio.storage import urls
from dsio.storage.parallel import in_threads
from dsio.store import copies
from dsio.store.records import StoredFile

_STREAMED_BYTES = 2**20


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


class MediaPlacer:
    def __init__(self, job: Job, context: Context) -> None:
        self._job, self._context = job, context
        self._output = None if job.options.dry_run else job.output
        self._local_output = job.output is not None and job.output.is_local
        self._check = MediaCheck(context) if job.options.check_media else None
        self._steps: dict[tuple[str, str], Step | Fault] = {}
        self._copies: dict[str, StoredFile | Misfit] = {}
        self.copied: dict[str, StoredFile] = {}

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
            paths, decide = _Paths(column), partial(step_for, self._job, self._context.files, name, kind)
            asks_a_store = any(
                not urls.is_local(path) and path not in self._context.files.known for path in paths.distinct[:1]
            )
            steps = list(in_threads(decide, paths.distinct) if asks_a_store else map(decide, paths.distinct))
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
            actions, counts = np.array([step.action.value for step in steps])[bare.which], self._context.ledger.counts
            counts.referenced += int((actions == Action.KEEP.value).sum())
            counts.copied += int((actions == Action.COPY.value).sum())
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
        if self._job.options.media == "copy" and output:
            values = list(zip(data.to_pylist(), paths.to_pylist(), strict=True))
            names = self._overlapped(
                lambda it: None if it[0] is None else self._noted(copies.copy_bytes(output, *it)).name, values
            )
            counts.copied += len(data) - data.null_count
            return pa.nulls(len(data), pa.binary()), pa.array(list(names), pa.string())
        if may_drop_bytes(self._job):
            is_on_disk = columnar.to_mask(pc.and_(data.is_valid(), pc.starts_with(paths, "/"))).copy()
            for row in np.flatnonzero(is_on_disk):
                is_on_disk[row] = path_suffices(paths[row].as_py(), data[row].as_py())
            if is_on_disk.any():
                counts.referenced += int(is_on_disk.sum())
                return pc.if_else(is_on_disk, None, data), paths
        return data, paths
