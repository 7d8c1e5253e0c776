"""What a unit reads with: its files, the job's options, the types met so far, and its ledger."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from dsio.errors import OptionError
from dsio.features import types
from dsio.features.conform import conform_leniently
from dsio.features.encode import Failures, encode_leniently
from dsio.features.foreign import with_evidence
from dsio.features.infer import infer
from dsio.features.merge import check_column_count, merge
from dsio.features.types import NULL, ClassLabel, Columns, Feature, File
from dsio.filters import RowFilter
from dsio.options import Options, did_you_mean
from dsio.sources.batch import Batch, Fault, Faults
from dsio.sources.files import SourceFiles
from dsio.sources.groups import GroupNumbers
from dsio.sources.ledger import Ledger
from dsio.store.records import Rejection


def note_misfits(faults: Faults, failures: Failures, column: str) -> None:
    for row, reason in failures.items():
        faults.setdefault(row, Fault("value does not fit its type", f"column {column!r}: {reason}"))


@dataclass
class Context:
    options: Options
    files: SourceFiles
    ledger: Ledger
    filter: RowFilter | None = None
    features: Columns = field(default_factory=dict)  # of the source's columns, so far
    output: Columns = field(default_factory=dict)  # of the stored columns, so far
    shared: Mapping[str, Any] = field(default_factory=dict)  # the plan's data, which units only point into
    streaming: bool = False  # nothing may be spooled or read twice
    careful: bool = False  # a first attempt found a tar that cannot be read in one pass
    seen: set[str] = field(default_factory=set)  # every column met, wanted or not
    filtered_on: set[str] = field(default_factory=set)  # the names that the filter found a column for
    groups: GroupNumbers = field(default_factory=GroupNumbers)

    def _output_name(self, name: str) -> str | None:
        return None if self.options.map else self.options.rename.get(name, name)

    def is_selected(self, name: str) -> bool:
        chosen = self.options.columns
        return chosen is None or name in chosen or self.options.rename.get(name) in chosen

    def wants(self, name: str) -> bool:
        """Whether a column must be read at all."""
        self.seen.add(name)
        return (
            self.is_selected(name)
            or name == self.options.keep_together
            or bool(self.filter and self.filter.may_use(name))
        )

    def declared(self, name: str) -> Feature | None:
        return self.options.features.get(self._output_name(name) or "")

    def current(self, name: str) -> Feature:
        """The type that values of this column get unless they need a wider one."""
        return self.declared(name) or self.widen(name, NULL)

    def widen(self, name: str, found: Feature) -> Feature:
        """Sources convert straight to the type that the output has reached, while they still hold the originals."""
        if name not in self.features:
            check_column_count(len(self.features) + 1)
        stored = self.output.get(self._output_name(name) or "", NULL)
        known = self.features.get(name, NULL)
        if not types.holds(stored, File | ClassLabel):
            known = merge(stored, known, name)
        self.features[name] = merge(known, found, name)
        return self.features[name]

    def from_values(self, name: str, values: Sequence[Any], faults: Faults) -> pa.Array:
        stored = self.output.get(self._output_name(name) or "")
        feature = self.declared(name)
        if feature is None:
            found = infer(values, name)
            is_plain = isinstance(found, types.Value)  # a path, or a label's number, for a column known to be such
            feature = self.widen(name, stored if is_plain and isinstance(stored, File | ClassLabel) else found)
        self.features[name] = feature
        column, failures = encode_leniently(values, feature)
        note_misfits(faults, failures, name)
        return column

    def from_arrow(self, name: str, column: pa.Array, found: Feature, faults: Faults) -> pa.Array:
        self.features[name] = self.declared(name) or self.widen(name, with_evidence(column, found))
        column, failures = conform_leniently(column, found, self.features[name])
        note_misfits(faults, failures, name)
        return column

    def batch(self, columns: dict[str, pa.Array], ids: Any, origin: Any) -> Batch:
        """These columns, and nulls for the others that the source is known to have."""
        whole = {
            name: columns[name] if name in columns else pa.nulls(len(ids), types.arrow_type(feature))
            for name, feature in self.features.items()
        }
        return Batch(whole, dict(self.features), ids, origin)

    def admit(self, batch: Batch, faults: Faults) -> Batch:
        """Count rows as they leave their source; drop the bad ones, and those that the filter does not want."""
        self.ledger.check_stop()
        self.ledger.counts.read += len(batch)
        self.seen.update(batch.columns)
        batch = self.reject(batch, faults)
        if self.options.keep_together and len(batch):
            batch = replace(batch, groups=self.groups.number(self.group_column(batch)))
        if self.filter:
            keep = self.filter.mask(batch.columns, batch.features, len(batch), self.filtered_on)
            self.ledger.counts.filtered += len(batch) - int(keep.sum())
            batch = batch.filter(keep)
        return batch

    def group_column(self, batch: Batch) -> pa.Array:
        name = str(self.options.keep_together)
        if name not in batch.columns:
            raise OptionError(f"--keep-together names {name!r}, which is no column{did_you_mean(name, batch.columns)}")
        return batch.columns[name]

    def reject(self, batch: Batch, faults: Faults) -> Batch:
        keep = np.ones(len(batch), bool)
        for row, fault in sorted(faults.items()):
            source, key = batch.origin(int(batch.ids[row]))
            self.ledger.reject(Rejection(source, fault.key or key, fault.cause, fault.reason))
            keep[row] = False
        return batch.filter(keep)
