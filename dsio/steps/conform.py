"""Casts each batch to the output schema, and widens that schema where a batch needs it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from dsio.batch import Batch, Fault, Faults
from dsio.schema import annotations, schema, types
from dsio.schema.merge import check_column_count, merge, with_segments_of
from dsio.schema.types import NULL, Audio, ClassLabel, Columns, Feature, File, Video
from dsio.sources.columns import note_mismatches
from dsio.steps.interface import Phase, Step, StepContext, Traits
from dsio.values.conform import conform_leniently


def with_known_labels(feature: Feature, known: Feature | None) -> Feature:
    """Merge a `ClassLabel` into the `known` one, so that old labels keep their ids. Return other types unchanged."""
    return merge(known, feature) if known and isinstance(feature, ClassLabel) else feature


@dataclass
class Conform(Step):
    """Gives every batch the same columns and types, with nulls for the columns that a batch lacks."""

    traits = Traits(phase=Phase.FINISH, may_drop_rows=False)

    declared: Columns
    placeholder: str | None = None  # a null column for rows without any column, which Arrow could not count
    extracts_segments: bool = False  # segments will be stored as files of their own

    def fingerprint(self) -> Any:
        return {"features": schema.dumps(self.declared) if self.declared else None}

    def run(self, batches: Iterator[Batch], context: StepContext) -> Iterator[Batch]:
        for batch in batches:
            context.seen.update(batch.columns)
            self._widen(context, batch.features)
            yield _conformed(batch, dict(context.output))

    def _widen(self, context: StepContext, features: Columns) -> None:
        output = context.output
        for name, feature in features.items():
            if output.get(name, NULL) == NULL:
                feature = with_known_labels(feature, context.labels.get(name))
            if self.extracts_segments and isinstance(feature, Audio | Video):
                feature = replace(feature, has_segments=False)
            known = output.get(name, NULL)
            if declared := self.declared.get(name):
                declared = annotations.with_conventions_of(annotations.with_conventions_of(declared, known), feature)
                output[name] = with_segments_of(with_segments_of(declared, known), feature)
            else:
                output[name] = merge(known, feature, name)
        for name, declared in self.declared.items():
            if output.get(name) != annotations.with_conventions_of(declared, output.get(name, NULL)):
                output[name] = declared
        if not output and self.placeholder:
            output[self.placeholder] = NULL
        check_column_count(len(output))


@dataclass
class ConformMedia(Step):
    """Turns the paths or bytes that a custom step leaves into their declared media, in time to be transcoded."""

    traits = Traits(phase=Phase.TRANSFORM, may_drop_rows=False)

    declared: Columns

    def fingerprint(self) -> Any:
        return {}

    def apply(self, batch: Batch) -> Batch:
        columns, features, faults = dict(batch.columns), dict(batch.features), Faults()
        for name, found in batch.features.items():
            wanted = self.declared.get(name, NULL)
            is_media = types.contains(wanted, File) and not annotations.contains_annotations(wanted)
            if is_media and not (types.contains(found, File) or annotations.contains_annotations(found)):
                columns[name], failures = conform_leniently(columns[name], found, wanted)
                features[name] = wanted
                note_mismatches(faults, failures, name)
        return replace(batch, columns=columns, features=features).with_faults(faults)


def _conformed(batch: Batch, output: Columns) -> Batch:
    columns: dict[str, pa.Array] = {}
    faults: Faults = {} if output else dict.fromkeys(range(len(batch)), Fault("empty row", "it has no columns"))
    for name, feature in output.items():
        if name in batch.columns:
            columns[name], failures = conform_leniently(batch.columns[name], batch.features[name], feature)
            note_mismatches(faults, failures, name)
        else:
            columns[name] = pa.nulls(len(batch), types.arrow_type(feature))
    return replace(batch, columns=columns, features=output, faults=faults)
