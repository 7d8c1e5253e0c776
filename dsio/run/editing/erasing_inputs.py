"""Erasing the names of deleted rows' own source files, such as JaneDoe.jpg, from the record of what went in.

An erased record still keeps its file out of later appends. So where a row does not tell which file it came from, every
file that may be its own is erased.
"""

import posixpath
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from dsio.features.media.kinds import kind_of
from dsio.run.arranging.recorded_hashes import COMPACTED
from dsio.run.editing.edit import EditContext
from dsio.run.editing.traces import Traces
from dsio.storage.file_index import FileIndex
from dsio.table.inputs import ERASED, erased, erased_url, with_inputs
from dsio.table.records import IngestRecord, Input

_OF_MANY_SAMPLES = re.compile(r"\.(tar|tgz|zip|parquet|arrow|feather|csv|tsv|jsonl|ndjson)(\.\w+)?$", re.IGNORECASE)


def may_be_own_file(record: Input) -> bool:
    """Return whether this may be a file of one sample, rather than a table, an archive or a generator's shard."""
    if not record.size:
        return False
    return record.rows == 1 or (not record.rows and not _OF_MANY_SAMPLES.search(record.url))


def _without_extension(path: str) -> str:
    return posixpath.splitext(path)[0]


class _FileNames:
    """The paths that deleted rows had. They may be relative, and transcoding may have changed their extensions."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._exact = set(paths)
        self._paths = set(map(_without_extension, self._exact))
        self._stems = set(map(posixpath.basename, self._paths))

    def match(self, record: Input) -> bool:
        """Return whether the file is one of these, or a caption or a label that is named after one."""
        if record.url in self._exact:
            return bool(record.size)
        path = _without_extension(record.url)
        stem = posixpath.basename(path)
        if not (may_be_own_file(record) and (stem in self._stems or _without_extension(stem) in self._stems)):
            return False
        parts = path.split("/")
        return not kind_of(record.url) or any("/".join(parts[start:]) in self._paths for start in range(len(parts)))


@dataclass
class _Found:
    """What the records of one intake have of the deleted rows."""

    urls: list[str] = field(default_factory=list)
    sizes: set[int] = field(default_factory=set)
    has_name: bool = False


def _search(inputs: Iterable[Input], names: _FileNames, sizes: Collection[int]) -> _Found:
    found = _Found()
    for record in inputs:
        if record.size in sizes and may_be_own_file(record):
            found.urls.append(record.url)
            found.sizes.add(record.size)
        found.has_name |= record.url.startswith(ERASED) or names.match(record)
    return found


def erase_inputs(
    context: EditContext,
    ingests: list[IngestRecord],
    recorded: Sequence[FileIndex[Input]],
    *,
    traces: list[tuple[str, Traces]],
    samples: Collection[str],
    remaining_units: Collection[str],
) -> list[IngestRecord]:
    """Return the intakes without the names of the deleted rows' files. `recorded` has the inputs of each.

    `traces` come with the units of their fragments, and `samples` are the names that `--dedupe` had for the rows.
    """
    paths = [path for _, found in traces for path in found.files]
    paths += [sample.rpartition(", ")[2] for sample in samples]
    sizes = {size for _, found in traces for size in found.copy_sizes}
    names = _FileNames(paths)
    searches = [_search(inputs, names, sizes) for inputs in recorded]
    copied_from = _FileNames(url for search in searches for url in search.urls)
    found_sizes = {size for search in searches for size in search.sizes}
    has_name = any(search.has_name for search in searches)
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

        def goes(record: Input) -> bool:
            if not record.size or record.url.startswith(ERASED):
                return False
            is_suspect = is_emptied or (is_untraced and may_be_own_file(record))
            return is_suspect or names.match(record) or copied_from.match(record)

        base_names = set(map(posixpath.basename, ingest.sources))
        count, named = 0, set()
        for record in filter(goes, inputs):
            count += 1
            named |= base_names & {record.base_name}
        if not count:
            return ingest
        sources = [
            erased_url(source) if is_emptied or posixpath.basename(source) in named else source
            for source in ingest.sources
        ]
        records = (erased(record) if goes(record) else record for record in inputs)
        ingest = replace(ingest, sources=sources, inputs=[], input_lists=[])
        return with_inputs(ingest, records, len(inputs), context.base.folder, context.target.new_attempt)

    return list(map(without_names, ingests, recorded))
