"""Defines `Batch`, the record that carries rows from a source, through every step, to a shard."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.errors import OptionError
from dsio.media import segments
from dsio.schema import columnar, foreign
from dsio.schema.columnar import Ints, Mask
from dsio.schema.types import ClassLabel, Columns, File, List
from dsio.values.hashing import Hashes

BATCH_BYTES = 4 * 2**20


class Fault(NamedTuple):
    """Says why a sample is bad. `cause` is a few words that all such samples share, and `reason` gives the details."""

    cause: str
    reason: str
    key: str | None = None  # a more exact name than the row's own, such as a tar member's


Faults: TypeAlias = dict[int, Fault]
StringSets: TypeAlias = tuple[Container[str], ...]


class _NamedFile(Protocol):
    @property
    def input_url(self) -> str: ...
    @property
    def name(self) -> str: ...


@dataclass(frozen=True)
class Origin:
    """Maps the `ids` of a batch's rows to the places that they came from."""

    place: Callable[[int], tuple[str, str]]  # returns a row's file and its place in that file
    rows_by_input: Callable[[Ints], Mapping[str, int]]
    has_keys: bool = False  # places are the samples' own keys or paths, not row numbers
    may_repeat: bool = False  # other rows may have the same file and place
    shuffled_as: str | None = None  # used in the shuffle hash instead of a file name that is not stable
    table: str = ""  # the input, if it is a table and the ids are its line or row numbers

    def name(self, number: Any) -> str:
        """Return "file, place" for the row with this id, as error messages show it."""
        return ", ".join(self.place(int(number)))

    @staticmethod
    def of_files(files: Sequence[_NamedFile]) -> "Origin":
        """Return the origin of rows whose ids are indices into `files`."""
        return Origin(
            lambda row: (files[row].input_url, files[row].name),
            lambda ids: Counter(files[row].input_url for row in ids.tolist()),
            has_keys=True,
        )

    @staticmethod
    def within(name: str, noun: str, input_url: str) -> "Origin":
        """Return the origin of rows numbered within one input. Messages call row 7 "`name`, `noun` 7"."""
        return Origin(lambda number: (name, f"{noun} {number}"), lambda ids: {input_url: len(ids)})


