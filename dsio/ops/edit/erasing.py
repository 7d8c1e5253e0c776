"""Rewrites a dataset's records without any trace of the deleted rows."""

from collections.abc import Collection

from msgspec.structs import replace

from dsio.errors import DatasetError
from dsio.ops.arrange.recorded_hashes import COMPACTED, hashed_columns
from dsio.ops.edit.edit import EditContext
from dsio.ops.edit.erasing_hashes import erase_hashes
from dsio.ops.edit.erasing_inputs import erase_inputs, may_be_single_sample
from dsio.ops.edit.traces import QuoteMatcher, TraceKinds, Traces
from dsio.schema import types
from dsio.schema.types import File
from dsio.storage import urls
from dsio.table import layout
from dsio.table.files import read_links, read_record, write_record
from dsio.table.inputs import read_inputs
from dsio.table.media import linked_paths, links_of
from dsio.table.migrations import format1
from dsio.table.provenance.recipes import recipe_of
from dsio.table.records import Fragment, IngestRecord, Rejection, RejectionFile, StoredFile, UnitRecord
from dsio.table.scans.scan import rows_of

_ERASED = "erased"


class Eraser:
    """Removes the names, hashes and quoted text of deleted rows from a version's ingest records."""

    def __init__(self, context: EditContext) -> None:
        self._context, self._folder = context, context.base.folder
        self._ingests = context.base.ingests()
        self._inputs = read_inputs(self._folder, self._ingests)

    def trace_kinds(self) -> TraceKinds:
        """Return what a delete must collect from its rows (hashes, media paths, text) to find them in the records."""
        columns = hashed_columns(self._ingests)
        columns.update(column for ingest in self._ingests if ingest.deduped for column in ingest.deduped.deleted)
        if column := recipe_of(self._context.base).get("dedupe"):
            columns.add(column)
        return TraceKinds(
            hashed_columns=sorted(columns),
            media_paths=any(may_be_single_sample(record) for inputs in self._inputs for record in inputs),
            texts=any(ingest.rejected_files() for ingest in self._ingests),
        )

    def ingests(self, traces: list[tuple[str, Traces]], remaining_units: Collection[str]) -> list[IngestRecord]:
        """Return the ingest records with the deleted rows erased. `traces` has (unit id, traces) for each fragment."""
        context, found = self._context, [found for _, found in traces]
        ingests, samples = erase_hashes(context, self._ingests, found)
        ingests = erase_inputs(context, ingests, self._inputs, traces, samples, remaining_units)
        quotes = QuoteMatcher(text for fragment_traces in found for text in fragment_traces.texts)
        return [replace(ingest, units=[self._unit(unit, quotes) for unit in ingest.units]) for ingest in ingests]

    def warnings(self, traces: list[Traces]) -> list[str]:
        """Return a warning if the hash of a deleted row was not recorded and could not be computed."""
        unreadable = [path for found in traces for path in found.unreadable]
        if not unreadable or hashed_columns(self._ingests).issuperset(traces[0].hashes):
            return []
        return [
            f"{urls.public(min(unreadable))} cannot be read, and its hash is not on record. Its row is deleted, "
            "but --dedupe cannot keep a copy of it out of a later append"
        ]

    def _unit(self, unit: UnitRecord, quotes: QuoteMatcher) -> UnitRecord:
        """Erase a unit's rejections, and drop its warnings: they quote examples, and no rerun follows to show them."""
        return replace(unit, warnings={}, unseen={}, rejected=unit.rejected and self._rejected(unit.rejected, quotes))

    def _rejected(self, file: StoredFile, quotes: QuoteMatcher) -> StoredFile | None:
        """Redact the rejections that quote a deleted row. Return the resulting file, or None if it is damaged."""
        try:
            old = read_record(self._folder, file, RejectionFile).rejections
        except DatasetError:  # a damaged file may quote anything, so it is dropped
            return None
        new = [
            Rejection(_ERASED, _ERASED, rejection.cause, rejection.cause)
            if quotes.matches(f"{rejection.key} {rejection.reason}")
            else rejection
            for rejection in old
        ]
        if new == old and file.name.startswith(layout.REJECTED):  # a format 1 receipt contains more, and is replaced
            return file
        name = f"{layout.REJECTED}/{self._context.target.new_attempt()}-0.json"
        return write_record(self._folder, name, RejectionFile(new))

    def without_receipt(self, fragment: Fragment, touched_units: Collection[str]) -> Fragment:
        """Replace a format 1 fragment's receipt with its own list of media, if the delete touched its unit.

        A receipt lists the copied media of a whole unit, so it would keep the deleted rows' media in the dataset.
        """
        if fragment.receipt is None or not (fragment.unit in touched_units or COMPACTED in touched_units):
            return fragment
        own = replace(format1.with_receipt(self._folder, fragment), receipt=None)
        if not fragment.copied:
            return own
        features = self._context.features
        names = [name for name in features if types.contains(features[name], File) and name not in fragment.lacks]
        chunks = rows_of(self._folder, [fragment], features).with_columns(names).chunks()
        paths = [path for chunk in chunks for path in linked_paths(chunk, features).elements() if layout.is_media(path)]
        links = links_of(dict.fromkeys(paths), read_links(self._folder, fragment).sizes())
        name = f"{layout.LINKS}/{self._context.target.new_attempt()}-0.json"
        return replace(own, copied=len(paths), links=write_record(self._folder, name, links) if paths else None)
