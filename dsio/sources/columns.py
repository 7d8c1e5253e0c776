"""Typing a source's values into columns, as narrowly as what has been met so far allows."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from dsio import limits
from dsio.features import sparse, types
from dsio.features.columnar import Ints
from dsio.features.conform import conform_leniently
from dsio.features.encode import Failures, encode_leniently
from dsio.features.foreign import with_evidence
from dsio.features.infer import infer
from dsio.features.merge import check_column_count, merge
from dsio.features.types import NULL, ClassLabel, Columns, Feature, File
from dsio.filters import RowFilter
from dsio.sources.batch import Batch, Fault, Faults, Origin


def note_mismatches(faults: Faults, failures: Failures, column: str) -> None:
    """Make a bad sample of each row whose value does not fit."""
    for row, reason in failures.items():
        faults.setdefault(row, Fault("value does not fit its type", f"column {column!r}: {reason}"))


@dataclass(frozen=True)
class Pushdown:
    """What will be wanted of the rows. A source may use it to read less, and to type values while it has the text."""

    columns: list[str] | None = None  # by their own names or their new ones; None is all
    rename: dict[str, str] = field(default_factory=dict)
    declared: Columns = field(default_factory=dict)  # by their new names
    filter: RowFilter | None = None
    keep_together: str | None = None
    segment: tuple[str, ...] = ()  # the columns of a start and a duration
    probes: bool = False
    is_stored_as_read: bool = True  # no code of the user's comes between the source and the shard
    lists_nulls: bool = False  # tables of text add the column that `table/explicit_nulls.py` describes
    null_text: str = ""  # how a CSV cell spells null

    def is_selected(self, name: str) -> bool:
        return self.columns is None or name in self.columns or self.rename.get(name) in self.columns

    def needs(self, name: str) -> bool:
        """Whether the column, a path into it or its description is wanted by any step."""
        if self.is_selected(name) or name == self.keep_together:
            return True
        renamed = [old for old, new in self.rename.items() if new in (self.columns or ())]
        paths = [f"{path}." for path in (*(self.columns or ()), *renamed, *self.segment)]
        return any(
            any(path.startswith(f"{it}.") for path in paths) or (self.filter is not None and self.filter.may_use(it))
            for it in ([name, f"{name}_info"] if self.probes else [name])
        )


@dataclass
class ColumnBuilder:
    """Follows the types of one unit's columns from batch to batch."""

    pushdown: Pushdown = field(default_factory=Pushdown)
    features: Columns = field(default_factory=dict)  # of the source's columns, so far
    output: Columns = field(default_factory=dict)  # of the stored columns, so far; the steps keep it up to date
    seen: set[str] = field(default_factory=set)  # every column met, wanted or not
    fixed: Columns = field(default_factory=dict)  # types that the source itself states
    needed: set[str] = field(default_factory=set)  # by the source itself, whatever is to be stored

    def _output_name(self, name: str) -> str:
        return self.pushdown.rename.get(name, name) if self.pushdown.is_stored_as_read else ""

    def wants(self, name: str) -> bool:
        """Whether a column must be read at all."""
        self.seen.add(name)
        return self.pushdown.needs(name) or name in self.needed

    def declared(self, name: str) -> Feature | None:
        return self.pushdown.declared.get(self._output_name(name)) or self.fixed.get(name)

    def current(self, name: str) -> Feature:
        """The type that values of this column get unless they need a wider one."""
        return self.declared(name) or self.widen(name, NULL)

    def widen(self, name: str, found: Feature) -> Feature:
        """Sources convert straight to the type that the output has reached, while they still hold the originals."""
        if name not in self.features:
            check_column_count(len(self.features) + 1)
        stored = self.output.get(self._output_name(name), NULL)
        known = self.features.get(name, NULL)
        if not types.holds(stored, File | ClassLabel):
            known = merge(stored, known, name)
        self.features[name] = merge(known, found, name)
        return self.features[name]

    def type_for(self, name: str, values: Sequence[object]) -> Feature:
        """Widen the column's type to hold these Python values."""
        feature = self.declared(name)
        if feature is None:
            stored, found = self.output.get(self._output_name(name)), infer(values, name)
            is_plain = isinstance(found, types.Value)  # a path, or a label's number, for a column known to be such
            feature = self.widen(name, stored if is_plain and isinstance(stored, File | ClassLabel) else found)
            if self._is_one_map_too_many(feature, values):
                feature = types.Json()
        self.features[name] = feature
        return feature

    def _is_one_map_too_many(self, feature: Feature, values: Sequence[object]) -> bool:
        """The limit on sparse fields holds for all columns together."""
        if sparse.leaf_count(feature) == 1:
            return False
        nested = sum(sparse.leaf_count(it) - 1 for it in self.features.values())
        return nested > limits.SPARSE_LEAVES and sparse.is_sparse(values, feature)

    def encode(self, name: str, values: Sequence[object], faults: Faults) -> pa.Array:
        """Python values in the type that the column has."""
        column, failures = encode_leniently(values, self.features[name])
        note_mismatches(faults, failures, name)
        return column

    def from_values(self, name: str, values: Sequence[object], faults: Faults) -> pa.Array:
        self.type_for(name, values)
        return self.encode(name, values, faults)

    def from_arrow(self, name: str, column: pa.Array, found: Feature, faults: Faults) -> pa.Array:
        self.features[name] = self.declared(name) or self.widen(name, with_evidence(column, found))
        column, failures = conform_leniently(column, found, self.features[name])
        note_mismatches(faults, failures, name)
        return column

    def batch(self, columns: dict[str, pa.Array], ids: Ints, origin: Origin, faults: Faults) -> Batch:
        """These columns, and nulls for the others that the source is known to have."""
        whole = {
            name: columns[name] if name in columns else pa.nulls(len(ids), types.arrow_type(feature))
            for name, feature in self.features.items()
        }
        return Batch(whole, dict(self.features), ids, origin, faults)