@dataclass(frozen=True)
class Batch:
    """Contains rows as Arrow columns with their features. The rows in `faults` are rejected before the next step."""

    columns: dict[str, pa.Array]
    features: Columns
    ids: Ints
    origin: Origin
    faults: Faults = field(default_factory=dict)
    groups: Ints | None = None  # rows with the same number must share a shard
    positions: Ints | None = None  # each row's index among the rows that its unit has read
    keys: Hashes | None = None  # a hash of each sample's identity, if a holdout needs it
    resolve: Callable[["Batch"], "Batch"] | None = None  # work that the source defers until after the filter
    trusted_paths: StringSets = ()  # the files outside the source that these rows may refer to
    data_strings: StringSets = ()  # the strings that the user's code got from the data, and so did not make itself

    def __len__(self) -> int:
        return len(self.ids)

    def slice(self, start: int, stop: int) -> "Batch":
        """Return the rows from `start` to `stop`, without copying them."""
        columns = {name: column[start:stop] for name, column in self.columns.items()}
        faults = {row - start: fault for row, fault in self.faults.items() if start <= row < stop}
        return self.with_rows(slice(start, stop), columns, faults)

    def filter(self, keep: Any) -> "Batch":
        """Return the rows where `keep`, an array or list of booleans, is true."""
        mask: Mask = columnar.to_mask(keep) if isinstance(keep, pa.Array) else np.asarray(keep, bool)
        if len(mask) != len(self):
            raise OptionError(f"a batch of {len(self):,} rows cannot be filtered by {len(mask):,} booleans")
        if mask.all():
            return self
        arrow_mask, places = pa.array(mask), np.cumsum(mask) - 1
        columns = {name: column.filter(arrow_mask) for name, column in self.columns.items()}
        return self.with_rows(mask, columns, {int(places[row]): why for row, why in self.faults.items() if mask[row]})

    def with_column(self, name: str, values: Any) -> "Batch":
        """Add or replace the column `name`. `values` is an Arrow array, or anything that `pyarrow.array` takes."""
        column = columnar.one_array(values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values))
        if len(column) != len(self):
            raise OptionError(f"column {name!r} has {len(column):,} values for a batch of {len(self):,} rows")
        feature = foreign.features_of(pa.schema([(name, column.type)]))[name]
        column = foreign.adopt(column, feature)
        features = self.features | {name: foreign.with_evidence(column, feature)}
        return replace(self, columns=self.columns | {name: column}, features=features)

    def with_media(self, name: str, kind: File, urls: Any) -> "Batch":
        """Add or replace the column `name` with media of type `kind`. `urls` are listed files' URLs, or nulls."""
        column = columnar.make_media(None, pa.array(urls, pa.string()))
        return replace(self, columns=self.columns | {name: column}, features=self.features | {name: kind})

    def with_segments(self, name: str, starts: Any, durations: Any = None) -> "Batch":
        """Turn the audio or video in the column `name` into segments of its files.

        Args:
            name: The column.
            starts: Each segment's start in seconds. A null is the start of the file.
            durations: Each segment's length in seconds. A null reaches to the end of the file.
        """
        column, failures = segments.with_segments(self.columns[name], starts, durations)
        feature: Any = self.features[name]
        changed = replace(self, columns=self.columns | {name: column})
        if segments.any_in(column.field("path")):
            changed = replace(changed, features=self.features | {name: replace(feature, has_segments=True)})
        return changed.with_faults({row: Fault("invalid segment", reason) for row, reason in failures.items()})

    def with_labels(self, name: str, field: str, labels: ClassLabel) -> "Batch":
        """Encode the strings in `field` of a list-of-structs column as `labels`. Unknown strings become null."""
        feature = self.features.get(name)
        if not (isinstance(feature, List) and isinstance(feature.feature, dict) and field in feature.feature):
            return self
        items = self.columns[name].flatten()
        fields = columnar.fields_of(items)
        numbers = pc.index_in(fields[field].cast(pa.string()), pa.array(labels.names, pa.string()))
        fields[field] = numbers.cast(pa.int64())
        column = columnar.with_items(self.columns[name], columnar.make_structs(fields, columnar.null_mask(items)))
        features = self.features | {name: List(feature.feature | {field: labels})}
        return replace(self, columns=self.columns | {name: column}, features=features)

    def with_faults(self, faults: Faults) -> "Batch":
        """Mark rows as bad samples. `faults` is keyed by row index, and a row that is already bad keeps its fault."""
        return replace(self, faults=faults | self.faults) if faults else self

    def with_rows(self, rows: Any, columns: dict[str, pa.Array], faults: Faults) -> "Batch":
        """Return a batch of already selected `columns` and `faults`. The numpy index `rows` selects the rest."""
        return replace(
            self,
            columns=columns,
            faults=faults,
            ids=self.ids[rows],
            groups=None if self.groups is None else self.groups[rows],
            positions=None if self.positions is None else self.positions[rows],
            keys=None if self.keys is None else self.keys[rows],
        )


def bad_sample(url: str, key: str, fault: Fault) -> Batch:
    """Return a batch of one rejected sample, for a part of a file that gives no row at all."""
    return Batch({}, {}, np.zeros(1, np.int64), Origin(lambda row: (url, key), lambda ids: {}), {0: fault})


def spans(weights: Ints, limit: float) -> Iterator[tuple[int, int]]:
    """Pack consecutive rows into (start, stop) ranges of weight up to `limit`. A heavier row gets its own range."""
    ends = np.cumsum(weights)
    start = 0
    while start < len(ends):
        stop = max(start + 1, int(np.searchsorted(ends, ends[start] - weights[start] + limit, "right")))
        yield start, stop
        start = stop
