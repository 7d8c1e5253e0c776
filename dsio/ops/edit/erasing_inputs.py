"""Erases the names of deleted rows' source files, such as JaneDoe.jpg, from the ingest records.

An erased entry still keeps its file out of later appends. So if a row does not show which file it came from, every
file that may be its source is erased.
"""

import posixpath
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import chain

from msgspec.structs import replace

from dsio.media.kinds import kind_of
from dsio.ops.arrange.recorded_hashes import COMPACTED
from dsio.ops.edit.edit import EditContext
from dsio.ops.edit.traces import Traces
from dsio.storage.file_index import FileIndex
from dsio.storage.urls import without_extension
from dsio.table.inputs import ERASED, erased, erased_url, with_inputs
from dsio.table.records import IngestRecord, Input

_CONTAINER_EXTENSION = re.compile(r"\.(tar|tgz|zip|parquet|arrow|feather|csv|tsv|jsonl|ndjson)(\.\w+)?$", re.IGNORECASE)


def may_be_single_sample(record: Input) -> bool:
    """Return whether this may be a file of one sample, rather than a table, an archive or a generator's shard."""
    if not record.size:
        return False
    return record.rows == 1 or (not record.rows and not _CONTAINER_EXTENSION.search(record.url))


class _FileNames:
    """Matches inputs against deleted rows' paths, which may be relative or have a transcoded file's extension."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._exact = set(paths)
        self._paths = set(map(without_extension, self._exact))
        self._stems = set(map(posixpath.basename, self._paths))

    def match(self, record: Input) -> bool:
        """Return whether the file is one of the paths, or is a caption or label file that is named after one."""
        if record.url in self._exact:
            return bool(record.size)
        path = without_extension(record.url)
        stem = posixpath.basename(path)
        if not (may_be_single_sample(record) and (stem in self._stems or without_extension(stem) in self._stems)):
            return False
        parts = path.split("/")
        return not kind_of(record.url) or any("/".join(parts[start:]) in self._paths for start in range(len(parts)))


def erase_inputs(
    context: EditContext,
    ingests: list[IngestRecord],
    recorded: Sequence[FileIndex[Input]],
    traces: list[tuple[str, Traces]],
    samples: Collection[str],
    remaining_units: Collection[str],
) -> list[IngestRecord]:
    """Replace the names of the deleted rows' source files with hashes. `recorded` has each ingest's inputs.

    `traces` has (unit id, traces) for each fragment. `samples` are the rows' names in the dedupe records.
    """
    paths = [path for _, found in traces for path in found.files]
    paths += [sample.rpartition(", ")[2] for sample in samples]
    sizes = {size for _, found in traces for size in found.copy_sizes}
    names = _FileNames(paths)
    same_size: list[Input] = []  # a copied file has lost its name, so its source is recognized by its size
    has_name = False
    for record in chain.from_iterable(recorded):
        if record.size in sizes and may_be_single_sample(record):
            same_size.append(record)
        has_name |= record.url.startswith(ERASED) or names.match(record)
    copied_from, found_sizes = _FileNames(record.url for record in same_size), {record.size for record in same_size}
    untraced_units = {
        unit
        for unit, found in traces
        if found.has_anonymous_rows or not found_sizes.issuperset(found.copy_sizes) or (found.files and not has_name)
    }
    touched_units = {unit for unit, _ in traces}

    def without_names(ingest: IngestRecord, inputs: FileIndex[Input]) -> IngestRecord:
        units = {COMPACTED, *(unit.id for unit in ingest.units)}
        is_emptied = units.isdisjoint(remaining_units) and not units.isdisjoint(touched_units)
        is_untraced = not units.isdisjoint(untraced_units)

        def must_erase(record: Input) -> bool:
            if not record.size or record.url.startswith(ERASED):
                return False
            is_suspect = is_emptied or (is_untraced and may_be_single_sample(record))
            return is_suspect or names.match(record) or copied_from.match(record)

        base_names = set(map(posixpath.basename, ingest.sources))
        count, named = 0, set()
        for record in filter(must_erase, inputs):
            count += 1
            named |= base_names & {record.base_name}
        if not count:
            return ingest
        sources = [
            erased_url(source) if is_emptied or posixpath.basename(source) in named else source
            for source in ingest.sources
        ]
        records = (erased(record) if must_erase(record) else record for record in inputs)
        ingest = replace(ingest, sources=sources, inputs=[], input_lists=[])
        return with_inputs(ingest, records, len(inputs), context.base.folder, context.target.new_attempt)

    return list(map(without_names, ingests, recorded))
